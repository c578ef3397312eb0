// The launches of the backward pass.
#include "kernels/attention/backward.h"
#include "kernels/attention/op.h"
#include "kernels/attention/statistics.h"
#include "kernels/common/memo.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

struct BackwardKernels {
  Family stats = family_of("attention_stats", build_stats);
  Family pass = family_of("attention_backward", build_backward);
  Family sums = family_of("attention_sums", build_sums);
};

const BackwardKernels& backward_kernels() {
  static const BackwardKernels all;
  return all;
}

Problem without(Problem problem, std::initializer_list<Role> roles) {
  for (const Role role : roles) problem.tensors[role].reset();
  return problem;
}

class BackwardPlanner {
 public:
  BackwardPlanner(Problem problem, const Config& config, Planner& planner)
      : p_(std::move(problem)), config_(config), planner_(planner), batch_(p_[Role::Q].size(0)) {}

  void plan() {
    using enum Role;
    allocate();
    add_stats();
    Problem all = without(p_, {Out, Lse, Sinks});
    const Problem whole = without(all, {DkParts, DvParts, DqSums});
    if (config_.splits > 1) all = without(all, {Dk, Dv});
    if (config_.fused) {
      add_pass(without(all, {Dq}), config_);
    } else if (config_.together) {
      add_pass(all, config_);
    } else {
      add_one_by_one(all, config_, false);
    }
    add_sums();
    if (!config_.fused || p_[Q].dtype != DType::F16) return;
    // These are persistent so that few workgroups start, only to find that there is nothing to do.
    Config again = config_;
    again.tile[1] = 64;
    again.fused = false;
    again.persistent = true;
    again.splits = 1;
    add_one_by_one(whole, again, true);
  }

 private:
  void allocate() {
    using enum Role;
    const int64_t tiles = p_.tiles_of(p_.length_q, kStatsRows);
    // TMA needs rows on 16 bytes, and reads what is past the last token as zero. Two rows hold the
    // notices and a head's flags.
    const int64_t row = round_up<int64_t>(std::max<int64_t>({p_.length_q, tiles, 1}), 4);
    const TensorArg pairs =
        planner_.workspace(DType::F32, {kStatisticPairs, batch_, 2 * p_.heads, row});
    p_.tensors[Stats] = narrowed(permuted(pairs, {1, 2, 0, 3}), 3, 0, p_.length_q);
    if (config_.fused)
      p_.tensors[DqSums] = planner_.workspace(
          DType::F32, {batch_, p_.heads, tiles, int64_t{kStatsRows} * round_up(p_.dims[0], 8)});
    for (int i = 0; config_.splits > 1 && i < 2; ++i)
      p_.tensors[i == 0 ? DkParts : DvParts] = planner_.workspace(
          DType::F32, {batch_, p_.kv_heads * config_.splits, p_.length_k, p_.dims.at(i)});
  }

  Config small_config(bool atom) const {
    Config small{.tile = {kStatsRows, 32}, .band = 32};
    if (atom) small.atom = config_.atom;
    if (atom && config_.pipeline.schedule == tile::Schedule::Specialized)
      small.pipeline.schedule = config_.pipeline.schedule;
    return small;
  }

  void add_stats() {
    using enum Role;
    Problem rows = without(p_, {V, Dq, Dk, Dv, DkParts, DvParts});
    const Spec spec = rows.spec(small_config(true));
    const double workgroups = count_jobs(rows, spec.config, Side::Queries, 1);
    add_auxiliary(planner_, backward_kernels().stats, rows, spec, workgroups,
                  spec.threads(planner_.machine.target));
  }

  void add_sums() {
    using enum Role;
    Problem sums = p_.only({Q, Dq, Dk, Dv, DkParts, DvParts, DqSums, StartsQ, StartsK});
    if (!config_.fused) sums = without(sums, {Dq, StartsQ, StartsK});
    if (config_.splits == 1) sums = without(sums, {Dk, Dv});
    Spec spec = sums.spec(small_config(config_.fused));
    spec.any_scale = false;
    double workgroups = config_.fused ? count_jobs(sums, spec.config, Side::Queries, 1) : 0;
    sums.key_parts = config_.splits;
    if (config_.splits > 1)
      workgroups += static_cast<double>(batch_ * p_.kv_heads) *
                    static_cast<double>(ceil_div<int64_t>(p_.length_k, kPartsTile[0])) *
                    (ceil_div(p_.dims[0], kPartsTile[1]) + ceil_div(p_.dims[1], kPartsTile[1]));
    add_auxiliary(planner_, backward_kernels().sums, sums, spec, workgroups, kSumsThreads);
  }

  void add_one_by_one(const Problem& all, Config config, bool redo) {
    using enum Role;
    const Problem keys = without(all, {Dq});
    const int waves = config.min_waves;
    if (config.woven) config.min_waves = 0;
    if (std::exchange(config.separate, false)) {
      add_pass(without(keys, {Dv, DvParts}), config, redo);
      add_pass(without(keys, {Dk, DkParts}), config, redo);
    } else {
      add_pass(keys, config, redo);
    }
    config.splits = 1;
    config.min_waves = waves;
    add_pass(without(all, {Dk, Dv, DkParts, DvParts}), config, redo);
  }

  void add_pass(Problem problem, const Config& config, bool redo = false) {
    static Memo<Pass> passes;
    const Target& target = planner_.machine.target;
    Spec spec = problem.spec(config);
    spec.redo = redo;
    const Settings settings = Settings::of(spec);
    const auto pass =
        passes.get(settings.text(), target, [&] { return backward_pass(spec, target); });
    const int resident = planner_.machine.compute_units * resident_workgroups(config);
    double workgroups = count_jobs(problem, config, pass->side, pass->parts, resident);
    // Where tiles differ in length, the last jobs are in order of it and fill the GPU twice.
    if (std::min(p_.left, p_.right) < kUnlimited && !config.persistent && workgroups > 0 &&
        workgroups <= INT32_MAX) {
      const int64_t lanes = static_cast<int64_t>(workgroups) / problem.tiles;
      const int64_t fewest = std::min(ceil_div<int64_t>(2 * resident, problem.tiles), lanes);
      problem.last_band = fewest + (lanes - fewest) % problem.band;
    }
    if (config.together) workgroups = count_jobs_together(problem, spec);
    if (workgroups > 0)
      planner_.add({&backward_kernels().pass, settings,
                    plan_launch(problem, spec, workgroups, pass->block_size, pass->maps),
                    config.persistent, redo});
  }

  Problem p_;
  const Config& config_;
  Planner& planner_;
  int64_t batch_;  // along the first axis of q
};

}  // namespace

void plan_backward(Problem problem, const Config& config, bool deterministic, Planner& planner) {
  if (config.fused && deterministic) fail("the fused pass is not deterministic. Use fused=no.");
  check_spec({.config = config, .dims = problem.dims}, planner.machine.target, {});
  if (config.fused && (config.separate || config.together))
    fail("the fused pass is the only one, so it takes neither separate nor together.");
  if (problem.tiles_of(problem.length_q, std::min(config.tile[1], kStatsRows)) * problem.group >
      INT32_MAX / 2)
    fail("a KV head has too many queries. Split the batch.");
  BackwardPlanner(std::move(problem), config, planner).plan();
}

std::vector<const Family*> backward_families() {
  return {&backward_kernels().stats, &backward_kernels().pass, &backward_kernels().sums};
}

}  // namespace rocke::attention
