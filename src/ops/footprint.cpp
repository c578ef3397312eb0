#include "ops/footprint.h"

#include <algorithm>

#include "support/error.h"

namespace rocke {
namespace {

constexpr uint64_t kMaxEnumerated = 1 << 22;
constexpr uint64_t kMaxSpan = uint64_t{1} << 56;

uint64_t reach(const Footprint::Axis& axis) { return (axis.size - 1) * axis.stride; }

}  // namespace

Footprint::Footprint(const Tensor& tensor)
    : start_(tensor.address), element_bytes_(static_cast<uint64_t>(bytes(tensor.dtype))) {
  ensure(tensor.shape.size() == tensor.strides.size(), "a tensor has a stride for each axis");
  if (std::ranges::count(tensor.shape, 0) > 0) return;
  span_ = element_bytes_;
  axes_.reserve(tensor.shape.size());
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    const auto size = static_cast<uint64_t>(tensor.shape[i]);
    const bool reversed = tensor.strides[i] < 0;
    auto stride = static_cast<uint64_t>(tensor.strides[i]);
    if (reversed) stride = -stride;
    repeats_ |= size > 1 && stride == 0;
    if (size == 1 || stride == 0) continue;
    if (stride > (kMaxSpan - span_) / element_bytes_ / (size - 1))
      fail("a tensor of shape ({}) and strides ({}) is larger than any memory.", join(tensor.shape),
           join(tensor.strides));
    axes_.push_back({size, stride * element_bytes_});
    span_ += reach(axes_.back());
    if (reversed) start_ -= reach(axes_.back());
  }
  std::ranges::sort(axes_, {}, &Axis::stride);
}

bool Footprint::overlaps_itself() const {
  if (repeats_) return true;
  bool nested = true;
  uint64_t inner = element_bytes_, count = 1;
  for (const Axis& axis : axes_) {
    nested &= axis.stride >= inner;
    inner += reach(axis);
    count = axis.size > kMaxEnumerated / count ? kMaxEnumerated + 1 : count * axis.size;
  }
  if (nested) return false;
  if (count > kMaxEnumerated) return true;
  std::vector<uint64_t> offsets;
  for_each_offset(axes_, [&](uint64_t offset) { offsets.push_back(offset); });
  std::ranges::sort(offsets);
  return std::ranges::adjacent_find(offsets) != offsets.end();
}

bool Footprint::may_overlap(const Footprint& other) const {
  if (span_ == 0 || other.span_ == 0) return false;
  if (start_ >= other.start_ + other.span_ || other.start_ >= start_ + span_) return false;
  // Modulo a stride, each tensor's bytes lie in one arc of a circle.
  const auto arc = [](const Footprint& of, uint64_t period) {
    uint64_t length = of.element_bytes_;
    for (const Axis& axis : of.axes_) length += axis.stride % period == 0 ? 0 : reach(axis);
    return length;
  };
  return std::ranges::none_of(axes_, [&](const Axis& axis) {
    const uint64_t period = axis.stride;
    const uint64_t ahead = (other.start_ % period + period - start_ % period) % period;
    return arc(*this, period) <= ahead && ahead + arc(other, period) <= period;
  });
}

Footprint::Runs Footprint::runs(uint64_t gap) const {
  Runs runs{.bytes = element_bytes_, .piece_bytes = element_bytes_};
  for (const Axis& axis : axes_) {
    if (axis.stride > runs.bytes && axis.stride - runs.bytes >= gap) {
      runs.axes.push_back(axis);
      continue;
    }
    runs.bytes += reach(axis);
    if (axis.stride <= runs.piece_bytes)
      runs.piece_bytes += reach(axis);
    else
      runs.piece_axes.push_back(axis);
  }
  return runs;
}

void for_each_offset(const std::vector<Footprint::Axis>& axes,
                     const std::function<void(uint64_t)>& visit) {
  std::vector<uint64_t> index(axes.size());
  for (uint64_t offset = 0;;) {
    visit(offset);
    size_t axis = 0;
    for (; axis < axes.size() && ++index[axis] == axes[axis].size; ++axis) {
      index[axis] = 0;
      offset -= reach(axes[axis]);
    }
    if (axis == axes.size()) return;
    offset += axes[axis].stride;
  }
}

}  // namespace rocke
