// Functions of one or two tensors, element by element, with broadcasting. They work in f32.

#include "kernels/elementwise/functions.h"

#include <algorithm>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "support/error.h"
#include "tile/activation.h"

namespace rocke {
namespace {

using namespace tile;

enum class Takes : uint8_t { One, Two, Gate };  // a gate's two may be the halves of x's rows

struct Function {
  std::string_view name;
  Takes takes;
  Value (*apply)(Value x, Value y);
};

template <Activation kind>
Value activated(Value x, Value y) {
  const Value result = activate(kind, x, Underflow::Gradual);
  return y ? result * y : result;
}

template <Opcode code>
Value by_op(Value x, Value) {
  return ir::each(code, x);
}

template <Value (*function)(Value)>
Value by_function(Value x, Value) {
  return function(x);
}

using enum Takes;
constexpr auto kFunctions = std::to_array<Function>({
    {"relu", One, activated<Activation::Relu>},
    {"gelu", One, activated<Activation::Gelu>},
    {"gelu_tanh", One, activated<Activation::GeluTanh>},
    {"silu", One, activated<Activation::Silu>},
    {"sigmoid", One, by_function<ir::sigmoid>},
    {"tanh", One, by_function<ir::tanh>},
    {"erf", One, by_function<ir::erf>},
    {"exp", One, by_function<ir::exp>},
    {"log", One, by_function<ir::log>},
    {"sqrt", One, by_op<Opcode::Sqrt>},
    {"rsqrt", One, by_function<ir::rsqrt>},
    {"abs", One, by_op<Opcode::Fabs>},
    {"neg", One, by_op<Opcode::Fneg>},
    {"add", Two, [](Value x, Value y) { return x + y; }},
    {"sub", Two, [](Value x, Value y) { return x - y; }},
    {"mul", Two, [](Value x, Value y) { return x * y; }},
    {"div", Two, [](Value x, Value y) { return x / y; }},
    {"maximum", Two, larger},
    {"minimum", Two, smaller},
    {"relu2", One, activated<Activation::Relu2>},
    {"leaky_relu", Two, [](Value x, Value slope) { return select(x < 0.0, x * slope, x); }},
    {"swiglu", Gate, activated<Activation::Silu>},
    {"geglu", Gate, activated<Activation::Gelu>},
    {"geglu_tanh", Gate, activated<Activation::GeluTanh>},
});

const Function& function_of(const RowKernel& rows) {
  return kFunctions.at(rows.function_among(elementwise_names()));
}

const Function& function_of(const Call& call) {
  size_t index = 0;
  Setting("function", index, elementwise_names()).read(call.get<std::string>("function"));
  return kFunctions.at(index);
}

void elementwise(RowKernel& rows) {
  if (function_of(rows).takes == Gate) rows.fit_waves(8);
  rows.sweep([&] { rows.write("out", apply_function(rows)); });
}

void check(Call& call) {
  const Extents shape = checked_function(call);
  const DType x = call["x"].dtype, y = call.has("y") ? call["y"].dtype : x;
  const DType dtype = call.output("out", result_type(call, x == y ? x : DType::F32), shape).dtype;
  if (dtype == DType::FP4E2M1 || dtype == DType::FP4E2M1X2)
    fail<TypeError>("a result in 4-bit floats needs scales. Give group=32.");
  if (!is_quantized(dtype)) require_float("a result that is not int8 or an 8-bit float", dtype);
}

}  // namespace

std::vector<std::string_view> elementwise_names() {
  std::vector<std::string_view> all;
  for (const Function& each : kFunctions) all.push_back(each.name);
  return all;
}

int operand_count(std::string_view function) {
  return std::ranges::find(kFunctions, function, &Function::name)->takes == One ? 1 : 2;
}

Tile apply_function(RowKernel& rows) {
  const Function& function = function_of(rows);
  const Tile x = rows.read("x");
  return function.takes == One ? map(x, [&](Value each) { return function.apply(each, {}); })
                               : map(x, rows.read("y"), function.apply);
}

std::vector<TensorArg> function_inputs(const Call& call) {
  const Function& function = function_of(call);
  const TensorArg& x = call["x"];
  const int others = call.has("y") + call.has("scalar");
  if (others > (function.takes == One ? 0 : 1) || (function.takes == Two && others == 0))
    fail<TypeError>("{} takes {}.", function.name,
                    function.takes == One ? "one operand" : "two operands");
  if (call.has("y")) return {x, call["y"]};
  if (function.takes != Gate || others > 0) return {x};
  if (x.rank() == 0 || x.size(-1) % 2 != 0)
    fail("x has shape {}, but {} splits its last axis in halves.", shape_text(x.shape),
         function.name);
  const int64_t half = x.size(-1) / 2;
  return {narrowed(x, -1, 0, half), narrowed(x, -1, half, half)};
}

Extents checked_function(const Call& call) {
  const std::vector<TensorArg> inputs = function_inputs(call);
  const TensorArg& x = inputs.front();
  const TensorArg& y = inputs.back();
  require_float("x", x.dtype);
  require_float("y", y.dtype);
  const std::optional<Extents> shape = broadcast_shapes(x.shape, y.shape);
  if (!shape)
    fail("the shapes {} and {} do not broadcast.", shape_text(x.shape), shape_text(y.shape));
  return *shape;
}

Operation elementwise_operation() {
  static const Family family = row_family("elementwise", elementwise);
  return row_operation({.name = "elementwise",
                        .ports = {{.name = "x", .in_place = true},
                                  {.name = "y", .optional = true, .in_place = true},
                                  {"out", Port::Role::Output}},
                        .options = {{"function", OptionKind::Text},
                                    {"scalar", OptionKind::Real},
                                    {"out_dtype", OptionKind::Type}},
                        .check = check,
                        .families = {&family},
                        .samples = {"x=bf16[32768,4096] y=bf16[4096] function=add",
                                    "x=f16[4096,8192] function=swiglu"}},
                       [](const Call& call) {
                         const std::vector<TensorArg> inputs = function_inputs(call);
                         RowJob job{&family, RowJob::Kind::Elements, call["out"].shape,
                                    std::string(function_of(call).name)};
                         job.add_ports(call, {"out"});
                         job.add("x", inputs[0]);
                         if (inputs.size() > 1) job.add("y", inputs[1]);
                         if (call.has("scalar")) job.add_real("y", call.get<double>("scalar"));
                         return job.flattened();
                       });
}

}  // namespace rocke
