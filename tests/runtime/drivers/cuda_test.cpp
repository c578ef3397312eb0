#include <sys/mman.h>

#include <numeric>

#include "dispatch/plan.h"
#include "emit/llvm.h"
#include "ops/context.h"
#include "ops/devices.h"
#include "runtime/drivers.h"
#include "runtime/drivers/fake_cuda.h"
#include "runtime/errors.h"
#include "support/error.h"
#include "toolchain/compile.h"

namespace rocke {
namespace {

using testing::fails_with;
using testing::fake_cuda;
using testing::FakeCuda;

constexpr std::string_view kPtx = R"(// .entry commented(.param .u32 x)
.version 8.0
.target sm_90a
.visible .entry copy(
  .param .u64 .ptr .global .align 16 copy_param_0,  // .param .u32 unused
  .param .u32 copy_param_1, .param .align 64 .b8 copy_param_2[128])
.maxntid 384, 1, 1
{ .shared .align 16 .b8 own[1024]; ld.param.u32 %r1, [copy_param_1]; ret; }
.entry idle() { ret; }
)";

std::span<const uint8_t> as_bytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

class CudaDevice : public ::testing::Test {
 protected:
  void TearDown() override {
    function.reset();
    EXPECT_EQ(fake_cuda().live_objects, 0);
    fake_cuda() = {};
  }
  std::function<void()> launching() {
    return [this] { function->launch(launch); };
  }

  std::shared_ptr<Device> device = open_device("cuda:1");
  std::shared_ptr<Function> function = device->load(as_bytes(kPtx))->function("copy");
  int stream = 0;
  Launch launch{.plan = {.grid = {4, 3, 2},
                         .block = {128, 2},
                         .arguments = {Pointer{0x1000}, Scalar::of(int32_t{7}),
                                       TensorMap{0x2000, 2, {100, 50}, {208}, {64, 32}, 128}}},
                .stream = {&stream}};
};

TEST_F(CudaDevice, DescribesItself) {
  EXPECT_EQ(device->info().arch, "sm_90a");
  EXPECT_EQ(device->info().product, "Stand-in 1");
  EXPECT_EQ(device->info().compute_units, 132);
  EXPECT_EQ(open_device("cuda:2")->info().arch, "sm_80");
  EXPECT_EQ(open_device("CUDA:1"), device);
  EXPECT_EQ(cuda_status().version, "12.8");
  EXPECT_TRUE(fails_with<DeviceError>("last such device is cuda:2", [] { open_device("cuda:3"); }));
}

TEST_F(CudaDevice, StartsEarlyOnlyAKernelThatWaitsByItself) {
  const auto starts_early = [&](std::string_view body, int driver) {
    fake_cuda().version = driver;
    const std::string ptx = ".version 8.0\n.entry k()\n{\n" + std::string(body) + "\n}\n";
    device->load(as_bytes(ptx))->function("k")->launch({.plan = {.cluster = {1}}});
    return fake_cuda().launches.back().starts_early;
  };
  constexpr std::string_view kWaits = "{ .reg .pred rocke_starts_early; griddepcontrol.wait; }";
  EXPECT_FALSE(starts_early(kWaits, 12020));
  EXPECT_FALSE(starts_early("griddepcontrol.wait;", 12080));
  EXPECT_TRUE(starts_early(kWaits, 12080));
}

TEST_F(CudaDevice, LaunchesOnItsOwnDeviceAndLeavesTheCurrentOne) {
  fake_cuda().contexts = {0};
  launch.plan.cluster = {2};
  function->launch(launch);
  const FakeCuda::Launched& seen = fake_cuda().launches.at(0);
  EXPECT_EQ(fake_cuda().contexts, std::vector{0});
  EXPECT_EQ(seen.device, 1);
  EXPECT_EQ(seen.stream, &stream);
  EXPECT_EQ(seen.grid, launch.plan.grid);
  EXPECT_EQ(seen.block, launch.plan.block);
  EXPECT_EQ(seen.cluster, launch.plan.cluster);
  EXPECT_EQ(seen.values[0], Scalar::of(uint64_t{0x1000}).bytes);
  EXPECT_EQ(seen.values[1], Scalar::of(int32_t{7}).bytes);
}

TEST_F(CudaDevice, EncodesTensorMaps) {
  function->launch(launch);
  FakeCuda::Map map{};
  std::memcpy(&map, fake_cuda().launches.at(0).values[2].data(), sizeof(map));
  EXPECT_EQ(std::tuple(map.address, map.shape[0], map.shape[1], map.stride, map.box[0], map.box[1]),
            std::tuple(0x2000U, 100U, 50U, 208U, 64U, 32U));
  EXPECT_EQ(std::tuple(map.type, map.swizzle, map.fill), std::tuple(1, 3, 0));

  auto& given = std::get<TensorMap>(launch.plan.arguments[2]);
  given.stride_bytes = {200};
  EXPECT_TRUE(fails_with<ValueError>("strides (200) bytes", launching()));
  given.stride_bytes = {};
  EXPECT_TRUE(fails_with<ValueError>("2 box sizes and 0 strides", launching()));
  EXPECT_TRUE(fake_cuda().contexts.empty());
}

TEST_F(CudaDevice, OptsInToLargeSharedMemory) {
  for (const uint32_t bytes : {47 << 10, (47 << 10) + 1, 226 << 10}) {
    launch.plan.shared_bytes = bytes;
    function->launch(launch);
    EXPECT_EQ(fake_cuda().launches.back().shared_bytes, bytes);
  }
  ++launch.plan.shared_bytes;
  EXPECT_TRUE(fails_with<ValueError>("232448 bytes", launching()));
}

TEST_F(CudaDevice, RefusesBadLaunchesBeforeTheDriverSeesThem) {
  launch.plan.grid.y = 65536;
  EXPECT_TRUE(fails_with<ValueError>("axis y", launching()));
  launch.plan.grid = {3};
  launch.plan.cluster = {2};
  EXPECT_TRUE(fails_with<ValueError>("whole number of clusters", launching()));
  launch.plan.arguments[1] = Pointer{};
  EXPECT_TRUE(fails_with<TypeError>("argument 1 takes 4 bytes", launching()));
  launch.plan.arguments.pop_back();
  EXPECT_TRUE(fails_with<TypeError>("takes 3 arguments", launching()));
  EXPECT_TRUE(fake_cuda().launches.empty());
}

TEST_F(CudaDevice, AsksForOccupancyOnce) {
  const LaunchPlan single{.grid = {0}, .block = {384}, .shared_bytes = 100 << 10};
  LaunchPlan paired = single;
  paired.cluster = {2};
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(function->resident_clusters(single), 264);
    EXPECT_EQ(function->resident_clusters(paired), 132);
  }
  EXPECT_EQ(fake_cuda().occupancy_queries, 2);
}

TEST_F(CudaDevice, AnOccupancyOfZeroIsNoEmptyGrid) {
  fake_cuda().nothing_fits = true;
  EXPECT_EQ(function->resident_clusters({.block = {384}}), 132);
  EXPECT_EQ(function->resident_clusters({.block = {384}, .cluster = {2}}), 1);
}

// The PTX of the default kernel for a square GEMM, and a launch of it.
std::pair<std::vector<uint8_t>, LaunchPlan> large_gemm() {
  const Target& hopper = target("sm_90a");
  const Plan plan = plan_call(parse_call("gemm a=f16[4096,4096] b=f16[4096,4096]"), {hopper, 132});
  const Step& step = main_step(plan);
  return {compile_llvm(lower_to_llvm(step.family->build(step.spec, hopper), hopper), hopper),
          step.launch};
}

TEST_F(CudaDevice, GivesAKernelItsOwnSharedMemoryOnTheOldestDriver) {
  fake_cuda().version = 12000;
  auto [ptx, plan] = large_gemm();
  const auto module = device->load(ptx);
  function = module->function(module->kernel_names().at(0));
  EXPECT_EQ(function->resident_clusters(plan) * plan.cluster.x, 132);
  function->launch({plan});
  const unsigned own = fake_cuda().launches.back().shared_bytes;
  EXPECT_GT(own, 200U << 10);

  plan.shared_bytes = (227 << 10) - own;
  function->launch({plan});
  EXPECT_EQ(fake_cuda().launches.back().shared_bytes, 227U << 10);
  ++plan.shared_bytes;
  EXPECT_TRUE(
      fails_with<ValueError>("232448 bytes", [&, over = plan] { function->launch({over}); }));
}

TEST_F(CudaDevice, EachKernelOfAModuleGetsTheSharedMemoryThatItUses) {
  const auto module = device->load(as_bytes(R"(.version 8.0
.extern .shared .align 1024 .b8 rocke$lds$512[];
.extern .shared .align 1024 .b8 rocke$lds$65536[];
.entry small() { { ret; } ld.shared.u32 %r1, [rocke$lds$512+4]; /* rocke$lds$65536 */ }
.entry large() { mov.b64 %rd1, rocke$lds$65536; }
)"));
  for (const auto& [name, bytes] : {std::pair("small", 512U), std::pair("large", 65536U)}) {
    module->function(name)->launch({});
    EXPECT_EQ(fake_cuda().launches.back().shared_bytes, bytes);
  }
}

TEST_F(CudaDevice, LaunchesStoredPtxWhoseSharedMemoryIsStatic) {
  fake_cuda().version = 13000;
  function = device->load(as_bytes(".version 8.4\n.entry k() { .shared .b8 rocke_$_lds[230400]; }"))
                 ->function("k");
  function->launch({});
  EXPECT_EQ(fake_cuda().launches.at(0).shared_bytes, 0U);
  EXPECT_EQ(function->resident_clusters({}), 132);
}

TEST_F(CudaDevice, NamesTheDriverThatNewerPtxNeeds) {
  fake_cuda().version = 12020;
  for (const auto& [ptx, cuda] : {std::pair("8.4", "12.4"), {"8.7", "12.8"}, {"9.0", "13.0"}})
    EXPECT_TRUE(fails_with<DeviceError>(
        format("needs a driver for CUDA {} or later, but the driver is for CUDA 12.2", cuda),
        [&, text = format(".version {}\n", ptx)] { device->load(as_bytes(text)); }));
}

TEST_F(CudaDevice, ExplainsWhatItCannotLoad) {
  const auto loading = [&](std::string_view text) {
    return [=, this] { device->load(as_bytes(text)); };
  };
  EXPECT_TRUE(fails_with<CompileError>("line 2: nonsense", loading(".version 8.0\nnonsense")));
  EXPECT_TRUE(fails_with<ValueError>("an ELF file", loading("\177ELF")));
  EXPECT_TRUE(fails_with<ValueError>("not PTX", loading("")));
  EXPECT_TRUE(fails_with<ValueError>(R"(It has "copy", "idle".)",
                                     [&] { device->load(as_bytes(kPtx))->function("commented"); }));
  EXPECT_TRUE(fails_with<DeviceError>("allocate", [&] { device->allocate(uint64_t{1} << 40); }));
}

TEST_F(CudaDevice, TimesOnlyTheGivenWork) {
  function->launch(launch);
  EXPECT_DOUBLE_EQ(device->time(launch.stream, launching()), 1e-3);
  EXPECT_THROW(device->time({}, [] { fail("from the work"); }), ValueError);
}

TEST_F(CudaDevice, LeavesACaptureIntact) {
  fake_cuda().capturing = &stream;
  function = device->load(as_bytes(kPtx))->function("copy");
  function->launch(launch);
  EXPECT_TRUE(fails_with<DeviceError>("captured", [&] { device->synchronize(launch.stream); }));
  EXPECT_FALSE(fake_cuda().capture_spoiled);
}

// The stand-in's device memory is the host's, so a test can play the kernel.
class HostTensorOnGpu : public CudaDevice {
 protected:
  HostTensorOnGpu() { std::iota(host.begin(), host.end(), 0); }
  static Tensor view(int* first, std::vector<int64_t> shape, std::vector<int64_t> strides) {
    return {reinterpret_cast<uint64_t>(first), DType::I32, std::move(shape), std::move(strides)};
  }
  static int& at(const Tensor& tensor, int64_t row, int64_t column) {
    return reinterpret_cast<int*>(
        tensor.address)[row * tensor.strides[0] + column * tensor.strides[1]];
  }

  std::vector<int> host = std::vector<int>(20000);
};

TEST_F(HostTensorOnGpu, ComesBackWithoutTouchingItsGaps) {
  for (const std::vector<int64_t>& strides : std::vector<std::vector<int64_t>>{
           {4, 1}, {1, 3}, {7, 1}, {-9, 2}, {2, -3000}, {-3000, -1}, {4, 3}}) {
    std::iota(host.begin(), host.end(), 0);
    const Tensor out = view(&host[10001], {3, 4}, strides);
    OpContext context(*device, {});
    const Tensor copy = context.bind(out, /*is_output=*/true, "out");
    EXPECT_EQ(copy.address % 16, out.address % 16);
    std::ranges::fill(host, -1);  // as another thread might
    std::vector<int> expected = host;
    for (int row = 0; row < 3; ++row)
      for (int column = 0; column < 4; ++column) {
        const int64_t index = 10001 + row * strides[0] + column * strides[1];
        EXPECT_EQ(at(copy, row, column), index);
        expected[index] = at(copy, row, column) *= 2;
      }
    context.finish();
    EXPECT_TRUE(host == expected) << join(strides);
  }
}

TEST_F(HostTensorOnGpu, MovesOnlyThePagesOfASparseView) {
  constexpr size_t kBytes = size_t{5} << 30, kStride = (size_t{1} << 30) + 16;
  auto* pool = static_cast<int*>(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  pool[kStride + 15] = 7;
  OpContext context(*device, {});
  EXPECT_EQ(at(context.bind(view(pool, {2, 16}, {kStride, 1}), /*is_output=*/false, "a"), 1, 15),
            7);
  context.finish();
  EXPECT_EQ(fake_cuda().bytes_copied, 2 * 16 * sizeof(int));
  munmap(pool, kBytes);
}

TEST_F(HostTensorOnGpu, SharesMemoryWithAnArrayThatHoldsIt) {
  OpContext context(*device, {});
  const Tensor whole = context.bind(view(&host[0], {4, 4}, {4, 1}), /*is_output=*/false, "a");
  const Tensor part = context.bind(view(&host[5], {2, 2}, {4, 1}), /*is_output=*/true, "out");
  EXPECT_EQ(&at(part, 0, 0), &at(whole, 1, 1));
}

TEST_F(HostTensorOnGpu, SharesMemoryWithAnArrayThatItOverlaps) {
  const Tensor late = view(&host[6], {2, 4}, {4, 1}), early = view(&host[0], {2, 4}, {4, 1});
  OpContext context(*device, {});
  context.expect(std::array{&late, &early});
  const Tensor second = context.bind(late, /*is_output=*/false, "a");
  const Tensor first = context.bind(early, /*is_output=*/true, "out");
  EXPECT_EQ(&at(second, 0, 0), &at(first, 1, 2));
  EXPECT_EQ(at(second, 1, 3), host[13]);
}

TEST_F(HostTensorOnGpu, IsRefusedAsAnOutputUnlessItCanBeWritten) {
  OpContext context(*device, {});
  Tensor out;
  const auto binding = [&] { context.bind(out, /*is_output=*/true, "out"); };
  for (const std::vector<int64_t>& strides : {std::vector<int64_t>{0, 1}, {3, 1}, {3, 2}}) {
    out = view(host.data(), {3, 4}, strides);
    EXPECT_TRUE(fails_with<ValueError>("overlap", binding)) << join(strides);
  }
  out.strides = {4, 1};
  out.gpu = GpuId{DeviceKind::Cuda, 0};
  EXPECT_TRUE(fails_with<ValueError>("out is on cuda:0, but the call runs on cuda:1", binding));
  ++out.address;
  EXPECT_TRUE(fails_with<ValueError>("middle of a 4-byte element", binding));
  out.writable = false;
  EXPECT_TRUE(fails_with<ValueError>("out is read-only", binding));
}

}  // namespace
}  // namespace rocke
