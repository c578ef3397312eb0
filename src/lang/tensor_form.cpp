#include "lang/tensor_form.h"

#include <algorithm>

#include "kernels/settings.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::lang {

TensorForm form_of(TensorArg& tensor, bool has_tma) {
  TensorForm form{tensor.dtype, std::string(tensor.rank(), 'f'), 1, false, tensor.overlap};
  int unit = -1;
  for (int axis = 0; axis < tensor.rank(); ++axis)
    if (tensor.stride(axis) == 1 && tensor.size(axis) > 1) unit = axis;
  for (int axis = tensor.rank() - 1; unit < 0 && axis >= 0; --axis)
    if (tensor.size(axis) <= 1) unit = axis;
  if (unit < 0) return form;

  const int size = bytes(tensor.dtype);
  const int64_t row = std::max<int64_t>(tensor.size(unit), 1);
  uint64_t steps = tensor.address | 16;
  form.tma = has_tma && tensor.rank() >= 2 && tensor.rank() <= 4 && tensor.elements() > 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    int64_t& stride = tensor.strides[axis];
    if (tensor.size(axis) <= 1) stride = axis == unit ? 1 : round_up<int64_t>(row, 16);
    form.axes[axis] = axis == unit                                              ? 'u'
                      : stride >= row && stride < tile::kNearStrideBytes / size ? 'n'
                                                                                : 'f';
    if (axis == unit) continue;
    steps |= static_cast<uint64_t>(stride) * size;
    form.tma &= stride >= row && stride < (int64_t{1} << 40) / size;
  }
  form.tma &= steps % 16 == 0;
  steps |= static_cast<uint64_t>(row) * size;
  form.width = std::max(1, static_cast<int>(steps & -steps) / size);
  return form;
}

std::string to_string(const TensorForm& form) {
  const std::optional<Overlap>& tie = form.overlap;
  return format("{}:{}:{}{}{}", name(form.dtype), form.axes, form.width, form.tma ? ":tma" : "",
                tie ? format(":{}{}", tie->same_view ? '@' : '~', tie->port) : "");
}

TensorForm parse_form(std::string_view text) {
  std::vector<std::string_view> parts = split(text, ":");
  std::optional<Overlap> overlap;
  if (const std::string_view last = parts.back(); last.starts_with('@') || last.starts_with('~')) {
    overlap = {parse_number<size_t>(last.substr(1)).value_or(SIZE_MAX), last[0] == '@'};
    parts.pop_back();
  }
  const bool tma = parts.size() == 4 && parts[3] == "tma";
  if ((parts.size() != 3 && !tma) || parts[1].size() > 8 ||
      parts[1].find_first_not_of("unf") != std::string_view::npos ||
      std::ranges::count(parts[1], 'u') > 1)
    fail("{} is not the form of a tensor, such as f16:nu:8.", in_quotes(text));
  TensorForm form{parse_dtype(parts[0]), std::string(parts[1]), 1, tma, overlap};
  Setting("a tensor's width", form.width).read(parts[2]);
  check_form("a tensor", {1, form.width}, form.dtype);
  if (tma && (form.rank() < 2 || form.rank() > 4 || form.axes.find('u') == std::string::npos))
    fail("TMA cannot address a tensor of the form {}.", in_quotes(text));
  return form;
}

DType stored_type(DType dtype) {
  switch (dtype) {
    case DType::I1:
    case DType::U8: return DType::I8;
    case DType::U16: return DType::I16;
    case DType::U32: return DType::I32;
    case DType::U64: fail<TypeError>("a kernel cannot take uint64. Pass it viewed as int64.");
    default: return dtype;
  }
}

DType loaded_type(DType dtype) {
  if (dtype == DType::U8 || dtype == DType::U16) return DType::I32;
  return dtype == DType::U32 ? DType::I64 : dtype;
}

}  // namespace rocke::lang
