// Records the graph that layout_inference.h solves, and hands the answer to the next run.
//
// The run that records builds a right kernel too, with conversions wherever layouts differ. If the
// pass finds nothing better, that is the kernel. Otherwise one more run builds it.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// Gives its index in Context::sites. It has the layout that was chosen for it, or else `usual`.
size_t open_site(Context& context, const Key& key, const Layout& usual);
TiedLayout layout_of_site(const Context& context, size_t site);

// A tile in registers is needed in this layout, and will be converted if it has another.
void note_use(Context& context, const Block& block, const TiedLayout& layout);
// The same of a tile that is made anew, so that it cannot be converted before a loop.
void note_conversion(Context& context, const TiedLayout& has, const TiedLayout& needs, DType dtype);
// The tile, or a reader of a pipeline's window, does better in this layout. Each element that is
// not in it costs about as much as to convert `bytes` of them.
void prefer(Context& context, const LayoutTie& tie, const TiedLayout& layout, double bytes);
inline constexpr double kCostOfScatteredStore = 1.0 / 512;

// While it lives, a run-time loop is being built. It starts with the conversions that the loop
// would otherwise make in every round, of tiles that are there before it.
class LayoutLoop {
 public:
  explicit LayoutLoop(Context& context);
  ~LayoutLoop() { context_.open_loops.pop_back(); }
  LayoutLoop(const LayoutLoop&) = delete;
  LayoutLoop& operator=(const LayoutLoop&) = delete;

 private:
  Context& context_;
};

// Whether the tile was there before an open loop.
bool is_invariant(const Context& context, const Tile& tile);
// Its copy in the threads of `layout`, if one was made before the loop.
std::optional<Tile> early_copy(const Context& context, const Tile& tile, const Layout& layout);

// Solves the graph, and then chooses what follows from layouts: the conversions before loops, the
// swizzles of shared buffers and the plan for a store by TMA. Whether this run had them otherwise.
bool choose_layouts(Context& context);

}  // namespace rocke::lang
