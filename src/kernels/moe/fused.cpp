// A layer of experts. The sizes of the groups stay on the device, and every sum has a fixed order.
//
//   topk_ids --sort--> order, rows, sizes
//
//   x --gather--> [choices, hidden]    a row for each choice, in the order of the experts
//     --gated product and SwiGLU--> [choices, inner]
//     --down product--> [choices, hidden]
//     --weighted sum--> out            a row for each token
//
// Both products are grouped GEMMs. With 8-bit weights, the rows that enter them may be quantised.
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/gemm/problem.h"
#include "kernels/moe/moves.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

// Those of the two grouped products. One that is empty is left to the dispatcher.
struct LayerConfig {
  Settings gated, down;
};

std::string spec_text(const LayerConfig& config, size_t) {
  return config.gated.text() + "; " + config.down.text();
}

LayerConfig parse_spec(std::string_view text, const LayerConfig&) {
  const std::vector<std::string_view> parts = split(text, ";");
  if (parts.size() != 2)
    fail(
        "the configuration is {}, but must be that of the gated product, a semicolon, and that of "
        "the down product.",
        in_quotes(text));
  return {normalized(parts[0]), normalized(parts[1])};
}

bool has_8_bit_weights(const Call& call) { return bits(call["w_gate_up"].dtype) == 8; }
bool quantizes(const Call& call) { return call.get("quantize", has_8_bit_weights(call)); }
bool has_no_terms(const Call& call) {
  return call["topk_ids"].size(1) == 0 || call["w_down"].size(2) == 0;
}

void check_scales(const Call& call, int product) {
  const std::string_view port = kScalePorts[product];
  if (call.has(port) != has_8_bit_weights(call))
    fail(
        "weights of 8-bit floats need both scale_gate_up and scale_down, and others take neither.");
  if (!call.has(port)) return;
  const TensorArg& weights = call[kWeightPorts[product]];
  const TensorArg& scales = call[port];
  require_float(port, scales.dtype);
  const Extents blocks = {weights.size(0), ceil_div(weights.size(1), kExpertBlock),
                          ceil_div(weights.size(2), kExpertBlock)};
  if (scales.rank() != 3 || scales.size(0) != blocks[0] ||
      (scales.size(2) != 1 && scales.size(2) != blocks[2]) ||
      (scales.size(1) != 1 && scales.size(1) != blocks[1] && scales.size(1) != weights.size(1)))
    fail(
        "{} has shape {}, but must have {} for blocks of 128x128. Its second axis may also be 1 or "
        "{}, and its third 1.",
        port, shape_text(scales.shape), shape_text(blocks), weights.size(1));
}

void check_layer(Call& call) {
  const TensorArg& x = require_rank(call, "x", 2, "[tokens, hidden]");
  require_type("x", x.dtype, {DType::F16, DType::BF16});
  const TensorArg& down = require_rank(call, "w_down", 3, "[experts, hidden, inner]");
  if (down.size(0) == 0 || down.size(1) != x.size(1))
    fail("w_down has shape {}, but must be [experts, {}, inner] with at least one expert.",
         shape_text(down.shape), x.size(1));
  require_shape(call, "w_gate_up", {down.size(0), 2 * down.size(2), x.size(1)});
  require_type("w_gate_up", call["w_gate_up"].dtype,
               {x.dtype, DType::FP8E4M3, DType::FP8E4M3FNUZ, DType::BF8E5M2, DType::BF8E5M2FNUZ});
  require_type("w_down, like w_gate_up,", down.dtype, {call["w_gate_up"].dtype});
  const TensorArg& ids = require_rank(call, "topk_ids", 2, "[tokens, k]");
  require_index("topk_ids", ids.dtype);
  require_shape(call, "topk_ids", {x.size(0), ids.size(1)});
  require_shape(call, "topk_weights", ids.shape);
  require_float("topk_weights", call["topk_weights"].dtype);
  for (const int product : {0, 1}) check_scales(call, product);
  if (quantizes(call) && !has_8_bit_weights(call)) fail("quantize is for weights of 8-bit floats.");
  if (quantizes(call) && (x.size(1) % kExpertBlock != 0 || down.size(2) % kExpertBlock != 0))
    fail("rows are quantised in blocks of 128, but have {} and {} elements. Pass quantize=False.",
         x.size(1), down.size(2));
  require_float("the result", call.output("out", result_type(call, x.dtype), x.shape).dtype);
}

bool rounds_to_f16(const Call& call) { return call["x"].dtype == DType::F16 && !quantizes(call); }

DType product_type(const Call& layer, int product) {
  // bfloat16 has float32's range, and beside 8-bit inputs its coarser rounding does not show.
  if (!rounds_to_f16(layer)) return DType::BF16;
  return product == 0 ? DType::F16 : results_type(layer["out"].dtype);
}

// A grouped product whose rows, their scales and the groups' sizes are in the workspace.
Call product_call(const Call& layer, int product, Planner& planner, const TensorArg& sizes,
                  bool rescue = true) {
  const TensorArg& weights = layer[kWeightPorts[product]];
  const int64_t rows = layer["topk_ids"].elements();
  const DType half = layer["x"].dtype;
  Call call(operation("grouped_gemm"));
  call.set("a",
           planner.workspace(quantizes(layer) ? weights.dtype : half, {rows, weights.size(2)}));
  call.set("b", permuted(weights, {0, 2, 1}));
  call.set("group_sizes", sizes);
  call.set_option("out_dtype", rescue ? product_type(layer, product) : half);
  if (product == 0) call.set_option("activation", std::string("swiglu"));
  if (const TensorArg* scales = layer.find(kScalePorts[product])) {
    call.set("scale_b", permuted(*scales, {0, 2, 1}));
    call.set_option("block_b", Extents{kExpertBlock, block_along(weights, *scales, 1)});
  }
  if (quantizes(layer)) {
    // A step of the product reads one block's scales of all its rows.
    call.set(
        "scale_a",
        permuted(planner.workspace(DType::F32, {weights.size(2) / kExpertBlock, rows}), {1, 0}));
    call.set_option("block_a", Extents{1, kExpertBlock});
  }
  return call;
}

// Each product's, beside the best of the other.
std::vector<Candidate> layer_candidates(const Call& layer, const Machine& machine) {
  if (has_no_terms(layer)) return {{}};
  Planner scratch(machine, 0);
  const TensorArg sizes = scratch.workspace(DType::I32, {layer["w_down"].size(0)});
  std::array<std::vector<Candidate>, 2> own;
  for (const int product : {0, 1}) {
    Call call = product_call(layer, product, scratch, sizes);
    check_call(call);
    own[product] = ranked_candidates(call, machine);
  }
  std::vector<Candidate> all;
  const auto add = [&](const Candidate& gated, const Candidate& down) {
    std::vector<Work> work = gated.work;
    work.insert(work.end(), down.work.begin(), down.work.end());
    // The sort, the gather, any quantising, and the weighted sum.
    work.push_back(
        streaming(static_cast<double>(scratch.workspace_bytes) * 3 + 2 * layer["x"].size_in_bytes(),
                  quantizes(layer) ? 4 : 3));
    all.push_back({Settings::of(LayerConfig{gated.config, down.config}), std::move(work),
                   gated.obstacle + down.obstacle});
  };
  for (const Candidate& gated : own[0]) add(gated, own[1][0]);
  for (const Candidate& down : std::span(own[1]).subspan(1)) add(own[0][0], down);
  return all;
}

// Runs an op whose steps only prepare for the products.
Call prepare_with(Planner& planner, const Call& call) {
  const size_t first = planner.steps.size();
  Call done = planner.run(call);
  for (Step& step : std::span(planner.steps).subspan(first)) step.auxiliary = true;
  return done;
}

void plan_layer(const Call& layer, const Settings& config, Planner& planner) {
  if (has_no_terms(layer)) return add_clear(planner, layer["out"]);
  auto configs = config.as<LayerConfig>();
  Call sort(operation("moe_sort"));
  sort.set("topk_ids", layer["topk_ids"]);
  sort.set_option("experts", layer["w_down"].size(0));
  sort = prepare_with(planner, sort);

  // The down product's word on that goes for the whole layer.
  const bool rescue = configs.down.as<GemmChoice>().rescue;
  if (!rescue && !configs.gated.empty()) {
    auto choice = configs.gated.as<GemmChoice>();
    choice.rescue = false;
    configs.gated = Settings::of(choice);
  }
  const bool rescues_tokens = rescue && rounds_to_f16(layer);

  Call gated = product_call(layer, 0, planner, sort["sizes"], rescue);
  Call down = product_call(layer, 1, planner, sort["sizes"], rescue);
  add_gather(planner, layer["x"], sort["order"], layer["topk_ids"].size(1), gated["a"],
             gated.find("scale_a"));
  if (!quantizes(layer)) gated.set("out", down["a"]);
  gated = planner.run(gated, configs.gated);
  if (quantizes(layer)) {
    Call quantize(operation("smooth_quant"));
    quantize.set("x", gated["out"]);
    quantize.set("out", down["a"]);
    quantize.set("scale", down["scale_a"]);
    quantize.set_option("group", kExpertBlock);
    prepare_with(planner, quantize);
  } else if (!rescues_tokens) {
    down.set("out", gated["a"]);  // the gathered rows are done with
  }
  down = planner.run(down, configs.down);
  if (rescues_tokens)
    return add_combination(planner, layer, sort["rows"], gated["a"], down["a"], down["out"]);
  add_weighted_sum(planner, down["out"], sort["rows"], layer["topk_weights"], layer["out"]);
}

}  // namespace

Operation fused_moe_operation() {
  return {
      .name = "fused_moe",
      .ports = {{.name = "x", .in_place = true},
                {"w_gate_up"},
                {"w_down"},
                {"topk_weights"},
                {"topk_ids"},
                {.name = "scale_gate_up", .optional = true},
                {.name = "scale_down", .optional = true},
                {"out", Port::Role::Output}},
      .options = {{"quantize", OptionKind::Flag}, {"out_dtype", OptionKind::Type}},
      .check = check_layer,
      .candidates = layer_candidates,
      .plan = plan_layer,
      .flops =
          [](const Call& call) {
            const TensorArg& down = call["w_down"];
            return 6.0 * static_cast<double>(call["topk_ids"].elements()) *
                   static_cast<double>(down.size(1) * down.size(2));
          },
      .families = {&moe_rows_family(), &moe_combine_family()},
      .samples = {"x=bf16[4096,4096] w_gate_up=bf16[8,14336,4096] w_down=bf16[8,4096,7168] "
                  "topk_weights=f32[4096,2] topk_ids=i32[4096,2]",
                  "x=f16[64,2048] w_gate_up=f16[16,1536,2048] w_down=f16[16,2048,768] "
                  "topk_weights=f32[64,4] topk_ids=i32[64,4]",
                  "x=bf16[64,4096] w_gate_up=fp8e4m3[8,14336,4096] w_down=fp8e4m3[8,4096,7168] "
                  "topk_weights=f32[64,2] topk_ids=i32[64,2] "
                  "scale_gate_up=f32[8,112,32] scale_down=f32[8,32,56]"},
  };
}

}  // namespace rocke
