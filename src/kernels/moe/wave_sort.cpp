// Every wave sorts all the choices, one in each lane, by comparing its own with each in turn:
//
//   lane       0  1  2  3        A choice's row follows those of lower keys, and the earlier ones
//   key        7  2  7  4        of its own. It starts a tile if the latter fill whole tiles.
//   row        2  0  3  1
//
// Workgroup i then copies the token of choice i to its row, and writes what is said of that choice.
#include "kernels/moe/wave_sort.h"

#include "kernels/common/access.h"
#include "kernels/common/views.h"
#include "support/error.h"

namespace rocke {

using namespace tile;

struct WaveSortSpec {
  DType ids = DType::I32;
  int width = 0;  // of a thread's run in a row of x, if it gathers those
};

std::vector<Setting> settings_of(WaveSortSpec& spec) {
  return {{"ids", spec.ids}, {"width", spec.width}};
}

namespace {

constexpr int kWaveSortThreads = 256;

Signature wave_sort_signature(const WaveSortSpec& spec) {
  Signature all;
  all.integers({"choices", "experts", "most0", "most1"}).divisor("k").tensor("ids", spec.ids, 2);
  for (const char* name : {"order", "rows", "list0", "list1"}) all.tensor(name, DType::I32);
  if (spec.width > 0)
    all.integers({"columns"}).tensor("x", DType::I16, 2).tensor("gathered", DType::I16);
  return all;
}

ir::KernelDef build_wave_sort(const Settings& settings, const Target& target) {
  const auto spec = settings.as<WaveSortSpec>();
  require_index("ids", spec.ids);
  if (spec.width != 0) check_form("x", {1, spec.width}, DType::I16);
  Builder b(format("moe_wave_sort_{}_{}", name(spec.ids), spec.width), &target);
  b.definition().block_size = kWaveSortThreads;
  const Team team(b, kWaveSortThreads);
  const Parameters p = wave_sort_signature(spec).declare(b);
  const Value choices = p["choices"], own = b.op(Opcode::BlockIdX), zero = b.integer(0);
  const Value lane = team.thread() % target.wave_size, exists = lane < choices;
  const auto [token, j] = p.divisor("k").divide(min(lane, choices - 1));
  const Value id = p.tensor("ids").load({token, j});

  // The first run is on its way during the sort.
  const auto run_at = [&](Value column) {
    return read_if(column < p["columns"],
                   p.tensor("x").pointer({p.divisor("k").quotient(own), column}), spec.width);
  };
  const Value first_column = team.thread() * spec.width;
  Value run = spec.width > 0 ? run_at(first_column) : Value();

  const Value key = convert(b.op(Opcode::Umin, {id, convert(p["experts"], spec.ids)}), DType::I32);
  const auto of_lane = [&](Value x, Value index) { return b.op(Opcode::ReadLane, {x, index}); };
  Value lower = zero, earlier = zero, size = zero;
  b.loop(zero, choices, b.integer(1), {&lower, &earlier, &size}, [&](Value i) {
    const Value other = of_lane(key, i);
    lower = lower + convert(other < key, DType::I32);
    earlier = earlier + convert(equal(other, key) & (i < lane), DType::I32);
    size = size + convert(equal(other, key), DType::I32);
  });
  const Value row = lower + earlier, own_row = of_lane(row, own);
  const Value writes = equal(team.thread(), own);
  write_if(writes, offset_by(p["order"], row), own);
  write_if(writes, offset_by(p["rows"], own), select(key < p["experts"], row, -1));
  const auto count = [&](Value holds) {
    return convert(b.op(Opcode::Popcount, {b.op(Opcode::Ballot, {holds})}), DType::I32);
  };
  for (const std::string which : {"0", "1"}) {
    const Value list = p["list" + which], most = p["most" + which];
    const Value starts = exists & equal(earlier % most, 0);
    const Value index = count(starts & (row < own_row)), all = count(starts);
    b.when(writes & starts,
           [&] { list_tile(list, index, {row, min(row + most, lower + size), key}); });
    b.when(writes & equal(own, 0), [&] { close_tile_list(list, all); });
  }

  if (spec.width > 0) {
    const Value to = offset_by(p["gathered"], wide(own_row) * wide(p["columns"]));
    const int step = kWaveSortThreads * spec.width;
    b.loop(first_column, p["columns"], b.integer(step), {&run}, [&](Value column) {
      const Value next = run_at(column + step);
      write_if(b.integer(1, DType::I1), offset_by(to, column), run);
      run = next;
    });
  }
  return std::move(b).finish();
}

}  // namespace

const Family& moe_wave_sort_family() {
  static const Family family{"moe_wave_sort", build_wave_sort};
  return family;
}

SortedChoices add_wave_sort(Planner& planner, const ExpertLayer& layer,
                            const std::vector<RowCut>& cuts,
                            const std::optional<TensorArg>& gathered) {
  const int64_t choices = layer.ids.elements(), experts = layer.routed.count();
  ensure(choices <= kMostWaveChoices, "a lane holds one choice");
  SortedChoices sorted{planner.workspace(DType::I32, {choices}),
                       planner.workspace(DType::I32, layer.ids.shape)};
  NamedArguments arguments = {{"choices", choices}, {"experts", experts},    {"k", layer.k()},
                              {"ids", layer.ids},   {"order", sorted.order}, {"rows", sorted.rows}};
  for (const size_t i : {0, 1}) {
    const RowCut& cut = i == 0 ? cuts.front() : cuts.back();
    sorted.lists.push_back(room_for_tile_list(planner, choices, experts, cut));
    arguments.set(format("list{}", i), sorted.lists[i]).set(format("most{}", i), int64_t{cut.most});
  }
  const WaveSortSpec spec{layer.ids.dtype, gathered ? run_width(layer.x, 8) : 0};
  if (gathered)
    arguments.set("columns", layer.hidden())
        .set("x", as_bits(layer.x))
        .set("gathered", as_bits(*gathered));
  planner.add({.family = &moe_wave_sort_family(),
               .spec = Settings::of(spec),
               .launch = {.grid = {static_cast<uint32_t>(choices)},
                          .block = {kWaveSortThreads},
                          .arguments = wave_sort_signature(spec).pack(arguments)},
               .auxiliary = true});
  return sorted;
}

}  // namespace rocke
