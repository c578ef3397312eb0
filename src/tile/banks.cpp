// LDS bank conflicts. A wave's access is served a group of lanes at a time; lanes of one group
// that need different words of one bank take turns.
#include <algorithm>
#include <bit>
#include <set>

#include "tile/shared_layout.h"

namespace rocke::tile {
namespace {

struct Service {
  std::vector<int> lanes;  // of the first group; exclusive or with any lane gives that lane's group
  int unit_bytes;          // what one lane takes
  int units;               // that the banks serve at once
};

Service service_of(const Target& target, const SharedAccess& access, DType dtype) {
  const bool load = access.direction == Direction::Load;
  const int unit = std::max(4, access.width * bytes(dtype));
  const int units = (load ? target.lds_banks : 32) * 4 / unit;
  std::vector<int> basis;
  if (load && unit == kChunkBytes && !target.wide_read_lanes.empty())
    basis = target.wide_read_lanes;
  else
    for (int bit = 1; bit < std::min(units, target.wave_size); bit *= 2) basis.push_back(bit);
  std::vector<int> lanes = {0};
  for (const int mask : basis)
    for (size_t i = 0, known = lanes.size(); i < known; ++i) lanes.push_back(lanes[i] ^ mask);
  return {lanes, unit, units};
}

// How many different units each bank is asked for.
using BankLoads = std::array<int, 64>;

// The first group of an access's first instruction, which stands for all when sizes are powers of
// two. It keeps each lane's row and unswizzled offset, so that trying a swizzle is cheap.
class Probe {
 public:
  Probe(const Target& target, const SharedLayout& layout, const SharedAccess& access)
      : service_(service_of(target, access, layout.dtype)) {
    for (const int lane : service_.lanes) {
      const Coord at = access.addresses.at(lane, 0);
      const int byte = at[layout.inner] * bytes(layout.dtype);
      places_.push_back({at[1 - layout.inner], byte - byte % service_.unit_bytes});
    }
    std::ranges::sort(places_);
    places_.erase(std::unique(places_.begin(), places_.end()), places_.end());
  }

  // Pairs of lanes that collide. Unlike cycles, this falls with every step toward a solution.
  int collisions(const SharedLayout& layout) const {
    const int shift = std::countr_zero(static_cast<unsigned>(service_.unit_bytes));
    BankLoads loads{};
    int pairs = 0;
    for (const auto& [row, byte] : places_)
      pairs += loads[(row * layout.pitch() + (byte ^ layout.swizzle(row))) >> shift &
                     (service_.units - 1)]++;
    return pairs;
  }

 private:
  Service service_;
  std::vector<Coord> places_;
};

}  // namespace

double bank_conflicts(const Target& target, const SharedLayout& layout,
                      const SharedAccess& access) {
  const Service service = service_of(target, access, layout.dtype);
  int cycles = 0;
  int groups = 0;
  // Each group is counted once for each of its lanes, which leaves the ratio as it is.
  for (int slot = 0; slot < access.addresses.slot_count(); slot += access.width) {
    for (int first = 0; first < target.wave_size; ++first, ++groups) {
      std::set<int> units;
      for (const int lane : service.lanes)
        units.insert(layout.offset(access.addresses.at(first ^ lane, slot)) / service.unit_bytes);
      BankLoads loads{};
      for (const int unit : units) ++loads[unit % service.units];
      cycles += std::ranges::max(loads);
    }
  }
  return static_cast<double>(cycles) / groups;
}

SharedLayout swizzled_for(const Target& target, SharedLayout layout,
                          const std::vector<SharedAccess>& accesses) {
  std::vector<Probe> probes;
  for (const SharedAccess& access : accesses) probes.emplace_back(target, layout, access);
  const auto cost = [&] {
    int pairs = 0;
    for (const Probe& probe : probes) pairs += probe.collisions(layout);
    return pairs;
  };
  // A flip stays inside its row, and gains nothing beyond the width of the banks.
  const int limit = std::min(layout.row_bytes & -layout.row_bytes, target.lds_banks * 4);
  int best = cost();
  for (bool improved = true; improved && best > 0;) {
    improved = false;
    for (int& flip : layout.flips) {
      int chosen = flip;
      for (flip = 0; flip < limit && best > 0; flip += kChunkBytes) {
        if (const int pairs = cost(); pairs < best) {
          best = pairs;
          chosen = flip;
          improved = true;
        }
      }
      flip = chosen;
    }
  }
  return layout;
}

}  // namespace rocke::tile
