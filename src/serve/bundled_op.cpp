#include "serve/bundled_op.h"

#include <algorithm>

#include "serve/narrower.h"
#include "support/text.h"

namespace rocke {

using recipe::NotInBundle;
namespace record = recipe::record;

std::shared_ptr<Function> load_function(Device& device, std::span<const uint8_t> binary,
                                        std::string_view symbol) {
  const std::shared_ptr<Module> module = device.load(binary);
  if (!symbol.empty()) return module->function(symbol);
  const std::vector<std::string> names = module->kernel_names();
  if (names.size() != 1)
    fail("the binary has {} kernels, so name one: {}.", names.size(), join(names, ", ", in_quotes));
  return module->function(names[0]);
}

BundledOp::BundledOp(std::shared_ptr<const recipe::Bundle> bundle, const std::string& name)
    : bundle_(std::move(bundle)) {
  recipe::check_key(name);
  if (bundle_->has_key(name)) {
    const recipe::Recipe held = bundle_->recipe(name, "");
    launcher_ = recipe::launcher_of(held);
    if (held.kind == recipe::Recipe::Kind::Program) owner_ = name;
    program_ = held.program;
    // A call has an entry for each target, and one target's configuration is no use on another.
    if (!bundle_->archive().contains(record::entry(name, ""))) launcher_.config.clear();
  } else if (std::ranges::count(operations(), normalized(name), &Operation::name) > 0) {
    launcher_ = recipe::launcher_of(operation(name));
  } else {
    fail<NotInBundle>("{} is neither a key of the bundle nor one of the ops {}.", in_quotes(name),
                      join(operations(), ", ", [](const Operation* op) { return op->name; }));
  }
}

const Step* BundledOp::missing_step(const Plan& plan, const Target& target) const {
  const auto found = std::ranges::find_if(plan.steps, [&](const Step& step) {
    return !step.optional && !bundle_->archive().contains(record::code(target.name, step, owner_));
  });
  return found == plan.steps.end() ? nullptr : &*found;
}

Plan BundledOp::choose_forms(const Plan& wanted, const Machine& machine) const {
  const Step& step = wanted.steps[0];
  const std::vector<std::string> held =
      bundle_->archive().names_after(record::code(machine.target.name, {step.family, ""}, owner_));
  if (auto plan = plan_narrower(*program_, wanted, machine, held)) return std::move(*plan);

  // A problem has no configuration, so it must name what this one changed.
  Call call = wanted.call;
  const lang::Arguments usual = lang::parse_arguments(*program_, launcher_.config);
  for (const auto& [name, value] : lang::parse_arguments(*program_, step.spec.text()))
    if (!call.has(name) && value != usual.at(name))
      call.set_option(name, std::visit([](const auto& each) { return Option(each); }, value));
  const std::string text = to_string(call);
  constexpr size_t kMostShown = 4;
  fail<NotInBundle>(
      "the bundle has no code of {} for \"{}\" on {}. It has: {}{}. The number in a tensor's form "
      "must divide its address, its strides and the length of its rows. Give rocke-bundle "
      "--problem '{}' after that --recipe.",
      in_quotes(owner_), step.spec.text(), machine.target.name,
      join(std::span(held).first(std::min(held.size(), kMostShown)), ", ", in_quotes),
      held.size() > kMostShown ? " and more" : "",
      text.substr(std::min(call.operation().name.size() + 1, text.size())));
}

std::optional<Plan> BundledOp::find_held(const Plan& best, const Call& call, const Machine& machine,
                                         std::string_view config) const {
  if (!missing_step(best, machine.target)) return best;
  std::vector<std::string> others;
  for (const Candidate& candidate : best.ranking)
    if (candidate.obstacle.empty()) others.push_back(candidate.config.text());
  // The bundle may have been made for other sizes, or with a user's own choice.
  for (std::string& held : bundle_->archive().names_after(
           record::config(call.operation().name, machine.target.name, "")))
    if (config.empty() && std::ranges::count(best.ranking, held, [](const Candidate& each) {
                            return each.config.text();
                          }) == 0)
      others.push_back(std::move(held));
  // A bundle that has no kernels with a rescue may have the same without one.
  if (!config.empty()) others.emplace_back(config);
  for (size_t i = 0, count = others.size(); i < count; ++i)
    others.push_back(others[i] + " rescue=no");
  for (const std::string& other : others) {
    std::optional<Plan> plan;
    try {
      plan = plan_call(call, machine, other);
    } catch (const ValueError&) {
      continue;  // that configuration cannot run this call
    }
    if (!missing_step(*plan, machine.target)) return plan;
  }
  return std::nullopt;
}

Plan BundledOp::choose(const Call& call, const Machine& machine, std::string_view config) const {
  bundle_->require(machine.target);
  Plan best = plan_call(call, machine, config);
  const Step* missing = missing_step(best, machine.target);
  if (!missing) return best;
  if (program_) return choose_forms(best, machine);
  if (auto plan = find_held(best, call, machine, config)) return std::move(*plan);

  // The count of compute units decides how work is split, and so which kernels a configuration
  // needs. A bundle has those of the target's usual card, whose plans are right on any other.
  const Machine usual{machine.target, machine.target.compute_units};
  if (machine.compute_units != usual.compute_units)
    if (auto plan = find_held(plan_call(call, usual, config), call, usual, config))
      return std::move(*plan);
  fail<NotInBundle>(
      "the bundle has no kernel that runs \"{}\" on {}. The best would be {} with \"{}\". Add this "
      "call to the bundle.",
      to_string(call), machine.target.name, missing->family->name, missing->spec);
}

std::shared_ptr<const Prepared> BundledOp::prepare(const Request& request,
                                                   const std::shared_ptr<Device>& device) {
  constexpr size_t kMaxPlans = 4096;
  std::string key = plan_key(*launcher_.operation, request, *device);
  std::unique_lock lock(mutex_);
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  lock.unlock();
  const Machine machine{target(device->info().arch), device->info().compute_units};
  Plan plan = choose(to_call(*launcher_.operation, request), machine, request.config);
  std::erase_if(plan.steps, [&](const Step& step) {
    return step.optional &&
           !bundle_->archive().contains(record::code(machine.target.name, step, owner_));
  });

  lock.lock();
  std::vector<std::shared_ptr<Function>> functions;
  for (const Step& step : plan.steps) {
    const std::string code = record::code(machine.target.name, step, owner_);
    std::shared_ptr<Function>& function = loaded_[{device.get(), code}];
    if (!function)
      function = load_function(*device, bundle_->binary(code).value_or(recipe::Bytes()), "");
    functions.push_back(function);
  }
  if (plans_.size() >= kMaxPlans) plans_.clear();
  return plans_[std::move(key)] =
             std::make_shared<const Prepared>(std::move(plan), device, std::move(functions));
}

}  // namespace rocke
