// Finished kernels: their text, and compiling them.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "emit/llvm.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "passes/passes.h"
#include "python/bindings.h"
#include "support/format.h"
#include "support/text.h"
#include "toolchain/compile.h"

namespace rocke::python {
namespace {

using namespace nb::literals;
using ir::KernelDef;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::pair<nb::bytes, Timings> compile(const std::string& text, std::string_view arch) {
  Timings timings;
  std::vector<uint8_t> binary;
  {
    const nb::gil_scoped_release release;
    binary = compile_llvm(text, target(arch), &timings);
  }
  return {nb::bytes(binary.data(), binary.size()), timings};
}

void bind(nb::module_& m) {
  nb::class_<KernelDef>(m, "KernelDef", "A kernel in typed SSA form. str() gives its text.")
      .def_ro("name", &KernelDef::name)
      .def_prop_ro(
          "symbol", [](const KernelDef& self) { return ir::symbol_name(self.name); },
          "Its name in a binary.")
      .def_ro("arch", &KernelDef::arch, "The target that it was built for; empty if any will do.")
      .def_ro("block_size", &KernelDef::block_size)
      .def_ro("lds_bytes", &KernelDef::lds_bytes)
      .def_ro("parameter_names", &KernelDef::parameter_names)
      .def("__str__", ir::print)
      .def("__repr__",
           [](const KernelDef& self) { return format("<KernelDef {}>", in_quotes(self.name)); });

  m.def("parse_ir", ir::parse, "text"_a, WithoutGil());
  m.def(
      "optimize_kernel",
      [](KernelDef kernel) {
        ir::verify(kernel);
        optimize(kernel);
        return kernel;
      },
      "kernel"_a, WithoutGil());
  m.def(
      "arch_for",
      [](const KernelDef& kernel, std::string_view arch) { return target_for(kernel, arch).name; },
      "kernel"_a, "arch"_a);
  m.def(
      "lower_to_llvm",
      [](const KernelDef& kernel, std::string_view arch, std::string_view flavor) {
        return lower_to_llvm(kernel, target_for(kernel, arch), llvm_flavor(flavor));
      },
      "kernel"_a, "arch"_a, "flavor"_a = "llvm22", WithoutGil());
  m.def("compile_llvm", compile, "text"_a, "arch"_a);
  m.def(
      "llvm_to_assembly",
      [](const std::string& text, std::string_view arch) {
        return compile_llvm_to_assembly(text, target(arch));
      },
      "text"_a, "arch"_a, WithoutGil());
}

const Part kPart(0, bind);

}  // namespace
}  // namespace rocke::python
