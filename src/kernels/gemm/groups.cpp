#include "kernels/gemm/groups.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/common/access.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"
#include "tile/scan.h"

namespace rocke {

using namespace tile;

struct TileListSpec {
  int threads = 256;
};

std::vector<Setting> settings_of(TileListSpec& spec) { return {{"threads", spec.threads}}; }

namespace {

// The first entry holds the count and the counter.
constexpr int kEntryWords = 4;
// A workgroup reads the sizes of so many in about the time of a launch.
constexpr int64_t kMostGroupsUnlisted = 16;

Signature tile_list_signature() {
  Signature signature;
  signature.tensor("sizes", DType::I32, 1).integers({"groups", "rows"});
  for (const std::string which : {"0", "1"})
    signature.tensor("list" + which, DType::I32).integers({"most" + which, "grain" + which});
  return signature;
}

// A workgroup makes one list, and each of its threads lists the tiles of one group at a time.
ir::KernelDef build_tile_list(const Settings& settings, const Target& target) {
  const int threads = settings.as<TileListSpec>().threads;
  if (!is_power_of_two(threads) || threads < 64 || threads > kMaxBlockSize)
    fail("threads is {}, but must be a power of two from 64 to {}.", threads, kMaxBlockSize);
  Builder b(format("gemm_tile_list_{}", threads), &target);
  b.definition().block_size = threads;
  const Team team(b, threads);
  const Parameters p = tile_list_signature().declare(b);
  const auto own = [&](const std::string& name) {
    return select(equal(b.op(Opcode::BlockIdX), 0), p[name + "0"], p[name + "1"]);
  };
  const Value list = own("list"), grain = own("grain"), most = own("most"), rows = p["rows"];
  const Value groups = p["groups"], zero = b.integer(0);

  // No sum is of use past `rows`, and none overflows.
  const auto add = [&](Value x, Value y) { return b.op(Opcode::Umin, {x + y, rows}); };
  const Layout layout({{threads, 1, 1}}, {});
  // The sum of the threads before this one, and that of all.
  const auto sums = [&](Value before, Value all) -> Point {
    const Zipped scanned = scan(team, zip({Tile(layout, {before})}), 1, false,
                                [&](const ElementParts& x, const ElementParts& y) -> ElementParts {
                                  return {add(x[0], y[0])};
                                });
    return {scanned.slots[0][0], reduce(team, Tile(layout, {all}), 1, add).slots(0, 1)};
  };
  const auto size_of = [&](Value group, Value wanted) {
    const Value given = read_if(wanted & (group < groups), p.tensor("sizes").pointer({group}));
    return min(max(given, 0), rows);
  };

  Value rows_before = zero, tiles_before = zero;
  b.loop(zero, groups + 1, b.integer(threads), {&rows_before, &tiles_before}, [&](Value base) {
    const Value group = base + team.thread();
    const Value size = select(equal(group, groups), rows, size_of(group, group >= 0));
    const auto [earlier, all_rows] = sums(size_of(max(group - 1, 0), team.thread() > 0), size);
    const Value start = add(rows_before, earlier), end = add(start, size);
    const Value tiles = (end - start + most - 1) / most;
    const auto [through, all_tiles] = sums(tiles, tiles);
    const auto [each, longer] = divide((end - start + grain - 1) / grain, max(tiles, 1));
    b.loop(zero, tiles, b.integer(1), {}, [&](Value i) {
      const auto row = [&](Value tile) {
        return start + (tile * each + min(tile, longer)) * grain;
      };
      list_tile(list, tiles_before + through - tiles + i, {row(i), min(row(i + 1), end), group});
    });
    rows_before = add(rows_before, all_rows);
    tiles_before = tiles_before + all_tiles;
  });
  b.when(equal(team.thread(), 0), [&] { close_tile_list(list, tiles_before); });
  return std::move(b).finish();
}

// One thread may be all that runs under another target's schedules.
Value as_scalar(Value x) { return x.builder->target()->has(Feature::Amdgpu) ? uniform(x) : x; }

}  // namespace

std::optional<RowCut> listed_cut(int64_t groups, const GemmChoice& choice) {
  const int height = choice.loop.tile[0];
  if (choice.ragged) return RowCut{height, kRaggedGrain};
  if (choice.decoding) return RowCut{height, height};
  if (groups <= kMostGroupsUnlisted) return std::nullopt;
  return RowCut{height * choice.loop.pipeline.cluster, height * choice.loop.pipeline.cluster};
}

double expected_tiles(double rows, double groups, double height) {
  const double mean = rows / groups, spread = std::sqrt(2 * mean);
  if (mean > 8 * height) return mean / height + 0.5;
  double tiles = 1 - std::pow(1 - 1 / groups, rows);
  for (int full = 1; full * height < std::min(mean + 3 * spread, rows); ++full)
    tiles += std::erfc((full * height + 0.5 - mean) / spread) / 2;
  return tiles;
}

const Family& gemm_tile_list_family() {
  static const Family family{"gemm_tile_list", build_tile_list};
  return family;
}

TensorArg room_for_tile_list(Planner& planner, int64_t rows, int64_t groups, const RowCut& cut) {
  if (cut.most < cut.grain || cut.most % cut.grain != 0)
    fail("a tile of {} rows is no multiple of {}.", cut.most, cut.grain);
  const int64_t most = std::min(ceil_div<int64_t>(rows, cut.most) + groups, rows);
  return planner.workspace(DType::I32, {most + 1, kEntryWords});
}

std::vector<TensorArg> add_tile_lists(Planner& planner, const TensorArg& sizes, int64_t rows,
                                      const std::vector<RowCut>& cuts) {
  const int64_t groups = sizes.size(0);
  std::vector<TensorArg> lists;
  NamedArguments arguments = {{"sizes", sizes}, {"groups", groups}, {"rows", rows}};
  for (const RowCut& cut : cuts) lists.push_back(room_for_tile_list(planner, rows, groups, cut));
  for (const size_t i : {0, 1}) {
    const size_t own = std::min(i, cuts.size() - 1);
    arguments.set(format("list{}", i), lists[own])
        .set(format("most{}", i), int64_t{cuts[own].most})
        .set(format("grain{}", i), int64_t{cuts[own].grain});
  }
  const TileListSpec spec{groups < 256 ? 256 : kMaxBlockSize};
  planner.add({.family = &gemm_tile_list_family(),
               .spec = Settings::of(spec),
               .launch = {.grid = {static_cast<uint32_t>(cuts.size())},
                          .block = {static_cast<uint32_t>(spec.threads)},
                          .arguments = tile_list_signature().pack(arguments)},
               .auxiliary = true});
  return lists;
}

void add_group_parameters(Signature& signature, const GemmForm& form) {
  if (form.listed)
    signature.tensor("tile_list", DType::I32);
  else if (form.work == GemmWork::Groups)
    signature.tensor("group_sizes", DType::I32).integers({"group_stride"}, DType::I64);  // in bytes
  if (form.gathers) signature.tensor("a_rows", DType::I32).divisor("a_repeats");
}

void close_tile_list(Value list, Value count) {
  Builder& b = *list.builder;
  b.op(Opcode::Store, {list, ir::pack(std::array{count, b.integer(0)})}, {0, 8});
}

Value counter_of_tile_list(const Parameters& p) { return advance(p["tile_list"], 4); }

void list_tile(Value list, Value index, const ListedTile& tile) {
  Builder& b = *list.builder;
  b.op(Opcode::Store,
       {offset_by(list, wide(index + 1) * kEntryWords),
        ir::pack(std::array{tile.first, tile.end, tile.group, b.integer(0)})},
       {0, kChunkBytes});
}

Value count_of_listed_tiles(const Parameters& p) { return as_scalar(element_at(p["tile_list"])); }

ListedTile listed_tile(const Parameters& p, Value index) {
  const Value entry =
      index.builder->op(Opcode::Load, {offset_by(p["tile_list"], wide(index + 1) * kEntryWords)},
                        {0, kChunkBytes}, ir::Type::vector(DType::I32, kEntryWords));
  return {as_scalar(slice(entry, 0)), as_scalar(slice(entry, 1)), as_scalar(slice(entry, 2))};
}

bool can_gather(const TensorArg& a) {
  const GemmMatrix matrix{a.dtype, matrix_form(a)};
  return matrix.is_aligned() && matrix.memory.inner == 1 && a.stride(0) >= 0 &&
         (a.size(0) * a.stride(0) + a.size(1)) * bytes(a.dtype) < INT32_MAX;
}

bool loader_gathers(const GemmProblem& problem, const GemmChoice& choice, const Target& target) {
  if (problem.a_columns || choice.decoding) return false;
  if (choice.ragged) return true;
  // A copy of a would apply its scales, which are in the order of the product's rows.
  const bool widens = (choice.repack || choice.loop.atom[0] == 64) &&
                      problem.a.dtype != compute_type(problem, target);
  return choice.loop.pipeline.engine != CopyEngine::Tma && !widens;
}

Value source_row(const Parameters& p, Value row) {
  return p.divisor("a_repeats").quotient(element_at(offset_by(p["a_rows"], row)));
}

Loader GatheredRows::loader(const Team& team, const Channel& channel, int first, int rows) const {
  Builder& b = team.builder();
  const Shape shape = channel.stream.shape;
  const Value own = team.origin(channel.copy)[0];
  const Layout held = channel.copy.collapsed(1);
  std::map<int, Value> offsets;
  for (int slot = 0; slot < held.slot_count(); ++slot) {
    const int row = place(held.slots(), slot)[0];
    offsets[row] = offset(own + (first + row));
    if (shape[0] > rows) offsets[row] = select(own + row < rows, offsets[row], kNowhere);
  }
  const bool described = team.target().has(Feature::BufferLoads);
  const Value memory =
      described ? b.op(Opcode::Buffer, {matrix.base, b.integer(INT32_MAX)}) : matrix.base;
  return [=, view = matrix](Value step, const Team&, const Layout&) {
    const auto locate = [=](const Point& thread, Coord slot) {
      const Value k = step * shape[1] + thread[1] + slot[1], row = offsets.at(slot[0]);
      const Value inside = k < view.extents[1], along = k * bytes(view.dtype());
      if (!described)
        return Place{advance(memory, along), row.builder->op(Opcode::Zext, {row}, {}, DType::I64),
                     inside & (row >= 0)};
      // Outside in both ways it reads the first bytes, for a row that is not stored.
      return Place{memory, row + select(inside, along, kNowhere)};
    };
    return Window{view.dtype(), shape, view.form, locate};
  };
}

GatheredRows gathered_rows(const Parameters& p, const TensorView& a, Value first, Value end) {
  return {a, [=, &p](Value row) {
            const Value source = source_row(p, min(first + row, end - 1));
            return select(first + row < end, source * convert(a.step(0), DType::I32), kNowhere);
          }};
}

}  // namespace rocke
