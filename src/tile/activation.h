// Activation functions on f32 values or vectors.
#pragma once

#include <compare>
#include <string_view>

#include "ir/builder.h"

namespace rocke::tile {

enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu, Relu2 };

std::string_view name(Activation activation);
Activation parse_activation(std::string_view spelling);

// SiLU and tanh GELU are x times a sigmoid. Below 1e-38 that is either zero, as PyTorch's soon is,
// or kept at the cost of four instructions.
enum class Underflow : uint8_t { Flush, Gradual };

// NaN stays NaN. The error is below 1e-6 times max(|x|, 1).
ir::Value activate(Activation activation, ir::Value x, Underflow underflow = Underflow::Flush);

// What some models do around a gate. gpt-oss has a limit of 7, a slope of 1.702 and a shift of 1.
struct GateClamp {
  float limit = 0;  // the gate is at most this, and the value within ±this; 0 is no limit
  float slope = 1;  // SiLU becomes x sigmoid(slope x)
  float shift = 0;  // is added to the value, after the limit

  auto operator<=>(const GateClamp&) const = default;
};

// activate(gate) * value, with the clamp. NaN stays NaN.
ir::Value activate_gated(Activation activation, const GateClamp& clamp, ir::Value gate,
                         ir::Value value);

// An activation's result, and the gradients of its arguments. What is not used costs nothing.
struct ActivationGradients {
  ir::Value result;
  ir::Value dx;      // of a gate, that of the half which is activated
  ir::Value dvalue;  // only of a gate
};

// `dout` is the gradient of the result. The derivative is within 3e-6 for every finite x.
ActivationGradients activate_backward(Activation activation, ir::Value x, ir::Value dout);
// As in PyTorch's clamp, an argument that equals its limit still has a gradient.
ActivationGradients activate_gated_backward(Activation activation, const GateClamp& clamp,
                                            ir::Value gate, ir::Value value, ir::Value dout);

}  // namespace rocke::tile
