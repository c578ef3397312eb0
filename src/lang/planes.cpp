#include "lang/planes.h"

#include <algorithm>

#include "lang/operators.h"
#include "lang/shapes.h"
#include "lang/verbs.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

// Its part in a tile of these extents, as a row, a column or a matrix.
Object without_planes(Context& context, const Object& object, const Lengths& lengths) {
  const auto* block = object.as<Block>();
  if (!block) return object;
  if (broadcast_lengths({object, Block{as_matrix(lengths).first, {3, lengths[0]}}}) != lengths)
    fail("{} has more elements than the {} that it is for.", describe(object), join(lengths, "x"));
  const int rows = lengths[0] * lengths[1];
  const Block all =
      block->shape[0] == 1 || block->shape[0] == rows ? *block : with_rows(context, *block, rows);
  return reshaped(context, all, {all.shape[0], all.shape[1]});
}

Objects without_planes(Context& context, Objects indices, const Lengths& lengths) {
  for (Object& index : indices) index = without_planes(context, index, lengths);
  return indices;
}

// The indices of a tile's elements, of which the first is at `at`.
Objects box_at(Context& context, const Object& view, const Object& at, const Lengths& lengths) {
  Objects indices = to_list(at);
  if (view.as<View>()->axes.size() != 3 || indices.size() != 3)
    fail(
        "a tile with 3 axes at {} coordinates does not fit {}. Index the tensor's other axes "
        "first, as in x[b, h].",
        indices.size(), describe(view));
  for (size_t axis = 0; axis < 3; ++axis) {
    Lengths own(3, 1);
    own[axis] = lengths[axis];
    const Object offsets = call(context, builtin("arange"), {lengths[axis]});
    const Object index =
        binary(context, "+", offsets, to_index(context, indices[axis], "a tile's origin"));
    indices[axis] = reshaped(context, *index.as<Block>(), own);
  }
  return indices;
}

void refuse_for_planes(const Object& argument, std::string_view name) {
  if (!argument.is_none()) fail("{} is for tiles of one or two axes, not of three.", name);
}

}  // namespace

bool any_has_planes(const Objects& objects) {
  return std::ranges::any_of(
      objects, [](const Object& each) { return each.as<Block>() && each.as<Block>()->rank == 3; });
}

Object gather_planes(Context& context, const View& view, const Objects& indices) {
  const Lengths lengths = broadcast_lengths(indices);
  const Object rows = view_item(context, view, without_planes(context, indices, lengths));
  return reshaped(context, to_block(rows, "what tiles of indices name"), lengths);
}

void scatter_planes(Context& context, const View& view, const Objects& indices,
                    const Object& value) {
  const Lengths lengths = broadcast_lengths(indices);
  set_view_item(context, view, without_planes(context, indices, lengths),
                without_planes(context, value, lengths));
}

Object load_planes(Context& context, const Objects& a) {
  refuse_for_planes(a[4], "layout");
  refuse_for_planes(a[5], "cache");
  const View& view = *a[0].as<View>();
  const Objects indices = box_at(context, a[0], a[1], to_lengths(a[2]));
  Object tile = gather_planes(context, view, indices);
  if (a[3].is_none()) return tile;
  Object inside = view.exists ? Object(Dynamic{view.exists}) : true;
  for (size_t axis = 0; axis < 3; ++axis)
    inside = binary(context, "&", inside,
                    binary(context, "&", binary(context, ">=", indices[axis], 0),
                           binary(context, "<", indices[axis], view.extent(axis))));
  return choose(context, inside, tile, assignable(context, a[3], dtype_of(tile, "it")));
}

Object store_planes(Context& context, const Objects& a) {
  refuse_for_planes(a[4], "cache");
  const Lengths lengths = lengths_of(*a[2].as<Block>());
  Objects indices = without_planes(context, box_at(context, a[0], a[1], lengths), lengths);
  if (!a[3].is_none()) {
    if (dtype_of(a[3], "mask") != DType::I1) wrong_kind("mask", "of truth values", a[3]);
    indices[0] = choose(context, without_planes(context, a[3], lengths), indices[0], -1);
  }
  set_view_item(context, *a[0].as<View>(), indices, without_planes(context, a[2], lengths));
  return {};
}

}  // namespace rocke::lang
