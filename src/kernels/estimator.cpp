#include "kernels/estimator.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "support/format.h"
#include "support/text.h"

namespace rocke {
namespace {

using Bound = Estimate::Bound;

// In the order of Bound.
constexpr auto kBoundNames = std::to_array<std::string_view>(
    {"launches", "memory", "products", "vector work", "L2", "latency"});

double product_rate(const Rates& rates, DType operands) {
  if (operands == DType::F32) return rates.products * rates.f32_gain;
  if (operands == DType::TF32) return rates.products / 2;
  if (bits(operands) == 16) return rates.products;
  return rates.products * rates.byte_gain * (bits(operands) == 4 ? 2 : 1);
}

// The longer of two times that overlap. Where they are close, neither hides all of the other.
double overlapped(double a, double b) { return std::sqrt(std::hypot(a * a, b * b)); }

}  // namespace

Machine Machine::on_card(std::string_view product) const {
  for (const auto& [card, rate] : target.rates.memory_of_cards)
    if (normalized(product).find(card) != std::string::npos) return {target, compute_units, rate};
  return *this;
}

Estimate estimate(std::span<const Work> launches, const Machine& machine) {
  const Rates& rates = machine.target.rates;
  std::array<double, kBoundNames.size()> parts{};  // the seconds that each bound accounts for
  const auto charge = [&](Bound bound, double seconds) {
    parts.at(static_cast<size_t>(bound)) += seconds;
  };
  if (!launches.empty()) charge(Bound::Launch, rates.first_launch - rates.launch);
  for (const Work& work : launches) {
    const double each_unit = std::ceil(work.workgroups / machine.compute_units);
    const double together = std::clamp(each_unit, 1.0, std::max(work.occupancy, 1.0));
    const auto [step, step_bound] = std::max(
        {std::pair(work.step.products / work.efficiency / product_rate(rates, work.operands),
                   Bound::Products),
         std::pair(work.step.operations / rates.operations, Bound::Vector),
         std::pair(work.step.bytes / rates.loads, Bound::Loads),
         std::pair(rates.latency / work.stages / together, Bound::Latency)});
    const double loop = each_unit * work.steps * step;
    const double waits = each_unit / together * work.round_trips * rates.latency;
    const double stores = each_unit * work.stored / rates.loads;
    const double busy = loop + waits + stores;
    const double memory = work.bytes / (machine.memory_rate * machine.compute_units);
    const Bound bound = memory > busy                     ? Bound::Memory
                        : loop >= std::max(waits, stores) ? step_bound
                        : waits > stores                  ? Bound::Latency
                                                          : Bound::Loads;
    charge(bound, work.launches * overlapped(busy, memory));
    charge(Bound::Launch, work.launches * rates.launch);
  }
  Estimate result{0, static_cast<Bound>(std::ranges::max_element(parts) - parts.begin())};
  for (const double seconds : parts) result.seconds += seconds;
  return result;
}

std::string_view name(Estimate::Bound bound) { return kBoundNames.at(static_cast<size_t>(bound)); }

std::string to_string(const Estimate& estimate) {
  return format("estimated {:.1f} us, bound by {}", estimate.seconds * 1e6, name(estimate.bound));
}

}  // namespace rocke
