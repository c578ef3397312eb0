// How the author's tiles get their layouts.
//
// A tile of constants and indices has none: it is made afresh wherever it is used. One that is
// loaded, or carried through a loop, starts at a site, where any layout would do, and what is
// computed from it is tied to that site. Whatever needs it in some layout notes that use, and
// converts it if need be. layout_inference.h chooses the sites' layouts from those notes.
#pragma once

#include <span>

#include "lang/layout_sites.h"

namespace rocke::lang {

// For tiles that nothing asks more of: 16 bytes a thread along `inner`.
Layout usual_layout(Context& context, Shape shape, DType dtype, int inner = 1);
// The layout that it has, or else the one in which it is made until something asks for another.
TiedLayout first_layout(Context& context, const Block& block);
// Refuses a layout that is not for this shape and team, or that no registers could hold.
const Layout& to_layout(Context& context, const Object& object, std::optional<Shape> shape = {});

Block fixed(Tile tile, Rank rank);
// A tile that has the layout of `source`, or what a reduction leaves of it.
Block following(const TiedLayout& source, Tile tile, Rank rank);
Block at_site(Context& context, const TiedLayout& usual, Rank rank, LayoutPriority priority,
              const std::function<Tile(const TiedLayout&)>& make);
Block filled(Shape shape, Rank rank, Value value);
// See Context::withheld.
Block withheld(Context& context, Shape shape, Rank rank, DType dtype);

// In registers, and finished.
Block in_registers(Context& context, const Block& block);
// Axes of length 1 are repeated to fill the layout.
Tile in_layout(Context& context, const Block& block, const TiedLayout& layout);
// The same of a tile in registers, with nothing noted.
Tile converted_to(Context& context, const Block& block, const Layout& layout);
// All that in_layout notes, for a user that takes the tile as it is: running, or in LDS.
void ask_for(Context& context, const Block& block, const TiedLayout& layout);
// With rows and columns exchanged. It has at most two axes.
Block transposed(const Block& block);

// The steps that a tile may cost to be made afresh at each use.
inline constexpr int kMostCost = 48;
// The extents that the tiles among these broadcast to; none if there is no tile.
Lengths broadcast_lengths(const Objects& operands);

// Applies `f` across tiles, which broadcast, and run-time values. It is given vectors of one
// length. With `effects` it is given scalars, is applied once and at once, and may read and write
// memory. Values have no sign, so the result is signed: see with_sign.
using Elementwise = std::function<Value(std::span<const Value>)>;
Object pointwise(Context& context, const Objects& operands, const Elementwise& f,
                 bool effects = false);
Object pointwise(Context& context, const Objects& operands, Opcode code);

}  // namespace rocke::lang
