#include "kernels/gemm/candidates.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

GemmKind kind_of(const GemmProblem& problem, DType compute, const Target& target) {
  GemmKind kind{.compute = compute, .micro = uses_micro_scales(problem, target)};
  if (kind.micro) {
    kind.operand_bits = bits(problem.a.dtype) == 4 && bits(problem.b.dtype) == 4 ? 4 : 0;
    return kind;
  }
  kind.promotes = is_fp8(compute) && target.has(Feature::ShortFp8Sums) && !problem.fast_sums;
  for (const std::optional<BlockArgument>& blocks : problem.blocks) {
    if (!blocks || blocks->block[1] == 0) continue;
    kind.grain = std::gcd(kind.grain, blocks->block[1]);
    kind.promotes = true;
  }
  if (is_half(compute) && (is_narrow(problem.a.dtype) || is_narrow(problem.b.dtype)))
    kind.operand_bits = problem.packed[0] || problem.packed[1] ? 4 : 8;
  return kind;
}

bool is_aligned(const GemmMatrix& matrix) {
  return !matrix.memory.far && matrix.memory.width * bytes(matrix.dtype) == kChunkBytes;
}

// One row of the table on one problem.
class Trial {
 public:
  Trial(const GemmProblem& given, DType compute, const GemmRow& row, bool repack,
        const Machine& machine)
      : choice{row.config, 1, false, repack}, problem_(given), row_(row), machine_(machine) {
    for (const int side : {0, 1}) {
      const std::optional<Repacking> job = repacking_for(given, side, choice, machine.target);
      if (!job) continue;
      const TensorArg copy = job->result();
      // A copy that transposes or widens reaches about 70% of the memory's rate.
      const double moved = job->from.size_in_bytes() + copy.size_in_bytes();
      repacking_.push_back(streaming(moved / 0.7));
      use_repacked(problem_, side, *job, copy);
    }
    kind_ = kind_of(problem_, compute, machine.target);
    form_ = problem_.form(compute);
  }

  GemmChoice choice;

  const GemmKind& kind() const { return kind_; }
  bool repacks() const { return !repacking_.empty(); }
  int64_t steps() const { return ceil_div<int64_t>(problem_.k, choice.loop.tile[2]); }

  // Why it cannot run the problem, or nothing.
  std::string_view obstacle() const {
    const GemmConfig& config = choice.loop;
    const int columns = config.tile[1] / form_.halves();
    const bool wide_atom = config.atom[1] == config.tile[1];
    if (!wide_atom && columns % (config.waves[1] * config.atom[1]) != 0)
      return "half its tile does not divide among its waves";
    if (choice.split_k > 1 && config.pipeline.cluster > 1) return "split_k needs cluster=1";
    // These rows are made for a narrow b, and the narrow one may be a.
    const int barriers = config.pipeline.engine == CopyEngine::Tma ? 1024 : 0;
    if (row_.converts && staged_bytes() + barriers > machine_.target.lds_bytes)
      return "its stages do not fit in LDS";
    if (config.pipeline.engine == CopyEngine::Tma) return obstacle_to_tma(columns);
    if (!row_.tight) return "";
    if (kind_.promotes) return "it has no registers for scaling its sums";
    const auto whole_words = [&](const std::optional<BlockForm>& scale) {
      return !kind_.micro ||
             (scale && !scale->matrix.memory.far && scale->matrix.memory.width >= 4);
    };
    const bool fits = is_aligned(form_.a) && is_aligned(form_.b) && !form_.c.memory.far &&
                      whole_words(form_.blocks[kScaleA]) && whole_words(form_.blocks[kScaleB]);
    return fits ? "" : "it needs near rows in 16-byte pieces";
  }

  std::vector<Work> work() const {
    const GemmConfig& config = choice.loop;
    const auto [m, n, k] = config.tile;
    const bool tma = config.pipeline.engine == CopyEngine::Tma;
    const double units = machine_.compute_units;
    const WorkSplit split = split_work(problem_, choice, machine_.compute_units);
    const Load load = load_of(split);
    // Whole tiles and runs of steps take their rounds one after the other.
    const double whole_rounds = std::ceil(load.whole_tiles / units);
    const double run_rounds = std::ceil(static_cast<double>(split.runs) / units);
    const double rounds = std::max(whole_rounds + run_rounds, 1.0);
    const double depth =
        whole_rounds * static_cast<double>(steps()) + run_rounds * static_cast<double>(split.share);
    // TMA takes three times as long over a row outside the matrix as over one inside.
    const double rows = load.rows + (tma ? 3 * (m - load.rows) : 0);
    const bool overlaps = config.store == StorePath::Tma && matrix_fits_tma(problem_.c);
    std::vector<Work> all = repacking_;
    all.push_back(
        {.bytes = load.bytes,
         .workgroups = rounds * units,
         .occupancy = tma ? 1 : std::floor(machine_.target.lds_bytes / staged_bytes()),
         .steps = depth / rounds,
         .step = {.products = 1.0 * m * n * k,
                  .bytes =
                      rows * row_bytes(form_.a) + n * row_bytes(form_.b) / config.pipeline.cluster},
         .operands = kind_.micro && kind_.operand_bits == 4 ? DType::FP4E2M1 : kind_.compute,
         .efficiency = efficiency(),
         .stages = tma ? config.pipeline.stages : std::max(config.pipeline.stages - 1.0, 1.0),
         // A tile of a group must first find its rows.
         .round_trips = problem_.group_sizes ? 4.2 : 2,
         .stored = load.rows * n * bytes(form_.c.dtype) * (overlaps ? 0.5 : 2)});
    if (split.runs > 0) {
      // The partial sums are written and read again.
      const auto slots = static_cast<double>(
          split.work == GemmWork::StreamK ? split.runs + split.tiles - split.whole : split.runs);
      all.push_back(streaming(2 * slots * load.rows * n * 4));
    }
    return all;
  }

 private:
  struct Load {
    double whole_tiles, rows, bytes;  // rows: those of a tile that exist
  };

  double row_bytes(const GemmMatrix& matrix) const {
    return 1.0 * choice.loop.tile[2] * bytes(matrix.dtype) / matrix.per_unit();
  }

  double staged_bytes() const {
    const GemmConfig& config = choice.loop;
    return (config.tile[0] * row_bytes(form_.a) + config.tile[1] * row_bytes(form_.b)) *
           config.pipeline.stages;
  }

  std::string_view obstacle_to_tma(int columns) const {
    const GemmConfig& config = choice.loop;
    if (problem_.k == 0) return "TMA cannot address an empty a and b";
    if (form_.gated && config.atom[0] == 64 && config.tile[2] * bytes(form_.b.dtype) != 128)
      return "a gate needs a tile 128 bytes deep";
    const std::optional<BlockForm>& scale = form_.blocks[kScaleB];
    const bool by_column =
        form_.in_loop(kScaleB) && scale &&
        (scale->block[0] % columns != 0 || (form_.gated && problem_.c.shape[1] % columns != 0));
    const int spans = std::max(config.tile[2] / kind_.grain, 1);
    if (by_column && config.atom[0] == 64 && config.tile[1] * spans > 64)
      return "it has no registers for a scale in each column";
    return "";
  }

  // The sizes of groups are not known here. They are taken to be about equal.
  Load load_of(const WorkSplit& split) const {
    const auto m = static_cast<double>(problem_.m());
    const double tile_rows = choice.loop.tile[0];
    double b_bytes = problem_.b.size_in_bytes();
    Load load{static_cast<double>(split.whole), std::min(m, tile_rows)};
    if (problem_.group_sizes) {
      const auto groups = static_cast<double>(problem_.batches()[1]);
      const double used = std::min(groups, m);
      const double each = m / used;
      const double cluster = choice.loop.pipeline.cluster;
      const double tiles =
          std::max(1.0, (each + std::min(2 * std::sqrt(each - 1), tile_rows * cluster / 2)) /
                                (tile_rows * cluster) +
                            (each > tile_rows ? 0 : 0.1));
      load.whole_tiles = used * std::max(tiles, std::ceil(each / tile_rows / cluster)) * cluster *
                         static_cast<double>(ceil_div<int64_t>(problem_.n(), choice.loop.tile[1]));
      load.rows =
          choice.loop.pipeline.engine == CopyEngine::Tma ? load.rows : std::min(each, tile_rows);
      b_bytes *= used / groups;
    }
    load.bytes = problem_.a.size_in_bytes() + b_bytes + problem_.c.size_in_bytes();
    return load;
  }

  double efficiency() const {
    const auto [m, n, k] = choice.loop.tile;
    const bool tma = choice.loop.pipeline.engine == CopyEngine::Tma;
    double share = row_.efficiency;
    if (!tma && (!is_aligned(form_.a) || !is_aligned(form_.b))) share /= 2;
    // Columns of b that are transposed on the way to LDS divide evenly among threads only by 64.
    if (!tma && form_.b.memory.inner == 0 && n % 64 != 0) share *= 0.77;
    if (kind_.promotes && !row_.converts) share /= 1 + 16.0 / std::min(kind_.grain, k);
    return share;
  }

  GemmProblem problem_;
  const GemmRow& row_;
  const Machine& machine_;
  GemmKind kind_;
  GemmForm form_;
  std::vector<Work> repacking_;
};

// The row as it is, and with K split wherever its tiles leave compute units idle.
void add_splits(std::vector<Candidate>& all, Trial trial, const GemmProblem& problem,
                const Machine& machine, int split_k) {
  constexpr int kFewestSteps = 4;
  const auto add = [&](int slices, bool stream) {
    trial.choice.split_k = slices;
    trial.choice.stream_k = stream;
    all.push_back({Settings::of(trial.choice, 4), trial.work(), std::string(trial.obstacle())});
  };
  add(std::max(split_k, 1), false);
  if (split_k > 0 || !all.back().obstacle.empty() || problem.group_sizes ||
      trial.choice.loop.pipeline.cluster > 1)
    return;
  const int64_t tiles = gemm_workgroups(problem, trial.choice.loop);
  const int64_t units = machine.compute_units;
  if (tiles > 8 * units) return;
  const int64_t most = std::min(
      {trial.steps() / kFewestSteps, 2 * units / std::max<int64_t>(tiles, 1), int64_t{64}});
  const int64_t filling = units / std::max<int64_t>(tiles, 1);
  for (int slices = 2; slices <= most; ++slices)
    if (is_power_of_two(slices) || slices == filling || slices == most) add(slices, false);
  // Stream-K gives a compute unit one workgroup, which only these schedules keep busy.
  if (trial.choice.loop.pipeline.schedule < Schedule::PingPong) return;
  if (2 * tiles > units && tiles % units != 0 &&
      tiles % units * trial.steps() >= kFewestSteps * units)
    add(1, true);
}

}  // namespace

std::vector<std::string> gemm_configs(const Target& target) {
  std::vector<std::string> configs;
  const auto rows = gemm_rows({}, target);
  for (const GemmRow& row : *rows) configs.push_back(to_string(row.config));
  return configs;
}

std::vector<Candidate> gemm_candidates(const GemmProblem& problem, const Machine& machine,
                                       int split_k) {
  const Target& target = machine.target;
  const DType compute = compute_type(problem, target);
  const GemmKind given = kind_of(problem, compute, target);
  const bool narrow = given.operand_bits > 0 && !given.micro;
  std::vector<Candidate> all;
  const auto as_given = gemm_rows(given, target);
  for (const GemmRow& row : *as_given)
    if (row.converts == narrow)
      add_splits(all, {problem, compute, row, false, machine}, problem, machine, split_k);

  // Widening an operand may also apply its scales, which leaves another kind of product.
  const Trial probe(problem, compute, as_given->front(), true, machine);
  const auto repacked = gemm_rows(probe.kind(), target);
  for (const GemmRow& row : *repacked) {
    if (!narrow && (!row.tight || row.config.pipeline.engine == CopyEngine::Tma)) continue;
    const Trial trial(problem, compute, row, true, machine);
    if (narrow ||
        (trial.repacks() && !Trial(problem, compute, row, false, machine).obstacle().empty()))
      add_splits(all, trial, problem, machine, split_k);
  }
  return all;
}

std::pair<UniversalGemm, std::string> dispatch_universal_gemm(std::array<int64_t, 3> mnk,
                                                              DType dtype, const Target& target) {
  const auto [m, n, k] = mnk;
  if (std::min({m, n, k}) < 0)
    fail("gemm: M, N and K are {}, {} and {}; none may be negative.", m, n, k);
  if (dtype != DType::F16 && dtype != DType::BF16)
    fail("gemm: dtype must be fp16 or bf16, not {}.", name(dtype));
  const auto packed = [&](int64_t rows, int64_t columns) {
    return TensorArg{0, dtype, {rows, columns, 1, 1}, {columns, 1, 0, 0}};
  };
  const GemmProblem problem = GemmProblem{packed(m, k), packed(n, k), packed(m, n), k}.normalized();
  const Machine machine{target, target.compute_units};
  const auto rows = gemm_rows({}, target);
  const GemmRow* best = &rows->back();
  double least = HUGE_VAL;
  for (const GemmRow& row : *rows) {
    // rocKE's spec has no word for the other engines.
    const CopyEngine engine = row.config.pipeline.engine;
    if (engine != CopyEngine::Registers && engine != CopyEngine::Direct) continue;
    const Trial trial(problem, dtype, row, false, machine);
    const double seconds = estimate(trial.work(), machine).seconds;
    if (!trial.obstacle().empty() || seconds >= least) continue;
    best = &row;
    least = seconds;
  }
  return {as_universal_gemm(best->config, dtype, target),
          format("{} has the least modelled time for {}x{}x{} on {} with {} compute units",
                 to_string(best->config), m, n, k, target.name, target.compute_units)};
}

}  // namespace rocke
