// The online softmax: each row keeps a running maximum, and a sum of weights relative to it.
//
// The maxima are left alone until a weight of the wave would pass 256 times that of its maximum, or
// 16 times in f16. So most steps exchange nothing between lanes and rescale nothing.
//
// A softmax that speculates does not even look for a step's maxima. It computes the weights at
// once, and their sums show whether any is too large. It then starts again from the scores, which
// it has to keep in registers for that.
//
// With `by_row` only the rows whose own weights would pass the limit are raised. A row's bits then
// depend on no other row, and a step that it does not see changes none of them.
//
// In f16 the maximum weighs 2^12, which leaves the few exponents to small weights. In bf16 it
// weighs 2^-10, which shares out f32's spare range: the weighted sum holds a thousand values from
// the top of bf16's, and still has 6 bits below its least subnormal. In f32 it weighs 1, so
// that the largest weights have the smallest exponents, which lose the least to rounding.
#pragma once

#include "tile/mma.h"

namespace rocke::attention {

class OnlineSoftmax {
 public:
  // Logits are scores times `unit`, which is positive. The weights will be rounded to `dtype`.
  OnlineSoftmax(const tile::Team& team, const tile::Layout& scores, ir::Value unit, DType dtype,
                bool speculate, bool by_row = false);

  // The first add() comes before any loop, unless this does.
  void start();
  // Where `afresh` holds, the next add() is as if it were the first after start().
  void restart(ir::Value afresh);
  ir::Carried carried();

  // The weights of these scores. What was summed with the earlier ones must be brought to their
  // scale: here if it is given as `output`, and else by rescale().
  // The scores count as multiplied by `factor`, if there is one, which is positive.
  tile::Tile add(tile::Tile scores, tile::Tile* output = nullptr, ir::Value factor = {});
  // `empty` says when the output is zero anyway, and may be left out.
  void rescale(tile::Tile& output, ir::Value empty = {}) const;

  struct Totals {
    tile::Tile factor;     // that normalises the output; 0 for a row that saw nothing
    tile::Tile top, rest;  // the lse is their sum; `top` is a logit
  };
  // `sinks` is one more logit for each row, which has no value. It may be null. With `exact`,
  // `rest` also makes up for the rounding of `top`.
  Totals finish(const tile::Tile* sinks, bool exact) const;

 private:
  tile::Tile rows_of(double value) const;

  const tile::Team& team_;
  bool speculate_, by_row_;
  tile::Layout layout_;
  ir::Value unit_, exponent_;
  double lift_, limit_;  // in powers of two: the weight of a row's maximum, and the most of any
  tile::Tile top_;
  // lift_ - top_ * exponent_. If that is too large to use it is NaN, and each step raises the
  // maxima.
  tile::Tile offset_;
  tile::Tile sum_;    // of this thread's columns alone
  ir::Value raised_;  // whether the last add() did
  tile::Tile correction_;
};

// Keeps the left operand of a product within f16's range, over the steps of a loop. Each row has a
// power of two, which starts large and falls whenever an element would overflow. The sums fall with
// it, as in the online softmax.
class RowScales {
 public:
  RowScales(const tile::Team& team, const tile::Layout& operand);

  ir::Carried carried() { return scales_.carried(); }
  // `operand`, in the scale that this also brings the product's `sums` to.
  tile::Tile apply(const tile::Tile& operand, const tile::Mma& product, tile::Tile& sums);
  // The sums without their scales.
  tile::Tile undo(const tile::Tile& sums) const;

 private:
  const tile::Team& team_;
  tile::Tile scales_;
};

// Weights as the `a` of the next product.
tile::Tile as_operand(const tile::Team& team, const tile::Tile& weights, DType dtype,
                      const tile::Layout& layout);

}  // namespace rocke::attention
