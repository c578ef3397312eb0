// The functions of the op elementwise, for another op that applies one on its way. The call has the
// ports x and y, and the options function and scalar.
#pragma once

#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"

namespace rocke {

std::vector<std::string_view> elementwise_names();
// 1 or 2. A gate has 2, also if they are the halves of one tensor.
int operand_count(std::string_view function);
// The shape of the function's result. Operands that it does not take are refused.
Extents checked_function(const Call& call);
// The tensors that the kernel knows as x and y. A gate's may be the halves of the call's x.
std::vector<TensorArg> function_inputs(const Call& call);
// The spec's function of the piece.
tile::Tile apply_function(RowKernel& rows);

}  // namespace rocke
