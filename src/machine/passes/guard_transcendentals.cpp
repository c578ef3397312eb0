// On gfx1100 the vector ALU does not wait for a transcendental result. It is safe to read after six
// other vector instructions, two transcendental ones, or anything that waits for the ALU to drain.
#include <set>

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
  // A block, the instruction before which to look, and how many of each kind lie after it.
  using Path = std::tuple<size_t, size_t, int, int>;
  std::vector<Path> paths = {{block, index, 0, 0}};
  std::set<Path> seen;
  while (!paths.empty()) {
    auto [at, i, vectors, transcendentals] = paths.back();
    paths.pop_back();
    bool open = true;
    while (open && i > blocks[at].begin) {
      const Instruction& earlier = code[--i];
      const bool slow = earlier.on(Unit::Transcendental);
      if (slow && reader.touches(reader.reads(), earlier.slots[0])) return true;
      transcendentals += slow ? 1 : 0;
      vectors += earlier.form != nullptr && earlier.form->is_valu() ? 1 : 0;
      open = !guarded[i] && !drains_alu(earlier) && vectors < kVectorDistance &&
             transcendentals < kTranscendentalDistance;
    }
    for (const size_t before : blocks[at].predecessors)
      if (const Path path{before, blocks[before].end, vectors, transcendentals};
          open && seen.insert(path).second)
        paths.push_back(path);
  }
  return false;
}

}  // namespace

void guard_transcendentals(Kernel& kernel) {
  const std::vector<Block> blocks = find_blocks(kernel);
  const Code code = std::exchange(kernel.code, {});
  std::vector<bool> guarded(code.size());
  for (size_t at = 0; at < blocks.size(); ++at) {
    for (size_t i = blocks[at].begin; i < blocks[at].end; ++i) {
      const Form* form = code[i].form;
      guarded[i] =
          form != nullptr && form->is_valu() && reads_too_soon(code, blocks, guarded, at, i);
      if (guarded[i]) {
        kernel.code.push_back(
            kernel.make("s_waitcnt_depctr", {Operand::integer(0xffff & ~kPendingResults)}));
        kernel.code.back().line = code[i].line;
      }
      kernel.code.push_back(code[i]);
    }
  }
}

}  // namespace rocke::machine
