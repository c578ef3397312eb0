#include "dispatch/gemm.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

const std::vector<GemmCandidate>& all_candidates() {
  static const std::vector<GemmCandidate> table = [] {
    std::vector<GemmCandidate> rows;
    Feature feature{};
    std::string common;
    const auto family = [&](Feature of, std::string settings) {
      feature = of;
      common = std::move(settings) + " band=8 ";
    };
    const auto add = [&](double efficiency, bool needs_aligned, const char* settings) {
      rows.push_back({feature, parse_gemm_config(common + settings), efficiency, needs_aligned});
    };
    family(Feature::Cdna3, "atom=16x16x16 dies=8 store=direct");
    add(0.95, true, "tile=256x256x64 waves=2x4 schedule=pingpong stages=1");
    add(0.70, false, "tile=128x128x32 waves=2x2 min_waves=2");
    add(0.40, false, "tile=64x64x64 waves=2x2 min_waves=2");
    family(Feature::Cdna4, "atom=16x16x32 dies=8 copy=direct store=direct");
    add(0.95, true, "tile=256x256x64 waves=2x4 schedule=pingpong");
    add(0.65, false, "tile=128x128x64 waves=2x2 min_waves=2");
    add(0.35, false, "tile=64x64x64 waves=2x2 min_waves=2");
    for (const Feature rdna : {Feature::Rdna3, Feature::Rdna4}) {
      family(rdna, rdna == Feature::Rdna3 ? "atom=16x16x16" : "atom=16x16x16 store=direct");
      add(0.80, true, "tile=128x128x32 waves=2x2");
      add(0.50, false, "tile=64x64x32 waves=2x2");
    }
    family(Feature::Hopper, "schedule=specialized copy=tma store=tma persistent=yes");
    add(0.95, false, "tile=128x256x64 waves=2x1 atom=64x256x16 stages=4 cluster=2");
    add(0.90, false, "tile=128x256x64 waves=2x1 atom=64x256x16 stages=4");
    add(0.75, false, "tile=128x128x64 waves=2x1 atom=64x128x16 stages=6");
    add(0.35, false, "tile=64x64x64 waves=1x1 atom=64x64x16 stages=8");
    family(Feature::Ptx, "atom=16x8x16");
    add(0.35, true, "tile=128x128x32 waves=2x2");
    add(0.20, false, "tile=64x64x32 waves=2x2");
    return rows;
  }();
  return table;
}

// Why the candidate cannot run the problem, or nothing.
std::string_view obstacle(const GemmCandidate& candidate, const GemmProblem& problem) {
  if (candidate.config.pipeline.engine == tile::CopyEngine::Tma)
    return problem.a.fits_tma() && problem.b.fits_tma() ? "" : "TMA cannot address a or b";
  const auto aligned = [](const tile::MatrixArgument& matrix) {
    const tile::MemoryForm form = matrix.form();
    return !form.far && form.width * bytes(matrix.dtype) == tile::kChunkBytes;
  };
  const bool fits = aligned(problem.a) && aligned(problem.b) && !problem.c.form().far;
  return fits || !candidate.needs_aligned ? "" : "it needs near rows in 16-byte pieces";
}

// The time of the busiest compute unit, in multiply-adds at the peak rate.
double cost(const GemmCandidate& candidate, const GemmProblem& problem, int compute_units) {
  if (!obstacle(candidate, problem).empty()) return INFINITY;
  constexpr int64_t kStartAndEnd = 128;  // a tile's prologue and epilogue, as a length of K
  const auto [m, n, k] = candidate.config.tile;
  const int64_t rounds = ceil_div<int64_t>(gemm_workgroups(problem, candidate.config), compute_units);
  const int64_t depth = round_up<int64_t>(problem.k(), k) + kStartAndEnd;
  return static_cast<double>(std::max<int64_t>(rounds, 1)) * m * n * static_cast<double>(depth) /
         candidate.efficiency;
}

using Ranking = std::vector<std::pair<double, const GemmCandidate*>>;

Ranking ranked(const GemmProblem& problem, const Target& target, int compute_units) {
  Ranking ranking;
  for (const GemmCandidate* candidate : gemm_candidates(target))
    ranking.emplace_back(cost(*candidate, problem, std::max(compute_units, 1)), candidate);
  std::ranges::sort(ranking);
  ensure(!ranking.empty() && std::isfinite(ranking[0].first), "a target has no general GEMM");
  return ranking;
}

std::string explain(const Ranking& ranking, const GemmProblem& problem, const Target& target, int compute_units) {
  std::string text = format("{}x{}x{} on {} with {} compute units, by modelled time:", problem.m(),
                            problem.n(), problem.k(), target.name, compute_units);
  for (const auto& [time, candidate] : ranking) {
    const std::string config = to_string(candidate->config);
    text += std::isfinite(time) ? format("\n  {:.2f}x  {}", time / ranking[0].first, config)
                                : format("\n  no     {} ({})", config, obstacle(*candidate, problem));
  }
  return text;
}

}  // namespace

std::vector<const GemmCandidate*> gemm_candidates(const Target& target) {
  std::vector<const GemmCandidate*> candidates;
  for (const GemmCandidate& candidate : all_candidates())
    if (target.has(candidate.feature)) candidates.push_back(&candidate);
  return candidates;
}

GemmSpec dispatch_gemm(const GemmProblem& problem, const Target& target, int compute_units) {
  return gemm_spec_for(problem, ranked(problem, target, compute_units)[0].second->config);
}

std::string explain_gemm(const GemmProblem& problem, const Target& target, int compute_units) {
  return explain(ranked(problem, target, compute_units), problem, target, compute_units);
}

std::pair<UniversalGemm, std::string> dispatch_universal_gemm(std::array<int64_t, 3> mnk, DType dtype,
                                                              const Target& target) {
  const auto [m, n, k] = mnk;
  if (std::min({m, n, k}) < 0) fail("gemm: M, N and K are {}, {} and {}; none may be negative.", m, n, k);
  if (dtype != DType::F16 && dtype != DType::BF16) fail("gemm: dtype must be fp16 or bf16, not {}.", name(dtype));
  const GemmProblem problem =
      GemmProblem{{0, dtype, {m, k}, {k, 1}}, {0, dtype, {n, k}, {k, 1}}, {0, dtype, {m, n}, {n, 1}}}.normalized();
  Ranking ranking = ranked(problem, target, target.compute_units);
  std::erase_if(ranking, [](const auto& entry) { return entry.second->config.pipeline.engine == tile::CopyEngine::Tma; });
  return {as_universal_gemm(ranking[0].second->config, dtype, target),
          explain(ranking, problem, target, target.compute_units)};
}

}  // namespace rocke
