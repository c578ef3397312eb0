#include "kernels/conv/patches.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/checks.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace ir;

int64_t span_of(const TensorArg& x) {
  int64_t last = 0;
  for (int axis = 0; axis < x.rank(); ++axis) last += (x.size(axis) - 1) * x.stride(axis);
  return x.elements() == 0 ? 0 : (last + 1) * bytes(x.dtype);
}

}  // namespace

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

PatchForm Patches::form() const {
  const bool far = span_of(x) > INT32_MAX || std::ranges::min(x.strides) < 0;
  return {x.dtype, static_cast<int>(axes.size()), far};
}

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
                        {"x_bytes", form().far ? 0 : span_of(x)},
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
      index_(form.far ? DType::I64 : DType::I32) {
  for (int i = 0; i < form.rank; ++i)
    axes_.push_back({p.divisor(of_axis("out", i)), p.divisor(of_axis("taps", i)),
                     p[of_axis("stride", i)], p[of_axis("dilation", i)], p[of_axis("pad", i)]});
}

Value PatchReader::along(size_t axis, Value index) const {
  return convert(index, index_) * convert(x.strides[axis], index_);
}

PatchReader::Position PatchReader::pixel(Value index) const {
  Position made{std::vector<Value>(axes_.size()), index.builder->zero(index_), index < pixels};
  for (size_t i = axes_.size(); i-- > 0;) {
    const auto [rest, own] = axes_[i].out.divide(index);
    index = rest;
    made.at[i] = own * axes_[i].stride - axes_[i].pad;
    made.offset = made.offset + along(i + 1, made.at[i]);
  }
  made.image = index;
  made.offset = made.offset + along(0, index);
  return made;
}

PatchReader::Position PatchReader::tap(Value index) const {
  Position made{std::vector<Value>(axes_.size()), index.builder->zero(index_), index < taps};
  for (size_t i = axes_.size(); i-- > 0;) {
    const auto [rest, own] = i > 0 ? axes_[i].taps.divide(index) : std::array{index, index};
    index = rest;
    made.at[i] = own * axes_[i].dilation;
    made.offset = made.offset + along(i + 1, made.at[i]);
  }
  return made;
}

Value PatchReader::inside(const Position& pixel, const Position& tap) const {
  Value all = pixel.exists & tap.exists;
  for (size_t i = 0; i < axes_.size(); ++i)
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
