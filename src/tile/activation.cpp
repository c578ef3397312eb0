#include "tile/activation.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "ir/arithmetic.h"
#include "ir/math.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke::tile {
namespace {

using ir::Opcode;
using ir::Value;
using std::numbers::log2e;

// In the order of Activation.
constexpr auto kNames =
    std::to_array<std::string_view>({"none", "relu", "gelu", "gelu_tanh", "silu", "relu2"});

// x / (1 + 2^power)
Value gated(Value x, Value power, Underflow underflow) {
  if (underflow == Underflow::Gradual) return ir::logistic(x, power);
  return x * each(Opcode::Rcp, each(Opcode::Exp2, power) + 1.0);
}

// The normal distribution's tail is 2 to a polynomial of |x|, a minimax fit that falls for ever.
// It takes half the instructions of ir::normal_tail, and min(|x|, 1) times its error is under 3e-7.
Value gelu(Value x) {
  const Value size = ir::magnitude(x);
  Value power = fma(size, -0.000515233918, 0.00736566772);
  for (const double coefficient : {-0.052496273, -0.459305241, -1.1510798, -1.0})
    power = fma(power, size, coefficient);
  const Value tail = each(Opcode::Exp2, power);
  return x * select(x < 0.0, tail, 1.0 - tail);
}

// (1 + tanh u) / 2 is 1 / (1 + e^(-2u)).
Value gelu_tanh(Value x, Underflow underflow) {
  const double slope = -2 * log2e * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return gated(x, x * fma(x * x, slope * 0.044715, slope), underflow);
}

}  // namespace

std::string_view name(Activation activation) { return kNames.at(static_cast<size_t>(activation)); }

Activation parse_activation(std::string_view spelling) {
  const auto* found = std::ranges::find(kNames, normalized(spelling));
  if (found == kNames.end())
    fail("unknown activation {}. The activations are {}.", in_quotes(spelling), join(kNames));
  return static_cast<Activation>(found - kNames.begin());
}

Value activate(Activation activation, Value x, Underflow underflow) {
  switch (activation) {
    case Activation::Relu: return select(x < 0.0, 0.0, x);
    case Activation::Gelu: return gelu(x);
    case Activation::GeluTanh: return gelu_tanh(x, underflow);
    case Activation::Silu: return gated(x, x * -log2e, underflow);
    case Activation::Relu2: return select(x < 0.0, 0.0, x * x);
    case Activation::None: break;
  }
  return x;
}

Value activate_gated(Activation activation, const GateClamp& clamp, Value gate, Value value) {
  if (const double limit = clamp.limit; limit > 0) {
    gate = select(gate > limit, limit, gate);
    value = select(value > limit, limit, select(value < -limit, -limit, value));
  }
  if (clamp.shift != 0) value = value + double{clamp.shift};
  return (activation == Activation::Silu
              ? gated(gate, gate * (-log2e * clamp.slope), Underflow::Flush)
              : activate(activation, gate)) *
         value;
}

}  // namespace rocke::tile
