// Lists the jobs of a pass over a paged cache; see balance.h. Each sequence has a wave, and every
// wave works out the same plan, so none needs another:
//
//   1. It adds up all sequences' work, and each lane estimates the time if the longest tile were
//      cut in one number of parts. The best of those gives the most keys of a job.
//   2. It counts the entries, partial rows and merges of all sequences, and of those longer
//      than its own. If they are too many for the workspace, it doubles the keys and counts again.
//   3. It writes its own entries.
//
// The counts are floats. They are exact as far as any workspace goes, and cannot wrap.
#include "kernels/attention/balance.h"
#include "kernels/attention/families.h"
#include "kernels/attention/masks.h"
#include "kernels/attention/merge.h"
#include "support/error.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::attention {
namespace {

using namespace tile;

// In steps: what a job costs beside its own, what a merge does, and the fewest of a part.
constexpr double kJobSteps = 1.5, kMergeSteps = 3;
constexpr int kPartSteps = 2;

class JobLister {
 public:
  JobLister(Builder& b, const Spec& spec)
      : b_(b), spec_(spec), config_(spec.config), a_(b, spec), wave_(b, b.target()->wave_size) {}

  void build() {
    const Value number = b_.op(Opcode::BlockIdX) * (kListThreads / wave_.threads()) + wave_.wave();
    const Measured own = measure(work_of_sequence(a_, config_, number, false));
    b_.when((own.work.tiles > 0) | equal(number, 0), [&] {
      Value keys = !a_[Role::Merges] ? b_.integer(kUnlimited)
                   : config_.latent  ? keys_of_latent_job()
                                     : keys_of_job();
      Counts all, before;
      for (Counts* counts : {&all, &before}) counts->assign(kCounts, b_.real(0));
      Value open = b_.integer(1), last = number;
      const auto count = [&] {
        last = count_all(own, number, keys, all, before);
        open = convert(overflows(all) & (keys < kUnlimited), DType::I32);
        keys = select(open > 0, min(keys, kMaxLength) * 2, keys);
      };
      b_.loop_while({&keys, &open, &last, &all, &before}, [&] { return open > 0; }, count);
      b_.when(equal(number, 0), [&] { write_totals(all); });
      b_.when(number <= last, [&] { write_entries(own, number, keys, before); });
    });
  }

 private:
  enum : uint8_t { kEntries, kRows, kMerges, kCounts };
  using Counts = std::vector<Value>;

  struct Measured {
    SequenceWork work;
    Value longest, shortest;  // the keys of its tiles
  };

  static Value real(Value x) { return convert(x, DType::F32); }
  static Value up(Value x, Value by) { return (x + by - 1) / by; }
  Value whole(Value x) const { return convert(min(x, 0x1p30), DType::I32); }

  Value across(Value x, const Combine& combine) const {
    return reduce(wave_, Tile(Layout({{wave_.threads(), 1, 1}}, {}), {x}), 1, combine).slots(0, 1);
  }

  // Gives the number of the last.
  Value for_each_sequence(const Carried& carried,
                          const std::function<void(Value, const Measured&)>& visit) const {
    const int lanes = wave_.threads();
    Value last = a_.batch + 1;
    const auto two_for_each_lane = [&](Value start) {
      for (const Value first : {start, start + lanes}) {
        SequenceWork work = work_of_sequence(a_, config_, first + lane_, true);
        last = min(last, first + first_lane(work.sequence.queries.backwards));
        work.tiles = select(first + lane_ <= last, work.tiles, 0);
        visit(first + lane_, measure(work));
      }
    };
    b_.loop(b_.integer(0), a_.batch + 2, b_.integer(int64_t{2} * lanes), carried + Carried{&last},
            two_for_each_lane);
    return last;
  }

  // The first and the end of the keys that a tile sees.
  std::array<Value, 2> keys_of(const SequenceWork& work, Value tile) const {
    const auto token = [&](Value row) { return config_.pack ? a_.group.quotient(row) : row; };
    const Band band(a_, work.sequence, Side::Queries);
    const Value row = tile * config_.tile[0];
    const Value first = band.first(token(row));
    return {first, max(band.end(token(max(min(row + config_.tile[0], work.rows) - 1, 0))), first)};
  }

  Measured measure(const SequenceWork& work) const {
    const Value window = min(a_.left, kMaxLength) + min(a_.right, kMaxLength) + config_.tile[0];
    const auto [first, end] = keys_of(work, b_.integer(0));
    return {work, select(work.tiles > 0, min(work.end - work.first, window), 0), end - first};
  }

  Value keys_of_job() const {
    const double step = config_.tile[1];
    Value longest = b_.real(1), total = b_.real(0), bulk = b_.real(0);
    for_each_sequence({&longest, &total, &bulk}, [&](Value, const Measured& each) {
      const Value tiles = real(each.work.tiles);
      longest = max(longest, real(each.longest));
      total = total + tiles * (real(each.longest + each.shortest) * 0.5 + kJobSteps * step);
      bulk = bulk + tiles * real(each.shortest);
    });
    const auto larger = [](Value x, Value y) { return max(x, y); };
    longest = across(longest, larger);
    const auto inverse = [&](Value x) { return b_.op(Opcode::Rcp, {x}); };
    // These are for each workgroup. `bulk` becomes a count of tiles that are about the longest.
    const Value thinned = real(a_.job_heads.value) * inverse(real(a_.workers));
    total = across(total, std::plus()) * thinned;
    bulk = across(bulk, std::plus()) * thinned * inverse(longest);

    const Value tried = lane_ % 32;
    const Value parts = real(min(tried + 1 + tried * tried * tried / 128, a_.splits));
    const Value keys = max(longest * inverse(parts) + 1.0, kPartSteps * step);
    const Value rounds = max(b_.op(Opcode::Ceil, {bulk * parts - 0.01}), 1.0);
    const Value even = total + total * inverse(longest) * (parts - 1.0) * (kJobSteps * step);
    const Value time = max(rounds * (keys + kJobSteps * step), even) +
                       select(parts > 1.0, b_.real(kMergeSteps * step), 0.0);
    const Value least = across(time, [](Value x, Value y) { return min(x, y); });
    const Value chosen = select(equal(parts, 1.0), longest * 2.0, keys);
    return scalarized(whole(across(select(time <= least, chosen, 1.0), larger)));
  }

  // Under batch invariance a split tile has a part for each segment, and latent parts are wide. So
  // tiles stay whole unless the longest, or the last round of those near it, would cost more.
  Value keys_of_latent_job() const {
    constexpr double kRowCost = 1.0 / 200;  // of a part's row, in the time of its segment
    Value longest = b_.real(1), total = b_.real(0), parts = b_.real(0), near = b_.real(0);
    const auto fourth_power = [](Value x) { return x * x * (x * x); };
    for_each_sequence({&longest, &total, &parts, &near}, [&](Value, const Measured& each) {
      const Value keys = real(each.longest + each.shortest) * (0.5 / kSegment);
      longest = max(longest, real(each.longest) * (1.0 / kSegment));
      total = total + real(each.work.tiles) * keys;
      parts = parts + real(min(each.work.rows, each.work.tiles * config_.tile[0])) * keys;
      near = near + real(each.work.tiles) * fourth_power(keys);
    });
    const Value thinned = real(a_.job_heads.value) / real(a_.workers);
    longest = across(longest, [](Value x, Value y) { return max(x, y); });
    for (Value* sum : {&total, &parts, &near}) *sum = across(*sum, std::plus()) * thinned;
    const Value rounds = max(b_.op(Opcode::Ceil, {near / fourth_power(longest) - 0.01}), 1.0);
    const Value stays = (rounds * longest <= total + parts * kRowCost + 0.5) | (a_.splits <= 2);
    return scalarized(whole(select(stays, longest * 2.0, max(total * 0.4, 1.0)) * kSegment));
  }

  Value parts_of(const Measured& each, Value keys) const {
    const SequenceWork& work = each.work;
    const Value parts = spec_.invariant
                            ? min(ir::ceil_div(work.end, kSegment) - work.first / kSegment,
                                  each.longest / kSegment + 2)
                            : up(each.longest, keys);
    return select(each.longest > keys, parts, 1);
  }

  // Gives the number of the last sequence.
  Value count_all(const Measured& own, Value own_number, Value keys, Counts& all,
                  Counts& before) const {
    for (Counts* counts : {&all, &before}) counts->assign(kCounts, b_.real(0));
    const Value last = for_each_sequence({&all, &before}, [&](Value number, const Measured& each) {
      const Value parts = real(parts_of(each, keys)), tiles = real(each.work.tiles);
      const Value earlier =
          (each.longest > own.longest) | (equal(each.longest, own.longest) & (number < own_number));
      const Counts terms = {tiles * parts, select(parts > 1.0, real(each.work.rows) * parts, 0.0),
                            select(parts > 1.0, tiles, 0.0)};
      for (int i = 0; i < kCounts; ++i) {
        all[i] = all[i] + terms[i];
        before[i] = before[i] + select(earlier, terms[i], 0.0);
      }
    });
    for (Counts* counts : {&all, &before})
      for (Value& count : *counts) count = across(count, std::plus());
    return last;
  }

  Value capacity() const { return a_[Role::WorkTable].extents[0] - 1; }

  Value overflows(const Counts& all) const {
    if (!a_[Role::Merges]) return b_.integer(0, DType::I1);
    return any_lane((all[kEntries] > real(capacity())) |
                    (all[kRows] > real(a_[Role::PartLse].extents[2])) |
                    (all[kMerges] > real(a_[Role::Merges].extents[0])));
  }

  void put(Value row, int word, Value value) const {
    a_[Role::WorkTable].store({row, b_.integer(word)}, value);
  }

  void write_totals(const Counts& all) const {
    const Value zero = b_.integer(0);
    b_.when(equal(lane_, 0), [&] {
      put(zero, kListed, whole(all[kEntries]));
      put(zero, kHandedOut, zero);
    });
    if (a_[Role::Merges])
      b_.loop(whole(all[kMerges]) + lane_, a_[Role::Merges].extents[0], b_.integer(wave_.threads()),
              {}, [&](Value unused) { write_merge(a_, unused, {zero, zero, zero, zero}); });
  }

  // The last tiles are the longest. Those that are neighbours here read the same keys.
  void write_entries(const Measured& own, Value number, Value keys, const Counts& before) const {
    const SequenceWork& work = own.work;
    const auto [height, width] = config_.tile;
    const Value parts = parts_of(own, keys), first_entry = whole(before[kEntries]);
    const Value entries = work.tiles * parts;
    b_.loop(lane_, entries, b_.integer(wave_.threads()), {}, [&, h = height, w = width](Value i) {
      const auto [part, rank] = divide(i, work.tiles);
      const Value tile = work.tiles - 1 - rank;
      auto [first, end] = keys_of(work, tile);
      const Value each =
          spec_.invariant ? b_.integer(kSegment) : up(ir::ceil_div(end - first, w), parts) * w;
      if (spec_.invariant) first = first / kSegment * kSegment;
      first = first + part * each;
      const Value rows = min(work.rows - tile * h, h);
      const Value first_part = whole(before[kRows]) + tile * h * parts;
      const Value row = first_entry + i + 1;
      put(row, kNumber, number);
      put(row, kTile, tile);
      put(row, kFirstKey, first);
      put(row, kEndKey, select(parts > 1, first + each, end));
      put(row, kPartRow, select(parts > 1, first_part + part * rows, -1));
      if (!a_[Role::Merges]) return;
      const Value start = work.sequence.queries.start;
      b_.when((parts > 1) & equal(part, 0), [&] {
        write_merge(
            a_, whole(before[kMerges]) + tile,
            {(config_.pack ? start * a_.group.value : start) + tile * h, rows, first_part, parts});
      });
    });
  }

  Builder& b_;
  const Spec& spec_;
  const Config& config_;
  Arguments a_;
  Team wave_;
  Value lane_ = b_.op(Opcode::LaneId);
};

}  // namespace

ir::KernelDef build_job_list(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Table, Role::WorkTable});
  if (spec.config.balance != Balance::List || spec.has(Role::Merges) != spec.has(Role::PartLse))
    fail("a list of jobs needs balance=list, and merges go with part_lse.");
  Builder b("attention_jobs", &target);
  b.definition().block_size = kListThreads;
  JobLister(b, spec).build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
