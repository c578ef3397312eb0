// Making and reducing tiles.
#include "kernels/common/access.h"
#include "lang/operators.h"
#include "lang/shapes.h"
#include "lang/verbs.h"
#include "lang/wide.h"
#include "support/error.h"
#include "tile/reduce.h"

namespace rocke::lang {
namespace {

const Block& block_of(const Objects& a) { return *a[0].as<Block>(); }

Object full(Context& context, const Objects& a) {
  context.target();
  const auto [shape, rank] = as_matrix(to_lengths(a[0]));
  const Object value =
      converted(context, a[1], a[2].is_none() ? dtype_of(a[1], "value") : to_dtype(a[2], "dtype"));
  if (!value.as<Dynamic>() || value.as<Dynamic>()->value.type().count != 1)
    wrong_kind("value", "one number", a[1]);
  const Object tile =
      with_sign(filled(shape, rank, value.as<Dynamic>()->value), dtype_of(value, "value"));
  if (!a[2].is_none()) return tile;
  return remembering(context, tile, {a[1]}, [shape = shape, rank = rank](const Objects& x) {
    return filled(shape, rank, x[0].as<Dynamic>()->value);
  });
}

Object arange(Context& context, const Objects& a) {
  if (!a[1].is_none()) {
    if (is_run_time(a[0]) || is_run_time(a[1]))
      fail<TypeError>("the bounds of arange must be constants. Write start + arange(n).");
    const int start = to_count(a[0], "the start of arange", INT32_MIN, INT32_MAX);
    const int end = to_count(a[1], "the end of arange", INT32_MIN, INT32_MAX);
    if (end <= start) fail("arange({}, {}) is empty, and a tile cannot be.", start, end);
    return binary(context, "+", arange(context, {int64_t{end} - start, {}}), int64_t{start});
  }
  const tile::Team& team = context.team();
  const auto make = [&team](const Layout& layout) { return indices(team, layout, 1); };
  Block block{to_shape(to_integer(a[0], "n")).first, 1, DType::I32, {}, make};
  block.is_formula = true;
  block.first = {context.builder.integer(0), kMostMultiple, true};
  return block;
}

Object relayout(Context& context, const Objects& a) {
  const Layout& layout = to_layout(context, a[1], block_of(a).shape);
  return with_sign(fixed(in_layout(context, block_of(a), layout), block_of(a).rank),
                   block_of(a).dtype);
}

struct Combination {
  std::function<Object(const Object&, const Object&)> apply;
  bool selects = false;  // it gives one of the two
};

Block reduced_along(Context& context, const Block& block, int axis, const Combination& f) {
  if (context.producing)
    return withheld(context, tile::on_axis(axis, 1, block.shape[1 - axis]), 2, block.dtype);
  const auto combine = [&](Value x, Value y) {
    const Object both =
        f.apply(with_sign(Dynamic{x}, block.dtype), with_sign(Dynamic{y}, block.dtype));
    if (!both.as<Dynamic>() || both.as<Dynamic>()->value.type() != x.type() ||
        dtype_of(both, "it") != block.dtype)
      wrong_kind("what a reduction's function gives", name(block.dtype), both);
    return both.as<Dynamic>()->value;
  };
  const Block held = in_registers(context, block);
  ++context.collectives;
  const Tile reduced = f.selects ? reduce_in_threes(context.team(), held.held, axis, combine)
                                 : reduce(context.team(), held.held, axis, combine);
  Block result = following(layout_of(held), reduced, 2);
  result.dtype = block.dtype;
  return result;
}

// `a` is the tile, the axis and keepdims.
Object reduced(Context& context, const Objects& a, const Combination& f) {
  const bool keepdims = to_flag(a[2], "keepdims");
  if (!a[1].is_none())
    return along_axis(context, {a[0]}, a[1], keepdims, [&](const Objects& tiles, int axis) {
      return Objects{reduced_along(context, block_of(tiles), axis, f)};
    })[0];
  const Block held = context.producing ? block_of(a) : in_registers(context, block_of(a));
  Block result = reduced_along(context, held, 1, f);
  if (held.rank > 1) result = reduced_along(context, result, 0, f);
  if (keepdims) return reshaped(context, result, Lengths(held.rank, 1));
  return only_element(context, result, is_spread(held));
}

// Narrow types are summed in 32 bits.
Verb reduction(const std::string& name, std::string_view op) {
  return {"Tile." + name + "(self, axis?, keepdims?)",
          [op](Context& context, Objects a) {
            const DType dtype = block_of(a).dtype;
            if (op == "&" || op == "|")
              a[0] = converted(context, a[0], DType::I1);
            else if (bits(dtype) < 32 && (op == "+" || dtype == DType::I1))
              a[0] = converted(context, a[0],
                               is_float(dtype)      ? DType::F32
                               : is_unsigned(dtype) ? DType::U32
                                                    : DType::I32);
            const auto f = [&](const Object& x, const Object& y) {
              return binary(context, op, x, y);
            };
            return reduced(context, a, {f, op == "max" || op == "min"});
          },
          true};
}

Object registers(Context& context, const Objects& a) {
  const Tile tile = in_registers(context, block_of(a)).held;
  return with_sign(Dynamic{tile.slots(0, tile.layout().slot_count())}, block_of(a).dtype);
}

Object from_registers(Context& context, const Objects& a) {
  const Layout& layout = to_layout(context, a[1]);
  const auto* value = a[0].as<Dynamic>();
  if (!value || !value->value.type().is_data() || value->value.type().count != layout.slot_count())
    fail("the layout {} takes {} values from each thread, but was given {}.", to_string(layout),
         layout.slot_count(), describe(a[0]));
  return with_sign(fixed({layout, {value->value}}, 2), dtype_of(a[0], "values"));
}

}  // namespace

Verbs tile_verbs() {
  using A = const Objects&;
  return {
      {"full(shape, value, dtype?)", full},
      {"zeros(shape, dtype?)", [](Context& c, A a) { return full(c, {a[0], 0.0, a[1]}); }},
      {"arange(n, end?)", arange},
      {"from_registers(values, layout)", from_registers},
      {"Tile.layout",
       [](Context& c, A a) {
         // Asking fixes nothing: the answer is the layout that the tile ends up with.
         return in_registers(c, block_of(a)).held.layout();
       }},
      {"Tile.relayout(self, layout)", relayout, true},
      {"Tile.registers(self)", registers},
      {"Tile.reduce(self, function, axis?, keepdims?)",
       [](Context& c, A a) {
         return reduced(c, {a[0], a[2], a[3]},
                        {[&](const Object& x, const Object& y) { return call(c, a[1], {x, y}); }});
       }},
      reduction("sum", "+"),
      reduction("max", "max"),
      reduction("min", "min"),
      reduction("any", "|"),
      reduction("all", "&"),
  };
}

}  // namespace rocke::lang
