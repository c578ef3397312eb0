// The passes over machine kernels, in the order in which they run.
#pragma once

#include "machine/kernel.h"

namespace rocke::machine {

// Overlaps the iterations of loops whose instructions have stages: stage s runs s iterations late.
// A register that crosses stages gets one copy for each iteration in flight, and the loop is
// unrolled so that no value has to move.
void pipeline_loops(Kernel& kernel);

// Turns loops and conditions into labels, branches and writes of EXEC. All later passes need this.
void lower_control(Kernel& kernel);

// The end of an iteration of a `for`, which the two above share. It appends next = index + step,
// and leaves in SCC whether the loop has that iteration.
void append_loop_step(Kernel& kernel, const Instruction& loop, Operand next, Operand index);

// Gives each LDS buffer its address. With `share`, two buffers may overlap if every access to one
// is drained at a barrier before the first access to the other.
void place_lds(Kernel& kernel, bool share);

// Drops arithmetic, copies and LDS reads whose results nothing needs.
void remove_dead_code(Kernel& kernel);

// Gives the two sides of a copy, or a matrix product and the sum that it adds to, one register
// wherever their lives do not overlap. With `pairs`, so does an FMA, which dual issue needs.
void coalesce(Kernel& kernel, bool pairs);

// Lets the last products of a loop that ends at a barrier run in the next iteration, where they
// hide that iteration's first LDS reads. It says whether it found such a loop.
bool rotate_loops(Kernel& kernel);

// Moves each LDS read down to its first use, where it holds its registers for the least time.
void delay_reads(Kernel& kernel);

// Moves each FMA that adds to its own register up to where its sources are ready,
// also past a barrier. That takes no register, and may free those of the sources sooner.
void hasten_updates(Kernel& kernel);

// The most VGPRs and AGPRs that are live at once, as the code stands.
int vector_pressure(const Kernel& kernel);

// Reorders each block to hide latency and to keep the matrix unit busy. It never needs more
// registers than the budget less `spare`, unless the order as written did. With `pairs`
// it also plans for dual issue.
void schedule(Kernel& kernel, int spare, bool pairs);

// Replaces virtual registers with physical ones. If they do not fit, the error lists what is live
// at the peak; with `spill`, values move out to other registers and to scratch memory instead.
void allocate_registers(Kernel& kernel, bool spill);

// As above, but it says whether they fit. The two kinds of spill are allowed separately.
bool try_to_allocate(Kernel& kernel, bool spill_scalars, bool spill_vectors);

// Turns copies into moves, and drops the scheduler's directives. Registers must be physical.
void lower_copies(Kernel& kernel);

// Moves arithmetic that a loop may skip to the end of the kernel, so that skipping it takes no
// branch. Copies must have been lowered.
void move_rare_code(Kernel& kernel);

// Makes pairs of the vector instructions that RDNA can issue together. Registers must be physical.
void pair_instructions(Kernel& kernel);

// Moves the waits that the two passes below put inside a pair to before it.
void close_pairs(Kernel& kernel);

// Waits for each load just before its result is needed, with the largest counts that are safe on
// every path. Without `infer`, only a `drain` gets a wait, and for everything.
void insert_waits(Kernel& kernel, bool infer);

// Adds the wait states that the hardware does not keep by itself.
void resolve_hazards(Kernel& kernel);

// Part of the above: respells what the hardware is known to get wrong, or else refuses it.
void avoid_errata(Kernel& kernel);

// Part of the above: gfx1100's waits for the results of transcendental instructions.
void guard_transcendentals(Kernel& kernel);

// Part of the above: gfx12's waits for scalar registers that the vector ALU has read.
void guard_scalar_registers(Kernel& kernel);

}  // namespace rocke::machine
