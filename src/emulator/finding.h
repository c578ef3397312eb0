// What an instruction or a check has found. It goes to Workgroup::report if the wave can go on, and
// is thrown if it cannot. The workgroup adds where it happened, and makes it a fault or a warning.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "emulator/emulator.h"

namespace rocke::emu {

struct Op;

struct Finding {
  FaultKind kind;
  std::string what;
  int lane = -1;
  // The other side of a race, a hazard or a missing wait.
  const Op* other = nullptr;
  int other_wave = -1, other_lane = -1;
  std::optional<uint32_t> other_workgroup;  // by number, if it is another
};

[[noreturn]] inline void unsupported(std::string what) {
  throw Finding{FaultKind::Unsupported, std::move(what)};
}

}  // namespace rocke::emu
