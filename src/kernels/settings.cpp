#include "kernels/settings.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"
#include "support/parse.h"
#include "support/text.h"
#include "tile/activation.h"

namespace rocke {

Setting::Setting(std::string_view key, std::span<int> numbers)
    : key(key), show([numbers] { return join(numbers, "x"); }), read([=](std::string_view text) {
        const std::vector<std::string_view> parts = split(text, "x");
        bool good = parts.size() == numbers.size();
        for (size_t i = 0; good && i < parts.size(); ++i) {
          const auto number = parse_number<int>(parts[i]);
          good = number.has_value();
          if (good) numbers[i] = *number;
        }
        if (!good)
          fail("{} is {}, but must be {}.", key, in_quotes(text),
               numbers.size() == 1 ? "a whole number"
                                   : format("{} whole numbers joined by x", numbers.size()));
      }) {}

Setting::Setting(std::string_view key, DType& type)
    : Setting(
          key, [&type] { return std::string(name(type)); },
          [&type](std::string_view text) { type = parse_dtype(text); }) {}

Setting::Setting(std::string_view key, tile::Activation& activation)
    : Setting(
          key, [&activation] { return std::string(name(activation)); },
          [&activation](std::string_view text) { activation = tile::parse_activation(text); }) {}

Setting::Setting(std::string_view key, tile::MemoryForm& form)
    : key(key),
      show([&form] {
        return format("{}{}{}", "cr"[form.inner], form.width, form.far ? "far" : "");
      }),
      read([&form, key](std::string_view text) {
        if (!text.starts_with('r') && !text.starts_with('c'))
          fail("{} is {}, but must be like r8, c1 or r8far.", key, in_quotes(text));
        form.inner = text.starts_with('r') ? 1 : 0;
        form.far = text.ends_with("far");
        Setting(key, form.width).read(text.substr(1, text.size() - (form.far ? 4 : 1)));
      }) {}

Settings::Settings(std::function<std::string()> show, std::shared_ptr<const void> value,
                   const char* tag)
    : state_(std::make_shared<State>()) {
  state_->show = std::move(show);
  state_->value = std::move(value);
  state_->tag = tag;
}

const std::string& Settings::text() const {
  static const std::string none;
  if (!state_) return none;
  std::call_once(state_->shown, [&] { state_->text = state_->show(); });
  return state_->text;
}

void check_form(std::string_view what, const tile::MemoryForm& form, DType dtype) {
  if (!is_power_of_two(form.width) || form.width > 16 / bytes(dtype))
    fail("{} is moved {} elements at a time, but that must be a power of two up to {}.", what,
         form.width, 16 / bytes(dtype));
}

void check_range(std::string_view what, int64_t value, int64_t low, int64_t high) {
  if (value < low || value > high)
    fail("{} is {}, but must be from {} to {}.", what, value, low, high);
}

size_t Setting::index_of(std::string_view key, const std::vector<std::string_view>& names,
                         std::string_view text) {
  const auto found = std::ranges::find(names, text);
  if (found == names.end())
    fail("{} is {}, but must be one of {}.", key, in_quotes(text), join(names));
  return static_cast<size_t>(found - names.begin());
}

void read_settings(std::string_view text, const std::vector<Setting>& settings) {
  std::string words = normalized(text);
  std::ranges::replace_if(
      words, [](char c) { return c == ',' || c == '\t' || c == '\n' || c == '\r'; }, ' ');
  for (const std::string_view word : split(words, " ")) {
    if (word.empty()) continue;
    const size_t equals = word.find('=');
    const auto setting = std::ranges::find(settings, word.substr(0, equals), &Setting::key);
    if (equals == std::string_view::npos || setting == settings.end())
      fail("{} is not a setting. Write key=value, with one of the keys {}.", in_quotes(word),
           join(settings, ", ", [](const Setting& s) { return s.key; }));
    setting->read(word.substr(equals + 1));
  }
  for (const Setting& setting : settings)
    if (setting.check) setting.check();
}

std::string show_settings(const std::vector<Setting>& settings,
                          const std::vector<Setting>& defaults, size_t always) {
  std::vector<std::string> words;
  for (size_t i = 0; i < settings.size(); ++i)
    if (const std::string value = settings[i].show(); i < always || value != defaults[i].show())
      words.push_back(format("{}={}", settings[i].key, value));
  return join(words, " ");
}

}  // namespace rocke
