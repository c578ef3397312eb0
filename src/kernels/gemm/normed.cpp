#include "kernels/gemm/normed.h"

#include "kernels/common/views.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

// The call of the norm, and that of the product with its result.
std::pair<Call, Call> norm_and_product(Planner& planner, Call product) {
  const GemmNorm norm = checked_norm(product).value_or(GemmNorm());
  const TensorArg a = product["a"];
  Extents padded = a.shape;
  padded.back() = round_up<int64_t>(a.size(-1), tile::kChunkBytes / bytes(a.dtype));
  Call rows(operation(norm.centred ? "layer_norm" : "rms_norm"));
  rows.set("x", a);
  rows.set("out", narrowed(planner.workspace(a.dtype, padded), -1, 0, a.size(-1)));
  if (norm.weight) rows.set("weight", *norm.weight);
  if (norm.bias) rows.set("bias", *norm.bias);
  rows.set_option("eps", norm.eps);
  rows.set_option("offset", norm.offset);
  if (is_batch_invariant(product)) make_batch_invariant(rows);

  product.set("a", rows["out"]);
  for (const std::string_view port : {"norm_weight", "norm_bias"})
    product.tensors[product.port_index(port)].reset();
  for (const std::string_view option : {"norm", "norm_eps", "norm_offset"})
    product.options[product.option_index(option)].reset();
  return {std::move(rows), std::move(product)};
}

}  // namespace

std::optional<GemmNorm> checked_norm(const Call& call) {
  if (!call.has("norm")) {
    for (const std::string_view name : {"norm_weight", "norm_bias", "norm_eps", "norm_offset"})
      if (call.has(name)) fail("{} needs norm=\"rms\" or norm=\"layer\".", name);
    return std::nullopt;
  }
  const std::string kind = normalized(call.get<std::string>("norm"));
  if (kind != "rms" && kind != "layer")
    fail("norm is {}, but must be \"rms\" or \"layer\".", in_quotes(kind));
  require_float("an a that is normalised", format_of(call, 0).dtype);
  GemmNorm norm{.centred = kind == "layer",
                .eps = call.get("norm_eps", kind == "layer" ? 1e-5 : 1e-6),
                .offset = call.get("norm_offset", 0.0)};
  for (const auto& [port, held] :
       {std::pair("norm_weight", &norm.weight), {"norm_bias", &norm.bias}}) {
    if (!call.has(port)) continue;
    require_float(port, call[port].dtype);
    require_shape(call, port, {call["a"].size(-1)});
    *held = call[port];
  }
  if (!(norm.eps >= 0)) fail("norm_eps is {}, but must be 0 or more.", norm.eps);
  if (norm.offset != 0 && !norm.weight)
    fail("norm_offset is added to norm_weight, and there is none.");
  return norm;
}

Call add_norm_steps(Planner& planner, const Call& call) {
  auto [rows, product] = norm_and_product(planner, call);
  const size_t before = planner.steps.size();
  planner.run(std::move(rows));
  for (size_t i = before; i < planner.steps.size(); ++i) planner.steps[i].auxiliary = true;
  return product;
}

std::pair<Call, std::vector<Work>> norm_steps_work(const Call& call, const Machine& machine) {
  Planner scratch(machine, 0);
  auto [rows, product] = norm_and_product(scratch, call);
  check_call(rows);
  return {std::move(product),
          writes_nothing(rows) ? std::vector<Work>() : best_candidate(rows, machine).work};
}

}  // namespace rocke
