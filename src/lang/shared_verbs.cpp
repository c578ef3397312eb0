// The author's own buffers in LDS. The author places the barriers between single elements.
#include "lang/elements.h"
#include "lang/operators.h"
#include "lang/tensors.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "support/lds_array.h"

namespace rocke::lang {
namespace {

Context::SharedBuffer& buffer_of(Context& context, const Object& self) {
  return context.buffers[self.as<Buffer>()->index];
}

// A buffer's layout has the author's type, which may be unsigned.
tile::SharedTile without_sign(tile::SharedTile tile) {
  tile.layout.dtype = signless(tile.layout.dtype);
  return tile;
}

Object allocate(Context& context, const Objects& a) {
  const auto [shape, rank] = to_shape(a[0]);
  const DType dtype = to_dtype(a[1], "dtype");
  if (dtype == DType::I1) fail<TypeError>("a shared buffer cannot hold i1. Use i8.");
  auto layout = tile::SharedLayout::plain(shape, 1, dtype,
                                          a[2].is_none() ? 0 : to_count(a[2], "pad", 0, 256));
  const Key key = context.next_key();
  const bool swizzled = rank == 2 && (a[3].is_none() ? a[2].is_none() : to_flag(a[3], "swizzle"));
  if (const auto inferred = context.inferences.layouts.swizzles.find(key);
      swizzled && inferred != context.inferences.layouts.swizzles.end())
    layout.flips = inferred->second;
  const int used = context.builder.lds_mark() + layout.size_bytes();
  if (!context.producing && used > context.target().lds_bytes)
    fail("with this buffer the kernel needs {} bytes of LDS; {} has {}.", used,
         context.target().name, context.target().lds_bytes);
  const Value base = context.producing
                         ? context.builder.op(Opcode::LdsAddress, {}, {0},
                                              ir::Type::pointer(signless(dtype), ir::Space::Lds))
                         : context.builder.allocate_array(layout.size_bytes(), signless(dtype));
  context.buffers.push_back({key, {base, 0, layout}, swizzled});
  return Buffer{context.buffers.size() - 1, rank};
}

// Notes the access, for barriers and for the swizzle, and gives its origin.
tile::Coord access(Context& context, const Object& self, const Object& at, const TiedLayout& layout,
                   tile::Direction direction) {
  const Objects parts = at.is_none() ? Objects(self.as<Buffer>()->rank, 0) : to_list(at);
  if (std::ssize(parts) != self.as<Buffer>()->rank)
    fail("the buffer has {} axes, but `at` has {}.", self.as<Buffer>()->rank, parts.size());
  const tile::Coord origin = {parts.size() == 2 ? to_count(parts[0], "at", 0, 1 << 16) : 0,
                              to_count(parts.back(), "at", 0, 1 << 16)};
  Context::SharedBuffer& buffer = buffer_of(context, self);
  const tile::SharedAccess planned =
      plan_access(context.target(), layout, 1, signless(buffer.tile.layout.dtype), direction);
  const int run = planned.addresses.run_length(1, planned.width);
  const bool exchanges = planned.op != Opcode::Load && planned.op != Opcode::Store;
  if (origin[1] % run != 0 ||
      (exchanges && buffer.tile.layout.pitch() % (run * bytes(buffer.tile.layout.dtype)) != 0))
    fail(
        "this tile is moved {} elements at a time, so its column and the buffer's padded rows must "
        "be multiples of that.",
        run);
  if (buffer.accesses.size() < 16) buffer.accesses.emplace_back(layout, direction);
  context
      .note({direction == tile::Direction::Store ? AccessKind::Write : AccessKind::Read,
             MemoryAccess::kFirstBuffer + self.as<Buffer>()->index,
             {{context.builder.integer(origin[0]).id, context.builder.integer(origin[1]).id}},
             layout,
             {0, 1}})
      .by_any_thread = exchanges;
  return origin;
}

Object load_shared(Context& context, const Objects& a) {
  const tile::SharedTile from = buffer_of(context, a[0]).tile;
  const auto [shape, rank] =
      a[2].is_none() ? std::pair(from.layout.shape, a[0].as<Buffer>()->rank) : to_shape(a[2]);
  if (context.producing) return withheld(context, shape, rank, from.layout.dtype);
  const auto make = [&](const TiedLayout& layout) {
    return tile::load(context.team(), without_sign(from), layout,
                      access(context, a[0], a[1], layout, tile::Direction::Load));
  };
  Object result = a[3].is_none() ? at_site(context, usual_layout(context, shape, from.layout.dtype),
                                           rank, LayoutPriority::Any, make)
                                 : fixed(make(to_layout(context, a[3], shape)), rank);
  context.transfer(AccessKind::Read, result);
  return with_sign(result, from.layout.dtype);
}

Object store_shared(Context& context, const Objects& a) {
  const tile::SharedTile to = buffer_of(context, a[0]).tile;
  if (to_block(a[1], "what is stored").rank > 2)
    fail("a shared buffer has at most two axes. Reshape {} first.", describe(a[1]));
  const Object value = for_buffer(context, *a[0].as<Buffer>(), a[1]);
  if (context.producing) return {};
  const Block block = in_registers(context, *value.as<Block>());
  context.transfer(AccessKind::Write, block);
  tile::store(context.team(), without_sign(to), block.held,
              access(context, a[0], a[2], layout_of(block), tile::Direction::Store));
  return {};
}

}  // namespace

Object buffer_item(Context& context, const Buffer& buffer, const Objects& indices,
                   const Object* value) {
  if (std::ssize(indices) != buffer.rank)
    fail("the buffer has {} axes, but was given {} indices.", buffer.rank, indices.size());
  if (any_tile(indices)) return buffer_elements(context, buffer, indices, value);
  const tile::SharedTile tile = context.buffers[buffer.index].tile;
  const DType dtype = signless(tile.layout.dtype);
  const auto typed = [&](Value element) { return with_sign(Dynamic{element}, tile.layout.dtype); };
  ir::Builder& b = context.builder;
  Value inside = b.integer(1, DType::I1);
  const auto index = [&](const Object& given, int axis) {
    refuse_mask(given);
    const int extent = tile.layout.shape[axis];
    // One that is past the end may be in a branch that is never taken.
    const bool is_reached = context.run_time_depth == 0 && !context.guard;
    if (given.as<int64_t>() && (*given.as<int64_t>() < extent || is_reached))
      return b.integer(
          (extent + to_count(given, "an index into a shared buffer", -extent, extent - 1)) %
          extent);
    const Value number = to_index(context, given, "an index into a shared buffer").value;
    const Value fits = is_inside(number, b.integer(extent));
    context.shared_bounds.insert(fits.id);
    inside = inside & fits;
    return convert(number, DType::I32);
  };
  const tile::Point at = {index(buffer.rank == 2 ? indices[0] : 0, 0), index(indices.back(), 1)};
  // An index that is out of range goes past the end of LDS, where it can change no other element
  // and the emulator reports it.
  const Value pointer = select(inside, tile.address(at), advance(tile.base, kOffsetOfBadIndex));
  context.note({value ? AccessKind::Write : AccessKind::Read,
                MemoryAccess::kFirstBuffer + buffer.index,
                {{at[0].id, at[1].id}}});
  if (!value) {
    if (context.producing) return typed(context.withheld(dtype));
    const auto load = [&] { return b.op(Opcode::Load, {pointer}, {0, bytes(dtype)}, dtype); };
    if (!context.guard) return typed(load());
    Value element = b.zero(dtype);
    b.branch(context.guard, {&element}, [&] { element = load(); });
    return typed(element);
  }
  const Object stored = for_buffer(context, buffer, *value);
  if (!stored.as<Dynamic>() || stored.as<Dynamic>()->value.type().count != 1)
    wrong_kind("an element", "one number", *value);
  if (!context.producing)
    b.op(Opcode::Store, {pointer, stored.as<Dynamic>()->value}, {0, bytes(dtype)});
  return {};
}

Verbs shared_verbs() {
  return {
      {"shared(shape, dtype, pad?, swizzle?)", allocate},
      {"Shared.load(self, at?, shape?, layout?)", load_shared},
      {"Shared.store(self, tile, at?)", store_shared},
      {"Shared.pointer",
       [](Context& context, const Objects& a) {
         if (buffer_of(context, a[0]).swizzled)
           fail("a swizzled buffer has no plain addresses. Make it with swizzle=False.");
         if (context.specialized)
           fail("a kernel with a specialized pipeline cannot take a buffer's pointer.");
         return Dynamic{buffer_of(context, a[0]).tile.base};
       }},
  };
}

}  // namespace rocke::lang
