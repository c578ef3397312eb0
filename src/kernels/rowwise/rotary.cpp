// Rotary position embedding: pairs of a head's elements turn by angles that a table gives. In one
// pass, (a, b) becomes (a cos - b sin, b cos + a sin). A copy moves the elements that do not turn.
#include <cmath>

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

void plan(const Call& call, const Settings& config, Planner& planner) {
  add_rows(planner, job_of(call), config);
  const int64_t turned = 2 * call["cos"].size(1);
  const int64_t rest = call["x"].size(-1) - turned;
  add_copy(planner, narrowed(call["x"], -1, turned, rest), narrowed(call["out"], -1, turned, rest));
}

}  // namespace

Operation rotary_operation() {
  static const Family family = row_family("rotary", rotary);
  return row_operation({.name = "rotary",
                        .ports = {{.name = "x", .in_place = true},
                                  {"cos"},
                                  {"sin"},
                                  {.name = "positions", .optional = true},
                                  {"out", Port::Role::Output}},
                        .options = {{"interleaved", OptionKind::Flag}},
                        .check = check_rotary,
                        .plan = plan,
                        .families = {&family},
                        .samples = {"x=bf16[4,2048,32,128] cos=f32[2048,64] sin=f32[2048,64]",
                                    "x=f16[512,8,128] cos=f16[8192,64] sin=f16[8192,64] "
                                    "positions=i64[512] interleaved=yes"}},
                       job_of);
}

}  // namespace rocke
