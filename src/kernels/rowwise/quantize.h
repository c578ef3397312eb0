// The quantised result of a row op: its checks and its part of the job. The kernel's side is
// Quantizer, in rows.h.
//
//   row     | x x x x | x x x x | x x |      A scale serves a row, or a group of its columns. It is
//   scale   |    s    |    s    |  s  |      a float, or in the MX formats a power of two (E8M0).
//   out     | q q q q | q q q q | q q |      4-bit floats are two to a byte.
#pragma once

#include "kernels/rowwise/job.h"

namespace rocke {

// Whether a result of this type needs scales. Bytes stand for pairs of 4-bit floats.
bool takes_scales(DType dtype);
// States the ports out and scale for a result of this shape, by the options out_dtype, group and
// scale_dtype.
void check_quantized(Call& call, const Extents& shape, DType usual);
// The columns that share a scale in such a call, or 0 for a whole row.
int64_t group_of(const Call& call);
// Whether a kernel that works on whole rows can find the scales of such groups as it writes them.
bool is_group_within_rows(int64_t group);
// Adds those ports to a job. If its rows are the groups, `by_groups` says so.
void add_quantized(RowJob& job, const Call& call, bool by_groups = false);

}  // namespace rocke
