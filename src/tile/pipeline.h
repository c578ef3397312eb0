// A pipeline brings tiles from global memory to LDS ahead of their use. It owns the buffers, the
// barriers and the waits, so a kernel's loop is the same under every schedule:
//
//   pipe.feed(steps, loaders, [&] {
//     pipe.loop(acc.carried(), [&](Value step) {
//       auto operands = pipe.acquire(0);
//       acc = mma(operands[0], operands[1], acc);
//       pipe.release(0);
//     });
//   });
#pragma once

#include <memory>

#include "tile/mma.h"
#include "tile/view.h"

namespace rocke::tile {

enum class Schedule : uint8_t {
  Single,       // one buffer: fill, barrier, compute, barrier
  Double,       // two buffers: one fills while the other is read
  PingPong,     // half the waves compute while the other half read LDS and refill it
  Specialized,  // one more group of waves does nothing but start copies
};

enum class CopyEngine : uint8_t {
  Registers,  // load, then store to LDS; takes any window
  Direct,     // AMD's loads into LDS
  Tma,
  Elements,  // a loop of single elements: the least code, and slow
  Async,     // NVIDIA's copies of 16 bytes a thread; for rings
};

struct PipelineOptions {
  Schedule schedule = Schedule::Double;
  CopyEngine engine = CopyEngine::Registers;
  int stages = 2;  // buffers of each stream
  bool swizzle = true;
  int pad = 0;      // elements after each row in LDS
  int cluster = 1;  // workgroups that split the copies of their common streams

  bool operator==(const PipelineOptions&) const = default;
};

// A sequence of tiles, one for each step.
struct Stream {
  Shape shape;
  DType dtype;
  MemoryForm form;
  // How it is read into registers; nothing if the atom reads LDS itself.
  std::optional<Layout> reader;
  // A step is acquired in phases, each with its own streams. Ping-pong needs two.
  int phase = 0;
  bool common = false;  // the same for all workgroups of a cluster
};

// The window of a stream at a step. Steps past the last are asked for too, and must be harmless.
using Loader = std::function<Window(Value step)>;

// A stream's place in a stage, and how it gets there.
struct Channel {
  Stream stream;
  CopyEngine engine;
  SharedLayout layout;
  int offset = 0;
  Layout copy;  // which thread copies what, except under TMA
};

// Everything about a pipeline that needs no kernel. What cannot work is a ValueError.
struct PipelinePlan {
  PipelinePlan(const Target& target, int threads, const PipelineOptions& options,
               const std::vector<Stream>& streams);

  PipelineOptions options;
  std::vector<Channel> channels;
  int phases = 1;
  int stage_bytes = 0;
  int lds_bytes = 0;   // with any barriers
  int block_size = 0;  // the team, and any waves that only copy
  // Whether its LDS is free for other uses between the end of a loop and the next feed.
  bool lends_lds = true;
  // Set by a loop that waits for its asynchronous products within each step.
  bool steps_finish = false;
};

// The box of the tensor map that a channel's copies use, innermost first.
std::array<int, 2> tma_box(const Channel& channel, int cluster);

class Pipeline {
 public:
  // Allocates the LDS, and sets up any barriers.
  static std::unique_ptr<Pipeline> make(const Team& team, const PipelinePlan& plan);
  virtual ~Pipeline() = default;
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // Wraps all feeds. `work` is built once for each role that the schedule gives to waves, and
  // `finish` after it for the team.
  virtual void run(const std::function<void()>& work, const std::function<void()>& finish);
  // What a loop around several feeds must carry.
  virtual Carried carried() { return {}; }

  // Copies `steps` tiles of each stream while the team runs `consume`, which calls loop() once.
  virtual void feed(Value steps, std::vector<Loader> loaders,
                    const std::function<void()>& consume) = 0;
  // `body` acquires and releases each phase in order.
  virtual void loop(const Carried& carried, const std::function<void(Value step)>& body) = 0;
  // The phase's streams, in their order.
  virtual std::vector<Operand> acquire(int phase) = 0;
  virtual void release(int phase) = 0;

 protected:
  Pipeline(const Team& team, PipelinePlan plan);

  // The buffers of a stage are at base + the channels' offsets.
  Value stage_base(Value stage) const { return ir::advance(lds_, stage * plan_.stage_bytes); }
  std::vector<Operand> tiles_of(int phase, Value base) const;

  const Team& team_;
  Builder& b_;
  PipelinePlan plan_;
  Value lds_;
};

}  // namespace rocke::tile
