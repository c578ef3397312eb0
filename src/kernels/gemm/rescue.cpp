#include "kernels/gemm/rescue.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "ir/math.h"
#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke {

using namespace tile;

namespace {

constexpr int kWordBits = 32;

// A sum of products is finite only if every factor is. It also says no for very large ones.
Value is_surely_finite(const Tile& x) {
  const int count = x.layout().slot_count();
  const int width = std::gcd(count, 4);  // sums that do not wait for each other
  Value sums = x.slots(0, width);
  for (int slot = width; slot < count; slot += 2 * width)
    sums = fma(x.slots(slot, width), x.slots(std::min(slot + width, count - width), width), sums);
  Value total = slice(sums, 0);
  for (int i = 1; i < width; ++i) total = total + slice(sums, i);
  return is_finite(total);
}

// Of float32's normal numbers, either way from 1.
constexpr int kExponents = 126;
// No sum this large has lost a bit to the underflow of its terms.
constexpr double kLeastWholeSum = 0x1p-80;

bool is_uniform(const Tile& values) { return values.shape() == Shape{1, 1}; }

// Magnitudes that should be from 2^low to 2^high. With the sign shifted out, the bits are in the
// order of the magnitudes, and what is too small wraps around.
struct Bounded {
  Tile values;
  int low = -kExponents, high = kExponents;

  Value above_least(Value x) const {
    return (bitcast(x, DType::I32) << 1) - (int64_t{127 + low} << 24);
  }
  Value allows(Value above) const {
    Builder& b = *above.builder;
    return b.op(Opcode::CmpUle, {above, b.integer(int64_t{high - low} << 24)});
  }
  Value allows_all() const {
    Builder& b = *values.chunks()[0].builder;
    Value most = b.integer(0);
    for (int slot = 0; slot < values.layout().slot_count(); ++slot)
      most = b.op(Opcode::Umax, {most, above_least(values.slots(slot, 1))});
    return allows(most);
  }
};

// Each element of `quick` whose own factors are within their bounds, and else that of `slow`.
Tile where_bounded(const std::vector<Bounded>& bounds, const Tile& quick, const Tile& slow) {
  const Layout& layout = slow.layout();
  std::vector<Value> slots = quick.rearranged(layout, 1).chunks();
  for (const Bounded& each : bounds) {
    const Tile factors = each.values.rearranged(layout, 1);
    for (int slot = 0; slot < layout.slot_count(); ++slot)
      slots[slot] = select(each.allows(each.above_least(factors.chunks()[slot])), slots[slot],
                           slow.slots(slot, 1));
  }
  return Tile(layout, std::move(slots)).rearranged(layout, slow.width());
}

Tile product_of(const std::vector<Tile>& factors, const Layout& layout, int width) {
  Tile product = factors[0].rearranged(layout, width);
  for (size_t i = 1; i < factors.size(); ++i) product = map(product, factors[i], std::multiplies());
  return product;
}

// The columns are pinned in their order, so that few values are held in f64 at once.
Tile multiplied_in_f64(const Team& team, const Tile& x, const std::vector<Factor>& factors,
                       std::optional<int> most_exponent) {
  const Layout& layout = x.layout();
  std::vector<Tile> spread;
  for (const Factor& factor : factors) spread.push_back(factor.values.rearranged(layout, 1));
  std::map<int, std::vector<int>> columns;
  for (int slot = 0; slot < layout.slot_count(); ++slot)
    columns[place(layout.slots(), slot)[1]].push_back(slot);
  std::vector<Value> slots = x.rearranged(layout, 1).chunks();
  for (const auto& [column, own] : columns) {
    for (const int slot : own) {
      Value all;
      for (size_t i = 0; i < factors.size(); ++i) {
        Value factor = convert(spread[i].chunks()[slot], DType::F64);
        if (factors[i].divides) factor = 1.0 / factor;
        all = all ? all * factor : factor;
      }
      const Value y = slots[slot];
      Value product = convert(convert(y, DType::F64) * all, DType::F32);
      if (most_exponent) {
        const Value gains = magnitude(all) > std::ldexp(1.0, *most_exponent);
        product = select(gains & (magnitude(y) < kLeastWholeSum), double{NAN}, product);
      }
      slots[slot] = team.builder().op(Opcode::Opaque, {product});
    }
    team.fence_schedule();
  }
  return Tile(layout, std::move(slots)).rearranged(layout, x.width());
}

}  // namespace

Factor uniform_factor(const Tile& like, Value value, bool divides) {
  return {Tile::filled(like.layout().collapsed(0).collapsed(1), value, 1), divides, true};
}

Tile multiplied(const Team& team, const Tile& x, std::vector<Factor> factors,
                std::optional<int> most_exponent, bool invariant) {
  if (factors.empty()) return x;
  if (const Factor& only = factors[0];
      factors.size() == 1 && !only.divides && only.values.dtype() == DType::F32 && !most_exponent)
    return map(x, only.values, std::multiplies());

  // Numbers are multiplied into the next factor, which costs least if that has the fewest values.
  // An invariant order starts with the scales of the two sides, which may have changed places.
  std::ranges::stable_sort(factors, {}, [&](const Factor& factor) {
    if (invariant) return std::pair(factor.number || factor.divides, factor.number ? 0 : 1);
    return std::pair(!is_uniform(factor.values), factor.values.layout().slot_count());
  });
  Builder& b = team.builder();
  Value safe = b.integer(1, DType::I1);
  std::vector<Bounded> bounds;
  const auto require = [&](const Bounded& bounded) {
    safe = safe & bounds.emplace_back(bounded).allows_all();
  };
  std::vector<Tile> apart;
  bool merges = false;
  for (const Factor& factor : factors) {
    Tile own = convert(factor.values, DType::F32);
    if (factor.divides) own = map(own, [](Value y) { return 1.0 / y; });
    if (factor.divides || factor.values.dtype() != DType::F32) require({own});
    if (merges) {
      require({apart.back()});
      apart.back() = map(own, apart.back(), std::multiplies());
    } else {
      apart.push_back(own);
    }
    merges = invariant ? factor.number : is_uniform(apart.back());
  }
  const int count = static_cast<int>(apart.size());
  for (const Tile& each : apart)
    require({each, -kExponents / count, most_exponent.value_or(kExponents) / count});

  // The slow path leaves 1 for each factor, so the products below are the same code for all.
  Tile y = x;
  const auto scaled = [&] {
    return map(y, product_of(apart, x.layout(), x.width()), std::multiplies());
  };
  Carried carried = y.carried();
  for (Tile& each : apart) carried = carried + each.carried();
  b.branch(in_any_lane(team, safe ^ 1), carried, [&] {
    const Tile slow = multiplied_in_f64(team, x, factors, most_exponent);
    y = invariant ? where_bounded(bounds, scaled(), slow) : slow;
    for (Tile& each : apart) each = Tile::filled(each.layout(), b.real(1), each.width());
  });
  return scaled();
}

Value in_any_lane(const Team& team, Value condition) {
  if (team.threads() % team.target().wave_size != 0) return condition;
  return any_lane(condition);
}

// Registers have no index at run time, so a slot is tested in a mask and set by selects.
Tile replace_non_finite(const Team& team, const Tile& x, const Recompute& compute) {
  Builder& b = team.builder();
  const Layout& layout = x.layout();
  const int count = layout.slot_count();
  std::vector<Value> slots = x.rearranged(layout, 1).chunks();
  b.branch(in_any_lane(team, is_surely_finite(x) ^ 1), {&slots}, [&] {
    std::vector<Value> masks(ceil_div(count, kWordBits), b.integer(0));
    for (int i = 0; i < count; ++i)
      masks[i / kWordBits] = select(is_finite(slots[i]), masks[i / kWordBits],
                                    masks[i / kWordBits] | int64_t{1} << i % kWordBits);
    b.loop(b.integer(0), b.integer(count), b.integer(1), {&slots}, [&](Value slot) {
      Value mask = masks[0];
      for (int i = 1; i < std::ssize(masks); ++i)
        mask = select(equal(slot / kWordBits, i), masks[i], mask);
      const Value wanted = convert(mask >> slot % kWordBits & 1, DType::I1);
      Value element = b.real(0);
      b.branch(in_any_lane(team, wanted), {&element}, [&] {
        // Left to see through it, compilers would hold this place through the main loop.
        const Value thread = b.op(Opcode::Opaque, {team.thread()});
        const Point origin = place(layout.threads(), thread);
        const Point own = place(layout.slots(), slot);
        element = compute({origin[0] + own[0], origin[1] + own[1]}, wanted);
      });
      const Value taken = select(wanted, slot, count);
      for (int i = 0; i < count; ++i) slots[i] = select(equal(taken, i), element, slots[i]);
    });
  });
  return Tile(layout, std::move(slots)).rearranged(layout, x.width());
}

}  // namespace rocke
