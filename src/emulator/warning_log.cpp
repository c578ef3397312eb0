#include "emulator/warning_log.h"

#include <map>

#include "emulator/dispatch.h"
#include "support/text.h"
#include "toolchain/line_table.h"

namespace rocke::emu {
namespace {

std::string locate(const Dispatch& dispatch, const Op& op) {
  const std::string line = source_line(dispatch.file, op.instruction.address);
  return format("{:#x}: {}{}", op.instruction.address, op.instruction.text,
                line.empty() ? "" : format("  ({})", line));
}

std::string name_workgroup(const Dispatch& dispatch, uint64_t number) {
  const Dim3 id = dispatch.workgroup_id(number);
  return format("workgroup ({}, {}, {}), ", id.x, id.y, id.z);
}

std::string name_lane(int wave, int lane) {
  return lane < 0 ? format("wave {}", wave) : format("wave {}, lane {}", wave, lane);
}

}  // namespace

std::string describe(const Dispatch& dispatch, const Site& site, const Finding& finding) {
  std::string message =
      format("{} in kernel {} on {}, {}{}: {}.\n  at {}", name(finding.kind),
             in_quotes(dispatch.kernel_name), dispatch.program.arch.name,
             name_workgroup(dispatch, site.workgroup), name_lane(site.wave, finding.lane),
             finding.what, locate(dispatch, *site.op));
  if (finding.other) {
    const int other_wave = finding.other_wave < 0 ? site.wave : finding.other_wave;
    const auto& number = finding.other_workgroup;
    message += format("\n  after {}{} at {}", number ? name_workgroup(dispatch, *number) : "",
                      name_lane(other_wave, finding.other_lane), locate(dispatch, *finding.other));
  }
  return message;
}

void WarningLog::merge(const WarningLog& other) {
  for (const auto& [key, theirs] : other.entries_) {
    Entry& ours = entries_[key];
    const uint64_t count = ours.count + theirs.count;
    if (ours.count == 0 || theirs.site.workgroup < ours.site.workgroup) ours = theirs;
    ours.count = count;
  }
}

std::vector<KernelWarning> WarningLog::warnings(const Dispatch& dispatch) const {
  std::map<std::pair<uint32_t, uint64_t>, const Entry*> ordered;
  for (const auto& [key, entry] : entries_) ordered[{entry.site.op->index, key}] = &entry;
  std::vector<KernelWarning> found;
  for (const auto& [place, entry] : ordered) {
    std::string message = describe(dispatch, entry->site, entry->finding);
    if (entry->count > 1)
      message += format("\n  {} times in this launch{}", entry->count,
                        (place.second & kShippedHazard) != 0 ? ", here or at other places" : "");
    found.push_back({entry->finding.kind, std::move(message), entry->count});
  }
  return found;
}

}  // namespace rocke::emu
