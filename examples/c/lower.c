/* Builds a kernel op by op and prints its LLVM IR. It links rocke::core alone, which has no LLVM.
 *
 *   lower [ARCH] */
#include <rocke/core.h>

#include "check.h"

static rocke_value binary(rocke_builder* builder, const char* op, rocke_value a, rocke_value b) {
  const rocke_value operands[] = {a, b};
  rocke_value result;
  check(rocke_builder_op(builder, op, operands, 2, NULL, 0, NULL, &result));
  return result;
}

int main(int argc, char** argv) {
  /* x[thread] *= factor */
  rocke_builder* builder;
  rocke_value x, factor, thread, four, old;
  const int64_t offset_and_alignment[] = {0, 4};
  check(rocke_builder_create("scale", NULL, 64, &builder));
  check(rocke_builder_parameter(builder, "x", "ptr<f32,global>", &x));
  check(rocke_builder_parameter(builder, "factor", "f32", &factor));
  check(rocke_builder_op(builder, "thread_id_x", NULL, 0, NULL, 0, NULL, &thread));
  check(rocke_builder_integer(builder, 4, "i32", &four));
  const rocke_value place = binary(builder, "advance", x, binary(builder, "mul", thread, four));
  check(rocke_builder_op(builder, "load", &place, 1, offset_and_alignment, 2, "f32", &old));
  const rocke_value stored[] = {place, binary(builder, "fmul", old, factor)};
  check(rocke_builder_op(builder, "store", stored, 2, offset_and_alignment, 2, NULL, NULL));

  rocke_kernel* kernel;
  rocke_bytes* text;
  check(rocke_builder_finish(builder, &kernel));
  check(rocke_kernel_lower(kernel, argc > 1 ? argv[1] : NULL, NULL, &text));
  fputs(rocke_bytes_data(text), stdout);
  rocke_bytes_free(text);
  rocke_kernel_free(kernel);
  rocke_builder_free(builder);
  return 0;
}
