// Layouts for tiles whose extents share few factors with the number of threads.
//
// Layout::spread gives a 30x30 tile to 4 of 256 threads, and copies to the rest. Here 180 threads
// hold it. The layout's last digit makes a second copy, which is cut short at thread 256.
#pragma once

#include "tile/layout.h"

namespace rocke::tile {

// As Layout::spread, over as many of the threads as divide the extents.
Layout fitted_layout(Shape shape, int inner, int width, int threads);

// Whether it is for that many threads, if need be with its last digit of copies cut short.
bool is_for_threads(const Layout& layout, int threads);

}  // namespace rocke::tile
