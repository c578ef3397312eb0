// Which atoms can do a product, and how a product of any size is fitted to them.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// Whether the atoms that read LDS themselves can do it, with so many waves.
bool can_run_asynchronously(const Target& target, const LoopProduct& product, int waves);

// What the waves divide among them, if they can.
enum class Split : uint8_t { Evenly, Rows, Columns };

// The best way to cover a block: the asynchronous atom if it may run, then the deepest of the small
// or the large ones, on as many waves as have work. `atom` is the author's choice, or None.
// `asynchronous` has the columns at whose multiples b can be divided in LDS.
tile::MmaLayouts cover(Context& context, DType input, Shape block, int k, const Object& atom,
                       std::optional<int> asynchronous, Split split, bool large_atoms = false);

const Atom& to_atom(const Context& context, const Object& sizes, DType input);
// The type in which the target multiplies these elements. It holds them all.
DType factor_type(const Target& target, DType input);
// The nearest {m, n, k} above that atoms divide.
std::array<int, 3> whole_atoms(const Context& context, DType input, std::array<int, 3> sizes);

// With zeros below and to the right.
Block zero_padded(Context& context, const Block& block, Shape shape);

}  // namespace rocke::lang
