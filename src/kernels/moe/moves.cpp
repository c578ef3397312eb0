#include "kernels/moe/moves.h"

#include <algorithm>
#include <numbers>

#include "kernels/common/views.h"
#include "kernels/rowwise/job.h"
#include "kernels/rowwise/rows.h"

namespace rocke {
namespace {

using namespace tile;

void gather_rows(RowKernel& rows) {
  Builder& b = rows.builder();
  const Value choice = rows.read_one("order", b.integer(0)).slots(0, 1);
  rows.redirect("x", choice / rows.number("k"), {});
  if (!rows.has("scale")) return rows.sweep([&] { rows.write("out", rows.read_raw("x")); });
  const Quantizer quantize(rows, [&] { return rows.read("x"); });
  rows.sweep([&] { rows.write("out", quantize(rows.read("x"))); });
}

// The loads of `at_once` terms are in flight together.
void sum_rows(RowKernel& rows, int at_once) {
  Builder& b = rows.builder();
  const Value k = rows.number("k");
  rows.sweep([&] {
    Tile sum = map(rows.columns(), [&](Value) { return b.real(0); });
    b.loop(b.integer(0), k, b.integer(at_once), sum.carried(), [&](Value first) {
      std::vector<std::array<Tile, 2>> terms;
      for (int i = 0; i < at_once; ++i) {
        const Value j = min(first + i, k - 1);
        const Value row = rows.read_one("sources", j).slots(0, 1);
        const Value wanted = (first + i < k) & (row >= 0);
        const Tile weight = rows.has("weights") ? convert(rows.read_one("weights", j), DType::F32)
                                                : rows.each_row(b.real(1));
        terms.push_back({rows.look_up("from", row, wanted),
                         map(weight, [&](Value w) { return select(wanted, w, 0.0); })});
      }
      for (const auto& [values, weight] : terms)
        sum = map(sum, map(convert(values, DType::F32), weight, std::multiplies()), std::plus());
    });
    if (rows.has("shared")) {
      Tile shared = rows.read("shared");
      if (rows.has("logits"))
        shared = map(shared, map(rows.read_one("logits", b.integer(0)), shared_weight),
                     std::multiplies());
      sum = map(sum, shared, std::plus());
    }
    if (rows.has("residual")) sum = map(sum, rows.read("residual"), std::plus());
    rows.write("out", sum);
  });
}

}  // namespace

const Family& moe_rows_family() {
  static const Family family = row_family("moe_rows", [](RowKernel& rows) {
    const size_t which =
        rows.function_among({"moe_gather", "moe_sum", "moe_sum4", "moe_sum8", "moe_gather_scales"});
    which == 0 || which == 4 ? gather_rows(rows) : sum_rows(rows, 1 << which);
  });
  return family;
}

void add_gather(Planner& planner, const TensorArg& x, const TensorArg& order, int64_t k,
                const TensorArg& to, const std::optional<TensorArg>& scale) {
  const auto in_blocks = [&](const TensorArg& tensor) {
    return scale ? split_axis(tensor, -1, to.size(1) / scale->size(1)) : tensor;
  };
  RowJob job{.family = &moe_rows_family(),
             .kind = scale ? RowJob::Kind::Whole : RowJob::Kind::Elements,
             .shape = in_blocks(to).shape,
             .function = to.stride(1) == 1 ? "moe_gather" : "moe_gather_scales",
             .auxiliary = true};
  job.add("out", in_blocks(to));
  job.add_table("x", in_blocks(x));
  job.add_beside("order", with_axis(scale ? with_axis(order, -1) : order, -1));
  if (scale) job.add_beside("scale", with_axis(*scale, -1));
  job.add_integer("k", k);
  add_rows(planner, job);
}

Value shared_weight(Value logit) {
  const Value x = convert(logit, DType::F32);
  return ir::logistic(x.builder->real(1, x.type()), x * -std::numbers::log2e);
}

void add_weighted_sum(Planner& planner, const ExpertLayer& layer, const LayerRows& from) {
  // A few tokens wait for one load after another, so a thread then takes one run of many terms.
  const bool waits = layer.k() > 2 && layer.tokens() <= int64_t{4} * planner.machine.compute_units;
  RowJob job{.family = &moe_rows_family(),
             .kind = RowJob::Kind::Elements,
             .shape = layer.out.shape,
             .function = !waits          ? "moe_sum"
                         : layer.k() > 4 ? "moe_sum8"
                                         : "moe_sum4",
             .auxiliary = true};
  job.add("out", layer.out);
  job.add_table("from", from.routed.results);
  job.add_beside("sources", from.rows);
  if (layer.weights.rank() > 0) job.add_beside("weights", layer.weights);
  if (from.shared) job.add("shared", from.shared->results);
  if (layer.shared_logits) job.add_beside("logits", with_axis(*layer.shared_logits, -1));
  if (layer.residual) job.add("residual", *layer.residual);
  job.add_integer("k", layer.k());
  std::vector<Candidate> all = row_candidates(job, planner.machine);
  const auto is_wide = [](const Candidate& each) { return each.config.as<RowConfig>().chunks > 1; };
  if (waits && !std::ranges::all_of(all, is_wide)) std::erase_if(all, is_wide);
  add_rows(planner, job, ranked(std::move(all), planner.machine)[0].config);
}

}  // namespace rocke
