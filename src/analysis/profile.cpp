#include "analysis/profile.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "analysis/json.h"
#include "analysis/loops.h"
#include "emulator/timing/recording.h"

namespace rocke::analysis {
namespace {

using emu::Cycle;
using emu::Slot;
using emu::WaveSchedule;
using emu::WaveTrace;
using Stalls = std::array<double, emu::kStallCount>;

// Each figure is for one iteration of one wave: a mean over the waves that run the loop.
struct LoopInstruction {
  double count = 0;
  double cycles = 0;  // to issue
  Stalls stalls{};
  double bank_cycles = 0, bank_conflicts = 0;
};

// The main loop of a modelled launch, once it has settled.
struct SteadyLoop {
  uint32_t head = 0;  // in Program::ops
  int64_t iterations = 0;
  int iterations_measured = 0;
  double cycles = 0;  // an iteration
  double matrix_use = 0;
  std::map<uint32_t, LoopInstruction> instructions;  // by op
  // The cycles of an iteration in which a SIMD's matrix unit is idle, by what the wave that uses it
  // next is doing: the name of a Stall, or the kind of instruction that it is issuing.
  std::map<std::string_view, double> matrix_idle;
};

// The steps at which the iterations start, in the wave's longest stay in the loop.
std::vector<size_t> find_iterations(const WaveTrace& wave, const Loop& loop,
                                    const ControlFlow& flow) {
  std::vector<bool> outside = flow.reached;  // a function that the loop calls is not outside it
  for (const uint32_t op : loop.body) outside[op] = false;
  std::vector<size_t> longest, current;
  const auto leave = [&] {
    if (current.size() > longest.size()) longest.swap(current);
    current.clear();
  };
  for (size_t i = 0; i < wave.size(); ++i) {
    if (wave[i].op == loop.head) current.push_back(i);
    if (outside[wave[i].op]) leave();
  }
  leave();
  return longest;
}

struct Choice {
  const Loop* loop = nullptr;
  size_t wave = 0;
  std::vector<size_t> iterations;  // that are in the trace
  int64_t all_iterations = 0;
};

Choice choose_loop(const emu::LaunchTrace& trace, const ControlFlow& flow,
                   const std::vector<emu::Cost>& costs) {
  const std::vector<WaveTrace>& waves = trace.waves;
  Choice best;
  double most = 0;
  for (size_t wave = 0; wave < waves.size(); ++wave) {
    std::vector<double> counts(costs.size());
    trace.paths[wave].add_to(counts, 1);
    for (const Loop& loop : flow.loops) {
      double total = 0;
      for (const uint32_t op : loop.own) total += counts[op] * costs[op].least();
      if (total <= most) continue;
      std::vector<size_t> iterations = find_iterations(waves[wave], loop, flow);
      if (iterations.size() < 2) continue;
      // The trace has only the first iterations of a long loop.
      const double entries = iterations[0] > 0 ? counts[waves[wave][iterations[0] - 1].op] : 1;
      const double in_a_stay =
          std::max<double>(counts[loop.head] / std::max(entries, 1.0), iterations.size());
      best = {&loop, wave, std::move(iterations), std::llround(in_a_stay)};
      most = total;
    }
  }
  return best;
}

struct Window {
  Cycle start, end;

  double overlap(Cycle from, Cycle to) const {
    return static_cast<double>(std::max<Cycle>(std::min(to, end) - std::max(from, start), 0));
  }
};

Cycle stall_start(const WaveSchedule& wave, size_t step) {
  return step == 0 ? 0 : wave.slots[step - 1].end();
}

// Adds the whole iterations of a wave that overlap the window, each weighted by its part inside.
// Returns how many iterations that makes.
double add_iterations(SteadyLoop& result, const Window& window, const std::vector<size_t>& starts,
                      const WaveTrace& trace, const WaveSchedule& wave) {
  double iterations = 0;
  for (size_t i = 0; i + 1 < starts.size(); ++i) {
    const Cycle from = stall_start(wave, starts[i]), to = stall_start(wave, starts[i + 1]);
    const double weight = window.overlap(from, to) / static_cast<double>(to - from);
    iterations += weight;
    for (size_t step = starts[i]; weight > 0 && step < starts[i + 1]; ++step) {
      const Slot& slot = wave.slots[step];
      LoopInstruction& line = result.instructions[trace[step].op];
      line.count += weight;
      line.cycles += weight * slot.cycles;
      line.stalls[static_cast<size_t>(slot.stall)] +=
          weight * static_cast<double>(slot.start - stall_start(wave, step));
      line.bank_cycles += weight * trace[step].banks.cycles;
      line.bank_conflicts += weight * trace[step].banks.conflicts;
    }
  }
  return iterations;
}

// Returns the cycles for which one SIMD's matrix unit is busy, and explains the others.
double add_matrix_unit(SteadyLoop& result, const Window& window, int simd,
                       const emu::LaunchTrace& trace, const emu::UnitSchedule& schedule) {
  struct Use {
    Cycle start, end;
    const WaveSchedule* wave;
    size_t step;
  };
  const std::vector<WaveTrace>& traces = trace.waves;
  std::vector<Use> uses;
  for (const WaveSchedule& wave : schedule.waves) {
    for (size_t step = 0; wave.simd == simd && step < wave.slots.size(); ++step) {
      const int cycles = schedule.costs[traces[wave.wave][step].op].matrix;
      const Cycle start = wave.slots[step].start;
      if (cycles > 0) uses.push_back({start, start + cycles, &wave, step});
    }
  }
  std::ranges::sort(uses, {}, &Use::start);

  double busy = 0;
  Cycle idle_since = 0;
  for (const auto& [start, end, wave, last] : uses) {
    busy += window.overlap(start, end);
    const Window gap{std::max(idle_since, window.start), std::min(start, window.end)};
    idle_since = end;
    for (size_t step = last + 1; step-- > 0 && wave->slots[step].end() > gap.start;) {
      const Slot& slot = wave->slots[step];
      const emu::Op& op = trace.program->ops[traces[wave->wave][step].op];
      if (const double cycles = gap.overlap(slot.start, slot.end()); cycles > 0)
        result.matrix_idle[kind_of(op.instruction)] += cycles;
      if (const double cycles = gap.overlap(stall_start(*wave, step), slot.start); cycles > 0)
        result.matrix_idle[name(slot.last_stall)] += cycles;
    }
  }
  return busy;
}

// The main loop is the one whose own instructions take a wave the longest to execute. The first
// quarter of its iterations and the last one are left out. Nothing if no loop ran twice.
std::optional<SteadyLoop> measure_main_loop(const emu::LaunchTrace& trace,
                                            const emu::UnitSchedule& schedule) {
  if (trace.waves.empty()) return std::nullopt;
  std::vector<isa::Instruction> code;
  for (const emu::Op& op : trace.program->ops) code.push_back(op.instruction);
  const ControlFlow flow = find_loops(code, trace.program->entry);
  const std::vector<WaveTrace>& traces = trace.waves;
  const Choice choice = choose_loop(trace, flow, schedule.costs);
  if (!choice.loop) return std::nullopt;

  // The oldest workgroup finishes first, so the compute unit is full for all of its loop.
  const size_t count = choice.iterations.size();
  const size_t first = count > 2 ? std::max<size_t>(count / 4, 1) : 0;
  const WaveSchedule& reference = schedule.waves[choice.wave];
  const Window window{stall_start(reference, choice.iterations[first]),
                      stall_start(reference, choice.iterations.back())};
  const double length = window.overlap(window.start, window.end);
  SteadyLoop result{.head = choice.loop->head,
                    .iterations = choice.all_iterations,
                    .iterations_measured = static_cast<int>(count - 1 - first)};

  double iterations = 0, waves = 0;
  for (const WaveSchedule& wave : schedule.waves) {
    const std::vector<size_t> starts = find_iterations(traces[wave.wave], *choice.loop, flow);
    if (starts.size() < 2) continue;
    ++waves;
    iterations += add_iterations(result, window, starts, traces[wave.wave], wave);
  }
  result.cycles = length * waves / iterations;
  for (auto& [op, line] : result.instructions) {
    for (double* figure : {&line.count, &line.cycles, &line.bank_cycles, &line.bank_conflicts})
      *figure /= iterations;
    for (double& stall : line.stalls) stall /= iterations;
  }

  for (int simd = 0; simd < emu::kSimds; ++simd)
    result.matrix_use += add_matrix_unit(result, window, simd, trace, schedule);
  result.matrix_use /= length * emu::kSimds;
  if (result.matrix_use == 0) result.matrix_idle.clear();
  for (auto& [cause, cycles] : result.matrix_idle) cycles *= result.cycles / (length * emu::kSimds);
  return result;
}

Json describe_stalls(const Stalls& stalls) {
  Json causes = Json::object();
  for (size_t i = 0; i < stalls.size(); ++i)
    if (stalls[i] > 0) causes[std::string(name(static_cast<emu::Stall>(i)))] = stalls[i];
  return causes;
}

Json describe_loop(const emu::LaunchTrace& trace, const emu::UnitSchedule& schedule) {
  const auto loop = measure_main_loop(trace, schedule);
  if (!loop) return nullptr;
  const std::vector<emu::Op>& ops = trace.program->ops;
  LoopInstruction total;
  Json lines = Json::array();
  for (const auto& [op, line] : loop->instructions) {
    lines.push_back({{"address", ops[op].instruction.address},
                     {"text", ops[op].instruction.text},
                     {"count", line.count},
                     {"issue_cycles", line.cycles},
                     {"stalls", describe_stalls(line.stalls)},
                     {"bank_cycles", line.bank_cycles},
                     {"bank_conflicts", line.bank_conflicts}});
    total.cycles += line.cycles;
    total.bank_cycles += line.bank_cycles;
    total.bank_conflicts += line.bank_conflicts;
    std::ranges::transform(total.stalls, line.stalls, total.stalls.begin(), std::plus{});
  }
  return {{"address", ops[loop->head].instruction.address},
          {"iterations", loop->iterations},
          {"iterations_measured", loop->iterations_measured},
          {"cycles", loop->cycles},
          {"matrix_use", loop->matrix_use},
          {"matrix_idle", loop->matrix_idle},
          {"issue_cycles", total.cycles},
          {"stalls", describe_stalls(total.stalls)},
          {"bank_cycles", total.bank_cycles},
          {"bank_conflicts", total.bank_conflicts},
          {"instructions", lines}};
}

}  // namespace

std::vector<Profile> profile_launches(const std::function<void()>& work, bool partial) {
  emu::Recording recording(partial);
  work();
  std::vector<Profile> profiles;
  for (emu::LaunchTrace& trace : recording.launches) {
    emu::Workload workload = emu::find_workload(trace);
    const emu::Prediction prediction = emu::predict(workload, trace.gpu);
    emu::UnitSchedule schedule =
        emu::schedule_workgroups(trace, trace.resident, prediction.latency);
    profiles.push_back({std::move(trace), std::move(workload), prediction, std::move(schedule)});
  }
  return profiles;
}

std::string to_report(const Profile& profile) {
  const auto& [trace, workload, prediction, schedule] = profile;
  const auto& [read, written, atomic_bytes] = workload.traffic;
  Json use = Json::object();
  for (size_t i = 0; i < emu::kResourceCount; ++i)
    use[std::string(name(static_cast<emu::Resource>(i)))] = prediction.use[i];
  return to_text({{"kernel", trace.kernel.name},
                  {"arch", trace.program->arch.name},
                  {"grid", {trace.grid.x, trace.grid.y, trace.grid.z}},
                  {"block", {trace.block.x, trace.block.y, trace.block.z}},
                  {"vgprs", trace.kernel.vgprs},
                  {"spills", uint64_t{trace.kernel.vgpr_spills} + trace.kernel.sgpr_spills},
                  {"lds_bytes", trace.lds_bytes},
                  {"occupancy", to_json(trace.occupancy)},
                  {"resident", trace.resident},
                  {"card", trace.gpu.card.name},
                  {"compute_units", trace.gpu.compute_units},
                  {"evidence", trace.gpu.evidence()},
                  {"calibrated", trace.gpu.calibrated()},
                  {"seconds", prediction.seconds},
                  {"launch_seconds", prediction.launch_seconds},
                  {"lower_bound", !trace.complete},
                  {"unfinished_inputs", trace.unfinished_inputs},
                  {"gigahertz", prediction.gigahertz},
                  {"cycles", prediction.cycles()},
                  {"bound", prediction.bound()},
                  {"use", use},
                  {"latency", prediction.latency},
                  {"instructions", trace.instructions()},
                  {"l2_bytes", read.l2 + written.l2},
                  {"hbm_bytes", read.memory + written.memory},
                  {"loop", describe_loop(trace, schedule)}});
}

std::string to_loop_report(const Profile& profile, int latency) {
  const emu::LaunchTrace& trace = profile.trace;
  return to_text(describe_loop(trace, emu::schedule_workgroups(trace, trace.resident, latency)));
}

}  // namespace rocke::analysis
