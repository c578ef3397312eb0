// branch over if not; body; over:    becomes    branch aside if so; over:
//                                               ...
//                                               aside: body; branch over
//
// Arithmetic that a whole wave may skip is taken to be rare, since an author who expected it to run
// would have used a select.
#include <algorithm>

#include "machine/flow.h"
#include "machine/passes.h"

namespace rocke::machine {
namespace {

// With no more than this, a branch reaches the end of the kernel from anywhere.
constexpr size_t kMostInstructions = 8192;

bool is_arithmetic(const Instruction& instruction) {
  return instruction.on(Unit::Scalar) || instruction.on(Unit::Vector) ||
         instruction.on(Unit::Transcendental) || instruction.is("ds_swizzle") ||
         instruction.is("ds_bpermute");
}

bool is_move(const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::Label || instruction.is("v_mov_b") ||
         instruction.is("s_mov_b");
}

// Whether a block is the arithmetic of an `if`, whose `else` at most passes values on.
bool is_rare(std::span<const Instruction> code, const Block& block, const Block& next) {
  if (block.depth == 0 || block.begin == 0 || !code[block.begin - 1].is("s_cbranch_scc0") ||
      code[block.begin - 1].slots[0] != code[next.begin].slots[0])
    return false;
  const bool has_else = code[block.end - 1].is("s_branch");
  return std::all_of(&code[block.begin], &code[block.end - has_else], is_arithmetic) &&
         (!has_else ||
          std::ranges::all_of(code.subspan(next.begin, next.end - next.begin), is_move));
}

}  // namespace

void move_rare_code(Kernel& kernel) {
  const Code& code = kernel.code;
  if (code.empty() || code.size() > kMostInstructions || !code.back().is("s_endpgm")) return;
  const std::vector<Block> blocks = find_blocks(kernel);
  Code usual, rare;
  usual.reserve(code.size());
  for (size_t at = 0; at < blocks.size(); ++at) {
    const Block& block = blocks[at];
    const std::span body = std::span(code).subspan(block.begin, block.end - block.begin);
    if (at + 1 == blocks.size() || !is_rare(code, block, blocks[at + 1])) {
      usual.insert(usual.end(), body.begin(), body.end());
      continue;
    }
    const Operand aside = kernel.add_label();
    rare.push_back(Instruction::pseudo(Instruction::Kind::Label, {aside}));
    rare.insert(rare.end(), body.begin(), body.end());
    if (!rare.back().is("s_branch"))
      rare.push_back(kernel.make("s_branch", {usual.back().slots[0]}));
    usual.back() = kernel.make("s_cbranch_scc1", {aside});
  }
  usual.insert(usual.end(), rare.begin(), rare.end());
  kernel.code = std::move(usual);
}

}  // namespace rocke::machine
