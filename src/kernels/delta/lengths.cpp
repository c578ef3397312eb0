#include "kernels/delta/lengths.h"

#include <cfloat>

#include "ir/math.h"
#include "tile/reduce.h"

namespace rocke::delta {

using namespace tile;

Tile inverse_lengths(const Tile& squares, DType dtype, Value count,
                     const std::function<Tile(Value)>& column) {
  constexpr double kEpsilon = 1e-6;
  constexpr double kShrink = 0x1p-80;
  Tile inverses = map(squares, [](Value x) { return ir::each(Opcode::Rsqrt, x + kEpsilon); });
  if (dtype == DType::F16) return inverses;
  Builder& b = *count.builder;
  b.branch(any_slot(squares, [](Value x) { return x > double{FLT_MAX}; }), inverses.carried(), [&] {
    Tile sums = map(squares, [&](Value x) { return b.zero(x.type()); });
    b.loop(b.integer(0), count, b.integer(1), sums.carried(), [&](Value index) {
      sums = map(sums, column(index),
                 [](Value sum, Value x) { return fma(x * kShrink, x * kShrink, sum); });
    });
    // The inverse is 0 where the first sum overflowed, and the second then stands in.
    inverses = map(inverses, sums, [](Value first, Value sum) {
      return select(equal(first, 0.0), ir::each(Opcode::Rsqrt, sum) * kShrink, first);
    });
  });
  return inverses;
}

}  // namespace rocke::delta
