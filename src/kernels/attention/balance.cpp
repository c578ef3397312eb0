#include "kernels/attention/balance.h"

#include "kernels/attention/masks.h"
#include "kernels/attention/merge.h"
#include "tile/copy_engines.h"
#include "tile/reduce.h"
#include "tile/scan.h"

namespace rocke::attention {
namespace {

using namespace tile;

// In steps of a workgroup: what starting a tile costs, and the longest tile that it would cost more
// to cut and merge than to leave to one workgroup.
constexpr int kGapTurns = 6, kUncutTurns = 12;

// Producers are at most two jobs ahead of the other waves, since the queries have two buffers.
constexpr int kLetters = 4;
constexpr int kLetterBytes = 16;  // a barrier, and the job's number

Value packed_heads(const Arguments& a, const Config& config) {
  return config.pack ? a.group.value : a.batch.builder->integer(1);
}

// `lane` counts the heads, or the KV heads if those are packed, and the parts of their columns.
Job job_of(const Arguments& a, const Config& config, const Sequence& sequence, Value tile,
           Value lane, int parts) {
  const Value zero = tile.builder->integer(0);
  const Value head = lane / parts;
  return {.sequence = sequence,
          .head = head * packed_heads(a, config),
          .kv_head = config.pack ? head : a.group.quotient(head),
          .tile = tile,
          .first_tile = zero,
          .first_row = tile * config.tile[0],
          .rows = sequence.queries.length * packed_heads(a, config),
          .split = zero,
          .part = lane % parts};
}

// The number of a line's job, and its lane.
std::array<Value, 2> without_lane(const Arguments& a, Value index, int parts) {
  const Value outer = a.job_heads.quotient(index / parts);
  return {outer, index - outer * a.job_heads.value * parts};
}

// Over this lane and those before it.
Value running_sum(const Team& wave, Value x) {
  const Tile lanes(Layout({{wave.threads(), 1, 1}}, {}), {x});
  const auto add = [](const ElementParts& a, const ElementParts& b) {
    return ElementParts{a[0] + b[0]};
  };
  return scan(wave, zip({lanes}), 1, false, add).slots[0][0];
}

Value from_lane(Value x, Value lane) { return x.builder->op(Opcode::ReadLane, {x, lane}); }

// The first lane whose running sum is past `position`, or the last.
Value lane_reaching(const Team& wave, Value sums, Value position) {
  Builder& b = wave.builder();
  const Value passed = b.op(Opcode::Popcount, {b.op(Opcode::Ballot, {sums <= position})});
  return min(convert(passed, DType::I32), wave.threads() - 1);
}

SequenceWork from_lane(SequenceWork work, Value lane) {
  Sequence& s = work.sequence;
  for (Value* value : {&s.index, &s.queries.start, &s.queries.length, &s.queries.cut_before,
                       &s.queries.cut_after, &s.keys.length, &s.keys.cut_after, &s.first_entry,
                       &work.rows, &work.tiles, &work.first, &work.end})
    if (*value) *value = from_lane(*value, lane);
  s.exists = s.queries.backwards = {};
  return work;
}

// Cuts a line into shares whose lengths differ by one at most, with no product past 32 bits.
class Cuts {
 public:
  Cuts(const Divisor& shares, Value length) : shares_(shares), length_(max(length, shares.value)) {}

  Value start(Value share) const { return share * each_[0] + shares_.quotient(share * each_[1]); }
  Value share_of(Value position) const {
    const auto real = [](Value x) { return convert(x, DType::F32); };
    const Value ratio = real(shares_.value) * length_.builder->op(Opcode::Rcp, {real(length_)});
    const Value near =
        scalarized(min(convert(real(position) * ratio, DType::I32), shares_.value - 1));
    return near - convert(position < start(near), DType::I32) +
           convert(start(near + 1) <= position, DType::I32);
  }

 private:
  Divisor shares_;
  Value length_;
  std::array<Value, 2> each_ = shares_.divide(length_);
};

}  // namespace

SequenceWork work_of_sequence(const Arguments& a, const Config& config, Value number,
                              bool by_lane) {
  Sequence sequence = sequence_at(a, number, by_lane);
  Span& queries = sequence.queries;
  queries.length = select(queries.backwards, a.length_q - queries.start, queries.length);
  sequence.exists = (number > 0) & (number <= a.batch) & (queries.backwards ^ 1);
  sequence.keys.length = select(sequence.exists, sequence.keys.length, 0);
  const Value rows = queries.length * packed_heads(a, config);
  const Value taken = (rows > a.least_rows) & (rows <= a.most_rows);
  const Band band(a, sequence, Side::Queries);
  const Value first = band.first(number.builder->integer(0));
  return {sequence, rows, select(taken, ir::ceil_div(rows, config.tile[0]), 0), first,
          max(band.end(queries.length - 1), first)};
}

Value first_lane(Value condition) {
  Builder& b = *condition.builder;
  const Value votes = b.op(Opcode::Ballot, {condition});
  return select(equal(votes, 0), kMaxLength,
                convert(b.op(Opcode::TrailingZeros, {votes}), DType::I32));
}

void for_each_share(const Arguments& a, const Config& config, int parts, const Carried& carried,
                    const std::function<void(const Job&)>& work) {
  constexpr int kAtOnce = 3;  // sequences whose loads a lane has in flight
  Builder& b = *a.batch.builder;
  const Team wave(b, b.target()->wave_size);
  const Value lane = b.op(Opcode::LaneId), zero = b.integer(0);
  const Value last_lane = b.integer(wave.threads() - 1);
  const auto [own_share, own_lane] = without_lane(a, b.op(Opcode::BlockIdX), parts);
  const Value share = own_share, job_lane = own_lane;
  const int turn = config.tile[1] * std::max(config.slices, 1);  // the keys of a workgroup's step
  const auto positions = [&](Value keys) { return a.grain.quotient(keys + a.grain.value - 1); };
  // Few sequences are cut however short they are, or most workgroups would have nothing.
  const Value few = a.batch * 2 < a.splits;
  const Value gap =
      positions(select(few, b.integer(int64_t{turn} * kGapTurns / 2), turn * kGapTurns));
  const Value uncut = select(few, 0, a.grain.quotient(b.integer(int64_t{turn} * kUncutTurns)));
  Value least = b.integer(1);  // positions of a tile
  const auto stride_of = [&](const SequenceWork& each) {
    return max(positions(each.end - each.first), least) + gap;
  };
  const auto length_of = [&](const SequenceWork& each) { return each.tiles * stride_of(each); };

  // The lanes look at neighbouring sequences, the first of which is `number` and starts at `start`.
  // Unless that shows them all, each lane first measures a run of sequences.
  const Value run = ir::ceil_div(a.batch + 2, wave.threads());
  Value total = zero, number = zero, start = zero;
  b.branch(run > 1, {&total, &number, &start, &least}, [&] {
    Value measured = zero, tiles = zero, longest = zero, ended = b.integer(0, DType::I1);
    b.loop(zero, run, b.integer(kAtOnce), {&measured, &tiles, &longest, &ended}, [&](Value first) {
      for (int i = 0; i < kAtOnce; ++i) {
        SequenceWork each = work_of_sequence(a, config, lane * run + first + i, true);
        const Value counts = (first + i < run) & (ended ^ 1);
        each.tiles = select(counts, each.tiles, 0);
        ended = ended | (counts & each.sequence.queries.backwards);
        measured = measured + length_of(each);
        tiles = tiles + each.tiles;
        longest = max(longest, length_of(each));
      }
    });
    // If each sequence can have a workgroup and none is to be cut, they count as equal. No two then
    // fall in one share.
    const Value apart = (a.batch <= a.splits) & (any_lane(longest > uncut + gap) ^ 1);
    least = select(apart, max(uncut, 1), least);
    measured = select(apart, tiles * (least + gap), measured);
    measured = select(lane <= first_lane(ended), measured, 0);
    const Value ends = running_sum(wave, measured);
    total = from_lane(ends, last_lane);
    const Value holder = lane_reaching(wave, ends, Cuts(a.job_splits, total).start(share));
    number = holder * run;
    start = from_lane(ends - measured, holder);
  });

  // The last wave has the fewest steps.
  const Value writes = equal(wave.thread(), b.definition().block_size - 1) & equal(job_lane, 0);
  const bool lists_merges = a[Role::Merges] && !config.one_launch;
  if (lists_merges) b.when(writes, [&] { write_merge(a, share, {zero, zero, zero, zero}); });

  Value position = zero, end = b.integer(1);
  const auto look = [&] {
    const SequenceWork near = work_of_sequence(a, config, number + lane, true);
    const Value length =
        select(lane <= first_lane(near.sequence.queries.backwards), length_of(near), 0);
    const Value reached = start + running_sum(wave, length);
    const Value whole = select(run > 1, total, from_lane(reached, last_lane));
    const Cuts cuts(a.job_splits, whole);
    const Value begin = cuts.start(share);
    end = min(cuts.start(share + 1), whole);
    position = max(position, begin);
    const Value holder = lane_reaching(wave, reached, position);
    const SequenceWork own = from_lane(near, holder);
    const Value found = position < min(from_lane(reached, holder), whole);
    number = number + holder;
    start = from_lane(reached - length, holder);

    const Value stride = stride_of(own);
    const Value tile = scalarized((position - start) / stride);
    const Value first = start + tile * stride + gap, after = first - gap + stride;
    position = select(found, after, position);
    Job job = job_of(a, config, own.sequence, tile, job_lane, parts);
    // A tile that is not cut goes with its middle.
    const Value middle = after - (stride + 1) / 2;
    Value from = first, to = after, taken = (begin <= middle) & (middle < end);
    if (a[Role::Parts]) {
      const Value cut = after - first > uncut;
      from = select(cut, max(first, begin), first);
      to = select(cut, min(after, end), after);
      taken = select(cut, from < end, taken);
    }
    job.first_key = own.first + (from - first) * a.grain.value;
    job.end_key = own.first + (to - first) * a.grain.value;
    b.branch(found & taken, carried, [&] {
      if (a[Role::Parts]) {
        const Value first_share = cuts.share_of(first);
        job.partial = to - from < after - first;
        job.slot = first_share + share;
        job.slot_row = zero;
        job.first_slot = first_share * 2;
        job.slots = cuts.share_of(after - 1) - first_share + 1;
      }
      if (lists_merges)
        b.when(writes & job.partial & equal(from, first), [&] {
          write_merge(a, share,
                      {own.sequence.queries.start * packed_heads(a, config) + job.first_row,
                       min(job.rows - job.first_row, config.tile[0]), job.first_slot, job.slots});
        });
      work(job);
    });
  };
  b.loop_while(
      carried + Carried{&number, &start, &position, &end}, [&] { return position < end; }, look);
}

Value allocate_mailbox(Builder& b, const Config& config) {
  if (config.balance != Balance::List || !config.persistent) return {};
  const Value mailbox = b.allocate_lds(int64_t{kLetters} * kLetterBytes);
  const Value thread = b.op(Opcode::ThreadIdX);
  b.when(thread < kLetters,
         [&] { b.op(Opcode::MbarrierInit, {advance(mailbox, thread * kLetterBytes)}, {1}); });
  return mailbox;
}

void for_each_listed(const Arguments& a, const Config& config, int parts, Value mailbox,
                     const Carried& carried, const std::function<void(const Job&)>& work) {
  Builder& b = *a.batch.builder;
  const TensorView& list = a[Role::WorkTable];
  const auto word = [&](Value row, int which) {
    return advance(list.base, row * (4 * kEntryWords) + 4 * which);
  };
  const auto read = [&](Value row, int which) {
    return scalarized(ir::element_at(word(row, which)));
  };
  const auto take = [&](Value index) {
    const auto [entry, lane] = without_lane(a, index, parts);
    const Sequence sequence = work_of_sequence(a, config, read(entry + 1, kNumber), false).sequence;
    Job job = job_of(a, config, sequence, read(entry + 1, kTile), lane, parts);
    job.first_key = read(entry + 1, kFirstKey);
    job.end_key = read(entry + 1, kEndKey);
    if (a[Role::Parts]) {
      job.slot = b.integer(0);
      job.slot_row = read(entry + 1, kPartRow);
      job.partial = job.slot_row >= 0;
    }
    work(job);
  };

  const Value jobs = read(b.integer(0), kListed) * a.job_heads.value * parts;
  const Value grid = b.op(Opcode::GridDimX);
  Value index = b.op(Opcode::BlockIdX), taken = b.integer(0);
  if (!config.persistent) return b.branch(index < jobs, carried, [&] { take(index); });
  // Without a mailbox the jobs are dealt out back and forth, which evens out their falling lengths.
  const auto take_and_turn = [&] {
    take(index);
    taken = taken + grid;
    index = 2 * taken - 1 - index;
  };
  if (!mailbox)
    return b.loop_while(
        carried + Carried{&index, &taken}, [&] { return index < jobs; }, take_and_turn);
  const auto take_and_ask = [&] {
    take(index);
    const Value letter = advance(mailbox, taken % kLetters * kLetterBytes);
    const int first_producer = b.definition().block_size - kProducerThreads;
    b.when(equal(b.op(Opcode::ThreadIdX), first_producer), [&] {
      const Value before = b.op(Opcode::AtomicAdd, {word(b.integer(0), kHandedOut), b.integer(1)});
      b.op(Opcode::Store, {letter, grid + before}, {8, 4});
      b.op(Opcode::MbarrierArrive, {letter});
    });
    b.op(Opcode::MbarrierWait, {letter, taken / kLetters & 1});
    index = uniform(b.op(Opcode::Load, {letter}, {8, 4}, DType::I32));
    taken = taken + 1;
  };
  b.loop_while(carried + Carried{&index, &taken}, [&] { return index < jobs; }, take_and_ask);
}

}  // namespace rocke::attention
