// The implementations of Pipeline and Rings, and what they share.
#pragma once

#include "tile/rings.h"

namespace rocke::tile {

// Threads of the group of waves that starts TMA copies.
inline constexpr int kProducerThreads = 128;
inline constexpr int kMbarrierBytes = 8;

// The team makes its own copies: Single, Double and PingPong.
std::unique_ptr<Pipeline> make_cooperative(const Team& team, const PipelinePlan& plan);
std::unique_ptr<Pipeline> make_specialized(const Team& team, const PipelinePlan& plan);
std::unique_ptr<Rings> make_specialized(const Team& team, const RingPlan& plan);

// The layout in LDS and the copy that suit a stream. Its offset is left at zero.
Channel plan_channel(const Target& target, int threads, const PipelineOptions& options,
                     const Stream& stream);

// Starts the team's loads of a tile into LDS. `wave` is team.wave(), from outside any loop.
void copy_direct(const Team& team, Value wave, const Channel& channel, const Window& from,
                 const SharedTile& to);

// Bytes that a lane moves with one load into LDS. Rows of scales are too short for the wide load.
inline int direct_bytes(const Target& target, const Stream& stream) {
  const int row_bytes = stream.shape[stream.form.inner] * bytes(stream.dtype);
  return target.has(Feature::DirectToLds16) && row_bytes >= 16 ? 16 : 4;
}

// How many of them a lane starts for one tile.
inline int direct_loads_of(const Target& target, const Channel& channel) {
  if (channel.engine != CopyEngine::Direct) return 0;
  return channel.copy.slot_count() * bytes(channel.stream.dtype) /
         direct_bytes(target, channel.stream);
}

}  // namespace rocke::tile
