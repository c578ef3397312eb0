// Adds the wait states that LLVM's hazard recognizer leaves out where paths join. Its search back
// from an instruction enters each block once, so it may measure the longer of two paths. It also
// counts the s_branch that follows a taken s_cbranch, and applies one MFMA's latency to another.
#pragma once

#include <map>
#include <vector>

#include "target/instruction_set.h"
#include "target/target.h"
#include "toolchain/decoder.h"

namespace rocke {

inline constexpr int kLongestWait = 20;  // after an MFMA
inline constexpr int kShortWait = 5;     // after anything else
// On gfx1100 a transcendental result is safe to read after so many vector instructions, or so many
// transcendental ones.
inline constexpr int kVectorDistance = 6, kTranscendentalDistance = 2;
// s_waitcnt_depctr's count of vector results that may still be pending.
inline constexpr int kPendingResults = 0xf000;

// From the index of a branch's target to that of the branch.
using Branches = std::multimap<size_t, size_t>;

// For each instruction, the most that any path to it lacks once those before it have theirs. That
// is a number of wait states, or where the hardware interlocks, 1 for a transcendental result that
// is read too soon. An entry with no mnemonic is skipped.
std::vector<int> missing_wait_states(std::span<const isa::Instruction> code,
                                     const Branches& branches, const Target& target);

}  // namespace rocke
