#include <algorithm>
#include <map>
#include <optional>

#include "machine/builder.h"
#include "machine/text.h"
#include "support/dtype.h"
#include "support/text.h"
#include "toolchain/decoder.h"
#include "toolchain/tokens.h"

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;
using Text = std::string_view;
using Texts = std::vector<Text>;
constexpr size_t kNowhere = Text::npos;

constexpr size_t kMaxLineBytes = 8192;
constexpr size_t kMaxStatements = 4 * kMaxInstructions;  // with helpers inlined
constexpr int kMaxStage = 7;

Text without_comment(Text line) {
  return trimmed(line.substr(0, std::min(line.find(';'), line.find("//"))));
}

int integer(Text text, Text what, int low, int high) {
  const std::optional<int64_t> value = find_integer(text);
  if (!value || *value < low || *value > high)
    refuse(0, "{} is an integer from {} to {}, not {}.", what, low, high, in_quotes(text));
  return static_cast<int>(*value);
}

template <size_t N>
int index_in(const std::array<Text, N>& names, Text name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? -1 : static_cast<int>(found - names.begin());
}

// The name after its sigil. Dots join a helper's locals to the call that made them.
std::string name_after(char sigil, Text text) {
  if (text.size() < 2 || text[0] != sigil ||
      !std::ranges::all_of(text.substr(1), [](unsigned char c) {
        return std::isalnum(c) != 0 || c == '_' || c == '.';
      }))
    refuse(0, "expected {} and a name, not {}.", sigil, in_quotes(text));
  return std::string(text.substr(1));
}

std::optional<Operand> find_physical(Text text) {
  if (text.find_first_of(".-|(") != kNowhere) return std::nullopt;
  const isa::Instruction parsed = isa::parse_instruction("_ " + std::string(text));
  if (parsed.operands.size() != 1 || parsed.operands[0].kind > isa::OperandKind::Sgpr)
    return std::nullopt;
  const isa::Operand& found = parsed.operands[0];
  const Operand reg = Operand::physical(static_cast<File>(found.kind), found.index, found.count);
  // Spelling it again catches numbers that wrapped, and those that belong to named registers.
  const bool single = text.ends_with(format("[{0}:{0}]", found.index)) ||
                      text.ends_with(format("[{}]", found.index));
  if (to_string(reg) != text && !(single && found.index < mc::kNamedSgprs))
    refuse(0, "there is no register {}.", in_quotes(text));
  return reg;
}

}  // namespace

class Parser::State {
 public:
  explicit State(const Target& target) : target_(target), scopes_(1) {}

  void read(Text raw, uint32_t line) {
    try {
      if (raw.size() > kMaxLineBytes) refuse(0, "a line has at most {} bytes.", kMaxLineBytes);
      if (++statements_ > kMaxStatements)
        refuse(0, "a kernel has at most {} statements.", kMaxStatements);
      const Text text = without_comment(raw);
      if (recording_ != nullptr)
        record(text, line);
      else if (!text.empty())
        statement(text, line);
    } catch (const CompileError& error) {
      refuse(line, "{}", error.what());
    }
  }

  Kernel kernel() const {
    if (recording_ != nullptr) refuse(recording_->line, "this helper has no closing brace.");
    if (!b_) refuse(0, "the machine IR starts with `kernel NAME`.");
    return Builder(*b_).finish();
  }

  int last_parameter_bytes() {
    return b_ && !b_->kernel().parameters.empty() ? b_->kernel().parameters.back().bytes : 0;
  }

 private:
  struct Helper {
    uint32_t line = 0;
    std::vector<std::string> parameters;
    std::vector<std::pair<std::string, uint32_t>> body;
  };

  // The kernel, or one call of a helper.
  struct Scope {
    std::string suffix;
    std::map<std::string, Operand> registers, labels;
  };

  void record(Text text, uint32_t line) {
    open_braces_ += text.ends_with("{") - text.starts_with("}");
    if (open_braces_ <= 0)
      recording_ = nullptr;
    else
      recording_->body.emplace_back(text, line);
  }

  // "name(a, b)"
  static std::pair<std::string, Texts> signature(Text text) {
    const size_t open = text.find('(');
    if (open == kNowhere || !text.ends_with(")"))
      refuse(0, "expected NAME(...), not {}.", in_quotes(text));
    return {std::string(trimmed(text.substr(0, open))),
            tokens(text.substr(open + 1, text.size() - open - 2), ",")};
  }

  void define_helper(Text text, uint32_t line) {
    if (!strip(text, "", "{") || scopes_.size() > 1)
      refuse(0, "a helper starts with `helper NAME(%a, ...) {{`, outside other helpers.");
    const auto [name, parameters] = signature(text);
    Helper helper{line};
    for (const Text parameter : parameters) helper.parameters.push_back(name_after('%', parameter));
    if (helpers_.contains(name)) refuse(0, "helper {} is defined twice.", in_quotes(name));
    recording_ = &(helpers_[name] = std::move(helper));
    open_braces_ = 1;
  }

  void call(Text text) {
    const auto [name, arguments] = signature(text);
    const auto helper = helpers_.find(name);
    if (helper == helpers_.end()) refuse(0, "there is no helper {}.", in_quotes(name));
    const auto& [line, parameters, body] = helper->second;
    if (arguments.size() != parameters.size())
      refuse(0, "{} takes {} arguments, not {}.", name, parameters.size(), arguments.size());
    if (scopes_.size() > 16)
      refuse(0, "helpers call each other 16 deep at most, and never themselves.");
    Scope scope{format(".{}", ++calls_)};
    for (size_t i = 0; i < arguments.size(); ++i)
      scope.registers[parameters[i]] = operand(arguments[i]);
    scopes_.push_back(std::move(scope));
    for (const auto& [inner, at] : body) read(inner, at);
    scopes_.pop_back();
  }

  void statement(Text text, uint32_t line) {
    const size_t space = std::min(text.find_first_of(" \t"), text.size());
    const Text keyword = text.substr(0, space);
    Text rest = trimmed(text.substr(space));
    if (keyword == "helper") return define_helper(rest, line);
    if (keyword == "kernel") {
      if (b_) refuse(0, "a file holds one kernel.");
      b_.emplace(std::string(rest), target_);
      return;
    }
    if (!b_) refuse(0, "the machine IR starts with `kernel NAME`.");
    b_->line = line;
    if (declaration(keyword, rest) || control(text)) return;

    // The stage of a call holds for all of its helper.
    const uint8_t outer = b_->stage = scopes_.size() > 1 ? b_->stage : 0;
    if (const size_t at = rest.rfind("stage:"); at != kNowhere) {
      b_->stage = static_cast<uint8_t>(
          integer(rest.substr(at + 6), "a stage, at the end of its line,", 0, kMaxStage));
      rest = trimmed(rest.substr(0, at));
    }
    if (keyword == "call")
      call(rest);
    else if (!pseudo(keyword, rest))
      instruction(keyword, rest);
    b_->stage = outer;
  }

  bool declaration(Text keyword, Text rest) {
    Kernel& kernel = b_->kernel();
    const Texts words = tokens(rest, " \t");
    if (const int file = index_in(kFileNames, keyword); file >= 0) {
      for (const Text item : tokens(rest, ",")) declare(static_cast<File>(file), item);
    } else if (keyword == "block_size") {
      kernel.block_size = integer(rest, keyword, 1, kMaxBlockSize);
    } else if (keyword == "vgpr_budget") {
      kernel.vgpr_budget = integer(rest, keyword, 1, target_.max_registers);
    } else if (keyword == "sgpr_budget") {
      kernel.sgpr_budget = integer(rest, keyword, 5, mc::kNamedSgprs);
    } else if (keyword == "scratch_bytes") {
      kernel.scratch_bytes = integer(rest, keyword, 0, 1 << 16);
    } else if (keyword == "hidden_arguments") {
      kernel.hidden_arguments = true;
    } else if (keyword == "param") {
      if (words.size() != 2 || !is_identifier(words[0]) || find(kernel.parameters, words[0]) >= 0)
        refuse(0,
               "expected `param NAME TYPE` with a new name. The type is `pointer`, one such as "
               "i32, or a number of bytes.");
      const std::optional<DType> type = find_dtype(words[1]);
      if (!type && words[1] != "pointer" && !find_integer(words[1]))
        refuse(0, "a parameter's type is `pointer`, one such as i32, or a number of bytes; not {}.",
               in_quotes(words[1]));
      b_->parameter(std::string(words[0]), words[1] == "pointer" ? Builder::kPointer
                                           : type
                                               ? bytes(*type)
                                               : integer(words[1], "a parameter's size", 1, 4096));
    } else if (keyword == "lds") {
      declare_lds(words);
    } else {
      return false;
    }
    return true;
  }

  // "%name", "%name[4]" or "%name[4] = v[8:11]"
  void declare(File file, Text text) {
    const size_t equals = text.find('=');
    const Operand pin = equals == kNowhere ? Operand() : operand(trimmed(text.substr(equals + 1)));
    text = trimmed(text.substr(0, equals));
    const size_t open = std::min(text.find('['), text.size());
    const std::string name = name_after('%', text.substr(0, open));
    Text length = text.substr(open);
    strip(length, "[", "]");
    Scope& scope = scopes_.back();
    if (scope.registers.contains(name)) refuse(0, "%{} is declared twice.", name);
    const int count =
        open == text.size() ? 1 : integer(length, "a register's length", 1, kMaxRegisterLength);
    scope.registers[name] = b_->declare(file, count, name + scope.suffix, pin);
    reserve_number(name);
  }

  // Passes name their registers and labels by index, so the numbers in a text must stay below the
  // next index.
  void reserve_number(const std::string& name) {
    const auto index = static_cast<size_t>(find_integer(name).value_or(0));
    Kernel& kernel = b_->kernel();
    if (index == 0 || index > 4 * kMaxInstructions) return;
    if (kernel.registers.size() <= index) kernel.registers.resize(index + 1);
    if (kernel.labels.size() <= index) kernel.labels.resize(index + 1);
  }

  void declare_lds(const Texts& words) {
    if (words.size() < 2 || words.size() % 2 != 0)
      refuse(0, "expected `lds @NAME BYTES [align N] [at ADDRESS]`.");
    const std::string name = name_after('@', words[0]);
    if (find(b_->kernel().buffers, name) >= 0) refuse(0, "@{} is declared twice.", name);
    int alignment = 16, address = -1;
    for (size_t i = 2; i < words.size(); i += 2) {
      if (words[i] != "align" && words[i] != "at")
        refuse(0, "expected `align` or `at`, not {}.", in_quotes(words[i]));
      (words[i] == "at" ? address : alignment) =
          integer(words[i + 1], words[i], 0, target_.lds_bytes);
    }
    const int buffer =
        b_->lds(name, integer(words[1], "the size of an LDS buffer", 0, INT32_MAX), alignment);
    b_->kernel().buffers[buffer].address = address;
  }

  bool control(Text text) {
    if (text.starts_with(".") && text.ends_with(":"))
      add(Kind::Label, text.substr(0, text.size() - 1));
    else if (text == "}")
      add(Kind::End, {});
    else if (strip(text, "} else", "{"))
      add(Kind::Else, {});
    else if (strip(text, "for ", "{"))
      add(Kind::For, text);
    else if (strip(text, "if ", "{"))
      text == "scc" ? add(Kind::If, {}) : add(Kind::IfLanes, text);
    else
      return false;
    return true;
  }

  void add(Kind kind, Text operands) {
    Instruction instruction = Instruction::pseudo(kind);
    for (const Text piece : tokens(operands, ",")) {
      if (instruction.size == mc::kMaxOperands)
        refuse(0, "there are more than {} operands.", mc::kMaxOperands);
      instruction.slots[instruction.size++] =
          kind == Kind::Interleave ? group(piece) : operand(piece);
    }
    b_->append(instruction);
  }

  static Operand group(Text text) {
    const size_t colon = text.find(':');
    const int unit = index_in(kUnitNames, text.substr(0, colon));
    if (unit < 0 || colon == kNowhere)
      refuse(0, "expected UNIT:COUNT, not {}. The units are {}.", in_quotes(text),
             join(kUnitNames));
    return {.kind = Operand::Kind::Integer,
            .id = unit,
            .value = integer(text.substr(colon + 1), "a count", 1, 1024)};
  }

  bool pseudo(Text keyword, Text rest) {
    if (keyword == "barrier" || keyword == "drain") {
      strip(rest, "in:");
      const int buffer = rest.empty() ? Instruction::kAnyBuffer : buffer_of(rest).id;
      if (keyword == "barrier")
        b_->barrier(buffer);
      else
        b_->append(Instruction::pseudo(Kind::Drain)).buffer = static_cast<int16_t>(buffer);
      return true;
    }
    if (const int kind = index_in(kKeywords, keyword); kind >= 0) {
      if (kind >= static_cast<int>(Kind::For))
        refuse(
            0,
            "a loop or condition has `{{` at the end of its line, and `}}` on a line of its own.");
      add(static_cast<Kind>(kind), keyword == "fence" ? Text() : rest);
      return true;
    }
    const int input =
        index_in(std::to_array<Text>({"thread_id", "block_id", "grid_size", "argument"}), keyword);
    if (input < 0) return false;
    const Texts parts = tokens(rest, ",");
    const int index = parts.size() != 2 ? -1
                      : input == 3      ? find(b_->kernel().parameters, parts[1])
                                        : index_in(std::to_array<Text>({"x", "y", "z"}), parts[1]);
    if (index < 0)
      refuse(0, "{} takes a register, then {}.", keyword,
             input == 3 ? "a parameter's name" : "x, y or z");
    constexpr std::array kReaders = {&Builder::thread_id, &Builder::block_id, &Builder::grid_size,
                                     &Builder::argument};
    ((*b_).*kReaders[input])(operand(parts[0]), index);
    return true;
  }

  // Commas part the operands. The modifiers follow the last one, after spaces.
  void instruction(Text mnemonic, Text rest) {
    Texts texts = tokens(rest, ",");
    Texts tail;
    if (!texts.empty()) {
      tail = tokens(texts.back(), " \t");
      texts.pop_back();
      const bool counters = mnemonic.starts_with("s_wait") && tail[0].find('(') != kNowhere;
      if (!counters &&
          (!texts.empty() || tail[0].find(':') == kNowhere || tail[0].ends_with("]"))) {
        texts.push_back(tail[0]);
        tail.erase(tail.begin());
      }
    }
    std::vector<Operand> operands;
    for (const Text text : texts) operands.push_back(operand(text));
    Operand offset, buffer;
    Texts modifiers;
    for (Text text : tail) {
      if (strip(text, "in:"))
        buffer = buffer_of(text);
      else if (text.starts_with("offset:") && text.find('(') == kNowhere)
        offset = operand(text.substr(7));
      else
        modifiers.push_back(text);
    }
    const bool relative = offset.kind == Operand::Kind::Buffer;
    if (offset && !relative && !offset.is_integer())
      refuse(0, "an offset is an integer, or @BUFFER plus one.");
    Instruction& made = b_->op(mnemonic, operands, join(modifiers, " "), offset.value);
    if (relative) buffer = offset;
    if (buffer && !made.touches_lds())
      refuse(0, "{} does not touch LDS, so it takes no buffer.", mnemonic);
    if (buffer) made.buffer = static_cast<int16_t>(buffer.id);
    made.offset_in_buffer = relative;
  }

  template <class Item>
  static int find(const std::vector<Item>& items, Text name) {
    const auto found = std::ranges::find(items, name, &Item::name);
    return found == items.end() ? -1 : static_cast<int>(found - items.begin());
  }

  Operand buffer_of(Text text) {
    if (text.starts_with("%")) {
      const Operand passed = virtual_register(text);
      if (passed.kind == Operand::Kind::Buffer) return passed;
    }
    const size_t sign = std::min(text.find_first_of("+-"), text.size());
    const int id = find(b_->kernel().buffers, name_after('@', text.substr(0, sign)));
    if (id < 0)
      refuse(0, "{} is not declared. Add `lds {} BYTES`.", text.substr(0, sign),
             text.substr(0, sign));
    return {.kind = Operand::Kind::Buffer,
            .id = id,
            .value = sign == text.size()
                         ? 0
                         : integer(text.substr(sign), "an offset", -(1 << 20), 1 << 20)};
  }

  Operand virtual_register(Text text) const {
    const size_t open = std::min(text.find('['), text.size());
    const std::string name = name_after('%', text.substr(0, open));
    const Scope& scope = scopes_.back().registers.contains(name) ? scopes_.back() : scopes_.front();
    const auto found = scope.registers.find(name);
    if (found == scope.registers.end())
      refuse(0, "%{0} is not declared. Add `vgpr %{0}` or `sgpr %{0}`.", name);
    const Operand whole = found->second;
    Text range = text.substr(open);
    if (range.empty()) return whole;
    if (!whole.is_register() || !strip(range, "[", "]"))
      refuse(0, "{} is no part of a register.", in_quotes(text));
    const size_t colon = range.find(':');
    const std::string what = "an index into %" + name;
    const int first = integer(range.substr(0, colon), what, 0, whole.count - 1);
    const int last =
        colon == kNowhere ? first : integer(range.substr(colon + 1), what, first, whole.count - 1);
    return whole.part(first, last - first + 1);
  }

  Operand operand(Text text) {
    if (const std::optional<int64_t> value = find_integer(text)) return Operand::integer(*value);
    if (text.starts_with("@")) return buffer_of(text);
    if (text.starts_with(".")) {
      const std::string name = name_after('.', text);
      Operand& label = scopes_.back().labels[name];
      if (!label) label = b_->kernel().add_label(name + scopes_.back().suffix);
      reserve_number(name);
      return label;
    }
    Text bare = text;
    uint8_t flags = strip(bare, "-") || strip(bare, "neg(", ")") ? Operand::kNeg : 0;
    if (strip(bare, "|", "|") || strip(bare, "abs(", ")")) flags |= Operand::kAbs;
    if (strip(bare, "sext(", ")")) flags |= Operand::kSext;
    std::optional<Operand> reg =
        bare.starts_with("%") ? virtual_register(bare) : find_physical(bare);
    if (reg && flags != 0 && !reg->is_register())
      refuse(0, "only a register takes a sign or bars, not {}.", in_quotes(text));
    if (reg) reg->flags ^= flags;
    return reg ? *reg : Operand::word(text);
  }

  const Target& target_;
  std::optional<Builder> b_;
  std::vector<Scope> scopes_;
  std::map<std::string, Helper> helpers_;
  Helper* recording_ = nullptr;
  int open_braces_ = 0;
  int calls_ = 0;
  size_t statements_ = 0;
};

Parser::Parser(const Target& target) : state_(std::make_unique<State>(target)) {}
Parser::~Parser() = default;
void Parser::read(Text statement, uint32_t line) { state_->read(statement, line); }
Kernel Parser::kernel() const { return state_->kernel(); }
int Parser::last_parameter_bytes() const { return state_->last_parameter_bytes(); }

bool is_machine_ir(Text text) {
  for (const Text line : split(text, "\n"))
    if (const Texts words = tokens(without_comment(line), " \t"); !words.empty())
      return words[0] == "kernel" || words[0] == "helper";
  return false;
}

Kernel parse(Text text, const Target& target) {
  Parser parser(target);
  uint32_t number = 0;
  for (const Text line : split(text, "\n")) parser.read(line, ++number);
  return parser.kernel();
}

}  // namespace rocke::machine
