// Softmax and its logarithm, along any axis: out = exp(x - largest) / sum. Passes find the row's
// largest, the sum of the exponentials, and the result. Where rows stream, the first two are one.
//
// From the result y, the backward pass gives dx = y (dout - sum(dout y)), or for the logarithm
// dx = dout - exp(y) sum(dout).
#include <numbers>

#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/rowwise/gradients.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"

namespace rocke {
namespace {

using namespace tile;

// 2^24 e^x, which is normal wherever a probability is not zero. It costs no more than exp_ftz, but
// its exponent is rounded to 1e-6, so it suits only 16-bit results.
Value lifted_exp(Value x) { return ir::each(Opcode::Exp2, fma(x, std::numbers::log2e, 24.0)); }

void softmax(RowKernel& rows) {
  const bool log = rows.function_among({"softmax", "log_softmax"}) == 1;
  rows.fetch({"x"});
  if (rows.streams()) rows.fit_waves(8);
  const SoftmaxSums sums(
      rows, [&] { return rows.read("x"); },
      log                             ? ir::exp_ftz
      : bits(rows.dtype("out")) == 16 ? lifted_exp
                                      : ir::exp);
  const Tile last = map(sums.sum, [&](Value sum) { return log ? ir::log(sum) : 1.0 / sum; });
  rows.sweep([&] {
    const Tile x = rows.read("x");
    rows.write("out", log ? x - sums.largest - last : sums.powers(x) * last);
  });
}

int axis_of(const Call& call) {
  return checked_axis(call.get<int64_t>("axis", -1), call["x"].rank());
}

void check_softmax(Call& call) {
  const TensorArg& x = call["x"];
  require_float("x", x.dtype);
  axis_of(call);
  require_float("the result", call.output("out", result_type(call, x.dtype), x.shape).dtype);
}

void softmax_gradient(RowKernel& rows) {
  const bool log = rows.function_among({"softmax_backward", "log_softmax_backward"}) == 1;
  log&& rows.streams() ? rows.fetch({"grad"}) : rows.fetch({"grad", "y"});
  const Tile total =
      rows.sum([&] { return log ? rows.read("grad") : rows.read("grad") * rows.read("y"); });
  rows.sweep([&] {
    const Tile dout = rows.read("grad"), y = rows.read("y");
    rows.write("out", log ? dout - map(y, ir::exp) * total : y * (dout - total));
  });
}

void check_softmax_gradient(Call& call) {
  const TensorArg& y = call["y"];
  require_float("y", y.dtype);
  checked_axis(call.get<int64_t>("axis", -1), y.rank());
  require_dout(call, y.shape);
  state_gradient(call, "dx", y);
}

RowJob softmax_gradient_job(const Call& call) {
  const int axis = checked_axis(call.get<int64_t>("axis", -1), call["y"].rank());
  RowJob job{call.operation().families[0], RowJob::Kind::Whole,
             with_axis_last(call["y"], axis).shape,
             call.get<bool>("log") ? "log_softmax_backward" : "softmax_backward", 2};
  job.summaries = 1;
  job.held = 2;
  for (const auto& [name, port] : {std::pair{"y", "y"}, {"grad", "dout"}, {"out", "dx"}})
    job.add(name, with_axis_last(call[port], axis));
  return job;
}

}  // namespace

Operation softmax_operation() {
  static const Family family = row_family("softmax", softmax);
  return row_operation({.name = "softmax",
                        .ports = {{.name = "x", .in_place = true}, {"out", Port::Role::Output}},
                        .options = {{"axis", OptionKind::Integer},
                                    {"log", OptionKind::Flag},
                                    {"out_dtype", OptionKind::Type},
                                    kBatchInvariant},
                        .check = check_softmax,
                        .families = {&family},
                        .samples = {"x=bf16[32768,4096]", "x=f32[16,128256] log=yes"}},
                       [](const Call& call) {
                         const TensorArg x = with_axis_last(call["x"], axis_of(call));
                         RowJob job{&family, RowJob::Kind::Whole, x.shape,
                                    call.get<bool>("log") ? "log_softmax" : "softmax", 3};
                         job.summaries = 1;
                         job.add("x", x);
                         job.add("out", with_axis_last(call["out"], axis_of(call)));
                         return job;
                       });
}

Operation softmax_backward_operation() {
  static const Family family = row_family("softmax_backward", softmax_gradient);
  return row_operation({.name = "softmax_backward",
                        .ports = {{"dout"}, {"y"}, {"dx", Port::Role::Output}},
                        .options = {{"axis", OptionKind::Integer},
                                    {"log", OptionKind::Flag},
                                    {"out_dtype", OptionKind::Type},
                                    kBatchInvariant},
                        .check = check_softmax_gradient,
                        .families = {&family},
                        .samples = {"dout=bf16[32768,4096] y=bf16[32768,4096]"}},
                       softmax_gradient_job);
}

}  // namespace rocke
