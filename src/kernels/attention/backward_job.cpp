#include "kernels/attention/backward_job.h"

#include <algorithm>

#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/tile_order.h"

namespace rocke::attention {
namespace {

using namespace tile;

// A pair, to nearest even. A NaN among sums of 16-bit products has no low bits that could carry, so
// this needs no test for one.
Value rounded_sums(Value pair, DType dtype) {
  if (dtype != DType::BF16 || pair.builder->target()->has(Feature::PackedConversions))
    return convert(pair, dtype);
  const auto high = [&](int i) {
    const Value bits = bitcast(slice(pair, i), DType::I32);
    return slice(bitcast(bits + 0x7FFF + (bits >> 16 & 1), ir::Type::vector(DType::I16, 2)), 1);
  };
  return bitcast(ir::pack(std::array{high(0), high(1)}), ir::Type::vector(dtype, 2));
}

}  // namespace

Role Sweep::passing(int i) const {
  return side == Side::Keys ? (i == 0 ? Role::Q : Role::Dout) : (i == 0 ? Role::K : Role::V);
}

Role Sweep::kept(int i) const {
  return Sweep{side == Side::Keys ? Side::Queries : Side::Keys, sums}.passing(i);
}

int Sweep::parts(const Spec& spec) const {
  return std::max(sums[0] ? spec.parts(spec.dims[0]) : 1, sums[1] ? spec.parts(spec.dims[1]) : 1);
}

std::vector<Sweep> sweeps_of(const Spec& spec) {
  const bool dk = spec.has(Role::Dk) || spec.has(Role::DkParts);
  const bool dv = spec.has(Role::Dv) || spec.has(Role::DvParts);
  std::vector<Sweep> sweeps;
  if (dk && dv && spec.config.separate)
    sweeps = {{Side::Keys, {true, false}}, {Side::Keys, {false, true}}};
  else if (dk || dv)
    sweeps = {{Side::Keys, {dk, dv}}};
  if (spec.has(Role::Dq)) sweeps.push_back({Side::Queries, {true, false}});
  return sweeps;
}

BackwardJob::BackwardJob(const Team& team, const Spec& spec, const Arguments& a, const Sweep& sweep,
                         const Job& job)
    : job(job),
      team_(team),
      spec_(spec),
      a_(a),
      sweep_(sweep),
      keys_(sweep.side == Side::Keys),
      band_(a, job.sequence, sweep.side),
      last_row_(min(job.first_row + spec.config.tile[0], job.rows) - 1) {
  const int width = spec.config.tile[1];
  first = scalarized(band_.first(job.first_row));
  if (keys_ || spec.has(sweep.list()))
    first = first / width * width;
  else if (spec.dropout || spec.config.bias_ring)
    first = first / kDropoutGrain * kDropoutGrain;
  end = scalarized(max(band_.end(last_row_), first));
  const Value tiles = max(ir::ceil_div(end - first, width), 1);
  start_ = descends() ? first + (tiles - 1) * width : first;
  steps = keys_ ? tiles * a.group.value : tiles;
  const bool split = keys_ && (spec.has(Role::DkParts) || spec.has(Role::DvParts));
  if (lists())
    steps = scalarized(listed(team.builder().integer(0)));
  else if (!split)
    return;
  if (split) {
    const auto [each, more] = divide(steps, a.splits);
    steps = scalarized(each + convert(job.split < more, DType::I32));
    const Value own = deals_steps() ? job.split : job.split * each + min(job.split, more);
    first_step_ = scalarized(select(steps > 0, own, 0));
  }
  // A job that is left no step takes one past the end, where all is hidden.
  const Span& other = keys_ ? job.sequence.queries : job.sequence.keys;
  const Value past = ir::ceil_div(other.length, width) * width;
  start_ = select(steps > 0, start_, past);
  first = select(steps > 0, first, past);
  end = select(steps > 0, end, past);
  steps = max(steps, 1);
}

Value BackwardJob::listed(Value index) const {
  const Value head = keys_ ? job.kv_head : job.head;
  return a_[sweep_.list()].load({job.sequence.batch, head, job.tile, index});
}

Passing BackwardJob::at(Value step) const { return at_entry(entry(step)); }

Value BackwardJob::entry(Value step) const {
  if (lists()) step = min(step, steps - 1);
  if (first_step_) step = first_step_ + (deals_steps() ? step * a_.splits : step);
  return lists() ? listed(step + 1) : step;
}

Passing BackwardJob::at_entry(Value entry) const {
  const int width = spec_.config.tile[1];
  Value step = entry, partly_hidden;
  if (lists()) {
    entry = scalarized(entry);
    step = entry & (kPartlyHidden - 1);
    partly_hidden = entry >= kPartlyHidden;
  }
  if (!keys_) return {first + step * width, job.head, partly_hidden};
  const auto [tile, member] = a_.group.divide(step);
  return {start_ + tile * (descends() ? -width : width), job.head + member, partly_hidden};
}

RowRange BackwardJob::kept_rows(int i) const {
  return {sweep_.kept(i), keys_ ? job.kv_head : job.head, job.first_row, job.rows, spec_.dims[i]};
}

RowRange BackwardJob::passing_rows(int i, const Passing& at) const {
  return {sweep_.passing(i), keys_ ? at.head : job.kv_head, at.position, end, spec_.dims[i]};
}

// A tensor map has the two of a pair as one axis with the heads.
Window BackwardJob::statistics(Statistic statistic, const Passing& at, Value map) const {
  Builder& b = team_.builder();
  const Sequence& sequence = job.sequence;
  const TensorView& view = a_[Role::Stats];
  const Index start = place_of(statistic, sequence.batch, at.head, sequence.queries.start);
  const TensorView row{view.pointer(start),
                       view.form,
                       {b.integer(1), sequence.queries.length},
                       {convert(sequence.queries.length, DType::I64), view.strides[3]},
                       map,
                       {sequence.batch, start[1]}};
  Window window = row.window({b.integer(0), at.position}, {1, spec_.config.tile[1]});
  if (map && start[2]) window.map_origin[1] = start[2];
  return window;
}

Value BackwardJob::has_queries(const Passing& at) const {
  return at.position < min(end, job.sequence.queries.length);
}

Value BackwardJob::first_column(int i) const {
  return sweep_.parts(spec_) == 1 ? Value() : job.part * spec_.part(spec_.dims[i]);
}

void BackwardJob::clear_padding(const SharedTile& tile, Value position) const {
  if (!a_[Role::KeyRanges] || spec_.config.pipeline.engine != CopyEngine::Tma) return;
  const Span& keys = job.sequence.keys;
  const Value held = max(keys.length - position, 0);
  team_.builder().when(seldom((held < tile.layout.shape[0]) & (keys.cut_after > 0)),
                       [&] { clear_rows(team_, tile, held); });
}

Value BackwardJob::has_coarse_row() const {
  if (keys_ && !first_step_) return meets_coarse_row(a_, job, Side::Keys, first, end);
  if (keys_) {
    const Value one = at(team_.builder().integer(0)).position, other = at(steps - 1).position;
    return meets_coarse_row(a_, job, Side::Keys, min(one, other),
                            min(max(one, other) + spec_.config.tile[1], end));
  }
  return meets_coarse_row(a_, job, Side::Queries, job.first_row,
                          select(end > first, last_row_ + 1, 0));
}

Tile statistic_of_rows(const Team& team, const Arguments& a, const Job& job, Statistic which,
                       const Layout& layout) {
  return map(indices(team, layout.collapsed(1), 0), [&](Value row) {
    const Value token = job.sequence.queries.start + min(job.first_row + row, job.rows - 1);
    return a[Role::Stats].load(place_of(which, job.sequence.batch, job.head, token));
  });
}

// The branches that most steps skip start from this. It seems to change with the step, or what
// follows from it would be computed before the loop, and hold registers through it.
Value BackwardJob::varying_zero(const Passing& at) const {
  return team_.builder().op(Opcode::Opaque, {at.position}) >> 31;
}

// Where the queries are columns, each lane reads for one of 32 and tells the others, which takes
// few registers. No thread's first column is past 32, nor adds a carry to it.
Tile BackwardJob::shifted(Tile scores, const Passing& at) const {
  Builder& b = team_.builder();
  const Value zero = varying_zero(at);
  const Value thread = team_.thread() + zero;
  const Point own = place(scores.layout().threads(), thread);
  const Span& queries = job.sequence.queries;
  for (const Statistic which : {Statistic::Top, Statistic::Rest}) {
    const auto of_query = [&](Value query) {
      const Value token = queries.start + max(min(query, queries.length - 1), 0);
      const Index index = place_of(which, job.sequence.batch + zero, at.head + zero, token);
      return a_[Role::Stats].load(index);
    };
    if (!keys_) {
      const Tile column = Tile::filled(scores.layout().collapsed(1), zero, 1);
      scores = scores - each_element(column, [&](Value, Coord slot) {
                 return of_query(job.first_row + own[0] + slot[0]);
               });
      continue;
    }
    std::vector<Value> held;
    for (int column = 0; column < scores.shape()[1]; column += 32)
      held.push_back(bitcast(of_query(at.position + column + thread % 32), DType::I32));
    scores = each_element(scores, [&](Value x, Coord slot) {
      const Value from = b.op(Opcode::Opaque, {own[1]}) + slot[1] % 32;
      const Value shift = b.op(Opcode::Shuffle, {held[slot[1] / 32], from});
      x = b.op(Opcode::Opaque, {x - bitcast(shift, DType::F32)});
      team_.fence_schedule();
      return x;
    });
  }
  return scores;
}

// A first row that sees nothing cuts every step, which leaves each step one comparison.
Value BackwardJob::is_cut(const Passing& at, Value always) const {
  const auto [height, width] = spec_.config.tile;
  const Value low =
      select(always | (job.first_row + height > job.rows), kBlindToken, job.first_row);
  return band_.cuts(low, last_row_, at.position, width);
}

Tile BackwardJob::cut(const Tile& scores, const Passing& at) const {
  const Point own = place(scores.layout().threads(), team_.thread() + varying_zero(at));
  const auto token = [&](int offset) {
    const Value row = job.first_row + own[0] + offset;
    return select(row < job.rows, row, kBlindToken);
  };
  return band_.apply(scores, token, at.position + own[1]);
}

Elements BackwardJob::elements(const Layout& scores, const Passing& at, bool rare) const {
  const Point own =
      rare ? place(scores.threads(), team_.thread() + varying_zero(at)) : team_.origin(scores);
  return [keys = keys_, row = job.first_row + own[0], column = at.position + own[1],
          head = at.head](Coord slot) {
    return keys ? Element{column + slot[1], head, row + slot[0]}
                : Element{row + slot[0], head, column + slot[1]};
  };
}

KeepMask BackwardJob::keep_mask(const Dropout& dropout, const Layout& scores,
                                const Passing& at) const {
  return dropout.mask(scores, sweep_.side, at.head, keys_ ? at.position : job.first_row,
                      keys_ ? job.first_row : at.position);
}

void BackwardJob::write(const RowWriter& writer, int i, const Tile& sums) const {
  const Units units(spec_);
  const double unit = 1 / units.weight / (i == 0 ? units.gap : 1);
  Tile result = sums.rearranged(sums.layout(), 2);
  if (unit != 1) result = map(result, [&](Value x) { return x * unit; });
  Value scale = i == 0 ? a_.scale : Value();
  if (spec_.dropout) scale = scale ? scale * a_.keep_scale : a_.keep_scale;
  if (scale) result = map(result, [&](Value x) { return x * splat(scale, 2); });
  // Tokens of no sequence may hold NaN, which a weight of zero does not remove.
  if (i == 0 && a_[Role::StartsQ])
    result =
        map(result, [&](Value x) { return select(end > first, x, x.builder->zero(x.type())); });
  RowRange rows = kept_rows(i);
  rows.column = first_column(i);
  rows.role = i == 0 ? Role::DkParts : Role::DvParts;
  const bool split = keys_ && spec_.has(rows.role);
  if (split)
    rows.head = rows.head * a_.splits + job.split;
  else
    rows.role = !keys_ ? Role::Dq : i == 0 ? Role::Dk : Role::Dv;
  if (!split) result = map(result, [&](Value x) { return rounded_sums(x, spec_.dtype()); });
  // Nothing else runs while the woven kernel stores, so it goes through LDS to write whole lines.
  if (spec_.config.woven) {
    const Layout lines =
        Layout::spread(result.shape(), 1, kChunkBytes / bytes(result.dtype()), team_.threads());
    if (has_room_to_relayout(team_, result, lines)) result = relayout(team_, result, lines);
  }
  (split ? RowWriter(team_, Value()) : writer).write(a_, job.sequence, rows, result);
}

Layout by_eights(int rows, int columns, int threads) {
  return {{{8, 1, 8}, {threads / 8, 0, 1}},
          {{8, 1, 1}, {ceil_div(columns, 64), 1, 64}, {rows * 8 / threads, 0, threads / 8}}};
}

Sequence dense_sequence(const Arguments& a, Value batch) {
  Builder& b = *batch.builder;
  Sequence sequence{batch, batch, {b.integer(0), a.length_q}, {b.integer(0), a.length_k}};
  if (a[Role::KeyRanges]) keep_to_range(a, sequence);
  return sequence;
}

void for_each_own_job(const Arguments& a, const Spec& spec, const Sweep& sweep,
                      const Carried& carried, const std::function<void(const Job&)>& work) {
  for_each_job(a, spec.config, sweep.side, sweep.parts(spec), carried, [&](const Job& job) {
    if (sweep.side == Side::Queries || !a[Role::KeyRanges]) return work(job);
    job.rows.builder->branch(job.first_row < job.rows, carried, [&] { work(job); });
  });
}

double count_jobs_together(const Problem& problem, const Spec& spec) {
  double jobs = 0;
  for (const Sweep& sweep : sweeps_of(spec)) {
    const bool keys = sweep.side == Side::Keys;
    const int64_t tiles =
        ceil_div<int64_t>(keys ? problem.length_k : problem.length_q, spec.config.tile[0]);
    jobs +=
        static_cast<double>(tiles * (keys ? problem.splits : problem.group)) * sweep.parts(spec);
  }
  return jobs * static_cast<double>(problem.batch * problem.kv_heads);
}

// The jobs of a band of KV heads are neighbours, so they meet in L2. Those on keys are the longer
// and come first, and those on queries fill the GPU up. A band has enough jobs to cover its
// longest, and the one that is short of heads is taken first.
void for_each_sweep(const Arguments& a, const Spec& spec,
                    const std::function<void(size_t, const Job&)>& work) {
  constexpr int kTilesOfBand = 256;
  Builder& b = *a.batch.builder;
  const std::vector<Sweep> sweeps = sweeps_of(spec);
  const int height = spec.config.tile[0];
  const Value zero = b.integer(0);
  const Value key_tiles = ir::ceil_div(a.length_k, height);
  const Value query_tiles = ir::ceil_div(a.length_q, height);
  int key_kinds = 0;  // sweeps and their parts
  for (const Sweep& sweep : sweeps) key_kinds += sweep.side == Side::Keys ? sweep.parts(spec) : 0;
  const int query_parts = spec.has(Role::Dq) ? sweeps.back().parts(spec) : 0;
  const Value key_units = key_tiles * a.splits * key_kinds;
  const Value units = key_units + query_tiles * a.group.value * query_parts;

  const Value lanes = a.batch * a.kv_heads;
  const Value halvings = 32 - b.op(Opcode::LeadingZeros, {key_tiles});
  const Value band =
      min(max(b.integer(2 * int64_t{kTilesOfBand}) >> halvings, spec.config.band), lanes);
  const auto [bands, within] =
      divide(b.op(Opcode::GridDimX) - 1 - b.op(Opcode::BlockIdX), units * band);
  const auto [left, member] = divide(within, min(lanes - bands * band, band));
  const auto [batch, kv_head] = divide(bands * band + member, a.kv_heads);
  const Value unit = units - 1 - left;
  const Sequence sequence = dense_sequence(a, batch);

  int kind = 0;
  for (size_t i = 0; i < sweeps.size(); ++i) {
    const bool keys = sweeps[i].side == Side::Keys;
    const int parts = sweeps[i].parts(spec);
    const Value own = keys ? unit : unit - key_units;
    const int kinds = keys ? key_kinds : parts;
    const Value part = own % kinds - (keys ? kind : 0);
    kind += parts;
    const Value taken = keys ? (unit < key_units) & (part >= 0) & (part < parts) : own >= 0;
    b.when(scalarized(convert(taken, DType::I32)) > 0, [&] {
      const auto [rank, copy] = keys ? divide(own / kinds, a.splits) : a.group.divide(own / kinds);
      const Value tile = keys ? rank : query_tiles - 1 - rank;
      const Job job{.sequence = sequence,
                    .head = kv_head * a.group.value + (keys ? zero : copy),
                    .kv_head = kv_head,
                    .tile = tile,
                    .first_tile = zero,
                    .first_row = tile * height,
                    .rows = keys ? sequence.keys.length : a.length_q,
                    .split = keys ? copy : zero,
                    .part = part};
      if (!keys || !a[Role::KeyRanges]) return work(i, job);
      b.when(job.first_row < job.rows, [&] { work(i, job); });
    });
  }
}

}  // namespace rocke::attention
