#include "serve/narrower.h"

#include "lang/tensor_form.h"

namespace rocke {
namespace {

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

}  // namespace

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

}  // namespace rocke
