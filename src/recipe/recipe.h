// A kernel that travels: what to build, the parameters left open, and how to launch it.
#pragma once

#include "dispatch/plan.h"
#include "lang/program.h"

namespace rocke::recipe {

using Value = lang::Constant;
using lang::Arguments;

inline constexpr size_t kMaxParameters = 256;
inline constexpr size_t kMaxSpecBytes = size_t{1} << 16;  // with its parameters filled in

struct Parameter {
  std::string name;
  Value value;  // the default, which also gives its kind
};

struct Recipe {
  enum class Kind : uint8_t { Finished, Library, Program };

  Kind kind = Kind::Finished;
  std::string name;
  std::string arch;  // the target to replay for when none is named; may be empty
  std::vector<Parameter> parameters;

  // Finished: the IR's text form, after all passes.
  std::string text;
  // Library: a spec such as "tile={tile_m}x{tile_n}x32". Its launch plan is that of the op in
  // `call`, under `config`; both are empty if it has none.
  std::string family, spec, call, config;
  // Program: a kernel of the kernel language. `config` has the tuned constants that were given a
  // value. The others are its configurations' to set, whatever their defaults.
  std::shared_ptr<const lang::Program> program;
};

// The kernel that does a plan's main work, with each of its settings open.
Recipe from_plan(const Plan& plan, const Target& target);
// The same for one spec, with no launch plan.
Recipe from_spec(const Family& family, std::string_view spec, const Target& target);

// Each of its parameters needs a default: its own, or else one of `arguments`.
Recipe from_program(std::shared_ptr<const lang::Program> program, const Arguments& arguments);

// Refuses a recipe whose parts do not fit together.
void check(const Recipe& recipe);

// The recipe with these as its defaults. A library recipe also takes, by name, any setting of its
// family that it does not list.
Recipe with_arguments(Recipe recipe, const Arguments& arguments);

Arguments defaults_of(const Recipe& recipe);
// What a program is built with on a target: its defaults, under its first configuration that
// builds.
Arguments arguments_on(const Recipe& recipe, const Target& target);
// The spec that the defaults give.
std::string spec_of(const Recipe& recipe);

// `arch`, else the recipe's own target, else gfx950.
const Target& target_of(const Recipe& recipe, std::string_view arch);

// How a recipe's kernel runs: as calls of an op.
struct Launcher {
  std::shared_ptr<const Operation> operation;
  std::string config;  // empty for the dispatcher's choice
  std::vector<std::optional<Option>> options;

  // Fills in the options that a call leaves out.
  void complete(std::vector<std::optional<Option>>& given) const {
    for (size_t i = 0; i < given.size(); ++i)
      if (!given[i]) given[i] = options[i];
  }
};

// A recipe with no launch plan is a ValueError.
Launcher launcher_of(const Recipe& recipe);
Launcher launcher_of(const Operation& registered);

}  // namespace rocke::recipe
