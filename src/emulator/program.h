// A kernel decoded once: each instruction bound to the code that carries it out.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "emulator/arch.h"
#include "emulator/op.h"
#include "runtime/code_object.h"
#include "toolchain/lds_map.h"

namespace rocke::emu {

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

// An instruction that is a finding whenever it runs.
struct Refusal {
  uint32_t index;
  std::string reason;
};

struct Program {
  Program(const CodeObject& object, const KernelMetadata& kernel, const Arch& arch, LdsMap lds_map);

  bool may_use_stack(const Op& op) const {
    const std::string& name = op.instruction.mnemonic;
    return op.flat || name.starts_with("scratch_") ||
           (name.starts_with("buffer_") && arch.has(Trait::ScratchInBuffer));
  }
  // The instruction that starts at `address`.
  std::optional<uint32_t> index_of(uint64_t address) const;
  // What a `relative` or `skippable` instruction is for this wave now: the same with the registers
  // that it really touches, or null if it is skipped.
  const Op* resolve(const Op& op, const Wave& wave) const;
  // Of the instructions that a wave may reach.
  std::vector<Refusal> refusals() const;

  const Arch& arch;
  Descriptor descriptor;
  MemoryModel model;
  std::vector<Op> ops;  // by address; the last one stands for the end of the code
  std::vector<LdsArray> lds_arrays;
  uint32_t entry = 0;

 private:
  std::vector<Refusal> refusals_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<uint32_t, uint32_t>, Op> resolved_;  // by instruction and M0
};

}  // namespace rocke::emu
