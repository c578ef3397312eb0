// Penalties for the tokens that a sequence already holds. A workgroup takes a slice of a row:
//
//   tokens   | 7 2 7 -1 |      prompt   | 5 2 |
//
//   column     4   5   6   7       a slice
//   marks    | 0 | 1 | 0 | 4 |     in LDS: twice the count in tokens, plus one if in the prompt
//
// 1. It reads the row's whole history, marks the ids that lie in its slice, and skips the others.
// 2. It writes the slice's logits. In place, it touches only the runs that have a mark.
#include <cmath>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/sampling/per_row.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kPenaltyThreads = 256;
constexpr int kPenaltyLoads = 4;  // in flight
constexpr int kLongestSlice = 8192;

constexpr auto kPenalties = std::to_array<PerRowArgument>({
    {"repetition", "repetitions", false, 1},
    {"presence", "presences", false, 0},
    {"frequency", "frequencies", false, 0},
});

struct PenaltyConfig {
  int slice = kLongestSlice;
};

struct PenaltySpec : PenaltyConfig {
  DType dtype = DType::F32, tokens = DType::I32, prompt = DType::I32;
  int width = 1;
  PerRowArguments per_row{kPenalties};
};

std::vector<Setting> settings_of(PenaltyConfig& config) { return {{"slice", config.slice}}; }

std::vector<Setting> settings_of(PenaltySpec& spec) {
  std::vector<Setting> all = {{"dtype", spec.dtype},
                              {"slice", spec.slice},
                              {"tokens", spec.tokens},
                              {"prompt", spec.prompt},
                              {"width", spec.width}};
  spec.per_row.add_to(all);
  return all;
}

Signature signature_of(const PenaltySpec& spec) {
  require_float("dtype", spec.dtype);
  for (const DType ids : {spec.tokens, spec.prompt}) require_index("ids", ids);
  if (!is_power_of_two(spec.slice) || spec.slice < 1024 || spec.slice > kLongestSlice)
    fail("slice is {}, but must be a power of two from 1024 to {}.", spec.slice, kLongestSlice);
  check_form("logits", {1, spec.width}, DType::F32);
  Signature all = Signature().divisor("slices");
  all.tensor("logits", spec.dtype, 2, kAnyStrides, {0, 1}).tensor("out", spec.dtype, 2);
  all.tensor("tokens", spec.tokens, 2, kAnyStrides, {1});
  all.tensor("prompt", spec.prompt, 2, kAnyStrides, {1});
  spec.per_row.add_to(all);
  return all;
}

void penalize_slice(const Team& team, const PenaltySpec& spec, const Parameters& p, Value row,
                    Value first) {
  Builder& b = team.builder();
  const TensorView &logits = p.tensor("logits"), &out = p.tensor("out");
  const Value length = min(logits.extents[1] - first, spec.slice);
  const Value marks = b.allocate_lds(int64_t{4} * spec.slice, 16, DType::I32);
  for (int at = 0; at < 4 * spec.slice; at += 16 * kPenaltyThreads)
    b.op(Opcode::Store,
         {advance(marks, team.thread() * 16), b.zero(ir::Type::vector(DType::I32, 4))}, {at, 16});
  team.sync();
  const auto mark = [&](const TensorView& history, Opcode update, int by) {
    const Value count = history.extents[1];
    b.loop(team.thread(), count, b.integer(kPenaltyThreads * kPenaltyLoads), {}, [&](Value at) {
      std::vector<Value> ids(kPenaltyLoads);
      for (int i = 0; i < kPenaltyLoads; ++i)
        ids[i] = history.load({row, min(at + i * kPenaltyThreads, count - 1)});
      for (int i = 0; i < kPenaltyLoads; ++i) {
        const Value column = wide(ids[i]) - wide(first);
        b.when((at + i * kPenaltyThreads < count) & b.op(Opcode::CmpUlt, {column, wide(length)}),
               [&] {
                 b.op(update, {advance(marks, convert(column, DType::I32) * 4), b.integer(by)});
               });
      }
    });
  };
  mark(p.tensor("tokens"), Opcode::AtomicAdd, 2);
  mark(p.tensor("prompt"), Opcode::AtomicOr, 1);
  team.sync();

  // An entry that would be refused as a number is no penalty.
  const auto penalty = [&](std::string_view name, double above, double none) {
    const Value given = spec.per_row.read(p, name, row);
    return select((given > above) & (given < HUGE_VAL), given, none);
  };
  const Value repetition = penalty("repetition", 0, 1);
  const Value presence = penalty("presence", -HUGE_VAL, 0);
  const Value frequency = penalty("frequency", -HUGE_VAL, 0);
  const auto penalized = [&](Value stored, Value marked) {
    Value x = convert(stored, DType::F32);
    x = select(x < 0.0, x * repetition, x / repetition);
    x = select(marked > 1, x - frequency * convert(marked / 2, DType::F32) - presence, x);
    return select(marked > 0, convert(x, spec.dtype), stored);
  };
  const auto address = [&](Value pointer) {
    return b.op(Opcode::Address, {pointer}, {}, DType::I64);
  };
  const Value copies = equal(address(logits.base), address(out.base)) ^ 1;
  const int step = kPenaltyThreads * spec.width;
  b.loop(team.thread() * spec.width, length, b.integer(step * kPenaltyLoads), {}, [&](Value at) {
    std::vector<Value> marked, touched, wanted, runs;
    for (int i = 0; i < kPenaltyLoads; ++i) {
      const Value column = at + i * step;
      marked.push_back(read_if(column < length, advance(marks, column * 4), spec.width));
      Value any = slice(marked[i], 0);
      for (int j = 1; j < spec.width; ++j) any = any | slice(marked[i], j);
      touched.push_back(any > 0);
      wanted.push_back(touched[i] | (copies & (column < length)));
      runs.push_back(read_if(wanted[i], logits.pointer({row, first + column}), spec.width));
    }
    for (int i = 0; i < kPenaltyLoads; ++i) {
      b.branch(touched[i], {&runs[i]}, [&] {
        std::vector<Value> each(spec.width);
        for (int j = 0; j < spec.width; ++j)
          each[j] = penalized(slice(runs[i], j), slice(marked[i], j));
        runs[i] = ir::pack(each);
      });
      write_if(wanted[i], out.pointer({row, first + at + i * step}), runs[i]);
    }
  });
}

ir::KernelDef build_penalize(const Settings& settings, const Target& target) {
  const auto spec = settings.as<PenaltySpec>();
  Builder b(format("penalize_{}_{}", name(spec.dtype), spec.slice), &target);
  b.definition().block_size = kPenaltyThreads;
  const Team team(b, kPenaltyThreads);
  const Parameters p = signature_of(spec).declare(b);
  const std::array<Value, 2> place = p.divisor("slices").divide(linear_workgroup(b));
  b.when(place[0] < p.tensor("logits").extents[0],
         [&] { penalize_slice(team, spec, p, place[0], place[1] * spec.slice); });
  return std::move(b).finish();
}

const Family& penalize_family() {
  static const Family family{"penalize", build_penalize};
  return family;
}

void check_penalize(Call& call) {
  const TensorArg& logits = require_rank(call, "logits", 2, "[rows, vocabulary]");
  require_float("logits", logits.dtype);
  check_range("the vocabulary", logits.size(1), 0, kMaxExtent);
  for (const char* port : {"tokens", "prompt"}) {
    if (!call.has(port)) continue;
    const TensorArg& ids = require_rank(call, port, 2, "[rows, length]");
    require_index(port, ids.dtype);
    require_shape(call, port, {logits.size(0), ids.size(1)});
    check_range(format("the length of {}", port), ids.size(1), 0, kMaxExtent / 2);
  }
  PenaltySpec().per_row.check(call, logits.size(0));
  for (const PerRowArgument& each : kPenalties)
    if (const auto given = call.get<double>(each.name); !std::isfinite(given))
      fail("{} is {}, but must be finite.", each.name, given);
  if (const double given = call.get("repetition", 1.0); static_cast<float>(given) <= 0)
    fail("repetition is {}, but must be above 0 in float32. 1 is no penalty.", given);
  call.output("out", logits.dtype, logits.shape);
}

std::vector<Candidate> penalize_candidates(const Call& call, const Machine& machine) {
  const TensorArg& logits = call["logits"];
  const int64_t history =
      call["tokens"].size(1) + (call.has("prompt") ? call["prompt"].size(1) : 0);
  std::vector<Candidate> all;
  for (const int slice : {2048, kLongestSlice}) {
    const int64_t slices = ceil_div<int64_t>(logits.size(1), slice);
    all.push_back({Settings::of(PenaltyConfig{slice}, 1),
                   {{.bytes = 2 * logits.size_in_bytes(),
                     .workgroups = static_cast<double>(logits.size(0) * slices),
                     .occupancy = std::min(machine.target.lds_bytes / (4.0 * slice), 8.0),
                     .steps = (static_cast<double>(history) + slice / 4.0) /
                              (kPenaltyThreads * kPenaltyLoads),
                     .step = {.operations = 60.0 * kPenaltyThreads}}}});
  }
  return all;
}

void plan_penalize(const Call& call, const Settings& config, Planner& planner) {
  const TensorArg &logits = call["logits"], &out = call["out"], &tokens = call["tokens"];
  const TensorArg prompt = call.has("prompt") ? call["prompt"] : narrowed(tokens, 1, 0, 0);
  PenaltySpec spec{config.as<PenaltyConfig>(), logits.dtype, tokens.dtype, prompt.dtype,
                   run_width(out, run_width(logits, 4))};
  NamedArguments arguments = {
      {"logits", logits}, {"out", out}, {"tokens", tokens}, {"prompt", prompt}};
  spec.per_row.take(call, logits.size(0), arguments);
  const Signature signature = signature_of(spec);
  const int64_t slices = ceil_div<int64_t>(logits.size(1), spec.slice);
  planner.add({&penalize_family(),
               Settings::of(spec, 2),
               {.grid = linear_grid(logits.size(0) * slices),
                .block = {kPenaltyThreads},
                .arguments = signature.pack(arguments.set("slices", slices))}});
}

}  // namespace

Operation penalize_operation() {
  using enum Port::Role;
  Operation op{
      .name = "penalize",
      .ports = {{.name = "logits", .in_place = true},
                {"tokens"},
                {"prompt", Input, true},
                {"out", Output}},
      .check = check_penalize,
      .candidates = penalize_candidates,
      .plan = plan_penalize,
      .families = {&penalize_family()},
      .samples =
          {"logits=f32[64,151936] tokens=i32[64,512] prompt=i32[64,2048] repetitions=f32[64] "
           "frequency=0.5"},
  };
  PenaltySpec().per_row.describe(op);
  return op;
}

}  // namespace rocke
