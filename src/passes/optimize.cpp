#include "ir/verifier.h"
#include "passes/passes.h"

namespace rocke {
namespace {

size_t count_ops(const ir::KernelDef& kernel) {
  size_t count = 0;
  ir::walk(kernel.body, [&](const ir::Op&) { ++count; });
  return count;
}

}  // namespace

PassStats optimize(ir::KernelDef& kernel) {
  PassStats stats = simplify(kernel);
  stats.dead = count_ops(kernel);
  remove_dead_code(kernel);
  stats.dead -= count_ops(kernel);
  keep_exit_values(kernel);
  hoist_invariants(kernel);
  order_ops(kernel);
  keep_lane_ops(kernel);
  return stats;
}

ir::KernelDef ready_to_emit(ir::KernelDef kernel, const Target& target, bool finished) {
  ir::verify(kernel, target);
  if (!finished) optimize(kernel);
  kernel.stored |= finished;
  check_wave_ops(kernel, target);
  return kernel;
}

}  // namespace rocke
