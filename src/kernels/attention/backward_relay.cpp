// The fused backward kernel for wgmma and TMA. Two groups of waves keep 64 keys each, and hand
// their ds through LDS to a third. That one makes all copies, multiplies ds by the keys and adds
// the result to the sums of dq, so the first two never wait for memory:
//
//   groups 0, 1   | s0 dp0 | ds0 | dv0 dk0 | s1 dp1 | ds1 | dv1 dk1 | s2 dp2 | ds2 |
//   group 2                      | copy 2  dq0  add       | copy 3  dq1  add       |
//
// Narrow heads leave registers for a second set of weights. The gradients then lag a step behind,
// and run during the group's own vector work:
//
//   products      | s1  dp1  dv0  dk0 |      | s2  dp2  dv1  dk1 |
//   vector             | p1      ds1  | round     | p2      ds2  | round
//
// Either way, a group that hands over a step's ds is done with the step before. So that one barrier
// also frees a stage, and a stage's arrival shows that its buffer for ds is free.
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
// Named barriers. Each stage has one for its ds.
constexpr int kRelayTurnBarrier = 2, kKeysFreeBarrier = 4, kExchangeFreeBarrier = 5;

// The channels and their tensor maps.
enum : uint8_t { kPassingMaps = 0, kKeptMaps = 2, kStatsMap = 4 };

struct RelayPlan {
  RelayPlan(const Spec& spec, const Target& target) {
    const Config& config = spec.config;
    if (config.tile != kRelayTile || config.pipeline.cluster != 1 || !spec.specialized() ||
        std::ranges::max(spec.dims) > 128)
      fail(
          "the fused pass needs the specialized schedule, 128 keys, no cluster, and heads up to "
          "128.");
    check_range("stages", config.pipeline.stages, 3, kMostRelayStages);
    for (const int i : {0, 1}) {
      scores.push_back(score_product(spec, target, spec.dims.at(i)));
      gradients.push_back(
          weighted_product(spec, target, scores[0].c(), spec.multiplied(spec.dims.at(i))));
    }
    const auto add = [&](Role role, Shape shape, int& end) {
      Channel& channel =
          channels.emplace_back(plan_channel(target, kSumsThreads, config.pipeline,
                                             stream_of(spec, role, shape, {}, Supply::EachStep)));
      channel.offset = std::exchange(end, end + channel.layout.size_bytes());
      maps.push_back({role, tma_box(channel, 1)});
    };
    stage_bytes = exchange.size_bytes();
    add(Role::Q, {kRelayTile[1], spec.padded(spec.dims[0])}, stage_bytes);
    add(Role::Dout, {kRelayTile[1], spec.padded(spec.dims[1])}, stage_bytes);
    end = first_kept = config.pipeline.stages * stage_bytes;
    add(Role::K, {kRelayTile[0], spec.padded(spec.dims[0])}, end);
    add(Role::V, {kRelayTile[0], spec.padded(spec.dims[1])}, end);
    add(Role::Stats, {1, kRelayTile[1]}, end);
    barriers = channels[kStatsMap].offset + config.pipeline.stages * 2 * kRelayStatsBytes;
    end = barriers + 128;
    exchange.dtype = spec.dtype();
    check_lds(end + DqSums::lds_bytes(spec, kRelayColumns), target);
  }

  std::vector<MmaLayouts> scores, gradients;
  SharedLayout exchange = SharedLayout::for_tma(kRelayTile, 1, DType::F16);
  std::vector<Channel> channels;
  std::vector<Mapped> maps;
  // In LDS: the stages, each with ds, q and dout; k and v; the statistics; the barriers.
  int stage_bytes = 0, first_kept = 0, barriers = 0, end = 0;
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
        lds_(with_barriers()),
        a_(b, spec, plan.maps) {}

  void build() {
    constexpr int adder = 72;
    b_.branch(
        group_ < 2, {},
        [&] {
          b_.op(Opcode::RegistersAcquire, {}, {(504 - adder) / 2});
          if (alternates()) b_.when(equal(group_, 1), [&] { end_turn(); });
          each_job([&](const BackwardJob& work) { differentiate(work); });
          if (alternates()) b_.when(equal(group_, 0), [&] { begin_turn(); });
        },
        [&] {
          b_.op(Opcode::RegistersRelease, {}, {adder});
          DqSums sums(third_, spec_, a_, kRelayColumns, 1);
          each_job([&](const BackwardJob& work) { copy_and_add(work, sums); });
          sums.drain();
        });
  }

 private:
  bool trial(int bit) const { return (spec_.config.trial & bit) != 0; }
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
      b_.op(Opcode::MbarrierInit, {full(team_.thread())}, {1});
      b_.op(Opcode::FenceAsync);
    });
    b_.op(Opcode::Sync);
    return lds_;
  }
  Value full(Value stage) const { return ir::advance(lds_, stage * 8 + plan_.barriers); }

  void each_job(const std::function<void(const BackwardJob&)>& take) {
    stage_ = parity_ = job_parity_ = b_.integer(0);
    const Sweep sweep{Side::Keys, {true, true}};
    for_each_own_job(a_, spec_, sweep, {&stage_, &parity_, &job_parity_}, [&](const Job& job) {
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

  SharedTile exchange(Value stage) const {
    return {ir::advance(lds_, stage * plan_.stage_bytes), 0, plan_.exchange};
  }
  SharedTile passing(int i, Value stage) const {
    const Channel& channel = plan_.channels[kPassingMaps + i];
    return {exchange(stage).base, channel.offset, channel.layout};
  }
  SharedTile statistics(int i, Value stage) const {
    const Channel& channel = plan_.channels[kStatsMap];
    return {ir::advance(lds_, stage * (2 * kRelayStatsBytes)),
            channel.offset + i * kRelayStatsBytes, channel.layout};
  }
  SharedTile kept(int i) const {
    const Channel& channel = plan_.channels[kKeptMaps + i];
    return {lds_, channel.offset, channel.layout};
  }

  void copy(size_t map, const Window& from, const SharedTile& to, Value barrier) const {
    start_copy({third_, {}, barrier}, plan_.channels[map], from, to);
  }
  void copy_rows(const BackwardJob& work, size_t map, RowRange rows, const SharedTile& to,
                 Value barrier) const {
    rows.map = a_.map(map);
    copy(map, window_of(a_, work.job.sequence, rows, third_, plan_.channels[map].copy), to,
         barrier);
  }

  void copy_step(const BackwardJob& work, Value step, Value stage) const {
    const Passing at = work.at(step);
    const int size = plan_.stage_bytes - plan_.exchange.size_bytes() + 2 * kRelayStatsBytes;
    b_.op(Opcode::MbarrierExpect, {full(stage), b_.integer(size)});
    for (const int i : {0, 1}) {
      copy_rows(work, kPassingMaps + i, work.passing_rows(i, at), passing(i, stage), full(stage));
      copy(kStatsMap, work.statistics(i, at, a_.map(kStatsMap)), statistics(i, stage), full(stage));
    }
  }

  // The last job's last step may still be in its stage.
  void copy_and_add(const BackwardJob& work, DqSums& sums) {
    const Value copies = equal(team_.thread(), team_.threads());
    const Value zero = b_.integer(0), one = b_.integer(1);
    b_.when(copies, [&] {
      const Value barrier = full(b_.integer(stages_));
      b_.op(Opcode::MbarrierExpect,
            {barrier, b_.integer(plan_.channels[kStatsMap].offset - plan_.first_kept)});
      for (const int i : {0, 1})
        copy_rows(work, kKeptMaps + i, work.kept_rows(i), kept(i), barrier);
      b_.loop(zero, min(work.steps, stages_ - 1), one, {},
              [&](Value step) { copy_step(work, step, stage_after(step)); });
    });
    b_.loop(zero, work.steps, one, {&stage_, &parity_}, [&](Value step) {
      const Passing at = work.at(step);
      const int dim = spec_.dims[0];
      const auto layouts = [&](int first) {
        return dq_product(spec_, team_.target(),
                          std::min(spec_.multiplied(dim) - first, kRelayColumns));
      };
      sums.aim(work.job.sequence, at, layouts(0).c());
      b_.op(Opcode::SyncNamed, {stage_ + kFirstExchangeBarrier}, {kRelayThreads});
      const Value ahead = step + (stages_ - 1);
      b_.when(copies & (ahead < work.steps), [&] { copy_step(work, ahead, last_stage()); });
      b_.when(work.has_queries(at), [&] {
        for (int first = 0; first < dim; first += kRelayColumns) {
          const Mma product(third_, layouts(first));
          SharedTile keys = anew(kept(0), step);
          keys.offset += first / kRelayColumns * keys.layout.panel_bytes();
          sums.add(product.result(product(transposed(exchange(stage_)), transposed(keys))),
                   b_.integer(first), std::min(dim - first, kRelayColumns));
        }
      });
      move_on();
    });
    b_.op(Opcode::SyncSome, {}, {kKeysFreeBarrier, kSumsThreads});
    b_.op(Opcode::ArriveNamed, {b_.integer(kExchangeFreeBarrier)}, {kRelayThreads});
  }

  void differentiate(const BackwardJob& work) {
    const std::array scores = {Mma(team_, plan_.scores[0]), Mma(team_, plan_.scores[1])};
    const std::array gradients = {Mma(team_, plan_.gradients[0]), Mma(team_, plan_.gradients[1])};
    const Layout& layout = scores[0].c();
    const bool lags = std::ranges::max(spec_.dims) <= 64 && !trial(1);
    StepWeights vector(team_, spec_, a_, work, layout);
    DsWatch watch(spec_, a_);
    std::array sums = {gradients[0].zeros(), gradients[1].zeros()};
    std::array<Tile, 2> weights, held;

    b_.op(Opcode::MbarrierWait, {full(b_.integer(stages_)), job_parity_});
    for (const int i : {0, 1}) work.clear_padding(kept(i), work.job.first_row);
    for (const int i : {0, 1})
      if (trial(32 << i)) held.at(i) = load(team_, kept(i), scores.at(i).a_in_registers());
    const auto start_gradients = [&](Value stage) {
      for (const int i : {1, 0})
        sums.at(i) = gradients.at(i)(weights.at(i), transposed(passing(i, stage)), sums.at(i));
    };
    const auto end_gradients = [&] {
      for (const int i : {0, 1}) sums.at(i) = gradients.at(i).result(sums.at(i));
    };
    const auto take_step = [&](Value step, bool with_last) {
      const auto statistic = [&](int i) {
        return load(team_, statistics(i, stage_), layout.collapsed(0));
      };
      const auto left = [&](int i) {
        return trial(32 << i) ? Operand(held.at(i)) : anew(kept(i), step);
      };
      b_.op(Opcode::MbarrierWait, {full(stage_), parity_});
      const bool presets = StepWeights::presets(spec_) && !trial(2);
      Tile dp = presets ? vector.preset(statistic(1)) : Tile();
      begin_turn();
      const Tile s = scores[0](left(0), passing(0, stage_));
      dp = presets ? scores[1](left(1), passing(1, stage_), dp)
                   : scores[1](left(1), passing(1, stage_));
      if (with_last) start_gradients(last_stage());
      end_turn();
      const int later = with_last ? 2 : 0;
      vector.start(work.at(step));
      const Tile early = trial(4) ? statistic(0) : Tile();
      vector.weigh(scores[0].result(s, later + 1), [&] { return trial(4) ? early : statistic(0); });
      const Tile deltas = presets ? Tile() : statistic(1);
      std::array wide = {vector.ds(scores[1].result(dp, later), presets ? nullptr : &deltas),
                         vector.kept()};
      if (with_last) {
        wide[0] = map(wide[0], [&](Value x) { return b_.op(Opcode::Opaque, {x}); });
        end_gradients();
      }
      for (const int i : {0, 1})
        weights.at(i) =
            as_operand(team_, wide.at(i), spec_.dtype(), gradients.at(i).a_in_registers());
      watch.see(weights[0]);
      if (!lags) start_gradients(stage_);
      store(team_, exchange(stage_), weights[0]);
      b_.op(Opcode::FenceAsync);
      b_.op(Opcode::ArriveNamed, {stage_ + kFirstExchangeBarrier}, {kRelayThreads});
      if (!lags) end_gradients();
      move_on();
    };

    Carried carried =
        Carried{&stage_, &parity_} + sums[0].carried() + sums[1].carried() + watch.carried();
    if (lags) {
      take_step(b_.integer(0), false);
      carried = carried + weights[0].carried() + weights[1].carried();
    }
    b_.loop(b_.integer(lags ? 1 : 0), work.steps, b_.integer(1), carried,
            [&](Value step) { take_step(step, lags); });
    if (lags) {
      start_gradients(last_stage());
      end_gradients();
    }
    watch.give_notices(work, sums[0]);
    b_.op(Opcode::SyncSome, {}, {kExchangeFreeBarrier, kRelayThreads});
    for (const int i : {0, 1}) work.write(RowWriter(team_, lds_), i, sums.at(i));
    b_.op(ir::opcode("sync_wave"));
  }

  Builder& b_;
  const Spec& spec_;
  const RelayPlan& plan_;
  int stages_;
  Team team_, third_;
  Value group_, lds_;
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
