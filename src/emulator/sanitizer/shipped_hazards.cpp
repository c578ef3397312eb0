#include "emulator/sanitizer/shipped_hazards.h"

#include <algorithm>
#include <array>

namespace rocke::emu {
namespace {

// From all 2,871 code objects for gfx942 and gfx950 in ROCm/aiter at e4048607, by
// tools/scan_hazards.py. After each row is the count of objects that have one of its pairs.
// clang-format off
constexpr auto kShippedHazards = [] {
  using enum HazardRule;
  return std::to_array<ShippedHazard>({
    {"gfx942", DppOperand, 0, "v_mul_f32_dpp", "v_add_f32_dpp"},  // 2
    {"gfx942", DppOperand, 0, "v_mov_b32 v_mul_f32", "v_mul_f32_dpp"},  // 8
    {"gfx942", DppOperand, 1, "v_mul_u32_u24_dpp", "v_add_u32_dpp"},  // 1
    {"gfx942", DppOperand, 1, "v_max3_f32", "v_max_f32_dpp"},  // 4
    {"gfx942", DppOperand, 1, "v_cvt_pk_f32_fp8_sdwa v_pk_mul_f32", "v_mul_f32_dpp"},  // 77
    {"gfx942", M0, 0, "s_add_i32 s_add_u32 s_mov_b32", "buffer_load_dword"},  // 1186
    {"gfx942", MatrixResult, 2, "v_mfma_f32_16x16x32_fp8_fp8", "v_fmac_f32 v_pk_fma_f32"},  // 10
    {"gfx942", MatrixResult, 3, "v_mfma_f32_16x16x16_bf16", "v_max3_f32"},  // 6
    {"gfx942", MatrixResult, 4, "v_mfma_f32_16x16x32_fp8_fp8", "v_fma_f32"},  // 36
    {"gfx942", MatrixResult, 4, "v_mfma_f32_32x32x8_bf16", "v_max3_f32"},  // 48
    {"gfx942", MatrixResult, 5, "v_mfma_f32_16x16x32_fp8_fp8", "v_or_b32_dpp"},  // 4
    {"gfx942", MatrixResult, 6, "v_mfma_i32_16x16x32_i8", "v_cvt_f32_i32"},  // 18
    {"gfx942", MatrixResult, 6, "v_mfma_f32_16x16x32_fp8_fp8", "v_max3_f32"},  // 2
    {"gfx942", MatrixResult, 6, "v_mfma_f32_16x16x16_bf16 v_mfma_f32_16x16x16_f16",
     "v_subrev_f32_dpp"},  // 12
    {"gfx942", MatrixResult, 7, "v_mfma_f32_32x32x8_bf16", "v_cndmask_b32"},  // 30
    {"gfx942", OverwrittenResult, 6, "v_mfma_i32_16x16x32_i8", "v_cvt_f32_i32"},  // 18
    {"gfx942", OverwrittenResult, 6, "v_mfma_f32_16x16x16_bf16 v_mfma_f32_16x16x16_f16",
     "v_mov_b32 v_subrev_f32_dpp"},  // 24
    {"gfx942", OverwrittenResult, 7, "v_mfma_f32_32x32x8_bf16", "v_cndmask_b32"},  // 30
    {"gfx942", ScalarAddress, 2, "v_readlane_b32", "buffer_store_dword buffer_store_dwordx4"},  // 3
    {"gfx942", ScalarResult, 0, "v_add_co_u32", "v_addc_co_u32"},  // 36
    {"gfx942", ScalarResult, 0, "v_cmp_eq_u32 v_cmp_ge_f32 v_cmp_lt_u32", "v_cndmask_b32"},  // 131
    {"gfx942", ScalarResult, 0, "v_readlane_b32", "v_mov_b32 v_writelane_b32"},  // 24
    {"gfx942", ScalarResult, 1, "v_cmp_ge_i32 v_cmp_gt_i32 v_cmp_le_u32 v_cmp_lt_i32 v_cmp_u_f32",
     "v_cndmask_b32"},  // 1047
    {"gfx942", Shuffled, 0, "v_mov_b32", "v_mov_b32_dpp"},  // 6
    {"gfx942", Shuffled, 1, "v_accvgpr_read_b32", "v_add_u32_dpp"},  // 2
    {"gfx942", Shuffled, 1, "v_max3_f32", "v_max_f32_dpp"},  // 4
    {"gfx942", Shuffled, 1, "v_cndmask_b32", "v_mov_b32_dpp"},  // 20
    {"gfx950", Accumulator, 1, "v_mfma_f32_32x32x8_bf16", "v_mfma_scale_f32_32x32x64_f8f6f4"},  // 7
    {"gfx950", DppOperand, 0, "v_mov_b32", "v_mul_f32_dpp"},  // 7
    {"gfx950", DppOperand, 1, "v_mul_u32_u24_dpp", "v_add_u32_dpp"},  // 1
    {"gfx950", DppOperand, 1, "v_max3_f32", "v_max_f32_dpp"},  // 14
    {"gfx950", DppOperand, 1, "v_pk_mul_f32", "v_mul_f32_dpp"},  // 68
    {"gfx950", M0, 0, "s_mov_b32",
     "buffer_load_dword buffer_load_dwordx4 global_load_lds_dword"},  // 62
    {"gfx950", M0, 0, "s_add_u32",
     "buffer_load_dword buffer_load_dwordx4 global_load_lds_dword global_load_lds_dwordx4"},  // 1158
    {"gfx950", M0, 0, "s_add_i32",
     "buffer_load_dwordx4 global_load_lds_dword global_load_lds_dwordx4"},  // 19
    {"gfx950", MatrixOperand, 0, "v_cvt_pk_fp8_f32", "v_mfma_f32_16x16x128_f8f6f4"},  // 1
    {"gfx950", MatrixOperand, 1, "v_mul_f32", "v_mfma_f32_16x16x32_bf16"},  // 1
    {"gfx950", MatrixOperand, 1, "v_permlane16_swap_b32",
     "v_mfma_f32_32x32x16_bf16 v_mfma_f32_32x32x16_f16"},  // 8
    {"gfx950", MatrixOperand, 1, "v_mov_b64",
     "v_mfma_scale_f32_32x32x64_f8f6f4 v_smfmac_f32_16x16x128_fp8_fp8"},  // 2
    {"gfx950", MatrixResult, 2, "v_mfma_f32_16x16x32_fp8_fp8", "v_pk_fma_f32"},  // 6
    {"gfx950", MatrixResult, 3, "v_smfmac_f32_16x16x128_fp8_fp8", "v_add_f32"},  // 3
    {"gfx950", MatrixResult, 3, "v_mfma_f32_16x16x16_bf16", "v_max3_f32"},  // 10
    {"gfx950", MatrixResult, 4, "v_mfma_f32_16x16x32_fp8_fp8", "v_fma_f32"},  // 36
    {"gfx950", MatrixResult, 4, "v_mfma_f32_16x16x128_f8f6f4", "v_pk_fma_f32"},  // 20
    {"gfx950", MatrixResult, 5, "v_mfma_f32_16x16x32_fp8_fp8", "v_or_b32_dpp"},  // 3
    {"gfx950", MatrixResult, 6, "v_mfma_f32_16x16x128_f8f6f4", "v_add_f32"},  // 1
    {"gfx950", MatrixResult, 6, "v_mfma_i32_16x16x32_i8", "v_cvt_f32_i32"},  // 16
    {"gfx950", MatrixResult, 6, "v_mfma_f32_16x16x32_fp8_fp8", "v_max3_f32"},  // 2
    {"gfx950", MatrixResult, 6, "v_mfma_f32_16x16x16_bf16 v_mfma_f32_16x16x16_f16",
     "v_subrev_f32_dpp"},  // 12
    {"gfx950", MatrixResult, 7, "v_mfma_f32_16x16x16_bf16 v_mfma_f32_16x16x16_f16",
     "v_fma_f32"},  // 8
    {"gfx950", MatrixResult, 10, "v_mfma_f32_16x16x128_f8f6f4", "v_fma_f32 v_pk_mul_f32"},  // 10
    {"gfx950", MatrixResult, 13, "v_mfma_f32_32x32x64_f8f6f4", "v_mov_b32"},  // 13
    {"gfx950", MatrixResult, 14, "v_mfma_f32_32x32x64_f8f6f4", "v_max3_f32"},  // 17
    {"gfx950", OverwrittenResult, 3, "v_smfmac_f32_16x16x128_fp8_fp8", "v_add_f32"},  // 3
    {"gfx950", OverwrittenResult, 6, "v_mfma_i32_16x16x32_i8", "v_cvt_f32_i32"},  // 16
    {"gfx950", OverwrittenResult, 6, "v_mfma_f32_16x16x16_bf16 v_mfma_f32_16x16x16_f16",
     "v_subrev_f32_dpp"},  // 12
    {"gfx950", OverwrittenResult, 7, "v_mfma_f32_16x16x16_bf16 v_mfma_f32_16x16x16_f16",
     "v_fma_f32 v_mov_b32"},  // 12
    {"gfx950", OverwrittenResult, 10, "v_mfma_f32_16x16x128_f8f6f4", "v_pk_mul_f32"},  // 6
    {"gfx950", ScalarResult, 0, "v_add_co_u32", "v_addc_co_u32"},  // 93
    {"gfx950", ScalarResult, 0,
     "v_cmp_class_f32 v_cmp_eq_f32 v_cmp_eq_u32 v_cmp_ge_f32 v_cmp_ge_u32 v_cmp_gt_f32 "
     "v_cmp_lt_f32 v_cmp_lt_u32",
     "v_cndmask_b32"},  // 158
    {"gfx950", ScalarResult, 0, "v_readlane_b32", "v_mov_b32 v_writelane_b32"},  // 24
    {"gfx950", ScalarResult, 1,
     "v_cmp_ge_i32 v_cmp_gt_i32 v_cmp_le_i32 v_cmp_le_u32 v_cmp_le_u64 v_cmp_lt_i32 v_cmp_u_f32",
     "v_cndmask_b32"},  // 943
    {"gfx950", Shuffled, 0, "v_mov_b32", "v_mov_b32_dpp"},  // 3
    {"gfx950", Shuffled, 0, "v_permlane32_swap_b32", "v_permlane32_swap_b32"},  // 1
    {"gfx950", Shuffled, 1, "v_max3_f32", "v_max_f32_dpp"},  // 14
    {"gfx950", Shuffled, 1, "v_cndmask_b32", "v_mov_b32_dpp"},  // 20
    {"gfx950", Shuffled, 1, "v_cvt_pk_fp8_f32 v_permlane32_swap_b32",
     "v_permlane16_swap_b32"},  // 14
    {"gfx950", Shuffled, 1, "v_permlane16_swap_b32", "v_permlane32_swap_b32"},  // 5
  });
}();
// clang-format on

bool lists(std::string_view names, const Op& op) {
  const std::string_view name = base_mnemonic(op);
  for (size_t at = names.find(name); at != names.npos; at = names.find(name, at + 1)) {
    const size_t end = at + name.size();
    if ((at == 0 || names[at - 1] == ' ') && (end == names.size() || names[end] == ' '))
      return true;
  }
  return false;
}

}  // namespace

std::span<const ShippedHazard> shipped_hazards() { return kShippedHazards; }

bool is_shipped(const Hazard& hazard, const Op& second, const Arch& arch) {
  return std::ranges::any_of(kShippedHazards, [&](const ShippedHazard& row) {
    return row.rule == hazard.rule && hazard.passed >= row.wait_states && row.arch == arch.name &&
           lists(row.first, *hazard.first) && lists(row.second, second);
  });
}

}  // namespace rocke::emu
