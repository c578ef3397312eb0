// The parameters of the library's GEMM kernel, and of the kernel that finishes its partial sums.
#pragma once

#include <array>

#include "kernels/gemm/spec.h"

namespace rocke {

// A kernel that applies a_columns itself has a pointer to them, of i32, by this name.
inline constexpr std::string_view kColumnsName = "a_columns";

// `loop` gives the forms of the tensor maps, so a spec without TMA needs none.
Signature gemm_signature(const GemmSpec& spec, const MainLoopPlan* loop = nullptr);

// The matrix of the batch that a tile is in, and the tile's index there. The parameters batches and
// inner_batches count all the matrices and those along the inner axis, unless there is only one.
std::pair<Batch, ir::Value> locate_tile(const Parameters& p, ir::Value index, ir::Value per_matrix);

// The parameters of one section. Those of the first have the names that they have with no sections.
struct SectionNames {
  SectionNames(int index, int axis);

  std::string matrix, bias, end, c;
};

// See sections.h.
struct GemmSection {
  tile::TensorView matrix;  // its b
  tile::TensorView bias;    // at the result's coordinates; empty along the axis if it has none
  ir::Value start, end;     // among the product's columns
  ir::Value c_map;          // of the result up to that end, if TMA stores it
};

// With the views whose extents follow from M, N and K.
struct GemmParameters : Parameters {
  GemmParameters(const Parameters& declared, const GemmForm& form);

  // The steps of all tiles from `whole` on are laid end to end, `padded` to a tile, and cut into
  // `runs` of `share`. A run meets at most two tiles. What run r sums of tile t is in slot r + t.
  // Each slot is one tile, row by row. This gives one up to `rows`.
  tile::TensorView slot(ir::Value index, ir::Value rows, const GemmConfig& config) const;
  // The first run that meets such a tile, and the one after the last.
  std::array<ir::Value, 2> runs_in(ir::Value tile) const;

  ir::Value m, n, k;  // n counts the columns of c
  tile::TensorView a, b, c;
  std::vector<tile::TensorView> results;  // beside c
  std::array<tile::TensorView, kInputKinds> inputs;
  std::vector<GemmSection> sections;  // if there are several
  int section_axis = 1;
  bool cuts_tiles = false;  // there are sections, and they are not a gate's
};

}  // namespace rocke
