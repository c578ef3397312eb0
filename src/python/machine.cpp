// The machine IR: reading it, running its passes, and writing it out.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "machine/compile.h"
#include "machine/direct.h"
#include "machine/text.h"
#include "python/bindings.h"

namespace rocke::python {
namespace {

using namespace nb::literals;
using namespace machine;
using Names = std::optional<std::vector<std::string>>;

Passes passes_of(const Names& names) { return names ? Passes(*names) : Passes::usual(); }

// Runs `make` without the GIL.
nb::bytes bytes_from(const auto& make) {
  const std::vector<uint8_t> binary = (ReleasedGil(), make());
  return nb::bytes(binary.data(), binary.size());
}

void bind_machine_part(nb::module_& m) {
  nb::class_<Kernel>(m, "MachineKernel")
      .def_ro("name", &Kernel::name)
      .def_prop_ro("arch", [](const Kernel& self) { return self.target->name; })
      .def("__str__", [](const Kernel& self) { return print(self); })
      .def(
          "after",
          [](Kernel self, const Names& names) {
            run_passes(self, passes_of(names));
            return self;
          },
          "passes"_a.none(), WithoutGil())
      .def(
          "assembly",
          [](Kernel self, const Names& names) {
            finish(self, passes_of(names));
            return emit_assembly(self);
          },
          "passes"_a.none(), WithoutGil())
      .def(
          "compile",
          [](const Kernel& self, const Names& names) {
            return bytes_from([&] { return compile(self, passes_of(names)); });
          },
          "passes"_a.none());
  nb::class_<Parser>(m, "MachineParser")
      .def(
          "__init__", [](Parser* self, std::string_view arch) { new (self) Parser(target(arch)); },
          "arch"_a)
      .def("read", &Parser::read, "statement"_a, "line"_a)
      .def("last_parameter_length",
           [](const Parser& self) { return (self.last_parameter_bytes() + 3) / 4; })
      .def("kernel", &Parser::kernel);

  m.def("is_machine_ir", is_machine_ir, "text"_a);
  m.def(
      "parse_machine_ir",
      [](std::string_view text, std::string_view arch) { return parse(text, target(arch)); },
      "text"_a, "arch"_a, WithoutGil());
  m.def(
      "select_instructions",
      [](const ir::KernelDef& kernel, std::string_view arch) {
        return select_instructions(kernel, target(arch));
      },
      "kernel"_a, "arch"_a, WithoutGil());
  m.def(
      "direct_assembly",
      [](const ir::KernelDef& kernel, std::string_view arch) {
        return emit_assembly(generate(kernel, target(arch)));
      },
      "kernel"_a, "arch"_a, WithoutGil());
  m.def(
      "compile_direct",
      [](const ir::KernelDef& kernel, std::string_view arch) {
        Timings timings;
        const nb::bytes binary =
            bytes_from([&] { return compile_direct(kernel, target(arch), &timings); });
        return std::pair(binary, timings);
      },
      "kernel"_a, "arch"_a);
  m.def("machine_passes",
        [] { return std::vector(Passes::names().begin(), Passes::names().end()); });
  m.def("wave_size_of", [](std::string_view arch) { return target(arch).wave_size; }, "arch"_a);
}

const Part kMachinePart(1, bind_machine_part);

}  // namespace
}  // namespace rocke::python
