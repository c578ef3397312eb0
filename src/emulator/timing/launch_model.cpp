#include "emulator/timing/launch_model.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "emulator/timing/dealing.h"

namespace rocke::emu {
namespace {

// The latency at which workgroups are dealt, in kLatencies.
constexpr size_t kUsualLatency = 1;

// The cycles that a schedule spent on each op. A loop takes a while to fill its queues, so a visit
// before it has settled counts only for an op that has no others.
class OpCycles {
 public:
  explicit OpCycles(std::span<const Cost> costs) : costs_(costs), sums_(costs.size()) {}

  void add(uint32_t op, Cycle cycles, bool settled) {
    ++sums_[op][settled].steps;
    sums_[op][settled].cycles += static_cast<double>(cycles);
  }

  // Of one visit to each op.
  std::vector<double> means() const {
    std::vector<double> result;
    for (const auto& [early, settled] : sums_) {
      const Sum& sum = settled.steps > 0 ? settled : early;
      result.push_back(sum.steps > 0 ? sum.cycles / sum.steps : costs_[result.size()].least());
    }
    return result;
  }

 private:
  struct Sum {
    double steps = 0, cycles = 0;
  };
  std::span<const Cost> costs_;
  std::vector<std::array<Sum, 2>> sums_;
};

double sum_over(const WaveTrace& wave, std::span<const double> each) {
  double sum = 0;
  for (const TraceStep& step : wave) sum += each[step.op];
  return sum;
}

// How long any workgroup takes with a unit to itself. Each op of its longest wave costs what it did
// in the traced workgroup, stalls included.
class LengthAlone {
 public:
  LengthAlone(const LaunchTrace& trace, int latency) {
    const UnitSchedule schedule = schedule_workgroups(trace, 1, latency);
    OpCycles cycles(schedule.costs);
    for (const WaveSchedule& wave : schedule.waves) {
      const WaveTrace& steps = trace.waves[wave.wave];
      std::vector<uint32_t> visits(schedule.costs.size()), so_far(visits.size());
      for (const TraceStep& step : steps) ++visits[step.op];
      for (size_t i = 0; i < steps.size(); ++i) {
        const uint32_t op = steps[i].op;
        cycles.add(op, wave.slots[i].end() - (i > 0 ? wave.slots[i - 1].end() : 0),
                   4 * so_far[op]++ >= visits[op]);
      }
    }
    const std::vector<double> each = cycles.means();
    costs_.emplace(each);
    for (const WaveTrace& wave : trace.waves) summed_ = std::max(summed_, sum_over(wave, each));
    rest_ = static_cast<double>(schedule.cycles) - summed_;
  }

  double operator()(const Path& path) const {
    const double sum = (*costs_)(path);
    return sum + rest_ * std::min(sum / summed_, 1.0);
  }

 private:
  std::optional<PathCosts> costs_;
  double summed_ = 0;
  double rest_ = 0;  // what such a sum misses, such as the wait for the last store
};

// How long a full unit takes for its copies of the traced workgroup. An old wave can starve a young
// one for any time, so here an op costs the unit's time since it last issued anything.
double length_when_full(const LaunchTrace& trace, int latency) {
  const UnitSchedule schedule = schedule_workgroups(trace, trace.resident, latency);
  std::vector<std::pair<Cycle, uint32_t>> issues;  // when, and which op
  std::vector<Cycle> ends(trace.resident);
  for (const WaveSchedule& wave : schedule.waves) {
    for (size_t i = 0; i < wave.slots.size(); ++i)
      issues.emplace_back(wave.slots[i].start, trace.waves[wave.wave][i].op);
    ends[wave.workgroup] = std::max(ends[wave.workgroup], issues.back().first);
  }
  std::ranges::sort(issues);
  const Cycle full_until = std::ranges::min(ends);
  OpCycles cycles(schedule.costs);
  Cycle before = 0;
  for (const auto& [time, op] : issues)
    cycles.add(op, time - std::exchange(before, time),
               full_until / 4 <= time && time <= full_until);

  const std::vector<double> each = cycles.means();
  const PathCosts costs(each);
  double untraced = 0;
  for (size_t i = 0; i < trace.waves.size(); ++i)
    untraced += costs(trace.paths[i]) - sum_over(trace.waves[i], each);
  return static_cast<double>(schedule.cycles) + trace.resident * untraced;
}

std::vector<Phase> find_phases(const LaunchTrace& trace) {
  // The mean length of a workgroup that is alone on its unit, and on one that is full.
  CyclesByLatency alone{}, full{};
  std::vector<WorkgroupLength> lengths;
  for (size_t i = 0; i < kLatencies.size(); ++i) {
    const LengthAlone length(trace, kLatencies[i]);
    double sum = 0, traced = 0;
    for (const SampledWorkgroup& sample : trace.samples) {
      const double cycles = length(sample.path);
      sum += cycles;
      if (i == kUsualLatency) lengths.push_back({sample.number, cycles, sample.typical});
    }
    for (const Path& path : trace.paths) traced = std::max(traced, length(path));
    const double mean = sum / static_cast<double>(trace.samples.size());
    const double slowdown =
        trace.resident > 1 ? length_when_full(trace, kLatencies[i]) / traced : 1;
    // A schedule may by chance come out shorter with a longer latency.
    alone[i] = std::max(mean, i > 0 ? alone[i - 1] : 0);
    full[i] = std::max({mean * slowdown, alone[i], i > 0 ? full[i - 1] : 0});
  }
  const auto between = [&](size_t i, double resident) {
    return std::lerp(alone[i], full[i], (resident - 1) / std::max(trace.resident - 1, 1));
  };
  std::vector<double> slowdown;
  for (int resident = 1; resident <= trace.resident; ++resident)
    slowdown.push_back(between(kUsualLatency, resident) / alone[kUsualLatency]);

  if (!trace.workgroups_like.empty()) {
    const std::vector<WorkgroupLength> sampled = std::exchange(lengths, {});
    for (const auto& [sample, times] : trace.workgroups_like)
      lengths.push_back({lengths.size(), times * sampled[sample].cycles, true});
  }
  const auto stretches = deal_workgroups(trace.gpu, trace.workgroups, lengths, slowdown);
  double work = 0;
  for (const Stretch& stretch : stretches) work += stretch.work;
  std::vector<Phase> phases;
  for (const auto& [cycles, done, units, resident] : stretches) {
    const double usual = between(kUsualLatency, resident);
    Phase phase{done / work, units};
    for (size_t i = 0; i < kLatencies.size(); ++i)
      phase.cycles[i] = trace.unseen * cycles * between(i, resident) / usual;
    phases.push_back(phase);
  }
  return phases;
}

// No measured kernel has factors wider than 16 bits. They count by the area of their multiplier.
void add_flops(Workload& workload, const MatrixShape& shape, double count) {
  const int bits = shape.factor_bits;
  const Factors type = shape.integer ? Factors::Integer
                       : bits >= 16  ? Factors::Float16
                       : bits == 8   ? Factors::Float8
                                     : Factors::Float4;
  const double wider = std::max(bits / 16, 1);
  workload.flops[static_cast<size_t>(type)] +=
      2 * count * shape.m * shape.n * shape.k * shape.blocks * wider * wider;
}

// Lengths are extrapolated from one workgroup's first iterations, which can make them too short.
void keep_within_peak(Workload& workload) {
  const double busiest = std::max({workload.matrix, workload.vector, workload.lds});
  for (size_t i = 0; i < kLatencies.size(); ++i) {
    double cycles = 0;
    for (const Phase& phase : workload.phases) cycles += phase.cycles[i] * phase.units;
    for (Phase& phase : workload.phases) phase.cycles[i] *= std::max(busiest / cycles, 1.0);
  }
}

}  // namespace

Workload find_workload(const LaunchTrace& trace) {
  if (trace.samples.empty()) return {};
  Workload workload{.phases = find_phases(trace), .traffic = trace.traffic};
  const Program& program = *trace.program;
  std::vector<double> steps(program.ops.size()), bank_cycles(steps.size());
  for (const WaveTrace& wave : trace.waves) {
    for (const TraceStep& step : wave) {
      ++steps[step.op];
      bank_cycles[step.op] += step.banks.cycles;
    }
  }
  // On RDNA a unit has two of each.
  const int halves = program.arch.cycles->capacity.compute_units;
  workload.traffic.scale(trace.unseen);
  workload.link = (workload.traffic.read.l2 + workload.traffic.written.l2) /
                  program.arch.cycles->memory.bytes_per_cycle / halves;
  for (const Op& op : program.ops) {
    const Cost cost = cost_of(op, program);
    const double count = trace.unseen * trace.executed[op.index];
    if (cost.matrix > 0) {
      workload.matrix += count * cost.matrix / kSimds;
      add_flops(workload, op.matrix, count);
    } else {
      workload.vector += count * cost.vector / kSimds;
    }
    if (steps[op.index] == 0) continue;
    workload.lds += count * bank_cycles[op.index] / steps[op.index] / halves;
    workload.code_bytes += op.instruction.size;
  }
  keep_within_peak(workload);
  return workload;
}

}  // namespace rocke::emu
