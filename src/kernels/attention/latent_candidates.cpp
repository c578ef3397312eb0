#include <algorithm>
#include <cmath>

#include "kernels/attention/balance.h"
#include "kernels/attention/latent_parts.h"
#include "kernels/attention/op.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke::attention {
namespace {

struct LatentRow {
  double efficiency;  // as in Work
  int on_a_unit;      // workgroups
  Config config;
};

// The heads of a KV head, even after latent_problem.
int64_t real_group(const Problem& problem) {
  return problem.heads / std::max<int64_t>(problem[Role::K].size(1), 1);
}

// For each height, the first that can run is taken.
std::vector<LatentRow> latent_rows(const Problem& problem, const Target& target) {
  std::vector<LatentRow> rows;
  const bool widens = is_fp8(problem[Role::K].dtype);
  if (widens && target.has(Feature::Wgmma) && (!problem.invariant || real_group(problem) <= 32))
    rows.push_back({0.36,
                    1,
                    {.tile = {16, 32},
                     .pipeline = {tile::Schedule::Specialized, tile::CopyEngine::Async, 8},
                     .raw = true}});
  for (int stages = 8; target.has(Feature::Wgmma) && stages >= 4; --stages)
    rows.push_back({widens ? 0.5 : 0.8,
                    1,
                    {.tile = {64, 32},
                     .atom = 64,
                     .pipeline = {tile::Schedule::Specialized, tile::CopyEngine::Async, stages}}});
  const auto lockstep = [&](tile::Shape tile, int waves, int stages, int min_waves) {
    rows.push_back(
        {tile[0] / (tile[0] + 90.0),
         target.has(Feature::Ptx) ? min_waves : 1,
         {.tile = tile, .pipeline = {.stages = stages}, .min_waves = min_waves, .waves = waves}});
  };
  if (target.has(Feature::Mfma)) {
    for (const int height : {16, 32}) lockstep({height, 32}, 4, 1, 2);
    for (const int stages : {2, 1}) lockstep({64, 32}, 8, stages, 2);
    for (const int keys : {32, 16}) lockstep({128, keys}, 8, 2, 2);
  } else if (target.has(Feature::Wmma)) {
    for (const int height : {16, 32}) lockstep({height, 16}, 8, 1, 0);
  } else if (!latent_obstacle(problem.spec(rows.at(0).config)).empty()) {
    lockstep({16, 32}, 4, 1, 3);
    lockstep({32, 32}, 4, 1, 2);
  }
  return rows;
}

// Under batch invariance they all sum in the order of the tile that one query's heads fill.
std::vector<LatentRow> usable_latent_rows(const Problem& problem, const Target& target) {
  // The other kernels hold narrower values in the waves that have the scores.
  constexpr int kFewestValues = 129;
  if (!problem.shared_kv || problem.dims[1] < kFewestValues || problem.length_k == 0 ||
      problem.length_q * problem.group > kMaxLength)
    return {};
  std::vector<LatentRow> usable;
  for (LatentRow& row : latent_rows(problem, target)) {
    Config& config = row.config;
    config.latent = config.pack = true;
    if (!usable.empty() && usable.back().config.tile[0] == config.tile[0]) continue;
    const Spec spec = problem.spec(config);
    if (LatentShape(spec, target).lds_bytes <= target.lds_bytes && latent_obstacle(spec).empty())
      usable.push_back(row);
  }
  if (!problem.invariant || usable.empty()) return usable;
  Config usual = usable[0].config;
  for (const LatentRow& row : usable)
    if (row.config.atom == usual.atom && row.config.tile[0] <= real_group(problem))
      usual = row.config;
  std::erase_if(usable, [&](const LatentRow& row) {
    return row.config.atom != usual.atom || row.config.tile[1] != usual.tile[1] ||
           row.config.raw != usual.raw;
  });
  return usable;
}

// Whether all sequences are likely to have the same few queries.
bool is_decode_like(const Problem& problem) {
  constexpr int kMostQueries = 16;
  return problem.length_q <= problem.batch || (problem.length_q % problem.batch == 0 &&
                                               problem.length_q / problem.batch <= kMostQueries);
}

Candidate latent_candidate(const Problem& problem, const Machine& machine, LatentRow row) {
  const Target& target = machine.target;
  const LatentShape shape(problem.spec(row.config), target);
  const double queries = std::max(problem.mean_queries(), 1.0);
  const double rows = queries * static_cast<double>(problem.group);
  const double tiles = std::ceil(rows / shape.rows);  // of one KV head of a sequence
  const double all_tiles = tiles * static_cast<double>(problem.batch * problem.kv_heads);
  const double keys = visible_pairs(problem) / rows;
  const double steps = keys * tiles / shape.keys;
  const double products = 1.0 * shape.rows * shape.keys * (shape.depth + shape.columns);
  const double key_bytes = problem.dims[0] * bytes(problem[Role::K].dtype);
  const double part_bytes = 4 * std::min<double>(shape.rows, rows) * shape.columns;

  // More workgroups each have fewer steps, but each writes a part that the merge reads. The sum of
  // those two times is least where they are equal. Some parts never leave L2.
  const double step_seconds = products / row.efficiency / target.rates.products;
  const double part_seconds = 1.5 * part_bytes / (machine.memory_rate * machine.compute_units);
  const double best = std::max(std::sqrt(steps * step_seconds / part_seconds), all_tiles);
  Machine used = machine;
  used.compute_units =
      static_cast<int>(std::clamp<double>(std::ceil(best / row.on_a_unit), 1, used.compute_units));
  double workgroups = used.compute_units * row.on_a_unit;

  Config& config = row.config;
  config.balance = is_decode_like(problem) ? Balance::Shares : Balance::List;
  config.splits = kMaxSplits;
  if (problem.invariant) {
    // Where every segment that the table could hold can have a workgroup, none need be listed.
    const int64_t segments = ceil_div<int64_t>(problem.length_k, kSegment);
    const double jobs = all_tiles * static_cast<double>(segments);
    // Some of those find no tile. Several dies take workgroups in turn, and may get only such ones.
    const int64_t places = problem.tiles_of(problem.length_q * problem.group, shape.rows);
    const bool fits = target.dies > 1
                          ? places * segments * problem.kv_heads <= machine.compute_units
                          : jobs <= machine.compute_units || segments == 1;
    config.persistent = !fits || segments > kMaxSplits || !is_decode_like(problem);
    config.balance = config.persistent ? Balance::List : Balance::No;
    if (!config.persistent) config.splits = static_cast<int>(segments);
    workgroups = std::min<double>(jobs, machine.compute_units);
  } else if (config.balance == Balance::Shares) {
    balance_rows(config, latent_problem(problem, config), used, row.on_a_unit);
  }
  // Tiles that run side by side may be on different dies, each with an L2 of its own.
  const Work pass{.bytes = keys * key_bytes * std::min<double>(tiles, target.dies),
                  .workgroups = workgroups,
                  .occupancy = 1.0 * row.on_a_unit,
                  .steps = steps / workgroups + 1,
                  .step = {products, 0, shape.keys * key_bytes},
                  .efficiency = row.efficiency,
                  .round_trips = 5};
  const double parts = workgroups > all_tiles ? workgroups : 0;
  return {Settings::of(config, 1), {pass, streaming(2 * parts * part_bytes)}};
}

}  // namespace

Problem latent_problem(Problem problem, const Config& config) {
  if (!problem.shared_kv)
    fail(
        "latent needs v_cache to be a view of the first columns of k_cache, like k_cache[..., "
        ":512].");
  if (problem.kv_heads != 1 || config.balance == Balance::List) return problem;
  const auto queries = static_cast<int64_t>(std::ceil(problem.mean_queries()));
  const int64_t tiles = ceil_div<int64_t>(queries * problem.group, std::max(config.tile[0], 1));
  if (tiles > 1 && problem.group % tiles == 0) {
    problem.kv_heads = tiles;
    problem.group /= tiles;
  }
  return problem;
}

std::optional<std::string> latent_invariance_obstacle(const Problem& problem, const Config& config,
                                                      const Target& target) {
  const std::vector<LatentRow> rows = usable_latent_rows(problem, target);
  if (rows.empty()) return {};
  const Config& usual = rows[0].config;
  if (!config.latent || config.atom != usual.atom || config.raw != usual.raw ||
      config.tile[1] != usual.tile[1])
    return format("this cache needs latent=yes, atom={}, raw={} and steps of {} keys", usual.atom,
                  usual.raw ? "yes" : "no", usual.tile[1]);
  const int64_t segments = ceil_div<int64_t>(problem.length_k, kSegment);
  if (config.balance == Balance::No ? config.splits >= segments
                                    : config.persistent && config.splits > 1)
    return "";
  return format(
      "it needs balance=list with persistent=yes and splits, or balance=no with {} splits",
      segments);
}

std::vector<Candidate> latent_candidates(const Problem& problem, const Machine& machine) {
  std::vector<Candidate> all;
  for (const LatentRow& row : usable_latent_rows(problem, machine.target))
    all.push_back(latent_candidate(problem, machine, row));
  return all;
}

}  // namespace rocke::attention
