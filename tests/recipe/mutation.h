// What the fuzzers of kernel files share: a mutator that starts from the kept files and changes
// them a word at a time, so that most inputs get past the first check.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <random>

#include "recipe/bytes.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t capacity);

namespace rocke::testing {

class Mutator {
 public:
  Mutator(const std::vector<std::string>& seeds, unsigned seed) : seeds_(seeds), random_(seed) {}

  size_t mutate(uint8_t* data, size_t size, size_t capacity) {
    std::string text(recipe::as_text({data, size}));
    if (size < 64 || below(2) == 0) text = any_seed();
    const size_t choice = below(8);
    if (choice < 3) {
      const auto [first, end] = word_in(text);
      text.replace(first, end - first, word_like(text[first]));
    } else if (choice < 5) {
      const std::string donor = any_seed();
      const auto [first, end] = part_of(text);
      const auto [from, to] = part_of(donor);
      text.replace(first, end - first, donor, from, to - from);
    }
    size = std::min(text.size(), capacity);
    std::copy_n(text.begin(), size, data);
    return choice < 5 ? size : LLVMFuzzerMutate(data, size, capacity);
  }

 private:
  using Span = std::pair<size_t, size_t>;

  size_t below(size_t count) { return random_() % count; }
  const std::string& any_seed() { return seeds_[below(seeds_.size())]; }
  static bool in_word(char c) { return std::isalnum(static_cast<uint8_t>(c)) != 0 || c == '_'; }

  Span word_in(const std::string& text) {
    size_t first = below(text.size());
    while (first > 0 && (!in_word(text[first]) || in_word(text[first - 1]))) --first;
    size_t end = first;
    while (end < text.size() && in_word(text[end])) ++end;
    return {first, end};
  }

  std::string word_like(char first) {
    constexpr std::array kEdges = {"0",
                                   "1",
                                   "-1",
                                   "3",
                                   "16",
                                   "257",
                                   "65536",
                                   "2147483647",
                                   "-2147483648",
                                   "4294967296",
                                   "9223372036854775807",
                                   "-9223372036854775808",
                                   "18446744073709551615",
                                   "0.5",
                                   "1e108"};
    if (first >= '0' && first <= '9' && below(2) == 0) return kEdges.at(below(kEdges.size()));
    const std::string& donor = any_seed();
    const auto [from, to] = word_in(donor);
    return donor.substr(from, to - from);
  }

  // A node of a program, or else a line.
  Span part_of(const std::string& text) {
    const size_t at = below(text.size());
    const size_t open = text.find("[\"", at);
    if (open == std::string::npos)
      return {text.rfind('\n', at) + 1, std::min(text.find('\n', at + 1), text.size())};
    size_t end = open + 1;
    for (int depth = 1; depth > 0 && end < text.size(); ++end)
      depth += static_cast<int>(text[end] == '[') - static_cast<int>(text[end] == ']');
    return {open, end};
  }

  const std::vector<std::string>& seeds_;
  std::mt19937 random_;
};

inline std::string kept_file(const std::string& name) {
  return std::string(recipe::as_text(recipe::read_file(KEPT_FILES "/v1/" + name, 1 << 20)));
}

}  // namespace rocke::testing
