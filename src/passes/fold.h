// Integer ops on constants.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/op_table.h"

namespace rocke {

// `a` and `b` are `width`-bit integers, sign-extended; the caller wraps the result to its type.
// Nothing if the op is not integer arithmetic, or is undefined for these operands.
std::optional<int64_t> fold_integers(ir::Opcode code, int64_t a, int64_t b, int width);

}  // namespace rocke
