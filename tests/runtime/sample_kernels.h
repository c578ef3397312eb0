// Small kernels for the runtime's tests.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "target/target.h"
#include "toolchain/compile.h"

namespace rocke::testing {

// fill(out, value) stores `value` at out[thread]. share(out) has 1 KiB of LDS and hidden arguments.
inline std::vector<uint8_t> sample_code_object(std::string_view arch) {
  return compile_llvm(R"(
@table = addrspace(1) global [4 x i32] [i32 1, i32 2, i32 3, i32 4]
@where = addrspace(1) global ptr addrspace(1) @table
@lds = internal addrspace(3) global [256 x i32] poison

define amdgpu_kernel void @fill(ptr addrspace(1) %out, i32 %value) #0 {
  %thread = call i32 @llvm.amdgcn.workitem.id.x()
  %at = getelementptr i32, ptr addrspace(1) %out, i32 %thread
  store i32 %value, ptr addrspace(1) %at
  ret void
}

define amdgpu_kernel void @share(ptr addrspace(1) %out) {
  %hidden = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
  %groups = load i32, ptr addrspace(4) %hidden
  %at = getelementptr i32, ptr addrspace(3) @lds, i32 %groups
  store volatile i32 %groups, ptr addrspace(3) %at
  store i32 %groups, ptr addrspace(1) %out
  ret void
}

attributes #0 = { "amdgpu-flat-work-group-size"="1,256" }
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}
)",
                      target(arch));
}

}  // namespace rocke::testing
