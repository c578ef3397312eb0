#include "kernels/settings.h"

#include <algorithm>
#include <charconv>

#include "support/error.h"
#include "support/text.h"

namespace rocke {

Setting::Setting(std::string_view key, std::span<int> numbers)
    : key(key), show([numbers] { return join(numbers, "x"); }), read([=](std::string_view text) {
        const std::vector<std::string_view> parts = split(text, "x");
        bool good = parts.size() == numbers.size();
        for (size_t i = 0; good && i < parts.size(); ++i) {
          const char* end = parts[i].data() + parts[i].size();
          const auto [stop, error] = std::from_chars(parts[i].data(), end, numbers[i]);
          good = stop == end && error == std::errc();
        }
        if (!good)
          fail("{} is {}, but must be {}.", key, in_quotes(text),
               numbers.size() == 1 ? "a whole number"
                                   : format("{} whole numbers joined by x", numbers.size()));
      }) {}

size_t Setting::index_of(std::string_view key, const std::vector<std::string_view>& names,
                         std::string_view text) {
  const auto found = std::ranges::find(names, text);
  if (found == names.end()) fail("{} is {}, but must be one of {}.", key, in_quotes(text), join(names));
  return static_cast<size_t>(found - names.begin());
}

void read_settings(std::string_view text, const std::vector<Setting>& settings) {
  std::string words = normalized(text);
  std::ranges::replace_if(words, [](char c) { return c == ',' || c == '\t' || c == '\n' || c == '\r'; }, ' ');
  for (const std::string_view word : split(words, " ")) {
    if (word.empty()) continue;
    const size_t equals = word.find('=');
    const auto setting = std::ranges::find(settings, word.substr(0, equals), &Setting::key);
    if (equals == std::string_view::npos || setting == settings.end())
      fail("{} is not a setting. Write key=value, with one of the keys {}.", in_quotes(word),
           join(settings, ", ", [](const Setting& s) { return s.key; }));
    setting->read(word.substr(equals + 1));
  }
}

std::string show_settings(const std::vector<Setting>& settings, const std::vector<Setting>& defaults,
                          size_t always) {
  std::vector<std::string> words;
  for (size_t i = 0; i < settings.size(); ++i)
    if (const std::string value = settings[i].show(); i < always || value != defaults[i].show())
      words.push_back(format("{}={}", settings[i].key, value));
  return join(words, " ");
}

}  // namespace rocke
