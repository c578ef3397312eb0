// A layout says which thread holds which element of a tile, and in which of its slots.
//
// The thread index and the slot index are each read as mixed-radix digits, and each digit moves
// along one axis. Here 4 threads hold a 4x4 tile, 4 slots each:
//
//   threads = {2, axis 1, step 2}, {2, axis 0, step 1}        t0.0 t0.1 t1.0 t1.1
//   slots   = {2, axis 1, step 1}, {2, axis 0, step 2}        t2.0 t2.1 t3.0 t3.1
//                                                             t0.2 t0.3 t1.2 t1.3
//   Thread 3 = (1, 1) starts at row 1, column 2, and          t2.2 t2.3 t3.2 t3.3
//   slot 2 = (0, 1) adds two rows.
//
// So an element's place is a part known at run time plus a constant. Sizes need not be powers of
// two, and a digit with step 0 makes copies.
#pragma once

#include <array>
#include <string>
#include <utility>

#include "target/atoms.h"

namespace rocke::tile {

using Coord = std::array<int, 2>;
using Shape = std::array<int, 2>;

inline Coord operator+(Coord a, Coord b) { return {a[0] + b[0], a[1] + b[1]}; }

// The coordinate that is `along` on `axis` and `across` on the other.
inline Coord on_axis(int axis, int along, int across = 0) {
  return axis == 0 ? Coord{along, across} : Coord{across, along};
}

int count(const Digits& digits);
Coord place(const Digits& digits, int index);
Digits operator+(Digits low, const Digits& high);
// The digits that count up to `low_count`, and the rest. A digit is cut in two if need be.
// Law: place(d, i) == place(low, i % low_count) + place(high, i / low_count).
std::pair<Digits, Digits> split_digits(const Digits& digits, int low_count);

class Layout {
 public:
  Layout() = default;
  // Every element of the shape that the digits span must be held, and by one choice of the digits
  // that move.
  Layout(const Digits& threads, const Digits& slots);

  // For copies: a thread holds runs of up to `width` elements along `inner`, and neighbouring
  // threads hold neighbouring runs. Threads that the shape has no use for hold copies.
  static Layout spread(Shape shape, int inner, int width, int threads);

  const Shape& shape() const { return shape_; }
  // Digits of size 1 are dropped and those that continue each other joined, so equal maps have
  // equal digits.
  const Digits& threads() const { return threads_; }
  const Digits& slots() const { return slots_; }
  int thread_count() const { return count(threads_); }
  int slot_count() const { return count(slots_); }
  Coord at(int thread, int slot) const { return place(threads_, thread) + place(slots_, slot); }
  // The slot at `offset` from a thread's first element, or -1.
  int slot_at(Coord offset) const;

  // Law: transposed().at(t, s) is at(t, s) with its axes exchanged.
  Layout transposed() const;
  // Whether the tile falls into pieces of this shape that each keep all threads.
  bool divides_into(Shape piece) const;
  // The layout of such a piece. Law: it holds the elements of the first piece, in the same threads.
  Layout piece(Shape piece) const;
  // One element wide along `axis`. Law: a thread holds the projections of what it held.
  Layout collapsed(int axis) const;
  // The longest run along `axis` that a thread holds, as a power of two up to `most`.
  int run_length(int axis, int most) const;
  // The same elements in the same threads, with such runs in consecutive slots.
  Layout with_runs_first(int axis, int length) const;

  bool operator==(const Layout&) const = default;

 private:
  Shape shape_{1, 1};
  Digits threads_, slots_;
};

// "16x16 threads[16 along 0, 4 along 1 by 4] slots[4 along 1]"
std::string to_string(const Layout& layout);

}  // namespace rocke::tile
