// Finished kernels: their text, and compiling them.
#include "emit/llvm.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "passes/passes.h"
#include "python/bindings.h"
#include "support/format.h"
#include "support/text.h"
#include "toolchain/cache.h"
#include "toolchain/compiler.h"

template <>
struct nanobind::detail::type_caster<rocke::Flavor>
    : Converted<std::string_view, rocke::llvm_flavor> {};

namespace rocke::python {
namespace {

using ir::KernelDef;

auto compile(const std::string& text, const Target& gpu, std::string_view compiler, bool cache) {
  Timings timings;
  const Compiler& chosen = choose_compiler(compiler, gpu);
  std::vector<uint8_t> binary =
      cache ? compile_cached(text, gpu, chosen, &timings) : chosen.compile(text, gpu, &timings);
  return std::pair(std::move(binary), timings);
}

void bind_kernel_part(nb::module_& m) {
  nb::class_<KernelDef>(m, "KernelDef", "A kernel in typed SSA form. str() gives its text.",
                        nb::dynamic_attr())
      .def(
          "assign", [](KernelDef& self, const KernelDef& other) { self = other; }, "other"_a,
          "Becomes a copy of another kernel.")
      .def_ro("name", &KernelDef::name)
      .def_prop_ro(
          "symbol", [](const KernelDef& self) { return ir::symbol_name(self.name); },
          "Its name in a binary.")
      .def_ro("arch", &KernelDef::arch, "The target that it was built for; empty if any will do.")
      .def_ro("block_size", &KernelDef::block_size)
      .def_ro("lds_bytes", &KernelDef::lds_bytes)
      .def_ro("parameter_names", &KernelDef::parameter_names)
      .def_prop_ro("parameter_types",
                   [](const KernelDef& self) {
                     std::vector<std::string> types;
                     for (const ir::ValueId id : self.body.arguments)
                       types.push_back(to_string(self.types[id]));
                     return types;
                   })
      .def("__str__", ir::print)
      .def("__reduce__",
           [](nb::handle self) {
             const nb::module_ compiler = load_module("rocke.compiler");
             return nb::make_tuple(compiler.attr("parse_ir"),
                                   nb::make_tuple(compiler.attr("print_ir")(self)));
           })
      .def("__repr__",
           [](const KernelDef& self) { return format("<KernelDef {}>", in_quotes(self.name)); });

  m.def("parse_ir", ir::parse, "text"_a, WithoutGil());
  m.def("ready_to_emit", ready_to_emit, "kernel"_a, "arch"_a, "finished"_a, WithoutGil());
  m.def(
      "arch_for",
      [](const KernelDef& kernel, std::string_view arch) { return target_for(kernel, arch).name; },
      "kernel"_a, "arch"_a);
  m.def("lower_to_llvm", lower_to_llvm, "kernel"_a, "arch"_a, "flavor"_a = "llvm22", WithoutGil());
  m.def("compile_llvm", compile, "text"_a, "arch"_a, "compiler"_a = "", "cache"_a = true,
        WithoutGil());
  m.def("emit_llvm", emit_llvm, "kernel"_a, "arch"_a, "flavor"_a = "llvm22",
        "The text of a kernel as it is, with no passes.");
  m.def("link_code_object",
        [](const nb::bytes& object) { return link_code_object({object.c_str(), object.size()}); });
  m.def("run_passes", [](KernelDef& kernel) {
    ir::verify(kernel);
    KernelDef changed = kernel;
    const PassStats stats = optimize(changed);
    kernel = std::move(changed);
    return std::vector{stats.folded, stats.shared, stats.dead};
  });
  m.def(
      "describe_compiler",
      [](std::string_view name, const Target& gpu) {
        const Compiler& chosen = choose_compiler(name, gpu);
        return std::vector{chosen.name, chosen.identity, std::string(choose_flavor(chosen).name)};
      },
      WithoutGil(), "Its name, its version and the flavor that it is given.");
  m.def(
      "kernel_cache",
      [] {
        const KernelCache cache = KernelCache::from_environment();
        const auto [entries, bytes] = cache.usage();
        return std::tuple(nb::bytes(cache.folder.c_str()), entries, bytes, cache.limit_bytes);
      },
      "Its folder, its number of kernels, their bytes, and its limit.");
  m.def("llvm_to_assembly", compile_llvm_to_assembly, "text"_a, "arch"_a, WithoutGil());
}

const Part kKernelPart(0, bind_kernel_part);

}  // namespace
}  // namespace rocke::python
