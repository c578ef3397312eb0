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
  Config config;
};

// For each height, the first that fits is taken.
std::vector<LatentRow> latent_rows(const Target& target) {
  std::vector<LatentRow> rows;
  if (target.has(Feature::Wgmma))
    for (int stages = 8; stages >= 4; --stages)
      rows.push_back({0.8,
                      {.tile = {64, 32},
                       .atom = 64,
                       .pipeline = {.schedule = tile::Schedule::Specialized,
                                    .engine = tile::CopyEngine::Async,
                                    .stages = stages}}});
  const bool wide = target.has(Feature::Mfma);
  for (const int height : {16, 32, 64, 128})
    for (const int keys : {32, 16})
      for (const int stages : {2, 1}) {
        // Short tiles wait for memory, which a second workgroup hides better than a second buffer.
        if (height > (wide ? 128 : 32) || (height <= 32 && stages == 2) ||
            (keys == 32 && target.has(Feature::Wmma)))
          continue;
        rows.push_back({height / (height + (wide ? 90.0 : 200.0)),
                        {.tile = {height, keys},
                         .pipeline = {.stages = stages},
                         .min_waves = wide ? 2 : 0,
                         .waves = wide && height <= 32 ? 4 : 8}});
      }
  return rows;
}

// Whether all sequences are likely to have the same few queries.
bool is_decode_like(const Problem& problem) {
  constexpr int kMostQueries = 16;
  return problem.length_q <= problem.batch || (problem.length_q % problem.batch == 0 &&
                                               problem.length_q / problem.batch <= kMostQueries);
}

Candidate latent_candidate(const Problem& given, const Machine& machine, LatentRow row,
                           const LatentShape& shape) {
  const Target& target = machine.target;
  Config& config = row.config;
  const int on_a_unit = std::clamp(target.lds_bytes / shape.lds_bytes, 1,
                                   std::max(8 * target.wave_size / shape.threads, 1));
  config.balance = Balance::List;
  config.splits = kMaxSplits;
  if (is_decode_like(given)) {
    config.balance = Balance::Shares;
    balance_rows(config, latent_problem(given, config), machine, on_a_unit);
  }
  const double queries = std::max(given.mean_queries(), 1.0);
  const double rows = queries * static_cast<double>(given.group);
  const double tiles = std::ceil(rows / shape.rows);
  const double keys = visible_pairs(given) / static_cast<double>(given.group) / queries;
  const double row_bytes = given.dims[0] * bytes(given[Role::K].dtype);
  const double workgroups = machine.compute_units * on_a_unit;
  const double parts = 8 * workgroups * std::min(shape.rows * 1.0, rows) * shape.columns;
  // Workgroups that run side by side are on different dies, each with an L2 of its own.
  return {Settings::of(config, 1),
          {{.bytes = keys * row_bytes * std::min<double>(tiles, target.dies) + parts,
            .workgroups = workgroups,
            .occupancy = 1.0 * on_a_unit,
            .steps = keys * tiles / shape.keys / workgroups + 1,
            .step = {1.0 * shape.rows * shape.keys * (shape.depth + shape.columns), 0,
                     shape.keys * row_bytes},
            .efficiency = row.efficiency,
            .stages = 1.0 * config.pipeline.stages,
            .round_trips = 5}}};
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
  if (!problem.shared_kv || problem.dims[1] < kFewestValues ||
      problem.length_q * problem.group > kMaxLength)
    return {};
  std::vector<Candidate> all;
  int taken = 0;
  for (LatentRow& row : latent_rows(machine.target)) {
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
