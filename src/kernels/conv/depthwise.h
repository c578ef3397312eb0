// Depthwise convolution and both its gradients, on the vector units. A thread has `width` channels
// and `columns` columns of one image, and slides down a strip of its rows. Each step loads the next
// row once, and uses it for every row of sums that it reaches. With 3x3 taps and two columns:
//
//   loaded row    | a | b | c | d |       sums of row r - 1   + a b c, b c d  times tap row 2:
//   stored
//                                         sums of row r       + the same      times tap row 1
//                                         sums of row r + 1     the same      times tap row 0
//
// The weights stay in registers. In the weight gradient they are the sums, and the rows that slide
// are those of dy. In the data gradient a step loads one row of dy and finishes `stride` rows of
// dx. Neighbouring threads take neighbouring channels, so that their accesses are contiguous.
#pragma once

#include "kernels/conv/images.h"

namespace rocke {

inline constexpr int kDepthwiseThreads = 128;
// The most runs of channels that a workgroup has. Its other threads take other columns and images.
inline constexpr int kMostLanes = 32;

struct DepthwiseSpec {
  ConvPass pass = ConvPass::Forward;
  DType dtype = DType::F16;
  std::array<int, 2> taps{3, 3}, stride{1, 1};
  int phase = 0;     // of the data gradient: the columns' padding, modulo their stride
  int overhang = 0;  // of the weight gradient: the last threads' columns that are past the end
  int width = 2, columns = 1;
  int ahead = 1;  // steps whose loads are in flight
  ConvEpilogue epilogue;

  bool of_data() const { return pass == ConvPass::Data; }
  int window() const { return taps[0] * taps[1]; }
  // Of one step.
  int rows_loaded() const { return of_data() ? 1 : stride[0]; }
  int rows_finished() const { return of_data() ? stride[0] : 1; }
  int rows_held() const;
  int columns_loaded() const;
  // The steps before the first that finishes a row.
  int warm_up() const { return (taps[0] - 1) / stride[0]; }
  // In the data gradient: how many of the loaded columns come before the thread's own.
  int columns_back() const { return std::max(taps[1] - 1 - phase, 0) / stride[1]; }
  // The tap that joins a loaded row or column to a held one, or -1.
  int tap(int axis, int loaded, int held) const;
  // About how many a thread needs.
  int registers() const;
  // That fit on a SIMD.
  int waves(const Target& target) const;
};

std::vector<Setting> settings_of(DepthwiseSpec& spec);
// What cannot be built is a ValueError.
void check_depthwise(const DepthwiseSpec& spec);
Signature depthwise_signature(const DepthwiseSpec& spec);

}  // namespace rocke
