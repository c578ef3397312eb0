#include "tile/tile_order.h"

namespace rocke::tile {

std::array<Value, 2> divide(Value a, Value b) {
  const Value quotient = a / b;
  return {quotient, a - quotient * b};
}

Value undo_round_robin(Value index, Value total, const TileOrder& order) {
  if (order.dies == 1) return index;
  const int round = order.dies * order.chunk;
  const Value within = index % round;
  const Value first = index - within;
  // The last round is short, and its first dies have one tile more than the others.
  const Value size = min(total - first, round);
  const Value die = within % order.dies;
  return first + die * (size / order.dies) + min(die, size % order.dies) + within / order.dies;
}

Point tile_at(Value index, const Point& counts, const TileOrder& order) {
  const auto [band, within] = divide(index, counts[1] * order.band);
  if (order.band == 1) return {band, within};
  const Value first = band * order.band;
  const auto [column, row] = divide(within, min(counts[0] - first, order.band));
  return {first + row, column};
}

}  // namespace rocke::tile
