#include <algorithm>

#include "lang/built.h"
#include "passes/fold.h"
#include "passes/passes.h"
#include "passes/uniformity.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

using ir::KernelDef;
using ir::Op;
using ir::ValueId;

// `divergent` is the innermost control flow on which the threads of a wave may disagree.
void check_ops(const KernelDef& kernel, const ir::Region& region, const Op* divergent,
               const std::vector<Varies>& variation, const Context& context) {
  for (const Op& op : region.ops) {
    const std::string& name = ir::info(op.code).name;
    if (divergent && (name.starts_with("sync") || name.find("mma") != std::string::npos ||
                      name.starts_with("mfma")))
      refuse(kernel, op,
             format("this needs every thread, but the loop or branch on line {} depends on the "
                    "thread. Move it outside.",
                    divergent->location.line));
    if (op.code == Opcode::Load && op.attributes[0] == Context::kWithheldOffset)
      refuse(kernel, op,
             "a specialized pipeline's copies are started by other waves, so its steps and "
             "windows, and the loops around it, cannot depend on this.");
    const auto common = [&](ValueId value) { return variation[value] != Varies::ByLane; };
    if (!divergent && op.results.size() == 1 && context.scalar_atomics.contains(op.results[0]) &&
        std::ranges::all_of(op.operands, common))
      refuse(kernel, op,
             "every thread would do this with the same value. To do it once, put it under `if "
             "thread_id() == 0`.");
    for (const ir::Region& inner : op.regions)
      check_ops(kernel, inner, control_of(op, variation) == Varies::ByLane ? &op : divergent,
                variation, context);
  }
}

}  // namespace

void refuse(const KernelDef& kernel, const Op& op, std::string_view why) {
  if (op.location.line == 0) fail("{}", why);
  fail("{}:{}: {}", kernel.files[op.location.file], op.location.line, why);
}

void check_kernel(Accesses& accesses, const Context& context) {
  KernelDef live = accesses.kernel();
  remove_dead_code(live);
  check_ops(live, live.body, nullptr, find_variation(live), context);
  check_participation(live, accesses, context);
  if (context.program.revision > 1) check_barriers(accesses, context);
}

std::vector<Op> ops_for_grid(const KernelDef& kernel, const std::vector<ValueId>& grid) {
  std::vector<const Op*> all;
  walk(kernel.body, [&](const Op& op) { all.push_back(&op); });
  std::set<ValueId> needed(grid.begin(), grid.end());
  std::vector<Op> ops;
  for (auto each = all.rbegin(); each != all.rend(); ++each) {
    const Op& op = **each;
    if (std::ranges::none_of(op.results, [&](ValueId value) { return needed.contains(value); }))
      continue;
    const ir::Type type = kernel.types[op.results[0]];
    const bool known = op.code == Opcode::Const || op.code == Opcode::Select ||
                       fold_integers(op.code, 1, 1, 32).has_value();
    if (!known || !type.is_integer() || type.count != 1)
      refuse(kernel, op,
             "the grid depends on this, but must follow from shapes and integer parameters alone.");
    needed.insert(op.operands.begin(), op.operands.end());
    ops.push_back(op);
  }
  std::ranges::reverse(ops);
  return ops;
}

}  // namespace rocke::lang
