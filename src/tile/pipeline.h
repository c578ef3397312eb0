// A pipeline brings streams of tiles from global memory to LDS ahead of their use. It owns the
// buffers, the barriers and the waits, so a kernel is the same under every option:
//
//   pipe.feed(steps, loaders, [&] {
//     pipe.loop(sums.carried(), [&](Value step) {
//       pipe.begin_turn();
//       auto tiles = pipe.acquire(0);
//       sums = mma(tiles[0], tiles[1], sums);
//       pipe.end_turn();
//       pipe.release(0);
//     });
//   });
//
// Streams that are acquired and released together share a ring of buffers. A GEMM has one ring for
// a and b, and attention has one each for q, k and v. The products that read a step's tiles are a
// turn. Three things are chosen apart: how many tiles are on their way (the depth), what moves them
// (the copy engine), and which waves do what when (the schedule). With three stages, where "c2"
// starts the copy of step 2, "T0" is the turn of step 0 and "|" is a barrier:
//
//   lockstep      all waves     c0 c1 | c2 T0 | c3 T1 | c4 T2 |
//
//   ping-pong     early half    c0 c1 |  c2  |  T0  |  c3  |  T1  |
//                 late half     c0 c1 |      |  c2  |  T0  |  c3  |  T1  |
//
//   specialized   producers     c0 c1 c2     c3  c4  c5         each waits for an empty buffer
//                 team             T0       T1  T2  T3          each waits for a full one
//
//   alternating   first group      T0  vector  T1  vector
//                 second group         T0  vector  T1  vector
#pragma once

#include <memory>

#include "tile/mma.h"
#include "tile/view.h"

namespace rocke::tile {

enum class Schedule : uint8_t {
  Lockstep,     // all waves copy, meet at a barrier, and multiply
  PingPong,     // half the waves multiply while the other half copy
  Specialized,  // one more group of waves does nothing but copy
};

// A stream that is not aligned for Direct or Async goes through registers instead.
enum class CopyEngine : uint8_t {
  Registers,  // load, then store to LDS; takes any window, and widens a narrower type
  Direct,     // AMD's loads into LDS
  Tma,        // one thread moves the whole tile, by a tensor map
  Elements,   // a loop of single elements: the least code, and slow
  Async,      // NVIDIA's cp.async, of up to 16 bytes a thread
};

struct PipelineOptions {
  Schedule schedule = Schedule::Lockstep;
  CopyEngine engine = CopyEngine::Registers;
  int stages = 2;  // the tile of a stream that is being read, and those on their way
  bool swizzle = true;
  int pad = 0;             // elements after each row in LDS
  int cluster = 1;         // workgroups that split the copies of their common streams
  bool alternate = false;  // under Specialized, groups of four waves take their turns one by one

  auto operator<=>(const PipelineOptions&) const = default;
};

enum class Supply : uint8_t {
  EachStep,
  Late,             // turn t reads step t - 1, so a feed has one turn more than steps
  Once,             // one tile for the whole feed
  OnceInRegisters,  // likewise, straight into the reader's registers
};

// A sequence of tiles.
struct Stream {
  Shape shape;
  DType dtype;
  MemoryForm form;
  // How it is read into registers; nothing if the atom reads LDS itself.
  std::optional<Layout> reader;
  // Only a spaced consumer has a choice of these two. A ring's streams have one supply.
  Supply supply = Supply::EachStep;
  size_t ring = 0;
  // Which of a step's two turns reads it. Only ping-pong halves a step, to save registers.
  int phase = 0;
  bool common = false;  // the same for all workgroups of a cluster
  bool vector = false;  // one row, which each lane reads in its own way
  int buffers = 0;      // of its ring, if not the usual number; for a specialized, spaced consumer
  bool narrow_panels = false;  // TMA may move rows of under 128 bytes, where those do not fit
  // It is small, as a tile of scales is, and threads copy it four bytes at a time, also beside TMA.
  bool words = false;
  // Each lane loads what it reads, past LDS. For lockstep through registers, with 3 stages or more.
  bool in_registers = false;
};

// What a pipeline must know of the kernel that reads its tiles.
struct Consumer {
  int threads;
  // It has vector work between its turns, such as a softmax, for copies and other waves' turns to
  // overlap. It then writes its own loops. Otherwise its turns are back to back, in loop().
  bool spaced = false;
  bool unrolls = false;             // loop() may build its body several times
  bool waits_for_products = false;  // within each step, if they are asynchronous
};

// A stream's place in LDS, and how it gets there.
struct Channel {
  Stream stream;
  CopyEngine engine;
  SharedLayout layout;
  Layout copy;     // which thread copies what
  int offset = 0;  // of its first buffer
};

struct Ring {
  std::vector<size_t> streams;
  Supply supply = Supply::EachStep;
  int buffers = 1;
  int buffer_bytes = 0;
  bool atom_reads = false;  // some stream has no reader

  bool once() const { return supply >= Supply::Once; }
  int lag() const { return supply == Supply::Late ? 1 : 0; }
};

// Everything about a pipeline that needs no kernel. What cannot work is a ValueError.
struct PipelinePlan {
  PipelinePlan(const Target& target, const Consumer& consumer, const PipelineOptions& options,
               const std::vector<Stream>& streams);

  bool specialized() const { return options.schedule == Schedule::Specialized; }
  // Whether its LDS is free for other uses between the end of a loop() and the next feed.
  bool lends_lds() const { return !specialized(); }

  Consumer consumer;
  PipelineOptions options;
  std::vector<Channel> channels;  // by stream
  std::vector<Ring> rings;
  int phases = 1;
  int lag = 0;            // the most of any ring
  int buffers = 0;        // of a ring that moves on with each step
  int register_sets = 1;  // tiles of a stream that are on their way through registers
  int barriers = 0;       // the offset of any in LDS
  int lds_bytes = 0;
  int block_size = 0;  // the team, and any waves that only copy
};

// The box of the tensor map that a channel's copies use, innermost first.
std::array<int, 2> tma_box(const Channel& channel, int cluster);

// Under the specialized schedule, the registers that a producer keeps and that a thread of a spaced
// consumer then has.
struct RegisterShares {
  int producer, team;
};
RegisterShares register_shares(int threads, CopyEngine engine);

// The window of a stream at a step, which the threads of `team` will read in `layout`. Steps past
// the last are asked for too, and must be harmless.
using Loader = std::function<Window(Value step, const Team& team, const Layout& layout)>;

class Pipeline {
 public:
  // Allocates the LDS, and sets up any barriers.
  static std::unique_ptr<Pipeline> make(const Team& team, const PipelinePlan& plan);
  virtual ~Pipeline() = default;
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  const PipelinePlan& plan() const { return plan_; }

  // Wraps all feeds. `work` is built once for each role that the schedule gives to waves, and
  // `finish` after it for the team.
  virtual void run(const std::function<void()>& work, const std::function<void()>& finish);
  void run(const std::function<void()>& work) {
    run(work, [] {});
  }
  // What a loop or branch around turns or feeds must carry.
  virtual Carried carried() = 0;

  // Copies `steps` tiles of each stream while the team runs `consume`, which acquires and releases
  // each of them once, in order. A spaced consumer has at least one step, and needs a barrier
  // between two feeds unless the schedule is specialized.
  virtual void feed(Value steps, std::vector<Loader> loaders,
                    const std::function<void()>& consume) = 0;
  // Goes through the feed's steps. `body` takes one turn for each phase.
  virtual void loop(const Carried& carried, const std::function<void(Value step)>& body) = 0;

  virtual void begin_turn() = 0;
  // What the turn acquired, only asynchronous products may still read after this.
  virtual void end_turn() = 0;
  // The ring's streams of this phase, in their order.
  virtual std::vector<Operand> acquire(size_t ring) = 0;
  virtual void release(size_t ring) = 0;

  // A product, and the streams of its operands.
  struct Product {
    const MmaLayouts* mma;
    size_t b;
    std::optional<size_t> a = {};
  };
  // Follows these products. It asks AMD's scheduler to keep their LDS reads a few products ahead.
  void spread_reads(std::initializer_list<Product> products) const;

 protected:
  Pipeline(const Team& team, PipelinePlan plan);

  const Ring& ring_of(size_t stream) const { return plan_.rings[channel(stream).stream.ring]; }
  const Channel& channel(size_t stream) const { return plan_.channels[stream]; }
  SharedTile buffer(size_t stream, Value index) const;
  // Each row has a barrier for each stage.
  Value barrier(size_t row, Value stage) const;
  bool has_words(size_t ring) const;
  bool by_tma() const { return plan_.options.engine == CopyEngine::Tma; }
  // Arrives at a barrier, which then also waits for the bytes of a tile of each stream.
  void expect(Value barrier, const std::vector<size_t>& streams) const;

  const Team& team_;
  Builder& b_;
  PipelinePlan plan_;
  Value lds_;
};

}  // namespace rocke::tile
