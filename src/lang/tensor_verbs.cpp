// Tensors in global memory. Whatever the index, what is outside reads as zero and is not written.
#include <algorithm>
#include <bit>

#include "kernels/common/access.h"
#include "lang/formulas.h"
#include "lang/operators.h"
#include "lang/planes.h"
#include "lang/staging.h"
#include "lang/verbs.h"
#include "lang/windows.h"
#include "support/error.h"
#include "tile/exchange.h"

namespace rocke::lang {
namespace {

const View& self(const Objects& a) { return *a[0].as<View>(); }

Piece to_piece(Context& context, const View& view, const Object& at, Shape shape, int rank) {
  const Objects origin = to_list(at);
  if (std::ssize(view.axes) != rank || origin.size() != view.axes.size())
    fail(
        "a tile with {} ax{}s at {} coordinates does not fit {}. Index the tensor's other axes "
        "first, as in x[b, h].",
        rank, rank == 1 ? "i" : "e", origin.size(), describe(view));
  return {
      view,
      {to_coordinate(context, rank == 2 ? origin[0] : 0), to_coordinate(context, origin.back())},
      shape};
}

// A window's rows may be gathered: its first coordinate is then a tile of their indices.
Object window(Context& context, const Objects& a) {
  const auto [shape, rank] = to_shape(a[2]);
  const Objects at = to_list(a[1]);
  if (rank != 2 || at.size() != 2 || !at[0].as<Block>())
    return to_piece(context, self(a), a[1], shape, rank);
  Block rows = *at[0].as<Block>();
  if (rows.rank == 1) (rows = transposed(rows)).rank = 2;
  rows.first.reset();
  const Object columns = binary(context, "+", call(context, builtin("arange"), {shape[1]}), at[1]);
  const std::optional<Runs> runs = runs_of(context, self(a), {rows, columns});
  if (!runs || runs->source.piece.shape != shape)
    fail(
        "a window of gathered rows needs {} indices of i32 or i64, and a matrix whose rows are "
        "contiguous.",
        shape[0]);
  return runs->source;
}

bool is_streamed(const Object& cache) {
  if (!cache.is_none() && to_text(cache, "cache") != "stream")
    fail("cache is None, or \"stream\" for data that is used once; not {}.", describe(cache));
  return !cache.is_none();
}

// The piece's elements as tiles of indices.
Objects indices_of(Context& context, const Piece& piece, const Layout& layout) {
  Objects all;
  for (size_t axis = 2 - piece.view.axes.size(); axis < 2; ++axis)
    all.emplace_back(fixed(map(indices(context.team(), layout, static_cast<int>(axis)),
                               [&](Value i) { return piece.origin[axis].value + i; }),
                           2));
  return all;
}

// Each thread finds its own gathered rows, so only the view's place must be common to them.
std::vector<ir::ValueId> place_of(const Source& source) {
  return source.rows.is_none() ? lang::place_of(source.piece) : lang::place_of(source.piece.view);
}

// With its gathered rows in the threads that have them in this layout.
Source with_rows_for(Context& context, Source source, const TiedLayout& layout) {
  if (const auto* rows = source.rows.as<Block>())
    source.rows = fixed(in_layout(context, *rows, layout.collapsed(1)), 2);
  return source;
}

// `layout` is the author's, or None.
Object read_tile(Context& context, Source source, int rank, const Object& layout, bool streamed) {
  const Piece& piece = source.piece;
  const size_t tensor = piece.view.tensor;
  const DType dtype = form_of(context, piece.view).dtype;
  LoopLoad* noted = note_load(context, source, rank == 2 && layout.is_none() && !streamed);
  if (context.producing) return withheld(context, piece.shape, rank, loaded_type(dtype));
  if (const Object staged = noted ? staged_load(context, source) : Object(); !staged.is_none())
    return piece.view.memory.dtype() == dtype
               ? staged
               : pointwise(context, {staged}, [dtype](auto x) { return from_memory(x[0], dtype); });
  ++context.tensors[tensor].tile_accesses;
  if (context.in_windows) context.prefetched.insert(tensor);
  if (context.guard) source.piece = only_if(piece, context.guard);
  const auto make = [&context, source, tensor, dtype, streamed](const TiedLayout& wanted) {
    if (context.is_polled(tensor))
      return read_elements(context, source.piece.view, indices_of(context, source.piece, wanted))
          .as<Block>()
          ->held;
    const tile::Window from =
        window_of(context, with_rows_for(context, source, wanted), wanted, {}, streamed);
    MemoryAccess& access = note_tile(context, AccessKind::Read, source, wanted);
    const Tile tile = map(streamed ? load_once(context.team(), from, wanted)
                                   : tile::load(context.team(), from, wanted),
                          [&](Value x) { return from_memory(x, dtype); });
    for (const Value chunk : tile.chunks()) access.results.push_back(chunk.id);
    return tile;
  };
  Block result = layout.is_none()
                     ? at_site(context,
                               usual_layout(context, piece.shape, piece.view.memory.dtype(),
                                            memory_form(context, source).inner),
                               rank, LayoutPriority::Loaded, make)
                     : fixed(make(to_layout(context, layout, piece.shape)), rank);
  if (source.rows.is_none() && can_read_again(context, tensor)) remember_formula(result, 1, make);
  if (noted) noted->result = result.held;
  context.transfer(AccessKind::Read, result, place_of(source));
  return result;
}

Block gathered_elements(Context& context, const View& view, const Objects& indices) {
  Block result = *read_elements(context, view, indices).as<Block>();
  const std::optional<Objects> formulas = as_formulas(indices);
  if (!formulas || result.make || !can_read_again(context, view.tensor)) return result;
  int cost = 1;
  for (const Object& index : *formulas) cost += index.as<Block>() ? index.as<Block>()->cost : 0;
  remember_formula(result, cost, [&context, view, all = *formulas](const TiedLayout& layout) {
    Objects placed = all;
    for (Object& index : placed)
      if (const auto* block = index.as<Block>())
        index = with_sign(fixed(in_layout(context, *block, layout), 2), block->dtype);
    return read_elements(context, view, placed).as<Block>()->held;
  });
  return result;
}

Object load(Context& context, const Objects& a) {
  if (to_list(a[2]).size() == 3) return load_planes(context, a);
  const auto [shape, rank] = to_shape(a[2]);
  const Piece piece = to_piece(context, self(a), a[1], shape, rank);
  const DType dtype = form_of(context, self(a)).dtype;
  Object result =
      with_sign(read_tile(context, {piece}, rank, a[4], is_streamed(a[5])), loaded_type(dtype));
  const bool fills_with_zero =
      a[3].as<int64_t>()
          ? *a[3].as<int64_t>() == 0
          : a[3].as<double>() && is_float(dtype) && std::bit_cast<int64_t>(*a[3].as<double>()) == 0;
  if (a[3].is_none() || fills_with_zero || context.producing) return result;
  const tile::TensorView matrix = matrix_of(context, piece, {});
  const auto is_in_tensor = [&context, piece, matrix](const Layout& layout) {
    // A run is inside or outside as a whole, so its elements share one test.
    const int inner = matrix.form.inner, run = layout.run_length(inner, matrix.form.width);
    const tile::Point own = context.team().origin(layout);
    std::vector<Value> tests;
    for (int slot = 0; slot < layout.slot_count(); ++slot) {
      tile::Coord at = tile::place(layout.slots(), slot);
      at[inner] -= at[inner] % run;
      const auto along = [&](int axis) {
        return is_inside(piece.origin[axis].value + own[axis] + at[axis], matrix.extents[axis]);
      };
      tests.push_back(along(0) & along(1));
    }
    return Tile(layout, std::move(tests));
  };
  const Block inside{shape, rank, DType::I1, {}, is_in_tensor};
  return choose(context, inside, result, assignable(context, a[3], loaded_type(dtype)));
}

// choose_layouts picks one of the stores that TMA could make.
bool stored_by_tma(Context& context, const Piece& piece, const Block& block) {
  const Tile& tile = block.held;
  const int run = std::min(piece.view.memory.form.width, piece.origin[1].multiple);
  if (!context.specialized || context.stage || !fits_tma(context, piece.view) ||
      kind_of(context, piece.view, 1) != 'u' || !piece.origin[0].natural ||
      !piece.origin[1].natural || run * bytes(tile.dtype()) < tile::kChunkBytes)
    return false;
  context.aligned_stores.push_back({piece.view.tensor, layout_of(block), tile.dtype()});
  const std::optional<TmaStore>& chosen = context.inferences.layouts.tma_store;
  if (!chosen || chosen->tensor != piece.view.tensor || context.inferences.stores_in_order)
    return false;
  const Shape part = chosen->plan.piece;
  if (!chosen->fits({tile.shape()[0], part[1]}, tile.dtype()) || !tile.layout().divides_into(part))
    return false;
  const tile::TensorView matrix = matrix_of(context, piece, {{part[1], part[0]}});
  note_tile(context, AccessKind::Write, {piece}, tile.layout()).timing =
      MemoryAccess::Timing::Detached;
  context.writer->write(matrix, {piece.origin[0].value, piece.origin[1].value}, tile,
                        [](const Tile& part, const tile::Point&) { return part; });
  return true;
}

// `value` is from for_memory, and has the source's shape.
void write_tile(Context& context, const Source& source, const Object& value, const Object& mask,
                bool streamed) {
  if (context.producing) return;
  const Piece& piece = source.piece;
  const Block block = in_registers(context, *value.as<Block>());
  ++context.tensors[piece.view.tensor].tile_accesses;
  context.transfer(AccessKind::Write, block, place_of(source));
  if (context.is_polled(piece.view.tensor)) {
    Objects indices = indices_of(context, piece, block.held.layout());
    if (!mask.is_none()) indices.back() = choose(context, mask, indices.back(), -1);
    return write_elements(context, piece.view, indices, block);
  }
  if (source.rows.is_none() && mask.is_none() && !streamed && stored_by_tma(context, piece, block))
    return;
  const tile::MemoryForm form = memory_form(context, source);
  const auto run_bytes = [&](const Layout& layout) {
    return layout.run_length(form.inner, form.width) * bytes(block.dtype);
  };
  const Layout usual = usual_layout(context, block.shape, block.dtype, form.inner);
  // Stores of under 8 bytes a thread are slower than a trip through LDS, where there is room.
  const bool narrow =
      run_bytes(block.held.layout()) < std::min(8, run_bytes(usual)) &&
      !(context.specialized && context.has_pipeline) &&
      (!context.stage || (context.stage->staging && context.stage->staging->asynchronous &&
                          !context.stage->staging->options.alternate)) &&
      tile::has_room_to_relayout(context.team(), block.held, usual);
  if (block.priority == LayoutPriority::Any)
    prefer(context, block.tie, usual, kCostOfScatteredStore);
  const bool moves = narrow && block.priority == LayoutPriority::Fixed;
  const Tile tile = moves ? converted_to(context, block, usual) : block.held;
  const TiedLayout layout = moves ? TiedLayout(usual) : layout_of(block);
  std::optional<Tile> kept;
  if (const auto* given = mask.as<Block>())
    kept = in_layout(context, *given, narrowed(layout, given->shape));
  const tile::Window to =
      window_of(context, with_rows_for(context, source, layout), layout, {}, streamed);
  note_tile(context, AccessKind::Write, source, tile.layout());
  store_where(context.team(), to, tile, kept, streamed);
}

Object store(Context& context, const Objects& a) {
  const Block& given = to_block(a[2], "what is stored");
  if (given.rank == 3) return store_planes(context, a);
  const Piece piece = to_piece(context, self(a), a[1], given.shape, given.rank);
  Object mask = a[3];
  if (!mask.is_none()) {
    if (dtype_of(mask, "mask") != DType::I1) wrong_kind("mask", "of truth values", mask);
    if (!mask.as<Block>()) mask = filled({1, 1}, 1, to_condition(context, mask));
    for (const int axis : {0, 1})
      if (const int extent = mask.as<Block>()->shape[axis];
          extent != 1 && extent != given.shape[axis])
        fail("the mask is {}, which does not broadcast to {}.", describe(mask), describe(given));
  }
  write_tile(context, {piece}, for_memory(context, self(a), a[2]), mask, is_streamed(a[4]));
  return {};
}

Object each_axis(const View& view, const std::function<Dynamic(size_t)>& get) {
  Objects items;
  for (size_t axis = 0; axis < view.axes.size(); ++axis) items.emplace_back(get(axis));
  return Tuple(std::move(items));
}

void move_corner(View& view, int axis, Value by) {
  Value& corner = view.corner[axis];
  corner = corner ? wide(corner) + wide(by) : by;
}

void narrow(Context& context, View& view, int axis, const Slice& slice) {
  refuse_step(slice);
  if (slice.first.is_none() && slice.end.is_none()) return;
  const Dynamic extent = view.extent(axis);
  const auto bound = [&](const Object& given, const Object& absent) {
    const Object position = given.is_none() ? absent : from_start(context, given, extent);
    const Object clamped =
        binary(context, "min",
               binary(context, "max", to_index(context, position, "a slice's bound"), 0), extent);
    return Dynamic{convert(clamped.as<Dynamic>()->value, DType::I32),
                   clamped.as<Dynamic>()->multiple, true};
  };
  const Dynamic first = bound(slice.first, 0);
  const Dynamic end = bound(slice.end, extent);
  view.memory.base = view.memory.at(axis, first.value).base;
  view.sliced = true;
  // Past the tensor's end the slice is empty, so a constant start needs no clamp.
  const auto* start = slice.first.as<int64_t>();
  if (!slice.first.is_none())
    move_corner(view, view.axes[axis].index,
                start && *start >= 0 ? context.builder.integer(*start, DType::I64) : first.value);
  view.memory.extents[axis] = max(end.value, first.value) - first.value;
  const int multiple = view.axes[axis].multiple = std::min(first.multiple, end.multiple);
  int& width = view.memory.form.width;
  if (kind_of(context, view, axis) == 'u') width = std::min(width, multiple);
}

}  // namespace

const TensorForm& form_of(const Context& context, const View& view) {
  return context.tensors[view.tensor].form;
}

char kind_of(const Context& context, const View& view, size_t axis) {
  return form_of(context, view).axes[view.axes[axis].index];
}

View transposed(View view) {
  std::ranges::reverse(view.axes);
  std::ranges::reverse(view.memory.extents);
  std::ranges::reverse(view.memory.strides);
  return view;
}

Dynamic to_coordinate(Context& context, const Object& given) {
  Dynamic index = to_index(context, given, "a tile's origin");
  // Beyond 32 bits it is outside the tensor in any case.
  if (index.value.type() == DType::I64)
    index.value = convert(min(max(index.value, -tile::kMaxExtent), tile::kMaxExtent), DType::I32);
  return index;
}

bool any_tile(const Objects& objects) {
  return std::ranges::any_of(objects,
                             [](const Object& each) { return each.as<Block>() != nullptr; });
}

Object from_start(Context& context, const Object& index, Dynamic extent) {
  const auto* constant = index.as<int64_t>();
  return constant && *constant < 0 ? binary(context, "+", extent, index) : index;
}

Value is_inside(Value index, Value extent) {
  return index.builder->op(Opcode::CmpUlt, {index, convert(extent, index.type().element)});
}

std::vector<ir::ValueId> point_in(Context& context, const View& view, std::span<const Value> at) {
  View whole = view;
  for (size_t i = 0; i < at.size(); ++i) move_corner(whole, view.axes[i].index, at[i]);
  std::vector<ir::ValueId> point;
  for (int axis = 0; axis < form_of(context, view).rank(); ++axis)
    point.push_back(whole.corner.at(axis).id);
  return point;
}

std::vector<ir::ValueId> place_of(const View& view) {
  std::vector<ir::ValueId> place;
  for (const auto& [axis, start] : view.corner) place.push_back(start.id);
  return place;
}

std::vector<ir::ValueId> place_of(const Piece& piece) {
  std::vector<ir::ValueId> place = place_of(piece.view);
  for (const Dynamic& coordinate : piece.origin) place.push_back(coordinate.value.id);
  return place;
}

Value from_memory(Value stored, DType dtype) {
  if (dtype == DType::U64) return stored;
  return dtype == DType::I1 ? convert(stored, dtype) : unpacked(stored, dtype);
}

Object for_memory(Context& context, const View& view, const Object& value) {
  const DType dtype = form_of(context, view).dtype;
  if (context.in_windows)
    fail("a pipeline calls its function for steps ahead, and more than once, so it cannot write.");
  context.tensors[view.tensor].written = true;
  ++context.effects;
  return converted(context, assignable(context, value, loaded_type(dtype)), storage_type(dtype));
}

MemoryAccess& note_tile(Context& context, AccessKind kind, const Source& source,
                        const Layout& layout) {
  const Piece& piece = source.piece;
  const std::vector<View::Axis>& axes = piece.view.axes;
  MemoryAccess access{kind, piece.view.tensor};
  if (!source.rows.is_none() ||
      (context.in_windows && context.timing == MemoryAccess::Timing::InOrder))
    return context.note(access);
  const std::array origin = {piece.origin[0].value, piece.origin[1].value};
  access.points = {point_in(context, piece.view, std::span(origin).last(axes.size()))};
  access.layout = layout;
  access.tile_axes = {axes.size() == 2 ? axes[0].index : -1, axes.back().index};
  return context.note(std::move(access));
}

Piece only_if(Piece piece, Value condition) {
  piece.view.exists = piece.view.exists ? piece.view.exists & condition : condition;
  return piece;
}

Object view_item(Context& context, const View& view, const Objects& indices) {
  if (indices.size() > view.axes.size())
    fail("{} was given {} indices.", describe(view), indices.size());
  const bool slices = std::ranges::any_of(
      indices, [](const Object& index) { return index.as<Slice>() != nullptr; });
  if (!slices && (indices.size() == view.axes.size() || any_tile(indices))) {
    if (!any_tile(indices)) return read_elements(context, view, indices);
    if (any_has_planes(indices)) return gather_planes(context, view, indices);
    if (const std::optional<Runs> runs = runs_of(context, view, indices)) {
      const Object tile = read_tile(context, runs->source, runs->rank, {}, false);
      return with_sign(runs->transposed ? transposed(*tile.as<Block>()) : tile,
                       loaded_type(form_of(context, view).dtype));
    }
    ++context.tensors[view.tensor].tile_accesses;
    return gathered_elements(context, view, indices);
  }
  View part = view;
  int axis = 0;  // of the part
  for (size_t i = 0; i < indices.size(); ++i) {
    if (const auto* slice = indices[i].as<Slice>()) {
      narrow(context, part, axis++, *slice);
      continue;
    }
    const Dynamic extent = view.extent(i);
    refuse_mask(indices[i]);
    const Value index =
        to_index(context, from_start(context, indices[i], extent), "an index beside a slice").value;
    const Value inside = is_inside(index, extent.value);
    part.exists = part.exists ? part.exists & inside : inside;
    part.memory = part.memory.at(axis, index);
    part.axes.erase(part.axes.begin() + axis);
    move_corner(part, view.axes[i].index, index);
    part.indices[view.axes[i].index] = select(inside, convert(index, DType::I32), extent.value);
  }
  return part;
}

void set_view_item(Context& context, const View& view, const Objects& indices,
                   const Object& value) {
  if (any_has_planes(indices)) return scatter_planes(context, view, indices, value);
  const Object stored = for_memory(context, view, value);
  const auto* tile = stored.as<Block>();
  if (const auto runs = tile && tile->rank <= 2 && any_tile(indices)
                            ? runs_of(context, view, indices)
                            : std::nullopt) {
    const Block rows = runs->transposed ? transposed(*tile) : *tile;
    if (rows.shape == runs->source.piece.shape)
      return write_tile(context, runs->source, rows, {}, false);
  }
  if (any_tile(indices)) ++context.tensors[view.tensor].tile_accesses;
  write_elements(context, view, indices, stored);
}

Verbs tensor_verbs() {
  using A = const Objects&;
  return {
      {"Tensor.shape",
       [](Context&, A a) {
         return each_axis(self(a), [&](size_t axis) { return self(a).extent(axis); });
       }},
      {"Tensor.strides",
       [](Context&, A a) {
         return each_axis(self(a),
                          [&](size_t axis) { return Dynamic{self(a).memory.strides[axis]}; });
       }},
      {"Tensor.dtype", [](Context& c, A a) { return tensor_dtype(form_of(c, self(a)).dtype); }},
      {"Tensor.fits_tma", [](Context& c, A a) { return fits_tma(c, self(a)); }},
      {"Tensor.pointer",
       [](Context& c, A a) {
         c.tensors[self(a).tensor].exposed = true;
         return Dynamic{self(a).memory.base};
       }},
      {"Tensor.T", [](Context&, A a) { return transposed(self(a)); }},
      {"Tensor.window(self, at, shape)", window},
      {"Tensor.load(self, at, shape, fill?, layout?, cache?)", load},
      {"Tensor.store(self, at, tile, mask?, cache?)", store},
  };
}

}  // namespace rocke::lang
