// The GEMM op, and rocKE's view of the family.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "dispatch/gemm.h"
#include "ops/gemm.h"
#include "python/tensor.h"

namespace rocke::python {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Text = std::optional<std::string_view>;

void make_call(GemmCall* self, const PyTensor& a, const PyTensor& b, const PyTensor& out,
               const PyTensor* bias, float alpha, float beta, Text activation, Text config) {
  GemmCall call{a.tensor, b.tensor, out.tensor, {}, alpha, beta};
  if (bias) call.bias = bias->tensor;
  if (activation) call.activation = tile::parse_activation(*activation);
  if (config) call.config = parse_gemm_config(*config);
  new (self) GemmCall(std::move(call));
}

void bind_op(nb::module_& m) {
  nb::class_<GemmCall>(m, "GemmCall")
      .def("__init__", make_call, "a"_a, "b"_a, "out"_a, "bias"_a.none(), "alpha"_a, "beta"_a,
           "activation"_a.none(), "config"_a.none())
      .def("run",
           [](const GemmCall& self, std::shared_ptr<Device> device, uintptr_t stream) {
             OpContext context(std::move(device), to_stream(stream));
             gemm(context, self);
             context.finish();
           },
           "device"_a, "stream"_a, WithoutGil())
      .def("explain",
           [](const GemmCall& self, std::string_view arch, std::optional<int> units) {
             return explain_gemm(self, target(arch), units.value_or(target(arch).compute_units));
           },
           "arch"_a, "compute_units"_a.none(), WithoutGil());
  m.def("gemm_shape", [](const PyTensor& a, const PyTensor& b) { return gemm_shape(a.tensor, b.tensor); },
        "a"_a, "b"_a);
  m.def("gemm_configs",
        [](std::string_view arch) {
          std::vector<std::string> configs;
          for (const GemmCandidate* each : gemm_candidates(target(arch))) configs.push_back(to_string(each->config));
          return configs;
        },
        "arch"_a);
}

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
      .def("check", [](const U& self, std::string_view arch) { plan_universal_gemm(self, target(arch)); }, "arch"_a)
      .def("build",
           [](const U& self, std::string_view arch) { return build_gemm(plan_universal_gemm(self, target(arch))); },
           "arch"_a, WithoutGil());
  m.def("dispatch_universal_gemm",
        [](std::array<int64_t, 3> mnk, std::string_view dtype, std::string_view arch) {
          return dispatch_universal_gemm(mnk, parse_dtype(dtype), target(arch));
        },
        "mnk"_a, "dtype"_a, "arch"_a);
  m.def("symbol_name", ir::symbol_name, "name"_a);
}

const Part kPart(1, [](nb::module_& m) {
  bind_op(m);
  bind_universal(m);
});

}  // namespace
}  // namespace rocke::python
