// What the ops gemm and grouped_gemm share: their ports and options, read as a problem.
#pragma once

#include "kernels/common/broadcast.h"
#include "kernels/gemm/problem.h"

namespace rocke {

// A call as one problem, repeated over any batch axes beyond the two that a kernel has.
struct GemmRequest {
  GemmProblem problem;
  std::vector<JointAxis> axes;  // with the strides of problem.matrices()
};

// Refuses what is wrong, and states the output.
void check_gemm_call(Call& call);

// Of a checked call.
GemmRequest read_gemm_call(const Call& call);

}  // namespace rocke
