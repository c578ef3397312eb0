// RMS norm, layer norm and smooth quantisation: each scales a row, and may quantise the result.
//
//   out = (x + residual - mean) / sqrt(variance + eps) * weight + bias   or   out = x * smooth
//
// The passes are the mean (layer norm only), the variance, the largest magnitude (if the result is
// quantised) and the result. Where rows stream, the first two are one. A row whose variance leaves
// f32's range takes them again, rescaled.
#include <cfloat>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

enum class Norm : uint8_t { Rms, Layer, None };

// The passes that find each row's mean and variance. RMS norm takes the mean for zero.
class Moments {
 public:
  // The variance is taken about the mean: a sum of squares would cancel. Beside the spacing of f32
  // elements the mean's own rounding counts, so for those it is the sum of two terms.
  Moments(RowKernel& rows, Norm kind, RowKernel::Piece input, bool in_one_pass)
      : input_(std::move(input)) {
    const bool refined = rows.dtype("x") == DType::F32 ||
                         (rows.has("residual") && rows.dtype("residual") == DType::F32);
    const Value count = rows.number("count");
    Tile squares;
    if (kind == Norm::Layer && in_one_pass) {
      const RowKernel::Summary all = summarize(rows, refined);
      means_.assign(all.begin() + kMean, all.begin() + (refined ? kSquares : kRest));
      squares = all[kSquares];
    } else {
      for (int i = 0; kind == Norm::Layer && i < (refined ? 2 : 1); ++i)
        means_.push_back(mean_of(rows.sum([&] { return centred(); }), rows.each_row(count)));
      squares = rows.sum([&] { return map(centred(), [](Value x) { return x * x; }); });
    }
    variance_ = squares * rows.each_row(ir::each(Opcode::Rcp, count));
  }

  Tile centred() const {
    Tile x = input_();
    for (const Tile& mean : means_) x = x - mean;
    return x;
  }
  const Tile& variance() const { return variance_; }

 private:
  // Of some elements: how many they are, their mean as two terms, and the squares about it.
  enum Field : uint8_t { kCount, kMean, kRest, kSquares };

  // A third of a division's instructions, and still exact for a constant row.
  static Tile mean_of(const Tile& sum, const Tile& count) {
    return map(sum, count, [](Value x, Value n) {
      const Value inverse = ir::each(Opcode::Rcp, max(n, 1.0));
      const Value near = x * inverse;
      return fma(fma(near, n * -1.0, x), inverse, near);
    });
  }

  // Chan's rule joins two sets: their squares grow by the distance between their means.
  RowKernel::Summary summarize(RowKernel& rows, bool refined) const {
    using Summary = RowKernel::Summary;
    const Value zero = rows.builder().real(0);
    const auto add = [&](Summary& own) {
      const auto sum = [&](const Tile& x) { return rows.reduce_piece(zero, std::plus(), x); };
      const Tile count = rows.piece_length();
      Tile x = input_();
      const Tile mean = mean_of(sum(x), count);
      x = x - mean;
      const Tile rest = refined ? mean_of(sum(x), count) : rows.each_row(zero);
      if (refined) x = x - rest;
      // The first piece's mean stays the first term.
      const Tile is_first =
          map(own[kCount], [](Value n) { return convert(equal(n, 0.0), DType::F32); });
      own[kMean] = own[kMean] + mean * is_first;
      const Tile distance = (mean - own[kMean]) + (rest - own[kRest]);
      const Tile step = distance * mean_of(count, own[kCount] + count);
      own[kSquares] = own[kSquares] + (sum(x * x) + step * own[kCount] * distance);
      own[kRest] = own[kRest] + step;
      own[kCount] = own[kCount] + count;
    };
    const auto merge = [&](const Summary& own, Value columns) {
      const auto sum = [&](const Tile& x) { return rows.combine_threads(x, std::plus()); };
      const Tile count = rows.each_row(columns);
      const Tile mean = mean_of(sum(own[kCount] * (own[kMean] + own[kRest])), count);
      Tile distance = (own[kMean] - mean) + own[kRest];
      const Tile rest = refined ? mean_of(sum(own[kCount] * distance), count) : rows.each_row(zero);
      distance = distance - rest;
      return Summary{count, mean, rest, sum(own[kSquares] + own[kCount] * distance * distance)};
    };
    return rows.summarize({zero, zero, zero, zero}, add, merge);
  }

  RowKernel::Piece input_;
  std::vector<Tile> means_;
  Tile variance_;
};

Tile read_input(RowKernel& rows) {
  const Tile x = rows.read("x");
  return rows.has("residual") ? x + rows.read("residual") : x;
}

void write_results(RowKernel& rows, const RowKernel::Piece& normalized) {
  const auto result = [&] {
    Tile y = normalized();
    for (const std::string_view name : {"weight", "smooth"})
      if (rows.has(name)) y = y * rows.read(name);
    return rows.has("bias") ? y + rows.read("bias") : y;
  };
  std::optional<Quantizer> quantizer;
  if (rows.has("scale")) quantizer.emplace(rows, result);
  rows.sweep([&] {
    const Tile y = quantizer ? (*quantizer)(result()) : result();
    if (rows.has("residual")) rows.write("residual_out", read_input(rows));
    rows.write("out", y);
  });
}

void write_normalized(RowKernel& rows, const Moments& moments, const Tile& factor) {
  write_results(rows, [&] { return moments.centred() * factor; });
}

// For rows whose squares overflow or underflow. A norm does not change if the row is multiplied by
// a power of two and eps by its square, so the passes are made again on a row of about 1.
void write_rescaled(RowKernel& rows, Norm kind) {
  const Value eps = rows.number("eps");
  const Value root = rows.builder().op(Opcode::Sqrt, {eps});
  const Tile power = map(rows.largest([&] { return map(read_input(rows), ir::magnitude); }),
                         [&](Value x) { return ir::inverse_power_of_two(max(x, root)); });
  const Moments moments(rows, kind, [&] { return read_input(rows) * power; }, false);
  write_normalized(rows, moments, map(moments.variance(), power, [&](Value x, Value by) {
                     // eps must not vanish, or a constant row would be 0 / 0.
                     return ir::rsqrt(x + max(eps * by * by, min(eps, double{FLT_TRUE_MIN})));
                   }));
}

void norm(RowKernel& rows) {
  // Above this, squares that underflowed are lost in the rounding of the rest.
  constexpr double kLeastVariance = 0x1p-100;
  const auto kind =
      static_cast<Norm>(rows.function_among({"rms_norm", "layer_norm", "smooth_quant"}));
  const auto input = [&] { return read_input(rows); };
  if (!rows.resumes()) rows.fetch({"x", "residual"});
  rows.fetch_early({"weight", "bias", "smooth"});
  if (kind == Norm::None) return write_results(rows, input);
  const Moments moments(rows, kind, input, rows.streams());
  const Tile total = map(moments.variance(), [&](Value x) { return x + rows.number("eps"); });
  if (rows.dtype("x") == DType::F16 &&
      (!rows.has("residual") || rows.dtype("residual") == DType::F16))
    return write_normalized(rows, moments, map(total, ir::rsqrt));
  if (kind == Norm::Layer && !rows.has("residual")) rows.fit_waves(6);
  rows.finish_either(
      total, [](Value x) { return (x < kLeastVariance) | ir::is_not_finite(x); },
      [&] { write_rescaled(rows, kind); },
      [&] {
        write_normalized(rows, moments,
                         map(total, [](Value x) { return ir::each(Opcode::Rsqrt, x); }));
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

const Family& norm_family() {
  static const Family family = row_family("norm", norm);
  return family;
}

RowJob norm_job(const Call& call) {
  const std::string& name = call.operation().name;
  const bool layer = name == "layer_norm";
  RowJob job{&norm_family(), RowJob::Kind::Whole, call["x"].shape, name,
             2 + layer + call.has("scale")};
  job.summaries = 1 + call.has("scale");
  job.add_ports(call, {"x", "residual", "weight", "bias", "out", "residual_out"});
  if (call.has("scale")) job.add_beside("scale", with_axis(call["scale"], -1));
  job.add_real("count", static_cast<double>(job.shape.back()));
  job.add_real("eps", call.get("eps", layer ? 1e-5 : 1e-6));
  return job;
}

Operation norm_operation(std::string name, std::vector<std::string> samples) {
  using enum Port::Role;
  return row_operation(
      {.name = std::move(name),
       .ports = {{.name = "x", .in_place = true},
                 {.name = "weight", .optional = true},
                 {.name = "bias", .optional = true},
                 {.name = "residual", .optional = true, .in_place = true},
                 {"out", Output},
                 {"residual_out", Output, true},
                 {"scale", Output, true}},
       .options = {{"eps", OptionKind::Real}, {"out_dtype", OptionKind::Type}, kBatchInvariant},
       .check = check_norm,
       .families = {&norm_family()},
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
  job.summaries = 1;
  for (const char* name : {"x", "smooth", "out"})
    if (call.has(name)) job.add(name, grouped(call[name]));
  job.add_beside("scale", with_axis(call["scale"], -1));
  return job;
}

}  // namespace

Operation rms_norm_operation() {
  return norm_operation(
      "rms_norm", {"x=bf16[32768,4096] weight=bf16[4096]",
                   "x=f16[64,1024] weight=f16[1024] residual=f32[64,1024] out_dtype=fp8e4m3"});
}

Operation layer_norm_operation() {
  return norm_operation("layer_norm", {"x=bf16[32768,4096] weight=bf16[4096] bias=bf16[4096]"});
}

Operation smooth_quant_operation() {
  using enum Port::Role;
  return row_operation(
      {.name = "smooth_quant",
       .ports = {{"x"}, {.name = "smooth", .optional = true}, {"out", Output}, {"scale", Output}},
       .options = {{"out_dtype", OptionKind::Type}, {"group", OptionKind::Integer}},
       .check = check_quant,
       .families = {&norm_family()},
       .samples = {"x=bf16[4096,4096] smooth=bf16[4096]"}},
      quant_job);
}

}  // namespace rocke
