// The arithmetic of matrix instructions, apart from where operands sit in registers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "emulator/numbers.h"

namespace rocke::emu {

// Operands are unpacked to arrays of [item][64 lanes]. In each, the columns of a row of B or D are
// consecutive lanes, so a product is described by offsets:
//   D[i][j] at d_row[i] + j  +=  sum over k of  A at a_row[i] + a_k[k]  *  B at b_k[k] + j
struct MatrixBlock {
  int columns = 0;
  std::vector<uint16_t> a_row, d_row, a_k, b_k;
};

// For products that are exact in float. They are summed in the order of k, and then added to D.
void multiply_narrow(const MatrixBlock& block, const float* a, const float* b, float* d);

// 64 lanes of one register, as two items.
void unpack_f16(const uint32_t* reg, float* items);

// What gfx942's matrix unit gives for c + a·b, bit for bit. `a` and `b` are one group of products,
// and the formats are those that they came from.
float exact_dot(std::span<const float> a, const FloatFormat& a_format, std::span<const float> b,
                const FloatFormat& b_format, float c);

}  // namespace rocke::emu
