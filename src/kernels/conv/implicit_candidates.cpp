// The configurations of convolution on the main loop, and the work that each makes of a problem.
#include <algorithm>
#include <cmath>

#include "kernels/conv/phases.h"
#include "kernels/conv/staging.h"
#include "kernels/elementwise/copy.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

struct Row {
  std::array<int, 3> tile;
  std::array<int, 2> waves;
  double efficiency;  // the share of the matrix units' peak that its loop is taken to reach
  int overlap;        // workgroups that fit on a compute unit, and hide each other's ends
  bool needs_runs;    // it has no registers for narrow or far accesses
};

struct Table {
  GemmConfig common;
  std::vector<Row> rows;

  bool by_tma() const { return common.pipeline.engine == CopyEngine::Tma; }
  bool by_wgmma() const { return common.pipeline.schedule == Schedule::Specialized; }
};

std::vector<Table> tables_of(const Target& target) {
  const auto with_small = [](std::vector<Row> rows) {
    rows.insert(rows.end(), {{{64, 96, 32}, {2, 2}, 0.30, 2, true},
                             {{64, 64, 32}, {2, 2}, 0.25, 2, false},
                             {{128, 32, 32}, {4, 1}, 0.20, 2, false},
                             {{32, 32, 64}, {2, 2}, 0.12, 4, false}});
    return rows;
  };
  const Row oblong = {{128, 64, 32}, {2, 2}, 0.35, 2, true};
  const std::vector<Row> four_waves = with_small({{{128, 128, 32}, {2, 2}, 0.45, 2, true}, oblong});
  if (target.has(Feature::MfmaDoubleDepth) && target.has(Feature::DirectToLds16))
    return {{{.atom = {16, 16, 32},
              .pipeline = {Schedule::PingPong, CopyEngine::Direct},
              .store = StorePath::Direct},
             {{{256, 256, 64}, {2, 4}, 0.72, 1, true}, {{256, 128, 64}, {4, 2}, 0.60, 1, true}}},
            {{.atom = {16, 16, 32},
              .pipeline = {.engine = CopyEngine::Direct},
              .store = StorePath::Direct,
              .min_waves = 2},
             with_small({{{128, 128, 64}, {2, 2}, 0.6, 2, true},
                         {{128, 64, 64}, {2, 2}, 0.45, 2, true}})}};
  if (target.has(Feature::Mfma)) {
    std::vector<Row> rows = four_waves;
    for (Row& row : rows) row.efficiency *= row.tile[0] * row.tile[1] > 128 * 96 ? 1.5 : 1.35;
    return {{{.atom = {16, 16, 16},
              .pipeline = {Schedule::PingPong, CopyEngine::Registers, 1},
              .store = StorePath::Direct},
             {{{256, 128, 64}, {4, 2}, 0.78, 1, true}, {{128, 256, 64}, {2, 4}, 0.80, 1, true}}},
            {{.atom = {16, 16, 16}, .store = StorePath::Direct, .min_waves = 2}, rows}};
  }
  if (target.has(Feature::WmmaRepeated))
    return {
        {{.atom = {16, 16, 16}}, with_small({{{128, 128, 32}, {4, 2}, 0.45, 2, true}, oblong})}};
  if (target.has(Feature::WmmaHalved))
    return {{{.atom = {16, 16, 16}, .store = StorePath::Direct}, four_waves}};
  if (!target.has(Feature::Wgmma)) return {};
  return {{{.pipeline = {Schedule::Specialized, CopyEngine::Tma}, .persistent = true},
           {{{128, 256, 64}, {2, 1}, 0.99, 1, true},
            {{256, 128, 64}, {2, 1}, 0.97, 1, true},
            {{192, 192, 64}, {3, 1}, 0.99, 1, true},
            {{128, 192, 64}, {2, 1}, 0.98, 1, true},
            {{192, 128, 64}, {3, 1}, 0.99, 1, true},
            {{128, 160, 64}, {2, 1}, 0.96, 1, true},
            {{128, 128, 64}, {2, 1}, 0.96, 1, true},
            {{64, 256, 64}, {1, 1}, 0.93, 1, true},
            {{64, 192, 64}, {1, 1}, 0.93, 1, true},
            {{64, 160, 64}, {1, 1}, 0.82, 1, true},
            {{256, 64, 64}, {2, 1}, 0.76, 1, true},
            {{128, 64, 64}, {1, 1}, 0.64, 2, true},
            {{64, 128, 64}, {1, 1}, 0.74, 2, true},
            {{64, 64, 64}, {1, 1}, 0.56, 2, true},
            {{128, 32, 64}, {1, 1}, 0.38, 2, true},
            {{128, 16, 64}, {1, 1}, 0.20, 2, true},
            {{128, 8, 64}, {1, 1}, 0.10, 2, true}}},
          // One team's epilogue runs beside the other's products.
          {{.pipeline = {Schedule::Specialized, CopyEngine::Tma}, .persistent = true, .teams = 2},
           {{{128, 128, 64}, {1, 1}, 0.96, 1, true},
            {{64, 256, 64}, {1, 1}, 0.93, 1, true},
            {{256, 64, 64}, {1, 1}, 0.76, 1, true},
            {{64, 128, 64}, {1, 1}, 0.74, 1, true},
            {{128, 64, 64}, {1, 1}, 0.64, 1, true}}},
          // For the matrices of single taps whose rows do not fill TMA's.
          {{.pipeline = {Schedule::Specialized, CopyEngine::Async}, .persistent = true},
           {{{128, 256, 64}, {2, 1}, 0.95, 1, true},
            {{256, 128, 64}, {2, 1}, 0.95, 1, true},
            {{128, 192, 64}, {2, 1}, 0.95, 1, true},
            {{128, 128, 64}, {2, 1}, 0.93, 1, true},
            {{256, 64, 64}, {2, 1}, 0.76, 1, true},
            {{128, 64, 64}, {1, 1}, 0.64, 2, true},
            {{64, 128, 64}, {1, 1}, 0.74, 2, true},
            {{64, 64, 64}, {1, 1}, 0.56, 2, true}}},
          {{.atom = {16, 8, 16}}, four_waves}};
}

GemmConfig config_of(const Table& table, const Row& row, const ConvProblem& problem,
                     const Target& target) {
  GemmConfig config = table.common;
  config.tile = row.tile;
  config.waves = row.waves;
  config.order.dies = target.dies;
  if (!table.by_wgmma()) return config;
  // As many stages as fit beside the buffers that the result leaves through.
  const auto [m, n, k] = row.tile;
  const int terms = is_tabled(ConvEpilogue::of(problem, problem.y), config)
                        ? config.teams * AffineTable::size_bytes(n)
                        : 0;
  const int buffers = 2 * 128 * (config.teams > 1 ? 128 : m);
  const int spare =
      target.lds_bytes / row.overlap - (table.by_tma() ? 1024 : 2048) - buffers - terms;
  config.atom = {64, n, 16};
  config.pipeline.stages = std::min(spare / ((m + n) * k * 2), 8);
  // Their registers must be shared too.
  if (!table.by_tma() && row.overlap > 1) config.min_waves = 2 * row.overlap;
  config.store = n % kPanelChannels == 0 ? StorePath::Tma : StorePath::Direct;
  return config;
}

// Whether it is a product of plain matrices, one of which has rows that end within a copy by TMA.
bool is_narrow_product(const ConvProblem& problem) {
  const int64_t sizes = problem.channels() | problem.filters();
  return is_plain(problem) && sizes % kPanelChannels != 0 && sizes % 8 == 0;
}

// The factors from here on are fitted to measured times. They count bytes at the rate of L2.

// A step's copies by TMA.
double tma_bytes(const Staged& problem, const GemmConfig& config, const Cover& cover) {
  constexpr double kRow = 128, kOutside = 3.5 * kRow, kFolded = 1.5 * kRow;
  double total = 0;
  for (const int side : {0, 1}) {
    const double size = config.tile[side];
    const auto extent = static_cast<double>(cover.extents[side]);
    const double inside = extent / std::ceil(extent / size);
    // Workgroups that ask for the same rows at once share some of the cost.
    const double sharers =
        std::ceil(static_cast<double>(cover.extents[1 - side]) / config.tile[1 - side]);
    total += size * kRow * (0.84 + 0.4 / sharers) +
             (size - inside) * (problem.of_weights() ? kRow : kOutside);
    const bool of_y = problem.of_weights() && side == 0;
    if (problem.folded && !of_y)
      total += inside * kFolded;
    else if ((of_y ? problem.filters() : problem.channels()) % 16 != 0)
      total += inside * kRow;
  }
  return total;
}

// Where rows of w are parts of lines, the requests of all compute units queue at each line. This is
// a step's share of the wait.
double queued_bytes(const Staged& problem, const GemmConfig& config, const Cover& cover,
                    int compute_units) {
  const int64_t row = problem.w_by_columns ? problem.filters() : problem.channels();
  if (problem.of_weights() || problem.folded || row % kPanelChannels == 0) return 0;
  const double each = row % 16 == 0 ? 6000.0 / static_cast<double>(row) : 3600 / std::sqrt(row);
  const int64_t across = ceil_div<int64_t>(problem.filters(), config.tile[1]);
  return (config.pipeline.engine == CopyEngine::Tma ? 2.6 : 0.7) * each * compute_units /
         static_cast<double>(across * cover.steps);
}

// The steps of the compute unit that has the most. Phases with more taps are dealt out first.
double busiest_steps(const ConvProblem& problem, const Cover& cover, int64_t parts,
                     int compute_units) {
  const int64_t each = cover.tiles * problem.groups() * parts, phases = problem.phases();
  if (phases == 1)
    return static_cast<double>(ceil_div(each, int64_t{compute_units}) *
                               ceil_div(cover.steps, parts));
  double taps = 0;
  for (int64_t phase = 0; phase < phases; ++phase) {
    int64_t own = ceil_div<int64_t>((phase + 1) * each, compute_units) -
                  ceil_div<int64_t>(phase * each, compute_units);
    int64_t rest = phase;
    for (auto axis = problem.phased.rbegin(); axis != problem.phased.rend(); rest /= axis++->stride)
      own *= ceil_div(axis->taps - rest % axis->stride, axis->stride);
    taps += static_cast<double>(own);
  }
  return taps * static_cast<double>(cover.steps * phases) /
         static_cast<double>(taps_of_w(problem) * parts);
}

std::vector<Work> work_of(const Staged& problem, const GemmConfig& config, const Row& row,
                          const Cover& cover, int64_t parts, const Machine& machine) {
  const Target& target = machine.target;
  const int64_t workgroups = cover.tiles * cover.batches * parts;
  const auto [m, n, k] = config.tile;
  const TensorArg& result = problem.of_weights() ? problem.w : problem.y;
  const double stored = 1.0 * m * n * (parts > 1 ? 4 : bytes(result.dtype));
  Work work{.bytes = problem.size_in_bytes(),
            .workgroups = static_cast<double>(workgroups),
            .occupancy = 1.0 * row.overlap,
            .steps = busiest_steps(problem, cover, parts, machine.compute_units) /
                     static_cast<double>(ceil_div<int64_t>(workgroups, machine.compute_units)),
            .step = {.products = 1.0 * m * n * k, .bytes = 2.0 * (m + n) * k},
            .efficiency = row.efficiency,
            .stages = config.pipeline.schedule == Schedule::PingPong ? 2.0 : 1.0,
            .round_trips = 1.4,
            .stored = 2 * stored / row.overlap};
  if (config.pipeline.schedule == Schedule::Specialized) {
    const bool tma = config.pipeline.engine == CopyEngine::Tma;
    const bool overlaps =
        config.store == StorePath::Tma && problem.phases() == 1 && (tma || !problem.of_weights());
    work.step.bytes = (tma ? tma_bytes(problem, config, cover) : 1.25 * work.step.bytes) +
                      queued_bytes(problem, config, cover, machine.compute_units);
    work.stages = config.pipeline.stages;
    work.round_trips = 0.6 * (tma ? 1 : row.overlap);
    work.stored *= overlaps ? 1.2 : problem.phases() > 1 ? 1.9 : 2;
    if (problem.residual && parts == 1) work.step.bytes += 0.43 * stored / work.steps;
    if (config.teams > 1) {
      // The epilogue is one more thing that overlaps the steps, and only the first wait is seen.
      work.step.bytes += 0.62 * stored / work.steps;
      work.step.operations = (0.74 * m * n + 15400) / work.steps;
      work.round_trips = 0.18 + 0.6 / std::ceil(work.workgroups / machine.compute_units);
      work.stored = 0;
    }
  } else if (target.has(Feature::Ptx)) {
    // Under mma.sync, the products and the instructions that find and copy the operands take turns.
    const int of_x = problem.of_weights() ? n : m;
    const double accesses =
        1.0 * of_x * k / problem.widths[0] + 1.0 * (m + n - of_x) * k / problem.widths[1];
    work.step = {.operations = (problem.patches.taps() == 1 ? 32 : 44) * accesses +
                               1.5 * (m + n) * k + 0.115 * m * n * k};
    work.occupancy = m * n > 8192 ? 2 : m * n > 4096 ? 3 : 4;
    work.stages = 2;
    work.bytes *= 1.25;
    work.stored = 2 * stored;
  } else if (!problem.moves_runs()) {
    work.efficiency /= 3;
  } else if (problem.of_weights() && !target.has(Feature::LdsTranspose) && n > 128) {
    work.efficiency *= 0.8;  // it transposes the patches as it gathers them
  }
  if (parts == 1) return {work};
  return {work, finish_work(static_cast<double>(parts), result)};
}

// With `splits`, also those that cut k into parts to fill the GPU once, twice or three times.
std::vector<Candidate> table_candidates(const ConvProblem& given, const Table& table,
                                        const Machine& machine, bool splits) {
  struct Variant {
    Staged problem;
    Work copies;
    std::string_view obstacle;
  };
  std::array<std::optional<Variant>, 2> variants;
  std::vector<Candidate> all;
  for (const Row& row : table.rows) {
    const bool ragged = row.tile[1] % kPanelChannels != 0;
    // Rows that run along n divide evenly among threads, or panels, only by 64.
    if (ragged && given.of_weights() && (table.by_tma() || row.tile[1] > kPanelChannels)) continue;
    std::optional<Variant>& seen =
        variants[ragged && table.by_tma() && !given.phased.empty() ? 1 : 0];
    if (!seen) {
      Planner scratch(machine, 0);
      const Staged problem = staged(scratch, given, table.by_tma(), !ragged);
      if (problem.last_copy) add_copy(scratch, (*problem.last_copy)[0], (*problem.last_copy)[1]);
      seen = {problem, scratch.work_of_copies(), table.by_tma() ? tma_obstacle(problem) : ""};
    }
    const std::string_view obstacle =
        !table.by_tma() && row.needs_runs && !seen->problem.moves_runs()
            ? "it needs channels in aligned 16-byte pieces, and pixels not far apart"
            : seen->obstacle;
    const GemmConfig config = config_of(table, row, given, machine.target);
    const Cover cover(seen->problem, config);
    int64_t last = 0;
    for (int rounds = 0; rounds <= (splits && obstacle.empty() ? 3 : 0); ++rounds) {
      const int64_t parts =
          cover.parts_within(int64_t{rounds} * machine.compute_units * row.overlap);
      if (parts == std::exchange(last, parts)) continue;
      // A weight gradient that names no split gets one.
      const int named = parts > 1 || given.of_weights() ? static_cast<int>(parts) : 0;
      all.push_back({Settings::of(ConvConfig{config, named}, 4),
                     work_of(seen->problem, config, row, cover, parts, machine),
                     std::string(obstacle)});
      all.back().work.push_back(seen->copies);
    }
  }
  return all;
}

}  // namespace

std::vector<Candidate> implicit_candidates(const ConvProblem& given, const Machine& machine) {
  const ConvProblem problem = with_wider_tiles(given);
  const bool of_data = problem.pass == ConvPass::Data;
  if (problem.input().dtype == DType::F32 || problem.input().elements() == 0) return {};
  std::vector<Candidate> all;
  for (const Table& table : tables_of(machine.target)) {
    if (table.by_wgmma() && !table.by_tma() && !is_narrow_product(problem)) continue;
    const bool teams = table.common.teams > 1;
    if (teams && (problem.pass != ConvPass::Forward || problem.filters() % 8 != 0)) continue;
    const std::optional<ConvProblem> one =
        of_data ? in_one_launch(problem, table.by_tma(), machine.target) : problem;
    const std::vector<ConvProblem> phases = one ? std::vector{*one} : phases_of(problem);
    for (Candidate& each : over_phases(phases, [&](const ConvProblem& phase) {
           return table_candidates(phase, table, machine, phases.size() == 1 && !teams);
         }))
      all.push_back(std::move(each));
  }
  return all;
}

}  // namespace rocke
