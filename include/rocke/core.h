/* Building kernels and lowering them to LLVM IR. In rocke::core and rocke::rocke.
 *
 * Where `arch` is NULL, the target is the one that the kernel or recipe was made for, else gfx950.
 */
#ifndef ROCKE_CORE_H
#define ROCKE_CORE_H

#include "base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using, readability-identifier-naming) */

/* The library's targets, kernel families and ops, by index. NULL past the last. */
const char* rocke_target_name(size_t index);
const char* rocke_family_name(size_t index);
const char* rocke_op_name(size_t index);

/* ---- Kernels --------------------------------------------------------------------------------- */

typedef struct rocke_kernel rocke_kernel;

/* `spec` is text such as "dtype=f16 tile=128x128x32". */
rocke_status rocke_kernel_from_spec(const char* family, const char* spec, const char* arch,
                                    rocke_kernel** kernel);
/* Reads the IR's text form, or a finished kernel in CBOR or JSON. */
rocke_status rocke_kernel_read(const void* data, size_t size, rocke_kernel** kernel);
/* Its name in a binary. The string lasts as long as the kernel. */
const char* rocke_kernel_symbol(const rocke_kernel* kernel);
/* The IR's text form. */
rocke_status rocke_kernel_print(const rocke_kernel* kernel, rocke_bytes** text);
/* A finished kernel, in CBOR. */
rocke_status rocke_kernel_save(const rocke_kernel* kernel, rocke_bytes** file);
/* `flavor` is "llvm20", "llvm22" or "llvm23". NULL is ROCKE_LLVM_FLAVOR, else "llvm22". */
rocke_status rocke_kernel_lower(const rocke_kernel* kernel, const char* arch, const char* flavor,
                                rocke_bytes** llvm_ir);
void rocke_kernel_free(rocke_kernel* kernel);

/* ---- Recipes --------------------------------------------------------------------------------- */

typedef struct rocke_recipe rocke_recipe;

/* A string if `text` is not NULL, else an integer. */
typedef struct rocke_parameter {
  const char* name;
  const char* text;
  int64_t integer;
} rocke_parameter;

/* CBOR or JSON. A finished kernel reads as a recipe with no parameters and no launch plan. */
rocke_status rocke_recipe_read(const void* data, size_t size, rocke_recipe** recipe);
rocke_status rocke_recipe_read_file(const char* path, rocke_recipe** recipe);
rocke_status rocke_recipe_from_bundle(const rocke_bundle* bundle, const char* key, const char* arch,
                                      rocke_recipe** recipe);
/* Its parameters with their defaults. They last as long as the recipe. */
const rocke_parameter* rocke_recipe_parameters(const rocke_recipe* recipe, size_t* count);
/* Parameters that are left out take their defaults. */
rocke_status rocke_recipe_replay(const rocke_recipe* recipe, const char* arch,
                                 const rocke_parameter* parameters, size_t count,
                                 rocke_kernel** kernel);
void rocke_recipe_free(rocke_recipe* recipe);

/* ---- Building IR -------------------------------------------------------------------------------
 *
 * Ops and types are named as in the IR's text form: "add", "f16x8", "ptr<f32,global>". Each op is
 * checked as it is written, and one that is refused leaves the builder as it was. */

typedef struct rocke_builder rocke_builder;
/* A value of one builder. 0 is none. */
typedef uint64_t rocke_value;

/* With no `arch` the kernel is portable. `block_size` is its most threads, or 0 for any number. */
rocke_status rocke_builder_create(const char* name, const char* arch, int block_size,
                                  rocke_builder** builder);
rocke_status rocke_builder_parameter(rocke_builder* builder, const char* name, const char* type,
                                     rocke_value* value);
rocke_status rocke_builder_integer(rocke_builder* builder, int64_t number, const char* type,
                                   rocke_value* value);
rocke_status rocke_builder_real(rocke_builder* builder, double number, const char* type,
                                rocke_value* value);
/* A pointer to `count` new elements of LDS. */
rocke_status rocke_builder_lds(rocke_builder* builder, const char* element, int64_t count,
                               rocke_value* value);
/* `type` is the result's, and may be NULL where the operands decide it. So may `result`. */
rocke_status rocke_builder_op(rocke_builder* builder, const char* op, const rocke_value* operands,
                              size_t operand_count, const int64_t* attributes,
                              size_t attribute_count, const char* type, rocke_value* result);

/* Control flow: begin, then open and close each region, then end.
 *
 *   op      operands                     regions, as (arguments) -> (yields)
 *   for     lower, upper, step, carried  (index, carried) -> (carried)
 *   while   carried                      (carried) -> (condition), (carried) -> (carried)
 *   if      condition                    () -> (results), () -> (results)
 *
 * `count` must be the number of arguments or results. */
rocke_status rocke_builder_begin(rocke_builder* builder, const char* op,
                                 const rocke_value* operands, size_t count);
rocke_status rocke_builder_open(rocke_builder* builder, rocke_value* arguments, size_t count);
rocke_status rocke_builder_close(rocke_builder* builder, const rocke_value* yields, size_t count);
rocke_status rocke_builder_end(rocke_builder* builder, rocke_value* results, size_t count);

/* The verified kernel so far. */
rocke_status rocke_builder_finish(const rocke_builder* builder, rocke_kernel** kernel);
void rocke_builder_free(rocke_builder* builder);

/* NOLINTEND(modernize-use-using, readability-identifier-naming) */

#ifdef __cplusplus
}
#endif
#endif
