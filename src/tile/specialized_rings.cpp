// Rings under the warp-specialised schedule. One more group of waves fills them: a single thread by
// TMA, or all 128 by asynchronous copies, which can gather rows and fill with zeros. The rings run
// on from one feed to the next, so the next tiles load during this one's epilogue.
#include <algorithm>

#include "tile/schedules.h"

namespace rocke::tile {
namespace {

constexpr int kFirstTurnBarrier = 2;  // 0 is the workgroup's, and 1 the team's

class SpecializedRings : public Rings {
 public:
  SpecializedRings(const Team& team, const RingPlan& plan) : Rings(team, plan), group_(team.group(kProducerThreads)) {
    b_.when(team.thread() < plan.options.stages, [&] {
      for (size_t i = 0; i < plan.rings.size(); ++i) {
        b_.op(Opcode::MbarrierInit, {barrier(2 * i, team.thread())}, {by_tma() ? 1 : kProducerThreads});
        b_.op(Opcode::MbarrierInit, {barrier(2 * i + 1, team.thread())}, {team.threads() / team.target().wave_size});
      }
      b_.op(Opcode::FenceAsync);
    });
    b_.op(Opcode::Sync);
  }

  void run(const std::function<void()>& work) override {
    // All threads start with the same share of the registers, and the producers hand theirs over.
    const bool crowded = groups() > 1 || b_.definition().min_waves > 2;
    const auto [theirs, ours] = groups() == 1   ? std::pair(64, 192)
                                : groups() == 3 ? std::pair(32, 160)
                                : by_tma()      ? std::pair(24, 240)
                                                : std::pair(40, 232);
    const auto as = [&](bool producer) {
      producing_ = producer;
      counts_.assign(plan_.rings.size(), b_.integer(0));
      work();
    };
    b_.branch(
        group_ < groups(), {},
        [&, registers = ours] {
          if (crowded) b_.op(Opcode::RegistersAcquire, {}, {registers});
          if (alternates()) b_.when(equal(group_, groups() - 1), [&] { end_turn(); });
          as(false);
          // The last turn was handed to the first group, which takes it so that none is left open.
          if (alternates()) b_.when(equal(group_, 0), [&] { begin_turn(); });
        },
        [&, registers = theirs] {
          if (crowded) b_.op(Opcode::RegistersRelease, {}, {registers});
          if (by_tma()) return b_.when(equal(team_.thread(), team_.threads()), [&] { as(true); });
          as(true);
          b_.op(Opcode::CopyAsyncCommit);
          b_.op(Opcode::CopyAsyncWait, {}, {0});
        });
  }

  Carried carried() override { return {&counts_}; }

  void feed(Value steps, std::vector<Source> sources, const std::function<void()>& consume) override {
    if (!producing_) return consume();
    int lag = 0;
    for (size_t i = 0; i < sources.size(); ++i) lag = std::max(lag, plan_.lag(i));
    b_.loop(b_.integer(0), steps + lag, b_.integer(1), carried(), [&](Value turn) {
      for (size_t i = 0; i < sources.size(); ++i) {
        const Value due = plan_.once(i) ? equal(turn, 0) : plan_.lag(i) > 0 ? turn > 0 : turn < steps;
        b_.when(due, [&] { produce(i, sources[i], turn - plan_.lag(i)); });
        counts_[i] = counts_[i] + convert(due, DType::I32);
      }
    });
  }

  void begin_turn() override {
    if (alternates()) b_.op(Opcode::SyncNamed, {group_ + kFirstTurnBarrier}, {2 * kProducerThreads});
  }

  void end_turn() override {
    if (alternates()) b_.op(Opcode::ArriveNamed, {(group_ + 1) % groups() + kFirstTurnBarrier}, {2 * kProducerThreads});
  }

  Operand acquire(size_t ring) override {
    b_.op(Opcode::MbarrierWait, {full(ring), parity(ring)});
    if (!by_tma()) b_.op(Opcode::FenceAsync);
    return buffer(ring, counts_[ring]);
  }

  void release(size_t ring) override {
    const Value freed = empty(ring);
    b_.when(equal(team_.thread() % team_.target().wave_size, 0), [&] { b_.op(Opcode::MbarrierArrive, {freed}); });
    counts_[ring] = counts_[ring] + 1;
  }

 private:
  bool by_tma() const { return plan_.options.engine == CopyEngine::Tma; }
  int groups() const { return team_.threads() / kProducerThreads; }
  bool alternates() const { return plan_.options.alternate && groups() > 1; }

  Value barrier(size_t row, Value stage) const {
    return ir::advance(lds_, (stage + static_cast<int>(row) * plan_.options.stages) * kMbarrierBytes + plan_.barriers);
  }
  Value full(size_t ring) const { return barrier(2 * ring, counts_[ring] % plan_.stages(ring)); }
  Value empty(size_t ring) const { return barrier(2 * ring + 1, counts_[ring] % plan_.stages(ring)); }
  Value parity(size_t ring) const { return counts_[ring] / plan_.stages(ring) & 1; }

  void produce(size_t ring, const Source& source, Value step) {
    const Channel& channel = plan_.channels[ring];
    // A layout reads the thread's index modulo its own count, so the last group can be a team too.
    const Team producers(b_, kProducerThreads);
    const Window from = source(step, producers, channel.copy);
    const SharedTile to = buffer(ring, counts_[ring]);
    // A new barrier counts as past the phase before its first, so the first round does not wait.
    b_.op(Opcode::MbarrierWait, {empty(ring), parity(ring) ^ 1});
    if (by_tma()) {
      b_.op(Opcode::MbarrierExpect, {full(ring), b_.integer(plan_.stage_bytes(ring))});
      for (int panel = 0; panel < to.layout.panels(); ++panel) {
        std::array<Value, 4> at = from.map_origin;
        at[0] = at[0] + panel * tma_box(channel, 1)[0];
        b_.op(Opcode::TmaLoad, {from.map, ir::pack(at), ir::advance(to.start(), panel * to.layout.panel_bytes()), full(ring)});
      }
      return;
    }
    const Point thread = producers.origin(channel.copy);
    const Value own = to.address(thread);
    const int width = channel.copy.run_length(1, kChunkBytes / bytes(from.dtype));
    const int size = width * bytes(from.dtype);
    for (int slot = 0; slot < channel.copy.slot_count(); slot += width) {
      const Coord at = place(channel.copy.slots(), slot);
      const Place piece = from.locate(thread, at);
      b_.op(Opcode::CopyAsync,
            {ir::advance(own, to.layout.offset(at)), ir::advance(piece.memory, piece.offset), select(piece.inside, b_.integer(size), 0)},
            {size});
    }
    b_.op(Opcode::CopyAsyncArrive, {full(ring)});
  }

  Value group_;
  bool producing_ = false;
  std::vector<Value> counts_;  // by ring: the tiles that have passed
};

}  // namespace

std::unique_ptr<Rings> make_specialized(const Team& team, const RingPlan& plan) {
  return std::make_unique<SpecializedRings>(team, plan);
}

}  // namespace rocke::tile
