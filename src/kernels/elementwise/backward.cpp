// The backward pass of elementwise, in one pass: dx = dout df/dx, and dy = dout df/dy. The gradient
// of an operand that broadcasts goes to the workspace as f32, and is then summed.
#include <numbers>
#include <numeric>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/functions.h"
#include "kernels/rowwise/arranged.h"
#include "kernels/rowwise/gradients.h"
#include "support/error.h"
#include "support/text.h"
#include "tile/activation.h"

namespace rocke {
namespace {

using namespace tile;

// Unlike s (1 - s), this keeps its digits where the sigmoid is near 1.
Value sigmoid_slope(Value x) {
  const Value small = ir::exp(ir::magnitude(x) * -1.0);
  const Value inverse = ir::each(Opcode::Rcp, small + 1.0);
  return small * inverse * inverse;
}

// At a tie each operand gets half, as in PyTorch.
Value share_of_larger(Value own, Value other, Value dout) {
  return select(own < other, 0.0, select(equal(own, other), dout * 0.5, dout));
}

// An empty result stands for the forward function's own.
ActivationGradients gradients_of(std::string_view name, Value x, Value y, Value dout) {
  using enum Activation;
  for (const Activation each : {Relu, Gelu, GeluTanh, Silu, Relu2})
    if (name == tile::name(each)) return activate_backward(each, x, dout);
  for (const auto& [gate, each] :
       {std::pair{"swiglu", Silu}, {"geglu", Gelu}, {"geglu_tanh", GeluTanh}})
    if (name == gate) return activate_gated_backward(each, {}, x, y, dout);
  if (name == "sigmoid") return {.dx = dout * sigmoid_slope(x)};
  if (name == "tanh") return {.dx = dout * (sigmoid_slope(x * 2.0) * 4.0)};
  if (name == "erf") return {.dx = dout * (ir::exp(x * x * -1.0) * (2 * std::numbers::inv_sqrtpi))};
  if (name == "exp") return {.dx = dout * ir::exp(x)};
  if (name == "log") return {.dx = dout / x};
  if (name == "sqrt") return {.dx = dout * (ir::rsqrt(x) * 0.5)};
  if (name == "rsqrt") return {.dx = dout * (ir::rsqrt(x) * -0.5) / x};
  if (name == "abs") return {.dx = select(x > 0.0, dout, select(x < 0.0, dout * -1.0, 0.0))};
  if (name == "neg") return {.dx = dout * -1.0};
  if (name == "add") return {{}, dout, dout};
  if (name == "sub") return {{}, dout, dout * -1.0};
  if (name == "mul") return {{}, dout * y, dout * x};
  if (name == "div") return {{}, dout / y, dout * (x / y / y) * -1.0};
  if (name == "maximum") return {{}, share_of_larger(x, y, dout), share_of_larger(y, x, dout)};
  if (name == "minimum") return {{}, share_of_larger(y, x, dout), share_of_larger(x, y, dout)};
  ensure(name == "leaky_relu", "a function of elementwise has no derivative");
  return {{}, select(x > 0.0, dout, dout * y), select(x > 0.0, 0.0, dout * x)};
}

void elementwise_gradients(RowKernel& rows) {
  const std::vector<std::string_view> names = elementwise_names();
  const std::string_view name = names[rows.function_among(names)];
  rows.sweep([&] {
    const Tile dout = rows.read("grad"), x = rows.read("x");
    const Tile y = operand_count(name) == 2 ? rows.read("y") : x;
    std::vector<Value> results, dx, dy;
    for (size_t i = 0; i < x.chunks().size(); ++i) {
      const auto found = gradients_of(name, x.chunks()[i], y.chunks()[i], dout.chunks()[i]);
      results.push_back(found.result);
      dx.push_back(found.dx);
      dy.push_back(found.dvalue);
    }
    if (rows.has("out")) rows.write("out", {x.layout(), dx});
    if (rows.has("y_out") && dy[0]) rows.write("y_out", {x.layout(), dy});
    if (rows.has("activated_out"))
      rows.write("activated_out", results[0] ? Tile(x.layout(), results) : apply_function(rows));
  });
}

const Family& gradients_family() {
  static const Family family = row_family("activation_backward", elementwise_gradients);
  return family;
}

void check_gradients(Call& call) {
  const Extents shape = checked_function(call);
  require_dout(call, shape);
  const std::string only = call.get<std::string>("only");
  if (call.has("only") && (!call.has("y") || (only != "dx" && only != "dy")))
    fail("only is dx or dy, and is for a call with the tensor y.");
  for (const auto& [gradient, operand] : {std::pair{"dx", "x"}, {"dy", "y"}}) {
    if (call.has(operand) && (only.empty() || only == gradient))
      state_gradient(call, gradient, call[operand]);
    else if (call.has(gradient))
      fail("{} is given, but this call does not compute it.", gradient);
  }
  if (call.get<bool>("return_activated") || call.has("activated"))
    require_float("activated", call.output("activated", call["dout"].dtype, shape, false).dtype);
}

// Each of `sums` is a gradient in the workspace, and the result that it is summed to.
RowJob gradients_job(const Call& call, Planner& planner,
                     std::vector<std::array<TensorArg, 2>>& sums) {
  const std::vector<TensorArg> inputs = function_inputs(call);
  const Extents& shape = call["dout"].shape;
  RowJob job{&gradients_family(), RowJob::Kind::Elements, shape,
             normalized(call.get<std::string>("function"))};
  const auto add_result = [&](const char* name, const TensorArg& result) {
    if (result.elements() == call["dout"].elements()) return job.add(name, result);
    sums.push_back({planner.workspace(DType::F32, shape), result});
    job.add(name, sums.back()[0]);
  };
  if (inputs.size() == 2 && !call.has("y")) {
    job.add("out", narrowed(call["dx"], -1, 0, shape.back()));
    job.add("y_out", narrowed(call["dx"], -1, shape.back(), shape.back()));
  } else {
    if (call.has("dx")) add_result("out", call["dx"]);
    if (call.has("dy")) add_result("y_out", call["dy"]);
  }
  if (call.has("activated")) job.add("activated_out", call["activated"]);
  job.add("grad", call["dout"]);
  job.add("x", inputs[0]);
  if (inputs.size() > 1) job.add("y", inputs[1]);
  if (call.has("scalar")) job.add_real("y", call.get<double>("scalar"));
  return job.flattened();
}

// With up to six tensors a thread has loads enough in one run, and more only take its registers.
std::vector<Candidate> gradients_candidates(const Call& call, const Machine& machine) {
  Planner scratch(machine, 0);
  std::vector<std::array<TensorArg, 2>> sums;
  const RowJob job = gradients_job(call, scratch, sums);
  const ArrangedRows rows(job);
  const RowSpec& spec = rows.with(RowAccess::Plain).value();
  if (spec.width < 4 || rows.runs(spec) < 32) return row_candidates(job, machine);
  const int lanes = rows.runs(spec) >= 2048
                        ? 256
                        : std::max(static_cast<int>(std::gcd<int64_t>(rows.runs(spec), 256)), 32);
  const RowConfig config{lanes, rows.rows == 1 ? std::max(64 / lanes, 1) : 256 / lanes, 1};
  return {{Settings::of(config, 3), work_of(rows, rows.configured(config), machine)}};
}

void plan_gradients(const Call& call, const Settings& config, Planner& planner) {
  std::vector<std::array<TensorArg, 2>> sums;
  add_rows(planner, gradients_job(call, planner, sums), config);
  for (const auto& [from, to] : sums) add_sum_to(planner, from, to);
}

}  // namespace

Operation activation_backward_operation() {
  using enum Port::Role;
  return {.name = "activation_backward",
          .ports = {{"dout"},
                    {"x"},
                    {.name = "y", .optional = true},
                    {"dx", Output, true},
                    {"dy", Output, true},
                    {"activated", Output, true}},
          .options = {{"function", OptionKind::Text},
                      {"scalar", OptionKind::Real},
                      {"out_dtype", OptionKind::Type},
                      {"only", OptionKind::Text},
                      {"return_activated", OptionKind::Flag},
                      kBatchInvariant},
          .check = check_gradients,
          .candidates = gradients_candidates,
          .plan = plan_gradients,
          .families = {&gradients_family()},
          .samples = {"dout=bf16[4096,4096] x=bf16[4096,8192] function=swiglu"}};
}

}  // namespace rocke
