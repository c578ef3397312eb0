// The text form of a kernel. parse(print(k)) prints the same text again.
//
//   kernel "scale" block=64 (%0 "x": ptr<f32,global>) {
//     %1 = thread_id_x : i32
//     %2 = const [4] : i32
//     %3 = mul %1 %2 : i32
//     ...
//   }
#pragma once

#include <string>
#include <string_view>

#include "ir/kernel.h"

namespace rocke::ir {

inline constexpr size_t kMaxTextBytes = size_t{64} << 20;

std::string print(const KernelDef& kernel);

// The result is verified. An error gives its line.
KernelDef parse(std::string_view text);

}  // namespace rocke::ir
