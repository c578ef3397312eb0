#include "kernels/estimator.h"

#include <gtest/gtest.h>

#include "kernels/operation.h"

namespace rocke {
namespace {

using Bound = Estimate::Bound;

Estimate first_of(std::string_view text, const Machine& machine) {
  Call call = parse_call(text);
  check_call(call);
  return ranked_candidates(call, machine)[0].estimate;
}

TEST(Estimator, NamesWhatBoundsACall) {
  for (const Target& gpu : targets()) {
    SCOPED_TRACE(gpu.name);
    const Machine machine{gpu, gpu.compute_units};
    EXPECT_EQ(first_of("gemm a=f16[8192,8192] b=f16[8192,8192]", machine).bound, Bound::Products);
    EXPECT_EQ(first_of("cast x=f32[65536,4096] out_dtype=f16", machine).bound, Bound::Memory);
    EXPECT_EQ(first_of("softmax x=f32[2,64]", machine).bound, Bound::Launch);
  }
}

TEST(Estimator, NoOpIsQuickerThanItsProductsAllow) {
  for (const Target& gpu : targets()) {
    const Machine machine{gpu, gpu.compute_units};
    const double most = 2 * gpu.rates.products * gpu.rates.byte_gain * gpu.compute_units;
    for (const Operation* op : operations()) {
      for (const std::string& sample : op->samples) {
        Call call = parse_call(*op, sample);
        check_call(call);
        const double seconds = ranked_candidates(call, machine)[0].estimate.seconds;
        const double least =
            gpu.rates.first_launch * 0.99 + (op->flops ? op->flops(call) / most : 0);
        EXPECT_GE(seconds, least) << gpu.name << ' ' << op->name << ' ' << sample;
        EXPECT_LT(seconds, 1) << gpu.name << ' ' << op->name << ' ' << sample;
      }
    }
  }
}

TEST(Estimator, TheBusiestComputeUnitSetsTheTime) {
  const Machine machine{target("gfx942"), 100};
  const auto seconds = [&](double workgroups) {
    const Work work{.workgroups = workgroups, .steps = 1000, .step = {.products = 1e7}};
    return estimate({&work, 1}, machine).seconds;
  };
  EXPECT_EQ(seconds(1), seconds(100));
  EXPECT_NEAR(seconds(101) / seconds(100), 2, 0.01);
}

TEST(Estimator, StagesAndOccupancyHideLatency) {
  const Machine machine{target("gfx950"), 1};
  const auto with = [&](double stages, double occupancy) {
    const Work work{.workgroups = 4, .occupancy = occupancy, .steps = 1e4, .stages = stages};
    return estimate({&work, 1}, machine);
  };
  EXPECT_EQ(with(1, 1).bound, Bound::Latency);
  EXPECT_NEAR(with(1, 1).seconds / with(4, 1).seconds, 4, 0.01);
  EXPECT_NEAR(with(1, 1).seconds / with(1, 4).seconds, 4, 0.01);
}

TEST(Estimator, ACardWithSlowerMemoryTakesLongerOnlyToMoveData) {
  const Machine usual{target("sm_90a"), 132};
  const auto slowdown = [&](std::string_view call, std::string_view card) {
    return first_of(call, usual.on_card(card)).seconds / first_of(call, usual).seconds;
  };
  EXPECT_GT(slowdown("softmax x=f32[65536,4096]", "NVIDIA H100 80GB HBM3"), 1.3);
  EXPECT_EQ(slowdown("softmax x=f32[65536,4096]", "NVIDIA H200"), 1);
  EXPECT_LT(slowdown("gemm a=f16[8192,8192] b=f16[8192,8192]", "h100"), 1.01);
}

}  // namespace
}  // namespace rocke
