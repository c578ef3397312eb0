#include "kernels/conv/patches.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace ir;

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

std::optional<int64_t> pixel_pitch(const TensorArg& tensor) {
  std::vector<JointAxis> axes;
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis)
    axes.push_back({tensor.size(axis), {tensor.stride(axis)}});
  axes = folded(std::move(axes));
  if (axes.size() > 1 || (tensor.size(-1) > 1 && tensor.stride(-1) != 1)) return std::nullopt;
  const int64_t pitch = axes.empty() ? tensor.size(-1) : axes[0].strides[0];
  return pitch >= tensor.size(-1) ? std::optional(pitch) : std::nullopt;
}

std::optional<int64_t> near_span(const TensorArg& tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  const int64_t span = tensor.elements() == 0 ? 0 : (last + 1) * bytes(tensor.dtype);
  if (span > INT32_MAX || std::ranges::min(tensor.strides) < 0) return std::nullopt;
  return span;
}

std::string of_axis(std::string_view name, int axis) { return format("{}{}", name, axis); }

int64_t Patches::pixels() const { return TensorArg::dense(x.dtype, result_shape(1)).elements(); }

int64_t Patches::taps() const {
  int64_t product = 1;
  for (const PatchAxis& axis : axes) product *= axis.taps;
  return product;
}

Extents Patches::result_shape(int64_t last) const {
  Extents shape = {x.size(0)};
  for (const PatchAxis& axis : axes) shape.push_back(axis.out);
  shape.push_back(last);
  return shape;
}

bool Patches::is_plain() const {
  for (size_t i = 0; i < axes.size(); ++i)
    if (axes[i].taps != 1 || axes[i].stride != 1 || axes[i].pad != 0 ||
        axes[i].out != x.shape[i + 1])
      return false;
  return true;
}

PatchForm Patches::form() const { return {x.dtype, static_cast<int>(axes.size()), !near_span(x)}; }

Signature PatchForm::signature() const {
  check_range("rank", rank, 1, 3);
  require_float("dtype", dtype);
  std::vector<int> spatial(rank);
  std::iota(spatial.begin(), spatial.end(), 1);
  Signature all;
  all.tensor("x", dtype, rank + 1, tile::kAnyStrides, spatial)
      .integers({"x_bytes", "pixels", "taps"});
  for (int i = 0; i < rank; ++i)
    all.divisor(of_axis("out", i))
        .divisor(of_axis("taps", i))
        .integers({of_axis("stride", i), of_axis("dilation", i), of_axis("pad", i)});
  return all;
}

NamedArguments Patches::arguments() const {
  if (pixels() > tile::kMaxExtent)
    fail("it has {} pixels; the limit is {}. Split the batch.", pixels(), tile::kMaxExtent);
  // Given a stride times a constant, LLVM would do that product again for each load in the loop.
  TensorArg in_bytes = x;
  for (int64_t& stride : in_bytes.strides) stride *= bytes(x.dtype);
  NamedArguments all = {{"x", in_bytes},
                        {"x_bytes", near_span(x).value_or(0)},
                        {"pixels", pixels()},
                        {"taps", taps()}};
  for (int i = 0; i < std::ssize(axes); ++i)
    all.set(of_axis("out", i), axes[i].out)
        .set(of_axis("taps", i), axes[i].taps)
        .set(of_axis("stride", i), axes[i].stride)
        .set(of_axis("dilation", i), axes[i].dilation)
        .set(of_axis("pad", i), axes[i].pad);
  return all;
}

PatchReader::PatchReader(const Parameters& p, const PatchForm& form)
    : x(p.tensor("x")),
      span_bytes(p["x_bytes"]),
      pixels(p["pixels"]),
      taps(p["taps"]),
      p_(p),
      rank_(form.rank),
      index_(form.far ? DType::I64 : DType::I32) {}

Value PatchReader::along(int axis, Value index) const {
  return convert(index, index_) * convert(x.strides[axis], index_);
}

PatchReader::Position PatchReader::pixel(Value index) const {
  Position made{std::vector<Value>(rank_), index.builder->zero(index_), index < pixels};
  for (int i = rank_; i-- > 0;) {
    const auto [rest, own] = p_.divisor(of_axis("out", i)).divide(index);
    index = rest;
    made.at[i] = own * p_[of_axis("stride", i)] - p_[of_axis("pad", i)];
    made.offset = made.offset + along(i + 1, made.at[i]);
  }
  made.image = index;
  made.offset = made.offset + along(0, index);
  return made;
}

PatchReader::Position PatchReader::tap(Value index) const {
  const Value exists = index < taps;
  std::vector<Value> at(rank_);
  for (int i = rank_; i-- > 0;) {
    const auto [rest, own] =
        i > 0 ? p_.divisor(of_axis("taps", i)).divide(index) : std::array{index, index};
    index = rest;
    at[i] = own * p_[of_axis("dilation", i)];
  }
  return tap_at(std::move(at), exists);
}

PatchReader::Position PatchReader::tap_at(std::vector<Value> at, Value exists) const {
  Position made{std::move(at), exists.builder->zero(index_), exists};
  for (int i = rank_; i-- > 0;) made.offset = made.offset + along(i + 1, made.at[i]);
  return made;
}

Value PatchReader::inside(const Position& pixel, const Position& tap) const {
  Value all = pixel.exists & tap.exists;
  for (int i = 0; i < rank_; ++i)
    all = all & x.base.builder->op(Opcode::CmpUlt, {pixel.at[i] + tap.at[i], x.extents[i + 1]});
  return all;
}

Value PatchReader::offset(const Position& pixel, const Position& tap, Value channel) const {
  return pixel.offset + (tap.offset + convert(channel, index_) * bytes(x.dtype()));
}

Value PatchReader::read(const Position& pixel, const Position& tap, Value channel,
                        int count) const {
  return read_if(inside(pixel, tap), advance(x.base, offset(pixel, tap, channel)), count);
}

}  // namespace rocke
