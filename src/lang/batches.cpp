#include "lang/batches.h"

#include <algorithm>

#include "lang/interpreter.h"
#include "lang/verbs.h"
#include "support/error.h"

namespace rocke::lang {

Object matrix_product(Context& context, const Object& a, const Object& b) {
  const Lengths left = lengths_of(to_block(a, "a")), right = lengths_of(to_block(b, "b"));
  const auto refuse = [&](std::string_view why) {
    fail("{} cannot be multiplied by {}: {}.", describe(a), describe(b), why);
  };
  if (left.size() == 1) refuse("make the vector a row, as in v[None, :]");
  if (right.size() == 1) refuse("make the vector a column, as in v[:, None]");
  if (left.size() == 2 && right.size() == 2) return call(context, builtin("mma"), {a, b});

  const auto planes = [](const Lengths& lengths) { return lengths.size() == 3 ? lengths[0] : 1; };
  const int count = std::max(planes(left), planes(right));
  if (left.back() != right[right.size() - 2] ||
      (planes(left) != planes(right) && std::min(planes(left), planes(right)) != 1))
    refuse("a is [B, M, K] and b is [B, K, N]");
  const auto plane = [&](const Object& tile, const Lengths& lengths, int64_t i) {
    return lengths.size() == 3 ? get_item(context, tile, i % lengths[0]) : tile;
  };
  Objects products;
  for (int i = 0; i < count; ++i)
    products.push_back(call(context, builtin("mma"), {plane(a, left, i), plane(b, right, i)}));
  return call(context, builtin("stack"), {Tuple(std::move(products))});
}

}  // namespace rocke::lang
