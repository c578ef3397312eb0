// The backward pass of a layer of experts, from the preactivation that fused_moe_forward kept. It
// sorts the choices again, and then has a row for each, in the experts' order. With w the choice's
// weight and h the activation's result:
//
//   dout --spread--> dy --times w_down--> dh --with the preactivation--> dpre, w h, dweights
//
//   dw_down    = dy' (w h)                    over each expert's rows
//   dx         = dpre w_gate_up               summed over each token's choices
//   dw_gate_up = dpre' (x, spread)            over each expert's rows
//
// dh is not yet weighted, so dweights = <dh, h> + <dout, bias_down> needs none of the experts'
// results. One buffer holds dy, then the rows of dx, then those of x.
//
// In float16, an unweighted dh could overflow where the weighted one does not, and w h could
// underflow, since no loss scale reaches it. So there dh is float32, and the weights go on dy.
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/moe/moves.h"
#include "kernels/moe/run_products.h"
#include "kernels/moe/training_rows.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

// The outputs, each after a "d". The first four are made unless their flags say no.
constexpr std::array<const char*, 6> kExpertGradients = {
    "x", "w_gate_up", "w_down", "topk_weights", "bias_gate_up", "bias_down"};
constexpr std::array<const char*, 2> kTransposedFlags = {"transposed_gate_up", "transposed_down"};

void check_layer_backward(Call& call) {
  const ExpertLayer layer = trained_layer_of(call);
  const auto& [first, down] = layer.routed.products;
  require_shape(call, "dout", layer.x.shape);
  require_float("dout", call["dout"].dtype);
  require_shape(call, "preactivation", {layer.ids.elements(), first.rows()});
  require_type("preactivation", call["preactivation"].dtype, {layer.x.dtype});
  std::array<Extents, 6> shapes = {layer.x.shape,
                                   first.stored.shape,
                                   down.stored.shape,
                                   layer.ids.shape,
                                   {layer.routed.count(), first.rows()},
                                   {layer.routed.count(), down.rows()}};
  for (const int i : {0, 1})
    if (call.get<bool>(kTransposedFlags[i])) std::swap(shapes[1 + i][1], shapes[1 + i][2]);
  bool any = false;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const std::string port = format("d{}", kExpertGradients[i]);
    if (!call.has(port) && !call.get("return_" + port, i < 4)) continue;
    const DType type = i < 3 ? layer.x.dtype : DType::F32;
    require_float(port, call.output(port, type, shapes[i], i >= 3).dtype);
    any = true;
  }
  if (!any) fail<TypeError>("it has nothing to compute. Ask for at least one gradient.");
}

class LayerBackward {
 public:
  LayerBackward(const Call& call, Planner& planner)
      : call_(call), planner_(planner), layer_(trained_layer_of(call)) {}

  // `configs` are those of dh, dw_down, the rows of dx, and dw_gate_up.
  void add(const std::array<Settings, 4>& configs) {
    if (layer_.ids.elements() == 0 || layer_.hidden() == 0) {
      for (const char* name : kExpertGradients)
        if (const TensorArg* out = gradient(name); out && out->elements() > 0)
          add_clear(planner_, *out);
      return;
    }
    sort();
    const bool in_f16 = layer_.x.dtype == DType::F16;
    const bool weighs_dy = in_f16 || gradient("bias_down");
    const bool first_layer = gradient("x") || gradient("w_gate_up") || gradient("bias_gate_up");
    const TensorArg dy = table(layer_.x.dtype, layer_.hidden());
    const int64_t inner = layer_.routed.inner();

    ExpertActivationGradients of{densified(planner_, call_["preactivation"]),
                                 table(in_f16 ? DType::F32 : layer_.x.dtype, inner)};
    if (first_layer) of.dpreactivation = table(layer_.x.dtype, of.preactivation.size(1));
    if (gradient("w_down")) of.hidden = in_f16 ? table(DType::F16, inner) : of.dhidden;
    if (gradient("topk_weights")) of.dweights = *gradient("topk_weights");
    if (of.dweights && call_.has("bias_down"))
      of.dots = planner_.workspace(DType::F32, layer_.ids.shape);
    of.weighs_hidden = !weighs_dy;
    const bool needs_dh = first_layer || of.dweights;
    if (needs_dh) {
      add_spread(planner_, layer_, rows_, call_["dout"], dy, false, of.dots);
      multiply(dy, 1, of.dhidden, configs[0]);
      add_expert_activation_backward(planner_, layer_, rows_, of);
    } else if (of.hidden) {
      add_expert_activation(planner_, layer_, rows_, of.preactivation, *of.hidden);
    }
    if ((weighs_dy || !needs_dh) && (of.hidden || gradient("bias_down")))
      add_spread(planner_, layer_, rows_, call_["dout"], dy, true);
    add_gradients_of_product(1, dy, of.hidden, configs[1]);
    if (!first_layer) return;

    const TensorArg& dpre = of.dpreactivation.value();
    if (const TensorArg* dx = gradient("x")) {
      multiply(dpre, 0, dy, configs[2]);
      const ExpertLayer unweighted{.x = layer_.x, .ids = layer_.ids, .out = *dx};
      add_weighted_sum(planner_, unweighted, {rows_, {.results = dy}});
    }
    if (gradient("w_gate_up")) add_spread(planner_, layer_, rows_, layer_.x, dy);
    add_gradients_of_product(0, dpre, dy, configs[3]);
  }

  std::vector<Work> work;  // of the products

 private:
  const TensorArg* gradient(std::string_view name) const { return call_.find(format("d{}", name)); }
  TensorArg table(DType type, int64_t columns) const {
    return planner_.workspace(type, {layer_.ids.elements(), columns});
  }

  void sort() {
    Call sort(operation("moe_sort"));
    sort.set("topk_ids", layer_.ids);
    sort.set_option("experts", layer_.routed.count());
    sort = planner_.run(sort);
    for (Step& step : planner_.steps) step.auxiliary = true;
    rows_ = sort["rows"];
    sizes_ = sort["sizes"];
  }

  // From the gradient of a product's result to that of its input.
  void multiply(const TensorArg& from, int product, const TensorArg& to, const Settings& config) {
    if (to.elements() == 0) return;
    Call call(operation("grouped_gemm"));
    call.set("a", from);
    call.set("b", layer_.routed.products[product].stored);
    call.set("group_sizes", sizes_);
    call.set("out", to);
    if (layer_.batch_invariant) make_batch_invariant(call);
    std::ranges::move(best_candidate(call, planner_.machine).work, std::back_inserter(work));
    planner_.run(call, config);
  }

  void add_gradients_of_product(int product, const TensorArg& dresult,
                                const std::optional<TensorArg>& input, const Settings& config) {
    const TensorArg* dw = gradient(kExpertGradients[1 + product]);
    const TensorArg* dbias = gradient(kExpertGradients[4 + product]);
    if (!dw && !dbias) return;
    if (!runs_) runs_ = add_run_list(planner_, sizes_, layer_.ids.elements());
    if (dbias) add_run_sums(planner_, *runs_, dresult, *dbias);
    if (!dw) return;
    const bool transposed = call_.get<bool>(kTransposedFlags[product]);
    const RunProducts products{dresult, input.value(), transposed ? permuted(*dw, {0, 2, 1}) : *dw};
    Candidate best =
        ranked(run_products_candidates(products, planner_.machine), planner_.machine)[0];
    std::ranges::move(best.work, std::back_inserter(work));
    add_run_products(planner_, *runs_, products, config.empty() ? best.config : config);
  }

  const Call& call_;
  Planner& planner_;
  const ExpertLayer layer_;
  TensorArg rows_, sizes_;
  std::optional<GroupRuns> runs_;
};

std::vector<Candidate> layer_backward_candidates(const Call& call, const Machine& machine) {
  Planner scratch(machine, 0);
  LayerBackward backward(call, scratch);
  backward.add({});
  backward.work.push_back(scratch.work_of_copies());
  return {{{}, std::move(backward.work)}};
}

void plan_layer_backward(const Call& call, const Settings& config, Planner& planner) {
  std::array<Settings, 4> configs;
  if (!config.empty()) {
    const std::vector<std::string_view> parts = split(config.text(), ";");
    if (parts.size() != configs.size())
      fail(
          "the configuration is {}, but must be those of four products with semicolons between "
          "them: for the hidden values, w_down, x and w_gate_up.",
          in_quotes(config.text()));
    for (size_t i = 0; i < parts.size(); ++i) configs[i] = normalized(parts[i]);
  }
  LayerBackward(call, planner).add(configs);
}

double layer_backward_flops(const Call& call) {
  const auto rows = static_cast<double>(call["topk_ids"].elements());
  const auto each = [&](const char* port) {
    return 2 * rows * static_cast<double>(call[port].size(1) * call[port].size(2));
  };
  return each("w_down") * (1 + call.has("dw_down")) +
         each("w_gate_up") * (call.has("dx") + call.has("dw_gate_up"));
}

}  // namespace

Operation fused_moe_backward_operation() {
  Operation op{
      .name = "fused_moe_backward",
      .ports = {{"dout"},
                {"x"},
                {"w_gate_up"},
                {"w_down"},
                {"topk_weights"},
                {"topk_ids"},
                {"preactivation"},
                {"bias_down", Port::Role::Input, true}},
      .options = expert_training_options(),
      .check = check_layer_backward,
      .candidates = layer_backward_candidates,
      .plan = plan_layer_backward,
      .flops = layer_backward_flops,
      .families = {&moe_rows_family(), &moe_training_rows_family(), &moe_run_list_family(),
                   &moe_run_products_family(), &moe_run_sums_family()},
      .samples = {"dout=bf16[64,256] x=bf16[64,256] w_gate_up=bf16[4,256,256] "
                  "w_down=bf16[4,256,128] topk_weights=f32[64,2] topk_ids=i32[64,2] "
                  "preactivation=bf16[128,256] return_dbias_down=yes"},
  };
  for (const char* name : kExpertGradients) {
    op.ports.push_back({format("d{}", name), Port::Role::Output, true});
    op.options.push_back({format("return_d{}", name), OptionKind::Flag});
  }
  for (const char* name : kTransposedFlags) op.options.push_back({name, OptionKind::Flag});
  return op;
}

}  // namespace rocke
