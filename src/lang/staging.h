// A loop over a range, whose loads a pipeline brings to LDS ahead of time. survey.h says which.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// Starts the record of the loop that is about to be built.
Loop& open_loop(Context& context);

// The loop as a pipeline of so many rounds, where item(round) is what the body gets.
Iteration staged_rounds(Context& context, Loop& loop, Value rounds,
                        const std::function<Dynamic(Value round)>& item);

// Builds one round of any loop over a range, whose variables are set. The round after the last of a
// skewed loop has no body.
void build_round(Context& context, Loop& loop, const std::function<void()>& body);

// Records a load, if it is one that each round of a loop makes.
LoopLoad* note_load(Context& context, const Source& source, bool may_stage);
// The tile of the load that was just recorded, as memory holds it, if it is staged. Or else None.
Object staged_load(Context& context, const Source& source);

// Records a product. `b` is transposed.
void note_product(Context& context, const Block& a, const Block& b, bool accumulates);
// The operand's copy in LDS, if the present loop keeps one.
std::optional<tile::SharedTile> resident_copy(const Context& context, const Block& operand);

// A new buffer with the tile in it, for an atom to read after the next barrier.
tile::SharedTile stored_for_atoms(Context& context, const Tile& tile, int inner);

}  // namespace rocke::lang
