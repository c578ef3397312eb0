#include "kernels/attention/row_scales.h"

#include "ir/math.h"
#include "kernels/attention/softmax.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// The same sums, by way of a product of zeros. LLVM would else move the accumulators out of
// their AGPRs in every step, for the sake of the rare one that multiplies them.
Tile through(const Mma& product, const Tile& sums) {
  Builder& b = *sums.chunks()[0].builder;
  const Target& target = *b.target();
  // Only a wave that has its SIMD to itself is given AGPRs.
  const bool alone =
      b.definition().min_waves < 2 && product.threads() <= target.simds * target.wave_size;
  if (!target.has(Feature::Agprs) || !alone) return sums;
  const auto zeros = [&](const Layout& layout) {
    return Tile::filled(layout, b.zero(DType::F16), 1);
  };
  return product(zeros(product.a_in_registers()), zeros(product.b().value_or(Layout())), sums);
}

}  // namespace

RowScales::RowScales(const Team& team, const Layout& operand)
    : team_(team), scales_(Tile::filled(operand.collapsed(1), team.builder().real(0x1p60), 1)) {}

Tile RowScales::apply(const Tile& operand, const Mma& product, Tile& sums) {
  // A new scale leaves room for 16 times the largest element, so that it seldom falls again.
  constexpr double kLargest = 0x1p15, kAimed = 0x1p10;
  const Tile own = own_maxima(team_, map(operand, ir::magnitude));
  const Value overflows = any_lane(
      any_slot(map(own, scales_, std::multiplies()), [](Value x) { return x > kLargest; }));
  team_.builder().branch(overflows, carried() + sums.carried(), [&] {
    const Tile largest =
        reduce_threads(team_, own, operand.layout(), 1, [](Value x, Value y) { return max(x, y); });
    const Tile lower = map(scales_, largest, [](Value scale, Value x) {
      return min(scale, ir::inverse_power_of_two(x) * kAimed);
    });
    const Tile ratios = map(lower, map(scales_, ir::inverse_power_of_two), std::multiplies());
    sums = through(product, map(through(product, sums), ratios, std::multiplies()));
    scales_ = lower;
  });
  return map(operand, scales_, std::multiplies());
}

Tile RowScales::undo(const Tile& sums) const {
  return map(sums, map(scales_, ir::inverse_power_of_two), std::multiplies());
}

}  // namespace rocke::attention
