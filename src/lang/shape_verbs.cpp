// Indexing, reshaping and joining tiles, as NumPy does arrays.
#include <algorithm>
#include <numeric>

#include "lang/operators.h"
#include "lang/shapes.h"
#include "lang/verbs.h"
#include "lang/wide.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

const Block& tile_in(const Objects& a) { return *a[0].as<Block>(); }

// The items of one tuple, or else the arguments themselves.
Objects spread_out(std::span<const Object> arguments) {
  return arguments.size() == 1 ? to_list(arguments[0])
                               : Objects(arguments.begin(), arguments.end());
}

struct Positions {
  int first, count, step;
};

Positions positions_in(int size, const Slice& slice) {
  const int64_t step = slice.step.is_none() ? 1 : to_integer(slice.step, "this slice's step");
  if (step == 0) fail("a slice's step cannot be 0.");
  const int low = step < 0 ? -1 : 0, high = low + size;
  const auto bound = [&](const Object& given, int absent) {
    if (given.is_none()) return absent;
    const int64_t position = to_integer(given, "this slice's bound");
    return static_cast<int>(
        std::clamp<int64_t>(position < 0 ? position + size : position, low, high));
  };
  const int first = bound(slice.first, step < 0 ? high : low);
  const int distance = (bound(slice.end, step < 0 ? low : high) - first) * (step < 0 ? -1 : 1);
  if (distance <= 0) fail("this slice of a tile is empty.");
  const auto stride = static_cast<int>(std::clamp<int64_t>(step, -size, size));
  return {first, (distance - 1) / std::abs(stride) + 1, stride};
}

Object reshape(Context& context, const Objects& a) {
  const Block& block = tile_in(a);
  const int elements = block.shape[0] * block.shape[1];
  Lengths lengths;
  for (const Object& extent : spread_out(std::span(a).subspan(1))) {
    const bool open = to_integer(extent, "a tile's extent") == -1;
    lengths.push_back(open ? -1 : to_count(extent, "a tile's extent", 1, 1 << 18));
  }
  if (std::ranges::count(lengths, -1) > 1) fail("only one extent of a shape can be -1.");
  Lengths known = lengths;
  std::ranges::replace(known, -1, 1);
  const Shape shape = as_matrix(known).first;
  const int rest = elements / (shape[0] * shape[1]);
  if (rest * shape[0] * shape[1] != elements || (rest != 1 && known == lengths))
    fail("{} has {} elements, which do not fill the shape ({}).", describe(block), elements,
         join(lengths));
  std::ranges::replace(lengths, -1, rest);
  return reshaped(context, block, lengths);
}

Object transpose(Context& context, const Objects& a) {
  const Block& block = tile_in(a);
  std::vector<int> all(block.rank);
  std::iota(all.begin(), all.end(), 0);
  std::vector<int> order(all.rbegin(), all.rend());
  if (a.size() > 1 && !a[1].is_none()) {
    order.clear();
    for (const Object& axis : to_list(a[1]))
      order.push_back(static_cast<int>(position_in(all.size(), axis)));
    if (!std::ranges::is_permutation(order, all))
      fail("the axes ({}) do not name each axis of {} once.", join(order), describe(block));
  }
  return permuted(context, block, order);
}

Object repeat(Context& context, const Objects& a) {
  const Block& block = tile_in(a);
  const int repeats = to_count(a[1], "repeats", 1, 1 << 16);
  Lengths lengths = a[2].is_none() ? Lengths{block.shape[0] * block.shape[1]} : lengths_of(block);
  const size_t axis = a[2].is_none() ? 0 : position_in(lengths.size(), a[2]);
  tile::Strided view = dense_view(lengths);
  view.axes.insert(view.axes.begin() + static_cast<int>(axis) + 1, {repeats, 0});
  lengths[axis] = static_cast<int>(std::min<int64_t>(int64_t{lengths[axis]} * repeats, 1 << 30));
  return viewed(context, block, view, lengths);
}

Object broadcast_to(Context& context, const Objects& a) {
  const Lengths lengths = to_lengths(a[1]);
  const auto [shape, rank] = as_matrix(lengths);
  const Block shaped = filled(shape, rank, context.builder.zero(DType::I1));
  const Object result = pointwise(context, {a[0], shaped}, [](auto x) { return x[0]; });
  if (result.as<Block>()->shape != shape)
    fail("{} does not broadcast to that shape.", describe(a[0]));
  return with_sign(result, tile_in(a).dtype);
}

Object joined_tiles(Context& context, const Objects& tiles, const Object& given_axis, bool stacks) {
  if (tiles.empty()) fail("there are no tiles to join.");
  const Lengths first = lengths_of(to_block(tiles[0], "each of the tiles"));
  const size_t axis =
      given_axis.is_none() ? 0 : position_in(first.size() + (stacks ? 1 : 0), given_axis);
  const DType dtype = common_dtype(tiles, "what is joined");
  std::vector<Block> parts;
  for (const Object& each : tiles) {
    Lengths own = lengths_of(to_block(each, "each of the tiles"));
    Lengths others = own;
    if (!stacks && own.size() == first.size()) others[axis] = first[axis];
    if (others != first)
      fail("{} and {} must have one shape{}.", describe(tiles[0]), describe(each),
           stacks ? "" : format(", but for axis {}", axis));
    if (stacks) own.insert(own.begin() + static_cast<int>(axis), 1);
    parts.push_back(reshaped(context, *converted(context, each, dtype).as<Block>(), own));
  }
  return concatenated(context, parts, axis);
}

Verb joining(const std::string& name, bool stacks) {
  return {name + "(tiles, axis?)", [stacks](Context& context, const Objects& a) {
            if (!a[0].as<Tuple>()) wrong_kind("tiles", "a tuple or list of tiles", a[0]);
            const auto work = [&context, axis = a[1], stacks](const Objects& tiles) {
              return joined_tiles(context, tiles, axis, stacks);
            };
            const Objects tiles = items_of(a[0]);
            return remembering(context, work(tiles), tiles, work);
          }};
}

}  // namespace

Object tile_item(Context& context, const Block& block, const Objects& indices) {
  const tile::Strided whole = dense_view(lengths_of(block));
  tile::Strided view;
  size_t axis = 0;
  bool has_step = false;
  for (const Object& index : indices) {
    if (index.is_none()) {
      view.axes.push_back({1, 1});
      continue;
    }
    if (axis == whole.axes.size()) fail("{} has too few axes for these indices.", describe(block));
    const auto [size, stride] = whole.axes[axis++];
    if (is_run_time(index))
      fail<TypeError>(
          "a tile is in registers, so its index must be a constant, not {}. Store the tile in a "
          "Shared buffer from shared(), and index that.",
          describe(index));
    const auto* slice = index.as<Slice>();
    const auto [first, count, step] =
        slice ? positions_in(size, *slice)
              : Positions{static_cast<int>(position_in(size, index)), 1, 1};
    view.origin += first * stride;
    has_step |= step != 1;
    if (slice) view.axes.push_back({count, step * stride});
  }
  view.axes.insert(view.axes.end(), whole.axes.begin() + static_cast<int>(axis), whole.axes.end());
  Lengths lengths;
  for (const auto& each : view.axes) lengths.push_back(each.size);
  const Block part = viewed(context, block, view, lengths.empty() ? Lengths{1} : lengths);
  if (lengths.empty()) return only_element(context, part, false);
  // A part of a pipeline's matrix is read here, and outlives the matrix's release.
  const bool is_part = part.shape[0] * part.shape[1] < block.shape[0] * block.shape[1];
  const bool reads = is_part && block.make && block.rank < 3 && !has_step && !context.producing;
  return reads ? in_registers(context, part) : part;
}

Verbs shape_verbs() {
  using A = const Objects&;
  return {
      {"Tile.shape",
       [](Context&, A a) {
         const Lengths lengths = lengths_of(tile_in(a));
         return Tuple(Objects(lengths.begin(), lengths.end()));
       }},
      {"Tile.T", transpose, true},
      {"Tile.transpose(self, axes?)", transpose, true},
      {"Tile.reshape(self, *shape)", reshape, true},
      {"Tile.repeat(self, repeats, axis?)", repeat, true},
      {"Tile.broadcast_to(self, shape)", broadcast_to, true},
      joining("concatenate", false),
      joining("stack", true),
  };
}

}  // namespace rocke::lang
