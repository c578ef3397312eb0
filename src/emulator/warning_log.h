// The findings that did not stop a launch: the first of each kind at each place, and a count.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "emulator/finding.h"
#include "emulator/sanitizer/hazards.h"

namespace rocke::emu {

struct Dispatch;

// Where in a launch a finding was made.
struct Site {
  uint64_t workgroup = 0;
  int wave = 0;
  const Op* op = nullptr;
};

// The whole text of a fault or a warning.
std::string describe(const Dispatch& dispatch, const Site& site, const Finding& finding);

// Each thread of a launch has its own.
class WarningLog {
 public:
  struct Entry {
    Site site;
    Finding finding{};
    uint64_t count = 0;
  };

  // An entry that is new has a count of zero.
  Entry& at(FaultKind kind, uint32_t op) { return entries_[key(static_cast<uint8_t>(kind), op)]; }
  // One entry serves all the shipped hazards that break a rule, wherever they are in the code.
  Entry& shipped(HazardRule rule) {
    return entries_[key(kShippedHazard, static_cast<uint32_t>(rule))];
  }
  // An entry of its own, since its text says that the workgroup went no further.
  Entry& ending_at(FaultKind kind, uint32_t op) {
    return entries_[key(kEnding | static_cast<uint8_t>(kind), op)];
  }

  void merge(const WarningLog& other);
  // In the order of the code.
  std::vector<KernelWarning> warnings(const Dispatch& dispatch) const;

 private:
  static constexpr uint8_t kShippedHazard = 0x40, kEnding = 0x80;
  static uint64_t key(uint8_t group, uint32_t number) { return uint64_t{number} << 8 | group; }

  std::unordered_map<uint64_t, Entry> entries_;
};

}  // namespace rocke::emu
