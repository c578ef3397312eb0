#include "passes/passes.h"

namespace rocke {

void optimize(ir::KernelDef& kernel) {
  simplify(kernel);
  remove_dead_code(kernel);
  hoist_invariants(kernel);
  order_ops(kernel);
}

}  // namespace rocke
