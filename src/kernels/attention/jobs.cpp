// A lane is one head of one sequence, or a split or a part of that. Jobs are numbered through a
// band of lanes, from the longest tiles to the shortest, and then through the next band.
//
// Persistent workgroups take the numbers in turn. Under a causal mask they fold a lane: a unit is a
// long tile and the short one that makes it up to a common length. Whole units would leave much of
// the GPU idle in the last round, so those of the last two rounds are unfolded again. Their tiles
// are dealt out by length, forwards and backwards in turn:
//
//   workgroup 0   | 8 | 1 | 8 | 1 |   | 8 | 3 | 2 |
//   workgroup 1   | 7 | 2 | 7 | 2 |   | 7 | 4 | 1 |
//   workgroup 2   | 6 | 3 | 6 | 3 |   | 6 | 5 |
#include "kernels/attention/jobs.h"

#include <algorithm>

#include "kernels/attention/balance.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr int kSearchBits = 5;  // 32 lanes each try one place
constexpr int kSearchLanes = 1 << kSearchBits;

Value total_of(const Arguments& a, Side side) {
  return side == Side::Queries ? a.length_q : a.length_k;
}

// Where sequence `number` is said to start, counting the tokens before the first as number 0.
Value given_start(const Arguments& a, Side side, Value number) {
  const Value start = a.clamped(side == Side::Queries ? Role::StartsQ : Role::StartsK,
                                {min(max(number - 1, 0), a.batch)}, -kMaxLength, kMaxLength);
  return select(equal(number, 0), 0, select(number > a.batch + 1, total_of(a, side), start));
}

Value inside(const Arguments& a, Side side, Value token) {
  return max(min(token, total_of(a, side)), 0);
}

Value unless_by_lane(Value x, bool by_lane) { return by_lane ? x : scalarized(x); }

Span span_of(const Arguments& a, Side side, Value number, bool by_lane) {
  const Value first = unless_by_lane(given_start(a, side, number), by_lane);
  const Value last = unless_by_lane(given_start(a, side, number + 1), by_lane);
  const Value start = unless_by_lane(inside(a, side, first), by_lane);
  return {start, unless_by_lane(max(inside(a, side, last), start) - start, by_lane),
          max(0 - first, 0), max(last - total_of(a, side), 0), inside(a, side, last) < start};
}

}  // namespace

void keep_to_range(const Arguments& a, Sequence& sequence) {
  Builder& b = *a.batch.builder;
  const auto bound = [&](int which, ir::Term least) {
    return scalarized(
        a.clamped(Role::KeyRanges, {sequence.index, b.integer(which)}, least, a.length_k));
  };
  const Value first = bound(0, 0), end = bound(1, first);
  sequence.keys = {first, end - first, first, a.length_k - end};
  sequence.queries.cut_after = b.integer(0);
}

Value Sequence::shift(Side side) const {
  const Span& own = side == Side::Queries ? queries : keys;
  const Span& other = side == Side::Queries ? keys : queries;
  const Value held = other.length - own.length;
  return own.cut_after ? held + (other.cut_after - own.cut_after) : held;
}

Value table_entry(const Arguments& a, const Sequence& sequence, Value entry) {
  // A sequence with no entries may start at the table's end.
  if (sequence.first_entry)
    entry = min(entry, a.entries - 1 - sequence.first_entry) + sequence.first_entry;
  return a.load(Role::Table, {sequence.index, entry});
}

Page page_named(const Arguments& a, Value number) {
  if (number.type() == DType::I64) number = convert(max(min(number, INT32_MAX), -1), DType::I32);
  return {max(number, -1), number.builder->op(Opcode::CmpUlt, {number, a.pages})};
}

Page page_at(const Arguments& a, const Sequence& sequence, Value entry) {
  return page_named(a, table_entry(a, sequence, entry));
}

Sequence sequence_at(const Arguments& a, Value number, bool by_lane) {
  const Value zero = number.builder->integer(0);
  Sequence sequence{min(max(number - 1, 0), max(a.batch - 1, 0)), zero,
                    span_of(a, Side::Queries, number, by_lane)};
  if (!a[Role::Table]) {
    sequence.keys = span_of(a, Side::Keys, number, by_lane);
    return sequence;
  }
  const Value length =
      unless_by_lane(a.clamped(Role::Lengths, {sequence.index}, 0, kMaxLength), by_lane);
  Value held = a.length_k;
  if (a[Role::PageStarts]) {
    const auto entry = [&](Value index) {
      return unless_by_lane(a.clamped(Role::PageStarts, {index}, 0, a.entries), by_lane);
    };
    sequence.first_entry = entry(sequence.index);
    const Value count = max(entry(sequence.index + 1) - sequence.first_entry, 0);
    held = select(count > a.page_size.quotient(held), held, count * a.page_size.value);
  }
  sequence.keys = {zero, min(length, held), zero, max(length - held, 0)};
  return sequence;
}

std::pair<Sequence, Value> find_sequence(const Arguments& a, Side side, Value position,
                                         const std::function<Value(Value, Value)>& place) {
  Builder& b = *position.builder;
  const Value zero = b.integer(0);
  const Value lane = b.op(Opcode::LaneId) % kSearchLanes;
  const Value rounds = ir::ceil_div(32 - b.op(Opcode::LeadingZeros, {a.batch + 1}), kSearchBits);
  // Starts that decrease are raised to those before them, so that no two sequences share a token.
  Value number = zero, first = zero, last = total_of(a, side);
  b.loop(zero, rounds, b.integer(1), {&number, &first, &last}, [&](Value round) {
    const Value shift = (rounds - round - 1) * kSearchBits;
    const Value tried = number + (lane << shift);
    Value start = min(max(given_start(a, side, tried), first), last);
    for (int back = 1; back < kSearchLanes; back *= 2)
      start = max(start, b.op(Opcode::Shuffle, {start, max(lane - back, 0)}));
    const Value reached = (tried <= a.batch + 1) & (place(start, tried) <= position);
    const Value votes = convert(b.op(Opcode::Ballot, {reached}), DType::I32);
    const Value next = max(b.op(Opcode::Popcount, {votes}), 1);
    number = number + ((next - 1) << shift);
    first = b.op(Opcode::ReadLane, {start, next - 1});
    last = select(next < kSearchLanes, b.op(Opcode::ReadLane, {start, next % kSearchLanes}), last);
  });

  Sequence sequence = sequence_at(a, number);
  Span& own = side == Side::Queries ? sequence.queries : sequence.keys;
  own.start = first;
  own.length = last - first;
  Span& other = side == Side::Queries ? sequence.keys : sequence.queries;
  sequence.exists = (number > 0) & (number <= a.batch);
  other.length = select(sequence.exists, other.length, 0);
  return {sequence, place(first, number)};
}

void for_each_job(const Arguments& a, const Config& config, Side side, int parts,
                  const Carried& carried, const std::function<void(const Job&)>& work,
                  Value mailbox) {
  if (config.balance == Balance::List)
    return for_each_listed(a, config, parts, mailbox, carried, work);
  if (config.balance != Balance::No) return for_each_share(a, config, parts, carried, work);
  Builder& b = *a.batch.builder;
  const bool ragged = static_cast<bool>(a[Role::StartsQ]);
  const bool by_kv_heads = config.pack || side == Side::Keys;
  const int height = config.tile[0];
  const Value zero = b.integer(0);
  const Value packed = config.pack ? a.group.value : b.integer(1);
  const Value lanes = a.job_heads.value * parts * a.splits * (ragged ? b.integer(1) : a.batch);
  const Value units = config.persistent ? (a.tiles + a.fold - 1) >> (a.fold - 1) : a.tiles;
  const Value early_lanes = lanes - a.last_band.value;

  // Under a causal mask the last queries and the first keys take longest, so they go first.
  const auto take = [&](Value index, Value second) {
    const auto [band, within] = a.band_units.divide(index);
    const auto [early_unit, early_lane] = a.band.divide(within);
    const auto [late_unit, late_lane] = a.last_band.divide(index - early_lanes * units);
    const Value early = index < early_lanes * units;
    const Value lane = select(early, band * a.band.value + early_lane, early_lanes + late_lane);
    const Value unit = select(early, early_unit, late_unit);
    // Of an odd number of tiles, the longest is a unit by itself.
    const Value rank = second ? select(second, ((a.tiles - 1) | 1) - unit, unit) : unit;
    const auto [outer, head] = a.job_heads.divide(lane / parts);
    const auto [batch, split] = a.job_splits.divide(outer);
    Job job{.sequence = {batch, batch, {zero, a.length_q}, {zero, a.length_k}},
            .head = by_kv_heads ? head * a.group.value : head,
            .kv_head = by_kv_heads ? head : a.group.quotient(head),
            .tile = side == Side::Queries ? a.tiles - 1 - rank : rank,
            .first_tile = zero,
            .split = split,
            .part = lane % parts};
    if (a[Role::KeyRanges]) keep_to_range(a, job.sequence);
    if (ragged) {
      std::tie(job.sequence, job.first_tile) = find_sequence(
          a, side, job.tile,
          [&](Value start, Value before) { return start * packed / height + before; });
      job.tile = job.tile - job.first_tile;
    }
    job.first_row = job.tile * height;
    job.rows = (side == Side::Queries ? job.sequence.queries : job.sequence.keys).length * packed;
    if (a[Role::Parts]) {
      job.slot = job.sequence.batch * a.splits + split;
      job.slot_row = job.sequence.queries.start * packed + job.first_row;
    }
    if (!ragged && !second) return work(job);
    const Value exists = (job.tile >= 0) & (job.tile < ir::ceil_div(job.rows, height));
    b.branch(exists, carried, [&] { work(job); });
  };

  const Value own = b.op(Opcode::BlockIdX);
  if (!config.persistent) return take(own, {});
  const Value grid = b.op(Opcode::GridDimX);
  const Value folded = lanes * units - a.unfolded;
  const Value turns = (folded - own + grid - 1) / grid * a.fold;
  const Value singles = a.unfolded * 2;
  const auto place = [&](Value round) {
    return round * grid + select((round & 1) > 0, grid - 1 - own, own);
  };
  const Value rounds = singles / grid;
  const Value end = turns + rounds + convert(place(rounds) < singles, DType::I32);
  b.loop(zero, end, b.integer(1), carried, [&](Value i) {
    const Value single = place(i - turns);
    take(select(i < turns, own + (i >> (a.fold - 1)) * grid,
                folded + min(single, singles - 1 - single)),
         select(i < turns, i & (a.fold - 1), convert(single >= a.unfolded, DType::I32)) > 0);
  });
}

double count_jobs(Problem& problem, const Config& config, Side side, int parts, int resident) {
  const bool ragged = problem.has(Role::StartsQ);
  const int64_t length = side == Side::Queries ? problem.length_q : problem.length_k;
  problem.tiles = problem.tiles_of(length * (config.pack ? problem.group : 1), config.tile[0]);
  const bool sloped = (problem.left < kUnlimited) != (problem.right < kUnlimited);
  problem.fold = config.persistent && !ragged && sloped && problem.tiles > 1 ? 2 : 1;
  problem.splits = config.splits;
  problem.job_heads = config.pack || side == Side::Keys ? problem.kv_heads : problem.heads;
  const int64_t units = ceil_div(problem.tiles, problem.fold);
  const double jobs = static_cast<double>(units * problem.job_heads) * parts * config.splits *
                      static_cast<double>(ragged ? 1 : problem.batch);
  if (jobs == 0 || jobs > INT32_MAX) return jobs;

  const auto all = static_cast<int64_t>(jobs);
  const bool evens = problem.fold == 2 && resident > 0 && all % resident != 0;
  problem.unfolded = evens ? std::min(all, resident + all % resident) : 0;
  // The last band holds all that are unfolded, so that they are in order of length.
  const int64_t lanes = all / units;
  const int64_t fewest = std::max<int64_t>(ceil_div(problem.unfolded, units), 1);
  problem.band = std::min<int64_t>(config.band, lanes);
  problem.band_units = problem.band * units;
  problem.last_band = fewest + (lanes - fewest) % problem.band;
  return jobs + static_cast<double>(problem.unfolded);
}

}  // namespace rocke::attention
