// The backward kernel. It keeps a tile of keys and gives dk and dv if its spec has those tensors,
// and else keeps a tile of queries and gives dq.
#pragma once

#include "kernels/attention/statistics.h"

namespace rocke::attention {

// Everything about the kernel that needs no builder. A spec that cannot work is a ValueError.
struct BackwardPlan {
  BackwardPlan(const Spec& spec, const Target& target);

  // The rings. Index 0 of a pair is q or k, and index 1 is dout or v.
  struct Indices {
    std::array<size_t, 2> passing{}, kept{}, stats{};
    // The passing tiles as the `b` of the gradients' products. wgmma reads the same buffers.
    std::array<size_t, 2> weighted{};
  };

  Spec spec;
  Side side;
  int parts = 1;
  std::vector<tile::MmaLayouts> scores;     // q k' and dout v', or their transposes
  std::vector<tile::MmaLayouts> gradients;  // dq; or dk and dv
  Indices indices;
  std::vector<Role> roles;  // by ring
  std::optional<tile::PipelinePlan> pipeline;
};

// The fused pass's product for dq. Its `c` also gives the order of the elements of DqSums.
tile::MmaLayouts dq_product(const Spec& spec, const Target& target);

// Where this thread's first four elements of a tile's sums are. The next four are a team further
// on.
Value dq_sums(const Arguments& arguments, const tile::Team& team, Value batch, Value tile,
              Value head);

}  // namespace rocke::attention
