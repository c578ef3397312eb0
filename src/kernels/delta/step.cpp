// One token of the gated delta rule, on the row skeleton. A row is one value's column of the state,
// which its threads hold in registers from the one read to the one write:
//
//            keys
//   values | t0 t1 t2 .. |   1. decay the row by exp(g), and sum row * k: what it predicts of v
//          | ...         |   2. add k * beta * (v - that prediction), and sum row * q: the result
//                            3. write the row back
#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/delta/rule.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace delta;
using namespace tile;

// Where runs repeat their first element, one product serves them, and takes one register.
Tile times(const Tile& x, const Tile& y, bool repeated) {
  if (!repeated) return x * y;
  return map(x, y,
             [](Value a, Value b) { return splat(slice(a, 0) * slice(b, 0), a.type().count); });
}

Tile channel_decays(RowKernel& rows) {
  return map(rows.read("channel_g"), [&](Value g) {
    return rows.repeats("channel_g") ? splat(ir::exp(slice(g, 0)), g.type().count) : ir::exp(g);
  });
}

std::array<Tile, 2> inverse_lengths_of(RowKernel& rows, std::array<std::string_view, 2> names,
                                       bool repeated) {
  const auto squares = [&](int i) -> RowKernel::Piece {
    return [&, i] { return times(rows.read(names[i]), rows.read(names[i]), repeated); };
  };
  const std::vector<Tile> sums = rows.sums({squares(0), squares(1)}, repeated);
  const auto inverse = [&](int i) {
    return inverse_lengths(sums[i], rows.dtype(names[i]), rows.length(), [&](Value key) {
      return convert(rows.read_one(names[i], key), DType::F32);
    });
  };
  return {inverse(0), inverse(1)};
}

void step(RowKernel& rows) {
  Builder& b = rows.builder();
  const bool normalizes = rows.function_among({"delta_step", "delta_step_normalized"}) == 1;
  Value valid = b.integer(1, DType::I1);
  if (rows.has("slots")) {
    const Value slot = wide(rows.read_one("slots").slots(0, 1));
    valid = (slot >= 0) & (slot < wide(rows.number("pool")));
    rows.redirect("state", slot, valid);
  }
  const auto one = [&](std::string_view name) {
    return convert(rows.read_one(name), DType::F32).rearranged(rows.each_row(valid).layout(), 1);
  };
  const Tile decay = rows.has("g") ? map(one("g"), ir::exp) : Tile();
  const Tile beta = one("beta");
  const Tile v = one("v");
  rows.fetch({"state", "k", "q", "channel_g"});
  const auto decayed = [&] {
    return rows.read("state") * (rows.has("g") ? decay : channel_decays(rows));
  };
  // q and k take their lengths before they meet the state, or a product could leave f32's range.
  std::array inverses = {rows.each_row(b.real(1)), rows.each_row(b.real(1))};
  const bool repeated = rows.repeats("k") && rows.repeats("q");
  if (normalizes) inverses = inverse_lengths_of(rows, {"k", "q"}, repeated);
  const auto query = [&] { return times(rows.read("q"), inverses[1], repeated); };
  const auto key = [&] { return times(rows.read("k"), inverses[0], repeated); };
  const Tile predicted = rows.sum([&] { return decayed() * key(); });
  const Tile change = (v - predicted) * beta;
  const auto updated = [&] { return decayed() + key() * change; };
  const Tile sum = rows.sum([&] { return updated() * query(); });
  rows.write_one("out",
                 map(sum, [&](Value x) { return select(valid, x * rows.number("scale"), 0.0); }));
  rows.sweep([&] { rows.write("state", updated()); });
}

void check_step(Call& call) {
  check_tokens(call, {"batch"});
  call.output("out", call["v"].dtype, call["v"].shape);
  const TensorArg& state = require_rank(call, "state", 4, "[batch or slots, heads, keys, values]");
  require_float("state", state.dtype);
  const int64_t batch = call["q"].size(0);
  require_shape(call, "state", state_shape(call, call.has("slots") ? state.size(0) : batch));
  require_shape(call, "slots", {batch});
  if (call.has("slots")) require_index("slots", call["slots"].dtype);
}

// The skeleton's own way to batch invariance never goes down the rows, which the usual state needs.
// Going down, the order of a sum follows from the configuration alone.
std::optional<RowConfig> fixed_config(const Call& call) {
  const TensorArg& state = call["state"];
  if (!is_batch_invariant(call) || state.size(3) == 1 || state.stride(3) != 1 ||
      state.stride(2) == 1)
    return std::nullopt;
  const int lanes = state.size(2) <= 128 ? 16 : 32;
  const auto chunks = ceil_div<int64_t>(state.size(2), lanes);
  return RowConfig{lanes, 8, static_cast<int>(std::min<int64_t>(chunks, 8)), chunks > 8};
}

// Its axes are [batch, heads of k, heads of v for each, values, keys].
RowJob step_job(const Call& call) {
  const int64_t group = std::max<int64_t>(call["v"].size(1) / call["k"].size(1), 1);
  const auto by_groups = [&](const TensorArg& tensor) { return split_axis(tensor, 1, group); };
  const TensorArg state = by_groups(with_axis_last(call["state"], 2));
  RowJob job{call.operation().families[0], RowJob::Kind::Whole, state.shape,
             call.get<bool>("normalize") ? "delta_step_normalized" : "delta_step", 3};
  job.effort = 5;
  job.invariant = is_batch_invariant(call) && !fixed_config(call);
  job.shape[0] = call["q"].size(0);
  call.has("slots") ? job.add_table("state", state) : job.add("state", state);
  for (const char* port : {"k", "q"}) job.add(port, with_axis(with_axis(call[port], 2), 2));
  for (const char* port : {"v", "out"}) job.add_beside(port, with_axis(by_groups(call[port]), -1));
  for (const char* port : {"g", "beta"})
    if (const TensorArg gate = with_axis(by_groups(call[port]), 3); gate.rank() < state.rank())
      job.add_beside(port, with_axis(gate, -1));
    else
      job.add("channel_g", gate);
  job.add_real("scale", scale_of(call));
  if (!call.has("slots")) return job;
  TensorArg slots = call["slots"];
  while (slots.rank() < state.rank()) slots = with_axis(slots, -1);
  job.add_beside("slots", slots);
  job.add_integer("pool", state.size(0));
  return job;
}

std::vector<Candidate> step_candidates(const Call& call, const Machine& machine) {
  const std::optional<RowConfig> fixed = fixed_config(call);
  if (!fixed) return row_candidates(step_job(call), machine);
  const double moved = flops_of(call) / 3 * bytes(call["state"].dtype);
  return {{Settings::of(*fixed, 3), {streaming(moved)}}};
}

void plan_step(const Call& call, const Settings& config, Planner& planner) {
  if (const std::optional<RowConfig> fixed = fixed_config(call))
    if (const std::string text = spec_text(*fixed, 3); text != spec_text(config.as<RowConfig>(), 3))
      fail("under batch_invariant, this state takes {}. Leave out config=.", text);
  add_rows(planner, step_job(call), config);
}

}  // namespace

Operation gated_delta_step_operation() {
  static const Family family = row_family("delta_step", step);
  return {
      .name = "gated_delta_step",
      .ports = ports_with({{"state", Port::Role::Updated},
                           {.name = "slots", .optional = true},
                           {"out", Port::Role::Output}}),
      .options = {{"scale", OptionKind::Real}, {"normalize", OptionKind::Flag}, kBatchInvariant},
      .check = check_step,
      .candidates = step_candidates,
      .plan = plan_step,
      .flops = flops_of,
      .families = {&family},
      .samples = {
          "q=bf16[64,16,128] k=bf16[64,16,128] v=bf16[64,32,128] g=f32[64,32] beta=f32[64,32] "
          "state=f32[256,32,128,128] slots=i32[64] normalize=yes",
          "q=bf16[64,32,128] k=bf16[64,32,128] v=bf16[64,32,128] g=f32[64,32,128] "
          "beta=f32[64,32] state=f32[64,32,128,128] normalize=yes"}};
}

}  // namespace rocke
