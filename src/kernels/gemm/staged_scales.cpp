#include "kernels/gemm/staged_scales.h"

#include <algorithm>

#include "support/numbers.h"

namespace rocke {

using namespace tile;

namespace {

// Whether the digits count runs of `grain` rows apart from the rows within one.
bool cuts_cleanly(const Layout& held, int grain) {
  return std::ranges::all_of(held.threads() + held.slots(), [&](const Digit& digit) {
    const int end = digit.step * digit.size;
    return digit.step >= grain || end <= grain || (grain % digit.step == 0 && end % grain == 0);
  });
}

// The digits that count those runs. Threads that differ within a run hold copies.
Digits in_runs_of(const Digits& digits, int grain, bool threads) {
  Digits coarse;
  for (const Digit& digit : digits) {
    const int within = digit.step == 0 ? digit.size : std::clamp(grain / digit.step, 1, digit.size);
    if (threads) coarse.push_back({within, 0, 0});
    coarse.push_back({digit.size / within, 0, digit.step * within / grain});
  }
  return coarse;
}

}  // namespace

StagedScales::StagedScales(const Layout& held, int alike, int spans, const Target& target)
    : held_(held), grain_(alike) {
  while (alike % grain_ != 0 || !cuts_cleanly(held, grain_)) --grain_;
  const Layout reader(in_runs_of(held.threads(), grain_, true),
                      in_runs_of(held.slots(), grain_, false) + Digits{{spans, 1, 1}});
  // A load into LDS writes a word for each lane of its wave.
  const int columns = power_of_two_from(spans);
  const int fewest = target.has(Feature::DirectToLds) ? target.wave_size / columns : 4;
  stream_ = {.shape = {std::max(power_of_two_from(reader.shape()[0]), fewest), columns},
             .dtype = DType::F32,
             .form = {0, 1},
             .reader = reader,
             .words = true};
}

Window StagedScales::window(const BlockView& scales, Value first_row, Value k, int span) const {
  Builder& b = *k.builder;
  const Shape used = stream_.reader.value_or(Layout()).shape();
  const bool described = b.target()->has(Feature::BufferLoads);
  const Value memory = described ? b.op(Opcode::Buffer, {scales.table.base, b.integer(INT32_MAX)})
                                 : scales.table.base;
  const auto locate = [=, grain = grain_, &b](const Point& thread, Coord slot) {
    const auto index = [&](int axis) {
      return used[axis] == 1 ? b.integer(0) : min(thread[axis] + slot[axis], used[axis] - 1);
    };
    return Place{memory, scales.offset(first_row + index(0) * grain, k + index(1) * span),
                 described ? Value() : b.integer(1, DType::I1)};
  };
  return {DType::F32, stream_.shape, stream_.form, locate};
}

Tile StagedScales::of_span(const Tile& read, int span) const {
  std::vector<Value> values;
  for (int slot = 0; slot < held_.slot_count(); ++slot)
    values.push_back(
        read.slots(read.layout().slot_at({place(held_.slots(), slot)[0] / grain_, span}), 1));
  return {held_, std::move(values)};
}

}  // namespace rocke
