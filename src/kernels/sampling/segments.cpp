#include "kernels/sampling/segments.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/sampling/lines.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/scan.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kSegmentRun = 4;  // neighbouring elements of one lane
constexpr int kSegmentSlots = kSegment / kSegmentLanes;
constexpr int kSummaryThreads = 256;
constexpr int kThreadBins = 4;
constexpr int kThreadBytes = 32;  // of LDS, for the keys that a selection keeps

int slot_offset(int slot) {
  return slot / kSegmentRun * kSegmentRun * kSegmentLanes + slot % kSegmentRun;
}

int threads_of(const SegmentSpec& spec, const Target& target) {
  if (!is_power_of_two(spec.threads) || spec.threads < target.wave_size || spec.threads > 1024)
    fail("threads is {}, but must be a power of two from {} to 1024.", spec.threads,
         target.wave_size);
  require_numbers("dtype", spec.dtype, true);
  if (!is_power_of_two(spec.width) || spec.width > (spec.strided ? 1 : kSegmentRun))
    fail("width is {}, but must be 1, or for contiguous rows 2 or 4.", spec.width);
  return spec.stage == 1 ? kSummaryThreads : spec.threads;
}

}  // namespace

std::vector<Setting> settings_of(SearchConfig& config) { return {{"threads", config.threads}}; }

std::vector<Setting> settings_of(SegmentSpec& spec) {
  return {{"stage", spec.stage},
          {"dtype", spec.dtype},
          {"threads", spec.threads},
          {"width", spec.width},
          {"strided", spec.strided}};
}

Signature segment_signature(const SegmentSpec& spec) {
  Signature all = Signature().tensor("x", spec.dtype, 2).integers({"length", "all_segments"});
  return all.divisor("segments").tensor("maxima", spec.key_type()).tensor("listed", DType::I32);
}

SegmentLaunches::SegmentLaunches(Planner& planner, const TensorArg& x, const Settings& config)
    : spec{config.as<SearchConfig>(), 1, x.dtype, run_width(x, kSegmentRun), x.stride(1) != 1},
      planner_(planner),
      rows_(x.size(0)),
      segments_(ceil_div<int64_t>(x.size(1), kSegment)) {
  threads_of(spec, planner.machine.target);
  if (x.size(1) > kMaxExtent || rows_ * segments_ > kMaxExtent)
    fail("{} rows of {} elements are too many. Split the call.", rows_, x.size(1));
  arguments.set("x", x).set("length", x.size(1));
  arguments.set("segments", segments_).set("all_segments", rows_ * segments_);
  arguments.set("maxima", table(spec.key_type())).set("listed", table(DType::I32));
}

TensorArg SegmentLaunches::table(DType dtype) const {
  return planner_.workspace(dtype, {rows_, segments_});
}

void SegmentLaunches::add(const Family& family, int stage, Settings settings,
                          const Signature& signature) {
  const int64_t summaries = ceil_div<int64_t>(rows_ * segments_, kSummaryThreads / kSegmentLanes);
  planner_.add({&family,
                std::move(settings),
                {.grid = linear_grid(stage == 1 ? summaries : rows_),
                 .block = {static_cast<uint32_t>(stage == 1 ? kSummaryThreads : spec.threads)},
                 .arguments = signature.pack(arguments)}});
}

std::vector<Candidate> search_candidates(const TensorArg& x, const Machine& machine, double read,
                                         double phases) {
  const auto length = static_cast<double>(std::max<int64_t>(x.size(-1), 1));
  const double segments = std::ceil(length / kSegment);
  std::vector<Candidate> all;
  for (const int threads : {machine.target.wave_size, 256, 512, 1024}) {
    // Fitted to measured times. A step's arithmetic follows its wait, and does not hide it.
    const double steps = std::ceil(read * kSegmentLanes / threads);
    const double sweeps = phases * std::ceil(segments / threads);
    all.push_back({Settings::of(SearchConfig{threads}, 1),
                   {streaming(x.size_in_bytes()),
                    {.workgroups = static_cast<double>(x.elements()) / length,
                     .occupancy = 1024.0 / threads,
                     .steps = 1,
                     .step = {.operations = (120 * steps + 70 * phases) * threads},
                     .stages = 8,
                     .round_trips = 0.6 * steps + 0.15 * sweeps}}});
  }
  return all;
}

SegmentedRow::SegmentedRow(Builder& b, const SegmentSpec& given, const Signature& signature)
    : spec(given),
      team(b, b.definition().block_size = threads_of(given, *b.target())),
      p(signature.declare(b)),
      lane_(team.thread() % kSegmentLanes) {
  // Left alone, ptxas takes so many registers that a quarter fewer waves fit.
  if (team.target().has(Feature::Ptx)) b.definition().min_waves = 8;
  const Value last = p["all_segments"] - 1;
  if (spec.stage == 1) {
    // The lanes past the end repeat the last segment.
    const Value index =
        linear_workgroup(b) * (team.threads() / kSegmentLanes) + team.thread() / kSegmentLanes;
    const auto [quotient, remainder] =
        p.divisor("segments").divide(b.op(Opcode::Umin, {index, last}));
    row = quotient;
    own_segment = remainder;
    writes = leads() & b.op(Opcode::CmpUle, {index, last});
  } else {
    row = linear_workgroup(b);
    writes = row <= p.divisor("segments").quotient(last);
  }
  start_ = p.tensor("x").at(0, row).base;
}

Value SegmentedRow::column(Value segment, int slot) const {
  return segment * kSegment + lane_ * kSegmentRun + slot_offset(slot);
}

Value SegmentedRow::element(Value at) const {
  return element_at(offset_by(start_, spec.strided ? wide(at) * p.tensor("x").strides[1] : at));
}

Value SegmentedRow::entry(std::string_view table, Value segment) const {
  return offset_by(p[table], row * p["segments"] + segment);
}

std::vector<Value> SegmentedRow::read(Value segment, const Transform& transform, Value fill) const {
  Builder& b = team.builder();
  std::vector<Value> values(kSegmentSlots, fill);
  const auto singly = [&] {
    for (int slot = 0; slot < kSegmentSlots; ++slot)
      values[slot] = element(min(column(segment, slot), p["length"] - 1));
    for (int slot = 0; slot < kSegmentSlots; ++slot)
      values[slot] = select(column(segment, slot) < p["length"], transform(values[slot]), fill);
  };
  const auto in_runs = [&] {
    const Value first = offset_by(start_, column(segment, 0));
    const int size = bytes(spec.dtype), width = std::min(spec.width, kChunkBytes / size);
    const ir::Type type = ir::Type::vector(first.type().element, width);
    for (int slot = 0; slot < kSegmentSlots; slot += width) {
      const Value run = b.op(Opcode::Load, {first},
                             {int64_t{slot_offset(slot)} * size, int64_t{width} * size}, type);
      for (int i = 0; i < width; ++i) values[slot + i] = slice(run, i);
    }
    for (Value& each : values) each = transform(each);
  };
  if (spec.strided)
    singly();
  else
    b.branch(segment < p["length"] / kSegment, {&values}, in_runs, singly);
  return values;
}

Value SegmentedRow::reduce(std::vector<Value> values, const Combine& combine) {
  for (size_t half = values.size() / 2; half > 0; half /= 2)
    for (size_t i = 0; i < half; ++i) values[i] = combine(values[i], values[half + i]);
  return reduce_lanes(values[0], kSegmentLanes, combine);
}

RowSearch::RowSearch(const SegmentedRow& row)
    : row_(row),
      team_(row.team),
      b_(team_.builder()),
      bins_(b_.allocate_lds(int64_t{4} * kThreadBins * team_.threads(), 16, DType::I32)),
      found_(b_.allocate_lds(16, 16, DType::I32)),
      places_(advance(found_, 12)),
      largest_(
          b_.integer(bits(row.spec.dtype) == 64 ? INT64_MIN : INT32_MIN, row.spec.key_type())) {
  each_segment({&largest_}, [&](Value, Value key) { largest_ = max(largest_, key); });
  largest_ = reduce_team(team_, largest_, [](Value x, Value y) { return max(x, y); });
}

void RowSearch::each_segment(const Carried& carried,
                             const std::function<void(Value, Value)>& body) const {
  b_.loop(team_.thread(), row_.p["segments"], b_.integer(team_.threads()), carried,
          [&](Value segment) { body(segment, element_at(row_.entry("maxima", segment))); });
}

void RowSearch::take_places(const std::vector<Value>& wanted, Value room,
                            const std::function<void(size_t, Value)>& put) const {
  // As bits of one register, since on AMD each condition would hold two scalar ones.
  Value mask = b_.integer(0);
  for (int i = 0; i < std::ssize(wanted); ++i) mask = mask | convert(wanted[i], DType::I32) << i;
  mask = pinned(mask);
  b_.when(mask > 0, [&] {
    Value place = b_.op(Opcode::AtomicAdd, {places_, b_.op(Opcode::Popcount, {mask})});
    for (int i = 0; i < std::ssize(wanted); ++i) {
      const Value bit = (mask >> i) & 1;
      b_.when((bit > 0) & (place < room), [&] { put(i, place); });
      place = place + bit;
    }
  });
}

void RowSearch::restart_places() const {
  b_.op(Opcode::Sync);
  write_if(equal(team_.thread(), 0), places_, b_.integer(0));
  team_.sync();
}

void RowSearch::list(const std::function<Value(Value, Value)>& wanted) {
  restart_places();
  each_segment({}, [&](Value segment, Value key) {
    take_places({wanted(segment, key)}, row_.p["segments"], [&](size_t, Value place) {
      b_.op(Opcode::Store, {row_.entry("listed", place), segment}, {0, 4});
    });
  });
  b_.op(Opcode::Sync);
  listed_ = uniform(element_at(places_));
}

void RowSearch::each_listed(const Carried& carried,
                            const std::function<void(Value, Value)>& body) const {
  const int groups = team_.target().wave_size / kSegmentLanes;
  const int step = team_.threads() / kSegmentLanes;
  const auto listed_at = [&](Value place) {
    return element_at(row_.entry("listed", min(place, listed_ - 1)));
  };
  // The list is read a step ahead, so that a step waits for memory only once.
  Value next = listed_at(team_.thread() / kSegmentLanes);
  b_.loop(team_.wave() * groups, listed_, b_.integer(step), carried + Carried{&next},
          [&](Value first) {
            const Value place = first + team_.thread() / kSegmentLanes % groups;
            body(std::exchange(next, listed_at(place + step)), place < listed_);
          });
}

// Each round spreads the range of keys that is left over all the bins, the largest first.
RowSearch::Cut RowSearch::cut(Value k, Value least, Value most, int slack, const Keys& keys) const {
  const int bins = kThreadBins * team_.threads();
  const DType type = least.type().element;
  const Value own_bins = advance(bins_, team_.thread() * (4 * kThreadBins));
  const ir::Type counts_type = ir::Type::vector(DType::I32, kThreadBins);
  const auto report = [&](Value bin, Value wanted, Value held) {
    int64_t offset = -4;
    for (const Value each : {bin, wanted, held})
      b_.op(Opcode::Store, {found_, each}, {offset += 4, 4});
  };
  Cut cut{least, k, k};
  Value range = most - least, more = b_.integer(1);
  const auto round = [&] {
    const int digit_bits = std::countr_zero(static_cast<unsigned>(bins));
    const Value shift = max(bits(type) - digit_bits - b_.op(Opcode::LeadingZeros, {range | 1}), 0);
    team_.sync();
    b_.op(Opcode::Store, {own_bins, b_.zero(counts_type)}, {0, 16});
    b_.when(equal(team_.thread(), 0),
            [&] { report(b_.integer(bins - 1), cut.wanted, b_.integer(0)); });
    team_.sync();
    keys([&](Value key, Value counts) {
      b_.when(counts & b_.op(Opcode::CmpUle, {key - cut.key, range}), [&] {
        const Value bin = bins - 1 - convert((key - cut.key) >> shift, DType::I32);
        b_.op(Opcode::AtomicAdd, {advance(bins_, bin * 4), b_.integer(1)});
      });
    });
    team_.sync();
    const Tile counts(Layout({{team_.threads(), 1, kThreadBins}}, {{kThreadBins, 1, 1}}),
                      {b_.op(Opcode::Load, {own_bins}, {0, 16}, counts_type)});
    const Zipped sums = scan(team_, zip({counts}), 1, false, [](const auto& x, const auto& y) {
      return ElementParts{x[0] + y[0]};
    });
    for (int i = 0; i < kThreadBins; ++i) {
      const Value held = counts.slots(i, 1), wanted = cut.wanted - sums.slots[i][0] + held;
      b_.when((wanted > 0) & (wanted <= held),
              [&] { report(team_.thread() * kThreadBins + i, wanted, held); });
    }
    team_.sync();
    const auto reported = [&](int i) { return uniform(element_at(advance(found_, 4 * i))); };
    const Value skipped = convert(bins - 1 - reported(0), type) << shift;
    cut = {cut.key + skipped, reported(1), reported(2) - reported(1)};
    range = b_.op(Opcode::Umin, {range - skipped, (1 << shift) - 1});
    more = uniform(convert((shift > 0) & (cut.surplus > slack), DType::I32));
  };
  b_.loop_while(
      {&cut.key, &cut.wanted, &cut.surplus, &range, &more}, [&] { return more > 0; }, round);
  return cut;
}

// The k-th of the maxima is a sure bound, but a low one unless k is small. If the large elements
// lie at random, then n of them reach a share 1 - e^(-n / segments) of the segments, so that gives
// a closer bound. Where it proves too high, the whole row is searched.
RowSearch::Cut RowSearch::cut_elements(Value k, Value least, const SegmentedRow::Transform& key_of,
                                       Value fill) {
  const Value yes = b_.integer(1, DType::I1), segments = convert(row_.p["segments"], DType::F32);
  const Value share = 1.0 - ir::exp_ftz(convert(k, DType::F32) * -1.25 / segments);
  const Value rank = min(min(k, row_.p["segments"]), convert(share * segments, DType::I32) + 16);
  // As many more segments as half a step reads cost less than another round.
  Value bound =
      cut(rank, least, largest_, team_.threads() / kSegmentLanes / 2, [&](const auto& count) {
        each_segment({}, [&](Value, Value key) { count(key, yes); });
      }).key;
  const auto list_to_bound = [&] { list([&](Value, Value key) { return key >= bound; }); };
  const Keys listed_keys = [&](const auto& count) {
    each_listed({}, [&](Value segment, Value live) {
      for (const Value key : row_.read(segment, key_of, fill)) count(key, live);
    });
  };

  // The keys that reach the bound wait in LDS if they fit, so that no round reads the row again.
  const DType type = row_.spec.key_type();
  const int room = kThreadBytes * team_.threads() / bytes(type);
  const Value kept = b_.allocate_lds(int64_t{room} * bytes(type), 16, type);
  const auto kept_at = [&](Value place) { return advance(kept, place * bytes(type)); };
  list_to_bound();
  restart_places();
  each_listed({}, [&](Value segment, Value live) {
    const std::vector<Value> keys = row_.read(segment, key_of, fill);
    std::vector<Value> wanted = keys;
    for (Value& each : wanted) each = live & (each >= bound);
    take_places(wanted, b_.integer(room), [&](size_t i, Value place) {
      b_.op(Opcode::Store, {kept_at(place), keys[i]}, {0, bytes(type)});
    });
  });
  team_.sync();
  const Value reached = uniform(element_at(places_));
  b_.branch(reached < k, {&bound, &listed_}, [&] {
    bound = least;
    list_to_bound();
  });
  return cut(k, bound, largest_, 0, [&](const auto& count) {
    b_.branch((reached < k) | (reached > room), {}, [&] { listed_keys(count); },
              [&] {
                b_.loop(team_.thread(), reached, b_.integer(team_.threads()), {},
                        [&](Value place) { count(element_at(kept_at(place)), yes); });
              });
  });
}

}  // namespace rocke
