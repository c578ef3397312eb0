#include "dispatch/plan.h"

#include <algorithm>

#include "dispatch/store.h"
#include "ir/verifier.h"
#include "lang/program.h"
#include "support/error.h"

namespace rocke {
namespace {

// A tensor spans less than 2^55 bytes, either way from its address.
constexpr int kSlotBits = 57;
constexpr size_t kMaxPorts = 120;

uint64_t base_of(size_t index) { return (2 * (index + 1) + 1) << (kSlotBits - 1); }

std::string_view evidence(bool measured) { return measured ? "measured" : "modelled"; }

// A result may be for a configuration of the user's own, or of another release.
bool still_runs(const Call& call, const Machine& machine, const std::string& config) {
  try {
    Planner planner(machine, 0);
    planner.plan(call, config);
    for (const Step& step : planner.steps)
      ir::verify(step.family->build(step.spec, machine.target), machine.target);
    return true;
  } catch (const Error&) {
    return false;
  }
}

// Puts the timed configurations first, and those that failed last.
void apply_results(Plan& plan, const TunedProblem& problem, const Machine& machine) {
  std::vector<Candidate> rest = plan.ranking;
  std::vector<Candidate> timed;
  for (const Timing& timing : problem.timings) {
    const auto found = std::ranges::find(rest, timing.config,
                                         [](const Candidate& each) { return each.config.text(); });
    if (found == rest.end()) {
      if (timed.empty() && timing.failure.empty() && still_runs(plan.call, machine, timing.config))
        timed.push_back({.config = timing.config, .tuned_seconds = timing.seconds});
    } else if (!timing.failure.empty()) {
      found->obstacle = "in tuning, " + timing.failure;
    } else if (found->obstacle.empty()) {
      // A user's kernel has not built all of its candidates.
      if (timed.empty() && lang::program_of(plan.call.operation()) &&
          !still_runs(plan.call, machine, timing.config))
        continue;
      timed.emplace_back(*found).tuned_seconds = timing.seconds;
      rest.erase(found);
    }
  }
  if (timed.empty()) return;
  std::ranges::stable_partition(rest, [](const Candidate& each) { return each.obstacle.empty(); });
  plan.tuned = timed.size();
  plan.ranking = std::move(timed);
  plan.ranking.insert(plan.ranking.end(), rest.begin(), rest.end());
  plan.reason =
      format("the fastest in tuning, {} on {}", evidence(problem.measured), problem.device);
}

// A tuned configuration comes first, else a learned ranker's, else the estimator's. The user's
// ranker comes before rocke's own.
void rank_configs(Plan& plan, const Machine& machine) {
  const Call& call = plan.call;
  plan.ranking = ranked_candidates(call, machine);
  plan.reason = format("the least modelled time on {} with {} compute units", machine.target.name,
                       machine.compute_units);
  if (plan.ranking[0].settled)
    plan.reason = "the least modelled time, of the kind that measured quickest in long runs";
  const lang::Program* program = lang::program_of(call.operation());
  if (program && program->configs.empty()) {
    plan.reason = "the kernel has no configs to choose from";
    return;
  }
  if (program)
    plan.reason = format("the first of its configs that builds on {}", machine.target.name);

  const std::shared_ptr<const TuningStore> users = users_tuning();
  if (const TunedProblem* problem = users->find(call, machine))
    apply_results(plan, *problem, machine);
  // A user's kernel may have the name of an op.
  if (plan.tuned == 0 && !program) {
    const Ranker* ranker = users->ranker_for(call, machine.target);
    if (!ranker && !plan.ranking[0].settled) ranker = shipped_ranker(call, machine.target);
    if (ranker) {
      ranker->reorder(call, machine, plan.ranking);
      plan.reason = format("first by a ranker that learned from {} times on {}",
                           evidence(ranker->measured), ranker->arch);
    }
  }
  if (!users->notes.empty()) plan.reason += "; in the tuning store, " + users->notes[0];
}

// Rankers and tuning results are for the usual call, so its choice stands if it is invariant.
void follow_usual_ranking(Plan& plan, const Machine& machine) {
  Plan usual{plan.call};
  usual.call.options[usual.call.option_index(kBatchInvariant.name)].reset();
  rank_configs(usual, machine);
  const auto found = std::ranges::find_if(plan.ranking, [&](const Candidate& each) {
    return each.obstacle.empty() && each.config.text() == usual.ranking[0].config.text();
  });
  if (found == plan.ranking.end()) return;
  std::rotate(plan.ranking.begin(), found, found + 1);
  plan.reason = std::move(usual.reason);
}

Plan plan_named(Call call, const Machine& machine, const Settings& config) {
  const Operation& op = call.operation();
  if (op.ports.size() > kMaxPorts)
    fail("it has {} tensors; the limit is {}.", op.ports.size(), kMaxPorts);
  Plan plan{call};
  check_call(plan.call);
  for (size_t i = 0; i < op.ports.size(); ++i) {
    std::optional<TensorArg>& tensor = plan.call.tensors[i];
    plan.writes.push_back(tensor && op.ports[i].role != Port::Role::Input);
    if (!tensor) continue;
    if (tensor->address % bytes(tensor->dtype) != 0)
      fail("{} starts in the middle of a {}-byte element. Pass a copy of it.", op.ports[i].name,
           bytes(tensor->dtype));
    tensor->address = base_of(i) + tensor->address % 16;
    if (!call.tensors[i]) plan.made.push_back(i);
  }
  if (writes_nothing(plan.call)) {
    plan.reason = "the result is empty, so nothing runs";
    return plan;
  }
  plan.reason = "the caller's configuration";
  if (config.empty()) rank_configs(plan, machine);
  if (config.empty() && plan.tuned == 0 && is_batch_invariant(plan.call) && !lang::program_of(op))
    follow_usual_ranking(plan, machine);
  Planner planner(machine, base_of(op.ports.size()));
  const Settings& chosen = config.empty() ? plan.ranking[0].config : config;
  plan.config = chosen.text();
  planner.plan(plan.call, chosen);
  for (const size_t port : planner.written) plan.writes.at(port) = true;
  // A program's notes are whole sentences, each with its file and line.
  for (const std::string& note : planner.notes)
    plan.reason += (lang::program_of(op) ? "\n  " : "; ") + note;
  plan.steps = std::move(planner.steps);
  plan.workspace_bytes = planner.workspace_bytes;
  return plan;
}

}  // namespace

Plan plan_call(Call call, const Machine& machine, const Settings& config) {
  const std::string& name = call.operation().name;
  const auto named = [&](std::string_view message) {
    return message.starts_with(name) ? std::string(message) : format("{}: {}", name, message);
  };
  try {
    return plan_named(std::move(call),
                      {machine.target, std::max(machine.compute_units, 1), machine.memory_rate},
                      config);
  } catch (const TypeError& error) {
    throw TypeError(named(error.what()));
  } catch (const ValueError& error) {
    throw ValueError(named(error.what()));
  }
}

const Step& main_step(const Plan& plan) {
  if (plan.steps.empty())
    fail("{}: the result is empty, so there is no kernel.", plan.call.operation().name);
  const auto found = std::ranges::find(plan.steps, false, &Step::auxiliary);
  return found == plan.steps.end() ? plan.steps[0] : *found;
}

std::string explain(const Plan& plan) {
  constexpr size_t kMostOfEachKind = 4;
  // Tuned times and modelled costs do not compare.
  const size_t most = plan.tuned > 0 ? std::min(plan.tuned, kMostOfEachKind) : kMostOfEachKind;
  const auto seconds = [&](const Candidate& each) {
    return plan.tuned > 0 ? each.tuned_seconds : each.estimate.seconds;
  };
  std::string text = plan.reason;
  size_t runnable = 0;
  size_t hindered = 0;
  for (const Candidate& each : plan.ranking) {
    if (!each.obstacle.empty()) {
      if (hindered++ < kMostOfEachKind)
        text += format("\n  no     {} ({})", each.config.text(), each.obstacle);
    } else if (plan.tuned == 0 && lang::program_of(plan.call.operation())) {
      if (!each.config.empty() && runnable++ < most)
        text += format("\n  {}  {}", runnable == 1 ? "first" : "later", each.config.text());
    } else if (runnable++ < most) {
      const double least = seconds(plan.ranking[0]);
      text += format("\n  {:.2f}x  {}", least > 0 ? seconds(each) / least : 1, each.config.text());
      if (plan.tuned == 0 && !each.work.empty()) text += format(" ({})", to_string(each.estimate));
    }
  }
  if (plan.tuned > 0 && !plan.ranking[0].work.empty())
    text += format("\n  the first is {}", to_string(plan.ranking[0].estimate));
  return text;
}

void relocate(LaunchPlan& launch, std::span<const uint64_t> addresses) {
  const auto move = [&](uint64_t& address) {
    if (address >> kSlotBits == 0) return;  // null
    const size_t index = (address >> kSlotBits) - 1;
    ensure(index < addresses.size(), "a launch points outside its call");
    address += (addresses[index] & ~uint64_t{15}) - base_of(index);
  };
  for (Argument& argument : launch.arguments) {
    if (auto* pointer = std::get_if<Pointer>(&argument)) move(pointer->address);
    if (auto* map = std::get_if<TensorMap>(&argument)) move(map->address);
  }
}

}  // namespace rocke
