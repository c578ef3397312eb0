// The machine IR: reading it, running its passes, and writing it out.
#include "machine/compile.h"
#include "machine/direct.h"
#include "machine/text.h"
#include "python/bindings.h"
#include "support/error.h"

namespace rocke::python {
namespace {

using namespace machine;
using Names = std::optional<nb::typed<nb::iterable, nb::str>>;

Passes passes_of(const Names& given) {
  if (!given) return Passes::usual();
  std::vector<std::string> names;
  if (nb::isinstance<nb::str>(*given) || !nb::try_cast(nb::list(*given), names))
    fail<TypeError>("passes is a list of names from {}, not {}.", join(Passes::names()),
                    nb::repr(*given).c_str());
  return Passes(names);
}

Kernel after(Kernel self, const Names& names) {
  const Passes passes = passes_of(names);
  const ReleasedGil release;
  run_passes(self, passes);
  return self;
}

std::string assembly(Kernel self, const Names& names) {
  const Passes passes = passes_of(names);
  const ReleasedGil release;
  finish(self, passes);
  return emit_assembly(self);
}

std::vector<uint8_t> code_object(const Kernel& self, const Names& names) {
  const Passes passes = passes_of(names);
  const ReleasedGil release;
  return machine::compile(self, passes);
}

void bind_machine_part(nb::module_& m) {
  const auto passes = "passes"_a = nb::none();
  nb::class_<Kernel>(
      m, "MachineKernel",
      "str() gives its text, which `parse` reads back.\n\nMethods that take `passes` run those of "
      "PASSES that it names, in the order of PASSES. The default is all but rotate, spill and "
      "layout. With (), the code comes out as written.")
      .def_ro("name", &Kernel::name)
      .def_prop_ro("arch", [](const Kernel& self) { return self.target->name; })
      .def("__str__", [](const Kernel& self) { return print(self); })
      .def("__repr__",
           [](const Kernel& self) {
             return format("<machine kernel {} for {}>", self.name, self.target->name);
           })
      .def("after", after, passes, "A copy that has been through these passes.")
      .def("assembly", assembly, passes, "In LLVM's syntax, with the descriptor and the metadata.")
      .def("compile", code_object, passes, "The HSACO.");
  nb::class_<Parser>(m, "MachineParser")
      .def(nb::init<const Target&>(), "arch"_a)
      .def("read", &Parser::read, "statement"_a, "line"_a)
      .def("last_parameter_length",
           [](const Parser& self) { return (self.last_parameter_bytes() + 3) / 4; })
      .def("kernel", &Parser::kernel);

  m.def("is_machine_ir", is_machine_ir, "text"_a);
  m.def("parse_machine_ir", machine::parse, "text"_a, "arch"_a, WithoutGil());
  m.def("select_instructions", select_instructions, "kernel"_a, "arch"_a, WithoutGil());
  m.def(
      "direct_assembly",
      [](const ir::KernelDef& kernel, const Target& gpu) {
        return emit_assembly(generate(kernel, gpu));
      },
      "kernel"_a, "arch"_a, WithoutGil());
  m.def(
      "compile_direct",
      [](const ir::KernelDef& kernel, const Target& gpu) {
        Timings timings;
        std::vector<uint8_t> binary = compile_direct(kernel, gpu, &timings);
        return std::pair(std::move(binary), timings);
      },
      "kernel"_a, "arch"_a, WithoutGil());
  m.def("machine_passes",
        [] { return std::vector(Passes::names().begin(), Passes::names().end()); });
}

const Part kMachinePart(1, bind_machine_part);

}  // namespace
}  // namespace rocke::python
