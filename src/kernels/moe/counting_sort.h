// moe_sort for many choices, where a workgroup for each expert would read them too often.
#pragma once

#include "kernels/operation.h"
#include "kernels/signature.h"

namespace rocke {

// Each has a counter in LDS for each wave.
inline constexpr int64_t kMostCountedExperts = 1023;

const Family& moe_counting_sort_family();

// `arguments` are the dense ids, order, rows and sizes, and the numbers of choices and experts.
void add_counting_sort(Planner& planner, DType ids, int64_t experts, int chunks,
                       NamedArguments arguments);

}  // namespace rocke
