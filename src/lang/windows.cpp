#include "lang/windows.h"

#include <algorithm>

#include "lang/operators.h"
#include "lang/verbs.h"
#include "support/format.h"

namespace rocke::lang {
namespace {

Value map_of(Context& context, const View& view, const MapForm& form) {
  const std::string& name = context.name_of(view.tensor);
  const std::vector<Signature::Parameter>& made = context.signature.parameters();
  for (size_t i = 0; i < made.size(); ++i)
    if (made[i].argument == name && made[i].map == form) return context.parameters[i];
  return context.parameter({.part = Part::Map,
                            .argument = name,
                            .map = form,
                            .label = format("{}.map{}", name, made.size())});
}

tile::MemoryForm matrix_form(const Context& context, const Piece& piece) {
  const View& view = piece.view;
  const std::array kinds = {view.axes.size() == 1 ? 'n' : kind_of(context, view, 0),
                            kind_of(context, view, view.axes.size() - 1)};
  const int inner = kinds[0] == 'u' ? 0 : 1;
  const bool unit = kinds[inner] == 'u';
  return {inner, unit ? std::min(view.memory.form.width, piece.origin[inner].multiple) : 1,
          !unit || kinds[1 - inner] != 'n' || piece.shape[1 - inner] > tile::kMaxTileExtent};
}

bool may_start_before(const Piece& piece) {
  return !piece.origin[0].natural || !piece.origin[1].natural;
}

tile::Window gathered_window(Context& context, const Source& source, const Layout& layout) {
  const View& view = source.piece.view;
  const Layout column = layout.collapsed(1);
  const Tile starts = in_layout(context, *source.rows.as<Block>(), column);
  const Value first = source.piece.origin[1].value, base = view.memory.base;
  const Value extent =
      view.exists ? select(view.exists, view.memory.extents[0], 0) : view.memory.extents[0];
  const int size = bytes(base.type().element);
  return {base.type().element, source.piece.shape, memory_form(context, source),
          [=](const tile::Point& thread, tile::Coord slot) {
            const Value start = starts.slots(column.slot_at({slot[0], 0}), 1);
            const Value own = first + thread[1];
            return tile::Place{advance(base, start + convert(own, DType::I64) * size),
                               start.builder->integer(int64_t{slot[1]} * size),
                               (start > kNoRow) & is_inside(own + slot[1], extent)};
          }};
}

// A window at the nearest origin in the tensor, whose threads look back from there.
tile::Window shifted_window(const tile::TensorView& matrix, const Piece& piece) {
  tile::Point origin, back;
  for (const int axis : {0, 1}) {
    const Value given = piece.origin[axis].value;
    origin[axis] = piece.origin[axis].natural ? given : max(given, 0);
    if (!piece.origin[axis].natural) back[axis] = max(min(given, 0), -piece.shape[axis]);
  }
  tile::Window window = matrix.window(origin, piece.shape);
  window.locate = [back, locate = window.locate](tile::Point thread, tile::Coord slot) {
    Value inside = thread[0].builder->integer(1, DType::I1);
    for (const int axis : {0, 1}) {
      if (!back[axis]) continue;
      thread[axis] = thread[axis] + back[axis] + std::exchange(slot[axis], 0);
      inside = inside & (thread[axis] >= 0);
    }
    return only_where(locate(thread, slot), inside);
  };
  return window;
}

// Where each row starts: `indices` are for all axes of the view but `along`.
Object row_starts(Context& context, const View& view, size_t along, const Objects& indices) {
  Objects operands;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    if (axis == along) continue;
    const Object index = from_start(context, indices[axis], view.extent(axis));
    operands.push_back(converted(context, index, DType::I64));
    operands.emplace_back(Dynamic{view.memory.extents[axis]});
    operands.emplace_back(Dynamic{view.memory.strides[axis] * bytes(view.memory.dtype())});
  }
  return pointwise(context, operands, [](std::span<const Value> x) {
    Value start = x[0] * x[2], inside = is_inside(x[0], x[1]);
    for (size_t i = 3; i < x.size(); i += 3) {
      start = start + x[i] * x[i + 2];
      inside = inside & is_inside(x[i], x[i + 1]);
    }
    return select(inside, start, kNoRow);
  });
}

void mark_sizes_uniform(ir::KernelDef& kernel, ir::Region& region) {
  std::vector<ir::Op> ops;
  for (ir::Op& op : region.ops) {
    for (ir::Region& inner : op.regions) mark_sizes_uniform(kernel, inner);
    if (op.code == Opcode::Buffer) {
      ops.push_back({Opcode::Uniform, {op.operands[1]}, {}, {kernel.new_value(DType::I32)}});
      op.operands[1] = ops.back().results[0];
    }
    ops.push_back(std::move(op));
  }
  region.ops = std::move(ops);
}

}  // namespace

void keep_descriptors_scalar(ir::KernelDef& kernel) { mark_sizes_uniform(kernel, kernel.body); }

tile::TensorView matrix_of(Context& context, const Piece& piece,
                           std::optional<std::array<int, 2>> box) {
  const View& view = piece.view;
  ir::Builder& b = context.builder;
  tile::TensorView matrix = view.memory;
  matrix.form = matrix_form(context, piece);
  const int inner = matrix.form.inner;
  if (view.axes.size() == 1) {
    matrix.extents.insert(matrix.extents.begin(), b.integer(1));
    matrix.strides.insert(matrix.strides.begin(), b.integer(piece.shape[1], DType::I64));
  }
  // Not a single row's count: LLVM would keep a descriptor of 0 or 1 rows in VGPRs.
  Value& emptied = matrix.extents[view.axes.size() == 1 ? inner : 1 - inner];
  if (view.exists) emptied = select(view.exists, emptied, 0);
  matrix.map_batch = {b.integer(0), b.integer(0)};
  if (!box) return matrix;
  std::vector<int> axes = {view.axes[inner].index, view.axes[1 - inner].index};
  for (const auto& [axis, index] : view.indices) {
    matrix.map_batch.at(3 - axes.size()) = index;
    axes.push_back(axis);
  }
  matrix.map = map_of(context, view, {std::move(axes), *box});
  return matrix;
}

bool fits_tma(const Context& context, const View& view) {
  return form_of(context, view).tma && !view.sliced && view.axes.size() == 2 &&
         (kind_of(context, view, 0) == 'u' || kind_of(context, view, 1) == 'u');
}

tile::MemoryForm memory_form(const Context& context, const Source& source) {
  tile::MemoryForm form = matrix_form(context, source.piece);
  form.far |= !source.rows.is_none();
  return form;
}

tile::Window window_of(Context& context, const Source& source, const Layout& layout,
                       std::optional<std::array<int, 2>> box, bool by_pointer) {
  if (!source.rows.is_none()) return gathered_window(context, source, layout);
  const Piece& piece = source.piece;
  tile::TensorView matrix = matrix_of(context, piece, box);
  matrix.form.far |= by_pointer;
  const tile::Point origin = {piece.origin[0].value, piece.origin[1].value};
  if (box ||
      (!may_start_before(piece) && piece.shape[1 - matrix.form.inner] <= tile::kMaxTileExtent))
    return matrix.window(origin, piece.shape);
  if (!matrix.form.far) return shifted_window(matrix, piece);
  return {matrix.dtype(), piece.shape, matrix.form,
          [=](const tile::Point& thread, tile::Coord slot) {
            const tile::Point own = {origin[0] + thread[0], origin[1] + thread[1]};
            const Value start = matrix.at(0, own[0]).at(0, own[1]).base;
            return tile::Place{
                start,
                (matrix.strides[0] * slot[0] + matrix.strides[1] * slot[1]) * bytes(matrix.dtype()),
                is_inside(own[0] + slot[0], matrix.extents[0]) &
                    is_inside(own[1] + slot[1], matrix.extents[1])};
          }};
}

Block half_of_rows(Context& context, const Object& rows, int part) {
  const int half = rows.as<Block>()->shape[0] / 2;
  const auto make = [&context, rows, half, part](const Layout& layout) {
    const Layout whole(layout.threads(), tile::operator+(layout.slots(), {{2, 0, half}}));
    return in_layout(context, *rows.as<Block>(), whole).rearranged(layout, 1, {part * half, 0});
  };
  return {{half, 1}, 2, DType::I64, {}, make};
}

std::optional<Runs> runs_of(Context& context, const View& view, const Objects& indices) {
  if (indices.size() != view.axes.size() || context.is_polled(view.tensor)) return std::nullopt;
  std::optional<size_t> along;
  int rank = 1;
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    refuse_mask(indices[axis]);
    const auto* block = indices[axis].as<Block>();
    if (!block) to_index(context, indices[axis], "an index");
    if (!block) continue;
    if (block->rank > 2 || (block->dtype != DType::I32 && block->dtype != DType::I64))
      return std::nullopt;
    rank = std::max<int>(rank, block->rank);
    if (block->first && block->shape != Shape{1, 1} && kind_of(context, view, axis) == 'u')
      along = axis;
  }
  if (!along) return std::nullopt;
  const Block& run = *indices[*along].as<Block>();
  const bool turned = run.shape[0] > 1;
  Objects across = indices;
  std::vector<size_t> tiled;  // the other axes that a tile indexes
  for (size_t axis = 0; axis < indices.size(); ++axis) {
    const auto* block = indices[axis].as<Block>();
    if (!block || axis == *along) continue;
    if (block->shape[turned ? 0 : 1] > 1) return std::nullopt;
    Block column = turned ? transposed(*block) : *block;
    column.rank = 2;
    across[axis] = column;
    tiled.push_back(axis);
  }
  const Dynamic first = to_coordinate(context, run.first.value_or(Dynamic()));
  const int length = run.shape[turned ? 0 : 1];
  const Block* other = tiled.size() == 1 ? across[tiled[0]].as<Block>() : nullptr;
  if (tiled.empty() || (other && other->first)) {
    // It is a window, whose origin must be the same in all threads.
    if (context.names_threads && tiled.empty()) return std::nullopt;
    if (!context.names_threads) {
      Objects kept = indices;
      for (Object& index : kept)
        if (index.as<Block>()) index = Slice{};
      View part = *view_item(context, view, kept).as<View>();
      if (other && tiled[0] > *along) part = transposed(std::move(part));
      const Dynamic row = to_coordinate(context, other ? Object(*other->first) : 0);
      return Runs{{{part, {row, first}, {other ? other->shape[0] : 1, length}}}, turned, rank};
    }
  }
  const Object rows = row_starts(context, view, *along, across);
  View line = view;
  line.axes = {view.axes[*along]};
  line.memory.extents = {view.memory.extents[*along]};
  line.memory.strides = {view.memory.strides[*along]};
  const Shape shape = {rows.as<Block>()->shape[0], length};
  return Runs{{{line, {to_coordinate(context, 0), first}, shape}, rows}, turned, rank};
}

}  // namespace rocke::lang
