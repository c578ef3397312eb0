#include "emulator/timing/cards.h"

#include <algorithm>
#include <vector>

#include "emulator/cycle/constants.h"
#include "support/error.h"
#include "support/format.h"
#include "support/text.h"

namespace rocke::emu {
namespace {

// Sizes are from ROCm's table of GPU specifications, clocks and memory from AMD's product pages,
// and L2's rate on CDNA from the architecture white papers. On RDNA that rate is taken to be 128
// bytes a cycle for each 256 KiB, as on CDNA 3.
//
// AMD publishes nothing on the MI308X. It is taken to have half of an MI300X's dies and all of its
// memory. tingqli/pyhip, gpu-frequency-probe.md, has its peak clock, and shows that the clock falls
// once the matrix units are about half busy, in bf16 as in fp8, far below the power limit.
//
// An architecture's first row stands for the counts of units that have none.
std::vector<Card> list_cards(const Calibration& c) {
  constexpr double kMiB = 1 << 20;
  const auto power = [&](double flops_16, double flops_8, double flops_4) {
    return ClockLimit{
        {flops_16, flops_8, flops_8, flops_4}, c.traffic_at_power_limit, c.power_exponent};
  };
  // clang-format off
  return {
    {"MI250X's die", "gfx90a",  110, 1, 1.7,  8 * kMiB, 4096,          0, 1638e9},
    {"MI300X",       "gfx942",  304, 8, 2.1,  4 * kMiB, 2048, 256 * kMiB, 5300e9, true,
     c.mi300x_atomics, power(c.mi300x_flops_16, c.mi300x_flops_8, c.mi300x_flops_8)},
    {"MI308X",       "gfx942",   80, 4, 1.85, 4 * kMiB, 2048, 256 * kMiB, 5300e9, true,
     c.mi300x_atomics, {{c.mi308x_flops_8 / 2, c.mi308x_flops_8, c.mi308x_integer_ops}, 0, c.power_exponent}},
    {"MI355X",       "gfx950",  256, 8, 2.4,  4 * kMiB, 2048, 256 * kMiB, 8000e9, true,
     c.mi355x_atomics, power(c.mi355x_flops_16, c.mi355x_flops_8, c.mi355x_flops_4)},
    {"RX 7900 XTX",  "gfx1100",  96, 1, 2.5,  6 * kMiB, 3072,  96 * kMiB,  960e9},
    {"Radeon 8060S", "gfx1151",  40, 1, 2.9,  2 * kMiB, 1024,  32 * kMiB,  256e9},
    {"RX 9060 XT",   "gfx1200",  32, 1, 3.13, 4 * kMiB, 2048,  32 * kMiB,  320e9},
    {"RX 9070 XT",   "gfx1201",  64, 1, 2.97, 8 * kMiB, 4096,  64 * kMiB,  640e9},
  };
  // clang-format on
}

}  // namespace

std::string Gpu::evidence() const {
  const std::string units = format(" with {} unit{}", compute_units, compute_units > 1 ? "s" : "");
  return format("modelled for the {}{}{}", card.name,
                compute_units == card.compute_units ? "" : units,
                calibrated() ? "" : ", uncalibrated");
}

std::optional<int> units_of_card(std::string_view name) {
  for (const Card& card : list_cards(kFitted))
    if (normalized(card.name) == normalized(name)) return card.compute_units;
  return std::nullopt;
}

Gpu find_gpu(const Arch& arch, int compute_units, const Calibration& calibration) {
  constexpr int kMostDies = 64;  // traffic.h keeps a bit for each
  Card card{};
  for (const Card& row : list_cards(calibration))
    if (row.arch == arch.name && (card.dies == 0 || row.compute_units == compute_units)) card = row;
  ensure(card.dies > 0, "every emulated architecture has a card");
  const int units = std::max(compute_units / arch.cycles->capacity.compute_units, 1);
  const int of_a_die = card.compute_units / card.dies;
  const int dies = card.dies == 1 ? 1 : std::min((units + of_a_die - 1) / of_a_die, kMostDies);
  return {card, compute_units, units, dies};
}

}  // namespace rocke::emu
