#include "tile/team.h"

#include <bit>

#include "support/error.h"
#include "tile/fitted_layout.h"

namespace rocke::tile {

Point place(const Digits& digits, Value index) {
  Point at;
  int weight = 1;
  for (const Digit& digit : digits) {
    if (digit.step > 0) {
      const Value moved = index / weight % digit.size * digit.step;
      at[digit.axis] = at[digit.axis] ? at[digit.axis] + moved : moved;
    }
    weight *= digit.size;
  }
  for (Value& coordinate : at)
    if (!coordinate) coordinate = index.builder->integer(0);
  return at;
}

Team::Team(Builder& builder, int threads)
    : thread_(builder.op(Opcode::ThreadIdX)), threads_(threads) {
  ensure(builder.target() != nullptr, "tiles need a target");
}

Team Team::anew() const {
  Team team = *this;
  const auto limit = std::bit_ceil(static_cast<unsigned>(builder().definition().block_size));
  team.thread_ = builder().op(Opcode::Opaque, {thread_}) & static_cast<int>(limit - 1);
  return team;
}

Point Team::origin(const Layout& layout) const {
  if (!is_for_threads(layout, threads_))
    fail("the layout {} is for {} threads, but {} work on it.", to_string(layout),
         layout.thread_count(), threads_);
  return place(layout.threads(), thread_);
}

void Team::sync() const {
  if (threads_ == builder().definition().block_size)
    builder().op(Opcode::SyncLds);
  else
    builder().op(Opcode::SyncSome, {}, {1, threads_});
}

void Team::fence_schedule() const {
  if (target().has(Feature::Amdgpu)) builder().op(Opcode::SchedBarrier, {}, {0});
}

}  // namespace rocke::tile
