#include "kernels/elementwise/transpose.h"

#include <algorithm>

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

Signature signature_of(const TransposeSpec& spec) {
  Signature all = Signature().integers({"rows", "columns", "tiles"});
  for (int axis = 0; axis < spec.axes; ++axis) all.integers({format("size{}", axis)});
  return all.tensor("out", spec.dtype, spec.axes + 2, spec.to)
      .tensor("x", spec.dtype, spec.axes + 2, spec.from);
}

ir::KernelDef build(const Settings& settings, const Target& target) {
  const auto spec = settings.as<TransposeSpec>();
  check_tile(spec.tile);
  require_type("dtype", spec.dtype, {DType::I8, DType::I16, DType::I32, DType::I64});
  check_form("from", spec.from, spec.dtype);
  check_form("to", spec.to, spec.dtype);
  check_range("axes", spec.axes, 0, kMostRowAxes);
  Builder b(format("transpose_b{}_{}x{}", bits(spec.dtype), spec.tile[0], spec.tile[1]), &target);
  b.definition().block_size = kThreads;
  const Team team(b, kThreads);
  const Parameters p = signature_of(spec).declare(b);
  const std::vector<Value> extents = {p["rows"], p["columns"]};
  Value index = linear_workgroup(b);
  const Value live = index < p["tiles"];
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
    batch.push_back(wide(take(p[format("size{}", axis)])));
  const auto matrix = [&](std::string_view name) {
    TensorView view = p.tensor(name);
    for (const Value along : batch) view = view.at(0, along);
    view.extents = extents;
    return view;
  };
  const TensorView to = matrix("out");
  const TensorView from = matrix("x");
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

int64_t tile_count(const TensorArg& tensor, Shape tile) {
  return tensor.elements() / (tensor.size(-2) * tensor.size(-1)) *
         ceil_div<int64_t>(tensor.size(-2), tile[0]) * ceil_div<int64_t>(tensor.size(-1), tile[1]);
}

}  // namespace

std::vector<Setting> settings_of(TransposeConfig& config) { return {{"tile", config.tile}}; }

const Family& transpose_family() {
  static const Family family{"transpose", build};
  return family;
}

std::vector<Candidate> transpose_candidates(const RowJob& copy) {
  const std::vector<TensorArg> both = as_matrices(copy);
  if (both.empty()) return {};
  std::vector<Candidate> all;
  for (const Shape tile : {Shape{64, 64}, {32, 32}, {128, 16}, {16, 128}, {128, 128}}) {
    const int size = tile[0] * tile[1] * bytes(both[0].dtype);
    if (size > 16384) continue;
    // A tile costs its bytes, whether or not they are inside, and some more for its edges.
    const auto tiles = static_cast<double>(tile_count(both[0], tile));
    all.push_back({Settings::of(TransposeConfig{tile}, 1),
                   {{.bytes = tiles * (2 * size + 1536),
                     .workgroups = tiles,
                     .occupancy = 8,
                     .steps = 1,
                     .step = {.bytes = 2.0 * size},
                     .round_trips = 0.2}}});
  }
  return all;
}

void add_transpose(Planner& planner, const RowJob& copy, const TransposeConfig& config) {
  const std::vector<TensorArg> both = as_matrices(copy);
  if (both.empty())
    fail(
        "tile= is for a copy whose two sides have one type and are contiguous along different "
        "axes.");
  const TensorArg& to = both[0];
  check_tile(config.tile);
  const TransposeSpec spec{config.tile, to.dtype, form_of(both[1], -1, -2), form_of(to, -2, -1),
                           to.rank() - 2};
  const int64_t tiles = tile_count(to, spec.tile);
  NamedArguments arguments = {{"rows", to.size(-2)},
                              {"columns", to.size(-1)},
                              {"tiles", tiles},
                              {"out", to},
                              {"x", both[1]}};
  for (int axis = 0; axis < spec.axes; ++axis) arguments.set(format("size{}", axis), to.size(axis));
  planner.add(
      {.family = &transpose_family(),
       .spec = Settings::of(spec),
       .launch = {linear_grid(tiles), {kThreads}, {}, 0, signature_of(spec).pack(arguments)},
       .auxiliary = copy.auxiliary});
}

}  // namespace rocke
