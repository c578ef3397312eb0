#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "analysis/inspect.h"
#include "analysis/profile.h"
#include "analysis/timeline.h"
#include "python/bindings.h"

namespace rocke::python {
namespace {

using namespace nb::literals;
using analysis::Profile;

std::string inspect(const nb::bytes& file, std::optional<uint32_t> block, uint32_t shared_bytes) {
  const std::span contents(static_cast<const uint8_t*>(file.data()), file.size());
  const ReleasedGil release;
  return analysis::inspect_code_object(contents, {block, shared_bytes});
}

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
  m.def("inspect_code_object", inspect, "file"_a, "block"_a.none(), "shared_bytes"_a);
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
