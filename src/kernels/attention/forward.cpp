// out = softmax(q k') v. A workgroup keeps a tile of queries, and the keys pass by in steps.
//
//                      k', a step        v, a step
//            q          tile[1]
//          +----+     +--------+        +--------+
//   wave 0 |    |     |        |        |        |    Each wave, or each four under wgmma, has
//          +----+ ->  | scores |   ->   |  out   |    whole rows. So the softmax needs no other
//   wave 1 |    |     |        |        |        |    wave, and the weights stay in its registers.
//          +----+     +--------+        +--------+
//
// q comes once, and k and v each have a ring of the pipeline, which decides whether these waves or
// extra ones copy. The loop is skewed: a turn multiplies q by this step's keys, and the last step's
// weights by their values. The softmax between two turns then overlaps the second product, or other
// waves' turns:
//
//   q k0'  softmax 0  |  q k1', p0 v0  softmax 1  |  q k2', p1 v1  softmax 2  |  p2 v2  write
//
// A short job spends much of its time at its two ends. So a persistent workgroup's next q is on its
// way before the last softmax, and TMA writes the output while the next job begins.
//
// Dropout zeroes weights after they have been added to their rows' sums. Its scale is in v_factor.
//
// Under batch invariance the softmax starts afresh at each segment of keys, and the segment before
// is folded into a second set of sums, just as the merge would fold it.
#include <algorithm>
#include <utility>

#include "kernels/attention/balance.h"
#include "kernels/attention/bias_ring.h"
#include "kernels/attention/dropout.h"
#include "kernels/attention/families.h"
#include "kernels/attention/results.h"
#include "kernels/attention/token_scales.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

// The rings, in the order in which they are first filled.
enum : uint8_t { kKeys, kQueries, kValues, kBias, kRings };
constexpr std::array kForwardRoles = {Role::K, Role::Q, Role::V, Role::Bias};

Spec checked(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Q, Role::K, Role::V, Role::Out});
  if (spec.has(Role::Parts) != spec.has(Role::PartLse) ||
      spec.has(Role::Lists) != spec.has(Role::Blocks))
    fail("parts go with part_lse, and lists with block_mask.");
  if (spec.has(Role::Blocks) &&
      (spec.config.pack || spec.has(Role::Parts) || spec.has(Role::StartsQ)))
    fail("a block mask needs a dense batch, pack=no and splits=1.");
  if (spec.has(Role::Seen) && !spec.has(Role::Table)) fail("seen goes with block_table.");
  if (spec.config.fused || spec.config.separate || spec.config.together || spec.config.woven ||
      spec.config.ordered)
    fail("ordered, fused, separate, together and woven are settings of the backward pass.");
  if (spec.has(Role::KeyRanges) &&
      (spec.has(Role::StartsQ) ||
       (spec.config.pipeline.engine == CopyEngine::Tma && !spec.specialized())))
    fail("key_ranges needs a dense batch, and with copy=tma the specialized schedule.");
  if (spec.bias_by_key && (!spec.has(Role::Bias) || spec.has(Role::StartsQ)))
    fail("bias_by_key needs a bias and a dense batch.");
  if (spec.config.slices > 0) fail("slices is a setting of the decode kernel.");
  if (spec.invariant && (spec.config.speculate || kSegment % spec.config.tile[1] != 0))
    fail("batch invariance needs speculate=no, and steps that divide {} keys.", kSegment);
  if (spec.config.tma_store &&
      (!spec.specialized() || spec.config.pipeline.engine != CopyEngine::Tma ||
       spec.has(Role::Parts) || spec.tensors[Role::Out].memory.width < 8))
    fail(
        "tma_store needs the specialized schedule, copy=tma, splits=1, and the rows of out in "
        "aligned pieces of 8 elements.");
  return spec;
}

// That a workgroup may take. NVIDIA keeps 1 KiB for each one more on a compute unit.
int lds_share(const Config& config, const Target& target) {
  return (target.lds_bytes + 1024) / resident_workgroups(config) - 1024;
}

// A persistent workgroup loads the next job's queries during this one. If they stay in LDS and
// there is room for a second tile, they start a whole job ahead, and else after the last scores.
Stream query_stream(const Spec& spec, const Target& target, const MmaLayouts& scores) {
  const Config& config = spec.config;
  Stream stream = kept_stream(spec, Role::Q, scores, spec.dims[0]);
  const int stages = config.pipeline.stages;
  const int depth = spec.padded(spec.dims[0]), columns = spec.part(spec.dims[1]);
  const int elements =
      config.tile[0] * (2 * depth + columns) + stages * config.tile[1] * (depth + columns);
  if (config.persistent && !config.hold && stages > 1 &&
      2 * elements + stages * bias_ring_bytes(spec) + folded_bytes(spec) + 1024 <=
          lds_share(config, target))
    stream.buffers = 2;
  return stream;
}

// Everything about the kernel that needs no builder.
struct ForwardPlan {
  ForwardPlan(const Spec& given, const Target& target)
      : spec(checked(given, target)),
        scores(score_product(spec, target, spec.dims[0])),
        output(weighted_product(spec, target, scores.c(),
                                std::min(spec.part(spec.dims[1]), spec.multiplied(spec.dims[1])))),
        pipeline(plan_pipeline(spec, target, streams(target))),
        pass{Side::Queries, spec.parts(spec.dims[1]), pipeline.block_size,
             mapped_tensors(pipeline, {kForwardRoles.begin(),
                                       kForwardRoles.begin() + pipeline.rings.size()})} {
    const bool mailbox = spec.config.balance == Balance::List && spec.config.persistent;
    const int beside = (mailbox ? 1024 : 0) + folded_bytes(spec);
    check_lds(
        (folded_bytes(spec) > 0 ? round_up(pipeline.lds_bytes, 1024) : pipeline.lds_bytes) + beside,
        target);
    if (!spec.config.tma_store) return;
    const int taken = round_up(pipeline.lds_bytes, 1024) + beside;
    const int panel = spec.config.tile[0] * kStagedColumns * bytes(spec.dtype());
    check_lds(taken + panel, target);
    staged_panels = std::clamp((lds_share(spec.config, target) - taken) / panel, 1,
                               spec.part(spec.dims[1]) / kStagedColumns);
    pass.maps.push_back({Role::Out, MappedWriter::kBox});
  }

  std::vector<Stream> streams(const Target& target) const {
    std::vector all = {passing_stream(spec, Role::K, scores, spec.dims[0]),
                       query_stream(spec, target, scores),
                       weighted_stream(spec, Role::V, output, Supply::Late)};
    if (spec.config.bias_ring) all.push_back(bias_stream(spec, scores.c(), Side::Queries));
    return all;
  }

  Spec spec;
  MmaLayouts scores, output;
  PipelinePlan pipeline;
  Pass pass;
  int staged_panels = 0;  // of the output, for TMA to store
};

class ForwardKernel {
 public:
  ForwardKernel(Builder& b, const ForwardPlan& plan)
      : b_(b),
        spec_(plan.spec),
        config_(plan.spec.config),
        team_(b, plan.scores.threads()),
        scores_(team_, plan.scores),
        output_(team_, plan.output),
        mailbox_(allocate_mailbox(b, config_)),
        pipe_(Pipeline::make(team_, plan.pipeline)),
        folded_(folded_bytes(spec_) > 0 ? b.allocate_lds(folded_bytes(spec_), 1024) : Value()),
        writer_(writer_for(plan)),
        a_(b, spec_, plan.pass.maps) {}

  void build() {
    pipe_->run(
        [&] {
          for_each_job(
              a_, config_, Side::Queries, spec_.parts(spec_.dims[1]), pipe_->carried(),
              [&](const Job& job) { in_a_row() ? run_apart(job) : run(job); }, mailbox_);
        },
        [&] {
          if (config_.tma_store) std::get<MappedWriter>(writer_).drain();
        });
  }

 private:
  using Writers = std::variant<RowWriter, MappedWriter>;

  Writers writer_for(const ForwardPlan& plan) const {
    if (config_.tma_store) return MappedWriter(team_, spec_, plan.staged_panels);
    if (folded_) return RowWriter(team_, folded_);
    Spec whole = spec_;
    if (config_.balance != Balance::No) whole.tensors[Role::Parts] = {};
    return RowWriter(team_, whole);
  }

  struct Result {
    Tile out;  // in the type that is stored, if that is known
    OnlineSoftmax::Totals totals;
  };

  void run(const Job& job) {
    const Assignment work(spec_, a_, job);
    ahead_ = {};
    const auto source = [&](size_t ring) -> Loader {
      return [&, ring](Value step, const Team& team, const Layout& layout) {
        if (ring == kBias) return bias_tile(work, step).window(a_.map(ring), layout.shape());
        RowRange rows =
            ring == kQueries ? work.queries : work.keys(ring == kKeys ? Role::K : Role::V, step);
        if (ring == kValues) rows.column = first_column(job);
        rows.map = a_.map(ring);
        return window_of(a_, job.sequence, rows, team, layout, &ahead_.at(ring));
      };
    };
    // Under ping-pong, stores within the feed would keep the late half at its last barrier.
    std::optional<Result> result;
    std::vector<Loader> sources;
    for (size_t ring = 0; ring < pipe_->plan().rings.size(); ++ring)
      sources.push_back(source(ring));
    pipe_->feed(work.steps.count, sources, [&] { result = attend(work); });
    if (!result) return;  // these waves only copy
    write_rows(team_, work, result->out, first_column(job),
               [&](const RowRange& rows, const Tile& out) { write_output(job, rows, out); });
    write_lse(team_, work, result->totals, scores_.c());
  }

  // Whether the waves that multiply also copy, and have several jobs.
  bool in_a_row() const {
    return !spec_.specialized() &&
           (config_.balance == Balance::Shares || config_.balance == Balance::Whole);
  }

  // Neither the LDS nor the threads' addresses last from one job to the next.
  void run_apart(const Job& job) {
    const Team outside = std::exchange(team_, team_.anew());
    run(job);
    team_ = outside;
    team_.sync();
  }

  BiasTile bias_tile(const Assignment& work, Value step) const {
    return {a_, work.job.sequence, work.job.head, work.job.first_row, work.steps.at(step).first};
  }

  Value first_column(const Job& job) const {
    return spec_.parts(spec_.dims[1]) == 1 ? Value() : job.part * spec_.part(spec_.dims[1]);
  }

  Result attend(const Assignment& work) {
    Pipeline& pipe = *pipe_;
    Masks masks(team_, work);
    const DType narrow_type = output_.atom().input;
    OnlineSoftmax softmax(team_, scores_.c(), masks.logits().unit(), narrow_type, config_.speculate,
                          spec_.invariant);
    if (spec_.invariant) softmax.start();
    // The keys of a block mask are never split.
    std::optional<FoldedRows> folded;
    if (spec_.invariant && !a_[Role::Lists])
      folded.emplace(team_, scores_.c(), output_.c(), folded_);
    TokenScales scales(team_, work, scores_.c(), output_);
    scales.fetch(b_.integer(0));
    std::optional<Dropout> dropout;
    if (spec_.dropout) dropout.emplace(team_, a_, work.job.sequence);
    Operand queries = pipe.acquire(kQueries)[0];
    masks.prepare(queries);
    if (config_.hold) {
      queries = load(team_, std::get<SharedTile>(queries), scores_.a_in_registers());
      pipe.release(kQueries);
    }
    const bool early =
        config_.persistent && !config_.hold && pipe.plan().rings[kQueries].buffers == 1;
    const bool rescales_late = scores_.atom().asynchronous || folded;
    Tile out = output_.zeros();
    Tile weights;

    // The wait for the keys is kept out of the turn, which other waves wait for.
    const auto begin_with_scores = [&](Value step) {
      masks.fetch(step);
      const Operand keys = pipe.acquire(kKeys)[0];
      pipe.begin_turn();
      return scores_(queries, keys);
    };
    const auto add_values = [&] {
      out = output_(weights, transposed(std::get<SharedTile>(pipe.acquire(kValues)[0])), out);
    };
    // These need no score, so they go on while those are multiplied.
    KeepMask keep;
    Tile bias;
    const auto meanwhile = [&](Value step) {
      if (config_.bias_ring)
        bias =
            bias_tile(work, step).read(team_, pipe.acquire(kBias)[0], scores_.c(), Side::Queries);
      if (dropout)
        keep = dropout->mask(scores_.c(), Side::Queries, work.job.head, work.job.first_row,
                             work.steps.at(step).first);
    };
    const auto weigh = [&](const Tile& scores, Value step, Tile* sums) {
      pipe.release(kKeys);
      if (early)
        b_.branch(equal(step, work.steps.count - 1), pipe.carried(),
                  [&] { pipe.release(kQueries); });
      scales.fetch(step, 1);
      Value factor;
      const Tile logits = masks.apply(scales.of_keys(scores), step, {}, &factor, bias);
      if (config_.bias_ring) pipe.release(kBias);
      const Tile wide = softmax.add(logits, sums, factor);
      return dropout ? keep.apply(wide) : wide;
    };
    const auto narrow = [&](const Tile& wide) {
      weights =
          as_operand(team_, scales.of_values(wide, out), narrow_type, output_.a_in_registers());
    };
    const auto fold = [&](const OnlineSoftmax& ended) {
      const OnlineSoftmax::Totals totals = ended.finish(nullptr, true);
      const Tile part = normalized(work, totals.factor, scales.finish(out));
      folded->fetch();
      folded->add(totals.top, totals.rest, &part);
    };

    // From here each turn asks for the next step of both, if these waves make the copies.
    for (Lookahead& each : ahead_) each.keys = config_.tile[1];
    const Tile first_scores = begin_with_scores(b_.integer(0));
    pipe.end_turn();
    meanwhile(b_.integer(0));
    narrow(weigh(scores_.result(first_scores), b_.integer(0), nullptr));

    const Carried sums =
        out.carried() + scales.carried() + (folded ? folded->carried() : Carried());
    const Carried carried = pipe.carried() + softmax.carried() + sums + weights.carried() +
                            Carried{&ahead_[kKeys].entries, &ahead_[kValues].entries};
    b_.loop(b_.integer(1), work.steps.count, b_.integer(1), carried, [&](Value step) {
      const Tile scores = begin_with_scores(step);
      add_values();
      if (!splits(scores_.atom()))
        pipe.spread_reads({{&scores_, kKeys, kQueries}, {&output_, kValues}});
      pipe.end_turn();
      meanwhile(step);
      const OnlineSoftmax before = softmax;
      const Value afresh = folded ? equal(work.steps.at(step).first % kSegment, 0) : Value();
      if (folded) softmax.restart(afresh);
      const Tile wide = weigh(scores_.result(scores, 1), step, rescales_late ? nullptr : &out);
      out = output_.result(out);
      pipe.release(kValues);
      if (folded)
        b_.branch(seldom(afresh), sums, [&] {
          fold(before);
          folded->put_away();
          out = output_.zeros();
        });
      if (rescales_late) softmax.rescale(out, afresh);
      narrow(wide);
    });
    if (!config_.hold && !early) pipe.release(kQueries);

    if (a_[Role::KeyRanges] && a_.map(kValues)) clear_padding(work);
    pipe.begin_turn();
    add_values();
    pipe.end_turn();
    OnlineSoftmax::Totals totals;
    if (!folded) totals = totals_of(team_, work, softmax, scores_.c());
    out = output_.result(out);
    pipe.release(kValues);
    if (folded) {
      fold(softmax);
      if (a_[Role::Sinks]) {
        const Tile sinks = sinks_of(team_, work, scores_.c());
        folded->add(sinks, Tile::filled(sinks.layout(), b_.real(0), 1), nullptr);
      }
      totals = folded->totals();
    }
    out = folded ? folded->output() : normalized(work, totals.factor, scales.finish(out));
    if (!a_[Role::Parts]) out = convert(out.rearranged(out.layout(), 2), spec_.dtype());
    return {out, totals};
  }

  // A weight of zero would not cancel a NaN. Only a job's last step can reach past its range.
  void clear_padding(const Assignment& work) {
    const Span& keys = work.job.sequence.keys;
    const Value held = max(keys.length - work.steps.at(work.steps.count - 1).first, 0);
    b_.when((held < config_.tile[1]) & (keys.cut_after > 0),
            [&] { clear_rows(team_, std::get<SharedTile>(pipe_->acquire(kValues)[0]), held); });
  }

  void write_output(const Job& job, RowRange rows, const Tile& out) const {
    if (config_.tma_store) {
      rows.map = a_.map(pipe_->plan().rings.size());
      return std::get<MappedWriter>(writer_).write(job.sequence, rows, out);
    }
    if (config_.atom != 32) return std::get<RowWriter>(writer_).write(a_, job.sequence, rows, out);
    // The pipeline's LDS is free once all copies have ended.
    team_.sync();
    b_.release_lds(0);
    write_in_lines(team_, a_, job.sequence, rows, out);
  }

  Builder& b_;
  const Spec& spec_;
  const Config& config_;
  Team team_;
  Mma scores_, output_;
  Value mailbox_;
  std::unique_ptr<Pipeline> pipe_;
  Value folded_;
  Writers writer_;
  std::array<Lookahead, kRings> ahead_;
  Arguments a_;  // last, so that the barriers are set up while the kernel before this one runs
};

}  // namespace

Pass forward_pass(const Spec& spec, const Target& target) { return ForwardPlan(spec, target).pass; }

ir::KernelDef build_forward(const Spec& spec, const Target& target) {
  const ForwardPlan plan(spec, target);
  Builder b(kernel_name("attention", spec), &target);
  b.definition().block_size = plan.pipeline.block_size;
  b.definition().min_waves = spec.config.min_waves;
  ForwardKernel(b, plan).build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
