// From a call's options to the axes of a window. What is impossible is a ValueError.
#pragma once

#include "kernels/conv/patches.h"
#include "kernels/operation.h"

namespace rocke {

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

}  // namespace rocke
