// A stable sort of the tokens' choices by expert, in one launch and with no atomics. Workgroup e
// serves expert e, and one more serves the ids that name none. Each reads all the ids, a share a
// wave:
//
//   ids     | wave 0's share | wave 1's share | wave 2's share | wave 3's share |
//
//   order   | the choices of earlier experts | w0 | w1 | w2 | w3 | those of later ones |
//                                            '---- expert e -----'
//
// 1. Each wave counts the choices in its share that are for earlier experts, and for this one.
// 2. The waves exchange both counts through LDS, which tells each where its part of `order` starts.
// 3. Each wave reads its share again. A ballot ranks the lanes that hold one of this expert's
//    choices, and they write `order` and its inverse, `rows`.
#include <algorithm>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/elementwise/copy.h"
#include "kernels/moe/counting_sort.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/reduce.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kLoadsInFlight = 4;
constexpr int64_t kMostExperts = 1 << 20;
constexpr int64_t kMostSortedChoices = 1 << 30;

struct SortConfig {
  int waves = 4;
  int chunks = 0;  // if any, counting_sort.h does the work
};

struct SortSpec : SortConfig {
  DType ids = DType::I32;
};

std::vector<Setting> settings_of(SortConfig& config) {
  return {{"waves", config.waves}, {"chunks", config.chunks}};
}
std::vector<Setting> settings_of(SortSpec& spec) {
  return {{"waves", spec.waves}, {"ids", spec.ids}};
}

Signature signature_of(const SortSpec& spec) {
  Signature all = Signature().tensor("ids", spec.ids);
  for (const char* name : {"order", "rows", "sizes"}) all.tensor(name, DType::I32);
  return all.integers({"choices", "experts"});
}

void check_waves(int waves) {
  if (!is_power_of_two(waves) || waves > 16)
    fail("waves is {}, but must be a power of two up to 16.", waves);
}

ir::KernelDef build_sort(const Settings& settings, const Target& target) {
  const auto spec = settings.as<SortSpec>();
  check_waves(spec.waves);
  require_index("ids", spec.ids);
  Builder b(format("moe_sort_{}_{}", name(spec.ids), spec.waves), &target);
  const int lanes = target.wave_size;
  b.definition().block_size = spec.waves * lanes;
  const Team team(b, spec.waves * lanes);
  const Parameters p = signature_of(spec).declare(b);
  const Value choices = p["choices"];
  const Value expert = b.op(Opcode::BlockIdX);
  const Value own_wave = team.wave();
  const Value lane = team.thread() % lanes;

  // This wave's share, in order. The key is the expert, the number of experts for an id that names
  // none, and larger still past the last choice.
  const auto for_each_choice = [&](const Carried& carried, const auto& take) {
    const int stride = kLoadsInFlight * lanes;
    const Value share = ir::ceil_div(choices, stride * spec.waves) * stride;
    b.loop(own_wave * share, min((own_wave + 1) * share, choices), b.integer(stride), carried,
           [&](Value first) {
             const auto choice = [&](int i) { return first + lane + i * lanes; };
             std::vector<Value> ids;
             for (int i = 0; i < kLoadsInFlight; ++i)
               ids.push_back(read_if(choice(i) < choices, offset_by(p["ids"], choice(i))));
             for (int i = 0; i < kLoadsInFlight; ++i) {
               const Value key = convert(
                   b.op(Opcode::Umin, {ids[i], convert(p["experts"], spec.ids)}), DType::I32);
               take(choice(i), select(choice(i) < choices, key, INT32_MAX));
             }
           });
  };

  Value earlier = b.integer(0);
  Value own = earlier;
  for_each_choice({&earlier, &own}, [&](Value, Value key) {
    earlier = earlier + convert(key < expert, DType::I32);
    own = own + convert(equal(key, expert), DType::I32);
  });
  // Each thread gets both counts of every wave.
  const Tile of_lanes(Layout({{lanes, 1, 1}, {spec.waves, 0, 2}}, {{2, 0, 1}}), {earlier, own});
  const Tile counts = relayout(team, reduce(team, of_lanes, 1, std::plus()),
                               Layout({{team.threads(), 0, 0}}, {{2 * spec.waves, 0, 1}}));
  Value next = b.integer(0);
  Value size = next;
  for (int wave = 0; wave < spec.waves; ++wave) {
    next = next + counts.slots(2 * wave, 1) +
           select(wave < own_wave, counts.slots(2 * wave + 1, 1), 0);
    size = size + counts.slots(2 * wave + 1, 1);
  }
  const Value real = expert < p["experts"];
  write_if(real & equal(team.thread(), 0), offset_by(p["sizes"], expert), size);

  const Value lower_lanes = (1 << wide(lane)) - 1;
  const auto count = [&](Value mask) {
    return convert(b.op(Opcode::Popcount, {mask}), DType::I32);
  };
  for_each_choice({&next}, [&](Value choice, Value key) {
    const Value mine = equal(key, expert);
    const Value mask = b.op(Opcode::Ballot, {mine});
    const Value row = next + count(mask & lower_lanes);
    write_if(mine, offset_by(p["order"], row), choice);
    write_if(mine, offset_by(p["rows"], choice), select(real, row, -1));
    next = next + count(mask);
  });
  return std::move(b).finish();
}

void check_sort(Call& call) {
  const TensorArg& ids = call["topk_ids"];
  require_index("topk_ids", ids.dtype);
  if (!call.has("experts")) fail<TypeError>("it needs experts, the number of them.");
  check_range("the number of experts", call.get<int64_t>("experts"), 1, kMostExperts);
  check_range("the number of elements of topk_ids", ids.elements(), 0, kMostSortedChoices);
  call.output("order", DType::I32, {ids.elements()});
  call.output("rows", DType::I32, ids.shape);
  call.output("sizes", DType::I32, {call.get<int64_t>("experts")});
}

std::vector<Candidate> sort_candidates(const Call& call, const Machine& machine) {
  std::vector<Candidate> all;
  for (const int waves : {1, 4, 16}) {
    const int64_t stride = int64_t{waves} * machine.target.wave_size * kLoadsInFlight;
    const auto trips = static_cast<double>(ceil_div(call["topk_ids"].elements(), stride));
    all.push_back(
        {Settings::of(SortConfig{waves}, 1),
         {{.workgroups = 1, .steps = 2 * trips, .stages = 1.7, .round_trips = waves / 30.0}}});
  }
  const auto shares = static_cast<double>(ceil_div<int64_t>(call["topk_ids"].elements(), 1024));
  const double chunks = std::clamp(shares, 1.0, 64.0);
  if (call.get<int64_t>("experts") <= kMostCountedExperts)
    all.push_back({Settings::of(SortConfig{.chunks = static_cast<int>(chunks)}),
                   {{.workgroups = chunks, .steps = 2 * shares / chunks, .launches = 2}}});
  return all;
}

const Family& moe_sort_family() {
  static const Family family{"moe_sort", build_sort};
  return family;
}

void plan_sort(const Call& call, const Settings& config, Planner& planner) {
  const TensorArg ids = densified(planner, call["topk_ids"]);
  const SortSpec spec{config.as<SortConfig>(), ids.dtype};
  check_waves(spec.waves);
  const auto experts = call.get<int64_t>("experts");
  NamedArguments arguments = {{"ids", ids}, {"choices", ids.elements()}, {"experts", experts}};
  DenseResults results(planner);
  for (const char* port : {"order", "rows", "sizes"})
    arguments.set(port, results.place_of(call[port]));
  check_range("chunks", spec.chunks, 0, 1024);
  if (spec.chunks > 0) {
    if (spec.waves != SortConfig().waves) fail("a sort by chunks has no choice of waves.");
    add_counting_sort(planner, ids.dtype, experts, spec.chunks, arguments);
    return results.deliver();
  }
  planner.add({&moe_sort_family(),
               Settings::of(spec),
               {.grid = {static_cast<uint32_t>(experts + 1)},
                .block = {static_cast<uint32_t>(spec.waves * planner.machine.target.wave_size)},
                .arguments = signature_of(spec).pack(arguments)}});
  results.deliver();
}

}  // namespace

Operation moe_sort_operation() {
  using enum Port::Role;
  return {
      .name = "moe_sort",
      .ports = {{"topk_ids"}, {"order", Output}, {"rows", Output}, {"sizes", Output}},
      .options = {{"experts", OptionKind::Integer}},
      .check = check_sort,
      .candidates = sort_candidates,
      .plan = plan_sort,
      .families = {&moe_sort_family(), &moe_counting_sort_family()},
      .samples = {"topk_ids=i32[4096,8] experts=256", "topk_ids=i32[64,8] experts=256"},
  };
}

}  // namespace rocke
