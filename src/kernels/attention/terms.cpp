// A job is one tile of the gradient. Its steps are the tiles of scores that add to it: those of
// each sequence, head and tile of queries that the term is broadcast along.
//
//   step 0         step 1
//   q k'  -> p     q k'  -> p
//   dout v' -> ds  dout v' -> ds    ...     tile = ds + ds + ...  ->  sums of its rows or columns
//
// All four tensors change with the step, so each has a ring. Where LDS is short, q and dout go
// straight to registers instead. A ragged batch's sequences differ in length, so each is a feed.
#include "kernels/attention/terms.h"

#include <numbers>

#include "ir/math.h"
#include "kernels/attention/bias_ring.h"
#include "kernels/attention/dropout.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"
#include "kernels/attention/statistics.h"
#include "support/error.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::attention {
namespace {

using namespace tile;

// The rings: the b of both products, their a, and a job's tile of the bias.
constexpr std::array kTermRoles = {Role::K, Role::V, Role::Q, Role::Dout, Role::Bias};
constexpr size_t kTermBias = 4;

struct TermsPlan {
  TermsPlan(const TermSpec& spec, const Target& target) {
    using enum Role;
    const Config& config = spec.config;
    check_spec(spec, target, {Q, K, V, Dout, Stats, spec.of_slopes ? Slopes : Bias});
    require_float("the gradient", spec.gradient.dtype);
    check_form("the gradient", spec.gradient.memory, spec.gradient.dtype);
    for (const int dim : spec.dims) check_range("a head size", dim, 1, kMaxBackwardDim);
    if (config.pack || config.part != 0 || config.pipeline.alternate ||
        config.pipeline.schedule == Schedule::PingPong || spec.has(Table))
      fail("this kernel takes none of pack, part, alternate, ping-pong and a cache.");
    if (config.bias_ring && spec.of_slopes) fail("bias_ring goes with the gradient of the bias.");
    if (!config.in_lds && (spec.specialized() || config.pipeline.engine == CopyEngine::Tma))
      fail("the specialized schedule and TMA need in_lds=yes here.");
    for (const int dim : spec.dims) products.push_back(score_product(spec, target, dim));
    std::vector<Stream> streams;
    for (const int i : {0, 1})
      streams.push_back(passing_stream(spec, kTermRoles[i], products[i], spec.dims[i]));
    for (int i = 0; config.in_lds && i < 2; ++i)
      streams.push_back(stream_of(spec, kTermRoles[2 + i],
                                  {config.tile[0], spec.padded(spec.dims[i])}, products[i].a(),
                                  Supply::EachStep));
    if (config.bias_ring) {
      Stream& bias = streams.emplace_back(bias_stream(spec, products[0].c(), Side::Queries));
      bias.supply = Supply::Once;
    }
    pipeline.emplace(plan_pipeline(spec, target, streams));
    // With a second buffer, the next job's bias arrives during this one.
    if (config.bias_ring && config.pipeline.stages > 1 &&
        pipeline->lds_bytes + bias_ring_bytes(spec) <= target.lds_bytes) {
      streams.back().buffers = 2;
      pipeline.emplace(plan_pipeline(spec, target, streams));
    }
    check_lds(pipeline->lds_bytes, target);
    pass = {Side::Queries, 1, pipeline->block_size,
            mapped_tensors(*pipeline, {kTermRoles.begin(), kTermRoles.begin() + streams.size()})};
  }

  std::vector<MmaLayouts> products;  // q k' and dout v'
  std::optional<PipelinePlan> pipeline;
  Pass pass{};
};

class TermsKernel {
 public:
  TermsKernel(Builder& b, const TermSpec& spec, const TermsPlan& plan)
      : b_(b),
        spec_(spec),
        height_(spec.config.tile[0]),
        width_(spec.config.tile[1]),
        a_(b, spec, plan.pass.maps, false),
        p_(term_signature(spec).declare(b)),
        team_(b, plan.products[0].threads()),
        products_{Mma(team_, plan.products[0], true), Mma(team_, plan.products[1], true)},
        pipe_(Pipeline::make(team_, plan.pipeline.value())) {}

  void build() {
    pipe_->run([&] {
      const Value own = b_.op(Opcode::BlockIdX);
      if (!spec_.config.persistent) return take(own);
      b_.loop(own, p_["jobs"], b_.op(Opcode::GridDimX), pipe_->carried(),
              [&](Value job) { take(job); });
    });
  }

 private:
  // Where a job's tile of the gradient is. Along an axis that is summed, that is 0.
  struct Corner {
    Value split, sequence, head, query, key;
  };

  void take(Value number) {
    const auto [lines, key_tile] = p_.divisor("key_tiles").divide(number);
    const auto [lanes, query_tile] = p_.divisor("query_tiles").divide(lines);
    const auto [outer, head] = p_.divisor("own_heads").divide(lanes);
    const auto [split, index] = p_.divisor("own_sequences").divide(outer);
    const Corner corner{split, index, head, query_tile * height_, key_tile * width_};
    sums_ = Tile::filled(scores(), b_.real(0), 1);
    multiplies_ = false;
    if (a_[Role::StartsQ]) {
      b_.loop(index, index + p_["summed_sequences"], b_.integer(1),
              pipe_->carried() + sums_.carried(),
              [&](Value each) { add_up(corner, sequence_at(a_, each + 1), b_.integer(1)); });
    } else {
      const Value zero = b_.integer(0);
      add_up(corner, {index, index, {zero, a_.length_q}, {zero, a_.length_k}},
             p_["summed_sequences"]);
    }
    if (multiplies_) write(corner, key_tile);
  }

  // The steps of `count` sequences of the same lengths, from `first` on.
  void add_up(const Corner& corner, const Sequence& first, Value count) {
    const Band band(a_, first, Side::Keys);
    Value from = band.first(corner.key) / height_;
    Value to = ir::ceil_div(band.end(min(corner.key + width_, first.keys.length) - 1), height_);
    if (!spec_.sums_queries) {
      from = max(from, corner.query / height_);
      to = min(to, corner.query / height_ + 1);
    }
    const Value tiles = select(corner.key < first.keys.length, max(to - from, 0), 0);
    const Divisor heads = p_.divisor("summed_heads");
    const auto [each, more] = a_.job_splits.divide(count * heads.value * tiles);
    const Value steps = scalarized(each + convert(corner.split < more, DType::I32));
    const Value before = corner.split * each + min(corner.split, more);

    const auto job_at = [&](Value step) {
      Value lane = before + min(step, steps - 1), tile = from;
      if (spec_.sums_queries) {
        const auto [outer, inner] = divide(lane, tiles);
        lane = outer;
        tile = from + inner;
      }
      const auto [sequence, member] = heads.divide(scalarized(lane));
      Job job{.sequence = first, .head = corner.head + member};
      if (!a_[Role::StartsQ]) job.sequence.index = job.sequence.batch = first.index + sequence;
      job.kv_head = a_.group.quotient(job.head);
      job.first_row = scalarized(tile * height_);
      job.rows = first.queries.length;
      return job;
    };
    std::vector<Loader> sources;
    for (size_t ring = 0; ring < pipe_->plan().rings.size(); ++ring)
      sources.emplace_back([&, ring](Value step, const Team& team, const Layout& layout) {
        return window(job_at(step), corner.key, ring, team, layout);
      });
    b_.branch(steps > 0, pipe_->carried() + sums_.carried(), [&] {
      pipe_->feed(steps, sources, [&] {
        multiplies_ = true;
        // The steps go along the axes that the bias is the same along.
        const Job job = job_at(b_.integer(0));
        Tile terms;
        if (spec_.config.bias_ring) {
          terms = bias_tile(job, corner.key)
                      .read(team_, pipe_->acquire(kTermBias)[0], scores(), Side::Queries);
        } else if (!spec_.of_slopes) {
          terms = Logits(spec_, a_, job).terms(scores(), elements(job, corner.key));
        }
        b_.loop(b_.integer(0), steps, b_.integer(1), pipe_->carried() + sums_.carried(),
                [&](Value step) { take_step(job_at(step), corner.key, terms); });
        if (spec_.config.bias_ring) pipe_->release(kTermBias);
      });
      if (!spec_.specialized()) team_.sync();
    });
  }

  Window window(const Job& job, Value key, size_t ring, const Team& team,
                const Layout& layout) const {
    if (ring == kTermBias) return bias_tile(job, key).window(a_.map(ring), layout.shape());
    const int dim = spec_.dims[ring % 2];
    RowRange rows =
        ring < 2 ? RowRange{kTermRoles[ring], job.kv_head, key, job.sequence.keys.length, dim}
                 : RowRange{kTermRoles[ring], job.head, job.first_row, job.rows, dim};
    rows.map = a_.map(ring);
    return window_of(a_, job.sequence, rows, team, layout);
  }

  BiasTile bias_tile(const Job& job, Value key) const {
    return {a_, job.sequence, job.head, job.first_row, key};
  }

  const Layout& scores() const { return products_[0].c(); }

  Elements elements(const Job& job, Value key) const {
    const Point own = team_.origin(scores());
    return [row = job.first_row + own[0], column = key + own[1], head = job.head](Coord at) {
      return Element{row + at[0], head, column + at[1]};
    };
  }

  void take_step(const Job& job, Value key, const Tile& terms) {
    const Sequence& sequence = job.sequence;
    const Tile rows = indices(team_, scores().collapsed(1), 0);
    const auto statistic = [&](Statistic which) {
      return map(rows, [&](Value row) {
        const Value token = sequence.queries.start + min(job.first_row + row, job.rows - 1);
        return a_[Role::Stats].load(place_of(which, sequence.batch, job.head, token));
      });
    };
    const Tile offsets = statistic(Statistic::Offset), deltas = statistic(Statistic::Delta);
    const Tile tops = statistic(Statistic::Top), rests = statistic(Statistic::Rest);
    std::array<Tile, 2> products;
    pipe_->begin_turn();
    for (const size_t i : {0, 1}) {
      const Layout held = products_[i].a_in_registers();
      const Operand left = spec_.config.in_lds
                               ? pipe_->acquire(2 + i)[0]
                               : load(team_, window(job, key, 2 + i, team_, held), held);
      products[i] = products_[i](left, pipe_->acquire(i)[0]);
    }
    pipe_->end_turn();
    KeepMask keep;
    if (spec_.dropout)
      keep =
          Dropout(team_, a_, sequence).mask(scores(), Side::Queries, job.head, job.first_row, key);
    for (const size_t i : {0, 1}) products[i] = products_[i].result(products[i]);
    for (size_t ring = 0; ring < (spec_.config.in_lds ? 4 : 2); ++ring) pipe_->release(ring);

    const Logits logits(spec_, a_, job);
    const Elements at = elements(job, key);
    Tile x = logits.hide_blocks(logits.apply(products[0], at, nullptr, terms), at);
    const auto is_set = [](Value shift) { return equal(shift, 0.0) ^ 1; };
    b_.branch(seldom(any_lane(any_slot(tops, is_set) | any_slot(rests, is_set))), x.carried(),
              [&] { x = x - tops - rests; });
    cut(x, job, key);

    Tile gaps = products[1].rearranged(scores(), 1);
    gaps = (spec_.dropout ? keep.apply(gaps) : gaps) + deltas;
    const Tile weights = map(x, offsets, [](Value logit, Value offset) {
      return ir::each(Opcode::Exp2, fma(logit, std::numbers::log2e, offset));
    });
    int slot = 0;
    sums_ = each_element(sums_, [&](Value sum, Coord place) {
      Value gap = gaps.slots(slot, 1);
      if (const auto [query, head, column] = at(place); spec_.of_slopes)
        gap = gap * ir::magnitude(convert(query + sequence.shift() - column, DType::F32));
      // A hidden key's value may hold anything.
      const Value weight = weights.slots(slot++, 1);
      return select(equal(weight, 0.0), sum, fma(weight, gap, sum));
    });
  }

  // Hides what is outside the band, the sequence or its range of keys.
  void cut(Tile& logits, const Job& job, Value key) const {
    const Band band(a_, job.sequence, Side::Queries);
    const Point own = team_.origin(scores());
    const Value last = job.first_row + height_ - 1;
    b_.branch(band.cuts(job.first_row, last, key, width_) | (last >= job.rows), logits.carried(),
              [&] {
                const auto token = [&](int offset) {
                  const Value row = job.first_row + own[0] + offset;
                  return select(row < job.rows, row, kBlindToken);
                };
                logits = band.apply(logits, token, key + own[1]);
              });
    if (!a_[Role::KeyRanges]) return;
    const auto bound = [&](int which) {
      return a_.clamped(Role::KeyRanges, {job.sequence.index, b_.integer(which)}, 0, a_.length_k);
    };
    const Value first = bound(0) - key, end = bound(1) - key;
    b_.branch((first > 0) | (end < width_), logits.carried(), [&] {
      logits = each_element(logits, [&](Value x, Coord at) {
        return select((own[1] + at[1] >= first) & (own[1] + at[1] < end), x, kHidden);
      });
    });
  }

  void write(const Corner& corner, Value key_tile) const {
    Tile result = sums_;
    if (spec_.sums_keys) result = reduce(team_, result, 1, std::plus());
    if (spec_.sums_queries) result = reduce(team_, result, 0, std::plus());
    Value unit = b_.real((spec_.of_slopes ? -1 : 1) / Units(spec_).weight);
    if (spec_.dropout) unit = unit * a_.keep_scale;
    result = map(result, [&](Value x) { return x * unit; });
    result = result.rearranged(result.layout(), result.layout().run_length(1, 2));
    const Value slot =
        spec_.sums_keys ? corner.split * p_.divisor("key_tiles").value + key_tile : corner.split;
    const TensorView& view = p_.tensor("gradient");
    const TensorView matrix = view.at(0, slot).at(0, corner.sequence).at(0, corner.head);
    const Point origin = {corner.query, spec_.sums_keys ? b_.integer(0) : corner.key};
    result = convert(result, view.dtype());
    // An atom leaves a lane only a few neighbours, so they go through LDS to be stored in lines.
    if (!spec_.sums_keys && !spec_.sums_queries && spec_.specialized() && view.form.width > 2) {
      const Layout lines = Layout::spread(result.shape(), 1, view.form.width, team_.threads());
      if (has_room_to_relayout(team_, result, lines)) result = relayout(team_, result, lines);
    }
    store(team_, matrix.window(origin, result.shape()), result);
  }

  Builder& b_;
  const TermSpec& spec_;
  int height_, width_;
  Arguments a_;
  Parameters p_;
  Team team_;
  std::array<Mma, 2> products_;
  std::unique_ptr<Pipeline> pipe_;
  Tile sums_;
  bool multiplies_ = false;  // the waves that are being built do, and are not those that only copy
};

}  // namespace

std::vector<Setting> settings_of(TermSpec& spec) {
  std::vector<Setting> all = settings_of(static_cast<Spec&>(spec));
  all.insert(all.end(), {{"of_slopes", spec.of_slopes},
                         {"sums_queries", spec.sums_queries},
                         {"sums_keys", spec.sums_keys},
                         tensor_setting("gradient", spec.gradient)});
  return all;
}

Signature term_signature(const TermSpec& spec) {
  Signature signature;
  signature.tensor("gradient", spec.gradient.dtype, 5, spec.gradient.memory, {3, 4});
  for (const char* name :
       {"key_tiles", "query_tiles", "own_heads", "own_sequences", "summed_heads"})
    signature.divisor(name);
  return signature.integers({"summed_sequences", "jobs"});
}

Pass terms_pass(const TermSpec& spec, const Target& target) { return TermsPlan(spec, target).pass; }

ir::KernelDef build_terms(const TermSpec& spec, const Target& target) {
  const TermsPlan plan(spec, target);
  Builder b(kernel_name(spec.of_slopes ? "attention_dslopes" : "attention_dbias", spec), &target);
  b.definition().block_size = plan.pass.block_size;
  b.definition().min_waves = spec.config.min_waves;
  TermsKernel(b, spec, plan).build();
  return std::move(b).finish();
}

// A workgroup takes the rows of one head of one entry of q's first axis, which is its slot.
ir::KernelDef build_sink_terms(const TermSpec& spec, const Target& target) {
  check_spec(spec, target, {Role::Lse, Role::Stats, Role::Sinks});
  require_float("the gradient", spec.gradient.dtype);
  Builder b("attention_dsinks", &target);
  b.definition().block_size = kSinkThreads;
  const Arguments a(b, spec, {}, false);
  const Parameters p = term_signature(spec).declare(b);
  const Team team(b, kSinkThreads);
  const auto [batch, head] = p.divisor("own_heads").divide(b.op(Opcode::BlockIdX));
  const Value sink = a.real(Role::Sinks, {head});
  Value sum = b.real(0);
  b.loop(team.thread(), a.length_q, b.integer(kSinkThreads), {&sum}, [&](Value token) {
    const Value lse = a[Role::Lse].load({batch, head, token});
    Value delta = a[Role::Stats].load(place_of(Statistic::Delta, batch, head, token));
    if (spec.has(Role::StartsQ)) {  // at a token of no sequence, dout may hold anything
      const Value first = a.clamped(Role::StartsQ, {b.integer(0)}, 0, a.length_q);
      const Value end = a.clamped(Role::StartsQ, {a.batch}, 0, a.length_q);
      delta = select(equal(delta, delta) | ((token >= first) & (token < end)), delta, 0.0);
    }
    const Value weight = select(equal(sink, lse), 1.0, ir::exp(sink - lse));
    sum = select(equal(sink, kHidden), sum, fma(weight, delta, sum));
  });
  sum = reduce_team(team, sum, std::plus());
  if (spec.dropout) sum = sum * a.keep_scale;
  b.when(equal(team.thread(), 0),
         [&] { p.tensor("gradient").store({batch, {}, head}, convert(sum, spec.gradient.dtype)); });
  return std::move(b).finish();
}

}  // namespace rocke::attention
