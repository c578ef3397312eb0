// The elements of a tensor or a shared buffer that indices name. An index is one integer or a tile
// of them, and tiles broadcast. A thread has a slot for each element, or one slot without tiles.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

class Elements {
 public:
  // `indexed` is a View or a Buffer. `values` and `mask`, which may be None, broadcast with the
  // indices. `verb` is for messages, and is empty for an assignment.
  Elements(Context& context, const Object& indexed, const Objects& indices, const Objects& values,
           const Object& mask = {}, std::string_view verb = {});

  bool is_tile() const { return shaped_.as<Block>() != nullptr; }

  // Of a tile whose elements are neighbours in memory along one of its axes.
  struct Runs {
    int axis;
    int width;  // so many of them are aligned, and all inside or all outside
  };
  std::optional<Runs> runs() const;
  // The tile whose layout the operands would take, if one is in registers.
  const Block* leader() const;
  Shape shape() const { return shaped_.as<Block>()->shape; }
  // The operands take the layout of this tile instead. It has the leader's elements, if there is
  // one.
  void follow(Block held);

  // Computes each thread's operands. All that is below comes after this, and not while producing.
  void distribute();
  const Layout& layout() const { return shaped_.as<Block>()->held.layout(); }
  int slots() const { return static_cast<int>(by_slot_.size()); }
  Value value(int slot, size_t which) const { return by_slot_[slot][extents_.size() + which]; }
  Value pointer(int slot) const;

  // Marks the access, which comes next.
  MemoryAccess& note(MemoryAccess access) const;

  // Calls `work(slot, count)` for the elements that are inside and not masked, in the threads where
  // `active` holds. `count` is `width` or 1. With a `result` type, `work` gives `count` elements,
  // and this gives one for each slot: zero for those that were left out.
  using Work = std::function<Value(int slot, int count)>;
  std::vector<Value> where_inside(const Work& work, std::optional<DType> result = {}, int width = 1,
                                  Value active = {}) const;
  // Reads them all with no branch between the loads. For one that is outside, another is read.
  std::vector<Value> read_clamped(DType stored) const;

  // One value for each slot, as a number or a tile.
  Object result(const std::vector<Value>& values, DType dtype) const;
  // While producing.
  Object withheld_result(DType dtype) const;
  // For check_participation.
  void transfer(AccessKind kind) const;

 private:
  const Block* counting(size_t axis) const;
  int counted_along(size_t axis) const { return counting(axis)->shape[0] > 1 ? 0 : 1; }
  Value pointer_to(std::span<const Value> at, bool counts, int slot) const;
  Value is_wanted(int slot) const;
  Value are_all_wanted() const;
  Value may_access(Value active) const;

  Context& context_;
  Object indexed_;
  const View* view_;
  std::vector<Value> extents_;
  Objects operands_;  // the indices, the values and the mask
  bool masked_;
  Object shaped_;  // a tile of the shape that they broadcast to; in the end, also in their layout
  Object followed_;
  std::vector<std::vector<Value>> by_slot_;
};

// One thread reads it for all, which could otherwise see different values and part ways.
Value read_for_all(Context& context, DType type, const std::function<Value()>& read);

// The value as the buffer holds it.
Object for_buffer(Context& context, const Buffer& buffer, const Object& value);
// buffer[indices], where some are tiles. With a value it is an assignment.
Object buffer_elements(Context& context, const Buffer& buffer, const Objects& indices,
                       const Object* value);

}  // namespace rocke::lang
