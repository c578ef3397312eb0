#include "emulator/emulator.h"

#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>

#include "emulator/sanitizer/hazard_scan.h"
#include "emulator/sanitizer/shipped_hazards.h"
#include "ops/executor.h"
#include "python/bindings.h"
#include "toolchain/assembler.h"

namespace rocke::python {
namespace {

// Python runs its signal handlers only when asked, so this is where Ctrl-C ends a launch.
void report(const EmulatorProgress& progress) {
  const AcquiredGil acquire;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  load_module("rocke.emulator")
      .attr("_show_progress")(progress.kernel, progress.workgroups_done, progress.workgroups,
                              progress.instructions, progress.seconds, progress.finished);
}

void issue_warnings(std::span<const KernelWarning> warnings) {
  const AcquiredGil acquire;
  for (const auto& [kind, message, count] : warnings)
    load_module("rocke.emulator")
        .attr("_warn")(nb::bytes(message.data(), message.size()), name(kind), count);
}

// The target, the rule, the wait states and the two instructions.
using HazardRow = std::tuple<std::string_view, std::string_view, int, std::string, std::string>;

std::set<HazardRow> hazard_rows(const auto& hazards) {
  std::set<HazardRow> rows;
  for (const auto& [arch, rule, wait_states, first, second] : hazards)
    rows.emplace(arch, name(rule), wait_states, first, second);
  return rows;
}

void bind_emulator_part(nb::module_& m) {
  set_default_progress(report);
  set_default_warnings(issue_warnings);
  m.def("shipped_hazards", [] { return hazard_rows(emu::shipped_hazards()); });
  m.def(
      "scan_hazards",
      [](std::span<const uint8_t> binary) { return hazard_rows(emu::scan_hazards(binary)); },
      "binary"_a, WithoutGil());
  m.attr("MOST_COMPUTE_UNITS") = kMostComputeUnits;
  m.def("emulated_arches", emulated_arches, "The GPUs that the emulator has.");
  m.def(
      "open_emulator",
      [](std::string_view arch, bool sanitize, std::optional<uint64_t> seed, bool exact,
         uint64_t max_instructions, int threads, std::optional<bool> check_scalar_offset,
         std::optional<bool> strict, const std::vector<std::string>& warn, int compute_units) {
        EmulatorOptions options{
            sanitize, seed, exact, max_instructions, threads, check_scalar_offset, strict};
        for (const std::string& spelling : warn) options.warn.merge(fault_kinds(spelling));
        options.compute_units = compute_units;
        return Executor::droppable(open_emulator(arch, options));
      },
      "arch"_a, "sanitize"_a, "seed"_a.none(), "exact"_a, "max_instructions"_a, "threads"_a,
      "check_scalar_offset"_a.none(), "strict"_a.none(), "warn"_a, "compute_units"_a);
  m.def("assemble", assemble, "text"_a, "arch"_a, WithoutGil());
}

const Part kEmulatorPart(1, bind_emulator_part);

}  // namespace
}  // namespace rocke::python
