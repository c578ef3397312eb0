// The schedules in which the team makes its own copies: lockstep and ping-pong.
//
// Number the turns through all steps. A barrier ends turn n, and its buffers are then refilled for
// the turn that is `ahead() + 1` later. If turns are back to back that happens as the next one
// begins, and if they are spaced it happens at once, ahead of the vector work.
//
// A wave stalls while the queue of loads is full, and the queue runs empty while all waves
// multiply. So with `alternate`, half the waves start their copies after their turn and not before
// it.
//
// Under ping-pong a barrier also begins each turn, and half the waves take one more at the start,
// so on each SIMD one wave multiplies while the other does everything else. Back to back, that
// includes reading the next turn's tiles into registers. Spaced turns read LDS themselves, so the
// early half ends turn n while the late half still reads it, and refills the buffers of n - 1.
// Loads into LDS need only scalar instructions, which are free beside the products, so both halves
// start those within turn n.
#include <algorithm>

#include "tile/copy_engines.h"
#include "tile/widen.h"

namespace rocke::tile {
namespace {

class Cooperative : public Pipeline {
 public:
  Cooperative(const Team& team, const PipelinePlan& plan)
      : Pipeline(team, plan),
        staged_(plan.channels.size(), std::vector<Tile>(plan.register_sets)) {}

  Carried carried() override { return step_ ? on_their_way() + Carried{&step_} : Carried(); }

  void feed(Value steps, std::vector<Loader> loaders,
            const std::function<void()>& consume) override {
    steps_ = steps;
    loaders_ = std::move(loaders);
    for (int n = 0; n < plan_.register_sets * plan_.phases; ++n)
      for (const bool read : {false, true})
        fetch(n % plan_.phases, b_.integer(n / plan_.phases), read);
    for (size_t i = 0; i < staged_.size(); ++i) {
      if (!ring_of(i).once() || by_tma()) continue;
      staged_[i][0] = load(team_, window(i, b_.integer(0)), channel(i).copy);
      if (ring_of(i).supply == Supply::Once) store(team_, buffer(i, b_.integer(0)), staged_[i][0]);
    }
    spaced() ? around_turns(consume) : consume();
  }

  // A round of as many steps as there are sets of registers leaves each set where it was.
  void loop(const Carried& carried, const std::function<void(Value)>& body) override {
    const auto rounds = [&](Value first, Value end, int length) {
      b_.loop(first, end, b_.integer(length), carried + on_their_way(), [&](Value start) {
        for (int i = 0; i < length; ++i) body(step_ = start + i);
      });
    };
    around_turns([&] {
      const int sets = plan_.register_sets;
      const Value whole = sets > 1 ? steps_ / sets * sets : steps_;
      rounds(b_.integer(0), whole, sets);
      if (sets > 1) rounds(whole, steps_, 1);
    });
  }

  void begin_turn() override {
    if (reads_ahead()) {
      read_.assign(staged_.size(), {});
      for (size_t i = 0; i < staged_.size(); ++i)
        if (channel(i).stream.phase == phase_)
          read_[i] = load(team_, buffer_at(i, step_), channel(i).stream.reader.value_or(Layout()));
      team_.fence_schedule();
    }
    if (alternates())
      b_.when(equal(late_, 0), [&] { fill(0, step_ + ahead()); });
    else if (!spaced())
      fill((phase_ + ahead()) % plan_.phases, step_ + (phase_ + ahead()) / plan_.phases);
    // Left alone, the scheduler saves registers by delaying the loads to the end of the step.
    team_.fence_schedule();
    if (waits_first()) wait(in_flight());
    if (waits_first() || ping_pong()) team_.sync();
    if (by_tma()) wait_for_tma();
    if (!ping_pong()) return;
    b_.op(Opcode::SetPriority, {}, {1});
    team_.fence_schedule();
  }

  void end_turn() override {
    const bool fenced = spaced() || ping_pong();
    if (atom_reads()) b_.op(Opcode::WgmmaWait, {}, {products_run_on() ? 1 : 0});
    if (fills_in_turn()) fill(0, step_ + lead_);
    fetch(0, step_ + plan_.register_sets, /*read=*/true);
    if (alternates()) b_.when(late_ > 0, [&] { fill(0, step_ + ahead()); });
    if (fenced) team_.fence_schedule();
    if (ping_pong()) b_.op(Opcode::SetPriority, {}, {0});
    if (!waits_first()) wait(in_flight());
    team_.sync();
    if (fenced) team_.fence_schedule();
    phase_ = (phase_ + 1) % plan_.phases;
    if (!spaced()) return;
    if (!fills_in_turn()) fill(0, step_ + lead_);
    team_.fence_schedule();
    step_ = step_ + 1;
  }

  std::vector<Operand> acquire(size_t ring) override {
    std::vector<Operand> tiles;
    for (const size_t i : plan_.rings[ring].streams) {
      if (channel(i).stream.phase != phase_) continue;
      if (ring_of(i).supply == Supply::OnceInRegisters || channel(i).stream.in_registers)
        tiles.emplace_back(staged_[i][0]);
      else
        tiles.push_back(reads_ahead() ? Operand(read_[i]) : buffer_at(i, step_));
    }
    return tiles;
  }

  void release(size_t) override {}

 private:
  bool spaced() const { return plan_.consumer.spaced; }
  bool ping_pong() const { return plan_.options.schedule == Schedule::PingPong; }
  // Tiles that pass through registers are copied by all waves at once.
  bool alternates() const {
    return plan_.options.alternate && std::ranges::all_of(plan_.channels, [](const Channel& c) {
             return c.engine == CopyEngine::Direct;
           });
  }
  bool reads_ahead() const { return ping_pong() && !spaced(); }
  bool fills_in_turn() const {
    return ping_pong() && spaced() && plan_.options.engine == CopyEngine::Direct;
  }
  bool atom_reads() const {
    return std::ranges::any_of(
        plan_.channels, [](const Channel& c) { return !c.stream.reader && !c.stream.vector; });
  }

  // A turn's products then end during the next turn, and keep their buffers for that long.
  bool products_run_on() const {
    return atom_reads() && !spaced() && !plan_.consumer.waits_for_products && plan_.buffers > 3;
  }

  // The turns whose tiles have buffers beside those that are being read.
  int ahead() const { return plan_.phases * plan_.buffers - (products_run_on() ? 2 : 1); }
  // Whether the barrier that publishes tiles begins a turn, and does not end one.
  bool waits_first() const { return ahead() == 0 || reads_ahead(); }
  // The steps whose copies may then still be under way.
  int in_flight() const { return std::max(ahead() - 1, 0) / plan_.phases; }

  Carried on_their_way() {
    Carried all;
    for (size_t i = 0; i < staged_.size(); ++i)
      for (Tile& tile : staged_[i])
        if (!ring_of(i).once()) all = all + tile.carried();
    return all;
  }

  // Fills the buffers first, and leaves no copy running afterwards.
  void around_turns(const std::function<void()>& turns) {
    step_ = b_.integer(0);
    if (by_tma()) at_each_barrier(Opcode::MbarrierInit, {1});
    const bool staggered = ping_pong() && spaced();
    for (int n = 0; n < ahead() + (spaced() && !staggered ? 1 : 0); ++n)
      fill(n % plan_.phases, b_.integer(n / plan_.phases));
    if (reads_ahead()) team_.fence_schedule();
    const Value late = ping_pong() ? team_.group(team_.threads() / 2) : Value();
    lead_ = !staggered        ? b_.integer(ahead() + 1)
            : fills_in_turn() ? b_.integer(ahead())
                              : late + ahead();
    if (ahead() > 0) wait(spaced() ? 0 : in_flight());
    if (ahead() > 0 && !staggered) team_.sync();
    if (by_tma() && spaced()) wait_for_tma();  // what comes once is acquired before the first turn
    if (ping_pong())
      b_.branch(late > 0, spaced() ? carried() : Carried(), [&] {
        if (staggered && !fills_in_turn()) fill(0, b_.integer(ahead()));
        team_.sync();
      });

    turns();

    if (ping_pong()) b_.when(equal(late, 0), [&] { team_.sync(); });
    if (products_run_on()) b_.op(Opcode::WgmmaWait, {}, {0});
    const bool unfinished = !spaced() && (ping_pong() || in_flight() > 0);
    if (spaced() || unfinished) wait(0);
    if (unfinished) team_.sync();
    if (by_tma()) at_each_barrier(ir::opcode("mbarrier_invalidate"), {});
    step_ = {};
  }

  // Between feeds, TMA's barriers and buffers are LDS like any other.
  void at_each_barrier(Opcode code, const std::vector<int64_t>& attributes) const {
    b_.when(team_.thread() < plan_.buffers,
            [&] { b_.op(code, {barrier(0, team_.thread())}, attributes); });
    b_.op(Opcode::FenceAsync);
    team_.sync();
  }

  void wait_for_tma() const {
    b_.op(Opcode::MbarrierWait, {barrier(0, step_ % plan_.buffers), step_ / plan_.buffers & 1});
  }

  // Readies for the team's next barrier all that this thread copied, but for the last `steps`.
  void wait(int steps) const {
    wait_for_copies(team_, plan_, steps);
    if (atom_reads() && !by_tma()) b_.op(Opcode::FenceAsync);
  }

  SharedTile buffer_at(size_t stream, Value step) const {
    return buffer(stream, step % ring_of(stream).buffers);
  }

  Window window(size_t stream, Value step) const {
    return loaders_[stream](step - ring_of(stream).lag(), team_, channel(stream).copy);
  }

  bool is_staged(size_t stream) const { return channel(stream).engine == CopyEngine::Registers; }

  Tile as_stored(size_t stream) const {
    const Tile& tile = staged_[stream][0];
    const SharedLayout& to = channel(stream).layout;
    if (!is_float(tile.dtype()) || bits(tile.dtype()) != 8 || bits(to.dtype) != 16 ||
        tile.layout().slot_count() % 2 != 0)
      return convert(tile, to.dtype);
    const Layout& held = tile.layout();
    return widened_bytes(tile, held.with_runs_first(to.inner, held.run_length(to.inner, 2)),
                         to.dtype);
  }

  // The streams that have a tile for this turn. Only the first fills are at constant steps.
  std::vector<size_t> due(int phase, Value step) const {
    const bool first = b_.constant_of(step) == 0;
    std::vector<size_t> streams;
    for (size_t i = 0; i < staged_.size(); ++i) {
      const Ring& ring = ring_of(i);
      if (channel(i).stream.phase == phase &&
          (ring.once() ? first && by_tma() : !first || ring.lag() == 0))
        streams.push_back(i);
    }
    return streams;
  }

  // `read` chooses the streams that go straight to their reader, whose registers a turn frees.
  void fetch(int phase, Value step, bool read = false) {
    // All windows come first, since making one may wait for a load.
    std::vector<std::pair<size_t, Window>> windows;
    for (const size_t i : due(phase, step))
      if (is_staged(i) && channel(i).stream.in_registers == read)
        windows.emplace_back(i, window(i, step));
    if (read && !windows.empty()) team_.fence_schedule();
    for (const auto& [i, from] : windows) {
      std::ranges::rotate(staged_[i], staged_[i].begin() + 1);
      staged_[i].back() = load(team_, from, channel(i).copy);
    }
  }

  // Puts a turn's tiles in their buffers, or starts to. The registers that this frees fetch again.
  void fill(int phase, Value step) {
    std::vector<size_t> streams = due(phase, step);
    std::erase_if(streams, [&](size_t i) { return channel(i).stream.in_registers; });
    // LLVM makes a store wait for all loads into LDS, which would hold up the vector work.
    if (spaced()) std::ranges::stable_partition(streams, [&](size_t i) { return is_staged(i); });
    const Copiers by{team_, wave_, by_tma() ? barrier(0, step % plan_.buffers) : Value()};
    const auto start = [&] {
      if (by_tma()) expect(by.barrier, streams);
      for (const size_t i : streams) {
        if (is_staged(i)) {
          store(team_, buffer_at(i, step), as_stored(i));
        } else {
          const SharedTile to = buffer_at(i, step);
          start_copy(by, channel(i), window(i, step), to);
        }
      }
    };
    // A turn waits for each of TMA's copies, so none is started that no turn reads.
    by_tma() ? b_.when(equal(team_.thread(), 0) & (step < steps_ + plan_.lag), start) : start();
    if (plan_.options.engine == CopyEngine::Async) b_.op(Opcode::CopyAsyncCommit);
    const std::optional<int64_t> known = b_.constant_of(step);
    fetch(phase, known ? b_.integer(*known + plan_.register_sets) : step + plan_.register_sets);
  }

  Value wave_ = team_.wave();
  Value late_ = alternates() ? team_.group(team_.threads() / 2) : Value();
  Value steps_, step_;
  int phase_ = 0;
  Value lead_;  // of a spaced turn: how many steps ahead this wave fills
  std::vector<Loader> loaders_;
  // By stream: the tiles on their way through registers, oldest first.
  std::vector<std::vector<Tile>> staged_;
  std::vector<Tile> read_;  // by stream: this turn's tiles, if they are read ahead
};

}  // namespace

std::unique_ptr<Pipeline> make_cooperative(const Team& team, const PipelinePlan& plan) {
  return std::make_unique<Cooperative>(team, plan);
}

}  // namespace rocke::tile
