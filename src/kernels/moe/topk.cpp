// Routing: each row's k best experts, and their weights. It serves `route` and `topk_softmax`.
//
//   score    = the softmax or the sigmoid of the logits             gives the weights
//   merit    = score + bias                                         gives the choice
//   groups     | 0.9 0.1 0.5 | 0.7 0.8 0.2 | 0.3 0.2 0.1 |          1.4, 1.5 and 0.5
//
// 1. A softmax takes its two passes.
// 2. A pass for each group finds the sum of its two best merits. The best groups become a mask.
// 3. Each of k passes finds the best expert of those groups below the last one.
// 4. To renormalize, the first few weights wait in registers for the sum of all. Any others are
//    found a second time.

#include <cmath>
#include <optional>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kMostExpertGroups = 64;  // the bits of a mask
constexpr int kGroupsAtOnce = 4;
constexpr int kWeightsHeld = 8;

// Takes the bits of floats to integers in the same order, and back.
Value in_order(Value bits) { return select(bits < 0, bits ^ INT32_MAX, bits); }

// Keys order by merit with NaN last, and then by column. No two of a row are equal, so each round
// finds another column whatever the logits are.
Value key_of(Value column, Value merit) {
  const Value bits = bitcast(select(equal(merit, 0.0), 0.0, merit), DType::I32);
  const Value rank = select(equal(merit, merit), in_order(bits), INT32_MIN);
  return wide(rank) << 32 | wide(INT32_MAX - column);
}

Value column_of(Value key) { return INT32_MAX - convert(key, DType::I32); }
Value merit_of(Value key) { return bitcast(in_order(convert(key >> 32, DType::I32)), DType::F32); }
Value if_below(Value key, Value limit) { return select(key < limit, key, INT64_MIN); }
Value larger_key(Value x, Value y) { return max(x, y); }

// A best and a second best merit travel as one i64.
Value two_merits(Value best, Value second) {
  return bitcast(ir::pack(std::array{best, second}), DType::I64);
}

Value merit_in(Value two, int index) {
  return slice(bitcast(two, ir::Type::vector(DType::F32, 2)), index);
}

Value best_two_merits(Value x, Value y) {
  const Value a = merit_in(x, 0), b = merit_in(y, 0);
  return two_merits(max(a, b), max(min(a, b), max(merit_in(x, 1), merit_in(y, 1))));
}

class Router {
 public:
  explicit Router(RowKernel& rows) : rows_(rows), b_(rows.builder()) {
    const size_t function = rows.function_among(
        {"topk_softmax", "topk_renormalized", "topk_sigmoid", "topk_sigmoid_renormalized"});
    renormalizes_ = function % 2 == 1;
    rows.fetch({"logits", "bias"});
    if (function < 2) softmax_.emplace(rows, [&] { return rows.read("logits"); });
    if (rows.has("groups")) choose_groups();
  }

  void write_choices() {
    const Value zero = b_.integer(0), k = rows_.number("k");
    Tile last = rows_.each_row(b_.integer(INT64_MAX, DType::I64));
    Tile total = softmax_ ? softmax_->sum : rows_.each_row(b_.real(1));
    const auto write_id = [&](Value round) { rows_.write_one("ids", map(last, column_of), round); };
    const auto write_weight = [&](Value round, const Tile& weight) {
      Tile share = map(weight, total, std::divides());
      if (rows_.has("scale")) share = share * rows_.each_row(rows_.number("scale"));
      rows_.write_one("weights", share, round);
    };
    if (!renormalizes_)
      return rounds(zero, last, {}, [&](Value round) {
        write_id(round);
        write_weight(round, weight_of(last));
      });

    // As in DeepSeek V3, the sum starts just above zero.
    total = map(total, [](Value sum) { return sum * 1e-20; });
    std::vector<Tile> held(kWeightsHeld, total);
    Tile last_held = last;
    Carried carried = total.carried() + last_held.carried();
    for (Tile& each : held) carried = carried + each.carried();
    rounds(zero, last, carried, [&](Value round) {
      const auto keep = [&](Tile& place, int when, const Tile& value) {
        place = map(value, place,
                    [&](Value x, Value old) { return select(equal(round, when), x, old); });
      };
      const Tile weight = weight_of(last);
      total = total + weight;
      for (int i = 0; i < kWeightsHeld; ++i) keep(held[i], i, weight);
      keep(last_held, kWeightsHeld - 1, last);
      write_id(round);
    });
    for (int i = 0; i < kWeightsHeld; ++i)
      b_.when(i < k, [&] { write_weight(b_.integer(i), held[i]); });
    rounds(b_.integer(kWeightsHeld), last_held, {},
           [&](Value round) { write_weight(round, weight_of(last_held)); });
  }

 private:
  // The scores, of which a softmax's are not yet divided by their sum.
  Tile weights(const Tile& logits) const {
    return softmax_ ? softmax_->powers(logits) : map(logits, ir::sigmoid);
  }

  Tile merits() {
    Tile scores = weights(rows_.read("logits"));
    if (softmax_) scores = scores * map(softmax_->sum, [](Value sum) { return 1.0 / sum; });
    return rows_.has("bias") ? scores + rows_.read("bias") : scores;
  }

  // With no bias the logits give the order, and they differ even where their scores round alike.
  Tile keys() {
    const Tile columns = rows_.columns();
    const Tile all = map(columns, rows_.has("bias") ? merits() : rows_.read("logits"), key_of);
    if (!groups_) return all;
    return map(all, *groups_, [&](Value key, Value mask) {
      const Value group = (column_of(key) / rows_.number("group_size")) % kMostExpertGroups;
      return select(equal((mask >> wide(group)) & 1, 0), INT64_MIN, key);
    });
  }

  Tile weight_of(const Tile& keys) const {
    if (!rows_.has("bias")) return weights(map(keys, merit_of));
    std::vector<Value> logits;
    for (int row = 0; row < keys.layout().slot_count(); ++row)
      logits.push_back(rows_.read_one("chosen", column_of(keys.slots(row, 1))).slots(row, 1));
    return weights(convert(Tile(keys.layout(), logits), DType::F32));
  }

  // Each round sets `last` to the next key below it.
  void rounds(Value first, Tile& last, const Carried& carried,
              const std::function<void(Value)>& take) {
    b_.loop(first, rows_.number("k"), b_.integer(1), carried + last.carried(), [&](Value round) {
      last = rows_.reduce(b_.integer(INT64_MIN, DType::I64), larger_key,
                          [&] { return map(keys(), last, if_below); });
      take(round);
    });
  }

  Tile key_of_group(Value group) {
    const Value none = b_.real(-HUGE_VAL), size = rows_.number("group_size");
    const Tile best = rows_.reduce(two_merits(none, none), best_two_merits, [&] {
      return map(rows_.columns(), merits(), [&](Value column, Value merit) {
        const Value member = b_.op(Opcode::CmpUlt, {column - group * size, size});
        return two_merits(select(member, max(merit, none), none), none);
      });
    });
    return map(best, [&](Value two) { return key_of(group, merit_in(two, 0) + merit_in(two, 1)); });
  }

  // Each trip over the groups keeps, in order, the best few that the earlier trips left.
  void choose_groups() {
    const Value zero = b_.integer(0), wanted = rows_.number("top_groups");
    Tile mask = rows_.each_row(b_.integer(0, DType::I64));
    Tile last = rows_.each_row(b_.integer(INT64_MAX, DType::I64));
    b_.loop(
        zero, wanted, b_.integer(kGroupsAtOnce), mask.carried() + last.carried(), [&](Value had) {
          std::vector<Tile> best(kGroupsAtOnce, rows_.each_row(b_.integer(INT64_MIN, DType::I64)));
          Carried carried;
          for (Tile& each : best) carried = carried + each.carried();
          b_.loop(zero, rows_.number("groups"), b_.integer(1), carried, [&](Value group) {
            Tile key = map(key_of_group(group), last, if_below);
            for (Tile& each : best) {
              const Tile better = map(each, key, larger_key);
              key = map(each, key, [](Value x, Value y) { return min(x, y); });
              each = better;
            }
          });
          for (int i = 0; i < kGroupsAtOnce; ++i)
            mask = map(mask, best[i], [&](Value bits, Value key) {
              return bits | wide(had + i < wanted) << wide(column_of(key) % kMostExpertGroups);
            });
          last = best.back();
        });
    groups_ = mask;
  }

  RowKernel& rows_;
  Builder& b_;
  bool renormalizes_;
  std::optional<SoftmaxSums> softmax_;
  std::optional<Tile> groups_;  // a bit for each that is chosen
};

void check_topk(Call& call) {
  const TensorArg& logits = call["logits"];
  require_float("logits", logits.dtype);
  if (logits.rank() == 0) fail("logits has no axes, but must be [..., experts].");
  if (!call.has("k")) fail<TypeError>("it needs k, the number of experts for each token.");
  const auto k = call.get<int64_t>("k");
  if (k < 0 || k > logits.size(-1))
    fail("k is {}, but must be from 0 to the {} experts.", k, logits.size(-1));
  Extents shape = logits.shape;
  shape.back() = k;
  require_float("weights", call.output("weights", DType::F32, shape, false).dtype);
  call.output("ids", DType::I32, shape);
}

bool scores_by_sigmoid(const Call& call) {
  size_t index = 0;
  Setting("score", index, {"softmax", "sigmoid"}).read(call.get<std::string>("score", "softmax"));
  return index == 1;
}

void check_route(Call& call) {
  check_topk(call);
  scores_by_sigmoid(call);
  const int64_t experts = call["logits"].size(-1);
  require_float_broadcast(call, "bias", call["logits"].shape);
  if (!std::isfinite(static_cast<float>(call.get("scale", 1.0))))
    fail("scale is {}, but must be finite in float32.", call.get<double>("scale"));
  if (call.has("groups") != call.has("top_groups"))
    fail<TypeError>("groups and top_groups must be given together.");
  if (!call.has("groups")) return;
  const auto groups = call.get<int64_t>("groups"), chosen = call.get<int64_t>("top_groups");
  check_range("groups", groups, 1, kMostExpertGroups);
  check_range("top_groups", chosen, 1, groups);
  if (experts % groups != 0) fail("groups is {}, but must divide the {} experts.", groups, experts);
  if (chosen < groups && experts < 2 * groups)
    fail("a group counts as the sum of its two best, but each of the {} has one expert.", groups);
  if (const auto k = call.get<int64_t>("k"); k > experts / groups * chosen)
    fail("k is {}, but the top {} groups hold only {} experts.", k, chosen,
         experts / groups * chosen);
}

const Family& topk_softmax_family() {
  static const Family family =
      row_family("topk_softmax", [](RowKernel& rows) { Router(rows).write_choices(); });
  return family;
}

RowJob topk_softmax_job(const Call& call) {
  const auto k = call.get<int64_t>("k");
  RowJob job{&topk_softmax_family(), RowJob::Kind::Whole, call["logits"].shape,
             call.get<bool>("renormalize") ? "topk_renormalized" : "topk_softmax",
             2 + static_cast<int>(std::min<int64_t>(k, 64))};
  job.add("logits", call["logits"]);
  for (const char* port : {"weights", "ids"}) job.add_beside(port, call[port]);
  job.add_integer("k", k);
  return job;
}

RowJob route_job(const Call& call) {
  RowJob job = topk_softmax_job(call);
  if (scores_by_sigmoid(call))
    job.function = call.get<bool>("renormalize") ? "topk_sigmoid_renormalized" : "topk_sigmoid";
  job.add_ports(call, {"bias"});
  if (call.has("bias")) job.add_beside("chosen", call["logits"]);
  if (call.get("scale", 1.0) != 1) job.add_real("scale", call.get<double>("scale"));
  if (const auto groups = call.get<int64_t>("groups"); call.get<int64_t>("top_groups") < groups) {
    job.add_integer("groups", groups);
    job.add_integer("top_groups", call.get<int64_t>("top_groups"));
    job.add_integer("group_size", job.shape.back() / groups);
    job.passes += 2 * static_cast<int>(groups);
  }
  return job;
}

}  // namespace

Operation topk_softmax_operation() {
  using enum Port::Role;
  return row_operation(
      {.name = "topk_softmax",
       .ports = {{"logits"}, {"weights", Output}, {"ids", Output}},
       .options = {{"k", OptionKind::Integer}, {"renormalize", OptionKind::Flag}, kBatchInvariant},
       .check = check_topk,
       .families = {&topk_softmax_family()},
       .samples = {"logits=bf16[4096,256] k=8 renormalize=yes"}},
      topk_softmax_job);
}

Operation route_operation() {
  using enum Port::Role;
  return row_operation(
      {.name = "route",
       .ports = {{"logits"}, {"bias", Input, true}, {"weights", Output}, {"ids", Output}},
       .options = {{"k", OptionKind::Integer},
                   {"score", OptionKind::Text},
                   {"groups", OptionKind::Integer},
                   {"top_groups", OptionKind::Integer},
                   {"renormalize", OptionKind::Flag},
                   {"scale", OptionKind::Real},
                   kBatchInvariant},
       .check = check_route,
       .families = {&topk_softmax_family()},
       .samples = {"logits=f32[4096,256] bias=f32[256] k=8 score=sigmoid groups=8 top_groups=4 "
                   "renormalize=yes scale=2.5"}},
      route_job);
}

}  // namespace rocke
