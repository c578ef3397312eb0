#include <algorithm>
#include <charconv>
#include <map>
#include <unordered_map>

#include "ir/text.h"
#include "ir/verifier.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/parse.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke::ir {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(without_bom(text)) {}

  KernelDef run() {
    try {
      parse_kernel();
    } catch (const ValueError& error) {
      fail("kernel text, line {}: {}", line_, error.what());
    }
    verify(kernel_);
    return std::move(kernel_);
  }

 private:
  // The next character of this line, after spaces and a // comment; '\n' at its end.
  char peek() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r"), rest_.size()));
    if (rest_.starts_with("//")) rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
    return rest_.empty() ? '\n' : rest_[0];
  }

  bool accept(char c) {
    if (peek() != c || rest_.empty()) return false;
    rest_.remove_prefix(1);
    if (c == '\n') ++line_;
    return true;
  }

  [[noreturn]] void expected(std::string_view what) const {
    fail("expected {}, found {}.", what,
         rest_.empty() ? "the end" : in_quotes(rest_.substr(0, rest_.find('\n'))));
  }

  void expect(char c) {
    if (!accept(c)) expected(c == '\n' ? "the end of the line" : format("'{}'", c));
  }

  void skip_blank_lines() {
    while (accept('\n')) continue;
  }

  std::string_view word(std::string_view what) {
    peek();
    size_t end = rest_.find_first_of(" \t\r\n,:()[]{}=@\"%");
    if (rest_.starts_with("ptr<")) end = rest_.find('>') + 1;
    if (end == 0 || rest_.empty()) expected(what);
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(text.size());
    return text;
  }

  template <class Int>
  static Int to_number(std::string_view text, int base) {
    Int value = 0;
    const auto [stop, error] = std::from_chars(text.begin(), text.end(), value, base);
    if (stop != text.end() || error != std::errc())
      fail("{} is not a number in range.", in_quotes(text));
    return value;
  }

  template <class Int>
  Int number() {
    return to_number<Int>(word("a number"), 10);
  }

  std::string string() {
    expect('"');
    std::string text;
    while (!rest_.starts_with('"')) {
      if (rest_.size() < 3 || rest_[0] == '\n') expected("a closing quote");
      const bool escape = rest_[0] == '\\';
      text += escape ? static_cast<char>(to_number<uint8_t>(rest_.substr(1, 2), 16)) : rest_[0];
      rest_.remove_prefix(escape ? 3 : 1);
    }
    rest_.remove_prefix(1);
    return text;
  }

  Type type() {
    const std::string_view text = word("a type");
    if (const auto found = find_type(text)) return *found;
    fail("{} is not a type.", in_quotes(text));
  }

  ValueId define(std::string_view name, Type type) {
    const ValueId value = kernel_.new_value(type);
    if (!values_.emplace(name, value).second) fail("value {} is defined twice.", in_quotes(name));
    return value;
  }

  void parse_arguments(Region& region, std::vector<std::string>* labels) {
    expect('(');
    if (accept(')')) return;
    do {
      expect('%');
      const std::string_view name = word("a value's name");
      if (labels) labels->push_back(string());
      expect(':');
      region.arguments.push_back(define(name, type()));
    } while (accept(','));
    expect(')');
  }

  void parse_kernel() {
    skip_blank_lines();
    if (word("the word kernel") != "kernel") fail("a kernel starts with the word kernel.");
    kernel_.name = string();
    while (peek() != '(') parse_setting();
    parse_arguments(kernel_.body, &kernel_.parameter_names);
    parse_ops(kernel_.body, 0);
    skip_blank_lines();
    if (!rest_.empty()) expected("the end");
  }

  void parse_setting() {
    const std::string_view key = word("a setting or '('");
    expect('=');
    if (key == "arch")
      kernel_.arch = canonical_arch(word("a target"));
    else if (key == "block")
      kernel_.block_size = number<int>();
    else if (key == "cluster")
      kernel_.cluster_size = number<int>();
    else if (key == "waves")
      kernel_.min_waves = number<int>();
    else if (key == "lds")
      kernel_.lds_bytes = number<int>();
    else
      fail("unknown setting {}. The settings are arch, block, cluster, waves, lds.",
           in_quotes(key));
  }

  void parse_ops(Region& region, int depth) {
    if (depth > kMaxNesting) fail("control flow is nested more than {} deep.", kMaxNesting);
    expect('{');
    for (skip_blank_lines(); !accept('}'); skip_blank_lines()) {
      region.ops.push_back(parse_op(depth));
      expect('\n');
    }
  }

  Op parse_op(int depth) {
    std::vector<std::string_view> results;
    while (accept('%')) results.push_back(word("a value's name"));
    if (!results.empty()) expect('=');
    const std::string_view name = word("an op");
    const OpInfo* row = find_op(name);
    if (!row) fail("unknown op {}.", in_quotes(name));
    Op op{row->code};
    while (accept('%')) {
      const std::string_view operand = word("a value's name");
      const auto found = values_.find(operand);
      if (found == values_.end()) fail("value {} is not defined.", in_quotes(operand));
      op.operands.push_back(found->second);
    }
    const bool hex = parse_attributes(op);
    if (!results.empty()) expect(':');
    for (const std::string_view result : results) op.results.push_back(define(result, type()));
    if (hex && op.code == Opcode::Const && !op.results.empty()) {
      int64_t& pattern = op.attributes[0];
      const int width = bits(kernel_.types[op.results[0]].element);
      if (low_bits(pattern, width) == static_cast<uint64_t>(pattern))
        pattern = sign_extend(pattern, width);
    }
    if (peek() == 'i') op.array = parse_array();
    if (accept('@')) op.location = parse_location();
    while (peek() == '(') {
      Region& region = op.regions.emplace_back();
      parse_arguments(region, nullptr);
      parse_ops(region, depth + 1);
    }
    return op;
  }

  // Whether the last was in hexadecimal, which gives a constant's bits.
  bool parse_attributes(Op& op) {
    bool hex = false;
    if (!accept('[')) return hex;
    do {
      const std::string_view text = word("a number");
      hex = text.starts_with("0x");
      op.attributes.push_back(hex ? static_cast<int64_t>(to_number<uint64_t>(text.substr(2), 16))
                                  : to_number<int64_t>(text, 10));
    } while (accept(','));
    expect(']');
    return hex;
  }

  int parse_array() {
    if (word("the word in") != "in") fail("an access names its array after the word in.");
    LdsArray array{string(), number<uint32_t>(), number<uint32_t>()};
    const auto [entry, added] = arrays_.emplace(array, kernel_.arrays.size());
    if (added) kernel_.arrays.push_back(std::move(array));
    return entry->second;
  }

  Location parse_location() {
    const auto [entry, added] = files_.emplace(string(), kernel_.files.size());
    if (added) kernel_.files.push_back(entry->first);
    expect(':');
    return {entry->second, number<uint32_t>()};
  }

  std::string_view rest_;
  int line_ = 1;
  KernelDef kernel_;
  std::unordered_map<std::string_view, ValueId> values_;
  std::unordered_map<std::string, uint32_t> files_;
  std::map<LdsArray, int> arrays_;
};

}  // namespace

KernelDef parse(std::string_view text) {
  if (text.size() > kMaxTextBytes)
    fail("kernel text has {} bytes; the limit is {}.", text.size(), kMaxTextBytes);
  return Parser(text).run();
}

}  // namespace rocke::ir
