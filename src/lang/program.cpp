#include "lang/program.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/error.h"
#include "support/json.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

using Json = nlohmann::json;

constexpr int kAny = -1;

struct SyntaxInfo {
  std::string_view name;
  int children;
};

constexpr auto kSyntax = std::to_array<SyntaxInfo>({
    {"block", kAny},      {"assign", 2},    {"update", 2},  {"if", 3},       {"for", 3},
    {"while", 2},         {"assert", 2},    {"none", 0},    {"bool", 0},     {"integer", 0},
    {"real", 0},          {"string", 0},    {"type", 0},    {"name", 0},     {"builtin", 0},
    {"global", 0},        {"tuple", kAny},  {"list", kAny}, {"unary", 1},    {"binary", 2},
    {"and", 2},           {"or", 2},        {"choose", 3},  {"call", kAny},  {"keyword", 1},
    {"star", 1},          {"attribute", 1}, {"index", 2},   {"slice", kAny}, {"function", 2},
    {"comprehension", 3},
});

// Each step may compare or copy one.
void check_length(const std::string& text) {
  constexpr size_t kLongest = 4096;
  if (text.size() > kLongest) fail("{} is over the limit of {} bytes.", in_quotes(text), kLongest);
}

// [kind, line, text or number or null, children...]
Node read_node(const Json& json, Program& program) {
  const auto* info = std::ranges::find(kSyntax, json.at(0).get<std::string>(), &SyntaxInfo::name);
  if (info == kSyntax.end())
    fail("it has a node of the unknown kind {}.", in_quotes(json[0].get<std::string>()));
  Node node{static_cast<Syntax>(info - kSyntax.begin()),
            whole_number<uint32_t>(json.at(1), "a node's line")};
  const Json& value = json.at(2);
  if (node.kind == Syntax::Bool || node.kind == Syntax::Integer || node.kind == Syntax::Global)
    node.number = whole_number<int64_t>(value, "a node's value");
  else if (!value.is_null())
    value.get_to(node.text);
  check_length(node.text);
  for (size_t i = 3; i < json.size(); ++i) node.children.push_back(read_node(json[i], program));
  const size_t count = node.children.size();
  if (info->children != kAny       ? std::cmp_not_equal(count, info->children)
      : node.kind == Syntax::Slice ? count != 2 && count != 3
                                   : node.kind == Syntax::Call && count == 0)
    fail("a node of the kind {} has {} children.", info->name, node.children.size());
  program.prints |= node.kind == Syntax::Builtin && node.text == "print";
  return node;
}

Constant read_constant(const Json& json, const Declared& declared, const std::string& what) {
  if (declared.kind == Declared::Kind::Integer) return whole_number<int64_t>(json, what);
  return canonical_constant(declared, json.get<std::string>());
}

Declared read_declared(const Json& json) {
  constexpr auto kKinds = std::to_array<std::string_view>(
      {"tensor", "scalar", "integer", "string", "real", "function"});
  const auto* kind = std::ranges::find(kKinds, json.at("kind").get<std::string>());
  if (kind == kKinds.end()) fail("a parameter has an unknown kind.");
  Declared declared{json.at("name"), static_cast<Declared::Kind>(kind - kKinds.begin())};
  const auto is_separator = [](unsigned char c) { return c <= ' ' || c == '='; };
  if (declared.name.empty() || std::ranges::any_of(declared.name, is_separator) ||
      declared.name == "print_log")
    fail("a parameter cannot be named {}.", in_quotes(declared.name));
  if (json.contains("dtype") || declared.kind == Declared::Kind::Scalar)
    declared.dtype = parse_dtype(json.at("dtype").get<std::string>());
  declared.python = json.value("python", false);
  if (json.contains("rank"))
    declared.rank = whole_number(json["rank"], "the number of axes of " + declared.name, 0, 8);
  declared.optional = declared.kind == Declared::Kind::Tensor && json.value("optional", false);
  if (json.contains("default") && declared.is_constant())
    declared.usual = read_constant(json["default"], declared, "the default of " + declared.name);
  const Json choices = json.value("choices", Json::object());
  for (const auto& [label, index] : choices.items())
    declared.choices[label] = whole_number<uint32_t>(index, "a function's number");
  return declared;
}

Arguments read_config(const Json& json, const Program& program) {
  constexpr size_t kMostConfigs = 1024;
  if (!json.is_object() || json.empty() || program.configs.size() == kMostConfigs)
    fail("it has more than {} configs, or one that is no map of constants.", kMostConfigs);
  Arguments config;
  for (const auto& [name, value] : json.items()) {
    const auto declared = std::ranges::find(program.declared, name, &Declared::name);
    if (declared == program.declared.end() || !declared->is_constant())
      fail("a config sets {}, which is none of its constants.", in_quotes(name));
    config[name] = read_constant(value, *declared, "a config's " + name);
  }
  const auto same_name = [](const auto& a, const auto& b) { return a.first == b.first; };
  if (!program.configs.empty() && !std::ranges::equal(config, program.configs[0], same_name))
    fail("its configs do not all set the same constants.");
  return config;
}

void read(Program& program) {
  if (JsonExtent(program.json).depth > kMaxProgramDepth)
    fail("it is nested more than {} deep.", kMaxProgramDepth);
  const Json json = Json::parse(program.json);
  json.at("name").get_to(program.name);
  if (json.contains("revision"))
    program.revision = whole_number(json["revision"], "its revision", 1, INT32_MAX);
  if (program.revision > kRevision)
    fail("it is in revision {} of the language, and this rocke reads up to {}. Use a newer rocke.",
         program.revision, kRevision);
  for (const Json& entry : json.at("parameters")) {
    Declared declared = read_declared(entry);
    if (std::ranges::count(program.declared, declared.name, &Declared::name) > 0 ||
        program.declared.size() == 64)
      fail("it has more than 64 parameters, or two named {}.", in_quotes(declared.name));
    program.declared.push_back(std::move(declared));
  }
  for (const Json& entry : json.at("functions")) {
    program.functions.push_back({entry.at("file"), read_node(entry.at("code"), program)});
    check_length(program.functions.back().file);
    if (program.functions.back().node.kind != Syntax::Function)
      fail("a function's code is no function.");
  }
  if (program.functions.empty()) fail("it has no function.");
  for (const Declared& declared : program.declared)
    for (const auto& [label, index] : declared.choices)
      if (index >= program.functions.size()) fail("it has no function {}.", in_quotes(label));
  for (const Json& entry : json.value("configs", Json::array()))
    program.configs.push_back(read_config(entry, program));
}

}  // namespace

Constant canonical_constant(const Declared& declared, Constant value) {
  if (declared.kind != Declared::Kind::Real) return value;
  const auto* text = std::get_if<std::string>(&value);
  const std::optional<double> real =
      text ? parse_number<double>(*text) : static_cast<double>(std::get<int64_t>(value));
  if (!real) fail("{} must be a real number, not {}.", declared.name, in_quotes(*text));
  return format("{}", *real);
}

std::shared_ptr<const Program> read_program(std::string_view json) {
  if (json.size() > kMaxProgramBytes)
    fail("a kernel's program has {} bytes; the limit is {}.", json.size(), kMaxProgramBytes);
  auto program = std::make_shared<Program>();
  program->json = json;
  try {
    read(*program);
  } catch (const Json::exception& error) {
    fail("a kernel's program is damaged: {}", in_quotes(error.what()));
  } catch (const ValueError& error) {
    fail("a kernel's program is not valid: {}", error.what());
  }
  return program;
}

}  // namespace rocke::lang
