// Single elements of a tensor, and tiles of them by their indices: reads, writes and atomics.
#include <algorithm>

#include "lang/operators.h"
#include "lang/tensors.h"
#include "lang/verbs.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

using ElementWork = std::function<Value(Value pointer, Value inside, std::span<const Value> rest)>;

Objects element_indices(Context& context, const View& view, const Objects& indices) {
  if (indices.size() != view.axes.size())
    fail("{} needs an index for each axis, but has {}.", describe(view), indices.size());
  Objects operands;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const Object& index = indices[axis];
    refuse_mask(index);
    const auto* block = index.as<Block>();
    if (block && !is_integer(block->dtype)) wrong_kind("an index", "of integers", index);
    if (block)
      operands.push_back(block->dtype == DType::I64 ? index
                                                    : converted(context, index, DType::I32));
    else
      operands.emplace_back(
          to_index(context, from_start(context, index, view.extent(axis)), "an index"));
  }
  return operands;
}

// Applies `work` to each element that the indices name.
Object at_elements(Context& context, MemoryAccess access, const View& view, const Objects& indices,
                   const Objects& more, const ElementWork& work) {
  Objects operands = element_indices(context, view, indices);
  operands.insert(operands.end(), more.begin(), more.end());
  for (const Object& operand : operands)
    if (operand.as<Dynamic>() && operand.as<Dynamic>()->value.type().count != 1)
      wrong_kind("an element", "one number", operand);
  access.object = view.tensor;
  MemoryAccess* noted = nullptr;
  const auto apply = [&](std::span<const Value> x) {
    if (!noted) noted = &context.note(access);
    tile::TensorView element = view.memory;
    Value inside = view.exists ? view.exists : context.builder.integer(1, DType::I1);
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      element = element.at(0, x[axis]);
      inside = inside & is_inside(x[axis], view.memory.extents[axis]);
    }
    if (context.guard) inside = inside & context.guard;
    if (!context.in_windows || context.timing != MemoryAccess::Timing::InOrder)
      noted->points.push_back(point_in(context, view, x.first(indices.size())));
    const Value result = work(element.base, inside, x.subspan(indices.size()));
    noted->results.push_back(result.id);
    return result;
  };
  Object result = pointwise(context, operands, apply, true);
  context.transfer(access.kind, result, place_of(view));
  return result;
}

// One thread reads it for all, which could otherwise see different values and part ways.
Value read_for_all(Context& context, DType type, const std::function<Value()>& read) {
  ir::Builder& b = context.builder;
  const int mark = b.lds_mark();
  const Value place = b.allocate_lds(bytes(type), 16, type);
  b.when(equal(context.team().thread(), 0),
         [&] { b.op(Opcode::Store, {place, read()}, {0, bytes(type)}); });
  context.barrier(true);
  const Value value = element_at(place);
  context.barrier(false);
  b.release_lds(mark);
  return value;
}

// With the indices of a tile, all elements of a larger value would go to the same few places.
void check_one_place_each(const Objects& indices, const Object& value, std::string_view verb) {
  const auto* given = value.as<Block>();
  Shape named{1, 1};
  for (const Object& index : indices)
    if (const auto* block = index.as<Block>())
      named = {std::max(named[0], block->shape[0]), std::max(named[1], block->shape[1])};
  if (!given || (given->shape[0] <= named[0] && given->shape[1] <= named[1])) return;
  if (verb.empty())
    fail("{} has more elements than these indices name. Use .store(), or an index for each.",
         describe(value));
  fail(
      "{0} has more elements than this index names, and an index is not a tile's origin. To give "
      "each its own element from `at` on, write {1}({2}, tile). To combine them all in one, reduce "
      "the tile first, or write {1}({3}, tile).",
      describe(value), verb,
      given->rank == 1 ? format("at + arange({})", given->shape[1])
                       : format("(at[0] + arange({})[:, None], at[1] + arange({}))",
                                given->shape[0], given->shape[1]),
      given->rank == 1 ? "full(tile.shape, at)" : "(full(tile.shape, at[0]), at[1])");
}

Verb atomic(const std::string& name, Opcode on_integers, std::optional<Opcode> on_floats) {
  const auto run = [=](Context& context, const Objects& a) -> Object {
    const View& view = *a[0].as<View>();
    const DType dtype = form_of(context, view).dtype;
    const bool integer = dtype == DType::I32 || dtype == DType::I64;
    if (!integer && !(on_floats && (dtype == DType::F32 || dtype == DType::F64)))
      fail<TypeError>("{} works on tensors of int32{}, not of {}.", name,
                      on_floats ? ", int64, float32 and float64" : " and int64", numpy_name(dtype));
    Objects indices = to_list(a[1]);
    Objects more = {for_memory(context, view, a[2])};
    for (const Object& index : indices) refuse_mask(index);
    if (context.program.revision > 1) check_one_place_each(indices, more[0], name);
    const bool tiled = any_tile(indices) || any_tile(more);
    if (tiled && !context.producing) {
      // Threads that hold copies of an element must not all act on it.
      for (const Object& index : indices)
        if (index.as<Block>())
          more[0] = pointwise(context, {more[0], index}, [](auto x) { return x[0]; });
      more[0] = in_registers(context, *more[0].as<Block>());
      more.insert(more.begin(), first_copies(context, *more[0].as<Block>()));
      for (Object& index : indices)
        if (const auto* block = index.as<Block>())
          index = fixed(
              in_layout(context, *block, more[0].as<Block>()->held.layout(), LayoutPriority::Any),
              block->rank);
      ++context.tensors[view.tensor].tile_accesses;
    }
    ir::Builder& b = context.builder;
    const Opcode code = integer ? on_integers : on_floats.value_or(on_integers);
    const Object old =
        at_elements(context, {.kind = AccessKind::Atomic, .atomic = code}, view, indices, more,
                    [&](Value pointer, Value inside, std::span<const Value> x) {
                      if (context.producing) return context.withheld(dtype);
                      Value before = b.zero(dtype);
                      b.branch(x.size() == 2 ? inside & x[0] : inside, {&before}, [&] {
                        before = b.op(code, {pointer, x.back()});
                        if (!tiled) context.scalar_atomics.insert(before.id);
                        if (!tiled) context.own_values.insert(before.id);
                      });
                      return before;
                    });
    return tiled ? Object() : old;
  };
  return {"Tensor." + name + "(self, index, value)", run};
}

}  // namespace

Object read_elements(Context& context, const View& view, const Objects& indices) {
  const DType dtype = form_of(context, view).dtype;
  const DType stored = storage_type(dtype);
  const bool polled = context.is_polled(view.tensor);
  if (context.producing || context.in_windows) context.prefetched.insert(view.tensor);
  MemoryAccess access{AccessKind::Read};
  if (!any_tile(indices) && !context.stage && !context.in_windows)
    access.key = context.next_key("read");
  const bool common = access.key && context.inferences.common_reads.contains(*access.key);
  ir::Builder& b = context.builder;
  const auto read = [&](Value pointer, Value inside) {
    // The waves that copy run ahead of those that write.
    if (context.producing && context.inferences.overwritten.contains(view.tensor))
      return context.withheld(stored);
    Value value = b.zero(stored);
    b.branch(inside, {&value}, [&] {
      value = polled ? bitcast(b.op(Opcode::AtomicLoad, {pointer}, {}, bits_type(stored)), stored)
                     : b.op(Opcode::Load, {pointer}, {0, bytes(dtype)}, stored);
    });
    // What was written before the element that it saw is seen after it.
    if (polled && common) b.op(Opcode::Fence);
    if (polled && !common) context.fence();
    return value;
  };
  return at_elements(
      context, access, view, indices, {}, [&](Value pointer, Value inside, std::span<const Value>) {
        const auto own = [&] { return read(pointer, inside); };
        return from_memory(common ? read_for_all(context, stored, own) : own(), dtype);
      });
}

void write_elements(Context& context, const View& view, const Objects& indices,
                    const Object& stored) {
  if (!any_tile(indices) && stored.as<Block>())
    fail("{} cannot go in one element. Use .store(), or tiles of indices.", describe(stored));
  for (const Object& index : indices) refuse_mask(index);
  if (context.program.revision > 1) check_one_place_each(indices, stored, "");
  const bool polled = context.is_polled(view.tensor);
  // Whoever sees the element sees what the workgroup wrote before it.
  if (polled) context.fence();
  ir::Builder& b = context.builder;
  at_elements(context, {AccessKind::Write}, view, indices, {stored},
              [&](Value pointer, Value inside, std::span<const Value> x) {
                if (context.producing) return x[0];
                b.when(inside, [&] {
                  if (polled)
                    b.op(Opcode::AtomicStore,
                         {pointer, bitcast(x[0], bits_type(x[0].type().element))});
                  else
                    b.op(Opcode::Store, {pointer, x[0]}, {0, bytes(x[0].type().element)});
                });
                return x[0];
              });
}

Verbs atomic_verbs() {
  return {
      atomic("atomic_add", Opcode::AtomicAdd, Opcode::AtomicFadd),
      atomic("atomic_min", Opcode::AtomicSmin, {}),
      atomic("atomic_max", Opcode::AtomicSmax, {}),
      atomic("atomic_exchange", Opcode::AtomicExchange, {}),
  };
}

}  // namespace rocke::lang
