// A stable sort of the tokens' choices by expert, in one launch and with no atomics.
//
// A workgroup serves one expert, and one more serves the ids that name none. Each wave counts the
// choices in its share that are for earlier experts and for this one. With the others' counts it
// knows where its own go.
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/elementwise/copy.h"
#include "kernels/settings.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/reduce.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kLoadsInFlight = 4;
constexpr int64_t kMostExperts = 1 << 20;
constexpr int64_t kMostChoices = 1 << 30;

struct SortSpec {
  int waves = 4;
  DType ids = DType::I32;
};

std::vector<Setting> settings_of(SortSpec& spec) {
  return {{"waves", spec.waves}, {"ids", spec.ids}};
}

void check_waves(int waves) {
  if (!is_power_of_two(waves) || waves > 16)
    fail("waves is {}, but must be a power of two up to 16.", waves);
}

class SortKernel {
 public:
  SortKernel(Builder& b, const SortSpec& spec)
      : b_(b), spec_(spec), lanes_(b.target()->wave_size), team_(b, spec.waves * lanes_) {}

  void build() {
    Value earlier = b_.integer(0);
    Value own = earlier;
    for_each_choice({&earlier, &own}, [&](Value, Value key) {
      earlier = earlier + convert(key < expert_, DType::I32);
      own = own + convert(equal(key, expert_), DType::I32);
    });
    // Each thread gets both counts of every wave.
    const Tile of_lanes(Layout({{lanes_, 1, 1}, {spec_.waves, 0, 2}}, {{2, 0, 1}}), {earlier, own});
    const Tile counts = relayout(team_, reduce(team_, of_lanes, 1, std::plus()),
                                 Layout({{team_.threads(), 0, 0}}, {{2 * spec_.waves, 0, 1}}));
    Value next = b_.integer(0);
    Value size = next;
    for (int wave = 0; wave < spec_.waves; ++wave) {
      next =
          next + counts.slots(2 * wave, 1) + select(wave < wave_, counts.slots(2 * wave + 1, 1), 0);
      size = size + counts.slots(2 * wave + 1, 1);
    }
    const Value real = expert_ < experts_;
    write_if(real & equal(team_.thread(), 0), offset_by(sizes_, expert_), size);

    const Value lower_lanes = (1 << wide(lane_)) - 1;
    const auto count = [&](Value mask) {
      return convert(b_.op(Opcode::Popcount, {mask}), DType::I32);
    };
    for_each_choice({&next}, [&](Value choice, Value key) {
      const Value mine = equal(key, expert_);
      const Value mask = b_.op(Opcode::Ballot, {mine});
      const Value row = next + count(mask & lower_lanes);
      write_if(mine, offset_by(order_, row), choice);
      write_if(mine, offset_by(rows_, choice), select(real, row, -1));
      next = next + count(mask);
    });
  }

 private:
  // This wave's share, in order. The key is the expert, the number of experts for an id that names
  // none, and larger still past the last choice.
  void for_each_choice(const Carried& carried,
                       const std::function<void(Value choice, Value key)>& take) const {
    const int stride = kLoadsInFlight * lanes_;
    const Value share = ir::ceil_div(choices_, stride * spec_.waves) * stride;
    b_.loop(wave_ * share, min((wave_ + 1) * share, choices_), b_.integer(stride), carried,
            [&](Value first) {
              const auto choice = [&](int i) { return first + lane_ + i * lanes_; };
              std::vector<Value> ids;
              for (int i = 0; i < kLoadsInFlight; ++i)
                ids.push_back(read_if(choice(i) < choices_, offset_by(ids_, choice(i))));
              for (int i = 0; i < kLoadsInFlight; ++i) {
                const Value key = convert(
                    b_.op(Opcode::Umin, {ids[i], convert(experts_, spec_.ids)}), DType::I32);
                take(choice(i), select(choice(i) < choices_, key, INT32_MAX));
              }
            });
  }

  Builder& b_;
  const SortSpec& spec_;
  int lanes_;
  Team team_;
  Value ids_ = pointer_parameter(b_, "ids", spec_.ids);
  Value order_ = pointer_parameter(b_, "order", DType::I32);
  Value rows_ = pointer_parameter(b_, "rows", DType::I32);
  Value sizes_ = pointer_parameter(b_, "sizes", DType::I32);
  Value choices_ = b_.parameter("choices", DType::I32);
  Value experts_ = b_.parameter("experts", DType::I32);
  Value expert_ = b_.op(Opcode::BlockIdX);
  Value wave_ = team_.wave();
  Value lane_ = team_.thread() % lanes_;
};

void check_sort(Call& call) {
  const TensorArg& ids = call["topk_ids"];
  require_index("topk_ids", ids.dtype);
  if (!call.has("experts")) fail<TypeError>("it needs experts, the number of them.");
  check_range("the number of experts", call.get<int64_t>("experts"), 1, kMostExperts);
  check_range("the number of elements of topk_ids", ids.elements(), 0, kMostChoices);
  call.output("order", DType::I32, {ids.elements()});
  call.output("rows", DType::I32, ids.shape);
  call.output("sizes", DType::I32, {call.get<int64_t>("experts")});
}

std::vector<Candidate> sort_candidates(const Call& call, const Machine& machine) {
  constexpr double kTripSeconds = 1e-6;  // once in each pass
  constexpr double kWaveSeconds = 0.02e-6;
  std::vector<Candidate> all;
  for (const int waves : {1, 4, 16}) {
    const int64_t stride = int64_t{waves} * machine.target.wave_size * kLoadsInFlight;
    const auto trips = static_cast<double>(ceil_div(call["topk_ids"].elements(), stride));
    all.push_back({format("waves={}", waves), trips * kTripSeconds + waves * kWaveSeconds});
  }
  return all;
}

}  // namespace

const Family& moe_sort_family() {
  static const Family family{"moe_sort", [](std::string_view text, const Target& target) {
                               const auto spec = parse_spec<SortSpec>(text);
                               check_waves(spec.waves);
                               require_index("ids", spec.ids);
                               Builder b(format("moe_sort_{}_{}", name(spec.ids), spec.waves),
                                         &target);
                               b.definition().block_size = spec.waves * target.wave_size;
                               SortKernel(b, spec).build();
                               return std::move(b).finish();
                             }};
  return family;
}

namespace {

void plan_sort(const Call& call, std::string_view config, Planner& planner) {
  const TensorArg ids = densified(planner, call["topk_ids"]);
  SortSpec spec{.ids = ids.dtype};
  read_settings(config, {{"waves", spec.waves}});
  check_waves(spec.waves);
  const auto experts = call.get<int64_t>("experts");
  LaunchPlan launch{{static_cast<uint32_t>(experts + 1)},
                    {static_cast<uint32_t>(spec.waves * planner.machine.target.wave_size)}};
  launch.arguments = {Pointer{ids.address}};
  DenseResults results(planner);
  for (const char* port : {"order", "rows", "sizes"})
    launch.arguments.emplace_back(Pointer{results.place_of(call[port]).address});
  launch.arguments.insert(launch.arguments.end(),
                          {int32_argument(ids.elements()), int32_argument(experts)});
  planner.add({&moe_sort_family(), spec_text(spec), std::move(launch)});
  results.deliver();
}

}  // namespace

const Operation& moe_sort_operation() {
  using enum Port::Role;
  static const Operation op{
      .name = "moe_sort",
      .ports = {{"topk_ids"}, {"order", Output}, {"rows", Output}, {"sizes", Output}},
      .options = {{"experts", OptionKind::Integer}},
      .check = check_sort,
      .candidates = sort_candidates,
      .plan = plan_sort,
      .families = {&moe_sort_family()},
      .samples = {"topk_ids=i32[4096,8] experts=256"},
  };
  return op;
}

}  // namespace rocke
