// rocKE's UniversalGemmSpec, as a view of the GEMM family.
#pragma once

#include "kernels/gemm/spec.h"

namespace rocke {

// The fields of rocKE's TileSpec, TraitSpec and DataSpec that change the kernel, by their names.
struct UniversalGemm {
  std::string name;
  std::array<int, 3> tile;
  std::array<int, 3> warps;
  std::array<int, 3> warp_tile;
  std::string pipeline, scheduler, epilogue;
  bool persistent = false;
  bool chiplet_swizzle = false;
  int chiplet_wgm = 8, chiplet_num_xcds = 8, chiplet_chunk_size = 64;
  int waves_per_eu = 0;
  bool preshuffle_b = false;
  bool direct_to_lds = false;
  bool dtl_prefetch = false;
  int lds_k_pad = 0;
  bool lds_swizzle = false;
  int split_k = 1;
  std::string dtype_a, dtype_b, dtype_c, dtype_acc, layout;
  int wave_size = 64;
  int block_size = 0;
  bool batched = false;
};

// The fields that describe `config`, which uses no TMA, for row-major a and c and column-major b.
// rocKE's direct_to_lds is for both operands or neither, so where one cannot have it, neither does.
UniversalGemm as_universal_gemm(const GemmConfig& config, DType dtype, const Target& target);

// A field that cannot be honoured is a ValueError that names it.
GemmPlan plan_universal_gemm(const UniversalGemm& spec, const Target& target);

// The part of plan_gemm's test that is for rocKE's arguments.
void check_universal_spec(const GemmSpec& spec);
ir::KernelDef build_universal_gemm(const GemmPlan& plan);

}  // namespace rocke
