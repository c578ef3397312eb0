#include "serve/bundled_op.h"

#include <algorithm>

#include "lang/configs.h"
#include "lang/tensor_form.h"
#include "support/text.h"

namespace rocke {
namespace {

using recipe::NotInBundle;
namespace record = recipe::record;

// A call whose addresses claim less alignment than they have, so that its forms are narrower.
struct NarrowedCall {
  Call call;
  int halvings = 0;  // of the widths, in all
};

std::optional<NarrowedCall> narrowed(const lang::Program& program, const Call& call,
                                     lang::Arguments own, const lang::Arguments& held) {
  NarrowedCall result{call};
  for (const lang::Declared& declared : program.declared) {
    const auto found = held.find(declared.name);
    if (declared.kind != lang::Declared::Kind::Tensor || found == held.end() ||
        found->second == own.at(declared.name))
      continue;
    if (found->second == lang::Constant(lang::kAbsent) || !call.has(declared.name))
      return std::nullopt;
    const int width = lang::parse_form(std::get<std::string>(found->second)).width;
    const lang::TensorForm allowed = lang::parse_form(std::get<std::string>(own.at(declared.name)));
    if (width > allowed.width) return std::nullopt;
    for (int each = allowed.width; each > width; each /= 2) ++result.halvings;
    TensorArg tensor = call[declared.name];
    tensor.address = static_cast<uint64_t>(width) * bytes(tensor.dtype) % 16;
    result.call.set(declared.name, tensor);
    // TMA needs 16 bytes, so a form with it is never reached this way.
    tensor.overlap = allowed.overlap;
    own[declared.name] = to_string(lang::form_of(tensor, false));
  }
  return own == held ? std::optional(std::move(result)) : std::nullopt;
}

// Gives a plan for a narrowed call the addresses of the real one.
void restore_addresses(Plan& plan, const Call& real) {
  for (Argument& argument : plan.steps[0].launch.arguments) {
    auto* pointer = std::get_if<Pointer>(&argument);
    for (size_t port = 0; pointer && port < real.tensors.size(); ++port) {
      const std::optional<TensorArg>& planned = plan.call.tensors[port];
      const std::optional<TensorArg>& given = real.tensors[port];
      if (planned && given && pointer->address == planned->address)
        pointer->address = given->address;
    }
  }
  plan.call = real;
}

using Holds = std::function<bool(const Step&)>;

// The best plan on this machine whose kernels are all held.
std::optional<Plan> find_held(const recipe::Bundle& bundle, const Plan& best, const Call& call,
                              const Machine& machine, const Holds& holds) {
  if (std::ranges::all_of(best.steps, holds)) return best;
  if (best.ranking.empty()) return std::nullopt;  // the caller chose
  const auto text_of = [](const Candidate& each) { return each.config.text(); };
  std::vector<std::string> others;
  for (const Candidate& candidate : best.ranking)
    if (candidate.obstacle.empty()) others.push_back(text_of(candidate));
  // The bundle may have been made for other sizes, or with a user's own choice.
  for (std::string& held :
       bundle.archive().names_after(record::config(call.operation().name, machine.target.name, "")))
    if (std::ranges::count(best.ranking, held, text_of) == 0) others.push_back(std::move(held));
  for (const std::string& other : others) {
    try {
      Plan plan = plan_call(call, machine, other);
      if (std::ranges::all_of(plan.steps, holds)) return plan;
    } catch (const ValueError&) {
      continue;  // that configuration cannot run this call, or its kernel cannot be built
    }
  }
  return std::nullopt;
}

// A Python kernel is compiled for the forms of its tensors. Code that moves fewer elements at a
// time is slower but as right, so a bundle that lacks a call's own forms can run it. This is the
// one launch of `wanted` under the widest of the specs `held` that differs only by narrower forms.
std::optional<Plan> plan_narrower(const lang::Program& program, const Plan& wanted,
                                  const Machine& machine, const std::vector<std::string>& held) {
  const lang::Arguments own = lang::parse_arguments(program, wanted.steps.at(0).spec.text());
  std::optional<NarrowedCall> best;
  std::string_view best_spec;
  for (const std::string& spec : held) {
    auto each = narrowed(program, wanted.call, own, lang::parse_arguments(program, spec));
    if (!each || (best && best->halvings <= each->halvings)) continue;
    best = std::move(each);
    best_spec = spec;
  }
  if (!best) return std::nullopt;
  Plan plan = plan_call(best->call, machine, wanted.config);
  if (plan.steps.size() != 1 || plan.steps[0].spec.text() != best_spec) return std::nullopt;
  restore_addresses(plan, wanted.call);
  return plan;
}

}  // namespace

std::shared_ptr<Function> load_function(Device& device, std::span<const uint8_t> binary,
                                        std::string_view symbol) {
  const std::shared_ptr<Module> module = device.load(binary);
  if (!symbol.empty()) return module->function(symbol);
  const std::vector<std::string> names = module->kernel_names();
  if (names.size() != 1)
    fail("the binary has {} kernels, so name one: {}.", names.size(), join(names, ", ", in_quotes));
  return module->function(names[0]);
}

BundledOp::BundledOp(std::shared_ptr<const recipe::Bundle> bundle, const std::string& name,
                     std::optional<Upgrader> upgrader)
    : bundle_(std::move(bundle)), upgrader_(std::move(upgrader)) {
  recipe::check_key(name);
  if (bundle_->has_key(name)) {
    const recipe::Recipe held = bundle_->recipe(name, "");
    launcher_ = recipe::launcher_of(held);
    if (held.program) owner_ = name;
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

std::string BundledOp::code_record(const Step& step, const Target& target) const {
  return record::code(target.name, owner_, step.family->name, step.spec.text());
}

std::string BundledOp::kernel_record(const recipe::Bundle& bundle, const Step& step,
                                     const Target& target) {
  const std::string code = code_record(step, target);
  // Building a kernel takes about as long as all the rest of a first call.
  if (bundle.is_current() && bundle.archive().contains(code))
    return record::kernel(target.name, bundle.text(code));
  const auto build = [&] { return recipe::stamp_of({step.family->build(step.spec, target)}); };
  return record::kernel(target.name, *stamps_.get(code, target, build));
}

// The user's own tuning comes first, then the bundle's, then the kernel's order.
std::vector<std::string> BundledOp::configs_to_try(const recipe::Bundle& bundle, const Plan& best,
                                                   const Target& target) const {
  if (best.ranking.empty() || program_->configs.empty()) return {best.config};
  std::vector<std::string> configs;
  for (const Candidate& each : best.ranking)
    if (each.obstacle.empty()) configs.push_back(each.config.text());
  const std::string tuned =
      bundle.text(record::tuned(target.name, owner_, lang::tuning_key(*program_, best.call)));
  if (!tuned.empty()) configs.insert(configs.begin() + static_cast<ptrdiff_t>(best.tuned), tuned);
  return configs;
}

Plan BundledOp::choose_forms(const recipe::Bundle& bundle, const Plan& wanted,
                             const Machine& machine) const {
  const Step& step = wanted.steps[0];
  const std::vector<std::string> held = bundle.archive().names_after(
      record::code(machine.target.name, owner_, step.family->name, ""));
  for (const std::string& config : configs_to_try(bundle, wanted, machine.target)) {
    try {
      Plan plan = config == wanted.config ? wanted : plan_call(wanted.call, machine, config);
      if (plan.steps.empty() || std::ranges::count(held, plan.steps[0].spec.text()) > 0)
        return plan;
      if (auto narrower = plan_narrower(*program_, plan, machine, held))
        return std::move(*narrower);
    } catch (const Error&) {
      continue;  // that configuration cannot run this call
    }
  }

  // A problem has no configuration, so it must name what this one changed.
  Call call = wanted.call;
  const lang::Arguments usual = lang::parse_arguments(*program_, launcher_.config);
  const lang::Arguments asked =
      lang::parse_arguments(*program_, wanted.ranking.empty() ? wanted.config : "");
  for (const auto& [name, value] : lang::parse_arguments(*program_, step.spec.text()))
    if (!call.has(name) && asked.contains(name) &&
        (!usual.contains(name) || value != usual.at(name)) &&
        std::ranges::count(call.operation().options, name, &OptionInfo::name) > 0)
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

Plan BundledOp::choose(const recipe::Bundle& bundle, const Call& call, const Machine& machine,
                       std::string_view config) {
  const Target& gpu = machine.target;
  const Holds by_spec = [&](const Step& step) {
    return bundle.archive().contains(code_record(step, gpu));
  };
  // This is slower, but finds a kernel whose spec another release spelled differently.
  const Holds by_stamp = [&](const Step& step) {
    return bundle.archive().contains(kernel_record(bundle, step, gpu));
  };
  Plan best = plan_call(call, machine, config);
  if (program_ && !best.steps.empty()) return choose_forms(bundle, best, machine);
  const auto missing = std::ranges::find_if_not(best.steps, by_spec);
  if (missing == best.steps.end()) return best;

  // The count of compute units decides how work is split, and so which kernels a configuration
  // needs. A bundle has those of the target's usual card, whose plans are right on any other.
  const Machine usual{gpu, gpu.compute_units};
  for (const Holds& holds : {by_spec, by_stamp}) {
    std::optional<Plan> plan = find_held(bundle, best, call, machine, holds);
    if (!plan &&
        (machine.compute_units != usual.compute_units || machine.memory_rate != usual.memory_rate))
      plan = find_held(bundle, plan_call(call, usual, config), call, usual, holds);
    if (plan) return std::move(*plan);
  }
  fail<NotInBundle>(
      "the bundle has no kernel that runs \"{}\" on {}. The best would be {} with \"{}\". Add this "
      "call to the bundle.",
      to_string(call), gpu.name, missing->family->name, missing->spec.text());
}

std::shared_ptr<const Prepared> BundledOp::prepare_from(const recipe::Bundle& bundle,
                                                        const Request& request,
                                                        const std::shared_ptr<Device>& device) {
  if (bundle.archive().version() == 1)
    fail<NotInBundle>("the bundle has format 1, which does not say what arguments its code takes.");
  const Target& gpu = target(device->info().arch);
  Plan plan = choose(bundle, to_call(*launcher_.operation, request),
                     Machine{gpu, device->info().compute_units}.on_card(device->info().product),
                     request.config);
  const std::scoped_lock lock(loading_);
  std::vector<std::shared_ptr<Function>> functions;
  for (const Step& step : plan.steps) {
    std::shared_ptr<Function>& function = loaded_[{device.get(), code_record(step, gpu)}];
    if (!function) {
      std::optional<recipe::Bytes> binary = bundle.binary(kernel_record(bundle, step, gpu));
      if (!binary)
        fail<NotInBundle>("the bundle's code of {} with \"{}\" is not this release's kernel.",
                          step.family->name, step.spec.text());
      if (binary->empty() && upgrader_)
        binary = upgrader_->compile({step.family->build(step.spec, gpu)}, gpu);
      function = load_function(*device, *binary, "");
    }
    functions.push_back(function);
  }
  return std::make_shared<const Prepared>(std::move(plan), device, std::move(functions));
}

std::shared_ptr<const Prepared> BundledOp::prepare(const Request& request,
                                                   const std::shared_ptr<Device>& device) {
  constexpr size_t kMaxPlans = 4096;
  std::string key = plan_key(*launcher_.operation, request, *device);
  std::unique_lock lock(mutex_);
  if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
  lock.unlock();
  const Target& gpu = target(device->info().arch);
  bundle_->require(gpu);
  std::shared_ptr<const Prepared> prepared;
  try {
    prepared = prepare_from(*bundle_, request, device);
  } catch (const NotInBundle& error) {
    if (bundle_->is_current()) throw;
    if (!upgrader_)
      fail<NotInBundle>(
          "{} Another release of rocke made the bundle, so first run `rocke-bundle upgrade FILE -o "
          "FILE`.",
          error.what());
    prepared = prepare_from(*upgrader_->upgraded(gpu), request, device);
  }
  lock.lock();
  if (plans_.size() >= kMaxPlans) plans_.clear();
  return plans_[std::move(key)] = prepared;
}

}  // namespace rocke
