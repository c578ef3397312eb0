// How often a wave executes each op of its program.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rocke::emu {

// The count changes only where a branch or its target lies, so only those changes are kept.
struct Path {
  struct Change {
    uint32_t op;
    int64_t by;  // from the op before
    bool operator==(const Change&) const = default;
  };
  std::vector<Change> changes;  // by op

  bool operator==(const Path&) const = default;

  // Adds `weight` times each op's count.
  void add_to(std::span<double> counts, double weight) const {
    int64_t count = 0;
    for (size_t i = 0; i + 1 < changes.size(); ++i) {
      count += changes[i].by;
      for (uint32_t op = changes[i].op; count != 0 && op < changes[i + 1].op; ++op)
        counts[op] += weight * static_cast<double>(count);
    }
  }
};

// A cost for each op, in the form that sums quickly over a path.
class PathCosts {
 public:
  explicit PathCosts(std::span<const double> costs) : from_(costs.size() + 1) {
    for (size_t i = costs.size(); i-- > 0;) from_[i] = from_[i + 1] + costs[i];
  }

  double operator()(const Path& path) const {
    double sum = 0;
    for (const auto& [op, by] : path.changes) sum += static_cast<double>(by) * from_[op];
    return sum;
  }

 private:
  std::vector<double> from_;  // of all ops from this one on
};

}  // namespace rocke::emu
