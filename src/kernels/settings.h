// Kernel configurations as text: words such as "tile=128x128x32" or "store=direct".
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tile/memory_form.h"

namespace rocke {

namespace tile {
enum class Activation : uint8_t;
}

// One field of a configuration, which it refers to.
struct Setting {
  std::string_view key;
  std::function<std::string()> show;
  std::function<void(std::string_view)> read;
  std::function<void()> check;  // if given, it runs once all words are read

  // Whole numbers, joined by "x".
  Setting(std::string_view key, std::span<int> numbers);
  Setting(std::string_view key, int& number) : Setting(key, std::span(&number, 1)) {}
  Setting(std::string_view key, bool& flag) : Setting(key, flag, {"no", "yes"}) {}

  Setting(std::string_view key, DType& type);
  Setting(std::string_view key, tile::Activation& activation);
  // "r8" is rows in pieces of 8 elements, "c1" columns of single ones, and "r8far" may be far.
  Setting(std::string_view key, tile::MemoryForm& form);
  Setting(std::string_view key, std::function<std::string()> show,
          std::function<void(std::string_view)> read)
      : key(key), show(std::move(show)), read(std::move(read)) {}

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
std::string show_settings(const std::vector<Setting>& settings,
                          const std::vector<Setting>& defaults, size_t always);

// The text form of any Spec for which there is a `std::vector<Setting> settings_of(Spec&)`.
template <class Spec>
std::string spec_text(Spec spec, size_t always = 0) {
  Spec defaults{};
  return show_settings(settings_of(spec), settings_of(defaults), always);
}

template <class Spec>
Spec parse_spec(std::string_view text, Spec spec = {}) {
  read_settings(text, settings_of(spec));
  return spec;
}

// A configuration or a spec. From a family's table to its builder it is a value of the family's own
// type. It is text only where it comes from or goes to a user, a tuning store or a bundle.
class Settings {
 public:
  Settings() = default;
  explicit(false) Settings(std::string_view text)
      : Settings([copy = std::string(text)] { return copy; }, {}, nullptr) {}
  explicit(false) Settings(const std::string& text) : Settings(std::string_view(text)) {}
  explicit(false) Settings(const char* text) : Settings(std::string_view(text)) {}

  // `always` is as for spec_text.
  template <class Spec>
  static Settings of(Spec value, size_t always = 0) {
    const auto held = std::make_shared<const Spec>(std::move(value));
    return {[held, always] { return spec_text(*held, always); }, held, &tag_of<Spec>};
  }

  // The value, or what the text makes of `defaults`. Text that is not valid is a ValueError.
  template <class Spec>
  Spec as(Spec defaults = {}) const {
    if (state_ && state_->tag == &tag_of<Spec>)
      return *static_cast<const Spec*>(state_->value.get());
    return parse_spec(text(), std::move(defaults));
  }

  // It is made when first asked for.
  const std::string& text() const;
  // Neither a value nor any text.
  bool empty() const { return !state_ || (!state_->value && text().empty()); }

 private:
  struct State {
    std::function<std::string()> show;
    std::shared_ptr<const void> value;
    const char* tag = nullptr;
    std::once_flag shown;
    std::string text;
  };

  // Its address stands for the type, since this layer is built with no run-time type information.
  template <class Spec>
  static inline char tag_of = 0;

  Settings(std::function<std::string()> show, std::shared_ptr<const void> value, const char* tag);

  std::shared_ptr<State> state_;
};

// A width that is no power of two or is over 16 bytes is a ValueError. `what` names the tensor.
void check_form(std::string_view what, const tile::MemoryForm& form, DType dtype);
void check_range(std::string_view what, int64_t value, int64_t low, int64_t high);

}  // namespace rocke
