/* Runs a GEMM from an embedded bundle on raw device pointers. It links rocke::runtime alone, so it
 * needs a GPU and has no compiler.
 *
 *   bundled [DEVICE] */
#include <math.h>
#include <rocke/runtime.h>

#include "check.h"
#include "kernels.h" /* written by rocke_add_bundle */

enum { M = 40, N = 48, K = 512 };

/* A small whole number's bfloat16 is the high half of its float. */
static uint16_t bf16(int number) {
  const union {
    float value;
    uint32_t bits;
  } both = {(float)number};
  return (uint16_t)(both.bits >> 16);
}

static int a_at(int i, int k) { return (i + 2 * k) % 7 - 3; }
static int b_at(int k, int j) { return (3 * k + j) % 5 - 2; }

/* Memory from hipMalloc or cudaMalloc would do as well. */
static rocke_memory* on_device(const rocke_device* device, const void* from, size_t size) {
  rocke_memory* memory;
  check(rocke_memory_allocate(device, size, &memory));
  if (from) check(rocke_memory_write(memory, 0, from, size, NULL));
  return memory;
}

int main(int argc, char** argv) {
  static uint16_t a[M][K], b[K][N];
  static float out[M][N];
  for (int k = 0; k < K; ++k) {
    for (int i = 0; i < M; ++i) a[i][k] = bf16(a_at(i, k));
    for (int j = 0; j < N; ++j) b[k][j] = bf16(b_at(k, j));
  }
  for (int i = 0; i < M * N; ++i) out[i / N][i % N] = NAN;

  rocke_bundle* bundle;
  rocke_device* device;
  rocke_op* gemm;
  rocke_plan* plan;
  check(rocke_bundle_open_memory(kernels, kernels_size, &bundle));
  check(rocke_device_open(argc > 1 ? argv[1] : NULL, &device));
  check(rocke_op_from_bundle(bundle, "gemm", &gemm));
  /* The bundle was made for other sizes: a kernel does not have them built in. */
  check(rocke_plan_create(gemm, device, "a=bf16[40,512] b=bf16[512,48] out=f32[40,48] split_k=2",
                          NULL, &plan));

  const size_t workspace_size = rocke_plan_workspace_size(plan);
  rocke_memory* memory[] = {on_device(device, a, sizeof a), on_device(device, b, sizeof b),
                            on_device(device, out, sizeof out),
                            on_device(device, NULL, workspace_size)};
  const rocke_pointer pointers[] = {{"a", rocke_memory_address(memory[0])},
                                    {"b", rocke_memory_address(memory[1])},
                                    {"out", rocke_memory_address(memory[2])}};
  void* stream = NULL; /* or the program's own hipStream_t or CUstream */
  check(rocke_plan_launch(plan, pointers, 3, rocke_memory_address(memory[3]), workspace_size,
                          stream));
  check(rocke_memory_read(memory[2], 0, out, sizeof out, stream));

  int wrong = 0;
  for (int i = 0; i < M; ++i) {
    for (int j = 0; j < N; ++j) {
      int sum = 0;
      for (int k = 0; k < K; ++k) sum += a_at(i, k) * b_at(k, j);
      wrong += out[i][j] != (float)sum;
    }
  }
  printf("%s on %s: %d of %d right\n", rocke_plan_config(plan), rocke_device_name(device),
         M * N - wrong, M * N);

  for (int i = 0; i < 4; ++i) rocke_memory_free(memory[i]);
  rocke_plan_free(plan);
  rocke_op_free(gemm);
  rocke_device_free(device);
  rocke_bundle_free(bundle);
  return wrong != 0;
}
