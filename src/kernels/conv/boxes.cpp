#include "kernels/conv/boxes.h"

namespace rocke {
namespace {

using namespace tile;

// A pixel's index in its box has a field for each axis, so that two sums test all six bounds. The
// top bit of a field is left set if the index is within that bound.
constexpr int kFieldBits = 10, kLargestIndex = (1 << (kFieldBits - 1)) - 1;

}  // namespace

Value BoxLayout::shift(Value row, Value column) const {
  const auto sorted = [&](int axis, Value index) {
    return index / strides[axis] + index % strides[axis] * evens[axis];
  };
  return sorted(0, row) * row_pitch + sorted(1, column) * pitch;
}

BoxCopy::BoxCopy(const Images& from, Value images, const Divisor& rows, const Divisor& columns,
                 int most, Value first_channel, Value channels, const BoxLayout& to)
    : from_(from), images_(images), pitch_(to.pitch) {
  const Value thread = images.builder->op(Opcode::ThreadIdX);
  const Value channel = first_channel + thread % 8 * 8;
  for (int first = 0; first < most; first += kPixelsAtOnce) {
    const Value pixel = thread / 8 + first;
    const auto [line, column] = columns.divide(pixel);
    const auto [image, row] = rows.divide(line);
    const Value place = to.row_pitch ? select(image < images, to.at({image, row, column}), to.last)
                                     : pixel * to.pitch + to.start;
    places_.push_back(place + thread % 8 * kChunkBytes);
    offsets_.push_back(from.offset(image, row, column) + channel);
    indices_.push_back(select(channel < channels, image, kLargestIndex) << 2 * kFieldBits |
                       row << kFieldBits | column);
  }
}

void BoxCopy::fetch(const Corner& corner) {
  Value lower = images_.builder->integer(0), upper = lower;
  int tops = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const Value left =
        min(from_.extents[axis] - corner[axis], axis == 0 ? ir::Term(images_) : kLargestIndex);
    lower = lower << kFieldBits | (max(min(corner[axis], 0), -kLargestIndex) + (kLargestIndex + 1));
    upper = upper << kFieldBits | (max(left, 0) + kLargestIndex);
    tops = tops << kFieldBits | (kLargestIndex + 1);
  }
  const Value start = from_.anchor(from_.offset(corner[0], corner[1], corner[2]));
  held.clear();
  for (size_t i = 0; i < offsets_.size(); ++i) {
    const Value inside = equal((indices_[i] + lower) & (upper - indices_[i]) & tops, tops);
    held.push_back(from_.words({start, offsets_[i]}, inside, 8));
  }
}

void BoxCopy::store(Value lds) const {
  const int each = pitch_ % kChunkBytes == 0 ? kChunkBytes : 8;
  for (size_t i = 0; i < held.size(); ++i)
    for (int at = 0; at < kChunkBytes; at += each)
      lds.builder->op(Opcode::Store, {advance(lds, places_[i]), slice(held[i], at / 4, each / 4)},
                      {at, each});
}

}  // namespace rocke
