// A Python kernel is compiled for the forms of its tensors. Code that moves fewer elements at a
// time is slower but as right, so a bundle that lacks a call's own forms can run it.
#pragma once

#include "dispatch/plan.h"
#include "lang/program.h"

namespace rocke {

// `wanted` is a plan of the program's op, with one step. This is the same launch under the widest
// of the specs `held` that differs from the step's only by narrower forms.
std::optional<Plan> plan_narrower(const lang::Program& program, const Plan& wanted,
                                  const Machine& machine, const std::vector<std::string>& held);

}  // namespace rocke
