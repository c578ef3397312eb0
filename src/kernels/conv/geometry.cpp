#include "kernels/conv/geometry.h"

#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

// So that a coordinate, with its padding and taps, stays within 31 bits.
constexpr int64_t kLongest = int64_t{1} << 28;

}  // namespace

std::vector<OptionInfo> with_window_options(std::vector<OptionInfo> more) {
  for (const char* name : {"stride", "padding", "dilation"})
    more.push_back({name, OptionKind::Integers});
  return more;
}

int spatial_rank(std::string_view what, const Extents& shape) {
  if (shape.size() < 3 || shape.size() > 5)
    fail(
        "{} has shape {}, but must have a batch, one to three spatial axes, and then the channels.",
        what, shape_text(shape));
  return static_cast<int>(shape.size()) - 2;
}

Extents per_axis(const Call& call, std::string_view name, int rank, const Extents& absent) {
  Extents values = call.get(name, absent);
  if (values.size() == 1) values.assign(rank, Extents(values)[0]);
  if (std::ssize(values) != rank)
    fail("{} must be one number, or one for each of the {} spatial axes, not {}.", name, rank,
         shape_text(values));
  for (const int64_t value : values) check_range(name, value, 1, kLongest);
  return values;
}

std::vector<std::array<int64_t, 2>> padding_of(const Call& call, int rank) {
  const auto given = call.get<Extents>("padding", {0});
  const auto count = static_cast<int>(given.size());
  if (count != 1 && count != rank && count != 2 * rank)
    fail(
        "padding must be one number, one for each of the {} spatial axes, or two for each, not {}.",
        rank, shape_text(given));
  for (const int64_t value : given) check_range("padding", value, 0, kLongest);
  std::vector<std::array<int64_t, 2>> sides;
  for (int axis = 0; axis < rank; ++axis)
    sides.push_back(
        {given[2 * axis * count / (2 * rank)], given[(2 * axis + 1) * count / (2 * rank)]});
  return sides;
}

std::vector<PatchAxis> window_axes(const Call& call, const Extents& input, const Extents& taps,
                                   const Extents& usual_stride, bool ceil) {
  const auto rank = static_cast<int>(taps.size());
  const Extents strides = per_axis(call, "stride", rank, usual_stride);
  const Extents dilations = per_axis(call, "dilation", rank);
  const auto padding = padding_of(call, rank);
  std::vector<PatchAxis> axes;
  double columns = static_cast<double>(std::max<int64_t>(input.back(), 1));
  for (int i = 0; i < rank; ++i) {
    check_range("the length of a spatial axis", input[i + 1], 0, kLongest);
    check_range("the length of the window", taps[i], 1, kLongest);
    const int64_t padded = input[i + 1] + padding[i][0] + padding[i][1];
    const int64_t reach = (taps[i] - 1) * dilations[i] + 1;
    // Rounding up lets even the first window run past the end, by less than a stride.
    const bool overhangs =
        ceil && input[i + 1] > 0 && reach > padded && reach - padded < strides[i];
    if (reach > padded && !overhangs)
      fail(
          "along spatial axis {} the window covers {} elements, but the padded input has only {}. "
          "Pad more, or use a smaller window.",
          i, reach, padded);
    int64_t out = overhangs ? 1 : (padded - reach) / strides[i] + 1;
    if (ceil && !overhangs && (padded - reach) % strides[i] != 0 &&
        out * strides[i] < input[i + 1] + padding[i][0])
      ++out;
    axes.push_back({out, taps[i], strides[i], dilations[i], padding[i][0]});
    columns *= static_cast<double>(taps[i]);
  }
  constexpr int64_t kMostColumns = tile::kMaxExtent / 2;
  if (columns > kMostColumns)
    fail("a window has {} elements; the limit is {}.", columns, kMostColumns);
  return axes;
}

TensorArg with_contiguous_channels(Planner& planner, const TensorArg& x) {
  if (x.stride(-1) != 1 && x.size(-1) > 1) return densified(planner, x);
  TensorArg same = x;
  same.strides.back() = 1;
  return same;
}

}  // namespace rocke
