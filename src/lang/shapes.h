// The elements of a tile in another shape or order.
//
// Where the layouts allow, no element changes its thread. The result is made afresh at each use,
// which asks the source for the layout that suits that use. A source whose layout is fixed decides
// the result's instead. Only what neither way reaches goes through LDS.
#pragma once

#include "lang/tiles.h"
#include "tile/strided.h"

namespace rocke::lang {

// The view that leaves a tile of these extents as it is, with an axis for each.
tile::Strided dense_view(const Lengths& lengths);
Block viewed(Context& context, const Block& block, const tile::Strided& view,
             const Lengths& lengths);

// `lengths` has as many elements.
Block reshaped(Context& context, const Block& block, const Lengths& lengths);
// Axis i of the result is axis order[i].
Block permuted(Context& context, const Block& block, const std::vector<int>& order);
// With the rows of a tile of three axes to which it broadcasts.
Block with_rows(Context& context, const Block& block, int rows);
// The parts have one type, and the same extents but along `axis`.
Block concatenated(Context& context, const std::vector<Block>& parts, size_t axis);

// Whether a tile in registers has elements that only some threads hold.
bool is_spread(const Block& block);
// Of a 1x1 tile. With `of_all`, it comes of all threads' elements, and so is the same in each.
Object only_element(Context& context, const Block& block, bool of_all);

// Applies work along the rows or columns of matrices to any axis of tiles of one shape, or if
// `axis` is None, to all their elements in order. `f` is given tiles of two axes, and 0 or 1 for
// the axis. With no `keepdims` it gives tiles of their shape, as a scan does. With it, it gives
// tiles of length 1 along that axis, and what has no axis left becomes a value.
using AlongAxis = std::function<Objects(const Objects& matrices, int axis)>;
Objects along_axis(Context& context, const Objects& tiles, const Object& axis,
                   std::optional<bool> keepdims, const AlongAxis& f);

}  // namespace rocke::lang
