// A loop on tile::Pipeline: the author's `for ... in pipeline(...)`, or one that is staged for
// them.
//
// A plain loop is a GEMM's: its windows share a ring, and each round is a turn. A loop that
// releases windows itself, has supplies or alternates is attention's: each window has a ring, and
// the turn ends when the last is released. Either way the loop acquires and releases every tile
// exactly once, so no kernel can wait for ever.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

struct FeedRequest {
  Key key;
  Value steps;
  tile::PipelineOptions options;
  std::vector<tile::Supply> supplies;  // of each window, if they are given
  std::function<std::vector<Source>(Value step)> sources;
  const Staging* staging = nullptr;  // if the compiler asks for it
};

// The body gets the tuple (step, tile, tile, ...). The waves that only copy do not run it. In the
// round after the last of a skewed loop it gets None.
void feed(Context& context, const FeedRequest& request, const ir::Carried& carried,
          const Iteration::Body& body);

// Gives back the buffer of one window of a spaced loop.
void release_window(Context& context, Stage& stage, size_t window);

// The loop of this node does more than multiply, so it must be built again with spaced turns.
[[noreturn]] void space_turns(Context& context, const Node* call);

// `site` is that of a window's reader.
void check_not_released(const Context& context, size_t site);

}  // namespace rocke::lang
