// The backward kernel for any target and any logits.
//
//   the pass over queries keeps q and dout       the pass over keys keeps k and v
//
//            k, v of a step                              q, dout of a step
//           +--------+      +------+                    +--------+      +------+------+
//   wave 0  | p, ds  |  ->  |  dq  |            wave 0  | p', ds'|  ->  |  dk  |  dv  |
//   wave 1  |        |      |      |            wave 1  |        |      |      |      |
//           +--------+      +------+                    +--------+      +------+------+
//
// Each wave, or each four under wgmma, has whole rows. Every tensor has a ring of the pipeline,
// which decides whether these waves or extra ones copy. A step is one turn: the two products for
// the scores and dout v', then p and ds, then the gradients' products.
//
// A launch may hold several sweeps. Each then has a pipeline of its own, in the same LDS.
#include "kernels/attention/backward_fused.h"
#include "kernels/attention/backward_weights.h"
#include "kernels/attention/bias_ring.h"
#include "kernels/attention/softmax.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

// Everything about a sweep that needs no builder.
struct SweepPlan {
  SweepPlan(const Spec& spec, const Target& target, const Sweep& sweep);

  using Rings = std::array<std::optional<size_t>, 2>;

  Sweep sweep;
  std::array<std::optional<MmaLayouts>, 2> scores, gradients;
  Rings passing, kept, stats;
  // The passing tiles as the `b` of the gradients' products. wgmma reads the same buffers.
  Rings weighted;
  std::optional<size_t> factors;  // of integer sums, a step late as dq is
  std::optional<size_t> bias;
  std::vector<Role> roles;  // by ring
  std::optional<PipelinePlan> pipeline;
};

class SweepKernel {
 public:
  // `first_map` counts the tensor maps of the sweeps before this one.
  SweepKernel(const Arguments& a, const Spec& spec, const SweepPlan& plan, size_t first_map)
      : b_(*a.batch.builder),
        a_(a),
        spec_(spec),
        plan_(plan),
        first_map_(first_map),
        keys_(plan.sweep.side == Side::Keys),
        team_(b_, spec.threads(*b_.target())),
        pipe_(Pipeline::make(team_, plan.pipeline.value())) {
    for (const int i : {0, 1}) {
      if (plan.scores[i]) scores_[i].emplace(team_, plan.scores[i].value(), true);
      if (plan.gradients[i]) gradients_[i].emplace(team_, plan.gradients[i].value(), true);
    }
    if (spec.config.fused) dq_.emplace(team_, spec, a);
    if (!stages_in_kept_tile()) writer_.emplace(team_, spec);
  }

  void take(const Job& job) {
    pipe_->run([&] { run(job); });
  }

  void take_own_jobs() {
    pipe_->run([&] {
      if (dq_) dq_->reset();
      for_each_own_job(a_, spec_, plan_.sweep, carried(), [&](const Job& job) { run(job); });
    });
  }

 private:
  // A workgroup with one job has no more use for it.
  bool stages_in_kept_tile() const { return spec_.specialized() && !spec_.config.persistent; }
  Carried carried() { return dq_ ? pipe_->carried() + dq_->carried() : pipe_->carried(); }

  void run(const Job& job) {
    const BackwardJob work(team_, spec_, a_, plan_.sweep, job);
    std::vector<Loader> sources;
    for (size_t ring = 0; ring < plan_.roles.size(); ++ring)
      sources.emplace_back([&, ring](Value step, const Team& team, const Layout& layout) {
        return window(work, ring, work.at(step), team, layout);
      });
    pipe_->feed(work.steps, sources, [&] { differentiate(work); });
  }

  Window window(const BackwardJob& work, size_t ring, const Passing& at, const Team& team,
                const Layout& layout) const {
    const Sequence& sequence = work.job.sequence;
    const Role role = plan_.roles[ring];
    const Value map = a_.map(first_map_ + ring);
    if (role == Role::Stats)
      return work.statistics(ring == plan_.stats[0]   ? Statistic::Offset
                             : ring == plan_.stats[1] ? Statistic::Delta
                                                      : Statistic::Factor,
                             at, map);
    if (role == Role::Bias) return bias_tile(work, at).window(map, layout.shape());
    const int i = role == Role::Q || role == Role::K ? 0 : 1;
    RowRange rows = ring == plan_.kept[i] ? work.kept_rows(i) : work.passing_rows(i, at);
    rows.map = map;
    if (ring != plan_.kept[i] && ring != plan_.passing[i]) rows.column = work.first_column(i);
    return window_of(a_, sequence, rows, team, layout);
  }

  BiasTile bias_tile(const BackwardJob& work, const Passing& at) const {
    const Value own = work.job.first_row;
    return {a_, work.job.sequence, at.head, keys_ ? at.position : own, keys_ ? own : at.position};
  }

  SharedTile acquire(std::optional<size_t> ring) {
    return std::get<SharedTile>(pipe_->acquire(ring.value())[0]);
  }
  void release(std::optional<size_t> ring) {
    if (ring) pipe_->release(*ring);
  }

  Operand kept_at(const Operand& kept, Value step) const {
    return spec_.specialized() ? anew(std::get<SharedTile>(kept), step) : kept;
  }

  // What lasts through a job's steps.
  struct State {
    StepWeights vector;
    DsWatch watch;
    std::array<Operand, 2> kept = {};
    std::array<Tile, 2> stats = {};  // of kept queries
    std::array<Tile, 2> sums = {};
    std::optional<RowScales> scales = {};
  };

  void differentiate(const BackwardJob& work) {
    const Layout& layout = scores_[0]->c();
    // These reads start before anything waits for one.
    std::array<Tile, 2> own_stats;
    if (!keys_)
      own_stats = {work.of_rows(Statistic::Offset, layout), work.of_rows(Statistic::Delta, layout)};
    State s{.vector = StepWeights(team_, spec_, a_, work, layout),
            .watch = DsWatch(spec_, a_),
            .stats = own_stats};
    Carried changed = carried() + s.watch.carried();
    for (const int i : {0, 1}) {
      if (plan_.kept[i]) s.kept[i] = pipe_->acquire(*plan_.kept[i])[0];
      if (plan_.kept[i] && keys_ && spec_.specialized())
        work.clear_padding(std::get<SharedTile>(s.kept[i]), work.job.first_row);
      if (gradients_[i]) changed = changed + (s.sums[i] = gradients_[i]->zeros()).carried();
    }
    if (half() && !dq_ && gradients_[0])
      changed = changed + s.scales.emplace(team_, layout).carried();

    b_.loop(b_.integer(0), work.steps, b_.integer(1), changed,
            [&](Value step) { take_step(work, step, s); });
    release(plan_.kept[1]);
    if (dq_) {
      const Passing last = work.at(work.steps - 1);
      dq_->meet();
      b_.when(dq_->is_due(work, last),
              [&] { dq_->add(work, last, start_dq(s, work.steps), 0, factors()); });
      release_factors();
    }
    release(plan_.kept[0]);
    if (s.scales) s.sums[0] = s.scales->undo(s.sums[0]);
    s.watch.give_notices(work, s.sums[0]);
    // The other group's dq may still read k.
    if (stages_in_kept_tile())
      writer_.emplace(team_, std::get<SharedTile>(s.kept[plan_.kept[1] ? 1 : 0]).start());
    for (const int i : {0, 1})
      if (gradients_[i]) work.write(*writer_, i, s.sums[i]);
  }

  std::optional<SharedTile> factors() {
    return plan_.factors ? std::optional(acquire(plan_.factors)) : std::nullopt;
  }
  // A group that had no use for them waits for them too.
  void release_factors() {
    factors();
    release(plan_.factors);
  }

  Tile start_dq(const State& s, Value step) const {
    return dq_->start(anew(std::get<SharedTile>(s.kept[0]), step));
  }

  void take_step(const BackwardJob& work, Value step, State& s) {
    const Passing at = work.at(step);
    const Layout& layout = scores_[0]->c();
    const auto statistic = [&](int i) {
      return keys_ ? load(team_, acquire(plan_.stats[i]), layout.collapsed(0)) : s.stats[i];
    };
    const auto acquire_rows = [&](std::optional<size_t> ring) {
      const SharedTile rows = acquire(ring);
      if (!keys_) work.clear_padding(rows, at.position);
      return rows;
    };
    pipe_->begin_turn();
    std::array<SharedTile, 2> passing;
    std::array<Tile, 2> products;
    const bool preset = gradients_[0] && StepWeights::presets(spec_);
    if (preset) products[1] = s.vector.preset(statistic(1));
    const bool clears = !keys_ && a_[Role::KeyRanges] && spec_.specialized();
    for (int i = 0; clears && i < 2; ++i) passing[i] = acquire_rows(plan_.passing[i]);
    for (int i = 0; i < plan_.sweep.score_products(); ++i) {
      if (!clears) passing[i] = acquire(plan_.passing[i]);
      const Operand kept = kept_at(s.kept[i], step);
      products[i] = i == 1 && preset ? (*scores_[1])(kept, passing[1], products[1])
                                     : (*scores_[i])(kept, passing[i]);
    }
    const auto result = [&](int i) {
      const Tile product = scores_[i]->result(products[i], plan_.sweep.score_products() - 1 - i);
      if (plan_.passing[i] != plan_.weighted[i]) release(plan_.passing[i]);
      return product;
    };
    s.vector.start(at);
    const Tile bias =
        plan_.bias ? bias_tile(work, at).read(team_, acquire(plan_.bias), layout, plan_.sweep.side)
                   : Tile();
    s.vector.weigh(result(0), [&] { return statistic(0); }, bias);
    release(plan_.bias);
    std::array<Tile, 2> weights;
    if (gradients_[1]) weights[1] = s.vector.kept();
    if (gradients_[0]) {
      Tile& ds = weights[0];
      ds = result(1);
      const Tile deltas = preset ? Tile() : statistic(1);
      ds = s.vector.ds(ds, preset ? nullptr : &deltas);
      if (s.scales) ds = s.scales->apply(ds, *gradients_[0], s.sums[0]);
    }
    for (const int i : {0, 1})
      if (gradients_[i])
        weights[i] = as_operand(team_, weights[i], spec_.dtype(), gradients_[i]->a_in_registers());

    s.watch.see(weights[0]);
    const auto accumulate = [&](const std::function<void()>& meanwhile) {
      for (const int i : {1, 0}) {
        if (!gradients_[i]) continue;
        const SharedTile b =
            plan_.weighted[i] == plan_.passing[i] ? passing[i] : acquire_rows(plan_.weighted[i]);
        s.sums[i] = (*gradients_[i])(weights[i], transposed(b), s.sums[i]);
      }
      if (meanwhile) meanwhile();
      for (const int i : {0, 1})
        if (gradients_[i]) s.sums[i] = gradients_[i]->result(s.sums[i]);
    };
    if (dq_) {
      const Passing last = work.at(max(step - 1, 0));
      b_.when(step > 0, [&] { dq_->meet(); });
      // Starting a product can hold a wave up, and the other group waits for this.
      dq_->hand_over(weights[0]);
      b_.branch((step > 0) & dq_->is_due(work, last), s.sums[0].carried() + s.sums[1].carried(),
                [&] {
                  const Tile dq = start_dq(s, step);
                  accumulate([&] { dq_->add(work, last, dq, 2, factors()); });
                },
                [&] { accumulate({}); });
      if (plan_.factors) b_.branch(step > 0, pipe_->carried(), [&] { release_factors(); });
      dq_->end_step();
    } else {
      accumulate({});
    }
    pipe_->end_turn();
    for (const int i : {0, 1}) {
      release(plan_.weighted[i]);
      release(plan_.stats[i]);
    }
  }

  bool half() const { return spec_.dtype() == DType::F16; }

  Builder& b_;
  const Arguments& a_;
  const Spec& spec_;
  const SweepPlan& plan_;
  size_t first_map_;
  bool keys_;
  Team team_;
  std::unique_ptr<Pipeline> pipe_;
  std::array<std::optional<Mma>, 2> scores_, gradients_;
  std::optional<DqAdder> dq_;
  std::optional<RowWriter> writer_;
};

SweepPlan::SweepPlan(const Spec& spec, const Target& target, const Sweep& sweep) : sweep(sweep) {
  const Config& config = spec.config;
  std::vector<Stream> streams;
  const auto add = [&](Role role, Stream stream) {
    roles.push_back(role);
    streams.push_back(std::move(stream));
    return streams.size() - 1;
  };
  for (const int i : {0, 1}) {
    const int dim = spec.dims[i];
    const Role role = sweep.passing(i);
    if (i < sweep.score_products()) {
      const MmaLayouts& product = scores[i].emplace(score_product(spec, target, dim));
      passing[i] = add(role, passing_stream(spec, role, product, dim));
      if (sweep.side == Side::Keys)
        stats[i] = add(Role::Stats,
                       stream_of(spec, Role::Stats, {1, config.tile[1]}, {}, Supply::EachStep));
      kept[i] = add(sweep.kept(i), kept_stream(spec, sweep.kept(i), product, dim));
    }
    if (!sweep.sums[i]) continue;
    const MmaLayouts& product = gradients[i].emplace(weighted_product(
        spec, target, scores[0]->c(), std::min(spec.part(dim), spec.multiplied(dim))));
    weighted[i] = passing[i] && spec.specialized() && sweep.parts(spec) == 1
                      ? passing[i]
                      : add(role, weighted_stream(spec, role, product, Supply::EachStep));
  }
  if (config.bias_ring) bias = add(Role::Bias, bias_stream(spec, scores[0]->c(), sweep.side));

  if (config.ordered)
    factors = add(Role::Stats, stream_of(spec, Role::Stats, {1, config.tile[1]}, {}, Supply::Late));

  const int exchange = config.fused ? DqAdder::lds_bytes(spec) : 0;
  const auto lds = [&] {
    pipeline.emplace(plan_pipeline(spec, target, streams));
    return exchange > 0 ? round_up(pipeline->lds_bytes, 1024) + exchange : pipeline->lds_bytes;
  };
  // A tile that only dout v' reads is released early, so one buffer nearly does for it.
  if (lds() > target.lds_bytes && spec.specialized() && passing[1] && passing[1] != weighted[1])
    streams[*passing[1]].buffers = 1;
  if (bias && lds() > target.lds_bytes) streams[*bias].buffers = 1;
  // With a second buffer, the next job's kept tiles arrive during this one's last steps.
  const int staging = config.tile[0] * kStagedColumns * bytes(spec.dtype());
  for (const std::optional<size_t> ring : kept) {
    if (!config.persistent || !ring || config.pipeline.stages < 2) continue;
    streams[*ring].buffers = 2;
    if (round_up(lds(), 1024) + staging > target.lds_bytes / resident_workgroups(config))
      streams[*ring].buffers = 0;
  }
  check_lds(lds(), target);
}

std::vector<SweepPlan> plan_sweeps(const Spec& spec, const Target& target) {
  using enum Role;
  const Config& config = spec.config;
  check_spec(spec, target, {Q, K, V, Dout, Stats});
  for (const int dim : spec.dims) check_range("a head size", dim, 1, kMaxBackwardDim);
  if (config.pack || (config.pipeline.alternate && !relays(spec)) ||
      config.pipeline.schedule == Schedule::PingPong)
    fail("the backward pass takes none of pack, alternate and the ping-pong schedule.");
  if (spec.has(Table) || is_fp8(spec.tensors[K].dtype) || is_fp8(spec.tensors[V].dtype))
    fail("the backward pass takes no cache.");
  if (config.bias_ring && (config.woven || relays(spec)))
    fail("bias_ring goes with neither woven nor a fused pass of over 2 stages.");
  const std::vector<Sweep> sweeps = sweeps_of(spec);
  if (sweeps.empty()) fail("this kernel needs one of the tensors dq, dk and dv.");
  if (config.together != (sweeps.size() > 1))
    fail("together goes with the tensors of more than one pass, and they with it.");
  if (config.together && (config.persistent || config.woven || spec.has(StartsQ)))
    fail("together needs a dense batch, persistent=no and woven=no.");
  if (config.fused && (config.together || config.woven || !sweeps[0].sums[0] ||
                       !sweeps[0].sums[1] || !spec.has(DqSums) || sweeps[0].parts(spec) != 1))
    fail("the fused pass needs dk, dv, dq_sums and part=0, and is neither separate nor woven.");
  if (config.ordered && !config.fused) fail("ordered goes with fused=yes.");
  if (config.tma_store || (config.hold && !relays(spec)))
    fail(
        "the backward pass takes no tma_store, and hold only if fused, with copy=tma and over 2 "
        "stages.");
  if (spec.has(KeyRanges) &&
      (spec.has(StartsQ) || (config.pipeline.engine == CopyEngine::Tma && !spec.specialized())))
    fail("key_ranges needs a dense batch, and with copy=tma the specialized schedule.");
  for (const Sweep& sweep : sweeps)
    if (spec.has(Blocks)) check_spec(spec, target, {sweep.list()});
  std::vector<SweepPlan> plans;
  if (relays(spec)) return plans;
  if (config.woven) {
    check_woven(spec, target);
    return plans;
  }
  for (const Sweep& sweep : sweeps) plans.emplace_back(spec, target, sweep);
  return plans;
}

Pass pass_of(const Spec& spec, const Target& target, const std::vector<SweepPlan>& plans) {
  if (relays(spec)) return relay_pass(spec, target);
  const Sweep first = sweeps_of(spec)[0];
  Pass pass{first.side, first.parts(spec), spec.threads(target), {}};
  for (const SweepPlan& plan : plans) {
    pass.block_size = plan.pipeline->block_size;
    for (const Mapped& map : mapped_tensors(*plan.pipeline, plan.roles)) pass.maps.push_back(map);
  }
  return pass;
}

}  // namespace

Pass backward_pass(const Spec& spec, const Target& target) {
  return pass_of(spec, target, plan_sweeps(spec, target));
}

ir::KernelDef build_backward(const Spec& spec, const Target& target) {
  const std::vector<SweepPlan> plans = plan_sweeps(spec, target);
  const Pass pass = pass_of(spec, target, plans);
  std::string stem = "attention_";
  for (const Sweep& sweep : sweeps_of(spec)) {
    if (sweep.sums[0]) stem += sweep.side == Side::Keys ? "dk" : "dq";
    if (sweep.sums[1]) stem += "dv";
  }
  Builder b(kernel_name(stem, spec), &target);
  b.definition().block_size = pass.block_size;
  b.definition().min_waves = spec.config.min_waves;
  if (relays(spec)) {
    build_relay(b, spec);
    return std::move(b).finish();
  }
  const Arguments a(b, spec, pass.maps);
  const auto build = [&] {
    if (spec.config.woven) return build_woven(a, spec);
    if (plans.size() == 1) return SweepKernel(a, spec, plans[0], 0).take_own_jobs();
    size_t first_map = 0;
    for_each_sweep(a, spec, [&](size_t index, const Job& job) {
      const int mark = b.lds_mark();
      SweepKernel(a, spec, plans[index], first_map).take(job);
      b.release_lds(mark);
      first_map += plans[index].roles.size();
    });
  };
  spec.redo ? b.when(needs_redoing(a, spec), build) : build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
