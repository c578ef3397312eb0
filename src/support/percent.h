// Any bytes as one word: spaces, percent signs and all that is not printable ASCII become %XX.
#pragma once

#include <string>
#include <string_view>

namespace rocke {

std::string percent_escaped(std::string_view text);
std::string percent_unescaped(std::string_view word);

}  // namespace rocke
