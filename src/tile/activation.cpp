#include "tile/activation.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "ir/arithmetic.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::tile {
namespace {

using ir::Opcode;
using ir::Value;
using std::numbers::log2e;

// In the order of Activation.
constexpr auto kNames = std::to_array<std::string_view>({"none", "relu", "gelu", "gelu_tanh", "silu"});

Value each(Opcode op, Value x) {
  std::vector<Value> results;
  for (int i = 0; i < x.type().count; ++i) results.push_back(x.builder->op(op, {ir::slice(x, i)}));
  return ir::pack(results);
}

// x / (1 + 2^power)
Value gated(Value x, Value power) { return x * each(Opcode::Rcp, each(Opcode::Exp2, power) + 1.0); }

// The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, good to 7.5e-8.
Value gelu(Value x) {
  const Value t = each(Opcode::Rcp, fma(x.builder->op(Opcode::Fabs, {x}), 0.2316419, 1.0));
  Value series = fma(t, 1.330274429, -1.821255978);
  for (const double coefficient : {1.781477937, -0.356563782, 0.319381530})
    series = fma(series, t, coefficient);
  const double scale = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
  const Value tail = each(Opcode::Exp2, x * x * (-0.5 * log2e)) * (series * t * scale);
  return x * select(x < 0.0, tail, 1.0 - tail);
}

// (1 + tanh u) / 2 is 1 / (1 + e^(-2u)).
Value gelu_tanh(Value x) {
  const double slope = -2 * log2e * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return gated(x, x * fma(x * x, slope * 0.044715, slope));
}

}  // namespace

std::string_view name(Activation activation) { return kNames.at(static_cast<size_t>(activation)); }

Activation parse_activation(std::string_view spelling) {
  const auto* found = std::ranges::find(kNames, normalized(spelling));
  if (found == kNames.end())
    fail("unknown activation {}. The activations are {}.", in_quotes(spelling), join(kNames));
  return static_cast<Activation>(found - kNames.begin());
}

Value activate(Activation activation, Value x) {
  switch (activation) {
    case Activation::Relu: return select(x < 0.0, 0.0, x);
    case Activation::Gelu: return gelu(x);
    case Activation::GeluTanh: return gelu_tanh(x);
    case Activation::Silu: return gated(x, x * -log2e);
    case Activation::None: break;
  }
  return x;
}

}  // namespace rocke::tile
