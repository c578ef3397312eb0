// A data gradient as forward convolutions of dy. Inputs a stride apart are reached by the same
// taps, so each such phase is a convolution with stride 1 and those taps reversed, and no product
// meets an inserted zero. With 3 taps, a stride of 2 and a padding of 1:
//
//   dy      0       1       2
//         / | \   / | \   / | \         a window of each pixel of dy
//   tap  0  1  2 0  1  2 0  1  2        phase 0 has taps 0 and 2, and gives dx 1, 3 and 5
//   dx      0   1   2   3   4   5       phase 1 has tap 1, and gives dx 0, 2 and 4
#pragma once

#include "kernels/conv/problem.h"

namespace rocke {

// A forward problem for each phase that has taps.
std::vector<ConvProblem> phases_of(const ConvProblem& gradient);
// The same, after the steps that clear what none of them writes.
std::vector<ConvProblem> prepared_phases(Planner& planner, ConvProblem gradient);

// All phases as one problem, whose patches cover the windows of any of them. Its w has all the taps
// and its y is all of dx. There is none if an axis has both a stride and a dilation.
std::optional<ConvProblem> phases_together(const ConvProblem& gradient);

// A gradient whose tiles would be nearly empty along one side, as an equal problem that fills them.
ConvProblem with_wider_tiles(const ConvProblem& problem);

// Those candidates that run every phase, with the work of all. `of` lists the same configurations
// for each.
std::vector<Candidate> over_phases(
    std::span<const ConvProblem> phases,
    const std::function<std::vector<Candidate>(const ConvProblem&)>& of);

}  // namespace rocke
