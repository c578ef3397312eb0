#include "recipe/bundle_writer.h"

#include <algorithm>

#include "lang/configs.h"
#include "recipe/document.h"
#include "support/system.h"
#include "support/text.h"

namespace rocke::recipe {

Plan plan_on(const Call& call, const Target& target, const Settings& config) {
  return plan_call(call, {target, target.compute_units}, config);
}

BundleWriter::BundleWriter(std::vector<const Target*> targets, Compiler compiler)
    : targets_(std::move(targets)), compiler_(std::move(compiler)) {
  append(records_[record::kProducer], as_bytes(version()));
  append(records_[record::kEngine], as_bytes(source_digest()));
  for (const Target* target : targets_) records_[record::target(target->name)];
}

std::map<std::string, Bytes> BundleWriter::records() const {
  std::map<std::string, Bytes> records = records_;
  std::map<Bytes, std::string> numbers;  // so that equal binaries are stored once
  for (const auto& [name, binary] : code_) {
    const std::string& number =
        numbers.emplace(*binary, format("{}", numbers.size())).first->second;
    append(records[name], as_bytes(number));
    records[record::binary(number)] = *binary;
  }
  return records;
}

const Bytes* BundleWriter::compiled(const Kernel& kernel, const Target& target) {
  const auto [at, added] = binaries_.try_emplace(record::kernel(target.name, stamp_of(kernel)));
  if (added) at->second = compiler_(kernel, target);
  return &at->second;
}

void BundleWriter::add_step(const std::string& name, const Kernel& kernel, const Target& target) {
  const std::string stamp = stamp_of(kernel);
  records_[name] = {stamp.begin(), stamp.end()};
  code_[record::kernel(target.name, stamp)] = compiled(kernel, target);
}

void BundleWriter::copy_entries(const Bundle& other) {
  for (const char* kind : {"entry\n", "config\n", "call\n", "tuned\n"})
    for (const std::string& rest : other.archive().names_after(kind))
      append(records_[kind + rest], as_bytes(other.text(kind + rest)));
  for (const auto& [key, arch] : other.entries()) {
    for (const Target* target : targets_) {
      const std::string name = record::code(target->name, key);
      if (std::optional<Bytes> binary = other.binary(name))
        code_[name] = &(binaries_[name] = std::move(*binary));
    }
  }
}

void BundleWriter::add_entry(const std::string& key, const Recipe& recipe, std::string_view arch) {
  check_key(key);
  const Bytes file = to_cbor(recipe);
  const std::string any = record::entry(key, "");
  const std::string name = record::entry(key, arch);
  // A key has one entry for every target, or one for each of some.
  for (auto at = records_.lower_bound(any); at != records_.end() && at->first.starts_with(any);
       ++at)
    if (at->first == name ? at->second != file : at->first == any || name == any)
      fail("two entries have the key {}. Give one of them another key.", in_quotes(key));
  records_[name] = file;
}

void BundleWriter::add_plan(const Plan& plan, const Target& target, std::string_view key) {
  for (const Step& step : plan.steps)
    if (const std::string name =
            record::code(target.name, key, step.family->name, step.spec.text());
        !records_.contains(name))
      add_step(name, {step.family->build(step.spec, target)}, target);
  if (!key.empty()) return;
  records_[record::config(plan.call.operation().name, target.name, plan.config)];
  records_[format("{}{}\n{}", record::calls(target.name), to_string(plan.call), plan.config)];
}

void BundleWriter::add(std::string key, const Recipe& recipe) {
  if (key.empty()) key = recipe.name;
  const bool tied = recipe.kind == Recipe::Kind::Finished && !recipe.arch.empty();
  add_entry(key, recipe, tied ? recipe.arch : "");
  if (targets_.empty()) replay(recipe, target_of(recipe, ""));
  if (tied && !targets_.empty() && std::ranges::count(targets_, recipe.arch, &Target::name) == 0)
    fail("{} was finished for {}, which is not one of the bundle's targets.", in_quotes(key),
         in_quotes(recipe.arch));
  for (const Target* target : targets_) {
    if (tied && target->name != recipe.arch) continue;
    const Kernel kernel = replay(recipe, *target);
    code_[record::code(target->name, key)] = compiled(kernel, *target);
    // A Python kernel's plan asks for this code when a call's tensors have the default forms.
    if (recipe.program)
      add_step(record::code(target->name, key, recipe.program->name,
                            lang::to_spec(arguments_on(recipe, *target))),
               kernel, *target);
  }
  if (recipe.call.empty()) return;
  const Call call = parse_call(recipe.call);
  for (const Target* target : targets_)
    add_plan(plan_on(call, *target, recipe.config), *target, "");
}

void BundleWriter::add_configs(const Plan& best, const Target& target, const std::string& key,
                               size_t candidates) {
  const lang::Program& program = *lang::program_of(best.call.operation());
  if (best.tuned > 0)
    records_[record::tuned(target.name, key, lang::tuning_key(program, best.call))] = {
        best.config.begin(), best.config.end()};
  for (size_t i = 1, added = 1; i < best.ranking.size() && added < candidates; ++i) {
    if (!best.ranking[i].obstacle.empty()) break;
    // Only planning this one alone shows whether it builds.
    Call call = best.call;
    for (const auto& [name, value] : lang::parse_arguments(program, best.ranking[i].config.text()))
      call.set_option(name, std::visit([](const auto& each) { return Option(each); }, value));
    std::optional<Plan> plan;
    try {
      plan = plan_on(call, target, "");
    } catch (const Error&) {
      continue;
    }
    add_plan(*plan, target, key);
    ++added;
  }
}

void BundleWriter::add_problem(std::string key, const Recipe& recipe, std::string_view problem,
                               size_t candidates) {
  if (targets_.empty()) fail("a problem adds code, so the bundle needs a target.");
  if (key.empty()) key = recipe.name;
  const Launcher launcher = launcher_of(recipe);
  Call call = parse_call(*launcher.operation, problem);
  launcher.complete(call.options);
  for (const Target* target : targets_) {
    const Plan best = plan_on(call, *target, launcher.config);
    add_plan(best, *target, recipe.program ? key : "");
    if (recipe.program) add_configs(best, *target, key, candidates);
  }
}

void BundleWriter::add_call(std::string key, std::string_view text, std::string_view config,
                            size_t candidates) {
  if (targets_.empty()) fail("a call's kernels depend on the target, so the bundle needs one.");
  const Call call = parse_call(text);
  if (key.empty()) key = to_string(call);
  for (const Target* target : targets_) {
    const Plan best = plan_on(call, *target, config);
    const Recipe recipe = from_plan(best, *target);
    add_entry(key, recipe, target->name);
    code_[record::code(target->name, key)] = compiled(replay(recipe, *target), *target);
    add_plan(best, *target, "");
    for (size_t i = 1;
         i < std::min(candidates, best.ranking.size()) && best.ranking[i].obstacle.empty(); ++i)
      add_plan(plan_on(call, *target, best.ranking[i].config), *target, "");
  }
}

}  // namespace rocke::recipe
