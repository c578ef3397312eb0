// What a script needs to fit the time model: launches are looked at once, and then timed with many
// sets of constants. Both travel as JSON.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "analysis/profile.h"

namespace rocke::analysis {

// The fields of emu::Calibration, in order, as the model has them.
std::string fitted_constants();

std::string to_workload(const Profile& profile);

class Workloads {
 public:
  // Each is from to_workload.
  explicit Workloads(const std::vector<std::string>& texts);
  std::vector<double> seconds(std::string_view constants) const;

 private:
  struct Launch {
    const emu::Arch* arch;
    int compute_units;
    emu::Workload workload;
  };
  std::vector<Launch> launches_;
};

}  // namespace rocke::analysis
