#include "kernels/gemm/decoder.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "ir/math.h"

namespace rocke {

using namespace tile;
using ir::Type;

namespace {

constexpr int kPairs = kWeightRun / 2;

// The entries of a table that some runs meet.
int entries_for(const BlockForm& table, int runs) {
  return runs * kWeightRun / std::gcd(table.block[1], runs * kWeightRun);
}

Value shifted_left(Value x, int by) { return by >= 0 ? x << by : x >> -by; }

}  // namespace

int WeightForm::position(int index) const {
  const int word = b.packed ? 8 : 4;
  return index / word * word + index % word / 2 + index % 2 * word / 2;
}

std::string_view WeightForm::obstacle() const {
  if (!b.packed && b.dtype != DType::I8) return "it needs a b of int8, or packed 4-bit elements";
  if (b.memory.inner != 1 || b.memory.width != kChunkBytes)
    return "it needs a b that is contiguous along K, in rows aligned to 16 bytes";
  for (const std::optional<BlockForm>& table : {scale, zero})
    if (table && table->block[1] % kWeightRun != 0)
      return "it needs groups of a multiple of 32 weights";
  return "";
}

WeightDecoder::WeightDecoder(const WeightForm& form, DType to, TensorView b, TensorView scale,
                             TensorView zero, Value length)
    : form_(form),
      to_(to),
      b_(std::move(b)),
      scale_(std::move(scale)),
      zero_(std::move(zero)),
      length_(length),
      pairs_(length.builder->target()->has(Feature::PackedBf16) ? to : DType::F16),
      pattern_(pair_pattern(*length.builder, form.b.dtype, pairs_)) {}

WeightRuns WeightDecoder::fetch(Value row, Value k, int runs) const {
  WeightRuns all{.count = runs};
  row = min(row, b_.extents[0] - 1);
  const Value start = b_.pointer({row});
  if (form_.b.nested != Nested::None) {
    const NestedRow from(form_.b, start, {}, length_);
    k = min(k, length_ - runs * kWeightRun);
    for (int run = 0; run < runs; ++run) {
      all.codes.push_back(from.codes(k + run * kWeightRun, kWeightRun));
      if (form_.b.nested == Nested::Q6K)
        all.high_bits.push_back(from.high_bits(k + run * kWeightRun, kWeightRun));
    }
    all.scales = from.scales(k, runs * kWeightRun);
    return all;
  }
  const auto inside = [&](int ahead) { return min(k + ahead, length_ - kWeightRun); };
  for (int run = 0; run < runs; ++run) {
    const Value at = advance(start, inside(run * kWeightRun) / form_.b.per_unit());
    for (int byte = 0; byte < kWeightRun / form_.b.per_unit(); byte += kChunkBytes)
      all.codes.push_back(
          k.builder->op(Opcode::Load, {at}, {byte, kChunkBytes}, Type::vector(DType::I32, 4)));
  }
  const auto entries = [&](const BlockForm& table, const TensorView& view) {
    std::vector<Value> found(entries_for(table, runs));
    for (int i = 0; i < std::ssize(found); ++i) {
      const Value own = inside(i * runs * kWeightRun / static_cast<int>(found.size()));
      found[i] = element_at(advance(view.base, BlockView{table, view}.offset(row, own)));
    }
    return found;
  };
  if (form_.scale) all.scales = entries(*form_.scale, scale_);
  if (form_.zero) all.zeros = entries(*form_.zero, zero_);
  return all;
}

WeightFactors WeightDecoder::factors(const WeightRuns& runs, Value k, int run, int half) const {
  if (form_.b.nested != Nested::None)
    return nested_factors(form_.b.nested, runs.scales, k, run * kWeightRun + half * kPairs);
  const auto entry = [&](const std::optional<BlockForm>& table, const std::vector<Value>& all) {
    return table ? value_of(all[run * all.size() / runs.count], table->matrix.dtype) : Value();
  };
  return {entry(form_.scale, runs.scales), entry(form_.zero, runs.zeros)};
}

Value WeightDecoder::both(Value number) const { return convert(splat(number, 2), pairs_); }

// Each pair as a word. An integer is in the low bits of the pattern. A float has its sign, and its
// other bits across the low end of the exponent.
std::vector<Value> WeightDecoder::patterns(const WeightRuns& runs, int run) const {
  const bool f16 = pairs_ == DType::F16;
  std::vector<Value> all;
  for (int pair = 0; pair < kPairs; ++pair) {
    if (!form_.b.packed) {
      const Value bytes = slice(runs.codes[2 * run + pair / 8], pair / 2 % 4) >> pair % 2 * 8;
      all.push_back(f16 ? (bytes & 0x00FF00FF) ^ (pattern_ | 0x00800080) : bytes);
      continue;
    }
    const Value word = slice(runs.codes[run], pair / 4);
    const int at = pair % 4 * 4;
    if (is_integer(form_.b.dtype)) {
      all.push_back((word >> at & 0x000F000F) ^ pattern_);
      if (form_.b.nested != Nested::Q6K) continue;
      const Value high = shifted_left(slice(runs.high_bits[run], pair / 8), 4 - pair % 8 * 2);
      all.back() = all.back() | (high & 0x00300030);
    } else if (f16) {
      all.push_back((shifted_left(word, 9 - at) & 0x0E000E00) |
                    (word << (12 - at) & int64_t{0x80008000}));
    } else {
      // One product makes both copies of the code, since they do not overlap.
      const Value codes = word >> at / 8 * 8 & 0x000F000F << at % 8;
      all.push_back(codes * (0x1040 >> at % 8) & int64_t{0x81C081C0});
    }
  }
  return all;
}

// The codes less `zero`, which may be empty, in the type of the arithmetic.
std::vector<Value> WeightDecoder::centred(const WeightRuns& runs, int run, Value zero) const {
  const bool f16 = pairs_ == DType::F16;
  const auto as_pair = [&](Value word) { return bitcast(word, Type::vector(pairs_, 2)); };
  std::vector<Value> all = patterns(runs, run);
  if (!is_integer(form_.b.dtype)) {
    for (Value& each : all) each = as_pair(each) * (f16 ? 0x1p14 : 0x1p126);
  } else if (!form_.b.packed && !f16) {
    // bf16 has room for seven bits. The eighth makes the pattern 256, and is subtracted.
    for (Value& each : all) {
      each = as_pair((each & 0x007F007F) | pattern_) - as_pair((each & 0x00800080) | pattern_);
      if (zero) each = each - both(zero);
    }
  } else {
    const int middle = !form_.b.packed                 ? 128
                       : form_.b.nested == Nested::Q6K ? 32
                       : form_.b.dtype == DType::I4    ? 8
                                                       : 0;
    const double bias = (f16 ? 1024 : 128) + middle;
    // bf16 lacks the odd numbers past 256.
    if (zero && !f16) zero = select(zero > 256 - bias, double{NAN}, zero);
    const Value less =
        zero ? both(zero + bias) : length_.builder->real(bias, Type::vector(pairs_, 2));
    for (Value& each : all) each = as_pair(each) - less;
  }
  return all;
}

std::vector<Value> WeightDecoder::codes(const WeightRuns& runs, int run) const {
  std::vector<Value> all = centred(runs, run, {});
  for (Value& each : all)
    if (pairs_ != to_) each = exactly(convert(each, DType::F32), to_);
  return all;
}

// NaN for a scale that leaves the least weights with too few bits.
Value WeightDecoder::checked_scale(Value scale) const {
  const DType stored = form_.scale ? form_.scale->matrix.dtype : DType::F16;
  const bool flushes = scale.builder->target()->has(Feature::FlushesSubnormalFactors);
  const bool whole = is_integer(form_.b.dtype);
  if (to_ == DType::BF16 && (stored == DType::F16 || is_fp8(stored))) return scale;
  if (!flushes && ((whole && stored == to_) || (stored == DType::E8M0 && to_ == DType::BF16)))
    return scale;
  const Value least = magnitude(whole ? scale : scale * 0.5);
  Value lost = (least < (to_ == DType::F16 ? 0x1p-14 : FLT_MIN)) & (least > 0.0);
  if (!flushes) lost = lost & (equal(convert(convert(least, to_), DType::F32), least) ^ 1);
  return select(lost, double{NAN}, scale);
}

std::vector<Value> WeightDecoder::decode(const WeightRuns& runs, Value k, int run) const {
  // Around the middle code Q4_K's offset is small, and so is the error of rounding it.
  const bool offsets = form_.b.nested == Nested::Q4K;
  std::vector<Value> all =
      centred(runs, run, offsets ? k.builder->real(8) : factors(runs, k, run).zero);
  const int halves = form_.b.nested == Nested::Q6K ? 2 : 1;
  const DType stored = form_.scale ? form_.scale->matrix.dtype : DType::F32;
  for (int half = 0; half < halves; ++half) {
    WeightFactors by = factors(runs, k, run, half);
    const std::span own = std::span(all).subspan(half * kPairs / halves, kPairs / halves);
    if (!by.scale && pairs_ == to_) break;
    if (offsets) by.offset = fma(by.scale, 8.0, by.offset * -1.0);
    by.scale = by.scale ? checked_scale(by.scale) : k.builder->real(1);
    if (pairs_ != to_) {
      for (Value& each : own) {
        each = convert(each, DType::F32) * splat(by.scale, 2);
        each = convert(offsets ? each + splat(by.offset, 2) : each, to_);
      }
    } else if (stored == to_ || stored == DType::E8M0 || is_fp8(stored)) {
      const Value scale = both(by.scale);
      for (Value& each : own) each = each * scale;
    } else {
      // The scale is the sum of two 16-bit numbers.
      const Value high = both(by.scale);
      const Value low = both(by.scale - convert(slice(high, 0), DType::F32));
      const Value middle = offsets ? both(by.offset) : Value();
      for (Value& each : own) each = fma(each, high, middle ? fma(each, low, middle) : each * low);
    }
  }
  return all;
}

}  // namespace rocke
