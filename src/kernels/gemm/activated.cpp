// The two products of an MLP that meet its activation in training:
//
//   gemm_activation            preactivation = alpha a b + bias       out = f(preactivation)
//   gemm_activation_backward   dpreactivation = f'(preactivation) a b    activated =
//   f(preactivation)
//
// Each rounds its product to the operands' type before it goes on, as separate ops would. So the
// backward pass differentiates the very values that the forward pass activated, and it does not
// matter to the result whether the work is an epilogue of the tiled kernel (`fused`) or two steps.
#include <algorithm>

#include "kernels/common/views.h"
#include "kernels/gemm/candidates.h"
#include "kernels/gemm/sections.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

struct ActivatedChoice {
  GemmChoice product;
  bool fused = false;
};

std::vector<Setting> settings_of(ActivatedChoice& choice) {
  std::vector<Setting> settings = settings_of(choice.product);
  settings.emplace_back("fused", choice.fused);
  return settings;
}

bool runs_backward(const Call& call) { return call.operation().name != "gemm_activation"; }

// The product alone, checked. Its result is the caller's to place.
Call bare_product(const Call& call) {
  Call product(operation("gemm"));
  for (const Port& port : call.operation().ports)
    if (port.role == Port::Role::Input && port.name != "preactivation" && call.has(port.name))
      product.set(port.name, call[port.name]);
  product.set_option("alpha", call.get("alpha", 1.0));
  product.set_option("tf32", call.get<bool>("tf32"));
  if (is_batch_invariant(call)) make_batch_invariant(product);
  check_call(product);
  return product;
}

void check_activated(Call& call) {
  const DType type = call["a"].dtype;
  require_float("a", type);
  if (call["b"].dtype != type)
    fail<TypeError>("b holds {}, but a holds {}.", numpy_name(call["b"].dtype), numpy_name(type));
  const auto [activation, gated] = gemm_activation_of(call);
  if (activation == tile::Activation::None) fail("it needs activation=. With none, use gemm.");
  const Extents product = bare_product(call)["out"].shape;
  Extents other = product;
  if (!runs_backward(call)) {
    if (gated && product.back() % 2 != 0)
      fail("a gated activation takes the first half of b's columns as the gate, but there are {}.",
           product.back());
    other.back() /= gated ? 2 : 1;
    call.output("out", type, other);
    call.output("preactivation", type, product);
    return;
  }
  other.back() *= gated ? 2 : 1;
  require_type("preactivation", call["preactivation"].dtype, {type});
  require_shape(call, "preactivation", other);
  call.output("dpreactivation", type, other);
  if (call.get<bool>("return_activated") || call.has("activated"))
    call.output("activated", type, product);
}

// The product and the pass over its result, in their order.
std::array<Call, 2> activated_steps(const Call& call, Planner& planner) {
  const bool backward = runs_backward(call);
  Call product = bare_product(call);
  product.set("out", backward ? planner.workspace(product["out"].dtype, product["out"].shape)
                              : call["preactivation"]);
  Call pass(operation(backward ? "activation_backward" : "elementwise"));
  pass.set("x", call["preactivation"]);
  pass.set_option("function", normalized(call.get<std::string>("activation")));
  pass.set(backward ? "dx" : "out", call[backward ? "dpreactivation" : "out"]);
  if (backward) pass.set("dout", product["out"]);
  if (backward && call.has("activated")) {
    pass.set("activated", call["activated"]);
    pass.set_option("return_activated", true);
  }
  check_call(pass);
  return {std::move(product), std::move(pass)};
}

// With its leading axes as rows, if they are evenly spaced and its columns are side by side.
std::optional<TensorArg> as_one_matrix(const TensorArg& tensor) {
  const std::optional<TensorArg> rows = merged_axes(tensor, 0, tensor.rank() - 1);
  if (!rows || rows->size(0) == 1 || rows->stride(1) != 1 || rows->stride(0) < rows->size(1))
    return std::nullopt;
  return with_axis(with_axis(*rows, 2), 3);
}

// The whole call as one problem of the tiled kernel, if it can be one.
std::optional<GemmProblem> fused_problem(const Call& call, const Target& target) {
  const bool backward = runs_backward(call);
  const auto [activation, gated] = gemm_activation_of(call);
  const TensorArg& a = call["a"];
  const int64_t n = call["preactivation"].size(-1) / (gated ? 2 : 1);
  if (!is_half(a.dtype) || a.size(-1) == 0 || n < 2 || call["b"].rank() > 2 || a.rank() > 4 ||
      is_batch_invariant(call) || (!backward && !gated && call.has("b1")))
    return std::nullopt;
  // Each M x N: the halves of the preactivation, and then the results that have no other name.
  std::vector<TensorArg> matrices;
  for (const std::string_view port :
       {"preactivation", backward ? "dpreactivation" : "out", "activated"}) {
    if (port == "activated" && !(backward && call.has(port))) break;
    const std::optional<TensorArg> matrix = as_one_matrix(call[port]);
    if (!matrix) return std::nullopt;
    for (int64_t first = 0; first < matrix->size(1); first += n)
      matrices.push_back(narrowed(*matrix, 1, first, n));
  }
  GemmProblem problem = gemm_problem_of(bare_product(call));
  if (problem.m() != matrices[0].size(0) ||
      (!problem.more.empty() && problem.more[0].b.size(0) != n))
    return std::nullopt;
  const auto c = matrices.begin() + (gated ? 2 : 1);
  problem.c = *c;
  problem.activation = activation;
  problem.gated = gated && !backward;
  problem.pass = backward ? GemmPass::Backward : GemmPass::Forward;
  if (backward) {
    std::copy(matrices.begin(), c, problem.inputs.begin() + kFirstOperand);
    problem.results.assign(c + 1, matrices.end());
  } else {
    problem.results.assign(matrices.begin(), c);
  }
  if (!problem.more.empty() && !obstacle_to_joining(problem, target).empty()) return std::nullopt;
  return problem;
}

std::vector<Candidate> activated_candidates(const Call& call, const Machine& machine) {
  Planner scratch(machine, 0);
  const auto [product, pass] = activated_steps(call, scratch);
  const std::vector<Work> of_pass = best_candidate(pass, machine).work;
  std::vector<Candidate> all = product.operation().candidates(product, machine);
  for (Candidate& each : all) each.work.insert(each.work.end(), of_pass.begin(), of_pass.end());
  const size_t steps = all.size();
  if (const std::optional<GemmProblem> problem = fused_problem(call, machine.target))
    std::ranges::move(tiled_candidates(*problem, machine, 1), std::back_inserter(all));
  // With a narrow wave, a gate's five tensors leave no room for the sums of a large tile.
  const bool crowded = runs_backward(call) && gemm_activation_of(call).second &&
                       machine.target.wave_size == 32 && !machine.target.has(Feature::Wgmma);
  for (size_t i = steps; crowded && i < all.size(); ++i)
    if (const auto tile = all[i].config.as<GemmChoice>().loop.tile; tile[0] * tile[1] > 64 * 64)
      all[i].obstacle = "its epilogue would spill registers";
  for (size_t i = 0; i < all.size(); ++i)
    all[i].config = Settings::of(ActivatedChoice{all[i].config.as<GemmChoice>(), i >= steps}, 4);
  return all;
}

void plan_activated(const Call& call, const Settings& config, Planner& planner) {
  const auto [choice, fused] = config.as<ActivatedChoice>();
  if (!fused) {
    auto [product, pass] = activated_steps(call, planner);
    // "fused=no" alone leaves the product to the dispatcher.
    planner.run(std::move(product), spec_text(choice).empty() ? Settings() : Settings::of(choice));
    planner.run(std::move(pass));
    return;
  }
  const std::optional<GemmProblem> problem = fused_problem(call, planner.machine.target);
  if (!problem)
    fail(
        "fused is for 16-bit operands, one matrix b or a gate's two, and results with evenly "
        "spaced, contiguous rows, outside batch_invariant. Use fused=no.");
  if (choice.streamed || choice.sliced || choice.decoding || choice.ragged || choice.normalizes)
    fail("fused is for the tiled kernel. Use fused=no.");
  add_gemm_launches(planner, *problem, choice);
}

Operation activated_operation(std::string name, std::vector<Port> ports,
                              std::vector<std::string> samples) {
  using enum OptionKind;
  return {.name = std::move(name),
          .ports = std::move(ports),
          .options = {{"activation", Text}, {"alpha", Real}, {"tf32", Flag}, kBatchInvariant},
          .check = check_activated,
          .candidates = activated_candidates,
          .plan = plan_activated,
          .flops =
              [](const Call& call) {
                const Call product = bare_product(call);
                return product.operation().flops(product);
              },
          .families = {&gemm_family()},
          .samples = std::move(samples)};
}

}  // namespace

Operation gemm_activation_operation() {
  return activated_operation(
      "gemm_activation",
      {{"a"},
       {"b"},
       {"out", Port::Role::Output},
       {"preactivation", Port::Role::Output},
       {.name = "b1", .optional = true},
       {.name = "bias", .optional = true},
       {.name = "bias1", .optional = true}},
      {"a=bf16[4096,512] b=bf16[512,2048]/[1,512] b1=bf16[512,2048]/[1,512] activation=swiglu"});
}

Operation gemm_activation_backward_operation() {
  Operation op = activated_operation(
      "gemm_activation_backward",
      {{"a"},
       {"b"},
       {.name = "preactivation", .in_place = true},
       {"dpreactivation", Port::Role::Output},
       {"activated", Port::Role::Output, true}},
      {"a=bf16[4096,512] b=bf16[512,2048] preactivation=bf16[4096,4096] activation=swiglu "
       "return_activated=yes"});
  op.options.push_back({"return_activated", OptionKind::Flag});
  return op;
}

}  // namespace rocke
