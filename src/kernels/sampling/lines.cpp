#include "kernels/sampling/lines.h"

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "support/error.h"

namespace rocke {
namespace {

std::optional<TensorArg> view_as_lines(const TensorArg& tensor, int axis) {
  TensorArg lines{
      tensor.address, tensor.dtype, {1, 1, tensor.size(axis)}, {0, 0, tensor.stride(axis)}};
  for (const int side : {0, 1}) {
    std::vector<JointAxis> axes;
    for (int i = 0; i < tensor.rank(); ++i)
      if (side == 0 ? i < axis : i > axis) axes.push_back({tensor.size(i), {tensor.stride(i)}});
    axes = folded(std::move(axes));
    if (axes.size() > 1) return std::nullopt;
    if (axes.empty()) continue;
    lines.shape[side] = axes[0].size;
    lines.strides[side] = axes[0].strides[0];
  }
  return lines;
}

}  // namespace

TensorArg lines_to_read(Planner& planner, const TensorArg& tensor, int axis) {
  if (const auto lines = view_as_lines(tensor, axis)) return *lines;
  return view_as_lines(densified(planner, tensor), axis).value_or(tensor);
}

TensorArg lines_to_write(DenseResults& results, const TensorArg& tensor, int axis) {
  if (const auto lines = view_as_lines(tensor, axis)) return *lines;
  return view_as_lines(results.place_of(tensor), axis).value_or(tensor);
}

void require_numbers(std::string_view what, DType type, bool fp8) {
  if (type > DType::F64 && !(fp8 && is_fp8(type)))
    fail<TypeError>("{} must hold floats of {} to 64 bits, integers or bools, not {}.", what,
                    fp8 ? 8 : 16, numpy_name(type));
}

}  // namespace rocke
