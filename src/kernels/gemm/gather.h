// The copy of a with its columns in the order of a_columns, or in that of decoding.h. add_repacking
// makes it.
#pragma once

#include "kernels/gemm/repack.h"

namespace rocke {

const Family& gemm_gather_family();
void add_gathering(Planner& planner, const Repacking& job, const TensorArg& to);

}  // namespace rocke
