#include "kernels/sampling/lines.h"

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "support/error.h"

namespace rocke {
namespace {

std::optional<TensorArg> view_as_lines(const TensorArg& tensor, int axis) {
  const std::optional<TensorArg> inner = merged_axes(tensor, axis + 1, tensor.rank() - axis - 1);
  const std::optional<TensorArg> both = inner ? merged_axes(*inner, 0, axis) : std::nullopt;
  return both ? std::optional(with_axis_last(*both, 1)) : std::nullopt;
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
