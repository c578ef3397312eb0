// Decoding a whole kernel would add a twentieth to its compile time. But LLVM's wait states can be
// wrong only near a branch's target or a change of MFMA, and CDNA's words show where those are.
#pragma once

#include "toolchain/wait_states.h"

namespace rocke {

struct Excerpt {
  std::vector<isa::Instruction> code;  // with s_endpgm for each stretch that is left out
  Branches branches;
  // The kernel may have a 16-pass MFMA, or packed f32 arithmetic on a later source's high half.
  bool suspect = false;
};

// The instructions of an object file between which a wait may be missing. Where the hardware
// interlocks, that is all of them.
Excerpt excerpt_for_errata(std::span<const char> object, const Target& target);

}  // namespace rocke
