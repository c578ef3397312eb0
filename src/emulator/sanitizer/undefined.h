// Tracks undefined bits through registers, and finds where they would matter.
//
// Computing with an undefined value is no fault: compilers do it wherever the result is masked or
// never used. No instruction has a rule of its own here. One that reads undefined bits is run again
// with other values in their place, and the bits of its result that change are the undefined ones.
// So a select, a mask or a cross-lane move passes on just what it really passes on.
#pragma once

#include <cstdint>

namespace rocke::emu {

struct Op;
struct Wave;

// Runs a pure instruction.
void run_tracking_undefined(Wave& wave, const Op& op);

inline constexpr const char* kAsAddress = "an address";

// Reports it unless `count` registers from `first` are defined, in `lanes` if they are vectors.
// `use` completes "an undefined value reaches ...".
void require_defined(const Wave& wave, int first, int count, uint64_t lanes, const char* use);

void report_undefined(const Wave& wave, int lane, const char* use);

}  // namespace rocke::emu
