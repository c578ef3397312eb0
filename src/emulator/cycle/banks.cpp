#include "emulator/cycle/compute_unit.h"
#include "emulator/cycle/constants.h"

#include <algorithm>
#include <array>
#include <bit>

namespace rocke::emu {
namespace {

constexpr int kMostBanks = 64;

// The lanes of each phase in the first half of a wave of 64. The second half repeats them.
// [shark] [kittens]
constexpr std::array<uint32_t, 4> kWideReadOn32Banks = {
    0x00f0000f,  // 0-3, 20-23
    0x000f00f0,  // 4-7, 16-19
    0xf0000f00,  // 8-11, 28-31
    0x0f00f000,  // 12-15, 24-27
};
constexpr std::array<uint32_t, 2> kWideReadOn64Banks = {
    0x0ff0f00f,  // 0-3, 12-15, 20-27
    0xf00f0ff0,  // 4-11, 16-19, 28-31
};

struct Phases {
  int banks, count;
  std::array<uint64_t, 8> lanes{};
};

Phases phases_of(const Arch& arch, int wave_size, const Op& op) {
  const bool reads = op.memory == MemoryEffect::Load;
  // [kittens] On CDNA 4, writes and reads of 12 bytes still see 32 banks. No source covers the
  // reads with two addresses there, so they are taken as two plain reads.
  const int banks = reads && op.bytes != 12 ? arch.cycles->lds.read_banks : 32;
  const int width = std::min(banks / static_cast<int>(std::bit_ceil((op.bytes + 3U) / 4)), 64);
  Phases phases{banks, wave_size / width};
  const bool scattered = reads && op.bytes > 8 && arch.cycles->lds.scatters_wide_reads;
  const std::span<const uint32_t> pattern =
      banks == 64 ? std::span<const uint32_t>(kWideReadOn64Banks) : kWideReadOn32Banks;
  for (int i = 0; i < phases.count; ++i)
    phases.lanes[i] = scattered ? uint64_t{pattern[i % pattern.size()]} << 32 * (i / pattern.size())
                                : ~uint64_t{0} >> (64 - width) << i * width;
  return phases;
}

// [profiler] Lanes that read or write one word share a cycle. Atomics on one word take turns.
int count_phase(uint64_t lanes, uint64_t exec, const uint32_t* addresses, const Op& op, int banks) {
  std::array<uint32_t, 192> words;  // a misaligned lane touches one more than its share
  size_t count = 0;
  for (uint64_t left = lanes & exec; left != 0; left &= left - 1) {
    const uint32_t address = addresses[std::popcount(exec & ((left & -left) - 1))];
    for (uint32_t word = address / 4; word <= (address + op.bytes - 1) / 4; ++word)
      words[count++] = word;
  }
  std::span touched(words.data(), count);
  std::array<int, kMostBanks> load{};
  for (const uint32_t word : touched) ++load[word % banks];
  const int most = *std::ranges::max_element(load);
  if (most <= 1 || op.memory == MemoryEffect::Atomic) return std::max(most, 1);

  std::ranges::sort(touched);
  touched = touched.first(count - std::ranges::unique(touched).size());
  load = {};
  for (const uint32_t word : touched) ++load[word % banks];
  return *std::ranges::max_element(load);
}

}  // namespace

BankUse count_bank_cycles(const Arch& arch, int wave_size, const Op& op, uint64_t exec,
                          std::span<const uint32_t> addresses) {
  const Phases phases = phases_of(arch, wave_size, op);
  const int least = phases.count * op.addresses;
  if (addresses.empty()) return {static_cast<uint16_t>(least), 0};
  int cycles = 0;
  for (size_t first = 0; first < addresses.size(); first += std::popcount(exec))
    for (int i = 0; i < phases.count; ++i)
      cycles += count_phase(phases.lanes[i], exec, &addresses[first], op, phases.banks);
  return {static_cast<uint16_t>(cycles), static_cast<uint16_t>(cycles - least)};
}

}  // namespace rocke::emu
