#include "runtime/driver.h"

#include <gtest/gtest.h>

namespace rocke {
namespace {

DriverStatus diagnosis(const Symptoms& symptoms, const std::string& library = "") {
  DriverStatus status{.library = library};
  diagnose(status, {.node = "/dev/kfd", .permission_advice = "Join its group"}, symptoms);
  return status;
}

TEST(Diagnosis, AMachineWithoutTheGpuIsNotBroken) {
  EXPECT_FALSE(diagnosis({.failure = "no library."}).broken);
}

TEST(Diagnosis, AGpuWithoutItsLibraryIsBroken) {
  const DriverStatus status = diagnosis({true, true, std::nullopt, "no library."});
  EXPECT_TRUE(status.broken);
  EXPECT_EQ(status.problem, "no library.");
}

TEST(Diagnosis, NamesAMissingPermission) {
  const DriverStatus status = diagnosis({true, false, std::nullopt, "no GPU."}, "libamdhip64.so");
  EXPECT_TRUE(status.broken);
  EXPECT_EQ(status.problem, "You may not open /dev/kfd. Join its group.");
}

TEST(Diagnosis, AGpuThatTheUserHidIsNotBroken) {
  const DriverStatus status =
      diagnosis({true, true, "HIP_VISIBLE_DEVICES", "no GPU."}, "libamdhip64.so");
  EXPECT_FALSE(status.broken);
  EXPECT_NE(status.problem.find("HIP_VISIBLE_DEVICES"), std::string::npos);
}

}  // namespace
}  // namespace rocke
