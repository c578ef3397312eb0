#include "analysis/calibration.h"

#include "analysis/json.h"

namespace rocke::emu {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Traffic::Bytes, l2, fabric, memory)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Traffic, read, written, atomic_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Phase, share, units, cycles)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Workload, phases, traffic, matrix, vector, lds, link, flops,
                                   code_bytes)

}  // namespace rocke::emu

namespace rocke::analysis {
namespace {

using emu::Calibration;

#define ROCKE_FIELD(name) std::pair(#name, &Calibration::name)
constexpr std::array kConstants = {
    ROCKE_FIELD(launch_seconds),         ROCKE_FIELD(code_bytes_a_second),
    ROCKE_FIELD(miss_seconds),           ROCKE_FIELD(queue_seconds),
    ROCKE_FIELD(exposed_writes),         ROCKE_FIELD(power_exponent),
    ROCKE_FIELD(traffic_at_power_limit), ROCKE_FIELD(mi300x_flops_16),
    ROCKE_FIELD(mi300x_flops_8),         ROCKE_FIELD(mi355x_flops_16),
    ROCKE_FIELD(mi355x_flops_8),         ROCKE_FIELD(mi355x_flops_4),
    ROCKE_FIELD(mi300x_atomics),         ROCKE_FIELD(mi355x_atomics),
    ROCKE_FIELD(mi308x_flops_8),         ROCKE_FIELD(mi308x_integer_ops)};
#undef ROCKE_FIELD
static_assert(sizeof(Calibration) == kConstants.size() * sizeof(double));

}  // namespace

std::string fitted_constants() {
  Json pairs = Json::array();
  for (const auto& [name, field] : kConstants) pairs.push_back({name, emu::kFitted.*field});
  return to_text(pairs);
}

std::string to_workload(const Profile& profile) {
  return to_text({{"arch", profile.trace.program->arch.name},
                  {"compute_units", profile.trace.gpu.compute_units},
                  {"workload", profile.workload}});
}

Workloads::Workloads(const std::vector<std::string>& texts) {
  for (const std::string& text : texts) {
    const Json json = Json::parse(text);
    launches_.push_back({&emu::find_emulated_arch(json.at("arch").get<std::string>()),
                         json.at("compute_units"), json.at("workload")});
  }
}

std::vector<double> Workloads::seconds(std::string_view constants) const {
  const Json json = Json::parse(constants);
  Calibration calibration{};
  for (const auto& [name, field] : kConstants) calibration.*field = json.at(name);
  std::vector<double> result;
  for (const auto& [arch, compute_units, workload] : launches_)
    result.push_back(
        predict(workload, find_gpu(*arch, compute_units, calibration), calibration).seconds);
  return result;
}

}  // namespace rocke::analysis
