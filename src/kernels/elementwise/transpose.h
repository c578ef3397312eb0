// A copy whose two sides are contiguous along different axes. A workgroup of 256 threads takes one
// tile of one matrix of the batch, and turns it in LDS, so both sides move whole lines of the
// cache.
//
//        x                     out
//   +-----------+         +-----------+      1. Each thread loads runs of x, from a few
//   | | | | | | |   LDS   | --------> |         neighbouring columns.
//   | | | | | | |  ---->  | --------> |      2. The tile changes its layout through LDS.
//   | v v v v v |         | --------> |      3. Each thread stores runs along the rows of out.
//   +-----------+         +-----------+
//
// The arrows follow memory. Elements are moved as integers, so all types of one size share a
// kernel.
#pragma once

#include "kernels/rowwise/job.h"

namespace rocke {

struct TransposeConfig {
  std::array<int, 2> tile{64, 64};
};

std::vector<Setting> settings_of(TransposeConfig& config);
const Family& transpose_family();

// `copy` is a flattened job with the tensors out and x. None if it is not such a copy.
std::vector<Candidate> transpose_candidates(const RowJob& copy);
void add_transpose(Planner& planner, const RowJob& copy, const TransposeConfig& config);

}  // namespace rocke
