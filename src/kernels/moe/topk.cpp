// Routing: the k largest of each row's softmax, and where they are. After the softmax's two passes,
// each of k more finds the largest logit below the last. To renormalize, those k are made twice:
// first for the sum of the chosen weights, and then to write them.

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"

namespace rocke {
namespace {

using namespace tile;

// Takes the bits of floats to integers in the same order, and back.
Value in_order(Value bits) { return select(bits < 0, bits ^ INT32_MAX, bits); }

// Keys order by logit with NaN last, and then by column. No two of a row are equal, so each round
// finds another column whatever the logits are.
Value key_of(Value column, Value logit) {
  const Value bits = bitcast(select(equal(logit, 0.0), 0.0, logit), DType::I32);
  const Value rank = select(equal(logit, logit), in_order(bits), INT32_MIN);
  return wide(rank) << 32 | wide(INT32_MAX - column);
}

Value column_of(Value key) { return INT32_MAX - convert(key, DType::I32); }
Value logit_of(Value key) { return bitcast(in_order(convert(key >> 32, DType::I32)), DType::F32); }

void topk_softmax(RowKernel& rows) {
  Builder& b = rows.builder();
  const bool renormalizes = rows.function_among({"topk_softmax", "topk_renormalized"}) == 1;
  const SoftmaxSums sums(rows, [&] { return rows.read("logits"); });
  const Value least = b.integer(INT64_MIN, DType::I64);
  const auto rounds = [&](const Carried& carried,
                          const std::function<void(Value, const Tile&)>& take) {
    Tile last = rows.each_row(b.integer(INT64_MAX, DType::I64));
    b.loop(
        b.integer(0), rows.number("k"), b.integer(1), carried + last.carried(), [&](Value round) {
          last = rows.reduce(
              least, [](Value x, Value y) { return max(x, y); },
              [&] {
                return map(map(rows.columns(), rows.read("logits"), key_of), last,
                           [&](Value key, Value taken) { return select(key < taken, key, least); });
              });
          take(round, last);
        });
  };
  Tile total = sums.sum;
  if (renormalizes) {
    total =
        map(total, [](Value sum) { return select(equal(sum, sum), sum.builder->real(0), sum); });
    rounds(total.carried(), [&](Value, const Tile& keys) {
      total = map(total, sums.powers(map(keys, logit_of)), std::plus());
    });
  }
  rounds({}, [&](Value round, const Tile& keys) {
    rows.write_one("weights", map(sums.powers(map(keys, logit_of)), total, std::divides()), round);
    rows.write_one("ids", map(keys, column_of), round);
  });
}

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

const Family& topk_softmax_family() {
  static const Family family = row_family("topk_softmax", topk_softmax);
  return family;
}

}  // namespace

Operation topk_softmax_operation() {
  using enum Port::Role;
  return row_operation({.name = "topk_softmax",
                        .ports = {{"logits"}, {"weights", Output}, {"ids", Output}},
                        .options = {{"k", OptionKind::Integer}, {"renormalize", OptionKind::Flag}},
                        .check = check_topk,
                        .families = {&topk_softmax_family()},
                        .samples = {"logits=bf16[4096,256] k=8 renormalize=yes"}},
                       [](const Call& call) {
                         const auto k = call.get<int64_t>("k");
                         RowJob job{
                             &topk_softmax_family(), RowJob::Kind::Whole, call["logits"].shape,
                             call.get<bool>("renormalize") ? "topk_renormalized" : "topk_softmax",
                             2 + static_cast<int>(std::min<int64_t>(k, 64))};
                         job.add("logits", call["logits"]);
                         for (const char* port : {"weights", "ids"})
                           job.add_beside(port, call[port]);
                         job.add_integer("k", k);
                         return job;
                       });
}

}  // namespace rocke
