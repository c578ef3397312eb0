// A workgroup takes one row. If that is aligned and fits, it goes to LDS in wide loads, where reads
// in any order are cheap. Then each thread collects eight neighbours of the copy at a time:
//
//   columns | 5 | 0 | 9 | -1 | ...        to | a5 | a0 | a9 | 0 | ...
#include "kernels/gemm/gather.h"

#include "kernels/common/access.h"
#include "kernels/common/views.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/tile_order.h"

namespace rocke {

using namespace tile;
using ir::Type;

struct GatherSpec {
  DType dtype = DType::I16;
  DType index = DType::I32;
  int staged = 0;                   // bytes of LDS for the row
  bool wide_indices = false;        // they are contiguous, aligned, and a multiple of eight
  std::array<int, 2> interleave{};  // see Repacking
  bool columns = true;
  bool groups = false;  // the inner batch axis of the columns is that of groups of rows
};

std::vector<Setting> settings_of(GatherSpec& spec) {
  return {{"dtype", spec.dtype},    {"index", spec.index},
          {"staged", spec.staged},  {"wide_indices", spec.wide_indices},
          {"groups", spec.groups},  {"interleave", spec.interleave},
          {"columns", spec.columns}};
}

namespace {

constexpr int kGatherThreads = 512;
constexpr int kGatherRun = 8;

Signature gather_signature(const GatherSpec& spec) {
  Signature signature;
  signature.integers({"rows", "inner_batches", "workgroups"})
      .tensor("from", spec.dtype, kBatchedRank, kAnyStrides, {1})
      .tensor("to", spec.dtype, kBatchedRank, kAnyStrides, {1});
  if (spec.columns) signature.tensor("columns", spec.index, kBatchedRank);
  if (spec.groups) signature.tensor("group_sizes", DType::I32, 1, kAnyStrides, {0});
  return signature;
}

// A row past the last group gets that one's.
Value group_of_row(const TensorView& sizes, Value row) {
  Builder& b = *row.builder;
  Value group = b.integer(0), left = row;
  b.loop(b.integer(0), sizes.extents[0] - 1, b.integer(1), {&group, &left}, [&](Value each) {
    left = max(left - max(sizes.load({each}), 0), -1);
    group = group + convert(left >= 0, DType::I32);
  });
  return group;
}

// Four lanes each give an atom one pair at a time, of codes that are half a word apart.
Value interleaved_column(Value k, int i, std::array<int, 2> interleave) {
  const auto [word, length] = interleave;
  const Value pair = k % length / kGatherRun;
  return k / length * length + pair / (word / 2) * word + pair % (word / 2) +
         (i / 2 * length / 4 + i % 2 * word / 2);
}

ir::KernelDef build_gather(const Settings& settings, const Target& target) {
  const auto spec = settings.as<GatherSpec>();
  require_type("dtype", spec.dtype, {DType::I8, DType::I16, DType::I32});
  require_index("index", spec.index);
  if (spec.interleave[0] != 0) {
    check_range("the codes in a word", spec.interleave[0], 4, 8);
    check_range("the length that is interleaved", spec.interleave[1], 1, kMaxTileExtent);
  }
  if (spec.wide_indices && (spec.interleave[0] != 0 || !spec.columns))
    fail("wide_indices needs columns, and no interleave.");
  check_range("staged", spec.staged, 0, target.lds_bytes);
  Builder b(format("gemm_gather_{}", name(spec.dtype)), &target);
  b.definition().block_size = kGatherThreads;
  const Parameters p = gather_signature(spec).declare(b);
  const Team team(b, kGatherThreads);
  const Value zero = b.integer(0);

  const auto [matrix, row] = divide(min(linear_workgroup(b), p["workgroups"] - 1), p["rows"]);
  const auto [outer, inner] = divide(matrix, p["inner_batches"]);
  const Value length = p.tensor("from").extents[1];
  Value from = p.tensor("from").pointer({row, zero, outer, inner});
  const Value to = p.tensor("to").pointer({row, zero, outer, inner});
  const Value columns =
      !spec.columns ? Value()
                    : p.tensor("columns").pointer(
                          {zero, zero, outer,
                           spec.groups ? group_of_row(p.tensor("group_sizes"), row) : inner});
  const int size = bytes(spec.dtype);
  if (spec.staged > 0) {
    const Value shared = b.allocate_lds(spec.staged, kChunkBytes, spec.dtype);
    b.loop(team.thread() * kChunkBytes, length * size, b.integer(kGatherThreads * kChunkBytes), {},
           [&](Value at) {
             const Value piece = b.op(Opcode::Load, {advance(from, at)}, {0, kChunkBytes},
                                      Type::vector(DType::I32, 4));
             b.op(Opcode::Store, {advance(shared, at), piece}, {0, kChunkBytes});
           });
    team.sync();
    from = shared;
  }
  const Value end = select(linear_workgroup(b) < p["workgroups"], p.tensor("to").extents[1], 0);
  b.loop(team.thread() * kGatherRun, end, b.integer(kGatherThreads * kGatherRun), {}, [&](Value k) {
    const Value run =
        spec.wide_indices ? read_if(k < length, offset_by(columns, k), kGatherRun) : Value();
    std::vector<Value> elements;
    for (int i = 0; i < kGatherRun; ++i) {
      Value column = spec.interleave[0] > 0 ? interleaved_column(k, i, spec.interleave) : k + i;
      Value valid = column < length;
      if (columns) {
        const Value index =
            run ? slice(run, i)
                : element_at(offset_by(
                      columns, wide(min(column, length - 1)) * p.tensor("columns").strides[1]));
        valid = valid & b.op(Opcode::CmpUlt, {index, convert(length, spec.index)});
        column = convert(index, DType::I32);
      }
      column = select(valid, column, 0);
      const Value at = spec.staged > 0
                           ? advance(from, column * size)
                           : offset_by(from, wide(column) * p.tensor("from").strides[1]);
      elements.push_back(select(valid, element_at(at), 0));
    }
    write_if(b.integer(1, DType::I1), offset_by(to, k), pack(elements));
  });
  return std::move(b).finish();
}

}  // namespace

const Family& gemm_gather_family() {
  static const Family family{"gemm_gather", build_gather};
  return family;
}

void add_gathering(Planner& planner, const Repacking& job, const TensorArg& to) {
  const TensorArg from = as_bits(job.from);
  const auto in_whole_runs = [](const TensorArg& matrix) {
    return matrix.strides[1] == 1 && matrix.shape[1] % (2 * kGatherRun) == 0 &&
           line_alignment(matrix, 1) == kChunkBytes;
  };
  GatherSpec spec{
      .dtype = from.dtype, .interleave = job.interleave, .columns = job.columns.has_value()};
  if (job.columns) {
    spec.index = job.columns->dtype;
    spec.wide_indices = job.interleave[0] == 0 && in_whole_runs(*job.columns);
    spec.groups = job.group_sizes.has_value();
    if (const int64_t size = from.shape[1] * bytes(from.dtype);
        in_whole_runs(from) && size <= 64 << 10)
      spec.staged = size <= 16 << 10 ? 16 << 10 : size <= 32 << 10 ? 32 << 10 : 64 << 10;
  }
  const auto [outer, inner] = job.distinct_batches();
  const int64_t workgroups = from.shape[0] * outer * inner;
  LaunchPlan launch{linear_grid(workgroups), {kGatherThreads}};
  NamedArguments arguments = {{"rows", from.shape[0]},
                              {"inner_batches", inner},
                              {"workgroups", workgroups},
                              {"from", from},
                              {"to", as_bits(to)}};
  if (job.columns) arguments.set("columns", *job.columns);
  if (job.group_sizes) arguments.set("group_sizes", *job.group_sizes);
  launch.arguments = gather_signature(spec).pack(arguments);
  planner.add({.family = &gemm_gather_family(),
               .spec = Settings::of(spec),
               .launch = std::move(launch),
               .auxiliary = true});
}

}  // namespace rocke
