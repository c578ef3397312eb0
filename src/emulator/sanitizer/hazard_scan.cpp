#include "emulator/sanitizer/hazard_scan.h"

#include "emulator/control_flow.h"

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
      if (path.next == program_.ops.size()) return;
      bool goes_on = false;
      for_each_successor(program_, op, [&](uint32_t next) {
        goes_on |= next == path.next;
        if (next != path.next) paths_.push_back({next, path.repeated, path.tracker});
      });
      if (!goes_on) return;
    }
  }

  void note(const Hazard& hazard, const Op& second) {
    const Op& first = hazard.first ? *hazard.first : second;
    found_.push_back({program_.arch.name, hazard.rule, hazard.passed,
                      std::string(base_mnemonic(first)), std::string(base_mnemonic(second))});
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
