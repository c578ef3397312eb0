// The warp-specialised schedule. One more group of waves fills the rings: a single thread by TMA,
// or all 128 by the other engines, which can gather rows. Each buffer has a barrier that says it is
// full and one that says it is empty. The rings run on from one feed to the next, so the next tiles
// load during this one's epilogue.
#include <algorithm>
#include <numeric>

#include "tile/copy_engines.h"

namespace rocke::tile {
namespace {

constexpr int kFirstTurnBarrier = 2;  // 0 is the workgroup's, and 1 the team's

class Specialized : public Pipeline {
 public:
  Specialized(const Team& team, const PipelinePlan& plan) : Pipeline(team, plan) {
    if (plan.consumer.spaced) find_group();  // the barrier below hides the wait for it
    b_.definition().cluster_size = cluster();
    b_.when(team.thread() < plan.buffers, [&] {
      for (size_t i = 0; i < plan.rings.size(); ++i) {
        const int readers = team.threads() / (plan.rings[i].atom_reads ? wave_size() : 1);
        const int writers = by_tma() ? 1 + (starts_async(i) ? kProducerThreads : 0)
                                     : kProducerThreads * (starts_async(i) && stores(i) ? 2 : 1);
        b_.op(Opcode::MbarrierInit, {full(i, team.thread())}, {writers});
        b_.op(Opcode::MbarrierInit, {empty(i, team.thread())}, {int64_t{readers} * cluster()});
      }
      b_.op(Opcode::FenceAsync);
    });
    b_.op(cluster() > 1 ? Opcode::SyncCluster : Opcode::Sync);
  }

  void run(const std::function<void()>& work, const std::function<void()>& finish) override {
    const std::optional<RegisterShares> shares = handover();
    const auto as = [&](bool producer) {
      producing_ = producer;
      positions_.assign(one_ring() ? 2 : plan_.rings.size(), b_.integer(0));
      work();
    };
    if (!group_) find_group();
    b_.branch(
        group_ < team_.threads() / group_size(), {},
        [&] {
          if (shares) b_.op(Opcode::RegistersAcquire, {}, {shares->team});
          if (alternates()) b_.when(equal(group_, groups() - 1), [&] { end_turn(); });
          as(false);
          // The last turn was handed to the first group, which takes it so that none is left open.
          if (alternates()) b_.when(equal(group_, 0), [&] { begin_turn(); });
          finish();
        },
        [&] {
          if (shares) b_.op(Opcode::RegistersRelease, {}, {shares->producer});
          if (one_producer()) return b_.when(first_producer(), [&] { as(true); });
          as(true);
          b_.op(Opcode::CopyAsyncCommit);
          b_.op(Opcode::CopyAsyncWait, {}, {0});
        });
    // The other workgroup may still signal this one's barriers.
    if (cluster() > 1) b_.op(Opcode::SyncCluster);
  }

  Carried carried() override {
    Carried all;
    for (Value& position : positions_) all.emplace_back(&position);
    return all;
  }

  void feed(Value steps, std::vector<Loader> loaders,
            const std::function<void()>& consume) override {
    steps_ = steps;
    producing_ ? produce(loaders) : consume();
  }

  void loop(const Carried& variables, const std::function<void(Value)>& body) override {
    b_.loop(b_.integer(0), steps_, b_.integer(1), variables + carried(), [&](Value step) {
      step_ = step;
      body(step);
    });
    acquired_.clear();
    if (!defers_release()) return;
    b_.op(Opcode::WgmmaWait, {}, {0});
    free_previous(0, steps_ > 0);
  }

  void begin_turn() override {
    if (!alternates()) return;
    // ptxas moves a barrier up past arithmetic, which would put that in the turn. It moves none
    // past a wait, though this one is over at once.
    if (!plan_.consumer.spaced && !acquired_.empty()) b_.op(Opcode::MbarrierWait, acquired_);
    b_.op(Opcode::SyncNamed, {group_ + kFirstTurnBarrier}, {2 * kProducerThreads});
  }

  void end_turn() override {
    if (alternates())
      b_.op(Opcode::ArriveNamed, {(group_ + 1) % groups() + kFirstTurnBarrier},
            {2 * kProducerThreads});
  }

  std::vector<Operand> acquire(size_t ring) override {
    acquired_ = {full(ring, stage(ring)), parity(ring)};
    b_.op(Opcode::MbarrierWait, acquired_);
    // A fence in the producers would wait for the loads that they have under way.
    if (!by_tma() && plan_.rings[ring].atom_reads) b_.op(Opcode::FenceAsync);
    std::vector<Operand> tiles;
    for (const size_t i : plan_.rings[ring].streams) tiles.emplace_back(buffer(i, stage(ring)));
    return tiles;
  }

  void release(size_t ring) override {
    if (products_run_on()) b_.op(Opcode::WgmmaWait, {}, {defers_release() ? 1 : 0});
    if (defers_release()) free_previous(ring, step_ > 0);
    move_on(ring, always());
    if (!defers_release()) free_previous(ring, always());
  }

 private:
  int cluster() const { return plan_.options.cluster; }
  int wave_size() const { return team_.target().wave_size; }
  int groups() const { return team_.threads() / kProducerThreads; }
  int group_size() const { return std::gcd(team_.threads(), kProducerThreads); }
  void find_group() { group_ = team_.group(group_size()); }
  bool alternates() const { return plan_.options.alternate && groups() > 1; }
  bool one_producer() const { return by_tma() && !has_words(0); }
  Value first_producer() const { return equal(team_.thread(), team_.threads()); }
  Value always() const { return b_.integer(1, DType::I1); }

  // A producer arrives once when its cp.async copies have landed, and once after its own stores.
  bool starts_async(size_t ring) const {
    return std::ranges::any_of(plan_.rings[ring].streams,
                               [&](size_t i) { return channel(i).engine == CopyEngine::Async; });
  }
  bool stores(size_t ring) const {
    return !by_tma() && std::ranges::any_of(plan_.rings[ring].streams, [&](size_t i) {
      return channel(i).engine != CopyEngine::Async;
    });
  }

  // A step's products have only started when it ends. With a second buffer those of the step before
  // are waited for instead, which keeps the matrix unit busy.
  bool products_run_on() const {
    const Consumer& consumer = plan_.consumer;
    return plan_.rings[0].atom_reads && !consumer.spaced && !consumer.waits_for_products;
  }
  bool defers_release() const { return products_run_on() && plan_.buffers > 1; }

  // All threads start with the same share of the registers, too few for large accumulators, so the
  // producers hand theirs over. The team would wait for ever for any that are not there, so the
  // shares must be those of a known number of workgroups on the compute unit.
  std::optional<RegisterShares> handover() const {
    const int threads = team_.threads();
    const int waves = b_.definition().min_waves;
    const bool known = groups() == 1 ? waves == 4 : groups() <= 4 && waves <= groups() + 1;
    if (threads % kProducerThreads != 0 || !known) return std::nullopt;
    if (plan_.consumer.spaced) return register_shares(threads, plan_.options.engine);
    if (groups() == 1) return std::nullopt;
    if (groups() == 3) return by_tma() ? std::optional(RegisterShares{40, 152}) : std::nullopt;
    // Its producers find their own way through the tiles, which takes as many as cp.async does.
    return register_shares(threads, by_tma() ? CopyEngine::Async : plan_.options.engine);
  }

  // A single ring keeps its stage and its parity, which takes no division at any depth. Of several,
  // each keeps the count of its tiles, which takes one register.
  bool one_ring() const {
    return plan_.rings.size() == 1 && plan_.rings[0].supply == Supply::EachStep;
  }
  Value stage(size_t ring) const {
    return one_ring() ? positions_[0] : positions_[ring] % plan_.rings[ring].buffers;
  }
  Value parity(size_t ring) const {
    return one_ring() ? positions_[1] : positions_[ring] / plan_.rings[ring].buffers & 1;
  }
  Value previous_stage(size_t ring) const {
    const int buffers = plan_.rings[ring].buffers;
    return one_ring() ? select(equal(stage(0), 0), buffers, stage(0)) - 1
                      : (positions_[ring] + -1) % buffers;
  }
  void move_on(size_t ring, Value due) {
    if (!one_ring()) {
      positions_[ring] = positions_[ring] + convert(due, DType::I32);
      return;
    }
    const Value wraps = equal(stage(0), plan_.buffers - 1);
    positions_[0] = select(wraps, 0, stage(0) + 1);
    positions_[1] = select(wraps, parity(0) ^ 1, parity(0));
  }

  Value full(size_t ring, Value stage) const { return barrier(2 * ring, stage); }
  Value empty(size_t ring, Value stage) const { return barrier(2 * ring + 1, stage); }

  // Each wave tells each workgroup of the cluster, since all of them write this one's buffers.
  // Lanes that read for themselves each do, so that no wave waits for another.
  void free_previous(size_t ring, Value exists) {
    const Value lane = team_.thread() % wave_size();
    const Value freed = empty(ring, previous_stage(ring));
    const auto tell = [&](Value rank) {
      if (cluster() > 1)
        b_.op(Opcode::MbarrierArriveAt, {freed, rank});
      else
        b_.op(Opcode::MbarrierArrive, {freed});
    };
    if (!plan_.rings[ring].atom_reads) {
      for (int rank = 0; rank < cluster(); ++rank) tell(b_.integer(rank));
      return;
    }
    if (channel(plan_.rings[ring].streams[0]).stream.vector || has_words(ring))
      b_.op(ir::opcode("sync_wave"));
    b_.when(exists & (one_ring() ? lane < cluster() : equal(lane, 0)), [&] { tell(lane); });
  }

  void produce(const std::vector<Loader>& loaders) {
    // A layout reads the thread's index modulo its own count, so the last group can be a team too.
    const Team producers(b_, kProducerThreads);
    const auto window = [&](size_t i, Value step) {
      return loaders[i](step, producers, channel(i).copy);
    };
    std::vector<Tile> staged(loaders.size());  // the next tiles, on their way through registers
    std::vector<Carried> held(plan_.rings.size());
    Carried variables = carried();
    const auto fetch = [&](size_t ring, Value step) {
      for (const size_t i : plan_.rings[ring].streams)
        if (channel(i).engine == CopyEngine::Registers)
          staged[i] = load(producers, window(i, step), channel(i).copy);
    };
    for (size_t ring = 0; ring < held.size(); ++ring) {
      fetch(ring, b_.integer(0));
      for (const size_t i : plan_.rings[ring].streams)
        held[ring] = held[ring] + staged[i].carried();
      variables = variables + held[ring];
    }
    b_.loop(b_.integer(0), steps_ + plan_.lag, b_.integer(1), variables, [&](Value turn) {
      for (size_t ring = 0; ring < held.size(); ++ring) {
        const Ring& own = plan_.rings[ring];
        const Value due = one_ring()      ? always()
                          : own.once()    ? equal(turn, 0)
                          : own.lag() > 0 ? turn > 0
                                          : turn < steps_;
        const Value step = turn - own.lag();
        b_.branch(due, held[ring], [&] {
          // These come before the wait for a buffer, since each may itself wait for a load.
          std::vector<Window> windows(loaders.size());
          for (const size_t i : own.streams) {
            if (channel(i).engine == CopyEngine::Registers)
              staged[i] = widened(staged[i], channel(i).stream.dtype);
            else
              windows[i] = window(i, step);
          }
          fill(ring, producers, windows, staged);
          fetch(ring, step + 1);
        });
        move_on(ring, due);
      }
    });
  }

  void fill(size_t ring, const Team& producers, const std::vector<Window>& windows,
            const std::vector<Tile>& staged) const {
    // A new barrier counts as past the phase before its first, so the first round does not wait.
    b_.op(Opcode::MbarrierWait, {empty(ring, stage(ring)), parity(ring) ^ 1});
    const Value filled = full(ring, stage(ring));
    const auto copy = [&](bool tma) {
      if (tma) expect(filled, plan_.rings[ring].streams);
      for (const size_t i : plan_.rings[ring].streams) {
        if ((channel(i).engine == CopyEngine::Tma) != tma) continue;
        const SharedTile to = buffer(i, stage(ring));
        if (channel(i).engine == CopyEngine::Registers)
          store(producers, to, staged[i]);
        else
          start_copy({producers, {}, filled, cluster()}, channel(i), windows[i], to);
      }
    };
    if (by_tma()) b_.when(one_producer() ? always() : first_producer(), [&] { copy(true); });
    copy(false);
    if (starts_async(ring)) b_.op(Opcode::CopyAsyncArrive, {filled});
    if (stores(ring)) b_.op(Opcode::MbarrierArrive, {filled});
  }

  bool producing_ = false;
  Value group_;
  std::vector<Value> positions_;
  std::vector<Value> acquired_;  // the barrier and parity of the last wait for a buffer
  Value steps_, step_;
};

}  // namespace

RegisterShares register_shares(int threads, CopyEngine engine) {
  const bool staging = engine == CopyEngine::Registers;
  if (threads == kProducerThreads)
    return staging ? RegisterShares{96, 160} : RegisterShares{64, 192};
  if (threads == 3 * kProducerThreads) return {32, 160};
  if (threads == 4 * kProducerThreads) return {32, 112};
  if (staging) return {104, 200};
  return engine == CopyEngine::Tma ? RegisterShares{24, 240} : RegisterShares{40, 232};
}

std::unique_ptr<Pipeline> make_specialized(const Team& team, const PipelinePlan& plan) {
  return std::make_unique<Specialized>(team, plan);
}

}  // namespace rocke::tile
