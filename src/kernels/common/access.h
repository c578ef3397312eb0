// What kernels that address memory themselves share: guarded accesses, and grids of any size.
#pragma once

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

}  // namespace rocke
