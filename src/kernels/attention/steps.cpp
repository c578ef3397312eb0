#include "kernels/attention/steps.h"

#include <map>

#include "kernels/attention/balance.h"
#include "kernels/attention/dropout.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// No slot is read before the first key that a query of the sequence sees.
Steps banded_steps(const Assignment& work) {
  const Arguments& a = work.a;
  const Job& job = work.job;
  const int width = work.spec.config.tile[1];
  const bool invariant = work.spec.invariant;
  Value first = work.band.first(work.first_token);
  const Value unseen = max(work.band.end(work.last_token), first);
  if ((work.spec.dropout || work.spec.config.bias_ring) && !invariant)
    first = select(first < unseen, first & -kDropoutGrain, first);
  Value end = unseen, from = job.first_key, to = job.end_key, begin;
  if (!from && a[Role::Parts] && invariant) {
    from = job.split * kSegment;
    to = from + kSegment;
  } else if (!from && a[Role::Parts]) {
    const Value share = (ir::ceil_div(end - first, width) + a.splits - 1) / a.splits * width;
    first = min(first + job.split * share, end);
    end = min(first + share, end);
  }
  if (from || invariant) {
    // The steps keep to the grid that the keys were divided on. An empty job is past all keys.
    const Value origin = invariant ? first.builder->integer(0) : from;
    if (from) first = max(first, from);
    if (from) end = min(end, to);
    if (invariant) begin = scalarized(first);
    const Value some = first < end;
    first = select(some, origin + (first - origin) / width * width, unseen);
    end = select(some, end, unseen);
  }
  first = scalarized(first);
  end = scalarized(end);
  return {max(ir::ceil_div(end - first, width), 1), begin, end,
          [=](Value step) { return std::pair(first + step * width, Value()); }};
}

Steps listed_steps(const Assignment& work) {
  const auto entry = [&a = work.a, &job = work.job](Value index) {
    return scalarized(a[Role::Lists].load({job.sequence.batch, job.head, job.tile, index}));
  };
  const Value count = entry(work.job.tile.builder->integer(0));
  const Value end = scalarized(work.band.end(work.last_token));
  return {max(count, 1), {}, end, [=](Value step) {
            const Value listed = select(step < count, entry(min(step + 1, count)), end);
            return std::pair(listed & (kPartlyHidden - 1), listed >= kPartlyHidden);
          }};
}

}  // namespace

Assignment::Assignment(const Spec& given, const Arguments& arguments, const Job& own)
    : spec(given),
      a(arguments),
      job(own),
      queries{.role = Role::Q,
              .head = job.head,
              .first = job.first_row,
              .end = job.rows,
              .dim = spec.dims[0],
              .packed = spec.config.pack},
      band(a, job.sequence, Side::Queries),
      first_token(token_and_head(a, queries, job.first_row)[0]),
      last_token(
          token_and_head(a, queries, min(job.first_row + spec.config.tile[0], job.rows) - 1)[0]) {
  steps = a[Role::Lists] ? listed_steps(*this) : banded_steps(*this);
}

RowRange Assignment::keys(Role role, Value step) const {
  return {.role = role,
          .head = job.kv_head,
          .first = steps.at(step).first,
          .end = steps.end,
          .dim = spec.dims[role == Role::K ? 0 : 1],
          .begin = steps.begin};
}

std::array<Value, 2> Assignment::row(Value offset) const {
  return token_and_head(a, queries, min(job.first_row + offset, job.rows - 1));
}

Masks::Masks(const Team& team, const Assignment& work, bool finds_gaps)
    : team_(team), work_(work), logits_(work.spec, work.a, work.job) {
  if (work.a[Role::Table] && finds_gaps)
    missing_.emplace(work.a, work.job.sequence, work.steps.at(team.builder().integer(0)).first,
                     work.steps.end);
}

void Masks::fetch(Value step) {
  key_terms_.clear();
  if (!work_.spec.bias_by_key) return;
  const Job& job = work_.job;
  const Value key = work_.steps.at(step).first + team_.builder().op(Opcode::LaneId);
  for (int column = 0; column < work_.spec.config.tile[1]; column += team_.target().wave_size) {
    const BiasIndex at(work_.a, job.sequence, Side::Keys, key + column);
    key_terms_.push_back(work_.a[Role::Bias].load({job.sequence.index, job.head, {}, at.index}));
  }
}

// Most steps of a padding mask hide nothing.
void Masks::hide_keys(Tile& logits) const {
  Builder& b = team_.builder();
  std::vector<Value> shown;
  Value some = b.integer(0, DType::I1);
  for (const Value term : key_terms_) some = some | equal(term, 0);
  b.branch(any_lane(some), logits.carried(), [&] {
    for (const Value term : key_terms_)
      shown.push_back(b.op(Opcode::Ballot, {convert(term, DType::I1)}));
    logits = hide_columns(team_, logits, shown, team_.target().wave_size);
  });
}

// Nor do they add anything. No thread's first column is past 32, or adds a carry to it.
void Masks::add_key_terms(Tile& logits, Value& factor) const {
  Builder& b = team_.builder();
  const int lanes = team_.target().wave_size;
  std::vector<Value> terms;
  Value some = b.integer(0, DType::I1);
  for (const Value term : key_terms_)
    some = some | (equal(terms.emplace_back(convert(term, DType::F32)), 0.0) ^ 1);
  some = any_lane(some);
  const Value scale = logits_.deferred();
  if (scale) factor = select(some, 1.0, scale);
  b.branch(some, logits.carried(), [&] {
    const Value own = team_.origin(logits.layout())[1];
    std::map<int, Value> by_column;
    logits = each_element(logits, [&](Value x, Coord at) {
      Value& term = by_column[at[1]];
      if (!term) {
        const Value word = bitcast(terms[at[1] / lanes], DType::I32);
        term = bitcast(b.op(Opcode::Shuffle, {word, own + at[1] % lanes}), DType::F32);
      }
      return with_bias(scale ? x * scale : x, term);
    });
  });
}

Tile Masks::apply(const Tile& scores, Value step, Gaps gaps, Value* factor,
                  const Tile& bias) const {
  Builder& b = team_.builder();
  const auto [first_key, partly_hidden] = work_.steps.at(step);
  const Point own = team_.origin(scores.layout());
  const Value first = first_key, column = first + own[1];
  std::map<int, std::array<Value, 2>> rows;
  const Layout lines = scores.layout().collapsed(1);
  for (int slot = 0; slot < lines.slot_count(); ++slot)
    rows[lines.at(0, slot)[0]] = work_.row(own[0] + lines.at(0, slot)[0]);
  const Elements elements = [&](Coord at) {
    return Element{rows.at(at[0])[0], rows.at(at[0])[1], column + at[1]};
  };
  if (missing_)
    gaps = {missing_->any(), [&](const Tile& all) { return missing_->hide(team_, all, first); }};

  Tile result = logits_.apply(scores, elements, nullptr, bias);
  if (work_.spec.bias_by_key)
    key_terms_.at(0).type() == DType::I8 ? hide_keys(result) : add_key_terms(result, *factor);
  const Value cut =
      work_.band.cuts(work_.first_token, work_.last_token, first, work_.spec.config.tile[1]);
  b.branch(seldom(gaps.any ? cut | gaps.any : cut), result.carried(), [&] {
    result = work_.band.apply(result, [&](int row) { return rows.at(row)[0]; }, column);
    if (gaps.any) b.branch(gaps.any, result.carried(), [&] { result = gaps.hide(result); });
  });
  if (partly_hidden)
    b.branch(partly_hidden, result.carried(),
             [&] { result = logits_.hide_blocks(result, elements); });
  return result;
}

void Masks::prepare(Operand& queries) const {
  const Value factor = logits_.query_factor();
  if (!factor) return;
  Builder& b = team_.builder();
  const Spec& spec = work_.spec;
  const auto times = [&](const Tile& tile) {
    return map(tile, [&](Value x) {
      return convert(convert(x, DType::F32) * splat(factor, x.type().count), spec.dtype());
    });
  };
  const Value needed = any_lane(equal(factor, 1.0) ^ 1);
  if (Tile* held = std::get_if<Tile>(&queries))
    return b.branch(needed, held->carried(), [&] { *held = times(*held); });
  const SharedTile& shared = std::get<SharedTile>(queries);
  const Layout piece = Layout::spread({spec.config.tile[0], 32}, 1, 8, team_.threads());
  b.when(needed, [&] {
    team_.sync();
    for (int column = 0; column < shared.layout.shape[1]; column += 32)
      store(team_, shared, times(load(team_, shared, piece, {0, column})), {0, column});
    if (spec.specialized()) b.op(Opcode::FenceAsync);
    team_.sync();
  });
}

}  // namespace rocke::attention
