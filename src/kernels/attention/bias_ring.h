// A bias with a row for each query, which TMA brings to LDS a tile at a time as it does the keys.
// A lane would else load each of its elements by itself, and a wave's load would span eight lines.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

// Whether the problem's bias can have a ring, where TMA moves the other tensors.
bool suits_bias_ring(const Problem& problem);
// Of one buffer.
int bias_ring_bytes(const Spec& spec);
// With bias_ring, a bias whose rows TMA cannot address gives way to a copy in its own shape.
void align_bias(Problem& problem, const Config& config, Planner& planner);

// The rows of `scores` are of `side`.
tile::Stream bias_stream(const Spec& spec, const tile::Layout& scores, Side side);

// Where a tile starts, as the sequence's spans count. Unless there are key ranges or all of the
// tile is hidden, the key is a multiple of kDropoutGrain.
struct BiasTile {
  const Arguments& a;
  const Sequence& sequence;
  Value head, query, key;

  tile::Window window(Value map, tile::Shape shape) const;
  // From its buffer, for Logits::apply.
  tile::Tile read(const tile::Team& team, const tile::Operand& buffer, const tile::Layout& scores,
                  Side side) const;
};

}  // namespace rocke::attention
