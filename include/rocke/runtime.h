/* Devices, launches, and ops served from a bundle. In rocke::runtime and rocke::rocke.
 *
 * A `stream` is the caller's hipStream_t or CUstream, or NULL for the default one. No function
 * changes the thread's current device. */
#ifndef ROCKE_RUNTIME_H
#define ROCKE_RUNTIME_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */

/* ---- Devices and memory ---------------------------------------------------------------------- */

typedef struct rocke_device rocke_device;

/* "hip:0", "cuda:0" or, in rocke::rocke alone, "emu:gfx942". NULL is ROCKE_DEVICE, else the first
 * GPU, else in rocke::rocke "emu:gfx950". */
rocke_status rocke_device_open(const char* name, rocke_device** device);
const char* rocke_device_name(const rocke_device* device);
const char* rocke_device_arch(const rocke_device* device);
rocke_status rocke_device_synchronize(const rocke_device* device, void* stream);
void rocke_device_free(rocke_device* device);

/* For a program with no allocator of its own. Pointers from hipMalloc or cudaMalloc do as well. */
typedef struct rocke_memory rocke_memory;
rocke_status rocke_memory_allocate(const rocke_device* device, size_t size, rocke_memory** memory);
void* rocke_memory_address(const rocke_memory* memory);
/* Copies start after the stream's earlier work, and are complete on return. */
rocke_status rocke_memory_write(rocke_memory* memory, size_t offset, const void* from, size_t size,
                                void* stream);
rocke_status rocke_memory_read(const rocke_memory* memory, size_t offset, void* to, size_t size,
                               void* stream);
void rocke_memory_free(rocke_memory* memory);

/* ---- One kernel ------------------------------------------------------------------------------ */

typedef struct rocke_function rocke_function;

/* `grid` counts workgroups. A `cluster` of zeros is none. */
typedef struct rocke_geometry {
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t cluster[3];
  uint32_t shared_bytes;
} rocke_geometry;

/* With a `size` of 0, `data` is itself the argument: a device pointer. Otherwise the argument is
 * the `size` bytes that `data` points to. */
typedef struct rocke_argument {
  const void* data;
  size_t size;
} rocke_argument;

/* From an HSACO or PTX of any compiler, which is copied. With no `symbol`, its only kernel. */
rocke_status rocke_function_load(const rocke_device* device, const void* binary, size_t size,
                                 const char* symbol, rocke_function** function);
/* The code that the bundle holds for that key and the device's target. No upgrade changes it. */
rocke_status rocke_function_from_bundle(const rocke_bundle* bundle, const char* key,
                                        const rocke_device* device, rocke_function** function);
/* Checks the geometry and the arguments against the kernel, then enqueues it. */
rocke_status rocke_function_launch(const rocke_function* function, const rocke_geometry* geometry,
                                   const rocke_argument* arguments, size_t count, void* stream);
void rocke_function_free(rocke_function* function);

/* ---- Ops ------------------------------------------------------------------------------------- */

/* An op picks its kernels and launch for each problem, and remembers them. */
typedef struct rocke_op rocke_op;

/* `name` is a library op such as "gemm", or the key of a recipe. It runs only the calls that the
 * bundle serves. Where another release's code is stale, rocke::rocke compiles it again, and in
 * rocke::runtime the call is ROCKE_ERROR_NOT_FOUND until `rocke-bundle upgrade` has been run. */
rocke_status rocke_op_from_bundle(const rocke_bundle* bundle, const char* name, rocke_op** op);
void rocke_op_free(rocke_op* op);

/* DLPack's DLTensor: the type itself if dlpack.h is included first, else one of the same layout. */
#ifdef DLPACK_DLPACK_H_
typedef DLTensor rocke_dltensor;
#else
typedef struct rocke_dltensor {
  void* data;
  struct {
    int32_t device_type, device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code, bits;
    uint16_t lanes;
  } dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
} rocke_dltensor;
#endif

typedef struct rocke_tensor {
  const char* name;
  const rocke_dltensor* tensor;
} rocke_tensor;

/* Runs the op on DLPack tensors, outputs included. `options` is text such as "alpha=2
 * activation=relu", or NULL. With no `device`, it runs where the tensors are. Host tensors are
 * copied to a GPU and back. Any workspace is the library's. */
rocke_status rocke_op_run(const rocke_op* op, const rocke_device* device,
                          const rocke_tensor* tensors, size_t count, const char* options,
                          void* stream);

/* ---- Plans: ops on raw pointers -------------------------------------------------------------- */

typedef struct rocke_plan rocke_plan;

typedef struct rocke_pointer {
  const char* name;
  const void* address;
} rocke_pointer;

/* Picks and loads the kernels for a problem such as "a=f16[64,32] b=f16[32,16]/[1,32] alpha=2".
 * After a shape may come strides, and "+N" for an address N bytes past a multiple of 16. An output
 * that is left out is dense. `config` overrides the choice of kernel, and may be NULL. */
rocke_status rocke_plan_create(const rocke_op* op, const rocke_device* device, const char* problem,
                               const char* config, rocke_plan** plan);
/* The problem with its outputs, and the configuration. Both last as long as the plan. */
const char* rocke_plan_problem(const rocke_plan* plan);
const char* rocke_plan_config(const rocke_plan* plan);
size_t rocke_plan_workspace_size(const rocke_plan* plan);
/* Enqueues the kernels. It neither allocates device memory nor waits, so a graph may capture it.
 * The workspace starts on 16 bytes, may hold anything, and may be NULL if none is needed. */
rocke_status rocke_plan_launch(const rocke_plan* plan, const rocke_pointer* pointers, size_t count,
                               void* workspace, size_t workspace_size, void* stream);
void rocke_plan_free(rocke_plan* plan);

/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
#endif
