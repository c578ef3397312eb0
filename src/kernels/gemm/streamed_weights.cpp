#include "kernels/gemm/streamed_weights.h"

#include <algorithm>
#include <numeric>

namespace rocke {

using namespace tile;

namespace {

// The bytes that one prefetch is sure to bring.
constexpr int kPrefetchBytes = 64;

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
  const int own = std::gcd(scale ? scale->block[1] : 0, zero ? zero->block[1] : 0);
  return token_scales ? std::gcd(own, kTokenGroup) : own;
}

Value StreamedMatrix::row_at(Value index, int count) const {
  const int each = count / static_cast<int>(first_rows.size());
  const Value within = taken ? min(index % each, taken - 1) : index % each;
  return min(select(index < each, first_rows.front(), first_rows.back()) + within, rows - 1);
}

StreamedMatrix StreamedMatrix::of_run(size_t run) const {
  StreamedMatrix own = *this;
  if (run > 0 && second_codes) own.codes = second_codes;
  return own;
}

bool StreamedForm::scales_freely(DType to, const Target& target) const {
  if (!scale || matrix.dtype != DType::FP4E2M1 || scale->matrix.dtype != DType::E8M0) return false;
  return CodePairs::converts_with_scale(matrix, DType::E8M0, target) ||
         (to == DType::BF16 && target.has(Feature::PackedBf16));
}

bool StreamedForm::can_scale_codes(DType to, const Target& target) const {
  if (token_scales || !(CodePairs::has_arithmetic(to, target) || scales_freely(to, target)))
    return false;
  if (!matrix.packed && matrix.dtype != DType::I8) return false;
  const DType stored = scale ? scale->matrix.dtype : DType::F16;
  // Other weights must stay exact.
  if (!is_int4(matrix.dtype) && !matrix.rounded && stored != DType::E8M0) return false;
  return rescued || (to == DType::BF16 && !zero && stored != DType::F32);
}

StreamedWeights::StreamedWeights(const StreamedForm& form, DType to, const StreamedMatrix& matrix)
    : form_(form), to_(to), matrix_(matrix), b_(*matrix.k.builder), pairs_(b_, form.matrix, to) {}

bool StreamedWeights::has_small_scales() const {
  return form_.scales_freely(to_, *b_.target()) && b_.target()->has(Feature::PackedBf16);
}

bool StreamedWeights::has_factors() const {
  return form_.scale || form_.token_scales || form_.is_nested() || form_.zero || is_biased();
}

bool StreamedWeights::is_biased() const {
  if (form_.centres_codes(to_)) return false;
  return form_.zero || form_.matrix.nested == Nested::Q4K ||
         (is_int4(form_.matrix.dtype) && !CodePairs::has_arithmetic(to_, *b_.target()));
}

NestedRow StreamedWeights::nested_row(SplitIndex row) const {
  return {form_.matrix, unit_address(matrix_.codes, {row}, {1, 0}), {}, matrix_.k};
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
  std::vector<Value> fetched;
  if (form_.is_nested()) fetched = nested_row(row).scales(k.value + k.constant, form_.group());
  if (form_.scale)
    fetched.push_back(element_at(unit_address(matrix_.scale, {row, k}, form_.scale->block)));
  if (form_.zero)
    fetched.push_back(element_at(unit_address(matrix_.zero, {row, k}, form_.zero->block)));
  // ptxas would pack two narrow values that a loop carries, and so wait for both.
  for (Value& each : fetched)
    if (const DType type = each.type().element; bits(type) < 32 && b_.target()->has(Feature::Ptx))
      each = b_.op(Opcode::Zext, {bitcast(each, bits_type(type))}, {}, DType::I32);
  return fetched;
}

Value StreamedWeights::eight(CodePairs::Run run, int index, const PairFactors* factors) const {
  if (form_.matrix.dtype == to_) return bitcast(run[0], ir::Type::vector(to_, 8));
  const bool biased = is_biased() && is_int4(form_.matrix.dtype);
  std::vector<Value> pairs;
  for (int pair = 4 * index; pair < 4 * index + 4; ++pair)
    pairs.push_back(factors != nullptr ? pairs_.weights(run, pair, *factors)
                    : biased           ? pairs_.biased(run, pair)
                                       : pairs_.exact(run, pair));
  return pack(pairs);
}

Value StreamedWeights::shuffled(Value eight) const {
  if (std::ranges::is_sorted(pairs_.order())) return eight;
  std::vector<Value> elements;
  for (const int i : pairs_.order()) elements.push_back(slice(eight, i));
  return pack(elements);
}

WeightFactors StreamedWeights::factors(std::span<const Value> fetched, SplitIndex k) const {
  if (form_.is_nested())
    return nested_factors(form_.matrix.nested, fetched, k.value + k.constant, 0);
  const auto entry = [](Value held, DType type) {
    if (held.type().bits() > bits(storage_type(type)))
      held = convert(held, bits_type(storage_type(type)));
    return value_of(bitcast(held, storage_type(type)), type);
  };
  return {form_.scale ? entry(fetched.front(), form_.scale->matrix.dtype) : Value(),
          form_.zero ? entry(fetched.back(), form_.zero->matrix.dtype) : Value()};
}

WeightFactors StreamedWeights::sum_factors(std::span<const Value> fetched, SplitIndex k) const {
  WeightFactors made = factors(fetched, k);
  if (form_.centres_codes(to_)) made.zero = {};
  const double bias = pairs_.bias();
  if (is_biased() && is_int4(form_.matrix.dtype))
    made.zero = made.zero ? made.zero + bias : b_.real(bias);
  return made;
}

PairFactors StreamedWeights::pair_factors(std::span<const Value> fetched, SplitIndex k) const {
  return pairs_.pair_factors(factors(fetched, k),
                             form_.scale ? form_.scale->matrix.dtype : DType::F16);
}

std::optional<PairFactors> StreamedWeights::centring(std::span<const Value> fetched,
                                                     SplitIndex k) const {
  if (!form_.zero || !form_.centres_codes(to_)) return std::nullopt;
  return pairs_.pair_factors({.zero = factors(fetched, k).zero}, to_);
}

Value StreamedWeights::address_in_tile(Value index, int rows, Value k) const {
  const auto in = [&, row = matrix_.row_at(index, rows)](const TensorView& codes) {
    return unit_address(codes, {{{row}, {k}}}, {1, form_.matrix.per_unit()});
  };
  const Value first = in(matrix_.codes);
  return matrix_.second_codes ? select(index < rows / 2, first, in(matrix_.second_codes)) : first;
}

void StreamedWeights::prefetch_step(Value lane, int rows, Value k, int depth) const {
  const int each = kPrefetchBytes / kChunkBytes * form_.run(), across = depth / each;
  for (int first = 0; first < rows * across; first += b_.target()->wave_size) {
    const Value index = lane + first, own = k + index % across * each;
    const Value address = address_in_tile(index / across, rows, own);
    b_.when(own < matrix_.k, [&] { b_.op(ir::opcode("prefetch"), {address}); });
  }
}

void StreamedWeights::prefetch_start(const Team& team, int rows, int depth) const {
  const int lanes = team.target().wave_size;
  const Value size = min(matrix_.k, depth) / form_.run() * kChunkBytes;
  // A wave's lanes issue these one after another, so the rows are dealt out among the waves.
  for (int first = 0; first < rows; first += team.threads()) {
    const Value index = team.thread() % lanes * (team.threads() / lanes) + team.wave() + first;
    b_.when(index < rows, [&] {
      const Value start = address_in_tile(index, rows, b_.integer(0));
      b_.op(ir::opcode("bulk_prefetch"), {start, size});
      // Its headers, which every step needs a little of.
      if (form_.matrix.nested == Nested::Q4K)
        b_.op(ir::opcode("bulk_prefetch"),
              {advance(start, matrix_.k / 2), matrix_.k / kNestedBlock * kChunkBytes});
    });
  }
}

}  // namespace rocke
