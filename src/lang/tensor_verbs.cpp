// Tensors in global memory. Whatever the index, what is outside reads as zero and is not written.
#include <algorithm>

#include "lang/operators.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"

namespace rocke::lang {
namespace {

const View& self(const Objects& a) { return *a[0].as<View>(); }
const TensorForm& form_of(const Context& context, const View& view) {
  return context.tensors[view.tensor].form;
}
char kind_of(const Context& context, const View& view, size_t axis) {
  return form_of(context, view).axes[view.axes[axis].index];
}

Value wide(Value index) { return convert(index, DType::I64); }

Value is_inside(Value index, Value extent) {
  return index.builder->op(Opcode::CmpUlt, {index, convert(extent, index.type().element)});
}

Value moved(Value base, Value index, Value stride) {
  return advance(base, wide(index) * stride * bytes(base.type().element));
}

Value from_memory(Value stored, DType dtype) {
  if (dtype == DType::I1 || loaded_type(dtype) == dtype) return convert(stored, dtype);
  return stored.builder->op(Opcode::Zext, {stored}, {},
                            stored.type().with_element(loaded_type(dtype)));
}

Object for_memory(Context& context, const View& view, const Object& value) {
  const DType dtype = form_of(context, view).dtype;
  context.tensors[view.tensor].written = true;
  ++context.effects;
  return converted(context, assignable(context, value, loaded_type(dtype)), stored_type(dtype));
}

void note_tile_access(Context& context, const View& view, bool writes) {
  ++context.tensors[view.tensor].tile_accesses;
  context.before_access(view.tensor, writes);
}

// Applies f(pointer, inside, rest of the operands) to each element that the indices name.
Object at_elements(Context& context, Transfer::Kind kind, const View& view, const Objects& indices,
                   const Objects& more,
                   const std::function<Value(Value, Value, std::span<const Value>)>& f) {
  if (indices.size() != view.axes.size())
    fail("{} needs an index for each axis, but has {}.", describe(view), indices.size());
  Objects operands;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const Object& index = indices[axis];
    refuse_mask(index);
    const auto* block = index.as<Block>();
    if (block && !is_integer(block->dtype)) wrong_kind("an index", "of integers", index);
    const bool from_end = index.as<int64_t>() && *index.as<int64_t>() < 0;
    if (from_end)
      operands.push_back(binary(context, "+", view.axes[axis].extent, index));
    else if (block)
      operands.push_back(block->dtype == DType::I64 ? index
                                                    : converted(context, index, DType::I32));
    else
      operands.emplace_back(to_index(context, index, "an index"));
  }
  operands.insert(operands.end(), more.begin(), more.end());
  for (const Object& operand : operands)
    if (operand.as<Dynamic>() && operand.as<Dynamic>()->value.type().count != 1)
      wrong_kind("an element", "one number", operand);
  const auto apply = [&](std::span<const Value> x) {
    Value pointer = view.base;
    Value inside = view.exists ? view.exists : context.builder.integer(1, DType::I1);
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      pointer = moved(pointer, x[axis], view.axes[axis].stride);
      inside = inside & is_inside(x[axis], view.axes[axis].extent.value);
    }
    return f(pointer, inside, x.subspan(indices.size()));
  };
  Object result = pointwise(context, operands, apply, true);
  context.transfer(kind, result);
  return result;
}

bool any_tile(const Objects& objects) {
  return std::ranges::any_of(objects,
                             [](const Object& each) { return each.as<Block>() != nullptr; });
}

Verb atomic(const std::string& name, Opcode on_integers, std::optional<Opcode> on_floats) {
  const auto run = [=](Context& context, const Objects& a) -> Object {
    const DType dtype = form_of(context, self(a)).dtype;
    const bool integer = dtype == DType::I32 || dtype == DType::I64;
    if (!integer && !(on_floats && (dtype == DType::F32 || dtype == DType::F64)))
      fail<TypeError>("{} works on tensors of int32{}, not of {}.", name,
                      on_floats ? ", int64, float32 and float64" : " and int64", numpy_name(dtype));
    Objects indices = to_list(a[1]);
    Objects more = {for_memory(context, self(a), a[2])};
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
          index =
              fixed(in_layout(context, *block, more[0].as<Block>()->held.layout(), Firmness::Any),
                    block->rank);
      note_tile_access(context, self(a), true);
    }
    ir::Builder& b = context.builder;
    const Object old =
        at_elements(context, Transfer::Kind::Atomic, self(a), indices, more,
                    [&](Value pointer, Value inside, std::span<const Value> x) {
                      if (context.producing) return context.withheld(dtype);
                      Value before = b.zero(dtype);
                      b.branch(x.size() == 2 ? inside & x[0] : inside, {&before}, [&] {
                        before = b.op(integer ? on_integers : on_floats.value_or(on_integers),
                                      {pointer, x.back()});
                        if (!tiled) context.scalar_atomics.insert(before.id);
                      });
                      return before;
                    });
    return tiled ? Object() : old;
  };
  return {"Tensor." + name + "(self, index, value)", run};
}

Piece to_piece(Context& context, const View& view, const Object& at, Shape shape, int rank) {
  const Objects origin = to_list(at);
  if (std::ssize(view.axes) != rank || origin.size() != view.axes.size())
    fail(
        "a tile with {} ax{}s at {} coordinates does not fit {}. Index the tensor's other axes "
        "first, as in x[b, h].",
        rank, rank == 1 ? "i" : "e", origin.size(), describe(view));
  const auto coordinate = [&](const Object& given) {
    Dynamic index = to_index(context, given, "a tile's origin");
    // Beyond 32 bits it is outside the tensor in any case.
    if (index.value.type() == DType::I64)
      index.value = convert(min(max(index.value, -tile::kMaxExtent), tile::kMaxExtent), DType::I32);
    return index;
  };
  return {view, {coordinate(rank == 2 ? origin[0] : 0), coordinate(origin.back())}, shape};
}

Value map_of(Context& context, const View& view, std::vector<int> axes, std::array<int, 2> box) {
  const size_t declared = context.tensors[view.tensor].declared;
  for (size_t i = 0; i < context.passed.size(); ++i) {
    const Passed& made = context.passed[i];
    if (made.kind == Passed::Kind::Map && made.declared == declared && made.axes == axes &&
        made.box == box)
      return context.parameters[i];
  }
  return context.parameter(
      format("{}.map{}", context.program.declared[declared].name, context.passed.size()),
      ir::Type::tensor_map(), {Passed::Kind::Map, declared, std::move(axes), box});
}

// The piece's view as a matrix. One of rank 1 is a single row.
tile::GlobalView matrix_of(Context& context, const Piece& piece,
                           std::optional<std::array<int, 2>> box) {
  const View& view = piece.view;
  ir::Builder& b = context.builder;
  const bool row = view.axes.size() == 1;
  const std::array kinds = {row ? 'n' : kind_of(context, view, 0),
                            kind_of(context, view, view.axes.size() - 1)};
  const int inner = kinds[0] == 'u' ? 0 : 1;
  const bool unit = kinds[inner] == 'u';
  tile::GlobalView matrix{
      view.base,
      {inner, unit ? std::min(view.width, piece.origin[inner].multiple) : 1,
       !unit || kinds[1 - inner] != 'n'},
      {row ? b.integer(1) : view.axes[0].extent.value, view.axes.back().extent.value},
      {row ? b.integer(piece.shape[1], DType::I64) : view.axes[0].stride, view.axes.back().stride}};
  if (view.exists) matrix.extents[1 - inner] = select(view.exists, matrix.extents[1 - inner], 0);
  matrix.map_batch = {b.integer(0), b.integer(0)};
  if (!box) return matrix;
  std::vector<int> axes = {view.axes[inner].index, view.axes[1 - inner].index};
  for (const auto& [axis, index] : view.indices) {
    matrix.map_batch.at(3 - axes.size()) = index;
    axes.push_back(axis);
  }
  matrix.map = map_of(context, view, std::move(axes), *box);
  return matrix;
}

Object load(Context& context, const Objects& a) {
  const auto [shape, rank] = to_shape(a[2]);
  const Piece piece = to_piece(context, self(a), a[1], shape, rank);
  const DType dtype = form_of(context, self(a)).dtype;
  if (context.producing) return withheld(context, shape, rank, loaded_type(dtype));
  note_tile_access(context, self(a), false);
  const tile::Window window = window_of(context, piece);
  const auto make = [&](const Layout& layout) {
    return map(tile::load(context.team(), window, layout),
               [&](Value x) { return from_memory(x, dtype); });
  };
  Object result =
      a[4].is_none()
          ? at_site(context, usual_layout(context, shape, window.dtype, window.form.inner), rank,
                    Firmness::Loaded, make)
          : fixed(make(to_layout(context, a[4], shape)), rank);
  context.transfer(Transfer::Kind::Load, result);
  if (a[3].is_none()) return result;
  const tile::GlobalView matrix = matrix_of(context, piece, {});
  const Block inside{shape,
                     rank,
                     DType::I1,
                     {},
                     [&context, piece, extents = matrix.extents](const Layout& layout) {
                       const auto along = [&](int axis) {
                         return map(indices(context.team(), layout, axis), [&](Value i) {
                           return is_inside(piece.origin[axis].value + i, extents[axis]);
                         });
                       };
                       return map(along(0), along(1), [](Value x, Value y) { return x & y; });
                     }};
  return choose(context, inside, result, assignable(context, a[3], loaded_type(dtype)));
}

// The team goes on while the copy runs, so it is only for a tensor that nothing else touches.
bool stored_by_tma(Context& context, const Piece& piece, const Tile& tile) {
  Lessons& lessons = context.lessons;
  if (!context.specialized || context.writer_met || context.stage ||
      !fits_tma(context, piece.view) || kind_of(context, piece.view, 1) != 'u' ||
      !piece.origin[0].natural || !piece.origin[1].natural ||
      piece.origin[1].multiple * bytes(tile.dtype()) < tile::kChunkBytes ||
      lessons.no_tma_store.contains(piece.view.tensor))
    return false;
  std::optional<tile::WriterPlan> plan;
  try {
    plan.emplace(context.target(), tile::StorePath::Tma, tile.layout(), tile.dtype(), 1, 0);
  } catch (const ValueError&) {
    return false;
  }
  context.writer_met = true;
  context.tma_stored = piece.view.tensor;
  if (!lessons.writer || lessons.writer->piece != plan->piece ||
      lessons.writer->staging.dtype != tile.dtype()) {
    lessons.writer = plan;
    context.learned();
    return false;
  }
  const tile::GlobalView matrix = matrix_of(context, piece, {{plan->piece[1], plan->piece[0]}});
  context.writer->write(matrix, {piece.origin[0].value, piece.origin[1].value}, tile,
                        [](const Tile& part, const tile::Point&) { return part; });
  return true;
}

Object store(Context& context, const Objects& a) {
  const Block& given = to_block(a[2], "what is stored");
  const Piece piece = to_piece(context, self(a), a[1], given.shape, given.rank);
  const Object value = for_memory(context, self(a), a[2]);
  if (context.producing) return {};
  const Block block = in_registers(context, *value.as<Block>());
  note_tile_access(context, self(a), true);
  context.transfer(Transfer::Kind::Store, block);
  if (stored_by_tma(context, piece, block.held)) return {};
  const tile::Window window = window_of(context, piece);
  const int inner = window.form.inner;
  const auto run_bytes = [&](const Layout& layout) {
    return layout.run_length(inner, window.form.width) * bytes(block.dtype);
  };
  const Layout usual = usual_layout(context, block.shape, block.dtype, inner);
  // Stores of under 8 bytes a thread are slower than a trip through LDS, where there is room.
  const bool narrow = run_bytes(block.held.layout()) < std::min(8, run_bytes(usual)) &&
                      !context.specialized && !context.stage &&
                      tile::has_room_to_relayout(context.team(), block.held, usual);
  if (block.firmness == Firmness::Any) ask_for(context, block.sites, usual, Firmness::Any);
  tile::store(context.team(), window,
              narrow && block.firmness == Firmness::Fixed
                  ? in_layout(context, block, usual, Firmness::Any)
                  : block.held);
  return {};
}

Object each_axis(const Objects& a, const std::function<Dynamic(const View::Axis&)>& get) {
  Objects items;
  for (const View::Axis& axis : self(a).axes) items.emplace_back(get(axis));
  return Tuple(std::move(items));
}

View::Axis sliced(Context& context, View& view, View::Axis axis, const Slice& slice) {
  if (slice.first.is_none() && slice.end.is_none()) return axis;
  const auto bound = [&](const Object& given, const Object& absent) {
    Object position = given.is_none() ? absent : given;
    if (const auto* constant = given.as<int64_t>(); constant && *constant < 0)
      position = binary(context, "+", axis.extent, given);
    const Object clamped = binary(
        context, "min", binary(context, "max", to_index(context, position, "a slice's bound"), 0),
        axis.extent);
    return Dynamic{convert(clamped.as<Dynamic>()->value, DType::I32),
                   clamped.as<Dynamic>()->multiple, true};
  };
  const Dynamic first = bound(slice.first, 0);
  const Dynamic end = bound(slice.end, axis.extent);
  view.base = moved(view.base, first.value, axis.stride);
  view.sliced = true;
  axis.extent = {max(end.value, first.value) - first.value, std::min(first.multiple, end.multiple),
                 true};
  if (form_of(context, view).axes[axis.index] == 'u')
    view.width = std::min(view.width, axis.extent.multiple);
  return axis;
}

}  // namespace

bool fits_tma(const Context& context, const View& view) {
  return form_of(context, view).tma && !view.sliced && view.axes.size() == 2 &&
         (kind_of(context, view, 0) == 'u' || kind_of(context, view, 1) == 'u');
}

tile::Window window_of(Context& context, const Piece& piece,
                       std::optional<std::array<int, 2>> box) {
  const tile::GlobalView matrix = matrix_of(context, piece, box);
  const tile::Point origin = {piece.origin[0].value, piece.origin[1].value};
  const int inner = matrix.form.inner;
  const bool plain = piece.origin[0].natural && piece.origin[1].natural &&
                     piece.shape[1 - inner] <= tile::kMaxTileExtent;
  if (plain || box) return matrix.window(origin, piece.shape);
  // It may start before the tensor.
  return {matrix.dtype(),
          piece.shape,
          {inner, matrix.form.width, true},
          [=](const tile::Point& thread, tile::Coord slot) {
            const tile::Point own = {origin[0] + thread[0], origin[1] + thread[1]};
            const Value start =
                moved(moved(matrix.base, own[0], matrix.strides[0]), own[1], matrix.strides[1]);
            return tile::Place{
                start,
                (matrix.strides[0] * slot[0] + matrix.strides[1] * slot[1]) * bytes(matrix.dtype()),
                is_inside(own[0] + slot[0], matrix.extents[0]) &
                    is_inside(own[1] + slot[1], matrix.extents[1])};
          }};
}

Object view_item(Context& context, const View& view, const Objects& indices) {
  if (indices.size() > view.axes.size())
    fail("{} was given {} indices.", describe(view), indices.size());
  const bool slices = std::ranges::any_of(
      indices, [](const Object& index) { return index.as<Slice>() != nullptr; });
  if (!slices && (indices.size() == view.axes.size() || any_tile(indices))) {
    if (any_tile(indices)) note_tile_access(context, view, false);
    const DType dtype = form_of(context, view).dtype;
    ir::Builder& b = context.builder;
    return at_elements(context, Transfer::Kind::Load, view, indices, {},
                       [&](Value pointer, Value inside, std::span<const Value>) {
                         Value value = b.zero(stored_type(dtype));
                         b.branch(inside, {&value}, [&] {
                           value = b.op(Opcode::Load, {pointer}, {0, bytes(dtype)}, value.type());
                         });
                         return from_memory(value, dtype);
                       });
  }
  View part = view;
  part.axes.clear();
  for (size_t i = 0; i < view.axes.size(); ++i) {
    const View::Axis& axis = view.axes[i];
    if (i >= indices.size() || indices[i].as<Slice>()) {
      part.axes.push_back(i < indices.size() ? sliced(context, part, axis, *indices[i].as<Slice>())
                                             : axis);
      continue;
    }
    refuse_mask(indices[i]);
    const bool from_end = indices[i].as<int64_t>() && *indices[i].as<int64_t>() < 0;
    const Value index =
        to_index(context, from_end ? binary(context, "+", axis.extent, indices[i]) : indices[i],
                 "an index beside a slice")
            .value;
    const Value inside = is_inside(index, axis.extent.value);
    part.exists = part.exists ? part.exists & inside : inside;
    part.base = moved(part.base, index, axis.stride);
    part.indices[axis.index] = select(inside, convert(index, DType::I32), axis.extent.value);
  }
  return part;
}

void set_view_item(Context& context, const View& view, const Objects& indices,
                   const Object& value) {
  const Objects stored = {for_memory(context, view, value)};
  if (any_tile(indices) || any_tile(stored)) {
    if (!any_tile(indices))
      fail("{} cannot go in one element. Use .store(), or tiles of indices.", describe(value));
    note_tile_access(context, view, true);
  }
  ir::Builder& b = context.builder;
  at_elements(context, Transfer::Kind::Store, view, indices, stored,
              [&](Value pointer, Value inside, std::span<const Value> x) {
                if (!context.producing)
                  b.when(inside, [&] {
                    b.op(Opcode::Store, {pointer, x[0]}, {0, bytes(x[0].type().element)});
                  });
                return x[0];
              });
}

Verbs tensor_verbs() {
  using A = const Objects&;
  return {
      {"Tensor.shape",
       [](Context&, A a) {
         return each_axis(a, [](const View::Axis& axis) { return axis.extent; });
       }},
      {"Tensor.strides",
       [](Context&, A a) {
         return each_axis(a, [](const View::Axis& axis) { return Dynamic{axis.stride}; });
       }},
      {"Tensor.dtype", [](Context& c, A a) { return ir::Type(form_of(c, self(a)).dtype); }},
      {"Tensor.fits_tma", [](Context& c, A a) { return fits_tma(c, self(a)); }},
      {"Tensor.pointer",
       [](Context& c, A a) {
         c.tensors[self(a).tensor].exposed = true;
         return Dynamic{self(a).base};
       }},
      {"Tensor.T",
       [](Context&, A a) {
         View turned = self(a);
         std::ranges::reverse(turned.axes);
         return turned;
       }},
      {"Tensor.window(self, at, shape)",
       [](Context& c, A a) {
         const auto [shape, rank] = to_shape(a[2]);
         return to_piece(c, self(a), a[1], shape, rank);
       }},
      {"Tensor.load(self, at, shape, fill?, layout?)", load},
      {"Tensor.store(self, at, tile)", store},
      atomic("atomic_add", Opcode::AtomicAdd, Opcode::AtomicFadd),
      atomic("atomic_min", Opcode::AtomicSmin, {}),
      atomic("atomic_max", Opcode::AtomicSmax, {}),
      atomic("atomic_exchange", Opcode::AtomicExchange, {}),
  };
}

}  // namespace rocke::lang
