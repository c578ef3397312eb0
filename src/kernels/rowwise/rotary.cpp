// Rotary position embedding: pairs of a head's elements turn by angles that a table gives. In one
// pass, (a, b) becomes (a cos - b sin, b cos + a sin). A copy moves the elements that do not turn.
// With a norm each element needs all of its head, and the kernel that writes to caches runs
// instead.
#include <cmath>

#include "kernels/attention/append.h"
#include "kernels/attention/prepare.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

// Neighbours that turn together move as one integer, named for the type of its halves.
const std::vector<std::string_view> kFunctions = {"rotary", "rotary_f16_pairs", "rotary_bf16_pairs",
                                                  "rotary_f32_pairs"};
constexpr std::array kHalves = {DType::F16, DType::BF16, DType::F32};

Tile half_of(const Tile& pairs, int which, DType dtype) {
  return map(pairs, [&](Value both) {
    const Value half = convert(both >> (which * bits(dtype)), bits_type(dtype));
    return convert(bitcast(half, half.type().with_element(dtype)), DType::F32);
  });
}

Tile paired(const Tile& first, const Tile& second, DType dtype) {
  return map(convert(first, dtype), convert(second, dtype), [&](Value a, Value b) {
    std::vector<Value> both;
    for (int i = 0; i < a.type().count; ++i) both.insert(both.end(), {slice(a, i), slice(b, i)});
    return bitcast(ir::pack(both),
                   a.type().with_element(bits(dtype) == 16 ? DType::I32 : DType::I64));
  });
}

void rotary(RowKernel& rows) {
  const size_t pairs = rows.function_among(kFunctions);
  const auto table = [&](std::string_view name) {
    if (!rows.has("positions")) return rows.read(name);
    const Value position = wide(rows.read_one("positions", rows.builder().integer(0)).slots(0, 1));
    const Value valid = (position >= 0) & (position < wide(rows.number("table_rows")));
    return map(convert(rows.look_up(name, position, valid), DType::F32),
               [&](Value x) { return select(valid, x, double{NAN}); });
  };
  rows.sweep([&] {
    const Tile a = pairs ? half_of(rows.read_raw("x"), 0, kHalves[pairs - 1]) : rows.read("x");
    const Tile b = pairs ? half_of(rows.read_raw("x"), 1, kHalves[pairs - 1]) : rows.read("x2");
    const Tile cos = table("cos");
    const Tile sin = table("sin");
    const Tile first = a * cos - b * sin;
    const Tile second = b * cos + a * sin;
    if (pairs) return rows.write("out", paired(first, second, kHalves[pairs - 1]));
    rows.write("out", first);
    rows.write("out2", second);
  });
}

void check_rotary(Call& call) {
  const TensorArg& x = call["x"];
  require_float("x", x.dtype);
  if (x.rank() < 3)
    fail("x has shape {}, but must be [..., sequence, heads, dim].", shape_text(x.shape));
  const TensorArg& cos = require_rank(call, "cos", 2, "[positions, pairs]");
  require_shape(call, "sin", cos.shape);
  for (const std::string_view name : {"cos", "sin"}) require_float(name, call[name].dtype);
  if (2 * cos.size(1) > x.size(-1))
    fail("cos has {} angles a position, but a head has only {} elements to pair.", cos.size(1),
         x.size(-1));
  if (const TensorArg* positions = call.find("positions")) {
    require_index("positions", positions->dtype);
    require_broadcast(call, "positions", Extents(x.shape.begin(), x.shape.end() - 2));
  } else if (cos.size(0) < x.size(-3)) {
    fail("cos has {} positions, but the sequence has {}.", cos.size(0), x.size(-3));
  }
  if (const TensorArg* weight = call.find("norm_weight")) {
    require_float("norm_weight", weight->dtype);
    require_shape(call, "norm_weight", {x.size(-1)});
    check_range("with norm_weight, the head size", x.size(-1), 1, attention::kMaxDim);
  }
  attention::Problem options;
  attention::read_norm_options(call, options);
  call.output("out", x.dtype, x.shape);
}

// `pairs` neighbours as one element each.
TensorArg as_pairs(TensorArg tensor, int64_t pairs) {
  tensor.dtype = bytes(tensor.dtype) == 2 ? DType::I32 : DType::I64;
  tensor.shape.back() = pairs;
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) tensor.strides[axis] /= 2;
  return tensor;
}

RowJob job_of(const Call& call) {
  const TensorArg& x = call["x"];
  const int64_t pairs = call["cos"].size(1);
  const bool interleaved = call.get<bool>("interleaved");
  const bool joined = interleaved && run_width(x, 2) == 2 && run_width(call["out"], 2) == 2;
  RowJob job{call.operation().families[0], RowJob::Kind::Elements, x.shape,
             joined ? format("rotary_{}_pairs", name(x.dtype)) : "rotary"};
  job.shape.back() = pairs;
  for (const char* port : {"x", "out"}) {
    const int step = interleaved ? 2 : 1;
    job.add(port, joined ? as_pairs(call[port], pairs) : narrowed(call[port], -1, 0, pairs, step));
    if (!joined)
      job.add(format("{}2", port), narrowed(call[port], -1, interleaved ? 1 : pairs, pairs, step));
  }
  for (const char* port : {"cos", "sin"}) {
    if (call.has("positions"))
      job.add_table(port, call[port]);
    else
      job.add(port, with_axis(narrowed(call[port], 0, 0, x.size(-3)), 1));
  }
  if (!call.has("positions")) return job;
  job.add_beside("positions", with_axis(with_axis(call["positions"], -1), -1));
  job.add_integer("table_rows", call["cos"].size(0));
  return job;
}

// With one axis in place of all but its last `kept`, if their strides allow that.
std::optional<TensorArg> with_one_batch(const TensorArg& tensor, int kept) {
  std::vector<JointAxis> axes;
  TensorArg rest = tensor;
  for (; rest.rank() > kept; rest = without_axis(rest, 0))
    axes.push_back({rest.size(0), {rest.stride(0)}});
  axes = folded(std::move(axes));
  if (axes.size() > 1) return std::nullopt;
  rest = with_axis(rest, 0);
  if (!axes.empty()) rest.shape[0] = axes[0].size, rest.strides[0] = axes[0].strides[0];
  return rest;
}

void plan_with_norm(const Call& call, Planner& planner) {
  using enum attention::Role;
  const TensorArg &x = call["x"], &out = call["out"];
  const auto dense_like = [&](const TensorArg& given) {
    return planner.workspace(given.dtype, given.shape);
  };
  const auto batched = [&](const TensorArg& given, int kept) {
    if (const std::optional<TensorArg> view = with_one_batch(given, kept)) return *view;
    const TensorArg copy = dense_like(given);
    add_copy(planner, given, copy);
    return with_one_batch(copy, kept).value();
  };
  const bool direct = with_one_batch(out, 3).has_value();
  const TensorArg result = direct ? out : dense_like(out);
  const auto dim = static_cast<int>(x.size(-1));
  attention::Problem p{.heads = x.size(-2),
                       .length_q = x.size(-3),
                       .positions = std::min<int64_t>(call["cos"].size(0), INT32_MAX),
                       .pairs = call["cos"].size(1),
                       .dims = {dim, dim},
                       .interleaved = call.get<bool>("interleaved")};
  attention::read_norm_options(call, p);
  p.tensors[Q] = attention::by_heads(batched(x, 3));
  p.tensors[Out] = attention::by_heads(batched(result, 3));
  p.tensors[QNorm] = with_axis(call["norm_weight"], 0);
  if (p.pairs > 0) {
    p.tensors[Cos] = call["cos"];
    p.tensors[Sin] = call["sin"];
    if (const TensorArg* positions = call.find("positions"))
      p.tensors[Positions] =
          batched(stretched(*positions, Extents(x.shape.begin(), x.shape.end() - 2)), 1);
  }
  attention::add_append(planner, p);
  if (!direct) add_copy(planner, result, out);
}

void plan(const Call& call, const Settings& config, Planner& planner) {
  if (call.has("norm_weight")) {
    if (!config.empty()) fail("with norm_weight it has no configuration to choose.");
    return plan_with_norm(call, planner);
  }
  add_rows(planner, job_of(call), config);
  const int64_t turned = 2 * call["cos"].size(1);
  const int64_t rest = call["x"].size(-1) - turned;
  add_copy(planner, narrowed(call["x"], -1, turned, rest), narrowed(call["out"], -1, turned, rest));
}

}  // namespace

Operation rotary_operation() {
  static const Family family = row_family("rotary", rotary);
  Operation op = row_operation(
      {.name = "rotary",
       .ports = {{.name = "x", .in_place = true},
                 {"cos"},
                 {"sin"},
                 {.name = "positions", .optional = true},
                 {"out", Port::Role::Output},
                 {.name = "norm_weight", .optional = true}},
       .options = {{"interleaved", OptionKind::Flag},
                   {"norm_eps", OptionKind::Real},
                   {"norm_offset", OptionKind::Real}},
       .check = check_rotary,
       .plan = plan,
       .families = {&family, &attention::append_family()},
       .samples = {"x=bf16[4,2048,32,128] cos=f32[2048,64] sin=f32[2048,64]",
                   "x=f16[512,8,128] cos=f16[8192,64] sin=f16[8192,64] "
                   "positions=i64[512] interleaved=yes",
                   "x=bf16[2,64,8,128] cos=bf16[64,32] sin=bf16[64,32] norm_weight=bf16[128]"}},
      job_of);
  op.candidates = [by_rows = op.candidates](const Call& call, const Machine& machine) {
    if (!call.has("norm_weight")) return by_rows(call, machine);
    return std::vector<Candidate>{{.work = {streaming(2 * call["x"].size_in_bytes())}}};
  };
  return op;
}

}  // namespace rocke
