// The threads that work on tiles together: the first `threads` of the workgroup.
#pragma once

#include <array>

#include "ir/arithmetic.h"
#include "tile/layout.h"

namespace rocke::tile {

using ir::Builder;
using ir::Carried;
using ir::Opcode;
using ir::Value;

// A coordinate known at run time.
using Point = std::array<Value, 2>;

inline Point operator+(const Point& a, Coord b) { return {a[0] + b[0], a[1] + b[1]}; }

// As for a constant index. See Layout.
Point place(const Digits& digits, Value index);

class Team {
 public:
  // The builder has a target, and its block size is set.
  Team(Builder& builder, int threads);

  Builder& builder() const { return *thread_.builder; }
  const Target& target() const { return *builder().target(); }
  int threads() const { return threads_; }
  Value thread() const { return thread_; }
  // The index of this thread's group of `size` threads, as a uniform value.
  Value group(int size) const { return ir::uniform(thread_ / size); }
  Value wave() const { return group(target().wave_size); }

  // The same team. What is computed from its thread index stays after this point, where LLVM would
  // compute it once before a loop and hold it in registers.
  Team anew() const;

  // Where this thread's slot 0 is.
  Point origin(const Layout& layout) const;

  // A barrier of the team, which orders its LDS accesses.
  void sync() const;
  // Keeps AMD's instruction scheduler from moving anything across this point.
  void fence_schedule() const;

 private:
  Value thread_;
  int threads_;
};

}  // namespace rocke::tile
