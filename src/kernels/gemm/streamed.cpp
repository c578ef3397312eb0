#include "kernels/gemm/streamed.h"

#include <algorithm>
#include <bit>

#include "kernels/common/access.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/streamed_loop.h"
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
};

std::vector<Setting> settings_of(StreamedGemmSpec& spec) {
  std::vector<Setting> settings = settings_of(spec.gemm);
  settings.insert(
      settings.end(),
      {{"ragged_n", spec.ragged_n}, {"ragged_k", spec.ragged_k}, {"gathered", spec.gathered}});
  return settings;
}

Signature streamed_signature(const StreamedGemmSpec& spec) {
  Signature signature = gemm_signature(spec.gemm);
  if (spec.gathered > 0) signature.tensor(kColumnsName, DType::I32);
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
         problem.more.empty() && !problem.norm && problem.k * bits(problem.b.dtype) % 128 == 0;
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
  weights.ragged = {spec.ragged_n, spec.ragged_k};

  StreamPlan plan(weights, form.a.dtype, stream_shape(config), target);
  check_range("gathered", spec.gathered, 0, kMostGatheredBytes / 2);
  plan.other_lds = config.tile[0] * gathered_pitch(spec.gathered);
  if (const std::string why = plan.obstacle(); !why.empty()) fail("streamed: {}.", why);
  if (config.tile[1] % (kResultColumns * form.halves()) != 0)
    fail("streamed: with a gate, a tile's second side must be a multiple of 32.");
  return plan;
}

// Each wave in turn takes a piece with one element to a lane.
void finish_streamed(const Team& team, const StreamLoop& loop, const GemmSpec& spec,
                     const GemmParameters& p, const GemmTile& job) {
  Builder& b = team.builder();
  const GemmForm& form = spec.form;
  const Team wave(b, team.target().wave_size);
  const int tokens = std::min(spec.config.tile[0], wave.threads() / kResultColumns);
  const int columns = spec.config.tile[1] / form.halves(), across = columns / kResultColumns;
  const Layout layout(
      {{kResultColumns, 1, 1}, {tokens, 0, 1}, {wave.threads() / kResultColumns / tokens, 0, 0}},
      {{form.halves(), 1, kResultColumns}});
  const Point own = wave.origin(layout);
  const Value down = ir::ceil_div(min(p.m - job.origin[0], spec.config.tile[0]), tokens);
  b.loop(team.wave(), down * across, b.integer(spec.config.waves[1]), {}, [&](Value piece) {
    const Point corner = {piece / across * tokens, piece % across * kResultColumns};
    const Point at = {job.origin[0] + corner[0], job.origin[1] + corner[1]};
    std::vector<Value> sums;
    for (int half = 0; half < form.halves(); ++half)
      sums.push_back(loop.sum(corner[0] + own[0], corner[1] + own[1] + half * columns));
    const GemmEpilogue epilogue(wave, form, p);
    const Tile x = epilogue.activated(job, epilogue.scaled(job, {layout, sums}, at), at);
    store(wave, job.of(p.c).window(at, x.shape()), epilogue.stored(job, x, at));
  });
}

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
  const int columns = shape.rows() / form.halves();
  const Value across = b.op(Opcode::BlockIdY) + b.op(Opcode::BlockIdZ) * b.op(Opcode::GridDimY);
  const Value per_matrix = ir::ceil_div(p.n, columns);
  const Value count = p["batches"] ? per_matrix * p["batches"] : per_matrix;
  const auto [batch, column] = locate_tile(p, min(across, count - 1), per_matrix);
  const GemmTile job{{b.op(Opcode::BlockIdX) * shape.tokens(), column * columns}, batch, p.m};

  StreamedMatrix weights{job.of(p.b), {}, {}, p.n * form.halves(), p.k, {job.origin[1]}};
  if (form.gated) weights.first_rows.push_back(job.origin[1] + p.n);
  if (plan.weights.scale) weights.scale = job.of(p.tensor(kBlockNames[kScaleB]));
  if (plan.weights.zero) weights.zero = job.of(p.tensor(kBlockNames[kZeroB]));
  const StreamLoop loop(team, plan);
  loop.prefetch(weights);
  wait_for_earlier_kernels(b);

  const TensorView a = job.of(p.a);
  TokenReaders tokens = [&](Value token) {
    return token_reader(a.pointer({min(job.origin[0] + token, p.m - 1)}), a.step(1),
                        form.a.memory.inner == 1 ? form.a.memory.width : 1);
  };
  if (whole.gathered > 0) tokens = gathering_readers(team, whole, p, job.origin[0]);
  loop.leave(loop.multiply(weights, tokens, team.wave(), shape.waves));
  team.sync();
  b.when(across < count, [&] { finish_streamed(team, loop, spec, p, job); });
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
  double bytes = problem.a.size_in_bytes() + problem.b.size_in_bytes() + problem.c.size_in_bytes();
  for (const std::optional<BlockArgument>& table : problem.blocks)
    if (table) bytes += table->matrix.size_in_bytes();
  const auto tokens = static_cast<int>(std::bit_ceil(static_cast<uint32_t>(problem.m())));
  std::vector<Candidate> all;
  for (const StreamShape& shape : stream_shapes(weights, form.compute, tokens, problem.c.shape[1],
                                                form.halves(), problem.k, 1, target)) {
    GemmChoice choice{.loop = streamed_config(shape), .streamed = true};
    StreamPlan plan(weights, form.compute, shape, target);
    const bool gathers = streamed_gathers(problem, choice);
    if (gathers) plan.other_lds = tokens * gathered_pitch(room_to_gather(problem, choice.loop));
    if (!plan.obstacle().empty()) continue;
    const auto workgroups = static_cast<double>(gemm_workgroups(problem, choice.loop));
    // Each workgroup gathers all of a again.
    if (gathers && shape.rows() == kStreamRows && workgroups > machine.compute_units) continue;
    choice.loop.min_waves = plan.min_waves(machine, workgroups);
    Work work = plan.work(machine, workgroups, static_cast<double>(problem.k), 1, tokens,
                          gathers ? 8 : 2.5);
    work.bytes += bytes;
    // The first step is on its way while the kernel before this one ends.
    if (target.has(Feature::EarlyLaunch) && is_narrow(form.b.dtype) && shape.stages > 1)
      work.bytes -=
          std::min(bytes / 8, target.rates.latency * machine.memory_rate * machine.compute_units);
    all.push_back({Settings::of(choice, 2), {work}});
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
  const GemmChoice plain{
      .loop = choice.loop, .repack = choice.repack, .rescue = choice.rescue, .streamed = true};
  if (spec_text(choice) != spec_text(plain))
    fail("streamed divides K among waves, and takes no other way to split it.");
  const GemmConfig& config = choice.loop;
  const int64_t columns = std::max(config.tile[1] / form.halves(), 1);
  const StreamedGemmSpec spec{{"", config, form},
                              problem.c.shape[1] % columns != 0,
                              problem.k % config.tile[2] != 0,
                              room_to_gather(problem, config)};
  if (problem.a_columns) arguments.set(std::string(kColumnsName), *problem.a_columns);
  const Target& target = planner.machine.target;
  checked_stream(spec, target);
  if (!can_stream(problem))
    fail("streamed takes no groups, and needs a K that fills whole pieces of 16 bytes.");
  const int64_t down = ceil_div<int64_t>(problem.m(), config.tile[0]);
  const int64_t across = gemm_workgroups(problem, config) / down;
  const int threads = config.waves[1] * target.wave_size;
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
