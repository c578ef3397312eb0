#include "lang/elements.h"

#include <algorithm>

#include "lang/operators.h"
#include "lang/tensors.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

// A tile of the shape that the operands broadcast to, which costs nothing. Without tiles, None.
Object shaped_like(Context& context, const Objects& operands) {
  const Lengths lengths = broadcast_lengths(operands);
  if (lengths.empty()) return {};
  const auto [shape, rank] = as_matrix(lengths);
  return filled(shape, rank, context.builder.integer(0));
}

// With the indices of a tile, all elements of a larger value would go to the same few places.
void check_one_place_each(const Object& named, const Object& all, const Object& value,
                          std::string_view verb) {
  const auto* given = value.as<Block>();
  const Shape places = named.is_none() ? Shape{1, 1} : named.as<Block>()->shape;
  if (!given || all.as<Block>()->shape == places) return;
  if (verb.empty() || given->rank > 2)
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

Object element_index(Context& context, const Object& index, Dynamic extent) {
  refuse_mask(index);
  const auto* block = index.as<Block>();
  if (!block) return to_index(context, from_start(context, index, extent), "an index");
  if (!is_integer(block->dtype)) wrong_kind("an index", "of integers", index);
  return converted(context, index, bits(block->dtype) == 64 ? DType::I64 : DType::I32);
}

Value both_hold(Value a, Value b) { return a && b ? a & b : a ? a : b; }

Value zero_extended(Value index) {
  return index.type() == DType::I64 ? index
                                    : index.builder->op(Opcode::Zext, {index}, {}, DType::I64);
}

}  // namespace

Elements::Elements(Context& context, const Object& indexed, const Objects& indices,
                   const Objects& values, const Object& mask, std::string_view verb)
    : context_(context), indexed_(indexed), view_(indexed_.as<View>()), masked_(!mask.is_none()) {
  std::vector<Dynamic> extents;
  for (size_t axis = 0; view_ && axis < view_->axes.size(); ++axis)
    extents.push_back(view_->extent(axis));
  if (const auto* buffer = indexed.as<Buffer>())
    for (int axis = 2 - buffer->rank; axis < 2; ++axis)
      extents.push_back(
          {context.builder.integer(context.buffers[buffer->index].tile.layout.shape[axis])});
  if (indices.size() != extents.size())
    fail("{} needs an index for each axis, but has {}.", describe(indexed), indices.size());
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    operands_.push_back(element_index(context, indices[axis], extents[axis]));
    extents_.push_back(extents[axis].value);
  }
  const Object named = shaped_like(context, operands_);
  Objects more = values;
  if (masked_) more.push_back(converted(context, mask, DType::I1));
  for (const Object& each : more) {
    if (each.as<Dynamic>() && each.as<Dynamic>()->value.type().count != 1)
      wrong_kind("an element", "one number", each);
    if (context.program.revision > 1)
      check_one_place_each(named, shaped_like(context, {named, each}), each, verb);
    operands_.push_back(each);
  }
  shaped_ = more.empty() ? named : shaped_like(context, operands_);
}

// The index, if it is a row or column that counts up by one.
const Block* Elements::counting(size_t axis) const {
  const auto* index = operands_[axis].as<Block>();
  return index && index->first && shaped_.as<Block>()->rank <= 2 ? index : nullptr;
}

std::optional<Elements::Runs> Elements::runs() const {
  for (size_t axis = 0; axis < extents_.size(); ++axis) {
    const bool unit = view_ ? form_of(context_, *view_).axes[view_->axes[axis].index] == 'u'
                            : axis + 1 == extents_.size();
    if (!unit || !counting(axis)) continue;
    const int along = counted_along(axis);
    for (size_t other = 0; other < extents_.size(); ++other)
      if (const auto* index = operands_[other].as<Block>();
          other != axis && index && index->shape[along] > 1)
        return std::nullopt;
    if (counting(axis)->shape[along] == 1) return std::nullopt;
    const int multiple = counting(axis)->first.value_or(Dynamic()).multiple;
    if (view_) return Runs{along, std::min(multiple, view_->memory.form.width)};
    const tile::SharedLayout& lds = context_.buffers[indexed_.as<Buffer>()->index].tile.layout;
    return Runs{along, std::min({multiple, multiple_of(lds.shape[1]),
                                 multiple_of(lds.pitch() / bytes(lds.dtype))})};
  }
  return std::nullopt;
}

const Block* Elements::leader() const {
  const Block* best = nullptr;
  for (const Object& operand : operands_)
    if (const auto* block = operand.as<Block>(); block && !block->make && block->shape == shape() &&
                                                 (!best || block->priority > best->priority))
      best = block;
  return best;
}

void Elements::follow(Block held) {
  held.rank = shaped_.as<Block>()->rank;
  followed_ = std::move(held);
  if (const Block* before = leader())
    for (Object& operand : operands_)
      if (operand.as<Block>() == before) {
        Block moved = *followed_.as<Block>();
        moved.first = before->first;
        operand = moved;
        break;
      }
}

void Elements::distribute() {
  Objects operands = operands_;
  const bool follows = !followed_.is_none();
  if (follows) operands.insert(operands.begin(), followed_);
  const auto collect = [&](std::span<const Value> x) {
    by_slot_.emplace_back(x.begin() + (follows ? 1 : 0), x.end());
    return context_.builder.integer(0);
  };
  const Object spread = pointwise(context_, operands, collect, true);
  if (is_tile()) shaped_ = spread;
}

// With `counts`, an index that counts is that of slot 0 plus a constant, so slots share registers.
Value Elements::pointer_to(std::span<const Value> at, bool counts, int slot) const {
  ir::Builder& b = context_.builder;
  if (!view_)
    return context_.buffers[indexed_.as<Buffer>()->index].tile.address(
        {at.size() == 2 ? convert(at[0], DType::I32) : b.integer(0),
         convert(at.back(), DType::I32)});
  const TensorForm& form = form_of(context_, *view_);
  const auto kind = [&](size_t axis) { return form.axes[view_->axes[axis].index]; };
  const auto step = [&](size_t axis) {
    const Value whole = view_->memory.strides[axis] * bytes(form.dtype);
    // A product of two words is one instruction.
    return kind(axis) == 'n' && is_tile() ? zero_extended(convert(whole, DType::I32)) : whole;
  };
  Value pointer = view_->memory.base;
  for (size_t axis = 0; axis < at.size(); ++axis)
    if (counts && counting(axis))
      pointer = advance(pointer, convert(by_slot_[0][axis], DType::I64) * step(axis));
  for (size_t axis = 0; axis < at.size(); ++axis)
    if (!counts || !counting(axis))
      pointer = advance(pointer, zero_extended(at[axis]) * step(axis));
  for (const bool unit : {false, true})
    for (size_t axis = 0; counts && axis < at.size(); ++axis)
      if (counting(axis) && counting(axis)->shape != Shape{1, 1} && (kind(axis) == 'u') == unit)
        pointer =
            advance(pointer, step(axis) * tile::place(layout().slots(), slot)[counted_along(axis)]);
  return pointer;
}

Value Elements::pointer(int slot) const {
  return pointer_to(std::span(by_slot_[slot]).first(extents_.size()), true, slot);
}

MemoryAccess& Elements::note(MemoryAccess access) const {
  access.object = view_ ? view_->tensor : MemoryAccess::kFirstBuffer + indexed_.as<Buffer>()->index;
  access.of_tile = is_tile();
  MemoryAccess& noted = context_.note(std::move(access));
  if (context_.in_windows && context_.timing == MemoryAccess::Timing::InOrder) return noted;
  for (const std::vector<Value>& slot : by_slot_) {
    const std::span at = std::span(slot).first(extents_.size());
    noted.points.push_back(
        view_ ? point_in(context_, *view_, at)
              : std::vector{at.size() == 2 ? at[0].id : context_.builder.integer(0).id,
                            at.back().id});
  }
  return noted;
}

Value Elements::is_wanted(int slot) const {
  Value wanted = masked_ ? by_slot_[slot].back() : Value();
  for (size_t axis = 0; axis < extents_.size(); ++axis)
    wanted = both_hold(wanted, is_inside(by_slot_[slot][axis], extents_[axis]));
  return wanted;
}

// It shares no test with is_wanted, since those would all stay in registers.
Value Elements::are_all_wanted() const {
  Value all;
  for (size_t axis = 0; axis < extents_.size(); ++axis) {
    Value most = by_slot_[0][axis];
    for (int slot = counting(axis) ? slots() - 1 : 1; slot < slots(); ++slot)
      most = context_.builder.op(Opcode::Umax, {most, by_slot_[slot][axis]});
    all = both_hold(all, is_inside(most, extents_[axis]));
  }
  for (int slot = 0; masked_ && slot < slots(); ++slot) all = both_hold(all, by_slot_[slot].back());
  return all;
}

Value Elements::may_access(Value active) const {
  return both_hold(both_hold(active, context_.guard), view_ ? view_->exists : Value());
}

std::vector<Value> Elements::where_inside(const Work& work, std::optional<DType> result, int width,
                                          Value active) const {
  ir::Builder& b = context_.builder;
  std::vector<Value> values(result ? slots() : 0, result ? b.zero(*result) : Value());
  const auto act = [&](int slot, int count) {
    const Value given = work(slot, count);
    for (int i = 0; result && i < count; ++i) values[slot + i] = ir::slice(given, i);
  };
  const auto is_repeat = [&](int slot) {
    return is_tile() && layout().slot_at(tile::place(layout().slots(), slot)) != slot;
  };
  const auto* mask = masked_ ? operands_.back().as<Block>() : nullptr;
  const int together =
      width > 1 && mask && mask->shape[runs().value_or(Runs()).axis] > 1 ? 1 : width;
  active = may_access(active);
  const auto one_by_one = [&] {
    for (int slot = 0; slot < slots(); slot += together) {
      if (is_repeat(slot)) continue;
      ir::Carried own;
      for (int i = 0; result && i < together; ++i) own.emplace_back(&values[slot + i]);
      const Value wanted = both_hold(active, is_wanted(slot));
      b.branch(wanted ? wanted : b.integer(1, DType::I1), own, [&] { act(slot, together); });
    }
  };
  if (together == width && slots() <= 2 * width) {
    one_by_one();
    return values;
  }
  // Only threads at a tensor's edge test each element.
  const auto all_at_once = [&] {
    for (int slot = 0; slot < slots(); slot += width)
      if (!is_repeat(slot)) act(slot, width);
  };
  const Value outer = std::exchange(active, {});
  const auto either = [&] { b.branch(are_all_wanted(), {&values}, all_at_once, one_by_one); };
  outer ? b.branch(outer, {&values}, either) : either();
  return values;
}

std::vector<Value> Elements::read_clamped(DType stored) const {
  ir::Builder& b = context_.builder;
  Value any = may_access({});
  for (const Value extent : extents_) any = both_hold(any, extent > 0);
  const Value zero = b.zero(stored);
  std::vector<Value> values(slots(), zero);
  b.branch(any, {&values}, [&] {
    for (int slot = 0; slot < slots(); ++slot) {
      std::vector<Value> at;
      for (size_t axis = 0; axis < extents_.size(); ++axis) {
        const Value index = by_slot_[slot][axis];
        at.push_back(
            b.op(Opcode::Umin, {index, convert(extents_[axis] - 1, index.type().element)}));
      }
      values[slot] = b.op(Opcode::Load, {pointer_to(at, false, slot)}, {0, bytes(stored)}, stored);
    }
  });
  for (int slot = 0; slot < slots(); ++slot)
    values[slot] = select(is_wanted(slot), values[slot], zero);
  return values;
}

Object Elements::result(const std::vector<Value>& values, DType dtype) const {
  if (!is_tile()) return with_sign(Dynamic{values[0]}, dtype);
  Block block = *shaped_.as<Block>();
  block.held = {layout(), values};
  block.dtype = dtype;
  return block;
}

Object Elements::withheld_result(DType dtype) const {
  if (!is_tile()) return with_sign(Dynamic{context_.withheld(signless(dtype))}, dtype);
  return withheld(context_, shape(), shaped_.as<Block>()->rank, dtype);
}

void Elements::transfer(AccessKind kind) const {
  context_.transfer(kind, shaped_, view_ ? place_of(*view_) : std::vector<ir::ValueId>());
}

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

Object read_elements(Context& context, const View& view, const Objects& indices) {
  Elements elements(context, view, indices, {});
  const DType dtype = form_of(context, view).dtype;
  const DType stored = storage_type(dtype);
  const bool polled = context.is_polled(view.tensor);
  // An element that is read in place of one outside could race with a write.
  const bool clamps = elements.is_tile() && !polled && !context.is_written(view.tensor) &&
                      !context.tensors[view.tensor].exposed &&
                      !context.inferences.overwritten.contains(view.tensor);
  if (context.producing || context.in_windows || clamps) context.prefetched.insert(view.tensor);
  // The waves that copy run ahead of those that write.
  if (context.producing &&
      (elements.is_tile() || context.inferences.overwritten.contains(view.tensor)))
    return elements.withheld_result(loaded_type(dtype));
  MemoryAccess access{AccessKind::Read};
  if (!elements.is_tile() && !context.stage && !context.in_windows)
    access.key = context.next_key("read");
  const bool common = access.key && context.inferences.common_reads.contains(*access.key);
  elements.distribute();
  MemoryAccess& noted = elements.note(access);
  ir::Builder& b = context.builder;
  const auto load = [&](int slot, int) {
    const Value pointer = elements.pointer(slot);
    return polled ? bitcast(b.op(Opcode::AtomicLoad, {pointer}, {}, bits_type(stored)), stored)
                  : b.op(Opcode::Load, {pointer}, {0, bytes(dtype)}, stored);
  };
  // What was written before a polled element is seen after it.
  const auto load_and_fence = [&] {
    const Value value = elements.where_inside(load, stored)[0];
    b.op(Opcode::Fence);
    return value;
  };
  std::vector<Value> values = common   ? std::vector{read_for_all(context, stored, load_and_fence)}
                              : clamps ? elements.read_clamped(stored)
                                       : elements.where_inside(load, stored);
  if (polled && !common) context.fence();
  for (Value& value : values) noted.results.push_back((value = from_memory(value, dtype)).id);
  elements.transfer(AccessKind::Read);
  return elements.result(values, loaded_type(dtype));
}

namespace {

void assign_elements(Context& context, const Object& indexed, const Objects& indices,
                     const Object& stored, bool polled) {
  if (!any_tile(indices) && stored.as<Block>())
    fail("{} cannot go in one element. Use .store(), or tiles of indices.", describe(stored));
  Elements elements(context, indexed, indices, {stored});
  if (context.producing) return;
  // Whoever sees the element sees what the workgroup wrote before it.
  if (polled) context.fence();
  elements.distribute();
  elements.note({AccessKind::Write});
  ir::Builder& b = context.builder;
  elements.where_inside([&](int slot, int) {
    const Value pointer = elements.pointer(slot), value = elements.value(slot, 0);
    const DType dtype = value.type().element;
    return polled ? b.op(Opcode::AtomicStore, {pointer, bitcast(value, bits_type(dtype))})
                  : b.op(Opcode::Store, {pointer, value}, {0, bytes(dtype)});
  });
  elements.transfer(AccessKind::Write);
}

}  // namespace

void write_elements(Context& context, const View& view, const Objects& indices,
                    const Object& stored) {
  assign_elements(context, view, indices, stored, context.is_polled(view.tensor));
}

Object for_buffer(Context& context, const Buffer& buffer, const Object& value) {
  ++context.effects;
  return assignable(context, value, context.buffers[buffer.index].tile.layout.dtype);
}

Object buffer_elements(Context& context, const Buffer& buffer, const Objects& indices,
                       const Object* value) {
  if (value) {
    assign_elements(context, buffer, indices, for_buffer(context, buffer, *value), false);
    return {};
  }
  Elements elements(context, buffer, indices, {});
  const DType dtype = context.buffers[buffer.index].tile.layout.dtype;
  if (context.producing) return elements.withheld_result(dtype);
  elements.distribute();
  // It may read other elements than it names.
  elements.note({AccessKind::Read}).points.clear();
  elements.transfer(AccessKind::Read);
  return elements.result(elements.read_clamped(signless(dtype)), dtype);
}

}  // namespace rocke::lang
