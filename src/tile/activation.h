// Activation functions on f32 values or vectors.
#pragma once

#include <string_view>

#include "ir/builder.h"

namespace rocke::tile {

enum class Activation : uint8_t { None, Relu, Gelu, GeluTanh, Silu };

std::string_view name(Activation activation);
Activation parse_activation(std::string_view spelling);

// SiLU and tanh GELU are x times a sigmoid. Below 1e-38 that is either zero, as PyTorch's soon is,
// or kept at the cost of four instructions.
enum class Underflow : uint8_t { Flush, Gradual };

// NaN stays NaN. The error is below 1e-6 times max(|x|, 1).
ir::Value activate(Activation activation, ir::Value x, Underflow underflow = Underflow::Flush);

}  // namespace rocke::tile
