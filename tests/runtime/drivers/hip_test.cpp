#include <cmath>

#include "dispatch/plan.h"
#include "emit/llvm.h"
#include "ops/context.h"
#include "ops/devices.h"
#include "ops/executor.h"
#include "runtime/drivers.h"
#include "runtime/drivers/fake_hip.h"
#include "runtime/errors.h"
#include "runtime/sample_kernels.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using testing::fails_with;
using testing::fake_hip;
using testing::sample_code_object;

class HipDevice : public ::testing::Test {
 protected:
  void TearDown() override {
    fill.reset();
    EXPECT_EQ(fake_hip().live_objects, 0);
    EXPECT_EQ(fake_hip().current_device, 0);
    EXPECT_EQ(fake_hip().last_error, 0);
    fake_hip() = {};
  }
  static LaunchPlan filling(uint64_t address, uint32_t count) {
    return {.block = {count}, .arguments = {Pointer{address}, Scalar::of(int32_t{7})}};
  }

  std::shared_ptr<Device> device = open_device("hip:1");
  // The caller's bytes and its Module are gone before the kernel is used.
  std::shared_ptr<Module> module = device->load(sample_code_object("gfx1201"));
  std::shared_ptr<Function> fill = std::exchange(module, nullptr)->function("fill");
  int stream_object = 0;
  Stream stream{&stream_object};
};

TEST_F(HipDevice, DescribesItself) {
  EXPECT_EQ(device->info().product, "Stand-in 1");
  EXPECT_EQ(device->info().compute_units, 64);
  EXPECT_EQ(open_device("hip")->info().arch, "gfx942");
  EXPECT_EQ(open_device("hip:2")->info().arch, "gfx90a");
  EXPECT_EQ(hip_status().version, "6.3");
  EXPECT_TRUE(fails_with<DeviceError>("last such device is hip:3", [] { open_device("hip:4"); }));
}

TEST_F(HipDevice, CountsTheWorkgroupsOfBothComputeUnitsOfAnRdnaProcessor) {
  EXPECT_EQ(fill->resident_clusters({.block = {256}}), 8 * 32);
  EXPECT_EQ(fill->resident_clusters({.block = {256}, .shared_bytes = 64 << 10}), 2 * 32);
}

TEST_F(HipDevice, AgreesWithHipOnTheOccupancyOfCdna) {
  const auto share = open_device("hip:0")->load(sample_code_object("gfx942"))->function("share");
  for (const uint32_t threads : {1, 64, 65, 192, 256})
    EXPECT_EQ(share->resident_clusters({.block = {threads}}),
              testing::hip_occupancy(static_cast<int>(threads)) * 304);
}

TEST_F(HipDevice, AnOccupancyOfZeroFromHipIsNoEmptyGrid) {
  fake_hip().version = 60032831;
  const Target& mi300 = target("gfx942");
  Plan plan = plan_call(parse_call("gemm a=f16[8192,8192] b=f16[8192,8192]"), {mi300, 304});
  Step& step = plan.steps.at(0);
  const auto gpu = open_device("hip:0");
  const auto loaded =
      gpu->load(compile_llvm(lower_to_llvm(step.family->build(step.spec, mi300), mi300), mi300));
  const auto gemm = loaded->function(loaded->kernel_names().at(0));
  ASSERT_EQ(testing::hip_occupancy(static_cast<int>(step.launch.block.x)), 0);
  step.persistent = true;
  EXPECT_EQ(Prepared(std::move(plan), gpu, {gemm}).plan.steps[0].launch.grid.x, 304U);
}

TEST_F(HipDevice, LaunchesAGridAsTallAsTheHardwareAllows) {
  const auto mi300 = open_device("hip:0");
  const auto memory = mi300->allocate(4);
  LaunchPlan plan = filling(memory.address, 1);
  plan.grid = {1, 70000};
  mi300->load(sample_code_object("gfx942"))->function("fill")->launch({plan});
  EXPECT_EQ(fake_hip().launches.at(0).grid, plan.grid);
  EXPECT_TRUE(
      fails_with<ValueError>("axis y; this device allows 65536", [&] { fill->launch({plan}); }));
}

TEST_F(HipDevice, RunsOnItsOwnDeviceAndTheGivenStream) {
  std::vector<int32_t> host(8, -1);
  const auto memory = device->allocate(32);
  device->copy_to_device(memory.address, host.data(), 32, stream);
  fill->launch({filling(memory.address, 5), stream});
  EXPECT_EQ(fake_hip().current_device, 0);
  EXPECT_EQ(fake_hip().launches.at(0).device, 1);
  EXPECT_EQ(fake_hip().launches.at(0).stream, stream.handle);
  device->copy_to_host(host.data(), memory.address, 32, stream);
  EXPECT_EQ(host, (std::vector{7, 7, 7, 7, 7, -1, -1, -1}));
}

TEST_F(HipDevice, BringsBackOnlyTheElementsOfAHostOutput) {
  std::vector<int32_t> host(6, -1);
  OpContext context(*device, stream);
  const Tensor out = context.bind({reinterpret_cast<uint64_t>(host.data()), DType::I32, {3}, {2}},
                                  /*is_output=*/true, "out");
  context.launch(*fill, filling(out.address, 5));
  context.finish();
  EXPECT_EQ(host, (std::vector{7, -1, 7, -1, 7, -1}));
}

TEST_F(HipDevice, ReportsAKernelsFaultWhenItWaits) {
  const auto memory = device->allocate(4);
  fill->launch({filling(memory.address, 256), stream});
  EXPECT_TRUE(
      fails_with<DeviceError>("hip:1: cannot finish", [&] { device->synchronize(stream); }));
}

TEST_F(HipDevice, TimesTheGivenWork) {
  const auto memory = device->allocate(4);
  const auto work = [&] {
    EXPECT_EQ(fake_hip().current_device, 0);
    fill->launch({filling(memory.address, 1), stream});
  };
  EXPECT_DOUBLE_EQ(device->time(stream, work), 1e-3);
}

TEST_F(HipDevice, RefusesAGridThatHipWouldWrap) {
  LaunchPlan plan = filling(0, 256);
  plan.grid.x = (1 << 24) + 1;
  EXPECT_THROW(fill->launch({plan}), ValueError);
  EXPECT_TRUE(fake_hip().launches.empty());
}

TEST_F(HipDevice, ExplainsWhatItCannotLoad) {
  EXPECT_TRUE(fails_with<ValueError>("is for gfx942, but hip:1 is a gfx1201",
                                     [&] { device->load(sample_code_object("gfx942")); }));
  const std::vector<uint8_t> bytes = sample_code_object("gfx1201");
  EXPECT_TRUE(fails_with<ValueError>("HSACO", [&] { device->load({bytes.data(), 100}); }));
  EXPECT_TRUE(fails_with<ValueError>("\"share\"", [&] { device->load(bytes)->function("x"); }));
  fake_hip().function_error = 500;
  EXPECT_TRUE(fails_with<DeviceError>("cannot find kernel \"fill\"",
                                      [&] { device->load(bytes)->function("fill"); }));
  fake_hip().load_error = 209;
  EXPECT_TRUE(fails_with<DeviceError>("HIP 6.3 refused", [&] { device->load(bytes); }));
}

// The op keeps its modules loaded, so this is no test of the fixture.
TEST(HipGemm, RunsFromHostArraysOnEachDevice) {
  constexpr int64_t kM = 19, kN = 23, kK = 40;
  const auto a_at = [](int64_t i, int64_t k) { return (i + 2 * k) % 7 - 3; };
  const auto b_at = [](int64_t k, int64_t j) { return (3 * k + j) % 5 - 2; };
  std::vector<uint16_t> a(kM * kK), b(kK * kN);
  std::vector<float> expected(kM * kN);
  for (int64_t i = 0; i < kM; ++i) {
    for (int64_t j = 0; j < kN; ++j) {
      for (int64_t k = 0; k < kK; ++k) {
        a[i * kK + k] = encode_float(a_at(i, k), DType::F16);
        b[k * kN + j] = encode_float(b_at(k, j), DType::F16);
        expected[i * kN + j] += a_at(i, k) * b_at(k, j);
      }
    }
  }
  const auto matrix = [](auto& values, DType dtype, int64_t rows, int64_t columns) {
    return Tensor{reinterpret_cast<uint64_t>(values.data()), dtype, {rows, columns}, {columns, 1}};
  };

  int stream_object = 0;
  for (const int index : {0, 1}) {
    std::vector<float> c(kM * kN, NAN);
    const Tensor left = matrix(a, DType::F16, kM, kK), right = matrix(b, DType::F16, kK, kN);
    const Tensor out = matrix(c, DType::F32, kM, kN);
    const auto gemm = Executor::of("gemm");
    const Call call(gemm->operation());
    Request request{std::vector<const Tensor*>(call.tensors.size()), call.options};
    request.tensors[call.port_index("a")] = &left;
    request.tensors[call.port_index("b")] = &right;
    request.tensors[call.port_index("out")] = &out;
    gemm->prepare(request, open_device(format("hip:{}", index)))
        ->run(request.tensors, {&stream_object});
    EXPECT_EQ(c, expected);
    EXPECT_EQ(fake_hip().launches.at(index).device, index);
    EXPECT_EQ(fake_hip().launches.at(index).stream, &stream_object);
    EXPECT_EQ(fake_hip().current_device, 0);
  }
  fake_hip() = {};
}

}  // namespace
}  // namespace rocke
