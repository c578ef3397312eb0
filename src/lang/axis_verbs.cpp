// Work along one axis of a tile that depends on the order of its elements, or takes several tiles.
#include <algorithm>

#include "kernels/common/access.h"
#include "lang/operators.h"
#include "lang/shapes.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"
#include "tile/scan.h"
#include "tile/sort.h"

namespace rocke::lang {
namespace {

// A scan by the author's function costs more to exchange than a sum does, so it gets longer runs.
constexpr int kRunOfAuthorsScan = 8;
// As `prefer` counts: more than a load would lose, and less than a conversion.
constexpr double kCostOfScanInOtherLayout = 0.5;

// From one value of each tile on either side to one value for each.
using CombineObjects = std::function<Objects(const Objects& left, const Objects& right)>;

Object call_method(Context& context, const Object& self, const std::string& name, Objects rest) {
  return call(context, attribute(context, self, name), std::move(rest));
}

Objects broadcast_together(Context& context, const Object& tiles) {
  if (!tiles.as<Tuple>() || tiles.as<Tuple>()->items.empty())
    wrong_kind("tiles", "a tuple of one or more tiles", tiles);
  Objects all = items_of(tiles);
  for (const Object& each : all) to_block(each, "each of the tiles");
  const Lengths lengths = broadcast_lengths(all);
  for (Object& each : all)
    if (lengths_of(*each.as<Block>()) != lengths)
      each = call_method(context, each, "broadcast_to",
                         {Tuple(Objects(lengths.begin(), lengths.end()))});
  return all;
}

CombineObjects on_tuples(Context& context, const Object& function) {
  return [&context, function](const Objects& left, const Objects& right) {
    const Object both = call(context, function, {Tuple(left), Tuple(right)});
    if (!both.as<Tuple>() || both.as<Tuple>()->items.size() != left.size())
      wrong_kind("what the function gives", format("a tuple of {} values", left.size()), both);
    return items_of(both);
  };
}

// It refers to `tiles` and `f`.
tile::CombineParts on_parts(Context& context, const Objects& tiles, const CombineObjects& f) {
  return [&](const tile::ElementParts& a, const tile::ElementParts& b) {
    const auto dtype = [&](size_t i) { return tiles[i].as<Block>()->dtype; };
    Objects left, right;
    for (size_t i = 0; i < tiles.size(); ++i) {
      left.push_back(with_sign(Dynamic{a[i]}, dtype(i)));
      right.push_back(with_sign(Dynamic{b[i]}, dtype(i)));
    }
    const int64_t effects = context.effects;
    const Objects both = f(left, right);
    if (context.effects != effects)
      fail(
          "the function is also run on values whose result is dropped, so it may not write, print, "
          "assert, read by a pointer or have a while loop.");
    tile::ElementParts parts;
    for (size_t i = 0; i < tiles.size(); ++i) {
      const Object part = is_number(both[i]) ? assignable(context, both[i], dtype(i)) : both[i];
      if (!part.as<Dynamic>() || part.as<Dynamic>()->value.type() != a[i].type() ||
          dtype_of(part, "it") != dtype(i))
        wrong_kind("what the function gives", name(dtype(i)), part);
      parts.push_back(part.as<Dynamic>()->value);
    }
    return parts;
  };
}

// Puts in registers the tile whose layout the others will take, and gives it.
Block leading_tile(Context& context, Objects& tiles) {
  Object& leader = *std::ranges::max_element(tiles, {}, [](const Object& each) {
    return each.as<Block>()->make ? -1 : static_cast<int>(each.as<Block>()->priority);
  });
  leader = in_registers(context, *leader.as<Block>());
  return *leader.as<Block>();
}

tile::Zipped zipped_like(Context& context, const Objects& tiles, const Block& leader) {
  std::vector<Tile> all;
  for (const Object& each : tiles)
    all.push_back(in_layout(context, *each.as<Block>(), layout_of(leader)));
  return zip(all);
}

Objects unzipped(const tile::Zipped& results, const Objects& like, const Block& leader) {
  Objects tiles;
  for (size_t i = 0; i < like.size(); ++i)
    tiles.push_back(
        with_sign(following(layout_of(leader), results.part(i), 2), like[i].as<Block>()->dtype));
  return tiles;
}

// What the waves that only copy get for tiles like these, or for their reductions along an axis.
Objects withheld_like(Context& context, const Objects& tiles, std::optional<int> reduced_axis = {},
                      std::optional<DType> dtype = {}) {
  Objects results;
  for (const Object& each : tiles) {
    Shape shape = each.as<Block>()->shape;
    if (reduced_axis) shape[*reduced_axis] = 1;
    results.emplace_back(withheld(context, shape, 2, dtype.value_or(each.as<Block>()->dtype)));
  }
  return results;
}

Objects scanned(Context& context, const Objects& given, const Object& axis, const Object& reverse,
                int run, const CombineObjects& f) {
  const bool backward = to_flag(reverse, "reverse");
  return along_axis(context, given, axis, {}, [&](Objects tiles, int along) {
    if (context.producing) return withheld_like(context, tiles);
    const Block leader = leading_tile(context, tiles);
    const auto best = [=, lanes = context.target().wave_size](const Layout& like) {
      return layout_for_scan(like, along, run, lanes);
    };
    if (leader.priority != LayoutPriority::Fixed)
      prefer(context, leader.tie, layout_of(leader).then({best, {}}).value_or(Layout()),
             kCostOfScanInOtherLayout);
    return unzipped(scan(context.team(), zipped_like(context, tiles, leader), along, backward,
                         on_parts(context, tiles, f)),
                    tiles, leader);
  });
}

Object running_sum(Context& context, const Objects& a) {
  const DType dtype = a[0].as<Block>()->dtype;
  const DType wide = is_float(dtype) ? DType::F32 : is_unsigned(dtype) ? DType::U32 : DType::I32;
  return scanned(context, {bits(dtype) < 32 ? converted(context, a[0], wide) : a[0]}, a[1], a[2], 1,
                 [&](const Objects& x, const Objects& y) {
                   return Objects{binary(context, "+", x[0], y[0])};
                 })[0];
}

Object scan_of_one(Context& context, const Objects& a) {
  return scanned(context, {a[0]}, a[2], a[3], kRunOfAuthorsScan,
                 [&](const Objects& x, const Objects& y) {
                   return Objects{call(context, a[1], {x[0], y[0]})};
                 })[0];
}

Object scan_of_several(Context& context, const Objects& a) {
  return Tuple(scanned(context, broadcast_together(context, a[0]), a[2], a[3], kRunOfAuthorsScan,
                       on_tuples(context, a[1])));
}

Object reduction_of_several(Context& context, const Objects& a) {
  const CombineObjects f = on_tuples(context, a[1]);
  const auto work = [&](Objects tiles, int along) {
    if (context.producing) return withheld_like(context, tiles, along);
    const Block leader = leading_tile(context, tiles);
    return unzipped(reduce(context.team(), zipped_like(context, tiles, leader), along,
                           on_parts(context, tiles, f)),
                    tiles, leader);
  };
  return Tuple(along_axis(context, broadcast_together(context, a[0]), a[2],
                          to_flag(a[3], "keepdims"), work));
}

Object best_index(Context& context, const Objects& a, bool largest) {
  const auto work = [&](const Objects& tiles, int along) {
    if (context.producing) return withheld_like(context, tiles, along, DType::I32);
    const Block held = in_registers(context, *tiles[0].as<Block>());
    ++context.collectives;
    return Objects{following(
        layout_of(held),
        index_of_best(context.team(), held.held, along, {largest, is_unsigned(held.dtype)}), 2)};
  };
  return along_axis(context, {a[0]}, a[1], to_flag(a[2], "keepdims"), work)[0];
}

Object sorted(Context& context, const Objects& a, bool give_indices) {
  const DType given = a[0].as<Block>()->dtype, dtype = give_indices ? DType::I32 : given;
  const tile::ElementOrder order{to_flag(a[2], "descending"), is_unsigned(given)};
  const auto work = [&](const Objects& tiles, int along) {
    if (context.producing) return withheld_like(context, tiles, {}, dtype);
    const auto as_rows = [&](const Block& x) { return along == 1 ? x : transposed(x); };
    const Block rows = as_rows(*tiles[0].as<Block>());
    const tile::Team& team = context.team();
    ++context.collectives;
    const Tile held = is_power_of_two(rows.shape[1])
                          ? in_layout(context, rows, layout_for_sort(team, rows.shape, given))
                          : in_registers(context, rows).held;
    return Objects{with_sign(as_rows(fixed(sort_rows(team, held, order, give_indices), 2)), dtype)};
  };
  // As in NumPy, it is the last axis unless another is named.
  return along_axis(context, {a[0]}, a[1].is_none() ? Object(-1) : a[1], {}, work)[0];
}

Object mean(Context& context, const Objects& a) {
  const Block& block = *a[0].as<Block>();
  const Lengths lengths = lengths_of(block);
  const int count =
      a[1].is_none() ? block.shape[0] * block.shape[1] : lengths[position_in(lengths.size(), a[1])];
  // A sum of integers could wrap.
  const Object reals = is_float(block.dtype) ? a[0] : converted(context, a[0], DType::F32);
  const Object sum = call_method(context, reals, "sum", {a[1], a[2]});
  return is_power_of_two(count) ? binary(context, "*", sum, 1.0 / count)
                                : binary(context, "/", sum, count);
}

}  // namespace

Verbs axis_verbs() {
  using A = const Objects&;
  return {
      {"Tile.cumsum(self, axis?, reverse?)", running_sum, true},
      {"Tile.scan(self, function, axis?, reverse?)", scan_of_one},
      {"scan(tiles, function, axis?, reverse?)", scan_of_several},
      {"reduce(tiles, function, axis?, keepdims?)", reduction_of_several},
      {"Tile.argmax(self, axis?, keepdims?)",
       [](Context& c, A a) { return best_index(c, a, true); }},
      {"Tile.argmin(self, axis?, keepdims?)",
       [](Context& c, A a) { return best_index(c, a, false); }},
      {"Tile.sort(self, axis?, descending?)", [](Context& c, A a) { return sorted(c, a, false); }},
      {"Tile.argsort(self, axis?, descending?)",
       [](Context& c, A a) { return sorted(c, a, true); }},
      {"Tile.mean(self, axis?, keepdims?)", mean},
  };
}

}  // namespace rocke::lang
