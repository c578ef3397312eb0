// A kernel decoded once: each instruction bound to the code that carries it out.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "emulator/arch.h"
#include "emulator/instruction_info.h"
#include "emulator/sanitizer/memory_model.h"
#include "runtime/code_object.h"
#include "support/lds_array.h"

namespace rocke::emu {

struct Wave;

// The hardware's 64-byte kernel descriptor: how a wave starts.
struct Descriptor {
  Descriptor(const KernelMetadata& kernel, const Arch& arch);

  uint32_t lds_bytes, scratch_bytes;
  int wave_size;
  int vgprs;       // allocated, accumulation registers included
  int first_agpr;  // the vector register that a0 names
  uint32_t mode;   // the MODE register
  uint32_t user_sgprs;
  uint32_t user_sgpr_enables;             // a bit for each kind, in the order that they are loaded
  uint32_t preload_first, preload_count;  // dwords of the kernel's arguments
  std::array<bool, 3> workgroup_id;
  bool workgroup_info, private_segment;
  int thread_id_axes;
  bool split_workgroups;  // over compute units: RDNA's WGP mode, or CDNA's tgsplit
};

// Which lanes of its vector registers an instruction touches.
enum class Reach : uint8_t {
  OwnLane,
  AnyLane,    // reads any lane, writes the active ones
  WholeWave,  // ignores EXEC
};

struct Op : InstructionInfo {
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

  // Forms that have rules on wait states of their own.
  bool dpp = false, dot = false, lane_access = false, lane_swap = false, div_fmas = false;
  bool shifted_result = false;  // SDWA or op_sel moves its result within the register
  bool slow_store = false;      // reads its data after it has issued
};

struct Program {
  Program(const CodeObject& object, const KernelMetadata& kernel, const Arch& arch);

  // The instruction that starts at `address`.
  std::optional<uint32_t> index_of(uint64_t address) const;

  const Arch& arch;
  Descriptor descriptor;
  MemoryModel model;
  std::vector<Op> ops;  // by address; the last one stands for the end of the code
  std::vector<LdsArray> lds_arrays;
  uint32_t entry = 0;
};

}  // namespace rocke::emu
