// RMS norm, layer norm and smooth quantisation: each scales a row, and may quantise the result.
#include <cmath>

#include "kernels/rowwise/checks.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "kernels/rowwise/views.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

enum class Norm : uint8_t { Rms, Layer, None };

void norm(Rows& rows) {
  const auto kind =
      static_cast<Norm>(rows.function_among({"rms_norm", "layer_norm", "smooth_quant"}));
  const auto mean_of = [&](const Rows::Piece& piece) {
    return map(rows.sum(piece), [&](Value sum) { return sum / rows.number("count"); });
  };
  const auto input = [&] {
    const Tile x = rows.read("x");
    return rows.has("residual") ? map(x, rows.read("residual"), std::plus()) : x;
  };
  // The variance is taken about the mean, in a pass of its own: a sum of squares would cancel.
  const Tile mean = kind == Norm::Layer ? mean_of(input) : Tile();
  const auto shifted = [&] {
    return kind == Norm::Layer ? map(input(), mean, std::minus()) : input();
  };
  // Beside the spacing of f32 elements the mean's own rounding counts, so that is taken out too.
  const bool refined = kind == Norm::Layer && rows.dtype("x") == DType::F32;
  const Tile drift = refined ? mean_of(shifted) : Tile();
  const auto centred = [&] { return refined ? map(shifted(), drift, std::minus()) : shifted(); };
  Tile factor;
  if (kind != Norm::None) {
    const Tile variance = mean_of([&] { return map(centred(), [](Value x) { return x * x; }); });
    factor = map(variance,
                 [&](Value x) { return x.builder->op(Opcode::Rsqrt, {x + rows.number("eps")}); });
  }
  const auto result = [&] {
    Tile y = kind == Norm::None ? input() : map(centred(), factor, std::multiplies());
    for (const std::string_view name : {"weight", "smooth"})
      if (rows.has(name)) y = map(y, rows.read(name), std::multiplies());
    return rows.has("bias") ? map(y, rows.read("bias"), std::plus()) : y;
  };
  const Tile quantizer = rows.has("scale") ? quantizing_factor(rows, result) : Tile();
  rows.sweep([&] {
    const Tile y = rows.has("scale") ? map(result(), quantizer, std::multiplies()) : result();
    if (rows.has("residual")) rows.write("residual_out", input());
    rows.write("out", y);
  });
}

const TensorArg& checked_input(const Call& call) {
  const TensorArg& x = call["x"];
  require_float("x", x.dtype);
  if (x.rank() == 0) fail("x has no axes, so it has no rows.");
  return x;
}

void check_norm(Call& call) {
  const TensorArg& x = checked_input(call);
  for (const std::string_view name : {"weight", "bias", "residual"})
    require_float_broadcast(call, name, x.shape);
  if (const double eps = call.get<double>("eps"); !(eps >= 0))
    fail("eps is {}, but must be 0 or more.", eps);
  const DType dtype = call.output("out", result_type(call, x.dtype), x.shape).dtype;
  if (is_quantized(dtype)) {
    call.output("scale", DType::F32, Extents(x.shape.begin(), x.shape.end() - 1));
  } else {
    require_float("a result that is not int8 or an 8-bit float", dtype);
    if (call.has("scale")) fail("scale is only for a result in int8 or an 8-bit float.");
  }
  if (call.has("residual"))
    require_float("residual_out",
                  call.output("residual_out", call["residual"].dtype, x.shape, false).dtype);
  else if (call.has("residual_out"))
    fail("residual_out receives x + residual, so it needs residual=.");
}

}  // namespace

const Family& norm_family() {
  static const Family family = row_family("norm", norm);
  return family;
}

namespace {

RowJob norm_job(const Call& call) {
  const std::string& name = call.operation().name;
  const bool layer = name == "layer_norm";
  RowJob job{&norm_family(), RowJob::Kind::Whole, call["x"].shape, name,
             2 + layer + call.has("scale")};
  job.add_ports(call, {"x", "residual", "weight", "bias", "out", "residual_out"});
  if (call.has("scale")) job.add_beside("scale", with_axis(call["scale"], -1));
  job.add_real("count", static_cast<double>(job.shape.back()));
  job.add_real("eps", call.get("eps", layer ? 1e-5 : 1e-6));
  return job;
}

Operation norm_operation(std::string name, std::vector<std::string> samples) {
  using enum Port::Role;
  return row_operation({.name = std::move(name),
                        .ports = {{.name = "x", .in_place = true},
                                  {.name = "weight", .optional = true},
                                  {.name = "bias", .optional = true},
                                  {.name = "residual", .optional = true, .in_place = true},
                                  {"out", Output},
                                  {"residual_out", Output, true},
                                  {"scale", Output, true}},
                        .options = {{"eps", OptionKind::Real}, {"out_dtype", OptionKind::Type}},
                        .check = check_norm,
                        .samples = std::move(samples)},
                       norm_job);
}

void check_quant(Call& call) {
  const TensorArg& x = checked_input(call);
  require_float_broadcast(call, "smooth", x.shape);
  const DType dtype = call.output("out", result_type(call, DType::I8), x.shape).dtype;
  if (!is_quantized(dtype))
    fail<TypeError>("the result must be int8 or an 8-bit float, not {}.", numpy_name(dtype));
  Extents scales(x.shape.begin(), x.shape.end() - 1);
  if (call.has("group")) {
    const auto group = call.get<int64_t>("group");
    if (group < 1 || x.size(-1) % group != 0)
      fail("group is {}, but must divide a row's {} elements.", group, x.size(-1));
    scales.push_back(x.size(-1) / group);
  }
  call.output("scale", DType::F32, scales);
}

RowJob quant_job(const Call& call) {
  const auto grouped = [&](const TensorArg& tensor) {
    const TensorArg full = stretched(tensor, call["x"].shape);
    return call.has("group") ? split_axis(full, -1, call.get<int64_t>("group")) : full;
  };
  RowJob job{&norm_family(), RowJob::Kind::Whole, grouped(call["x"]).shape, "smooth_quant", 2};
  for (const char* name : {"x", "smooth", "out"})
    if (call.has(name)) job.add(name, grouped(call[name]));
  job.add_beside("scale", with_axis(call["scale"], -1));
  return job;
}

}  // namespace

const Operation& rms_norm_operation() {
  static const Operation op = norm_operation(
      "rms_norm", {"x=bf16[32768,4096] weight=bf16[4096]",
                   "x=f16[64,1024] weight=f16[1024] residual=f32[64,1024] out_dtype=fp8e4m3"});
  return op;
}

const Operation& layer_norm_operation() {
  static const Operation op =
      norm_operation("layer_norm", {"x=bf16[32768,4096] weight=bf16[4096] bias=bf16[4096]"});
  return op;
}

const Operation& smooth_quant_operation() {
  using enum Port::Role;
  static const Operation op = row_operation(
      {.name = "smooth_quant",
       .ports = {{"x"}, {.name = "smooth", .optional = true}, {"out", Output}, {"scale", Output}},
       .options = {{"out_dtype", OptionKind::Type}, {"group", OptionKind::Integer}},
       .check = check_quant,
       .samples = {"x=bf16[4096,4096] smooth=bf16[4096]"}},
      quant_job);
  return op;
}

}  // namespace rocke
