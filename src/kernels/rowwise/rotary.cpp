// Rotary position embedding: pairs of a head's elements turn by angles that a table gives. In one
// pass, (a, b) becomes (a cos - b sin, b cos + a sin). A copy moves the elements that do not turn.
// With a norm each element needs all of its head, and the kernel that writes to caches runs
// instead.
//
// The backward pass turns dout by the opposite angles, and then takes it through any norm.
#include "kernels/rowwise/rotary.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/attention/append.h"
#include "kernels/attention/prepare.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/rowwise/gradients.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

// Neighbours that turn together move as one integer, named for the type of its halves.
const std::vector<std::string_view> kFunctions = {"rotary", "rotary_f16_pairs", "rotary_bf16_pairs",
                                                  "rotary_f32_pairs", "rotary_two_heads"};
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

std::array<Tile, 2> rotated(RowKernel& rows, const Tile& a, const Tile& b, const Tile& cos,
                            Tile sin) {
  if (rows.has("direction")) sin = sin * rows.read("direction");
  return {a * cos - b * sin, b * cos + a * sin};
}

// A thread takes the same pairs of two heads, which share its tables and most of its addresses.
// The two are the rows of tables of their own.
void rotate_two_heads(RowKernel& rows) {
  Builder& b = rows.builder();
  std::vector<std::array<Tile, 2>> heads;
  for (const Value head : {b.integer(0), b.integer(1)})
    heads.push_back({rows.look_up("x", head, {}), rows.look_up("x2", head, {})});
  const Tile cos = read_rotary_table(rows, "cos"), sin = read_rotary_table(rows, "sin");
  for (const auto& [one, other] : heads) {
    const auto [first, second] =
        rotated(rows, convert(one, DType::F32), convert(other, DType::F32), cos, sin);
    rows.write("out", first);
    rows.write("out2", second);
    for (const char* name : {"out", "out2"}) rows.redirect(name, b.integer(1), {});
  }
}

void rotary(RowKernel& rows) {
  const size_t pairs = rows.function_among(kFunctions);
  if (pairs > kHalves.size()) return rotate_two_heads(rows);
  rows.sweep([&] {
    const Tile a = pairs ? half_of(rows.read_raw("x"), 0, kHalves[pairs - 1]) : rows.read("x");
    const Tile b = pairs ? half_of(rows.read_raw("x"), 1, kHalves[pairs - 1]) : rows.read("x2");
    const Tile cos = read_rotary_table(rows, "cos");
    const auto [first, second] = rotated(rows, a, b, cos, read_rotary_table(rows, "sin"));
    if (pairs) return rows.write("out", paired(first, second, kHalves[pairs - 1]));
    rows.write("out", first);
    rows.write("out2", second);
  });
}

// `turned` names the tensor that turns.
void check_rotation(const Call& call, std::string_view turned) {
  const TensorArg& x = call[turned];
  require_float(turned, x.dtype);
  if (x.rank() < 3)
    fail("{} has shape {}, but must be [..., sequence, heads, dim].", turned, shape_text(x.shape));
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
}

void check_rotary(Call& call) {
  check_rotation(call, "x");
  call.output("out", call["x"].dtype, call["x"].shape);
}

void check_rotary_gradients(Call& call) {
  check_rotation(call, "dout");
  if (call.has("x") != call.has("norm_weight"))
    fail("x is needed for the norm alone, so give both x and norm_weight, or neither.");
  const TensorArg& x = call[call.has("x") ? "x" : "dout"];
  require_float("x", x.dtype);
  require_dout(call, x.shape);
  call.output("dx", x.dtype, x.shape);
  if (const TensorArg* weight = call.find("norm_weight");
      weight && !call.get<bool>("frozen_weight"))
    require_float("dnorm_weight",
                  call.output("dnorm_weight", weight->dtype, weight->shape, false).dtype);
  else if (call.has("dnorm_weight"))
    fail("dnorm_weight is given, but {}.", weight ? "frozen_weight is set" : "norm_weight is not");
}

// `pairs` neighbours as one element each.
TensorArg as_pairs(TensorArg tensor, int64_t pairs) {
  tensor.dtype = bytes(tensor.dtype) == 2 ? DType::I32 : DType::I64;
  tensor.shape.back() = pairs;
  for (int axis = 0; axis + 1 < tensor.rank(); ++axis) tensor.strides[axis] /= 2;
  return tensor;
}

RowJob turning_job(const Call& call, const TensorArg& x, const TensorArg& out) {
  const int64_t pairs = call["cos"].size(1);
  const bool interleaved = call.get<bool>("interleaved");
  const bool joined =
      interleaved && x.dtype == out.dtype && run_width(x, 2) == 2 && run_width(out, 2) == 2;
  RowJob job{call.operation().families[0], RowJob::Kind::Elements, x.shape,
             joined ? format("rotary_{}_pairs", name(x.dtype)) : "rotary"};
  job.shape.back() = pairs;
  const bool backward = call.operation().name == "rotary_backward";
  const bool two_heads = backward && !interleaved && x.size(-2) > 0 && x.size(-2) % 2 == 0;
  if (two_heads) {
    job.function = "rotary_two_heads";
    job.shape.end()[-2] /= 2;
  }
  const auto add = [&](const std::string& port, const TensorArg& view) {
    if (!two_heads) return job.add(port, view);
    const TensorArg parts = split_axis(view, -2, job.shape.end()[-2]);
    std::vector<int> order(parts.rank());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin(), order.end() - 3, order.end() - 2);
    job.add_table(port, permuted(parts, order));
  };
  for (const auto& [port, tensor] : {std::pair{"x", x}, {"out", out}}) {
    const int step = interleaved ? 2 : 1;
    add(port, joined ? as_pairs(tensor, pairs) : narrowed(tensor, -1, 0, pairs, step));
    if (!joined)
      add(format("{}2", port), narrowed(tensor, -1, interleaved ? 1 : pairs, pairs, step));
  }
  add_rotary_tables(job, call);
  if (backward) job.add_real("direction", -1);
  return job;
}

void add_turning(Planner& planner, const Call& call, const TensorArg& x, const TensorArg& out,
                 const Settings& config) {
  add_rows(planner, turning_job(call, x, out), config);
  const int64_t turned = 2 * call["cos"].size(1);
  const int64_t rest = x.size(-1) - turned;
  add_copy(planner, narrowed(x, -1, turned, rest), narrowed(out, -1, turned, rest));
}

// With one axis in place of all but its last `kept`, if their strides allow that.
std::optional<TensorArg> with_one_batch(const TensorArg& tensor, int kept) {
  return merged_axes(tensor, 0, std::max(tensor.rank() - kept, 0));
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
  add_turning(planner, call, call["x"], call["out"], config);
}

void plan_rotary_gradients(const Call& call, const Settings& config, Planner& planner) {
  const TensorArg& dout = call["dout"];
  if (!call.has("norm_weight")) return add_turning(planner, call, dout, call["dx"], config);
  Call norm(operation("rms_norm_backward"));
  for (const char* port : {"dout", "x", "dx"}) norm.set(port, call[port]);
  norm.set("weight", call["norm_weight"]);
  if (call.has("dnorm_weight")) norm.set("dweight", call["dnorm_weight"]);
  norm.set_option("frozen_weight", !call.has("dnorm_weight"));
  norm.set_option("eps", call.get("norm_eps", 1e-6));
  norm.set_option("offset", call.get<double>("norm_offset"));
  norm.set_option(kBatchInvariant.name, is_batch_invariant(call));
  const bool by_halves = 2 * call["cos"].size(1) == dout.size(-1) && !call.get<bool>("interleaved");
  if (by_halves && !is_batch_invariant(call) &&
      add_norm_backward_after_rotary(planner, norm, call, config))
    return;
  norm.set("dout", planner.workspace(DType::F32, dout.shape));
  add_turning(planner, call, dout, norm["dout"], {});
  planner.run(norm, config);
}

const Family& rotary_family() {
  static const Family family = row_family("rotary", rotary);
  return family;
}

// With a norm there is nothing to choose. It moves so many tensors of the size of `turned`.
std::vector<Candidate> rotary_candidates(const Call& call, const Machine& machine,
                                         const TensorArg& turned, const TensorArg& out,
                                         int tensors) {
  if (!call.has("norm_weight")) return row_candidates(turning_job(call, turned, out), machine);
  return {{.work = {streaming(tensors * turned.size_in_bytes())}}};
}

}  // namespace

void add_rotary_tables(RowJob& job, const Call& call) {
  for (const char* port : {"cos", "sin"}) {
    if (call.has("positions"))
      job.add_table(port, call[port]);
    else
      job.add(port, with_axis(narrowed(call[port], 0, 0, job.shape.end()[-3]), 1));
  }
  if (!call.has("positions")) return;
  job.add_beside("positions", with_axis(with_axis(call["positions"], -1), -1));
  job.add_integer("table_rows", call["cos"].size(0));
}

Tile read_rotary_table(RowKernel& rows, std::string_view name) {
  if (!rows.has("positions")) return rows.read(name);
  const Value position = wide(rows.read_one("positions", rows.builder().integer(0)).slots(0, 1));
  const Value valid = (position >= 0) & (position < wide(rows.number("table_rows")));
  return map(convert(rows.look_up(name, position, valid), DType::F32),
             [&](Value x) { return select(valid, x, double{NAN}); });
}

Operation rotary_operation() {
  return {.name = "rotary",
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
          .candidates =
              [](const Call& call, const Machine& machine) {
                return rotary_candidates(call, machine, call["x"], call["out"], 2);
              },
          .plan = plan,
          .families = {&rotary_family(), &attention::append_family()},
          .samples = {"x=bf16[4,2048,32,128] cos=f32[2048,64] sin=f32[2048,64]",
                      "x=f16[512,8,128] cos=f16[8192,64] sin=f16[8192,64] "
                      "positions=i64[512] interleaved=yes",
                      "x=bf16[2,64,8,128] cos=bf16[64,32] sin=bf16[64,32] norm_weight=bf16[128]"}};
}

Operation rotary_backward_operation() {
  using enum Port::Role;
  return {.name = "rotary_backward",
          .ports = {{"dout"},
                    {"cos"},
                    {"sin"},
                    {.name = "positions", .optional = true},
                    {.name = "x", .optional = true},
                    {.name = "norm_weight", .optional = true},
                    {"dx", Output},
                    {"dnorm_weight", Output, true}},
          .options = {{"interleaved", OptionKind::Flag},
                      {"norm_eps", OptionKind::Real},
                      {"norm_offset", OptionKind::Real},
                      {"frozen_weight", OptionKind::Flag},
                      kBatchInvariant},
          .check = check_rotary_gradients,
          .candidates =
              [](const Call& call, const Machine& machine) {
                return rotary_candidates(call, machine, call["dout"], call["dx"], 3);
              },
          .plan = plan_rotary_gradients,
          .families = {&rotary_family()},
          .samples = {"dout=bf16[4,2048,32,64] cos=f32[2048,32] sin=f32[2048,32]"}};
}

}  // namespace rocke
