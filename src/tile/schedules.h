// The implementations of Pipeline. Only pipeline.cpp chooses among them.
#pragma once

#include "tile/pipeline.h"

namespace rocke::tile {

// Threads of the group of waves that starts TMA copies.
inline constexpr int kProducerThreads = 128;
inline constexpr int kMbarrierBytes = 8;

// The team makes its own copies: Single, Double and PingPong.
std::unique_ptr<Pipeline> make_cooperative(const Team& team, const PipelinePlan& plan);
std::unique_ptr<Pipeline> make_specialized(const Team& team, const PipelinePlan& plan);

// Bytes that a lane moves with one load into LDS.
inline int direct_bytes(const Target& target) { return target.has(Feature::DirectToLds16) ? 16 : 4; }

}  // namespace rocke::tile
