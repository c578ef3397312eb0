#include "recipe/recipe.h"

#include <algorithm>
#include <set>

#include "emit/llvm.h"
#include "ir/text.h"
#include "lang/configs.h"
#include "support/error.h"
#include "support/parse.h"
#include "support/text.h"

namespace rocke::recipe {
namespace {

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words = split(text, " ");
  std::erase(words, "");
  return words;
}

std::string_view key_of(std::string_view word) { return word.substr(0, word.find('=')); }

bool has_key(std::string_view settings, std::string_view key) {
  return std::ranges::count(words_of(settings), key, key_of) > 0;
}

// Replaces the word that has the same key, or else adds this one.
void set_word(std::string& settings, const std::string& word) {
  std::vector<std::string_view> words = words_of(settings);
  const auto found = std::ranges::find(words, key_of(word), key_of);
  (found == words.end() ? words.emplace_back() : *found) = word;
  settings = join(words, " ");
}

// Only a spelling that prints back the same, so that a recipe's defaults give its first spec.
std::optional<int64_t> as_integer(std::string_view text) {
  const std::optional<int64_t> number = parse_number<int64_t>(text);
  return number && format("{}", *number) == text ? number : std::nullopt;
}

// "tile=128x64x32" becomes "tile={tile_m}x{tile_n}x{tile_k}", with those three parameters.
std::string open_word(std::string_view word, std::vector<Parameter>& parameters) {
  const std::string_view key = key_of(word);
  if (key == word || !is_identifier(key)) return std::string(word);
  const std::string_view value = word.substr(key.size() + 1);
  const std::vector<std::string_view> parts = split(value, "x");
  const bool numbers =
      std::ranges::all_of(parts, [](auto part) { return as_integer(part).has_value(); });
  const bool of_a_product = parts.size() <= 3 && (key == "tile" || key == "waves" || key == "atom");
  std::vector<Parameter> added;
  if (!numbers) added.push_back({std::string(key), std::string(value)});
  for (size_t i = 0; numbers && i < parts.size(); ++i) {
    const std::string suffix = of_a_product ? format("_{}", "mnk"[i]) : format("_{}", i);
    added.push_back({format("{}{}", key, parts.size() == 1 ? "" : suffix), *as_integer(parts[i])});
  }
  for (const Parameter& each : added)
    if (std::ranges::count(parameters, each.name, &Parameter::name) > 0) return std::string(word);
  parameters.insert(parameters.end(), added.begin(), added.end());
  return format("{}={}", key,
                join(added, "x", [](const Parameter& p) { return '{' + p.name + '}'; }));
}

// A value stays one word, so that it cannot set anything else.
std::string as_word(std::string_view name, const Value& value) {
  if (const auto* number = std::get_if<int64_t>(&value)) return format("{}", *number);
  const auto& text = std::get<std::string>(value);
  const auto plain = [](char c) { return c > ' ' && c <= '~' && c != ',' && c != '{' && c != '}'; };
  if (!std::ranges::all_of(text, plain))
    fail("{} is {}, but a setting is one word, with no comma or brace.", name, in_quotes(text));
  return text;
}

std::string filled(std::string_view pattern, const std::vector<Parameter>& parameters) {
  std::string text;
  while (!pattern.empty()) {
    const size_t open = std::min(pattern.find('{'), pattern.size());
    text += pattern.substr(0, open);
    pattern.remove_prefix(open);
    if (!pattern.empty()) {
      const size_t close = pattern.find('}');
      const auto found =
          std::ranges::find(parameters, pattern.substr(1, close - 1), &Parameter::name);
      if (close == std::string_view::npos || found == parameters.end())
        fail("the recipe has no parameter for {}.",
             in_quotes(pattern.substr(0, close == std::string_view::npos ? close : close + 1)));
      text += as_word(found->name, found->value);
      pattern.remove_prefix(close + 1);
    }
    if (text.size() > kMaxSpecBytes)
      fail("the recipe's spec expands past the limit of {} bytes.", kMaxSpecBytes);
  }
  return text;
}

std::string kind_of(const Value& value) { return value.index() == 0 ? "an integer" : "a string"; }

// Nothing if the constant is not one that a call could give for this type.
std::optional<Option> as_scalar(const lang::Node& constant, DType dtype) {
  using lang::Syntax;
  if (constant.kind == Syntax::Real && is_float(dtype)) return parse_number<double>(constant.text);
  if (constant.kind != Syntax::Integer && constant.kind != Syntax::Bool) return std::nullopt;
  if (is_float(dtype)) return static_cast<double>(constant.number);
  if (dtype != DType::I1) return constant.number;
  if (constant.number != 0 && constant.number != 1) return std::nullopt;
  return constant.number == 1;
}

// A scalar's default is in the signature of the kernel's function, as a constant.
std::vector<std::optional<Option>> scalar_defaults(const lang::Program& program,
                                                   const Operation& operation) {
  Call call(operation);
  for (const lang::Node& parameter : program.functions[0].node[0].children) {
    const auto declared =
        std::ranges::find(program.declared, parameter.text, &lang::Declared::name);
    if (parameter.kind == lang::Syntax::Keyword && declared != program.declared.end() &&
        declared->kind == lang::Declared::Kind::Scalar)
      call.options[call.option_index(declared->name)] =
          as_scalar(parameter[0], declared->dtype.value_or(DType::I32));
  }
  return call.options;
}

Value canonical_in(const lang::Program& program, const std::string& name, const Value& value) {
  const auto declared = std::ranges::find(program.declared, name, &lang::Declared::name);
  return declared == program.declared.end() ? value : lang::canonical_constant(*declared, value);
}

// A program's defaults, without those that its configurations are free to set.
Arguments fixed_arguments(const Recipe& recipe) {
  Arguments arguments = defaults_of(recipe);
  std::erase_if(arguments, [&](const auto& each) {
    return lang::is_tuned(*recipe.program, each.first) && !has_key(recipe.config, each.first);
  });
  return arguments;
}

}  // namespace

Recipe from_spec(const Family& family, std::string_view spec, const Target& target) {
  Recipe recipe{.kind = Recipe::Kind::Library,
                .name = ir::symbol_name(family.build(spec, target).name),
                .arch = std::string(target.name),
                .family = family.name};
  std::string plain(spec);
  std::ranges::replace_if(
      plain, [](char c) { return c == ',' || c == '\t' || c == '\n' || c == '\r'; }, ' ');
  recipe.spec = join(words_of(plain), " ",
                     [&](std::string_view word) { return open_word(word, recipe.parameters); });
  check(recipe);
  return recipe;
}

Recipe from_plan(const Plan& plan, const Target& target) {
  const Step& step = main_step(plan);
  if (const lang::Program* program = lang::program_of(plan.call.operation())) {
    Recipe recipe = from_program(lang::read_program(program->json),
                                 lang::parse_arguments(*program, step.spec.text()));
    recipe.arch = target.name;
    return recipe;
  }

  // A spec leaves out what is at its default. The configuration may name it, and then it can be
  // open too, provided that the family reads it as the same kernel.
  const std::string wanted = ir::print(step.family->build(step.spec, target));
  std::string spec = step.spec.text();
  for (const std::string_view word : words_of(plan.config)) {
    if (has_key(spec, key_of(word))) continue;
    const std::string longer = format("{} {}", spec, word);
    try {
      if (ir::print(step.family->build(longer, target)) == wanted) spec = longer;
    } catch (const ValueError&) {  // NOLINT(bugprone-empty-catch): the word is the op's alone
    }
  }
  Recipe recipe = from_spec(*step.family, spec, target);
  recipe.call = to_string(plan.call);
  recipe.config = plan.config;
  return recipe;
}

Recipe from_program(std::shared_ptr<const lang::Program> program, const Arguments& arguments) {
  Recipe recipe{
      .kind = Recipe::Kind::Program, .name = program->name, .program = std::move(program)};
  for (const lang::Parameter& each : lang::parameters_of(*recipe.program)) {
    if (!each.usual && !arguments.contains(each.name))
      fail("{} has no default for {}, and a recipe needs one. Give it a value.", recipe.name,
           each.name);
    recipe.parameters.push_back(
        {each.name, each.usual.value_or(each.is_string ? Value("") : Value(0))});
  }
  return with_arguments(std::move(recipe), arguments);
}

void check(const Recipe& recipe) {
  if (recipe.parameters.size() > kMaxParameters)
    fail("the recipe has {} parameters; the limit is {}.", recipe.parameters.size(),
         kMaxParameters);
  std::set<std::string_view> names;
  for (const Parameter& each : recipe.parameters) {
    if (each.name.empty() || each.name.find('\0') != std::string::npos ||
        !names.insert(each.name).second)
      fail("the recipe's parameter {} has an empty, broken or repeated name.",
           in_quotes(each.name));
  }
  if (std::max({recipe.spec.size(), recipe.config.size(), recipe.call.size()}) > kMaxSpecBytes)
    fail("the recipe's spec, call or config is over the limit of {} bytes.", kMaxSpecBytes);
  if (spec_of(recipe).size() > kMaxSpecBytes)
    fail("the recipe's parameters are over the limit of {} bytes.", kMaxSpecBytes);
  const auto same = [](const Parameter& a, const lang::Parameter& b) {
    return a.name == b.name && (a.value.index() == 1) == b.is_string;
  };
  if (recipe.program &&
      !std::ranges::equal(recipe.parameters, lang::parameters_of(*recipe.program), same))
    fail("the recipe's parameters are not those of its program.");
  if (recipe.program) {
    const Arguments defaults = defaults_of(recipe);
    for (const auto& [name, value] : lang::parse_arguments(*recipe.program, recipe.config))
      if (!lang::is_tuned(*recipe.program, name) || defaults.at(name) != value)
        fail("the recipe's config does not agree with its parameter {}.", in_quotes(name));
  }
  if (recipe.kind != Recipe::Kind::Library) return;
  for (const Parameter& each : recipe.parameters)
    if (recipe.spec.find('{' + each.name + '}') == std::string::npos)
      fail("the recipe's spec does not use its parameter {}.", in_quotes(each.name));
}

Recipe with_arguments(Recipe recipe, const Arguments& arguments) {
  if (arguments.size() > kMaxParameters)
    fail("{} parameters are given; the limit is {}.", arguments.size(), kMaxParameters);
  const bool library = recipe.kind == Recipe::Kind::Library;
  const std::string before = library ? spec_of(recipe) : "";
  for (const auto& [name, value] : arguments) {
    const auto found = std::ranges::find(recipe.parameters, name, &Parameter::name);
    if (found != recipe.parameters.end()) {
      const Value before_binding = found->value;
      found->value = recipe.program ? canonical_in(*recipe.program, name, value) : value;
      if (found->value.index() != before_binding.index())
        fail<TypeError>("parameter {} is {}, but was given {}.", in_quotes(name),
                        kind_of(before_binding), kind_of(value));
      if (recipe.program && lang::is_tuned(*recipe.program, name))
        set_word(recipe.config, lang::to_spec({{name, found->value}}));
    } else if (library && is_identifier(name) && !has_key(recipe.spec, normalized(name))) {
      // The family refuses a setting that it does not have, and lists those that it has.
      recipe.spec += format(" {0}={{{0}}}", name);
      recipe.parameters.push_back({name, value});
    } else {
      fail("{} has no parameter {}. It has: {}.", in_quotes(recipe.name), in_quotes(name),
           recipe.parameters.empty()
               ? "none"
               : join(recipe.parameters, ", ", [](const Parameter& p) { return p.name; }));
    }
  }
  check(recipe);
  if (!library || recipe.call.empty() || arguments.empty()) return recipe;
  const std::string after = spec_of(recipe);
  const std::vector<std::string_view> old_words = words_of(before);
  const std::set<std::string_view> unchanged(old_words.begin(), old_words.end());
  for (const std::string_view word : words_of(after)) {
    if (!unchanged.contains(word)) set_word(recipe.config, std::string(word));
    if (recipe.config.size() > kMaxSpecBytes) break;
  }
  check(recipe);
  return recipe;
}

Arguments defaults_of(const Recipe& recipe) {
  Arguments arguments;
  for (const auto& [name, value] : recipe.parameters) arguments[name] = value;
  return arguments;
}

Arguments arguments_on(const Recipe& recipe, const Target& target) {
  return lang::configured(*recipe.program, target, fixed_arguments(recipe));
}

std::string spec_of(const Recipe& recipe) {
  return recipe.program ? lang::to_spec(defaults_of(recipe))
                        : filled(recipe.spec, recipe.parameters);
}

const Target& target_of(const Recipe& recipe, std::string_view arch) {
  return target_for({}, arch.empty() ? recipe.arch : arch);
}

Launcher launcher_of(const Operation& registered) {
  return {{&registered, [](const Operation*) {}}, "", Call(registered).options};
}

Launcher launcher_of(const Recipe& recipe) {
  if (recipe.program) {
    const std::shared_ptr<const Operation> operation = lang::as_operation(recipe.program);
    Call call(*operation);
    call.options = scalar_defaults(*recipe.program, *operation);
    if (recipe.program->configs.empty()) return {operation, spec_of(recipe), call.options};
    // The dispatcher chooses only for a call with no configuration.
    for (const auto& [name, value] : fixed_arguments(recipe))
      if (std::ranges::count(operation->options, name, &OptionInfo::name) > 0)
        call.set_option(name, std::visit([](const auto& each) { return Option(each); }, value));
    return {operation, "", call.options};
  }
  if (recipe.call.empty())
    fail("{} has no launch plan. Load its kernel, and launch that with a grid of your own.",
         in_quotes(recipe.name));
  const Call call = parse_call(recipe.call);
  return {launcher_of(call.operation()).operation, recipe.config, call.options};
}

}  // namespace rocke::recipe
