#include "kernels/gemm/rescue.h"

#include <algorithm>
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

}  // namespace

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
