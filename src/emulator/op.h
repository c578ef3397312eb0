// One instruction: the code that carries it out, and what it reads, writes and waits for, which is
// all that the sanitizer and the time model need.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "emulator/sanitizer/memory_model.h"
#include "support/lds_array.h"
#include "toolchain/decoder.h"

namespace rocke::emu {

struct Wave;

// One numbering for all registers. Scalar registers keep the decoder's numbers. Vector register n
// is kFirstVector + n, and the accumulation registers follow the kernel's ordinary ones.
constexpr uint16_t kScc = 128, kFirstVector = 136, kRegisterCount = kFirstVector + 512;

// What an instruction does with a register, where a rule depends on it.
enum class Role : uint8_t { Plain, Implicit, Accumulator, LaneSelect, StoreData };

struct RegisterRange {
  uint16_t first = 0;
  uint8_t count = 1;
  uint8_t halves = 3;  // bit 0: the low 16 bits; bit 1: the high
  Role role = Role::Plain;

  bool vector() const { return first >= kFirstVector; }
  int end() const { return first + count; }
  bool contains(int reg) const { return reg >= first && reg < end(); }
  bool overlaps(RegisterRange other) const {
    return first < other.end() && other.first < end() && (halves & other.halves) != 0;
  }
};

enum class InstructionClass : uint8_t {
  Scalar,
  ScalarMemory,
  Vector,
  Transcendental,
  Matrix,
  Lds,
  VectorMemory,  // buffer, global, flat and scratch
  Branch,
  Wait,
  Barrier,  // s_barrier, and gfx12's s_barrier_wait
  BarrierSignal,
  Priority,  // s_setprio
  Nop,       // s_nop, and hints that change no state
  End,
  Unsupported,
};

// Memory instructions complete in the order of their queue, except that scalar loads have no order.
// On CDNA, vmcnt covers loads and stores, so both are in VectorLoad. Before gfx12, lgkmcnt covers
// both Lds and Scalar.
enum class Queue : uint8_t { VectorLoad, VectorStore, Lds, Scalar };
constexpr size_t kQueueCount = 4;
constexpr uint8_t kNoWait = 0xff;

enum class MemoryEffect : uint8_t { None, Load, Store, Atomic, LoadToLds };

constexpr bool is_write(MemoryEffect effect) {
  return effect == MemoryEffect::Store || effect == MemoryEffect::Atomic;
}

struct MatrixShape {
  enum class Unit : uint8_t { Narrow, Single, Double };  // by the width of A and B
  uint16_t m = 0, n = 0, k = 0, blocks = 0;
  uint8_t passes = 0;  // of an MFMA; a pass is four cycles. Zero for WMMA.
  Unit unit = Unit::Narrow;
  bool integer = false;
  uint8_t factor_bits = 0;  // of the wider of A and B
};

// Which lanes of its vector registers an instruction touches.
enum class Reach : uint8_t {
  OwnLane,
  AnyLane,    // reads any lane, writes the active ones
  WholeWave,  // ignores EXEC
};

// Where the lanes of an access point, lowest first, without those that are off or out of bounds.
// An instruction with two addresses a lane lists all first addresses, then all second ones.
struct Addresses {
  std::array<uint64_t, 64> global;
  std::array<uint32_t, 128> lds;
  uint32_t global_count = 0, lds_count = 0, scratch_count = 0;
};

struct Op {
  bool mentions(std::string_view part) const {
    return instruction.mnemonic.find(part) != std::string::npos;
  }

  isa::Instruction instruction;
  InstructionClass kind = InstructionClass::Unsupported;
  std::vector<RegisterRange> reads, writes;  // EXEC is left out where it only masks lanes

  std::optional<Queue> queue;  // the one it joins. A flat access may join Lds as well.
  // How many instructions of each queue may still be in flight after this one.
  std::array<uint8_t, kQueueCount> wait{kNoWait, kNoWait, kNoWait, kNoWait};

  MemoryEffect memory = MemoryEffect::None;
  uint8_t bytes = 0;      // a lane moves, at each of its addresses; all of a scalar load
  uint8_t addresses = 1;  // of a lane: two for ds_read2 and ds_write2
  // Finds them, from the first `address_reads` of `reads`, and moves no data.
  std::function<void(Wave&, Addresses&)> locate;
  uint8_t address_reads = 0;
  MatrixShape matrix;
  uint8_t wait_states = 1;  // more for s_nop
  uint8_t priority = 0;     // what s_setprio sets

  std::optional<uint64_t> target;  // the address that a direct branch goes to

  std::function<void(Wave&)> run;
  uint32_t index = 0;  // in the program
  Reach reach = Reach::OwnLane;
  // Its results depend on `reads` alone, and it changes nothing but `writes`.
  bool pure = false;
  // Part of what it writes keeps its old value even in an active lane.
  bool merges = false;
  // For a comparison: the word that register `reg` would need in a lane for the sides to be equal.
  std::function<uint32_t(Wave&, int reg, int lane)> other_side;
  bool flat = false;  // its addresses decide its queue
  Coherence coherence;
  uint8_t used_bytes = 0;  // `bytes`, less a scalar load's last dwords that nothing reads
  // The LDS array that each of its addresses must stay inside, where that is known.
  std::array<const LdsArray*, 2> arrays{};
  bool widened = false;  // by the compiler, so it may also read the padding after an array

  // The wave's state decides what these do: run what Program::resolve gives in their place.
  bool relative = false;  // M0 may be added to its registers. It declares those of index 0, and M0.
  bool skippable = false;  // s_setvskip may have turned it off
  bool sets_mode = false;  // it writes MODE, which is in no instruction's `reads` or `writes`

  // Forms that have rules on wait states of their own.
  bool dpp = false, dot = false, lane_access = false, lane_swap = false, div_fmas = false;
  bool shifted_result = false;  // SDWA or op_sel moves its result within the register
  bool slow_store = false;      // reads its data after it has issued
};

}  // namespace rocke::emu
