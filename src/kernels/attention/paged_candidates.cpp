// The host knows only how many tokens and sequences a paged batch has. With no more tokens than
// sequences it is taken for decode, and one pass of short tiles has it all. Otherwise it may hold
// prefill, and tall tiles take the sequences of more than `few` queries. Either is right for any
// batch, since the keys are divided on the device.
#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <utility>

#include "kernels/attention/balance.h"
#include "kernels/attention/families.h"
#include "kernels/attention/latent.h"
#include "kernels/attention/op.h"
#include "kernels/attention/token_jobs.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

constexpr int kDecodeRows = 16;
constexpr int kMostPartsInLaunch = 80;
constexpr double kSmallCacheBytes = 48e6;
// Sequences of up to so many keys measured slower in more than so many parts.
constexpr int kFewKeys = 3072, kPartsOfFewKeys = 16;

// The same call with so many sequences and tokens, for an estimate.
Problem resized(Problem problem, int64_t batch, int64_t tokens) {
  const auto keys = static_cast<int64_t>(problem.mean_keys());
  problem.tensors[Role::PageStarts].reset();
  problem.length_k = std::max(keys, tokens / batch);
  problem.batch = batch;
  problem.length_q = tokens;
  return problem;
}

// The forward kernel's tiles, each with the estimate of its best number of splits.
std::vector<Candidate> balanced_tiles(const Problem& problem, const Machine& machine,
                                      const std::function<void(Config&)>& balance) {
  const bool packable = problem.group > 1 && problem.length_q * problem.group <= kMaxLength;
  std::vector<Candidate> all;
  std::set<std::string> known;
  for (Candidate& each : ranked(split_candidates(problem, machine), machine)) {
    auto config = each.config.as<Config>();
    if (config.pack != packable) continue;
    config.band = Config().band;
    config.persistent = config.pipeline.schedule == tile::Schedule::Specialized;
    balance(config);
    each.config = Settings::of(config, 1);
    if (known.insert(each.config.text()).second) all.push_back(std::move(each));
  }
  return all;
}

// Each tile of few rows reads its keys and values once, and that is all its time.
Candidate bound_by_cache(const Config& config, const Problem& problem, int on_a_unit,
                         double round_trips) {
  const int row_bytes = problem.dims[0] * bytes(problem[Role::K].dtype) +
                        problem.dims[1] * bytes(problem[Role::V].dtype);
  const double tiles =
      std::ceil(problem.mean_queries() * static_cast<double>(problem.group) / kDecodeRows);
  const double keys = visible_pairs(problem) / static_cast<double>(problem.heads) /
                      std::max(problem.mean_queries(), 1.0);
  return {Settings::of(config, 1),
          {{.bytes = keys * tiles * static_cast<double>(problem.kv_heads) * row_bytes,
            .workgroups = static_cast<double>(config.splits * problem.kv_heads),
            .occupancy = 1.0 * on_a_unit,
            .round_trips = round_trips}}};
}

void add_decode_candidates(std::vector<Candidate>& all, const Problem& problem,
                           const Machine& machine) {
  const Target& target = machine.target;
  const bool ring = target.has(Feature::Ptx);
  Spec spec = problem.spec({});
  const int row_bytes = spec.padded(spec.dims[0]) * bytes(problem[Role::K].dtype) +
                        spec.padded(spec.dims[1]) * bytes(problem[Role::V].dtype);
  const int result_bytes = kDecodeRows * (ring ? 4 : 2) * (spec.padded(spec.dims[1]) + 4);
  // A wave's step is about 8 KiB from a ring, and twice that in registers.
  const int width = std::clamp(
      static_cast<int>(std::bit_floor(static_cast<unsigned>((ring ? 8192 : 16384) / row_bytes))),
      target.has(Feature::MfmaDoubleDepth) ? 32 : 16, 32);
  const double tiles_of_unit =
      static_cast<double>(problem.batch * problem.kv_heads) / machine.compute_units;
  const double held =
      static_cast<double>(problem.batch * problem.kv_heads) * problem.mean_keys() * row_bytes;
  // Wide heads that come straight to registers leave room for one wave on a SIMD.
  const bool alone = !ring && std::ranges::max(spec.dims) > 128;
  for (const int slices : {4, 2, 8}) {
    // Two steps of the shortest rows are too few bytes in flight for a long sequence.
    const bool shallow = slices == 2 && (row_bytes > 128 || held < kSmallCacheBytes);
    const int stages = !ring ? 1 : shallow ? 2 : std::clamp(24576 / (width * row_bytes), 2, 3);
    const int wave_bytes = std::max(ring ? stages * width * row_bytes : 0, result_bytes);
    if (slices * wave_bytes + 16 > target.lds_bytes || ((ring || alone) && slices == 8)) continue;
    Config& config = spec.config = {
        .tile = {kDecodeRows, width},
        .pipeline = {.engine = ring ? tile::CopyEngine::Async : tile::CopyEngine::Registers,
                     .stages = stages},
        .min_waves = ring || alone ? 0 : 2,
        .pack = problem.group > 1,
        .slices = slices,
        .raw = is_fp8(problem[Role::K].dtype) || is_fp8(problem[Role::V].dtype)};
    if (!decode_obstacle(spec, target).empty() || !cache_is_near(problem)) return;
    int on_a_unit = std::clamp(target.lds_bytes / (slices * wave_bytes), 1,
                               decode_workgroups(config) / (alone ? 2 : 1));
    // A small cache is read before a second workgroup would pay for its parts.
    if (ring && slices == 4 && tiles_of_unit < 0.5 && held < kSmallCacheBytes) on_a_unit = 1;
    balance_rows(config, problem, machine, on_a_unit);
    if (ring && problem.length_k <= kFewKeys && problem.length_q == problem.batch)
      config.splits =
          static_cast<int>(std::min<int64_t>(config.splits, kPartsOfFewKeys * problem.batch));
    // One workgroup merges a tile quickly only if it has few parts, as it likely does in a large
    // batch.
    const bool few_parts =
        config.splits <= kMostPartsInLaunch && config.splits <= 2 * problem.batch;
    // Where two heads share a line of the cache, one launch measured 15% slower on long sequences.
    const bool shares_lines = ring && row_bytes < 256 && held > kSmallCacheBytes;
    config.one_launch = few_parts && !shares_lines && config.balance == Balance::Shares;
    // With many tiles, smaller workgroups keep more of them in flight while others start and end.
    // With one for each unit, a larger workgroup need not split it.
    const bool suits = slices == 2 ? tiles_of_unit >= (few_parts ? 3 : 6)
                                   : slices == 8 && few_parts && tiles_of_unit < 1.5;
    all.insert(suits ? all.begin() : all.end(), bound_by_cache(config, problem, on_a_unit,
                                                               suits         ? 2
                                                               : slices == 4 ? 3
                                                                             : 4));
  }
}

// The decode kernel does not run on WMMA. There a wave widens an 8-bit cache as it reads it from
// LDS.
void add_raw_candidate(std::vector<Candidate>& all, const Problem& problem,
                       const Machine& machine) {
  constexpr int kOnUnit = 8;
  if (!machine.target.has(Feature::Wmma) || problem.invariant || !is_fp8(problem[Role::V].dtype) ||
      std::ranges::max(problem.dims) > 128 || problem[Role::V].stride(3) != 1)
    return;
  Config config{.tile = {kDecodeRows, 16},
                .pipeline = {.stages = 1},
                .in_lds = true,
                .pack = problem.group > 1,
                .raw = true};
  balance_rows(config, problem, machine, kOnUnit);
  all.push_back(bound_by_cache(config, problem, kOnUnit, 5));
}

std::vector<Candidate> few_rows_candidates(const Problem& problem, const Machine& machine) {
  const Problem even =
      resized(problem, std::min(problem.batch, problem.length_q), problem.length_q);
  std::vector<Candidate> all;
  if (problem.length_q * problem.group <= kMaxLength) {
    add_decode_candidates(all, even, machine);
    add_raw_candidate(all, even, machine);
  }
  for (Candidate& each : balanced_tiles(even, machine, [&](Config& config) {
         balance_rows(config, even, machine,
                      workgroups_on_unit(problem.spec(config), machine.target));
       }))
    all.push_back(std::move(each));
  return all;
}

// The decode kernel with workgroups for each token, and whether that is likely quicker than shares.
std::pair<Config, bool> by_tokens(Config config, const Problem& problem, const Machine& machine) {
  // Shares even out unequal lengths. That pays where one workgroup could be left with more keys.
  constexpr int kMostKeysOfPart = 2048;
  constexpr int kMostTickets = 32;
  constexpr int kKeysAlone = 128;  // that one workgroup takes sooner than a cluster merges
  const Target& target = machine.target;
  const int64_t units = machine.compute_units;
  const int64_t tiles =
      problem.length_q * problem.kv_heads * ceil_div<int64_t>(problem.group, kDecodeRows);
  const auto room = static_cast<unsigned>(std::max<int64_t>(units / tiles, 1));
  const int64_t steps = ceil_div<int64_t>(problem.length_k, config.tile[1]);
  const auto busy =
      static_cast<unsigned>(std::clamp<int64_t>(steps / (int64_t{2} * config.slices), 1, 8));
  int cluster = target.has(Feature::Clusters)
                    ? static_cast<int>(std::min(std::bit_floor(room), std::bit_ceil(busy)))
                    : 1;
  // Large clusters cannot have a compute unit for each workgroup and also fill the GPU.
  if (cluster > 2 && problem.mean_keys() > cluster * kMostKeysOfPart / 2.0) cluster = 2;
  if (cluster > 2 && 4 * tiles * cluster > 3 * units) cluster /= 2;
  config.balance = Balance::Tokens;
  config.one_launch = false;
  config.pipeline.cluster = cluster;
  config.turns = cluster > 1 ? kKeysAlone / (config.slices * config.tile[1]) : 4;
  int64_t on_a_unit = decode_workgroups(config);
  if (target.has(Feature::EarlyLaunch)) {
    config.pipeline.stages = 2;
    // More workgroups than units start late, and then a guess only adds to their time.
    if (tiles <= units) {
      config.ahead = 3;
      config.min_waves = 1;
      on_a_unit = 1;
    }
  }
  const int64_t useful = most_clusters(config, steps);
  const int64_t fitting = cluster > 2 ? 1 : units * on_a_unit / (tiles * cluster);
  config.splits = static_cast<int>(std::clamp<int64_t>(std::min(fitting, useful), 1, kMostTickets));
  const int64_t parts = int64_t{config.splits} * cluster;
  const bool fills = problem.batch == 1 && 4 * tiles * parts >= 3 * units;
  // More is risked where that also saves the append's launch.
  const bool sparing = fitting == 0 || (problem.batch > 1 && !config.appends);
  const int64_t most_keys = kMostKeysOfPart * parts / (sparing ? 2 : 1);
  // On NVIDIA wide heads leave no registers for the new tokens, and two launches measured quicker.
  if (config.appends && target.has(Feature::Ptx) && std::ranges::max(problem.dims) > 128)
    return {config, false};
  return {config, fills || problem.mean_keys() <= static_cast<double>(most_keys)};
}

// For a call that is taken for one query of each sequence. With new keys, these all append them.
void add_step_candidates(std::vector<Candidate>& all, const Problem& problem,
                         const Machine& machine) {
  const Target& target = machine.target;
  const auto fits = [&](const Config& config) {
    return decode_lds(problem.spec(config), target) <= target.lds_bytes;
  };
  const bool appends = problem.has(Role::NewK);
  const std::vector<Candidate> by_shares = std::exchange(all, {});
  const Candidate best = ranked(by_shares, machine)[0];
  for (Candidate each : by_shares) {
    auto config = each.config.as<Config>();
    config.appends = appends;
    if (appends && config.slices == 0) continue;
    if (config.slices == 4 && problem.cache_rows == 0 &&
        problem.length_q * ceil_div<int64_t>(problem.group, kDecodeRows) <= kMostTokenTiles) {
      const auto [dealt, suits] = by_tokens(config, problem, machine);
      Candidate candidate{Settings::of(dealt, 1), best.work};
      if (suits)
        --candidate.work[0].round_trips;
      else
        candidate.work[0].launches = 3;  // as if one sequence had three times its share of the keys
      if (fits(dealt)) all.insert(suits ? all.begin() : all.end(), std::move(candidate));
    }
    // A launch that starts early costs less than the same work at the start of each share.
    if (appends && (target.has(Feature::EarlyLaunch) || !fits(config))) continue;
    each.config = Settings::of(config, 1);
    all.push_back(std::move(each));
  }
}

// Where every segment that the table could hold can have a workgroup, none need be listed.
void spare_the_list(Candidate& candidate, const Problem& problem, const Machine& machine) {
  constexpr int kOnUnit = 3;  // most of which find no tile, and end at once
  auto config = candidate.config.as<Config>();
  const int64_t segments = ceil_div<int64_t>(problem.length_k, kSegment);
  const int64_t packed = config.pack ? problem.group : 1;
  const int64_t tiles = problem.tiles_of(problem.length_q * packed, config.tile[0]);
  if (segments > kMaxSplits ||
      tiles * segments * problem.heads / packed > int64_t{kOnUnit} * machine.compute_units)
    return;
  config.balance = Balance::No;
  config.persistent = false;
  config.splits = static_cast<int>(segments);
  candidate.config = Settings::of(config, 1);
}

// wgmma goes through wide 16-bit keys as fast as memory gives them, however empty its tile is, so
// decodes can run beside the prefill in its pass. Where they are most of the work, that takes two
// workgroups on a unit, of which one reads while the other starts a job.
bool takes_decodes(const Config& config, const Problem& problem) {
  constexpr int kFewDecodes = 8, kTallRows = 128;
  if (config.atom != 64 || problem.dims[0] + problem.dims[1] < 256 ||
      is_fp8(problem[Role::V].dtype))
    return false;
  const int64_t tall_tiles = (problem.length_q - problem.batch) * problem.group / kTallRows;
  return problem.batch <= std::max<int64_t>(2 * tall_tiles, kFewDecodes) ||
         resident_workgroups(config) > 1;
}

Candidate best_for_decodes(const Problem& problem, const Machine& machine) {
  const int64_t batch = std::min(problem.batch, problem.length_q);
  return ranked(few_rows_candidates(resized(problem, batch, batch), machine), machine)[0];
}

}  // namespace

bool cache_is_near(const Problem& problem) {
  return problem.has(Role::Table) &&
         std::ranges::all_of(std::array{Role::K, Role::V}, [&](Role role) {
           const TensorArg& cache = problem[role];
           double span = 0;
           for (const int axis : {0, 2}) {
             if (cache.stride(axis) < 0 || cache.size(axis) == 0) return false;
             span += static_cast<double>(cache.stride(axis)) *
                     static_cast<double>(cache.size(axis) - 1);
           }
           return span * bytes(cache.dtype) < 0x1p36 - 16;
         });
}

void balance_rows(Config& config, const Problem& problem, const Machine& machine, int on_a_unit) {
  constexpr int kFewestKeys = 64;  // of a share
  constexpr int kShortKeys = 256;  // of a table whose sequences are not worth a merge
  if (problem.invariant) {
    config.balance = Balance::List;
    config.splits = kMaxSplits;
    return;
  }
  const int64_t lanes = (config.pack ? problem.kv_heads : problem.heads) *
                        (config.latent ? 1 : problem.spec(config).parts(problem.dims[1]));
  const int64_t rows =
      static_cast<int64_t>(std::ceil(problem.mean_queries())) * (config.pack ? problem.group : 1);
  const int64_t tiles =
      std::min(problem.batch, problem.length_q) * ceil_div<int64_t>(rows, config.tile[0]);
  const bool whole = problem.length_k <= kShortKeys && !problem.has(Role::PageStarts);
  const int64_t useful = whole ? tiles : tiles * ceil_div<int64_t>(problem.length_k, kFewestKeys);
  int64_t shares =
      std::min({int64_t{machine.compute_units} * on_a_unit / lanes, useful, int64_t{kMaxShares}});
  // Equal sequences are then cut at their ends.
  if (shares >= tiles && shares % tiles * 6 <= shares)
    shares -= shares % tiles;
  else if (const int64_t each = ceil_div(tiles, std::max<int64_t>(shares, 1));
           tiles % each == 0 && tiles / each * 6 >= shares * 5)
    shares = std::min(shares, tiles / each);
  config.splits = static_cast<int>(std::max<int64_t>(shares, 1));
  config.balance = whole ? Balance::Whole : Balance::Shares;
}

Config few_rows_config(const Problem& problem, const Machine& machine) {
  return best_for_decodes(problem, machine).config.as<Config>();
}

std::vector<Candidate> paged_candidates(const Problem& problem, const Machine& machine) {
  // Each wave of the list's kernel reads all lengths. Decode needs it only for batch invariance.
  constexpr int kMostListed = 1 << 14;
  const bool too_many =
      problem.batch > kMostListed && (problem.invariant || problem.length_q > problem.batch);
  if (!too_many || problem.invariant)
    if (std::vector<Candidate> all = latent_candidates(problem, machine); !all.empty()) return all;
  if (too_many) return split_candidates(problem, machine);
  // One sequence can have all tokens that the others leave.
  const int64_t longest = problem.length_q - problem.batch + 1;
  if (longest <= 1 || longest * problem.group <= kDecodeRows) {
    std::vector<Candidate> all = few_rows_candidates(problem, machine);
    if (problem.invariant)
      for (Candidate& each : all) spare_the_list(each, problem, machine);
    else if (problem.length_q <= problem.batch)
      add_step_candidates(all, problem, machine);
    return all;
  }

  // Equal numbers of queries are likelier than one sequence that happens to make up such a total.
  const bool even = problem.length_q % problem.batch == 0 && problem.length_q / problem.batch <= 16;
  const Problem tall =
      even ? resized(problem, problem.batch, problem.length_q) : resized(problem, 1, longest);
  const int few =
      problem.batch > 1 ? std::max(kDecodeRows / static_cast<int>(problem.group), 1) : 0;
  std::vector<Candidate> all = balanced_tiles(tall, machine, [&](Config& config) {
    config.balance = Balance::List;
    config.splits = kMaxSplits;
    config.few = !even && takes_decodes(config, problem) ? 0 : few;
  });
  if (few == 0) return all;
  const std::vector<Work> decodes = best_for_decodes(problem, machine).work;
  for (Candidate& each : all) {
    if (each.config.as<Config>().few > 0)
      each.work.insert(each.work.end(), decodes.begin(), decodes.end());
    else
      each.work[0].bytes += decodes[0].bytes;
  }
  return all;
}

}  // namespace rocke::attention
