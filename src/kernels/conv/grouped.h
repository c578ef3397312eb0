// Convolution in small groups and both its gradients, on the matrix units. A workgroup has 64
// channels, and takes one tile of pixels after another. It copies the tile, with the halo that its
// windows reach, to LDS, and every tap then reads the same copy:
//
//   +-----------+
//   | . . . . . |      forward and data gradient     y[pixel, filter]        k: tap, channel
//   | . + + + . |      weight gradient               dw[filter, channel]     k: pixel, for each tap
//   | . + + + . |
//   | . . . . . |      Each wave has 16 of the filters, and keeps their weights, or the sums of
//   their
//   +-----------+      gradient, in registers. The next tile loads during this one's products.
//
// No sum mixes the channels of two groups, even with a weight of zero, so that an infinity stays in
// its group. Where an atom is wider than a group, the results of the other groups are thrown away.
#pragma once

#include "kernels/conv/images.h"

namespace rocke {

inline constexpr int kGroupedThreads = 256;
inline constexpr int kGroupedChannels = 64;  // of a workgroup
// The pixels that all threads copy at once.
inline constexpr int kPixelsAtOnce = kGroupedThreads * 8 / kGroupedChannels;

// Along one axis: pixel q of a tile loads from q * in_step + low, over `span` pixels. In the data
// gradient it gives a result for each phase of the stride.
struct TileReach {
  struct Tap {
    int of_w, at;  // at: within the span
  };
  int in_step, low, span;
  std::vector<std::vector<Tap>> phases;

  int out_step() const { return static_cast<int>(phases.size()); }
};

struct GroupedSpec {
  ConvPass pass = ConvPass::Forward;
  DType dtype = DType::F16;
  int group = 16;  // channels, and as many filters
  std::array<int, 2> taps{3, 3}, stride{1, 1}, dilation{1, 1};
  std::array<int, 2> phase{};  // of the data gradient: the padding, modulo the stride
  int halo = 128;              // the most pixels that a tile loads
  int pixels = 128;            // and of which it has results
  int lines = 8;      // the most rows and images that it loads, each of which is padded in LDS
  int occupancy = 1;  // workgroups on a compute unit, which bounds its registers
  ConvEpilogue epilogue;

  int window() const { return taps[0] * taps[1]; }
  // Without the rest of the padding.
  TileReach reach(int axis) const;
  int phases() const { return pass == ConvPass::Data ? stride[0] * stride[1] : 1; }
  // Upper bounds.
  int lds_bytes() const;
  int registers(const Target& target) const;
};

std::vector<Setting> settings_of(GroupedSpec& spec);
// What cannot be built is a ValueError.
void check_grouped(const GroupedSpec& spec, const Target& target);
Signature grouped_signature(const GroupedSpec& spec);

}  // namespace rocke
