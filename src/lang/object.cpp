#include "lang/object.h"

#include <algorithm>

#include "kernels/common/access.h"
#include "lang/tensor_form.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::lang {

namespace {

void check_tuple(size_t weight, int depth) {
  constexpr size_t kMostItems = 1 << 14;
  constexpr int kMostLevels = 16;
  if (weight > kMostItems || depth > kMostLevels)
    fail("a tuple has at most {} items, nested at most {} deep.", kMostItems, kMostLevels);
}

void weigh(const Tuple& tuple, size_t& weight, int depth) {
  check_tuple(weight += tuple.items.size(), depth);
  for (const Object& item : tuple.items)
    if (const auto* inner = item.as<Tuple>()) weigh(*inner, weight, depth + 1);
}

}  // namespace

void check_size(const Object& object) {
  size_t weight = 0;
  if (const auto* tuple = object.as<Tuple>()) weigh(*tuple, weight, 1);
}

Tuple::Tuple(Objects parts) : items(std::move(parts)) {
  for (const Object& item : items) {
    const auto* inner = item.as<Tuple>();
    weight += inner ? inner->weight : 1;
    depth = std::max(depth, inner ? inner->depth + 1 : 1);
  }
  check_tuple(weight, depth);
}

std::optional<std::string> constant_text(const Object& object) {
  if (object.is_none()) return "None";
  if (const auto* flag = object.as<bool>()) return *flag ? "True" : "False";
  if (const auto* whole = object.as<int64_t>()) return format("{}", *whole);
  if (const auto* real = object.as<double>()) return format("{}", *real);
  if (const auto* text = object.as<std::string>()) return *text;
  if (object.as<ir::Type>()) return to_string(to_type(object, "it"));
  if (const auto* layout = object.as<Layout>()) return to_string(*layout);
  const auto* tuple = object.as<Tuple>();
  if (!tuple) return std::nullopt;
  check_size(object);
  std::vector<std::string> parts;
  for (const Object& item : tuple->items) {
    const std::optional<std::string> part = constant_text(item);
    if (!part) return std::nullopt;
    parts.push_back(part->substr(0, 256));
  }
  if (tuple->list) return format("[{}]", join(parts));
  return format("({}{})", join(parts), parts.size() == 1 ? "," : "");
}

std::string describe(const Object& object) {
  if (const auto* value = object.as<Dynamic>()) {
    const std::string type = to_string(value->value.type());
    return "a run-time " + (value->is_unsigned ? "u" + type.substr(1) : type);
  }
  if (const auto* tile = object.as<Block>())
    return tile->rank == 1
               ? format("a tile of {} {}", tile->shape[1], name(tile->dtype))
               : format("a {} tile of {}", join(lengths_of(*tile), "x"), name(tile->dtype));
  if (const auto* view = object.as<View>())
    return format("a tensor with {} ax{}s", view->axes.size(), view->axes.size() == 1 ? "i" : "e");
  if (const auto* tuple = object.as<Tuple>())
    return format("a {} of {}", tuple->list ? "list" : "tuple", tuple->items.size());
  if (const auto* missing = object.as<Missing>()) return "an item that " + missing->why;
  if (const auto* text = object.as<std::string>()) return "the string " + in_quotes(*text);
  if (const auto* space = object.as<Namespace>()) return space->name;
  if (const auto text = constant_text(object))
    return (object.as<ir::Type>() ? "the type " : object.as<Layout>() ? "the layout " : "") + *text;
  if (object.as<Piece>()) return "a window";
  if (object.as<Buffer>()) return "a shared buffer";
  if (object.as<Slice>()) return "a slice";
  if (object.as<Range>() || object.as<Iteration>()) return "a loop's range";
  return "a function";
}

void wrong_kind(std::string_view what, std::string_view wanted, const Object& given) {
  fail<TypeError>("{} must be {}, but is {}.", what, wanted, describe(given));
}

int64_t to_integer(const Object& object, std::string_view what) {
  if (const auto* whole = object.as<int64_t>()) return *whole;
  if (const auto* flag = object.as<bool>()) return *flag ? 1 : 0;
  wrong_kind(what, "an integer known at compile time, such as a Const parameter", object);
}

int to_count(const Object& object, std::string_view what, int low, int high) {
  const int64_t count = to_integer(object, what);
  if (count < low || count > high)
    fail("{} is {}, but must be from {} to {}.", what, count, low, high);
  return static_cast<int>(count);
}

std::optional<bool> constant_truth(const Object& object) {
  if (is_run_time(object)) return std::nullopt;
  if (const auto* flag = object.as<bool>()) return *flag;
  if (const auto* whole = object.as<int64_t>()) return *whole != 0;
  if (const auto* real = object.as<double>()) return *real != 0;
  if (const auto* text = object.as<std::string>()) return !text->empty();
  if (const auto* tuple = object.as<Tuple>()) return !tuple->items.empty();
  if (const auto* range = object.as<Range>()) {
    const std::array bounds = {range->first.as<int64_t>(), range->end.as<int64_t>(),
                               range->step.as<int64_t>()};
    if (std::ranges::count(bounds, nullptr) > 0) return std::nullopt;
    return *bounds[2] > 0 ? *bounds[0] < *bounds[1] : *bounds[0] > *bounds[1];
  }
  if (const auto* missing = object.as<Missing>()) fail("this item {}", missing->why);
  return !object.is_none();
}

bool to_flag(const Object& object, std::string_view what) {
  if (const auto truth = constant_truth(object)) return *truth;
  wrong_kind(what, "true or false at compile time", object);
}

const std::string& to_text(const Object& object, std::string_view what) {
  if (const auto* text = object.as<std::string>()) return *text;
  wrong_kind(what, "a string", object);
}

ir::Type to_type(const Object& object, std::string_view what) {
  if (const auto* type = object.as<ir::Type>()) return *type;
  const auto* text = object.as<std::string>();
  if (!text) wrong_kind(what, "a type, such as f32", object);
  if (const auto type = ir::find_type(*text)) return *type;
  const DType dtype = parse_dtype(*text);
  return is_unsigned(dtype) ? dtype : ir::Type::vector(dtype, 1);
}

DType to_dtype(const Object& object, std::string_view what) {
  const ir::Type type = to_type(object, what);
  if (!type.is_data() || type.count != 1) wrong_kind(what, "an element type, such as f32", object);
  return type.element;
}

const Block& to_block(const Object& object, std::string_view what) {
  if (const auto* block = object.as<Block>()) return *block;
  wrong_kind(what, "a tile", object);
}

Objects to_list(const Object& object) {
  const auto* tuple = object.as<Tuple>();
  return tuple ? tuple->items : Objects{object};
}

std::pair<Shape, int> to_shape(const Object& object) {
  if (const size_t axes = to_list(object).size(); axes == 0 || axes > 2)
    fail("this shape has one or two axes, not {}.", axes);
  return as_matrix(to_lengths(object));
}

Lengths to_lengths(const Object& object) {
  Lengths lengths;
  for (const Object& extent : to_list(object))
    lengths.push_back(to_count(extent, "a tile's extent", 1, 1 << 16));
  as_matrix(lengths);
  return lengths;
}

Lengths lengths_of(Shape shape, Rank rank) {
  const Lengths all = {rank.planes, shape[0] / rank.planes, shape[1]};
  return {all.end() - rank.axes, all.end()};
}

std::pair<Shape, Rank> as_matrix(const Lengths& lengths) {
  const auto axes = static_cast<int>(lengths.size());
  if (axes == 0 || axes > 3) fail("a tile has one to three axes, not {}.", axes);
  int64_t elements = 1;
  for (const int length : lengths)
    if ((elements *= length) > 1 << 18)
      fail("a {} tile is more than any workgroup holds.", join(lengths, "x"));
  return {{static_cast<int>(elements / lengths.back()), lengths.back()},
          {axes, axes == 3 ? lengths[0] : 1}};
}

DType signless(DType dtype) { return is_unsigned(dtype) ? bits_type(dtype) : dtype; }

Object with_sign(const Object& object, DType dtype) {
  if (const auto* block = object.as<Block>(); block && block->dtype != dtype) {
    Block marked = *block;
    marked.dtype = dtype;
    marked.first.reset();
    return marked;
  }
  const auto* value = object.as<Dynamic>();
  if (!value || value->is_unsigned == is_unsigned(dtype)) return object;
  return Dynamic{value->value, value->multiple, value->natural, is_unsigned(dtype)};
}

Object tensor_dtype(DType stored) {
  Object type = ir::Type(loaded_type(stored));
  if (loaded_type(stored) != stored) type.stored_as = stored;
  return type;
}

}  // namespace rocke::lang
