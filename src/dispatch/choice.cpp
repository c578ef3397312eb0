#include "dispatch/choice.h"

#include <algorithm>

#include "dispatch/store.h"
#include "support/error.h"

namespace rocke {
namespace {

std::string_view evidence(bool measured) { return measured ? "measured" : "modelled"; }

// A result may be for a configuration of the user's own, or of another release.
bool still_runs(const Call& call, const Machine& machine, const std::string& config) {
  try {
    Planner planner(machine, 0);
    call.operation().plan(call, config, planner);
    for (const Step& step : planner.steps) step.family->build(step.spec, machine.target);
    return true;
  } catch (const Error&) {
    return false;
  }
}

// Puts the timed configurations first, and those that failed last.
void apply_results(Choice& choice, const TunedProblem& problem, const Call& call,
                   const Machine& machine) {
  std::vector<Candidate> rest = choice.ranking;
  std::vector<Candidate> timed;
  for (const Timing& timing : problem.timings) {
    const auto found = std::ranges::find(rest, timing.config,
                                         [](const Candidate& each) { return each.config.text(); });
    if (found == rest.end()) {
      if (timed.empty() && timing.failure.empty() && still_runs(call, machine, timing.config))
        timed.push_back({.config = timing.config, .tuned_seconds = timing.seconds});
    } else if (!timing.failure.empty()) {
      found->obstacle = "in tuning, " + timing.failure;
    } else if (found->obstacle.empty()) {
      timed.emplace_back(*found).tuned_seconds = timing.seconds;
      rest.erase(found);
    }
  }
  if (timed.empty()) return;
  std::ranges::stable_partition(rest, [](const Candidate& each) { return each.obstacle.empty(); });
  choice.tuned = timed.size();
  choice.ranking = std::move(timed);
  choice.ranking.insert(choice.ranking.end(), rest.begin(), rest.end());
  choice.reason =
      format("the fastest in tuning, {} on {}", evidence(problem.measured), problem.device);
}

}  // namespace

Choice choose_config(const Call& call, const Machine& machine) {
  Choice choice{ranked_candidates(call, machine), 0,
                format("the least modelled time on {} with {} compute units", machine.target.name,
                       machine.compute_units)};
  // A user's kernel may have the name of an op.
  if (std::ranges::count(operations(), &call.operation()) == 0) return choice;

  const std::shared_ptr<const TuningStore> users = users_tuning();
  const TuningStore& shipped = shipped_tuning(machine.target);
  for (const TuningStore* store : {users.get(), &shipped}) {
    if (const TunedProblem* problem = store->find(call, machine))
      apply_results(choice, *problem, call, machine);
    if (choice.tuned > 0) break;
  }
  if (choice.tuned == 0) {
    const Ranker* ranker = users->ranker_for(call, machine.target);
    if (!ranker) ranker = shipped.ranker_for(call, machine.target);
    if (ranker) {
      ranker->reorder(call, machine, choice.ranking);
      choice.reason = format("first by a ranker that learned from {} times on {}",
                             evidence(ranker->measured), ranker->arch);
    }
  }
  if (!users->notes.empty()) choice.reason += "; in the tuning store, " + users->notes[0];
  return choice;
}

}  // namespace rocke
