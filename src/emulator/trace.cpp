#include "emulator/trace.h"

#include <utility>

namespace rocke::emu {
namespace {

thread_local Recording* innermost = nullptr;

}  // namespace

Recording* current_recording() { return innermost; }

std::vector<LaunchTrace> record_launches(const TraceOptions& options,
                                         const std::function<void()>& work) {
  Recording recording{options, {}};
  Recording* outer = std::exchange(innermost, &recording);
  try {
    work();
  } catch (...) {
    innermost = outer;
    throw;
  }
  innermost = outer;
  return std::move(recording.launches);
}

}  // namespace rocke::emu
