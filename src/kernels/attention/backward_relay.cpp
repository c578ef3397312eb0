// The fused backward kernel for narrow heads, with wgmma and TMA. Two groups of waves keep 64 keys
// each, and hand their ds through LDS to a third. That one makes all copies, multiplies ds by the
// keys and adds the result to the sums of dq, so the first two never wait for memory:
//
//   group 0   | s0 dp0 | ds0 | dv0 dk0 | s1 dp1 | ds1 | dv1 dk1 | s2 dp2 | ds2 |
//   group 1            | s0 dp0 | ds0 | dv0 dk0 | s1 dp1 | ds1 | dv1 dk1 | s2 dp2 |
//   group 2                           | copy 3  dq0  add       | copy 4  dq1  add
//
// A group that hands over a step's ds is done with the step before. So that one barrier also frees
// a stage, and a stage's arrival shows that its buffer for ds is free.
#include "kernels/attention/backward_fused.h"
#include "kernels/attention/backward_weights.h"
#include "kernels/attention/softmax.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr Shape kRelayTile{128, kStatsRows};
constexpr int kRelayThreads = 3 * kSumsThreads;
constexpr int kRelayColumns = 64;  // of dq, at a time
constexpr int kRelayStatsBytes = 4 * kStatsRows;
constexpr int kMostRelayStages = 6;
constexpr int kThirdRegisters = 72, kOtherRegisters = 216;
// Named barriers. Each stage has one for its ds.
constexpr int kRelayTurnBarrier = 2, kKeysFreeBarrier = 4, kExchangeFreeBarrier = 5;

// The channels and their tensor maps.
enum : uint8_t { kPassingMaps = 0, kKeptMaps = 2, kStatsMap = 4 };

struct RelayPlan {
  RelayPlan(const Spec& spec, const Target& target)
      : statistics(spec.config.ordered ? 3 : 2),
        exchange(SharedLayout::for_tma(kRelayTile, 1, spec.dtype())) {
    const Config& config = spec.config;
    if (config.tile != kRelayTile || config.pipeline.cluster != 1 || !spec.specialized())
      fail("the fused pass needs the specialized schedule, tiles of 128 keys, and no cluster.");
    check_range("stages", config.pipeline.stages, 3, kMostRelayStages);
    for (const int i : {0, 1}) {
      scores.push_back(score_product(spec, target, spec.dims.at(i)));
      gradients.push_back(
          weighted_product(spec, target, scores[0].c(), spec.multiplied(spec.dims.at(i))));
    }
    const auto add = [&](Role role, Shape shape) {
      Channel& channel =
          channels.emplace_back(plan_channel(target, kSumsThreads, config.pipeline,
                                             stream_of(spec, role, shape, {}, Supply::EachStep)));
      channel.offset = std::exchange(end, end + channel.layout.size_bytes());
      maps.push_back({role, tma_box(channel, 1)});
    };
    const int stages = config.pipeline.stages;
    add(Role::Q, {kRelayTile[1], spec.padded(spec.dims[0])});
    add(Role::Dout, {kRelayTile[1], spec.padded(spec.dims[1])});
    stage_bytes = std::exchange(end, stages * end);
    add(Role::K, {kRelayTile[0], spec.padded(spec.dims[0])});
    add(Role::V, {kRelayTile[0], spec.padded(spec.dims[1])});
    exchanges = std::exchange(end, end + stages * exchange.size_bytes());
    add(Role::Stats, {1, kRelayTile[1]});
    barriers = channels[kStatsMap].offset + stages * statistics * kRelayStatsBytes;
    end = barriers + 128;
    check_lds(end, target);
  }

  int statistics;         // rows of a stage
  SharedLayout exchange;  // of ds
  std::vector<MmaLayouts> scores, gradients;
  std::vector<Channel> channels;
  std::vector<Mapped> maps;
  // In LDS: the stages of q and dout, k, v, ds, the statistics and the barriers.
  int stage_bytes = 0, exchanges = 0, barriers = 0, end = 0;
};

class RelayKernel {
 public:
  RelayKernel(Builder& b, const Spec& spec, const RelayPlan& plan)
      : b_(b),
        spec_(spec),
        plan_(plan),
        stages_(spec.config.pipeline.stages),
        team_(b, 2 * kSumsThreads),
        third_(b, kSumsThreads),
        group_(team_.group(kSumsThreads)),
        wave_(team_.wave() % 4),
        lds_(with_barriers()),
        a_(b, spec, plan.maps) {}

  void build() {
    b_.branch(
        group_ < 2, {},
        [&] {
          b_.op(Opcode::RegistersAcquire, {}, {kOtherRegisters});
          if (alternates()) b_.when(equal(group_, 1), [&] { end_turn(); });
          each_job([&](const BackwardJob& work) { differentiate(work); });
          if (alternates()) b_.when(equal(group_, 0), [&] { begin_turn(); });
        },
        [&] {
          b_.op(Opcode::RegistersRelease, {}, {kThirdRegisters});
          each_job([&](const BackwardJob& work) { copy_and_add(work); });
        });
  }

 private:
  bool alternates() const { return spec_.config.pipeline.alternate; }
  void begin_turn() const {
    if (alternates()) b_.op(Opcode::SyncNamed, {group_ + kRelayTurnBarrier}, {team_.threads()});
  }
  void end_turn() const {
    if (alternates())
      b_.op(Opcode::ArriveNamed, {(group_ ^ 1) + kRelayTurnBarrier}, {team_.threads()});
  }

  // The barrier after those of the stages is that of k and v.
  Value with_barriers() {
    lds_ = b_.allocate_lds(plan_.end, 1024);
    b_.when(team_.thread() <= stages_, [&] {
      b_.op(Opcode::MbarrierInit, {barrier(team_.thread())}, {1});
      b_.op(Opcode::FenceAsync);
    });
    b_.op(Opcode::Sync);
    return lds_;
  }
  Value barrier(Value index) const { return ir::advance(lds_, index * 8 + plan_.barriers); }

  Carried positions() { return {&stage_, &parity_}; }
  void each_job(const std::function<void(const BackwardJob&)>& take) {
    stage_ = parity_ = job_parity_ = b_.integer(0);
    const Sweep sweep{Side::Keys, {true, true}};
    for_each_own_job(a_, spec_, sweep, positions() + Carried{&job_parity_}, [&](const Job& job) {
      take(BackwardJob(team_, spec_, a_, sweep, job));
      job_parity_ = job_parity_ ^ 1;
    });
  }

  Value stage_after(Value steps) const {
    return select(stage_ + steps < stages_, stage_ + steps, stage_ + steps - stages_);
  }
  Value last_stage() const { return stage_after(b_.integer(stages_ - 1)); }
  void move_on() {
    stage_ = stage_after(b_.integer(1));
    parity_ = select(equal(stage_, 0), parity_ ^ 1, parity_);
  }

  SharedTile exchange(Value index) const {
    return {ir::advance(lds_, index * plan_.exchange.size_bytes()), plan_.exchanges,
            plan_.exchange};
  }
  SharedTile passing(int i, Value stage) const {
    const Channel& channel = plan_.channels[kPassingMaps + i];
    return {ir::advance(lds_, stage * plan_.stage_bytes), channel.offset, channel.layout};
  }
  SharedTile statistics(int i, Value stage) const {
    const Channel& channel = plan_.channels[kStatsMap];
    return {ir::advance(lds_, stage * (plan_.statistics * kRelayStatsBytes)),
            channel.offset + i * kRelayStatsBytes, channel.layout};
  }
  SharedTile kept(int i) const {
    const Channel& channel = plan_.channels[kKeptMaps + i];
    return {lds_, channel.offset, channel.layout};
  }

  void copy_rows(const BackwardJob& work, size_t map, RowRange rows, const SharedTile& to,
                 Value full) const {
    const Channel& channel = plan_.channels[map];
    rows.map = a_.map(map);
    start_copy({third_, {}, full}, channel,
               window_of(a_, work.job.sequence, rows, third_, channel.copy), to);
  }

  // Each wave makes a part of a step's copies, which holds the group up the least.
  void copy_step(const BackwardJob& work, Value step, Value stage) const {
    const Value full = barrier(stage);
    b_.when(equal(b_.op(Opcode::LaneId), 0) & (step < work.steps), [&] {
      const Passing at = work.at(step);
      const auto by = [&](int wave, const std::function<void()>& start) {
        b_.when(equal(wave_, wave), start);
      };
      const int size = plan_.stage_bytes + plan_.statistics * kRelayStatsBytes;
      by(3, [&] { b_.op(Opcode::MbarrierExpect, {full, b_.integer(size)}); });
      for (const int i : {0, 1})
        by(i, [&] {
          copy_rows(work, kPassingMaps + i, work.passing_rows(i, at), passing(i, stage), full);
        });
      for (int i = 0; i < plan_.statistics; ++i)
        by(2 + i % 2, [&] {
          const Statistic which = i < 2 ? static_cast<Statistic>(i) : Statistic::Factor;
          start_copy({third_, {}, full}, plan_.channels[kStatsMap],
                     work.statistics(which, at, a_.map(kStatsMap)), statistics(i, stage));
        });
    });
  }

  // The last job's last step may still be in its stage.
  void start_copies(const BackwardJob& work) const {
    b_.when(equal(team_.thread(), kRelayThreads - 1), [&] {
      const Value full = barrier(b_.integer(stages_));
      b_.op(Opcode::MbarrierExpect,
            {full, b_.integer(plan_.exchanges - plan_.channels[kKeptMaps].offset)});
      for (const int i : {0, 1}) copy_rows(work, kKeptMaps + i, work.kept_rows(i), kept(i), full);
    });
    b_.loop(b_.integer(0), b_.integer(stages_ - 1), b_.integer(1), {},
            [&](Value step) { copy_step(work, step, stage_after(step)); });
  }

  void copy_and_add(const BackwardJob& work) {
    start_copies(work);
    const Value zero = b_.integer(0), one = b_.integer(1);
    const int dim = spec_.dims[0];
    const auto layouts = [&](int first) {
      return dq_product(spec_, team_.target(),
                        std::min(spec_.multiplied(dim) - first, kRelayColumns));
    };
    const auto read_factors = [&] {
      if (!spec_.config.ordered) return Tile();
      b_.op(Opcode::MbarrierWait, {barrier(stage_), parity_});
      return load(third_, statistics(2, stage_), layouts(0).c().collapsed(1).transposed())
          .transposed();
    };
    b_.loop(zero, work.steps, one, positions(), [&](Value step) {
      const Passing at = work.at(step);
      const Tile factors = read_factors();
      b_.op(Opcode::SyncNamed, {stage_ + kFirstExchangeBarrier}, {kRelayThreads});
      copy_step(work, step + (stages_ - 1), last_stage());
      for (int first = 0; first < dim; first += kRelayColumns) {
        const Mma product(third_, layouts(first));
        SharedTile keys = anew(kept(0), step);
        keys.offset += first / kRelayColumns * keys.layout.panel_bytes();
        const Tile dq = product.result(product(transposed(exchange(stage_)), transposed(keys)));
        b_.when(work.has_queries(at), [&] {
          add_to_sums(third_, spec_, a_, work.job.sequence, at, dq, factors, b_.integer(first),
                      std::min(dim - first, kRelayColumns));
        });
      }
      move_on();
    });
    b_.op(Opcode::SyncSome, {}, {kKeysFreeBarrier, kSumsThreads});
    b_.op(Opcode::ArriveNamed, {b_.integer(kExchangeFreeBarrier)}, {kRelayThreads});
  }

  void differentiate(const BackwardJob& work) {
    const std::array scores = {Mma(team_, plan_.scores[0]), Mma(team_, plan_.scores[1])};
    const std::array gradients = {Mma(team_, plan_.gradients[0]), Mma(team_, plan_.gradients[1])};
    const Layout& layout = scores[0].c();
    StepWeights vector(team_, spec_, a_, work, layout);
    DsWatch watch(spec_, a_);
    std::array sums = {gradients[0].zeros(), gradients[1].zeros()};
    std::array<Tile, 2> held;

    b_.op(Opcode::MbarrierWait, {barrier(b_.integer(stages_)), job_parity_});
    for (const int i : {0, 1}) work.clear_padding(kept(i), work.job.first_row);
    for (int i = 0; spec_.config.hold && i < 2; ++i)
      held.at(i) = load(team_, kept(i), scores.at(i).a_in_registers());
    const Carried carried = positions() + sums[0].carried() + sums[1].carried() + watch.carried();
    b_.loop(b_.integer(0), work.steps, b_.integer(1), carried, [&](Value step) {
      const auto statistic = [&](int i) {
        return load(team_, statistics(i, stage_), layout.collapsed(0));
      };
      const auto left = [&](int i) {
        return spec_.config.hold ? Operand(held.at(i)) : anew(kept(i), step);
      };
      b_.op(Opcode::MbarrierWait, {barrier(stage_), parity_});
      const bool presets = StepWeights::presets(spec_);
      Tile dp = presets ? vector.preset(statistic(1)) : Tile();
      begin_turn();
      const Tile s = scores[0](left(0), passing(0, stage_));
      dp = presets ? scores[1](left(1), passing(1, stage_), dp)
                   : scores[1](left(1), passing(1, stage_));
      end_turn();
      vector.start(work.at(step));
      vector.weigh(scores[0].result(s, 1), [&] { return statistic(0); });
      const Tile deltas = presets ? Tile() : statistic(1);
      std::array weights = {vector.ds(scores[1].result(dp), presets ? nullptr : &deltas),
                            vector.kept()};
      for (const int i : {0, 1})
        weights.at(i) =
            as_operand(team_, weights.at(i), spec_.dtype(), gradients.at(i).a_in_registers());
      watch.see(weights[0]);

      for (const int i : {1, 0})
        sums.at(i) = gradients.at(i)(weights.at(i), transposed(passing(i, stage_)), sums.at(i));
      store(team_, exchange(stage_), weights[0]);
      b_.op(Opcode::FenceAsync);
      b_.op(Opcode::ArriveNamed, {stage_ + kFirstExchangeBarrier}, {kRelayThreads});
      for (const int i : {0, 1}) sums.at(i) = gradients.at(i).result(sums.at(i));
      move_on();
    });

    watch.give_notices(work, sums[0]);
    // The results leave through a buffer for ds, once no product reads it.
    b_.op(Opcode::SyncSome, {}, {kExchangeFreeBarrier, kRelayThreads});
    const Value spare = exchange(b_.integer(0)).start();
    for (const int i : {0, 1}) work.write(RowWriter(team_, spare), i, sums.at(i));
    b_.op(ir::opcode("sync_wave"));
  }

  Builder& b_;
  const Spec& spec_;
  const RelayPlan& plan_;
  int stages_;
  Team team_, third_;
  Value group_, wave_, lds_;
  Value stage_, parity_, job_parity_;
  Arguments a_;  // last, so that the barriers are set up while the kernel before this one runs
};

}  // namespace

Pass relay_pass(const Spec& spec, const Target& target) {
  return {Side::Keys, 1, kRelayThreads, RelayPlan(spec, target).maps};
}

void build_relay(Builder& b, const Spec& spec) {
  const RelayPlan plan(spec, *b.target());
  RelayKernel(b, spec, plan).build();
}

}  // namespace rocke::attention
