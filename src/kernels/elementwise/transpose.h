// A copy whose two sides are contiguous along different axes. Tiles turn in LDS, so both sides move
// whole lines of the cache.
#pragma once

#include "kernels/rowwise/job.h"

namespace rocke {

const Family& transpose_family();

// `copy` is a flattened job with the tensors out and x. None if it is not such a copy.
std::vector<Candidate> transpose_candidates(const RowJob& copy, const Machine& machine);
void add_transpose(Planner& planner, const RowJob& copy, std::string_view config);

}  // namespace rocke
