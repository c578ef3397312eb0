// Copies and sums between views, as a part of another op's plan.
#pragma once

#include <array>

#include "kernels/operation.h"

namespace rocke {

// `from` broadcasts to the shape of `to`, and is converted to its type.
void add_copy(Planner& planner, const TensorArg& from, const TensorArg& to, bool saturate = false);
// `tensor` if it is dense and starts on 16 bytes, and otherwise such a copy in the workspace.
TensorArg densified(Planner& planner, const TensorArg& tensor);
// Sets every element to zero, at any strides.
void add_clear(Planner& planner, const TensorArg& to);
// `to` becomes the sum of `from` over its first axis.
void add_sum_of_parts(Planner& planner, const TensorArg& from, const TensorArg& to);

// For a kernel that writes only dense tensors which start on 16 bytes.
class DenseResults {
 public:
  explicit DenseResults(Planner& planner) : planner_(planner) {}

  // `result` if it is one, and otherwise a stand-in in the workspace.
  TensorArg place_of(const TensorArg& result);
  // After the kernel: copies the stand-ins to their results.
  void deliver() const;

 private:
  Planner& planner_;
  std::vector<std::array<TensorArg, 2>> copies_;
};

}  // namespace rocke
