#include "kernels/moe/few_tokens.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/common/access.h"
#include "kernels/moe/few_tokens_kernel.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using StageOfFew = FewTokensSpec::Stage;

// Every wave reads all the ids.
constexpr int64_t kMostFewChoices = 2048;
constexpr int kMostTileTokens = 16;

struct FewTokensConfig {
  bool few_tokens = false;
  bool by_token = false;  // the down product also adds each token's choices
  std::array<StreamShape, 2> shapes;
  bool rescue = true;  // hidden values may leave the range of float16
};

std::vector<Setting> settings_of(FewTokensConfig& config) {
  auto& [gated, down] = config.shapes;
  return {{"few_tokens", config.few_tokens}, {"gated_tile", gated.tile},
          {"gated_waves", gated.waves},      {"down_tile", down.tile},
          {"down_waves", down.waves},        {"gated_stages", gated.stages},
          {"down_stages", down.stages},      {"by_token", config.by_token},
          {"rescue", config.rescue},         {"gated_min_waves", gated.min_waves},
          {"down_min_waves", down.min_waves}};
}

// One product of the routed experts, or of the shared one.
struct FewProduct {
  const ExpertLayer& layer;
  const Experts& experts;
  int index;
  bool rescue = true;

  const ExpertWeights& weights() const { return experts.products.at(index); }
  bool is_routed() const { return &experts == &layer.routed; }
  int64_t choices() const { return layer.tokens() * (is_routed() ? layer.k() : 1); }
  int64_t columns() const { return index == 0 ? experts.inner() : layer.hidden(); }
  // Quantised values times their scales need bfloat16's range.
  DType compute() const { return experts.quantizing ? DType::BF16 : layer.x.dtype; }
  DType hidden_type() const { return compute() == DType::F16 && rescue ? DType::F32 : compute(); }

  // The experts that some token chooses, if all are as likely.
  double active() const {
    const auto count = static_cast<double>(experts.count());
    const int64_t each = choices() / layer.tokens();
    const double share = std::min(static_cast<double>(each) / count, 1.0);
    return count * (1 - std::pow(1 - share, layer.tokens()));
  }

  // That such an expert has, on average. Its choices are binomial.
  double tiles_of_choices(int tile) const {
    const auto tokens = static_cast<double>(layer.tokens());
    const double share =
        static_cast<double>(choices()) / tokens / static_cast<double>(experts.count());
    if (share >= 1) return std::ceil(tokens * share / tile);
    double chance = std::pow(1 - share, tokens), sum = 0;
    for (int n = 1; n <= std::min<int64_t>(layer.tokens(), 8 * kMostTileTokens); ++n) {
      chance *= share / (1 - share) * (tokens - n + 1) / n;
      sum += chance * ceil_div(n, tile);
    }
    return std::max(sum * static_cast<double>(experts.count()) / active(), 1.0);
  }

  FewTokensSpec spec(const StreamShape& shape, bool by_token, int lanes = 64) const {
    const auto form_of = [](const std::optional<ExpertBlocks>& blocks) {
      if (!blocks) return std::optional<BlockForm>();
      const TensorArg& table = blocks->table;
      const bool by_rows = table.size(1) > 1 && table.stride(1) == 1;
      // Entries are loaded one at a time, so only a stride of 1 is worth knowing.
      const tile::MemoryForm memory{by_rows ? 0 : 1, 1, !by_rows && table.stride(2) != 1};
      return std::optional(BlockForm{{table.dtype, memory}, blocks->block});
    };
    FewTokensSpec made{
        .stage = index == 0 ? StageOfFew::Hidden
                 : by_token ? StageOfFew::Down
                            : StageOfFew::Results,
        .weights = {weights().matrix, form_of(weights().scale), form_of(weights().zero)},
        .shape = shape,
        .compute = compute(),
        .from = index == 0 ? layer.x.dtype : hidden_type(),
        .to = index == 0 ? hidden_type() : DType::F32};
    made.width = tile::kChunkBytes / bytes(made.from);

    made.scans = static_cast<int>(
        std::min<uint64_t>(std::bit_ceil<uint64_t>(ceil_div<int64_t>(choices(), lanes)), 8));
    made.dense_ids =
        layer.ids.stride(1) == 1 && (layer.tokens() == 1 || layer.ids.stride(0) == layer.k());
    if (is_routed()) made.ids = layer.ids.dtype;
    if (const auto& bias = weights().bias) made.bias = bias->dtype;
    if (experts.quantizing) {
      made.quantized = experts.quantizing->dtype;
      made.weights.token_scales = !experts.quantizing->micro;
    }
    if (index == 0) {
      made.width = run_width(layer.x, made.width);
      made.activation = layer.activation;
      made.gated = layer.gated;
      made.interleaved = layer.gated && layer.interleaved;
      made.clamp = layer.clamp;
    }
    made.weights.ragged = {columns() % std::max(made.columns(), 1) != 0,
                           weights().k() % std::max(shape.step(), 1) != 0};
    if (made.stage != StageOfFew::Down) return made;
    add_token_sum(made);
    made.waves_along_k = waves_along_k(shape, layer.k());
    return made;
  }

  void add_token_sum(FewTokensSpec& made) const {
    made.to = layer.out.dtype;
    made.choice_weights = layer.weights.dtype;
    made.shared = layer.shared.has_value();
    if (layer.shared_logits) made.shared_logits = layer.shared_logits->dtype;
    if (layer.residual) made.residual = layer.residual->dtype;
  }

  std::string_view obstacle() const {
    if (weights().columns) return "it takes no reordered columns";
    if (weights().k() == 0 || weights().k() % 8 != 0)
      return "it needs sizes that are multiples of 8";
    return spec({}, false).weights.obstacle(compute());
  }

  std::pair<StreamShape, Work> with_work(StreamShape shape, bool by_token,
                                         const Machine& machine) const {
    FewTokensSpec made = spec(shape, by_token);
    const double each = static_cast<double>(choices()) / active();
    const double matrices = made.stage == StageOfFew::Down
                                ? static_cast<double>(choices())
                                : active() * tiles_of_choices(shape.tokens());
    double stored = weights().stored.size_in_bytes();
    for (const auto& blocks : {weights().scale, weights().zero})
      if (blocks) stored += blocks->table.size_in_bytes();
    const auto tiles = static_cast<double>(ceil_div<int64_t>(columns(), made.columns()));
    const int together = made.stage == StageOfFew::Down ? static_cast<int>(layer.k()) : 1;
    StreamPlan plan(made.weights, compute(), shape, machine.target);
    plan.other_registers = experts.quantizing ? 28 : 10;
    shape.min_waves = plan.min_waves(machine, matrices / together * tiles);
    Work all = plan.work(machine, matrices / together * tiles, static_cast<double>(weights().k()),
                         together, std::min(static_cast<int>(std::lround(each)), shape.tokens()),
                         !experts.quantizing                      ? 2.5
                         : is_sub_byte(experts.quantizing->dtype) ? 45
                                                                  : 25);
    all.bytes += stored / static_cast<double>(experts.count()) *
                 (made.stage == StageOfFew::Down ? matrices : active());
    // It finds its rows first, and no load of weights is in flight meanwhile.
    const double scanned = made.stage == StageOfFew::Down ? 0 : static_cast<double>(choices());
    all.round_trips += 1 + scanned / 8 / machine.target.wave_size;
    all.step.operations += 12 * scanned * shape.waves / all.steps;
    if (choices() > 64) all.bytes *= 1.05;
    // As measured, one token's long rows need eight waves to keep memory busy.
    if (made.stage == StageOfFew::Down && machine.target.has(Feature::Ptx) && shape.waves < 8 &&
        layer.tokens() == 1 && weights().k() >= 4096)
      all.bytes *= 1.1;
    return {shape, all};
  }

  // The quickest first.
  std::vector<std::pair<StreamShape, Work>> choices_of_shape(bool by_token,
                                                             const Machine& machine) const {
    const FewTokensSpec any = spec({}, by_token);
    const bool down = any.stage == StageOfFew::Down;
    // Room for all but the busiest experts' choices.
    const double each = static_cast<double>(choices()) / active();
    const auto room = static_cast<int64_t>(each + std::sqrt(each) + 0.15);
    const auto tokens =
        std::bit_ceil<uint64_t>(std::min({room, layer.tokens(), int64_t{kMostTileTokens}}));
    std::vector<std::pair<StreamShape, Work>> all;
    for (const StreamShape& shape :
         stream_shapes(any.weights, compute(), down ? 1 : static_cast<int>(tokens), columns(),
                       any.gated ? 2 : 1, weights().k(), down ? layer.k() : 1, machine.target))
      all.push_back(with_work(shape, by_token, machine));
    std::ranges::stable_sort(
        all, {}, [&](const auto& one) { return estimate({&one.second, 1}, machine).seconds; });
    return all;
  }
};

std::string_view few_tokens_obstacle(const ExpertLayer& layer) {
  if (layer.batch_invariant) return "its sums are not in the batch-invariant order";
  if (layer.ids.elements() == 0 || layer.ids.elements() > kMostFewChoices)
    return "it takes 1 to 2048 choices in all";
  for (const Experts* experts : {&layer.routed, layer.shared ? &*layer.shared : nullptr})
    for (int index = 0; experts != nullptr && index < 2; ++index)
      if (const std::string_view why = FewProduct{layer, *experts, index}.obstacle(); !why.empty())
        return why;
  return "";
}

void add_few_tokens_launch(Planner& planner, const FewTokensSpec& spec,
                           const NamedArguments& arguments, int64_t columns, int64_t slots) {
  const Target& target = planner.machine.target;
  checked_few_tokens(spec, target);
  const bool sums = spec.stage == StageOfFew::Sum;
  const int threads = sums ? kSumThreads : spec.shape.waves * target.wave_size;
  const auto tiles = ceil_div<int64_t>(columns, sums ? kSumThreads : spec.columns());
  if (tiles > UINT32_MAX / threads)
    fail("few_tokens cannot run this layer: it has too many tiles.");
  LaunchPlan launch{{static_cast<uint32_t>(tiles), static_cast<uint32_t>(slots)},
                    {static_cast<uint32_t>(threads)}};
  launch.arguments = few_tokens_signature(spec).pack(arguments);
  planner.add({&moe_few_tokens_family(), Settings::of(spec), std::move(launch), false, sums});
}

// Both products of some experts. The second writes `to`.
void add_few_products(Planner& planner, const ExpertLayer& layer, const Experts& experts,
                      const FewTokensConfig& config, NamedArguments& arguments,
                      const TensorArg& to) {
  const FewProduct first{layer, experts, 0, config.rescue};
  const TensorArg hidden =
      planner.workspace(first.hidden_type(), {first.choices(), experts.inner()});
  if (hidden.dtype == DType::F32)
    arguments.set(
        "peaks", planner.workspace(DType::F32, {first.choices(),
                                                ceil_div<int64_t>(experts.inner(), kPeakColumns)}));
  arguments.set("experts", experts.count())
      .set("choices", first.choices())
      .set("k", first.choices() / layer.tokens());
  for (const int index : {0, 1}) {
    const FewProduct product{layer, experts, index, config.rescue};
    const ExpertWeights& weights = product.weights();
    arguments.set("N", product.columns()).set("K", weights.k()).set("codes", weights.stored);
    arguments.set("from", index == 0 ? layer.x : hidden).set("to", index == 0 ? hidden : to);
    if (weights.scale) arguments.set("scale", weights.scale->table);
    if (weights.zero) arguments.set("zero", weights.zero->table);
    if (weights.bias) arguments.set("bias", *weights.bias);
    add_few_tokens_launch(
        planner,
        product.spec(config.shapes.at(index), config.by_token, planner.machine.target.wave_size),
        arguments, product.columns(),
        index == 1 && config.by_token ? layer.tokens()
                                      : std::min(experts.count(), product.choices()));
  }
}

}  // namespace

std::vector<Candidate> few_tokens_candidates(const ExpertLayer& layer, const Machine& machine) {
  constexpr size_t kListed = 4;  // of each product's shapes
  if (!few_tokens_obstacle(layer).empty()) return {};
  const FewProduct gated{layer, layer.routed, 0}, down{layer, layer.routed, 1};
  if (static_cast<double>(gated.choices()) > kMostTileTokens * gated.active()) return {};
  std::vector<Work> rest;
  for (int index = 0; layer.shared && index < 2; ++index)
    rest.push_back(
        FewProduct{layer, *layer.shared, index}.choices_of_shape(false, machine).at(0).second);
  const auto firsts = gated.choices_of_shape(false, machine);
  std::vector<Candidate> all;
  for (const bool by_token : {true, false}) {
    const auto seconds = down.choices_of_shape(by_token, machine);
    if (!by_token)
      rest.push_back({.bytes = 4.0 * static_cast<double>(down.choices() * down.columns()),
                      .workgroups = 1,
                      .round_trips = 2});
    for (size_t i = 0; i < std::min(firsts.size(), kListed); ++i) {
      for (size_t j = 0; j < std::min(seconds.size(), i == 0 ? kListed : 1); ++j) {
        std::vector<Work> work = rest;
        work.insert(work.end(), {firsts[i].second, seconds[j].second});
        const FewTokensConfig config{true, by_token, {firsts[i].first, seconds[j].first}};
        all.push_back({Settings::of(config, 5), std::move(work)});
      }
    }
  }
  return all;
}

bool is_for_few_tokens(const Settings& config) {
  return config.text().starts_with("few_tokens=yes");
}

void plan_few_tokens(const ExpertLayer& layer, const Settings& settings, Planner& planner) {
  if (const std::string_view why = few_tokens_obstacle(layer); !why.empty())
    fail("few_tokens cannot run this layer: {}.", why);
  const auto config = settings.as<FewTokensConfig>();
  NamedArguments arguments = {{"ids", layer.ids}, {"weights", layer.weights}};
  if (layer.shared_logits) arguments.set("shared_logits", *layer.shared_logits);
  if (layer.residual) arguments.set("residual", *layer.residual);
  if (layer.shared) {
    FewTokensConfig own{.rescue = config.rescue};
    for (const int index : {0, 1})
      own.shapes.at(index) = FewProduct{layer, *layer.shared, index}
                                 .choices_of_shape(false, planner.machine)
                                 .at(0)
                                 .first;
    const TensorArg results = planner.workspace(DType::F32, layer.out.shape);
    add_few_products(planner, layer, *layer.shared, own, arguments, results);
    arguments.set("shared", results);
  }
  if (config.by_token)
    return add_few_products(planner, layer, layer.routed, config, arguments, layer.out);
  const TensorArg results = planner.workspace(DType::F32, {layer.ids.elements(), layer.hidden()});
  add_few_products(planner, layer, layer.routed, config, arguments, results);
  FewTokensSpec sum{.stage = StageOfFew::Sum,
                    .weights = {{DType::BF16, {1, 8}}},
                    .from = DType::F32,
                    .width = 1,
                    .ids = layer.ids.dtype};
  FewProduct{layer, layer.routed, 1}.add_token_sum(sum);
  add_few_tokens_launch(planner, sum, arguments.set("from", results).set("to", layer.out),
                        layer.hidden(), layer.tokens());
}

}  // namespace rocke
