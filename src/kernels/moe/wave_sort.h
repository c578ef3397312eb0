// For a layer of a few choices: their sort, the lists of tiles and the gather, in one launch.
#pragma once

#include "kernels/gemm/groups.h"
#include "kernels/moe/layer.h"

namespace rocke {

// A lane holds each.
inline constexpr int64_t kMostWaveChoices = 32;

struct SortedChoices {
  TensorArg order, rows;  // as moe_sort gives them
  std::vector<TensorArg> lists;
};

const Family& moe_wave_sort_family();

// With a list for each of one or two cuts. `gathered` is dense, and gets x's rows in order.
SortedChoices add_wave_sort(Planner& planner, const ExpertLayer& layer,
                            const std::vector<RowCut>& cuts,
                            const std::optional<TensorArg>& gathered);

}  // namespace rocke
