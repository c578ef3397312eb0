#include "emulator/timing/survey.h"

#include <algorithm>
#include <numbers>
#include <numeric>

#include "emulator/cycle/compute_unit.h"
#include "emulator/timing/dry_run.h"
#include "emulator/timing/traffic.h"

namespace rocke::emu {
namespace {

// In the units of DryRun::effort, of which a second has about a hundred million.
constexpr uint64_t kEffortForOne = 40'000'000, kEffortForLengths = 12'000'000,
                   kEffortForTrace = 10'000'000, kEffortForTraffic = 16'000'000;
// Of all waves on the compute unit, and of all watched workgroups.
constexpr double kTracedSteps = 160'000, kWatchedAccesses = 160'000;

// The most visits to each op that keep the sum of all visits within `most`.
uint32_t visits_within(std::span<const double> counts, double most, uint32_t least) {
  const auto fits = [&](uint32_t visits) {
    double sum = 0;
    for (const double count : counts) sum += std::min<double>(count, visits);
    return sum <= most;
  };
  auto low = least, high = std::max(static_cast<uint32_t>(most), least);
  while (low < high) {
    const uint32_t middle = (low + high + 1) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

PathCosts issue_costs(const Program& program) {
  std::vector<double> cycles;
  for (const Op& op : program.ops) cycles.push_back(cost_of(op, program).least());
  return PathCosts(cycles);
}

class Survey {
 public:
  Survey(const Dispatch& dispatch, LaunchTrace& trace, const ArraySet& unwritten)
      : dispatch_(dispatch),
        program_(dispatch.program),
        trace_(trace),
        slots_(std::min<uint64_t>(dispatch.workgroups, trace.gpu.units * trace.resident)),
        run_(dispatch, slots_, unwritten),
        arrays_(dispatch),
        issue_(issue_costs(program_)),
        by_a_wave_(program_.ops.size()) {}

  std::optional<KernelFault> run() {
    measure_lengths();
    auto fault = run_.fault();
    record_longest();
    watch_traffic();
    trace_.unfinished_inputs = run_.reads_unwritten();
    return fault;
  }

  bool reads_data() const { return run_.reads_data(); }
  // What the longest workgroup writes to.
  const ArraySet& outputs() const { return outputs_; }

 private:
  // Steps of the golden ratio spread any number of samples evenly, also over the dies.
  void measure_lengths() {
    constexpr uint64_t kEnoughAlike = 64, kFew = 256, kWanted = 2048, kMost = 16384;
    const uint64_t total = dispatch_.workgroups;
    auto stride = static_cast<uint64_t>(static_cast<double>(total) / std::numbers::phi);
    while (std::gcd(stride, total) != 1) ++stride;

    trace_.executed.assign(program_.ops.size(), 0);
    bool alike = true, every_wave = true;
    double most = -1;
    const auto measure = [&](uint64_t number) {
      DryRun::Paths paths = run_.count(number, kEffortForOne, every_wave);
      trace_.complete = trace_.complete && paths.complete;
      for (const Path& path : paths.waves)
        path.add_to(trace_.executed,
                    1.0 * dispatch_.waves() / static_cast<double>(paths.waves.size()));
      const Path& path = *std::ranges::max_element(paths.waves, {}, std::cref(issue_));
      trace_.samples.push_back({number, path});
      alike = alike && path == trace_.samples.front().path;
      if (issue_(path) <= most) return;
      most = issue_(path);
      longest_ = number;
      trace_.paths = std::move(paths.waves);
    };

    // The first workgroup and the last are the likeliest to differ from the rest.
    measure(0);
    every_wave = run_.effort() * std::min(total, kWanted) <= kEffortForLengths;
    if (total > 1 && run_.effort() < kEffortForOne) measure(total - 1);
    for (uint64_t number = stride % total; number != 0; number = (number + stride) % total) {
      const size_t taken = trace_.samples.size();
      if (run_.effort() > kEffortForLengths * (taken < kFew ? 3 : 1) || taken >= kMost) break;
      if (alike && taken >= kEnoughAlike && !run_.reads_data()) break;
      if (number != total - 1) measure(number);
    }
    for (double& count : trace_.executed)
      count *= static_cast<double>(total) / static_cast<double>(trace_.samples.size());
    std::ranges::sort(trace_.samples, {}, &SampledWorkgroup::number);

    if (trace_.paths.size() != dispatch_.waves())
      trace_.paths = run_.count(longest_, kEffortForOne, true).waves;
    for (const Path& path : trace_.paths) {
      std::vector<double> counts(by_a_wave_.size());
      path.add_to(counts, 1);
      std::ranges::transform(by_a_wave_, counts, by_a_wave_.begin(), std::ranges::max);
    }
  }

  BankUse use_of_banks(Wave& wave, const Op& op, bool has_addresses) const {
    Addresses addresses;
    if (has_addresses && op.locate) op.locate(wave, addresses);
    return count_bank_cycles(program_.arch, wave.lanes, op, wave.exec(),
                             std::span(addresses.lds).first(addresses.lds_count));
  }

  void note_output(Wave& wave, const Op& op) {
    Addresses addresses;
    op.locate(wave, addresses);
    if (addresses.global_count > 0) outputs_.insert(dispatch_.array_start(addresses.global[0]));
  }

  void record_longest() {
    FirstCache cache;
    FirstCache::Requests requests;
    const auto record = [&](const DryRun::Step& seen) {
      const auto& [wave, op, visit, has_addresses] = seen;
      TraceStep step{.op = op.index,
                     .active_lanes = static_cast<uint8_t>(std::popcount(wave.exec()))};
      if (op.kind == InstructionClass::Lds) {
        step.banks = use_of_banks(wave, op, has_addresses);
      } else if (op.locate && has_addresses) {
        cache.access(wave, op, arrays_, requests);
        step.l2_bytes = static_cast<uint16_t>(requests.bytes);
        if (op.memory == MemoryEffect::Store || op.memory == MemoryEffect::Atomic)
          note_output(wave, op);
      } else if (op.kind == InstructionClass::VectorMemory) {
        step.l2_bytes = static_cast<uint16_t>(step.active_lanes * op.bytes);
      }
      trace_.waves[wave.index].push_back(step);
    };
    trace_.waves.resize(dispatch_.waves());
    const double steps = kTracedSteps / dispatch_.waves() / trace_.resident;
    run_.observe(longest_, {visits_within(by_a_wave_, steps, 6), kEffortForTrace, kEffortForOne,
                            record, [&](int wave) { trace_.waves[wave].back().jumps = true; }});
  }

  // Watches the round of workgroups that the longest is in, and more while L2 would hold them.
  void watch_traffic() {
    std::vector<double> accesses;
    for (const Op& op : program_.ops)
      if (op.kind == InstructionClass::VectorMemory && op.locate)
        accesses.push_back(by_a_wave_[op.index]);
    const auto waves = static_cast<double>(slots_ * dispatch_.waves());
    const uint32_t visits = visits_within(accesses, kWatchedAccesses / waves, 2);
    const double in_all = std::reduce(accesses.begin(), accesses.end()) * waves;
    TrafficSample sample(program_.ops.size(), visits, in_all > kWatchedAccesses / 8 ? 8 : 1);

    FirstCache cache;
    FirstCache::Requests requests;
    int die = 0;
    const auto add = [&](const DryRun::Step& seen) {
      if (seen.op.kind != InstructionClass::VectorMemory || !seen.op.locate) return;
      cache.access(seen.wave, seen.op, arrays_, requests);
      sample.add(die, seen.op, seen.visit, requests);
    };
    const Gpu& gpu = trace_.gpu;
    const uint64_t first = std::min(longest_ / slots_ * slots_, dispatch_.workgroups - slots_);
    const uint64_t limit = run_.effort() + kEffortForTraffic;
    const bool cut = in_all > kWatchedAccesses;
    for (uint64_t number = first; number < dispatch_.workgroups; ++number) {
      const bool in_round = number - first < slots_;
      if (run_.effort() > limit + (in_round ? kEffortForTraffic : 0)) break;
      if (!in_round && (cut || sample.fabric_bytes() > gpu.dies * gpu.card.l2_bytes)) break;
      cache = {};
      die = static_cast<int>(number % gpu.dies);
      run_.observe(number,
                   {visits, std::max(kEffortForTraffic / slots_, uint64_t{40'000}), 0, add});
    }

    // An op that lay beyond the effort, such as a store after a long loop, shares nothing.
    std::vector<double> bytes(program_.ops.size()), steps(bytes.size());
    for (const WaveTrace& wave : trace_.waves) {
      for (const TraceStep& step : wave) {
        bytes[step.op] += step.l2_bytes;
        ++steps[step.op];
      }
    }
    trace_.traffic = sample.total(program_, gpu, trace_.executed, by_a_wave_);
    for (const Op& op : program_.ops)
      if (op.kind == InstructionClass::VectorMemory && steps[op.index] > 0 && !sample.has(op))
        add_unshared(trace_.traffic, op,
                     trace_.executed[op.index] * bytes[op.index] / steps[op.index]);
  }

  const Dispatch& dispatch_;
  const Program& program_;
  LaunchTrace& trace_;
  const uint64_t slots_;  // workgroups that run at once
  DryRun run_;
  ArrayMap arrays_;
  const PathCosts issue_;
  std::vector<double> by_a_wave_;  // the most that a wave of the longest executes each op
  uint64_t longest_ = 0;
  ArraySet outputs_;
};

// Returns whether it ran. A launch whose path depends on its data, as a sort's does, is the
// likelier to plan the work of the next. Its inputs may be unfinished, so it may stray or wait for
// ever, and that is no finding.
bool run_if_small(Dispatch& dispatch, std::span<const double> executed, bool reads_data) {
  for (const Op& op : dispatch.program.ops)
    if (op.kind == InstructionClass::Matrix && executed[op.index] > 0) return false;
  const uint64_t most = reads_data ? 32'000'000 : 2'000'000;
  if (std::reduce(executed.begin(), executed.end()) > static_cast<double>(most)) return false;
  dispatch.options.warn = fault_kinds("all");
  dispatch.options.max_instructions = 2 * most;
  run_dispatch(dispatch, {}, [](std::span<const KernelWarning>) {});
  return true;
}

}  // namespace

LaunchTrace survey_launch(Dispatch dispatch, LaunchTrace trace, Recording& recording) {
  dispatch.options.sanitize = false;
  trace.grid = dispatch.grid;
  trace.block = dispatch.block;
  trace.workgroups = dispatch.workgroups;
  trace.lds_bytes = dispatch.lds_bytes;
  trace.occupancy =
      find_occupancy(dispatch.program.arch, trace.kernel, dispatch.threads(), dispatch.lds_bytes);
  const uint64_t share = (dispatch.workgroups + trace.gpu.units - 1) / trace.gpu.units;
  trace.resident = static_cast<int>(
      std::max<uint64_t>(std::min<uint64_t>(trace.occupancy.workgroups, share), 1));
  if (dispatch.workgroups == 0) return trace;
  const DefaultFloatEnvironment environment;
  ArraySet& unwritten = *recording.unwritten;
  Survey survey(dispatch, trace, unwritten);
  const std::optional<KernelFault> fault = survey.run();
  if (recording.partial && fault) throw KernelFault(*fault);
  const bool runs =
      !recording.partial || run_if_small(dispatch, trace.executed, survey.reads_data());
  for (const uint64_t array : survey.outputs()) {
    if (runs && !trace.unfinished_inputs) {
      unwritten.erase(array);
    } else if (array != 0) {
      unwritten.insert(array);
    }
  }
  return trace;
}

}  // namespace rocke::emu
