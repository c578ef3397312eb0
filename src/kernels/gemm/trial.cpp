#include "kernels/gemm/trial.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels/gemm/folded.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/stacked.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;

namespace {

constexpr double kBeyondL2 = 60e6;  // bytes

bool has_staged_scales(const GemmForm& form) {
  return !form.blocks[kZeroB] && std::ranges::all_of(std::array{kScaleA, kScaleB}, [&](int side) {
    const std::optional<BlockForm>& scale = form.blocks[side];
    return !scale || !scale->varies_along_k() ||
           (scale->matrix.dtype == DType::F32 && !scale->matrix.memory.far);
  });
}

}  // namespace

GemmKind kind_of(const GemmProblem& problem, DType compute, const Target& target) {
  GemmKind kind{.compute = compute, .micro = uses_micro_scales(problem, target)};
  if (problem.group_sizes && target.has(Feature::Amdgpu)) kind.b_bits = bits(problem.b.dtype);
  kind.gated_groups = problem.group_sizes && problem.gated && target.has(Feature::Tma);
  if (kind.micro) {
    kind.operand_bits = bits(problem.a.dtype) == 4 && bits(problem.b.dtype) == 4 ? 4 : 0;
    return kind;
  }
  const auto table = [&](BlockIndex index) {
    const std::optional<BlockArgument>& own = problem.blocks[index];
    return own ? std::optional(own->form()) : std::nullopt;
  };
  // A product with no groups has its own kernels for few rows, and widens b once for many.
  if (problem.group_sizes && problem.a.dtype == compute && !problem.blocks[kScaleA] &&
      can_fold(problem.format(1), compute, table(kScaleB), table(kZeroB), target)) {
    kind.folds = true;
    kind.operand_bits = bits(problem.b.dtype);
    return kind;
  }
  kind.promotes = is_fp8(compute) && target.has(Feature::ShortFp8Sums) && !problem.fast_sums;
  for (const std::optional<BlockArgument>& blocks : problem.blocks) {
    if (!blocks || blocks->block[1] == 0) continue;
    kind.grain = std::gcd(kind.grain, blocks->block[1]);
    kind.promotes = true;
  }
  // A nested b is always widened first.
  if (is_half(compute) && problem.nested == Nested::None &&
      (is_narrow(problem.a.dtype) || is_narrow(problem.b.dtype)))
    kind.operand_bits = problem.packed[0] || problem.packed[1] ? 4 : 8;
  return kind;
}

// A kernel that starts early takes the idle compute units first, which are not evenly spread.
double share_of_memory_rate(double fill) { return std::pow(std::min(fill / 0.92, 1.0), 0.7); }

PreparedGemm::PreparedGemm(const GemmProblem& given, const GemmChoice& choice, const Target& target)
    : problem(choice.swap ? given.swapped() : given) {
  const DType compute = compute_type(problem, target);
  copies_prepacked = repack_operands(problem, choice, target, [&](const Repacking& job) {
    // A copy that transposes or widens reaches about 70% of the memory's rate.
    copies.push_back(streaming((job.from.size_in_bytes() + job.result().size_in_bytes()) / 0.7));
    return job.result();
  });
  kind = kind_of(problem, compute, target);
  form = problem.form(compute);
  bytes = problem.a.size_in_bytes() + problem.c.size_in_bytes();
  for (const GemmPart& part : problem.more) bytes += part.b.size_in_bytes();
  for (const TensorArg& each : problem.below) bytes += each.size_in_bytes();
  if (problem.pass != GemmPass::Inference)
    bytes += (form.results + form.operands()) * problem.c.size_in_bytes();
  c_fits_tma = problem.c_fits_tma(form);
}

double GemmTrial::row_bytes(int side) const {
  const GemmMatrix& matrix = side == 0 ? on_.form.a : on_.form.b;
  return 1.0 * config_.tile[2] * bytes(matrix.dtype) / matrix.per_unit();
}

// At most: see pad_rows and StagedScales.
double GemmTrial::count_staged_bytes() const {
  const PipelineOptions& pipeline = config_.pipeline;
  const int wave = machine_.target.wave_size;
  const int threads = config_.waves[0] * config_.waves[1] * wave;
  const bool pads = machine_.target.has(Feature::BufferLoads);
  double sum = 0;
  for (const int side : {0, 1}) {
    const int pieces =
        side == 1 ? on_.form.pieces_of_b() : 1 + (pipeline.schedule == Schedule::PingPong);
    const int rows = config_.tile[side] / pieces;
    const auto size = static_cast<int>(rows * row_bytes(side));
    if (side == 0 || !config_.b_in_registers)
      sum += pieces * (pads ? round_up(size, threads * kChunkBytes) : size);
    for (const BlockIndex kind : {kScaleB, kZeroB})
      if (const auto& table = on_.form.blocks[kind]; table && side == 1 && config_.fold)
        sum += pieces * std::max(power_of_two_from(rows) * config_.tile[2] / kFoldedRun *
                                     bytes(table->matrix.dtype),
                                 4 * wave);
    if (config_.fold || !on_.form.in_loop(side) || !(on_.kind.micro || has_staged_scales(on_.form)))
      continue;
    const int block = on_.form.blocks[side].value_or(BlockForm()).block[0];
    const bool alike =
        on_.form.gated ? block % rows == 0 && on_.problem.n() / 2 % rows == 0 : block % 32 == 0;
    const int entries = side == 1 && alike ? rows / 16 : rows;
    const int each = on_.kind.micro ? config_.tile[2] / kMicroBlock
                                    : 4 * ceil_div(config_.tile[2], on_.kind.grain);
    sum += pieces * std::max<double>(power_of_two_from(entries) * each, 4 * wave);
  }
  const bool in_registers = pipeline.engine == CopyEngine::Registers;
  return (by_tma() ? std::ceil(sum / 1024) * 1024 : sum) *
         (in_registers ? std::min(pipeline.stages, 2) : pipeline.stages);
}

std::string_view GemmTrial::obstacle(const GemmChoice& choice) const {
  const int columns = config_.tile[1] / on_.form.pieces_of_b();
  const bool wide_atom = config_.atom[1] == config_.tile[1] && config_.atom[0] == 64;
  if (wide_atom ? columns % 8 != 0 : columns % (config_.waves[1] * config_.atom[1]) != 0)
    return "half its tile does not divide among its waves";
  if (on_.form.interleaved && columns % 16 != 0) return "half its tile is no multiple of 8";
  if (choice.split_k > 1 && config_.pipeline.cluster > 1) return "split_k needs cluster=1";
  if (columns % (8 * config_.pipeline.cluster) != 0)
    return "its cluster cannot share the copies of half a tile";
  if (config_.teams > 1 && (choice.split_k > 1 || on_.problem.group_sizes))
    return "two teams take neither groups nor a split K";
  if (config_.teams > 1 &&
      (!on_.c_fits_tma || on_.form.beta || on_.form.blocks != GemmForm().blocks))
    return "two teams have no registers for this epilogue";
  if (choice.joined && choice.swap && config_.pipeline.cluster > 1)
    return "several b that are swapped need cluster=1";
  if (!on_.problem.below.empty())
    if (const auto why = obstacle_to_stacking(on_.problem, config_.tile[2]); !why.empty())
      return why;
  if (on_.copies_prepacked && choice.joined) return "it would copy a b that it joins";
  if (on_.copies_prepacked)
    return "it would copy b, which prepacked forbids. Give b as prepack does, contiguous along K";
  // The barriers, and the narrowest buffers for a result.
  const int besides =
      !by_tma() ? 0 : 1040 + (config_.store == StorePath::Tma ? 64 * config_.tile[0] : 0);
  if (staged_bytes_ + besides > machine_.target.lds_bytes) return "its stages do not fit in LDS";
  if (by_tma()) return obstacle_to_tma(columns);
  return row_.tight ? obstacle_to_tight() : "";
}

std::string_view GemmTrial::obstacle_to_tight() const {
  const GemmForm& form = on_.form;
  const bool hidden = machine_.target.has(Feature::Mfma) && has_staged_scales(form) &&
                      on_.kind.grain >= 128 && bytes(form.a.dtype) + bytes(form.b.dtype) == 2;
  const int block = form.blocks[kScaleB].value_or(BlockForm()).block[0];
  const int columns = config_.tile[1] / form.pieces_of_b();
  const bool uniform = block % columns == 0 && on_.problem.n() / 2 % columns == 0;
  const bool by_column = form.in_loop(kScaleB) && (form.gated ? !uniform : block % 32 != 0);
  const bool large = config_.tile[0] * config_.tile[1] > 128 * 64;
  if (on_.kind.promotes && (large || !row_.fitted) && (!hidden || by_column))
    return "it has no registers for scaling its sums";
  const auto whole_words = [&](const std::optional<BlockForm>& scale) {
    return !on_.kind.micro ||
           (scale && !scale->matrix.memory.far && scale->matrix.memory.width >= 4);
  };
  const bool fits = form.a.is_aligned() && form.b.is_aligned() && !form.c.memory.far &&
                    whole_words(form.blocks[kScaleA]) && whole_words(form.blocks[kScaleB]);
  if (!fits) return "it needs rows in aligned 16-byte pieces, and not far apart";
  for (const int side : {0, 1})
    if (row_.fitted && (side == 0 ? form.a : form.b).memory.inner == 0 &&
        (!is_power_of_two(config_.tile[side]) || (side == 1 && config_.b_in_registers)))
      return "it needs operands that are contiguous along K";
  return "";
}

std::string_view GemmTrial::obstacle_to_tma(int columns) const {
  const GemmForm& form = on_.form;
  if (on_.problem.k == 0) return "TMA cannot address an empty a and b";
  if (form.pieces_of_b() == 2 && config_.atom[0] == 64 &&
      (row_bytes(1) != 128 || (form.b.memory.inner == 0 && columns % 64 != 0)))
    return "a gate needs a tile 128 bytes deep";
  if (!form.in_loop(kScaleB) || config_.atom[0] != 64) return "";
  const int block = form.blocks[kScaleB].value_or(BlockForm()).block[0];
  const bool staged = has_staged_scales(form);
  const bool uniform =
      block % columns == 0 && (!form.gated || on_.problem.c.shape[1] % columns == 0);
  if (uniform || (staged && !form.gated && block % 16 == 0)) return "";
  const int spans = std::max(config_.tile[2] / on_.kind.grain, 1);
  const int most = staged && config_.tile[0] <= 128 ? 128 : 64;
  return config_.tile[1] * spans > most ? "it has no registers for a scale in each column" : "";
}

// A table that is stored by rows costs a line of each row in each step, unless the first cache
// still has it from the step before.
double GemmTrial::scale_bytes(int side, double rows) const {
  const std::optional<BlockForm>& scale = on_.form.blocks[side];
  if (!scale || !scale->varies_along_k() || scale->block[0] != 1) return 0;
  if (scale->matrix.memory.inner == 0 || (side == 0 && on_.form.planar_scales))
    return rows * bytes(scale->matrix.dtype) * config_.tile[2] / scale->block[1];
  if (by_tma()) return rows * 8;
  const double step = config_.tile[0] * row_bytes(0) + config_.tile[1] * row_bytes(1);
  return rows * 128 * std::min(step / (40 << 10), 1.0);
}

GemmTrial::Load GemmTrial::load_of(const WorkSplit& split) const {
  const GemmProblem& problem = on_.problem;
  const auto m = static_cast<double>(problem.m());
  const double tile_rows = config_.tile[0];
  double b_bytes = problem.b.size_in_bytes();
  Load load{static_cast<double>(split.whole), std::min(m, tile_rows),
            static_cast<double>(std::min<int64_t>(problem.n(), config_.tile[1]))};
  if (problem.group_sizes) {
    const auto groups = static_cast<double>(problem.batches()[1]);
    const double used = groups * expected_tiles(m, groups, HUGE_VAL);
    const double cluster = config_.pipeline.cluster;
    const double tiles = groups * expected_tiles(m, groups, tile_rows * cluster) * cluster;
    load.whole_tiles = tiles * static_cast<double>(ceil_div<int64_t>(problem.n(), config_.tile[1]));
    load.rows = by_tma() ? load.rows : m / tiles;
    b_bytes *= used / groups;
  }
  load.bytes = on_.bytes + b_bytes;
  return load;
}

double GemmTrial::efficiency() const {
  const auto [m, n, k] = config_.tile;
  const GemmForm& form = on_.form;
  double share = row_.efficiency;
  if (!by_tma() && (!form.a.is_aligned() || !form.b.is_aligned())) share /= 2;
  // Columns of b that are transposed on the way to LDS divide evenly among threads only by 64.
  if (!by_tma() && form.b.memory.inner == 0 && n % 64 != 0) share *= 0.77;
  // The instructions that widen a weight take about as long as its products with 32 rows each.
  if (config_.fold) share *= m / (m + 32 * folding_instructions(form.b.dtype, machine_.target));
  // The rows' rates are for a scale every 128 terms, and these fetch each scale from memory.
  if (by_tma() && row_.converts && on_.problem.group_sizes) share *= on_.kind.grain / 128.0;
  // As measured, short groups cost the sums more scaling, and fp4 is slow to convert.
  if (by_tma() && row_.converts && !on_.problem.group_sizes)
    share /= (0.75 + 32.0 / on_.kind.grain) * (form.b.dtype == DType::FP4E2M1 ? 1.5 : 1);
  if (on_.kind.promotes && !row_.converts) share /= 1 + 16.0 / std::min(on_.kind.grain, k);
  // Long products run at the card's limit of power, and a small tile spends more of it on loads.
  // As measured over 80 ms, 128x128 is then 5% slower than 128x192.
  if (config_.atom[0] == 64 && is_half(on_.kind.compute) && !on_.problem.group_sizes) {
    const GemmProblem& problem = on_.problem;
    const double products = static_cast<double>(problem.m()) * static_cast<double>(problem.k) *
                            static_cast<double>(problem.n());
    const double length = std::clamp(products / 4e10 - 0.5, 0.0, 1.0);
    share *= std::pow(std::min(m * n / (128.0 * 192), 1.0), 0.13 * length);
  }
  return share;
}

// What a step loads of one operand, of which a tile has `rows`. In a single round the last tile
// along that axis sets the time, and otherwise it counts as one of many.
double GemmTrial::step_bytes(int side, double rows, bool one_round) const {
  // An expert's weights come from memory, where half a line waits as long as a whole one.
  const double least = side == 1 && on_.kind.b_bits > 0 && !config_.fold ? 128 : 0;
  const double plain = rows * std::max(row_bytes(side), least) + scale_bytes(side, rows);
  if (!by_tma()) return plain;
  const TensorArg& matrix = on_.problem.side(side);
  const int whole = config_.tile[side], size = bytes(matrix.dtype);
  const int64_t tiles = std::max<int64_t>(ceil_div<int64_t>(matrix.shape[0], whole), 1);
  const double outside = static_cast<double>(tiles * whole - matrix.shape[0]) /
                         static_cast<double>(one_round ? 1 : tiles);
  // TMA takes three or four times as long over a row outside the matrix as over one inside.
  if ((side == 0 ? on_.form.a : on_.form.b).memory.inner == 1)
    return plain + (whole - rows + 2.5 * outside) * row_bytes(side);
  // It takes as long over a short row as over one of 128 bytes, and longer if that is in two lines.
  const double straddles = matrix.strides[1] * size % 128 != 0 ? 1.4 : 1;
  return (whole + 1.5 * outside) * row_bytes(side) * straddles * 128 / std::gcd(whole * size, 128);
}

// How much longer a byte of the result takes than one that is loaded.
double GemmTrial::store_cost() const {
  const auto [m, n, k] = config_.tile;
  const int size = bytes(on_.form.c.dtype);
  const bool by_rows = on_.form.c.memory.inner == 1;
  if (!by_tma()) return 1.5;
  if (config_.store != StorePath::Tma || !on_.c_fits_tma || (by_rows && n * size % 32 != 0))
    return config_.atom[0] == 64 ? 5 : 3;
  // It leaves in pieces of a power of two, which are small if the tile is no multiple of 64.
  const double pieces = std::pow(64.0 / std::gcd(n, 64), by_rows ? 0.5 : 0.4);
  const bool hidden = staged_bytes_ + m * n * size + 1040 <= machine_.target.lds_bytes;
  return (hidden ? 1 : 2) * pieces;
}

// Roughly: a lane holds its sums, and its part of a step's operands as the atom takes them.
double GemmTrial::workgroups_in_registers() const {
  const Target& target = machine_.target;
  const auto [m, n, k] = config_.tile;
  const int waves = config_.waves[0] * config_.waves[1];
  const double operands = row_bytes(0) * m / config_.waves[0] / 2 +
                          (config_.fold ? 2.0 * k : row_bytes(1)) * n / config_.waves[1];
  const double each = 32 + (1.0 * m * n / waves + operands / 4) / target.wave_size;
  return std::max(std::floor(std::floor(target.registers / each) * target.simds / waves), 1.0);
}

// What memory could have moved while a last round that is partly empty runs. The workgroups of a
// compute unit end together, so that round's are on few units, whose own rate then limits it.
double GemmTrial::idle_bytes(const Work& work) const {
  const double slots = machine_.compute_units * work.occupancy;
  const double rest = std::fmod(work.workgroups, slots);
  if (work.workgroups <= slots) return 0;
  const double seconds =
      0.8 * work.occupancy * work.steps * work.step.bytes / machine_.target.rates.loads;
  const double idle =
      seconds * machine_.memory_rate * machine_.compute_units - work.bytes * rest / work.workgroups;
  // The count is an average, and a group's tiles come a row at a time.
  const auto across = static_cast<double>(ceil_div<int64_t>(on_.problem.n(), config_.tile[1]));
  return std::max(idle, 0.0) * std::min(rest / across, 1.0);
}

// On wgmma a workgroup has its compute unit to itself, so only a second team hides an epilogue. Its
// arithmetic counts as stores that would take as long.
void GemmTrial::add_epilogue(Work& work, double rounds) const {
  const GemmForm& form = on_.form;
  const double results = 1.0 * config_.tile[0] * config_.tile[1] / form.halves();
  const auto whole_inputs = std::ranges::count_if(
      form.inputs, [](const auto& input) { return input && input->varies[0] && input->varies[1]; });
  const bool curved = form.activation != Activation::None && form.activation != Activation::Relu &&
                      form.activation != Activation::Relu2;
  work.stored += results * (6 * curved + 4 * !form.function.empty());
  work.step.bytes +=
      static_cast<double>(whole_inputs) * results * bytes(form.c.dtype) / std::max(work.steps, 1.0);
  // Such a result leaves eight columns at a time. An input that no stage holds is then waited for
  // as often.
  const auto [m, n, k] = config_.tile;
  if (whole_inputs > 0 && form.c.memory.inner == 0 && n % 16 != 0 && m * n > (m + n) * k)
    work.round_trips += n / 8.0;
  if (config_.teams == 1) return;
  // A team has half the threads. What the other's products do not cover of its epilogue counts.
  const Rates& rates = machine_.target.rates;
  const double covered = work.steps * work.step.products / rates.products * rates.loads;
  work.stored = (1.3 * work.stored + (rounds - 1) * std::max(work.stored - covered, 0.0)) / rounds;
  work.round_trips /= rounds;
}

void GemmTrial::find_work(const GemmChoice& choice, std::vector<Work>& all) const {
  const auto [m, n, k] = config_.tile;
  const double units = machine_.compute_units;
  const WorkSplit split = split_work(on_.problem, choice, machine_.compute_units);
  const Load load = load_of(split);
  const auto runs = static_cast<double>(split.runs);
  // Whole tiles and runs of steps take their rounds one after the other.
  const double whole_rounds = std::ceil(load.whole_tiles / units);
  const double run_rounds = std::ceil(runs / units);
  const double rounds = std::max(whole_rounds + run_rounds, 1.0);
  const auto steps = static_cast<double>(ceil_div<int64_t>(on_.problem.k, k));
  const double depth = whole_rounds * steps + run_rounds * static_cast<double>(split.share);
  const bool one_round = load.whole_tiles + runs <= units;
  const double each_step =
      step_bytes(0, load.rows, one_round) + step_bytes(1, load.columns, one_round);
  double from_memory = load.bytes;
  // Runs of stream-K are at different places along K, so they share little in L2.
  if (split.crosses()) from_memory += 0.6 * runs * static_cast<double>(split.share) * each_step;
  if (by_tma()) from_memory /= share_of_memory_rate((load.whole_tiles + runs) / units);
  if (on_.problem.group_sizes && config_.atom[0] == 64) from_memory /= kShallowStepRate;
  double fitting = std::floor(machine_.target.lds_bytes / staged_bytes_);
  if (on_.kind.b_bits > 0) fitting = std::min(fitting, workgroups_in_registers());
  // In lockstep one buffer is being read, and the next is asked for only after a barrier.
  const Schedule schedule = config_.pipeline.schedule;
  const double waiting_stages = schedule == Schedule::Lockstep ? 1.4 : 0;
  const int stages = config_.pipeline.stages;
  Work work{
      .bytes = from_memory,
      .workgroups = whole_rounds * run_rounds > 0 ? rounds * units : load.whole_tiles + runs,
      .occupancy = by_tma() ? 1 : std::min(fitting, 8.0),
      .steps = depth / rounds,
      .step = {.products = 1.0 * m * n * k, .bytes = each_step},
      .operands = on_.kind.micro && on_.kind.operand_bits == 4 ? DType::FP4E2M1 : on_.kind.compute,
      .efficiency = efficiency(),
      .stages = std::max(stages - waiting_stages, 0.6),
      // A tile of a group must first find its rows.
      .round_trips = on_.problem.group_sizes ? 4.2 : 2,
      .stored = load.rows * load.columns * bytes(on_.form.c.dtype) * store_cost() *
                (1 + 1.0 * on_.form.results / on_.form.halves())};
  // Where L2 holds little of a and b, memory limits the runs however long the whole tiles take.
  if (config_.atom[0] == 64 && split.crosses() && load.bytes > kBeyondL2) {
    const double limit = 0.7 * each_step / machine_.memory_rate;
    const double slower = limit / (work.step.products / machine_.target.rates.products);
    work.steps += std::max(slower - 1, 0.0) * static_cast<double>(split.share) / rounds;
  }
  if (config_.atom[0] == 64 && !on_.problem.group_sizes) add_epilogue(work, rounds);
  if (on_.kind.b_bits > 0) work.bytes += idle_bytes(work);
  all.assign(on_.copies.begin(), on_.copies.end());
  if (split.runs == 0) return all.push_back(work);

  // Partial sums are written and read again. A run of stream-K leaves up to two.
  const bool streams = split.crosses();
  const double terms = runs / static_cast<double>(split.tiles - split.whole) + streams;
  const double slot = 4.0 * n * (choice.one_launch ? m : load.rows);
  const double trips = std::ceil(terms / split.slots_at_once());
  const double share = run_rounds / rounds;
  work.stored += share * slot * (1 + streams);
  if (choice.one_launch) {
    work.stored += slot * terms / rounds;
    work.round_trips += share * (2.2 + trips);
  }
  all.push_back(work);
  if (choice.one_launch) return;
  const double partials = slot * terms * static_cast<double>(split.tiles - split.whole);
  const double pieces = std::ceil(partials / terms / 4096);
  all.push_back({.bytes = partials,
                 .workgroups = pieces,
                 .occupancy = 8,
                 .round_trips = trips,
                 .stored = partials / pieces});
}

}  // namespace rocke
