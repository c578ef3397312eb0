// Text formatting in fmt's syntax, for numbers and strings.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace rocke {

namespace detail {
std::string vformat(fmt::string_view pattern, fmt::format_args args);
}

template <class... Args>
std::string format(std::string_view pattern, const Args&... args) {
  return detail::vformat({pattern.data(), pattern.size()}, fmt::make_format_args(args...));
}

// join({1, 2}, ", ", show) is show(1) + ", " + show(2).
template <class Range, class Show>
std::string join(const Range& items, std::string_view separator, Show show) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += show(item);
    first = false;
  }
  return text;
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return rocke::format("{}", item); });
}

}  // namespace rocke
