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
Value normal_cdf(Value x) {
  const Value size = ir::magnitude(x);
  Value power = fma(size, -0.000515233918, 0.00736566772);
  for (const double coefficient : {-0.052496273, -0.459305241, -1.1510798, -1.0})
    power = fma(power, size, coefficient);
  const Value tail = each(Opcode::Exp2, power);
  return select(x < 0.0, tail, 1.0 - tail);
}

// (1 + tanh u) / 2 is 1 / (1 + e^(-2u)), where 2u is kLinear (x + kCubic x^3).
constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kCubic = 0.044715;

Value gelu_tanh_power(Value x, Value square) {
  return x * fma(square, -log2e * kLinear * kCubic, -log2e * kLinear);
}

// Of x sigmoid(u), where 2^power is e^-u. `rate` is du/dx, if that is not 1.
ActivationGradients gated_backward(Value x, Value power, Value rate, Value dout) {
  const Value share = each(Opcode::Rcp, each(Opcode::Exp2, power) + 1.0);
  const Value result = x * share, rest = 1.0 - share;
  return {result, dout * fma(result, rate ? rest * rate : rest, share)};
}

Value limited(Value value, double limit) {
  return select(value > limit, limit, select(value < -limit, -limit, value));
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
    case Activation::Gelu: return x * normal_cdf(x);
    case Activation::GeluTanh: return gated(x, gelu_tanh_power(x, x * x), underflow);
    case Activation::Silu: return gated(x, x * -log2e, underflow);
    case Activation::Relu2: return select(x < 0.0, 0.0, x * x);
    case Activation::None: break;
  }
  return x;
}

Value activate_gated(Activation activation, const GateClamp& clamp, Value gate, Value value) {
  if (const double limit = clamp.limit; limit > 0) {
    gate = select(gate > limit, limit, gate);
    value = limited(value, limit);
  }
  if (clamp.shift != 0) value = value + double{clamp.shift};
  return (activation == Activation::Silu
              ? gated(gate, gate * (-log2e * clamp.slope), Underflow::Flush)
              : activate(activation, gate)) *
         value;
}

ActivationGradients activate_backward(Activation activation, Value x, Value dout) {
  switch (activation) {
    case Activation::Relu: return {activate(activation, x), select(x <= 0.0, 0.0, dout)};
    case Activation::Gelu: {
      const Value share = normal_cdf(x), bell = each(Opcode::Exp2, x * x * (-0.5 * log2e));
      return {x * share, dout * fma(x * bell, kLinear / 4, share)};
    }
    case Activation::GeluTanh: {
      // The sigmoid is 0 or 1 long before this, and an infinite rate would make NaN of that.
      const Value square = min(x * x, 1e4);
      return gated_backward(x, gelu_tanh_power(x, square),
                            fma(square, 3 * kLinear * kCubic, kLinear), dout);
    }
    case Activation::Silu: return gated_backward(x, x * -log2e, {}, dout);
    case Activation::Relu2: return {activate(activation, x), select(x <= 0.0, 0.0, dout * x * 2.0)};
    case Activation::None: break;
  }
  return {x, dout};
}

ActivationGradients activate_gated_backward(Activation activation, const GateClamp& clamp,
                                            Value gate, Value value, Value dout) {
  const double limit = clamp.limit, slope = clamp.slope;
  const Value x = limit > 0 ? select(gate > limit, limit, gate) : gate;
  Value factor = limit > 0 ? limited(value, limit) : value;
  if (clamp.shift != 0) factor = factor + double{clamp.shift};
  const ActivationGradients own =
      activation == Activation::Silu && slope != 1
          ? gated_backward(x, x * (-log2e * slope), ir::Term(slope).like(x), dout * factor)
          : activate_backward(activation, x, dout * factor);
  ActivationGradients all{own.result * factor, own.dx, dout * own.result};
  if (limit > 0) {
    all.dx = select(gate > limit, 0.0, all.dx);
    all.dvalue = select(ir::magnitude(value) > limit, 0.0, all.dvalue);
  }
  return all;
}

}  // namespace rocke::tile
