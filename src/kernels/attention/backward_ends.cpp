// The small kernels before and after the backward pass.
//
// attention_stats takes kStatsRows queries of one head, with eight threads on each row:
//
//              dim
//   row 0    | t0 | t1 | .. | t7 | t0 ..        delta  = sum(out dout)
//   row 1    | t8 | t9 | ..               ->    offset = lift - lse log2(e)
//   ...                                         one flag for the tile: whether any row is coarse
//
// attention_dq takes one tile of the fused pass's sums. Each thread reads them in the order in
// which that pass added them, which is that of its accumulator, and then scales, rounds and stores.
#include <limits>
#include <numbers>

#include "ir/math.h"
#include "kernels/attention/backward.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/statistics.h"
#include "support/error.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"

namespace rocke::attention {

using namespace tile;

// Below this, the roundings of an lse move a weight by less than f16's own does.
constexpr double kCoarseLse = 0x1p11;

// It takes ragged sequences as one, since rows are independent.
ir::KernelDef build_stats(const Spec& spec, const Target& target) {
  using enum Role;
  check_spec(spec, target, {Q, Out, Dout, Lse, Stats});
  if (spec.has(StartsQ) || spec.config.tile[0] != kStatsRows || spec.config.pack)
    fail("this kernel takes dense tiles of {} rows of one head.", kStatsRows);
  Builder b("attention_stats", &target);
  b.definition().block_size = kRowThreads;
  const Arguments a(b, spec);
  const Team team(b, kRowThreads);
  const Layout layout({{8, 1, 8}, {kStatsRows, 0, 1}},
                      {{8, 1, 1}, {(spec.dims[1] + 63) / 64, 1, 64}});
  for_each_job(a, spec.config, Side::Queries, 1, {}, [&](const Job& job) {
    const auto read = [&](Role role) {
      const RowRange rows{role, job.head, job.first_row, job.rows, spec.dims[1]};
      return load(team, window_of(a, job.sequence, rows, team, layout), layout);
    };
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    const Tile out = convert(read(Out), DType::F32);
    const Tile dout = convert(read(Dout), DType::F32);
    const Point own = team.origin(layout);
    const Value token = job.first_row + own[0];
    const Value lse = a[Lse].load({job.sequence.batch, job.head, min(token, job.rows - 1)});
    const auto sum = [&](const Tile& x) { return reduce(team, x, 1, std::plus()).slots(0, 1); };
    const Value delta = sum(out * dout);
    // A row of padding has a large lse, but seldom a gradient. It then adds nothing, like a row
    // that saw nothing, and an offset of -inf makes all its weights zero.
    const Value large = ir::magnitude(lse) > kCoarseLse;
    const Value hidden =
        equal(lse, -kInfinity) | (large & equal(sum(map(dout, ir::magnitude)), 0.0));
    const Value coarse = large & (hidden ^ 1);
    const Units units(spec.dtype());
    const Value offset = fma(select(coarse, 0.0, lse), -std::numbers::log2e, units.lift);
    const auto put = [&](Statistic statistic, Value column, Value value) {
      a[Stats].store(place_of(statistic, job.sequence.batch, job.head, column), value);
    };
    b.when(equal(own[1], 0) & (token < job.rows), [&] {
      put(Statistic::Offset, token, select(hidden, -kInfinity, offset));
      put(Statistic::Delta, token, delta * units.gap);
      put(Statistic::Top, token, b.real(0));
      put(Statistic::Rest, token, b.real(0));
      put(Statistic::Lse, token, select(coarse, lse, 0.0));
    });
    const Value any = any_thread(team, coarse);
    b.when(equal(team.thread(), 0), [&] {
      put(Statistic::Flags, job.tile, any);
      b.when(any, [&] { give_notice(a, Notice::Unsound); });
    });
  });
  return std::move(b).finish();
}

// Scales and rounds the fused pass's sums. The spec is that pass's.
ir::KernelDef build_dq(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Q, Role::Dq, Role::DqSums});
  const Layout layout = dq_product(spec, target).c();
  Builder b("attention_dq", &target);
  b.definition().block_size = layout.thread_count();
  const Arguments a(b, spec);
  const Team team(b, layout.thread_count());
  const RowWriter writer(team, spec);
  const Units units(spec.dtype());
  const Value scale = a.scale * (1 / (units.weight * units.gap));
  for_each_job(a, {.tile = layout.shape()}, Side::Queries, 1, {}, [&](const Job& job) {
    const Value sums = dq_sums(a, team, job.sequence.batch, job.first_tile + job.tile, job.head);
    std::vector<Value> chunks;
    for (int slot = 0; slot < layout.slot_count(); slot += 4) {
      const int offset = slot * team.threads() * bytes(DType::F32);
      const Value sum =
          b.op(Opcode::Load, {sums}, {offset, kChunkBytes}, ir::Type::vector(DType::F32, 4));
      chunks.push_back(convert(sum * splat(scale, 4), spec.dtype()));
    }
    writer.write(a, job.sequence, {Role::Dq, job.head, job.first_row, job.rows, spec.dims[0]},
                 Tile(layout, std::move(chunks)));
  });
  return std::move(b).finish();
}

}  // namespace rocke::attention
