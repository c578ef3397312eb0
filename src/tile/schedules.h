// The two implementations of Pipeline.
#pragma once

#include "tile/pipeline.h"

namespace rocke::tile {

// Threads of the group of waves that copies under the specialized schedule.
inline constexpr int kProducerThreads = 128;

// The team makes its own copies: lockstep and ping-pong.
std::unique_ptr<Pipeline> make_cooperative(const Team& team, const PipelinePlan& plan);
std::unique_ptr<Pipeline> make_specialized(const Team& team, const PipelinePlan& plan);

}  // namespace rocke::tile
