// A pipeline for kernels whose products depend on one another, such as attention. Each stream has a
// ring of buffers of its own, which is acquired and released on its own, in or out of a loop.
//
// The team works in turns. A turn holds the products, and what lies between two turns is vector
// work, which the schedule may overlap with other waves' turns:
//
//   rings.feed(steps, sources, [&] {
//     b.loop(zero, steps, one, rings.carried() + ..., [&](Value step) {
//       rings.begin_turn();
//       Tile c = mma(a, rings.acquire(0));
//       rings.end_turn();
//       c = mma.result(c);
//       rings.release(0);
//       ...
#pragma once

#include "tile/pipeline.h"

namespace rocke::tile {

enum class Supply : uint8_t {
  EachTurn,
  TurnLate,     // turn t reads step t - 1, so a feed has one turn more than steps
  OnceInLds,    // one tile for the whole feed
  OnceInLanes,  // likewise, straight into the reader's registers
};

struct Ring {
  // Its windows may hold a narrower type, which a copy through registers widens.
  Stream stream;
  Supply supply = Supply::EachTurn;
};

struct RingOptions {
  // With PingPong, or Specialized and `alternate`, groups of waves take their turns one by one.
  Schedule schedule = Schedule::Double;
  // Specialized takes Tma, Async for windows that no tensor map describes, or Registers to widen.
  CopyEngine engine = CopyEngine::Registers;
  int stages = 2;
  bool alternate = false;
};

// Under the specialized schedule, the registers that a producer keeps and that a thread of the team
// then has.
struct RegisterShares {
  int producer, team;
};
RegisterShares register_shares(int threads, CopyEngine engine);

// What cannot work is a ValueError.
struct RingPlan {
  RingPlan(const Target& target, int threads, const RingOptions& options, std::vector<Ring> rings);

  bool once(size_t ring) const { return rings[ring].supply >= Supply::OnceInLds; }
  int lag(size_t ring) const { return rings[ring].supply == Supply::TurnLate ? 1 : 0; }
  int stages(size_t ring) const { return once(ring) ? 1 : options.stages; }
  int stage_bytes(size_t ring) const;

  RingOptions options;
  std::vector<Ring> rings;
  std::vector<Channel> channels;
  int barriers = 0;  // their offset
  int lds_bytes = 0;
  int block_size = 0;
};

// The window of a step, which the threads of `team` will read in `layout`. Steps past the last are
// asked for too, and must be harmless.
using Source = std::function<Window(Value step, const Team& team, const Layout& layout)>;

class Rings {
 public:
  // Allocates the LDS, and sets up any barriers.
  static std::unique_ptr<Rings> make(const Team& team, const RingPlan& plan);
  virtual ~Rings() = default;
  Rings(const Rings&) = delete;
  Rings& operator=(const Rings&) = delete;

  // Wraps all feeds. `work` is built once for each role that the schedule gives to waves. Only the
  // specialized schedule may feed more than once.
  virtual void run(const std::function<void()>& work) { work(); }
  // What a loop or branch around turns or feeds must carry.
  virtual Carried carried() = 0;
  // `steps` is at least 1. `consume` acquires and releases each tile of each ring once, in order.
  virtual void feed(Value steps, std::vector<Source> sources,
                    const std::function<void()>& consume) = 0;

  virtual void begin_turn() = 0;
  // What the turn acquired, only asynchronous products may still read after this.
  virtual void end_turn() = 0;
  virtual Operand acquire(size_t ring) = 0;
  virtual void release(size_t ring) = 0;

  // A product, and the rings that hold its operands.
  struct Product {
    const MmaLayouts* mma;
    size_t b;
    std::optional<size_t> a = {};
  };
  // Follows these products. It asks AMD's scheduler to keep their LDS reads a few products ahead.
  void spread_reads(std::initializer_list<Product> products) const;

 protected:
  Rings(const Team& team, RingPlan plan);

  // The buffer of the ring's tile number `count`.
  SharedTile buffer(size_t ring, Value count) const;

  const Team& team_;
  Builder& b_;
  RingPlan plan_;
  Value lds_;
};

// The same elements with the axes exchanged.
SharedTile transposed(SharedTile tile);

}  // namespace rocke::tile
