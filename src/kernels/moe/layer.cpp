#include "kernels/moe/layer.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/alignment.h"
#include "kernels/common/views.h"
#include "kernels/gemm/nested.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

using tile::Activation;

constexpr int kRowsOfBlock = 128;

// The names of one matrix's tensors in a call.
struct WeightPorts {
  WeightPorts(bool shared, int product) {
    const std::string start = shared ? "shared_" : "", end = product == 0 ? "gate_up" : "down";
    weights = (shared ? start : "w_") + end;
    scale = start + "scale_" + end;
    zero = start + "zero_" + end;
    bias = start + "bias_" + end;
    columns = start + "columns_" + end;
  }

  std::string weights, scale, zero, bias, columns;
};

void read_activation(const Call& call, ExpertLayer& layer) {
  const std::string text = normalized(call.get<std::string>("activation", "swiglu"));
  const bool clamped = text == "swiglu_clamped";
  layer.gated = clamped || text == "swiglu" || text == "geglu" || text == "geglu_tanh";
  try {
    layer.activation = !layer.gated              ? tile::parse_activation(text)
                       : text.starts_with("swi") ? Activation::Silu
                       : text == "geglu"         ? Activation::Gelu
                                                 : Activation::GeluTanh;
  } catch (const ValueError& error) {
    fail("{} The gated ones are swiglu, swiglu_clamped, geglu and geglu_tanh.", error.what());
  }
  layer.interleaved = call.get<bool>("interleaved");
  if (!layer.gated && (layer.interleaved || call.has("gate_limit")))
    fail("interleaved and gate_limit are for a gated activation, not for {}.", text);
  if (!clamped && call.has("gate_alpha")) fail("gate_alpha is for swiglu_clamped, not {}.", text);
  const auto limit = static_cast<float>(call.get("gate_limit", clamped ? 7 : HUGE_VAL));
  const auto slope = static_cast<float>(call.get("gate_alpha", clamped ? 1.702 : 1));
  if (!(limit > 0)) fail("gate_limit is {}, but must be positive.", limit);
  if (!std::isfinite(slope)) fail("gate_alpha is {}, but must be finite.", slope);
  layer.clamp = {std::isinf(limit) ? 0 : limit, slope, clamped ? 1.0F : 0.0F};
}

// A weight with no format of its own has that of the one before it, if both hold one type.
GemmMatrix expert_format(const Call& call, const std::string& port) {
  if (port == "w_gate_up") return weight_format(call, port, "w");
  const std::string prefix = port == "w_down" ? "down" : port;
  const std::string before = port == "shared_down" ? "w_down" : "w_gate_up";
  const bool own = call.has(prefix + "_format") || call.has(prefix + "_nested");
  return own || call[port].dtype != call[before].dtype ? weight_format(call, port, prefix)
                                                       : expert_format(call, before);
}

// A power of two if one gives so many groups, and else an equal share.
int64_t group_along_k(int64_t k, int64_t count) {
  for (int64_t size = kBlockGrain; size < k; size *= 2)
    if (ceil_div(k, size) == count) return size;
  return count > 0 && k % count == 0 ? k / count : 0;
}

// `lead` is the shape before the matrix's own axes, as the caller gives it.
ExpertBlocks read_blocks(const Call& call, const std::string& port, const ExpertWeights& of,
                         const Extents& lead) {
  const TensorArg& given = call[port];
  const int64_t rows = of.rows(), k = of.k();
  const auto refuse = [&] {
    fail(
        "{} has shape {}, but must be [{}rows, groups] for weights of {}x{}. Its rows are 1, {} or "
        "one for each 128. Its groups are 1, or cut a row into {}.",
        port, shape_text(given.shape), lead.empty() ? "" : format("{}, ", lead[0]), rows, k, rows,
        call.has("group_size") ? "runs of group_size" : "equal multiples of 16");
  };
  if (given.rank() != std::ssize(lead) + 2 || (!lead.empty() && given.size(0) != lead[0])) refuse();
  const TensorArg table = lead.empty() ? with_axis(given, 0) : given;
  const int64_t down = table.size(1), across = table.size(2);
  if (down != 1 && down != rows && down != ceil_div<int64_t>(rows, kRowsOfBlock)) refuse();
  const int64_t group = call.get("group_size", group_along_k(k, across));
  const bool whole = across == 1 || (k == 0 && across == 0);
  if (!whole && (group == 0 || group % kBlockGrain != 0 || ceil_div(k, group) != across)) refuse();
  return {table,
          {down == 1      ? 0
           : down == rows ? 1
                          : kRowsOfBlock,
           whole ? 0 : static_cast<int>(group)}};
}

ExpertWeights read_weights(const Call& call, bool shared, int product) {
  const WeightPorts ports(shared, product);
  const TensorArg& given = call[ports.weights];
  ExpertWeights own{shared ? with_axis(given, 0) : given, expert_format(call, ports.weights)};
  own.matrix.memory = form_of(own.stored, 1, 2);
  const DType type = own.matrix.dtype, x = call["x"].dtype;
  if (type != x && !is_narrow(type))
    fail<TypeError>("{} holds {}, but must hold {} as x does, or a type of 8 bits or fewer.",
                    ports.weights, numpy_name(type), numpy_name(x));
  const bool nested = own.matrix.nested != Nested::None;
  if (nested && (call.has(ports.scale) || call.has(ports.zero)))
    fail("{} is in {}, which holds its own scales.", ports.weights, name(own.matrix.nested));
  if (!nested && call.has(ports.scale) != is_narrow(type))
    fail(is_narrow(type) ? "{0} holds {1}, so it needs {2}."
                         : "{2} is for weights of 8 bits or fewer, but {0} holds {1}.",
         ports.weights, numpy_name(type), ports.scale);
  const Extents lead(given.shape.begin(), given.shape.end() - 2);
  if (call.has(ports.scale)) {
    own.scale = read_blocks(call, ports.scale, own, lead);
    const DType held = own.scale->table.dtype;
    if (!is_half(held) && !is_fp8(held) && held != DType::F32 && held != DType::E8M0)
      fail<TypeError>(
          "{} must hold floats of 8 to 32 bits, not {}. View E8M0 bytes as float8_e8m0fnu.",
          ports.scale, numpy_name(held));
  }
  if (call.has(ports.zero)) {
    if (!is_integer(type))
      fail<TypeError>("{} is for weights of integers, not of {}.", ports.zero, numpy_name(type));
    require_shape(call, ports.zero, call[ports.scale].shape);
    require_type(ports.zero, call[ports.zero].dtype,
                 is_int4(type) ? std::vector{DType::U8, DType::I8, DType::U4, DType::I4}
                               : std::vector{type});
    own.zero = read_blocks(call, ports.zero, own, lead);
  }
  const auto vector = [&](const std::string& port, int64_t length) {
    require_shape(call, port, shared ? Extents{length} : Extents{lead[0], length});
    return shared ? with_axis(call[port], 0) : call[port];
  };
  if (call.has(ports.bias))
    require_float(ports.bias, own.bias.emplace(vector(ports.bias, own.rows())).dtype);
  if (call.has(ports.columns))
    require_index(ports.columns, own.columns.emplace(vector(ports.columns, own.k())).dtype);
  return own;
}

bool is_microscaled(const ExpertWeights& weights) {
  return weights.scale && weights.scale->table.dtype == DType::E8M0 &&
         (weights.scale->block[1] == kMicroBlock || weights.k() <= kMicroBlock);
}

// Shared experts whose weights do not allow it stay in 16 bits.
std::optional<RowQuantizing> read_quantizing(const Call& call, const Experts& of, bool shared) {
  const auto& [first, second] = of.products;
  const DType type = first.matrix.dtype;
  const bool alike = second.matrix.dtype == type && !first.zero && !second.zero && !first.columns &&
                     !second.columns;
  const bool micro = is_microscaled(first) && is_microscaled(second) && is_float(type);
  const bool able = alike && (micro || is_quantized(type));
  const bool asked = call.get("quantize", call.has("quantize_dtype"));
  if (call.has("quantize_dtype") && !asked) fail("quantize_dtype does not go with quantize=False.");
  if (asked && !able && !shared)
    fail(
        "quantize is for weights that are both of one 8-bit type, or both microscaled, with "
        "neither zero points nor columns.");
  if (!able || !(asked || call.get("quantize", is_fp8(type)))) return std::nullopt;
  RowQuantizing rows{call.get("quantize_dtype", type), micro};
  if (shared && !micro && !is_quantized(rows.dtype)) rows.dtype = type;
  if (rows.dtype == DType::FP4E2M1X2) rows.dtype = DType::FP4E2M1;
  if (micro)
    require_type("quantize_dtype", rows.dtype, {DType::FP8E4M3, DType::BF8E5M2, DType::FP4E2M1});
  else if (!are_akin(rows.dtype, type))
    fail<TypeError>("quantize_dtype is {}, but the weights hold {}.", numpy_name(rows.dtype),
                    numpy_name(type));
  if (rows.dtype == DType::FP4E2M1 && (first.k() % 2 != 0 || second.k() % 2 != 0))
    fail("4-bit floats go two to a byte, but rows have {} and {} elements.", first.k(), second.k());
  return rows;
}

Experts read_experts(const Call& call, const ExpertLayer& layer, bool shared) {
  const WeightPorts first(shared, 0), second(shared, 1);
  const std::string lead = shared ? "" : "experts, ";
  const TensorArg& down =
      require_rank(call, second.weights, shared ? 2 : 3, format("[{}hidden, inner]", lead));
  if ((!shared && down.size(0) == 0) || down.size(-2) != layer.hidden())
    fail("{} has shape {}, but must be [{}{}, inner]{}.", second.weights, shape_text(down.shape),
         lead, layer.hidden(), shared ? "" : " with at least one expert");
  const int64_t inner = depth_of(expert_format(call, second.weights), down.size(-1));
  if (inner < 0)
    fail("a row of {} has {} bytes, which are no whole blocks.", second.weights, down.size(-1));
  const GemmMatrix matrix = expert_format(call, first.weights);
  Extents shape = down.shape;
  shape.end()[-2] = inner * (layer.gated ? 2 : 1);
  shape.back() = matrix.nested == Nested::None ? layer.hidden() / matrix.per_unit()
                                               : nested_row_bytes(matrix.nested, layer.hidden());
  if (depth_of(matrix, shape.back()) != layer.hidden())
    fail("the packed rows of {} cannot have {} elements, as those of x do.", first.weights,
         layer.hidden());
  require_shape(call, first.weights, shape);
  Experts experts{{read_weights(call, shared, 0), read_weights(call, shared, 1)}};
  experts.quantizing = read_quantizing(call, experts, shared);
  return experts;
}

// All but the output.
ExpertLayer read_layer(const Call& call) {
  ExpertLayer layer{.x = require_rank(call, "x", 2, "[tokens, hidden]"),
                    .ids = require_rank(call, "topk_ids", 2, "[tokens, k]"),
                    .weights = call["topk_weights"],
                    .batch_invariant = is_batch_invariant(call)};
  require_type("x", layer.x.dtype, {DType::F16, DType::BF16});
  require_index("topk_ids", layer.ids.dtype);
  require_shape(call, "topk_ids", {layer.tokens(), layer.k()});
  require_shape(call, "topk_weights", layer.ids.shape);
  require_float("topk_weights", layer.weights.dtype);
  read_activation(call, layer);
  if (call.has("group_size"))
    check_range("group_size", call.get<int64_t>("group_size"), kBlockGrain, tile::kMaxExtent);
  layer.routed = read_experts(call, layer, false);
  const auto& [first, second] = layer.routed.products;
  if (call.has("group_size") && !first.scale && !second.scale)
    fail("group_size is that of the weights' scales, and there are none.");

  const bool shares = call.has("shared_gate_up") && call.has("shared_down");
  for (const Port& port : call.operation().ports)
    if (!shares && port.name.starts_with("shared_") && call.has(port.name))
      fail("{} is given, but a shared expert needs both shared_gate_up and shared_down.",
           port.name);
  if (shares) layer.shared = read_experts(call, layer, true);
  if (const TensorArg* logits = call.find("shared_logits")) {
    const bool column = logits->shape == Extents{layer.tokens(), 1};
    if (!column) require_shape(call, "shared_logits", {layer.tokens()});
    require_float("shared_logits", logits->dtype);
    layer.shared_logits = column ? without_axis(*logits, 1) : *logits;
  }
  if (const TensorArg* residual = call.find("residual")) {
    require_shape(call, "residual", layer.x.shape);
    require_float("residual", residual->dtype);
    layer.residual = *residual;
  }
  return layer;
}

}  // namespace

std::vector<Port> expert_ports() {
  std::vector<Port> ports;
  const auto add = [&](const std::string& name) {
    ports.push_back({.name = name, .optional = true});
  };
  for (const bool shared : {false, true}) {
    const WeightPorts first(shared, 0), down(shared, 1);
    for (const auto name : {&WeightPorts::weights, &WeightPorts::scale, &WeightPorts::zero,
                            &WeightPorts::bias, &WeightPorts::columns})
      for (const WeightPorts* own : {&first, &down})
        if (shared || name != &WeightPorts::weights) add(own->*name);
  }
  add("shared_logits");
  ports.push_back({.name = "residual", .optional = true, .in_place = true});
  return ports;
}

std::vector<OptionInfo> expert_options() {
  using enum OptionKind;
  return {{"quantize", Flag},
          {"out_dtype", Type},
          {"activation", Text},
          {"interleaved", Flag},
          {"gate_alpha", Real},
          {"gate_limit", Real},
          {"w_format", Type},
          {"w_nested", Text},
          {"down_format", Type},
          {"down_nested", Text},
          {"quantize_dtype", Type},
          {"group_size", Integer},
          {"shared_gate_up_format", Type},
          {"shared_gate_up_nested", Text},
          {"shared_down_format", Type},
          {"shared_down_nested", Text},
          kBatchInvariant};
}

void check_expert_layer(Call& call) {
  const TensorArg x = read_layer(call).x;
  require_float("the result", call.output("out", result_type(call, x.dtype), x.shape).dtype);
}

ExpertLayer expert_layer_of(const Call& call) {
  ExpertLayer layer = read_layer(call);
  layer.out = call["out"];
  return layer;
}

std::vector<OptionInfo> expert_training_options() {
  using enum OptionKind;
  return {{"activation", Text},
          {"interleaved", Flag},
          {"gate_alpha", Real},
          {"gate_limit", Real},
          kBatchInvariant};
}

ExpertLayer trained_layer_of(const Call& call) {
  Call layer(operation("fused_moe"));
  const std::vector<Port>& ports = layer.operation().ports;
  for (const Port& port : call.operation().ports)
    if (port.role == Port::Role::Input && call.has(port.name) &&
        std::ranges::count(ports, port.name, &Port::name) > 0)
      layer.set(port.name, call[port.name]);
  for (const OptionInfo& option : expert_training_options())
    layer.options[layer.option_index(option.name)] = call.options[call.option_index(option.name)];
  require_type("x", call["x"].dtype, {DType::F16, DType::BF16});
  for (const char* port : {"w_gate_up", "w_down"})
    require_type(port, call[port].dtype, {call["x"].dtype});
  return read_layer(layer);
}

}  // namespace rocke
