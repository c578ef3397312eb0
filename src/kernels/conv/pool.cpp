// Max and average pooling, and im2col. A thread walks the window of one pixel, for a run of
// channels.
#include <cmath>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/conv/geometry.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kPoolThreads = 256;

enum class Function : uint8_t { MaxPool, AvgPool, Im2col };
const std::vector<std::string_view> kNames = {"max_pool", "avg_pool", "im2col"};

struct PoolSpec {
  Function function = Function::MaxPool;
  PatchForm patches;
  int width = 1;
};

std::vector<Setting> settings_of(PoolSpec& spec) {
  return {{"function", spec.function, kNames},
          {"dtype", spec.patches.dtype},
          {"rank", spec.patches.rank},
          {"far", spec.patches.far},
          {"width", spec.width}};
}

// An average's taps are summed times this. f32 holds every bf16 in such units, and more of their
// sums.
double unit_of(DType dtype) { return dtype == DType::BF16 ? 0x1p-16 : 1; }

// Of a run whose window has `count` taps that sum to `total`.
Value average(const PatchReader& patches, const PatchReader::Position& pixel, Value run,
              Value total, Value count) {
  Builder& b = *total.builder;
  const int width = total.type().count;
  const DType dtype = patches.base.type().element;
  const Value share = splat(1 / unit_of(dtype) / convert(count, DType::F32), width);
  Value mean = total * share;
  if (dtype != DType::F32) return mean;
  // The sum may overflow where the mean does not. Such a window is summed again in smaller units.
  constexpr double kUnit = 0x1p32;
  Value any = slice(total, 0);
  for (int i = 1; i < width; ++i) any = any + slice(total, i);
  b.branch(is_finite(any) ^ 1, {&mean}, [&] {
    Value units = b.zero(total.type());
    b.loop(b.integer(0), patches.taps, b.integer(1), {&units}, [&](Value index) {
      const Value x = patches.read(pixel, patches.tap(index), run * width, width);
      units = fma(convert(x, DType::F32), 1 / kUnit, units);
    });
    mean = select(is_finite(total), mean, units * share * kUnit);
  });
  return mean;
}

ir::KernelDef build_pool(std::string_view text, const Target& target) {
  const auto spec = parse_spec<PoolSpec>(text);
  const DType dtype = spec.patches.dtype;
  check_form("x", {1, spec.width}, dtype);
  Builder b(format("{}_{}", kNames[static_cast<size_t>(spec.function)], name(dtype)), &target);
  b.definition().block_size = kPoolThreads;
  const PatchReader patches(b, spec.patches);
  const PatchDivisor runs(b, "runs");
  const Value out = pointer_parameter(b, "out", dtype);
  // An average counts the taps within these bounds.
  std::vector<Point> counted;
  for (int i = 0; i < spec.patches.rank; ++i)
    counted.push_back({b.parameter(format("first{}", i), DType::I32),
                       b.parameter(format("end{}", i), DType::I32)});

  const Point job = runs.divide(linear_workgroup(b) * kPoolThreads + b.op(Opcode::ThreadIdX));
  const PatchReader::Position pixel = patches.pixel(job[0]);
  const auto write = [&](Value row, Value values) {
    write_if(pixel.exists, offset_by(out, (row * wide(runs.value) + wide(job[1])) * spec.width),
             convert(values, dtype));
  };
  Value total = b.real(spec.function == Function::MaxPool ? -HUGE_VAL : 0,
                       ir::Type::vector(DType::F32, spec.width));
  Value count = b.integer(0);
  b.loop(b.integer(0), patches.taps, b.integer(1), {&total, &count}, [&](Value index) {
    const PatchReader::Position tap = patches.tap(index);
    const Value x = patches.read(pixel, tap, job[1] * spec.width, spec.width);
    if (spec.function == Function::Im2col)
      return write(wide(job[0]) * wide(patches.taps) + wide(index), x);
    Value counts = tap.exists;
    for (int i = 0; i < spec.patches.rank; ++i)
      counts = counts & (pixel.at[i] + tap.at[i] >= counted[i][0]) &
               (pixel.at[i] + tap.at[i] < counted[i][1]);
    count = count + convert(counts, DType::I32);
    total = spec.function == Function::AvgPool
                ? fma(convert(x, DType::F32), unit_of(dtype), total)
                : select(counts, larger(total, convert(x, DType::F32)), total);
  });
  if (spec.function == Function::AvgPool) total = average(patches, pixel, job[1], total, count);
  if (spec.function != Function::Im2col) write(wide(job[0]), total);
  return std::move(b).finish();
}

Patches patches_of(const Call& call, Function function) {
  const TensorArg& x = call["x"];
  require_float("x", x.dtype);
  const int rank = spatial_rank("x", x.shape);
  if (!call.has("kernel_size")) fail("it needs kernel_size.");
  const Extents taps = per_axis(call, "kernel_size", rank);
  if (function == Function::Im2col) return {x, window_axes(call, x.shape, taps)};
  Patches patches{x, window_axes(call, x.shape, taps, taps, call.get<bool>("ceil_mode"))};
  const auto padding = padding_of(call, rank);
  for (int i = 0; i < rank; ++i)
    if (x.size(i + 1) == 0 ||
        std::max(padding[i][0], padding[i][1]) > (taps[i] - 1) * patches.axes[i].dilation)
      fail("along spatial axis {} a window would hold nothing but padding. Pad less.", i);
  return patches;
}

}  // namespace

const Family& pool_family() {
  static const Family family{"pool", build_pool};
  return family;
}

namespace {

void plan(const Call& call, Function function, Planner& planner) {
  Patches patches = patches_of(call, function);
  patches.x = with_contiguous_channels(planner, patches.x);
  const TensorArg& x = patches.x;
  const PoolSpec spec{function, patches.form(), run_width(x, 16 / bytes(x.dtype))};
  const int64_t runs = x.size(-1) / spec.width;
  const TensorArg& out = call["out"];
  if (patches.pixels() * runs > kMaxExtent)
    fail("it would take {} threads; the limit is {}. Split the batch.", patches.pixels() * runs,
         kMaxExtent);
  const bool in_place = is_dense(out) && out.address % 16 == 0;
  const TensorArg result = in_place ? out : planner.workspace(out.dtype, out.shape);
  LaunchPlan launch{linear_grid(ceil_div<int64_t>(patches.pixels() * runs, kPoolThreads)),
                    {kPoolThreads}};
  patches.add_arguments(launch.arguments);
  PatchDivisor::add_arguments(launch.arguments, runs);
  launch.arguments.emplace_back(Pointer{result.address});
  const bool padding_counts = function == Function::AvgPool && call.get("count_include_pad", true);
  int axis = 1;
  for (const auto& [before, after] : padding_of(call, spec.patches.rank))
    launch.arguments.insert(launch.arguments.end(),
                            {int32_argument(padding_counts ? -before : 0),
                             int32_argument(x.size(axis++) + (padding_counts ? after : 0))});
  planner.add({&pool_family(), spec_text(spec), std::move(launch)});
  if (!in_place) add_copy(planner, result, out);
}

Operation pool_operation(Function function, std::vector<OptionInfo> options) {
  options.push_back({"kernel_size", OptionKind::Integers});
  return {.name = std::string(kNames[static_cast<size_t>(function)]),
          .ports = {{"x"}, {"out", Port::Role::Output}},
          .options = with_window_options(std::move(options)),
          .check =
              [function](Call& call) {
                const Patches patches = patches_of(call, function);
                call.output(
                    "out", patches.x.dtype,
                    patches.result_shape(patches.x.size(-1) *
                                         (function == Function::Im2col ? patches.taps() : 1)));
              },
          .candidates = [](const Call&, const Machine&) { return std::vector<Candidate>(1); },
          .plan =
              [function](const Call& call, std::string_view config, Planner& planner) {
                if (!config.empty()) fail("it has no configuration to choose.");
                plan(call, function, planner);
              },
          .families = {&pool_family()},
          .samples = {"x=bf16[64,112,112,64] kernel_size=3 stride=2 padding=1"}};
}

}  // namespace

const Operation& max_pool_operation() {
  static const Operation op = pool_operation(Function::MaxPool, {{"ceil_mode", OptionKind::Flag}});
  return op;
}

const Operation& avg_pool_operation() {
  static const Operation op =
      pool_operation(Function::AvgPool,
                     {{"ceil_mode", OptionKind::Flag}, {"count_include_pad", OptionKind::Flag}});
  return op;
}

const Operation& im2col_operation() {
  static const Operation op = pool_operation(Function::Im2col, {});
  return op;
}

}  // namespace rocke
