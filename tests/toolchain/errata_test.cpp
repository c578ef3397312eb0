#include "toolchain/errata.h"

#include <gtest/gtest.h>

#include "support/format.h"
#include "toolchain/assembler.h"

namespace rocke {
namespace {

constexpr std::string_view kLongProduct = "v_mfma_f32_16x16x32_f16 v[0:3], v[4:7], v[4:7], v[0:3]";
constexpr std::string_view kShortProduct = "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[4:5], v[0:3]";

using Lines = std::vector<std::string_view>;

std::string as_listing(const Lines& lines) {
  return join(lines, "\n", [](std::string_view line) {
    return format("{}{}", line.ends_with(':') ? "" : "\t", line);
  });
}

std::optional<std::string> mended_for_gfx950(const Lines& lines) {
  return mend_errata(as_listing(lines), target("gfx950"), nullptr);
}

TEST(Errata, TheShortestPathDecidesTheWait) {
  EXPECT_EQ(mended_for_gfx950(
                {kLongProduct, "s_cbranch_scc1 .LBB0_1", "s_nop 7", ".LBB0_1:", kShortProduct}),
            as_listing({kLongProduct, "s_cbranch_scc1 .LBB0_1", "s_nop 7", ".LBB0_1:", "s_nop 4",
                        kShortProduct}));
}

TEST(Errata, ALoopsBackEdgeIsAPath) {
  EXPECT_EQ(
      mended_for_gfx950({".LBB0_1:", kShortProduct, "s_nop 5", kLongProduct, "s_branch .LBB0_1"}),
      as_listing(
          {".LBB0_1:", "s_nop 4", kShortProduct, "s_nop 5", kLongProduct, "s_branch .LBB0_1"}));
}

TEST(Errata, NothingFallsThroughAJump) {
  EXPECT_FALSE(mended_for_gfx950(
      {kLongProduct, "s_branch .LBB0_10", ".LBB0_1:", kShortProduct, ".LBB0_10:", "s_endpgm"}));
}

TEST(Errata, TheSlowestProductGetsItsTwentiethWaitState) {
  constexpr std::string_view kUse = "v_add_f32_e32 v40, v0, v0";
  constexpr std::string_view kFp8 =
      "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:23], v[16:23], v[0:15]";
  constexpr std::string_view kFp4 =
      "v_mfma_f32_32x32x64_f8f6f4 v[0:15], v[16:19], v[16:19], v[0:15] cbsz:4 blgp:4";
  EXPECT_EQ(mended_for_gfx950({kFp8, "s_nop 15", "s_nop 2", kUse}),
            as_listing({kFp8, "s_nop 15", "s_nop 2", "s_nop 0", kUse}));
  EXPECT_FALSE(mended_for_gfx950({kFp8, "s_nop 15", "s_nop 3", kUse}));
  EXPECT_FALSE(mended_for_gfx950({kFp8, kFp8}));
  EXPECT_FALSE(mended_for_gfx950({kFp4, "s_nop 11", kUse}));
}

// Checks that the object code's scan and the mend both find that `wait` is missing before the last
// line, and that neither finds anything once it is there.
void expect_missing(std::string_view arch, Lines lines, std::string_view wait) {
  const auto suspected = [&] {
    const std::vector<uint8_t> binary = assemble(as_listing(lines), arch);
    return may_meet_errata({reinterpret_cast<const char*>(binary.data()), binary.size()},
                           target(arch));
  };
  SCOPED_TRACE(as_listing(lines));
  EXPECT_TRUE(suspected());
  const auto mended = mend_errata(as_listing(lines), target(arch), nullptr);
  lines.insert(lines.end() - 1, wait);
  EXPECT_EQ(mended, as_listing(lines));
  EXPECT_FALSE(suspected());
  EXPECT_FALSE(mend_errata(as_listing(lines), target(arch), nullptr));
}

// The shorter way from `first` to `second` has one wait state.
Lines across_a_join(std::string_view first, std::string_view second) {
  return {first, "s_cbranch_scc1 .LBB0_1", "s_nop 15", "s_nop 15", ".LBB0_1:", second};
}

TEST(Errata, EveryHazardOfTwoWaitStatesOrMoreIsMendedAtAJoin) {
  constexpr std::string_view kCdna2 = "v_mfma_f32_16x16x16f16 v[0:3], v[4:5], v[4:5], v[8:11]";
  constexpr std::string_view kSingle = "v_mfma_f32_16x16x4_f32 v[0:3], v4, v4, v[8:11]";
  constexpr std::string_view kHalf = "v_mfma_f32_16x16x16_f16 v[0:3], v[4:5], v[4:5], v[8:11]";
  constexpr std::string_view kMove = "v_mov_b32 v4, v0", kLane = "v_readfirstlane_b32 s0, v0";
  constexpr std::string_view kStore = "global_store_dwordx4 v9, v[2:5], s[0:1]";
  const std::vector<std::array<std::string_view, 4>> cases = {
      {"gfx90a", kCdna2, kMove, "s_nop 9"},
      {"gfx942", kHalf, kMove, "s_nop 5"},
      {"gfx950", kHalf, kMove, "s_nop 6"},
      {"gfx950", kSingle, kMove, "s_nop 8"},
      {"gfx942", kHalf, kStore, "s_nop 5"},
      {"gfx942", kHalf, "v_mov_b32 v3, 0", "s_nop 5"},
      {"gfx942", kHalf, "v_mov_b32 v8, 0", "s_nop 1"},
      {"gfx942", kHalf, "v_mfma_f32_16x16x16_f16 v[8:11], v[0:1], v[4:5], 0", "s_nop 5"},
      {"gfx942", kHalf, "v_mfma_f32_16x16x16_f16 v[2:5], v[6:7], v[6:7], v[2:5]", "s_nop 3"},
      {"gfx90a", kMove, kCdna2, "s_nop 0"},
      {"gfx90a", kMove, "v_mov_b32_dpp v5, v4 row_ror:1", "s_nop 0"},
      {"gfx950", kMove, "v_permlane32_swap_b32 v4, v5", "s_nop 0"},
      {"gfx942", "v_dot4_i32_i8 v0, v1, v2, v3", kMove, "s_nop 1"},
      {"gfx90a", kLane, kStore, "s_nop 3"},
      {"gfx90a", kLane, "v_readlane_b32 s1, v1, s0", "s_nop 2"},
      {"gfx942", kLane, "v_add_u32 v1, s0, v1", "s_nop 0"},
      {"gfx90a", "v_div_scale_f32 v0, vcc, v1, v1, v2", "v_div_fmas_f32 v3, v4, v5, v6", "s_nop 2"},
      {"gfx942", kStore, kMove, "s_nop 0"},
      {"gfx1100", "v_exp_f32 v0, v1", kMove, "s_waitcnt_depctr 0xfff"},
      {"gfx1100", "v_exp_f32 v0, v1", "v_dual_mov_b32 v3, v1 :: v_dual_mov_b32 v2, v0",
       "s_waitcnt_depctr 0xfff"}};
  for (const auto& [arch, first, second, wait] : cases)
    expect_missing(arch, across_a_join(first, second), wait);
}

TEST(Errata, AJumpAfterATakenBranchIsNoWaitState) {
  expect_missing("gfx942",
                 {".LBB0_1:", "v_cmp_eq_u32 vcc, 0, v0", "s_cbranch_scc1 .LBB0_2",
                  "s_branch .LBB0_1", ".LBB0_2:", "v_cndmask_b32 v1, v2, v3, vcc"},
                 "s_nop 0");
}

TEST(Errata, AFarJumpIsAPath) {
  expect_missing("gfx950",
                 {kShortProduct, "s_getpc_b64 s[0:1]",
                  ".Lpost:", "s_add_u32 s0, s0, (.LBB0_1-.Lpost)&4294967295", "s_setpc_b64 s[0:1]",
                  "s_nop 15", "s_nop 15", ".LBB0_1:", "v_mov_b32 v4, v0"},
                 "s_nop 5");
}

TEST(Errata, TheScanKeepsInStepPastEveryLongEncoding) {
  // Each second word, taken as an instruction's first, would swallow the branch that follows.
  for (const std::string_view wide :
       {"v_mov_b32 v9, 0xd1000000", "v_fmamk_f32 v9, v9, 0xd1000000, v9",
        "v_fmaak_f32 v9, v9, v9, 0xd1000000", "v_madmk_f16 v9, v9, 0xff, v9",
        "v_madak_f16 v9, v9, v9, 0xff", "v_mov_b32_dpp v9, v9 row_ror:1",
        "v_add_u32_sdwa v9, v255, v9", "s_mov_b32 s9, 0xd1000000", "s_add_u32 s9, s9, 0xd1000000",
        "s_cmp_eq_u32 0xd1000000, s9", "s_setreg_imm32_b32 hwreg(HW_REG_MODE), 0xd1000000",
        "s_movk_i32 s9, 0xffff"}) {
    Lines lines = across_a_join(kShortProduct, "v_mov_b32 v4, v0");
    lines.insert(lines.begin() + 1, wide);
    expect_missing("gfx950", lines, "s_nop 5");
  }
}

bool found_by(decltype(may_meet_errata) scan, std::string_view arch, const Lines& lines) {
  const std::vector<uint8_t> binary = assemble(as_listing(lines), arch);
  return scan({reinterpret_cast<const char*>(binary.data()), binary.size()}, target(arch));
}

TEST(Errata, APairWithSourcesOfOneParityIsSplitWithItsReaderFirst) {
  const std::vector<std::pair<std::string_view, Lines>> cases = {
      {"v_dual_mov_b32 v0, v4 :: v_dual_mov_b32 v1, v6", {"v_mov_b32 v0, v4", "v_mov_b32 v1, v6"}},
      {"v_dual_mul_f32 v0, s0, v2 :: v_dual_cndmask_b32 v1, v5, v0",
       {"v_cndmask_b32 v1, v5, v0, vcc_lo", "v_mul_f32 v0, s0, v2"}}};
  for (const auto& [pair, apart] : cases) {
    for (const std::string_view arch : {"gfx1100", "gfx1151"}) {
      EXPECT_TRUE(found_by(may_meet_errata, arch, {pair}));
      EXPECT_EQ(mend_errata(as_listing({pair}), target(arch), nullptr), as_listing(apart));
      EXPECT_FALSE(found_by(may_meet_errata, arch, apart));
    }
    EXPECT_FALSE(found_by(may_meet_errata, "gfx1201", {pair}));
  }
  EXPECT_FALSE(
      found_by(may_meet_errata, "gfx1151", {"v_dual_mov_b32 v0, v4 :: v_dual_mov_b32 v1, v7"}));
}

TEST(Errata, AShiftAndAddOfOneLanesValueIsFoundThroughMoves) {
  constexpr std::string_view kLane = "v_readfirstlane_b32 s1, v0";
  constexpr std::string_view kShift = "s_lshl2_add_u32 s6, s5, s4";
  EXPECT_TRUE(found_by(may_shift_one_lane, "gfx942", {kShift, "s_mov_b64 s[4:5], s[0:1]", kLane}));
  EXPECT_FALSE(found_by(may_shift_one_lane, "gfx942", {kLane, kShift}));
}

}  // namespace
}  // namespace rocke
