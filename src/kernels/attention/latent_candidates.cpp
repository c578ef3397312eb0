#include <algorithm>
#include <cmath>

#include "kernels/attention/latent_parts.h"
#include "kernels/attention/op.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

struct LatentRow {
  double efficiency;  // as in Work
  int on_a_unit;      // workgroups
  Config config;
};

// For each height, the first that can run is taken.
std::vector<LatentRow> latent_rows(const Problem& problem, const Target& target) {
  std::vector<LatentRow> rows;
  const bool widens = is_fp8(problem[Role::K].dtype);
  for (int stages = 8; target.has(Feature::Wgmma) && stages >= 4; --stages)
    rows.push_back({widens ? 0.4 : 0.8,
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
  } else if (widens || !latent_obstacle(problem.spec(rows.at(0).config)).empty()) {
    lockstep({16, 32}, 4, 1, 3);
    lockstep({32, 32}, 4, 1, 2);
  }
  return rows;
}

// Whether all sequences are likely to have the same few queries.
bool is_decode_like(const Problem& problem) {
  constexpr int kMostQueries = 16;
  return problem.length_q <= problem.batch || (problem.length_q % problem.batch == 0 &&
                                               problem.length_q / problem.batch <= kMostQueries);
}

Candidate latent_candidate(const Problem& problem, const Machine& machine, LatentRow row,
                           const LatentShape& shape) {
  const Target& target = machine.target;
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
  const double workgroups = used.compute_units * row.on_a_unit;

  Config& config = row.config;
  config.balance = is_decode_like(problem) ? Balance::Shares : Balance::List;
  config.splits = kMaxSplits;
  if (config.balance == Balance::Shares)
    balance_rows(config, latent_problem(problem, config), used, row.on_a_unit);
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

std::vector<Candidate> latent_candidates(const Problem& problem, const Machine& machine) {
  // The other kernels hold narrower values in the waves that have the scores.
  constexpr int kFewestValues = 129;
  if (!problem.shared_kv || problem.dims[1] < kFewestValues || problem.length_k == 0 ||
      problem.length_q * problem.group > kMaxLength)
    return {};
  std::vector<Candidate> all;
  int taken = 0;
  for (LatentRow& row : latent_rows(problem, machine.target)) {
    row.config.latent = row.config.pack = true;
    const Spec spec = problem.spec(row.config);
    const LatentShape shape(spec, machine.target);
    if (shape.rows == taken || shape.lds_bytes > machine.target.lds_bytes ||
        !latent_obstacle(spec).empty())
      continue;
    taken = shape.rows;
    all.push_back(latent_candidate(problem, machine, row, shape));
  }
  return all;
}

}  // namespace rocke::attention
