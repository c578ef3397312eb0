// The kernel that adds up partial sums and applies the epilogue. It runs after the one that left
// them and adds in the order of k, so no workgroup waits for another and every run gives the same
// bits.
#pragma once

#include "kernels/gemm/spec.h"
#include "kernels/operation.h"

namespace rocke {

const Family& gemm_finish_family();

// The piece of a tile of c that one workgroup takes, and its threads.
tile::Layout finish_layout(const GemmSpec& spec);

}  // namespace rocke
