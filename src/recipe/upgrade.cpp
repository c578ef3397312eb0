#include "recipe/upgrade.h"

#include <algorithm>
#include <set>

#include "support/text.h"

namespace rocke::recipe {
namespace {

// Why this release refuses what `work` asks for, if it does.
std::optional<std::string> refusal_of(const std::function<void()>& work) {
  try {
    work();
    return std::nullopt;
  } catch (const ValueError& error) {
    return error.what();
  } catch (const TypeError& error) {
    return error.what();
  }
}

// Adds the planners' code for one target.
class TargetUpgrade {
 public:
  TargetUpgrade(const Bundle& old, const Target& target, BundleWriter& writer,
                std::vector<std::string>& refused)
      : old_(old), target_(target), writer_(writer), refused_(refused) {}

  void run() {
    for (const std::string& name : old_.archive().names_after(record::code(target_.name, "")))
      if (const std::vector<std::string_view> fields = split(name, "\n"); fields.size() == 3)
        rebuild(fields[0], fields[1], fields[2]);
    for (const std::string& name : old_.archive().names_after(record::calls(target_.name))) {
      const size_t end = name.find('\n');
      replan(name.substr(0, end), name.substr(end + 1));
    }
    if (old_.archive().version() > 1) return;
    for (const auto& [key, arch] : old_.entries())
      if (arch.empty() || arch == target_.name) recover_calls(old_.recipe(key, arch));
    for (const auto& [stamp, step] : stored_)
      if (!planned_.contains(stamp)) search_calls(step.first, step.second);
  }

 private:
  // A stored spec may serve calls that nobody listed, so each is kept.
  void rebuild(std::string_view key, std::string_view family_name, std::string_view spec) {
    const Recipe owner = key.empty() ? Recipe() : old_.recipe(key, target_.name);
    const std::string name = record::code(target_.name, key, family_name, spec);
    Kernel kernel;
    std::string stamp = name;  // if it has none, since the calls that took it are still looked for
    const auto why = refusal_of([&] {
      kernel.definition = owner.program ? lang::build(*owner.program, target_,
                                                      lang::parse_arguments(*owner.program, spec))
                                        : family(family_name).build(spec, target_);
      stamp = stamp_of(kernel);
    });
    if (key.empty()) stored_[stamp] = {std::string(family_name), std::string(spec)};
    if (!why)
      writer_.add_step(name, kernel, target_);
    else if (owner.program)  // no planner asks for a library spec that is gone
      refused_.push_back(format("{} on {}: {}", in_quotes(key), target_.name, *why));
  }

  // With no `config`, that of the model's best, since a tuning store would make the result vary.
  Plan plan(const std::string& text, const std::string& config) const {
    Call call = parse_call(text);
    if (!config.empty()) return plan_on(call, target_, config);
    check_call(call);
    const Machine usual{target_, target_.compute_units};
    return plan_call(call, usual,
                     writes_nothing(call) ? "" : ranked_candidates(call, usual)[0].config);
  }

  // A builder may refuse a spec that its planner let through.
  Plan built(Plan plan) {
    for (const Step& step : plan.steps) stamp(step);
    return plan;
  }

  std::optional<Plan> planned(const std::string& call, const std::string& config) {
    std::optional<Plan> result;
    refusal_of([&] { result = built(plan(call, config)); });
    return result;
  }

  const std::string& stamp(const Step& step) {
    std::string& known = stamps_[{step.family, step.spec.text()}];
    if (known.empty()) known = stamp_of({step.family->build(step.spec, target_)});
    return known;
  }

  void add(const Plan& plan) {
    writer_.add_plan(plan, target_, "");
    for (const Step& step : plan.steps) planned_.insert(stamp(step));
  }

  // The call may now take other kernels, or more, or need another configuration.
  void replan(const std::string& call, const std::string& config) {
    std::optional<Plan> result = planned(call, config);
    if (const auto why =
            result ? std::nullopt : refusal_of([&] { result = built(plan(call, "")); }))
      refused_.push_back(format("{} on {}: {}", in_quotes(call), target_.name, *why));
    else
      add(*result);
  }

  bool had_main_kernels(const Plan& plan) {
    return std::ranges::all_of(plan.steps, [&](const Step& step) {
      return step.auxiliary || stored_.contains(stamp(step));
    });
  }

  // Format 1 has each entry's call and each op's configurations, but not which went together. The
  // stored kernels tell, unless this call now takes others, and then every pair is added.
  void recover_calls(const Recipe& recipe) {
    if (recipe.call.empty()) return;
    replan(recipe.call, recipe.config);
    const std::optional<Plan> own = planned(recipe.call, recipe.config);
    const bool recognized = own && had_main_kernels(*own);
    const std::string op = recipe.call.substr(0, recipe.call.find(' '));
    for (const std::string& config :
         old_.archive().names_after(record::config(op, target_.name, "")))
      if (const auto plan = planned(recipe.call, config);
          plan && (!recognized || had_main_kernels(*plan)))
        add(*plan);
    if (!own) return;
    starts_.push_back(*own);
    if (!sampled_.insert({op, recipe.config}).second) return;
    for (const std::string& sample : own->call.operation().samples)
      if (auto plan = planned(format("{} {}", op, sample), recipe.config))
        starts_.push_back(std::move(*plan));
  }

  // No known call takes this stored kernel. Calls that once shared it may now have one each.
  void search_calls(const std::string& family_name, const std::string& spec) {
    const auto plan_of = [&](const Call& call, const std::string& config) {
      std::optional<Plan> result;
      refusal_of([&] { result = plan(to_string(call), config); });
      return result;
    };
    const auto is_known = [&](const Step& step) {
      return stored_.contains(stamp(step)) || planned_.contains(stamp(step));
    };
    bool first = true;
    for (const Match& match : find_calls(starts_, family_name, spec, plan_of)) {
      if (refusal_of([&] { built(match.plan); })) continue;
      const Step& matched = match.plan.steps[match.step];
      const auto was_served = [&](const Step& step) { return &step == &matched || is_known(step); };
      if (first ||
          (!planned_.contains(stamp(matched)) && std::ranges::all_of(match.plan.steps, was_served)))
        add(match.plan);
      first = false;
    }
  }

  const Bundle& old_;
  const Target& target_;
  BundleWriter& writer_;
  std::vector<std::string>& refused_;
  std::map<std::pair<const Family*, std::string>, std::string> stamps_;  // by spec
  // By this release's stamp: the family and spec of each stored kernel, and those that plans take.
  std::map<std::string, std::pair<std::string, std::string>> stored_;
  std::set<std::string> planned_;
  std::vector<Plan> starts_;  // of the entries' calls, and of their ops' samples
  std::set<std::pair<std::string, std::string>> sampled_;  // ops and configurations
};

}  // namespace

Upgraded upgrade(const Bundle& old, const std::vector<const Target*>& targets,
                 const BundleWriter::Compiler& compiler) {
  BundleWriter writer(targets, [&](const Kernel& kernel, const Target& target) {
    const std::optional<Bytes> held = old.binary(record::kernel(target.name, stamp_of(kernel)));
    return held ? *held : compiler(kernel, target);
  });
  writer.copy_entries(old);
  Upgraded result;
  for (const Target* target : targets) TargetUpgrade(old, *target, writer, result.refused).run();

  std::map<std::string, Bytes> before = old.archive().records();
  const std::map<std::string, Bytes> after = writer.records();
  for (const std::string name : {record::kProducer, record::kEngine}) before[name] = after.at(name);
  const bool unchanged = old.archive().version() == kBundleVersion && before == after;
  result.file = write_archive(unchanged ? old.archive().records() : after);
  return result;
}

}  // namespace rocke::recipe
