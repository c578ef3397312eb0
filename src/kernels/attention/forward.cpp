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
#include <algorithm>
#include <limits>
#include <map>

#include "kernels/attention/families.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"
#include "kernels/attention/softmax.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// The rings, in the order in which they are first filled.
enum : uint8_t { kKeys, kQueries, kValues, kRings };

Spec checked(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Q, Role::K, Role::V, Role::Out});
  if (spec.has(Role::Parts) != spec.has(Role::PartLse) ||
      spec.has(Role::Lists) != spec.has(Role::Blocks))
    fail("parts go with part_lse, and lists with block_mask.");
  if (spec.has(Role::Blocks) &&
      (spec.config.pack || spec.has(Role::Parts) || spec.has(Role::StartsQ)))
    fail("a block mask needs a dense batch, pack=no and splits=1.");
  if (spec.has(Role::Seen) && !spec.has(Role::Table)) fail("seen goes with block_table.");
  if (spec.config.fused || spec.config.separate || spec.config.together || spec.config.woven)
    fail("fused, separate, together and woven are settings of the backward pass.");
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
      2 * elements + 1024 <= lds_share(config, target))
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
        pipeline(plan_pipeline(spec, target,
                               {passing_stream(spec, Role::K, scores, spec.dims[0]),
                                query_stream(spec, target, scores),
                                weighted_stream(spec, Role::V, output, Supply::Late)})),
        pass{Side::Queries, spec.parts(spec.dims[1]), pipeline.block_size,
             mapped_tensors(pipeline, {Role::K, Role::Q, Role::V})} {
    check_lds(pipeline.lds_bytes, target);
    if (!spec.config.tma_store) return;
    const int taken = round_up(pipeline.lds_bytes, 1024);
    const int panel = spec.config.tile[0] * kStagedColumns * bytes(spec.dtype());
    check_lds(taken + panel, target);
    staged_panels = std::clamp((lds_share(spec.config, target) - taken) / panel, 1,
                               spec.part(spec.dims[1]) / kStagedColumns);
    pass.maps.push_back({Role::Out, MappedWriter::kBox});
  }

  Spec spec;
  MmaLayouts scores, output;
  PipelinePlan pipeline;
  Pass pass;
  int staged_panels = 0;  // of the output, for TMA to store
};

// The keys that one job visits.
struct Steps {
  Value count;  // at least 1
  Value end;    // no key from here on is read
  // A step's first key, and whether a block mask hides part of it.
  std::function<std::pair<Value, Value>(Value step)> at;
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
        pipe_(Pipeline::make(team_, plan.pipeline)),
        writer_(writer_for(plan)),
        a_(b, spec_, plan.pass.maps) {}

  void build() {
    pipe_->run(
        [&] {
          for_each_job(a_, config_, Side::Queries, spec_.parts(spec_.dims[1]), pipe_->carried(),
                       [&](const Job& job) { run(job); });
        },
        [&] {
          if (config_.tma_store) std::get<MappedWriter>(writer_).drain();
        });
  }

 private:
  using Writers = std::variant<RowWriter, MappedWriter>;

  Writers writer_for(const ForwardPlan& plan) const {
    if (config_.tma_store) return MappedWriter(team_, spec_, plan.staged_panels);
    return RowWriter(team_, spec_);
  }

  // What the parts of one job share.
  struct Assignment {
    const Job& job;
    RowRange queries;
    Band band;
    Value first_token, last_token;
    Steps steps;
  };

  struct Result {
    Tile out;  // in the type that is stored
    OnlineSoftmax::Totals totals;
  };

  void run(const Job& job) {
    Assignment work{job,
                    RowRange{.role = Role::Q,
                             .head = job.head,
                             .first = job.first_row,
                             .end = job.rows,
                             .dim = spec_.dims[0],
                             .packed = config_.pack},
                    Band(a_, job.sequence, Side::Queries)};
    work.first_token = token_and_head(a_, work.queries, job.first_row)[0];
    work.last_token =
        token_and_head(a_, work.queries, min(job.first_row + config_.tile[0], job.rows) - 1)[0];
    work.steps = a_[Role::Lists] ? listed_steps(work) : banded_steps(work);

    const auto source = [&](size_t ring) -> Loader {
      return [&, ring](Value step, const Team& team, const Layout& layout) {
        RowRange rows = work.queries;
        if (ring != kQueries)
          rows = {ring == kKeys ? Role::K : Role::V, job.kv_head, work.steps.at(step).first,
                  work.steps.end, spec_.dims[ring == kKeys ? 0 : 1]};
        if (ring == kValues) rows.column = first_column(job);
        rows.map = a_.map(ring);
        return window_of(a_, job.sequence, rows, team, layout);
      };
    };
    // Under ping-pong, stores within the feed would keep the late half at its last barrier.
    std::optional<Result> result;
    pipe_->feed(work.steps.count, {source(kKeys), source(kQueries), source(kValues)},
                [&] { result = attend(work); });
    if (!result) return;  // these waves only copy
    write_output(work, result->out);
    write_lse(work, result->totals);
  }

  // The steps start at the very first key that a row sees, so slots before it are never read.
  Steps banded_steps(const Assignment& work) const {
    const int width = config_.tile[1];
    Value first = work.band.first(work.first_token);
    Value end = max(work.band.end(work.last_token), first);
    if (a_[Role::Parts]) {
      const Value share = (ir::ceil_div(end - first, width) + a_.splits - 1) / a_.splits * width;
      first = min(first + work.job.split * share, end);
      end = min(first + share, end);
    }
    first = scalarized(first);
    end = scalarized(end);
    return {max(ir::ceil_div(end - first, width), 1), end,
            [=](Value step) { return std::pair(first + step * width, Value()); }};
  }

  Steps listed_steps(const Assignment& work) const {
    const auto entry = [this, &job = work.job](Value index) {
      return scalarized(a_[Role::Lists].load({job.sequence.batch, job.head, job.tile, index}));
    };
    const Value count = entry(b_.integer(0));
    const Value end = scalarized(work.band.end(work.last_token));
    return {max(count, 1), end, [=](Value step) {
              const Value listed = select(step < count, entry(min(step + 1, count)), end);
              return std::pair(listed & (kPartlyHidden - 1), listed >= kPartlyHidden);
            }};
  }

  Value first_column(const Job& job) const {
    return spec_.parts(spec_.dims[1]) == 1 ? Value() : job.part * spec_.part(spec_.dims[1]);
  }

  // In place, by a factor that is the same in the whole team and is seldom other than 1.
  void multiply(Operand& queries, Value factor) const {
    const auto times = [&](const Tile& tile) {
      return map(tile, [&](Value x) {
        return convert(convert(x, DType::F32) * splat(factor, x.type().count), spec_.dtype());
      });
    };
    const Value needed = any_lane(equal(factor, 1.0) ^ 1);
    if (Tile* held = std::get_if<Tile>(&queries))
      return b_.branch(needed, held->carried(), [&] { *held = times(*held); });
    const SharedTile& shared = std::get<SharedTile>(queries);
    const Layout piece = Layout::spread({config_.tile[0], 32}, 1, 8, team_.threads());
    b_.when(needed, [&] {
      team_.sync();
      for (int column = 0; column < shared.layout.shape[1]; column += 32)
        store(team_, shared, times(load(team_, shared, piece, {0, column})), {0, column});
      if (spec_.specialized()) b_.op(Opcode::FenceAsync);
      team_.sync();
    });
  }

  Result attend(const Assignment& work) {
    Pipeline& pipe = *pipe_;
    const Logits logits(spec_, a_, work.job);
    std::optional<MissingPages> missing;
    if (a_[Role::Table])
      missing.emplace(a_, work.job.sequence, work.steps.at(b_.integer(0)).first, work.steps.end);
    OnlineSoftmax softmax(team_, scores_.c(), logits.unit(), spec_.dtype(), config_.speculate);
    Operand queries = pipe.acquire(kQueries)[0];
    if (logits.query_factor()) multiply(queries, logits.query_factor());
    if (config_.hold) {
      queries = load(team_, std::get<SharedTile>(queries), scores_.a_in_registers());
      pipe.release(kQueries);
    }
    const bool early =
        config_.persistent && !config_.hold && pipe.plan().rings[kQueries].buffers == 1;
    const bool asynchronous = scores_.atom().asynchronous;
    Tile out = output_.zeros();
    Tile weights;

    // The wait for the keys is kept out of the turn, which other waves wait for.
    const auto begin_with_scores = [&] {
      const Operand keys = pipe.acquire(kKeys)[0];
      pipe.begin_turn();
      return scores_(queries, keys);
    };
    const auto add_values = [&] {
      out = output_(weights, transposed(std::get<SharedTile>(pipe.acquire(kValues)[0])), out);
    };
    const auto weigh = [&](const Tile& scores, Value step, Tile* sums) {
      pipe.release(kKeys);
      if (early)
        b_.branch(equal(step, work.steps.count - 1), pipe.carried(),
                  [&] { pipe.release(kQueries); });
      return softmax.add(masked(work, logits, missing, scores, step), sums);
    };
    const auto narrow = [&](const Tile& wide) {
      weights = as_operand(team_, wide, spec_.dtype(), output_.a_in_registers());
    };

    const Tile first_scores = begin_with_scores();
    pipe.end_turn();
    narrow(weigh(scores_.result(first_scores), b_.integer(0), nullptr));

    const Carried carried = pipe.carried() + softmax.carried() + out.carried() + weights.carried();
    b_.loop(b_.integer(1), work.steps.count, b_.integer(1), carried, [&](Value step) {
      const Tile scores = begin_with_scores();
      add_values();
      pipe.spread_reads({{&scores_, kKeys, kQueries}, {&output_, kValues}});
      pipe.end_turn();
      const Tile wide = weigh(scores_.result(scores, 1), step, asynchronous ? nullptr : &out);
      out = output_.result(out);
      pipe.release(kValues);
      if (asynchronous) softmax.rescale(out);
      narrow(wide);
    });
    if (!config_.hold && !early) pipe.release(kQueries);

    pipe.begin_turn();
    add_values();
    pipe.end_turn();
    const OnlineSoftmax::Totals totals = totals_of(work, softmax);
    out = output_.result(out);
    pipe.release(kValues);
    return {normalized(work, totals, out), totals};
  }

  // The token and head of one of this thread's rows. Those past the end repeat the last.
  std::array<Value, 2> own_row(const Assignment& work, int offset) const {
    const Value row = work.job.first_row + team_.origin(scores_.c())[0] + offset;
    return token_and_head(a_, work.queries, min(row, work.job.rows - 1));
  }

  Tile masked(const Assignment& work, const Logits& logits,
              const std::optional<MissingPages>& missing, const Tile& scores, Value step) const {
    const auto [first_key, partly_hidden] = work.steps.at(step);
    const Value column = first_key + team_.origin(scores.layout())[1];
    std::map<int, std::array<Value, 2>> rows;
    const Layout lines = scores.layout().collapsed(1);
    for (int slot = 0; slot < lines.slot_count(); ++slot)
      rows[lines.at(0, slot)[0]] = own_row(work, lines.at(0, slot)[0]);
    const Elements elements = [&](Coord at) {
      return Element{rows.at(at[0])[0], rows.at(at[0])[1], column + at[1]};
    };

    Tile result = logits.apply(scores, elements);
    const Value first = first_key;
    const Value cut = work.band.cuts(work.first_token, work.last_token, first, config_.tile[1]);
    b_.branch(seldom(missing ? cut | missing->any() : cut), result.carried(), [&] {
      result = work.band.apply(result, [&](int row) { return rows.at(row)[0]; }, column);
      if (missing)
        b_.branch(missing->any(), result.carried(),
                  [&] { result = missing->hide(team_, result, first); });
    });
    if (partly_hidden)
      b_.branch(partly_hidden, result.carried(),
                [&] { result = logits.hide_blocks(result, elements); });
    return result;
  }

  // The first split takes the sinks.
  OnlineSoftmax::Totals totals_of(const Assignment& work, const OnlineSoftmax& softmax) const {
    const Job& job = work.job;
    Tile sinks;
    if (a_[Role::Sinks])
      sinks = each_element(indices(team_, scores_.c().collapsed(1), 0), [&](Value, Coord at) {
        const Value sink = a_.real(Role::Sinks, {own_row(work, at[0])[1]});
        return select(equal(job.split, 0), sink, -std::numeric_limits<double>::infinity());
      });
    return softmax.finish(a_[Role::Sinks] ? &sinks : nullptr, spec_.has(Role::Parts));
  }

  Tile normalized(const Assignment& work, const OnlineSoftmax::Totals& totals,
                  const Tile& sums) const {
    Value v_scale = a_.v_factor;
    if (a_[Role::VScale]) v_scale = v_scale * a_.real(Role::VScale, {work.job.kv_head});
    Tile out = map(sums.rearranged(sums.layout(), 1), totals.factor, [&](Value x, Value by) {
      // The product of the two factors could underflow. Only a cache has a scale other than 1.
      return a_[Role::Table] ? x * by * v_scale : x * (by * v_scale);
    });
    // A row that saw nothing is zero, whatever the values hold.
    const auto empty = [](Value by) { return equal(by, 0.0); };
    b_.branch(seldom(any_lane(any_slot(totals.factor, empty))), out.carried(), [&] {
      // Opaque keeps these in the branch.
      const Tile factor = map(totals.factor, [&](Value by) { return b_.op(Opcode::Opaque, {by}); });
      out = map(out, factor, [&](Value x, Value by) { return select(empty(by), 0.0, x); });
    });
    return convert(out.rearranged(out.layout(), 2), a_[output_role()].dtype());
  }

  // A split writes its own normalised output and log-sum-exp.
  Role output_role() const { return spec_.has(Role::Parts) ? Role::Parts : Role::Out; }

  void write_output(const Assignment& work, const Tile& out) const {
    const Job& job = work.job;
    RowRange rows = work.queries;
    rows.role = output_role();
    rows.dim = spec_.dims[1];
    rows.column = first_column(job);
    if (rows.role == Role::Parts) rows.shift = job.split * rows.dim;
    if (config_.tma_store) {
      rows.map = a_.map(kRings);
      return std::get<MappedWriter>(writer_).write(job.sequence, rows, out);
    }
    if (config_.atom != 32 || rows.role == Role::Parts)
      return std::get<RowWriter>(writer_).write(a_, job.sequence, rows, out);
    // The workgroup has no other job, so the pipeline's LDS is free once all copies have ended.
    team_.sync();
    b_.release_lds(0);
    write_in_lines(team_, a_, job.sequence, rows, out);
  }

  void write_lse(const Assignment& work, const OnlineSoftmax::Totals& totals) const {
    const Job& job = work.job;
    const bool split = spec_.has(Role::Parts);
    const TensorView& lse = a_[split ? Role::PartLse : Role::Lse];
    if (!lse) return;
    const Point own = team_.origin(scores_.c());
    for (int slot = 0; slot < totals.top.layout().slot_count(); ++slot) {
      const int offset = totals.top.layout().at(0, slot)[0];
      const std::array<Value, 2> row = own_row(work, offset);
      const auto put = [&](Value column, Value value) {
        lse.store({job.sequence.batch, row[1], job.sequence.queries.start + row[0], column}, value);
      };
      const Value top = totals.top.chunks()[slot];
      const Value rest = totals.rest.chunks()[slot];
      b_.when(equal(own[1] | job.part, 0) & (job.first_row + own[0] + offset < job.rows), [&] {
        put(job.split, split ? top : top + rest);
        if (split) put(a_.splits + job.split, rest);
      });
    }
  }

  Builder& b_;
  const Spec& spec_;
  const Config& config_;
  Team team_;
  Mma scores_, output_;
  std::unique_ptr<Pipeline> pipe_;
  Writers writer_;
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
