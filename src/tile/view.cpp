#include "tile/view.h"

#include "support/error.h"

namespace rocke::tile {
namespace {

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

Value widened(Value index) {
  return index.type() == DType::I64 ? index
                                    : index.builder->op(Opcode::Zext, {index}, {}, DType::I64);
}

}  // namespace

Value TensorView::step(int axis) const {
  if (axis == rank() - 2 + form.inner && (form.width > 1 || !form.far))
    return base.builder->integer(bytes(dtype()), DType::I64);
  return strides.at(axis) * bytes(dtype());
}

Value TensorView::offset(const Index& index) const {
  Value sum = base.builder->integer(0, DType::I64);
  for (int axis = 0; axis < std::ssize(index); ++axis)
    if (index[axis]) sum = sum + widened(index[axis]) * step(axis);
  return sum;
}

Value TensorView::load(const Index& index) const {
  return base.builder->op(Opcode::Load, {pointer(index)}, {0, bytes(dtype())}, dtype());
}

void TensorView::store(const Index& index, Value value) const {
  base.builder->op(Opcode::Store, {pointer(index), convert(value, dtype())}, {0, bytes(dtype())});
}

TensorView TensorView::at(int axis, Value index) const {
  TensorView view = *this;
  view.base = advance(base, convert(index, DType::I64) * strides.at(axis) * bytes(dtype()));
  view.extents.erase(view.extents.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return view;
}

TensorView TensorView::transposed() const {
  TensorView view = *this;
  view.form.inner = 1 - form.inner;
  std::swap(view.extents.end()[-2], view.extents.back());
  std::swap(view.strides.end()[-2], view.strides.back());
  return view;
}

Window TensorView::window(const Point& origin, Shape shape) const {
  ensure(rank() == 2, "a window is of a matrix");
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
  // From row 0, that is such a clamp too.
  if (b.constant_of(origin[1 - inner]) == 0 && !form.far && b.target()->has(Feature::BufferLoads))
    left[1 - inner] = select(extents[1 - inner] > 0, min(extents[1 - inner], shape[1 - inner]), 0);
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

}  // namespace rocke::tile
