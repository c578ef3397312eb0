#include "tile/layout.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke::tile {
namespace {

constexpr int kMaxElements = 1 << 20;

Digits canonical(const Digits& digits) {
  Digits result;
  int64_t total = 1;
  for (Digit digit : digits) {
    total *= digit.size;
    if (digit.size < 1 || digit.step < 0 || digit.step > kMaxElements || total > kMaxElements ||
        (digit.axis != 0 && digit.axis != 1))
      fail(
          "a layout's digit has a positive size, axis 0 or 1, and a step of 0 or more; a layout "
          "has at most {} threads or slots.",
          kMaxElements);
    if (digit.size == 1) continue;
    if (digit.step == 0) digit.axis = 0;
    if (!result.empty() && result.back().axis == digit.axis &&
        int64_t{result.back().step} * result.back().size == digit.step)
      result.back().size *= digit.size;
    else
      result.push_back(digit);
  }
  return result;
}

// The extent that the digits cover along `axis` with no gap or overlap, or 0.
int extent(const Digits& digits, int axis) {
  Digits moving;
  for (const Digit& digit : digits)
    if (digit.axis == axis && digit.step > 0 && digit.size > 1) moving.push_back(digit);
  std::ranges::sort(moving, {}, &Digit::step);
  int64_t covered = 1;
  for (const Digit& digit : moving) {
    if (digit.step != covered) return 0;
    covered *= digit.size;
  }
  return covered > kMaxElements ? 0 : static_cast<int>(covered);
}

std::string show(const Digits& digits) {
  return join(digits, ", ", [](const Digit& d) {
    if (d.step == 0) return format("{} copies", d.size);
    return format("{} along {}{}", d.size, d.axis, d.step == 1 ? "" : format(" by {}", d.step));
  });
}

Digits clipped(Digits digits, Shape shape) {
  for (Digit& digit : digits)
    if (digit.step > 0) digit.size = std::clamp(shape[digit.axis] / digit.step, 1, digit.size);
  return digits;
}

}  // namespace

int count(const Digits& digits) {
  int product = 1;
  for (const Digit& digit : digits) product *= digit.size;
  return product;
}

Coord place(const Digits& digits, int index) {
  Coord at{};
  for (const Digit& digit : digits) {
    at[digit.axis] += index % digit.size * digit.step;
    index /= digit.size;
  }
  return at;
}

Digits operator+(Digits low, const Digits& high) {
  low.insert(low.end(), high.begin(), high.end());
  return low;
}

std::pair<Digits, Digits> split_digits(const Digits& digits, int low_count) {
  Digits low, high;
  for (const Digit& digit : digits) {
    const int taken = std::min(low_count, digit.size);
    if (digit.size % taken != 0 || low_count % taken != 0) break;
    if (taken > 1) low.push_back({taken, digit.axis, digit.step});
    if (taken < digit.size) high.push_back({digit.size / taken, digit.axis, digit.step * taken});
    low_count /= taken;
  }
  if (low_count != 1) fail("the digits [{}] do not fall into groups of that size.", show(digits));
  return {low, high};
}

Layout::Layout(const Digits& threads, const Digits& slots)
    : threads_(canonical(threads)), slots_(canonical(slots)) {
  const Digits all = threads_ + slots_;
  shape_ = {extent(all, 0), extent(all, 1)};
  if (shape_[0] == 0 || shape_[1] == 0 || int64_t{shape_[0]} * shape_[1] > kMaxElements)
    fail(
        "threads[{}] slots[{}] is no layout: the digits must cover a tile of at most {} elements "
        "with no gap or overlap.",
        show(threads_), show(slots_), kMaxElements);
}

Layout Layout::spread(Shape shape, int inner, int width, int threads) {
  const int outer = 1 - inner;
  width = std::gcd(width, shape[inner]);
  const int runs = shape[inner] / width;
  const int along = std::gcd(runs, threads);
  const int across = std::gcd(shape[outer], threads / along);
  return {{{along, inner, width}, {across, outer, 1}, {threads / along / across, 0, 0}},
          {{width, inner, 1},
           {runs / along, inner, width * along},
           {shape[outer] / across, outer, across}}};
}

int Layout::slot_at(Coord offset) const {
  int slot = 0;
  int weight = 1;
  for (const Digit& digit : slots_) {
    if (digit.step > 0) slot += offset[digit.axis] / digit.step % digit.size * weight;
    weight *= digit.size;
  }
  return place(slots_, slot) == offset ? slot : -1;
}

Layout Layout::transposed() const {
  const auto flip = [](Digits digits) {
    for (Digit& digit : digits) digit.axis = 1 - digit.axis;
    return digits;
  };
  return {flip(threads_), flip(slots_)};
}

bool Layout::divides_into(Shape piece) const {
  if (piece[0] < 1 || piece[1] < 1 || shape_[0] % piece[0] != 0 || shape_[1] % piece[1] != 0)
    return false;
  const Digits kept = clipped(slots_, piece);
  for (size_t i = 0; i < kept.size(); ++i)
    if (slots_[i].size % kept[i].size != 0) return false;
  const Digits all = threads_ + kept;
  return extent(all, 0) == piece[0] && extent(all, 1) == piece[1];
}

Layout Layout::piece(Shape piece) const {
  if (!divides_into(piece))
    fail("the layout {} does not divide into {}x{} pieces that keep all threads.", to_string(*this),
         piece[0], piece[1]);
  return {threads_, clipped(slots_, piece)};
}

Layout Layout::collapsed(int axis) const {
  Digits threads = threads_;
  Digits slots = slots_;
  for (Digit& digit : threads)
    if (digit.axis == axis) digit.step = 0;
  std::erase_if(slots, [&](const Digit& digit) { return digit.axis == axis; });
  return {threads, slots};
}

int Layout::run_length(int axis, int most) const {
  int run = 1;
  // Past an odd factor, a run would be in consecutive slots only by chance.
  while (is_power_of_two(run)) {
    const auto next = std::ranges::find_if(
        slots_, [&](const Digit& digit) { return digit.axis == axis && digit.step == run; });
    if (next == slots_.end()) break;
    run *= next->size;
  }
  return std::min(run & -run, most);
}

Layout Layout::with_runs_first(int axis, int length) const {
  Digits slots = {{length, axis, 1}};
  for (const Digit& digit : slots_) {
    if (digit.axis != axis || digit.step == 0 || digit.step >= length)
      slots.push_back(digit);
    else if (digit.step * digit.size > length)
      slots.push_back({digit.step * digit.size / length, axis, length});
  }
  return {threads_, slots};
}

std::string to_string(const Layout& layout) {
  return format("{}x{} threads[{}] slots[{}]", layout.shape()[0], layout.shape()[1],
                show(layout.threads()), show(layout.slots()));
}

}  // namespace rocke::tile
