// Kernel configurations as text: words such as "tile=128x128x32" or "store=direct".
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rocke {

// One field of a configuration, which it refers to.
struct Setting {
  std::string_view key;
  std::function<std::string()> show;
  std::function<void(std::string_view)> read;

  // Whole numbers, joined by "x".
  Setting(std::string_view key, std::span<int> numbers);
  Setting(std::string_view key, int& number) : Setting(key, std::span(&number, 1)) {}
  Setting(std::string_view key, bool& flag) : Setting(key, flag, {"no", "yes"}) {}

  // `names` are in the order of the enumeration.
  template <class Enum>
  Setting(std::string_view key, Enum& choice, const std::vector<std::string_view>& names)
      : key(key),
        show([&choice, names] { return std::string(names.at(static_cast<size_t>(choice))); }),
        read([&choice, key, names](std::string_view text) {
          choice = static_cast<Enum>(index_of(key, names, text));
        }) {}

 private:
  static size_t index_of(std::string_view key, const std::vector<std::string_view>& names,
                         std::string_view text);
};

// Words are separated by spaces or commas, in any case.
void read_settings(std::string_view text, const std::vector<Setting>& settings);

// The first `always` settings, and those of the rest that differ from `defaults`.
std::string show_settings(const std::vector<Setting>& settings, const std::vector<Setting>& defaults,
                          size_t always);

}  // namespace rocke
