// On gfx1100 the vector ALU does not wait for a transcendental result. It is safe to read after six
// other vector instructions, two transcendental ones, or anything that waits for the ALU to drain.
#include "machine/flow.h"
#include "machine/passes.h"
#include "toolchain/wait_states.h"

namespace rocke::machine {
namespace {

bool drains_alu(const Instruction& instruction) {
  const Operand& mask = instruction.slots[0];
  return instruction.on(Unit::Memory) || instruction.on(Unit::Lds) ||
         (instruction.is("s_waitcnt_depctr") && mask.is_integer() &&
          (mask.value & kPendingResults) == 0);
}

// `guarded` says which instructions have been given a wait so far.
bool reads_too_soon(const Code& code, const std::vector<Block>& blocks,
                    const std::vector<bool>& guarded, size_t block, size_t index) {
  const Instruction& reader = code[index];
  bool found = false;
  walk_back(blocks, block, index, std::pair(0, 0), [&](size_t i, std::pair<int, int>& passed) {
    auto& [vectors, transcendentals] = passed;
    const Instruction& earlier = code[i];
    const bool slow = earlier.on(Unit::Transcendental);
    found = found || (slow && reader.touches(reader.reads(), earlier.slots[0]));
    transcendentals += slow ? 1 : 0;
    vectors += earlier.is_valu() && !earlier.paired ? 1 : 0;
    return !found && !guarded[i] && !drains_alu(earlier) && vectors < kVectorDistance &&
           transcendentals < kTranscendentalDistance;
  });
  return found;
}

}  // namespace

void guard_transcendentals(Kernel& kernel) {
  const std::vector<Block> blocks = find_blocks(kernel);
  const Code code = std::exchange(kernel.code, {});
  std::vector<bool> guarded(code.size());
  for (size_t at = 0; at < blocks.size(); ++at) {
    for (size_t i = blocks[at].begin; i < blocks[at].end; ++i) {
      guarded[i] = code[i].is_valu() && reads_too_soon(code, blocks, guarded, at, i);
      if (guarded[i])
        kernel.append(code[i].line, "s_waitcnt_depctr", {number(0xffff & ~kPendingResults)});
      kernel.code.push_back(code[i]);
    }
  }
}

}  // namespace rocke::machine
