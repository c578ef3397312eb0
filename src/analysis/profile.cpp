#include "analysis/profile.h"

#include <algorithm>

#include "analysis/json.h"
#include "analysis/steady_loop.h"

namespace rocke::analysis {
namespace {

using Stalls = std::array<double, emu::kStallCount>;

Json describe_stalls(const Stalls& stalls) {
  Json causes = Json::object();
  for (size_t i = 0; i < stalls.size(); ++i)
    if (stalls[i] > 0) causes[std::string(name(static_cast<emu::Stall>(i)))] = stalls[i];
  return causes;
}

Json describe_loop(const Profile& profile) {
  const auto loop = measure_main_loop(profile.trace, profile.model.schedule);
  if (!loop) return nullptr;
  const std::vector<emu::Op>& ops = profile.trace.program->ops;
  LoopInstruction total;
  Json lines = Json::array();
  for (const auto& [op, line] : loop->instructions) {
    lines.push_back({{"address", ops[op].instruction.address},
                     {"text", ops[op].instruction.text},
                     {"count", line.count},
                     {"issue_cycles", line.cycles},
                     {"stalls", describe_stalls(line.stalls)},
                     {"bank_cycles", line.bank_cycles},
                     {"bank_conflicts", line.bank_conflicts}});
    total.cycles += line.cycles;
    total.bank_cycles += line.bank_cycles;
    total.bank_conflicts += line.bank_conflicts;
    std::ranges::transform(total.stalls, line.stalls, total.stalls.begin(), std::plus{});
  }
  Json idle = Json::object();
  for (const auto& [cause, cycles] : loop->matrix_idle) idle[std::string(cause)] = cycles;
  return {{"address", ops[loop->head].instruction.address},
          {"iterations", loop->iterations},
          {"iterations_measured", loop->iterations_measured},
          {"cycles", loop->cycles},
          {"matrix_use", loop->matrix_use},
          {"matrix_idle", idle},
          {"issue_cycles", total.cycles},
          {"stalls", describe_stalls(total.stalls)},
          {"bank_cycles", total.bank_cycles},
          {"bank_conflicts", total.bank_conflicts},
          {"instructions", lines}};
}

}  // namespace

std::vector<Profile> profile_launches(const std::function<void()>& work, bool partial) {
  emu::TraceOptions options = emu::kTraceForModel;
  options.only_those = partial;
  std::vector<Profile> profiles;
  for (emu::LaunchTrace& trace : emu::record_launches(options, work)) {
    emu::LaunchModel model = emu::model_launch(trace);
    profiles.push_back({std::move(trace), std::move(model)});
  }
  return profiles;
}

std::string to_report(const Profile& profile) {
  const auto& [trace, model] = profile;
  const auto or_null = [](std::optional<double> value) { return value ? Json(*value) : Json(); };
  return to_text({{"kernel", trace.kernel.name},
                  {"arch", trace.program->arch.name},
                  {"grid", {trace.grid.x, trace.grid.y, trace.grid.z}},
                  {"block", {trace.block.x, trace.block.y, trace.block.z}},
                  {"vgprs", trace.kernel.vgprs},
                  {"spills", uint64_t{trace.kernel.vgpr_spills} + trace.kernel.sgpr_spills},
                  {"lds_bytes", trace.lds_bytes},
                  {"occupancy", to_json(model.occupancy)},
                  {"resident", model.resident},
                  {"gigahertz", trace.program->arch.cycles->gigahertz},
                  {"cycles", or_null(model.cycles)},
                  {"seconds", or_null(model.seconds)},
                  {"loop", describe_loop(profile)}});
}

}  // namespace rocke::analysis
