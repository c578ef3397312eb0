// The parts of a Pipeline. First what moves its tiles to LDS: how each engine lays a tile out,
// starts it, and waits. Then the schedules.
#pragma once

#include "tile/pipeline.h"

namespace rocke::tile {

// The engine, the layout in LDS and the copy that suit a stream, if `threads` are to copy it.
Channel plan_channel(const Target& target, int threads, const PipelineOptions& options,
                     const Stream& stream);

// Too short for one wide access, as rows of scales are.
inline bool has_short_rows(const Stream& stream) {
  return stream.words || stream.shape[stream.form.inner] * bytes(stream.dtype) < kChunkBytes;
}

// The stream's shape with as many more rows and columns as give all threads a part in each load
// into LDS. Nothing if such loads cannot move it.
std::optional<Shape> direct_shape(const Target& target, Stream stream, int threads);

// Who copies.
struct Copiers {
  const Team& team;
  Value wave;       // for Direct: team.wave(), from outside any loop
  Value barrier;    // for Tma: the one that counts the bytes
  int cluster = 1;  // for Tma
};

// Starts a copy by any engine but Registers, whose tiles the schedule holds between their load and
// their store. Under Tma one thread calls it.
void start_copy(const Copiers& by, const Channel& channel, const Window& from,
                const SharedTile& to);

// 8-bit floats on their way to LDS, in chunks of whole words, as 16-bit ones. Others stay as they
// are.
Tile widened(const Tile& tile, DType to);

// Waits for this thread's Direct and Async copies, but for those of the last `steps` steps.
void wait_for_copies(const Team& team, const PipelinePlan& plan, int steps);

// Threads of the group of waves that copies under the specialized schedule.
inline constexpr int kProducerThreads = 128;

// The team makes its own copies: lockstep and ping-pong.
std::unique_ptr<Pipeline> make_cooperative(const Team& team, const PipelinePlan& plan);
std::unique_ptr<Pipeline> make_specialized(const Team& team, const PipelinePlan& plan);

}  // namespace rocke::tile
