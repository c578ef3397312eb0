// With p = exp(logits - lse) and ds = p (dout v' - sum(out dout)):
//
//   dq = scale ds k        dk = scale ds' q        dv = p' dout
//
// A workgroup keeps a tile of one side, and the other side passes by. Each side's pass recomputes
// the scores, and sums in a fixed order. The fused pass over keys also adds its share of dq to sums
// in memory, which saves the other pass but makes the order of those additions vary.
#include "kernels/attention/backward.h"

#include <numbers>

#include "ir/math.h"
#include "kernels/attention/families.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"
#include "kernels/attention/softmax.h"
#include "support/error.h"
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

class BackwardKernel {
 public:
  BackwardKernel(Builder& b, const BackwardPlan& plan, const RingPlan& rings)
      : b_(b),
        plan_(plan),
        spec_(plan.spec),
        config_(plan.spec.config),
        index_(plan.indices),
        keys_(plan.side == Side::Keys),
        a_(b, spec_, mapped_tensors(rings, plan.roles).size()),
        team_(b, plan.scores[0].threads()),
        rings_(Rings::make(team_, rings)),
        exchange_(config_.fused
                      ? b.allocate_lds(int64_t{2} * exchange_layout(spec_).size_bytes(), 1024)
                      : Value()),
        writer_(team_, spec_) {
    for (const MmaLayouts& layouts : plan.scores) scores_.emplace_back(team_, layouts, true);
    for (const MmaLayouts& layouts : plan.gradients) gradients_.emplace_back(team_, layouts, true);
    if (config_.fused) dq_.emplace(team_, dq_product(spec_, team_.target()));
  }

  void build() {
    rings_->run([&] {
      for_each_job(a_, config_, plan_.side, plan_.parts, rings_->carried(),
                   [&](const Job& job) { run(job); });
    });
  }

 private:
  struct Work {
    const Job& job;
    Loaders loaders;
    Band band;
    Value last_row;
    Value first, end;  // of the passing side
    Value tiles;       // between them; a pass over keys goes through them for each query head
  };

  // The first passing row of a step, and the head of its queries.
  std::array<Value, 2> step_at(const Work& work, Value step) const {
    if (!keys_) return {work.first + step * config_.tile[1], work.job.head};
    const auto [head, tile] = divide(step, work.tiles);
    return {work.first + tile * config_.tile[1], work.job.head + min(head, a_.group.value - 1)};
  }

  void run(const Job& job) {
    const int width = config_.tile[1];
    Work work{job, Loaders(a_, job.sequence), Band(a_, job.sequence, plan_.side),
              min(job.first_row + config_.tile[0], job.rows) - 1};
    work.first = agreed(work.band.first(job.first_row));
    if (keys_) work.first = work.first / width * width;
    work.end = agreed(max(work.band.end(work.last_row), work.first));
    work.tiles = max(ir::ceil_div(work.end - work.first, width), 1);
    std::vector<Source> sources;
    for (size_t ring = 0; ring < plan_.roles.size(); ++ring)
      sources.emplace_back([&, ring](Value step, const Team& team, const Layout& layout) {
        return window(work, ring, step, team, layout);
      });
    const Value steps = keys_ ? work.tiles * a_.group.value : work.tiles;
    rings_->feed(steps, sources, [&] { differentiate(work, steps); });
  }

  Value first_column(const Job& job, int which) const {
    return plan_.parts == 1 ? Value() : job.part * spec_.part(spec_.dims[which]);
  }

  Window window(const Work& work, size_t ring, Value step, const Team& team,
                const Layout& layout) const {
    const Job& job = work.job;
    const Role role = plan_.roles[ring];
    const auto [position, head] = step_at(work, step);
    const Value map = a_.maps.empty() ? Value() : a_.maps[ring];
    if (role == Role::Stats)
      return stats(job, ring == index_.stats[0] ? 0 : 1, head, map)
          .window({b_.integer(0), position}, layout.shape());
    const int which = role == Role::Q || role == Role::K ? 0 : 1;
    Rows rows{role, role == kKeySide[which] ? job.kv_head : head, position, work.end,
              spec_.dims[which]};
    rows.map = map;
    if (ring == index_.kept[which]) {
      rows.first = job.first_row;
      rows.end = job.rows;
    } else if (ring != index_.passing[which]) {
      rows.column = first_column(job, which);
    }
    return work.loaders.window(rows, team, layout);
  }

  // A row of one of the two statistics. A tensor map has both as one axis with the heads.
  GlobalView stats(const Job& job, int which, Value head, Value map = {}) const {
    const View& view = a_[Role::Stats];
    const Span& queries = job.sequence.queries;
    return {view.pointer({job.sequence.batch, {}, head * 2 + which, queries.start}),
            view.form,
            {b_.integer(1), queries.length},
            {convert(queries.length, DType::I64), view.strides[3]},
            map,
            {job.sequence.batch, head * 2 + which}};
  }

  void differentiate(const Work& work, Value steps) {
    Rings& rings = *rings_;
    const Job& job = work.job;
    const Logits logits(spec_, a_, job);
    const Value exponent = logits.unit() * std::numbers::log2e;
    const std::array kept = {rings.acquire(index_.kept[0]), rings.acquire(index_.kept[1])};
    const Layout& layout = scores_[0].c();
    std::array<Tile, 2> own_stats;
    for (int i = 0; !keys_ && i < 2; ++i)
      own_stats[i] = each_element(indices(team_, layout.collapsed(1), 0), [&](Value row, Coord) {
        const Value token = job.sequence.queries.start + min(job.first_row + row, work.last_row);
        return a_[Role::Stats].load({job.sequence.batch, {}, job.head * 2 + i, token});
      });
    const auto shared = [&](size_t ring) { return std::get<SharedTile>(rings.acquire(ring)); };
    const auto statistic = [&](int i) {
      return keys_ ? load(team_, shared(index_.stats[i]), layout.collapsed(0)) : own_stats[i];
    };

    std::vector<Tile> sums;
    Carried carried = rings.carried();
    for (const Mma& mma : gradients_) sums.push_back(mma.zeros());
    for (Tile& sum : sums) carried = carried + sum.carried();

    b_.loop(b_.integer(0), steps, b_.integer(1), carried, [&](Value step) {
      rings.begin_turn();
      std::array<SharedTile, 2> passing;
      std::array<Tile, 2> products;
      for (const int i : {0, 1}) {
        passing[i] = shared(index_.passing[i]);
        products[i] = scores_[i](kept[i], passing[i]);
      }
      const Tile lse = statistic(0);
      Tile slopes;
      const Tile p =
          map(masked(work, logits, scores_[0].result(products[0], 1), step, slopes), lse,
              [&](Value x, Value by) {
                return b_.op(Opcode::Opaque, {ir::each(Opcode::Exp2, fma(x, exponent, by))});
              });
      const Tile delta = statistic(1);
      const Tile dp = scores_[1].result(products[1]).rearranged(layout, 1);
      Tile ds = map(p, map(dp, delta, [](Value x, Value y) { return x - y; }),
                    [](Value x, Value y) { return x * y; });
      if (spec_.softcap) ds = map(ds, slopes, [](Value x, Value y) { return x * y; });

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
        sums[1] = gradients_[1].result(sums[1], 1);
        accumulate(0);
        add_to_dq(work, step, dq_->result(dq, 1));
        sums[0] = gradients_[0].result(sums[0]);
      } else {
        for (size_t i = 0; i < sums.size(); ++i) accumulate(i);
        for (size_t i = 0; i < sums.size(); ++i) sums[i] = gradients_[i].result(sums[i]);
      }
      rings.end_turn();
      for (size_t ring = 0; ring < plan_.roles.size(); ++ring)
        if (ring != index_.kept[0] && ring != index_.kept[1]) rings.release(ring);
    });
    if (dq_) team_.sync();  // the next job may start in the buffer that this one ended in
    for (const size_t ring : index_.kept) rings.release(ring);
    for (size_t i = 0; i < sums.size(); ++i) write(work, static_cast<int>(i), sums[i]);
  }

  Tile masked(const Work& work, const Logits& logits, const Tile& scores, Value step,
              Tile& slopes) const {
    const Job& job = work.job;
    const std::array<Value, 2> at = step_at(work, step);
    const Point own = team_.origin(scores.layout());
    const Value row = job.first_row + own[0];
    const Value column = at[0] + own[1];
    const Elements elements = [&](Coord slot) {
      return keys_ ? Element{column + slot[1], at[1], row + slot[0]}
                   : Element{row + slot[0], at[1], column + slot[1]};
    };
    Tile result = logits.hide_blocks(logits.apply(scores, elements, &slopes), elements);
    const Value ragged = job.first_row + config_.tile[0] > job.rows;
    b_.branch(ragged | work.band.cuts(job.first_row, work.last_row, at[0], config_.tile[1]),
              result.carried(), [&] {
                // A row past the end takes a token so far before the start that it sees nothing.
                result = work.band.apply(
                    result,
                    [&](int offset) {
                      return select(row + offset < job.rows, row + offset,
                                    -kUnlimited - kMaxLength);
                    },
                    column);
              });
    return result;
  }

  void add_to_dq(const Work& work, Value step, const Tile& dq) const {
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

  void write(const Work& work, int which, const Tile& sums) const {
    const Job& job = work.job;
    const Role role = !keys_ ? Role::Dq : which == 0 ? Role::Dk : Role::Dv;
    const Rows rows{role,
                    keys_ ? job.kv_head : job.head,
                    job.first_row,
                    job.rows,
                    spec_.dims[which],
                    first_column(job, which)};
    Tile result = sums.rearranged(sums.layout(), 2);
    if (which == 0) result = map(result, [&](Value x) { return x * splat(a_.scale, 2); });
    // Tokens of no sequence may hold NaN, which a weight of zero does not remove.
    if (which == 0 && a_[Role::StartsQ])
      result =
          map(result, [&](Value x) { return select(work.end > work.first, x, b_.zero(x.type())); });
    writer_.write(work.loaders, rows, convert(result, spec_.dtype()));
  }

  Builder& b_;
  const BackwardPlan& plan_;
  const Spec& spec_;
  const Config& config_;
  const BackwardPlan::Indices& index_;
  bool keys_;
  Arguments a_;
  Team team_;
  std::unique_ptr<Rings> rings_;
  Value exchange_;
  RowWriter writer_;
  std::vector<Mma> scores_, gradients_;
  std::optional<Mma> dq_;
};

// Fills in the plan's products, indices and roles, and gives its rings.
std::vector<Ring> lay_out(BackwardPlan& plan, const Target& target) {
  const Spec& spec = plan.spec;
  const bool keys = plan.side == Side::Keys;
  const int width = spec.config.tile[1];
  std::vector<Ring> rings;
  const auto add = [&](Role role, Ring ring) {
    plan.roles.push_back(role);
    rings.push_back(std::move(ring));
    return rings.size() - 1;
  };
  for (int i = 0; i < (keys ? 2 : 1); ++i)
    plan.parts = std::max(plan.parts, spec.parts(spec.dims[i]));
  for (const int i : {0, 1}) {
    const int dim = spec.dims[i];
    const Role kept = (keys ? kKeySide : kQuerySide)[i];
    const Role passing = (keys ? kQuerySide : kKeySide)[i];
    const MmaLayouts& scores = plan.scores.emplace_back(score_product(spec, target, dim));
    plan.indices.passing[i] = add(
        passing, ring_of(spec, passing, {width, spec.padded(dim)}, scores.b(), Supply::EachTurn));
    plan.indices.kept[i] = add(kept, kept_ring(spec, kept, scores, dim));
    if (keys)
      plan.indices.stats[i] =
          add(Role::Stats, ring_of(spec, Role::Stats, {1, width}, {}, Supply::EachTurn));
    if (i == 1 && !keys) break;
    const MmaLayouts& product =
        plan.gradients.emplace_back(weighted_product(spec, target, scores.c(), spec.part(dim)));
    plan.indices.weighted[i] =
        spec.specialized() && plan.parts == 1
            ? plan.indices.passing[i]
            : add(passing, weighted_ring(spec, passing, product, Supply::EachTurn));
  }
  return rings;
}

}  // namespace

BackwardPlan::BackwardPlan(const Spec& given, const Target& target)
    : spec(given), side(given.has(Role::Dk) ? Side::Keys : Side::Queries) {
  using enum Role;
  const Config& config = spec.config;
  check_spec(spec, target, {Q, K, V, Dout, Stats, side == Side::Keys ? Dv : Dq});
  for (const int dim : spec.dims) check_range("a head size", dim, 1, kMaxBackwardDim);
  if (config.pack || config.rings.alternate || config.rings.schedule == Schedule::PingPong)
    fail("the backward pass takes none of pack, alternate and the ping-pong schedule.");
  if (spec.has(Table) || is_fp8(spec.tensors[K].dtype) || is_fp8(spec.tensors[V].dtype))
    fail("the backward pass takes no cache.");
  const RingPlan& planned =
      rings.emplace(target, spec.threads(target), config.rings, lay_out(*this, target));
  if (config.fused) {
    if (side != Side::Keys || !spec.has(DqSums) || parts != 1)
      fail("the fused pass needs dk, dq_sums and part=0.");
    dq_product(spec, target);
  }
  check_lds(planned.lds_bytes + (config.fused ? 1024 + 2 * exchange_layout(spec).size_bytes() : 0),
            target);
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
  return ir::advance(a[Role::DqSums].pointer({batch, tile, head}), team.thread() * kChunkBytes);
}

ir::KernelDef build_backward(const Spec& spec, const Target& target) {
  const BackwardPlan plan(spec, target);
  const RingPlan& rings = plan.rings.value();
  Builder b(kernel_name(plan.side == Side::Keys ? "attention_dkdv" : "attention_dq", spec),
            &target);
  b.definition().block_size = rings.block_size;
  b.definition().min_waves = spec.config.min_waves;
  BackwardKernel(b, plan, rings).build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
