#include "kernels/elementwise/transpose.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/tile_order.h"
#include "tile/view.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kThreads = 256;

struct TransposeSpec {
  Shape tile{64, 64};
  DType dtype = DType::I16;
  MemoryForm from, to;
  int axes = 0;  // of the batch
};

std::vector<Setting> settings_of(TransposeSpec& spec) {
  return {{"tile", spec.tile},
          {"dtype", spec.dtype},
          {"from", spec.from},
          {"to", spec.to},
          {"axes", spec.axes}};
}

void check_tile(Shape tile) {
  for (const int side : tile)
    if (side != 16 && side != 32 && side != 64 && side != 128)
      fail("a tile's sides are 16, 32, 64 or 128, not {}.", side);
}

// A thread takes runs from neighbouring rows, which are then runs in LDS too.
Layout in_blocks(Shape shape, int inner, int width) {
  width = std::min(width, shape[0] * shape[1] / kThreads);
  const int along = shape[inner] / width;
  const int rows = shape[1 - inner] * along / kThreads;
  return {{{along, inner, width}, {kThreads / along, 1 - inner, rows}},
          {{width, inner, 1}, {rows, 1 - inner, 1}}};
}

ir::KernelDef build(std::string_view text, const Target& target) {
  const auto spec = parse_spec<TransposeSpec>(text);
  check_tile(spec.tile);
  require_type("dtype", spec.dtype, {DType::I8, DType::I16, DType::I32, DType::I64});
  check_form("from", spec.from, spec.dtype);
  check_form("to", spec.to, spec.dtype);
  check_range("axes", spec.axes, 0, kMostRowAxes);
  Builder b(format("transpose_b{}_{}x{}", bits(spec.dtype), spec.tile[0], spec.tile[1]), &target);
  b.definition().block_size = kThreads;
  const Team team(b, kThreads);
  const Point extents = {b.parameter("rows", DType::I32), b.parameter("columns", DType::I32)};
  const Value tiles = b.parameter("tiles", DType::I32);
  Value index = linear_workgroup(b);
  const Value live = index < tiles;
  const auto take = [&](Value size) {
    const auto [quotient, remainder] = divide(index, size);
    index = quotient;
    return remainder;
  };
  Point origin;
  for (const int axis : {1, 0})
    origin[axis] = take(ir::ceil_div(extents[axis], spec.tile[axis])) * spec.tile[axis];
  std::vector<Value> batch;
  for (int axis = 0; axis < spec.axes; ++axis)
    batch.push_back(wide(take(b.parameter(format("size{}", axis), DType::I32))));
  const auto view = [&](const std::string& name, const MemoryForm& form) {
    TensorView made{pointer_parameter(b, name, spec.dtype),
                    form,
                    {extents[0], extents[1]},
                    std::vector<Value>(2)};
    const auto stride = [&](int axis) {
      return b.parameter(format("{}_stride{}", name, axis), DType::I64);
    };
    for (int axis = 0; axis < spec.axes; ++axis)
      made.base = offset_by(made.base, batch[axis] * stride(axis));
    for (const int axis : {0, 1}) made.strides[axis] = stride(spec.axes + axis);
    return made;
  };
  const TensorView to = view("out", spec.to);
  const TensorView from = view("x", spec.from);
  b.when(live, [&] {
    const Tile read = load(team, from.window(origin, spec.tile),
                           in_blocks(spec.tile, spec.from.inner, spec.from.width));
    store(team, to.window(origin, spec.tile),
          relayout(team, read, Layout::spread(spec.tile, spec.to.inner, spec.to.width, kThreads)));
  });
  return std::move(b).finish();
}

// Both tensors with the axis along which x is contiguous next to last. None if there is no such.
std::vector<TensorArg> as_matrices(const RowJob& copy) {
  const TensorArg& to = copy.tensors[0].view;
  const TensorArg& from = copy.tensors[1].view;
  const auto axis = static_cast<int>(std::ranges::find(from.strides, 1) - from.strides.begin());
  if (axis >= from.rank() - 1 || to.stride(-1) != 1 || to.dtype != from.dtype ||
      from.rank() > kMostRowAxes + 2 || std::max(from.size(axis), from.size(-1)) > kMaxExtent)
    return {};
  const auto arranged = [&](const TensorArg& tensor) {
    return with_axis_last(with_axis_last(tensor, axis), -2);
  };
  return {arranged(to), arranged(from)};
}

MemoryForm form_of(const TensorArg& tensor, int inner) {
  const TensorArg view = inner == 1 ? tensor : with_axis_last(tensor, -2);
  const int size = bytes(tensor.dtype);
  const bool near = view.stride(-2) >= view.size(-1) && view.stride(-2) * size < kNearStrideBytes;
  return {inner, run_width(view, kChunkBytes / size), !near};
}

int64_t tile_count(const TensorArg& tensor, Shape tile) {
  return tensor.elements() / (tensor.size(-2) * tensor.size(-1)) *
         ceil_div<int64_t>(tensor.size(-2), tile[0]) * ceil_div<int64_t>(tensor.size(-1), tile[1]);
}

}  // namespace

const Family& transpose_family() {
  static const Family family{"transpose", build};
  return family;
}

std::vector<Candidate> transpose_candidates(const RowJob& copy, const Machine& machine) {
  const std::vector<TensorArg> both = as_matrices(copy);
  if (both.empty()) return {};
  std::vector<Candidate> all;
  for (const Shape tile : {Shape{64, 64}, {32, 32}, {128, 16}, {16, 128}, {128, 128}}) {
    const int size = tile[0] * tile[1] * bytes(both[0].dtype);
    if (size > 16384) continue;
    // A tile costs its bytes, whether or not they are inside, and as much again as 2 KiB to start.
    const double moved = static_cast<double>(tile_count(both[0], tile)) * (2 * size + 2048);
    all.push_back(
        {format("tile={}x{}", tile[0], tile[1]), 1e-6 + moved / (22e9 * machine.compute_units)});
  }
  return all;
}

void add_transpose(Planner& planner, const RowJob& copy, std::string_view config) {
  const std::vector<TensorArg> both = as_matrices(copy);
  if (both.empty())
    fail(
        "tile= is for a copy whose two sides have one type and are contiguous along different "
        "axes.");
  const TensorArg& to = both[0];
  TransposeSpec spec{
      .dtype = to.dtype, .from = form_of(both[1], 0), .to = form_of(to, 1), .axes = to.rank() - 2};
  read_settings(config, {{"tile", spec.tile}});
  check_tile(spec.tile);
  const int64_t tiles = tile_count(to, spec.tile);
  LaunchPlan launch{
      linear_grid(tiles),
      {kThreads},
      {},
      0,
      {int32_argument(to.size(-2)), int32_argument(to.size(-1)), int32_argument(tiles)}};
  for (int axis = 0; axis < spec.axes; ++axis)
    launch.arguments.emplace_back(int32_argument(to.size(axis)));
  for (const TensorArg& tensor : both) {
    launch.arguments.emplace_back(Pointer{tensor.address});
    for (const int64_t stride : tensor.strides) launch.arguments.emplace_back(Scalar::of(stride));
  }
  planner.add({.family = &transpose_family(),
               .spec = spec_text(spec),
               .launch = std::move(launch),
               .auxiliary = copy.auxiliary});
}

}  // namespace rocke
