// Which threads agree on each value. A barrier needs the whole workgroup to reach it, and a scalar
// register needs the whole wave to hold the same value.
#pragma once

#include <set>
#include <vector>

#include "passes/affine.h"

namespace rocke {

enum class Varies : uint8_t { Never, ByWave, ByLane };

// A read at a common address counts as common. The results of control flow vary at least as much as
// its condition or bounds; a value from inside a loop leaves only as such a result.
class Uniformity {
 public:
  // As a code generator sees it: all that comes of a thread's index varies by lane.
  explicit Uniformity(const ir::KernelDef& kernel);
  // As it is at run time, where `thread_id / 64` and `thread_id < 128` do not part a wave. The
  // values in `common` are taken to be the same in all threads.
  explicit Uniformity(AffineAnalysis& affine, std::set<ir::ValueId> common = {});

  Varies of(ir::ValueId value) const { return variation_[value]; }
  Varies of(Unknown unknown) const;
  // How much the condition or bounds of control flow vary.
  Varies control_of(const ir::Op& op) const;
  const std::vector<Varies>& by_value() const { return variation_; }

 private:
  void run(const ir::KernelDef& kernel);
  void raise(ir::ValueId value, Varies to);
  void visit(const ir::Region& region);
  void visit_control_flow(const ir::Op& op);
  Varies of_result(const ir::Op& op) const;
  Varies of_quotient(const Affine& form, int64_t by) const;
  Varies of_less(ir::ValueId a, ir::ValueId b, bool or_equal, int64_t step = 0) const;
  int agreeing_lanes(ir::ValueId value, int depth) const;
  Varies refined(const ir::Op& op) const;

  AffineAnalysis* affine_ = nullptr;
  std::set<ir::ValueId> common_;
  std::vector<Varies> variation_;
  bool changed_ = false;
};

// Those of the first kind of Uniformity.
std::vector<Varies> find_variation(const ir::KernelDef& kernel);
Varies control_of(const ir::Op& op, const std::vector<Varies>& variation);

}  // namespace rocke
