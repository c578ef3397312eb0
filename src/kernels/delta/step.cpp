// One token of the gated delta rule, on the row skeleton. A row is one value's column of the state.
#include "ir/math.h"
#include "kernels/delta/checks.h"
#include "kernels/delta/lengths.h"
#include "kernels/rowwise/access.h"
#include "kernels/rowwise/checks.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "kernels/rowwise/views.h"
#include "support/error.h"

namespace rocke {
namespace delta {
namespace {

using namespace tile;

void step(Rows& rows) {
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
  const auto times = [](const Tile& x, const Tile& y) { return map(x, y, std::multiplies()); };
  const auto squares = [&](std::string_view name) {
    return normalizes ? rows.sum([&] { return times(rows.read(name), rows.read(name)); }) : Tile();
  };
  const auto inverse_length = [&](std::string_view name, const Tile& sums) {
    if (!normalizes) return rows.each_row(b.real(1));
    const Tile inverses = inverse_lengths(sums, rows.dtype(name), rows.length(), [&](Value key) {
      return convert(rows.read_one(name, key), DType::F32);
    });
    // A thread's rows then share one normalised vector.
    return rows.repeats(name) ? rows.each_row(inverses.slots(0, 1)) : inverses;
  };
  rows.fetch({"state", "k", "q"});
  const Tile decay = map(one("g"), ir::exp);
  const Tile beta = one("beta");
  const Tile v = one("v");
  const auto decayed = [&] { return times(rows.read("state"), decay); };
  // q and k take their lengths before they meet the state, or a product could leave f32's range.
  const std::array sums = {squares("k"), squares("q")};  // with no branch between, they overlap
  const Tile of_k = inverse_length("k", sums[0]);
  const Tile of_q = inverse_length("q", sums[1]);
  const auto key = [&] { return times(rows.read("k"), of_k); };
  const Tile predicted = rows.sum([&] { return times(decayed(), key()); });
  const Tile change = times(map(v, predicted, std::minus()), beta);
  const auto updated = [&] { return map(decayed(), times(key(), change), std::plus()); };
  const Tile sum = rows.sum([&] { return times(updated(), times(rows.read("q"), of_q)); });
  rows.write_one("out",
                 map(sum, [&](Value x) { return select(valid, x * rows.number("scale"), 0.0); }));
  rows.sweep([&] { rows.write("state", updated()); });
}

void check_step(Call& call) {
  check_tokens(call, {"batch"});
  const TensorArg& state = require_rank(call, "state", 4, "[batch or slots, heads, keys, values]");
  require_float("state", state.dtype);
  const int64_t batch = call["q"].size(0);
  require_shape(call, "state", state_shape(call, call.has("slots") ? state.size(0) : batch));
  require_shape(call, "slots", {batch});
  if (call.has("slots")) require_index("slots", call["slots"].dtype);
}

}  // namespace
}  // namespace delta

const Family& delta_step_family() {
  static const Family family = row_family("delta_step", delta::step);
  return family;
}

namespace delta {
namespace {

// Its axes are [batch, heads of k, heads of v for each, values, keys].
RowJob step_job(const Call& call) {
  const int64_t group = std::max<int64_t>(call["v"].size(1) / call["k"].size(1), 1);
  const auto by_groups = [&](const TensorArg& tensor) { return split_axis(tensor, 1, group); };
  const TensorArg state = by_groups(with_axis_last(call["state"], 2));
  RowJob job{&delta_step_family(), RowJob::Kind::Whole, state.shape,
             call.get<bool>("normalize") ? "delta_step_normalized" : "delta_step", 3};
  job.shape[0] = call["q"].size(0);
  call.has("slots") ? job.add_table("state", state) : job.add("state", state);
  for (const char* port : {"k", "q"}) job.add(port, with_axis(with_axis(call[port], 2), 2));
  for (const char* port : {"v", "out"}) job.add_beside(port, with_axis(by_groups(call[port]), -1));
  for (const char* port : {"g", "beta"})
    job.add_beside(port, with_axis(with_axis(by_groups(call[port]), -1), -1));
  job.add_real("scale", scale_of(call));
  if (!call.has("slots")) return job;
  TensorArg slots = call["slots"];
  while (slots.rank() < state.rank()) slots = with_axis(slots, -1);
  job.add_beside("slots", slots);
  job.add_integer("pool", state.size(0));
  return job;
}

}  // namespace
}  // namespace delta

const Operation& gated_delta_step_operation() {
  static const Operation op = row_operation(
      {.name = "gated_delta_step",
       .ports = delta::ports_with({{"state", Port::Role::Updated},
                                   {.name = "slots", .optional = true},
                                   {"out", Port::Role::Output}}),
       .options = {{"scale", OptionKind::Real}, {"normalize", OptionKind::Flag}},
       .check = delta::check_step,
       .flops = delta::flops_of,
       .samples =
           {"q=bf16[64,16,128] k=bf16[64,16,128] v=bf16[64,32,128] g=f32[64,32] beta=f32[64,32] "
            "state=f32[256,32,128,128] slots=i32[64] normalize=yes"}},
      delta::step_job);
  return op;
}

}  // namespace rocke
