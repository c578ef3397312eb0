#include "kernels/conv/patches.h"

#include <algorithm>
#include <bit>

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

void Patches::add_arguments(std::vector<Argument>& arguments) const {
  if (pixels() > tile::kMaxExtent)
    fail("it has {} pixels; the limit is {}. Split the batch.", pixels(), tile::kMaxExtent);
  const auto step = [&](size_t axis) { return Scalar::of(x.strides[axis] * bytes(x.dtype)); };
  arguments.insert(arguments.end(), {Pointer{x.address}, int32_argument(span_of(x)),
                                     int32_argument(pixels()), int32_argument(taps()), step(0)});
  for (size_t i = 0; i < axes.size(); ++i) {
    const PatchAxis& axis = axes[i];
    PatchDivisor::add_arguments(arguments, axis.out);
    PatchDivisor::add_arguments(arguments, axis.taps);
    for (const int64_t value : {x.shape[i + 1], axis.stride, axis.dilation, axis.pad})
      arguments.emplace_back(int32_argument(value));
    arguments.emplace_back(step(i + 1));
  }
}

PatchDivisor::PatchDivisor(Builder& b, const std::string& name)
    : value(b.parameter(name, DType::I32)),
      factor_(b.parameter(name + "_factor", DType::I32)),
      shift_(b.parameter(name + "_shift", DType::I32)) {}

// 2^32 + factor is 2^(32 + shift) / divisor, rounded up.
void PatchDivisor::add_arguments(std::vector<Argument>& arguments, int64_t divisor) {
  check_range("a size", divisor, 0, INT32_MAX);
  const auto by = static_cast<uint64_t>(std::max<int64_t>(divisor, 1));
  const auto shift = static_cast<int>(std::bit_width(by - 1));
  const uint64_t factor = (((uint64_t{1} << shift) - by) << 32) / by + 1;
  arguments.insert(
      arguments.end(),
      {int32_argument(divisor), Scalar::of(static_cast<uint32_t>(factor)), int32_argument(shift)});
}

std::array<Value, 2> PatchDivisor::divide(Value index) const {
  const Value quotient = (index.builder->op(Opcode::MulHi, {index, factor_}) + index) >> shift_;
  return {quotient, index - quotient * value};
}

PatchReader::PatchReader(Builder& b, const PatchForm& form)
    : index_(form.far ? DType::I64 : DType::I32) {
  check_range("rank", form.rank, 1, 3);
  require_float("dtype", form.dtype);
  base = pointer_parameter(b, "x", form.dtype);
  span_bytes = b.parameter("x_bytes", DType::I32);
  pixels = b.parameter("pixels", DType::I32);
  taps = b.parameter("taps", DType::I32);
  image_step_ = b.parameter("image_step", DType::I64);
  for (int i = 0; i < form.rank; ++i) {
    const auto number = [&](const char* name, DType type = DType::I32) {
      return b.parameter(format("{}{}", name, i), type);
    };
    axes_.push_back({{b, format("out{}", i)},
                     {b, format("taps{}", i)},
                     number("in"),
                     number("stride"),
                     number("dilation"),
                     number("pad"),
                     number("step", DType::I64)});
  }
}

Value PatchReader::scaled(Value index, Value step) const {
  return convert(index, index_) * convert(step, index_);
}

PatchReader::Position PatchReader::pixel(Value index) const {
  Position made{std::vector<Value>(axes_.size()), index.builder->zero(index_), index < pixels};
  for (size_t i = axes_.size(); i-- > 0;) {
    const auto [rest, own] = axes_[i].out.divide(index);
    index = rest;
    made.at[i] = own * axes_[i].stride - axes_[i].pad;
    made.offset = made.offset + scaled(made.at[i], axes_[i].step);
  }
  made.image = index;
  made.offset = made.offset + scaled(index, image_step_);
  return made;
}

PatchReader::Position PatchReader::tap(Value index) const {
  Position made{std::vector<Value>(axes_.size()), index.builder->zero(index_), index < taps};
  for (size_t i = axes_.size(); i-- > 0;) {
    const auto [rest, own] = i > 0 ? axes_[i].taps.divide(index) : std::array{index, index};
    index = rest;
    made.at[i] = own * axes_[i].dilation;
    made.offset = made.offset + scaled(made.at[i], axes_[i].step);
  }
  return made;
}

Value PatchReader::inside(const Position& pixel, const Position& tap) const {
  Value all = pixel.exists & tap.exists;
  for (size_t i = 0; i < axes_.size(); ++i)
    all = all & base.builder->op(Opcode::CmpUlt, {pixel.at[i] + tap.at[i], axes_[i].in});
  return all;
}

Value PatchReader::offset(const Position& pixel, const Position& tap, Value channel) const {
  return pixel.offset + (tap.offset + convert(channel, index_) * bytes(base.type().element));
}

Value PatchReader::read(const Position& pixel, const Position& tap, Value channel,
                        int count) const {
  return read_if(inside(pixel, tap), advance(base, offset(pixel, tap, channel)), count);
}

}  // namespace rocke
