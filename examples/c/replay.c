/* Replays a recipe that was authored in Python at two values of a parameter. Each time it compiles,
 * launches and checks the result.
 *
 *   replay polynomial.json [DEVICE] */
#include <math.h>
#include <rocke/rocke.h>

#include "check.h"

enum { COUNT = 1000 };

static int count_wrong(const rocke_recipe* recipe, const rocke_device* device, int degree) {
  float x[COUNT], out[COUNT];
  for (int i = 0; i < COUNT; ++i) {
    x[i] = (float)(i % 13 - 6) / 2;
    out[i] = NAN;
  }

  /* The recipe at this degree is an op. It compiles when it first meets a kind of tensor. */
  const rocke_parameter parameters[] = {{"DEGREE", NULL, degree}, {"SIGNS", "alternating", 0}};
  rocke_op* op;
  check(rocke_op_from_recipe(recipe, parameters, 2, &op));

  /* DLPack tensors: device type 1 is the host, and type code 2 is a float. */
  int64_t shape[] = {COUNT};
  const rocke_dltensor input = {x, {1, 0}, 1, {2, 32, 1}, shape, NULL, 0};
  const rocke_dltensor output = {out, {1, 0}, 1, {2, 32, 1}, shape, NULL, 0};
  const rocke_tensor tensors[] = {{"x", &input}, {"out", &output}};
  check(rocke_op_run(op, device, tensors, 2, NULL, NULL));
  rocke_op_free(op);

  /* Powers of small halves are exact in a float. */
  int wrong = 0;
  for (int i = 0; i < COUNT; ++i) {
    double sum = 1, power = 1;
    for (int n = 0; n < degree; ++n) sum += power *= -x[i];
    wrong += out[i] != sum;
  }
  printf("degree %d on %s: %d of %d right\n", degree, rocke_device_name(device), COUNT - wrong,
         COUNT);
  return wrong;
}

int main(int argc, char** argv) {
  if (argc < 2) {
    fputs("usage: replay RECIPE [DEVICE]\n", stderr);
    return 2;
  }
  rocke_recipe* recipe;
  rocke_device* device;
  check(rocke_recipe_read_file(argv[1], &recipe));
  check(rocke_device_open(argc > 2 ? argv[2] : NULL, &device));
  int wrong = count_wrong(recipe, device, 2);
  wrong += count_wrong(recipe, device, 5);
  rocke_device_free(device);
  rocke_recipe_free(recipe);
  return wrong != 0;
}
