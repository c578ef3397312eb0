// One launch of the tiled kernel for several b. Each b makes a section of the result's columns, and
// the tiles start anew in each section, so that a tile reads one b and one bias:
//
//               b               b1           b2
//   tiles   | 0 | 1 | 2 :   | 3 | 4 :   | 5 | 6 :      a section's last tile is cut off at its end
//
// The kernel counts tiles as if each section were padded to whole ones. If the problem is swapped,
// the sections are of rows. The two sections of a gate are instead the two halves of every tile.
#pragma once

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/problem.h"

namespace rocke {

// Why the tiled kernel cannot take all the b of a normalized problem, or nothing.
std::string_view obstacle_to_joining(const GemmProblem& problem, const Target& target);

// What a launch needs of them, beside the arguments of the first.
void add_section_arguments(NamedArguments& arguments, const GemmProblem& problem);

// One of two views of the same form, which are at the same place in their batches.
tile::TensorView select_view(ir::Value condition, const tile::TensorView& yes, tile::TensorView no);

// The result's rows and columns, with each section rounded up to whole tiles of `size`.
tile::Point padded_extents(const GemmParameters& p, tile::Shape size);
// The tile that starts at `padded` among those.
GemmTile tile_in_section(const GemmParameters& p, tile::Shape size, const tile::Point& padded,
                         const Batch& batch);

}  // namespace rocke
