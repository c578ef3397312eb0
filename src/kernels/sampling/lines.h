// Tensors of any rank as lines along one axis: [the axes before it, those after it, the axis].
#pragma once

#include "kernels/elementwise/copy.h"

namespace rocke {

// Each is a view where the strides allow one, and otherwise goes through the workspace.
TensorArg lines_to_read(Planner& planner, const TensorArg& tensor, int axis);
TensorArg lines_to_write(DenseResults& results, const TensorArg& tensor, int axis);

// Floats of 16 bits or more, integers and bools, and with `fp8` floats of 8 bits too.
void require_numbers(std::string_view what, DType type, bool fp8);

}  // namespace rocke
