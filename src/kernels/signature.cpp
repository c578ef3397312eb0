#include "kernels/signature.h"

#include <algorithm>
#include <bit>

#include "support/error.h"

namespace rocke {
namespace {

using Part = Signature::Parameter::Part;

std::string label_of(const Signature::Parameter& p) {
  if (!p.label.empty()) return p.label;
  switch (p.part) {
    case Part::Factor: return p.argument + "_factor";
    case Part::Shift: return p.argument + "_shift";
    case Part::Extent: return format("{}_extent{}", p.argument, p.axis);
    case Part::Stride: return format("{}_stride{}", p.argument, p.axis);
    case Part::Map: return p.argument + "_map";
    default: return p.argument;
  }
}

ir::Value declared(ir::Builder& b, const Signature::Parameter& p) {
  const ir::Type type = p.part == Part::Address
                            ? ir::Type::pointer(storage_type(p.dtype), ir::Space::Global)
                        : p.part == Part::Map    ? ir::Type::tensor_map()
                        : p.part == Part::Stride ? ir::Type(DType::I64)
                        : p.part == Part::Number ? ir::Type(p.dtype)
                                                 : ir::Type(DType::I32);
  return b.parameter(label_of(p), type);
}

template <class Kind>
const Kind& as(const NamedArguments::Given& given) {
  const Kind* held = std::get_if<Kind>(&given);
  if (!held) internal_error("a kernel's argument is of the wrong kind");
  return *held;
}

Scalar int32_of(const Signature::Parameter& p, int64_t value) {
  if (value != static_cast<int32_t>(value))
    fail("{} is {}, which does not fit in an i32.", label_of(p), value);
  return Scalar::of(static_cast<int32_t>(value));
}

// 2^32 + factor is 2^(32 + shift) / divisor, rounded up.
Scalar reciprocal_part(Part part, int64_t divisor) {
  const auto by = static_cast<uint64_t>(std::clamp<int64_t>(divisor, 1, INT32_MAX));
  const auto shift = static_cast<uint64_t>(std::bit_width(by - 1));
  return Scalar::of(static_cast<uint32_t>(
      part == Part::Shift ? shift : (((uint64_t{1} << shift) - by) << 32) / by + 1));
}

// Every map has four axes, so that one instruction serves all.
TensorMap tensor_map(const Signature::Parameter& p, const NamedArguments::Given& given) {
  const auto* windowed = std::get_if<WindowedTensor>(&given);
  const TensorArg& tensor = windowed ? windowed->tensor : as<TensorArg>(given);
  const MapForm& form = p.map;
  const auto size = static_cast<uint32_t>(bytes(tensor.dtype));
  TensorMap map{tensor.address, size};
  for (size_t i = 0; i < 4; ++i) {
    const bool real = i < form.axes.size();
    const int64_t stride = real ? tensor.stride(form.axes[i]) : 0;
    const int64_t extent =
        !real || (i > 0 && stride == 0 && form.broadcasts) ? 1 : tensor.size(form.axes[i]);
    if (extent < 1 || (extent > 1 && stride <= 0))
      fail(
          "TMA cannot address {}, which is empty or has a stride that is not positive. Use "
          "another copy engine.",
          p.argument);
    map.shape.push_back(extent);
    if (i > 0) map.stride_bytes.push_back(extent == 1 ? tile::kChunkBytes : stride * size);
    if (i < 2 || !windowed) map.box.push_back(i < 2 ? form.box.at(i) : 1);
  }
  map.swizzle_bytes = form.swizzled && map.box[0] * size > 16 ? map.box[0] * size : 0;
  if (windowed) map.windows = windowed->windows;
  return map;
}

Argument packed(const Signature::Parameter& p, const NamedArguments::Given& given) {
  switch (p.part) {
    case Part::Factor:
    case Part::Shift: return reciprocal_part(p.part, as<int64_t>(given));
    case Part::Address: return Pointer{as<TensorArg>(given).address};
    case Part::Extent: return int32_of(p, as<TensorArg>(given).size(p.axis));
    case Part::Stride: return Scalar::of(as<TensorArg>(given).stride(p.axis));
    case Part::Map: return tensor_map(p, given);
    case Part::Number: break;
  }
  if (p.dtype == DType::F32) return Scalar::of(static_cast<float>(as<double>(given)));
  if (p.dtype == DType::F64) return Scalar::of(as<double>(given));
  if (p.dtype == DType::I64) return Scalar::of(as<int64_t>(given));
  ensure(p.dtype == DType::I32, "a kernel's number has 32 or 64 bits");
  return int32_of(p, as<int64_t>(given));
}

}  // namespace

DType storage_type(DType dtype) {
  return is_integer(dtype) || dtype >= DType::E8M0 ? bits_type(dtype) : dtype;
}

NamedArguments& NamedArguments::set(std::string name, Given value) {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found == entries_.end())
    entries_.emplace_back(std::move(name), std::move(value));
  else
    found->second = std::move(value);
  return *this;
}

const NamedArguments::Given& NamedArguments::operator[](std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found == entries_.end()) internal_error(format("a launch lacks its argument {}", name));
  return found->second;
}

ir::Value Divisor::quotient(ir::Value n) const {
  return (n.builder->op(ir::Opcode::MulHi, {n, factor}) + n) >> shift;
}

std::array<ir::Value, 2> Divisor::divide(ir::Value n) const {
  const ir::Value whole = quotient(n);
  return {whole, n - whole * value};
}

const tile::TensorView& Parameters::tensor(std::string_view name) const {
  static const tile::TensorView absent;
  const auto found = values_.find(name);
  return found == values_.end() ? absent : found->second;
}

void Parameters::replace(std::string_view name, tile::TensorView view) {
  values_[std::string(name)] = std::move(view);
}

Divisor Parameters::divisor(const std::string& name) const {
  return {(*this)[name], (*this)[name + "_factor"], (*this)[name + "_shift"]};
}

Signature& Signature::integers(std::initializer_list<std::string_view> names, DType dtype) {
  for (const std::string_view name : names) real(name, dtype);
  return *this;
}

Signature& Signature::real(std::string_view name, DType dtype) {
  parameters_.push_back({Part::Number, std::string(name), dtype});
  return *this;
}

Signature& Signature::divisor(std::string_view name) {
  for (const Part part : {Part::Number, Part::Factor, Part::Shift})
    parameters_.push_back({part, std::string(name)});
  return *this;
}

Signature& Signature::tensor(std::string_view name, DType dtype, int rank, tile::MemoryForm form,
                             const std::vector<int>& extents) {
  const std::string argument(name);
  parameters_.push_back({Part::Address, argument, dtype, 0, form});
  for (int axis = 0; axis < rank; ++axis)
    parameters_.push_back({Part::Stride, argument, dtype, axis});
  for (const int axis : extents) parameters_.push_back({Part::Extent, argument, dtype, axis});
  return *this;
}

Signature& Signature::map(std::string_view name, MapForm form, std::string label) {
  parameters_.push_back({.part = Part::Map,
                         .argument = std::string(name),
                         .map = std::move(form),
                         .label = std::move(label)});
  return *this;
}

Parameters Signature::declare(ir::Builder& builder, bool waits) const {
  Parameters all;
  std::vector<ir::Value> maps;
  for (const Parameter& p : parameters_) {
    const ir::Value value = declared(builder, p);
    const bool alone = p.part == Part::Factor || p.part == Part::Shift || !p.label.empty();
    tile::TensorView& view = all.values_[alone ? label_of(p) : p.argument];
    if (p.part == Part::Stride) {
      view.strides.push_back(value);
      view.extents.emplace_back();
    } else if (p.part == Part::Extent) {
      view.extents.at(p.axis) = value;
    } else if (p.part == Part::Map) {
      view.map = maps.emplace_back(value);
    } else {
      view.base = value;
      view.form = p.form;
    }
  }
  for (const ir::Value map : maps)
    builder.when(equal(builder.op(ir::Opcode::ThreadIdX), 32),
                 [&] { builder.op(ir::Opcode::TmaPrefetch, {map}); });
  if (waits) wait_for_earlier_kernels(builder);
  return all;
}

void wait_for_earlier_kernels(ir::Builder& builder) {
  if (builder.target() && builder.target()->has(Feature::EarlyLaunch))
    builder.op(ir::opcode("wait_for_earlier_kernels"));
}

ir::Value Signature::declare(ir::Builder& builder, Parameter parameter) {
  return declared(builder, parameters_.emplace_back(std::move(parameter)));
}

std::vector<Argument> Signature::pack(const NamedArguments& arguments) const {
  std::vector<Argument> all;
  all.reserve(parameters_.size());
  for (const Parameter& p : parameters_) all.push_back(packed(p, arguments[p.argument]));
  return all;
}

}  // namespace rocke
