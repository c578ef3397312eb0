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

class Surveyor {
 public:
  Surveyor(const Dispatch& dispatch, Survey& survey, const UnwrittenArrays& unwritten)
      : dispatch_(dispatch),
        program_(dispatch.program),
        survey_(survey),
        trace_(survey.trace),
        slots_(std::min<uint64_t>(dispatch.workgroups, trace_.gpu.units * trace_.resident)),
        run_(dispatch, slots_, unwritten),
        arrays_(dispatch),
        issue_(issue_costs(program_)),
        count_(std::vector<double>(program_.ops.size(), 1)),
        by_a_wave_(program_.ops.size()) {}

  void run(std::span<const uint64_t> instructions) {
    trace_.executed.assign(program_.ops.size(), 0);
    if (instructions.empty()) {
      sample_evenly();
    } else {
      sample_by_length(instructions);
    }
    survey_.fault = run_.fault();
    survey_.inputs = run_.inputs();
    record_longest();
    // Only some workgroups of a decode write the table that tells its merge what to join.
    if (has_products(trace_)) note_possible_outputs();
    watch_traffic();
    trace_.unfinished_inputs = run_.reads_unwritten();
    survey_.waited = run_.waited();
    survey_.took_tickets = run_.took_tickets();
  }

 private:
  // Adds a sample, and gives the paths of the waves that were followed.
  std::vector<Path> measure(uint64_t number, bool every_wave, bool typical) {
    DryRun::Paths paths = run_.count(number, kEffortForOne, every_wave);
    trace_.complete = trace_.complete && paths.complete;
    double sum = 0;
    for (const Path& path : paths.waves) sum += count_(path);
    const Path& path = *std::ranges::max_element(paths.waves, {}, std::cref(issue_));
    const double instructions = sum * dispatch_.waves() / static_cast<double>(paths.waves.size());
    trace_.samples.push_back({number, path, instructions, typical});
    if (issue_(path) > longest_cost_) {
      longest_cost_ = issue_(path);
      longest_ = number;
      trace_.paths = paths.waves;
    }
    return std::move(paths.waves);
  }

  void add_workgroups(std::span<const Path> waves, double count, std::span<double> executed) const {
    for (const Path& path : waves)
      path.add_to(executed, count * dispatch_.waves() / static_cast<double>(waves.size()));
  }

  // Steps of the golden ratio spread any number of samples evenly, also over the dies.
  void sample_evenly() {
    constexpr uint64_t kEnoughAlike = 64, kFew = 256, kWanted = 2048, kMost = 16384;
    const uint64_t total = dispatch_.workgroups;
    auto stride = static_cast<uint64_t>(static_cast<double>(total) / std::numbers::phi);
    while (std::gcd(stride, total) != 1) ++stride;
    std::vector<SampledWorkgroup>& samples = trace_.samples;

    // The first workgroup and the last are the likeliest to differ from the rest.
    add_workgroups(measure(0, true, false), 1, trace_.executed);
    const bool every_wave = run_.effort() * std::min(total, kWanted) <= kEffortForLengths;
    if (total > 1 && run_.effort() < kEffortForOne)
      add_workgroups(measure(total - 1, every_wave, false), 1, trace_.executed);

    const size_t ends = samples.size();
    std::vector<double> typical(trace_.executed.size());
    bool alike = samples.front().path == samples.back().path;
    for (uint64_t number = stride % total; number != 0; number = (number + stride) % total) {
      // Data can make any one workgroup long.
      const bool reads_data = !run_.inputs().empty() || run_.took_tickets();
      const uint64_t more = reads_data ? 4 : 1;
      const uint64_t effort =
          kEffortForLengths * std::max<uint64_t>(samples.size() < kFew ? 3 : 1, more);
      if (run_.effort() > effort || samples.size() >= kMost * more) break;
      if (alike && samples.size() >= kEnoughAlike && !reads_data) break;
      if (number == total - 1) continue;
      add_workgroups(measure(number, every_wave, true), 1, typical);
      alike = alike && samples.back().path == samples.front().path;
    }

    const size_t others = samples.size() - ends;
    if (others == 0) {
      typical = trace_.executed;
      for (SampledWorkgroup& sample : samples) sample.typical = true;
    }
    const double weight =
        static_cast<double>(total - ends) / static_cast<double>(others > 0 ? others : ends);
    for (size_t op = 0; op < typical.size(); ++op) trace_.executed[op] += weight * typical[op];
    std::ranges::sort(samples, {}, &SampledWorkgroup::number);
  }

  // One workgroup stands for all that are within a few percent of it, or for all shorter ones once
  // the effort is spent.
  void sample_by_length(std::span<const uint64_t> instructions) {
    std::vector<uint32_t> order(instructions.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{}, [&](uint32_t i) { return instructions[i]; });
    trace_.workgroups_like.resize(order.size());
    for (size_t i = 0; i < order.size();) {
      const std::vector<Path> waves = measure(order[i], true, true);
      const auto sample = static_cast<uint32_t>(trace_.samples.size() - 1);
      const uint64_t least =
          run_.effort() > 2 * kEffortForOne ? 0 : instructions[order[i]] * 19 / 20;
      double sum = 0;
      for (; i < order.size() && instructions[order[i]] >= least; ++i) {
        const double times = static_cast<double>(instructions[order[i]]) /
                             std::max(trace_.samples.back().instructions, 1.0);
        trace_.workgroups_like[order[i]] = {sample, static_cast<float>(times)};
        sum += times;
      }
      add_workgroups(waves, sum, trace_.executed);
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
    if (addresses.global_count == 0) return;
    if (const uint64_t array = dispatch_.array_start(addresses.global[0]))
      survey_.outputs.insert(array);
  }

  // For stores that lie beyond the effort.
  void note_possible_outputs() {
    for (const uint64_t pointer : dispatch_.argument_words())
      if (dispatch_.memory.try_find(pointer, 1, true) && !survey_.inputs.contains(pointer))
        survey_.outputs.insert(pointer);
  }

  void record_longest() {
    if (trace_.paths.size() != dispatch_.waves())
      trace_.paths = run_.count(longest_, kEffortForOne, true).waves;
    for (const Path& path : trace_.paths) {
      std::vector<double> counts(by_a_wave_.size());
      path.add_to(counts, 1);
      std::ranges::transform(by_a_wave_, counts, by_a_wave_.begin(), std::ranges::max);
    }

    bool saw_all_stores = trace_.complete;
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
        if (is_write(op.memory)) note_output(wave, op);
      } else if (op.kind == InstructionClass::VectorMemory) {
        step.l2_bytes = static_cast<uint16_t>(step.active_lanes * op.bytes);
        saw_all_stores = saw_all_stores && !is_write(op.memory);
      }
      trace_.waves[wave.index].push_back(step);
    };
    trace_.waves.resize(dispatch_.waves());
    const double steps = kTracedSteps / dispatch_.waves() / trace_.resident;
    run_.observe(longest_, {visits_within(by_a_wave_, steps, 6), kEffortForTrace, kEffortForOne,
                            record, [&](int wave) { trace_.waves[wave].back().jumps = true; }});
    if (!saw_all_stores) note_possible_outputs();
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
  Survey& survey_;
  LaunchTrace& trace_;
  const uint64_t slots_;  // workgroups that run at once
  DryRun run_;
  ArrayMap arrays_;
  const PathCosts issue_, count_;
  std::vector<double> by_a_wave_;  // the most that a wave of the longest executes each op
  uint64_t longest_ = 0;
  double longest_cost_ = -1;
};

}  // namespace

bool has_products(const LaunchTrace& trace) {
  return std::ranges::any_of(trace.program->ops, [&](const Op& op) {
    return op.kind == InstructionClass::Matrix && trace.executed[op.index] > 0;
  });
}

Survey survey_launch(Dispatch dispatch, LaunchTrace trace, const UnwrittenArrays& unwritten,
                     std::span<const uint64_t> instructions) {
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
  Survey survey{std::move(trace)};
  const DefaultFloatEnvironment environment;
  if (dispatch.workgroups > 0) Surveyor(dispatch, survey, unwritten).run(instructions);
  return survey;
}

}  // namespace rocke::emu
