// What a kernel may assume of a tensor. Each different form is compiled once.
#pragma once

#include <string>

#include "kernels/call.h"

namespace rocke::lang {

// As text: "f16:fnu:8:tma". Then ":@0" says that it is the same view as the first tensor, and ":~0"
// that it overlaps it.
struct TensorForm {
  DType dtype = DType::F32;
  // A letter for each axis. The stride of u is 1. Along n, its rows are in order, apart and near.
  // Of f nothing is known.
  std::string axes;
  int width = 1;  // divides the address, the extent along u and all other strides, in elements
  bool tma = false;
  std::optional<Overlap> overlap = {};

  int rank() const { return static_cast<int>(axes.size()); }
};

// What a kernel is given: the tensor with the strides that allow the most on its axes of length 1.
TensorArg with_pitches(TensorArg tensor);
// The form of that.
TensorForm form_of(const TensorArg& tensor, bool has_tma);

std::string to_string(const TensorForm& form);
TensorForm parse_form(std::string_view text);

// A TypeError if a kernel cannot take a tensor of it.
void check_element_type(DType dtype);
// How elements are held in a tile. Unsigned ones are widened to a signed type, if there is one.
DType loaded_type(DType dtype);

}  // namespace rocke::lang
