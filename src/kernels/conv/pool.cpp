// Max and average pooling, and im2col. A thread has one pixel of the result and one run of `width`
// channels, and neighbouring threads have neighbouring runs:
//
//                    channels
//   pixel 0   | t0 | t1 | t2 | t3 |
//   pixel 1   | t4 | t5 | t6 | t7 |
//
// It walks the window's taps and reads its run at each, or zeros in the padding. im2col stores each
// run at once. Pooling keeps the largest or the sum in f32, and stores after the last tap.
#include <algorithm>
#include <cmath>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/conv/patches.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kPoolThreads = 256;
constexpr int kMostUnrolledTaps = 9;

enum class Function : uint8_t { MaxPool, AvgPool, Im2col };
const std::vector<std::string_view> kNames = {"max_pool", "avg_pool", "im2col"};

struct PoolSpec {
  Function function = Function::MaxPool;
  PatchForm patches;
  int width = 1;
  std::array<int, 2> taps{};  // of a small window over two axes, whose loads all start at once
};

std::vector<Setting> settings_of(PoolSpec& spec) {
  return {{"function", spec.function, kNames},
          {"dtype", spec.patches.dtype},
          {"rank", spec.patches.rank},
          {"far", spec.patches.far},
          {"width", spec.width},
          {"taps", spec.taps}};
}

Signature pool_signature(const PoolSpec& spec) {
  Signature signature = spec.patches.signature();
  signature.divisor("runs").tensor("out", spec.patches.dtype);
  // The taps within these bounds count.
  for (int i = 0; i < spec.patches.rank; ++i)
    signature.integers({of_axis("first", i), of_axis("end", i)});
  return signature;
}

// An average's taps are summed times this. f32 holds every bf16 in such units, and more of their
// sums.
double unit_of(DType dtype) { return dtype == DType::BF16 ? 0x1p-16 : 1; }

// Of a run whose window has `count` taps that sum to `total`.
Value average(const PatchReader& patches, const PatchReader::Position& pixel, Value run,
              Value total, Value count) {
  Builder& b = *total.builder;
  const int width = total.type().count;
  const DType dtype = patches.x.dtype();
  const Value share = splat(1 / unit_of(dtype) / convert(count, DType::F32), width);
  Value mean = total * share;
  if (dtype != DType::F32) return mean;
  // The sum may overflow where the mean does not. Such a window is summed again in smaller units.
  constexpr double kUnit = 0x1p32;
  Value any = slice(total, 0);
  for (int i = 1; i < width; ++i) any = any + slice(total, i);
  b.branch(is_not_finite(any), {&mean}, [&] {
    Value units = b.zero(total.type());
    b.loop(b.integer(0), patches.taps, b.integer(1), {&units}, [&](Value index) {
      const Value x = patches.read(pixel, patches.tap(index), run * width, width);
      units = fma(convert(x, DType::F32), 1 / kUnit, units);
    });
    mean = select(is_finite(total), mean, units * share * kUnit);
  });
  return mean;
}

ir::KernelDef build_pool(const Settings& settings, const Target& target) {
  const auto spec = settings.as<PoolSpec>();
  const DType dtype = spec.patches.dtype;
  check_form("x", {1, spec.width}, dtype);
  for (const int taps : spec.taps)
    check_range("taps", taps, 0, spec.patches.rank == 2 ? kMostUnrolledTaps : 0);
  Builder b(format("{}_{}", kNames[static_cast<size_t>(spec.function)], name(dtype)), &target);
  b.definition().block_size = kPoolThreads;
  const Parameters p = pool_signature(spec).declare(b);
  const PatchReader patches(p, spec.patches);
  const Divisor runs = p.divisor("runs");

  const Point job = runs.divide(linear_workgroup(b) * kPoolThreads + b.op(Opcode::ThreadIdX));
  const PatchReader::Position pixel = patches.pixel(job[0]);
  const auto write = [&](Value row, Value values) {
    write_if(pixel.exists,
             offset_by(p["out"], (row * wide(runs.value) + wide(job[1])) * spec.width),
             convert(values, dtype));
  };
  Value total = b.real(spec.function == Function::MaxPool ? -HUGE_VAL : 0,
                       ir::Type::vector(DType::F32, spec.width));
  Value count = b.integer(0);
  Value sizes = b.zero(total.type());  // a sum of magnitudes, which is NaN only if one of them is
  const auto read = [&](const PatchReader::Position& tap) {
    return patches.read(pixel, tap, job[1] * spec.width, spec.width);
  };
  const auto take = [&](Value index, const PatchReader::Position& tap, Value x) {
    if (spec.function == Function::Im2col)
      return write(wide(job[0]) * wide(patches.taps) + wide(index), x);
    Value counts = tap.exists;
    for (int i = 0; i < spec.patches.rank; ++i)
      counts = counts & (pixel.at[i] + tap.at[i] >= p[of_axis("first", i)]) &
               (pixel.at[i] + tap.at[i] < p[of_axis("end", i)]);
    count = count + convert(counts, DType::I32);
    x = convert(x, DType::F32);
    if (spec.function == Function::AvgPool) {
      total = fma(x, unit_of(dtype), total);
      return;
    }
    // Additions issue faster than the comparisons and selections that they replace.
    total = max(total, x + splat(select(counts, b.real(-0.0), -HUGE_VAL), spec.width));
    sizes = sizes + magnitude(x);
  };
  std::vector<std::pair<PatchReader::Position, Value>> all;
  for (int row = 0; row < spec.taps[0]; ++row) {
    for (int column = 0; column < spec.taps[1]; ++column) {
      const PatchReader::Position tap =
          patches.tap_at({p["dilation0"] * row, p["dilation1"] * column}, b.integer(1, DType::I1));
      all.emplace_back(tap, read(tap));
    }
  }
  for (int i = 0; i < std::ssize(all); ++i) take(b.integer(i), all[i].first, all[i].second);
  if (all.empty())
    b.loop(b.integer(0), patches.taps, b.integer(1), {&total, &count, &sizes}, [&](Value index) {
      const PatchReader::Position tap = patches.tap(index);
      take(index, tap, read(tap));
    });
  if (spec.function == Function::AvgPool) total = average(patches, pixel, job[1], total, count);
  if (spec.function == Function::MaxPool) total = select(is_nan(sizes), sizes, total);
  if (spec.function != Function::Im2col) write(wide(job[0]), total);
  return std::move(b).finish();
}

Function function_of(const Call& call) {
  return static_cast<Function>(std::ranges::find(kNames, call.operation().name) - kNames.begin());
}

Patches patches_of(const Call& call) {
  const TensorArg& x = call["x"];
  require_float("x", x.dtype);
  const int rank = spatial_rank("x", x.shape);
  if (!call.has("kernel_size")) fail("it needs kernel_size.");
  const Extents taps = per_axis(call, "kernel_size", rank);
  if (function_of(call) == Function::Im2col) return {x, window_axes(call, x.shape, taps)};
  Patches patches{x, window_axes(call, x.shape, taps, taps, call.get<bool>("ceil_mode"))};
  const auto padding = padding_of(call, rank);
  for (int i = 0; i < rank; ++i)
    if (x.size(i + 1) == 0 ||
        std::max(padding[i][0], padding[i][1]) > (taps[i] - 1) * patches.axes[i].dilation)
      fail("along spatial axis {} a window would hold nothing but padding. Pad less.", i);
  return patches;
}

const Family& pool_family() {
  static const Family family{"pool", build_pool};
  return family;
}

void check_pool(Call& call) {
  const Patches patches = patches_of(call);
  const int64_t taps = function_of(call) == Function::Im2col ? patches.taps() : 1;
  call.output("out", patches.x.dtype, patches.result_shape(patches.x.size(-1) * taps));
}

void plan_pool(const Call& call, const Settings& config, Planner& planner) {
  if (!config.empty()) fail("it has no configuration to choose.");
  const Function function = function_of(call);
  Patches patches = patches_of(call);
  patches.x = with_contiguous_channels(planner, patches.x);
  const TensorArg& x = patches.x;
  PoolSpec spec{function, patches.form(), run_width(x, 16 / bytes(x.dtype))};
  if (patches.axes.size() == 2 && patches.taps() <= kMostUnrolledTaps)
    spec.taps = {static_cast<int>(patches.axes[0].taps), static_cast<int>(patches.axes[1].taps)};
  const int64_t runs = x.size(-1) / spec.width;
  if (patches.pixels() * runs > kMaxExtent)
    fail("it would take {} threads; the limit is {}. Split the batch.", patches.pixels() * runs,
         kMaxExtent);
  DenseResults results(planner);
  NamedArguments arguments = patches.arguments();
  arguments.set("runs", runs).set("out", results.place_of(call["out"]));
  const bool padding_counts = function == Function::AvgPool && call.get("count_include_pad", true);
  const auto padding = padding_of(call, spec.patches.rank);
  for (int i = 0; i < spec.patches.rank; ++i)
    arguments.set(of_axis("first", i), padding_counts ? -padding[i][0] : 0)
        .set(of_axis("end", i), x.size(i + 1) + (padding_counts ? padding[i][1] : 0));
  LaunchPlan launch{linear_grid(ceil_div<int64_t>(patches.pixels() * runs, kPoolThreads)),
                    {kPoolThreads}};
  launch.arguments = pool_signature(spec).pack(arguments);
  planner.add({&pool_family(), Settings::of(spec), std::move(launch)});
  results.deliver();
}

// A step is one tap of a run of channels, for each thread.
std::vector<Candidate> pool_candidates(const Call& call, const Machine&) {
  const Patches patches = patches_of(call);
  const TensorArg& x = patches.x;
  const double runs =
      static_cast<double>(patches.pixels() * x.size(-1)) / run_width(x, 16 / bytes(x.dtype));
  return {{.work = {{.bytes = x.size_in_bytes() + call["out"].size_in_bytes(),
                     .workgroups = std::ceil(runs / kPoolThreads),
                     .occupancy = 8,
                     .steps = static_cast<double>(patches.taps()),
                     .step = {.operations = 75.0 * kPoolThreads, .bytes = 16.0 * kPoolThreads},
                     .stages = 3}}}};
}

Operation pool_operation(Function function, std::vector<OptionInfo> options) {
  options.push_back({"kernel_size", OptionKind::Integers});
  return {.name = std::string(kNames[static_cast<size_t>(function)]),
          .ports = {{"x"}, {"out", Port::Role::Output}},
          .options = with_window_options(std::move(options)),
          .check = check_pool,
          .candidates = pool_candidates,
          .plan = plan_pool,
          .families = {&pool_family()},
          .samples = {"x=bf16[64,112,112,64] kernel_size=3 stride=2 padding=1"}};
}

}  // namespace

Operation max_pool_operation() {
  return pool_operation(Function::MaxPool, {{"ceil_mode", OptionKind::Flag}});
}

Operation avg_pool_operation() {
  return pool_operation(Function::AvgPool,
                        {{"ceil_mode", OptionKind::Flag}, {"count_include_pad", OptionKind::Flag}});
}

Operation im2col_operation() { return pool_operation(Function::Im2col, {}); }

}  // namespace rocke
