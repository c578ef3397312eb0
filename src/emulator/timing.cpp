#include "emulator/timing.h"

#include <limits>

#include "emulator/cycle/launch_model.h"

namespace rocke::emu {

double modelled_seconds(const std::function<void()>& work) {
  // A profile that is being taken gets these launches too.
  Recording* outer = current_recording();
  double seconds = 0;
  for (LaunchTrace& trace : record_launches(outer ? outer->options : kTraceForModel, work)) {
    seconds += model_launch(trace).seconds.value_or(std::numeric_limits<double>::quiet_NaN());
    if (outer) outer->launches.push_back(std::move(trace));
  }
  return seconds;
}

}  // namespace rocke::emu
