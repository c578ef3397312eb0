#include "lang/configs.h"

#include <algorithm>
#include <exception>

#include "ir/verifier.h"
#include "support/error.h"
#include "support/fnv.h"
#include "support/text.h"

namespace rocke::lang {
namespace {

// FNV-1a, over words that each end in a zero byte.
class ProgramDigest {
 public:
  void add(std::string_view word) { value = fnv({"\0", 1}, fnv(word, value)); }
  void add(const Node& node) {
    add(format("{} {} {}", static_cast<int>(node.kind), node.number, node.children.size()));
    // The translator names its own variables "=" and their line.
    add(node.kind == Syntax::Name && node.text.starts_with('=') ? "=" : node.text);
    for (const Node& child : node.children) add(child);
  }

  uint64_t value = kFnvOfNothing;
};

uint64_t digest_of_program(const Program& program) {
  ProgramDigest digest;
  for (const Declared& declared : program.declared) {
    digest.add(format("{} {} {}", declared.name, static_cast<int>(declared.kind),
                      declared.dtype ? name(*declared.dtype) : ""));
    for (const auto& [label, index] : declared.choices) digest.add(format("{} {}", label, index));
  }
  for (const Arguments& config : program.configs) digest.add(to_spec(config));
  for (const Program::Function& function : program.functions) digest.add(function.node);
  return digest.value;
}

}  // namespace

bool is_tuned(const Program& program, const std::string& name) {
  return !program.configs.empty() && program.configs[0].contains(name);
}

std::vector<Arguments> configs_under(const Program& program, const Arguments& fixed) {
  std::vector<Arguments> configs(program.configs.empty() ? 1 : 0);
  for (const bool unchanged : {true, false}) {
    for (const Arguments& own : program.configs) {
      Arguments config = own;
      for (const auto& [name, value] : fixed)
        if (config.contains(name)) config[name] = value;
      if ((config == own) == unchanged && std::ranges::count(configs, config) == 0)
        configs.push_back(std::move(config));
    }
  }
  return configs;
}

std::vector<std::string> refusals_before_first(
    const std::vector<Arguments>& configs, const std::function<void(const Arguments&)>& attempt) {
  std::vector<std::string> reasons;
  bool first_is_type_error = false;
  for (const Arguments& config : configs) {
    try {
      attempt(config);
      return reasons;
    } catch (const TypeError& error) {
      first_is_type_error |= reasons.empty();
      reasons.emplace_back(error.what());
    } catch (const ValueError& error) {
      reasons.emplace_back(error.what());
    }
  }
  std::string message = format("{}\n  That is with {}{}", reasons[0], to_spec(configs[0]),
                               configs.size() > 1 ? ", and no other config builds either." : ".");
  constexpr size_t kMostShown = 4;
  for (size_t i = 1; i < std::min(reasons.size(), kMostShown); ++i)
    if (reasons[i] != reasons[i - 1])
      message += format("\n  With {}: {}", to_spec(configs[i]), split(reasons[i], "\n")[0]);
  if (first_is_type_error) throw TypeError(message);
  throw ValueError(message);
}

Arguments configured(const Program& program, const Target& target, const Arguments& arguments) {
  const std::vector<Arguments> configs = configs_under(program, arguments);
  const auto merged = [&](const Arguments& config) {
    Arguments all = arguments;
    all.insert(config.begin(), config.end());
    return all;
  };
  if (configs.size() == 1) return merged(configs[0]);
  const auto attempt = [&](const Arguments& config) {
    ir::verify(build(program, target, merged(config)), target);
  };
  return merged(configs[refusals_before_first(configs, attempt).size()]);
}

Arguments constants_of(const Program& program, const Call& call) {
  Arguments constants;
  for (const Declared& declared : program.declared) {
    if (!declared.is_constant() || !call.has(declared.name)) continue;
    constants[declared.name] =
        declared.kind == Declared::Kind::Integer
            ? Constant(call.get<int64_t>(declared.name))
            : canonical_constant(declared, call.get<std::string>(declared.name));
  }
  return constants;
}

std::string tuning_key(const Program& program, const Call& call) {
  Call tensors(call.operation());
  Arguments constants = constants_of(program, call);
  for (const Declared& declared : program.declared) {
    if (declared.kind == Declared::Kind::Tensor && call.has(declared.name))
      tensors.set(declared.name, call[declared.name]);
    if (declared.usual && !is_tuned(program, declared.name))
      constants.emplace(declared.name, *declared.usual);
  }
  return format("{}@{:016x}{}{}{}", program.name, digest_of_program(program),
                to_string(tensors).substr(program.name.size()), constants.empty() ? "" : " ",
                to_spec(constants));
}

}  // namespace rocke::lang
