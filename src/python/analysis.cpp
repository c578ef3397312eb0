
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
  nb::class_<Profile>(m, "ModelledLaunch").def("report", analysis::to_report, WithoutGil());
  m.def("profile_launches", profile, "work"_a, "partial"_a);
  m.def(
      "timeline",
      [](const std::vector<const Profile*>& launches) { return analysis::to_timeline(launches); },
      "launches"_a, WithoutGil());
}

const Part kAnalysisPart(0, bind_analysis_part);

}  // namespace
}  // namespace rocke::python
