#include "emulator/wave.h"

#include <algorithm>

namespace rocke::emu {

void ShadowedMemory::reset(size_t bytes, bool undefined) {
  const size_t words = padded(bytes) / 4;
  bytes_ = bytes;
  words_.resize(2 * words);
  std::fill_n(words_.data(), words, kPoison);
  std::fill_n(words_.data() + words, words, undefined ? ~0U : 0);
}

void Wave::define(int reg, uint64_t which) {
  which &= undefined[reg];
  if (which == 0) return;
  undefined[reg] &= ~which;
  uint32_t* bits = undefined_bits(reg);
  if (undefined[reg] == 0) {
    std::fill_n(bits, kRow, 0);
  } else {
    for (const int lane : EachLane{which}) bits[lane] = 0;
  }
}

void Wave::summarize_undefined(int reg) {
  const uint32_t* bits = undefined_bits(reg);
  uint64_t found = 0;
  for (int lane = 0; lane < lanes; ++lane) found |= uint64_t{bits[lane] != 0} << lane;
  undefined[reg] = found;
}

void Wave::note_load(uint64_t address) {
  constexpr uint32_t kPatience = 256;
  if (std::ranges::find(recent_loads, address) == recent_loads.end()) {
    recent_loads[distinct_loads++ % recent_loads.size()] = address;
    repeated_loads = 0;
  } else if (++repeated_loads % kPatience == 0) {
    state = State::Yielded;
  }
}

}  // namespace rocke::emu
