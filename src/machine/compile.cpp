#include "machine/compile.h"

#include <algorithm>

#include "machine/passes.h"
#include "support/text.h"

namespace rocke::machine {
namespace {

constexpr auto kNames = std::to_array<std::string_view>({"pipeline", "lds", "dead_code", "coalesce",
                                                         "rotate", "schedule", "allocate", "spill",
                                                         "layout", "pair", "waits", "hazards"});

bool pairs(const Kernel& kernel, const Passes& passes) {
  return passes.has("pair") && kernel.rules().dual_banks > 0;
}

// Another workgroup hides more latency than reading ahead does. So this tries to fit the kernel
// into the registers that it needs at the very least.
bool fit_another_workgroup(Kernel& kernel, const Passes& passes) {
  constexpr int kMostGain = 32;
  const int pressure = vector_pressure(kernel), now = kernel.workgroups_with(pressure + 2);
  if (kernel.workgroups_with(pressure - kMostGain) == now) return false;
  Kernel lean = kernel;
  delay_reads(lean);
  const int least = vector_pressure(lean);
  if (kernel.workgroups_with(least) == now) return false;
  lean.vgpr_budget = kernel.vector_allowance(least);
  // Here each register counts, so the scheduler first gives up its usual margin.
  for (const int spare : {-4, -2, 0}) {
    Kernel attempt = lean;
    schedule(attempt, spare, pairs(kernel, passes));
    if (!try_to_allocate(attempt, true, false)) continue;
    kernel = std::move(attempt);
    return true;
  }
  return false;
}

// Rotation needs more registers, and the scheduler counts them but does not pack them. So each
// attempt that does not fit is followed by a more modest one, and only the last spills VGPRs.
void schedule_and_allocate(Kernel& kernel, const Passes& passes) {
  const bool spill = passes.has("spill");
  const bool thrifty = spill && passes.has("schedule") && passes.has("allocate");
  for (const int spare : {-1, 0, 12, 32}) {
    if (thrifty && spare == 0 && fit_another_workgroup(kernel, passes)) return;
    if (thrifty && spare == 12) {
      hasten_updates(kernel);
      delay_reads(kernel);
    }
    Kernel attempt = kernel;
    if (spare < 0 && !(passes.has("rotate") && rotate_loops(attempt))) continue;
    if (passes.has("schedule")) schedule(attempt, std::max(spare, 0), pairs(kernel, passes));
    if (!passes.has("allocate") || try_to_allocate(attempt, spill, spill && spare == 32)) {
      kernel = std::move(attempt);
      return;
    }
  }
  allocate_registers(kernel, spill);
}

void run(Kernel& kernel, const Passes& passes, bool whole) {
  const auto from = [&](std::string_view first) {
    return whole || std::any_of(std::ranges::find(kNames, first), kNames.end(),
                                [&](std::string_view name) { return passes.has(name); });
  };
  if (passes.has("pipeline")) pipeline_loops(kernel);
  if (!from("lds")) return;
  lower_control(kernel);
  if (whole || passes.has("lds")) place_lds(kernel, passes.has("lds"));
  if (passes.has("dead_code")) remove_dead_code(kernel);
  if (passes.has("coalesce")) coalesce(kernel, pairs(kernel, passes));
  schedule_and_allocate(kernel, passes);
  if (!from("layout")) return;
  lower_copies(kernel);
  if (passes.has("layout")) move_rare_code(kernel);
  if (pairs(kernel, passes)) pair_instructions(kernel);
  if (!from("waits")) return;
  insert_waits(kernel, passes.has("waits"));
  if (passes.has("hazards")) resolve_hazards(kernel);
  if (pairs(kernel, passes)) close_pairs(kernel);
}

}  // namespace

Passes Passes::usual() {
  std::vector<std::string> chosen(kNames.begin(), kNames.end());
  std::erase_if(chosen, [](const std::string& name) {
    return name == "rotate" || name == "spill" || name == "layout" || name == "pair";
  });
  return Passes(chosen);
}

std::span<const std::string_view> Passes::names() { return kNames; }

Passes::Passes(std::span<const std::string> chosen) : chosen_(chosen.begin(), chosen.end()) {
  for (const std::string& name : chosen)
    if (std::ranges::count(kNames, name) == 0)
      fail("there is no pass {}. The passes are {}.", in_quotes(name), join(kNames));
}

void run_passes(Kernel& kernel, const Passes& passes) { run(kernel, passes, false); }
void finish(Kernel& kernel, const Passes& passes) { run(kernel, passes, true); }

std::vector<uint8_t> compile(Kernel kernel, const Passes& passes) {
  finish(kernel, passes);
  return emit_code_object(kernel);
}

}  // namespace rocke::machine
