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
         instruction.on(Unit::Transcendental);
}

}  // namespace

void move_rare_code(Kernel& kernel) {
  const Code& code = kernel.code;
  if (code.empty() || code.size() > kMostInstructions || !code.back().is("s_endpgm")) return;
  Code usual, rare;
  usual.reserve(code.size());
  for (const Block& block : find_blocks(kernel)) {
    const std::span body = std::span(code).subspan(block.begin, block.end - block.begin);
    const bool skipped = block.depth > 0 && block.begin > 0 &&
                         code[block.begin - 1].is("s_cbranch_scc0") &&
                         std::ranges::all_of(body, is_arithmetic) &&
                         code[block.begin - 1].slots[0] == code[block.end].slots[0];
    if (!skipped) {
      usual.insert(usual.end(), body.begin(), body.end());
      continue;
    }
    const Operand aside = kernel.add_label();
    rare.push_back(Instruction::pseudo(Instruction::Kind::Label, {aside}));
    rare.insert(rare.end(), body.begin(), body.end());
    rare.push_back(kernel.make("s_branch", {usual.back().slots[0]}));
    usual.back() = kernel.make("s_cbranch_scc1", {aside});
  }
  usual.insert(usual.end(), rare.begin(), rare.end());
  kernel.code = std::move(usual);
}

}  // namespace rocke::machine
