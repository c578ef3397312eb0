#include "kernels/gemm/invariance.h"

#include <algorithm>
#include <numeric>

#include "kernels/gemm/decoding.h"
#include "kernels/gemm/trial.h"

namespace rocke {

InvariantOrder::InvariantOrder(const GemmProblem& problem, const Target& target)
    : problem_(problem), compute_(compute_type(problem, target)) {
  const GemmKind kind = kind_of(problem, compute_, target);
  decoding_depth_ = decoding_depth(problem, target);
  converts_ = kind.operand_bits > 0 && !kind.micro;
  promotes_ = kind.promotes;
  moves_scales_ = kind.micro && kind.operand_bits == 4 && scale_repacking_for(problem, 1);
  // Integer sums are exact, and wgmma adds 16-bit products as mma.sync does.
  any_atom_ = problem.k == 0 || (compute_ == DType::I8 && !promotes_) ||
              (is_half(compute_) && !converts_ && !promotes_ && target.has(Feature::Wgmma));
  // The order is that of the largest tile. Narrow weights are for few rows, so theirs is that of
  // the smallest, unless it is too narrow for a gate.
  const auto rows = gemm_rows(kind, target);
  for (const GemmRow& row : *rows) {
    if (row.converts != converts_) continue;
    order_ = order_of(row.config);
    if (!converts_ || problem.gated) break;
  }
}

std::array<int, 3> InvariantOrder::order_of(const GemmConfig& config) const {
  int span = config.tile[2];
  for (const std::optional<BlockArgument>& blocks : problem_.blocks)
    if (blocks) span = std::gcd(span, blocks->block[1]);
  if (config.fold) return {config.atom[0], config.atom[2], -1};
  // Unless each span is rounded by itself, it counts only until it holds a wide load of each lane.
  if (!promotes_) span = is_half(compute_) && !converts_ ? 0 : std::min(span, 64 / bytes(compute_));
  // mma.sync's two shapes are one instruction, with its operands exchanged.
  return {config.atom[0] == 8 ? 16 : config.atom[0], config.atom[2], span};
}

std::string_view InvariantOrder::obstacle(const GemmChoice& choice) const {
  if (choice.split_k > 1 || choice.split_last > 1 || choice.stream_k || choice.sliced ||
      choice.streamed)
    return "it splits K";
  if (choice.decoding || decoding_depth_ > 0)
    return choice.decoding && choice.loop.tile[2] == decoding_depth_
               ? ""
               : "it does not decode the weight in the usual order";
  if (any_atom_) return "";
  if (converts_ && choice.repack) return "it widens an operand beforehand";
  if (moves_scales_ && !choice.repack_scales) return "it needs repack_scales=yes";
  return order_of(choice.loop) == order_ ? "" : "its atom or its depth sums in another order";
}

}  // namespace rocke
