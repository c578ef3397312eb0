#include "emulator/timing.h"

#include <limits>

namespace rocke::emu {

double modelled_seconds(const std::function<void()>& work) {
  work();
  return std::numeric_limits<double>::quiet_NaN();
}

}  // namespace rocke::emu
