// What rotary shares with its backward pass. A call has the ports cos, sin and positions.
#pragma once

#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"

namespace rocke {

// For a job of shape [..., sequence, heads, pairs].
void add_rotary_tables(RowJob& job, const Call& call);
// The piece of cos or sin. A position outside the table gives NaN.
tile::Tile read_rotary_table(RowKernel& rows, std::string_view name);

// Adds `norm`, a checked call of rms_norm_backward, for a dout that is first turned back by the
// tables of `rotary`, all of it and by halves. If no one kernel can, it adds nothing and says so.
bool add_norm_backward_after_rotary(Planner& planner, const Call& norm, const Call& rotary,
                                    const Settings& config);

}  // namespace rocke
