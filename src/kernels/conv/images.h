// Tensors of shape [batch, rows, columns, channels] whose offsets fit in 31 bits, for the kernels
// that walk over images themselves.
#pragma once

#include "kernels/conv/problem.h"

namespace rocke {

// One of them inside a kernel. Offsets count elements.
class Images {
 public:
  // An offset from what anchor() gave, which accesses share.
  struct Offset {
    ir::Value anchor, further;
  };

  // With `like`, it has the shape and strides of that tensor.
  Images(const Parameters& p, const std::string& name, const std::string& like = {});

  DType dtype() const { return base_.type().element; }
  ir::Value offset(ir::Value image, ir::Value row, ir::Value column) const {
    return image * strides[0] + row * strides[1] + column * strides[2];
  }
  // Whether an index, which may be negative, is within an axis.
  ir::Value has(int axis, ir::Value index) const;

  ir::Value anchor(ir::Value offset) const;
  tile::Place place(Offset offset, ir::Value inside) const;
  // The bits of `count` elements as i32 words, or zeros.
  ir::Value words(Offset offset, ir::Value inside, int count) const;
  // The elements themselves, as f32.
  ir::Value read(Offset offset, ir::Value inside, int count) const;
  void write(Offset offset, ir::Value inside, ir::Value values) const;

  std::array<ir::Value, 3> extents, strides;

 private:
  ir::Value base_, buffer_;
};

// Why the problem's x and y cannot be Images, or nothing. A single spatial axis counts as the rows.
std::string_view obstacle_to_images(const ConvProblem& problem);
// The problem with two spatial axes.
ConvProblem over_images(const ConvProblem& problem);
// The tensors of such a kernel. "input" is the problem's own. "other" is w and "result" the
// opposite tensor, or in the weight gradient that is "other" and "result" the parts.
Signature images_signature(ConvPass pass, DType dtype, const ConvEpilogue& epilogue);
// Adds `step` with those and its own `arguments`, and the copies and sums around it. It reads
// `width` channels at a time, and cuts a weight gradient into `parts`.
void add_over_images(Planner& planner, const ConvProblem& problem, Step step,
                     const Signature& signature, NamedArguments arguments, int width,
                     int64_t parts);

}  // namespace rocke
