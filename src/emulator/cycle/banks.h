// LDS bank conflicts. The banks serve a wave in phases, each a fixed group of lanes that depends on
// the instruction. A phase takes one cycle for each distinct word that its busiest bank must give.
#pragma once

#include <cstdint>
#include <span>

#include "emulator/arch.h"
#include "emulator/op.h"

namespace rocke::emu {

struct BankUse {
  uint16_t cycles = 0;
  uint16_t conflicts = 0;  // the cycles beyond one a phase
};

// `addresses` is laid out as a TraceStep's, and is empty for a permute, which touches no bank.
BankUse count_bank_cycles(const Arch& arch, int wave_size, const Op& op, uint64_t exec,
                          std::span<const uint32_t> addresses);

}  // namespace rocke::emu
