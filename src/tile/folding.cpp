#include "tile/folding.h"

#include <algorithm>

namespace rocke::tile {
namespace {

// Each slot of `to` is the slot of `tile` at the same offset, less whole tiles.
Tile by_remainders(const Tile& tile, const Layout& to) {
  if (to == tile.layout()) return tile;
  std::vector<Value> chunks;
  for (int slot = 0; slot < to.slot_count(); ++slot) {
    const Coord at = place(to.slots(), slot);
    const Coord within = {at[0] % tile.shape()[0], at[1] % tile.shape()[1]};
    chunks.push_back(tile.slots(tile.layout().slot_at(within), 1));
  }
  return {to, std::move(chunks)};
}

}  // namespace

Layout folded(const Layout& layout, Shape shape) {
  const auto kept = [&](const Digit& digit) {
    const int size =
        digit.step == 0 ? digit.size : std::clamp(shape[digit.axis] / digit.step, 1, digit.size);
    return Digit{size, digit.axis, digit.step};
  };
  Digits threads, slots;
  for (const Digit& digit : layout.threads())
    threads = threads + Digits{kept(digit), {digit.size / kept(digit).size, 0, 0}};
  for (const Digit& digit : layout.slots()) slots.push_back(kept(digit));
  return {threads, slots};
}

Tile folded(const Tile& tile, Shape shape) {
  return by_remainders(tile, folded(tile.layout(), shape));
}

Tile unfolded(const Tile& tile, const Layout& layout) { return by_remainders(tile, layout); }

}  // namespace rocke::tile
