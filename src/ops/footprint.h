// Which bytes a strided tensor occupies.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ops/tensor.h"

namespace rocke {

// A tensor's memory without its indexing: axes of one element and repeated axes are dropped,
// reversed ones are turned round, and the rest are sorted by stride.
//
// A 2x3 view of 4-byte elements at address 100 with strides (-10, 1) starts at 60 and spans 52
// bytes. Its pieces are two of 12 bytes, at offsets 0 and 40.
class Footprint {
 public:
  // A tensor that does not fit the address space is a ValueError.
  explicit Footprint(const Tensor& tensor);

  uint64_t start() const { return start_; }
  // From the first byte to the last; zero for an empty tensor.
  uint64_t span() const { return span_; }

  // Whether two indices may name the same element. Exact, except that a layout of over 2^22
  // elements whose axes interleave is taken to overlap.
  bool overlaps_itself() const;

  // False only if the two share no byte. It tells apart disjoint blocks of one array.
  bool may_overlap(const Footprint& other) const;

  // Covers the elements with runs of equal length, each of which bridges gaps under `gap` bytes.
  struct Runs;
  Runs runs(uint64_t gap) const;

  struct Axis {
    uint64_t size, stride;  // the stride is in bytes
  };

 private:
  uint64_t start_ = 0, span_ = 0, element_bytes_;
  bool repeats_ = false;
  std::vector<Axis> axes_;
};

struct Footprint::Runs {
  uint64_t bytes = 0;        // of one run
  std::vector<Axis> axes;    // that step from run to run
  uint64_t piece_bytes = 0;  // within a run, a stretch with no gap
  std::vector<Axis> piece_axes;
};

// Calls `visit` with the offset of every point of `axes`.
void for_each_offset(const std::vector<Footprint::Axis>& axes,
                     const std::function<void(uint64_t)>& visit);

}  // namespace rocke
