// The grid, the waves, and a thread's place in them.
#include <utility>

#include "lang/operators.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "tile/tile_order.h"

namespace rocke::lang {
namespace {

constexpr std::array kBlockIds = {Opcode::BlockIdX, Opcode::BlockIdY, Opcode::BlockIdZ};

Dynamic natural(Value value) { return {value, 1, true}; }

Value own_thread(Context& context) {
  context.target();
  if (context.producing) return context.withheld(DType::I32);
  const Value thread = context.builder.op(Opcode::ThreadIdX);
  context.own_values.insert(thread.id);
  return thread;
}

void set_grid(Context& context, std::vector<Value> extents) {
  context.target();
  if (context.producing) return;
  if (!context.grid.empty() || context.run_time_depth > 0)
    fail(
        "a kernel states its grid once, with grid() or tiles(), outside any run-time loop or "
        "branch.");
  context.grid = std::move(extents);
}

Object grid(Context& context, const Objects& a) {
  std::vector<Value> extents;
  Objects ids;
  for (size_t axis = 0; axis < 3 && !a[axis].is_none(); ++axis) {
    extents.push_back(to_index(context, a[axis], "the grid's extent").value);
    ids.emplace_back(natural(context.builder.op(kBlockIds.at(axis))));
  }
  set_grid(context, std::move(extents));
  return ids.size() == 1 ? ids[0] : Tuple(std::move(ids));
}

Object tiles(Context& context, const Objects& a) {
  const auto [shape, rank] = to_shape(a[1]);
  const Objects extents = to_list(a[0]);
  if (std::ssize(extents) != rank)
    fail("a shape with {} axes cannot be cut into tiles with {}.", extents.size(), rank);
  const auto count = [&](const Object& extent, int side) {
    return ir::ceil_div(max(convert(to_index(context, extent, "an extent").value, DType::I32), 0),
                        side);
  };
  const tile::Point counts = {count(rank == 2 ? extents[0] : 1, shape[0]),
                              count(extents.back(), shape[1])};
  const tile::TileOrder order{a[2].is_none() ? 8 : to_count(a[2], "band", 1, 64),
                              rank == 2 ? context.target().dies : 1};
  const bool persistent = to_flag(a[3], "persistent");
  const Value total = counts[0] * counts[1];
  set_grid(context, {total});
  context.persistent = persistent;
  const auto run = [&context, shape = shape, rank = rank, counts, order, persistent, total](
                       const ir::Carried& carried, const Iteration::Body& body) {
    const auto take = [&](Value index) {
      const tile::Point at = rank == 1
                                 ? tile::Point{index, index}
                                 : tile_at(undo_round_robin(index, total, order), counts, order);
      if (persistent && rank == 2) context.tile_places[index.id] = {at[0].id, at[1].id};
      const auto origin = [&](int axis) {
        return Dynamic{at[axis] * shape[axis], multiple_of(shape[axis]), true};
      };
      body(rank == 1 ? Object(origin(1)) : Tuple({origin(0), origin(1)}));
    };
    ir::Builder& b = context.builder;
    if (!persistent) return take(b.op(Opcode::BlockIdX));
    b.loop(b.op(Opcode::BlockIdX), total, b.op(Opcode::GridDimX), context.with_ring(carried), take);
  };
  return Iteration{run, persistent};
}

Object waves(Context& context, const Objects& a) {
  const int most = kMaxBlockSize / context.target().wave_size;
  const Shape given = {to_count(a[0], "the number of waves", 1, most),
                       a[1].is_none() ? 0 : to_count(a[1], "the columns of waves", 1, most)};
  if (given[0] * given[1] > most)
    fail("a workgroup has at most {} waves on {}, not {}.", most, context.target().name,
         given[0] * given[1]);
  const int min_waves = a[2].is_none() ? 0 : to_count(a[2], "occupancy", 1, 8);
  if (context.producing) return {};
  if (std::exchange(context.waves_met, true) || context.run_time_depth > 0)
    fail("a kernel calls waves() once, outside any run-time loop or branch.");
  // The survey chooses an occupancy that the author leaves open.
  const bool chosen = min_waves == 0 && context.inferences.effort != Effort::Survey;
  if (given == context.inferences.waves && (chosen || min_waves == context.inferences.min_waves))
    return {};
  context.inferences = {
      .waves = given, .min_waves = min_waves, .effort = context.inferences.effort};
  throw Restart();
}

Object stages(Context& context, const Objects& a) {
  const int count = to_count(a[0], "the number of stages", 0, 32);
  if (context.producing) return {};
  if (std::exchange(context.stages_met, true) || context.run_time_depth > 0)
    fail("a kernel calls stages() once, outside any run-time loop or branch.");
  context.inferences.stages = count;
  return {};
}

}  // namespace

Verbs launch_verbs() {
  using A = const Objects&;
  return {
      {"grid(x, y?, z?)", grid},
      {"tiles(shape, tile, band?, persistent?)", tiles},
      {"waves(rows, columns?, occupancy?)", waves},
      {"stages(n)", stages},
      {"thread_id()", [](Context& c, A) { return natural(own_thread(c)); }},
      {"lane_id()", [](Context& c, A) { return natural(own_thread(c) % c.target().wave_size); }},
      {"wave_id()",
       [](Context& c, A) {
         c.target();
         return natural(c.producing ? c.withheld(DType::I32) : c.wave());
       }},
      {"thread_count()", [](Context& c, A) { return c.team().threads(); }},
      {"sync()",
       [](Context& c, A) {
         c.by_hand.emplace(*c.frame->file, c.node->line);
         c.barrier(true);
         return Object();
       }},
  };
}

}  // namespace rocke::lang
