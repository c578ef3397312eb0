// A workgroup takes a tile of at most 16x16 and all of K, so nothing passes between workgroups. Its
// waves take slices of K, straight from memory to registers. A tile that is smaller than the atom
// gives the atom's other rows and columns to further slices, whose products are on its diagonal:
//
//                b, slice 0   b, slice 1
//   a, slice 0 |    sums    |            |
//   a, slice 1 |            |    sums    |
//
// The sums meet in LDS, where they are added in a fixed order.
#include "kernels/gemm/sliced.h"

#include <algorithm>
#include <cmath>

#include "kernels/gemm/epilogue.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/mma.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kSide = 16;          // of the atom
constexpr int kLanesAlongK = 4;    // that share a row of it
constexpr int kMostLoads = 8;      // of a lane, from each operand in a step
constexpr int kMostTiles = 65535;  // along the grid's second axis. The third counts such runs.

struct Slicing {
  Slicing(const GemmConfig& config, DType dtype)
      : side(std::max(config.tile[0], config.tile[1])),
        slices(std::max(kSide / side, 1)),
        waves(config.waves[1]),
        run(kChunkBytes / bytes(dtype)),
        depth(waves * slices * kLanesAlongK * run),
        loads(config.tile[2] / (kLanesAlongK * run)) {}

  int side, slices, waves;
  int run, depth;  // the k of one load by a lane, and by the workgroup
  int loads;

  Layout operand(int rows) const {
    return {{{rows, 0, 1},
             {side / rows, 0, 0},
             {slices, 1, kLanesAlongK * run},
             {kLanesAlongK, 1, run},
             {waves, 1, loads * depth / waves}},
            {{run, 1, 1}, {loads, 1, depth / waves}}};
  }
};

// The deepest of which a lane's load is a whole number.
const Atom* atom_for(DType dtype, const Target& target) {
  const Atom* best = nullptr;
  for (const Atom* each : atoms_of(target))
    if (each->input == dtype && each->m == kSide && each->n == kSide && !each->scaled &&
        each->k * bytes(dtype) <= kLanesAlongK * kChunkBytes && (!best || each->k > best->k))
      best = each;
  return best;
}

std::string_view obstacle(const GemmForm& form, const Target& target) {
  if (!target.has(Feature::Mfma) || !atom_for(form.compute, target))
    return "it needs MFMA for the type of the product";
  for (const GemmMatrix& matrix : {form.a, form.b})
    if (matrix.dtype != form.compute || matrix.packed || matrix.memory.inner != 1 ||
        !matrix.is_aligned())
      return "it needs a and b of one type, and a K that fills whole pieces of 16 bytes";
  if (form.work != GemmWork::Tiles || form.gated || form.lifted ||
      std::ranges::any_of(std::array{kScaleA, kScaleB, kZeroB},
                          [&](int kind) { return form.in_loop(kind); }))
    return "it takes no groups, gate, or scales that change along K";
  if (form.rescues()) return "it cannot compute again the sums that leave the range (rescue=no)";
  return "";
}

void check(const GemmSpec& spec, const Target& target) {
  const GemmConfig& config = spec.config;
  check_ranges(config);
  check_epilogue(spec.form);
  if (const std::string_view why = obstacle(spec.form, target); !why.empty())
    fail("sliced cannot run this product: {}.", why);
  if (config != GemmConfig{config.tile, config.waves, config.atom} ||
      spec.arguments != GemmArguments::Strided)
    fail("sliced takes no settings but tile, waves and atom.");
  if (const int k = atom_for(spec.form.compute, target)->k;
      config.atom != std::array{kSide, kSide, k})
    fail("sliced needs atom={}x{}x{} here.", kSide, kSide, k);
  const Slicing s(config, spec.form.compute);
  if (s.side > kSide || !is_power_of_two(config.tile[0]) || !is_power_of_two(config.tile[1]))
    fail("the first two sides of a sliced tile are powers of two up to {}.", kSide);
  if (config.waves[0] != 1 || s.waves % 4 != 0 || s.waves > 16)
    fail("sliced needs waves=1x4, 1x8, 1x12 or 1x16.");
  if (const int each = kLanesAlongK * s.run; config.tile[2] % each != 0 || s.loads > kMostLoads)
    fail("the depth of a slice must be {} times a number up to {}.", each, kMostLoads);
}

// Of each wave: its product of 16x16, side by side.
Tile multiply(const Team& team, const GemmSpec& spec, const GemmParameters& p,
              const GemmTile& job) {
  Builder& b = team.builder();
  const Slicing s(spec.config, spec.form.compute);
  const Mma mma(team, {*atom_for(spec.form.compute, team.target()),
                       {kSide, kSide * s.waves},
                       spec.config.tile[2],
                       {1, s.waves}});
  Tile sums = mma.zeros();
  b.loop(b.integer(0), p.k, b.integer(s.depth * s.loads), sums.carried(), [&](Value k) {
    const auto read = [&](const TensorView& from, int axis, const std::optional<Layout>& as) {
      const Layout layout = s.operand(spec.config.tile[axis]);
      const Window window = job.of(from).window({job.origin[axis], k}, layout.shape());
      return Tile(as.value(), load(team, window, layout).chunks());
    };
    const std::array operands = {read(p.a, 0, mma.a()), read(p.b, 1, mma.b())};
    team.fence_schedule();
    sums = mma(operands[0], operands[1], sums);
  });
  return sums;
}

ir::KernelDef build_sliced(const Settings& settings, const Target& target) {
  const auto spec = settings.as<GemmSpec>();
  check(spec, target);
  const GemmForm& form = spec.form;
  const Shape shape = {spec.config.tile[0], spec.config.tile[1]};
  const Slicing s(spec.config, form.compute);
  Builder b("sliced_" + kernel_name(spec), &target);
  b.definition().block_size = s.waves * target.wave_size;
  const GemmParameters p(gemm_signature(spec).declare(b), form);
  const Team team(b, s.waves * target.wave_size);

  const Value per_matrix = ir::ceil_div(p.m, shape[0]);
  const Value count = p["batches"] ? per_matrix * p["batches"] : per_matrix;
  const Value index = b.op(Opcode::BlockIdZ) * kMostTiles + b.op(Opcode::BlockIdY);
  const auto [batch, down] = locate_tile(p, min(index, count - 1), per_matrix);
  const GemmTile job{{down * shape[0], b.op(Opcode::BlockIdX) * shape[1]}, batch, p.m};
  const Tile products = multiply(team, spec, p, job);
  const auto layout = SharedLayout::plain(products.shape(), 1, products.dtype(), 4);
  const SharedTile shared{b.allocate_lds(layout.size_bytes(), kChunkBytes), 0, layout};
  store(team, shared, products);
  team.sync();

  // A lane adds one slice of one element from all waves, and then the sums of its neighbours.
  const int used = s.slices * shape[0] * shape[1];
  const Team few(b, std::max(used, target.wave_size));
  b.when((few.wave() < few.threads() / target.wave_size) & (index < count), [&] {
    const Layout result(
        {{s.slices, 0, 0}, {shape[1], 1, 1}, {shape[0], 0, 1}, {few.threads() / used, 0, 0}}, {});
    const Point own = few.origin(result);
    const Value corner = few.thread() % s.slices * s.side;
    const Value first = shared.address({corner + own[0], corner + own[1]});
    const auto of_wave = [&](int wave) {
      return b.op(Opcode::Load, {first}, {int64_t{4} * kSide * wave, 4}, products.dtype());
    };
    Value sum = of_wave(0);
    for (int wave = 1; wave < s.waves; ++wave) sum = sum + of_wave(wave);
    for (int bit = 1; bit < s.slices; bit *= 2) sum = sum + exchange(sum, bit);

    const GemmEpilogue epilogue(few, form, p);
    const Point& at = job.origin;
    const Tile x = epilogue.activated(job, epilogue.scaled(job, {result, {sum}}, at), at);
    store(few, job.of(p.c).window(at, shape), epilogue.stored(job, x, at));
  });
  return std::move(b).finish();
}

// The tiles across a matrix, and down all the matrices.
std::array<int64_t, 2> grid_of(const GemmProblem& problem, const GemmConfig& config) {
  const int64_t across = ceil_div<int64_t>(problem.n(), config.tile[1]);
  return {across, gemm_workgroups(problem, config) / std::max<int64_t>(across, 1)};
}

// One step where K is short. Otherwise a step is twice what a compute unit can have in flight.
GemmConfig config_for(const GemmProblem& problem, const Machine& machine, DType dtype, Shape tile) {
  GemmConfig config{
      {tile[0], tile[1], 0}, {1, 8}, {kSide, kSide, atom_for(dtype, machine.target)->k}};
  const bool alone = gemm_workgroups(problem, config) <= machine.compute_units;
  if (!alone || problem.k <= Slicing(config, dtype).depth) config.waves[1] = 4;
  const Slicing s(config, dtype);
  const int64_t needed = std::max<int64_t>(ceil_div<int64_t>(problem.k, s.depth), 1);
  config.tile[2] = kLanesAlongK * s.run * static_cast<int>(needed <= 6 ? needed : alone ? 4 : 2);
  return config;
}

Work work_of(const GemmProblem& problem, const GemmConfig& config, DType dtype) {
  const Slicing s(config, dtype);
  const auto rows = static_cast<double>(std::min<int64_t>(problem.m(), config.tile[0]) +
                                        std::min<int64_t>(problem.n(), config.tile[1]));
  const double steps = static_cast<double>(problem.k) / s.depth;
  return {
      .bytes = problem.a.size_in_bytes() + problem.b.size_in_bytes() + problem.c.size_in_bytes(),
      .workgroups = static_cast<double>(gemm_workgroups(problem, config)),
      .occupancy = 32.0 / s.waves,
      .steps = steps,
      .step = {.products = 1.0 * kSide * s.side * s.depth,
               .bytes = std::max(rows, 1.0 * s.side) * s.depth * bytes(dtype)},
      .operands = dtype,
      .stages = 16,
      .round_trips = 0.5};
}

}  // namespace

const Family& gemm_sliced_family() {
  static const Family family{"gemm_sliced", build_sliced};
  return family;
}

std::vector<Candidate> sliced_candidates(const GemmProblem& problem, const Machine& machine) {
  const DType dtype = compute_type(problem, machine.target);
  if (problem.group_sizes || needs_rescue(problem, machine.target) ||
      !obstacle(problem.form(dtype), machine.target).empty())
    return {};
  std::vector<Candidate> all;
  for (int rows = kSide; rows > 0; rows /= 2) {
    for (int columns = kSide; columns > 0; columns /= 2) {
      if (rows >= 2 * problem.m() || columns >= 2 * problem.n()) continue;
      const GemmChoice choice{.loop = config_for(problem, machine, dtype, {rows, columns}),
                              .sliced = true};
      if (gemm_workgroups(problem, choice.loop) <= int64_t{4} * machine.compute_units)
        all.push_back({Settings::of(choice, 3), {work_of(problem, choice.loop, dtype)}});
    }
  }
  return all;
}

void add_gemm_sliced(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                     const GemmForm& form, const NamedArguments& arguments) {
  if (choice.split_k > 1 || choice.split_last > 1 || choice.stream_k || choice.one_launch)
    fail("sliced divides K among waves, and takes no other way to split it.");
  const GemmSpec spec{"", choice.loop, form};
  const Target& target = planner.machine.target;
  check(spec, target);
  const auto [across, down] = grid_of(problem, spec.config);
  const int threads = spec.config.waves[1] * target.wave_size;
  if (down > INT32_MAX - kMostTiles || across > UINT32_MAX / threads)
    fail("the result has too many tiles of {}x{} for one launch.", spec.config.tile[0],
         spec.config.tile[1]);
  LaunchPlan launch{
      {static_cast<uint32_t>(across), static_cast<uint32_t>(std::min<int64_t>(down, kMostTiles)),
       static_cast<uint32_t>(ceil_div<int64_t>(down, kMostTiles))},
      {static_cast<uint32_t>(threads)}};
  launch.arguments = gemm_signature(spec).pack(arguments);
  planner.add({&gemm_sliced_family(), Settings::of(spec), std::move(launch)});
}

}  // namespace rocke
