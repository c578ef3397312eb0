// The warp-specialised schedule. One more group of waves fills the rings: a single thread by TMA,
// or all 128 by the other engines, which can gather rows. Each buffer has a barrier that says it is
// full and one that says it is empty. The rings run on from one feed to the next, so the next tiles
// load during this one's epilogue.
#include "tile/specialized.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"

namespace rocke::tile {
namespace {

constexpr int kFirstTurnBarrier = 2;  // 0 is the workgroup's, and 1 the team's

// Whether one thread fills one ring by TMA, for products that run on while the team waits.
bool is_plain_ring(const PipelinePlan& plan) {
  return plan.specialized() && !plan.consumer.spaced && !plan.consumer.waits_for_products &&
         plan.buffers > 1 && std::ranges::all_of(plan.channels, [](const Channel& each) {
           return each.engine == CopyEngine::Tma && !each.stream.reader;
         });
}

int trailers_in_buffer(const PipelinePlan& plan, const SharedLayout& layout) {
  const int size = plan.rings[0].buffer_bytes;
  return size % 1024 == 0 ? size / round_up(layout.size_bytes(), 1024) : 0;
}

// Starts to bring to L2 what TMA would copy into such a buffer.
void prefetch_by_tma(const Window& from, const SharedLayout& layout) {
  std::array<Value, 4> at = from.map_origin;
  for (int panel = 0; panel < layout.panels(); ++panel) {
    from.map.builder->op(ir::opcode("tma_prefetch_box"), {from.map, ir::pack(at)});
    at[0] = at[0] + layout.row_bytes / bytes(layout.dtype);
  }
}

class Specialized : public SpecializedPipeline {
 public:
  Specialized(const Team& team, const PipelinePlan& plan) : SpecializedPipeline(team, plan) {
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
      if (two_teams() && !producer) positions_.push_back(b_.integer(0));
      work();
    };
    if (!group_) find_group();
    b_.branch(
        group_ < consumers() / group_size(), {},
        [&] {
          if (shares) b_.op(Opcode::RegistersAcquire, {}, {shares->team});
          if (alternates() || two_teams()) b_.when(equal(group_, groups() - 1), [&] { hand_on(); });
          as(false);
          // The last turn was handed to the first group, which takes it so that none is left open.
          if (alternates()) b_.when(equal(group_, 0), [&] { begin_turn(); });
          if (two_teams()) b_.when(equal(group_, next_team()), [&] { await_turn(); });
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
    const auto take = [&] {
      consume();
      release_trailers();
    };
    if (producing_) {
      produce(loaders);
      produce_trailers();
    } else if (two_teams()) {
      const Value all_steps = steps + trailing_steps();
      b_.branch(equal(group_, next_team()), carried(), take,
                [&] { std::tie(positions_[0], positions_[1]) = ahead(all_steps); });
      next_team() = next_team() ^ 1;
    } else {
      take();
    }
    trailers_.clear();
  }

  void set_trailers(const SharedLayout& layout, std::vector<Window> windows) override {
    ensure(std::ssize(windows) <= most_trailers(plan_, layout), "the ring has room for trailers");
    trailer_layout_ = layout;
    trailers_ = std::move(windows);
  }

  SharedTile trailer(int index) const override {
    const int each = trailers_in_buffer(plan_, trailer_layout_);
    return {ir::advance(lds_, ahead(b_.integer(index / each)).first * plan_.rings[0].buffer_bytes),
            index % each * round_up(trailer_layout_.size_bytes(), 1024), trailer_layout_};
  }

  void release_trailers() override {
    if (trailers_.empty()) return;
    // An arrival can overtake reads that wait for LDS behind the other team's products.
    b_.op(Opcode::FenceAsync);
    b_.op(ir::opcode("sync_wave"));
    for (int step = 0; step < trailing_steps(); ++step) {
      move_on(0, always());
      free_previous(0, always());
    }
    trailers_.clear();
  }

  void loop(const Carried& variables, const std::function<void(Value)>& body) override {
    if (two_teams()) await_turn();
    b_.loop(b_.integer(0), steps_, b_.integer(1), variables + carried(), [&](Value step) {
      step_ = step;
      body(step);
    });
    acquired_.clear();
    if (!defers_release()) return;
    // A parity tells only two rounds apart, so all of this feed arrives before the other team waits
    // for any of its own.
    if (two_teams()) {
      await_trailers();
      hand_on();
    }
    b_.op(Opcode::WgmmaWait, {}, {0});
    free_previous(0, steps_ > 0);
    if (!two_teams()) await_trailers();
  }

  void begin_turn() override {
    if (!alternates()) return;
    // ptxas moves a barrier up past arithmetic, which would put that in the turn. It moves none
    // past a wait, though this one is over at once.
    if (!plan_.consumer.spaced && !acquired_.empty()) b_.op(Opcode::MbarrierWait, acquired_);
    await_turn();
  }

  void end_turn() override {
    if (alternates()) hand_on();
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
  int consumers() const { return plan_.block_size - kProducerThreads; }
  bool two_teams() const { return consumers() > team_.threads(); }
  Value& next_team() { return positions_[2]; }
  int groups() const { return consumers() / kProducerThreads; }
  int group_size() const { return std::gcd(team_.threads(), kProducerThreads); }
  void find_group() { group_ = team_.group(group_size()); }
  bool alternates() const { return plan_.options.alternate && groups() > 1; }
  bool one_producer() const { return by_tma() && !has_words(0); }
  Value first_producer() const { return equal(team_.thread(), consumers()); }
  Value always() const { return b_.integer(1, DType::I1); }

  void await_turn() const {
    b_.op(Opcode::SyncNamed, {group_ + kFirstTurnBarrier}, {2 * kProducerThreads});
  }
  void hand_on() const {
    b_.op(Opcode::ArriveNamed, {(group_ + 1) % groups() + kFirstTurnBarrier},
          {2 * kProducerThreads});
  }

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
    const int threads = consumers();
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

  // A single ring's stage and parity, so many steps from now.
  std::pair<Value, Value> ahead(Value steps) const {
    if (b_.constant_of(steps) == 0) return {stage(0), parity(0)};
    const Value place = stage(0) + steps;
    return {place % plan_.buffers, (parity(0) + place / plan_.buffers) & 1};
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
      if (!trailers_.empty()) prefetch_trailers(turn);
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

  int trailing_steps() const {
    return trailers_.empty() ? 0
                             : ceil_div(static_cast<int>(trailers_.size()),
                                        trailers_in_buffer(plan_, trailer_layout_));
  }

  // All workgroups end their tiles at about the same time, and memory could not serve them at once.
  void prefetch_trailers(Value step) const {
    constexpr int kLead = 16;  // steps
    const Value first = max(steps_ - kLead, plan_.buffers - 1);
    b_.when(equal(step, first), [&] {
      for (const Window& each : trailers_) prefetch_by_tma(each, trailer_layout_);
    });
  }

  void produce_trailers() {
    const Team producers(b_, kProducerThreads);
    for (size_t first = 0; first < trailers_.size(); move_on(0, always())) {
      const auto count = static_cast<int>(
          std::min<size_t>(trailers_in_buffer(plan_, trailer_layout_), trailers_.size() - first));
      const Value filled = full(0, stage(0));
      b_.op(Opcode::MbarrierWait, {empty(0, stage(0)), parity(0) ^ 1});
      b_.op(Opcode::MbarrierExpect,
            {filled, b_.integer(int64_t{count} * trailer_layout_.size_bytes())});
      for (int i = 0; i < count; ++i)
        start_copy({producers, {}, filled}, {{}, CopyEngine::Tma, trailer_layout_},
                   trailers_[first++], trailer(i));
    }
  }

  void await_trailers() const {
    for (int step = 0; step < trailing_steps(); ++step) {
      const auto [own, round] = ahead(b_.integer(step));
      b_.op(Opcode::MbarrierWait, {full(0, own), round});
    }
  }

  bool producing_ = false;
  Value group_;
  std::vector<Value> positions_;
  std::vector<Value> acquired_;  // the barrier and parity of the last wait for a buffer
  Value steps_, step_;
  SharedLayout trailer_layout_;
  std::vector<Window> trailers_;
};

}  // namespace

void add_second_team(PipelinePlan& plan) {
  if (!is_plain_ring(plan) || plan.consumer.threads != kProducerThreads || plan.options.alternate)
    fail(
        "two teams need the specialized schedule with TMA and 2 stages or more, wgmma with "
        "waves=1x1, sums that are not scaled in the loop, and alternate=no.");
  plan.block_size += plan.consumer.threads;
}

// The last step still has its buffer when they are waited for.
int most_trailers(const PipelinePlan& plan, const SharedLayout& layout) {
  return is_plain_ring(plan) ? (plan.buffers - 1) * trailers_in_buffer(plan, layout) : 0;
}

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
