// RMS norm, layer norm and smooth quantisation: each scales a row, and may quantise the result.
//
//   out = (x + residual - mean) / sqrt(variance + eps) * (weight + offset) + bias   a norm
//   out = f(x, y) * smooth                                                          smooth_quant
//
// The passes are the mean (layer norm only), the variance, the largest magnitude (if the row has
// one scale) and the result. Where rows stream, the first two are one. A row whose variance leaves
// f32's range takes them again, rescaled.
#include "kernels/rowwise/norm.h"

#include <cfloat>
#include <numeric>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/functions.h"
#include "kernels/rowwise/arranged.h"
#include "kernels/rowwise/quantize.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

enum class Norm : uint8_t { Rms, Layer, None };  // then the functions of elementwise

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
    if (rows.has("weight"))
      y = y *
          (rows.has("offset") ? rows.read("weight") + rows.read("offset") : rows.read("weight"));
    if (rows.has("smooth")) y = y * rows.read("smooth");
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

void write_rescaled(RowKernel& rows, Norm kind) {
  const Tile power = rescaling_power(rows, [&] { return map(read_input(rows), ir::magnitude); });
  const Moments moments(rows, kind, [&] { return read_input(rows) * power; }, false);
  write_normalized(rows, moments, rescaled_factor(rows, moments.variance(), power));
}

void norm(RowKernel& rows) {
  std::vector<std::string_view> names = elementwise_names();
  names.insert(names.begin(), {"rms_norm", "layer_norm", "smooth_quant"});
  const auto kind = static_cast<Norm>(rows.function_among(names));
  const auto input = [&] { return read_input(rows); };
  if (!rows.resumes()) rows.fetch({"x", "y", "residual"});
  rows.fetch_early({"weight", "bias", "smooth"});
  if (kind == Norm::None) return write_results(rows, input);
  if (kind > Norm::None) return write_results(rows, [&] { return apply_function(rows); });
  const Moments moments(rows, kind, input, rows.streams());
  const Tile total = map(moments.variance(), [&](Value x) { return x + rows.number("eps"); });
  if (rows.dtype("x") == DType::F16 &&
      (!rows.has("residual") || rows.dtype("residual") == DType::F16))
    return write_normalized(rows, moments, map(total, ir::rsqrt));
  if (kind == Norm::Layer && !rows.has("residual")) rows.fit_waves(6);
  rows.finish_either(
      total, is_variance_out_of_range, [&] { write_rescaled(rows, kind); },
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
  const TensorArg& x = check_norm_inputs(call);
  if (const DType dtype = result_type(call, x.dtype); takes_scales(dtype)) {
    check_quantized(call, x.shape, x.dtype);
  } else {
    require_float("a result that is not quantised", call.output("out", dtype, x.shape).dtype);
    for (const std::string_view name : {"scale", "group", "scale_dtype"})
      if (call.has(name)) fail("{} is only for a result in int8, or a float of 8 or 4 bits.", name);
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

// Whether the norm goes to the workspace, for smooth_quant to take it from there.
bool quantizes_apart(const Call& call) {
  if (!call.has("scale")) return false;
  const int64_t group = group_of(call);
  return group > 0 && group < call["x"].size(-1) && !is_group_within_rows(group);
}

RowJob norm_job(const Call& call, const TensorArg& unquantized) {
  const std::string& name = call.operation().name;
  const bool layer = name == "layer_norm", quantizes = call.has("scale") && !quantizes_apart(call);
  RowJob job{&norm_family(), RowJob::Kind::Whole, call["x"].shape, name};
  job.add_ports(call, {"x", "residual", "weight", "bias"});
  quantizes ? add_quantized(job, call)
            : job.add("out", call.has("scale") ? unquantized : call["out"]);
  job.add_ports(call, {"residual_out"});
  job.invariant = is_batch_invariant(call);
  job.summaries = 1 + (quantizes && job.group == 0);
  job.passes = 1 + layer + job.summaries;
  job.add_real("count", static_cast<double>(job.shape.back()));
  job.add_real("eps", call.get("eps", layer ? 1e-5 : 1e-6));
  if (const double offset = call.get<double>("offset"); offset != 0) job.add_real("offset", offset);
  return job;
}

void plan_norm(const Call& call, const Settings& config, Planner& planner) {
  if (!quantizes_apart(call)) return add_rows(planner, norm_job(call, {}), config);
  Call quantize(operation("smooth_quant"));
  quantize.set("x", planner.workspace(DType::F32, call["x"].shape));
  for (const char* port : {"out", "scale"}) quantize.set(port, call[port]);
  quantize.set_option("group", group_of(call));
  add_rows(planner, norm_job(call, quantize["x"]), config);
  planner.run(quantize);
}

// A large launch with groups is quicker if its last pass holds one chunk's results at a time.
std::vector<Candidate> norm_candidates(const Call& call, const Machine& machine) {
  const RowJob job = norm_job(call, TensorArg::dense(DType::F32, call["x"].shape));
  std::vector<Candidate> all = row_candidates(job, machine);
  if (job.group == 0) return all;
  const int width = ArrangedRows(job).with(RowAccess::Plain).value().width;
  for (Candidate& each : all) {
    auto config = each.config.as<RowConfig>();
    if (config.early || config.loop || config.lanes * width < job.group) continue;
    config.parts = std::min(config.chunks, 4);
    each.config = Settings::of(config, 3);
  }
  return all;
}

Operation norm_operation(std::string name, std::vector<std::string> samples) {
  using enum Port::Role;
  return {.name = std::move(name),
          .ports = {{.name = "x", .in_place = true},
                    {.name = "weight", .optional = true},
                    {.name = "bias", .optional = true},
                    {.name = "residual", .optional = true, .in_place = true},
                    {"out", Output},
                    {"residual_out", Output, true},
                    {"scale", Output, true}},
          .options = {{"eps", OptionKind::Real},
                      {"out_dtype", OptionKind::Type},
                      {"group", OptionKind::Integer},
                      {"scale_dtype", OptionKind::Type},
                      kBatchInvariant,
                      {"offset", OptionKind::Real}},
          .check = check_norm,
          .candidates = norm_candidates,
          .plan = plan_norm,
          .families = {&norm_family()},
          .samples = std::move(samples)};
}

Extents quant_shape(const Call& call) {
  return call.has("function") ? checked_function(call) : call["x"].shape;
}

void check_quant(Call& call) {
  checked_input(call);
  if (!call.has("function") && (call.has("y") || call.has("scalar")))
    fail("y is the second operand of a function, so it needs function=.");
  const Extents shape = quant_shape(call);
  require_float_broadcast(call, "smooth", shape);
  check_quantized(call, shape, DType::I8);
}

// Each group is a row of the job, or else rows stay whole and the kernel finds the groups in them.
RowJob quant_job(const Call& call) {
  const Extents shape = quant_shape(call);
  const int64_t group = group_of(call);
  // The second way is for a short last group, and is quicker for small groups and for gates.
  const bool within =
      is_group_within_rows(group) &&
      (shape.back() % group != 0 || call.has("function") || call["scale"].dtype == DType::E8M0);
  const bool by_groups = group > 0 && !within;
  const auto arranged = [&](const TensorArg& tensor) {
    const TensorArg full = stretched(tensor, shape);
    return by_groups ? split_axis(full, -1, group) : full;
  };
  const std::vector<TensorArg> inputs =
      call.has("function") ? function_inputs(call) : std::vector{call["x"]};
  RowJob job{&norm_family(), RowJob::Kind::Whole, arranged(inputs[0]).shape,
             call.get<std::string>("function", "smooth_quant"), 2};
  job.add("x", arranged(inputs[0]));
  if (inputs.size() > 1) job.add("y", arranged(inputs[1]));
  if (call.has("scalar")) job.add_real("y", call.get<double>("scalar"));
  if (call.has("smooth")) job.add("smooth", arranged(call["smooth"]));
  add_quantized(job, call, by_groups);
  if (job.group == 0) {
    job.summaries = 1;
    return job;
  }
  job.kind = RowJob::Kind::Elements;
  job.passes = 1;
  // The skeleton would cut the end off a vector of elements, and with it part of a group.
  job.shape.insert(job.shape.begin(), 1);
  for (RowJob::Tensor& tensor : job.tensors) tensor.view = with_axis(tensor.view, 0);
  return job;
}

// A function's arithmetic takes about as long as its loads. So each thread has one run, and as few
// as can be are past the end of a row.
std::vector<Candidate> quant_candidates(const Call& call, const Machine& machine) {
  const RowJob job = quant_job(call);
  const ArrangedRows rows(job);
  const RowSpec& spec = rows.with(RowAccess::Plain).value();
  if (!call.has("function") || job.group == 0 || spec.width < 8)
    return row_candidates(job, machine);
  const int lanes = std::max(
      {static_cast<int>(std::gcd<int64_t>(rows.runs(spec), 64)), job.group / spec.width, 4});
  const RowConfig config{lanes, 128 / lanes, 1};
  return {{Settings::of(config, 3), work_of(rows, rows.configured(config), machine)}};
}

}  // namespace

const TensorArg& check_norm_inputs(const Call& call) {
  const TensorArg& x = checked_input(call);
  for (const std::string_view name : {"weight", "bias", "residual"})
    require_float_broadcast(call, name, x.shape);
  if (const double eps = call.get<double>("eps"); !(eps >= 0))
    fail("eps is {}, but must be 0 or more.", eps);
  if (call.get<double>("offset") != 0 && !call.has("weight"))
    fail("offset is added to the weight, and there is none.");
  return x;
}

Tile mean_of(const Tile& sum, const Tile& count) {
  return map(sum, count, [](Value x, Value n) {
    const Value inverse = ir::each(Opcode::Rcp, max(n, 1.0));
    const Value near = x * inverse;
    return fma(fma(near, n * -1.0, x), inverse, near);
  });
}

Value is_variance_out_of_range(Value total) {
  // Above this, squares that underflowed are lost in the rounding of the rest.
  constexpr double kLeastVariance = 0x1p-100;
  return (total < kLeastVariance) | ir::is_not_finite(total);
}

Tile rescaling_power(RowKernel& rows, const RowKernel::Piece& magnitudes) {
  const Value root = rows.builder().op(Opcode::Sqrt, {rows.number("eps")});
  return map(rows.largest(magnitudes),
             [&](Value x) { return ir::inverse_power_of_two(max(x, root)); });
}

Tile rescaled_factor(const RowKernel& rows, const Tile& variance, const Tile& power) {
  const Value eps = rows.number("eps");
  return map(variance, power, [&](Value x, Value by) {
    // eps must not vanish, or a constant row would be 0 / 0.
    return ir::rsqrt(x + max(eps * by * by, min(eps, double{FLT_TRUE_MIN})));
  });
}

Operation rms_norm_operation() {
  return norm_operation("rms_norm",
                        {"x=bf16[32768,4096] weight=bf16[4096]",
                         "x=f16[64,1024] weight=f16[1024] residual=f32[64,1024] out_dtype=fp8e4m3",
                         "x=bf16[64,7168] weight=bf16[7168] out_dtype=fp8e4m3 group=128"});
}

Operation layer_norm_operation() {
  return norm_operation("layer_norm", {"x=bf16[32768,4096] weight=bf16[4096] bias=bf16[4096]"});
}

Operation smooth_quant_operation() {
  using enum Port::Role;
  return {.name = "smooth_quant",
          .ports = {{"x"},
                    {.name = "smooth", .optional = true},
                    {"out", Output},
                    {"scale", Output},
                    {.name = "y", .optional = true}},
          .options = {{"out_dtype", OptionKind::Type},
                      {"group", OptionKind::Integer},
                      {"scale_dtype", OptionKind::Type},
                      {"function", OptionKind::Text},
                      {"scalar", OptionKind::Real}},
          .check = check_quant,
          .candidates = quant_candidates,
          .plan = [](const Call& call, const Settings& config,
                     Planner& planner) { add_rows(planner, quant_job(call), config); },
          .families = {&norm_family()},
          .samples = {"x=bf16[4096,4096] smooth=bf16[4096]",
                      "x=bf16[64,5760] function=swiglu out_dtype=fp8e4m3 scale_dtype=e8m0"}};
}

}  // namespace rocke
