// rocKE's view of the GEMM family.
#include "kernels/gemm/candidates.h"
#include "python/bindings.h"

namespace rocke::python {
namespace {

void bind_universal(nb::module_& m) {
  using U = UniversalGemm;
  nb::class_<U>(m, "UniversalGemm")
      .def(nb::init<>())
      .def_rw("name", &U::name)
      .def_rw("tile", &U::tile)
      .def_rw("warps", &U::warps)
      .def_rw("warp_tile", &U::warp_tile)
      .def_rw("pipeline", &U::pipeline)
      .def_rw("scheduler", &U::scheduler)
      .def_rw("epilogue", &U::epilogue)
      .def_rw("persistent", &U::persistent)
      .def_rw("chiplet_swizzle", &U::chiplet_swizzle)
      .def_rw("chiplet_wgm", &U::chiplet_wgm)
      .def_rw("chiplet_num_xcds", &U::chiplet_num_xcds)
      .def_rw("chiplet_chunk_size", &U::chiplet_chunk_size)
      .def_rw("waves_per_eu", &U::waves_per_eu)
      .def_rw("preshuffle_b", &U::preshuffle_b)
      .def_rw("direct_to_lds", &U::direct_to_lds)
      .def_rw("dtl_prefetch", &U::dtl_prefetch)
      .def_rw("lds_k_pad", &U::lds_k_pad)
      .def_rw("lds_swizzle", &U::lds_swizzle)
      .def_rw("split_k", &U::split_k)
      .def_rw("dtype_a", &U::dtype_a)
      .def_rw("dtype_b", &U::dtype_b)
      .def_rw("dtype_c", &U::dtype_c)
      .def_rw("dtype_acc", &U::dtype_acc)
      .def_rw("layout", &U::layout)
      .def_rw("wave_size", &U::wave_size)
      .def_rw("block_size", &U::block_size)
      .def_rw("batched", &U::batched)
      .def(
          "check", [](const U& self, const Target& gpu) { plan_universal_gemm(self, gpu); },
          "arch"_a)
      .def(
          "build",
          [](const U& self, const Target& gpu) {
            return build_universal_gemm(plan_universal_gemm(self, gpu));
          },
          "arch"_a, WithoutGil());
  m.def(
      "dispatch_universal_gemm",
      [](std::array<int64_t, 3> mnk, std::string_view dtype, const Target& gpu) {
        return dispatch_universal_gemm(mnk, parse_dtype(dtype), gpu);
      },
      "mnk"_a, "dtype"_a, "arch"_a);
  m.def("symbol_name", ir::symbol_name, "name"_a);
}

const Part kGemmPart(1, [](nb::module_& m) {
  m.def("gemm_configs", gemm_configs, "arch"_a,
        "The dispatcher's tiles and pipelines for 16-bit operands, largest tile first.");
  bind_universal(m);
});

}  // namespace
}  // namespace rocke::python
