#include "tile/fitted_layout.h"

#include <algorithm>
#include <numeric>

namespace rocke::tile {

Layout fitted_layout(Shape shape, int inner, int width, int threads) {
  const int outer = 1 - inner;
  width = std::gcd(width, shape[inner]);
  const int runs = shape[inner] / width;
  int along = 1, across = 1;
  for (int i = std::min(runs, threads); i > 0; --i) {
    for (int j = runs % i == 0 ? threads / i : 0; i * j > along * across; --j) {
      if (shape[outer] % j != 0) continue;
      along = i;
      across = j;
    }
  }
  return {{{along, inner, width}, {across, outer, 1}, {(threads - 1) / (along * across) + 1, 0, 0}},
          {{width, inner, 1},
           {runs / along, inner, width * along},
           {shape[outer] / across, outer, across}}};
}

bool is_for_threads(const Layout& layout, int threads) {
  const int count = layout.thread_count();
  if (count <= threads) return count == threads;
  const Digit last = layout.threads().back();
  return last.step == 0 && count / last.size <= threads;
}

}  // namespace rocke::tile
