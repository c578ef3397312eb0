// Times the stages of a compilation.
#pragma once

#include <chrono>

#include "toolchain/compile.h"

namespace rocke {

class Stopwatch {
 public:
  explicit Stopwatch(Timings* timings) : timings_(timings) {}

  void lap(const char* stage) {
    const auto now = std::chrono::steady_clock::now();
    if (timings_) timings_->emplace_back(stage, std::chrono::duration<double>(now - last_).count());
    last_ = now;
  }

 private:
  Timings* timings_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace rocke
