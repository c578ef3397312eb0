#include "emulator/emulator.h"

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

void bind_emulator_part(nb::module_& m) {
  set_default_progress(report);
  m.def("emulated_arches", emulated_arches, "The GPUs that the emulator has.");
  m.def(
      "open_emulator",
      [](std::string_view arch, bool sanitize, std::optional<uint64_t> seed, bool exact,
         uint64_t max_instructions, int threads, bool check_scalar_offset) {
        return Executor::droppable(open_emulator(
            arch, {sanitize, seed, exact, max_instructions, threads, check_scalar_offset}));
      },
      "arch"_a, "sanitize"_a, "seed"_a.none(), "exact"_a, "max_instructions"_a, "threads"_a,
      "check_scalar_offset"_a);
  m.def("assemble", assemble, "text"_a, "arch"_a, WithoutGil());
}

const Part kEmulatorPart(1, bind_emulator_part);

}  // namespace
}  // namespace rocke::python
