// Indices that a loop computes are often wanted in two layouts, as by the gathers of attention's
// keys and values. A conversion would put barriers in the loop, and keep those gathers from being
// staged. So such a tile remembers a formula, by which it is read and computed a second time.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// The tile itself if it is a formula, or else the one that it remembers, or null.
const Block* formula_of(const Block& block);
// With formulas in place of the tiles, if they all have one.
std::optional<Objects> as_formulas(const Objects& operands);

// Gives a row or column of integers that formula, which takes `cost` steps. Other tiles get none.
void remember_formula(Block& block, int cost, std::function<Tile(const TiedLayout&)> make);
// Whether a read of the tensor at this point gives the same if it is made again later.
bool can_read_again(const Context& context, size_t tensor);

// The tile by its formula, if that saves a conversion in a loop.
std::optional<Tile> by_formula(Context& context, const Block& block, const Layout& layout);

}  // namespace rocke::lang
