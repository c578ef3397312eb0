// The small kernels before and after the backward pass.
#include <limits>
#include <numbers>

#include "kernels/attention/backward.h"
#include "kernels/attention/families.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"
#include "support/error.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::attention {

using namespace tile;

// A row with a lower lse saw nothing, or only keys that a huge finite bias was meant to hide. The
// rounding of such an lse alone could make its weights overflow.
constexpr double kHiddenRow = -0x1p22;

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
      const Window from =
          Loaders(a, job.sequence)
              .window({role, job.head, job.first_row, job.rows, spec.dims[1]}, team, layout);
      return load(team, from, layout);
    };
    const Tile out = read(Out);
    const Tile products = map(convert(out, DType::F32), convert(read(Dout), DType::F32),
                              [](Value x, Value y) { return x * y; });
    const Value delta =
        reduce(team, products, 1, [](Value x, Value y) { return x + y; }).chunks()[0];
    const Point own = team.origin(layout);
    const Value token = job.first_row + own[0];
    b.when(equal(own[1], 0) & (token < job.rows), [&] {
      // An offset of -inf makes all the weights of a row zero.
      const Value lse = a[Lse].load({job.sequence.batch, token, job.head});
      const Value offset = select(lse < kHiddenRow, -std::numeric_limits<double>::infinity(),
                                  lse * -std::numbers::log2e);
      a[Stats].store({job.sequence.batch, {}, job.head * 2, token}, offset);
      a[Stats].store({job.sequence.batch, {}, job.head * 2 + 1, token}, delta);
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
  for_each_job(a, {.tile = layout.shape()}, Side::Queries, 1, {}, [&](const Job& job) {
    const Value sums = dq_sums(a, team, job.sequence.batch, job.first_tile + job.tile, job.head);
    std::vector<Value> chunks;
    for (int slot = 0; slot < layout.slot_count(); slot += 4) {
      const int offset = slot * team.threads() * bytes(DType::F32);
      const Value sum =
          b.op(Opcode::Load, {sums}, {offset, kChunkBytes}, ir::Type::vector(DType::F32, 4));
      chunks.push_back(convert(sum * splat(a.scale, 4), spec.dtype()));
    }
    writer.write(Loaders(a, job.sequence),
                 {Role::Dq, job.head, job.first_row, job.rows, spec.dims[0]},
                 Tile(layout, std::move(chunks)));
  });
  return std::move(b).finish();
}

}  // namespace rocke::attention
