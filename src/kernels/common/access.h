// What kernels that address memory themselves share: guarded accesses, elements of every type, and
// grids of any size.
#pragma once

#include "ir/builder.h"
#include "kernels/common/alignment.h"
#include "kernels/signature.h"

namespace rocke {

// `pointer` moved by a signed number of its elements.
ir::Value offset_by(ir::Value pointer, ir::Value elements);
inline ir::Value wide(ir::Value index) { return ir::convert(index, DType::I64); }

// `count` elements, a power of two, aligned to their size or to 16 bytes. Zeros if not `inside`.
ir::Value read_if(ir::Value inside, ir::Value pointer, int count = 1);
void write_if(ir::Value inside, ir::Value pointer, ir::Value values);

// A grid for that many workgroups, which may have a few more, and a workgroup's index in it.
Dim3 linear_grid(int64_t workgroups);
ir::Value linear_workgroup(ir::Builder& b);

// The elements of tensors as numbers, for kernels that take every type.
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
