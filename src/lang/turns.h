// The order of a staged loop's products, where they are asynchronous and other work lies between
// them. Attention's loop is the model: s = q k', p = softmax(s), o += p v.
//
// Under `alternate`, the groups of waves take turns at the matrix unit, from a round's last product
// to the next round's first. One group's other work then runs during the products of another:
//
//   first group     q k'  softmax       p v  q k'  softmax       p v
//   second group          p v  q k'  softmax       p v  q k'  softmax
//
// In a skewed loop, a round's last product also waits until the next round's first has started. It
// then runs during the group's own softmax:
//
//   q k0'  softmax 0  |  q k1', p0 v0  softmax 1  |  q k2', p1 v1  softmax 2  |  p2 v2
//
// Its result is there only from that point, so it must go to one variable that is not read earlier.
// Whatever else the program does with it is an error, after which a plan of less effort is tried.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// The product that was just recorded. `sums` gives what it adds to, or nothing.
Block start_product(Context& context, const tile::Mma& mma, tile::Operand a, const tile::Operand& b,
                    const std::function<std::optional<Tile>()>& sums);

// Whether it is the b that a skewed loop's last product will read. Nothing else may read that tile.
bool comes_late(const Context& context, const Block& b);

// a * b, if one is the result of a skewed loop's product and the other a factor for each row. A
// wave whose factors are all 1, as an online softmax's mostly are, then multiplies nothing.
std::optional<Block> rescaled(Context& context, const Object& a, const Object& b);

// One round of a skewed loop, whose variables are set. The round after the last has no body.
void skewed_round(Context& context, Loop& loop, const std::function<void()>& body);

}  // namespace rocke::lang
