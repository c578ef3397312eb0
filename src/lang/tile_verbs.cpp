// Making, reshaping and reducing tiles.
#include <algorithm>
#include <numeric>

#include "lang/operators.h"
#include "lang/verbs.h"
#include "lang/wide.h"
#include "support/error.h"
#include "tile/reduce.h"

namespace rocke::lang {
namespace {

const Block& block_of(const Objects& a) { return *a[0].as<Block>(); }

Block with_rank(Block block, int rank) {
  block.rank = rank;
  return block;
}

Object full(Context& context, const Objects& a) {
  context.target();
  const auto [shape, rank] = to_shape(a[0]);
  const Object value =
      converted(context, a[1], a[2].is_none() ? dtype_of(a[1], "value") : to_dtype(a[2], "dtype"));
  if (!value.as<Dynamic>() || value.as<Dynamic>()->value.type().count != 1)
    wrong_kind("value", "one number", a[1]);
  const Object tile = filled(shape, rank, value.as<Dynamic>()->value);
  if (!a[2].is_none()) return tile;
  return remembering(context, tile, {a[1]}, [shape = shape, rank = rank](const Objects& x) {
    return filled(shape, rank, x[0].as<Dynamic>()->value);
  });
}

Object arange(Context& context, const Objects& a) {
  const tile::Team& team = context.team();
  const auto make = [&team](const Layout& layout) { return indices(team, layout, 1); };
  Block block{to_shape(to_integer(a[0], "n")).first, 1, DType::I32, {}, make};
  block.first = {context.builder.integer(0), kMostMultiple, true};
  return block;
}

Object broadcast_to(Context& context, const Objects& a) {
  const Object shaped = full(context, {a[1], false, {}});
  Object result = pointwise(context, {a[0], shaped}, [](auto x) { return x[0]; });
  if (result.as<Block>()->shape != shaped.as<Block>()->shape)
    fail("{} does not broadcast to that shape.", describe(a[0]));
  return result;
}

Object relayout(Context& context, const Objects& a) {
  const Layout& layout = to_layout(context, a[1], block_of(a).shape);
  return fixed(in_layout(context, block_of(a), layout, LayoutPriority::Fixed), block_of(a).rank);
}

// What is the same in all lanes, marked so that a branch on it may hold barriers.
Value common(Context& context, Value value) {
  const auto mark = [&](Value word) {
    const Value marked = ir::uniform(word);
    context.team_uniform.insert(marked.id);
    return marked;
  };
  const ir::Type type = value.type();
  if (type.bits() < 32) {
    const DType integer = type.bits() == 1 ? DType::I1 : type.bits() == 8 ? DType::I8 : DType::I16;
    return bitcast(convert(mark(convert(bitcast(value, integer), DType::I32)), integer), type);
  }
  const Value words = bitcast(value, ir::Type::vector(DType::I32, type.bits() / 32));
  std::vector<Value> parts;
  for (int i = 0; i < words.type().count; ++i) parts.push_back(mark(ir::slice(words, i)));
  return bitcast(ir::pack(parts), type);
}

// `a` is the tile, the axis and keepdims.
Object reduced(Context& context, const Objects& a,
               const std::function<Object(Dynamic, Dynamic)>& f) {
  const Block& block = block_of(a);
  std::vector<int> axes = block.rank == 1 ? std::vector{1} : std::vector{1, 0};
  if (!a[1].is_none()) axes = {static_cast<int>(position_in(block.rank, a[1])) + 2 - block.rank};
  const int rank = block.rank - (to_flag(a[2], "keepdims") ? 0 : static_cast<int>(axes.size()));
  Block result = block;
  if (context.producing) {
    for (const int axis : axes) result.shape[axis] = 1;
    result = withheld(context, result.shape, 2, block.dtype);
    if (rank == 0) return Dynamic{context.withheld(block.dtype)};
  } else {
    Tile tile = in_registers(context, block).held;
    const bool spread = std::ranges::any_of(tile.layout().threads(), &Digit::step);
    ++context.collectives;
    for (const int axis : axes) {
      tile = reduce(context.team(), tile, axis, [&](Value x, Value y) {
        const Object both = f({x}, {y});
        if (!both.as<Dynamic>() || both.as<Dynamic>()->value.type() != x.type())
          wrong_kind("what a reduction's function gives", to_string(x.type()), both);
        return both.as<Dynamic>()->value;
      });
    }
    if (rank == 0) return Dynamic{spread ? common(context, tile.slots(0, 1)) : tile.slots(0, 1)};
    result = fixed(tile, 2);
  }
  return with_rank(rank == 1 && result.shape[0] > 1 ? transposed(result) : result, rank);
}

// Narrow types are summed in 32 bits.
Verb reduction(const std::string& name, std::string_view op) {
  return {"Tile." + name + "(self, axis?, keepdims?)",
          [op](Context& context, Objects a) {
            const DType dtype = block_of(a).dtype;
            if (op == "&" || op == "|")
              a[0] = converted(context, a[0], DType::I1);
            else if (bits(dtype) < 32 && (op == "+" || dtype == DType::I1))
              a[0] = converted(context, a[0], is_float(dtype) ? DType::F32 : DType::I32);
            return reduced(context, a,
                           [&](Dynamic x, Dynamic y) { return binary(context, op, x, y); });
          },
          true};
}

Object registers(Context& context, const Objects& a) {
  const Tile tile = in_registers(context, block_of(a)).held;
  return Dynamic{tile.slots(0, tile.layout().slot_count())};
}

Object from_registers(Context& context, const Objects& a) {
  const Layout& layout = to_layout(context, a[1]);
  const auto* value = a[0].as<Dynamic>();
  if (!value || !value->value.type().is_data() || value->value.type().count != layout.slot_count())
    fail("the layout {} takes {} values from each thread, but was given {}.", to_string(layout),
         layout.slot_count(), describe(a[0]));
  return fixed({layout, {value->value}}, 2);
}

Block sliced(Context& context, const Block& block, tile::Coord origin, Shape shape) {
  if (shape == block.shape) return block;
  if (shape[0] == 0 || shape[1] == 0) fail("this slice of a tile is empty.");
  if (context.producing) return withheld(context, shape, block.rank, block.dtype);
  const Tile tile = in_registers(context, block).held;
  if (tile.layout().divides_into(shape) && origin[0] % shape[0] == 0 && origin[1] % shape[1] == 0)
    return fixed(tile.slice(origin, shape), block.rank);
  // Other threads hold these elements.
  ir::Builder& b = context.builder;
  const int mark = b.lds_mark();
  const DType stored = storage_type(block.dtype);
  const auto layout = tile::SharedLayout::plain(block.shape, 1, stored);
  const tile::SharedTile staging{b.allocate_lds(layout.size_bytes()), 0, layout};
  store(context.team(), staging, convert(tile, stored));
  context.team().sync();
  const int width = std::gcd(origin[1], tile::kChunkBytes / bytes(stored));
  const Tile part = load(context.team(), staging,
                         Layout::spread(shape, 1, width, context.team().threads()), origin);
  context.team().sync();
  b.release_lds(mark);
  return fixed(convert(part, block.dtype), block.rank);
}

}  // namespace

Object tile_item(Context& context, const Block& block, const Objects& indices) {
  tile::Coord origin{};
  Shape shape = block.shape;
  std::vector<int> axes;  // of the result; -1 for a new one
  int axis = 2 - block.rank;
  for (const Object& index : indices) {
    if (index.is_none()) {
      axes.push_back(-1);
      continue;
    }
    if (axis == 2) fail("{} has too few axes for these indices.", describe(block));
    std::tie(origin[axis], shape[axis]) = span_in(shape[axis], index);
    if (index.as<Slice>()) axes.push_back(axis);
    ++axis;
  }
  for (; axis < 2; ++axis) axes.push_back(axis);
  if (axes.size() > 2) fail("a tile has one or two axes, not {}.", axes.size());
  const Block part = sliced(context, block, origin, shape);
  if (axes.empty())
    return reduced(context, {part, {}, false}, [](Dynamic x, Dynamic) { return x; });
  const bool turns = axes.back() == 0 || (axes.size() == 2 && axes[0] == 1);
  return with_rank(turns ? transposed(part) : part, static_cast<int>(axes.size()));
}

Verbs tile_verbs() {
  using A = const Objects&;
  return {
      {"full(shape, value, dtype?)", full},
      {"zeros(shape, dtype?)", [](Context& c, A a) { return full(c, {a[0], 0.0, a[1]}); }},
      {"arange(n)", arange},
      {"from_registers(values, layout)", from_registers},
      {"Tile.shape",
       [](Context&, A a) {
         return block_of(a).rank == 1 ? Tuple(Objects{block_of(a).shape[1]})
                                      : Tuple({block_of(a).shape[0], block_of(a).shape[1]});
       }},
      {"Tile.T",
       [](Context&, A a) { return block_of(a).rank == 1 ? block_of(a) : transposed(block_of(a)); },
       true},
      {"Tile.layout",
       [](Context& c, A a) {
         // Asking fixes nothing: the answer is the layout that the tile ends up with.
         return in_registers(c, block_of(a)).held.layout();
       }},
      {"Tile.relayout(self, layout)", relayout, true},
      {"Tile.broadcast_to(self, shape)", broadcast_to, true},
      {"Tile.registers(self)", registers},
      {"Tile.reduce(self, function, axis?, keepdims?)",
       [](Context& c, A a) {
         return reduced(c, {a[0], a[2], a[3]},
                        [&](Dynamic x, Dynamic y) { return call(c, a[1], {x, y}); });
       }},
      reduction("sum", "+"),
      reduction("max", "max"),
      reduction("min", "min"),
      reduction("any", "|"),
      reduction("all", "&"),
  };
}

}  // namespace rocke::lang
