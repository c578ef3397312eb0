// What small kernels do before the forward pass, so that it has fewer cases:
//
//   indices                   become a table of slots, and each query a sequence of its own
//   quantize_q                q gets the keys' type, and a scale for each row
//   8-bit q                   is widened, unless the target multiplies it by these keys as it is
//   8-bit dense k and v       are widened once, if many tiles of queries would each do that
#pragma once

#include "kernels/attention/op.h"

namespace rocke::attention {

// Adds those steps, and gives the problem that is left.
Problem prepared(Call call, Kind kind, Planner& planner);
// That problem alone.
Problem prepared(const Call& call, Kind kind, const Machine& machine);

// Of those kernels.
const Family& append_family();
const Family& select_family();

}  // namespace rocke::attention
