// How a kernel tells the emulator that an `assert` has failed: it writes far past the end of LDS,
// by way of an array at address 0 whose name is the message. An AMD GPU drops such a write.
#pragma once

namespace rocke {

inline constexpr int kAddressOfFailedAssertion = 0x1A55E0;

}  // namespace rocke
