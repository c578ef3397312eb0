#include "kernels/gemm/folded.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ir/math.h"
#include "kernels/gemm/code_pairs.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;

namespace {

// Where no instruction rounds to bf16, ties go away from zero, which takes a third as many.
Value rounded_pair(Value first, Value second, DType to) {
  Builder& b = *first.builder;
  if (to == DType::F16 || b.target()->has(Feature::PackedConversions))
    return convert(ir::pack(std::array{first, second}), to);
  const auto raised = [](Value x) { return bitcast(x, DType::I32) + 0x8000; };
  return bitcast(b.op(Opcode::PermuteBytes, {raised(first), raised(second), b.integer(0x07060302)}),
                 ir::Type::vector(to, 2));
}

// NaN, with no bits that would carry, if the run's weights may be too small for `to`.
Value checked(Value scale, std::span<const Value> words, DType format, DType to,
              const FoldedFactors& factors) {
  const Target& target = *scale.builder->target();
  if (to == DType::BF16 && !target.has(Feature::PackedConversions))
    scale = select(equal(scale, scale), scale, double{NAN});
  // A whole multiple of such a scale loses nothing to subnormals.
  const bool coarse = factors.scale_format == to || factors.scale_format == DType::F16;
  if (!factors.marks_underflow || (coarse && !target.has(Feature::FlushesSubnormalFactors)))
    return scale;
  const double least =
      (to == DType::F16 ? 0x1p-14 : double{FLT_MIN}) * (is_integer(format)         ? 1
                                                        : format == DType::FP4E2M1 ? 2
                                                                                   : 0x1p17);
  // A block of zeros often has the least scale there is.
  Value any = words[0];
  for (const Value word : words.subspan(1)) any = any | word;
  const Value matters = is_integer(format) ? magnitude(scale) > 0.0 : equal(any, 0) ^ 1;
  return select((magnitude(scale) < least) & matters, double{NAN}, scale);
}

}  // namespace

bool can_fold(const GemmMatrix& b, DType to, const std::optional<BlockForm>& scale,
              const std::optional<BlockForm>& zero, const Target& target) {
  const auto fits = [](const BlockForm& table) {
    return table.block[0] == 1 && table.block[1] > 0 && table.block[1] % kFoldedRun == 0;
  };
  if (!target.has(Feature::Amdgpu) || !is_half(to) || !scale || !fits(*scale) ||
      (zero && !fits(*zero)) || b.nested != Nested::None || (!b.packed && bits(b.dtype) != 8))
    return false;
  return is_int4(b.dtype) || b.rounded || (scale->matrix.dtype == DType::E8M0 && to == DType::BF16);
}

double folding_instructions(DType format, const Target& target) {
  if (!target.has(Feature::MfmaScaled)) return 4;
  return format == DType::FP4E2M1 ? 1 : 2.3;
}

Stream folded_stream(const BlockForm& table, const Layout& weights, const Target& target) {
  const auto by_runs = [](const Digits& digits) {
    Digits coarse;
    for (Digit digit : digits) {
      if (digit.axis == 1 && digit.step > 0) {
        const int within = std::clamp(kFoldedRun / digit.step, 1, digit.size);
        digit = {digit.size / within, 1, std::max(digit.step / kFoldedRun, 1)};
      }
      coarse.push_back(digit);
    }
    return coarse;
  };
  const Layout reader(by_runs(weights.threads()), by_runs(weights.slots()));
  const int size = bytes(table.matrix.dtype);
  MemoryForm form = table.matrix.memory;
  form.width = form.inner == 1 && table.block[1] != kFoldedRun ? 1 : std::min(form.width, 4 / size);
  form.far = false;
  // A load into LDS writes a word for each lane of its wave.
  const auto [rows, runs] = reader.shape();
  return {.shape = {std::max(power_of_two_from(rows), 4 * target.wave_size / (runs * size)), runs},
          .dtype = storage_type(table.matrix.dtype),
          .form = form,
          .reader = reader,
          .words = true};
}

Window folded_window(const BlockView& view, const Stream& stream, Value first_row, int rows,
                     Value k) {
  const TensorView& table = view.table;
  Builder& b = *k.builder;
  const Value memory = b.op(Opcode::Buffer, {table.base, b.integer(INT32_MAX)});
  const int group = view.form.block[1];
  const bool descends = view.form.matrix.memory.far;
  const auto locate = [=](const Point& thread, Coord slot) {
    const Value row = thread[0] + slot[0];
    const Value entry = (k + (thread[1] + slot[1]) * kFoldedRun) / group;
    const Value offset = (first_row + row) * convert(table.step(0), DType::I32) +
                         entry * convert(table.step(1), DType::I32);
    const Value inside =
        (row < min(table.extents[0] - first_row, rows)) & (entry < table.extents[1]);
    // A descriptor takes no negative offset.
    return descends ? Place{table.base, offset, inside}
                    : Place{memory, select(inside, offset, kNowhere)};
  };
  return {stream.dtype, stream.shape, stream.form, locate};
}

Tile folded(const Tile& stored, DType format, const Layout& layout, DType to,
            const FoldedFactors& factors) {
  const int run_bytes = kFoldedRun * bits(format) / 8;
  std::vector<Value> pairs;
  for (int run = 0; run < layout.slot_count() / kFoldedRun; ++run) {
    std::vector<Value> words;
    for (int at = run * run_bytes; at < (run + 1) * run_bytes; at += 4)
      words.push_back(slice(bitcast(stored.chunks()[at / stored.width()],
                                    ir::Type::vector(DType::I32, stored.width() / 4)),
                            at % stored.width() / 4));
    const auto [row, k] = place(layout.slots(), run * kFoldedRun);
    const auto entry = [&](const Tile& of) {
      return of.slots(of.layout().slot_at({row, k / kFoldedRun}), 1);
    };
    const Value scale =
        checked(value_of(entry(factors.scales), factors.scale_format), words, format, to, factors);
    const auto scaled = [&](const Widened& x) {
      const Value factor = splat(scale * x.unit, 4);
      if (!factors.zeros && x.bias == 0) return x.values * factor;
      const Value zero =
          factors.zeros ? entry(*factors.zeros) + x.bias : scale.builder->real(x.bias);
      // Only with so few bits is the product of the zero point and the scale exact.
      if (factors.scale_format == DType::F32 && factors.zeros)
        return (x.values - splat(zero * (1 / x.unit), 4)) * factor;
      return fma(x.values, factor, splat(zero * scale * -1.0, 4));
    };
    for (Value word : words) {
      if (bits(format) == 8) {
        const Value four = scaled(from_bytes(word, format));
        for (const int i : {0, 2})
          pairs.push_back(rounded_pair(slice(four, i), slice(four, i + 1), to));
        continue;
      }
      if (format == DType::FP4E2M1 && word.builder->target()->has(Feature::MfmaScaled)) {
        for (int i = 0; i < 4; ++i)
          pairs.push_back(
              word.builder->op(Opcode::Fp4ToHalf, {word, scale}, {i}, ir::Type::vector(to, 2)));
        continue;
      }
      const Value even = scaled(from_nibbles(word, format));
      const Value odd = scaled(from_nibbles(word >> 4, format));
      for (int i = 0; i < 4; ++i) pairs.push_back(rounded_pair(slice(even, i), slice(odd, i), to));
    }
  }
  return {layout, std::move(pairs)};
}

}  // namespace rocke
