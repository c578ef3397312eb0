#include "kernels/rowwise/gradients.h"

#include "kernels/common/checks.h"
#include "kernels/common/views.h"

namespace rocke {

void require_dout(const Call& call, const Extents& shape) {
  require_float("dout", call["dout"].dtype);
  require_shape(call, "dout", shape);
}

void state_gradient(Call& call, std::string_view name, const TensorArg& of) {
  const DType dtype = call.get("out_dtype", of.dtype);
  require_float(name, call.output(name, dtype, of.shape, call.has("out_dtype")).dtype);
}

void add_sum_to(Planner& planner, const TensorArg& from, TensorArg to) {
  while (to.rank() < from.rank()) to = with_axis(to, 0);
  Extents axes;
  for (int axis = 0; axis < from.rank(); ++axis)
    if (to.size(axis) != from.size(axis)) axes.push_back(axis);
  Call sum(operation("reduce"));
  sum.set("x", from);
  sum.set("out", to);
  sum.set_option("axis", axes);
  sum.set_option("keepdims", true);
  planner.run(sum);
}

}  // namespace rocke
