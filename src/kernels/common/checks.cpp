#include "kernels/common/checks.h"

#include <algorithm>

#include "kernels/common/views.h"
#include "support/error.h"

namespace rocke {

void require_type(std::string_view what, DType type, const std::vector<DType>& allowed) {
  if (std::ranges::count(allowed, type) > 0) return;
  const std::string others = join(std::span(allowed).first(allowed.size() - 1), ", ", numpy_name);
  fail<TypeError>("{} must be {}{}{}, not {}.", what, others, others.empty() ? "" : " or ",
                  numpy_name(allowed.back()), numpy_name(type));
}

void require_float(std::string_view what, DType type) {
  require_type(what, type, {DType::F16, DType::BF16, DType::F32});
}

void require_index(std::string_view what, DType type) {
  require_type(what, type, {DType::I32, DType::I64});
}

const TensorArg& require_rank(const Call& call, std::string_view what, int rank,
                              std::string_view axes) {
  const TensorArg& tensor = call[what];
  if (tensor.rank() != rank)
    fail("{} has shape {}, but must be {}.", what, shape_text(tensor.shape), axes);
  return tensor;
}

void require_shape(const Call& call, std::string_view what, const Extents& shape) {
  if (const TensorArg* tensor = call.find(what); tensor && tensor->shape != shape)
    fail("{} has shape {}, but must have {}.", what, shape_text(tensor->shape), shape_text(shape));
}

void require_broadcast(const Call& call, std::string_view what, const Extents& shape,
                       std::string_view axes) {
  if (const TensorArg* tensor = call.find(what);
      tensor && broadcast_shapes(tensor->shape, shape) != shape)
    fail("{} has shape {}, which does not broadcast to {}{}{}.", what, shape_text(tensor->shape),
         axes, axes.empty() ? "" : " = ", shape_text(shape));
}

void require_float_broadcast(const Call& call, std::string_view what, const Extents& shape) {
  if (call.has(what)) require_float(what, call[what].dtype);
  require_broadcast(call, what, shape);
}

DType result_type(const Call& call, DType usual) {
  return call.get("out_dtype", call.has("out") ? call["out"].dtype : usual);
}

int checked_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank)
    fail("there is no axis {} in an array with {} axes.", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

}  // namespace rocke
