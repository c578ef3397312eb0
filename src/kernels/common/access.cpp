#include "kernels/common/access.h"

#include <algorithm>

#include "ir/arithmetic.h"
#include "ir/math.h"
#include "ir/narrow.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

using namespace ir;

Value offset_by(Value pointer, Value elements) {
  return advance(pointer, wide(elements) * bytes(pointer.type().element));
}

Value read_if(Value inside, Value pointer, int count) {
  Builder& b = *pointer.builder;
  const Type type = Type::vector(pointer.type().element, count);
  const int size = type.bits() / 8;
  const int each = std::min(size, tile::kChunkBytes);
  // Whole words leave the branch, so that nothing in it waits for the load to unpack them.
  const Type words =
      each >= 4 ? Type::vector(DType::I32, each / 4) : Type(each == 2 ? DType::I16 : DType::I8);
  std::vector<Value> parts(size / each, b.zero(words));
  b.branch(inside, {&parts}, [&] {
    for (int i = 0; i < size / each; ++i)
      parts[i] = b.op(Opcode::Load, {pointer}, {int64_t{i} * each, each}, words);
  });
  return bitcast(pack(parts), type);
}

void write_if(Value inside, Value pointer, Value values) {
  Builder& b = *pointer.builder;
  const int element = bytes(values.type().element);
  const int size = values.type().bits() / 8;
  const int each = std::min(size, tile::kChunkBytes);
  b.when(inside, [&] {
    for (int at = 0; at < size; at += each) {
      Value part = slice(values, at / element, each / element);
      if (each >= 4) part = bitcast(part, Type::vector(DType::I32, each / 4));
      b.op(Opcode::Store, {pointer, part}, {at, each});
    }
  });
}

Dim3 linear_grid(int64_t workgroups) {
  // AMD's grid holds fewer than 2^32 threads along an axis.
  constexpr int64_t kLongest = int64_t{1} << 21;
  constexpr int64_t kMost = (int64_t{1} << 31) - kLongest;
  if (workgroups > kMost)
    fail("it would take {} workgroups; the limit is {}. Split the call.", workgroups, kMost);
  const int64_t rows = ceil_div(workgroups, kLongest);
  return {static_cast<uint32_t>(ceil_div(workgroups, rows)), static_cast<uint32_t>(rows)};
}

Value linear_workgroup(Builder& b) {
  return b.op(Opcode::BlockIdY) * b.op(Opcode::GridDimX) + b.op(Opcode::BlockIdX);
}

Value unpacked(Value x, DType from) {
  if (from == DType::I1) return convert(convert(x, DType::I1), DType::I8);
  if (is_sub_byte(from)) {
    const Value code = convert(x, DType::I32) & ((1 << bits(from)) - 1);
    if (is_float(from)) return decode(code, minifloat(from));
    return is_unsigned(from) ? code : (code ^ 8) - 8;
  }
  if (!is_unsigned(from)) return x;
  return x.builder->op(Opcode::Zext, {x}, {},
                       x.type().with_element(bits(from) < 32 ? DType::I32 : DType::I64));
}

Value larger(Value a, Value b) { return select((a < b) | is_nan(b), b, a); }
Value smaller(Value a, Value b) { return select((b < a) | is_nan(b), b, a); }

}  // namespace rocke
