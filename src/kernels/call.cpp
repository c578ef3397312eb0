#include "kernels/call.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>

#include "kernels/operation.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

template <class Entry>
size_t index_in(const std::vector<Entry>& entries, std::string_view name) {
  return static_cast<size_t>(std::ranges::find(entries, name, &Entry::name) - entries.begin());
}

template <class Entry>
size_t known_index(const Operation& op, const std::vector<Entry>& entries, std::string_view what,
                   std::string_view name) {
  const size_t index = index_in(entries, name);
  if (index == entries.size())
    fail<TypeError>(
        "{} has no {} {}. It has: {}.", op.name, what, in_quotes(name),
        entries.empty() ? "none" : join(entries, ", ", [](const Entry& e) { return e.name; }));
  return index;
}

}  // namespace

TensorArg TensorArg::dense(DType dtype, Extents shape, uint64_t address) {
  Extents strides(shape.size());
  int64_t step = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = step;
    if (shape[axis] < 0 || shape[axis] > (int64_t{1} << 52) / step)
      fail("no memory holds a tensor of shape {}.", shape_text(shape));
    step *= std::max<int64_t>(shape[axis], 1);
  }
  return {address, dtype, std::move(shape), std::move(strides)};
}

int64_t TensorArg::elements() const {
  int64_t product = 1;
  for (const int64_t extent : shape)
    if (__builtin_mul_overflow(product, extent, &product)) product = INT64_MAX;
  return product;
}

double TensorArg::size_in_bytes() const {
  double size = bytes(dtype);
  for (int axis = 0; axis < rank(); ++axis)
    if (strides[axis] != 0 || shape[axis] == 0) size *= static_cast<double>(shape[axis]);
  return size;
}

Call::Call(const Operation& operation)
    : tensors(operation.ports.size()), options(operation.options.size()), operation_(&operation) {}

size_t Call::port_index(std::string_view name) const {
  return known_index(*operation_, operation_->ports, "tensor", name);
}

size_t Call::option_index(std::string_view name) const {
  return known_index(*operation_, operation_->options, "option", name);
}

void Call::set(std::string_view name, TensorArg tensor) {
  if (tensor.shape.size() > kMaxRank)
    fail("{}: {} has {} axes; the limit is {}.", operation_->name, name, tensor.rank(), kMaxRank);
  // This also bounds the number of elements, which strides of zero do not.
  TensorArg::dense(tensor.dtype, tensor.shape);
  double span = 0;
  for (size_t axis = 0; axis < std::min(tensor.shape.size(), tensor.strides.size()); ++axis) {
    // Frameworks leave anything in a stride that is never used.
    if (tensor.shape[axis] <= 1 && std::abs(static_cast<double>(tensor.strides[axis])) > 0x1p52)
      tensor.strides[axis] = 0;
    span += static_cast<double>(std::max<int64_t>(tensor.shape[axis] - 1, 0)) *
            std::abs(static_cast<double>(tensor.strides[axis]));
  }
  if (tensor.shape.size() != tensor.strides.size() || span > 0x1p52)
    fail("{}: no memory holds {}, with shape {} and strides {}.", operation_->name, name,
         shape_text(tensor.shape), shape_text(tensor.strides));
  tensors[port_index(name)] = std::move(tensor);
}

void Call::set_option(std::string_view name, Option value) {
  constexpr std::array kKinds = {"true or false",
                                 "a whole number",
                                 "a real number",
                                 "a string",
                                 "a whole number, or a flat sequence of them",
                                 "an element type"};
  const size_t index = option_index(name);
  const OptionKind kind = operation_->options[index].kind;
  if (const int64_t* whole = std::get_if<int64_t>(&value)) {
    if (kind == OptionKind::Real)
      value = static_cast<double>(*whole);
    else if (kind == OptionKind::Integers)
      value = Extents{*whole};
    else if (kind == OptionKind::Flag && (*whole == 0 || *whole == 1))
      value = *whole == 1;
  }
  if (const std::string* text = std::get_if<std::string>(&value); text && kind == OptionKind::Type)
    value = parse_dtype(*text);
  if (value.index() != static_cast<size_t>(kind))
    fail<TypeError>("{}: {} must be {}.", operation_->name, name,
                    kKinds.at(static_cast<size_t>(kind)));
  if (const double* real = std::get_if<double>(&value);
      real && std::isfinite(*real) && std::abs(*real) > FLT_MAX)
    fail("{}: {} is {}, which does not fit in a float32.", operation_->name, name, *real);
  options[index] = std::move(value);
}

bool Call::has(std::string_view name) const {
  const size_t port = index_in(operation_->ports, name);
  return port < tensors.size() ? tensors[port].has_value()
                               : options[option_index(name)].has_value();
}

const TensorArg* Call::find(std::string_view name) const {
  const std::optional<TensorArg>& tensor = tensors[port_index(name)];
  return tensor ? &*tensor : nullptr;
}

const TensorArg& Call::operator[](std::string_view name) const {
  if (const TensorArg* tensor = find(name)) return *tensor;
  fail<TypeError>("{} must be an array, and is missing.", name);
}

const TensorArg& Call::output(std::string_view name, DType dtype, const Extents& shape,
                              bool exactly) {
  if (!has(name)) set(name, TensorArg::dense(dtype, shape));
  const TensorArg& given = (*this)[name];
  if (given.shape != shape)
    fail("{} has shape {}, but the result has shape {}.", name, shape_text(given.shape),
         shape_text(shape));
  if (exactly && given.dtype != dtype)
    fail<TypeError>("{} holds {}, but the result is {}.", name, numpy_name(given.dtype),
                    numpy_name(dtype));
  return given;
}

std::string shape_text(const Extents& shape) {
  return format("({}{})", join(shape), shape.size() == 1 ? "," : "");
}

}  // namespace rocke
