// The gradient of a grouped product's matrices: out[g] = alpha a[rows of g]' b[rows of g].
#pragma once

#include "kernels/moe/runs.h"

namespace rocke {

struct RunProducts {
  TensorArg a, b;  // [rows, M] and [rows, N], of one type
  TensorArg out;   // [groups, M, N]
  double alpha = 1;
};

const Family& moe_run_products_family();

// Their configurations are those of a GEMM's main loop.
std::vector<Candidate> run_products_candidates(const RunProducts& products, const Machine& machine);

// With no configuration it takes the best candidate.
void add_run_products(Planner& planner, const GroupRuns& runs, const RunProducts& products,
                      const Settings& config = {});

}  // namespace rocke
