#include "emulator/emulator.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "ops/executor.h"
#include "python/bindings.h"
#include "toolchain/assembler.h"

namespace rocke::python {
namespace {

using namespace nb::literals;

nb::object front_end(const char* name) { return load_module("rocke.emulator").attr(name); }

void translate_fault(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const KernelFault& fault) {
    // A source path from the code object may hold any bytes.
    const auto size = static_cast<Py_ssize_t>(std::strlen(fault.what()));
    const nb::object message =
        nb::steal(PyUnicode_DecodeUTF8(fault.what(), size, "backslashreplace"));
    const nb::object type = front_end("KernelFault");
    PyErr_SetObject(type.ptr(), type(message, name(fault.kind())).ptr());
  }
}

// Python runs its signal handlers only when asked, so this is where Ctrl-C ends a launch.
void report(const EmulatorProgress& progress) {
  const AcquiredGil acquire;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  front_end("_show_progress")(progress.kernel, progress.workgroups_done, progress.workgroups,
                              progress.instructions, progress.seconds, progress.finished);
}

void bind_emulator_part(nb::module_& m) {
  nb::register_exception_translator(translate_fault);
  set_default_progress(report);
  m.def("emulated_arches", emulated_arches);
  m.def(
      "open_emulator",
      [](std::string_view arch, bool sanitize, std::optional<uint64_t> seed, bool exact,
         uint64_t max_instructions, int threads, bool check_scalar_offset) {
        return Executor::droppable(open_emulator(
            arch, {sanitize, seed, exact, max_instructions, threads, check_scalar_offset}));
      },
      "arch"_a, "sanitize"_a, "seed"_a.none(), "exact"_a, "max_instructions"_a, "threads"_a,
      "check_scalar_offset"_a);
  m.def(
      "assemble",
      [](std::string_view text, std::string_view arch) {
        std::vector<uint8_t> binary;
        {
          const ReleasedGil release;
          binary = assemble(text, arch);
        }
        return nb::bytes(binary.data(), binary.size());
      },
      "text"_a, "arch"_a);
}

const Part kEmulatorPart(1, bind_emulator_part);

}  // namespace
}  // namespace rocke::python
