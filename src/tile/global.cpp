#include "tile/global.h"

#include "support/error.h"

namespace rocke::tile {
namespace {

using ir::Type;

// Past the end of any descriptor, also after a tile's own offsets are added.
constexpr int64_t kNowhere = int64_t{1} << 31;

// The descriptor ends after the tile's last row inside the matrix, so only columns need a test.
auto through_descriptor(Value start, Value pitch, const Point& left, Shape shape, int inner,
                        int size) {
  const Value rows = min(left[1 - inner], shape[1 - inner]);
  const Value memory = start.builder->op(Opcode::Buffer, {start, rows * pitch});
  return [=](const Point& thread, Coord slot) {
    const Value own = thread[1 - inner] * pitch + thread[inner] * size;
    const Value masked = select(thread[inner] < left[inner] - slot[inner], own, kNowhere);
    return Place{memory, masked + pitch * slot[1 - inner] + slot[inner] * size};
  };
}

// `steps` are the bytes between neighbours along each axis, as i32 or i64.
auto through_pointer(Value start, const std::array<Value, 2>& steps, const Point& left) {
  return [=](const Point& thread, Coord slot) {
    const DType index = steps[0].type().element;
    const Value own = convert(thread[0], index) * steps[0] + convert(thread[1], index) * steps[1];
    const Value inside = (thread[0] < left[0] - slot[0]) & (thread[1] < left[1] - slot[1]);
    return Place{advance(start, own), steps[0] * slot[0] + steps[1] * slot[1], inside};
  };
}

Value read(const Place& place, Type type) {
  Builder& b = *place.memory.builder;
  if (!place.inside) return b.op(Opcode::BufferLoad, {place.memory, place.offset}, {}, type);
  Value value = b.zero(type);
  const Value pointer = advance(place.memory, place.offset);
  b.branch(place.inside, {&value},
           [&] { value = b.op(Opcode::Load, {pointer}, {0, type.bits() / 8}, type); });
  return value;
}

void write(const Place& place, Value value) {
  Builder& b = *place.memory.builder;
  if (!place.inside) {
    b.op(Opcode::BufferStore, {place.memory, place.offset, value});
    return;
  }
  const Value pointer = advance(place.memory, place.offset);
  b.when(place.inside,
         [&] { b.op(Opcode::Store, {pointer, value}, {0, value.type().bits() / 8}); });
}

void check_shape(const Window& window, Shape shape) {
  if (window.shape != shape)
    fail("a {}x{} tile does not match a {}x{} window.", shape[0], shape[1], window.shape[0],
         window.shape[1]);
}

void for_each_element(const Team& team, const Window& window,
                      const std::function<void(const Point&)>& body) {
  Builder& b = team.builder();
  const int inner = window.form.inner;
  b.loop(team.thread(), b.integer(int64_t{window.shape[0]} * window.shape[1]),
         b.integer(team.threads()), {}, [&](Value index) {
           Point at;
           at[inner] = index % window.shape[inner];
           at[1 - inner] = index / window.shape[inner];
           body(at);
         });
}

}  // namespace

Window GlobalView::window(const Point& origin, Shape shape) const {
  if (shape[1 - form.inner] > kMaxTileExtent || shape[form.inner] > 1 << 16)
    fail("a tile has at most {} rows of 65536, not {}x{}.", kMaxTileExtent, shape[0], shape[1]);
  Builder& b = *base.builder;
  const int inner = form.inner;
  const int size = bytes(dtype());
  std::array<Value, 2> steps = {strides[0] * size, strides[1] * size};
  if (!form.far || form.width > 1) steps[inner] = b.integer(size, DType::I64);
  Value start = base;
  for (const int axis : {1 - inner, inner})
    start = advance(start, b.op(Opcode::Zext, {origin[axis]}, {}, DType::I64) * steps[axis]);
  Point left = {extents[0] - origin[0], extents[1] - origin[1]};
  // Not max(left, 0): LLVM would make the clamp a v_med3, and keep the descriptor in VGPRs.
  left[1 - inner] = max(extents[1 - inner], origin[1 - inner]) - origin[1 - inner];
  if (!form.far)
    for (Value& step : steps) step = convert(step, DType::I32);

  Window window{dtype(), shape, form,
                {},      map,   {origin[inner], origin[1 - inner], map_batch[1], map_batch[0]}};
  if (!form.far && b.target()->has(Feature::BufferLoads))
    window.locate = through_descriptor(start, steps[1 - inner], left, shape, inner, size);
  else
    window.locate = through_pointer(start, steps, left);
  return window;
}

Tile load(const Team& team, const Window& from, const Layout& layout) {
  check_shape(from, layout.shape());
  const int width = layout.run_length(from.form.inner, from.form.width);
  const Layout ordered = layout.with_runs_first(from.form.inner, width);
  const Point thread = team.origin(layout);
  std::vector<Value> chunks;
  for (int slot = 0; slot < layout.slot_count(); slot += width)
    chunks.push_back(
        read(from.locate(thread, place(ordered.slots(), slot)), Type::vector(from.dtype, width)));
  return Tile(ordered, std::move(chunks)).rearranged(layout, width);
}

void store(const Team& team, const Window& to, const Tile& tile) {
  check_shape(to, tile.shape());
  if (tile.dtype() != to.dtype)
    fail<TypeError>("a tile of {} cannot be stored in a tensor of {}. Convert it first.",
                    name(tile.dtype()), name(to.dtype));
  const int width = tile.layout().run_length(to.form.inner, to.form.width);
  const Tile ordered = tile.rearranged(tile.layout().with_runs_first(to.form.inner, width), width);
  const Point thread = team.origin(tile.layout());
  int slot = 0;
  for (const Value chunk : ordered.chunks()) {
    write(to.locate(thread, place(ordered.layout().slots(), slot)), chunk);
    slot += width;
  }
}

void copy_elements(const Team& team, const Window& from, const SharedTile& to) {
  check_shape(from, to.layout.shape);
  for_each_element(team, from, [&](const Point& at) {
    const Value value = read(from.locate(at, {}), from.dtype);
    team.builder().op(Opcode::Store, {to.address(at), value}, {0, bytes(from.dtype)});
  });
}

void copy_elements(const Team& team, const SharedTile& from, const Window& to) {
  check_shape(to, from.layout.shape);
  for_each_element(team, to, [&](const Point& at) {
    const Value value =
        team.builder().op(Opcode::Load, {from.address(at)}, {0, bytes(to.dtype)}, to.dtype);
    write(to.locate(at, {}), value);
  });
}

}  // namespace rocke::tile
