#include "kernels/attention/statistics.h"

#include <cmath>

#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// After the last token of the first head's flags.
Value notice_address(const Arguments& a, Notice notice) {
  const Value zero = a.batch.builder->integer(0);
  return a[Role::Stats].pointer(
      place_of(Statistic::Flags, zero, zero, a.length_q + static_cast<int>(notice)));
}

}  // namespace

Index place_of(Statistic statistic, Value batch, Value head, Value token) {
  const int number = static_cast<int>(statistic);
  const Value pair = number < 2 ? Value() : head.builder->integer(number / 2);
  return {batch, head * 2 + number % 2, pair, token};
}

Units::Units(DType dtype)
    : lift(dtype == DType::F16 ? 14 : 0),
      weight(std::exp2(lift)),
      gap(dtype == DType::F16 ? 0x1p-10 : 1) {}

void give_notice(const Arguments& a, Notice notice) {
  Builder& b = *a.batch.builder;
  b.op(Opcode::AtomicStore, {notice_address(a, notice), b.integer(1)});
}

Value needs_redoing(const Arguments& a, DType dtype) {
  const auto given = [&](Notice notice) {
    return a.batch.builder->op(Opcode::Load, {notice_address(a, notice)}, {0, 4}, DType::I32) > 0;
  };
  const Value unsound = given(Notice::Unsound);
  return dtype == DType::F16 ? unsound | (given(Notice::Normal) ^ 1) : unsound;
}

Value has_coarse_row(const Arguments& a, const Job& job, Value last, int height) {
  const Value start = job.sequence.queries.start;
  Value sum = last.builder->real(0);
  // Only a ragged sequence's tiles can straddle those of the stats kernel.
  const int tiles = ceil_div(height, kStatsRows) + (a[Role::StartsQ] || height % kStatsRows != 0);
  for (int i = 0; i < tiles; ++i) {
    const Value token = start + min(job.first_row + i * kStatsRows, last);
    sum = sum + a[Role::Stats].load(
                    place_of(Statistic::Flags, job.sequence.batch, job.head, token / kStatsRows));
  }
  return sum > 0.0;
}

Value meets_coarse_row(const Arguments& a, const Job& job, Value first, Value end) {
  Builder& b = *first.builder;
  const Value start = job.sequence.queries.start;
  const Value lowest = (start + first) / kStatsRows;
  const Value tiles = select(first < end, ir::ceil_div(start + end, kStatsRows) - lowest, 0);
  const Value count = tiles * a.group.value;
  Value sum = b.real(0);
  const int lanes = b.target()->wave_size;
  constexpr int kInFlight = 4;
  b.loop(b.integer(0), count, b.integer(kInFlight * lanes), {&sum}, [&](Value from) {
    for (int i = 0; i < kInFlight; ++i) {
      const Value index = min(from + i * lanes + b.op(Opcode::LaneId), count - 1);
      sum = sum + a[Role::Stats].load(place_of(Statistic::Flags, job.sequence.batch,
                                               job.head + a.group.divide(index)[1],
                                               lowest + a.group.quotient(index)));
    }
  });
  return any_lane(sum > 0.0);
}

}  // namespace rocke::attention
