#include "lang/shapes.h"

#include <algorithm>
#include <numeric>

#include "lang/verbs.h"
#include "support/error.h"
#include "tile/exchange.h"
#include "tile/lines.h"
#include "tile/zipped.h"

namespace rocke::lang {
namespace {

using tile::Placed;
using tile::Strided;

int elements_in(Shape shape) { return shape[0] * shape[1]; }

int product_of(std::span<const int> lengths) {
  return std::accumulate(lengths.begin(), lengths.end(), 1, std::multiplies());
}

bool has_fixed_layout(const Block& block) {
  return !block.make && (block.priority == LayoutPriority::Fixed || !block.tie.is_free());
}

// The layout in which it costs least, if it has any.
std::optional<TiedLayout> own_layout(const Block& block) {
  return block.make ? block.cheapest : layout_of(block);
}

// From the layout of a view's source to that of its result.
LayoutRule rule_of_view(const Strided& view, Shape source, Shape result) {
  return {[=](const Layout& layout) { return result_layout(view, layout, result); },
          [=](const Layout& layout) { return source_layout(view, layout, source); }};
}

LayoutRule backwards(LayoutRule rule) {
  std::swap(rule.forward, rule.backward);
  return rule;
}

// The view's layout in which it costs least, if it has any.
std::optional<TiedLayout> layout_of_view(const Block& source, const Strided& view, Shape shape) {
  LayoutRule rule = rule_of_view(view, source.shape, shape);
  // To suit a part of a tile, the whole might have to be held many times over.
  if (elements_in(shape) != elements_in(source.shape)) rule.backward = {};
  const std::optional<TiedLayout> own = own_layout(source);
  return own && !view.repeats() ? own->then(std::move(rule)) : std::nullopt;
}

Tile in_own_layout(Context& context, const Block& block) {
  if (!block.make) return block.held;
  return in_layout(context, block, first_layout(context, block));
}

// The order of slots does not matter.
Tile in_threads_of(Context& context, const Block& block, const TiedLayout& layout) {
  const std::optional<TiedLayout> own = own_layout(block);
  const bool will_do = own && own->threads() == layout.threads();
  return in_layout(context, block, will_do ? TiedLayout(*own, layout.tie) : layout);
}

// The source's layout for this one of the result, unless many threads would hold needless copies.
std::optional<TiedLayout> frugal_source(Context& context, const Block& source, const Strided& view,
                                        const TiedLayout& result) {
  LayoutRule rule = backwards(rule_of_view(view, source.shape, result.shape()));
  const int share = (elements_in(source.shape) - 1) / context.team().threads() + 1;
  rule.forward = [any = rule.forward, share](const Layout& wanted) {
    const std::optional<Layout> layout = any(wanted);
    const int most = std::min(std::max({2 * share, wanted.slot_count(), 8}), kMostSlots);
    return layout && layout->slot_count() <= most ? layout : std::nullopt;
  };
  if (view.repeats()) rule.backward = {};
  return result.then(std::move(rule));
}

Tile view_in(Context& context, const Block& source, const Strided& view, const TiedLayout& layout) {
  const bool stays = has_fixed_layout(source);
  if (stays) {
    const auto own = layout_of_view(source, view, layout.shape());
    if (own) note_conversion(context, *own, layout, source.dtype);
    if (const std::optional<Tile> tile = picked(source.held, view, layout)) return *tile;
  }
  const std::optional<TiedLayout> from = frugal_source(context, source, view, layout);
  const Tile tile = !from   ? in_own_layout(context, source)
                    : stays ? converted_to(context, source, *from)
                            : in_threads_of(context, source, *from);
  if (const std::optional<Tile> result = picked(tile, view, layout)) return *result;
  if (const auto near = result_layout(view, tile.layout(), layout.shape()); near && !view.repeats())
    if (const std::optional<Tile> result = picked(tile, view, *near))
      return relayout(context.team(), *result, layout);
  return gathered(context.team(), std::array{Placed{tile, dense_view({elements_in(source.shape)})}},
                  view, layout);
}

Block made_by(const Lengths& lengths, DType dtype, int cost,
              std::function<Tile(const TiedLayout&)> make) {
  const auto [shape, rank] = as_matrix(lengths);
  return {shape, rank, dtype, {}, std::move(make), cost};
}

// Where every use would cost a trip through LDS, or too many steps, it is made once.
Block settled(Context& context, const Block& block, bool is_cheap) {
  return is_cheap && block.cost <= kMostCost ? block : in_registers(context, block);
}

Block fixed_in(const Block& block, const TiedLayout& layout) {
  Block result = following(layout, block.make(layout), block.rank);
  result.dtype = block.dtype;
  return result;
}

// The view, if it is one whole row or column and needs no LDS.
std::optional<Block> line_of(Context& context, const Block& source, const Strided& view,
                             Shape shape) {
  if (shape[0] > 1 && shape[1] > 1) return std::nullopt;
  const int elements = elements_in(shape);
  for (const int axis : {1, 0}) {
    const int columns = source.shape[1], step = axis == 1 ? columns : 1;
    const int index = axis == 1 ? view.origin : view.origin / columns;
    bool is_line = elements == source.shape[1 - axis] && index < source.shape[axis];
    for (int i = 0; is_line && i < elements; ++i)
      is_line = view.at(i) == (axis == 1 ? index : index * columns) + i * step;
    const auto tile = is_line ? line_at(context.team(), source.held, axis, index) : std::nullopt;
    if (!tile) continue;
    ++context.collectives;
    Block line = following(layout_of(source), *tile, 2);
    line.dtype = source.dtype;
    return line;
  }
  return std::nullopt;
}

Block at_rest(Context& context, const Block& block) {
  return block.running ? in_registers(context, block) : block;
}

// The parts of a concatenation.
struct Joint {
  std::vector<Block> parts;
  std::vector<Strided> places;
  int outer, inner;  // the elements of the axes before and after

  // The layout of each part, if each thread holds a like share of every part.
  std::optional<std::vector<TiedLayout>> layouts_for(const TiedLayout& whole) const {
    std::vector<TiedLayout> layouts;
    for (size_t i = 0; i < parts.size(); ++i) {
      const auto layout = whole.then(rule_of_view(places[i], whole.shape(), parts[i].shape));
      if (!layout) return std::nullopt;
      layouts.push_back(*layout);
    }
    return layouts;
  }

  // The layout of the whole in which this part has that one.
  std::optional<TiedLayout> layout_around(size_t part, const TiedLayout& layout,
                                          Shape shape) const {
    const auto whole = layout.then(backwards(rule_of_view(places[part], shape, layout.shape())));
    return whole && whole->slot_count() <= kMostSlots && layouts_for(*whole) ? whole : std::nullopt;
  }

  // Where the threads decide among parts one element thick, each makes all and keeps one.
  std::optional<Tile> by_choosing(Context& context, const TiedLayout& layout) const {
    const auto count = static_cast<int>(parts.size());
    const Strided repeated{{{outer, inner}, {count, 0}, {inner, 1}}};
    if (count > 8 || std::ranges::any_of(parts, [&](const Block& part) {
          return elements_in(part.shape) != outer * inner || has_fixed_layout(part) ||
                 !frugal_source(context, part, repeated, layout);
        }))
      return std::nullopt;
    const Tile which = map(indices(context.team(), layout, 0), indices(context.team(), layout, 1),
                           [&](Value row, Value column) {
                             return (row * layout.shape()[1] + column) / inner % count;
                           });
    std::vector<Value> chunks(layout.slot_count());
    for (int i = 0; i < count; ++i) {
      const Tile part = view_in(context, parts[i], repeated, layout);
      for (int slot = 0; slot < layout.slot_count(); ++slot)
        chunks[slot] =
            i == 0 ? part.slots(slot, 1)
                   : select(equal(which.chunks()[slot], i), part.slots(slot, 1), chunks[slot]);
    }
    return Tile(layout, std::move(chunks));
  }

  Tile in(Context& context, const TiedLayout& layout,
          const std::optional<TiedLayout>& otherwise) const {
    const std::optional<std::vector<TiedLayout>> layouts = layouts_for(layout);
    if (!layouts) {
      if (const std::optional<Tile> tile = by_choosing(context, layout)) return *tile;
      if (otherwise) return relayout(context.team(), in(context, *otherwise, {}), layout);
    }
    std::vector<Placed> placed;
    for (size_t i = 0; i < parts.size(); ++i)
      placed.push_back({layouts ? in_threads_of(context, parts[i], (*layouts)[i])
                                : in_own_layout(context, parts[i]),
                        places[i]});
    return layouts ? assembled(placed, layout)
                   : gathered(context.team(), placed, dense_view({elements_in(layout.shape())}),
                              layout);
  }
};

// What is the same in all lanes, marked so that a branch on it may hold barriers.
Value marked_as_common(Context& context, Value value) {
  const auto mark = [&](Value word) {
    const Value marked = ir::uniform(word);
    context.team_uniform.insert(marked.id);
    return marked;
  };
  return tile::map_words({value}, mark)[0];
}

}  // namespace

Strided dense_view(const Lengths& lengths) {
  Strided view;
  for (size_t i = 0; i < lengths.size(); ++i)
    view.axes.push_back({lengths[i], product_of(std::span(lengths).subspan(i + 1))});
  return view;
}

Block viewed(Context& context, const Block& block, const Strided& view, const Lengths& lengths) {
  const auto [shape, rank] = as_matrix(lengths);
  const bool turns =
      shape == Shape{block.shape[1], block.shape[0]} && (shape[0] == 1 || shape[1] == 1);
  if (view.is_identity() && (shape == block.shape || turns)) {
    Block same = shape == block.shape ? block : transposed(block);
    same.rank = rank;
    if (rank == 3 && shape[0] > 1) same.first.reset();
    return same;
  }
  if (context.producing) return withheld(context, shape, rank, block.dtype);
  const Block source = at_rest(context, block);
  Block result = made_by(lengths, source.dtype, source.make ? source.cost + 1 : 2,
                         [&context, source, view](const TiedLayout& layout) {
                           return view_in(context, source, view, layout);
                         });
  if (view.repeats()) return settled(context, result, true);
  result.cheapest = layout_of_view(source, view, shape);
  if (has_fixed_layout(source)) {
    if (result.cheapest) return fixed_in(result, *result.cheapest);
    const std::optional<Block> line = line_of(context, source, view, shape);
    return line ? reshaped(context, *line, lengths) : in_registers(context, result);
  }
  return settled(context, result,
                 result.cheapest || frugal_source(context, source, view,
                                                  usual_layout(context, shape, source.dtype)));
}

Block reshaped(Context& context, const Block& block, const Lengths& lengths) {
  return viewed(context, block, dense_view(lengths), lengths);
}

Block permuted(Context& context, const Block& block, const std::vector<int>& order) {
  if (order == std::vector{1, 0}) return transposed(block);
  const Strided dense = dense_view(lengths_of(block));
  Strided view;
  Lengths lengths;
  for (const int axis : order) lengths.push_back(view.axes.emplace_back(dense.axes[axis]).size);
  return viewed(context, block, view, lengths);
}

Block with_rows(Context& context, const Block& block, int rows) {
  const auto [own, columns] = block.shape;
  if (rows % own != 0) fail("{} does not broadcast to {} rows.", describe(block), rows);
  Strided view = dense_view({own, columns});
  view.axes.insert(view.axes.begin() + (block.rank.planes > 1 ? 1 : 0), {rows / own, 0});
  Block source = at_rest(context, block);
  return made_by({rows, columns}, block.dtype, 1,
                 [&context, source, view](const TiedLayout& layout) {
                   return view_in(context, source, view, layout);
                 });
}

Block concatenated(Context& context, const std::vector<Block>& parts, size_t axis) {
  if (parts.size() == 1) return parts[0];
  Lengths lengths = lengths_of(parts[0]);
  for (size_t i = 1; i < parts.size(); ++i)
    lengths[axis] = std::min(lengths[axis] + lengths_of(parts[i])[axis], 1 << 30);
  const auto [shape, rank] = as_matrix(lengths);
  const DType dtype = parts[0].dtype;
  if (context.producing) return withheld(context, shape, rank, dtype);
  Joint joint{{},
              {},
              product_of(std::span(lengths).first(axis)),
              product_of(std::span(lengths).subspan(axis + 1))};
  int cost = 1, origin = 0;
  size_t leader = 0;
  const auto claim = [](const Block& part) {
    return has_fixed_layout(part) ? 2 : own_layout(part) ? 1 : 0;
  };
  for (const Block& part : parts) {
    const int run = lengths_of(part)[axis] * joint.inner;
    if (claim(part) > claim(parts[leader])) leader = joint.parts.size();
    joint.parts.push_back(at_rest(context, part));
    joint.places.push_back({{{joint.outer, lengths[axis] * joint.inner}, {run, 1}}, origin});
    origin += run;
    // Each part makes only its share of the result.
    cost = std::max(cost, part.make ? part.cost + static_cast<int>(parts.size()) : 2);
  }
  const std::optional<TiedLayout> own = own_layout(parts[leader]);
  const std::optional<TiedLayout> cheapest = own ? joint.layout_around(leader, *own, shape) : own;
  std::optional<TiedLayout> otherwise = cheapest;
  if (!otherwise)
    otherwise =
        joint.layout_around(leader, usual_layout(context, parts[leader].shape, dtype), shape);
  Block result =
      made_by(lengths, dtype, cost, [&context, joint, otherwise](const TiedLayout& layout) {
        return joint.in(context, layout, otherwise);
      });
  if (cheapest && has_fixed_layout(parts[leader])) return fixed_in(result, *cheapest);
  result.cheapest = own ? otherwise : own;
  return settled(context, result, otherwise.has_value());
}

bool is_spread(const Block& block) {
  return std::ranges::any_of(block.held.layout().threads(), &Digit::step);
}

Object only_element(Context& context, const Block& block, bool of_all) {
  if (context.producing)
    return with_sign(Dynamic{context.withheld(signless(block.dtype))}, block.dtype);
  const Value value = in_registers(context, block).held.slots(0, 1);
  ++context.collectives;
  return with_sign(Dynamic{of_all ? marked_as_common(context, value) : value}, block.dtype);
}

Objects along_axis(Context& context, const Objects& tiles, const Object& axis,
                   std::optional<bool> keepdims, const AlongAxis& f) {
  const Lengths given = lengths_of(to_block(tiles.at(0), "each of the tiles"));
  const Lengths lengths = axis.is_none() ? Lengths{product_of(given)} : given;
  const size_t at = axis.is_none() ? 0 : position_in(lengths.size(), axis);
  const bool is_middle = lengths.size() == 3 && at == 1;
  const int along = at + 1 == lengths.size() ? 1 : 0;
  const Shape shape = tile::on_axis(along, lengths[at], product_of(lengths) / lengths[at]);
  Objects matrices;
  bool spread = false;
  for (const Object& each : tiles) {
    const Block& block = to_block(each, "each of the tiles");
    if (lengths_of(block) != given)
      fail("{} and {} must have one shape.", describe(tiles[0]), describe(each));
    const Block matrix = reshaped(context, is_middle ? permuted(context, block, {1, 0, 2}) : block,
                                  {shape[0], shape[1]});
    spread |= matrix.make || is_spread(matrix);
    matrices.emplace_back(matrix);
  }
  Objects results = f(matrices, along);
  Lengths wanted = lengths;
  if (keepdims) wanted.erase(wanted.begin() + static_cast<int>(at));
  if (keepdims == true)
    wanted.insert(wanted.begin() + static_cast<int>(at), given.size() - wanted.size(), 1);
  for (Object& result : results) {
    const Block& matrix = *result.as<Block>();
    if (wanted.empty())
      result = only_element(context, matrix, spread);
    else if (is_middle && !keepdims)
      result = permuted(context, reshaped(context, matrix, {lengths[1], lengths[0], lengths[2]}),
                        {1, 0, 2});
    else
      result = reshaped(context, matrix, wanted);
  }
  return results;
}

}  // namespace rocke::lang
