#include "toolchain/errata.h"

#include <gtest/gtest.h>

#include "support/format.h"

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

}  // namespace
}  // namespace rocke
