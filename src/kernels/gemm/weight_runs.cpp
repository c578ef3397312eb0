#include "kernels/gemm/weight_runs.h"

#include <numeric>

namespace rocke {

using namespace tile;

namespace {

// A narrower value that a loop carries would be packed with another, which waits for both loads.
Value widened_to_word(Value x) {
  if (x.type().bits() >= 32) return x;
  return x.builder->op(Opcode::Zext, {bitcast(x, bits_type(x.type().element))}, {}, DType::I32);
}

}  // namespace

std::string_view WeightForm::obstacle() const {
  if (!b.packed && b.dtype != DType::I8) return "it needs a b of int8, or packed 4-bit elements";
  if (b.memory.inner != 1 || b.memory.width != kChunkBytes)
    return "it needs a b that is contiguous along K, in rows aligned to 16 bytes";
  for (const std::optional<BlockForm>& table : {scale, zero})
    if (table && table->block[1] % kWeightRun != 0)
      return "it needs groups of a multiple of 32 weights";
  if (scale && !is_int4(b.dtype) && !b.rounded && scale->matrix.dtype != DType::E8M0)
    return "only 4-bit integers, or int8 with b_format=int8, may be rounded with their scales";
  return "";
}

WeightReader::WeightReader(const WeightForm& form, DType to, std::array<TensorView, 3> views,
                           Value length, int count)
    : form_(form),
      views_(std::move(views)),
      length_(length),
      count_(count),
      pairs_(*length.builder, form.b, to) {}

WeightRuns WeightReader::fetch(Value row, Value k) const {
  const int span = count_ * kWeightRun;
  row = min(row, views_[0].extents[0] - 1);
  k = min(k, length_ - span);
  const Value start = views_[0].pointer({row});
  const Value codes = advance(start, k / form_.b.per_unit());
  WeightRuns all;
  for (int byte = 0; byte < span / form_.b.per_unit(); byte += kChunkBytes)
    all.codes.push_back(
        k.builder->op(Opcode::Load, {codes}, {byte, kChunkBytes}, ir::Type::vector(DType::I32, 4)));
  if (form_.b.nested != Nested::None) {
    const NestedRow nested(form_.b, start, {}, length_);
    for (int ahead = 0; form_.b.nested == Nested::Q6K && ahead < span; ahead += 2 * kWeightRun)
      all.high_bits.push_back(nested.high_bits(k + ahead, std::min(span, 2 * kWeightRun)));
    for (const Value each : nested.scales(k, span)) all.scales.push_back(widened_to_word(each));
  }
  const auto read = [&](const BlockView& table, std::vector<Value>& entries) {
    for (int ahead = 0; ahead < span; ahead += std::gcd(table.form.block[1], span))
      entries.push_back(
          widened_to_word(element_at(advance(table.table.base, table.offset(row, k + ahead)))));
  };
  if (form_.scale) read({*form_.scale, views_[1]}, all.scales);
  if (form_.zero) read({*form_.zero, views_[2]}, all.zeros);
  return all;
}

WeightFactors WeightReader::factors(const WeightRuns& runs, Value k, int ahead) const {
  if (form_.b.nested != Nested::None) return nested_factors(form_.b.nested, runs.scales, k, ahead);
  const auto entry = [&](const std::optional<BlockForm>& table, const std::vector<Value>& all) {
    if (!table) return Value();
    const DType stored = storage_type(table->matrix.dtype);
    const Value word = all[ahead / kWeightRun * all.size() / count_];
    return value_of(bits(stored) == 32 ? word : bitcast(convert(word, bits_type(stored)), stored),
                    table->matrix.dtype);
  };
  return {entry(form_.scale, runs.scales), entry(form_.zero, runs.zeros)};
}

std::vector<Value> WeightReader::pairs(const WeightRuns& runs, Value k, int run, int half) const {
  constexpr int kPairs = kWeightRun / 4;
  const PairFactors by = pairs_.pair_factors(factors(runs, k, (2 * run + half) * 2 * kPairs),
                                             form_.scale ? form_.scale->matrix.dtype : DType::F16);
  std::vector<Value> stored = {runs.codes[form_.b.packed ? run : 2 * run + half]};
  if (!runs.high_bits.empty()) stored.push_back(slice(runs.high_bits[run / 2], run % 2 * 2, 2));
  std::vector<Value> all(kPairs);
  for (int i = 0; i < kPairs; ++i)
    all[i] = pairs_.weights(stored, form_.b.packed ? half * kPairs + i : i, by);
  return all;
}

}  // namespace rocke
