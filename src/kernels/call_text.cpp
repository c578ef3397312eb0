// The text form of a call.
#include <algorithm>

#include "kernels/operation.h"
#include "support/error.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke {
namespace {

constexpr size_t kMaxCallBytes = size_t{1} << 20;
constexpr std::string_view kSpaces = " \t\r\n";

template <class Number>
Number to_number(std::string_view text) {
  if (const auto value = parse_number<Number>(text)) return *value;
  fail("{} is not a number in range.", in_quotes(text));
}

// Takes "[1,2]" from the front of `text`.
Extents take_list(std::string_view& text) {
  const size_t close = text.find(']');
  if (!text.starts_with('[') || close == std::string_view::npos)
    fail("expected a list such as [2,3], found {}.", in_quotes(text));
  Extents numbers;
  if (close > 1)
    for (const std::string_view part : split(text.substr(1, close - 1), ","))
      numbers.push_back(to_number<int64_t>(normalized(part)));
  text.remove_prefix(close + 1);
  return numbers;
}

// The front of `text`, up to a space that is not inside a list of numbers.
std::string_view first_word(std::string_view text) {
  size_t end = 0;
  for (; end < text.size() && kSpaces.find(text[end]) == std::string_view::npos; ++end) {
    if (text[end] != '[') continue;
    const size_t close = text.find_first_not_of("0123456789,- ", end + 1);
    if (close < text.size() && text[close] == ']') end = close;
  }
  return text.substr(0, end);
}

TensorArg parse_tensor(std::string_view text) {
  const std::string_view type = text.substr(0, text.find('['));
  text.remove_prefix(type.size());
  TensorArg tensor = TensorArg::dense(parse_dtype(type), take_list(text));
  if (text.starts_with('/')) tensor.strides = take_list(text = text.substr(1));
  if (text.empty()) return tensor;
  if (!text.starts_with('+'))
    fail("expected +offset or the end of the tensor, found {}.", in_quotes(text));
  tensor.address = to_number<uint64_t>(text.substr(1)) % 16;
  return tensor;
}

TensorArg parse_tensor(const Call& call, std::string_view name, std::string_view text) {
  const size_t tie = text.find_first_of("@~");
  TensorArg tensor = parse_tensor(text.substr(0, tie));
  if (tie == std::string_view::npos) return tensor;
  tensor.overlap = {call.port_index(text.substr(tie + 1)), text[tie] == '@'};
  const Operation& op = call.operation();
  if (!op.orders_overlaps && !op.ports[call.port_index(name)].aliases)
    fail("the kernels of {} do not depend on which tensors overlap {}.", op.name, name);
  if (tensor.overlap->port >= call.port_index(name))
    fail("of two tensors that overlap, the later one names the earlier.");
  return tensor;
}

Option parse_option(OptionKind kind, std::string_view text) {
  switch (kind) {
    case OptionKind::Flag: {
      const std::string word = normalized(text);
      if (word == "yes" || word == "true" || word == "1") return true;
      if (word == "no" || word == "false" || word == "0") return false;
      fail("{} is not yes or no.", in_quotes(text));
    }
    case OptionKind::Integer: return to_number<int64_t>(text);
    case OptionKind::Real: return to_number<double>(text);
    case OptionKind::Integers: {
      if (!text.starts_with('[')) return to_number<int64_t>(text);
      Extents numbers = take_list(text);
      if (!text.empty()) fail("expected the end of the list, found {}.", in_quotes(text));
      return numbers;
    }
    default: return percent_unescaped(text);
  }
}

struct OptionText {
  std::string operator()(bool flag) const { return flag ? "yes" : "no"; }
  std::string operator()(int64_t number) const { return format("{}", number); }
  std::string operator()(double number) const { return format("{}", number); }
  std::string operator()(const Extents& numbers) const {
    return format("[{}]", join(numbers, ","));
  }
  std::string operator()(DType type) const { return std::string(name(type)); }
  std::string operator()(const std::string& text) const { return percent_escaped(text); }
};

}  // namespace

std::string to_string(const Call& call) {
  const Operation& op = call.operation();
  std::string text = op.name;
  for (const Port& port : op.ports) {
    const TensorArg* tensor = call.find(port.name);
    if (!tensor) continue;
    text += format(" {}={}[{}]", port.name, name(tensor->dtype), join(tensor->shape, ","));
    if (tensor->strides != TensorArg::dense(tensor->dtype, tensor->shape).strides)
      text += format("/[{}]", join(tensor->strides, ","));
    if (tensor->address % 16 != 0) text += format("+{}", tensor->address % 16);
    if (const std::optional<Overlap>& tie = tensor->overlap)
      text += (tie->same_view ? '@' : '~') + op.ports[tie->port].name;
  }
  for (size_t i = 0; i < op.options.size(); ++i)
    if (const std::optional<Option>& value = call.options[i])
      text += format(" {}={}", op.options[i].name, std::visit(OptionText(), *value));
  return text;
}

Call parse_call(const Operation& operation, std::string_view text) {
  if (text.size() > kMaxCallBytes)
    fail("a call's text has {} bytes; the limit is {}.", text.size(), kMaxCallBytes);
  Call call(operation);
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
    if (text.empty()) return call;
    const std::string_view word = first_word(text);
    text.remove_prefix(word.size());
    const size_t equals = word.find('=');
    if (equals == std::string_view::npos)
      fail("{}: expected name=value, found {}.", operation.name, in_quotes(word));
    const std::string_view key = word.substr(0, equals);
    const std::string_view value = word.substr(equals + 1);
    try {
      if (std::ranges::count(operation.ports, key, &Port::name) > 0)
        call.set(key, parse_tensor(call, key, value));
      else
        call.set_option(key, parse_option(operation.options[call.option_index(key)].kind, value));
    } catch (const ValueError& error) {
      fail("in {}: {}", in_quotes(word), error.what());
    }
  }
}

Call parse_call(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  const std::string_view name = text.substr(0, text.find_first_of(kSpaces));
  return parse_call(operation(name), text.substr(name.size()));
}

}  // namespace rocke
