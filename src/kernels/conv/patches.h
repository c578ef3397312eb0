// A channels-last tensor seen as the matrix of its patches: a row for each pixel of the result, and
// a column for each tap of the window and channel. Convolution, pooling and im2col all read this.
#pragma once

#include "kernels/common/access.h"
#include "kernels/operation.h"

namespace rocke {

// Tap t of result o reads input o * stride + t * dilation - pad.
struct PatchAxis {
  int64_t out = 1, taps = 1, stride = 1, dilation = 1, pad = 0;
};

// What a kernel assumes of the tensor.
struct PatchForm {
  DType dtype = DType::F16;
  int rank = 2;      // of the window
  bool far = false;  // offsets need 64 bits

  // The parameters that a PatchReader needs. A kernel adds its own.
  Signature signature() const;
  auto operator<=>(const PatchForm&) const = default;
};

struct Patches {
  TensorArg x;  // [batch, input..., channels], whose channels are contiguous
  std::vector<PatchAxis> axes;

  int64_t pixels() const;
  int64_t taps() const;
  // [batch, out..., last]
  Extents result_shape(int64_t last) const;
  // Whether the matrix is x itself.
  bool is_plain() const;
  PatchForm form() const;
  // For the form's signature.
  NamedArguments arguments() const;
};

// From a call's options to the axes of a window. What is impossible is a ValueError.

// `more` and the options stride, padding and dilation.
std::vector<OptionInfo> with_window_options(std::vector<OptionInfo> more);

// The number of axes between the batch and the channels, from 1 to 3.
int spatial_rank(std::string_view what, const Extents& shape);
// An option that is one number or one for each axis, each at least 1.
Extents per_axis(const Call& call, std::string_view name, int rank, const Extents& absent = {1});
// Before and after each axis.
std::vector<std::array<int64_t, 2>> padding_of(const Call& call, int rank);

// `input` is [batch, input..., channels]. With `ceil`, a last window may reach past the padding.
std::vector<PatchAxis> window_axes(const Call& call, const Extents& input, const Extents& taps,
                                   const Extents& usual_stride = {1}, bool ceil = false);

// `x`, or a copy if its channels are not contiguous.
TensorArg with_contiguous_channels(Planner& planner, const TensorArg& x);

// The distance between pixels, if it is the same everywhere and the channels are contiguous.
std::optional<int64_t> pixel_pitch(const TensorArg& tensor);
// The bytes from its first element to the end of its last, if 31 bits can count them forward.
std::optional<int64_t> near_span(const TensorArg& tensor);

// The name of a parameter that each axis of the window has.
std::string of_axis(std::string_view name, int axis);

// Where a tap of a pixel is in x, inside a kernel.
class PatchReader {
 public:
  // A pixel's first tap, or a tap's distance from that.
  struct Position {
    std::vector<ir::Value> at;  // along each axis
    ir::Value offset;           // in bytes
    ir::Value exists;
    ir::Value image;
  };

  PatchReader(const Parameters& p, const PatchForm& form);

  Position pixel(ir::Value index) const;
  Position tap(ir::Value index) const;
  // The tap that is `at` from a window's first.
  Position tap_at(std::vector<ir::Value> at, ir::Value exists) const;
  // Whether that tap of that pixel is an element of x, and not padding.
  ir::Value inside(const Position& pixel, const Position& tap) const;
  ir::Value offset(const Position& pixel, const Position& tap, ir::Value channel) const;
  // `count` channels, or zeros.
  ir::Value read(const Position& pixel, const Position& tap, ir::Value channel, int count) const;

  tile::TensorView x;    // without its channels, and with strides that count bytes
  ir::Value span_bytes;  // unless it is far
  ir::Value pixels, taps;

 private:
  // The bytes to `index` along an axis of x.
  ir::Value along(int axis, ir::Value index) const;

  const Parameters& p_;
  int rank_;
  DType index_;
};

}  // namespace rocke
