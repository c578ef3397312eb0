// Rings under the warp-specialised schedule. One more group of waves fills them: a single thread by
// TMA, or all 128 by asynchronous copies or through registers, which can gather rows and fill with
// zeros. The rings run on from one feed to the next, so the next tiles load during this one's
// epilogue.
#include <algorithm>

#include "tile/schedules.h"

namespace rocke::tile {
namespace {

constexpr int kFirstTurnBarrier = 2;  // 0 is the workgroup's, and 1 the team's

// Bytes are cut from their words in pairs, or LLVM would take them apart and join them again.
Tile widened(const Tile& tile, DType to) {
  if (bits(tile.dtype()) != 8) return tile;
  return map(tile, [&](Value bytes) {
    const Value words = bitcast(bytes, ir::Type::vector(DType::I32, bytes.type().count / 4));
    std::vector<Value> pairs;
    for (int i = 0; i < words.type().count; ++i) {
      const Value word = bytes.builder->op(Opcode::Opaque, {slice(words, i)});
      for (const Value half : {word, word >> 16})
        pairs.push_back(
            convert(bitcast(convert(half, DType::I16), ir::Type::vector(tile.dtype(), 2)), to));
    }
    return ir::pack(pairs);
  });
}

class SpecializedRings : public Rings {
 public:
  SpecializedRings(const Team& team, const RingPlan& plan)
      : Rings(team, plan), group_(team.group(kProducerThreads)) {
    b_.when(team.thread() < plan.options.stages, [&] {
      for (size_t i = 0; i < plan.rings.size(); ++i) {
        b_.op(Opcode::MbarrierInit, {barrier(2 * i, team.thread())},
              {by_tma() ? 1 : kProducerThreads});
        b_.op(Opcode::MbarrierInit, {barrier(2 * i + 1, team.thread())},
              {team.threads() / team.target().wave_size});
      }
      b_.op(Opcode::FenceAsync);
    });
    b_.op(Opcode::Sync);
  }

  void run(const std::function<void()>& work) override {
    // All threads start with the same share of the registers, and the producers hand theirs over.
    const bool crowded = groups() > 1 || b_.definition().min_waves > 2;
    const RegisterShares shares = register_shares(team_.threads(), plan_.options.engine);
    const auto as = [&](bool producer) {
      producing_ = producer;
      counts_.assign(plan_.rings.size(), b_.integer(0));
      work();
    };
    b_.branch(
        group_ < groups(), {},
        [&] {
          if (crowded) b_.op(Opcode::RegistersAcquire, {}, {shares.team});
          if (alternates()) b_.when(equal(group_, groups() - 1), [&] { end_turn(); });
          as(false);
          // The last turn was handed to the first group, which takes it so that none is left open.
          if (alternates()) b_.when(equal(group_, 0), [&] { begin_turn(); });
        },
        [&] {
          if (crowded) b_.op(Opcode::RegistersRelease, {}, {shares.producer});
          if (by_tma()) return b_.when(equal(team_.thread(), team_.threads()), [&] { as(true); });
          as(true);
          b_.op(Opcode::CopyAsyncCommit);
          b_.op(Opcode::CopyAsyncWait, {}, {0});
        });
  }

  Carried carried() override { return {&counts_}; }

  void feed(Value steps, std::vector<Source> sources,
            const std::function<void()>& consume) override {
    if (!producing_) return consume();
    // A layout reads the thread's index modulo its own count, so the last group can be a team too.
    const Team producers(b_, kProducerThreads);
    const auto window = [&](size_t i, Value step) {
      return sources[i](step, producers, plan_.channels[i].copy);
    };
    const auto fetch = [&](size_t i, Value step) {
      return load(producers, window(i, step), plan_.channels[i].copy);
    };
    int lag = 0;
    std::vector<Tile> staged(sources.size());  // the next tiles, on their way through registers
    Carried variables = carried();
    for (size_t i = 0; i < sources.size(); ++i) {
      lag = std::max(lag, plan_.lag(i));
      if (plan_.channels[i].engine == CopyEngine::Registers) staged[i] = fetch(i, b_.integer(0));
      variables = variables + staged[i].carried();
    }
    b_.loop(b_.integer(0), steps + lag, b_.integer(1), variables, [&](Value turn) {
      for (size_t i = 0; i < sources.size(); ++i) {
        const Value due = plan_.once(i)      ? equal(turn, 0)
                          : plan_.lag(i) > 0 ? turn > 0
                                             : turn < steps;
        const Value step = turn - plan_.lag(i);
        b_.branch(due, staged[i].carried(), [&] {
          if (staged[i].chunks().empty()) return start_copies(i, producers, window(i, step));
          store(producers, free_buffer(i), widened(staged[i], plan_.channels[i].stream.dtype));
          b_.op(Opcode::MbarrierArrive, {full(i)});
          staged[i] = fetch(i, step + 1);
        });
        counts_[i] = counts_[i] + convert(due, DType::I32);
      }
    });
  }

  void begin_turn() override {
    if (alternates())
      b_.op(Opcode::SyncNamed, {group_ + kFirstTurnBarrier}, {2 * kProducerThreads});
  }

  void end_turn() override {
    if (alternates())
      b_.op(Opcode::ArriveNamed, {(group_ + 1) % groups() + kFirstTurnBarrier},
            {2 * kProducerThreads});
  }

  Operand acquire(size_t ring) override {
    b_.op(Opcode::MbarrierWait, {full(ring), parity(ring)});
    // A fence in the producers would wait for the loads that they have under way.
    if (!by_tma()) b_.op(Opcode::FenceAsync);
    return buffer(ring, counts_[ring]);
  }

  void release(size_t ring) override {
    const Value freed = empty(ring);
    // One lane speaks for the wave, and each lane reads a vector for itself.
    if (plan_.channels[ring].stream.shape[0] == 1) b_.op(ir::opcode("sync_wave"));
    b_.when(equal(team_.thread() % team_.target().wave_size, 0),
            [&] { b_.op(Opcode::MbarrierArrive, {freed}); });
    counts_[ring] = counts_[ring] + 1;
  }

 private:
  bool by_tma() const { return plan_.options.engine == CopyEngine::Tma; }
  int groups() const { return team_.threads() / kProducerThreads; }
  bool alternates() const { return plan_.options.alternate && groups() > 1; }

  Value barrier(size_t row, Value stage) const {
    return ir::advance(
        lds_,
        (stage + static_cast<int>(row) * plan_.options.stages) * kMbarrierBytes + plan_.barriers);
  }
  Value full(size_t ring) const { return barrier(2 * ring, counts_[ring] % plan_.stages(ring)); }
  Value empty(size_t ring) const {
    return barrier(2 * ring + 1, counts_[ring] % plan_.stages(ring));
  }
  Value parity(size_t ring) const { return counts_[ring] / plan_.stages(ring) & 1; }

  // A new barrier counts as past the phase before its first, so the first round does not wait.
  SharedTile free_buffer(size_t ring) const {
    b_.op(Opcode::MbarrierWait, {empty(ring), parity(ring) ^ 1});
    return buffer(ring, counts_[ring]);
  }

  void start_copies(size_t ring, const Team& producers, const Window& from) const {
    const Channel& channel = plan_.channels[ring];
    const SharedTile to = free_buffer(ring);
    if (by_tma()) {
      b_.op(Opcode::MbarrierExpect, {full(ring), b_.integer(plan_.stage_bytes(ring))});
      for (int panel = 0; panel < to.layout.panels(); ++panel) {
        std::array<Value, 4> at = from.map_origin;
        at[0] = at[0] + panel * tma_box(channel, 1)[0];
        b_.op(Opcode::TmaLoad,
              {from.map, ir::pack(at), ir::advance(to.start(), panel * to.layout.panel_bytes()),
               full(ring)});
      }
      return;
    }
    const Point thread = producers.origin(channel.copy);
    const Value own = to.address(thread);
    const int width = channel.copy.run_length(1, kChunkBytes / bytes(from.dtype));
    const int size = width * bytes(from.dtype);
    // Threads that a short vector has no use for repeat the first ones, and must not write.
    const int needed =
        channel.stream.shape[0] * channel.stream.shape[1] / channel.copy.slot_count();
    b_.when(
        needed < kProducerThreads ? producers.thread() % kProducerThreads < needed
                                  : b_.integer(1, DType::I1),
        [&] {
          for (int slot = 0; slot < channel.copy.slot_count(); slot += width) {
            const Coord at = place(channel.copy.slots(), slot);
            const Place piece = from.locate(thread, at);
            b_.op(Opcode::CopyAsync,
                  {ir::advance(own, to.layout.offset(at)), ir::advance(piece.memory, piece.offset),
                   select(piece.inside, b_.integer(size), 0)},
                  {size});
          }
        });
    b_.op(Opcode::CopyAsyncArrive, {full(ring)});
  }

  Value group_;
  bool producing_ = false;
  std::vector<Value> counts_;  // by ring: the tiles that have passed
};

}  // namespace

RegisterShares register_shares(int threads, CopyEngine engine) {
  const bool staging = engine == CopyEngine::Registers;
  if (threads == kProducerThreads)
    return staging ? RegisterShares{96, 160} : RegisterShares{64, 192};
  if (threads == 3 * kProducerThreads) return {32, 160};
  if (staging) return {88, 208};
  return engine == CopyEngine::Tma ? RegisterShares{24, 240} : RegisterShares{40, 232};
}

std::unique_ptr<Rings> make_specialized(const Team& team, const RingPlan& plan) {
  return std::make_unique<SpecializedRings>(team, plan);
}

}  // namespace rocke::tile
