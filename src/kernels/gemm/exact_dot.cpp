#include "kernels/gemm/exact_dot.h"

#include <algorithm>
#include <numeric>

#include "kernels/common/access.h"
#include "kernels/gemm/nested.h"
#include "support/error.h"

namespace rocke {

using namespace tile;

namespace {

constexpr int kLongestRun = 8;
constexpr int kLongestGrain = 64;

// The neighbours along k that one load can bring.
int run_of(const GemmMatrix& matrix) {
  if (matrix.nested != Nested::None) return kLongestRun;
  return std::min((matrix.memory.inner == 1 ? matrix.memory.width : 1) * matrix.per_unit(),
                  kLongestRun);
}

// Elements k to k + count, each as f32. The sum has `length` of them from `first_k`.
std::vector<Value> read_elements(const DotOperand& from, Value k, int count, Value first_k,
                                 Value length) {
  const GemmMatrix& matrix = from.matrix;
  if (matrix.nested != Nested::None) {
    const NestedRow row(matrix, from.start, from.stride,
                        from.nested_length ? from.nested_length : length);
    const Value run = row.weights(first_k + k).first;
    std::vector<Value> weights(count);
    for (int i = 0; i < count; ++i) weights[i] = slice(run, i);
    return weights;
  }
  if (const auto& [indices, stored] = from.columns; indices) {
    std::vector<Value> elements(count);
    for (int i = 0; i < count; ++i) {
      const Value index = element_at(offset_by(indices, k + i));
      const Value inside = k.builder->op(Opcode::CmpUlt, {index, stored});
      elements[i] =
          value_of(read_if(inside, offset_by(from.start, wide(index) * from.stride)), matrix.dtype);
    }
    return elements;
  }
  const int units = run_of(matrix) / matrix.per_unit();
  const ir::Type type = ir::Type::vector(from.start.type().element, units);
  std::vector<Value> elements;
  while (std::ssize(elements) < count) {
    const Value unit = (k + static_cast<int>(elements.size())) / matrix.per_unit();
    const Value at = offset_by(from.start, units > 1 ? unit : wide(unit) * from.stride);
    const Value stored = k.builder->op(Opcode::Load, {at}, {0, type.bits() / 8}, type);
    for (int i = 0; i < units; ++i) {
      elements.push_back(value_of(slice(stored, i), matrix.dtype));
      if (matrix.packed) elements.push_back(value_of(slice(stored, i) >> 4, matrix.dtype));
    }
  }
  return elements;
}

}  // namespace

void check_dot_operand(std::string_view what, const GemmMatrix& matrix) {
  const DType type = matrix.dtype;
  if ((!is_narrow(type) && !is_half(type) && type != DType::F32) ||
      (matrix.packed && bits(type) != 4))
    fail("{} cannot be {}{}.", what, matrix.packed ? "packed " : "", name(type));
  check_form(what, matrix.memory, type);
}

GemmMatrix for_exact_dot(GemmMatrix matrix) {
  const int width = matrix.nested == Nested::None ? run_of(matrix) / matrix.per_unit()
                    : matrix.memory.inner == 1    ? matrix.memory.width
                                                  : 1;
  matrix.memory = {1, width, width == 1};
  return matrix;
}

DotOperand row_of(const GemmMatrix& matrix, const TensorView& view, Value row) {
  return {matrix, offset_by(view.base, wide(row) * view.strides[0]), view.strides[1], row};
}

Value exact_dot(const DotOperand& a, const DotOperand& b, Value first_k, Value length,
                const std::function<Value(Value)>& goes_on) {
  Builder& builder = *length.builder;
  const int run = std::max(run_of(a.matrix), run_of(b.matrix));
  int grain = kLongestGrain;  // no scale changes within it
  for (const auto* blocks : {&a.scale, &b.scale, &b.zero})
    if (*blocks) grain = std::gcd(grain, (*blocks)->form.block[1]);
  const DType terms =
      has_full_range(a.matrix.dtype) || has_full_range(b.matrix.dtype) ? DType::F64 : DType::F32;

  Value sum = builder.zero(DType::F64);
  const auto add_grain = [&](Value first) {
    const Value zero = b.zero ? b.zero->at(b.row, first_k + first) : Value();
    Value part = builder.zero(terms);
    builder.loop(first, min(first + grain, length), builder.integer(run), {&part}, [&](Value k) {
      std::vector<Value> left = read_elements(a, k, run, first_k, length);
      for (int i = 0; a.change && i < run; ++i) left[i] = a.change(k + i, left[i]);
      const std::vector<Value> right = read_elements(b, k, run, first_k, length);
      for (int i = 0; i < run; ++i)
        part =
            fma(convert(left[i], terms), convert(zero ? right[i] - zero : right[i], terms), part);
    });
    part = convert(part, DType::F64);
    for (const DotOperand* own : {&a, &b})
      if (own->scale) part = part * convert(own->scale->at(own->row, first_k + first), DType::F64);
    sum = sum + part;
  };
  builder.loop(builder.integer(0), length, builder.integer(grain), {&sum}, [&](Value first) {
    if (!goes_on) return add_grain(first);
    builder.branch(goes_on(sum), {&sum}, [&] { add_grain(first); });
  });
  return sum;
}

}  // namespace rocke
