// The runs of rows that the groups of a grouped product have, for the sums that go down them.
//
//   sizes   5 0 9        list   | rows 5-14 of group 2 | rows 0-5 of group 0 | none of group 1 |
//
// The list has the format of gemm/groups.h. The longest run comes first, so that no workgroup
// starts a long sum when the others are nearly done.
#pragma once

#include "kernels/operation.h"

namespace rocke {

struct GroupRuns {
  TensorArg list;
  int64_t groups;
};

const Family& moe_run_list_family();
// A negative size counts as 0, and the runs are cut off at `rows`.
GroupRuns add_run_list(Planner& planner, const TensorArg& sizes, int64_t rows);

const Family& moe_run_sums_family();
// out[g] = the sum of the rows of x that group g has. `out` holds float32.
void add_run_sums(Planner& planner, const GroupRuns& runs, const TensorArg& x,
                  const TensorArg& out);

}  // namespace rocke
