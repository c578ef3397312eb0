// Sixteen threads use the C ABI at once, from a cold start, on shared handles.
// `make test-threads` runs this under ThreadSanitizer.
#include <gtest/gtest.h>

#include <array>
#include <barrier>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "rocke/rocke.h"

#define ASSERT_OK(call) ASSERT_EQ(call, ROCKE_OK) << rocke_last_error()

namespace {

constexpr int kThreads = 16;
const std::string kKept = KEPT_FILES "/v1/";

void at_once(const std::function<void(int)>& work) {
  std::barrier start(kThreads);
  std::vector<std::jthread> threads;
  for (int id = 0; id < kThreads; ++id)
    threads.emplace_back([&, id] {
      start.arrive_and_wait();
      work(id);
    });
}

const char* device_of(int id) { return id % 2 == 0 ? "emu:gfx942" : "emu:gfx1201"; }

struct Floats {
  Floats(std::vector<int64_t> extents, float value)
      : shape(std::move(extents)),
        values(shape[0] * (shape.size() > 1 ? shape[1] : 1), value),
        tensor{
            values.data(), {1, 0}, static_cast<int32_t>(shape.size()), {2, 32, 1}, shape.data()} {}
  bool all(float value) const { return values == std::vector(values.size(), value); }

  std::vector<int64_t> shape;
  std::vector<float> values;
  rocke_dltensor tensor;
};

TEST(Threads, ReplayCompileAndLaunchThroughOneKernelCache) {
  std::string folder = testing::TempDir() + "rocke-threads-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  setenv("ROCKE_CACHE_DIR", folder.c_str(), 1);
  setenv("ROCKE_CACHE_MB", "16", 1);
  rocke_recipe* recipe = nullptr;
  ASSERT_OK(rocke_recipe_read_file((kKept + "program.cbor").c_str(), &recipe));
  at_once([&](int id) {
    const int degree = 1 + id / 4;  // so that each kernel is compiled by two threads
    const rocke_parameter parameter{"DEGREE", nullptr, degree};
    rocke_device* device = nullptr;
    rocke_op* op = nullptr;
    ASSERT_OK(rocke_device_open(device_of(id), &device));
    ASSERT_OK(rocke_op_from_recipe(recipe, &parameter, 1, &op));
    const Floats x({300}, 2), out({300}, NAN);
    const rocke_tensor tensors[] = {{"x", &x.tensor}, {"out", &out.tensor}};
    ASSERT_OK(rocke_op_run(op, device, tensors, 2, nullptr, nullptr));
    EXPECT_TRUE(out.all(static_cast<float>((2 << degree) - 1)));
    rocke_op_free(op);
    rocke_device_free(device);
  });
  rocke_recipe_free(recipe);
  EXPECT_GT(std::filesystem::remove_all(folder), 8);
  setenv("ROCKE_CACHE_MB", "0", 1);
}

TEST(Threads, PlanAndRunOneLibraryOp) {
  rocke_op* gemm = nullptr;
  ASSERT_OK(rocke_op_find("gemm", &gemm));
  at_once([&](int id) {
    rocke_device* device = nullptr;
    ASSERT_OK(rocke_device_open(device_of(id), &device));
    const int64_t k = 512 + 8 * (id / 4);
    const std::vector<uint16_t> ones(16 * k, 0x3C00);
    std::array<int64_t, 2> wide = {16, k}, tall = {k, 16};
    void* data = const_cast<uint16_t*>(ones.data());
    const rocke_dltensor a{data, {1, 0}, 2, {2, 16, 1}, wide.data()};
    const rocke_dltensor b{data, {1, 0}, 2, {2, 16, 1}, tall.data()};
    const Floats out({16, 16}, NAN);
    const rocke_tensor tensors[] = {{"a", &a}, {"b", &b}, {"out", &out.tensor}};
    ASSERT_OK(rocke_op_run(gemm, device, tensors, 3, "split_k=2", nullptr));
    EXPECT_TRUE(out.all(static_cast<float>(k)));
    rocke_device_free(device);
  });
  rocke_op_free(gemm);
}

TEST(Threads, ReadOneBundleAndLaunchItsCode) {
  rocke_bundle* bundle = nullptr;
  ASSERT_OK(rocke_bundle_open_file((kKept + "bundle.cbor").c_str(), &bundle));
  at_once([&](int id) {
    rocke_device* device = nullptr;
    rocke_function* scale = nullptr;
    rocke_memory* memory = nullptr;
    std::vector<float> x(64, 3);
    const auto factor = static_cast<float>(id);
    ASSERT_OK(rocke_device_open(device_of(id), &device));
    ASSERT_OK(rocke_function_from_bundle(bundle, "scale", device, &scale));
    ASSERT_OK(rocke_memory_allocate(device, 256, &memory));
    rocke_device_free(device);  // what was made on it keeps it
    ASSERT_OK(rocke_memory_write(memory, 0, x.data(), 256, nullptr));
    const rocke_geometry geometry{{1, 1, 1}, {64, 1, 1}};
    const rocke_argument arguments[] = {{rocke_memory_address(memory), 0}, {&factor, 4}};
    ASSERT_OK(rocke_function_launch(scale, &geometry, arguments, 2, nullptr));
    ASSERT_OK(rocke_memory_read(memory, 0, x.data(), 256, nullptr));
    EXPECT_EQ(x, std::vector(64, 3 * factor));
    rocke_function_free(scale);
    rocke_memory_free(memory);
  });
  rocke_bundle_free(bundle);
}

TEST(Threads, EachKeepsItsOwnError) {
  std::barrier all_failed(kThreads);
  at_once([&](int id) {
    const std::string name = "missing" + std::to_string(id) + "op";
    rocke_op* op = nullptr;
    EXPECT_EQ(rocke_op_find(name.c_str(), &op), ROCKE_ERROR_VALUE);
    all_failed.arrive_and_wait();
    EXPECT_NE(std::string(rocke_last_error()).find(name), std::string::npos);
  });
}

// The control, which only the ThreadSanitizer build runs: a write must be seen inside the library.
TEST(Threads, DISABLED_RaceOnAnArgument) {
  rocke_recipe* recipe = nullptr;
  ASSERT_OK(rocke_recipe_read_file((kKept + "program.cbor").c_str(), &recipe));
  size_t count = 0;
  at_once([&](int) { rocke_recipe_parameters(recipe, &count); });
  rocke_recipe_free(recipe);
}

}  // namespace
