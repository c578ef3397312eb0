// NumPy's broadcasting, and the folding of many axes into few.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "ops/tensor.h"

namespace rocke {

using Extents = std::vector<int64_t>;

// "(2, 3)"
std::string shape_text(std::span<const int64_t> shape);

// The shape that both stretch to, if there is one.
std::optional<Extents> broadcast_shapes(std::span<const int64_t> a, std::span<const int64_t> b);

// The strides of `tensor` stretched to `shape`: zero along each axis that repeats.
Extents broadcast_strides(const Tensor& tensor, std::span<const int64_t> shape);

// An axis that several tensors step along together.
struct JointAxis {
  int64_t size = 1;
  Extents strides;  // one for each tensor
};

// Drops axes of one element, and joins neighbours that every tensor steps through as one.
std::vector<JointAxis> folded(std::vector<JointAxis> axes);

// An output that shares memory with an input is a ValueError, since workgroups run in no order.
void check_apart(const Tensor& output, std::string_view output_name, const Tensor& input,
                 std::string_view input_name);

}  // namespace rocke
