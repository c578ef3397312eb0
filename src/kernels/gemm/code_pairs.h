// The one decoder of quantised weights in registers: from 16 bytes of a row to pairs of f16 or
// bf16.
//
// One mask takes two codes from a word, which are not neighbours. So each eight come out in
// another order, and the kernel takes the other operand in that order too.
#pragma once

#include "kernels/gemm/nested.h"

namespace rocke {

// The elements in the bytes of a word as four f32, each `unit` times too small and `bias` too
// large.
struct Widened {
  ir::Value values;
  double unit = 1, bias = 0;
};

Widened from_bytes(ir::Value word, DType format);
// From the low four bits of each byte.
Widened from_nibbles(ir::Value word, DType format);

// A run's factors, as pairs. Those that it does not need are empty.
struct PairFactors {
  std::array<ir::Value, 2> less;  // for even and odd pairs; one f32 where there is no arithmetic
  ir::Value high, low, middle;    // a weight is high x + (low x + middle), for x = code - less
  bool small = false;             // `high` also undoes the shift of an fp4 code's exponent
  ir::Value power;                // an f32 in their place, where the conversion takes it
};

class CodePairs {
 public:
  // `run` is an i32x4 of codes, and for Q6_K then an i32x2 of their high bits.
  using Run = std::span<const ir::Value>;

  CodePairs(ir::Builder& builder, const GemmMatrix& format, DType to);

  // Whether the target has arithmetic on pairs of that type.
  static bool has_arithmetic(DType to, const Target& target);
  // Whether one instruction widens such codes and applies a scale of the type `stored`.
  static bool converts_with_scale(const GemmMatrix& format, DType stored, const Target& target);

  // The k, among its eight, of each element of four pairs.
  std::array<int, 8> order() const;

  // Two codes, exactly. Q6_K's are less their 32.
  ir::Value exact(Run run, int pair) const;
  // Two such integers plus bias(), in fewer instructions and on any target.
  ir::Value biased(Run run, int pair) const;
  int bias() const { return (1 << integer_bits()) + middle_code(); }

  // With a scale these two need one of those. A weight is rounded once, and Q4_K's offset is
  // rounded too. What the type cannot hold is infinite or NaN, which asks for a rescue. `stored` is
  // the scale's type.
  PairFactors pair_factors(WeightFactors factors, DType stored) const;
  ir::Value weights(Run run, int pair, const PairFactors& factors) const;

  // For fp4 as bfloat16, an E8M0 scale up to this takes half the products. `code` is an i32.
  static constexpr int kLargestSmallScale = 128;
  PairFactors small_scale(ir::Value code) const;

 private:
  int integer_bits() const { return format_.nested == Nested::Q6K ? 6 : 4; }
  int middle_code() const;
  int place_of(int pair) const;
  ir::Value integers_at(Run run, int pair, int at) const;
  ir::Value shrunk_floats(ir::Value word, int pair) const;
  ir::Value floats(ir::Value word, int pair) const;
  ir::Value bytes(ir::Value word, int pair) const;
  ir::Value through_f32(Run run, int pair, ir::Value zero) const;
  ir::Value both(ir::Value number) const;
  ir::Value checked(ir::Value scale, DType stored) const;

  ir::Builder& b_;
  GemmMatrix format_;
  DType to_;
  ir::Type type_;
  bool arithmetic_;
  ir::Value unknown_zero_, sign_bits_;
};

}  // namespace rocke
