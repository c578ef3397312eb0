// Makes a bundle. The same entries give the same bytes, in whatever order they were added.
#pragma once

#include "recipe/bundle.h"
#include "recipe/replay.h"

namespace rocke::recipe {

// The plan that a bundle holds for a call: that of the target's usual card.
Plan plan_on(const Call& call, const Target& target, const Settings& config);

class BundleWriter {
 public:
  using Compiler = std::function<Bytes(const Kernel&, const Target&)>;

  // With no `targets` the bundle holds no code.
  BundleWriter(std::vector<const Target*> targets, Compiler compiler);

  // An empty key is the recipe's name. Its code is that of its defaults.
  void add(std::string key, const Recipe& recipe);
  // Adds the kernels that the launch plan of an added recipe needs for this problem. For a Python
  // kernel with configurations, those are the kernels of the best `candidates` that build.
  void add_problem(std::string key, const Recipe& recipe, std::string_view problem,
                   size_t candidates = 1);

  // On each target, the kernels of the call's best `candidates`, or those of `config`. The entry is
  // the recipe of the best. An empty key is the call's text.
  void add_call(std::string key, std::string_view call, std::string_view config = {},
                size_t candidates = 1);

  // The call and its kernels. `key` is that of the Python kernel whose plan it is, or else empty.
  void add_plan(const Plan& plan, const Target& target, std::string_view key);
  // A kernel for planners, under a name that record::code gives.
  void add_step(const std::string& name, const Kernel& kernel, const Target& target);
  // Another bundle's entries with their stored code, and its calls and configurations.
  void copy_entries(const Bundle& other);

  std::map<std::string, Bytes> records() const;
  Bytes bytes() const { return write_archive(records()); }

 private:
  void add_entry(const std::string& key, const Recipe& recipe, std::string_view arch);
  void add_configs(const Plan& best, const Target& target, const std::string& key,
                   size_t candidates);
  const Bytes* compiled(const Kernel& kernel, const Target& target);

  std::vector<const Target*> targets_;
  Compiler compiler_;
  std::map<std::string, Bytes> records_;
  std::map<std::string, const Bytes*> code_;  // by the name of its record
  std::map<std::string, Bytes> binaries_;     // by record::kernel, or a copied entry's record
};

}  // namespace rocke::recipe
