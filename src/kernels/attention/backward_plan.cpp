// The launches of the backward pass.
#include "kernels/attention/backward.h"
#include "kernels/attention/op.h"
#include "kernels/attention/statistics.h"
#include "kernels/common/memo.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

template <ir::KernelDef (*kBuild)(const Spec&, const Target&)>
const Family& family(const char* name) {
  static const Family made{name, [](const Settings& spec, const Target& target) {
                             return kBuild(spec.as<Spec>(), target);
                           }};
  return made;
}
const Family& stats_family() { return family<build_stats>("attention_stats"); }
const Family& pass_family() { return family<build_backward>("attention_backward"); }
const Family& dq_family() { return family<build_dq>("attention_dq"); }

void add_end(Planner& planner, const Family& family, const Problem& problem, const Config& config,
             double workgroups, int threads) {
  if (workgroups == 0) return;
  const Spec spec = problem.spec(config);
  planner.add({.family = &family,
               .spec = Settings::of(spec),
               .launch = plan_launch(problem, spec, workgroups, threads),
               .auxiliary = true});
}

// Leaves its counts of tiles and splits in the problem.
void add_backward(Planner& planner, Problem& problem, const Config& config, bool redo = false) {
  static Memo<Pass> passes;
  const Target& target = planner.machine.target;
  Spec spec = problem.spec(config);
  spec.redo = redo;
  const Settings settings = Settings::of(spec);
  const auto pass =
      passes.get(settings.text(), target, [&] { return backward_pass(spec, target); });
  if (const double workgroups = count_jobs(problem, config, pass->side, pass->parts);
      workgroups > 0)
    planner.add({&pass_family(), settings,
                 plan_launch(problem, spec, workgroups, pass->block_size, pass->maps),
                 config.persistent, redo});
}

}  // namespace

void plan_backward(Problem problem, const Config& config, bool deterministic, Planner& planner) {
  using enum Role;
  if (config.fused && deterministic) fail("the fused pass is not deterministic. Use fused=no.");
  const Target& target = planner.machine.target;
  check_spec({.config = config, .dims = problem.dims}, target, {});
  if (config.splits != 1) fail("the backward pass does not split. Use splits=1.");
  if (problem.tiles_of(problem.length_q, config.tile[1]) * problem.group > INT32_MAX / 2)
    fail("a KV head has too many queries. Split the batch.");
  const int64_t batch = problem[Q].size(0);
  // TMA needs rows on 16 bytes, and reads what is past the last token as zero.
  const TensorArg pairs =
      planner.workspace(DType::F32, {kStatisticPairs, batch, 2 * problem.heads,
                                     round_up<int64_t>(problem.length_q + kNotices, 4)});
  problem.tensors[Stats] = narrowed(permuted(pairs, {1, 2, 0, 3}), 3, 0, problem.length_q);
  Problem keys = problem;
  Problem queries = problem;
  for (const Role role : {Out, Lse, Sinks, Dq}) keys.tensors[role].reset();
  for (const Role role : {Out, Lse, Dk, Dv}) queries.tensors[role].reset();
  const auto add_stats = [&] {
    Problem rows = problem.only({Q, Out, Dout, Lse, Stats});
    rows.batch = batch;
    const Config by_rows{.tile = {kStatsRows, kStatsRows}, .band = 32};
    const double workgroups = count_jobs(rows, by_rows, Side::Queries, 1);
    add_end(planner, stats_family(), rows, by_rows, workgroups, kRowThreads);
  };
  if (!config.fused) {
    add_stats();
    add_backward(planner, queries, config);
    return add_backward(planner, keys, config);
  }

  const tile::Layout layout = dq_product(problem.spec(config), target).c();
  const auto [height, dim] = layout.shape();
  Problem fused = keys;
  const TensorArg sums = planner.workspace(
      DType::F32,
      {batch, problem.tiles_of(problem.length_q, height), problem.heads, int64_t{height} * dim});
  problem.tensors[DqSums] = fused.tensors[DqSums] = by_heads(sums);
  // One launch clears the sums and the notices, which are in the last pair, just before them.
  // It clears whole multiples of the workspace's 256 bytes.
  const int64_t skipped = pairs.stride(0) * (kStatisticPairs - 1) * 4 / 256 * 256;
  const uint64_t first = pairs.address + skipped;
  planner.zero(TensorArg::dense(
      DType::F32, {static_cast<int64_t>(sums.address - first) / 4 + sums.elements()}, first));
  add_stats();
  add_backward(planner, fused, config);
  Problem last = problem.only({Q, Dq, DqSums, StartsQ, StartsK});
  const double workgroups = count_jobs(last, {.tile = layout.shape()}, Side::Queries, 1);
  add_end(planner, dq_family(), last, config, workgroups, layout.thread_count());
  // These are persistent so that few workgroups start, only to find that there is nothing to do.
  Config again = config;
  again.tile[1] = 64;
  again.fused = false;
  again.persistent = true;
  add_backward(planner, queries, again, true);
  add_backward(planner, keys, again, true);
}

std::vector<const Family*> backward_families() {
  return {&stats_family(), &pass_family(), &dq_family()};
}

}  // namespace rocke::attention
