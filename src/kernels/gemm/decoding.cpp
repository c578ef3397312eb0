// wgmma takes only its first operand from registers, so this computes the transposed tile. Each
// group of four waves has 64 rows of b, and all of them share the rows of a in LDS:
//
//                     a, by TMA
//   b, group 0 |  sums: 64 x tile rows  |     A lane has two rows of b, and of each a run of 32
//   b, group 1 |  sums                  |     weights in a step of 128.
//
// A launch before it has put a's columns in the order in which the lanes decode. A round is one to
// four steps, whose runs are neighbours in the row. For each round a lane starts to load the next
// round's runs. For each step it then decodes a run of each row, waits for a, and multiplies.
#include "kernels/gemm/decoding.h"

#include <algorithm>
#include <cmath>

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/weight_runs.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/shared_sum.h"

namespace rocke {

struct DecodingSpec {
  GemmSpec gemm;
  bool columns = false;  // a rescue reads the given a through a_columns
};

std::vector<Setting> settings_of(DecodingSpec& spec) {
  std::vector<Setting> settings = settings_of(spec.gemm);
  settings.emplace_back("columns", spec.columns);
  return settings;
}

namespace {

using namespace tile;

constexpr int kDecodedStep = 4 * kWeightRun;
constexpr int kHalfStep = kDecodedStep / 2;
constexpr int kDecodingRows = 64;
constexpr int kDecodingThreads = 128;
constexpr std::string_view kDecodingSettings =
    "decoding takes no settings but tile, stages, cluster, split_k, one_launch and rescue.";

WeightForm weight_form(const GemmForm& form) {
  return {form.b, form.main_loop().blocks[kScaleB], form.blocks[kZeroB]};
}

std::string_view decoding_obstacle(const GemmForm& form, const Target& target) {
  if (!target.has(Feature::Wgmma)) return "it needs wgmma";
  if (!is_half(form.a.dtype) || form.in_loop(kScaleA))
    return "it needs an a of 16 bits, with no scales that change along K";
  return weight_form(form).obstacle();
}

struct DecodingPlan {
  DecodingPlan(const DecodingSpec& whole, const Target& target);

  MapForm map_form() const {
    return {.axes = {1, 0, kInnerBatch, kOuterBatch},
            .box = tma_box(pipeline->channels[0], pipeline->options.cluster),
            .broadcasts = true};
  }

  Signature signature;
  std::optional<PipelinePlan> pipeline;
};

DecodingPlan::DecodingPlan(const DecodingSpec& whole, const Target& target) {
  const GemmSpec& spec = whole.gemm;
  const GemmConfig& config = spec.config;
  const GemmForm& form = spec.form;
  check_ranges(config);
  check_epilogue(form);
  if (const std::string_view why = decoding_obstacle(form, target); !why.empty())
    fail("decoding cannot run this product: {}.", why);
  const auto [rows, columns, depth] = config.tile;
  const int groups = columns / kDecodingRows;
  if (rows % 16 != 0 || rows > (groups > 2 ? 128 : 256) || columns % kDecodingRows != 0 ||
      groups > 3 || depth < kDecodedStep || !is_power_of_two(depth))
    fail(
        "a decoding tile has a multiple of 16 rows up to 256, 64 or 128 columns (192 with up to "
        "128 rows), and a depth of 128, 256 or 512.");
  const int cluster = config.pipeline.cluster;
  if (config != GemmConfig{.tile = config.tile,
                           .pipeline = {.stages = config.pipeline.stages, .cluster = cluster}} ||
      spec.arguments != GemmArguments::Strided || form.work > GemmWork::SplitK || form.gathers ||
      form.listed != (form.work == GemmWork::Groups))
    fail("{}", kDecodingSettings);
  if (cluster > 1 && form.has_partials()) fail("split_k needs cluster=1.");
  pipeline.emplace(
      target, Consumer{.threads = groups * kDecodingThreads, .spaced = true},
      PipelineOptions{Schedule::Specialized, CopyEngine::Tma, config.pipeline.stages, true, 0,
                      cluster},
      std::vector<Stream>{{.shape = {rows, kDecodedStep}, .dtype = form.compute, .common = true}});
  if (pipeline->lds_bytes + kChunkBytes > target.lds_bytes)
    fail("{} stages of {} rows do not fit in LDS.", config.pipeline.stages, rows);
  signature = gemm_signature(spec);
  signature.map("A", map_form());
  if (whole.columns) signature.tensor(kColumnsName, DType::I32);
}

class DecodingKernel {
 public:
  DecodingKernel(Builder& b, const GemmSpec& spec, const DecodingPlan& plan)
      : b_(b),
        config_(spec.config),
        form_(spec.form),
        p_(plan.signature.declare(b, /*waits=*/false), form_),
        team_(b, plan.pipeline->consumer.threads),
        mma_(team_, {find_atom(*b.target(), form_.compute, kDecodingRows, config_.tile[0], 16),
                     {config_.tile[1], config_.tile[0]},
                     kHalfStep,
                     {config_.tile[1] / kDecodingRows, 1}}),
        pipe_(Pipeline::make(team_, *plan.pipeline)),
        ticket_(form_.finishes ? SharedSum::allocate(b) : Value()) {}

  void build() {
    wait_for_earlier_kernels(b_);
    pipe_->run([&] {
      locate();
      b_.branch(exists_, pipe_->carried(), [&] {
        const TensorView a = matrix_at(p_.a, job_.batch);
        const Loader loader = [&](Value step, const Team&, const Layout&) {
          return a.window({job_.origin[0], first_k_ + step * kDecodedStep},
                          {config_.tile[0], kDecodedStep});
        };
        pipe_->feed(rounds_ * steps(), {loader}, [&] { consume(); });
      });
    });
  }

 private:
  int steps() const { return config_.tile[2] / kDecodedStep; }
  int columns() const { return config_.tile[1] / form_.halves(); }
  // A lane's two rows of b are neighbours, or else a gate and its value from the two halves.
  bool apart() const { return form_.pieces_of_b() > 1; }

  Layout result_layout() const {
    return {{{4, 0, 2}, {config_.tile[1] / 2, 1, apart() ? 1 : 2}},
            {{2, 0, 1}, {2, 1, apart() ? columns() : 1}, {config_.tile[0] / 8, 0, 8}}};
  }

  // Workgroups are in the order of slices of K, then of tiles, row by row.
  void locate() {
    const int rows = config_.tile[0], cluster = config_.pipeline.cluster;
    const Value across = ir::ceil_div(p_.n, columns() * cluster) * cluster;
    tile_ = b_.op(Opcode::BlockIdX);
    first_k_ = b_.integer(0);
    rounds_ = ir::ceil_div(p_.k, config_.tile[2]);
    exists_ = b_.integer(1, DType::I1);
    if (form_.has_partials()) {
      slices_ = p_["padded"] / p_["share"];
      const Point place = divide(tile_, p_["runs"] / slices_);
      slice_ = place[0];
      tile_ = place[1];
      first_k_ = slice_ * p_["share"] * config_.tile[2];
      rounds_ = min(p_["share"], rounds_ - slice_ * p_["share"]);
    }
    const auto [down, column] = divide(tile_, across);
    if (form_.work == GemmWork::Groups) return locate_group(down, column * columns());
    const auto [batch, within] = locate_tile(p_, down, ir::ceil_div(p_.m, rows));
    job_ = {{within * rows, column * columns()}, batch, p_.m};
  }

  void locate_group(Value down, Value column) {
    const Value count = count_of_listed_tiles(p_), groups = p_["batches"];
    const auto [first, end, group] = listed_tile(p_, min(down, count - 1));
    exists_ = down < count;
    rounds_ = select(equal(group, groups), 0, rounds_);
    job_ = {{first, column}, {b_.integer(0), min(group, groups - 1)}, end, equal(group, groups)};
  }

  // Of one half of a step, in the round that starts at `k`.
  Tile operand(const WeightReader& reader, const std::array<WeightRuns, 2>& runs, Value k, int step,
               int half) const {
    const std::array rows = {reader.pairs(runs[0], k, step, half),
                             reader.pairs(runs[1], k, step, half)};
    const Layout layout = mma_.a_in_registers();
    std::vector<Value> pairs;
    for (int slot = 0; slot < layout.slot_count(); slot += 2) {
      const Coord at = place(layout.slots(), slot);
      pairs.push_back(ir::pinned(rows[at[0] / 8][at[1] / 8]));
    }
    return {layout, std::move(pairs)};
  }

  Tile multiply() {
    const auto table = [&](BlockIndex kind) {
      return form_.in_loop(kind) ? matrix_at(p_.tensor(kBlockNames[kind]), job_.batch)
                                 : TensorView();
    };
    const WeightReader reader(weight_form(form_), form_.compute,
                              {matrix_at(p_.b, job_.batch), table(kScaleB), table(kZeroB)}, p_.k,
                              steps());
    const Value row =
        job_.origin[1] * (form_.interleaved ? 2 : 1) + team_.origin(result_layout())[1];
    const Value own_k = first_k_ + team_.thread() % 4 * (steps() * kWeightRun);
    const auto fetch = [&](Value k) {
      return std::array{reader.fetch(row, k), reader.fetch(apart() ? row + p_.n : row + 1, k)};
    };
    std::array<WeightRuns, 2> runs = fetch(own_k);
    Tile sums = mma_.zeros();
    const Carried carried =
        sums.carried() + runs[0].carried() + runs[1].carried() + pipe_->carried();
    b_.loop(b_.integer(0), rounds_, b_.integer(1), carried, [&](Value round) {
      const Value k = own_k + round * config_.tile[2];
      // A wait for one load is a wait for all that are under way, so a round's go together.
      const std::array<WeightRuns, 2> next = fetch(k + config_.tile[2]);
      for (int step = 0; step < steps(); ++step) {
        const std::array halves = {operand(reader, runs, k, step, 0),
                                   operand(reader, runs, k, step, 1)};
        SharedTile a = std::get<SharedTile>(pipe_->acquire(0)[0]);
        a.layout.shape[1] = kHalfStep;
        for (const Tile& half : halves) {
          sums = mma_(half, a, sums);
          a.offset += a.layout.size_bytes();
        }
        sums = mma_.result(sums);
        pipe_->release(0);
      }
      runs = next;
    });
    const Layout layout = result_layout();
    return apart() ? Tile(layout, sums.chunks())
                   : Tile(layout, sums.chunks()).rearranged(layout.with_runs_first(1, 2), 2);
  }

  void consume() {
    if (!form_.has_partials()) return write(multiply());
    const Value first_slot = tile_ * (slices_ + 1);
    if (!form_.finishes) {
      const Tile sums = multiply();
      const TensorView slot = p_.slot(first_slot + slice_, p_.m - job_.origin[0], config_);
      return store(team_, slot.window({b_.integer(0), b_.integer(0)}, sums.shape()), sums);
    }
    const SharedSum sum(team_, ticket_, advance(p_["arrivals"], tile_ * 8), slices_);
    std::vector<Tile> parts = {multiply()};
    b_.when(sum.add(p_.slot(first_slot, p_.m, config_).base, slice_, parts, form_.slots_at_once),
            [&] { write(parts[0]); });
  }

  void write(const Tile& sums) const {
    const GemmEpilogue epilogue(team_, form_, p_);
    const Tile all = epilogue.scaled(job_, sums, job_.origin);
    const Shape piece = {16, config_.tile[1]};
    for (int row = 0; row < config_.tile[0]; row += piece[0]) {
      const Point at = job_.origin + Coord{row, 0};
      const Tile x = epilogue.activated(job_, all.slice({row, 0}, piece), at);
      store(team_, job_.of(p_.c).window(at, x.shape()), epilogue.stored(job_, x, at));
    }
  }

  Builder& b_;
  const GemmConfig& config_;
  const GemmForm& form_;
  GemmParameters p_;
  Team team_;
  Mma mma_;
  std::unique_ptr<Pipeline> pipe_;
  Value ticket_;
  // Where this workgroup works. A round is as deep as the tile.
  GemmTile job_;
  Value exists_, tile_, slice_, slices_, first_k_, rounds_;
};

ir::KernelDef build_decoding(const Settings& settings, const Target& target) {
  const auto spec = settings.as<DecodingSpec>();
  const DecodingPlan plan(spec, target);
  Builder b("decoding_" + kernel_name(spec.gemm), &target);
  b.definition().block_size = plan.pipeline->block_size;
  DecodingKernel(b, spec.gemm, plan).build();
  return std::move(b).finish();
}

int64_t decoding_workgroups(const GemmProblem& problem, GemmConfig config) {
  config.tile[1] *= config.pipeline.cluster;
  const int cluster = std::exchange(config.pipeline.cluster, 1);
  return std::min<int64_t>(gemm_workgroups(problem, config), UINT32_MAX) * cluster;
}

// It starts while the launch before it ends, which hides much of its cost.
Work small_launch(double bytes) { return streaming(bytes, 0.45); }

std::vector<Work> decoding_work(const GemmProblem& problem, const GemmChoice& choice) {
  const auto [rows, columns, depth] = choice.loop.tile;
  auto tiles = static_cast<double>(decoding_workgroups(problem, choice.loop));
  double weights = problem.b.size_in_bytes();
  if (problem.group_sizes) {
    const int64_t groups = problem.batches()[1], used = std::min(groups, problem.m());
    const double each = static_cast<double>(problem.m()) / static_cast<double>(used);
    tiles = static_cast<double>(used * ceil_div<int64_t>(problem.n(), columns)) *
            std::max(1.0, (each + std::min(2 * std::sqrt(each - 1), rows / 2.0)) / rows);
    weights *= static_cast<double>(used) / static_cast<double>(groups);
  }
  const int64_t rounds = ceil_div<int64_t>(problem.k, int64_t{depth} * choice.split_k);
  // Fitted to measured times, in which decoding and multiplying overlap only in part.
  const bool wide = !problem.packed[1] || problem.nested == Nested::Q6K;
  std::vector<Work> all = {
      small_launch(problem.a.size_in_bytes()),
      {.bytes = weights + problem.c.size_in_bytes(),
       .workgroups = tiles * choice.split_k,
       .steps = static_cast<double>(rounds * depth) / kDecodedStep,
       .step = {.products = 1.0 * rows * columns * kDecodedStep,
                .operations = 3.5 * (columns + 55) * (rows + (wide ? 210 : 150)),
                .bytes = (2.0 * rows + columns) * kDecodedStep},
       .efficiency =
           columns > kDecodingRows ? 0.9 : 0.68,  // one group decodes between its products

       .stages = 2.0 * depth / kDecodedStep,
       .round_trips = 1,
       .stored = 4.0 * rows * columns}};
  if (choice.split_k > 1) all.push_back(small_launch(4 * tiles * choice.split_k * rows * columns));
  return all;
}

}  // namespace

const Family& gemm_decoding_family() {
  static const Family family{"gemm_decoding", build_decoding};
  return family;
}

int decoding_depth(const GemmProblem& problem, const Target& target) {
  if (problem.k == 0 || problem.k % kWeightRun != 0 || !target.has(Feature::Wgmma) ||
      !decoding_obstacle(problem.form(problem.a.dtype), target).empty())
    return 0;
  return problem.k % (2 * kWeightRun) == 0 ? 2 * kDecodedStep : kDecodedStep;
}

std::vector<Candidate> decoding_candidates(const GemmProblem& problem, const Machine& machine,
                                           int split_k) {
  const int depth = decoding_depth(problem, machine.target);
  if (depth == 0) return {};
  if (problem.invariant) split_k = 1;
  std::vector<Candidate> all;
  int before = 0;
  for (const int rows : {16, 32, 48, 64, 96, 128, 160, 192, 256}) {
    if (std::exchange(before, rows) >= problem.m()) break;
    for (const int columns : {64, 128, 192}) {
      if (columns > 128 && rows > 128) continue;
      GemmChoice choice{.loop = {.tile = {rows, columns, depth}, .pipeline = {.stages = 3}},
                        .decoding = true};
      const int64_t fit =
          machine.compute_units / std::max<int64_t>(decoding_workgroups(problem, choice.loop), 1);
      const int most = static_cast<int>(std::min({fit, problem.k / 512, int64_t{8}}));
      for (const int split : {1, most}) {
        choice.split_k = split_k > 0 ? split_k : split;
        all.push_back({Settings::of(choice, 1), decoding_work(problem, choice)});
        if (most < 2 || split_k > 0 || problem.group_sizes || problem.interleaved) break;
      }
    }
  }
  return all;
}

bool decoding_gathers(const GemmProblem& problem, const GemmChoice& choice) {
  const std::optional<TensorArg>& columns = problem.a_columns;
  // The launch that finishes a split sum has no a_columns for its rescue.
  return choice.decoding && (choice.split_k == 1 || choice.one_launch) && columns &&
         columns->dtype == DType::I32 && columns->strides[1] == 1 &&
         columns->size_in_bytes() == 4.0 * static_cast<double>(problem.k);
}

Repacking interleaving_for(const GemmProblem& problem, const GemmConfig& config) {
  if (const int each = std::max(config.tile[2] / 4, 1); problem.k == 0 || problem.k % each != 0)
    fail("decoding needs a K that is a multiple of {}, a quarter of the tile's depth.", each);
  return {.from = problem.a,
          .k = round_up<int64_t>(problem.k, config.tile[2]),
          .dtype = problem.a.dtype,
          .columns = problem.a_columns,
          .interleave = {problem.packed[1] ? 8 : 4, config.tile[2]}};
}

void add_gemm_decoding(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                       GemmForm form, const WorkSplit& split, NamedArguments arguments) {
  if (choice.split_last > 1 || choice.stream_k || choice.repack || choice.repack_scales ||
      choice.swap || choice.sliced || choice.ragged)
    fail("{}", kDecodingSettings);
  const GemmConfig& config = choice.loop;
  form.work = split.work;
  form.finishes &= form.has_partials();
  const DecodingSpec spec{{"", config, form}, problem.a_columns && form.rescues()};
  if (spec.columns) arguments.set(std::string(kColumnsName), problem.a_columns.value());
  const DecodingPlan plan(spec, planner.machine.target);
  const int64_t workgroups =
      form.has_partials() ? split.runs : decoding_workgroups(problem, config);
  if (workgroups > INT32_MAX) fail("the result has too many tiles. Split the batch.");
  if (form.has_partials())
    arguments.set("slots", planner.workspace(DType::F32, {split.runs + split.tiles, config.tile[0],
                                                          config.tile[1]}));
  if (form.finishes) arguments.set("arrivals", planner.workspace(DType::I64, {split.tiles}));
  LaunchPlan launch{{static_cast<uint32_t>(workgroups)},
                    {static_cast<uint32_t>(plan.pipeline->block_size)},
                    {static_cast<uint32_t>(config.pipeline.cluster)}};
  launch.arguments = plan.signature.pack(arguments);
  planner.add({&gemm_decoding_family(), Settings::of(spec), std::move(launch)});
  if (form.has_partials() && !form.finishes)
    add_gemm_finish(planner, form, config, split.tiles, arguments);
}

}  // namespace rocke
