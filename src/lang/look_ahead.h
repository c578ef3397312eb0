// Computes in one round of a loop what a later round will read.
//
// The ops of a loop's body that give an address are copied, with another value for the loop's
// counter. That works if they are arithmetic, or reads of tensors that do not change. They may use
// a variable that each round moves by the same amount, as in `at += 64`.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

class LookAhead {
 public:
  // The kernel is that of the context's run.
  LookAhead(ir::KernelDef& kernel, const Context& context);

  // The loop's op.
  const ir::Op& op_of(const Loop& loop) const;
  // For each of its loads, whether a round can know where a later one loads.
  std::vector<bool> computable_loads(const Loop& loop);

  // Computes the placeholders of the staged loops.
  void fill_placeholders();
  // Loops make their small reads one round early, and carry what they read in registers.
  void prefetch();

 private:
  // Whether nothing can have changed the tensor where this value is made, as far as the kernel can
  // tell.
  bool stays_constant(size_t tensor, ir::ValueId place) const;

  std::vector<bool> reads_;  // by value: whether it is of a read of a constant tensor
  std::vector<bool> early_;  // by value: whether no fence or poll can come before it
  ir::KernelDef& kernel_;
  const Context& context_;
};

}  // namespace rocke::lang
