// The launches of the backward pass.
#include "kernels/attention/backward_sums.h"
#include "kernels/attention/bias_ring.h"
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
  Family lists = family_of("attention_step_lists", build_step_lists);
  Family bounds = family_of("attention_bounds", build_bounds);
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
    add_statistics();
    allocate_parts();
    Problem all = without(p_, {Out, Lse, Dlse, Sinks, Bounds});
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
    const bool half = p_[Q].dtype == DType::F16;
    if (!config_.fused || !(half || config_.ordered)) return;
    // These are persistent so that few workgroups start, only to find that there is nothing to do.
    const Config again{.tile = {config_.tile[0], 64},
                       .atom = config_.atom,
                       .pipeline = {config_.pipeline.schedule, config_.pipeline.engine},
                       .persistent = true,
                       .band = config_.band};
    if (half) return add_one_by_one(whole, again, true);
    add_pass(without(whole, {Dk, Dv}), again, true);
  }

  const Problem& add_statistics() {
    allocate();
    if (config_.ordered) add_bounds();
    add_stats();
    return p_;
  }

 private:
  void allocate() {
    using enum Role;
    const int64_t tiles = p_.tiles_of(p_.length_q, kStatsRows);
    // TMA needs rows on 16 bytes, and reads what is past the last token as zero. Two rows hold the
    // notices and a head's flags.
    const int64_t row = round_up<int64_t>(std::max<int64_t>({p_.length_q, tiles, 1}), 4);
    const TensorArg pairs = planner_.workspace(
        DType::F32, {kStatisticPairs + (config_.ordered ? 1 : 0), batch_, 2 * p_.heads, row});
    p_.tensors[Stats] = narrowed(permuted(pairs, {1, 2, 0, 3}), 3, 0, p_.length_q);
    if (config_.fused)
      p_.tensors[DqSums] = planner_.workspace(
          DType::F32, {batch_, p_.heads, tiles, int64_t{kStatsRows} * round_up(p_.dims[0], 8)});
    if (config_.ordered)
      p_.tensors[Bounds] = planner_.workspace(
          DType::F32, {batch_, p_.kv_heads, 3, p_.tiles_of(p_.length_k, kBoundsRows)});
  }

  void allocate_parts() {
    using enum Role;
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

  void add_bounds() {
    using enum Role;
    Problem keys = p_.only({Q, K, V, Stats, Bounds, StartsQ, StartsK, KeyRanges});
    Spec spec = keys.spec({.tile = {kBoundsRows, 32}, .band = 32});
    spec.any_scale = false;
    const double workgroups = count_jobs(keys, spec.config, Side::Keys, 1);
    add_auxiliary(planner_, backward_kernels().bounds, keys, spec, workgroups, kBoundsThreads);
  }

  void add_stats() {
    using enum Role;
    const bool pads = p_.has(KeyRanges) && p_.has(Dk);
    Problem rows = without(p_, {V, Dq, Seeds, Offsets});
    if (!pads) rows = without(rows, {Dk, Dv});
    const Spec spec = rows.spec(small_config(true));
    double workgroups = count_jobs(rows, spec.config, Side::Queries, 1);
    if (pads)
      workgroups += static_cast<double>(batch_ * p_.kv_heads) *
                    static_cast<double>(ceil_div<int64_t>(p_.length_k, kStatsRows));
    add_auxiliary(planner_, backward_kernels().stats, rows, spec, workgroups,
                  spec.threads(planner_.machine.target));
  }

  void add_sums() {
    using enum Role;
    Problem sums = p_.only({Q, Dq, Dk, Dv, DkParts, DvParts, DqSums, StartsQ, StartsK, KeyRanges});
    sums.dropout = config_.fused ? p_.dropout : 0;
    if (config_.ordered) sums.tensors[Stats] = p_[Stats];
    if (!config_.fused) sums = without(sums, {Dq, StartsQ, StartsK});
    if (config_.splits == 1) sums = without(sums, {Dk, Dv});
    Spec spec = sums.spec(small_config(config_.fused));
    spec.any_scale = false;
    spec.config.ordered = config_.ordered;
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

  // Gives `problem` the list of the steps that its block mask leaves to the jobs of a side.
  void add_list(Problem& problem, tile::Shape tile, Side side) {
    using enum Role;
    const bool keys = side == Side::Keys;
    const Role role = keys ? KeyLists : Lists;
    const int64_t steps =
        std::max<int64_t>(ceil_div<int64_t>(keys ? p_.length_q : p_.length_k, tile[1]), 1);
    problem.tensors[role] = planner_.workspace(
        DType::I32, {batch_, keys ? p_.kv_heads : p_.heads,
                     ceil_div<int64_t>(keys ? p_.length_k : p_.length_q, tile[0]),
                     1 + steps * (keys ? p_.group : 1)});
    Problem lists = problem.only({Q, Blocks, role});
    lists.dropout = 0;
    Spec spec = lists.spec({.tile = tile});
    spec.any_scale = false;
    const double workgroups = count_jobs(lists, spec.config, side, 1);
    add_auxiliary(planner_, backward_kernels().lists, lists, spec, workgroups,
                  planner_.machine.target.wave_size);
  }

  void add_pass(Problem problem, const Config& config, bool redo = false) {
    using enum Role;
    if (problem.has(Blocks) && problem.has(Dq)) add_list(problem, config.tile, Side::Queries);
    if (problem.has(Blocks) &&
        (problem.has(Dk) || problem.has(Dv) || problem.has(DkParts) || problem.has(DvParts)))
      add_list(problem, config.tile, Side::Keys);
    static Memo<Pass> passes;
    const Target& target = planner_.machine.target;
    Spec spec = problem.spec(config);
    spec.redo = redo;
    const Settings settings = Settings::of(spec);
    const auto pass =
        passes.get(settings.text(), target, [&] { return backward_pass(spec, target); });
    const int resident = planner_.machine.compute_units * resident_workgroups(config);
    double workgroups = count_jobs(problem, config, pass->side, pass->parts, resident);
    // Where tiles differ in length, the last jobs are in order of it and fill the GPU twice. The
    // relay kernel gains more from having fewer heads in L2.
    if (std::min(p_.left, p_.right) < kUnlimited && !config.persistent && workgroups > 0 &&
        workgroups <= INT32_MAX) {
      const int64_t lanes = static_cast<int64_t>(workgroups) / problem.tiles;
      const int fills = relays(spec) ? 1 : 2;
      const int64_t fewest = std::min(ceil_div<int64_t>(fills * resident, problem.tiles), lanes);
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
  if (config.fused && !config.ordered && deterministic)
    fail("the fused pass is not deterministic. Use ordered=yes or fused=no.");
  check_spec({.config = config, .dims = problem.dims}, planner.machine.target, {});
  if (config.fused && (config.separate || config.together))
    fail("the fused pass is the only one, so it takes neither separate nor together.");
  if (problem.tiles_of(problem.length_q, std::min(config.tile[1], kStatsRows)) * problem.group >
      INT32_MAX / 2)
    fail("a KV head has too many queries. Split the batch.");
  align_bias(problem, config, planner);
  BackwardPlanner(std::move(problem), config, planner).plan();
}

void add_statistics(Problem& problem, Planner& planner, const Config& config) {
  problem = BackwardPlanner(problem, config, planner).add_statistics();
}

std::vector<const Family*> backward_families() {
  return {&backward_kernels().stats, &backward_kernels().pass, &backward_kernels().sums,
          &backward_kernels().bounds, &backward_kernels().lists};
}

}  // namespace rocke::attention
