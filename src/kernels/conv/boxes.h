// Boxes of pixels, each with the channels of one workgroup of the grouped kernel, on their way to
// LDS.
#pragma once

#include "kernels/conv/grouped.h"

namespace rocke {

// An image, a row and a column.
using Corner = std::array<ir::Value, 3>;

// Where a box is in LDS, in bytes. Under a stride of 2, the even rows and columns come before the
// odd ones, so that one tap's pixels are still neighbours.
struct BoxLayout {
  int start, pitch;
  ir::Value row_pitch = {}, image_pitch = {};  // none if the pixels just follow each other
  int last = 0;                                // the place for pixels past the box
  std::array<int, 2> strides{};
  tile::Point evens = {};  // how many rows and columns are even

  // From the first pixel of a window to one of its taps.
  ir::Value shift(ir::Value row, ir::Value column) const;
  ir::Value at(const Corner& pixel) const {
    return pixel[0] * image_pitch + shift(pixel[1], pixel[2]) + start;
  }
};

// Copies boxes through registers, with zeros outside the tensor.
class BoxCopy {
 public:
  // A box has `images` x `rows` x `columns` pixels, and LDS has room for `most`.
  BoxCopy(const Images& from, ir::Value images, const Divisor& rows, const Divisor& columns,
          int most, ir::Value first_channel, ir::Value channels, const BoxLayout& to);

  void fetch(const Corner& corner);
  void store(ir::Value lds) const;

  std::vector<ir::Value> held;  // between the two

 private:
  const Images& from_;
  ir::Value images_;
  int pitch_;
  std::vector<ir::Value> offsets_, indices_, places_;  // of each of the thread's pixels
};

}  // namespace rocke
