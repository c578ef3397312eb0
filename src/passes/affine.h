// Integers as sums, from which it follows which threads agree on a value and which elements an
// index can reach.
//
//   (block_id * 256 + thread_id) / 64   is   4 * block_id + {0, 0, ..., 1, 1, ..., 3}[thread]
//
// What is no such sum of its operands is an unknown of its own. The sums hold while nothing wraps.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "ir/kernel.h"

namespace rocke {

// Ends of kUnbounded stand for no end.
struct Interval {
  static constexpr int64_t kUnbounded = int64_t{1} << 60;
  int64_t low = -kUnbounded, high = kUnbounded;
};

// a / b rounded down, for a positive b.
inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

Interval operator+(Interval a, Interval b);
Interval operator*(Interval a, int64_t factor);

// A value of the kernel, or how far a loop has got: a number from 0 that grows with each round.
struct Unknown {
  ir::ValueId value;  // for a loop, the first argument of its body
  bool is_progress = false;
  auto operator<=>(const Unknown&) const = default;
};

struct Affine {
  std::map<Unknown, int64_t> terms;  // with their factors
  int64_t constant = 0;
  std::shared_ptr<const std::vector<int64_t>> by_thread;  // null for zeros

  // Without the terms.
  int64_t at(int thread) const { return constant + (by_thread ? (*by_thread)[thread] : 0); }
  // The greatest common divisor of the factors; 0 if there are none.
  int64_t stride() const;
};

class AffineAnalysis {
 public:
  // The kernel must outlive this. Its workgroup is `threads` along x, in whole waves.
  AffineAnalysis(const ir::KernelDef& kernel, int threads, int wave_size);

  const ir::KernelDef& kernel() const { return kernel_; }
  int threads() const { return threads_; }
  int wave_size() const { return wave_size_; }

  const Affine& of(ir::ValueId value) { return of(value, 0); }
  // Keeps a value from being seen as a sum, before anything is asked.
  void take_as_unknown(ir::ValueId value) {
    known_[first_equal_[value]] = unknown(first_equal_[value]);
  }
  Unknown of_unknown(ir::ValueId value) const { return {first_equal_[value]}; }
  // a + factor * b. Nothing if it is so large that the kernel's integers may wrap.
  std::optional<Affine> sum(const Affine& a, const Affine& b, int64_t factor = 1) const;
  Interval range(Unknown unknown) const;
  Interval range(const Affine& form) const;

  // Null for an argument.
  const ir::Op* maker(ir::ValueId value) const { return makers_[value]; }
  // The loop of which this is an argument or the progress.
  const ir::Op* owner(ir::ValueId value) const { return owners_[value]; }
  // The innermost loop in whose rounds it may differ, or null.
  const ir::Op* loop_of(Unknown unknown) const;
  // Whether `inner`, a loop or null, is `loop` or lies in it.
  bool is_within(const ir::Op* inner, const ir::Op& loop) const;
  static Unknown progress_of(const ir::Op& loop) {
    return {loop.regions.back().arguments.at(0), true};
  }

  // Clears the threads in which the condition is known not to be `wanted`.
  void keep_threads(std::vector<bool>& threads, ir::ValueId condition, bool wanted, int depth = 0);

 private:
  struct Nesting {
    const ir::Op* outer;
    int depth;
  };

  void index(const ir::Region& region, const ir::Op* loop);
  const Affine& of(ir::ValueId value, int depth);
  std::optional<Affine> of_op(const ir::Op& op, int depth);
  std::optional<Affine> of_argument(ir::ValueId value, int depth);
  std::optional<Affine> evaluated(const ir::Op& op, const std::vector<const Affine*>& x) const;
  std::optional<Affine> divided(const Affine& x, int64_t by, bool remainder) const;
  std::optional<Affine> increment(ir::ValueId next, ir::ValueId argument, int depth);
  Affine unknown(ir::ValueId value, int64_t factor = 1) const;
  Affine tabled(Affine form, std::vector<int64_t> values) const;

  const ir::KernelDef& kernel_;
  int threads_, wave_size_;
  int64_t cells_ = 0;  // of the tables by thread
  std::vector<const ir::Op*> makers_, owners_, loops_;
  std::vector<ir::ValueId> first_equal_;  // the first value that is computed in the same way
  std::map<std::vector<int64_t>, ir::ValueId> computations_;
  std::map<const ir::Op*, Nesting> nesting_;
  std::map<ir::ValueId, Affine> known_;
  std::map<Unknown, Interval> ranges_;
};

}  // namespace rocke
