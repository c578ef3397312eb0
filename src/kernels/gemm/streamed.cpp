#include "kernels/gemm/streamed.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/common/access.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/streamed_loop.h"
#include "kernels/gemm/streamed_norm.h"
#include "kernels/gemm/streamed_parts.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kMostStreamedRows = 32;
constexpr int kMostGatheredRows = 4, kMostGatheredBytes = 32 << 10;
constexpr int kResultColumns = 16;  // that a wave finishes at once

struct StreamedGemmSpec {
  GemmSpec gemm;
  bool ragged_n = true, ragged_k = true;
  int gathered = 0;  // with a_columns: the elements of each row of a that LDS has room for
  int parts = 1;     // of b
  StreamedNormForm norm;
  bool preloads = false;  // its first weights, before it waits for earlier kernels
  bool narrowed = false;  // a workgroup takes fewer columns than its tile has
};

std::vector<Setting> settings_of(StreamedGemmSpec& spec) {
  std::vector<Setting> settings = settings_of(spec.gemm);
  settings.insert(settings.end(), {{"ragged_n", spec.ragged_n},
                                   {"ragged_k", spec.ragged_k},
                                   {"gathered", spec.gathered},
                                   {"parts", spec.parts},
                                   {"narrowed", spec.narrowed},
                                   {"preloads", spec.preloads}});
  spec.norm.add_settings(settings);
  return settings;
}

Signature streamed_signature(const StreamedGemmSpec& spec) {
  Signature signature = gemm_signature(spec.gemm);
  if (spec.gathered > 0) signature.tensor(kColumnsName, DType::I32);
  add_part_parameters(signature, spec.gemm.form, spec.parts);
  spec.norm.add_parameters(signature);
  if (spec.narrowed) signature.integers({"columns"});
  return signature;
}

// A row in LDS ends with a zero, for the indices that name no column.
int gathered_pitch(int gathered) { return gathered > 0 ? 2 * gathered + kChunkBytes : 0; }

// The room that the rows of a need, or 0 if the kernel cannot gather them itself.
int room_to_gather(const GemmProblem& problem, const GemmConfig& config) {
  if (!problem.a_columns || config.tile[0] > kMostGatheredRows ||
      problem.batches() != std::array<int64_t, 2>{1, 1})
    return 0;
  const auto is_aligned = [](const TensorArg& matrix) {
    const MemoryForm form = matrix_form(matrix);
    return form.inner == 1 && GemmMatrix{matrix.dtype, form}.is_aligned();
  };
  const int64_t room = round_up<int64_t>(problem.a.shape[1], 2048);
  const bool fits = 2 * room * config.tile[0] <= kMostGatheredBytes;
  return fits && problem.a_columns->dtype == DType::I32 && is_aligned(*problem.a_columns) &&
                 is_aligned(problem.a)
             ? static_cast<int>(room)
             : 0;
}

// Copies the tile's rows of a to LDS, where reads in any order are cheap.
TokenReaders gathering_readers(const Team& team, const StreamedGemmSpec& spec,
                               const GemmParameters& p, Value first_row) {
  Builder& b = team.builder();
  const int tokens = spec.gemm.config.tile[0], pitch = gathered_pitch(spec.gathered);
  const int at_once = std::min(ceil_div(spec.gathered / 8, team.threads()), 8);
  const Value rows = b.allocate_lds(int64_t{tokens} * pitch, kChunkBytes), length = p.a.extents[1];
  const ir::Type words = ir::Type::vector(DType::I32, 4);
  for (int token = 0; token < tokens; ++token) {
    const Value from = p.a.pointer({min(first_row + token, p.m - 1)});
    b.loop(team.thread() * 8, length + 1, b.integer(int64_t{8} * at_once * team.threads()), {},
           [&](Value first) {
             std::vector<Value> pieces(at_once);
             for (int i = 0; i < at_once; ++i)
               pieces[i] =
                   b.op(Opcode::Load,
                        {advance(from, min(first + 8 * i * team.threads(), length - 8) * 2)},
                        {0, kChunkBytes}, words);
             for (int i = 0; i < at_once; ++i) {
               const Value at = first + 8 * i * team.threads();
               b.when(at <= length, [&] {
                 b.op(Opcode::Store,
                      {advance(rows, at * 2), select(at < length, pieces[i], b.zero(words))},
                      {token * pitch, kChunkBytes});
               });
             }
           });
  }
  team.sync();
  return [=, &b, columns = p[kColumnsName], type = spec.gemm.form.a.dtype](Value token) {
    return TokenReader{
        [=, &b](Value k) {
          const Value at = offset_by(columns, k);
          return std::vector{b.op(Opcode::Load, {at}, {0, kChunkBytes}, words),
                             b.op(Opcode::Load, {at}, {kChunkBytes, kChunkBytes}, words)};
        },
        [=, &b](std::span<const Value> indices) {
          std::vector<Value> elements(8);
          for (int i = 0; i < 8; ++i) {
            const Value column = b.op(Opcode::Umin, {slice(indices[i / 4], i % 4), length});
            elements[i] =
                b.op(Opcode::Load, {advance(rows, token * pitch + column * 2)}, {0, 2}, type);
          }
          return TokenValues{pack(elements)};
        }};
  };
}

StreamedForm streamed_form(const GemmForm& form) {
  const MainLoopForm loop = form.main_loop();
  return {form.b, loop.blocks[kScaleB], loop.blocks[kZeroB], {true, true}, false, form.rescues()};
}

StreamShape stream_shape(const GemmConfig& config) {
  return {config.tile, config.waves[1], config.pipeline.stages, config.min_waves};
}

GemmConfig streamed_config(const StreamShape& shape) {
  GemmConfig config{shape.tile, {1, shape.waves}};
  config.pipeline.stages = shape.stages;
  config.min_waves = shape.min_waves;
  return config;
}

bool can_stream(const GemmProblem& problem) {
  return !problem.group_sizes && !problem.interleaved && !problem.a_rows && problem.k > 0 &&
         !(problem.norm && problem.a_columns) && problem.k * bits(problem.b.dtype) % 128 == 0;
}

std::string_view streamed_obstacle(const GemmForm& form) {
  if (const std::string_view why = streamed_form(form).obstacle(form.a.dtype); !why.empty())
    return why;
  if (form.work != GemmWork::Tiles || form.in_loop(kScaleA) || form.lifted)
    return "it takes no groups, split of K, or scales of a that change along K";
  // The loop's codes may be larger than the weights, so their sums may overflow alone.
  if (is_int4(form.b.dtype) && form.a.dtype == DType::BF16 && !form.rescues() &&
      !form.in_loop(kScaleB) && form.b.nested == Nested::None)
    return "beside bfloat16, it needs scales for 4-bit integers";
  return "";
}

StreamPlan checked_stream(const StreamedGemmSpec& spec, const Target& target) {
  const auto& [name, config, form, arguments] = spec.gemm;
  check_ranges(config);
  check_epilogue(form);
  if (const std::string_view why = streamed_obstacle(form); !why.empty())
    fail("streamed cannot run this product: {}.", why);
  check_matrix("a", form.a);
  if (config != streamed_config(stream_shape(config)) || arguments != GemmArguments::Strided)
    fail("streamed takes no settings but tile, stages, min_waves, and waves such as 1x4.");
  StreamedForm weights = streamed_form(form);
  weights.ragged = {spec.ragged_n || spec.narrowed, spec.ragged_k};

  StreamPlan plan(weights, form.a.dtype, stream_shape(config), target);
  check_range("gathered", spec.gathered, 0, kMostGatheredBytes / 2);
  check_range("parts", spec.parts, 1, 3);
  spec.norm.check();
  if (spec.gathered > 0 && (spec.norm || spec.preloads))
    fail("streamed neither normalises nor preloads if it gathers.");
  plan.other_lds = config.tile[0] * gathered_pitch(spec.gathered) +
                   spec.norm.lds(config.tile[0], config.waves[1]);
  if (const std::string why = plan.obstacle(); !why.empty()) fail("streamed: {}.", why);
  if (config.tile[1] % (kResultColumns * form.halves()) != 0)
    fail("streamed: with a gate, a tile's second side must be a multiple of 32.");
  return plan;
}

// Where kernels start early, what counts is how workgroups find room beside those of the kernel
// before, and the estimator cannot see that. Workgroups that fill a unit spread evenly, while small
// ones crowd onto the units that are free first. These shapes were measured in chains of layers.
std::optional<StreamShape> shape_for_chains(const GemmProblem& problem, int tokens,
                                            const Machine& machine) {
  const int64_t k = problem.k;
  // The workgroups for each unit, if each took the fewest columns.
  const double share = 1.0 * problem.c.shape[1] / kStreamRows / machine.compute_units;
  if (!machine.target.has(Feature::EarlyLaunch) || !is_half(problem.b.dtype) || k < 1024 ||
      share < 0.45 || problem.batches() != std::array<int64_t, 2>{1, 1} || problem.a_columns)
    return std::nullopt;
  const auto shape = [&](int rows, int step, int waves, int stages) {
    return StreamShape{
        {tokens, rows, step}, static_cast<int>(std::min<int64_t>(waves, k / step)), stages};
  };
  if (problem.gated) {
    if (tokens <= 8 && k <= 2048) return shape(32, 128, 8, 1);
    // A unit holds four workgroups of one stage, or two of two.
    if (tokens <= 2) return shape(32, 128, 4, share > 0.8 * 4 * std::ceil(share / 4) ? 1 : 2);
    if (tokens <= 4) return shape(64, 128, 4, 1);
  } else if (tokens <= 2) {
    if (tokens == 2 && share > 2 && share <= 3) return shape(16, 128, 4, 2);
    if (share > 1 && share <= 1.8 && k <= 4096 && problem.more.empty())
      return shape(32, 128, 16, 1);
    if (share > 1) return shape(16, 256, 4, share > 3 && share <= 4 ? 1 : 2);
    if (k >= 4096) return problem.constant_b ? shape(16, 256, 16, 1) : shape(16, 256, 8, 2);
    return share > 0.5 ? shape(16, 128, 16, 1) : shape(16, 256, 8, 1);
  } else if (tokens <= 16 && share <= 1) {
    return shape(16, 128, 16, 1);
  } else if (tokens <= 8 && share <= 3) {
    return share <= 2 ? shape(32, 128, 12, 1) : shape(16, 128, 4, 2);
  }
  return std::nullopt;
}

// The columns that a workgroup takes. A unit cannot load much more than its share of the memory's
// rate, so if some had one workgroup more than the rest, the memory would idle while they finish.
// Fewer columns than the tile's give every unit as many.
int64_t even_columns(const GemmProblem& problem, const GemmConfig& config, const Machine& machine) {
  const int64_t n = problem.c.shape[1],
                most = std::max(config.tile[1] / (problem.gated ? 2 : 1), 1);
  const bool halves = problem.gated && problem.more.size() == 1 && problem.b.shape[0] == n;
  if (!machine.target.has(Feature::EarlyLaunch) || !is_half(problem.b.dtype) ||
      problem.blocks[kScaleB] || problem.m() > config.tile[0] ||
      problem.batches() != std::array<int64_t, 2>{1, 1} || !(problem.more.empty() || halves))
    return most;
  const double share = 1.0 * n / static_cast<double>(most * machine.compute_units);
  // Smaller workgroups have fewer loads in flight, which only a clear imbalance repays.
  if (n <= kStreamRows * machine.compute_units || share > 16 || share > 0.93 * std::ceil(share))
    return most;
  const int64_t resident = std::max(config.min_waves * machine.target.simds / config.waves[1], 1);
  auto of_unit = static_cast<int64_t>(std::ceil(share));
  if (of_unit > resident) of_unit = round_up(of_unit, resident);
  const int64_t even = ceil_div(n, of_unit * machine.compute_units);
  return 2 * even >= most ? even : most;
}

// Ends the result, and all that is read beside it, at a column.
GemmParameters ending_at(GemmParameters p, const GemmForm& form, Value end) {
  p.c.extents[1] = end;
  for (int i = kResidual; i < kInputKinds; ++i)
    if (const auto& input = form.inputs[i]; input && input->varies[1]) p.inputs[i].extents[1] = end;
  return p;
}

// Each workgroup measures the rows again. Where kernels start early, a norm in a launch of its own
// takes less time than much of that.
bool pays_to_normalize(const GemmProblem& problem, double workgroups, const Machine& machine) {
  constexpr double kMostBytesOfUnit = 200 << 10;
  const double of_unit = workgroups / machine.compute_units;
  return !machine.target.has(Feature::EarlyLaunch) ||
         (problem.m() <= 8 && of_unit <= 10 &&
          of_unit * problem.a.size_in_bytes() <= kMostBytesOfUnit);
}

// Turns the sums into the result. Each wave in turn takes a piece with one element to a lane.
class StreamedFinish {
 public:
  // `halves` has the parameters of each run of the product's columns.
  StreamedFinish(const Team& team, const StreamedGemmSpec& spec,
                 const std::vector<GemmParameters>& halves, const GemmTile& job)
      : team_(team),
        wave_(team.builder(), team.target().wave_size),
        spec_(spec),
        form_(spec.gemm.form),
        halves_(halves),
        job_(job),
        tokens_(std::min(spec.gemm.config.tile[0], wave_.threads() / kResultColumns)),
        columns_(spec.gemm.config.tile[1] / form_.halves()) {}

  // The next kernel waits for all that follows the loop, so a residual is loaded before it where a
  // lane has just one element of that.
  void fetch_residual() {
    const std::optional<GemmInput> residual = form_.inputs[kResidual];
    const int pieces = spec_.gemm.config.tile[0] / tokens_ * (columns_ / kResultColumns);
    if (!residual || pieces > spec_.gemm.config.waves[1] || form_.divisor ||
        form_.inputs[kScaleOut])
      return;
    const GemmParameters& p = halves_[0];
    const Point corner = corner_of(min(team_.wave(), pieces - 1)), own = wave_.origin(layout(1));
    Index index;
    for (const int axis : {0, 1})
      index.push_back(
          min(job_.origin[axis] + corner[axis] + own[axis], p.inputs[kResidual].extents[axis] - 1));
    residual_ = job_.of(p.inputs[kResidual]).load(index);
    form_.inputs[kResidual].reset();
  }

  void write(const StreamLoop& loop, const StreamedNorm* norm) const {
    Builder& b = team_.builder();
    const GemmParameters& p = halves_[0];
    const GemmConfig& config = spec_.gemm.config;
    const Point own = wave_.origin(layout(1));
    const Value down = ir::ceil_div(min(p.m - job_.origin[0], config.tile[0]), tokens_);
    b.loop(team_.wave(), down * (columns_ / kResultColumns), b.integer(config.waves[1]), {},
           [&](Value piece) {
             const Point corner = corner_of(piece);
             const Point at = {job_.origin[0] + corner[0], job_.origin[1] + corner[1]};
             std::vector<Value> sums;
             for (int half = 0; half < form_.halves(); ++half)
               sums.push_back(loop.sum(corner[0] + own[0], corner[1] + own[1] + half * columns_));
             Tile x = activated(sums, at, norm);
             if (residual_) x = map(x, [&](Value y) { return y + convert(residual_, DType::F32); });
             store(wave_, job_.of(p.c).window(at, x.shape()),
                   GemmEpilogue(wave_, form_, p).stored(job_, x, at));
           });
  }

 private:
  Layout layout(int halves) const {
    return {{{kResultColumns, 1, 1},
             {tokens_, 0, 1},
             {wave_.threads() / kResultColumns / tokens_, 0, 0}},
            {{halves, 1, kResultColumns}}};
  }

  Point corner_of(Value piece) const {
    const int across = columns_ / kResultColumns;
    return {piece / across * tokens_, piece % across * kResultColumns};
  }

  Tile activated(std::vector<Value> sums, const Point& at, const StreamedNorm* norm) const {
    const auto apply = [&](const GemmForm& form, const GemmParameters& p, std::vector<Value> own,
                           const Point& where) {
      GemmEpilogue epilogue(wave_, form, p);
      if (norm)
        epilogue.change_a = [&](Value row, Value k, Value stored) {
          return norm->element(max(row - job_.origin[0], 0), k, stored);
        };
      const Tile x(layout(form.halves()), std::move(own));
      return epilogue.activated(job_, epilogue.scaled(job_, x, where), where);
    };
    if (!form_.gated || spec_.parts == 1) return apply(form_, halves_[0], sums, at);
    // The halves have a b and a bias each, so up to the gate they are products of their own.
    GemmForm linear = form_, gate = form_;
    linear.gated = linear.divisor = false;
    linear.activation = Activation::None;
    linear.inputs[kScaleOut].reset();
    gate.inputs[kBias].reset();
    for (const int half : {0, 1}) {
      GemmParameters p = halves_[half];
      const Value first = at[1] + p.n * half;
      p.n = p.n * 2;
      sums[half] = apply(linear, p, {sums[half]}, {at[0], first}).slots(0, 1);
    }
    return GemmEpilogue(wave_, gate, halves_[0]).activated(job_, {layout(2), sums}, at);
  }

  const Team& team_;
  const Team wave_;
  const StreamedGemmSpec& spec_;
  GemmForm form_;
  const std::vector<GemmParameters>& halves_;
  const GemmTile& job_;
  int tokens_, columns_;  // of a piece, and of the tile's result
  Value residual_;
};

ir::KernelDef build_streamed(const Settings& settings, const Target& target) {
  const auto whole = settings.as<StreamedGemmSpec>();
  const StreamPlan plan = checked_stream(whole, target);
  const GemmSpec& spec = whole.gemm;
  const GemmForm& form = spec.form;
  const StreamShape& shape = plan.shape;
  Builder b("streamed_" + kernel_name(spec), &target);
  b.definition().block_size = shape.waves * target.wave_size;
  b.definition().min_waves = spec.config.min_waves;
  const GemmParameters p(streamed_signature(whole).declare(b, false), form);
  const Team team(b, shape.waves * target.wave_size);

  // The tiles of one run of columns are neighbours, so that they share its weights in L2.
  const int most = shape.rows() / form.halves();
  const Value columns = whole.narrowed ? p["columns"] : b.integer(most);
  const Value across = b.op(Opcode::BlockIdY) + b.op(Opcode::BlockIdZ) * b.op(Opcode::GridDimY);
  const Value per_matrix = whole.narrowed ? (p.n + columns - 1) / columns : ir::ceil_div(p.n, most);
  const Value count = p["batches"] ? per_matrix * p["batches"] : per_matrix;
  const auto [batch, column] = locate_tile(p, min(across, count - 1), per_matrix);
  const GemmTile job{{b.op(Opcode::BlockIdX) * shape.tokens(), column * columns}, batch, p.m};

  StreamedMatrix weights{{}, {}, {}, p.n * form.halves(), p.k, {job.origin[1]}};
  if (form.gated) weights.first_rows.push_back(job.origin[1] + p.n);
  std::vector<GemmParameters> halves;
  for (const Value first : weights.first_rows)
    halves.push_back(part_at(p, form, whole.parts, first));
  if (whole.narrowed) {
    weights.taken = min(columns, p.n - job.origin[1]);
    halves[0] = ending_at(halves[0], form, job.origin[1] + weights.taken);
    // The gate's own bias ends where the other half's starts.
    if (TensorView& bias = halves[0].inputs[kBias]; bias && whole.parts > 1)
      bias.extents[1] = min(bias.extents[1], p.n);
  }
  weights.codes = job.of(halves[0].b);
  if (form.gated && whole.parts > 1) weights.second_codes = job.of(halves[1].b);
  if (plan.weights.scale) weights.scale = job.of(p.tensor(kBlockNames[kScaleB]));
  if (plan.weights.zero) weights.zero = job.of(p.tensor(kBlockNames[kZeroB]));

  const TensorView a = job.of(p.a);
  TokenReaders tokens = [&](Value token) {
    return token_reader(a.pointer({min(job.origin[0] + token, p.m - 1)}), a.step(1),
                        form.a.memory.inner == 1 ? form.a.memory.width : 1);
  };
  const StreamLoop loop(team, plan);
  std::optional<StreamedNorm> norm;
  if (whole.norm) {
    norm.emplace(team, whole.norm, p, form.a.dtype, shape.tokens(), tokens).prefetch();
    tokens = [&](Value token) { return norm->reader(token); };
  }
  StreamedFinish finish(team, whole, halves, job);
  const auto start = [&] {
    wait_for_earlier_kernels(b);
    if (norm) norm->fetch();
    finish.fetch_residual();
  };
  FirstStep first_step;
  if (norm) first_step.meanwhile = [&] { norm->measure(); };
  if (whole.preloads) {
    first_step.before_tokens = start;
  } else {
    loop.prefetch(weights);
    start();
  }
  if (whole.gathered > 0) tokens = gathering_readers(team, whole, p, job.origin[0]);
  loop.leave(loop.multiply(weights, tokens, team.wave(), shape.waves, first_step));
  team.sync();
  b.when(across < count, [&] { finish.write(loop, norm ? &*norm : nullptr); });
  return std::move(b).finish();
}

}  // namespace

const Family& gemm_streamed_family() {
  static const Family family{"gemm_streamed", build_streamed};
  return family;
}

std::vector<Candidate> streamed_candidates(const GemmProblem& problem, const Machine& machine) {
  if (problem.m() > kMostStreamedRows || !can_stream(problem)) return {};
  const Target& target = machine.target;
  GemmForm form = problem.form(problem.a.dtype);
  if (needs_rescue(problem, target)) form.given = {form.a, form.b};
  if (!streamed_obstacle(form).empty()) return {};
  const StreamedForm weights = streamed_form(form);
  double bytes = problem.a.size_in_bytes() + problem.c.size_in_bytes();
  for (const GemmPart& part : problem.parts()) bytes += part.b.size_in_bytes();
  for (const std::optional<BlockArgument>& table : problem.blocks)
    if (table) bytes += table->matrix.size_in_bytes();
  const auto tokens = static_cast<int>(std::bit_ceil(static_cast<uint32_t>(problem.m())));
  std::optional<StreamShape> measured = shape_for_chains(problem, tokens, machine);
  if (measured && !streams_parts(problem, measured->rows() / form.halves())) measured.reset();
  // Beyond those shapes the tiled kernel was as quick, and a norm in this one slower.
  if (problem.norm && !measured && tokens > 2 && is_half(problem.b.dtype) &&
      problem.c.shape[1] > kStreamRows * machine.compute_units && target.has(Feature::EarlyLaunch))
    return {};
  std::vector<Candidate> all;
  for (const StreamShape& shape :
       measured ? std::vector{*measured}
                : stream_shapes(weights, form.compute, tokens, problem.c.shape[1], form.halves(),
                                problem.k, 1, target)) {
    if (!streams_parts(problem, shape.rows() / form.halves())) continue;
    GemmChoice choice{.loop = streamed_config(shape),
                      .streamed = true,
                      .joined = !problem.more.empty(),
                      .normalizes = problem.norm.has_value()};
    const int threads = shape.waves * target.wave_size;
    const auto norm = StreamedNormForm::of(problem, tokens, threads);
    StreamPlan plan(weights, form.compute, shape, target);
    const bool gathers = streamed_gathers(problem, choice);
    if (gathers) plan.other_lds = tokens * gathered_pitch(room_to_gather(problem, choice.loop));
    plan.other_lds += norm.lds(tokens, shape.waves);
    plan.other_registers = norm ? 8 : 0;
    if (!plan.obstacle().empty()) continue;
    const auto workgroups = static_cast<double>(gemm_workgroups(problem, choice.loop));
    // Each workgroup gathers all of a again.
    if (gathers && shape.rows() == kStreamRows && workgroups > machine.compute_units) continue;
    if (norm && !pays_to_normalize(problem, workgroups, machine)) continue;
    choice.loop.min_waves = plan.min_waves(machine, workgroups);
    Work work = plan.work(machine, workgroups, static_cast<double>(problem.k), 1, tokens,
                          gathers || norm ? 8 : 2.5);
    if (norm) {
      work.round_trips += norm_round_trips(problem, tokens, threads);
      work.step.bytes += problem.a.size_in_bytes() / work.steps;
    }
    work.bytes += bytes;
    // The first step is on its way while the kernel before this one ends.
    if (target.has(Feature::EarlyLaunch) && is_narrow(form.b.dtype) && shape.stages > 1)
      work.bytes -=
          std::min(bytes / 8, target.rates.latency * machine.memory_rate * machine.compute_units);
    all.push_back(
        {.config = Settings::of(choice, 2), .work = {work}, .settled = measured.has_value()});
    if (problem.a_columns && !gathers)
      all.back().work.push_back(streaming(2 * problem.a.size_in_bytes()));
  }
  // The shipped rankers know nothing of this kernel, and would pick among its shapes by chance.
  if (!all.empty()) all = {ranked(std::move(all), machine)[0]};
  return all;
}

bool streamed_gathers(const GemmProblem& problem, const GemmChoice& choice) {
  return choice.streamed && !choice.repack && room_to_gather(problem, choice.loop) > 0;
}

void add_gemm_streamed(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                       const GemmForm& form, NamedArguments arguments) {
  constexpr int64_t kLongestAxis = 65535;
  const GemmChoice plain{.loop = choice.loop,
                         .repack = choice.repack,
                         .rescue = choice.rescue,
                         .streamed = true,
                         .joined = choice.joined,
                         .normalizes = choice.normalizes};
  if (spec_text(choice) != spec_text(plain))
    fail("streamed divides K among waves, and takes no other way to split it.");
  const GemmConfig& config = choice.loop;
  const Target& target = planner.machine.target;
  const int threads = config.waves[1] * target.wave_size;
  const int64_t columns = std::max(config.tile[1] / form.halves(), 1);
  StreamedGemmSpec spec{{"", config, form_of_parts(problem, form)},
                        problem.c.shape[1] % columns != 0,
                        problem.k % config.tile[2] != 0,
                        room_to_gather(problem, config),
                        1 + static_cast<int>(problem.more.size()),
                        StreamedNormForm::of(problem, config.tile[0], threads)};
  spec.preloads = problem.constant_b && target.has(Feature::EarlyLaunch) && spec.gathered == 0;
  const int64_t taken = even_columns(problem, config, planner.machine);
  spec.narrowed = taken < columns;
  if (spec.narrowed) {
    // A tile then starts at any column.
    spec.gemm.form.c.memory.width = 1;
    for (std::optional<GemmInput>& input : spec.gemm.form.inputs)
      if (input) input->matrix.memory.width = 1;
    arguments.set("columns", taken);
  }
  add_part_arguments(arguments, problem);
  if (problem.norm) add_norm_arguments(arguments, *problem.norm);
  if (problem.a_columns) arguments.set(std::string(kColumnsName), *problem.a_columns);
  checked_stream(spec, target);
  if (!can_stream(problem))
    fail("streamed takes no groups, and needs a K that fills whole pieces of 16 bytes.");
  if (!streams_parts(problem, columns))
    fail("joined needs b and biases of one layout, each with a multiple of {} columns.", columns);
  const int64_t down = ceil_div<int64_t>(problem.m(), config.tile[0]);
  const int64_t across =
      spec.narrowed ? ceil_div(problem.c.shape[1], taken) : gemm_workgroups(problem, config) / down;
  if (across > INT32_MAX - kLongestAxis || down > UINT32_MAX / threads)
    fail("the result has too many tiles of {}x{} for one launch.", config.tile[0], columns);
  const int64_t runs = ceil_div(across, kLongestAxis);
  LaunchPlan launch{{static_cast<uint32_t>(down), static_cast<uint32_t>(ceil_div(across, runs)),
                     static_cast<uint32_t>(runs)},
                    {static_cast<uint32_t>(threads)}};
  launch.arguments = streamed_signature(spec).pack(arguments);
  planner.add({&gemm_streamed_family(), Settings::of(spec), std::move(launch)});
}

}  // namespace rocke
