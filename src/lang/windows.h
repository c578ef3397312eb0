// From the author's pieces of tensors to the tile layer's windows.
#pragma once

#include "lang/tensors.h"

namespace rocke::lang {

// The piece's view as a matrix. One of rank 1 is a single row. With a box it has a map for TMA.
tile::TensorView matrix_of(Context& context, const Piece& piece,
                           std::optional<std::array<int, 2>> box = {});
bool fits_tma(const Context& context, const View& view);
tile::MemoryForm memory_form(const Context& context, const Source& source);

// For threads that move it in `layout`. With `by_pointer` it uses no descriptor.
tile::Window window_of(Context& context, const Source& source, const Layout& layout,
                       std::optional<std::array<int, 2>> box = {}, bool by_pointer = false);

// LLVM computes some clamps in VGPRs. A descriptor whose size comes of one would be there too, and
// each access through it would be a loop over lanes, around which LLVM 22 may spill wrongly.
void keep_descriptors_scalar(ir::KernelDef& kernel);

// The upper (0) or lower (1) half of a source's `rows`.
Block half_of_rows(Context& context, const Object& rows, int part);

// Tiles of indices that name whole runs of a tensor, as `x[rows[:, None], at + arange(64)]` does.
struct Runs {
  Source source;
  bool transposed;  // the source's rows are the indices' columns
  int rank;
};
std::optional<Runs> runs_of(Context& context, const View& view, const Objects& indices);

}  // namespace rocke::lang
