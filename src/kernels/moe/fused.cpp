// A layer of experts. The sizes of the groups stay on the device, and every sum has a fixed order.
//
//   topk_ids --sort--> order, rows, sizes
//
//   x --first product and gate--> [choices, inner]    a row for each choice, in the experts' order
//     --down product--> [choices, hidden]
//     --weighted sum--> out                           a row for each token
//
// Both products are grouped GEMMs. The first gathers the tokens' rows in its loader, or else reads
// a copy that is in order. With narrow weights, the rows that enter them may be quantised. A shared
// expert is two plain GEMMs, whose result is one more term of the sum.
//
// fused_moe_forward is the same for training. Its first product stores the preactivation, which
// backward.cpp takes, and one more launch applies the gate.
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/gemm/candidates.h"
#include "kernels/gemm/groups.h"
#include "kernels/moe/few_tokens.h"
#include "kernels/moe/moves.h"
#include "kernels/moe/training_rows.h"
#include "kernels/moe/wave_sort.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

// Those of the two grouped products. One that is empty is left to the dispatcher.
struct LayerConfig {
  std::array<Settings, 2> products;
};

std::string spec_text(const LayerConfig& config, size_t) {
  return config.products[0].text() + "; " + config.products[1].text();
}

LayerConfig parse_spec(std::string_view text, const LayerConfig&) {
  const std::vector<std::string_view> parts = split(text, ";");
  if (parts.size() != 2)
    fail(
        "the configuration is {}, but must be that of the gated product, a semicolon, and that of "
        "the down product.",
        in_quotes(text));
  return {{normalized(parts[0]), normalized(parts[1])}};
}

// Runs an op whose steps only prepare for the products.
Call prepare_with(Planner& planner, const Call& call) {
  const size_t first = planner.steps.size();
  Call done = planner.run(call);
  for (Step& step : std::span(planner.steps).subspan(first)) step.auxiliary = true;
  return done;
}

// What enters a product.
struct Activations {
  TensorArg values;
  std::optional<TensorArg> scales;
  bool planar = false;  // the scales are [rows, K / 128, 4]; see MainLoopForm::planar_scales
};

// The two products of the routed experts, or of the shared one.
class ExpertProducts {
 public:
  // `sizes` is room for those of the groups, if it is routed.
  ExpertProducts(Planner& planner, const ExpertLayer& layer, const Experts& experts,
                 std::optional<TensorArg> sizes, bool rescue = true)
      : planner_(planner),
        layer_(layer),
        experts_(experts),
        sizes_(std::move(sizes)),
        rescue_(rescue),
        rows_(sizes_ ? layer.ids.elements() : layer.tokens()) {}

  // Each with the work of any copy of the tokens' rows.
  std::vector<Candidate> candidates(int product) const {
    Planner scratch(planner_.machine, 0);
    const bool plain = product == 0 && !sizes_ && !experts_.quantizing;
    const Activations input = plain ? Activations{layer_.x} : room_for(scratch, rows_, product);
    const GemmProblem problem = problem_of(product, input, result_of(scratch, product));
    if (problem.c.elements() == 0) return {{}};
    std::vector<Candidate> all = gemm_candidates(problem, planner_.machine, 0);
    for (Candidate& each : all) {
      if (product > 0 || !sizes_) break;
      auto choice = each.config.as<GemmChoice>();
      choice.gathers = allows_gather() && loader_gathers(problem, choice, planner_.machine.target);
      if (choice.gathers)
        each.config = Settings::of(choice, 4);
      else
        each.work.push_back(streaming(input.values.size_in_bytes() + layer_.x.size_in_bytes()));
    }
    return ranked(std::move(all), planner_.machine);
  }

  // Where each choice's row is, once the routed products are added.
  const TensorArg& rows() const { return sorted_.rows; }

  ExpertRows add(const LayerConfig& config) {
    if (rows_ == 0) {
      sorted_.rows = planner_.workspace(DType::I32, layer_.ids.shape);
      return {result_of(planner_, 0), result_of(planner_, 1)};
    }
    std::array<GemmChoice, 2> choices;
    for (const int product : {0, 1}) {
      const Settings& given = config.products[product];
      choices[product] = (given.empty() ? candidates(product)[0].config : given).as<GemmChoice>();
      choices[product].rescue &= rescue_;
      check_ranges(choices[product].loop);
    }
    const std::optional<TensorArg> gathered = sizes_ ? sort(choices) : std::nullopt;
    const TensorArg* order = sizes_ ? &sorted_.order : nullptr;
    const std::vector<TensorArg>& lists = sorted_.lists;
    const auto multiply = [&](int product, GemmProblem problem) {
      if (sizes_ && listed_cut(experts_.count(), choices[product]))
        problem.tile_list = product == 0 ? lists.front() : lists.back();
      if (problem.c.elements() > 0) add_gemm_launches(planner_, problem, choices[product]);
    };

    const bool gathers = order && choices[0].gathers;
    if (gathers && !allows_gather())
      fail("gathers needs the rows of x contiguous, in aligned pieces of 16 bytes, within 2 GiB.");
    const Activations input = gathered ? Activations{*gathered} : first_input(order, gathers);
    const TensorArg hidden = result_of(planner_, 0);
    // The problem is described with a row of a for each of its own.
    Activations described = input;
    described.values.shape[0] = rows_;
    GemmProblem first = problem_of(0, described, hidden);
    if (gathers) {
      first.a.shape[0] = layer_.tokens();
      first.a_rows = *order;
      first.a_repeats = layer_.k();
    }
    multiply(0, first);
    if (layer_.preactivation)
      add_expert_activation(planner_, layer_, sorted_.rows, *layer_.preactivation, hidden);

    // A copy of the tokens' rows is done with.
    const bool reuses = order && !gathers && input.values.dtype == type_of(1);
    const TensorArg results = reuses ? input.values : result_of(planner_, 1);
    multiply(1, problem_of(1, experts_.quantizing ? quantized(hidden, 1) : Activations{hidden},
                           results));
    return {hidden, results};
  }

 private:
  // Also lists the tiles. Gives the tokens' rows in order, if the same launch gathers them.
  std::optional<TensorArg> sort(const std::array<GemmChoice, 2>& choices) {
    std::vector<RowCut> cuts;
    // The backward pass finds the same order by the same op.
    bool needs_sizes = layer_.preactivation.has_value();
    for (const int product : {0, 1}) {
      const auto cut = listed_cut(experts_.count(), choices[product]);
      if (cut && (cuts.empty() || cuts[0] != *cut)) cuts.push_back(*cut);
      needs_sizes |= !cut || experts_.products[product].columns;
    }
    if (rows_ <= kMostWaveChoices && !needs_sizes) {
      std::optional<TensorArg> gathered;
      if (!choices[0].gathers && !experts_.quantizing)
        gathered = room_for(planner_, rows_, 0).values;
      sorted_ = add_wave_sort(planner_, layer_, cuts, gathered);
      return gathered;
    }
    Call call(operation("moe_sort"));
    call.set("topk_ids", layer_.ids);
    call.set("sizes", sizes_.value());
    call.set_option("experts", experts_.count());
    call = prepare_with(planner_, call);
    sorted_ = {call["order"], call["rows"]};
    if (!cuts.empty()) sorted_.lists = add_tile_lists(planner_, sizes_.value(), rows_, cuts);
    return std::nullopt;
  }

  DType type_of(int product) const {
    if (!rescue_) return layer_.x.dtype;
    // bfloat16 has float32's range, and beside 8-bit inputs its coarser rounding does not show.
    if (layer_.x.dtype != DType::F16 || experts_.quantizing) return DType::BF16;
    return product == 0 ? DType::F16 : results_type(layer_.out.dtype);
  }

  TensorArg result_of(Planner& planner, int product) const {
    return planner.workspace(type_of(product),
                             {rows_, product == 0 ? experts_.inner() : layer_.hidden()});
  }

  // A step of the product reads a few groups' scales of all its rows, so those are side by side.
  Activations with_room_for_scales(Planner& planner, TensorArg values, int64_t rows,
                                   int product) const {
    const RowQuantizing& how = experts_.quantizing.value();
    const int64_t k = experts_.products[product].k(), groups = ceil_div<int64_t>(k, how.group());
    if (!how.micro)
      return {std::move(values), permuted(planner.workspace(DType::F32, {groups, rows}), {1, 0})};
    const DType weights = experts_.products[product].matrix.dtype;
    if (!sizes_ || !planner.machine.target.has(Feature::MfmaScaled) || k % 128 != 0 || k == 0 ||
        rows_ * groups > INT32_MAX / 2 || experts_.products[product].scale->block[0] != 1 ||
        (bits(weights) == 8 && !are_akin(weights, DType::FP8E4M3)))
      return {std::move(values), planner.workspace(DType::E8M0, {rows, groups})};
    return {std::move(values),
            permuted(planner.workspace(DType::E8M0, {groups / 4, rows, 4}), {1, 0, 2}), true};
  }

  Activations room_for(Planner& planner, int64_t rows, int product) const {
    const int64_t k = experts_.products[product].k();
    const std::optional<RowQuantizing>& how = experts_.quantizing;
    if (!how) return {planner.workspace(layer_.x.dtype, {rows, k})};
    const bool pairs = how->dtype == DType::FP4E2M1;
    return with_room_for_scales(
        planner,
        planner.workspace(pairs ? DType::FP4E2M1X2 : how->dtype, {rows, pairs ? k / 2 : k}), rows,
        product);
  }

  Activations quantized(const TensorArg& x, int product) {
    Activations result = room_for(planner_, x.size(0), product);
    const auto by_planes = [&](const TensorArg& rows) {
      return result.planar ? split_axis(rows, 1, rows.size(1) / result.scales->size(1)) : rows;
    };
    Call call(operation("smooth_quant"));
    call.set("x", by_planes(x));
    call.set("out", by_planes(result.values));
    call.set("scale", result.scales.value());
    call.set_option("group", int64_t{experts_.quantizing.value().group()});
    prepare_with(planner_, call);
    return result;
  }

  bool allows_gather() const {
    Planner scratch(planner_.machine, 0);
    return can_gather(experts_.quantizing ? room_for(scratch, layer_.tokens(), 0).values
                                          : layer_.x);
  }

  // If the loader `gathers`, only the scales are put in order.
  Activations first_input(const TensorArg* order, bool gathers) {
    const std::optional<RowQuantizing>& how = experts_.quantizing;
    if (!order) return how ? quantized(layer_.x, 0) : Activations{layer_.x};
    if (!gathers && (!how || (!how->micro && layer_.hidden() % how->group() == 0))) {
      Activations sorted = room_for(planner_, rows_, 0);
      add_gather(planner_, layer_.x, *order, layer_.k(), sorted.values, sorted.scales);
      return sorted;
    }
    if (!how) return {layer_.x};
    const Activations tokens = quantized(layer_.x, 0);
    Activations sorted = gathers ? with_room_for_scales(planner_, tokens.values, rows_, 0)
                                 : room_for(planner_, rows_, 0);
    const auto gather = [&](const TensorArg& from, const TensorArg& to) {
      add_gather(planner_, as_bits(from), *order, layer_.k(), as_bits(to));
    };
    if (!gathers) gather(tokens.values, sorted.values);
    const auto in_words = [&](const Activations& of) {
      const TensorArg& table = of.scales.value();
      if (!of.planar) return table;
      return TensorArg{
          table.address, DType::I32, {table.size(0), table.size(1)}, {1, table.size(0)}};
    };
    gather(in_words(tokens), in_words(sorted));
    return sorted;
  }

  GemmProblem problem_of(int product, const Activations& input, const TensorArg& result) const {
    const ExpertWeights& weights = experts_.products[product];
    const auto own = [&](const TensorArg& all) { return sizes_ ? all : without_axis(all, 0); };
    const auto turned = [&](const TensorArg& all) { return own(permuted(all, {0, 2, 1})); };
    const bool kept = product == 0 && layer_.preactivation, activates = product == 0 && !kept;
    Call call(operation(sizes_ ? "grouped_gemm" : "gemm"));
    call.set("a", input.values);
    call.set("b", turned(weights.stored));
    call.set("out", kept ? *layer_.preactivation : result);
    if (sizes_) call.set("group_sizes", *sizes_);
    if (weights.columns) call.set("a_columns", own(*weights.columns));
    if (weights.matrix.nested != Nested::None)
      call.set_option("b_nested", std::string(name(weights.matrix.nested)));
    else if (weights.matrix.packed || weights.matrix.rounded)
      call.set_option("b_format", weights.matrix.dtype);
    if (const auto& scale = weights.scale) {
      call.set("scale_b", turned(scale->table));
      call.set_option("block_b",
                      Extents{std::max(scale->block[1], 1), std::max(scale->block[0], 1)});
    }
    if (weights.zero) call.set("zero_b", turned(weights.zero->table));
    if (weights.bias) call.set("bias", own(*weights.bias));
    if (input.scales) {
      const TensorArg& table = *input.scales;
      call.set("scale_a",
               input.planar
                   ? TensorArg{table.address, table.dtype, {rows_, 4 * table.size(1)}, {4, 1}}
                   : table);
      call.set_option("block_a", Extents{1, experts_.quantizing.value().group()});
    }
    if (activates && layer_.gated) call.set_option("activation", std::string("swiglu"));
    if (layer_.batch_invariant) make_batch_invariant(call);
    check_call(call);
    GemmProblem problem = gemm_problem_of(call);
    problem.planar_scales = input.planar;
    if (activates) {
      problem.activation = layer_.activation;
      problem.interleaved = layer_.interleaved;
      problem.clamp = layer_.clamp;
    }
    return problem;
  }

  Planner& planner_;
  const ExpertLayer& layer_;
  const Experts& experts_;
  std::optional<TensorArg> sizes_;
  bool rescue_;
  int64_t rows_;
  SortedChoices sorted_;
};

// Each product's, beside the best of the other.
std::vector<Candidate> grouped_candidates(const ExpertLayer& layer, const Machine& machine) {
  if (layer.k() == 0) return {{}};
  Planner scratch(machine, 0);
  const ExpertProducts routed(scratch, layer, layer.routed,
                              scratch.workspace(DType::I32, {layer.routed.count()}),
                              !layer.preactivation);
  const std::array own = {routed.candidates(0), routed.candidates(1)};
  // The sort, any quantising, and the weighted sum.
  std::vector<Work> rest = {streaming(static_cast<double>(layer.k() + 1) * layer.x.size_in_bytes(),
                                      layer.routed.quantizing ? 4 : 3)};
  for (int product = 0; layer.shared && product < 2; ++product)
    std::ranges::move(ExpertProducts(scratch, layer, *layer.shared, {}).candidates(product)[0].work,
                      std::back_inserter(rest));
  std::vector<Candidate> all;
  const auto add = [&](const Candidate& first, const Candidate& down) {
    std::vector<Work> work = rest;
    for (const Candidate* each : {&first, &down})
      work.insert(work.end(), each->work.begin(), each->work.end());
    all.push_back({Settings::of(LayerConfig{{first.config, down.config}}), std::move(work),
                   first.obstacle + down.obstacle});
  };
  for (const Candidate& first : own[0]) add(first, own[1][0]);
  for (const Candidate& down : std::span(own[1]).subspan(1)) add(own[0][0], down);
  return all;
}

// For the last steps that take no residual.
void add_with_residual_after(Planner& planner, ExpertLayer layer,
                             const std::function<void(const ExpertLayer&)>& add_last_step) {
  if (!layer.residual) return add_last_step(layer);
  Call sum(operation("elementwise"));
  sum.set("y", *layer.residual);
  sum.set("out", layer.out);
  sum.set_option("function", std::string("add"));
  layer.out = planner.workspace(layer.out.dtype, layer.out.shape);
  sum.set("x", layer.out);
  add_last_step(layer);
  prepare_with(planner, sum);
}

void plan_grouped(const ExpertLayer& layer, const Settings& settings, Planner& planner) {
  if (layer.k() == 0 && !layer.shared)
    return add_with_residual_after(planner, layer,
                                   [&](const ExpertLayer& own) { add_clear(planner, own.out); });
  const auto config = layer.k() > 0 ? settings.as<LayerConfig>() : LayerConfig();
  // The down product's word on that goes for the whole layer.
  const bool rescue = config.products[1].as<GemmChoice>().rescue && !layer.preactivation;
  ExpertProducts routed(planner, layer, layer.routed,
                        planner.workspace(DType::I32, {layer.routed.count()}), rescue);
  LayerRows rows{.routed = routed.add(config)};
  rows.rows = routed.rows();
  if (layer.shared) rows.shared = ExpertProducts(planner, layer, *layer.shared, {}, rescue).add({});
  const bool in_f16 = rows.routed.hidden.dtype == DType::F16 ||
                      (rows.shared && rows.shared->hidden.dtype == DType::F16);
  if (!rescue || !in_f16) return add_weighted_sum(planner, layer, rows);
  add_with_residual_after(planner, layer,
                          [&](const ExpertLayer& own) { add_combination(planner, own, rows); });
}

std::vector<Candidate> layer_candidates(const Call& call, const Machine& machine) {
  const ExpertLayer layer = expert_layer_of(call);
  std::vector<Candidate> all = grouped_candidates(layer, machine);
  std::ranges::move(few_tokens_candidates(layer, machine), std::back_inserter(all));
  return all;
}

void plan_layer(const Call& call, const Settings& config, Planner& planner) {
  (is_for_few_tokens(config) ? plan_few_tokens : plan_grouped)(expert_layer_of(call), config,
                                                               planner);
}

double flops_of_layer(const ExpertLayer& layer) {
  const int64_t inner =
      layer.k() * layer.routed.inner() + (layer.shared ? layer.shared->inner() : 0);
  return (layer.gated ? 6.0 : 4.0) * static_cast<double>(layer.x.elements()) *
         static_cast<double>(inner);
}

void check_training_forward(Call& call) {
  const ExpertLayer layer = trained_layer_of(call);
  const DType type = layer.x.dtype;
  require_float("the result", call.output("out", result_type(call, type), layer.x.shape).dtype);
  call.output("preactivation", type, {layer.ids.elements(), layer.routed.products[0].rows()});
}

ExpertLayer training_layer(const Call& call, const TensorArg& preactivation) {
  ExpertLayer layer = trained_layer_of(call);
  layer.out = call["out"];
  layer.preactivation = preactivation;
  return layer;
}

std::vector<Candidate> training_candidates(const Call& call, const Machine& machine) {
  const TensorArg kept = TensorArg::dense(call["x"].dtype, call["preactivation"].shape);
  std::vector<Candidate> all = grouped_candidates(training_layer(call, kept), machine);
  for (Candidate& each : all) each.work.push_back(streaming(1.5 * kept.size_in_bytes()));
  return all;
}

void plan_training_forward(const Call& call, const Settings& config, Planner& planner) {
  DenseResults results(planner);
  plan_grouped(training_layer(call, results.place_of(call["preactivation"])), config, planner);
  results.deliver();
}

}  // namespace

Operation fused_moe_forward_operation() {
  using enum Port::Role;
  Operation op{
      .name = "fused_moe_forward",
      .ports = {{"x"},
                {"w_gate_up"},
                {"w_down"},
                {"topk_weights"},
                {"topk_ids"},
                {"bias_gate_up", Input, true},
                {"bias_down", Input, true},
                {"residual", Input, true},
                {"out", Output},
                {"preactivation", Output}},
      .options = expert_training_options(),
      .check = check_training_forward,
      .candidates = training_candidates,
      .plan = plan_training_forward,
      .flops = [](const Call& call) { return flops_of_layer(trained_layer_of(call)); },
      .families = {&moe_rows_family(), &moe_training_rows_family()},
      .samples = {"x=bf16[64,256] w_gate_up=bf16[4,256,256] w_down=bf16[4,256,128] "
                  "topk_weights=f32[64,2] topk_ids=i32[64,2]"},
  };
  op.options.push_back({"out_dtype", OptionKind::Type});
  return op;
}

Operation fused_moe_operation() {
  Operation op{
      .name = "fused_moe",
      .ports = {{.name = "x", .in_place = true},
                {"w_gate_up"},
                {"w_down"},
                {"topk_weights"},
                {"topk_ids"}},
      .options = expert_options(),
      .check = check_expert_layer,
      .candidates = layer_candidates,
      .plan = plan_layer,
      .flops = [](const Call& call) { return flops_of_layer(expert_layer_of(call)); },
      .families = {&moe_rows_family(), &moe_combine_family(), &moe_wave_sort_family(),
                   &moe_few_tokens_family()},
      .samples = {"x=bf16[1,2048] w_gate_up=bf16[32,1536,2048] w_down=bf16[32,2048,768] "
                  "topk_weights=f32[1,4] topk_ids=i32[1,4] batch_invariant=true",
                  "x=bf16[1,2048] w_gate_up=bf16[16,1536,2048] w_down=bf16[16,2048,768] "
                  "topk_weights=f32[1,4] topk_ids=i32[1,4]",
                  "x=bf16[4096,4096] w_gate_up=bf16[8,14336,4096] w_down=bf16[8,4096,7168] "
                  "topk_weights=f32[4096,2] topk_ids=i32[4096,2]",
                  "x=f16[64,2048] w_gate_up=f16[16,1536,2048] w_down=f16[16,2048,768] "
                  "topk_weights=f32[64,4] topk_ids=i32[64,4]",
                  "x=bf16[64,4096] w_gate_up=fp8e4m3[8,14336,4096] w_down=fp8e4m3[8,4096,7168] "
                  "topk_weights=f32[64,2] topk_ids=i32[64,2] "
                  "scale_gate_up=f32[8,112,32] scale_down=f32[8,32,56]"},
  };
  std::ranges::move(expert_ports(), std::back_inserter(op.ports));
  op.ports.push_back({"out", Port::Role::Output});
  return op;
}

}  // namespace rocke
