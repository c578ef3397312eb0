// The programs of the kernel language.
#include "ir/text.h"
#include "lang/built.h"
#include "lang/configs.h"
#include "lang/verbs.h"
#include "ops/executor.h"
#include "python/bindings.h"

namespace rocke::python {
namespace {

struct PyProgram {
  std::shared_ptr<const lang::Program> program;
  std::shared_ptr<Executor> executor;
};

void bind_lang_part(nb::module_& m) {
  nb::class_<lang::Printed>(m, "Printed")
      .def_ro("text", &lang::Printed::text)
      .def_ro("dtype", &lang::Printed::dtype)
      .def_ro("shape", &lang::Printed::shape)
      .def_ro("is_tile", &lang::Printed::is_tile);
  nb::class_<PyProgram>(m, "Program")
      .def(
          "__init__",
          [](PyProgram* self, std::string_view json) {
            const auto program = lang::read_program(json);
            new (self) PyProgram{program, std::make_shared<Executor>(lang::as_operation(program))};
          },
          "json"_a)
      .def_ro("operation", &PyProgram::executor)
      .def_prop_ro("prints", [](const PyProgram& self) { return self.program->prints; })
      .def(
          "build",
          [](const PyProgram& self, const Target& gpu, const lang::Arguments& arguments) {
            return lang::build(*self.program, gpu, lang::configured(*self.program, gpu, arguments));
          },
          "arch"_a, "arguments"_a, WithoutGil())
      .def(
          "reruns",
          [](const PyProgram& self, const Target& gpu, const lang::Arguments& arguments) {
            const lang::Built built = lang::build_all(
                *self.program, gpu, lang::configured(*self.program, gpu, arguments));
            std::vector<std::string> reasons;
            for (const lang::Rerun reason : built.reruns)
              reasons.emplace_back(lang::kRerunNames.at(static_cast<size_t>(reason)));
            return reasons;
          },
          "arch"_a, "arguments"_a)
      .def(
          "epilogue",
          [](const PyProgram& self, int operands) {
            return ir::print(lang::build_epilogue(*self.program, operands));
          },
          "operands"_a)
      .def(
          "formats",
          [](const PyProgram& self, const Target& gpu, std::string_view spec) {
            return lang::build_all(*self.program, gpu, lang::parse_arguments(*self.program, spec))
                .prints;
          },
          "arch"_a, "spec"_a);
  m.def("verb_signatures", [] {
    std::vector<std::string> signatures;
    for (const auto& [name, verb] : lang::all_verbs()) signatures.push_back(verb.signature);
    return signatures;
  });
}

const Part kLangPart(2, bind_lang_part);

}  // namespace
}  // namespace rocke::python
