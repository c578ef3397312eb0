#include "tile/global.h"

#include "support/error.h"

namespace rocke::tile {
namespace {

using ir::Type;

Value read(const Place& place, Type type) {
  Builder& b = *place.memory.builder;
  if (!place.inside) return b.op(Opcode::BufferLoad, {place.memory, place.offset}, {}, type);
  Value value = b.zero(type);
  const Value pointer = advance(place.memory, place.offset);
  b.branch(place.inside, {&value},
           [&] { value = b.op(Opcode::Load, {pointer}, {0, type.bits() / 8}, type); });
  return value;
}

void write(const Place& place, Value value) {
  Builder& b = *place.memory.builder;
  if (!place.inside) {
    b.op(Opcode::BufferStore, {place.memory, place.offset, value});
    return;
  }
  const Value pointer = advance(place.memory, place.offset);
  b.when(place.inside,
         [&] { b.op(Opcode::Store, {pointer, value}, {0, value.type().bits() / 8}); });
}

void check_shape(const Window& window, Shape shape) {
  if (window.shape != shape)
    fail("a {}x{} tile does not match a {}x{} window.", shape[0], shape[1], window.shape[0],
         window.shape[1]);
}

void for_each_element(const Team& team, Value first, const Window& window,
                      const std::function<void(const Point&)>& body) {
  Builder& b = team.builder();
  const int inner = window.form.inner;
  b.loop(first, b.integer(int64_t{window.shape[0]} * window.shape[1]), b.integer(team.threads()),
         {}, [&](Value index) {
           Point at;
           at[inner] = index % window.shape[inner];
           at[1 - inner] = index / window.shape[inner];
           body(at);
         });
}

}  // namespace

Tile load(const Team& team, const Window& from, const Layout& layout) {
  check_shape(from, layout.shape());
  const int width = layout.run_length(from.form.inner, from.form.width);
  const Layout ordered = layout.with_runs_first(from.form.inner, width);
  const Point thread = team.origin(layout);
  std::vector<Value> chunks;
  for (int slot = 0; slot < layout.slot_count(); slot += width)
    chunks.push_back(
        read(from.locate(thread, place(ordered.slots(), slot)), Type::vector(from.dtype, width)));
  return Tile(ordered, std::move(chunks)).rearranged(layout, width);
}

void store(const Team& team, const Window& to, const Tile& tile) {
  check_shape(to, tile.shape());
  if (tile.dtype() != to.dtype)
    fail<TypeError>("a tile of {} cannot be stored in a tensor of {}. Convert it first.",
                    name(tile.dtype()), name(to.dtype));
  const int width = tile.layout().run_length(to.form.inner, to.form.width);
  const Tile ordered = tile.rearranged(tile.layout().with_runs_first(to.form.inner, width), width);
  const Point thread = team.origin(tile.layout());
  int slot = 0;
  for (const Value chunk : ordered.chunks()) {
    write(to.locate(thread, place(ordered.layout().slots(), slot)), chunk);
    slot += width;
  }
}

void copy_elements(const Team& team, const Window& from, const SharedTile& to) {
  check_shape(from, to.layout.shape);
  // A pipeline's producers are the last threads of the workgroup.
  const bool whole = team.threads() == team.builder().definition().block_size;
  for_each_element(
      team, whole ? team.thread() : team.thread() % team.threads(), from, [&](const Point& at) {
        const Value value = read(from.locate(at, {}), from.dtype);
        team.builder().op(Opcode::Store, {to.address(at), value}, {0, bytes(from.dtype)});
      });
}

void copy_elements(const Team& team, const SharedTile& from, const Window& to) {
  check_shape(to, from.layout.shape);
  for_each_element(team, team.thread(), to, [&](const Point& at) {
    const Value value =
        team.builder().op(Opcode::Load, {from.address(at)}, {0, bytes(to.dtype)}, to.dtype);
    write(to.locate(at, {}), value);
  });
}

}  // namespace rocke::tile
