#include "tile/interleave.h"

namespace rocke::tile {

Layout interleaved(const Layout& layout, int axis, int low, int middle, int high) {
  const auto moved = [&](const Digits& digits) {
    Digits all;
    for (Digit digit : digits) {
      const bool along = digit.axis == axis && digit.step > 0;
      const auto add = [&](int size) {
        const int step = digit.step;
        const bool stays = !along || step < low || step >= high;
        all.push_back({size, digit.axis,
                       stays           ? step
                       : step < middle ? step * high / middle
                                       : step * low / middle});
        digit = {digit.size / size, digit.axis, step * size};
      };
      for (const int cut : {low, middle, high})
        if (along && digit.step < cut && cut < digit.step * digit.size) add(cut / digit.step);
      add(digit.size);
    }
    return all;
  };
  return {moved(layout.threads()), moved(layout.slots())};
}

}  // namespace rocke::tile
