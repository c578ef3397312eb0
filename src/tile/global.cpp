#include "tile/global.h"

#include "support/error.h"

namespace rocke::tile {
namespace {

using ir::Type;

Value read(const Place& place, Type type, Opcode code = Opcode::Load) {
  Builder& b = *place.memory.builder;
  if (!place.inside) return b.op(Opcode::BufferLoad, {place.memory, place.offset}, {}, type);
  // LLVM may give each byte that leaves a branch a register, and wait for the load to do so.
  const bool in_words = is_float(type.element) && bits(type.element) == 8 && type.count % 4 == 0 &&
                        b.target()->has(Feature::Amdgpu);
  const Type held = in_words ? Type::vector(DType::I32, type.count / 4) : type;
  Value value = b.zero(held);
  const Value pointer = advance(place.memory, place.offset);
  b.branch(place.inside, {&value},
           [&] { value = b.op(code, {pointer}, {0, type.bits() / 8}, held); });
  return in_words ? bitcast(value, type) : value;
}

void write(const Place& place, Value value, Opcode code = Opcode::Store) {
  Builder& b = *place.memory.builder;
  if (!place.inside) {
    b.op(Opcode::BufferStore, {place.memory, place.offset, value});
    return;
  }
  const Value pointer = advance(place.memory, place.offset);
  b.when(place.inside, [&] { b.op(code, {pointer, value}, {0, value.type().bits() / 8}); });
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

Tile load_by(Opcode code, const Team& team, const Window& from, const Layout& layout) {
  check_shape(from, layout.shape());
  const int width = layout.run_length(from.form.inner, from.form.width);
  const Layout ordered = layout.with_runs_first(from.form.inner, width);
  const Point thread = team.origin(layout);
  std::vector<Value> chunks;
  for (int slot = 0; slot < layout.slot_count(); slot += width)
    chunks.push_back(read(from.locate(thread, place(ordered.slots(), slot)),
                          Type::vector(from.dtype, width), code));
  return Tile(ordered, std::move(chunks)).rearranged(layout, width);
}

}  // namespace

Place only_where(Place place, Value condition) {
  if (place.inside)
    place.inside = place.inside & condition;
  else
    place.offset = select(condition, place.offset, kNowhere);
  return place;
}

Tile load(const Team& team, const Window& from, const Layout& layout) {
  return load_by(Opcode::Load, team, from, layout);
}

Tile load_once(const Team& team, const Window& from, const Layout& layout) {
  return load_by(Opcode::LoadOnce, team, from, layout);
}

void store(const Team& team, const Window& to, const Tile& tile) {
  store_where(team, to, tile, std::nullopt);
}

void store_where(const Team& team, const Window& to, const Tile& tile,
                 const std::optional<Tile>& mask, bool once) {
  check_shape(to, tile.shape());
  if (tile.dtype() != to.dtype)
    fail<TypeError>("a tile of {} cannot be stored in a tensor of {}. Convert it first.",
                    name(tile.dtype()), name(to.dtype));
  const int width = tile.layout().run_length(to.form.inner, to.form.width);
  const Tile ordered = tile.rearranged(tile.layout().with_runs_first(to.form.inner, width), width);
  const Point thread = team.origin(tile.layout());
  const Opcode code = once ? Opcode::StoreOnce : Opcode::Store;
  const std::vector<Value> kept =
      mask ? mask->rearranged(ordered.layout(), 1).chunks() : std::vector<Value>();
  const auto place_of = [&](int slot) {
    return to.locate(thread, place(ordered.layout().slots(), slot));
  };
  for (int slot = 0; slot < tile.layout().slot_count(); slot += width) {
    const Value run = ordered.slots(slot, width);
    if (!mask || width == 1 || mask->shape()[to.form.inner] == 1) {
      write(mask ? only_where(place_of(slot), kept[slot]) : place_of(slot), run, code);
      continue;
    }
    // Only a run that the mask cuts is stored element by element.
    Value all = kept[slot], any = kept[slot];
    for (int i = 1; i < width; ++i) {
      all = all & kept[slot + i];
      any = any | kept[slot + i];
    }
    write(only_where(place_of(slot), all), run, code);
    team.builder().when(any ^ all, [&] {
      for (int i = 0; i < width; ++i)
        write(only_where(place_of(slot + i), kept[slot + i]), slice(run, i), code);
    });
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
