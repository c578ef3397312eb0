#include "emulator/sanitizer/hazard_scan.h"

#include "emulator/program.h"
#include "emulator/sanitizer/shipped_hazards.h"

namespace rocke::emu {
namespace {

class HazardScan {
 public:
  HazardScan(const Program& program, std::vector<ScannedHazard>& found)
      : program_(program), found_(found), visited_(program.ops.size()) {}

  void run() {
    HazardTracker tracker;
    tracker.reset(program_.descriptor, program_.arch);
    paths_.push_back({program_.entry, 0, tracker});
    while (!paths_.empty()) {
      Path path = std::move(paths_.back());
      paths_.pop_back();
      follow(path);
    }
  }

 private:
  struct Path {
    uint32_t next;
    uint64_t repeated;  // wait states since the last instruction that was new
    HazardTracker tracker;
  };

  // A path that joins another goes on until nothing before the join can matter.
  void follow(Path& path) {
    while (path.repeated <= HazardTracker::kLongestHazard) {
      const Op& op = program_.ops[path.next++];
      path.repeated = visited_[op.index] ? path.repeated + op.wait_states : 0;
      visited_[op.index] = true;
      for (const Hazard& hazard : path.tracker.check(op, program_.arch)) note(hazard, op);
      if (op.kind == InstructionClass::End || path.next == program_.ops.size()) return;
      if (op.kind != InstructionClass::Branch) continue;
      if (const auto target = op.target ? program_.index_of(*op.target) : std::nullopt)
        paths_.push_back({*target, path.repeated, path.tracker});
      if (op.mentions("s_branch") || op.mentions("s_setpc")) return;
    }
  }

  void note(const Hazard& hazard, const Op& second) {
    const Op& first = hazard.first ? *hazard.first : second;
    found_.push_back({std::string(program_.arch.name), std::string(name(hazard.dependence)),
                      std::string(base_mnemonic(first)), std::string(base_mnemonic(second)),
                      hazard.passed, hazard.needed,
                      find_shipped(hazard, second, program_.arch).has_value(),
                      first.instruction.address, second.instruction.address});
  }

  const Program& program_;
  std::vector<ScannedHazard>& found_;
  std::vector<bool> visited_;
  std::vector<Path> paths_;
};

}  // namespace

std::vector<ScannedHazard> scan_hazards(std::span<const uint8_t> binary) {
  const CodeObject object = read_code_object(binary);
  const Arch& arch = find_emulated_arch(object.arch);
  std::vector<ScannedHazard> found;
  for (const KernelMetadata& kernel : object.kernels) {
    const Program program(object, kernel, arch, {});
    HazardScan(program, found).run();
  }
  return found;
}

}  // namespace rocke::emu
