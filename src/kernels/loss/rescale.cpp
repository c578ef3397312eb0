// x *= factor, in place, for a factor on the device. Where that is 1, nothing of x is read, so a
// gradient that was computed before the backward pass began costs that pass almost nothing.
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"

namespace rocke {
namespace {

void rescale_rows(RowKernel& rows) {
  const tile::Tile factor =
      tile::convert(rows.read_one("factor", rows.builder().integer(0)), DType::F32);
  rows.builder().when(equal(factor.slots(0, 1), 1.0) ^ 1,
                      [&] { rows.sweep([&] { rows.write("out", rows.read("out") * factor); }); });
}

void check_rescale(Call& call) {
  require_float("x", call["x"].dtype);
  require_float("factor", call["factor"].dtype);
  require_shape(call, "factor", {});
}

RowJob rescale_job(const Call& call) {
  const TensorArg x = with_axis(call["x"], 0);
  RowJob job{call.operation().families[0], RowJob::Kind::Elements, x.shape};
  job.add("out", x);
  job = job.flattened();
  job.add_beside("factor", with_axis(call["factor"], 0));
  return job;
}

}  // namespace

Operation rescale_operation() {
  static const Family family = row_family("rescale", rescale_rows);
  return row_operation({.name = "rescale",
                        .ports = {{"x", Port::Role::Updated}, {"factor"}},
                        .check = check_rescale,
                        .families = {&family},
                        .samples = {"x=bf16[32000,2048] factor=f32[]"}},
                       rescale_job);
}

}  // namespace rocke
