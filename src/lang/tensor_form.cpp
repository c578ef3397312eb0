#include "lang/tensor_form.h"

#include <algorithm>

#include "kernels/common/alignment.h"
#include "kernels/settings.h"
#include "support/error.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

// The last axis with a stride of 1, or else the last that may be given one.
std::optional<int> unit_axis(const TensorArg& tensor) {
  for (const bool single : {false, true})
    for (int axis = tensor.rank() - 1; axis >= 0; --axis)
      if (tensor.size(axis) <= 1 ? single : tensor.stride(axis) == 1) return axis;
  return std::nullopt;
}

}  // namespace

TensorArg with_pitches(TensorArg tensor) {
  const std::optional<int> unit = unit_axis(tensor);
  if (!unit) return tensor;
  for (int axis = 0; axis < tensor.rank(); ++axis) tensor = with_pitch(tensor, axis, *unit);
  tensor.strides[*unit] = 1;
  return tensor;
}

TensorForm form_of(const TensorArg& given, bool has_tma) {
  TensorForm form{given.dtype, std::string(given.rank(), 'f'), 1, false, given.overlap};
  const std::optional<int> unit = unit_axis(given);
  if (!unit) return form;
  TensorArg tensor = with_pitches(given);
  form.tma = has_tma && tensor.rank() >= 2 && tensor.rank() <= 4 && fits_tma(tensor, *unit);
  // An empty row counts as one element.
  const int64_t row = tensor.shape[*unit] = std::max<int64_t>(tensor.size(*unit), 1);
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const tile::MemoryForm matrices = rocke::form_of(tensor, axis, *unit);
    form.axes[axis] = axis == *unit ? 'u' : matrices.far ? 'f' : 'n';
    form.width = matrices.width;
    form.tma &= axis == *unit || tensor.stride(axis) >= row;
  }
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

void check_element_type(DType dtype) {
  if (dtype >= DType::E8M0) fail<TypeError>("the IR has no {}: use i8 for its bytes.", name(dtype));
}

DType loaded_type(DType dtype) {
  if (dtype == DType::U8 || dtype == DType::U16) return DType::I32;
  return dtype == DType::U32 ? DType::I64 : dtype;
}

}  // namespace rocke::lang
