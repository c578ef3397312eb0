// What the emulator knows about each GPU. These facts are written apart from the compiler's target
// table on purpose: a mistake that both shared would cancel out.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace rocke::emu {

enum class Family : uint8_t { Cdna2, Cdna3, Cdna4, Rdna3, Rdna4 };

struct Arch {
  std::string_view name;
  Family family;
  uint32_t lds_bytes;  // the most that one workgroup may use
  int compute_units;   // of the family's largest product
  // The first chips of RDNA 3 do not wait for a transcendental result, and must fill 16 SGPRs.
  bool early_rdna3 = false;

  bool cdna() const { return family <= Family::Cdna4; }
  bool rdna() const { return !cdna(); }
  // Whether fp8 has one NaN and no negative zero.
  bool fnuz() const { return family == Family::Cdna3; }
};

std::span<const Arch> arches();

// A GPU that the emulator lacks is a ValueError.
const Arch& find_emulated_arch(std::string_view spelling);

}  // namespace rocke::emu
