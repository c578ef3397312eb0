// A token from each row of logits, with no sort. segments.h draws the two launches.
//
// Order the tokens by logit, and equals by column. Every filter keeps those above some floor:
//
//   the best first   | kept by all filters | dropped by top-p or min-p | dropped by top-k |
//                          ^ accepted            ^ rejected, and the new floor
//
// 1. The first launch finds each segment's largest logit, and its mass: the sum of its weights.
// 2. A radix selection finds the floor of top-k, and the masses are summed again above it.
// 3. A segment is drawn by its mass, and then one of its tokens by its weight.
// 4. The token stands if its weight reaches min-p, and the mass above it is less than top-p of all.
//    Otherwise nothing below it could stand either, so the floor rises and step 3 is repeated.
//
// Each draw is from a set that holds all the kept tokens, so the one that stands has exactly their
// distribution. The best token always stands. For a top-p of p it takes about 1 + ln(1 / p) draws.
//
// A draw is a race, which the largest weight / E wins, where each E is exponential. That needs no
// running sum, and a weight of zero cannot win. Masses are added up as integers, in any order.
#include <cfloat>
#include <cmath>
#include <numbers>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/sampling/per_row.h"
#include "kernels/sampling/segments.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/philox.h"
#include "tile/sort.h"

namespace rocke {
namespace {

using namespace tile;

constexpr auto kSampleArguments = std::to_array<PerRowArgument>({
    {"temperature", "temperatures", false, 1},
    {"top_k", "top_ks", true},
    {"top_p", "top_ps"},
    {"min_p", "min_ps"},
    {"seed", "seeds", true, 0},
    {"offset", "offsets", true, 0},
});

struct SampleSpec : SegmentSpec {
  PerRowArguments per_row{kSampleArguments};
};

std::vector<Setting> settings_of(SampleSpec& spec) {
  std::vector<Setting> all = settings_of(static_cast<SegmentSpec&>(spec));
  spec.per_row.add_to(all);
  return all;
}

Signature signature_of(const SampleSpec& spec) {
  Signature all = segment_signature(spec).tensor("masses", DType::F32);
  spec.per_row.add_to(all);
  return all.integers({"shared_seed"}).tensor("out", DType::I32, 1);
}

// Of a random word. Small ones win races, so they come from a series, which keeps their precision.
Value exponential_of(Value word) {
  Builder& b = *word.builder;
  const Value u =
      min(fma(b.op(Opcode::Uitofp, {word}, {}, DType::F32), 0x1p-32, 0x1p-33), 1 - 0x1p-24);
  return select(u < 0x1p-5, u * fma(u, fma(u, fma(u, 0.25, 1.0 / 3), 0.5), 1.0),
                b.op(Opcode::Log2, {1.0 - u}) * -std::numbers::ln2);
}

Value next_float(Value x) {
  const Value word = bitcast(x, DType::I32);
  return bitcast(select(equal(x, 0.0), 1, select(word < 0, word - 1, word + 1)), DType::F32);
}

// The tokens above `logit`, and its equals from `column` on.
struct Floor {
  Value logit, column;

  Value holds(Value x, Value at) const {
    return x >= select(at < column, next_float(logit), logit);
  }
};

class Sampler {
 public:
  Sampler(Builder& b, const SampleSpec& spec)
      : b_(b), spec_(spec), row_(b, spec, signature_of(spec)) {}

  void summarize() {
    read_temperature();
    const Value none = b_.real(-HUGE_VAL);
    std::vector<Value> logits = row_.read(row_.own_segment, as_logit, none);
    top_ = max(SegmentedRow::reduce(logits, maximum), none);
    for (Value& each : logits) each = max(weight(each), 0.0);
    const Value mass = SegmentedRow::reduce(logits, std::plus());
    write_if(row_.writes, row_.entry("maxima", row_.own_segment),
             logit_key(convert(top_, spec_.dtype)));
    write_if(row_.writes, row_.entry("masses", row_.own_segment), mass);
  }

  void choose() {
    b_.when(row_.writes, [&] {
      read_temperature();
      seed_ = argument("seed");
      offset_ = argument("offset");
      RowSearch search(row_);
      top_ = logit_at(search.largest());
      greedy_ = greedy_ | ir::is_not_finite(top_);
      const Value token = draw_until_kept(search);
      write_if(equal(row_.team.thread(), 0), row_.p.tensor("out").pointer({row_.row}), token);
    });
  }

 private:
  static Value as_logit(Value x) { return convert(x, DType::F32); }
  static Value logit_key(Value x) { return ascending_key(x, false, INT32_MIN); }
  // A mass is at most kSegment, and a row's at least one.
  static Value fixed_point(Value mass) { return convert(mass * 0x1p32, DType::I64); }

  Value argument(std::string_view name) const { return spec_.per_row.read(row_.p, name, row_.row); }

  Value logit_at(Value key) const {
    const Value size = convert(max(key, 0 - key), bits_type(spec_.dtype));
    return as_logit(bitcast(size, spec_.dtype)) * select(key < 0, b_.real(-1), 1.0);
  }

  void read_temperature() {
    const Value temperature = argument("temperature");
    greedy_ = (temperature > 0.0) ^ 1;
    rate_ = min(max(std::numbers::log2e / temperature, double{FLT_MIN}), double{FLT_MAX});
  }

  Value weight(Value logit) const { return b_.op(Opcode::Exp2, {(logit - top_) * rate_}); }

  void set_mass(Value segment, Value mass) const {
    b_.op(Opcode::Store, {row_.entry("masses", segment), mass}, {0, 4});
  }

  // These two set every segment's mass. Each gives this thread's part of their sum.
  Value rescale_masses(const RowSearch& search) const {
    Value sum = b_.integer(0, DType::I64);
    search.each_segment({&sum}, [&](Value segment, Value key) {
      const Value mass = select(greedy_, convert(equal(key, search.largest()), DType::F32),
                                element_at(row_.entry("masses", segment)) * weight(logit_at(key)));
      set_mass(segment, mass);
      sum = sum + fixed_point(mass);
    });
    return sum;
  }

  Value weigh(RowSearch& search, const Floor& floor) const {
    search.list([&](Value segment, Value key) {
      set_mass(segment, b_.real(0));
      return logit_at(key) >= floor.logit;
    });
    Value sum = b_.integer(0, DType::I64);
    search.each_listed({&sum}, [&](Value segment, Value live) {
      std::vector<Value> all = row_.read(segment, as_logit, b_.real(-HUGE_VAL));
      for (int slot = 0; slot < std::ssize(all); ++slot)
        all[slot] =
            select(floor.holds(all[slot], row_.column(segment, slot)), weight(all[slot]), 0.0);
      const Value mass = SegmentedRow::reduce(all, std::plus());
      b_.branch(live & row_.leads(), {&sum}, [&] {
        set_mass(segment, mass);
        sum = sum + fixed_point(mass);
      });
    });
    return sum;
  }

  Value total_of(Value part) const {
    return convert(reduce_team(row_.team, part, std::plus()), DType::F32);
  }

  // An index below `count`, by its weight; if the row is greedy, the first of the heaviest. Each
  // `race` of a row has its own random numbers.
  Value draw(Value race, Value count, const std::function<Value(Value)>& weight_of) const {
    const auto low = [](Value x) { return convert(x, DType::I32); };
    Value best = b_.integer(-1, DType::I64);
    b_.loop(row_.team.thread() * 4, count, b_.integer(row_.team.threads() * 4), {&best},
            [&](Value first) {
              std::vector<Value> weights(4);
              for (int i = 0; i < 4; ++i) weights[i] = weight_of(min(first + i, count - 1));
              const PhiloxBlock words =
                  philox({first / 4 | race << 22, row_.row * row_.p["shared_seed"], low(offset_),
                          low(offset_ >> 32)},
                         {low(seed_), low(seed_ >> 32)});
              for (int i = 0; i < 4; ++i) {
                const Value pace =
                    select(greedy_, 1.0, b_.op(Opcode::Rcp, {exponential_of(words[i])}));
                const Value score =
                    bitcast(weights[i] * pace, DType::I32) + convert(weights[i] > 0.0, DType::I32);
                best = max(best, select(first + i < count,
                                        wide(score) << 32 | wide(INT32_MAX - first - i), -1));
              }
            });
    return INT32_MAX - low(reduce_team(row_.team, best, maximum));
  }

  Value draw_token(Value round, const Floor& floor) const {
    b_.op(Opcode::Sync);
    const Value start = kSegment * draw(2 * round, row_.p["segments"], [&](Value segment) {
                          return element_at(row_.entry("masses", segment));
                        });
    return start + draw(2 * round + 1, min(row_.p["length"] - start, kSegment), [&](Value i) {
             const Value x = as_logit(row_.element(start + i));
             return select(greedy_, convert(equal(x, top_), DType::F32),
                           select(floor.holds(x, start + i), weight(x), 0.0));
           });
  }

  // The least logit whose weight reaches min-p.
  Value edge_of_min_p() const {
    const Value min_p = argument("min_p");
    if (!min_p) return b_.real(-HUGE_VAL);
    const Value drop = select(min_p > 0.0, min(ir::log2(min_p), 0.0) / rate_, -HUGE_VAL);
    const Value edge = top_ + drop;
    return select(edge - top_ < drop, next_float(edge), edge);
  }

  // For a branch that holds barriers.
  static Value in_all_threads(Value condition) {
    return uniform(convert(condition, DType::I32)) > 0;
  }

  Value draw_until_kept(RowSearch& search) const {
    const Value top_k = argument("top_k"), top_p = argument("top_p"), edge = edge_of_min_p();
    const Value random = greedy_ ^ 1;
    Floor floor{b_.real(-FLT_MAX), b_.integer(0)};
    Value part = b_.integer(0, DType::I64);
    if (top_k) {
      const auto least_finite = 1 - static_cast<int64_t>(encode_float(HUGE_VAL, spec_.dtype));
      b_.branch(
          in_all_threads(random & (top_k > 0) & (top_k < wide(row_.p["length"]))),
          {&floor.logit, &part},
          [&] {
            floor.logit =
                logit_at(search
                             .cut_elements(convert(top_k, DType::I32), b_.integer(least_finite),
                                           logit_key, b_.integer(INT32_MIN))
                             .key);
            part = weigh(search, floor);
          },
          [&] { part = rescale_masses(search); });
    } else {
      part = rescale_masses(search);
    }
    Value round = b_.integer(0);
    if (!top_p && !argument("min_p")) return draw_token(round, floor);

    const Value limit = top_p ? total_of(part) * top_p : Value();
    Value token = b_.integer(-1);
    b_.loop_while(
        {&token, &round, &floor.logit, &floor.column}, [&] { return in_all_threads(token < 0); },
        [&] {
          token = draw_token(round, floor);
          round = round + 1;
          const Value x = as_logit(row_.element(token)), light = x < edge;
          floor = {select(light, edge, x), select(light, 0, token + 1)};
          b_.branch(
              in_all_threads(random & (top_p ? light | (top_p < 1.0) : light)), {&token}, [&] {
                const Value above = total_of(weigh(search, floor));
                token =
                    select((above > 0.0) & (top_p ? light | (above >= limit) : light), -1, token);
              });
        });
    return token;
  }

  Builder& b_;
  const SampleSpec& spec_;
  const SegmentedRow row_;
  Value greedy_;
  Value rate_, top_;  // a token's weight is 2^((logit - top) rate)
  Value seed_, offset_;
};

ir::KernelDef build_sample(const Settings& settings, const Target& target) {
  const auto spec = settings.as<SampleSpec>();
  require_float("dtype", spec.dtype);
  check_range("stage", spec.stage, 1, 2);
  Builder b(format("sample_{}_{}", spec.stage == 1 ? "summarize" : "choose", name(spec.dtype)),
            &target);
  Sampler sampler(b, spec);
  if (spec.stage == 1)
    sampler.summarize();
  else
    sampler.choose();
  return std::move(b).finish();
}

const Family& sample_family() {
  static const Family family{"sample", build_sample};
  return family;
}

void check_sample(Call& call) {
  const TensorArg& logits = require_rank(call, "logits", 2, "[rows, vocabulary]");
  require_float("logits", logits.dtype);
  if (logits.size(1) == 0) fail("the vocabulary is empty, so there is no token to draw.");
  SampleSpec().per_row.check(call, logits.size(0));
  if (const auto given = call.get<double>("temperature"); std::isnan(given) || given < 0)
    fail("temperature is {}, but must be 0 or more.", given);
  if (const auto given = call.get<int64_t>("top_k"); given < -1)
    fail("top_k is {}, but must be positive, or else 0 or -1 for no limit.", given);
  for (const char* share : {"top_p", "min_p"})
    if (const auto given = call.get<double>(share); std::isnan(given) || given < 0 || given > 1)
      fail("{} is {}, but must be from 0 to 1.", share, given);
  call.output("out", DType::I32, {logits.size(0)});
}

// They depend on no option's value, so that a new value runs the same kernels.
std::vector<Candidate> sample_candidates(const Call& call, const Machine& machine) {
  const double segments = std::ceil(static_cast<double>(call["logits"].size(1)) / kSegment);
  const bool selects = call.has("top_k") || call.has("top_ks");
  const bool rejects = std::ranges::any_of(std::array{"top_p", "top_ps", "min_p", "min_ps"},
                                           [&](const char* given) { return call.has(given); });
  return search_candidates(call["logits"], machine,
                           selects   ? 2 * std::min(segments, 64.0)
                           : rejects ? segments
                                     : 0,
                           4 + (selects ? 6 : 0) + (rejects ? 3 : 0));
}

void plan_sample(const Call& call, const Settings& config, Planner& planner) {
  SegmentLaunches launches(planner, call["logits"], config);
  SampleSpec spec{launches.spec};
  spec.per_row.take(call, call["logits"].size(0), launches.arguments);
  const bool shared = !call.has("seeds") || call["seeds"].elements() == 1;
  launches.arguments.set("masses", launches.table(DType::F32)).set("out", call["out"]);
  launches.arguments.set("shared_seed", int64_t{shared});
  SampleSpec first{launches.spec, spec.per_row.only("temperature")};
  first.threads = SearchConfig().threads;
  launches.add(sample_family(), 1, Settings::of(first, 2), signature_of(first));
  spec.stage = 2;
  launches.add(sample_family(), 2, Settings::of(spec, 2), signature_of(spec));
}

}  // namespace

Operation sample_operation() {
  Operation op{
      .name = "sample",
      .ports = {{"logits"}, {"out", Port::Role::Output}},
      .check = check_sample,
      .candidates = sample_candidates,
      .plan = plan_sample,
      .families = {&sample_family()},
      .samples = {"logits=f32[16,151936] temperature=0.7 top_p=0.9",
                  "logits=bf16[256,128256] temperatures=f32[256] top_ks=i32[256] top_ps=f32[256] "
                  "min_ps=f32[256] seeds=i64[256] offsets=i64[256]"},
  };
  SampleSpec().per_row.describe(op);
  return op;
}

}  // namespace rocke
