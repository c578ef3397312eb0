#include "target/target.h"

#include <gtest/gtest.h>

#include "support/error.h"
#include "target/names.h"

namespace rocke {
namespace {

TEST(Target, TakesTheUsualSpellings) {
  EXPECT_EQ(canonical_arch("gfx942:sramecc+:xnack-"), "gfx942");
  EXPECT_EQ(canonical_arch(" MI300X "), "gfx942");
  EXPECT_EQ(canonical_arch("GFX950"), "gfx950");
  EXPECT_EQ(canonical_arch("H100"), "sm_90a");
}

TEST(Target, RefusesNearMisses) {
  for (const char* spelling : {"gfx9420", "gfx94", "", "gfx942:", "gfx942:turbo+", ":xnack-"})
    EXPECT_THROW(target(spelling), ValueError) << spelling;
}

TEST(Target, NamesItsFeaturesInOrder) {
  EXPECT_EQ(find_feature("tma"), Feature::Tma);
  EXPECT_EQ(name(Feature::ShortFp8Sums), "short_fp8_sums");
}

}  // namespace
}  // namespace rocke
