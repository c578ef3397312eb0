// With p = exp(logits - lse) and ds = p (dout v' - sum(out dout)):
//
//   dq = scale ds k        dk = scale ds' q        dv = p' dout
//
// A workgroup keeps a tile of one side, and the other side passes by. Each side's pass recomputes
// the scores, and sums in a fixed order. The fused pass over keys also adds its share of dq to sums
// in memory, which saves the other pass but makes the order of those additions vary.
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
// the scores and dout v', then p and ds, then the gradients' products. The fused pass also turns ds
// in LDS, for its product with the kept k.
//
// statistics.h tells how rows with a large lse are weighed, and what the fused pass leaves to
// others.
#include <numbers>

#include "ir/math.h"
#include "kernels/attention/backward.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"
#include "kernels/attention/softmax.h"
#include "kernels/attention/statistics.h"
#include "support/error.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr std::array kQuerySide = {Role::Q, Role::Dout};
constexpr std::array kKeySide = {Role::K, Role::V};

// ds of a step, on its way to the product for dq.
SharedLayout exchange_layout(const Spec& spec) {
  return SharedLayout::for_tma(spec.config.tile, 1, spec.dtype());
}

// Everything about the kernel that needs no builder.
struct BackwardPlan {
  BackwardPlan(const Spec& spec, const Target& target);

  // The rings. Index 0 of a pair is q or k, and index 1 is dout or v.
  struct Indices {
    std::array<size_t, 2> passing{}, kept{}, stats{};
    // The passing tiles as the `b` of the gradients' products. wgmma reads the same buffers.
    std::array<size_t, 2> weighted{};
  };

  Spec spec;
  Side side;
  int parts = 1;
  std::vector<MmaLayouts> scores;     // q k' and dout v', or their transposes
  std::vector<MmaLayouts> gradients;  // dq; or dk and dv
  Indices indices;
  std::vector<Role> roles;  // by ring
  std::optional<PipelinePlan> pipeline;
};

class BackwardKernel {
 public:
  BackwardKernel(Builder& b, const BackwardPlan& plan, const PipelinePlan& pipeline)
      : b_(b),
        plan_(plan),
        spec_(plan.spec),
        config_(plan.spec.config),
        index_(plan.indices),
        keys_(plan.side == Side::Keys),
        a_(b, spec_, mapped_tensors(pipeline, plan.roles)),
        team_(b, plan.scores[0].threads()),
        pipe_(Pipeline::make(team_, pipeline)),
        exchange_(config_.fused
                      ? b.allocate_lds(int64_t{2} * exchange_layout(spec_).size_bytes(), 1024)
                      : Value()),
        writer_(team_, spec_) {
    for (const MmaLayouts& layouts : plan.scores) scores_.emplace_back(team_, layouts, true);
    for (const MmaLayouts& layouts : plan.gradients) gradients_.emplace_back(team_, layouts, true);
    if (config_.fused) dq_.emplace(team_, dq_product(spec_, team_.target()));
  }

  void build() {
    const auto all = [&] {
      pipe_->run([&] {
        for_each_job(a_, config_, plan_.side, plan_.parts, pipe_->carried(),
                     [&](const Job& job) { run(job); });
      });
    };
    spec_.redo ? b_.when(needs_redoing(a_, spec_.dtype()), all) : all();
  }

 private:
  struct Assignment {
    const Job& job;
    Band band;
    Value last_row;
    Value first, end;  // of the passing side
    Value tiles;       // between them; a pass over keys goes through them for each query head
    // The steps before the gradients'. A pass over queries that has coarse rows takes the keys
    // twice.
    Value rehearsal;
  };

  // The first passing row of a step, and the head of its queries.
  std::array<Value, 2> step_at(const Assignment& work, Value step) const {
    if (!keys_) return {work.first + step * config_.tile[1], work.job.head};
    const auto [head, tile] = divide(step, work.tiles);
    return {work.first + tile * config_.tile[1], work.job.head + min(head, a_.group.value - 1)};
  }

  void run(const Job& job) {
    const int width = config_.tile[1];
    Assignment work{job, Band(a_, job.sequence, plan_.side),
                    min(job.first_row + config_.tile[0], job.rows) - 1};
    work.first = scalarized(work.band.first(job.first_row));
    if (keys_) work.first = work.first / width * width;
    work.end = scalarized(max(work.band.end(work.last_row), work.first));
    work.tiles = max(ir::ceil_div(work.end - work.first, width), 1);
    if (!keys_)
      work.rehearsal = scalarized(
          select(has_coarse_row(a_, job, work.last_row, config_.tile[0]), work.tiles, 0));
    std::vector<Loader> sources;
    for (size_t ring = 0; ring < plan_.roles.size(); ++ring)
      sources.emplace_back([&, ring](Value step, const Team& team, const Layout& layout) {
        if (!keys_) step = select(step < work.rehearsal, step, step - work.rehearsal);
        return window(work, ring, step, team, layout);
      });
    const Value steps = keys_ ? work.tiles * a_.group.value : work.tiles;
    pipe_->feed(keys_ ? steps : work.rehearsal + steps, sources,
                [&] { differentiate(work, steps); });
  }

  Value first_column(const Job& job, int which) const {
    return plan_.parts == 1 ? Value() : job.part * spec_.part(spec_.dims[which]);
  }

  Window window(const Assignment& work, size_t ring, Value step, const Team& team,
                const Layout& layout) const {
    const Job& job = work.job;
    const Role role = plan_.roles[ring];
    const auto [position, head] = step_at(work, step);
    const Value map = a_.map(ring);
    if (role == Role::Stats)
      return stats(job, ring == index_.stats[0] ? 0 : 1, head, map)
          .window({b_.integer(0), position}, layout.shape());
    const int which = role == Role::Q || role == Role::K ? 0 : 1;
    RowRange rows{role, role == kKeySide[which] ? job.kv_head : head, position, work.end,
                  spec_.dims[which]};
    rows.map = map;
    if (ring == index_.kept[which]) {
      rows.first = job.first_row;
      rows.end = job.rows;
    } else if (ring != index_.passing[which]) {
      rows.column = first_column(job, which);
    }
    return window_of(a_, job.sequence, rows, team, layout);
  }

  // A row of the offsets or of the deltas. A tensor map has both as one axis with the heads.
  TensorView stats(const Job& job, int which, Value head, Value map = {}) const {
    const TensorView& view = a_[Role::Stats];
    const Span& queries = job.sequence.queries;
    return {view.pointer({job.sequence.batch, head * 2 + which, {}, queries.start}),
            view.form,
            {b_.integer(1), queries.length},
            {convert(queries.length, DType::I64), view.strides[3]},
            map,
            {job.sequence.batch, head * 2 + which}};
  }

  Value statistic_of(const Assignment& work, Statistic statistic, Value query, Value head) const {
    const Sequence& sequence = work.job.sequence;
    const Value token = sequence.queries.start + min(query, sequence.queries.length - 1);
    return a_[Role::Stats].load(place_of(statistic, sequence.batch, head, token));
  }

  // Of the queries that the workgroup keeps.
  Tile of_rows(const Assignment& work, Statistic statistic) const {
    return map(indices(team_, scores_[0].c().collapsed(1), 0), [&](Value row) {
      return statistic_of(work, statistic, work.job.first_row + row, work.job.head);
    });
  }

  // Shifts the scores of a step's queries. Each lane reads for one of 32 and tells the others,
  // which takes few registers. No thread's first column is past 32, nor adds a carry to it.
  Tile shift_columns(const Assignment& work, Value step, Tile scores) const {
    const std::array<Value, 2> at = step_at(work, step);
    const Value lane = b_.op(Opcode::Opaque, {team_.thread()}) % 32;
    const Value own = team_.origin(scores.layout())[1];
    for (const Statistic statistic : {Statistic::Top, Statistic::Rest}) {
      std::vector<Value> held;
      for (int column = 0; column < config_.tile[1]; column += 32)
        held.push_back(
            bitcast(statistic_of(work, statistic, at[0] + column + lane, at[1]), DType::I32));
      scores = each_element(scores, [&](Value x, Coord slot) {
        const Value from = b_.op(Opcode::Opaque, {own}) + slot[1] % 32;
        const Value shift = b_.op(Opcode::Shuffle, {held[slot[1] / 32], from});
        x = b_.op(Opcode::Opaque, {x - bitcast(shift, DType::F32)});
        team_.fence_schedule();
        return x;
      });
    }
    return scores;
  }

  bool is_kept(size_t ring) const { return ring == index_.kept[0] || ring == index_.kept[1]; }

  void end_step() {
    pipe_->end_turn();
    for (size_t ring = 0; ring < plan_.roles.size(); ++ring)
      if (!is_kept(ring)) pipe_->release(ring);
  }

  // The steps of the rehearsal, if there are any. The pass over keys finds the shifts in Stats.
  Shifts rehearse(const Assignment& work, const Logits& logits, const Operand& queries) {
    const Job& job = work.job;
    RowTotals totals(team_, scores_[0].c(), logits.unit());
    b_.loop(b_.integer(0), work.rehearsal, b_.integer(1), pipe_->carried() + totals.carried(),
            [&](Value step) {
              pipe_->begin_turn();
              Tile products;
              for (size_t ring = 0; ring < plan_.roles.size(); ++ring) {
                if (is_kept(ring)) continue;
                const Operand passing = pipe_->acquire(ring)[0];
                if (ring == index_.passing[0])
                  products = scores_[0].result(scores_[0](queries, passing));
              }
              totals.add(products, masked(work, logits, products, step));
              end_step();
            });
    const Tile zeros = Tile::filled(scores_[0].c().collapsed(1), b_.real(0), 1);
    Shifts shifts{zeros, zeros};
    b_.branch(work.rehearsal > 0, shifts.top.carried() + shifts.rest.carried(), [&] {
      shifts =
          totals.finish(of_rows(work, Statistic::Lse),
                        a_[Role::Sinks] ? a_.real(Role::Sinks, {job.head}) : Value(), a_.scale);
      const Point own = team_.origin(scores_[0].c());
      for (int slot = 0; slot < zeros.layout().slot_count(); ++slot) {
        const Value row = job.first_row + own[0] + zeros.layout().at(0, slot)[0];
        const auto put = [&](Statistic statistic, const Tile& values) {
          a_[Role::Stats].store(
              place_of(statistic, job.sequence.batch, job.head, job.sequence.queries.start + row),
              values.slots(slot, 1));
        };
        b_.when(equal(own[1] | job.part, 0) & (row < job.rows), [&] {
          put(Statistic::Top, shifts.top);
          put(Statistic::Rest, shifts.rest);
        });
      }
    });
    return shifts;
  }

  void differentiate(const Assignment& work, Value steps) {
    Pipeline& pipe = *pipe_;
    const Job& job = work.job;
    const Logits logits(spec_, a_, job);
    const Value exponent = logits.unit() * std::numbers::log2e;
    // These reads start before anything waits for one.
    std::array<Tile, 2> own_stats;
    if (!keys_) own_stats = {of_rows(work, Statistic::Offset), of_rows(work, Statistic::Delta)};
    Value coarse;
    if (!dq_) coarse = keys_ ? meets_coarse_row(a_, job, work.first, work.end) : work.rehearsal > 0;
    const std::array kept = {pipe.acquire(index_.kept[0])[0], pipe.acquire(index_.kept[1])[0]};
    const Layout& layout = scores_[0].c();
    const auto shared = [&](size_t ring) { return std::get<SharedTile>(pipe.acquire(ring)[0]); };
    const Shifts own_shifts = keys_ ? Shifts() : rehearse(work, logits, kept[0]);
    const auto statistic = [&](int i) {
      return keys_ ? load(team_, shared(index_.stats[i]), layout.collapsed(0)) : own_stats[i];
    };

    std::vector<Tile> sums;
    Carried carried = pipe.carried();
    for (const Mma& mma : gradients_) sums.push_back(mma.zeros());
    for (Tile& sum : sums) carried = carried + sum.carried();
    // The fused pass sums ds along both axes, so it can give no row a scale of its own.
    const bool half = spec_.dtype() == DType::F16;
    std::optional<RowScales> scales;
    Value bits = b_.integer(0);  // that any pair of ds had set
    if (half && dq_) carried.emplace_back(&bits);
    if (half && !dq_) carried = carried + scales.emplace(team_, layout).carried();

    b_.loop(b_.integer(0), steps, b_.integer(1), carried, [&](Value step) {
      pipe.begin_turn();
      std::array<SharedTile, 2> passing;
      std::array<Tile, 2> products;
      for (const int i : {0, 1}) {
        passing[i] = shared(index_.passing[i]);
        products[i] = scores_[i](kept[i], passing[i]);
      }
      // wgmma hides this read. Other targets are shorter of registers.
      const Tile early = spec_.specialized() ? statistic(0) : Tile();
      const auto shift = [&](const Tile& scores) {
        return keys_ ? shift_columns(work, step, scores)
                     : scores - own_shifts.top - own_shifts.rest;
      };
      Tile slopes;
      const Tile scores =
          masked(work, logits, scores_[0].result(products[0], 1), step, &slopes, coarse, shift);
      const Tile p =
          map(scores, spec_.specialized() ? early : statistic(0), [&](Value x, Value by) {
            return b_.op(Opcode::Opaque, {ir::each(Opcode::Exp2, fma(x, exponent, by))});
          });
      const Tile delta = statistic(1);
      const Tile dp = scores_[1].result(products[1]).rearranged(layout, 1);
      const auto gap = [&](Value x, Value y) {
        return half ? fma(x, units_.gap, b_.op(Opcode::Fneg, {y})) : x - y;
      };
      Tile ds = p * map(dp, delta, gap);
      if (spec_.softcap) ds = ds * slopes;
      if (scales) ds = scales->apply(ds, gradients_[0], sums[0]);

      std::vector<Tile> weights;
      for (size_t i = 0; i < sums.size(); ++i)
        weights.push_back(
            as_operand(team_, i == 0 ? ds : p, spec_.dtype(), gradients_[i].a_in_registers()));
      const auto accumulate = [&](size_t i) {
        const SharedTile b =
            index_.weighted[i] == index_.passing[i] ? passing[i] : shared(index_.weighted[i]);
        sums[i] = gradients_[i](weights[i], transposed(b), sums[i]);
      };
      if (dq_) {
        const SharedTile exchanged{
            ir::advance(exchange_, (step & 1) * exchange_layout(spec_).size_bytes()), 0,
            exchange_layout(spec_)};
        store(team_, exchanged, weights[0]);
        b_.op(Opcode::FenceAsync);
        accumulate(1);
        // The two buffers take turns, so this one barrier also frees the other.
        team_.sync();
        const Tile dq = (*dq_)(transposed(exchanged), transposed(std::get<SharedTile>(kept[0])));
        for (int slot = 0; half && slot < weights[0].layout().slot_count(); slot += 2)
          bits = bits | bitcast(weights[0].slots(slot, 2), DType::I32);
        sums[1] = gradients_[1].result(sums[1], 1);
        accumulate(0);
        add_to_dq(work, step, dq_->result(dq, 1));
        sums[0] = gradients_[0].result(sums[0]);
      } else {
        for (size_t i = 0; i < sums.size(); ++i) accumulate(i);
        for (size_t i = 0; i < sums.size(); ++i) sums[i] = gradients_[i].result(sums[i]);
      }
      end_step();
    });
    if (dq_) team_.sync();  // the next job may start in the buffer that this one ended in
    for (const size_t ring : index_.kept) pipe.release(ring);
    if (scales) sums[0] = scales->undo(sums[0]);
    if (half && dq_) give_notices(work, sums[0], bits);
    for (size_t i = 0; i < sums.size(); ++i) write(work, static_cast<int>(i), sums[i]);
  }

  // A ds that overflowed has reached dk. `bits` tells whether any was 2^-11 or more.
  void give_notices(const Assignment& work, const Tile& dk, Value bits) const {
    constexpr int kHighExponents = 0x70007000;
    const Value unsound = any_lane(any_slot(dk, ir::is_not_finite) & (work.end > work.first));
    const Value normal = any_lane((bits & kHighExponents) > 0);
    b_.when(equal(b_.op(Opcode::LaneId), 0), [&] {
      b_.when(unsound, [&] { give_notice(a_, Notice::Unsound); });
      b_.when(normal, [&] { give_notice(a_, Notice::Normal); });
    });
  }

  // `shift` is applied if `coarse` is given and holds, in the branch that most steps skip.
  Tile masked(const Assignment& work, const Logits& logits, const Tile& scores, Value step,
              Tile* slopes = nullptr, Value coarse = {},
              const std::function<Tile(const Tile&)>& shift = {}) const {
    const Job& job = work.job;
    const std::array<Value, 2> at = step_at(work, step);
    const Point own = team_.origin(scores.layout());
    const Value row = job.first_row + own[0];
    const Value column = at[0] + own[1];
    const Elements elements = [&](Coord slot) {
      return keys_ ? Element{column + slot[1], at[1], row + slot[0]}
                   : Element{row + slot[0], at[1], column + slot[1]};
    };
    Tile result = logits.hide_blocks(logits.apply(scores, elements, slopes), elements);
    const Value ragged = job.first_row + config_.tile[0] > job.rows;
    const Value cut = ragged | work.band.cuts(job.first_row, work.last_row, at[0], config_.tile[1]);
    b_.branch(coarse ? cut | coarse : cut, result.carried(), [&] {
      if (coarse) b_.branch(coarse, result.carried(), [&] { result = shift(result); });
      // A row past the end takes a token so far before the start that it sees nothing.
      result = work.band.apply(
          result,
          [&](int offset) {
            return select(row + offset < job.rows, row + offset, -kUnlimited - kMaxLength);
          },
          column);
    });
    return result;
  }

  void add_to_dq(const Assignment& work, Value step, const Tile& dq) const {
    const Sequence& sequence = work.job.sequence;
    const std::array<Value, 2> at = step_at(work, step);
    Value tile = at[0] / config_.tile[1];
    if (a_[Role::StartsQ])
      tile = tile + sequence.queries.start / config_.tile[1] + sequence.index + 1;
    const Value sums = dq_sums(a_, team_, sequence.batch, tile, at[1]);
    b_.when(at[0] < min(work.end, sequence.queries.length), [&] {
      for (int slot = 0; slot < dq.layout().slot_count(); slot += 4)
        b_.op(ir::opcode("global_add"), {sums, dq.slots(slot, 4)},
              {int64_t{slot} * team_.threads() * bytes(DType::F32)});
    });
  }

  void write(const Assignment& work, int which, const Tile& sums) const {
    const Job& job = work.job;
    const Value head = keys_ ? job.kv_head : job.head;
    const Role role = !keys_ ? Role::Dq : which == 0 ? Role::Dk : Role::Dv;
    const RowRange rows{
        role, head, job.first_row, job.rows, spec_.dims[which], first_column(job, which)};
    Tile result = sums.rearranged(sums.layout(), 2);
    if (spec_.dtype() == DType::F16)
      result = map(
          result, [&](Value x) { return x * (1 / units_.weight / (which == 0 ? units_.gap : 1)); });
    if (which == 0) result = map(result, [&](Value x) { return x * splat(a_.scale, 2); });
    // Tokens of no sequence may hold NaN, which a weight of zero does not remove.
    if (which == 0 && a_[Role::StartsQ])
      result =
          map(result, [&](Value x) { return select(work.end > work.first, x, b_.zero(x.type())); });
    writer_.write(a_, job.sequence, rows, convert(result, spec_.dtype()));
  }

  Builder& b_;
  const BackwardPlan& plan_;
  const Spec& spec_;
  const Config& config_;
  const BackwardPlan::Indices& index_;
  bool keys_;
  Units units_{spec_.dtype()};
  Arguments a_;
  Team team_;
  std::unique_ptr<Pipeline> pipe_;
  Value exchange_;
  RowWriter writer_;
  std::vector<Mma> scores_, gradients_;
  std::optional<Mma> dq_;
};

// Fills in the plan's products, indices and roles, and gives its streams.
std::vector<Stream> lay_out(BackwardPlan& plan, const Target& target) {
  const Spec& spec = plan.spec;
  const bool keys = plan.side == Side::Keys;
  const int width = spec.config.tile[1];
  std::vector<Stream> streams;
  const auto add = [&](Role role, Stream stream) {
    plan.roles.push_back(role);
    streams.push_back(std::move(stream));
    return streams.size() - 1;
  };
  for (int i = 0; i < (keys ? 2 : 1); ++i)
    plan.parts = std::max(plan.parts, spec.parts(spec.dims[i]));
  for (const int i : {0, 1}) {
    const int dim = spec.dims[i];
    const Role kept = (keys ? kKeySide : kQuerySide)[i];
    const Role passing = (keys ? kQuerySide : kKeySide)[i];
    const MmaLayouts& scores = plan.scores.emplace_back(score_product(spec, target, dim));
    plan.indices.passing[i] = add(passing, passing_stream(spec, passing, scores, dim));
    plan.indices.kept[i] = add(kept, kept_stream(spec, kept, scores, dim));
    if (keys)
      plan.indices.stats[i] =
          add(Role::Stats, stream_of(spec, Role::Stats, {1, width}, {}, Supply::EachStep));
    if (i == 1 && !keys) break;
    const MmaLayouts& product =
        plan.gradients.emplace_back(weighted_product(spec, target, scores.c(), spec.part(dim)));
    plan.indices.weighted[i] =
        spec.specialized() && plan.parts == 1
            ? plan.indices.passing[i]
            : add(passing, weighted_stream(spec, passing, product, Supply::EachStep));
  }
  return streams;
}

BackwardPlan::BackwardPlan(const Spec& given, const Target& target)
    : spec(given), side(given.has(Role::Dk) ? Side::Keys : Side::Queries) {
  using enum Role;
  const Config& config = spec.config;
  check_spec(spec, target, {Q, K, V, Dout, Stats, side == Side::Keys ? Dv : Dq});
  for (const int dim : spec.dims) check_range("a head size", dim, 1, kMaxBackwardDim);
  if (config.pack || config.pipeline.alternate || config.pipeline.schedule == Schedule::PingPong)
    fail("the backward pass takes none of pack, alternate and the ping-pong schedule.");
  if (spec.has(Table) || is_fp8(spec.tensors[K].dtype) || is_fp8(spec.tensors[V].dtype))
    fail("the backward pass takes no cache.");
  const PipelinePlan& planned =
      pipeline.emplace(plan_pipeline(spec, target, lay_out(*this, target)));
  if (config.fused) {
    if (side != Side::Keys || !spec.has(DqSums) || parts != 1)
      fail("the fused pass needs dk, dq_sums and part=0.");
    dq_product(spec, target);
  }
  check_lds(planned.lds_bytes + (config.fused ? 1024 + 2 * exchange_layout(spec).size_bytes() : 0),
            target);
}

}  // namespace

Pass backward_pass(const Spec& spec, const Target& target) {
  const BackwardPlan plan(spec, target);
  const PipelinePlan& pipeline = plan.pipeline.value();
  return {plan.side, plan.parts, pipeline.block_size, mapped_tensors(pipeline, plan.roles)};
}

MmaLayouts dq_product(const Spec& spec, const Target& target) {
  const auto [keys, queries] = spec.config.tile;
  const int dim = spec.padded(spec.dims[0]);
  if (!spec.specialized() || keys != 128 || (dim != 64 && dim != 128) || queries * dim != 64 * 128)
    fail(
        "the fused pass needs the specialized schedule, and tile=128x128 for heads up to 64 or "
        "tile=128x64 for heads up to 128.");
  return {
      find_atom(target, spec.dtype(), 64, 64, 16), {queries, dim}, keys, {queries / 64, dim / 64}};
}

Value dq_sums(const Arguments& a, const Team& team, Value batch, Value tile, Value head) {
  return ir::advance(a[Role::DqSums].pointer({batch, head, tile}), team.thread() * kChunkBytes);
}

ir::KernelDef build_backward(const Spec& spec, const Target& target) {
  const BackwardPlan plan(spec, target);
  const PipelinePlan& pipeline = plan.pipeline.value();
  Builder b(kernel_name(plan.side == Side::Keys ? "attention_dkdv" : "attention_dq", spec),
            &target);
  b.definition().block_size = pipeline.block_size;
  b.definition().min_waves = spec.config.min_waves;
  BackwardKernel(b, plan, pipeline).build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
