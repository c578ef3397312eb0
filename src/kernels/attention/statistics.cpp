#include "kernels/attention/statistics.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// The first numbers of the last pair are the notices.
constexpr int kNoticePlaces = 4;

Value notice_address(const Arguments& a, Notice notice) {
  Builder& b = *a.batch.builder;
  return a[Role::Stats].pointer(
      {{}, {}, b.integer(kStatisticPairs - 1), b.integer(static_cast<int>(notice))});
}

}  // namespace

Index place_of(Statistic statistic, Value batch, Value head, Value token) {
  const int number = static_cast<int>(statistic);
  const Value pair = number < 2 ? Value() : head.builder->integer(number / 2);
  return {batch, head * 2 + number % 2, pair, token};
}

Value stats_tile(const Arguments& a, const Sequence& sequence, Value query) {
  const Value tile = query / kStatsRows;
  return a[Role::StartsQ] ? tile + sequence.queries.start / kStatsRows + sequence.index + 1 : tile;
}

Units::Units(const Spec& spec)
    : lift(spec.dtype() == DType::F16 ? 14 : 0),
      weight(std::exp2(lift)),
      gap(spec.dtype() == DType::F16 && spec.has(Role::DqSums) ? 0x1p-10 : 1) {}

void set_notice(const Arguments& a, Notice notice, bool given) {
  Builder& b = *a.batch.builder;
  b.op(Opcode::AtomicStore, {notice_address(a, notice), b.integer(given ? 1 : 0)});
}

void clear_notices(const Arguments& a) {
  Builder& b = *a.batch.builder;
  b.when(equal(b.op(Opcode::BlockIdX) | b.op(Opcode::ThreadIdX), 0), [&] {
    for (const Notice notice : {Notice::Unsound, Notice::Normal}) set_notice(a, notice, false);
  });
}

Value needs_redoing(const Arguments& a, const Spec& spec) {
  const auto given = [&](Notice notice) {
    return a.batch.builder->op(Opcode::Load, {notice_address(a, notice)}, {0, 4}, DType::I32) > 0;
  };
  if (spec.dtype() != DType::F16) return given(Notice::Unsound);
  return given(Notice::Unsound) | (given(Notice::Normal) ^ 1);
}

Value flag_address(const Arguments& a, const Job& job, Value tile, Value head) {
  const Value first = job.kv_head * a.group.value;
  return a[Role::Stats].pointer({job.sequence.batch, first * 2,
                                 tile.builder->integer(kStatisticPairs - 1),
                                 tile * a.group.value + (head - first) + kNoticePlaces});
}

Value meets_coarse_row(const Arguments& a, const Job& job, Side side, Value first, Value end) {
  Builder& b = *first.builder;
  const bool group = side == Side::Keys;
  const Value tiles = select(first < end, ir::ceil_div(end, kStatsRows) - first / kStatsRows, 0);
  const Value count = group ? tiles * a.group.value : tiles;
  const Value flags =
      flag_address(a, job, select(first < end, stats_tile(a, job.sequence, first), 0), job.head);
  Value sum = b.real(0);
  const int lanes = b.target()->wave_size;
  const int in_flight = group ? 4 : 1;
  const auto add = [&](Value from) {
    for (int i = 0; i < in_flight; ++i) {
      const Value index = min(from + i * lanes + b.op(Opcode::LaneId), max(count - 1, 0));
      const Value place =
          b.op(Opcode::Zext, {group ? index : index * a.group.value}, {}, DType::I64);
      sum = sum + ir::element_at(ir::advance(flags, place * 4));
    }
  };
  // The first are outside the loop, so that they are in flight with the job's other first loads.
  add(b.integer(0));
  const Value each = b.integer(int64_t{in_flight} * lanes);
  b.loop(each, count, each, {&sum}, add);
  return any_lane((sum > 0.0) & (count > 0));
}

RowTotals::RowTotals(const Team& team, const Layout& scores, Value unit)
    : team_(team),
      unit_(unit),
      top_(Tile::filled(scores.collapsed(1), team.builder().real(-FLT_MAX), 1)),
      sum_(Tile::filled(scores.collapsed(1), team.builder().real(0), 1)),
      reach_(sum_) {}

Carried RowTotals::carried() { return top_.carried() + sum_.carried() + reach_.carried(); }

void RowTotals::add(const Tile& products, const Tile& scores) {
  const auto weight = [&](Value x, Value top) { return ir::exp_ftz((x - top) * unit_); };
  const Tile before = top_;
  top_ = map(before, reduce(team_, scores, 1, maximum), maximum);
  sum_ =
      sum_ * map(before, top_, weight) + reduce(team_, map(scores, top_, weight), 1, std::plus());
  // A key that the row does not see may hold anything.
  const Tile sizes = map(products.rearranged(scores.layout(), 1), scores, [](Value x, Value score) {
    return select(ir::is_not_finite(score) | ir::is_not_finite(x), 0.0, ir::magnitude(x));
  });
  reach_ = map(reach_, reduce(team_, sizes, 1, maximum), maximum);
}

std::array<Tile, 2> RowTotals::finish(const Tile& lse, Value sink, Value scale) const {
  // How far the forward pass, which may sum products in another order, can be from this one.
  constexpr double kRounding = 0x1p-18;
  std::vector<Value> tops, rests;
  for (int slot = 0; slot < lse.layout().slot_count(); ++slot) {
    const Value given = lse.slots(slot, 1);
    const Value top = top_.slots(slot, 1);
    const Value logit = max(top * unit_, -FLT_MAX);
    Value rest = ir::log(sum_.slots(slot, 1));
    if (sink) {
      const Value other = sink - logit;
      const Value high = max(rest, other);
      // Two infinities would have no difference.
      rest = high + ir::log(1.0 + ir::exp(min(min(rest, other) - high, 0.0)));
    }
    // An lse well above that of these keys holds more: a sink that this call was not given.
    const Value stated = given - logit;
    const Value size = max(ir::magnitude(given), reach_.slots(slot, 1) * ir::magnitude(scale));
    rest = select((stated - rest > size * kRounding) | (rest < -FLT_MAX), stated, rest);
    tops.push_back(select(equal(given, 0.0), 0.0, top));
    rests.push_back(select(equal(given, 0.0), 0.0, rest / unit_));
  }
  return {Tile(lse.layout(), std::move(tops)), Tile(lse.layout(), std::move(rests))};
}

}  // namespace rocke::attention
