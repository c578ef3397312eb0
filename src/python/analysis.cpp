
#include "analysis/calibration.h"
#include "analysis/inspect.h"
#include "analysis/profile.h"
#include "python/bindings.h"

namespace rocke::python {
namespace {

using analysis::Profile;

std::vector<Profile> profile(const nb::typed<nb::callable, nb::object()>& work, bool partial) {
  const ReleasedGil release;
  return analysis::profile_launches(
      [&] {
        const AcquiredGil acquire;
        work();
      },
      partial);
}

void bind_analysis_part(nb::module_& m) {
  m.def(
      "inspect_code_object",
      [](std::span<const uint8_t> file, std::optional<uint32_t> block, uint32_t shared_bytes) {
        return analysis::inspect_code_object(file, {block, shared_bytes});
      },
      "file"_a, "block"_a.none(), "shared_bytes"_a, WithoutGil());
  nb::class_<Profile>(m, "ModelledLaunch")
      .def("report", analysis::to_report, WithoutGil())
      .def("loop_report", analysis::to_loop_report, "latency"_a, WithoutGil())
      .def("workload", analysis::to_workload);
  nb::class_<analysis::Workloads>(m, "Workloads")
      .def(nb::init<const std::vector<std::string>&>(), "texts"_a)
      .def("seconds", &analysis::Workloads::seconds, "constants"_a, WithoutGil());
  m.def("fitted_constants", analysis::fitted_constants);
  m.def(
      "time_evidence",
      [](std::string_view arch, int compute_units) {
        return find_gpu(emu::find_emulated_arch(arch), compute_units).evidence();
      },
      "arch"_a, "compute_units"_a);
  m.def("profile_launches", profile, "work"_a, "partial"_a);
  m.def(
      "timeline",
      [](const std::vector<const Profile*>& launches) { return analysis::to_timeline(launches); },
      "launches"_a, WithoutGil());
}

const Part kAnalysisPart(0, bind_analysis_part);

}  // namespace
}  // namespace rocke::python
