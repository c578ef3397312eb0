// A finished run's accesses in program order, and whether two of them can meet at an element.
//
// Along each axis, the difference of two coordinates is a sum of unknowns plus a known part for
// each thread and slot. Unknowns that both accesses share cancel. They do not meet if the sum
// cannot be zero on some axis, or if it can be zero on all only within one thread:
//
//   out.store(i * 256, tile of 256)      two rounds differ by 256 or more
//   out[t + 256 * i] += 1                equal only where t is equal, since 0 <= t < 256
#pragma once

#include <span>

#include "lang/context.h"
#include "passes/uniformity.h"

namespace rocke::lang {

struct AccessSite {
  const MemoryAccess& access;
  const ir::Op& marker;
  std::vector<const ir::Op*> loops;      // around it, outermost first
  std::vector<bool> threads;             // false for those that are known to stay out
  std::vector<const ir::Region*> sides;  // of the branches around it that all threads take alike
  bool divergent;                        // some threads may stay out

  // The coordinates along one axis of the tensor.
  struct Axis {
    std::vector<const Affine*> forms;  // by point
    Interval known;                    // of all but the unknowns
    int64_t loose = 0;  // divides the unknowns' part, if the points do not share that
  };
  std::vector<Axis> axes;
  // The same with each pair of axes [i // n, i % n] as the one axis i, and which pairs those are.
  std::shared_ptr<const AccessSite> joined;
  std::vector<std::tuple<size_t, size_t, Unknown>> joins;
};

class Accesses {
 public:
  // The kernel has its markers, and must outlive this.
  Accesses(const ir::KernelDef& kernel, const Context& context);
  Accesses(const Accesses&) = delete;
  Accesses& operator=(const Accesses&) = delete;

  std::span<const AccessSite> all() const { return sites_; }
  // That of a marker, or all that are inside a loop or branch.
  std::span<const AccessSite> in(const ir::Op& op) const;

  const ir::KernelDef& kernel() const { return affine_.kernel(); }
  AffineAnalysis& affine() { return affine_; }
  const Uniformity& uniformity() const { return uniformity_; }
  // Whether it is a loop or branch of the author's that only some threads may take.
  bool is_divergent(const ir::Op& op) const;
  bool is_used(ir::ValueId value) const { return used_[value]; }

  // With TwoThreadsSurely, two accesses of which too little is known do not count as meeting.
  enum class By : uint8_t { TwoThreads, AnyThreads, TwoThreadsSurely };
  // `earlier` ran in an earlier round of `loop`, or with no loop, in the same round of all.
  bool may_meet(const AccessSite& earlier, const AccessSite& later, const ir::Op* loop, By by);

 private:
  // What is known of an unknown's earlier value less its later one.
  using Step = std::pair<Unknown, Interval>;
  struct Gap;

  void collect(const ir::Region& region, const AccessSite& around);
  void locate(AccessSite& site, const std::vector<std::vector<ir::ValueId>>& points);
  void join_axes(AccessSite& site);
  bool axes_meet(const AccessSite& earlier, const AccessSite& later, const ir::Op* loop, By by);
  std::vector<std::optional<Step>> steps_of(const ir::Op* loop) const;
  Gap gap_of(const AccessSite::Axis& a, const AccessSite::Axis& b, const ir::Op* loop,
             const std::optional<Step>& step) const;
  bool elements_meet(const AccessSite& a, const AccessSite& b, std::vector<Gap> gaps, By by);

  const Context& context_;
  AffineAnalysis affine_;
  Uniformity uniformity_;
  std::vector<bool> used_;
  std::vector<AccessSite> sites_;
  std::map<const ir::Op*, std::pair<size_t, size_t>> spans_;
  int64_t work_ = 0;
};

// What the author's loop or branch is known by in Control.
ir::ValueId key_of(const ir::Op& control);

// Whether the test is true of the op, or of one inside it.
template <class Test>
bool holds(const ir::Op& op, const Test& test) {
  bool found = test(op);
  for (const ir::Region& region : op.regions)
    walk(region, [&](const ir::Op& inner) { found = found || test(inner); });
  return found;
}

// Whether it is a while loop that waits for other threads by atomics, as for a lock. Those may be
// of the same workgroup, so no barrier can be added between it and what they do.
bool waits_by_atomics(const ir::Op& op, Accesses& accesses, const Context& context);
// If the read is a poll: a write of the workgroup's own that it waits for, later in the program.
const AccessSite* write_that_comes_too_late(Accesses& accesses, const Context& context,
                                            const AccessSite& read);

// Finds the reads that wait for another workgroup, and notes them in the inferences. Whether that
// is anything new.
bool infer_polls(Accesses& accesses, Context& context);

}  // namespace rocke::lang
