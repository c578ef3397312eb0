/* The whole C ABI, as rocke::rocke has it: the core, the runtime, and the compiler. */
#ifndef ROCKE_ROCKE_H
#define ROCKE_ROCKE_H

#include "core.h"
#include "runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An HSACO, or PTX text for sm_90a. No GPU is needed. */
rocke_status rocke_kernel_compile(const rocke_kernel* kernel, const char* arch,
                                  rocke_bytes** binary);

/* A library op, such as "gemm". It compiles each kernel when a problem first needs it. */
rocke_status rocke_op_find(const char* name, rocke_op** op);

/* The recipe's kernel at these parameters, with its launch plan. It compiles likewise. */
rocke_status rocke_op_from_recipe(const rocke_recipe* recipe, const rocke_parameter* parameters,
                                  size_t count, rocke_op** op);

#ifdef __cplusplus
}
#endif
#endif
