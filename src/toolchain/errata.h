// Faults that LLVM 22 and the compilers of ROCm walk into:
//
// - Where paths join, the shorter may have too few wait states (wait_states.h).
// - From CDNA 3 on, an MFMA forwards its sum only to another of the same kind. LLVM leaves no wait
//   states between two kinds either (llvm/llvm-project#218363).
// - On gfx950 the result of a 16-pass MFMA takes 20 wait states, and LLVM looks back 19 (#222040).
// - gfx950 sometimes drops the low lane of packed f32 arithmetic that takes it from the high half
//   of a later source (ROCm/rocMLIR#2459).
// - On gfx11, two sources of one parity in a dual-issue instruction may lose an interlock, and LLVM
//   22 may give all lanes the first lane's (a << n) + b. The built-in compiler avoids both
//   (machine_passes.h), so only comgr's code needs to be looked at for them.
//
// Few kernels meet one, so a kernel is compiled as usual, and again only if its code may have one.
#pragma once

#include <functional>
#include <optional>

#include "target/target.h"
#include "toolchain/decoder.h"
#include "toolchain/wait_states.h"

namespace rocke {

// A quick look at an object file. It may be true of a sound one.
bool may_meet_errata(std::span<const char> object, const Target& target);

// Compiles a kernel to assembly, with a feature such as "-packed-fp32-ops" or with none.
using AssemblyWriter = std::function<std::string(const std::string& feature)>;

// The kernel's assembly without those faults, or nothing if `assembly` has none.
std::optional<std::string> mend_errata(const std::string& assembly, const Target& target,
                                       const AssemblyWriter& recompile);

// Whether the target has the erratum of dual issue.
bool pairs_lose_interlock(const Target& target);

// Whether a scalar shift-and-add in an object file may take a value that was read from one lane.
// It may be true of a sound one.
bool may_shift_one_lane(std::span<const char> object, const Target& target);

// Whether gfx950 may get this instruction wrong.
bool selects_halves_unsafely(const isa::Instruction& instruction);

// Decoding a whole kernel would add a twentieth to its compile time. But LLVM's wait states can be
// wrong only near a branch's target or a change of MFMA, and CDNA's words show where those are.
struct Excerpt {
  std::vector<isa::Instruction> code;  // with s_endpgm for each stretch that is left out
  Branches branches;
  // The kernel may have a 16-pass MFMA, or packed f32 arithmetic on a later source's high half.
  bool suspect = false;
};

// Every instruction of an object file.
std::vector<isa::Instruction> decode_object(std::span<const char> object, const Target& target);

// The instructions of an object file between which a wait may be missing. Where the hardware
// interlocks, that is all of them.
Excerpt excerpt_for_errata(std::span<const char> object, const Target& target);

}  // namespace rocke
