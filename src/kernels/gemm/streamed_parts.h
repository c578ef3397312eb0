// Several b in the streamed kernel. No run of a tile's columns lies in two of them, so a workgroup
// picks one b for each run, and moves its views back by the columns before it. All else then counts
// the columns of the whole product.
#pragma once

#include "kernels/gemm/parameters.h"
#include "kernels/gemm/problem.h"

namespace rocke {

// Whether one kernel reads all the b and their biases, in runs of that many columns.
bool streams_parts(const GemmProblem& problem, int64_t columns);
// What it may assume of them all, given the form of the first.
GemmForm form_of_parts(const GemmProblem& problem, GemmForm form);

void add_part_parameters(Signature& signature, const GemmForm& form, int parts);
void add_part_arguments(NamedArguments& arguments, const GemmProblem& problem);

// The parameters, with the b and the bias that hold a column of the product.
GemmParameters part_at(GemmParameters p, const GemmForm& form, int parts, ir::Value column);

}  // namespace rocke
