#include "emulator/timing/prediction.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace rocke::emu {
namespace {

// BabelStream reaches 4.26 TB/s of an MI300X's 5.3 in Azure's AI-benchmarking-guide.
constexpr double kSustainedBandwidth = 0.8;
// The latency of L2 on an MI300X, in the sample results of caps-tum/mt4g.
constexpr double kL2Cycles = 288;
// A wave's loads return in order, so it waits for the slowest. Its part of L1 is this many lines.
constexpr double kLinesInFlight = 64;

double cycles_at(const Phase& phase, double latency) {
  size_t i = 1;
  while (i + 1 < kLatencies.size() && kLatencies[i] < latency) ++i;
  const double along = (latency - kLatencies[i - 1]) / (kLatencies[i] - kLatencies[i - 1]);
  return std::lerp(phase.cycles[i - 1], phase.cycles[i], along);
}

// The least value from `low` up for which `holds`, which stays true above it. The search ends far
// above any latency.
template <class Test>
double least_for(double low, const Test& holds) {
  double high = low;
  for (int i = 0; i < 24 && !holds(high); ++i) low = std::exchange(high, 2 * high);
  while (high - low > 1e-6 * high) {
    const double middle = (low + high) / 2;
    (holds(middle) ? high : low) = middle;
  }
  return high;
}

// A launch at one clock.
class Timing {
 public:
  Timing(const Workload& workload, const Gpu& gpu, const Calibration& calibration, double hertz)
      : calibration_(calibration), hertz_(hertz) {
    const auto& [read, written, atomic_bytes] = workload.traffic;
    const Card& card = gpu.card;
    // A die's link to the fabric is half as wide as its L2, and has a clock of its own.
    const double width = gpu.dies * card.l2_bytes_a_cycle;
    l2 = std::max((read.l2 + written.l2) / (width * hertz),
                  (read.fabric + written.fabric) / (width / 2 * card.gigahertz * 1e9));
    memory = (read.memory + written.memory) / card.memory_bandwidth;
    atomics = card.atomic_bandwidth > 0 ? atomic_bytes / card.atomic_bandwidth : 0;
    writes_ = calibration.exposed_writes * written.memory / card.memory_bandwidth;
    // Scalar loads are not in the traffic, so a launch with no other is taken to miss.
    const double hits = read.l2 > 0 ? 1 - read.fabric / read.l2 : 0;
    idle_latency_ =
        kL2Cycles + (1 - std::pow(hits, kLinesInFlight)) * calibration.miss_seconds * hertz;

    double longest = 0;
    for (const Phase& phase : workload.phases) {
      const double settled =
          least_for(idle_latency_, [&](double at) { return is_enough(phase, at); });
      const double taken = std::max(cycles_at(phase, settled) / hertz, least_seconds(phase));
      seconds += taken + phase.share * writes_;
      unit_seconds += (taken + phase.share * writes_) * phase.units;
      if (taken <= longest) continue;
      longest = taken;
      latency = settled;
    }
  }

  double l2, memory, atomics;  // the seconds that each would take alone, at its peak
  double seconds = 0, unit_seconds = 0, latency = 0;

 private:
  double least_seconds(const Phase& phase) const {
    return phase.share * std::max({l2, memory / kSustainedBandwidth - writes_, memory, atomics});
  }

  // Whether memory would answer within `latency` under the load that this latency allows.
  bool is_enough(const Phase& phase, double at) const {
    const double taken = cycles_at(phase, at) / hertz_;
    if (taken <= least_seconds(phase)) return false;
    const auto queue = [&](double busy) { return busy / (taken - busy); };
    const double waiting = queue(phase.share * memory) + queue(phase.share * atomics);
    return at >= idle_latency_ + waiting * calibration_.queue_seconds * hertz_;
  }

  const Calibration& calibration_;
  double hertz_, writes_, idle_latency_;
};

// The part of the power limit that the launch's work would draw at the peak clock, times seconds.
double energy_of(const Workload& workload, const Card& card) {
  const auto& [flops, traffic, exponent] = card.limit;
  const double bytes = workload.traffic.read.fabric + workload.traffic.written.fabric;
  double energy = traffic > 0 ? bytes / (traffic * card.memory_bandwidth) : 0;
  for (size_t i = 0; i < flops.size(); ++i)
    if (flops[i] > 0) energy += workload.flops[i] / flops[i];
  return energy;
}

// The load is energy over time, and the energy of the same work falls with the voltage. In
// logarithms it is nearly a line, so a few secants find the clock at which it is 1.
double find_clock(const Workload& workload, const Gpu& gpu, const Calibration& calibration) {
  const double peak = gpu.card.gigahertz * 1e9, exponent = gpu.card.limit.exponent;
  const double energy = energy_of(workload, gpu.card);
  if (energy == 0) return peak;
  const auto log_load = [&](double slower) {
    const double seconds = Timing(workload, gpu, calibration, peak * std::exp(-slower)).seconds;
    return std::log(energy / seconds) + (1 - exponent) * slower;
  };
  double slower = 0, excess = log_load(0), slope = -exponent;
  if (excess <= 0) return peak;
  for (int i = 0; i < 12 && std::abs(excess) > 1e-6; ++i) {
    const double step = -excess / slope, before = excess;
    slower += step;
    excess = log_load(slower);
    slope = std::clamp((excess - before) / step, -exponent, -exponent / 4);
  }
  return peak * std::exp(-slower);
}

}  // namespace

std::string_view name(Resource resource) {
  static constexpr std::array<std::string_view, kResourceCount> kNames = {
      "products", "vector", "LDS", "L2", "HBM", "atomics"};
  return kNames[static_cast<size_t>(resource)];
}

std::string_view Prediction::bound() const {
  constexpr double kMostlyBusy = 0.6;
  if (2 * launch_seconds >= seconds) return "launch";
  const auto busiest = std::ranges::max_element(use);
  return *busiest < kMostlyBusy ? "latency" : name(static_cast<Resource>(busiest - use.begin()));
}

Prediction predict(const Workload& workload, const Gpu& gpu, const Calibration& calibration) {
  if (workload.phases.empty()) return {.gigahertz = gpu.card.gigahertz};

  const double hertz = find_clock(workload, gpu, calibration);
  const Timing timing(workload, gpu, calibration, hertz);
  const double launch =
      calibration.launch_seconds + workload.code_bytes / calibration.code_bytes_a_second;
  const double unit_cycles = timing.unit_seconds * hertz;
  return {.seconds = launch + timing.seconds,
          .launch_seconds = launch,
          .gigahertz = hertz / 1e9,
          .latency = static_cast<int>(std::min(timing.latency, 1e6)),
          .use = {workload.matrix / unit_cycles, workload.vector / unit_cycles,
                  workload.lds / unit_cycles,
                  std::max(timing.l2 / timing.seconds, workload.link / unit_cycles),
                  timing.memory / kSustainedBandwidth / timing.seconds,
                  timing.atomics / timing.seconds}};
}

}  // namespace rocke::emu
