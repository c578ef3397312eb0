// The emulator's answer to Device::time.
#pragma once

#include <functional>

namespace rocke::emu {

// Runs `work`, and returns the seconds that a GPU would take for its launches: NaN if unknown.
double modelled_seconds(const std::function<void()>& work);

}  // namespace rocke::emu
