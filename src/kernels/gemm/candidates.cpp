#include "kernels/gemm/candidates.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

struct Row {
  GemmConfig config;
  // The share of the matrix units' peak that its main loop is taken to reach. An estimate, which
  // only has to rank the candidates of one target.
  double efficiency;
  // It has no registers to spare for narrow or far accesses.
  bool needs_aligned;
};

std::vector<Row> make_rows(const Target& target) {
  std::vector<Row> rows;
  std::string common;
  const auto add = [&](double efficiency, bool needs_aligned, const char* settings) {
    const std::string text = format("band=8 dies={} {} {}", target.dies, common, settings);
    rows.push_back({parse_spec<GemmConfig>(text), efficiency, needs_aligned});
  };
  if (target.has(Feature::Cdna4)) {
    common = "atom=16x16x32 copy=direct store=direct";
    add(0.95, true, "tile=256x256x64 waves=2x4 schedule=pingpong");
    add(0.65, false, "tile=128x128x64 waves=2x2 min_waves=2");
    add(0.35, false, "tile=64x64x64 waves=2x2 min_waves=2");
  } else if (target.has(Feature::Cdna)) {
    common = "atom=16x16x16 store=direct";
    add(0.95, true, "tile=256x256x64 waves=2x4 schedule=pingpong stages=1");
    add(0.70, false, "tile=128x128x32 waves=2x2 min_waves=2");
    add(0.40, false, "tile=64x64x64 waves=2x2 min_waves=2");
  } else if (target.has(Feature::Amdgpu)) {
    common = target.has(Feature::Rdna3) ? "atom=16x16x16" : "atom=16x16x16 store=direct";
    add(0.80, true, "tile=128x128x32 waves=2x2");
    add(0.50, false, "tile=64x64x32 waves=2x2");
  } else {
    common = "schedule=specialized copy=tma store=tma persistent=yes";
    add(0.95, false, "tile=128x256x64 waves=2x1 atom=64x256x16 stages=4");
    add(0.94, false, "tile=128x256x64 waves=2x1 atom=64x256x16 stages=4 cluster=2");
    add(0.75, false, "tile=128x128x64 waves=2x1 atom=64x128x16 stages=6");
    add(0.35, false, "tile=64x64x64 waves=1x1 atom=64x64x16 stages=8");
    common = "atom=16x8x16";
    add(0.35, true, "tile=128x128x32 waves=2x2");
    add(0.20, false, "tile=64x64x32 waves=2x2");
  }
  return rows;
}

const std::vector<Row>& rows_of(const Target& target) {
  static const auto table = [] {
    std::vector<std::vector<Row>> rows;
    for (const Target& each : targets()) rows.push_back(make_rows(each));
    return rows;
  }();
  return table.at(&target - targets().data());
}

// Why the candidate cannot run the problem, or nothing.
std::string_view obstacle(const Row& candidate, const GemmProblem& problem) {
  if (candidate.config.pipeline.engine == tile::CopyEngine::Tma)
    return problem.a.fits_tma() && problem.b.fits_tma() ? "" : "TMA cannot address a or b";
  const auto aligned = [](const tile::MatrixArgument& matrix) {
    const tile::MemoryForm form = matrix.form();
    return !form.far && form.width * bytes(matrix.dtype) == tile::kChunkBytes;
  };
  const bool fits = aligned(problem.a) && aligned(problem.b) && !problem.c.form().far;
  return fits || !candidate.needs_aligned ? "" : "it needs near rows in 16-byte pieces";
}

// The time of the busiest compute unit, at a nominal rate.
double cost(const Row& candidate, const GemmProblem& problem, int compute_units) {
  constexpr double kMultiplyAddsEachSecond = 2e12;
  constexpr int64_t kStartAndEnd = 128;  // a tile's prologue and epilogue, as a length of K
  const auto [m, n, k] = candidate.config.tile;
  const int64_t rounds =
      ceil_div<int64_t>(gemm_workgroups(problem, candidate.config), compute_units);
  const int64_t depth = round_up<int64_t>(problem.k(), k) + kStartAndEnd;
  return static_cast<double>(std::max<int64_t>(rounds, 1)) * m * n * static_cast<double>(depth) /
         candidate.efficiency / kMultiplyAddsEachSecond;
}

}  // namespace

std::vector<std::string> gemm_configs(const Target& target) {
  std::vector<std::string> configs;
  for (const Row& row : rows_of(target)) configs.push_back(to_string(row.config));
  return configs;
}

std::vector<Candidate> gemm_candidates(const GemmProblem& problem, const Machine& machine) {
  std::vector<Candidate> candidates;
  for (const Row& row : rows_of(machine.target))
    candidates.push_back({to_string(row.config), cost(row, problem, machine.compute_units),
                          std::string(obstacle(row, problem))});
  return candidates;
}

std::pair<UniversalGemm, std::string> dispatch_universal_gemm(std::array<int64_t, 3> mnk,
                                                              DType dtype, const Target& target) {
  const auto [m, n, k] = mnk;
  if (std::min({m, n, k}) < 0)
    fail("gemm: M, N and K are {}, {} and {}; none may be negative.", m, n, k);
  if (dtype != DType::F16 && dtype != DType::BF16)
    fail("gemm: dtype must be fp16 or bf16, not {}.", name(dtype));
  const GemmProblem problem = GemmProblem{
      {0, dtype, {m, k}, {k, 1}},
      {0, dtype, {n, k}, {k, 1}},
      {0, dtype, {m, n}, {n, 1}}}.normalized();
  const Row* best = &rows_of(target).back();
  const auto time = [&](const Row& row) { return cost(row, problem, target.compute_units); };
  for (const Row& row : rows_of(target))
    if (row.config.pipeline.engine != tile::CopyEngine::Tma && obstacle(row, problem).empty() &&
        time(row) < time(*best))
      best = &row;
  return {as_universal_gemm(best->config, dtype, target),
          format("{} has the least modelled time for {}x{}x{} on {} with {} compute units",
                 to_string(best->config), m, n, k, target.name, target.compute_units)};
}

}  // namespace rocke
