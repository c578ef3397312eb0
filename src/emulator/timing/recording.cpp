#include "emulator/timing/recording.h"

#include <algorithm>

#include "emulator/timing/survey.h"

namespace rocke::emu {
namespace {

// A launch that branches on its data and writes little, as a sort does, is the likeliest to plan
// the work of the next. Its inputs may be unfinished in ways that no path shows, so it may stray or
// wait for ever, and that is no finding.
bool prepare_if_small(Dispatch& dispatch, const Survey& survey, const UnwrittenArrays& unwritten) {
  const LaunchTrace& trace = survey.trace;
  const double seen = trace.instructions();
  const auto is_unwritten = [&](uint64_t pointer) { return unwritten.contains(pointer); };
  const bool plans = !survey.inputs.empty() && trace.traffic.written.l2 < 8 * seen &&
                     std::ranges::none_of(dispatch.argument_words(), is_unwritten);
  const double most = plans ? 128e6 : 2e6;
  if (trace.unfinished_inputs || has_products(trace) || seen > most || !(trace.complete || plans))
    return false;
  dispatch.options.sanitize = false;
  dispatch.options.warn = fault_kinds("all");
  dispatch.options.on_warnings = [](std::span<const KernelWarning>) {};
  dispatch.options.max_instructions = static_cast<uint64_t>(trace.complete ? 2 * seen + 2e6 : most);
  return true;
}

// The survey may have missed a long workgroup, or a count that the kernel stores and reads back.
// Where workgroups wait for each other or take tickets, the host's threads decide how much each
// executes, so only a total that is far off counts.
void correct(Survey& survey, const InstructionCounts& counts, const Dispatch& dispatch,
             const LaunchTrace& blank, const UnwrittenArrays& unwritten) {
  LaunchTrace& trace = survey.trace;
  const double ratio = static_cast<double>(counts.total) / std::max(trace.instructions(), 1.0);
  const auto differs = [&](double by) {
    return !trace.complete || std::max(ratio, 1 / ratio) > by;
  };
  if (counts.cut_short) {
    trace.complete = false;
  } else if (counts.polled || survey.took_tickets || counts.by_workgroup.empty()) {
    if (counts.polled ? !trace.complete : differs(1.5)) trace.unseen = ratio;
    trace.complete = true;
  } else {
    const auto longest = static_cast<double>(std::ranges::max(counts.by_workgroup));
    const auto& sampled =
        *std::ranges::max_element(trace.samples, {}, &SampledWorkgroup::instructions);
    if (!differs(1.04) && longest < 1.25 * sampled.instructions) return;
    trace = survey_launch(dispatch, blank, unwritten, counts.by_workgroup).trace;
    trace.complete = true;
  }
}

}  // namespace

void record_launch(Dispatch dispatch, const LaunchTrace& blank, Recording& recording) {
  constexpr uint64_t kMostCounted = 1 << 22;
  UnwrittenArrays& unwritten = *recording.unwritten;
  Survey survey = survey_launch(dispatch, blank, unwritten);
  LaunchTrace& trace = survey.trace;
  if (dispatch.workgroups == 0) return recording.launches.push_back(std::move(trace));

  const auto is_output = [&](uint64_t array) { return survey.outputs.contains(array); };
  const bool reads_own_results = std::ranges::any_of(survey.inputs, is_output);
  const bool guessed =
      reads_own_results || trace.unfinished_inputs || survey.took_tickets || survey.waited;
  if (recording.partial && survey.fault && !guessed) throw KernelFault(*survey.fault);

  InstructionCounts counts;
  const bool runs = !recording.partial || prepare_if_small(dispatch, survey, unwritten);
  if (runs) {
    counts.by_workgroup.resize(dispatch.workgroups <= kMostCounted ? dispatch.workgroups : 0);
    run_dispatch(dispatch, counts);
    correct(survey, counts, dispatch, blank, unwritten);
  } else if (reads_own_results || survey.fault) {
    trace.unfinished_inputs = true;
  }

  const bool finished = runs && !counts.cut_short && !trace.unfinished_inputs;
  const bool products = has_products(trace);
  for (const uint64_t array : survey.outputs) {
    if (finished || !recording.partial) {
      unwritten.erase(array);
    } else {
      unwritten[array] = products;
    }
  }
  recording.launches.push_back(std::move(trace));
}

}  // namespace rocke::emu
