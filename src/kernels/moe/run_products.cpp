// A batch of products on the main loop of gemm/main_loop.h. Each sums over its own run of rows, so
// both operands are read down their columns, and only the device knows how many steps a tile has.
//
//                  a          b
//              +-------+  +-------+
//              |   :   |  |   :   |
//      first   +--+----+  +----+--+          out[group]
//              |##|    |  |    |##|  step 0   +----+--+
//              |##|    |  |    |##|  step 1   |    |##|
//      end     +--+----+  +----+--+           +----+--+
//              |   :   |  |   :   |           |    |  |
//
// The rows around a run may hold anything, so no copy may read them. Threads test each row. TMA
// cannot, so its map has one more axis, which says at which row the run starts. The steps then end
// with the run, and the first begins at a negative row, where TMA reads zeros.
//
// One workgroup makes a tile's whole sum, so its order is fixed.
#include "kernels/moe/run_products.h"

#include <algorithm>

#include "kernels/common/alignment.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "kernels/gemm/groups.h"
#include "kernels/gemm/parameters.h"
#include "kernels/gemm/trial.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

bool copies_by_tma(const GemmConfig& config) { return config.pipeline.engine == CopyEngine::Tma; }

GemmPlan plan_run_products(const GemmSpec& spec, const Target& target) {
  const GemmForm& form = spec.form;
  GemmForm plain{{form.a, form.b, form.c, form.compute}};
  plain.waves_store = form.waves_store;
  plain.alpha = form.alpha;
  plain.batched = true;
  if (form != plain || form.a.memory.inner != 0 || form.b.memory.inner != 0 ||
      form.a.dtype != form.compute || form.b.dtype != form.compute)
    fail("the products of runs are a plain batch, whose operands are read down their columns.");
  require_float("the result", form.c.dtype);
  // The other schedules copy past the last step, and the map does not end where a run does.
  if (copies_by_tma(spec.config) && spec.config.pipeline.schedule != Schedule::Specialized)
    fail("the products of runs take TMA only with schedule=specialized.");
  return plan_gemm(spec, target);
}

Signature run_products_signature(const GemmPlan& plan) {
  return gemm_signature(plan.spec, &plan.loop).tensor("tile_list", DType::I32);
}

class RunProductsKernel {
 public:
  RunProductsKernel(Builder& b, const GemmPlan& plan)
      : b_(b),
        config_(plan.spec.config),
        p_(run_products_signature(plan).declare(b, /*waits=*/false), plan.spec.form),
        loop_(b, plan.loop) {}

  void build() {
    wait_for_earlier_kernels(b_);
    loop_.run([&] {
      const Point counts = loop_.counts(p_.m, p_.n);
      const Value each = counts[0] * counts[1], total = each * p_["batches"];
      if (!config_.persistent)
        return loop_.for_each(total, [&](Value index) {
          const auto [place, within] = divide(index, each);
          compute(listed_tile(p_, place), loop_.origin_of(within, counts));
        });

      // The tiles get shorter, so every other round is dealt backwards.
      const Value workers = b_.op(Opcode::GridDimX) / config_.pipeline.cluster;
      const Value worker = b_.op(Opcode::BlockIdX) / config_.pipeline.cluster;
      ListedTile run;
      Value within;
      const auto look_up = [&](Value round) {
        const Value start = round * workers;
        const Value backwards = equal(round & 1, 1) & (start + workers <= total);
        const Value index = start + select(backwards, workers - 1 - worker, worker);
        const Point at = divide(min(index, total - 1), each);
        run = listed_tile(p_, at[0]);
        within = at[1];
      };
      look_up(b_.integer(0));
      b_.loop(b_.integer(0), (total - worker + workers - 1) / workers, b_.integer(1),
              Carried{&run.first, &run.end, &run.group, &within} + loop_.carried(),
              [&](Value round) {
                const ListedTile own = run;
                const Point origin = loop_.origin_of(within, counts);
                look_up(round + 1);
                compute(own, origin);
              });
    });
  }

 private:
  void compute(const ListedTile& run, const Point& origin) {
    const Value zero = b_.integer(0), size = run.end - run.first;
    Value steps = ir::ceil_div(size, config_.tile[2]);
    // With a step of zeros for an empty run, LLVM need not clear the sums a second time.
    if (copies_by_tma(config_)) steps = max(steps, 1);
    const auto source = [&](const TensorView& all, Value column) -> TileSource {
      TensorView own = matrix_at(all, {zero, run.first});
      own.extents[1] = size;
      if (!copies_by_tma(config_)) return rows_of(own, column);
      return [=, from_start = rows_of(own, column)](int row, Value step, Shape shape) {
        Window window = from_start(row, step, shape);
        window.map_origin[1] = size - (steps - step) * shape[1];
        return window;
      };
    };
    const TensorView c = matrix_at(p_.c, {zero, run.group});
    const auto finish = [&](const Tile& sums, Coord) {
      const Value alpha = p_["alpha"];
      const auto scaled = [&](Value x) { return x * splat(alpha, x.type().count); };
      return convert(alpha ? map(sums, scaled) : sums, c.dtype());
    };
    loop_.compute({steps, source(p_.a, origin[0]), source(p_.b, origin[1])},
                  [&](int row, const Tile& sums) {
                    loop_.write([&](const Point& at, Shape shape) { return c.window(at, shape); },
                                origin + Coord{row, 0}, sums, finish);
                  });
  }

  Builder& b_;
  const GemmConfig& config_;
  GemmParameters p_;
  MainLoop loop_;
};

ir::KernelDef build_run_products(const Settings& settings, const Target& target) {
  const GemmPlan plan = plan_run_products(settings.as<GemmSpec>(), target);
  Builder b("run_" + kernel_name(plan.spec), &target);
  RunProductsKernel(b, plan).build();
  return std::move(b).finish();
}

// As a GEMM whose result is contiguous along its rows, and whose operands have a matrix that starts
// at each row. An operand whose rows are not contiguous is copied.
GemmProblem as_batch(Planner& planner, const RunProducts& products) {
  const auto operand = [&](TensorArg x) {
    if (x.stride(1) != 1 || x.stride(0) < x.size(1)) x = densified(planner, x);
    x = with_pitch(x, 0, 1);
    const int64_t rows = x.size(0), pitch = x.stride(0);
    return TensorArg{x.address, x.dtype, {x.size(1), rows, 1, rows}, {1, pitch, 0, pitch}};
  };
  GemmProblem problem{operand(products.a), operand(products.b),
                      with_axis(permuted(products.out, {1, 2, 0}), kOuterBatch),
                      products.a.size(0)};
  problem.alpha = products.alpha;
  if (problem.m() > 1 && problem.n() > 1 && matrix_form(problem.c).inner == 0)
    problem = problem.swapped();
  normalize_strides(problem.c);
  if (std::max({problem.m(), problem.n(), problem.k}) > kMaxExtent)
    fail("no axis may be longer than {}.", kMaxExtent);
  return problem;
}

bool runs_fit_tma(const GemmProblem& problem) {
  return fits_tma(problem.a, 0) && fits_tma(problem.b, 0) && is_half(problem.a.dtype);
}

}  // namespace

const Family& moe_run_products_family() {
  static const Family family{"moe_run_products", build_run_products};
  return family;
}

std::vector<Candidate> run_products_candidates(const RunProducts& products,
                                               const Machine& machine) {
  if (products.a.size(0) == 0 || products.out.elements() == 0) return {{}};
  Planner scratch(machine, 0);
  GemmProblem average = as_batch(scratch, products);
  const bool tma = runs_fit_tma(average);
  const int64_t groups = products.out.size(0);
  average.k = ceil_div(average.k, groups) + 1;
  for (TensorArg* operand : {&average.a, &average.b})
    operand->shape = {operand->size(0), average.k, 1, groups};
  // It copies nothing, whatever the tile.
  const PreparedGemm prepared(average, {}, machine.target);
  std::vector<Candidate> all;
  const auto rows = gemm_rows(prepared.kind, machine.target);
  for (const GemmRow& row : *rows) {
    const GemmConfig& config = row.config;
    // TMA moves 128 bytes of a row at a time.
    const bool whole_panels = config.tile[0] % 64 == 0 && config.tile[1] % 64 == 0;
    if (copies_by_tma(config) ? !tma || !whole_panels : row.fitted) continue;
    const GemmTrial trial(prepared, row, machine);
    if (!trial.obstacle({config}).empty()) continue;
    all.push_back({Settings::of(config, 4)});
    trial.find_work({config}, all.back().work);
    Work& work = all.back().work.back();
    // As measured where both operands are read down their columns.
    if (config.atom[0] == 64)
      work.efficiency *= config.tile[0] != 128 ? 0.8 : config.tile[1] < 192 ? 0.95 : 1;
    // Routing is uneven, so even a single round lasts as long as a run of twice the average.
    if (groups > 1) work.workgroups = std::max(work.workgroups, 2.0 * machine.compute_units);
  }
  return all;
}

void add_run_products(Planner& planner, const GroupRuns& runs, const RunProducts& products,
                      const Settings& config) {
  if (products.out.elements() == 0) return;
  if (products.a.size(0) == 0) return add_clear(planner, products.out);
  const Machine& machine = planner.machine;
  const Settings chosen =
      config.empty() ? ranked(run_products_candidates(products, machine), machine)[0].config
                     : config;
  const GemmProblem problem = as_batch(planner, products);
  GemmSpec spec{"", chosen.as<GemmConfig>(), problem.form(problem.a.dtype)};
  check_ranges(spec.config);
  GemmForm& form = spec.form;
  form.batched = true;
  form.a.memory = form_of(problem.a, 1, 0);
  form.b.memory = form_of(problem.b, 1, 0);
  if (copies_by_tma(spec.config)) {
    if (!runs_fit_tma(problem)) fail("TMA cannot address these rows. Use another configuration.");
    form.a.memory = form.b.memory = {0};
  }
  if (spec.config.store == StorePath::Tma && !problem.c_fits_tma(form))
    spec.config.store = StorePath::Direct;
  form.waves_store = spec.config.store == StorePath::Tma;
  const int64_t workgroups = gemm_workgroups(problem, spec.config);
  if (workgroups > INT32_MAX / 2) fail("the result has too many tiles for one launch.");
  // HIP cannot launch 2^32 threads along an axis.
  spec.config.persistent |= workgroups >= (int64_t{1} << 32) / kMaxBlockSize;
  const GemmPlan plan = plan_run_products(spec, machine.target);
  LaunchPlan launch = plan.loop.launch(workgroups);
  launch.arguments = run_products_signature(plan).pack({{"M", problem.m()},
                                                        {"N", problem.n()},
                                                        {"K", problem.k},
                                                        {"batches", runs.groups},
                                                        {"inner_batches", runs.groups},
                                                        {"alpha", problem.alpha},
                                                        {"A", problem.a},
                                                        {"B", problem.b},
                                                        {"C", problem.c},
                                                        {"tile_list", runs.list}});
  planner.add(
      {&moe_run_products_family(), Settings::of(spec), std::move(launch), spec.config.persistent});
}

}  // namespace rocke
