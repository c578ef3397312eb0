// A sum of scaled products that one thread computes in float64, whose range no product of our
// formats leaves. It is hundreds of times as slow as the main loop, so it is only for the elements
// that the main loop could not give.
#pragma once

#include "kernels/gemm/blocks.h"

namespace rocke {

// A row of a or of b, along k.
struct DotOperand {
  GemmMatrix matrix;
  ir::Value start;   // of the first element that is summed
  ir::Value stride;  // i64, between stored units
  ir::Value row;     // as its blocks count it
  std::optional<BlockView> scale, zero;
  ir::Value nested_length = {};  // if a part of a nested row is summed; `start` is then the row's
  // If given: the i32 index of the element for each k, and the row's length. Others are zero.
  std::array<ir::Value, 2> columns = {};
  // If given, it makes the f32 that is multiplied of the one that is stored at k.
  std::function<ir::Value(ir::Value k, ir::Value stored)> change = {};
};

// Refuses a matrix that cannot be one. `what` names it.
void check_dot_operand(std::string_view what, const GemmMatrix& matrix);
// The same matrix with no more assumed of it than exact_dot uses, so that one kernel serves more.
GemmMatrix for_exact_dot(GemmMatrix matrix);

// All of a row of `view`, with no blocks yet.
DotOperand row_of(const GemmMatrix& matrix, const tile::TensorView& view, ir::Value row);

// The f64 sum of `length` products. To the blocks they start at `first_k`, a multiple of 64. The
// rest are left out once `goes_on`, if it is given, is false for the sum so far.
ir::Value exact_dot(const DotOperand& a, const DotOperand& b, ir::Value first_k, ir::Value length,
                    const std::function<ir::Value(ir::Value sum)>& goes_on = {});

}  // namespace rocke
