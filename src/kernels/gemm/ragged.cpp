// wgmma has 64 rows but any number of columns. So this kernel computes the transposed result: a
// group's rows lie along the atom's columns, and a tile multiplies only as many as it has, to the
// next 16. A group of 530 rows is three tiles of 192, 176 and 162, and not five of 128.
//
//                      rows of a: up to tile[0]
//                     +---------------+ - - -+
//                     |  a, one step  |      :    by TMA, or gathered by 128 threads
//          +------+   +---------------+ - - -+
//   gate   |  b,  |   |  group 0      |           Two groups of four waves multiply. Each has
//          |  one |   |  group 1      |           64 columns of each half of b, so a thread holds
//   value  | step |   |  group 0      |           a gate and its value.
//          |      |   |  group 1      |
//          +------+   +---------------+
//
//   1. One thread takes the next tile of the list in groups.h, by a counter, and posts it in LDS.
//      Tiles differ in height. Dealt in turn, those that share b would drift apart and miss in L2.
//   2. It branches on the tile's rows to a loop whose atom has that width.
//   3. Each group of waves turns its results in LDS, 16 rows to a slot, and TMA stores the slots.
//      The groups share no barrier there, so one multiplies while the other writes.
#include "kernels/gemm/ragged.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/access.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/trial.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"
#include "tile/copy_engines.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kRaggedHalf = 128;  // of a tile's columns
constexpr int kRaggedDepth = 64;
constexpr int kGroupThreads = 128;
constexpr int kFirstWriteBarrier = 4;  // the pipeline has those before
// A tile in four words, a barrier that says it is there, and one that says all have read it.
constexpr int kPostBytes = 32, kPosted = 16, kPostRead = 24;
constexpr int kSlotBytes = kRaggedGrain * kRaggedHalf * 2;

GemmConfig ragged_config(int rows, int stages) {
  return {.tile = {rows, 2 * kRaggedHalf, kRaggedDepth},
          .waves = {1, 2},
          .atom = {64, rows, 16},
          .pipeline = {Schedule::Specialized, CopyEngine::Tma, stages},
          .store = StorePath::Tma,
          .order = {.band = 8},
          .persistent = true};
}

std::string_view ragged_obstacle(const GemmForm& form, const Target& target) {
  if (!target.has(Feature::Wgmma)) return "it needs wgmma";
  if (form.work != GemmWork::Groups) return "it is for groups";
  if (!is_half(form.compute) || form.a.dtype != form.compute || form.b.dtype != form.compute ||
      !is_half(form.c.dtype))
    return "it needs a, b and the result in 16 bits";
  if (form.a.memory.inner != 1 || form.c.memory.inner != 1 || !form.c.is_aligned())
    return "it needs the rows of a and of the result contiguous, in aligned pieces of 16 bytes";
  if (form.rescues() || form.blocks != GemmForm().blocks) return "it takes no scales";
  // Its registers are full of sums.
  for (int kind = 0; kind < kInputKinds; ++kind)
    if (form.inputs[kind] && (kind != kBias || form.inputs[kind]->varies[0]))
      return "it takes no tensor beside a bias";
  return form.beta || !form.function.empty() ? "it takes neither beta nor an epilogue" : "";
}

struct RaggedPlan {
  RaggedPlan(const GemmSpec& spec, const Target& target) : pipeline(plan_ring(spec, target)) {
    const int slots =
        (target.lds_bytes - round_up(pipeline.lds_bytes + kPostBytes, 1024)) / kSlotBytes;
    if (slots < 2) fail("its {} stages do not fit in LDS. Use fewer.", spec.config.pipeline.stages);
    buffers = slots >= 8 ? 4 : 2;
    slots_each = std::min(slots / buffers, 4);
  }

  static PipelinePlan plan_ring(const GemmSpec& spec, const Target& target) {
    const GemmConfig& config = spec.config;
    const GemmForm& form = spec.form;
    check_ranges(config);
    check_epilogue(form);
    if (const std::string_view why = ragged_obstacle(form, target); !why.empty())
      fail("ragged cannot run this product: {}.", why);
    const int rows = config.tile[0];
    GemmConfig usual = ragged_config(rows, config.pipeline.stages);
    usual.order.band = config.order.band;
    usual.pipeline.alternate = config.pipeline.alternate;
    if (config != usual || rows % kRaggedGrain != 0 || rows > 192 || !form.listed ||
        config.pipeline.stages < 2)
      fail("ragged needs a tile of 16 to 192 rows in steps of 16, and settings like {}.",
           in_quotes(to_string(usual)));
    const Stream half{
        .shape = {kRaggedHalf, kRaggedDepth}, .dtype = form.compute, .form = form.b.memory};
    const Stream of_a{.shape = {rows, kRaggedDepth},
                      .dtype = form.compute,
                      .form = form.a.memory,
                      .words = form.gathers};
    return {target, {.threads = 2 * kGroupThreads}, config.pipeline, {half, half, of_a}};
  }

  Signature signature(GemmSpec spec) const {
    const auto map = [](int inner, std::array<int, 2> box) {
      return MapForm{{inner, 1 - inner, kInnerBatch, kOuterBatch}, box, true, true};
    };
    spec.config = {};  // or it would ask for the main loop's maps
    Signature all = gemm_signature(spec);
    all.map("B", map(spec.form.b.memory.inner, tma_box(pipeline.channels[0], 1)));
    if (!spec.form.gathers) all.map("A", map(1, tma_box(pipeline.channels[2], 1)));
    all.map("C", map(1, {spec.form.interleaved ? 32 : 64, kRaggedGrain}));
    return all;
  }

  PipelinePlan pipeline;
  int buffers, slots_each;  // of results on their way out
};

class RaggedKernel {
 public:
  RaggedKernel(Builder& b, const GemmSpec& spec, const RaggedPlan& plan)
      : b_(b),
        config_(spec.config),
        form_(spec.form),
        plan_(plan),
        p_(plan.signature(spec).declare(b, /*waits=*/false), form_) {}

  void build() {
    b_.when(equal(team_.thread(), 0), [&] {
      b_.op(Opcode::MbarrierInit, {ir::advance(post_, kPosted)}, {1});
      b_.op(Opcode::MbarrierInit, {ir::advance(post_, kPostRead)},
            {team_.threads() + (form_.gathers ? kProducerThreads : 1)});
    });
    b_.op(Opcode::Sync);
    wait_for_earlier_kernels(b_);
    pipe_->run([&] { take_tiles(); }, [&] { wait_for_stores(); });
  }

 private:
  int columns() const { return 2 * kRaggedHalf / form_.halves(); }
  void wait_for_stores() const { b_.op(Opcode::TmaStoreWait, {}, {0}); }

  void take_tiles() {
    const Point counts = {count_of_listed_tiles(p_), ir::ceil_div(p_.n, columns())};
    const Value total = counts[0] * counts[1], counter = counter_of_tile_list(p_);
    const Value leads = equal(team_.thread(), team_.threads());
    // The listed tile and its first column, which is negative past the last.
    const auto look_up = [&](Value index) {
      const Point at = tile_at(min(index, total - 1), counts, config_.order);
      const auto [first, end, group] = listed_tile(p_, at[0]);
      return ir::pack(std::array{first, end, group, select(index < total, at[1] * columns(), -1)});
    };
    Value next = look_up(b_.op(Opcode::BlockIdX)), parity = b_.integer(0);
    const auto take = [&] {
      const Value group = slice(next, 2), groups = p_["batches"];
      const GemmTile job{{slice(next, 0), slice(next, 3)},
                         {b_.integer(0), min(group, groups - 1)},
                         slice(next, 1),
                         equal(group, groups)};
      std::vector<Loader> sources = loaders(job);
      Value ticket = b_.integer(0);
      b_.branch(leads, {&ticket},
                [&] { ticket = b_.op(Opcode::AtomicAdd, {counter, b_.integer(1)}); });
      bool multiplies = false;
      pipe_->feed(select(job.blank, 0, ir::ceil_div(p_.k, kRaggedDepth)), std::move(sources), [&] {
        multiplies = true;
        compute(job, uniform(job.end - job.origin[0]), config_.tile[0]);
      });
      const auto post = [&] {
        const Value tile = look_up(ticket + b_.op(Opcode::GridDimX));
        b_.op(Opcode::MbarrierWait, {ir::advance(post_, kPostRead), parity ^ 1});
        b_.op(Opcode::Store, {post_, tile}, {0, kChunkBytes});
        b_.op(Opcode::MbarrierArrive, {ir::advance(post_, kPosted)});
        // Each tile takes one ticket, so the last can leave the counter ready for another product.
        write_if(equal(ticket, total - 1), counter, b_.integer(0));
      };
      if (!multiplies) b_.when(leads, post);
      b_.op(Opcode::MbarrierWait, {ir::advance(post_, kPosted), parity});
      next = b_.op(Opcode::Load, {post_}, {0, kChunkBytes}, next.type());
      b_.op(Opcode::MbarrierArrive, {ir::advance(post_, kPostRead)});
      parity = parity ^ 1;
      // Or ptxas would keep every descriptor in vector registers. A lone producer has no wave.
      if (multiplies || form_.gathers) next = ir::pinned(next, Opcode::Uniform);
    };
    b_.loop_while(
        Carried{&next, &parity} + pipe_->carried(), [&] { return slice(next, 3) >= 0; }, take);
  }

  std::vector<Loader> loaders(const GemmTile& job) const {
    const auto plain = [](const TensorView& view, Value row, int rows) -> Loader {
      return [=](Value step, const Team&, const Layout&) {
        return rows_of(view, row)(0, step, {rows, kRaggedDepth});
      };
    };
    const TensorView a = job.of(p_.a), b = matrix_at(p_.b, job.batch);
    const Value row = job.origin[1] * (form_.interleaved ? 2 : 1);
    const int rows = config_.tile[0];
    return {plain(b, row, kRaggedHalf),
            plain(b, form_.pieces_of_b() == 2 ? row + p_.n : row + kRaggedHalf, kRaggedHalf),
            form_.gathers
                ? gathered_rows(p_, a, job.origin[0], job.end)
                      .loader(Team(b_, kProducerThreads), plan_.pipeline.channels[2], 0, rows)
                : plain(a, job.origin[0], rows)};
  }

  // Each width has its own code, so only the widest few, which long groups get, are 16 apart.
  void compute(const GemmTile& job, Value rows, int width) {
    const int narrower = width - kRaggedGrain * (config_.tile[0] - width < 48 ? 1 : 2);
    if (narrower <= 0) return multiply(job, width);
    b_.branch(
        rows > narrower, pipe_->carried(), [&] { multiply(job, width); },
        [&] { compute(job, rows, narrower); });
  }

  void multiply(const GemmTile& job, int width) {
    const Mma mma(team_, {find_atom(team_.target(), form_.compute, 64, width, 16),
                          {2 * kRaggedHalf, width},
                          kRaggedDepth,
                          {2, 1}});
    Tile sums = mma.zeros();
    pipe_->loop(sums.carried(), [&](Value) {
      pipe_->begin_turn();
      const std::vector<Operand> tiles = pipe_->acquire(0);
      if (form_.gathers) b_.op(Opcode::FenceAsync);
      // The buffers of the two halves, end to end, are laid out as one.
      SharedTile weights = std::get<SharedTile>(tiles[0]);
      weights.layout.shape[0] *= 2;
      sums = mma(weights, tiles[2], sums);
      pipe_->end_turn();
      pipe_->release(0);
    });
    const Tile all = mma.result(sums).transposed();
    const auto finished = [&](const Tile& x, const Point& at) {
      return epilogue_.stored(job, epilogue_.activated(job, epilogue_.scaled(job, x, at), at), at);
    };
    // Two lanes hold each interleaved pair, and have no registers to exchange them all at once.
    const Tile x = form_.interleaved ? Tile() : finished(all, job.origin);
    write(job, width, [&](Coord at, Shape shape) {
      if (!form_.interleaved) return x.slice(at, shape);
      return finished(all.slice({at[0], 2 * at[1]}, {shape[0], 2 * shape[1]}), job.origin + at);
    });
  }

  // The buffers take turns, and wave i of a group starts and awaits the copies out of buffer i.
  void write(const GemmTile& job, int width, const std::function<Tile(Coord, Shape)>& piece) const {
    const int half = form_.interleaved ? kRaggedHalf / 2 : kRaggedHalf;
    const Value group = team_.group(kGroupThreads);
    const auto leads = [&](int buffer) {
      return equal(team_.thread() % kGroupThreads, buffer * team_.target().wave_size);
    };
    const auto await = [&](int buffer) {
      b_.when(leads(buffer), [&] { wait_for_stores(); });
      b_.op(Opcode::SyncNamed, {group + kFirstWriteBarrier}, {kGroupThreads});
    };
    const SharedLayout slot = SharedLayout::for_tma({kRaggedGrain, half}, 1, form_.c.dtype, half);
    const TensorView c = job.of(p_.c);
    const Value rows = job.end - job.origin[0];
    const auto window = [&](Value row, int column) {
      return c.window({job.origin[0] + row, job.origin[1] + column}, slot.shape);
    };
    const auto copy_by_threads = [&](Value start, Value row, int column) {
      const Layout layout({{8, 1, half / 16}, {kRaggedGrain, 0, 1}, {2, 1, half / 2}},
                          {{half / 16, 1, 1}});
      store(team_, window(row, column), load(team_, {start, 0, slot}, layout));
    };

    int buffer = 0;
    await(buffer);
    for (int column = 0; column < columns(); column += half) {
      for (int first = 0; first < width; first += plan_.slots_each * kRaggedGrain) {
        const int count = std::min(plan_.slots_each, (width - first) / kRaggedGrain);
        const auto offset = [&](int i) { return (buffer * plan_.slots_each + i) * kSlotBytes; };
        const auto row = [&](int i) { return first + i * kRaggedGrain; };
        for (int i = 0; i < count; ++i)
          store(team_, {slots_, offset(i), slot}, piece({row(i), column}, slot.shape));
        b_.op(Opcode::FenceAsync);
        await((buffer + 1) % plan_.buffers);
        b_.when(leads(buffer), [&] {
          for (int i = 0; i < count; ++i)
            b_.when(rows >= row(i + 1), [&] {
              Window to = window(b_.integer(row(i)), column);
              to.map_origin[0] = to.map_origin[0] + group * (half / 2);
              b_.op(Opcode::TmaStore,
                    {to.map, ir::pack(to.map_origin),
                     ir::advance(slots_, group * slot.panel_bytes() + offset(i))});
            });
        });
        // TMA knows where c ends, but not where the group does.
        const Value last = rows / kRaggedGrain * kRaggedGrain;
        b_.when((last < rows) & (last >= first) & (last < row(count)), [&] {
          copy_by_threads(
              ir::advance(slots_, (last - first) * (kSlotBytes / kRaggedGrain) + offset(0)), last,
              column);
        });
        buffer = (buffer + 1) % plan_.buffers;
      }
    }
  }

  Builder& b_;
  const GemmConfig& config_;
  const GemmForm& form_;
  const RaggedPlan& plan_;
  GemmParameters p_;
  Team team_{b_, 2 * kGroupThreads};
  std::unique_ptr<Pipeline> pipe_ = Pipeline::make(team_, plan_.pipeline);
  Value post_ = b_.allocate_lds(kPostBytes, kChunkBytes);
  Value slots_ = b_.allocate_lds(int64_t{plan_.buffers} * plan_.slots_each * kSlotBytes, 1024);
  GemmEpilogue epilogue_{team_, form_, p_};
};

ir::KernelDef build_ragged(const Settings& settings, const Target& target) {
  const auto spec = settings.as<GemmSpec>();
  const RaggedPlan plan(spec, target);
  Builder b("ragged_" + kernel_name(spec), &target);
  b.definition().block_size = plan.pipeline.block_size;
  RaggedKernel(b, spec, plan).build();
  return std::move(b).finish();
}

Work ragged_work(const GemmProblem& problem, const GemmConfig& config, int units) {
  const auto m = static_cast<double>(problem.m());
  const auto groups = static_cast<double>(problem.batches()[1]);
  const double used = groups * expected_tiles(m, groups, HUGE_VAL);
  const double tiles = groups * expected_tiles(m, groups, config.tile[0]);
  const double rows = (m + used * kRaggedGrain / 2) / tiles;
  const double columns = 2 * kRaggedHalf;
  const double workgroups = tiles * std::ceil(static_cast<double>(problem.n()) / columns);
  const double bytes = problem.a.size_in_bytes() + problem.c.size_in_bytes() +
                       problem.b.size_in_bytes() * used / groups;
  return {.bytes = bytes / share_of_memory_rate(workgroups / units) / kShallowStepRate,
          .workgroups = workgroups,
          .steps = static_cast<double>(ceil_div<int64_t>(problem.k, kRaggedDepth)),
          .step = {.products = rows * columns * kRaggedDepth,
                   .bytes = (config.tile[0] + columns) * kRaggedDepth * 2},
          .operands = problem.a.dtype,
          .efficiency = 1.07 * rows / (rows + 22),
          .stages = 1.0 * config.pipeline.stages,
          // Interleaved pairs meet by exchanges between lanes, and are stored two bytes at a time.
          .round_trips = 3 + (problem.interleaved ? rows / 5.5 : 0),
          .stored = rows * columns * (problem.gated ? 1 : 2)};
}

}  // namespace

const Family& gemm_ragged_family() {
  static const Family family{"gemm_ragged", build_ragged};
  return family;
}

std::vector<Candidate> ragged_candidates(const GemmProblem& problem, const Machine& machine) {
  if (!problem.group_sizes || problem.k == 0 || problem.a_columns ||
      needs_rescue(problem, machine.target))
    return {};
  GemmForm form = problem.form(problem.a.dtype);
  form.work = GemmWork::Groups;
  const bool halves_aligned = form.b.memory.inner == 1 || form.b.is_aligned();
  if (!ragged_obstacle(form, machine.target).empty() || !problem.c_fits_tma(form) ||
      !matrix_fits_tma(problem.a) || !matrix_fits_tma(problem.b) || !halves_aligned)
    return {};
  std::vector<Candidate> all;
  // A layer's first product needs registers for its activation, and for the rows that it gathers.
  const int tallest = problem.activation == Activation::None ? 192 : 176;
  for (const auto& [rows, stages] : {std::pair(tallest, 3), {128, 4}, {64, 5}}) {
    GemmChoice choice{.loop = ragged_config(rows, stages), .ragged = true};
    choice.loop.pipeline.alternate = rows > 64;
    // A whole group's tiles may be few enough to run at once in any order.
    const int64_t down = ceil_div<int64_t>(problem.m(), problem.batches()[1] * rows);
    if (down * ceil_div<int64_t>(problem.n(), 2 * kRaggedHalf) <= machine.compute_units / 4)
      choice.loop.order.band = 1;
    all.push_back(
        {Settings::of(choice, 4), {ragged_work(problem, choice.loop, machine.compute_units)}});
  }
  return all;
}

void add_gemm_ragged(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                     const GemmForm& form, const NamedArguments& arguments) {
  GemmSpec spec{"", choice.loop, form};
  // TMA assumes no more than the order of the axes, so one kernel serves all strides.
  spec.form.b.memory = {form.b.memory.inner};
  if (!form.gathers) spec.form.a.memory = {form.a.memory.inner};
  const RaggedPlan plan(spec, planner.machine.target);
  if (problem.k == 0 || !problem.c_fits_tma(form))
    fail("TMA cannot address these matrices. Use another configuration.");
  const int64_t most = gemm_workgroups(problem, spec.config);
  if (most > INT32_MAX / 2) fail("the result has too many tiles for one launch.");
  LaunchPlan launch{{static_cast<uint32_t>(most)},
                    {static_cast<uint32_t>(plan.pipeline.block_size)}};
  launch.arguments = plan.signature(spec).pack(arguments);
  planner.add({&gemm_ragged_family(), Settings::of(spec), std::move(launch), true});
}

}  // namespace rocke
