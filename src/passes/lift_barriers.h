// Rewrites a loop or branch that only some threads take, so that all threads reach its barriers.
//
//   if c:              if c: store           while any thread is active:
//     store            sync                    if active: store
//     sync             if c: load              sync
//     load                                     active = active and more
//
// Pure ops run in every thread, and each other op under the condition of all that was around it.
#pragma once

#include <functional>
#include <vector>

#include "passes/uniformity.h"

namespace rocke {

// Whether it is, or holds, a barrier of the workgroup or of a part of it.
bool has_barrier(const ir::Op& op);

class BarrierLifter {
 public:
  // The first `threads` of the workgroup take part, and `barrier` orders their LDS. `variation` is
  // that of the kernel's values.
  BarrierLifter(ir::KernelDef& kernel, std::vector<Varies> variation, int threads, int wave_size,
                ir::Op barrier);

  // The ops that take the place of `control`, which all threads reach.
  std::vector<ir::Op> lift(ir::Op control);

 private:
  using Values = std::vector<ir::ValueId>;

  ir::ValueId add(ir::Opcode code, Values operands, ir::Type type,
                  std::vector<int64_t> attributes = {});
  ir::ValueId constant(int64_t bits, ir::Type type);
  ir::ValueId any_value(ir::Type type);
  ir::ValueId both(ir::ValueId active, ir::ValueId condition);
  void define(ir::ValueId result, ir::ValueId value);
  Values like(const Values& values);
  ir::Region region(Values arguments, const std::function<Values()>& body);
  ir::ValueId in_any_thread(ir::ValueId condition);

  void write(ir::Op op, ir::ValueId active);
  Values write(ir::Region& region, ir::ValueId active);
  void write_guarded(ir::Op op, ir::ValueId active);
  void write_branch(ir::Op op, ir::ValueId active);
  void write_loop(ir::Op op, ir::ValueId active);

  ir::KernelDef& kernel_;
  std::vector<Varies> variation_;
  int threads_, wave_size_;
  ir::Op barrier_;
  int votes_ = -1;  // where in LDS they are counted
  std::vector<ir::Op> ops_;
  ir::Location location_;
};

}  // namespace rocke
