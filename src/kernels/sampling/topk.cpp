// The k largest elements of each row, in order. segments.h draws the first two launches.
//
// 1. The key of each segment's largest element.
// 2. A radix selection finds the k-th key. If more elements have it than are wanted, a second one
//    finds the last of their columns. The k keys and columns go to the workspace, in no order.
// 3. Merges, of 64 single elements and then of 8 runs at a time. A thread counts the elements of
//    each run that come before its own, by a binary search, and the sum is that one's place:
//
//      runs     | 9 4 | 8 5 | 7 1 |        5 follows 1 + 1 + 1 elements
//      merged   | 9 8 7 5 4 1 |
//
//    The last merge writes the results, and copies the values from x, so every bit is kept.
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/sampling/lines.h"
#include "kernels/sampling/segments.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/sort.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kMergeThreads = 256;
constexpr int64_t kFirstWays = 64, kMergeWays = 8;
constexpr int64_t kMostSelected = int64_t{1} << 30;
enum TopkStage : uint8_t { kMaximaStage = 1, kSelectStage, kMergeStage, kLastMergeStage };

Signature topk_signature(const SegmentSpec& spec) {
  Signature all = spec.stage < kMergeStage ? segment_signature(spec) : Signature();
  all.divisor("k").tensor("keys", spec.key_type()).tensor("columns", DType::I32);
  if (spec.stage < kMergeStage) return all;
  all.integers({"selected", "run"}).divisor("merged");
  if (spec.stage == kMergeStage)
    return all.tensor("next_keys", spec.key_type()).tensor("next_columns", DType::I32);
  const DType element = bits_type(spec.dtype);
  return all.tensor("x", element, 2).tensor("values", element, 2).tensor("indices", DType::I64, 2);
}

void store_entry(Value array, Value index, Value value) {
  array.builder->op(Opcode::Store, {offset_by(array, index), value}, {0, value.type().bits() / 8});
}

// Past a row's end is the least key, which loses every tie by its column.
void select_largest(Builder& b, const SegmentSpec& spec) {
  const SegmentedRow row(b, spec, topk_signature(spec));
  const int64_t most = INT64_MAX >> (64 - key_bits(storage_type(spec.dtype)));
  const Value least = b.integer(-most - 1, spec.key_type());
  const auto key_of = [&](Value x) { return ascending_key(x, is_unsigned(spec.dtype), most); };
  if (spec.stage == kMaximaStage)
    return write_if(row.writes, row.entry("maxima", row.own_segment),
                    SegmentedRow::reduce(row.read(row.own_segment, key_of, least), maximum));
  b.when(row.writes, [&] {
    RowSearch search(row);
    const RowSearch::Cut cut = search.cut_elements(row.p["k"], least, key_of, least);
    Value last = row.p["length"] - 1;  // of the columns whose key is the cut's
    const RowSearch::Keys tied_columns = [&](const auto& count) {
      search.each_listed({}, [&](Value segment, Value live) {
        int slot = 0;
        for (const Value key : row.read(segment, key_of, least))
          count(0 - row.column(segment, slot++), live & equal(key, cut.key));
      });
    };
    b.branch(cut.surplus > 0, {&last}, [&] {
      last = 0 - search.cut(cut.wanted, 0 - last, b.integer(0), 0, tied_columns).key;
    });
    search.restart_places();
    search.each_listed({}, [&](Value segment, Value live) {
      const std::vector<Value> keys = row.read(segment, key_of, least);
      std::vector<Value> columns, wanted;
      for (const Value key : keys) {
        columns.push_back(row.column(segment, static_cast<int>(columns.size())));
        wanted.push_back(live &
                         ((key > cut.key) | (equal(key, cut.key) & (columns.back() <= last))));
      }
      search.take_places(wanted, row.p["k"], [&](size_t i, Value place) {
        store_entry(row.p["keys"], row.row * row.p["k"] + place, keys[i]);
        store_entry(row.p["columns"], row.row * row.p["k"] + place, columns[i]);
      });
    });
  });
}

void merge_runs(Builder& b, const SegmentSpec& spec) {
  b.definition().block_size = kMergeThreads;
  const Parameters p = topk_signature(spec).declare(b);
  const Value own = linear_workgroup(b) * kMergeThreads + b.op(Opcode::ThreadIdX);
  const auto entry = [&](const char* array, Value at) {
    return element_at(offset_by(p[array], at));
  };
  b.when(own < p["selected"], [&] {
    const Value key = entry("keys", own), column = entry("columns", own);
    const Value row = p.divisor("k").quotient(own), row_start = row * p["k"];
    Value place = own - p.divisor("merged").divide(own - row_start)[1];
    const Value end = place + min(p["merged"], row_start + p["k"] - place);
    b.loop(place, end, p["run"], {&place}, [&](Value start) {
      Value low = start, high = min(start + p["run"], end);
      b.loop_while(
          {&low, &high}, [&] { return low < high; },
          [&] {
            const Value middle = (low + high) / 2, other = entry("keys", middle);
            const Value before =
                (other > key) | (equal(other, key) & (entry("columns", middle) < column));
            low = select(before, middle + 1, low);
            high = select(before, high, middle);
          });
      place = place + (low - start);
    });
    if (spec.stage == kMergeStage) {
      store_entry(p["next_keys"], place, key);
      store_entry(p["next_columns"], place, column);
    } else {
      p.tensor("values").store({row, place - row_start}, p.tensor("x").load({row, column}));
      p.tensor("indices").store({row, place - row_start}, column);
    }
  });
}

ir::KernelDef build_topk(const Settings& settings, const Target& target) {
  const auto spec = settings.as<SegmentSpec>();
  check_range("stage", spec.stage, kMaximaStage, kLastMergeStage);
  constexpr std::array kNames = {"maxima", "select", "merge", "finish"};
  Builder b(format("topk_{}_{}", kNames.at(spec.stage - 1), name(spec.dtype)), &target);
  (spec.stage < kMergeStage ? select_largest : merge_runs)(b, spec);
  return std::move(b).finish();
}

const Family& topk_family() {
  static const Family family{"topk", build_topk};
  return family;
}

void check_topk(Call& call) {
  const TensorArg& x = call["x"];
  require_numbers("x", x.dtype, true);
  if (x.rank() == 0) fail("x has no axes, but must be [..., length].");
  if (!call.has("k")) fail<TypeError>("it needs k, the number of elements to take from each row.");
  Extents shape = x.shape;
  shape.back() = call.get<int64_t>("k");
  check_range("k", shape.back(), 0, x.size(-1));
  call.output("values", x.dtype, shape);
  if (const int64_t all = call.output("indices", DType::I64, shape).elements(); all > kMostSelected)
    fail("it would give {} elements; the limit is {}. Split the call.", all, kMostSelected);
}

void plan_topk(const Call& call, const Settings& config, Planner& planner) {
  const int axis = call["x"].rank() - 1;
  const TensorArg x = without_axis(lines_to_read(planner, call["x"], axis), 1);
  const int64_t k = call.get<int64_t>("k"), selected = x.size(0) * k;
  SegmentLaunches launches(planner, x, config);
  SegmentSpec spec = launches.spec;
  NamedArguments& arguments = launches.arguments;
  DenseResults results(planner);
  for (const char* port : {"values", "indices"})
    arguments.set(port, without_axis(lines_to_write(results, call[port], axis), 1));
  arguments.set("k", k).set("selected", selected);
  std::array<std::array<TensorArg, 2>, 2> buffers;
  for (int i = 0; i < (k > kFirstWays ? 2 : 1); ++i)
    buffers.at(i) = {planner.workspace(spec.key_type(), {selected}),
                     planner.workspace(DType::I32, {selected})};
  arguments.set("keys", buffers[0][0]).set("columns", buffers[0][1]);
  for (const int stage : {kMaximaStage, kSelectStage}) {
    spec.stage = stage;
    spec.threads = (stage == kMaximaStage ? SegmentSpec() : launches.spec).threads;
    launches.add(topk_family(), stage, Settings::of(spec, 2), topk_signature(spec));
  }
  for (int64_t run = 1; spec.stage != kLastMergeStage; std::swap(buffers[0], buffers[1])) {
    const int64_t merged = std::min(run == 1 ? kFirstWays : run * kMergeWays, k);
    spec = {{}, merged == k ? kLastMergeStage : kMergeStage, bits_type(x.dtype)};
    arguments.set("run", std::exchange(run, merged)).set("merged", merged);
    arguments.set("keys", buffers[0][0]).set("columns", buffers[0][1]);
    arguments.set("next_keys", buffers[1][0]).set("next_columns", buffers[1][1]);
    planner.add({.family = &topk_family(),
                 .spec = Settings::of(spec, 2),
                 .launch = {.grid = linear_grid(ceil_div<int64_t>(selected, kMergeThreads)),
                            .block = {kMergeThreads},
                            .arguments = topk_signature(spec).pack(arguments)},
                 .auxiliary = true});
  }
  results.deliver();
}

}  // namespace

Operation topk_operation() {
  using enum Port::Role;
  return {
      .name = "topk",
      .ports = {{"x"}, {"values", Output}, {"indices", Output}},
      .options = {{"k", OptionKind::Integer}},
      .check = check_topk,
      .candidates =
          [](const Call& call, const Machine& machine) {
            const int64_t segments = ceil_div<int64_t>(call["x"].size(-1), kSegment);
            const auto read = static_cast<double>(std::min(segments, call.get<int64_t>("k")));
            return search_candidates(call["x"], machine, 2 * read, 8);
          },
      .plan = plan_topk,
      .families = {&topk_family()},
      .samples = {"x=f32[16,151936] k=50", "x=bf16[256,32768] k=2048"},
  };
}

}  // namespace rocke
