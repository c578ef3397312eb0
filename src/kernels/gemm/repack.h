// Copies an operand into the workspace in the form that kernels read best: contiguous along k, in
// aligned rows that end in zeros, and if need be in another format.
#pragma once

#include "kernels/gemm/blocks.h"
#include "kernels/operation.h"

namespace rocke {

struct Repacking {
  TensorArg from;
  bool from_packed = false;
  int64_t k = 0;  // in elements
  // The same format; or for a narrow one f16, bf16 or an 8-bit float; or 4-bit elements in pairs.
  DType dtype = DType::F16;
  bool packed = false;
  // Applied on the way to f16 or bf16.
  std::optional<BlockArgument> scale, zero;
  // A scaled value that loses bits at the small end of `dtype` becomes NaN, as one that is too
  // large becomes infinity. Either way the GEMM rescues the sums that it enters.
  bool marks_underflow = false;
  Nested nested = Nested::None;  // of `from`
  // If given, the copy has these columns of `from`, and changes nothing else. With group_sizes
  // each group of rows has its own. See GemmProblem::a_columns.
  std::optional<TensorArg> columns, group_sizes;
  // If not 0: the codes in a word of a weight, and a length along k of which four lanes each decode
  // a quarter. The copy is in the order of their products, and changes nothing else.
  std::array<int, 2> interleave{};

  // The copy, with no address yet.
  TensorArg result() const;
  // A matrix that a batch axis repeats is copied once.
  std::array<int64_t, 2> distinct_batches() const;
};

const Family& gemm_repack_family();
// Adds the step, and gives the copy.
TensorArg add_repacking(Planner& planner, const Repacking& repacking);
// The same into the caller's own rows, which it fills to their end.
void add_repacking(Planner& planner, const Repacking& repacking, const TensorArg& to);

}  // namespace rocke
