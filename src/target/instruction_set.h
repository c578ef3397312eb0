// How each family of AMD's GPUs encodes and spells its instructions, and where code must keep its
// distance. It covers more GPUs than the targets, since rocke also assembles and inspects others'.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace rocke {

// Where the hardware does not interlock. An MFMA's counts are in addition to its passes.
struct WaitStates {
  int result;               // until the result of an MFMA on 16 bits or fewer is written
  int sum;                  // until an MFMA that it is not forwarded to may add to it
  int f64_result, f64_sum;  // the same for f64, in all
  int early_access;         // from a vector write to a read of an SGPR, or from a store to a write
  bool one_matrix_unit = false;  // all MFMAs run at the rate of f32, and take each other's sums

  int until_written(int passes, bool narrow) const {
    return passes + (!narrow ? 2 : passes > 2 ? result : 3);
  }
};

// What the machine IR needs to select, schedule and emit code.
struct CodeRules {
  struct Spelled {
    std::string_view mnemonic, modifiers;
  };
  // The scheduler's, in cycles. machine/passes/dependences.cpp shows what each is added to.
  struct Latencies {
    int slot, scalar, vector, lane_mask, transcendental;
    int lds_word, lds_load, lds_store_word, lds_store, memory_word, memory;
  };

  int sgprs, hidden_sgprs;  // that a kernel can name, and that the hardware adds
  int lds_counter;          // the largest count that waits
  uint32_t padding;         // follows the code, as far as the GPU prefetches
  int padding_words;
  bool aligned_vgpr_pairs = false;  // ranges start at an even register, and v_mov_b64 moves two
  bool one_scalar_source = false;   // and a literal only as the short encoding's first source
  bool expected_first = false;      // among the operands of ds_cmpst; ds_cmpstore has it last
  bool null_offset = false;         // a buffer's scalar offset is a register, never a number
  bool split_barrier = false;       // a signal and a wait
  // Dual issue needs its halves' sources to differ modulo this. It is 0 where there is none.
  int dual_banks = 0;
  std::string_view add_carry, subtract_borrow;
  std::string_view load_once, store_once, load_coherent, store_coherent, atomic, atomic_returning;
  // These make a wave's writes visible to the device, and others' writes visible to the wave.
  std::vector<Spelled> write_back, invalidate, invalidate_in_workgroup;
  Latencies latencies;
};

struct InstructionSet {
  std::string_view gpus;              // by LLVM's names, with spaces between
  bool wave32 = false;                // waves have 32 lanes or 64
  bool workgroup_processors = false;  // pairs of compute units
  bool true16 = false;                // 16-bit operands have two spellings, `v1.l` and `v1`
  bool dual_shares_sources = false;   // both halves of a dual-issue instruction may read one VGPR
  bool ids_in_ttmp = false;     // the workgroup's index is there, with y and z in one register
  int prefetch_lines = 0;       // of 128 bytes: the most that a descriptor can ask for
  uint64_t branch_opcodes = 0;  // a bit for each branch of the encoding SOPP
  uint32_t get_pc = 0;          // the word of s_getpc_b64
  // Errata that LLVM's tables do not name.
  bool stale_vccz = false;        // only a write of all of VCC updates the flag that it is zero
  bool drops_low_lane = false;    // of packed f32 arithmetic: see toolchain/errata.h
  bool sgpr_read_hazard = false;  // see machine/passes/guard_scalar_registers.cpp
  std::optional<WaitStates> wait_states;
  std::optional<CodeRules> code;
};

// Null for a GPU that the table lacks.
const InstructionSet* find_instruction_set(std::string_view gpu);
// As that, but a ValueError.
const InstructionSet& instruction_set(std::string_view gpu);

}  // namespace rocke
