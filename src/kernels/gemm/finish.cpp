// The kernel that adds up partial sums and applies the epilogue. It runs after the one that left
// them and adds in the order of k, so no workgroup waits for another and every run gives the same
// bits.
//
// A workgroup takes one piece of one tile, and each of its threads four neighbouring columns:
//
//   slot r      slot r + 1      ...        the tile in c
//   +------+    +------+                   +------+
//   |piece |  + |piece |  +  ...   ---->   |piece |      through the GEMM's epilogue
//   |      |    |      |                   |      |
//   +------+    +------+                   +------+
//
// It finds the runs that met its tile, loads their slots several at a time, and adds them in order.
#include <numeric>

#include "kernels/gemm/sections.h"
#include "support/error.h"
#include "tile/interleave.h"

namespace rocke {

using namespace tile;

namespace {

constexpr int kRun = 4;

void check(const GemmSpec& spec) {
  const GemmForm& form = spec.form;
  if (form.multiplies() || spec.arguments != GemmArguments::Strided ||
      form.compute != form.sum_type() || spec.config.store == StorePath::Tma)
    fail("gemm_finish needs work=finish, dtype=f32 or i32, strided arguments and no TMA.");
  check_ranges(spec.config);
  if (const int grain = (form.paired_slots ? 32 : kRun) * form.halves();
      spec.config.tile[1] % grain != 0)
    fail("the tile must be a multiple of {} wide.", grain);
  check_epilogue(form);
}

// The piece of a tile of c that one workgroup takes, and its threads.
Layout finish_layout(const GemmSpec& spec) {
  constexpr int kMostElements = 256 * kRun;
  const int columns = std::gcd(spec.config.tile[1] / spec.form.halves(), 128);
  const int rows = std::gcd(spec.config.tile[0], kMostElements / columns);
  return Layout::spread({rows, columns}, 1, kRun, rows * columns / kRun);
}

ir::KernelDef build_finish(const Settings& settings, const Target& target) {
  const auto spec = settings.as<GemmSpec>();
  check(spec);
  const GemmConfig& config = spec.config;
  const GemmForm& form = spec.form;
  const Layout layout = finish_layout(spec);
  const Shape piece = layout.shape();
  const Shape size = {config.tile[0], config.tile[1] / form.halves()};
  Builder b(kernel_name(spec), &target);
  b.definition().block_size = layout.thread_count();
  const GemmParameters p(gemm_signature(spec).declare(b), form);
  const Team team(b, layout.thread_count());

  const int across = size[1] / piece[1];
  const int pieces = size[0] / piece[0] * across;
  const Value index = b.op(Opcode::BlockIdX) / pieces;
  const Value own = b.op(Opcode::BlockIdX) % pieces;
  const Point inside = {own / across * piece[0], own % across * piece[1]};
  const Point extents = padded_extents(p, size);
  const Point counts = {ir::ceil_div(extents[0], size[0]), ir::ceil_div(extents[1], size[1])};
  const auto [batch, within] = locate_tile(p, p["whole"] + index, counts[0] * counts[1]);
  const Point place = tile_at(within, counts, config.order);
  const GemmTile job = tile_in_section(p, size, {place[0] * size[0], place[1] * size[1]}, batch);
  const Point at = {job.origin[0] + inside[0], job.origin[1] + inside[1]};

  b.when((at[0] < p.m) & (at[1] < p.n), [&] {
    std::vector<Tile> sums(form.halves(), Tile::filled(layout, b.zero(form.compute), kRun));
    Carried carried;
    for (Tile& half : sums) carried = carried + half.carried();
    const std::array<Value, 2> runs = p.runs_in(index);
    const Value end = runs[1];
    b.loop(runs[0], end, b.integer(form.slots_at_once), carried, [&](Value run) {
      std::vector<Tile> loaded;
      for (int i = 0; i < form.slots_at_once; ++i) {
        const TensorView slot =
            p.slot(run + index + i, select(run + i < end, p.m - job.origin[0], 0), config);
        for (int half = 0; half < form.halves(); ++half)
          loaded.push_back(
              load(team, slot.window(inside + Coord{0, half * size[1]}, piece), layout));
      }
      for (size_t i = 0; i < loaded.size(); ++i)
        sums[i % sums.size()] = map(sums[i % sums.size()], loaded[i], std::plus());
    });
    for (Tile& half : sums)
      if (form.paired_slots) half = {interleaved(layout, 1, 4, 16, 32), half.chunks()};
    const GemmEpilogue epilogue(team, form, p);
    const Tile whole = joined(sums, {piece[0], piece[1] * form.halves()});
    const Tile x = epilogue.activated(job, epilogue.scaled(job, whole, at), at);
    store(team, job.of(p.c).window(at, piece), epilogue.stored(job, x, at));
  });
  return std::move(b).finish();
}

}  // namespace

const Family& gemm_finish_family() {
  static const Family family{"gemm_finish", build_finish};
  return family;
}

void add_gemm_finish(Planner& planner, GemmForm form, const GemmConfig& product, int64_t tiles,
                     const NamedArguments& arguments) {
  form.compute = form.sum_type();
  form.a = form.b = {form.compute};
  for (int kind = 0; kind < kBlockKinds; ++kind)
    if (form.in_loop(kind)) form.blocks[kind].reset();
  form.fast_sums = false;
  form.stacked = 1;
  form.work = GemmWork::Finish;
  const GemmSpec spec{"", {.tile = product.tile, .order = {product.order.band}}, form};
  const int threads = finish_layout(spec).thread_count();
  const int64_t all = tiles * product.tile[0] * product.tile[1] / form.halves() / kRun;
  if (all > UINT32_MAX) fail("the result is too large to split K as well. Use split_k=1.");
  LaunchPlan launch{{static_cast<uint32_t>(all / threads)}, {static_cast<uint32_t>(threads)}};
  launch.arguments = gemm_signature(spec).pack(arguments);
  planner.add({.family = &gemm_finish_family(),
               .spec = Settings::of(spec),
               .launch = std::move(launch),
               .auxiliary = true});
}

}  // namespace rocke
