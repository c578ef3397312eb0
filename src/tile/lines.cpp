#include "tile/lines.h"

#include "support/numbers.h"
#include "tile/zipped.h"

namespace rocke::tile {

std::optional<Tile> line_at(const Team& team, const Tile& tile, int axis, int index) {
  const Layout& layout = tile.layout();
  // The bits of the lane index that move along the axis, and their values in the line's holders.
  int mask = 0, holder = 0, weight = 1;
  for (const Digit& digit : layout.threads()) {
    const int end = weight * digit.size;
    if (digit.axis == axis && digit.step > 0) {
      if (!is_power_of_two(end) || end > team.target().wave_size) return std::nullopt;
      mask |= end - weight;
      holder |= index / digit.step % digit.size * weight;
    }
    weight = end;
  }
  const Layout line = layout.collapsed(axis);
  const Coord offset = on_axis(axis, index - place(layout.threads(), holder)[axis]);
  ElementParts elements;
  for (int slot = 0; slot < line.slot_count(); ++slot)
    elements.push_back(tile.slots(layout.slot_at(place(line.slots(), slot) + offset), 1));
  const Value lane = (team.thread() % team.target().wave_size & ~mask) | holder;
  return Tile(line, map_words(elements, [&](Value word) {
                return mask == 0 ? word : team.builder().op(Opcode::Shuffle, {word, lane});
              }));
}

}  // namespace rocke::tile
