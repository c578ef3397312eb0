#include "kernels/gemm/repack.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"
#include "kernels/gemm/parameters.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;

struct RepackSpec {
  GemmMatrix from, to;
  std::optional<BlockForm> scale, zero;
  bool marks_underflow = false;
};

std::vector<Setting> settings_of(RepackSpec& spec) {
  return {{"dtype", spec.from.dtype},
          {"from", spec.from.memory},
          {"packed", spec.from.packed},
          {"out_dtype", spec.to.dtype},
          {"to", spec.to.memory},
          {"out_packed", spec.to.packed},
          block_setting("scale", spec.scale),
          block_setting("zero", spec.zero),
          {"marks_underflow", spec.marks_underflow}};
}

namespace {

constexpr int kThreads = 256;
constexpr int kRowBytes = 128;

// A thread takes one run along k, which is inside one block. Neighbouring threads read neighbours.
Layout layout_of(const GemmMatrix& from) {
  const int run = from.memory.inner == 1 && bytes(from.dtype) > 1 ? kBlockGrain / 2 : kBlockGrain;
  const Digits threads = from.memory.inner == 1 ? Digits{{16, 1, run}, {kThreads / 16, 0, 1}}
                                                : Digits{{64, 0, 1}, {kThreads / 64, 1, run}};
  return {threads, {{run, 1, 1}}};
}

void check(const RepackSpec& spec) {
  const GemmMatrix& from = spec.from;
  const GemmMatrix& to = spec.to;
  for (const GemmMatrix* matrix : {&from, &to}) {
    check_form("a matrix", matrix->memory, matrix->dtype);
    if (matrix->packed && bits(matrix->dtype) != 4)
      fail("only 4-bit elements are packed, not {}.", name(matrix->dtype));
  }
  const bool converts = is_narrow(from.dtype) && (is_half(to.dtype) || is_fp8(to.dtype));
  const bool copies =
      from.dtype == to.dtype && (to.packed || !from.packed) && !spec.scale && !spec.zero;
  if (!(from.dtype == to.dtype ? copies : converts) || bytes(from.dtype) > 4 ||
      from.dtype == DType::I1)
    fail("gemm_repack cannot make {} of {}.", name(to.dtype), name(from.dtype));
  if (spec.marks_underflow && (!spec.scale || !is_half(to.dtype)))
    fail("marks_underflow is for scaled values in f16 or bf16.");
  if (spec.scale) check_blocks(*spec.scale, kScaleB);
  if (spec.zero) check_blocks(*spec.zero, kZeroB);
}

Tile in_pairs(const Tile& codes) {
  std::vector<Value> pairs;
  for (int slot = 0; slot < codes.layout().slot_count(); slot += 2)
    pairs.push_back((codes.slots(slot, 1) & 15) | codes.slots(slot + 1, 1) << 4);
  return {packed_layout(codes.layout()), std::move(pairs)};
}

// `x` with NaN for each element that `to` cannot hold once it is multiplied by the thread's
// `scale`.
Tile with_underflow_marked(Tile x, DType from, Value scale, DType to) {
  Builder& b = *scale.builder;
  const double least_normal = to == DType::F16 ? 0x1p-14 : FLT_MIN;
  const double least_value = is_integer(from) ? 1 : 0x1p-17;  // of any 8-bit float
  // float16 scales give subnormals that are exact, unless the atoms flush them.
  const bool keeps_subnormals =
      to == DType::F16 && !b.target()->has(Feature::FlushesSubnormalFactors);
  const Value size = magnitude(scale);
  b.branch((size < least_normal / least_value) & (size > 0.0), x.carried(), [&] {
    x = map(x, [&](Value y) {
      const Value scaled = magnitude(y * splat(scale, y.type().count));
      Value lost = (scaled < least_normal) & (magnitude(y) > 0.0);
      if (keeps_subnormals)
        lost = lost &
               (magnitude(convert(convert(scaled, to), DType::F32) - scaled) > scaled * 0x1p-11);
      return select(lost, double{NAN}, y);
    });
  });
  return x;
}

ir::KernelDef build_repack(std::string_view text, const Target& target) {
  const auto spec = parse_spec<RepackSpec>(text);
  check(spec);
  Builder b(format("gemm_repack_{}_{}", name(spec.from.dtype), name(spec.to.dtype)), &target);
  b.definition().block_size = kThreads;
  GemmParameters p;
  p.batches = b.parameter("batches", DType::I32);
  p.inner_batches = b.parameter("inner_batches", DType::I32);
  const BatchedView from = declare_matrix(b, "from", spec.from, {}, true);
  const BatchedView to = declare_matrix(b, "to", spec.to, {}, true);
  if (spec.scale) p.blocks[kScaleB] = declare_matrix(b, "scale", spec.scale->matrix, {}, true);
  if (spec.zero) p.blocks[kZeroB] = declare_matrix(b, "zero", spec.zero->matrix, {}, true);

  const Team team(b, kThreads);
  const Layout layout = layout_of(spec.from);
  const Shape shape = layout.shape();
  const Point counts = {ir::ceil_div(to.first.extents[0], shape[0]),
                        ir::ceil_div(to.first.extents[1] * spec.to.per_unit(), shape[1])};
  const Value per_matrix = counts[0] * counts[1];
  b.loop(
      b.op(Opcode::BlockIdX), per_matrix * p.batches, b.op(Opcode::GridDimX), {}, [&](Value index) {
        const auto located = p.locate(index, per_matrix);
        const Batch& batch = located.first;
        const Point place = divide(located.second, counts[1]);
        const Point at = {place[0] * shape[0], place[1] * shape[1]};
        const auto window = [&](const BatchedView& view, const GemmMatrix& matrix) {
          return view.at(batch).window({at[0], at[1] / matrix.per_unit()},
                                       {shape[0], shape[1] / matrix.per_unit()});
        };
        const auto blocks = [&](const BlockForm& form, BlockIndex kind) {
          const BlockView view{form, p.blocks[kind].at(batch)};
          return view.values(view.fetch(team, layout, 0, at[0], at[1] + team.origin(layout)[1]))
              .rearranged(layout.collapsed(1), 1);
        };
        Tile x =
            load(team, window(from, spec.from), spec.from.packed ? packed_layout(layout) : layout);
        if (spec.from.dtype != spec.to.dtype) {
          const Tile zeros = spec.zero ? blocks(*spec.zero, kZeroB) : Tile();
          x = decoded(x, spec.from, layout, DType::F32, spec.zero ? &zeros : nullptr);
          if (spec.scale) {
            const Tile scale = blocks(*spec.scale, kScaleB);
            if (spec.marks_underflow)
              x = with_underflow_marked(x, spec.from.dtype, scale.slots(0, 1), spec.to.dtype);
            x = map(x, scale, std::multiplies());
          }
          x = convert(x, spec.to.dtype);
        } else if (spec.to.packed && !spec.from.packed) {
          x = in_pairs(x);
        }
        store(team, window(to, spec.to), x);
      });
  return std::move(b).finish();
}

}  // namespace

const Family& gemm_repack_family() {
  static const Family family{"gemm_repack", build_repack};
  return family;
}

std::array<int64_t, 2> Repacking::distinct_batches() const {
  std::array<int64_t, 2> counts = batches;
  for (const int axis : {0, 1}) {
    const auto varies = [&](const std::optional<BlockArgument>& blocks) {
      return blocks && blocks->matrix.batch_strides[axis] != 0;
    };
    if (from.batch_strides[axis] == 0 && !varies(scale) && !varies(zero)) counts[axis] = 1;
  }
  return counts;
}

MatrixArgument Repacking::result() const {
  const int64_t columns = round_up<int64_t>(k, kMicroBlock) / (packed ? 2 : 1);
  const int64_t pitch = round_up<int64_t>(columns, kRowBytes / bytes(dtype));
  const auto [outer, inner] = distinct_batches();
  const int64_t size = TensorArg::dense(dtype, {outer, inner, from.shape[0], pitch}).strides[1];
  return {0,
          dtype,
          {from.shape[0], columns},
          {pitch, 1},
          {outer > 1 ? inner * size : 0, inner > 1 ? size : 0}};
}

MatrixArgument add_repacking(Planner& planner, const Repacking& job) {
  MatrixArgument to = job.result();
  const auto [outer, inner] = job.distinct_batches();
  to.address = planner.workspace(to.dtype, {outer, inner, to.shape[0], to.strides[0]}).address;
  RepackSpec spec{{job.from.dtype, job.from.form(), job.from_packed},
                  {to.dtype, to.form(), job.packed}};
  if (job.scale) spec.scale = job.scale->form();
  if (job.zero) spec.zero = job.zero->form();
  spec.marks_underflow = job.marks_underflow;
  const Shape shape = layout_of(spec.from).shape();
  const int64_t tiles = ceil_div<int64_t>(to.shape[0], shape[0]) *
                        ceil_div<int64_t>(to.shape[1] * spec.to.per_unit(), shape[1]) * outer *
                        inner;
  if (tiles > INT32_MAX / 2) fail("an operand is too large to be repacked. Split the batch.");

  LaunchPlan launch{
      {static_cast<uint32_t>(std::min(tiles, int64_t{64} * planner.machine.compute_units))},
      {kThreads}};
  for (const int64_t count : {outer * inner, inner})
    launch.arguments.emplace_back(Scalar::of(static_cast<int32_t>(count)));
  for (const MatrixArgument& matrix : {job.from, to})
    add_matrix(launch, matrix, {true, true}, true);
  for (const auto& blocks : {job.scale, job.zero})
    if (blocks) add_matrix(launch, blocks->matrix, {true, true}, true);
  planner.add({.family = &gemm_repack_family(),
               .spec = spec_text(spec),
               .launch = std::move(launch),
               .auxiliary = true});
  return to;
}

}  // namespace rocke
