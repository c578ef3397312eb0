#include "kernels/moe/runs.h"

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/gemm/groups.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke {

using namespace tile;

struct RunSumsSpec {
  DType dtype = DType::BF16;
  MemoryForm form;
};

std::vector<Setting> settings_of(RunSumsSpec& spec) {
  return {{"dtype", spec.dtype}, {"form", spec.form}};
}

namespace {

constexpr int kRunSumThreads = 256;
constexpr Shape kRunSumTile = {128, 64};

Signature run_list_signature() {
  return Signature()
      .tensor("sizes", DType::I32, 1)
      .tensor("list", DType::I32)
      .integers({"groups", "rows"});
}

// A wave takes one group. It adds up the sizes before that, and counts the groups that are longer.
ir::KernelDef build_run_list(const Settings& settings, const Target& target) {
  if (!settings.empty()) fail("the list of runs has no settings.");
  Builder b("moe_run_list", &target);
  const int lanes = b.definition().block_size = target.wave_size;
  const Parameters p = run_list_signature().declare(b);
  const Value lane = b.op(Opcode::ThreadIdX), rows = p["rows"];
  const Value group = min(linear_workgroup(b), p["groups"] - 1);
  const auto size_of = [&](Value each) {
    return min(max(p.tensor("sizes").load({each}), 0), rows);
  };
  // No sum is of use past `rows`, and none overflows.
  const auto add = [&](Value x, Value y) { return b.op(Opcode::Umin, {x + y, rows}); };
  const Value own = size_of(group);
  Value first = b.integer(0), place = first;
  b.loop(lane, p["groups"], b.integer(lanes), {&first, &place}, [&](Value other) {
    const Value size = size_of(other), earlier = other < group;
    first = add(first, select(earlier, size, 0));
    place = place + convert((size > own) | (equal(size, own) & earlier), DType::I32);
  });
  first = reduce_lanes(first, lanes, add);
  place = reduce_lanes(place, lanes, std::plus());
  b.when(equal(lane, 0) & equal(group, linear_workgroup(b)),
         [&] { list_tile(p["list"], place, {first, add(first, own), group}); });
  return std::move(b).finish();
}

Signature run_sums_signature(const RunSumsSpec& spec) {
  return Signature()
      .tensor("x", spec.dtype, 2, spec.form, {1})
      .tensor("out", DType::F32, 2)
      .tensor("tile_list", DType::I32)
      .integers({"workgroups"});
}

// A workgroup takes 64 columns of one run. Each thread adds up its part of every tile on the way
// down, and then the threads of a column add their sums.
ir::KernelDef build_run_sums(const Settings& settings, const Target& target) {
  const auto spec = settings.as<RunSumsSpec>();
  require_float("dtype", spec.dtype);
  check_form("x", spec.form, spec.dtype);
  if (spec.form.inner != 1) fail("the sums of runs read x along its rows.");
  Builder b(format("moe_run_sums_{}", name(spec.dtype)), &target);
  b.definition().block_size = kRunSumThreads;
  const Team team(b, kRunSumThreads);
  const Parameters p = run_sums_signature(spec).declare(b);
  b.when(linear_workgroup(b) < p["workgroups"], [&] {
    TensorView x = p.tensor("x");
    const auto [place, block] =
        divide(linear_workgroup(b), ir::ceil_div(x.extents[1], kRunSumTile[1]));
    const ListedTile run = listed_tile(p, place);
    const Value column = block * kRunSumTile[1];
    x.extents[0] = run.end;
    const Layout layout = Layout::spread(kRunSumTile, 1, 8, kRunSumThreads);
    Tile sums = Tile::filled(layout.collapsed(0), b.real(0), 1);
    b.loop(run.first, run.end, b.integer(kRunSumTile[0]), sums.carried(), [&](Value row) {
      const Tile terms = load(team, x.window({row, column}, kRunSumTile), layout);
      sums = map(sums, reduce_slots(convert(terms, DType::F32), 0, std::plus()), std::plus());
    });
    sums = reduce_threads(team, sums, layout, 0, std::plus());
    const Point own = team.origin(layout);
    for (int slot = 0; slot < sums.layout().slot_count(); ++slot) {
      const Value at = column + own[1] + tile::place(sums.layout().slots(), slot)[1];
      write_if(equal(own[0], 0) & (at < x.extents[1]), p.tensor("out").pointer({run.group, at}),
               sums.slots(slot, 1));
    }
  });
  return std::move(b).finish();
}

}  // namespace

const Family& moe_run_list_family() {
  static const Family family{"moe_run_list", build_run_list};
  return family;
}

GroupRuns add_run_list(Planner& planner, const TensorArg& sizes, int64_t rows) {
  const int64_t groups = sizes.size(0);
  const TensorArg list = planner.workspace(DType::I32, {groups + 1, 4});
  const NamedArguments arguments = {
      {"sizes", sizes}, {"list", list}, {"groups", groups}, {"rows", rows}};
  planner.add({.family = &moe_run_list_family(),
               .launch = {.grid = linear_grid(groups),
                          .block = {static_cast<uint32_t>(planner.machine.target.wave_size)},
                          .arguments = run_list_signature().pack(arguments)},
               .auxiliary = true});
  return {list, groups};
}

const Family& moe_run_sums_family() {
  static const Family family{"moe_run_sums", build_run_sums};
  return family;
}

void add_run_sums(Planner& planner, const GroupRuns& runs, const TensorArg& x,
                  const TensorArg& out) {
  if (out.elements() == 0) return;
  const TensorArg rows = with_pitch(x, 0, 1);
  const RunSumsSpec spec{x.dtype, form_of(rows, 0, 1)};
  const int64_t workgroups = runs.groups * ceil_div<int64_t>(x.size(1), kRunSumTile[1]);
  const NamedArguments arguments = {
      {"x", rows}, {"out", out}, {"tile_list", runs.list}, {"workgroups", workgroups}};
  planner.add({.family = &moe_run_sums_family(),
               .spec = Settings::of(spec),
               .launch = {.grid = linear_grid(workgroups),
                          .block = {kRunSumThreads},
                          .arguments = run_sums_signature(spec).pack(arguments)},
               .auxiliary = true});
}

}  // namespace rocke
