#include "lang/formulas.h"

#include "lang/tiles.h"

namespace rocke::lang {
namespace {

// Each of a thread's elements is a load of its own, so for more of them LDS is the quicker way.
constexpr int kMostSlotsByFormula = 16;

}  // namespace

const Block* formula_of(const Block& block) {
  return block.is_formula ? &block : block.formula.get();
}

std::optional<Objects> as_formulas(const Objects& operands) {
  Objects formulas;
  for (const Object& operand : operands) {
    const auto* block = operand.as<Block>();
    if (block && !formula_of(*block)) return std::nullopt;
    formulas.push_back(operand);
    if (!block) continue;
    // What only names its axes or its sign anew leaves the formula as it was.
    Block formula = *formula_of(*block);
    formula.rank = block->rank;
    formula.dtype = block->dtype;
    formulas.back() = std::move(formula);
  }
  return formulas;
}

void remember_formula(Block& block, int cost, std::function<Tile(const TiedLayout&)> make) {
  if (!is_integer(block.dtype) || block.rank > 2 || (block.shape[0] > 1 && block.shape[1] > 1) ||
      cost > kMostCost)
    return;
  Block formula{block.shape, block.rank, block.dtype, {}, std::move(make), cost};
  formula.is_formula = true;
  block.formula = std::make_shared<const Block>(std::move(formula));
}

bool can_read_again(const Context& context, size_t tensor) {
  // Where the author names threads, each may have had its own idea of the place.
  return !context.names_threads && !context.guard && context.inferences.polled.empty() &&
         !context.inferences.layouts.changing.contains(tensor);
}

std::optional<Tile> by_formula(Context& context, const Block& block, const Layout& layout) {
  if (!block.formula || context.open_loops.empty() || context.guard ||
      layout.slot_count() > kMostSlotsByFormula ||
      block.held.layout().threads() == layout.threads() || is_invariant(context, block.held))
    return std::nullopt;
  // Only a whole run shows which tensors are written.
  context.is_sketch = true;
  return block.formula->make(layout);
}

}  // namespace rocke::lang
