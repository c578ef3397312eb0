// The launches of the forward pass. A pass is the forward or the decode kernel, with a list of jobs
// before it and a merge after it if it needs them. A batch that mixes decode and prefill has two.
#include <algorithm>
#include <bit>

#include "kernels/attention/balance.h"
#include "kernels/attention/bias_ring.h"
#include "kernels/attention/families.h"
#include "kernels/attention/latent.h"
#include "kernels/attention/merge.h"
#include "kernels/attention/op.h"
#include "kernels/attention/token_jobs.h"
#include "kernels/common/memo.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

struct ForwardFamilies {
  Family forward = family_of("attention", build_forward);
  Family decode = family_of("attention_decode", build_decode);
  Family latent = family_of("attention_latent", build_latent);
  Family jobs = family_of("attention_jobs", build_job_list);
  Family lists = family_of("attention_lists", build_lists);
  Family seen = family_of("attention_seen", build_seen);
  Family merge = family_of("attention_merge", build_merge);
};

const ForwardFamilies& forward_kernels() {
  static const ForwardFamilies all;
  return all;
}

const Family& family_for(const Config& config) {
  if (config.latent) return forward_kernels().latent;
  return config.slices > 0 ? forward_kernels().decode : forward_kernels().forward;
}

Pass pass_of(const Spec& spec, const Target& target) {
  if (spec.config.latent) return latent_pass(spec, target);
  return spec.config.slices > 0 ? decode_pass(spec, target) : forward_pass(spec, target);
}

class PassPlanner {
 public:
  PassPlanner(Problem problem, const Config& config, Planner& planner)
      : p_(std::move(problem)), config_(config), planner_(planner) {
    const Target& target = planner.machine.target;
    check_spec({.config = config, .dims = p_.dims}, target, {});
    if (config.pack && p_.length_q * p_.group > kMaxLength)
      fail("packed heads would make more than {} rows. Use pack=no.", kMaxLength);
    if (const std::string why = p_.invariant ? invariance_obstacle(p_, config, target) : "";
        !why.empty())
      fail("this configuration is not batch-invariant: {}.", why);
    if (config.slices > 0 && !cache_is_near(p_))
      fail("slices needs a cache of under 64 GiB, with pages and no negative stride.");
    p_.job_heads = config.pack ? p_.kv_heads : p_.heads;
    p_.splits = config.splits;
  }

  void add() {
    if (config_.balance == Balance::No)
      split_evenly();
    else if (config_.balance == Balance::List)
      list_jobs();
    else if (config_.balance == Balance::Tokens)
      deal_tokens();
    else
      cut_shares();
    add_main();
    if (p_.has(Role::Parts) && !config_.one_launch && config_.balance != Balance::Tokens)
      add_merge();
  }

 private:
  int64_t rows() const { return p_.length_q * (config_.pack ? p_.group : 1); }
  int64_t tile_rows() const { return std::min({int64_t{config_.tile[0]}, rows(), p_.most_rows}); }
  // Of the sequences that this pass takes, and of the tokens before and after them.
  int64_t most_tiles() const {
    const int64_t packed = config_.pack ? p_.group : 1;
    const int64_t sequences = std::min(p_.batch + 2, rows() / std::max(p_.least_rows + 1, packed));
    return std::max<int64_t>(std::min(rows() / config_.tile[0] + sequences,
                                      sequences * ceil_div<int64_t>(p_.most_rows, config_.tile[0])),
                             1);
  }

  void make_parts(int64_t slots, int64_t rows_of_slot, int64_t merges, int64_t spare_rows = 0) {
    const auto each_row = [&](int64_t count, int64_t columns) {
      return planner_.workspace(DType::F32, {slots, p_.job_heads, count, columns});
    };
    p_.tensors[Role::Parts] =
        each_row(rows_of_slot + spare_rows, round_up(p_.dims[1], kJoinedColumns));
    p_.tensors[Role::PartLse] = each_row(rows_of_slot, 2);
    if (merges > 0) p_.tensors[Role::Merges] = planner_.workspace(DType::I32, {merges, 4});
  }

  void split_evenly() {
    if (config_.splits > 1) make_parts(p_[Role::Q].size(0) * config_.splits, rows(), 0);
    p_.merge_groups = p_[Role::Q].size(0);
    merged_rows_ = rows();
    usual_parts_ = config_.splits;
  }

  // A position on the line is one step, or as many as keep the longest line within 30 bits.
  void cut_shares() {
    constexpr int kMostGap = 1 << 15;  // keys that a short tile and its gap can count as
    const auto tiles = static_cast<double>(most_tiles());
    const auto line = [&] {
      const int64_t grains = (p_.length_k + kMostGap) / p_.grain + 2;
      return tiles * static_cast<double>(grains);
    };
    for (p_.grain = config_.tile[1]; line() > 0x1p30; p_.grain *= 2)
      if (p_.grain > kMaxLength) fail("there are too many tiles for shares. Use balance=list.");
    workgroups_ = config_.splits * p_.job_heads;
    if (config_.balance == Balance::Whole || config_.splits == 1) return;
    make_parts(2 * int64_t{config_.splits}, tile_rows(),
               config_.one_launch ? workgroups_ : config_.splits);
    const int64_t sequences = std::min(p_.batch, p_.length_q);
    p_.merge_groups =
        std::min<int64_t>(std::max(sequences, rows() / config_.tile[0]), config_.splits);
    merged_rows_ = std::min(tile_rows(), ceil_div(rows(), sequences));
    usual_parts_ = ceil_div<int64_t>(config_.splits, p_.merge_groups) + 1;
  }

  // See token_jobs.h for the grid.
  void deal_tokens() {
    const int64_t packed = config_.pack ? p_.group : 1;
    p_.grain = ceil_div<int64_t>(packed, config_.tile[0]);
    const int64_t tiles = p_.length_q * p_.grain, across = p_.job_heads * config_.pipeline.cluster;
    if (tiles > kMostTokenTiles || config_.few > 0)
      fail("balance=tokens takes up to {} tiles, and no few.", kMostTokenTiles);
    workgroups_ = tiles > 0 ? across : 0;
    grid_ = {1, static_cast<uint32_t>(tiles), static_cast<uint32_t>(config_.splits)};
    if (config_.splits > 1)
      make_parts(tiles * config_.splits, std::min<int64_t>(packed, config_.tile[0]),
                 tiles * across);
  }

  void list_jobs() {
    // Of the partial results, in jobs for each workgroup. Segments are short, and get this much.
    constexpr int64_t kRounds = 4, kSegmentBytes = 32 << 20, kMostEntries = 1 << 22;
    const Target& target = planner_.machine.target;
    const Spec spec = p_.spec(config_);
    const int on_a_unit = config_.latent ? 1 : workgroups_on_unit(spec, target);
    const int64_t resident = int64_t{planner_.machine.compute_units} * on_a_unit;
    p_.workers = std::max<int64_t>(resident / (config_.latent ? 1 : spec.parts(p_.dims[1])), 1);
    const int64_t tiles = most_tiles();
    if (tiles > kMostEntries) fail("there are too many tiles for a list. Use balance=no.");
    const int64_t parts =
        config_.splits == 1
            ? 1
            : ceil_div<int64_t>(p_.length_k, p_.invariant ? kSegment : 2 * config_.tile[1]);
    int64_t entries = tiles;
    if (parts > 1) {
      const int64_t jobs = kRounds * ceil_div(p_.workers, p_.job_heads);
      int64_t part_rows = jobs * tile_rows();
      // Latent parts are wide, and too few tiles to fill the GPU have to be split.
      const int64_t times = !config_.latent ? 1 : rows() < p_.workers * config_.tile[0] ? 8 : 4;
      if (p_.invariant)
        part_rows = std::max(part_rows, times * kSegmentBytes / 4 / p_.dims[1] / p_.job_heads);
      part_rows = std::min(part_rows, rows() * parts);
      entries += std::min(tiles * parts, p_.invariant && config_.persistent ? part_rows : 2 * jobs);
      const int64_t folding =
          p_.invariant && config_.latent
              ? ceil_div(std::min(p_.workers, entries * p_.job_heads), p_.job_heads)
              : 0;
      make_parts(1, part_rows, std::min(tiles, jobs),
                 folding * folding_rows(config_.tile[0], p_.dims[1]));
      p_.merge_groups = std::min(tiles, jobs);
      merged_rows_ = std::min(tile_rows(), ceil_div(rows(), std::min(p_.batch, tiles)));
      if (p_.least_rows > 0) merged_rows_ = tile_rows();
      usual_parts_ = std::min(parts, jobs / kRounds / tiles + 1);
    }
    p_.tensors[Role::WorkTable] = planner_.workspace(DType::I32, {entries + 1, kEntryWords});
    workgroups_ = entries * p_.job_heads;
    if (config_.persistent) workgroups_ = std::min(workgroups_, p_.workers);

    const Problem lister = p_.only(
        {Role::StartsQ, Role::Lengths, Role::Table, Role::WorkTable, Role::Merges, Role::PartLse});
    Spec listing = lister.spec({.tile = {config_.tile[0], config_.tile[1]},
                                .pack = config_.pack,
                                .balance = Balance::List,
                                .latent = config_.latent && p_.invariant});
    listing.dims = {1, 1};
    add_auxiliary(
        planner_, forward_kernels().jobs, lister, listing,
        static_cast<double>(ceil_div<int64_t>(p_.batch + 2, kListThreads / target.wave_size)),
        kListThreads);
  }

  void add_main() {
    static Memo<Pass> passes;
    const Target& target = planner_.machine.target;
    const Spec spec = p_.spec(config_);
    const Settings settings = Settings::of(spec);
    const auto pass = passes.get(settings.text(), target, [&] { return pass_of(spec, target); });
    const bool by_host = config_.balance == Balance::No;
    const int resident = planner_.machine.compute_units * resident_workgroups(config_);
    const double workgroups = by_host ? count_jobs(p_, config_, pass->side, pass->parts, resident)
                                      : static_cast<double>(workgroups_ * pass->parts);
    if (workgroups == 0) return;
    LaunchPlan launch = plan_launch(p_, spec, workgroups, pass->block_size, pass->maps);
    if (config_.balance == Balance::Tokens) {
      launch.grid = {launch.grid.x, grid_.y, grid_.z};
      launch.cluster = {static_cast<uint32_t>(config_.pipeline.cluster)};
    }
    planner_.add({&family_for(config_), settings, std::move(launch), config_.persistent && by_host,
                  /*auxiliary=*/p_.most_rows < INT32_MAX});
  }

  void add_merge() {
    constexpr int kPartsOfWay = 8, kOnUnit = 8;
    Problem parts = p_.only(
        {Role::Q, Role::Out, Role::Lse, Role::Sinks, Role::Parts, Role::PartLse, Role::Merges});
    const auto wanted =
        std::bit_ceil(static_cast<unsigned>(ceil_div<int64_t>(usual_parts_, kPartsOfWay)));
    // Ways cost instructions, and gain nothing once the rows alone give each unit two workgroups.
    const int64_t threads =
        parts.merge_groups * p_.job_heads * merged_rows_ * ceil_div(p_.dims[1], kJoinedColumns);
    const int64_t room =
        int64_t{planner_.machine.compute_units} * 2 * kMergeThreads / std::max<int64_t>(threads, 1);
    const auto most = std::bit_floor(static_cast<unsigned>(std::clamp<int64_t>(room, 1, 16)));
    const int ways = p_.invariant ? 1 : static_cast<int>(std::min(wanted, most));
    const MergeShape shape = merge_shape(p_.dims[1], ways);
    parts.merge_blocks = ceil_div<int64_t>(merged_rows_ * shape.runs_of_row, shape.runs_at_once);
    if (p_.has(Role::Merges)) {
      parts.merge_groups =
          std::max(parts.merge_groups, ceil_div<int64_t>(p_[Role::Merges].size(0), 32));
      const int64_t fitting = int64_t{planner_.machine.compute_units} * kOnUnit;
      parts.merge_blocks =
          std::min(parts.merge_blocks, ceil_div(fitting, parts.merge_groups * p_.job_heads));
    }
    add_auxiliary(planner_, forward_kernels().merge, parts,
                  parts.spec({.pack = config_.pack, .balance = config_.balance, .slices = ways}),
                  static_cast<double>(parts.merge_groups * p_.job_heads) *
                      static_cast<double>(parts.merge_blocks),
                  kMergeThreads);
  }

  Problem p_;
  const Config& config_;
  Planner& planner_;
  int64_t workgroups_ = 0;  // of a balanced pass, for each part of the columns
  Dim3 grid_;
  // What a split tile is expected to have.
  int64_t merged_rows_ = 0, usual_parts_ = 0;
};

}  // namespace

std::vector<const Family*> forward_families() {
  const ForwardFamilies& all = forward_kernels();
  return {&all.forward, &all.decode, &all.latent, &all.jobs, &all.lists, &all.seen, &all.merge};
}

void plan_forward(Problem problem, const Config& config, Planner& planner) {
  using enum Role;
  const Target& target = planner.machine.target;
  check_spec({.config = config, .dims = problem.dims}, target, {});
  if (!problem.has(Table) && (config.balance != Balance::No || config.few > 0 || config.slices > 0))
    fail("balance, few and slices are settings of paged_attention.");
  if (config.appends && (!problem.has(NewK) || config.few > 0))
    fail("appends is a setting of append_attention, and goes without few.");
  align_bias(problem, config, planner);
  if (config.latent) problem = latent_problem(problem, config);
  if (problem.has(Blocks)) {
    const Config listing{.tile = config.tile, .atom = 16};
    Problem lists = problem.only({Blocks});
    const double workgroups = count_jobs(lists, listing, Side::Queries, 1);
    problem.tensors[Lists] = lists.tensors[Lists] =
        planner.workspace(DType::I32, {problem[Q].size(0), problem.heads, lists.tiles,
                                       1 + ceil_div<int64_t>(problem.length_k, config.tile[1])});
    add_auxiliary(planner, forward_kernels().lists, lists, lists.spec(listing), workgroups,
                  target.wave_size);
  }
  if (problem.has(Table) && problem.has(Bias)) {
    const int64_t keys = problem.bias_columns == 1
                             ? problem.length_k
                             : std::min(problem.length_k, problem.bias_columns);
    problem.tensors[Seen] = planner.workspace(DType::I1, {problem.batch, problem.kv_heads, keys});
    const Problem seen = problem.only({StartsQ, Lengths, Table, Bias, Seen});
    add_auxiliary(planner, forward_kernels().seen, seen, seen.spec({}),
                  static_cast<double>(problem.batch * problem.kv_heads) *
                      static_cast<double>(ceil_div<int64_t>(keys, kRowThreads)),
                  kRowThreads);
  }
  if (config.few > 0) {
    if (config.balance == Balance::No) fail("few needs a balance other than no.");
    const Config short_pass = few_rows_config(problem, planner.machine);
    Problem decodes = problem;
    decodes.most_rows = config.few * (short_pass.pack ? problem.group : 1);
    problem.least_rows = config.few * (config.pack ? problem.group : 1);
    PassPlanner(decodes, short_pass, planner).add();
  }
  PassPlanner(problem, config, planner).add();
}

}  // namespace rocke::attention
