// The passes that every kernel goes through before it is emitted.
//
// LLVM's own optimiser does not run on a kernel: it would take as long as generating the code, and
// the tile layer leaves it little to find.
#pragma once

#include "ir/kernel.h"

namespace rocke {

struct PassStats {
  size_t folded = 0;  // ops that a constant or an identity replaced
  size_t shared = 0;  // ops that repeated an earlier one
  size_t dead = 0;
};

// Folds constants and identities, and computes each pure value once. Floating-point arithmetic is
// left exactly as written.
PassStats simplify(ir::KernelDef& kernel);

// Moves pure ops that do not depend on an innermost loop out of it. Outer loops are left alone:
// what leaves them stays in registers through the inner ones.
void hoist_invariants(ir::KernelDef& kernel);

// Drops what no store or other effect depends on, carried values included.
void remove_dead_code(ir::KernelDef& kernel);

// ptxas 13.0 moves what computes a wgmma's registers out of a loop that does not change them, and
// may then overwrite those registers within the loop. So each round here computes them anew, with
// an operation that ptxas cannot see through.
void renew_operands(ir::KernelDef& kernel);

// A lane that leaves a loop early keeps the values that it had then. If the lanes agree on one
// inside the loop, LLVM 22 holds it in an SGPR on CDNA and gives them all the last. This makes it
// vary.
void keep_exit_values(ir::KernelDef& kernel);

// Puts each pure op just before its first use in its own region. Values then live briefly, and the
// result does not depend on the order in which a C++ compiler evaluated the builder's operands.
void order_ops(ir::KernelDef& kernel);

// LLVM 22 sinks a WMMA or a scaled MFMA past branches to its first use, where some lanes may be
// off, and holds its operands until then. LLVM 20 also sinks a permlane. This keeps each one ahead
// of the next loop or branch.
void keep_lane_ops(ir::KernelDef& kernel);

// All of the above, on a verified kernel.
PassStats optimize(ir::KernelDef& kernel);

// Refuses an op that needs its whole wave on the target, under a condition on the lane: Hopper
// would wait for the missing lanes for ever. A `uniform` of what its lanes agree on is dropped
// there instead. In a stored kernel, only a condition that is sure to part a wave counts. The
// kernel has no dead code.
void check_wave_ops(ir::KernelDef& kernel, const Target& target);

// What every code generator takes: verified, optimized and checked for the target. A `finished`
// kernel is optimized already, and counts as stored.
ir::KernelDef ready_to_emit(ir::KernelDef kernel, const Target& target, bool finished = false);

}  // namespace rocke
