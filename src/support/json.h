// Reading JSON that came from outside.
#pragma once

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "support/error.h"

namespace rocke {

// Ask before parsing: copying and printing a value recurse. The parser's own callback could count
// the depth, but it makes a long list of objects take quadratic time.
struct JsonExtent {
  size_t depth = 0;
  size_t items = 0;

  explicit JsonExtent(std::string_view text) {
    size_t open = 0;
    bool in_string = false;
    for (size_t i = 0; i < text.size(); ++i) {
      const char c = text[i];
      in_string ^= c == '"';
      if (in_string) {
        i += c == '\\';
        continue;
      }
      open += c == '[' || c == '{';
      open -= open > 0 && (c == ']' || c == '}');
      depth = std::max(depth, open);
      items += c == ',' || c == ':' || c == '[';
    }
  }
};

// Use this and never get<Integer>(), which casts a boolean, a fraction or a number out of range.
template <class Integer>
Integer whole_number(const nlohmann::json& value, std::string_view what,
                     Integer least = std::numeric_limits<Integer>::min(),
                     Integer most = std::numeric_limits<Integer>::max()) {
  const auto fits = [&](auto number) {
    return std::cmp_greater_equal(number, least) && std::cmp_less_equal(number, most);
  };
  if (value.is_number_unsigned() ? !fits(value.get<uint64_t>())
                                 : !value.is_number_integer() || !fits(value.get<int64_t>()))
    fail("{} must be an integer from {} to {}, and is {}.", what, least, most,
         value.is_number() || value.is_boolean() ? value.dump() : "no number");
  return value.get<Integer>();
}

}  // namespace rocke
