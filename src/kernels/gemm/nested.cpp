#include "kernels/gemm/nested.h"

#include "kernels/common/access.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;
using ir::Type;

namespace {

// Bits [first, first + count) of what NestedRow::load gave.
Value bit_field(Value loaded, int first, int count) {
  const Value word =
      unpacked(slice(loaded, first / 32), loaded.type().bits() < 32 ? DType::U8 : DType::I32);
  return word >> first % 32 & ((1 << count) - 1);
}

Value half_at(Value loaded, int index) {
  return convert(bitcast(convert(bit_field(loaded, 16 * index, 16), DType::I16), DType::F16),
                 DType::F32);
}

}  // namespace

int64_t nested_row_bytes(Nested nested, int64_t k) {
  return round_up<int64_t>(k / kNestedBlock * block_bytes(nested), kChunkBytes);
}

NestedRow::NestedRow(const GemmMatrix& matrix, Value start, Value stride, Value length)
    : matrix_(matrix), start_(start), stride_(stride), length_(length) {}

// As an i8, an i16 or words.
Value NestedRow::load(Value offset, int size) const {
  Builder& b = *offset.builder;
  const Type type =
      size >= 4 ? Type::vector(DType::I32, size / 4) : Type(size == 2 ? DType::I16 : DType::I8);
  if (matrix_.memory.inner == 1 && matrix_.memory.width >= std::max(size, 2))
    return b.op(Opcode::Load, {advance(start_, offset)}, {0, size}, type);
  std::vector<Value> parts(size);
  for (int i = 0; i < size; ++i) parts[i] = element_at(advance(start_, wide(offset + i) * stride_));
  return bitcast(pack(parts), type);
}

Value NestedRow::high_bits(Value k, int count) const {
  return load(length_ / 2 + k / 4, count / 4);
}

std::vector<Value> NestedRow::scales(Value k, int count) const {
  const Value block = k / kNestedBlock;
  if (matrix_.nested == Nested::Q6K)
    return {load(length_ / 16 * 13 + block * 2, 2),
            load(length_ / 4 * 3 + k / 16, ceil_div(count, 16))};
  const Value header = length_ / 2 + block * 16;
  return {load(header, 8), load(header + 8 + k / kWeightRun % 8, ceil_div(count, kWeightRun))};
}

WeightFactors nested_factors(Nested nested, std::span<const Value> scales, Value k, int ahead) {
  const Value d = half_at(scales[0], 0);
  if (nested == Nested::Q6K)
    return {d * convert(convert(bit_field(scales[1], ahead / 16 * 8, 8), DType::I8), DType::F32)};
  const int run = ahead / kWeightRun;
  const Value low = slice(scales[0], 1) >> k / kWeightRun % 8 * 4 >> 4 * run & 15;
  const Value least = low | bit_field(scales[1], 8 * run + 6, 2) << 4;
  return {d * convert(bit_field(scales[1], 8 * run, 6), DType::F32),
          {},
          half_at(scales[0], 1) * convert(least, DType::F32)};
}

std::pair<Value, Value> NestedRow::weights(Value k) const {
  const WeightFactors factors = nested_factors(matrix_.nested, scales(k, 8), k, 0);
  const Value low = codes(k, 8);
  const Value high = factors.offset ? Value() : high_bits(k & -16, 16) >> (k & 8);
  std::vector<Value> all;
  for (int i = 0; i < 8; ++i) {
    Value code = bit_field(low, 4 * i, 4);
    if (high) code = (code | bit_field(high, i / 4 * 16 + i % 4 * 2, 2) << 4) - 32;
    const Value product = convert(code, DType::F32) * factors.scale;
    all.push_back(high ? product : product - factors.offset);
  }
  return {pack(all), factors.scale};
}

}  // namespace rocke
