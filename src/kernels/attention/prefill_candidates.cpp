// The forward pass on wgmma, where a head has enough queries to fill tiles. The tile decides how
// well the jobs fill the GPU and the sequences, and how many groups of four waves share a unit:
//
//   one group      | q k' | softmax | q k' | softmax |     the matrix unit waits for the softmax
//   two groups     | q k' | softmax | q k' | softmax |
//                          | q k' | softmax | q k' |       they overlap in part
//
// Three or four groups overlap better still, but have registers only for small heads. The constants
// here were fitted to 710 measured times, of head sizes from 40 to 256.
#include <algorithm>
#include <cmath>

#include "kernels/attention/bias_ring.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/op.h"
#include "kernels/common/alignment.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

struct Tiling {
  int height, width;
  int resident = 1;  // workgroups on a compute unit
};

// clang-format off
constexpr auto kTilings = std::to_array<Tiling>({
    {256, 64},
    {192, 128}, {192, 96}, {192, 80}, {192, 64},
    {128, 128}, {128, 112}, {128, 96}, {128, 80}, {128, 64},
    {64, 128}, {64, 64}, {64, 128, 2}, {64, 64, 2}});
// clang-format on

// Gives the tiling as many of the faster settings as there is room for. False if it does not fit.
bool furnish(Spec& spec, const Tiling& tiling, const Target& target) {
  constexpr int kAddresses = 32;  // registers
  Config& config = spec.config;
  const int depth = spec.multiplied(spec.dims[0]), columns = spec.multiplied(spec.dims[1]);
  const bool plain =
      !spec.softcap && !spec.any_scale && !spec.has(Role::Slopes) && !config.bias_ring;
  const int allowed =
      tile::register_shares(tiling.resident > 1 ? 128 : std::max(2 * tiling.height, 256),
                            config.pipeline.engine)
          .team;
  // The sums, the scores and their weights in 16 bits. Writing the sums takes half as many again.
  int registers = columns / 2 + tiling.width * 3 / 4;
  if (registers + kAddresses + (plain ? 0 : tiling.width / 4) > allowed) return false;
  config.speculate = plain && registers + tiling.width / 2 + columns / 4 + 8 <= allowed;
  // With nothing to overlap, one group gains more by speculating than by a wider step.
  if (plain && !config.speculate && tiling.height * tiling.resident == 64 && tiling.width > 64)
    return false;
  if (config.speculate) registers += tiling.width / 2;
  // A narrow product would spend as long on reading q from LDS as on k.
  config.hold = config.persistent && tiling.width <= 96 && depth <= 128 &&
                registers + depth / 4 <= allowed - 24;

  const int kept = 2 * tiling.height * (spec.padded(depth) + kStagedColumns) + 2048;
  const int stage =
      2 * tiling.width * (spec.padded(depth) + spec.padded(columns)) + bias_ring_bytes(spec);
  const int stages = (target.lds_bytes / tiling.resident - kept) / stage;
  // Small heads keep room for a second tile of queries.
  config.pipeline.stages = stages >= (tiling.width > 96 ? 6 : 4) ? 4 : 2;
  return stages >= 2;
}

// What the busiest workgroup does.
struct Share {
  double jobs = 0, steps = 0;
};

// It follows the order of jobs.cpp. A job costs as much as `overhead` steps beside its own.
Share busiest_share(const Problem& problem, const Config& config, double lanes, double slots,
                    double overhead) {
  const double queries = problem.mean_queries(), keys = problem.mean_keys();
  const double tokens = config.tile[0] / static_cast<double>(config.pack ? problem.group : 1);
  const double tiles = std::ceil(queries / tokens);
  const auto steps_of = [&](double tile) {
    const double first = tile * tokens + keys - queries;
    const double end =
        std::min(std::min(first + tokens, keys) + static_cast<double>(problem.right), keys);
    const double seen = end - std::max(first - static_cast<double>(problem.left), 0.0);
    return std::max(std::ceil(seen / config.tile[1] / config.splits), 1.0);
  };
  const int samples = static_cast<int>(std::min(tiles, 16.0));
  double mean = 0;
  for (int i = 0; i < samples; ++i)
    mean += steps_of(std::floor((i + 0.5) * tiles / samples)) / samples;
  if (tiles == 1 || (problem.left < kUnlimited) == (problem.right < kUnlimited)) {
    const double jobs = std::ceil(lanes * tiles / slots);
    return {jobs, jobs * mean};
  }

  const double ranks = 2 * std::ceil(tiles / 2), units = lanes * ranks / 2;
  const double over = std::fmod(units, slots);
  const double singles = over > 0 ? 2 * std::min(units, slots + over) : 0;
  const double folded = (units - singles / 2) / slots * 2 * tiles / ranks;
  slots = std::min(slots, units + singles / 2);
  Share most;
  for (const double place : {0.0, 0.25, 0.5, 0.75, 1.0}) {
    const double own = std::floor(place * (slots - 1));
    Share share{folded, folded * mean};
    for (int round = 0; round < 4; ++round) {
      const double single = round * slots + (round % 2 == 1 ? slots - 1 - own : own);
      const double rank = single < singles ? std::floor(single * ranks / singles) : tiles;
      if (rank >= tiles) break;
      share.jobs += 1;
      share.steps += steps_of(problem.right < kUnlimited ? tiles - 1 - rank : rank);
    }
    if (share.jobs * overhead + share.steps > most.jobs * overhead + most.steps) most = share;
  }
  return most;
}

std::vector<Work> prefill_work(const Problem& problem, const Spec& spec, const Tiling& tiling,
                               double lanes, double jobs, const Machine& machine) {
  const Config& config = spec.config;
  const Rates& rates = machine.target.rates;
  const double together =
      std::min<double>(tiling.resident, std::ceil(jobs / machine.compute_units));
  const double groups = together * tiling.height / 64;
  const int depth = spec.multiplied(spec.dims[0]), columns = spec.multiplied(spec.dims[1]);

  const double scores = tiling.height * tiling.width;
  const double products = scores * (depth + columns);
  const double terms = (spec.softcap ? 10 : 0) + (spec.has(Role::Slopes) ? 6 : 0) +
                       (spec.dropout ? 4 : 0) + (config.bias_ring ? 4 : 0);
  const double operations =
      scores * (terms + (config.speculate ? (groups < 3 ? 10.7 : 11.1) : 11.4)) +
      150 * tiling.height;
  // A step takes a norm of the times of its products and its vector work: their sum for one group.
  const double power = groups < 2 ? 1 : groups < 3 ? 1.9 : 3.6;
  // Two workgroups on a unit each copy k and v for themselves.
  const double copies = 1 + 0.2 * (together - 1) * depth * columns / (128 * 128);
  const double step = (config.persistent ? 1 : 1.1) * copies *
                      std::pow(std::pow(0.95 * products / rates.products, power) +
                                   std::pow(operations / rates.operations, power),
                               1 / power);
  // TMA takes as long for a part of a panel as for all of it, and longer for a part of a sector.
  double row_bytes = 0;
  for (const int dim : spec.dims)
    row_bytes += std::max(2.74 * spec.padded(dim), dim % 16 == 0 ? 0.0 : 400);

  const bool masked = std::min(problem.left, problem.right) < kUnlimited;
  const double trips = (config.persistent ? 1 : 4) +
                       groups * (columns / 95.0 + (masked ? tiling.height / 420.0 : 0));
  const Share share = busiest_share(problem, config, lanes, machine.compute_units * tiling.resident,
                                    trips * rates.latency / (step * together));
  const double parts =
      config.splits == 1 ? 0 : 2 * config.splits * problem[Role::Out].size_in_bytes();
  double bytes = parts + (config.bias_ring ? problem[Role::Bias].size_in_bytes() : 0);
  for (const Role role : {Role::Q, Role::K, Role::V, Role::Out})
    bytes += problem[role].size_in_bytes();
  const Work pass{.bytes = bytes,
                  .workgroups = std::min<double>(jobs, machine.compute_units * tiling.resident),
                  .occupancy = together,
                  .steps = share.steps,
                  .step = {products, operations, tiling.width * row_bytes + bias_ring_bytes(spec)},
                  .efficiency = products / rates.products / step,
                  .stages = 1.0 * config.pipeline.stages,
                  .round_trips = share.jobs * trips};
  if (config.splits == 1) return {pass};
  return {pass, merge_work(problem, config.splits)};
}

}  // namespace

std::vector<Candidate> prefill_candidates(const Problem& problem, const Machine& machine) {
  using enum Role;
  constexpr int kFewestKeys = 256;  // of a split
  const Spec given = problem.spec({});
  const double queries = problem.mean_queries();
  const auto aligned = [&](Role role) { return given.tensors[role].memory.width >= 8; };
  if (!machine.target.has(Feature::Wgmma) || problem.invariant || given.widens(K) ||
      given.widens(V) || given.dtype() == DType::F32 || problem.has(Blocks) ||
      std::ranges::max(problem.dims) > 256 || queries < 64 || problem.batch * problem.heads == 0 ||
      !std::ranges::all_of(std::array{Q, K, V}, aligned))
    return {};
  const bool mappable = !problem.has(StartsQ) &&
                        std::ranges::all_of(std::array{Q, K, V},
                                            [&](Role role) { return fits_tma(problem[role], -1); });

  std::vector<Candidate> all;
  for (const bool pack : {false, true}) {
    if (pack && (problem.group == 1 || problem.dropout > 0 ||
                 problem.length_q * problem.group > kMaxLength))
      continue;
    const bool mapped = mappable && !pack;
    const bool ring = problem.has(Bias) && !problem.spec({.pack = pack}).bias_by_key;
    if (ring && !(mapped && suits_bias_ring(problem))) continue;
    const double packed = pack ? static_cast<double>(problem.group) : 1;
    const double heads = static_cast<double>(problem.batch * problem.heads) / packed;
    for (const Tiling& tiling : kTilings) {
      // Producers that gather rows need more registers than three groups leave them.
      if (!mapped && (tiling.height > 128 || tiling.width % 64 != 0)) continue;
      Spec spec = given;
      spec.config = {
          .tile = {tiling.height, tiling.width},
          .atom = 64,
          .pipeline = {.schedule = tile::Schedule::Specialized,
                       .engine = mapped ? tile::CopyEngine::Tma : tile::CopyEngine::Async,
                       .alternate = tiling.height > 64},
          // Ragged jobs that have no list are left to the hardware to deal out.
          .persistent = mapped || problem.has(Table),
          .band = mapped ? 1 : Config().band,
          .min_waves = tiling.resident > 1 ? 4 : 0,
          .pack = pack};
      spec.config.bias_ring = ring;
      // Beside a bias, larger tiles were measured to gain only with wide heads and no ranges.
      if (ring && tiling.height * tiling.width > 128 * 64 &&
          (problem.dims[0] <= 64 || problem.has(KeyRanges)))
        continue;
      if ((ring && tiling.width % 64 != 0) || !furnish(spec, tiling, machine.target)) continue;
      const double jobs = heads * std::ceil(queries * packed / tiling.height);
      const double filling = std::min(machine.compute_units * tiling.resident / jobs,
                                      problem.mean_keys() / kFewestKeys);
      for (const int splits : {1, static_cast<int>(std::min<double>(filling, kMaxSplits))}) {
        spec.config.splits = splits;
        spec.config.tma_store = mapped && splits == 1 && aligned(Out) && fits_tma(problem[Out], -1);
        all.push_back(
            {Settings::of(spec.config, 1),
             prefill_work(problem, spec, tiling, heads * splits, jobs * splits, machine)});
        if (filling < 2) break;
      }
    }
  }
  return all;
}

}  // namespace rocke::attention
