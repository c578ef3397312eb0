#include "kernels/attention/coarse_rows.h"

#include <cfloat>

#include "ir/math.h"
#include "tile/reduce.h"

namespace rocke::attention {

using namespace tile;

Tile Shifts::apply(const Tile& scores) const {
  return map(map(scores, top, std::minus()), rest, std::minus());
}

RowTotals::RowTotals(const Team& team, const Layout& scores, Value unit)
    : team_(team),
      unit_(unit),
      top_(Tile::filled(scores.collapsed(1), team.builder().real(-FLT_MAX), 1)),
      sum_(Tile::filled(scores.collapsed(1), team.builder().real(0), 1)),
      reach_(sum_) {}

Carried RowTotals::carried() { return top_.carried() + sum_.carried() + reach_.carried(); }

void RowTotals::add(const Tile& products, const Tile& scores) {
  const auto larger = [](Value x, Value y) { return max(x, y); };
  const auto weight = [&](Value x, Value top) { return ir::exp_ftz((x - top) * unit_); };
  const Tile before = top_;
  top_ = map(before, reduce(team_, scores, 1, larger), larger);
  sum_ = map(map(sum_, map(before, top_, weight), std::multiplies()),
             reduce(team_, map(scores, top_, weight), 1, std::plus()), std::plus());
  // A key that the row does not see may hold anything.
  const Tile sizes = map(products.rearranged(scores.layout(), 1), scores, [](Value x, Value score) {
    return select(ir::is_not_finite(score) | ir::is_not_finite(x), 0.0, ir::magnitude(x));
  });
  reach_ = map(reach_, reduce(team_, sizes, 1, larger), larger);
}

Shifts RowTotals::finish(const Tile& lse, Value sink, Value scale) const {
  // How far the forward pass, which may sum products in another order, can be from this one.
  constexpr double kRounding = 0x1p-18;
  std::vector<Value> tops, rests;
  for (int slot = 0; slot < lse.layout().slot_count(); ++slot) {
    const Value given = lse.slots(slot, 1);
    const Value top = top_.slots(slot, 1);
    const Value logit = max(top * unit_, -FLT_MAX);
    Value rest = ir::log(sum_.slots(slot, 1));
    if (sink) {
      const Value other = sink - logit;
      const Value high = max(rest, other);
      // Two infinities would have no difference.
      rest = high + ir::log(1.0 + ir::exp(min(min(rest, other) - high, 0.0)));
    }
    // An lse well above that of these keys holds more: a sink that this call was not given.
    const Value stated = given - logit;
    const Value size = max(ir::magnitude(given), reach_.slots(slot, 1) * ir::magnitude(scale));
    rest = select((stated - rest > size * kRounding) | (rest < -FLT_MAX), stated, rest);
    tops.push_back(select(equal(given, 0.0), 0.0, top));
    rests.push_back(select(equal(given, 0.0), 0.0, rest / unit_));
  }
  return {{lse.layout(), std::move(tops)}, {lse.layout(), std::move(rests)}};
}

}  // namespace rocke::attention
