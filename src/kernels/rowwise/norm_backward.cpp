// The backward passes of RMS norm and layer norm. With r = 1 / sqrt(variance + eps),
//
//   unit = (x - mean) r          dx      = r (g - mean(g) - unit mean(g unit)) + dresidual
//   g    = dout (weight+offset)  dweight = the sum over rows of dout unit, and dbias that of dout
//
// where RMS norm takes mean and mean(g) for zero. The statistics are found again from x.
//
// Rows that fit in registers are read once. A few workgroups stay on each compute unit and take the
// rows in turns, and each thread keeps the sums of its own columns. A small launch adds those up:
//
//   workgroup 0   | row 0 | row 3 | row 6 |  ->  partial 0  -+
//   workgroup 1   | row 1 | row 4 | row 7 |  ->  partial 1  -+->  dweight, dbias
//   workgroup 2   | row 2 | row 5 |          ->  partial 2  -+
//
// Longer rows, and weights that differ between rows, leave their statistics in the workspace. A
// second kernel then reads x and dout again, down the columns.
#include <algorithm>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/arranged.h"
#include "kernels/rowwise/gradients.h"
#include "kernels/rowwise/norm.h"
#include "kernels/rowwise/rotary.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

// unit = (x power - mean - rest) factor. RMS norm has only the first two.
constexpr std::array<const char*, 4> kStatistics = {"power", "factor", "mean", "rest"};

// A head that was rotated comes as two sides, its halves, whose tensors are x and x2 and so on.
class NormGradients {
 public:
  NormGradients(RowKernel& rows, bool centred)
      : rows_(rows), centred_(centred), sides_(rows.has("x2") ? 2 : 1) {}

  void build() {
    if (!rows_.takes_turns()) {
      if (sides_ == 2) fail("with rotary, the configuration needs resident=.");
      rows_.fetch({"x", "residual", "grad"});
      rows_.fetch_early({"weight", "dresidual"});
      return row();
    }
    rows_.fetch({"weight", "weight2"});
    const Tile zeros = rows_.filled(rows_.builder().real(0));
    for (const char* name : {"dweight", "dweight2", "dbias"})
      if (rows_.has(name)) carried_ = carried_ + (sums_[name] = zeros).carried();
    std::vector<std::string> inputs = {"x", "residual", "grad", "x2", "grad2", "dresidual"};
    std::erase_if(inputs, [&](const std::string& name) { return !rows_.has(name); });
    rows_.in_turns(inputs, carried_, [&] { row(); });
    for (const auto& [name, own] : sums_) rows_.write_column_sums(name, own);
  }

 private:
  // Of a row times `power`, which is a power of two or empty. So are those that RMS norm lacks.
  struct Statistics {
    std::optional<Tile> power, mean, rest, mean_of_g;
    Tile variance, covariance;  // the second is with g
  };

  static std::string on(std::string name, int side) { return side == 0 ? name : name + "2"; }

  Tile input(const Statistics& of, int side) const {
    Tile x = rows_.read(on("x", side));
    if (rows_.has("residual")) x = x + rows_.read("residual");
    if (of.power) x = x * *of.power;
    if (of.mean) x = x - *of.mean;
    return of.rest ? x - *of.rest : x;
  }

  Tile dout(int side) const { return sides_ == 1 ? rows_.read("grad") : turned_[side]; }

  void turn_back() {
    const Tile cos = read_rotary_table(rows_, "cos"), sin = read_rotary_table(rows_, "sin");
    const Tile a = rows_.read("grad"), b = rows_.read("grad2");
    turned_ = {a * cos + b * sin, b * cos - a * sin};
    // A row past the end must add nothing to dweight, whatever position it read.
    for (Tile& each : turned_)
      each = map(each, [&](Value x) {
        return select(rows_.inside(0), x, rows_.builder().zero(x.type()));
      });
  }

  Tile g(int side) const {
    if (!rows_.has("weight")) return dout(side);
    const Tile weight = rows_.read(on("weight", side));
    return dout(side) * (rows_.has("offset") ? weight + rows_.read("offset") : weight);
  }

  // One pass, for the mean of each term.
  std::vector<Tile> means(const std::vector<std::function<Tile(int side)>>& terms) const {
    std::vector<RowKernel::Piece> pieces;
    for (const auto& term : terms)
      pieces.emplace_back([&] { return sides_ == 1 ? term(0) : term(0) + term(1); });
    std::vector<Tile> all = rows_.sums(pieces, false);
    for (Tile& each : all) each = mean_of(each, rows_.each_row(rows_.number("count")));
    return all;
  }

  // The variance is taken about the mean. Beside the spacing of f32 elements the mean's own
  // rounding counts, and the second pass finds that too.
  Statistics statistics(std::optional<Tile> power) const {
    Statistics of{std::move(power)};
    const auto x = [&](int side) { return input(of, side); };
    if (centred_) {
      const std::vector<Tile> first = means({x, [&](int side) { return g(side); }});
      of.mean = first[0];
      of.mean_of_g = first[1];
      rows_.unpack_after(first[0].slots(0, 1));
    }
    std::vector<std::function<Tile(int)>> terms = {
        [&](int side) { return map(x(side), [](Value each) { return each * each; }); },
        [&](int side) { return x(side) * g(side); }};
    if (centred_ && has_input_of(DType::F32)) terms.emplace_back(x);
    const std::vector<Tile> second = means(terms);
    of.variance = second[0];
    of.covariance = second[1];
    if (second.size() < 3) return of;
    of.rest = second[2];
    of.variance = map(of.variance - second[2] * second[2],
                      [](Value each) { return select(each < 0.0, 0.0, each); });
    of.covariance = of.covariance - second[2] * *of.mean_of_g;
    return of;
  }

  bool has_input_of(DType type) const {
    return rows_.dtype("x") == type || (rows_.has("residual") && rows_.dtype("residual") == type);
  }

  void row() {
    if (sides_ == 2) turn_back();
    const Statistics of = statistics({});
    const Tile total = map(of.variance, [&](Value x) { return x + rows_.number("eps"); });
    if (!has_input_of(DType::F32) && !has_input_of(DType::BF16))
      return finish(of, map(total, ir::rsqrt));
    const auto rare = [&] {
      rows_.unpack_after(total.slots(0, 1));
      finish_rescaled();
    };
    const auto usual = [&] {
      finish(of, map(total, [](Value x) { return ir::each(Opcode::Rsqrt, x); }));
    };
    if (!rows_.takes_turns())
      return rows_.finish_either(total, is_variance_out_of_range, rare, usual);
    rows_.either(total, is_variance_out_of_range, carried_, rare, usual);
  }

  void finish_rescaled() {
    const Tile power = rescaling_power(rows_, [&] {
      const auto size = [&](int side) { return map(input({}, side), ir::magnitude); };
      return sides_ == 1 ? size(0) : map(size(0), size(1), larger);
    });
    rows_.unpack_after(power.slots(0, 1));
    const Statistics of = statistics(power);
    finish(of, rescaled_factor(rows_, of.variance, power));
  }

  void finish(const Statistics& of, Tile factor) {
    if (rows_.has("statistics")) {
      Builder& b = rows_.builder();
      const Tile zero = rows_.each_row(b.real(0)), one = rows_.each_row(b.real(1));
      const std::array all = {of.power.value_or(one), factor, of.mean.value_or(zero),
                              of.rest.value_or(zero)};
      for (int i = 0; i < (centred_ ? 4 : 2); ++i)
        rows_.write_one("statistics", all[i], b.integer(i));
    }
    // A row past the end is zeros, whose factor is infinite if eps is 0.
    if (!sums_.empty())
      factor = map(factor, [&](Value x) { return select(rows_.inside(0), x, 0.0); });
    rows_.unpack_after(factor.slots(0, 1));
    const Tile along = map(of.covariance * factor, [](Value x) { return x * -1.0; });
    const Tile scale = of.power ? factor * *of.power : factor;
    rows_.sweep([&] {
      for (int side = 0; side < sides_; ++side) {
        const Tile unit = input(of, side) * factor;
        const Tile across = multiply_add(unit, along, centred_ ? g(side) - *of.mean_of_g : g(side));
        rows_.write(on("out", side), rows_.has("dresidual")
                                         ? multiply_add(across, scale, rows_.read("dresidual"))
                                         : across * scale);
        if (const auto found = sums_.find(on("dweight", side)); found != sums_.end())
          found->second = multiply_add(unit, dout(side), found->second);
        if (rows_.has("dbias")) sums_["dbias"] = sums_["dbias"] + dout(side);
      }
    });
  }

  RowKernel& rows_;
  bool centred_;
  int sides_;
  std::map<std::string, Tile> sums_;  // of this thread's columns, over its turns
  Carried carried_;
  std::array<Tile, 2> turned_;
};

// A row of this job runs down a column of the norm.
void sum_weight_terms(RowKernel& rows) {
  rows.write_one("out", rows.sum([&] {
    Tile x = rows.read("x");
    if (rows.has("residual")) x = x + rows.read("residual");
    x = x * rows.read("power");
    if (rows.has("mean")) x = x - rows.read("mean") - rows.read("rest");
    return x * rows.read("factor") * rows.read("grad");
  }));
}

void sum_partials(RowKernel& rows) {
  std::vector<RowKernel::Piece> pieces = {[&] { return rows.read("x"); }};
  if (rows.has("x2")) pieces.emplace_back([&] { return rows.read("x2"); });
  rows.fetch({"x", "x2"});
  const std::vector<Tile> all = rows.sums(pieces, false);
  for (size_t i = 0; i < all.size(); ++i) rows.write_one(i == 0 ? "out" : "out2", all[i]);
}

void norm_gradients(RowKernel& rows) {
  const size_t function = rows.function_among(
      {"rms_norm_backward", "layer_norm_backward", "norm_weight_terms", "norm_partials"});
  if (function < 2) return NormGradients(rows, function == 1).build();
  function == 2 ? sum_weight_terms(rows) : sum_partials(rows);
}

const Family& norm_gradients_family() {
  static const Family family = row_family("norm_backward", norm_gradients);
  return family;
}

void check_norm_gradients(Call& call) {
  const TensorArg& x = check_norm_inputs(call);
  require_dout(call, x.shape);
  require_float_broadcast(call, "dresidual", x.shape);
  state_gradient(call, "dx", x);
  for (const auto& [gradient, of] : {std::pair{"dweight", "weight"}, {"dbias", "bias"}}) {
    const bool frozen = call.get<bool>("frozen_weight") && of == std::string_view("weight");
    if (const TensorArg* tensor = call.find(of); tensor && !frozen)
      require_float(gradient, call.output(gradient, tensor->dtype, tensor->shape, false).dtype);
    else if (call.has(gradient))
      fail("{} is given, but {}.", gradient,
           frozen ? "frozen_weight is set" : format("{} is not", of));
  }
}

// The launches of one call.
class NormGradientsPlan {
 public:
  NormGradientsPlan(const Call& call, const Call* rotary)
      : call_(call),
        rotary_(rotary),
        shape_(call["x"].shape),
        centred_(call.operation().name == "layer_norm_backward") {
    for (const char* name : {"dweight", "dbias"})
      if (call.has(name)) summed_.emplace_back(name);
  }

  std::vector<Candidate> candidates(const Machine& machine) const {
    Planner scratch(machine, 0);
    std::vector<Candidate> all;
    if (sums_in_turns()) all = turn_candidates(job_in_turns(partials(scratch, 2)));
    if (!all.empty() || rotary_) return all;
    all = row_candidates(job_with(statistics(scratch)), machine);
    for (Candidate& each : all)
      for (const std::string& name : summed_)
        each.work.push_back(streaming(call_["dout"].size_in_bytes() * (name == "dbias" ? 1 : 2)));
    return all;
  }

  void add(Planner& planner, const RowConfig& config) const {
    if (call_["x"].elements() == 0) {
      for (const std::string& name : summed_) add_clear(planner, call_[name]);
    } else if (config.resident > 0) {
      add_in_turns(planner, config);
    } else {
      const std::optional<TensorArg> kept = statistics(planner);
      add_rows(planner, job_with(kept), config);
      if (kept) add_weight_terms(planner, *kept);
      if (call_.has("dbias")) add_sum_to(planner, call_["dout"], call_["dbias"]);
    }
  }

 private:
  bool sums_in_turns() const {
    const auto is_row = [&](const std::string& name) {
      const TensorArg& tensor = call_[name];
      return tensor.rank() > 0 && tensor.size(-1) == shape_.back() &&
             tensor.elements() == shape_.back();
    };
    return (rotary_ || !summed_.empty()) && shape_.back() > 0 &&
           std::ranges::all_of(summed_, is_row) && (!call_.has("weight") || is_row("weight"));
  }

  // Calls `add` with the name and view of each side of a tensor.
  void by_sides(const std::string& name, const TensorArg& tensor,
                const std::function<void(const std::string&, const TensorArg&)>& add) const {
    if (!rotary_) return add(name, tensor);
    const int64_t half = shape_.back() / 2;
    add(name, narrowed(tensor, -1, 0, half));
    add(name + "2", narrowed(tensor, -1, half, half));
  }

  RowJob job_with(const std::optional<TensorArg>& kept) const {
    RowJob job{&norm_gradients_family(), RowJob::Kind::Whole, shape_, call_.operation().name};
    if (rotary_) job.shape.back() /= 2;
    for (const auto& [name, port] : {std::pair{"x", "x"},
                                     {"residual", "residual"},
                                     {"grad", "dout"},
                                     {"weight", "weight"},
                                     {"dresidual", "dresidual"},
                                     {"out", "dx"}})
      if (call_.has(port))
        by_sides(name, call_[port],
                 [&](const std::string& side, const TensorArg& view) { job.add(side, view); });
    if (rotary_) add_rotary_tables(job, *rotary_);
    if (kept) job.add_beside("statistics", *kept);
    job.invariant = is_batch_invariant(call_);
    job.summaries = centred_ ? 2 : 1;
    job.passes = job.summaries + 1;
    job.effort = 2;
    job.held = 3;
    job.add_real("count", static_cast<double>(shape_.back()));
    job.add_real("eps", call_.get("eps", centred_ ? 1e-5 : 1e-6));
    if (const double offset = call_.get<double>("offset"); offset != 0)
      job.add_real("offset", offset);
    return job;
  }

  std::vector<TensorArg> partials(Planner& planner, int64_t workgroups) const {
    std::vector<TensorArg> all;
    for (size_t i = 0; i < summed_.size(); ++i)
      all.push_back(planner.workspace(DType::F32, {workgroups, shape_.back()}));
    return all;
  }

  RowJob job_in_turns(const std::vector<TensorArg>& parts) const {
    RowJob job = job_with({});
    job.sums_columns = true;
    for (size_t i = 0; i < parts.size(); ++i)
      by_sides(summed_[i], parts[i],
               [&](const std::string& side, const TensorArg& view) { job.add_table(side, view); });
    return job;
  }

  void add_in_turns(Planner& planner, const RowConfig& config) const {
    if (!sums_in_turns())
      fail("resident is for the gradient of a weight or bias that all rows share.");
    const int64_t workgroups =
        resident_workgroups(call_["x"].elements() / shape_.back(), config, planner.machine);
    const std::vector<TensorArg> parts = partials(planner, workgroups);
    add_rows(planner, job_in_turns(parts), config);
    if (parts.empty()) return;

    RowJob job{&norm_gradients_family(),
               RowJob::Kind::Reduction,
               {shape_.back(), workgroups},
               "norm_partials"};
    job.auxiliary = true;
    for (size_t i = 0; i < parts.size(); ++i) {
      TensorArg result = call_[summed_[i]];
      while (result.rank() > 1) result = without_axis(result, 0);
      job.add(i == 0 ? "x" : "x2", with_axis_last(parts[i], 0));
      job.add_beside(i == 0 ? "out" : "out2", with_axis(result, -1));
    }
    // Each thread has all of its loads in flight at once, and each workgroup a few columns.
    const int lanes = std::min(power_of_two_from(static_cast<int>(workgroups)), 128);
    const auto chunks = static_cast<int>(ceil_div<int64_t>(workgroups, lanes));
    add_rows(planner, job,
             RowConfig{lanes, std::max(64 / lanes, 4), std::min(chunks, 16), chunks > 16});
  }

  std::optional<TensorArg> statistics(Planner& planner) const {
    if (!call_.has("dweight")) return std::nullopt;
    Extents shape = shape_;
    shape.back() = centred_ ? 4 : 2;
    return planner.workspace(DType::F32, shape);
  }

  // One kernel sums along the longest axis that repeats the weight, and a sum takes any others.
  void add_weight_terms(Planner& planner, const TensorArg& kept) const {
    TensorArg result = call_["dweight"];
    Extents shape = shape_;
    shape.insert(shape.begin(), 1);
    while (result.rank() < std::ssize(shape)) result = with_axis(result, 0);
    int axis = 0;
    for (int i = 1; i < result.rank(); ++i)
      if (result.size(i) == 1 && shape[i] > shape[axis]) axis = i;
    const auto along = [&](const TensorArg& tensor) {
      return with_axis_last(stretched(tensor, shape), axis);
    };
    RowJob job{&norm_gradients_family(), RowJob::Kind::Reduction, along(call_["x"]).shape,
               "norm_weight_terms"};
    job.held = 3;
    job.add("x", along(call_["x"]));
    job.add("grad", along(call_["dout"]));
    if (call_.has("residual")) job.add("residual", along(call_["residual"]));
    for (int i = 0; i < kept.size(-1); ++i)
      job.add(kStatistics[i], along(narrowed(kept, -1, i, 1)));
    const RowConfig config = row_config(job, planner.machine);
    result = with_axis_last(result, axis);
    Extents parts = job.shape;
    parts.back() = config.split;
    const TensorArg sums = parts == result.shape ? result : planner.workspace(DType::F32, parts);
    job.add_beside("out", sums);
    add_rows(planner, job, config);
    if (parts != result.shape) add_sum_to(planner, sums, result);
  }

  const Call& call_;
  const Call* rotary_;
  Extents shape_;
  bool centred_;
  std::vector<std::string> summed_;  // those of dweight and dbias that the call has
};

Operation norm_gradients_operation(std::string name, std::string sample) {
  using enum Port::Role;
  return {.name = std::move(name),
          .ports = {{"dout"},
                    {"x"},
                    {.name = "weight", .optional = true},
                    {.name = "bias", .optional = true},
                    {.name = "residual", .optional = true},
                    {.name = "dresidual", .optional = true},
                    {"dx", Output},
                    {"dweight", Output, true},
                    {"dbias", Output, true}},
          .options = {{"eps", OptionKind::Real},
                      {"offset", OptionKind::Real},
                      {"out_dtype", OptionKind::Type},
                      {"frozen_weight", OptionKind::Flag},
                      kBatchInvariant},
          .check = check_norm_gradients,
          .candidates =
              [](const Call& call, const Machine& machine) {
                return NormGradientsPlan(call, nullptr).candidates(machine);
              },
          .plan =
              [](const Call& call, const Settings& config, Planner& planner) {
                NormGradientsPlan(call, nullptr).add(planner, config.as<RowConfig>());
              },
          .families = {&norm_gradients_family()},
          .samples = {std::move(sample)}};
}

}  // namespace

bool add_norm_backward_after_rotary(Planner& planner, const Call& norm, const Call& rotary,
                                    const Settings& config) {
  const NormGradientsPlan plan(norm, &rotary);
  const std::vector<Candidate> all = plan.candidates(planner.machine);
  if (all.empty()) return false;
  plan.add(planner,
           (config.empty() ? ranked(all, planner.machine)[0].config : config).as<RowConfig>());
  return true;
}

Operation rms_norm_backward_operation() {
  return norm_gradients_operation(
      "rms_norm_backward",
      "dout=bf16[8192,2048] x=bf16[8192,2048] weight=bf16[2048] dresidual=bf16[8192,2048]");
}

Operation layer_norm_backward_operation() {
  return norm_gradients_operation(
      "layer_norm_backward", "dout=f16[8192,768] x=f16[8192,768] weight=f32[768] bias=f32[768]");
}

}  // namespace rocke
