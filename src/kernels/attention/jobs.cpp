#include "kernels/attention/jobs.h"

#include "support/numbers.h"
#include "tile/tile_order.h"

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

Span span_of(const Arguments& a, Side side, Value number) {
  const Value first = scalarized(given_start(a, side, number));
  const Value last = scalarized(given_start(a, side, number + 1));
  const Value start = scalarized(inside(a, side, first));
  return {start, scalarized(max(inside(a, side, last), start) - start), max(0 - first, 0),
          max(last - total_of(a, side), 0)};
}

}  // namespace

Value Sequence::shift(Side side) const {
  const Span& own = side == Side::Queries ? queries : keys;
  const Span& other = side == Side::Queries ? keys : queries;
  const Value held = other.length - own.length;
  return own.cut_after ? held + (other.cut_after - own.cut_after) : held;
}

Page page_at(const Arguments& a, const Sequence& sequence, Value entry) {
  const Value page = a.clamped(Role::Table, {sequence.index, entry}, -1, INT32_MAX);
  return {page, entry.builder->op(Opcode::CmpUlt, {page, a.pages})};
}

Sequence sequence_at(const Arguments& a, Value number) {
  const Value zero = number.builder->integer(0);
  Sequence sequence{min(max(number - 1, 0), max(a.batch - 1, 0)), zero,
                    span_of(a, Side::Queries, number)};
  if (!a[Role::Table]) {
    sequence.keys = span_of(a, Side::Keys, number);
    return sequence;
  }
  const Value length = scalarized(a.clamped(Role::Lengths, {sequence.index}, 0, kMaxLength));
  sequence.keys = {zero, min(length, a.length_k), zero, max(length - a.length_k, 0)};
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
                  const Carried& carried, const std::function<void(const Job&)>& work) {
  Builder& b = *a.batch.builder;
  const bool ragged = static_cast<bool>(a[Role::StartsQ]);
  const bool by_kv_heads = config.pack || side == Side::Keys;
  const int height = config.tile[0];
  const Value zero = b.integer(0);
  const Value packed = config.pack ? a.group.value : b.integer(1);
  const Value heads = by_kv_heads ? a.kv_heads : a.heads;
  const Value lanes = heads * parts * a.splits * (ragged ? b.integer(1) : a.batch);
  const Value units = config.persistent ? (a.tiles + a.fold - 1) / a.fold : a.tiles;

  // Under a causal mask the last queries and the first keys take longest, so they go first.
  const auto take = [&](Value index, Value second) {
    const auto [lane, unit] = tile_at(index, {lanes, units}, {.band = config.band});
    const Value rank = second ? select(second, a.tiles - 1 - unit, unit) : unit;
    const auto [outer, head] = divide(lane / parts, heads);
    const auto [batch, split] = divide(outer, a.splits);
    Job job{.sequence = {batch, batch, {zero, a.length_q}, {zero, a.length_k}},
            .head = by_kv_heads ? head * a.group.value : head,
            .kv_head = by_kv_heads ? head : a.group.quotient(head),
            .tile = side == Side::Queries ? a.tiles - 1 - rank : rank,
            .first_tile = zero,
            .split = split,
            .part = lane % parts};
    if (ragged) {
      std::tie(job.sequence, job.first_tile) = find_sequence(
          a, side, job.tile,
          [&](Value start, Value before) { return start * packed / height + before; });
      job.tile = job.tile - job.first_tile;
    }
    job.first_row = job.tile * height;
    job.rows = (side == Side::Queries ? job.sequence.queries : job.sequence.keys).length * packed;
    if (!ragged && !second) return work(job);
    Value exists = (job.tile >= 0) & (job.tile < ir::ceil_div(job.rows, height));
    if (second) exists = exists & select(second, rank > unit, exists);
    b.branch(exists, carried, [&] { work(job); });
  };

  const Value own = b.op(Opcode::BlockIdX);
  if (!config.persistent) return take(own, {});
  const Value grid = b.op(Opcode::GridDimX);
  const Value rounds = (lanes * units - own + grid - 1) / grid;
  b.loop(zero, rounds * a.fold, b.integer(1), carried,
         [&](Value i) { take(own + (i >> (a.fold - 1)) * grid, (i & (a.fold - 1)) > 0); });
}

double count_jobs(Problem& problem, const Config& config, Side side, int parts) {
  const bool ragged = problem.has(Role::StartsQ);
  const int64_t length = side == Side::Queries ? problem.length_q : problem.length_k;
  problem.tiles = problem.tiles_of(length * (config.pack ? problem.group : 1), config.tile[0]);
  problem.fold =
      config.persistent && !ragged && (problem.left < kUnlimited) != (problem.right < kUnlimited)
          ? 2
          : 1;
  problem.splits = config.splits;
  const int64_t heads = config.pack || side == Side::Keys ? problem.kv_heads : problem.heads;
  return static_cast<double>(ceil_div(problem.tiles, problem.fold) * heads) * parts *
         config.splits * static_cast<double>(ragged ? 1 : problem.batch);
}

}  // namespace rocke::attention
