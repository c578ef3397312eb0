// The order of a tile's elements along one axis: the place of the best, and sorting.
//
// Elements are compared as integer keys. Where places are wanted, the place is the key's low part,
// so that no two are equal and the first of equal elements wins.
#pragma once

#include "tile/zipped.h"

namespace rocke::tile {

struct ElementOrder {
  bool descending = false;
  bool is_unsigned = false;  // of integers
};

// A scalar's key: a signed integer of key_bits() bits in an i32 or i64, in the elements' order.
// That of a float is the bits of its magnitude, negated if it is negative, so -0 and 0 have one
// key.
Value ascending_key(Value x, bool is_unsigned, int64_t for_nan);
int key_bits(DType element);

// The index, as i32, of the first of the least elements, or with `descending` of the largest. A NaN
// beats every number, as in NumPy. The result's layout is that of a reduction.
Tile index_of_best(const Team& team, const Tile& tile, int axis, ElementOrder order);

// Each row of the tile in order, by a bitonic network, with NaN last in either direction. With
// `give_indices`, where each element of that came from, as i32; equal elements keep their order.
// Every thread of the team must take part.
Tile sort_rows(const Team& team, const Tile& tile, ElementOrder order, bool give_indices);

// The layout in which sort_rows takes such a tile with no exchange, if its rows are a power of two
// long. Rows of other lengths go through LDS to be padded.
Layout layout_for_sort(const Team& team, Shape shape, DType dtype);

}  // namespace rocke::tile
