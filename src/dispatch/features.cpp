#include "dispatch/ranker.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/common/views.h"
#include "support/format.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke {
namespace {

TensorArg squeezed(TensorArg tensor) {
  while (tensor.rank() > 2 && tensor.size(0) == 1) tensor = without_axis(tensor, 0);
  tensor.strides = broadcast_strides(tensor, tensor.shape);
  return tensor;
}

// The contiguous axis, and the bits that are set in its offset or in any other stride in bytes.
std::pair<int, uint64_t> steps_of(const TensorArg& tensor) {
  uint64_t steps = tensor.address % 16;
  int contiguous = -1;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.stride(axis) == 1)
      contiguous = axis - tensor.rank();
    else
      steps |= static_cast<uint64_t>(tensor.stride(axis)) * bytes(tensor.dtype);
  }
  return {contiguous, steps};
}

bool changes_the_work(const Option& option) {
  if (const auto* flag = std::get_if<bool>(&option)) return *flag;
  return !std::holds_alternative<double>(option);
}

// "tile=64x128" is tile.0 and tile.1. "copy=tma" is a feature of that name.
void add_word(Features& features, std::string_view word) {
  const size_t equals = word.find('=');
  Features numbers;
  for (const std::string_view part : split(word.substr(equals + 1), "x")) {
    const auto number = parse_number<int64_t>(part);
    if (!number) {
      features[std::string(word)] = 1;
      return;
    }
    const std::string label = format("{}.{}", word.substr(0, equals), numbers.size());
    numbers[label] = static_cast<double>(*number);
  }
  features.merge(numbers);
}

void add_launches(Features& features, const Call& call, const Machine& machine,
                  const Settings& config) {
  Planner planner(machine, 0);
  planner.plan(call, config);
  features["launches"] = static_cast<double>(planner.steps.size());
  features["workspace"] = static_cast<double>(planner.workspace_bytes);
  const auto main = std::ranges::find(planner.steps, false, &Step::auxiliary);
  if (main == planner.steps.end()) return;
  const Dim3 grid = main->launch.grid;
  const double rounds = 1.0 * grid.x * grid.y * grid.z / machine.compute_units;
  features["rounds"] = rounds;
  features["fill"] = rounds / std::max(std::ceil(rounds), 1.0);
  features["threads"] = main->launch.block.x;
}

// Of the launch that takes longest. Times are shares of the whole estimate.
void add_work(Features& features, const Candidate& candidate, const Machine& machine) {
  const Work* main = nullptr;
  double longest = 0, launches = 0;
  for (const Work& work : candidate.work) {
    launches += work.launches;
    const double seconds = estimate({&work, 1}, machine).seconds;
    if (seconds <= longest) continue;
    longest = seconds;
    main = &work;
  }
  if (!main) return;
  const double whole = candidate.estimate.seconds;
  const auto share = [&](const auto& keep) {
    Work only{.workgroups = main->workgroups,
              .occupancy = main->occupancy,
              .steps = main->steps,
              .operands = main->operands,
              .stages = HUGE_VAL,
              .round_trips = 0};
    keep(only);
    return (estimate({&only, 1}, machine).seconds - machine.target.rates.first_launch) / whole;
  };
  const double rounds = main->workgroups / machine.compute_units;
  features.insert({
      {"work.launches", launches},
      {"work.main", longest / whole},
      {"work.rounds", rounds},
      {"work.fill", rounds / std::max(std::ceil(rounds), 1.0)},
      {"work.occupancy", main->occupancy},
      {"work.steps", main->steps},
      {"work.efficiency", main->efficiency},
      {"work.products", share([&](Work& w) { w.step.products = main->step.products; })},
      {"work.vector", share([&](Work& w) { w.step.operations = main->step.operations; })},
      {"work.loads", share([&](Work& w) { w.step.bytes = main->step.bytes; })},
      {"work.memory", share([&](Work& w) { w.bytes = main->bytes; })},
      {"work.stores", share([&](Work& w) { w.stored = main->stored; })},
      {"work.waits", share([&](Work& w) { w.round_trips = main->round_trips; })},
  });
}

// The bits of an element, the contiguous axis, and the power of two that the rows start on.
void add_forms(Features& features, const Call& call) {
  constexpr uint64_t kLine = 128;
  const Operation& op = call.operation();
  for (size_t i = 0; i < op.ports.size(); ++i) {
    if (!call.tensors[i]) continue;
    const TensorArg tensor = squeezed(*call.tensors[i]);
    const std::string& port = op.ports[i].name;
    features[port + ".bits"] = bits(tensor.dtype);
    if (op.ports[i].optional) continue;
    const auto [contiguous, steps] = steps_of(tensor);
    features[port + ".contiguous"] = contiguous;
    features[port + ".alignment"] = static_cast<double>(std::gcd(steps, kLine));
  }
  for (size_t i = 0; i < op.options.size(); ++i)
    if (call.options[i] == Option(true)) features[op.options[i].name] = 1;
}

}  // namespace

std::string tuning_key(const Call& call) {
  Call plain = call;
  for (std::optional<TensorArg>& tensor : plain.tensors)
    if (tensor) tensor = squeezed(*tensor);
  for (size_t i = 0; i < plain.options.size(); ++i) {
    std::optional<Option>& option = plain.options[i];
    // The result's type is in the key already.
    if (option && (!changes_the_work(*option) || call.operation().options[i].name == "out_dtype"))
      option.reset();
  }
  return to_string(plain);
}

std::string call_kind(const Call& call) {
  const Operation& op = call.operation();
  std::string kind;
  for (size_t i = 0; i < op.ports.size(); ++i) {
    if (!call.tensors[i] || op.ports[i].optional) continue;
    const TensorArg tensor = squeezed(*call.tensors[i]);
    const auto [contiguous, steps] = steps_of(tensor);
    kind += format("{}:{}:{}:{}{} ", op.ports[i].name,
                   name(tensor.dtype == DType::F16 ? DType::BF16 : tensor.dtype), tensor.rank(),
                   contiguous, steps % 16 == 0 ? "" : ":unaligned");
  }
  for (size_t i = 0; i < op.options.size(); ++i)
    if (call.options[i] == Option(true)) kind += op.options[i].name + ' ';
  return normalized(kind);
}

Features call_features(const Call& call) {
  constexpr int kMostAxes = 4;
  const Operation& op = call.operation();
  Features features;
  for (size_t i = 0; i < op.ports.size(); ++i) {
    if (!call.tensors[i] || op.ports[i].optional) continue;
    const TensorArg tensor = squeezed(*call.tensors[i]);
    for (int back = 1; back <= std::min(tensor.rank(), kMostAxes); ++back)
      features[format("{}[-{}]", op.ports[i].name, back)] = static_cast<double>(tensor.size(-back));
  }
  return features;
}

std::vector<Features> candidate_features(const Call& call, const Machine& machine,
                                         const std::vector<Candidate>& ranking, size_t most,
                                         bool planned) {
  Features shared = call_features(call);
  add_forms(shared, call);
  std::vector<Features> all;
  double least = 0;
  for (Candidate candidate : ranking) {
    if (all.size() == most || !candidate.obstacle.empty()) break;
    if (std::erase_if(candidate.work, [](const Work& work) { return work.in_common; }) > 0)
      candidate.estimate = estimate(candidate.work, machine);
    if (all.empty()) least = candidate.estimate.seconds;
    Features& features = all.emplace_back(shared);
    features["cost"] = candidate.estimate.seconds;
    features["cost_over_least"] = least > 0 ? candidate.estimate.seconds / least : 1;
    for (const std::string_view word : split(candidate.config.text(), " "))
      if (!word.empty()) add_word(features, word);
    add_work(features, candidate, machine);
    if (planned) add_launches(features, call, machine, candidate.config);
  }
  return all;
}

}  // namespace rocke
