// The elements of tensors as numbers, for kernels that take every type.
#pragma once

#include "ir/builder.h"

namespace rocke {

inline bool is_unsigned(DType type) {
  return (type >= DType::U8 && type <= DType::U64) || type == DType::U4;
}
// Such an element has a byte of its own, and is in the low bits.
inline bool is_sub_byte(DType type) { return type != DType::I1 && bits(type) < 8; }

// What a tensor holds, as a signed integer or a float that the IR has. It is exact. There is none
// for uint64, E8M0 or packed pairs.
ir::Value unpacked(ir::Value x, DType from);

// As the maximum and minimum of NumPy, where NaN wins.
ir::Value larger(ir::Value a, ir::Value b);
ir::Value smaller(ir::Value a, ir::Value b);

}  // namespace rocke
