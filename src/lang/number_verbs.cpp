// Random numbers, and clamp.
#include <algorithm>

#include "lang/operators.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "tile/philox.h"

namespace rocke::lang {
namespace {

// The same number as an i32 or an i64, or for a u64 the same bits.
Object as_philox_input(Context& context, const Object& given, std::string_view what) {
  const DType dtype = dtype_of(given, what);
  const auto* value = given.as<Dynamic>();
  if (is_float(dtype) || dtype == DType::I1 || (value && value->value.type().count != 1))
    wrong_kind(what, "an integer or a tile of them", given);
  return converted(context, given,
                   bits(dtype) < 32 || dtype == DType::I32 ? DType::I32 : DType::I64);
}

// Each run of up to four offsets in a thread is likely to lie in one block of the stream.
Tile random_tile(const Tile& seeds, const Tile& offsets, int axis, int group, bool known_aligned) {
  const Layout runs = offsets.layout().with_runs_first(axis, group);
  const std::vector<Value> seed = seeds.rearranged(runs, 1).chunks();
  const std::vector<Value> offset = offsets.rearranged(runs, 1).chunks();
  std::vector<Value> words;
  while (words.size() < offset.size()) {
    const size_t first = words.size();
    if (known_aligned) {
      std::ranges::copy(tile::random_block(seed[first], offset[first]), std::back_inserter(words));
      continue;
    }
    size_t end = first + group;
    while (end < seed.size() && seed[end].id == seed[first].id) end += group;
    std::ranges::copy(
        tile::random_words(seed[first], std::span(offset).subspan(first, end - first), group),
        std::back_inserter(words));
  }
  return Tile(runs, std::move(words)).rearranged(offsets.layout(), 1);
}

Object random_bits(Context& context, const Objects& a) {
  const Object seed = as_philox_input(context, a[0], "the seed");
  const Object offsets = as_philox_input(context, a[1], "offsets");
  const auto* block = offsets.as<Block>();
  const int axis = block && block->shape[1] == 1 ? 0 : 1;
  if (!block || context.producing || (seed.as<Block>() && seed.as<Block>()->shape[axis] > 1))
    return pointwise(context, {seed, offsets}, [](std::span<const Value> x) {
      std::vector<Value> words;
      for (int i = 0; i < x[0].type().count; ++i)
        words.push_back(tile::random_word(ir::slice(x[0], i), ir::slice(x[1], i)));
      return ir::pack(words);
    });

  // This settles the layout as for any function of elements.
  std::vector<Value> seeds, places;
  const auto collect = [&](std::span<const Value> x) {
    seeds.push_back(x[0]);
    places.push_back(x[1]);
    return context.builder.integer(0);
  };
  Block result = *pointwise(context, {seed, offsets}, collect, true).as<Block>();
  const Layout layout = result.held.layout();
  const int group = layout.run_length(axis, 4);
  const auto* counting = a[1].as<Block>();
  const bool known_aligned = group == 4 && counting->first && counting->first->multiple >= 4;
  result.held = random_tile({layout, seeds}, {layout, places}, axis, group, known_aligned);
  return result;
}

Object random_fraction(Context& context, const Objects& a) {
  return pointwise(context, {random_bits(context, a)}, [](std::span<const Value> x) {
    return convert(x[0] >> 8, DType::F32) * 0x1p-24;
  });
}

// Unlike minimum and maximum, it keeps a NaN of either side.
Object bounded(Context& context, const Object& x, const Object& bound, bool from_below) {
  if (bound.is_none()) return x;
  const auto is_real = [](const Object& each) {
    return is_float(dtype_of(each, "what is clamped"));
  };
  if (!is_real(x) && !is_real(bound)) return binary(context, from_below ? "max" : "min", x, bound);
  Object beyond = binary(context, from_below ? "<" : ">", x, bound);
  const Object no_number = binary(context, "!=", bound, bound);
  if (constant_truth(no_number) != false) beyond = binary(context, "|", beyond, no_number);
  if (const std::optional<bool> known = constant_truth(beyond))
    return binary(context, "*", *known ? bound : x, 1.0);
  return choose(context, beyond, bound, x);
}

}  // namespace

Verbs number_verbs() {
  return {
      {"random(seed, offsets)", random_fraction},
      {"random_bits(seed, offsets)", random_bits},
      {"clamp(x, low, high)",
       [](Context& c, const Objects& a) {
         return bounded(c, bounded(c, a[0], a[1], true), a[2], false);
       }},
  };
}

}  // namespace rocke::lang
