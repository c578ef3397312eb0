#include "kernels/gemm/streamed_weights.h"

#include <cmath>
#include <numeric>

#include "kernels/common/access.h"

namespace rocke {

using namespace tile;

namespace {

constexpr int64_t kBothHalves = 0x10001;

Value moved_up(Value word, int bits) { return bits >= 0 ? word << bits : word >> -bits; }
int fraction_bits(DType half) { return half == DType::F16 ? 10 : 7; }
int64_t power_of_two_bits(DType half, int exponent) {
  return (exponent + (half == DType::F16 ? 15 : 127)) << fraction_bits(half);
}

// The address of the unit of `view` that holds for an element. A unit has `block` elements.
Value unit_address(const TensorView& view, std::array<SplitIndex, 2> at, std::array<int, 2> block) {
  Value address = view.base;
  for (const int axis : {0, 1}) {
    if (block[axis] == 0) continue;
    SplitIndex& index = at[axis];
    if (index.constant % block[axis] != 0) index = {index.value + index.constant};
    const Value unit =
        view.base.builder->op(Opcode::Zext, {index.value / block[axis]}, {}, DType::I64);
    address = advance(address, unit * view.step(axis));
  }
  for (const int axis : {1 - view.form.inner, view.form.inner})
    if (block[axis] > 0 && at[axis].constant > 0)
      address = advance(address, view.step(axis) * (at[axis].constant / block[axis]));
  return address;
}

}  // namespace

std::string_view StreamedForm::obstacle(DType activations) const {
  const DType type = matrix.dtype;
  if (!is_half(activations)) return "it needs float16 or bfloat16 activations";
  if (type != activations && !is_fp8(type) && type != DType::I8 && !matrix.packed)
    return "it needs weights of the activations' type, of 8 bits, or of 4 bits in pairs";
  if (matrix.memory.inner != 1 || !matrix.is_aligned())
    return "it needs weights that are contiguous along K, in whole pieces of 16 bytes";
  return "";
}

int StreamedForm::group() const {
  if (matrix.nested != Nested::None) return matrix.nested == Nested::Q6K ? 16 : kWeightRun;
  return std::gcd(scale ? scale->block[1] : 0, zero ? zero->block[1] : 0);
}

Value StreamedMatrix::row_at(Value index, int count) const {
  const int each = count / static_cast<int>(first_rows.size());
  return min(select(index < each, first_rows.front(), first_rows.back()) + index % each, rows - 1);
}

StreamedWeights::StreamedWeights(const StreamedForm& form, DType to, const StreamedMatrix& matrix)
    : form_(form), to_(to), matrix_(matrix), b_(*matrix.k.builder), unknown_zero_(b_.integer(0)) {
  // ptxas makes one instruction of a mask and a pattern only if it does not know one of them.
  if (b_.target()->has(Feature::Ptx))
    unknown_zero_ = b_.op(Opcode::Opaque, {b_.op(Opcode::GridDimX)}) >> 31;
}

bool StreamedWeights::subtracts_pairs() const {
  return to_ == DType::F16 || b_.target()->has(Feature::PackedBf16);
}

bool StreamedWeights::is_biased() const {
  return form_.zero || form_.matrix.nested == Nested::Q4K ||
         (is_int4(form_.matrix.dtype) && !subtracts_pairs());
}

NestedRow StreamedWeights::nested_row(SplitIndex row) const {
  return {form_.matrix, unit_address(matrix_.codes, {row}, {1, 0}), {}, matrix_.k};
}

// The code that stands for zero, once a sign bit is flipped.
int StreamedWeights::middle_code() const {
  return form_.matrix.nested == Nested::Q6K ? 32 : form_.matrix.dtype == DType::I4 ? 8 : 0;
}

std::vector<Value> StreamedWeights::fetch_run(SplitIndex row, SplitIndex k) const {
  const Value address = unit_address(matrix_.codes, {row, k}, {1, form_.matrix.per_unit()});
  std::vector<Value> run = {
      b_.op(Opcode::LoadOnce, {address}, {0, kChunkBytes}, ir::Type::vector(DType::I32, 4))};
  if (form_.matrix.nested == Nested::Q6K)
    run.push_back(nested_row(row).high_bits(k.value + k.constant, kWeightRun));
  return run;
}

std::vector<Value> StreamedWeights::fetch_factors(SplitIndex row, SplitIndex k) const {
  if (is_nested()) return nested_row(row).scales(k.value + k.constant, form_.group());
  std::vector<Value> fetched;
  if (form_.scale)
    fetched.push_back(element_at(unit_address(matrix_.scale, {row, k}, form_.scale->block)));
  if (form_.zero)
    fetched.push_back(element_at(unit_address(matrix_.zero, {row, k}, form_.zero->block)));
  return fetched;
}

// A 4-bit integer among the fraction bits of a power of two is that power plus the integer. Where
// nothing subtracts it at once, the power is 16, so that the sums lose only a bit or two to it.
Value StreamedWeights::integer_pair(std::span<const Value> run, int eighth, int pair) const {
  const int sign = form_.matrix.dtype == DType::I4 ? 8 : 0;
  const int at = is_biased()         ? fraction_bits(to_) - integer_bits()
                 : to_ == DType::F16 ? pair % 2 * 4
                                     : 0;
  const int power = fraction_bits(to_) - at;
  const Value pattern = unknown_zero_ | (power_of_two_bits(to_, power) | sign << at) * kBothHalves;
  Value bits =
      (moved_up(slice(run[0], eighth), at - 4 * pair) & (15 << at) * kBothHalves) ^ pattern;
  if (run.size() > 1)
    bits = bits | (moved_up(slice(run[1], eighth / 2), at + 4 - eighth % 2 * 8 - 2 * pair) &
                   (0x30 << at) * kBothHalves);
  const Value both = bitcast(bits, ir::Type::vector(to_, 2));
  return is_biased() ? both : both - (std::ldexp(1.0, power) + middle_code());
}

Value StreamedWeights::fp4_pair(Value word, int pair) const {
  const ir::Type type = ir::Type::vector(to_, 2);
  if (b_.target()->has(Feature::MfmaScaled))
    return b_.op(Opcode::Fp4ToHalf, {word, b_.real(1)}, {pair}, type);
  if (!subtracts_pairs()) {
    const auto bytes_of = [&](ir::Term low, ir::Term high, ir::Term which) {
      return b_.op(Opcode::PermuteBytes, {low.like(word), high.like(word), which.like(word)});
    };
    // The two bytes of each magnitude's bfloat16 are looked up, for four codes at once.
    const Value sizes = word >> pair / 2 * 4 & 0x07070707;
    const Value signs = word << (4 - pair / 2 * 4) & int64_t{0x80808080};
    const Value low = bytes_of(int64_t{0xC0800000}, int64_t{0xC0804000}, sizes);
    const Value high = bytes_of(0x3F3F3F00, 0x40404040, sizes) | signs;
    return bitcast(bytes_of(low, high, pair % 2 == 0 ? 0x05010400 : 0x07030602), type);
  }
  // With its sign at the top and its exponent at the bottom of the type's, a code is too small by a
  // power of two, also where it is subnormal.
  if (to_ == DType::F16) {
    const Value codes = word & int64_t{0x0F0F0F0F} << pair % 2 * 4;
    const Value bits = moved_up(codes, 9 - 4 * pair) | moved_up(codes, 12 - 4 * pair);
    return bitcast(bits & int64_t{0x8E008E00}, type) * 0x1p14;
  }
  const Value codes = word >> pair / 2 * 8 & 15 * kBothHalves << pair % 2 * 4;
  return bitcast(codes * (0x1040 >> pair % 2 * 4) & int64_t{0x81C081C0}, type) * 0x1p126;
}

Value StreamedWeights::byte_pair(Value word, int pair) const {
  const ir::Type type = ir::Type::vector(to_, 2);
  if (form_.matrix.dtype == DType::I8 && subtracts_pairs()) {
    const auto under = [&](int mask, int pattern) {
      return bitcast(
          (word >> 8 * pair & mask * kBothHalves) ^ (unknown_zero_ | pattern * kBothHalves), type);
    };
    // bfloat16 has room for seven bits. The eighth turns the 128 that is subtracted into 256.
    return to_ == DType::F16 ? under(0xFF, 0x6480) - 1152.0
                             : under(0x7F, 0x4300) - under(0x80, 0x4300);
  }
  const DType stored = storage_type(form_.matrix.dtype);
  const Value all = convert(bitcast(word, ir::Type::vector(stored, 4)), DType::F32);
  const Value both = ir::slice(all, 2 * pair, 2);
  if (to_ == DType::F16 || b_.target()->has(Feature::PackedConversions)) return convert(both, to_);
  const Value bits = bitcast(both, ir::Type::vector(DType::I32, 2));
  return bitcast(convert(bits >> 16, DType::I16), type);
}

Value StreamedWeights::codes(std::span<const Value> run, int eighth) const {
  const DType type = form_.matrix.dtype;
  if (type == to_) return bitcast(run[0], ir::Type::vector(to_, 8));
  std::vector<Value> pairs;
  for (int pair = 0; pair < 4; ++pair)
    pairs.push_back(bits(type) == 8 ? byte_pair(ir::slice(run[0], 2 * eighth + pair / 2), pair % 2)
                    : is_int4(type) ? integer_pair(run, eighth, pair)
                                    : fp4_pair(ir::slice(run[0], eighth), pair));
  return ir::pack(pairs);
}

Value StreamedWeights::shuffled(Value eight) const {
  const DType type = form_.matrix.dtype;
  std::array order = {0, 4, 1, 5, 2, 6, 3, 7};
  if (type == DType::I8 && subtracts_pairs())
    order = {0, 2, 1, 3, 4, 6, 5, 7};
  else if (type == DType::FP4E2M1 && b_.target()->has(Feature::MfmaScaled))
    return eight;
  else if (type == DType::FP4E2M1 && !subtracts_pairs())
    order = {0, 2, 4, 6, 1, 3, 5, 7};
  else if (bits(type) > 4)
    return eight;
  std::vector<Value> elements;
  for (const int i : order) elements.push_back(ir::slice(eight, i));
  return ir::pack(elements);
}

WeightFactors StreamedWeights::factors(std::span<const Value> fetched, SplitIndex k) const {
  WeightFactors made;
  if (is_nested()) made = nested_factors(form_.matrix.nested, fetched, k.value + k.constant, 0);
  if (form_.scale) made.scale = value_of(fetched.front(), form_.scale->matrix.dtype);
  if (form_.zero) made.zero = value_of(fetched.back(), form_.zero->matrix.dtype);
  if (is_biased() && is_int4(form_.matrix.dtype)) {
    const double bias = (1 << integer_bits()) + middle_code();
    made.zero = made.zero ? made.zero + bias : b_.real(bias);
  }
  return made;
}

void StreamedWeights::prefetch(const Team& team, int rows, int depth, int mode) const {
  if (!team.target().has(Feature::EarlyLaunch) || mode == 0) return;
  const Value k = min(matrix_.k, depth);
  const int each = rows / static_cast<int>(matrix_.first_rows.size());
  const auto row_at = [&](Value index) { return SplitIndex{matrix_.row_at(index, rows)}; };
  const auto for_each = [&](Value count, const std::function<void(Value)>& body) {
    b_.loop(team.thread(), count, b_.integer(team.threads()), {}, body);
  };
  // One request for each line, or for each entry where they are further apart.
  const auto lines = [&](const TensorView& view, std::array<int, 2> block, int line) {
    std::array<int, 2> apart = {std::max(block[0], 1), block[1] > 0 ? block[1] : INT32_MAX / 2};
    if (block[view.form.inner] > 0 && block[view.form.inner] < 1024)
      apart[view.form.inner] *= line / bytes(view.dtype());
    apart[0] = std::gcd(apart[0], each);
    const int down = rows / apart[0];
    for_each(ir::ceil_div(k, apart[1]) * down, [&](Value i) {
      b_.op(ir::opcode("prefetch"),
            {unit_address(view, {row_at(i % down * apart[0]), {i / down * apart[1]}}, block)});
    });
  };
  const std::array block = {1, form_.matrix.per_unit()};
  if (mode == 1) {
    for_each(b_.integer(rows), [&](Value i) {
      const Value start = unit_address(matrix_.codes, {row_at(i), {b_.integer(0)}}, block);
      b_.op(ir::opcode("bulk_prefetch"), {start, k / form_.run() * kChunkBytes});
    });
  } else {
    lines(matrix_.codes, block, mode == 2 ? 128 : 64);
  }
  if (is_nested())
    for_each(b_.integer(rows), [&](Value i) {
      const Value start = unit_address(matrix_.codes, {row_at(i), {matrix_.k}}, block);
      const int beside = block_bytes(form_.matrix.nested) - kNestedBlock / 2;
      b_.op(ir::opcode("bulk_prefetch"), {start, k / kNestedBlock * beside & -kChunkBytes});
    });
  if (form_.scale) lines(matrix_.scale, form_.scale->block, 64);
  if (form_.zero) lines(matrix_.zero, form_.zero->block, 64);
}

}  // namespace rocke
