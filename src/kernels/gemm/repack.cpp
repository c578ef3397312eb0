// A workgroup takes one tile of one matrix after another, and each thread one run along k:
//
//     contiguous along k          contiguous along the rows
//   | t0  | t1  | ... | t15 |     | t0  | t64 | t128 | t192 |
//   | t16 | t17 | ... | t31 |     | t1  | t65 | t129 | t193 |
//     ... 16 rows                   ... 64 rows
//
// A thread loads its run. If the format changes, it decodes the run to f32, subtracts the block's
// zero point, multiplies by its scale and converts; or it packs 4-bit elements in pairs. Then it
// stores the run. Elements past the end of a row load as zeros, which pads the copy.
#include "kernels/gemm/repack.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"
#include "kernels/gemm/gather.h"
#include "kernels/gemm/nested.h"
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
          packing_setting("packed", spec.from),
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
constexpr int kNestedRuns = 4;  // of a thread, whose loads are in flight together

// A thread takes one run along k, which is inside one block. Neighbouring threads read neighbours.
Layout layout_of(const GemmMatrix& from) {
  const bool short_runs =
      from.nested != Nested::None || (from.memory.inner == 1 && bytes(from.dtype) > 1);
  const int run = short_runs ? kBlockGrain / 2 : kBlockGrain;
  const Digits threads = from.memory.inner == 1 ? Digits{{16, 1, run}, {kThreads / 16, 0, 1}}
                                                : Digits{{64, 0, 1}, {kThreads / 64, 1, run}};
  if (from.nested == Nested::None) return {threads, {{run, 1, 1}}};
  return {threads, {{run, 1, 1}, {kNestedRuns, 1, Layout(threads, {{run, 1, 1}}).shape()[1]}}};
}

void check(const RepackSpec& spec) {
  const GemmMatrix& from = spec.from;
  const GemmMatrix& to = spec.to;
  for (const GemmMatrix* matrix : {&from, &to}) check_matrix("a matrix", *matrix);
  const bool converts = is_narrow(from.dtype) && (is_half(to.dtype) || is_fp8(to.dtype));
  const bool copies =
      from.dtype == to.dtype && (to.packed || !from.packed) && !spec.scale && !spec.zero;
  if (!(from.dtype == to.dtype ? copies : converts) || bytes(from.dtype) > 4 ||
      from.dtype == DType::I1)
    fail("gemm_repack cannot make {} of {}.", name(to.dtype), name(from.dtype));
  const bool nested = from.nested != Nested::None;
  if (nested && (!is_half(to.dtype) || spec.scale || spec.zero))
    fail("{} has its own scales, and becomes f16 or bf16.", name(from.nested));
  if (spec.marks_underflow && ((!spec.scale && !nested) || !is_half(to.dtype)))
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

// The tile at `at` of a nested matrix with rows of `length` weights. Past its ends the last repeat.
Tile nested_weights(const Team& team, const RepackSpec& spec, const TensorView& from, Point at,
                    Value length) {
  const Layout layout = layout_of(spec.from);
  const Point own = team.origin(layout);
  const Value row = min(at[0] + own[0], from.extents[0] - 1);
  const NestedRow stored(spec.from, from.pointer({row}), from.strides[1], length);
  const int apart = layout.shape()[1] / kNestedRuns;
  std::vector<std::pair<Value, Value>> runs(kNestedRuns);
  for (int i = 0; i < kNestedRuns; ++i)
    runs[i] = stored.weights(min(at[1] + own[1] + i * apart, length - 8));
  std::vector<Value> chunks;
  for (const auto& [weights, scale] : runs) {
    const Value size = magnitude(scale);
    const Value lost = (size < 0x1p-14) & (size > 0.0);
    chunks.push_back(convert(spec.marks_underflow ? select(lost, double{NAN}, weights) : weights,
                             spec.to.dtype));
  }
  return {layout, std::move(chunks)};
}

Signature repack_signature(const RepackSpec& spec) {
  Signature signature;
  const auto add = [&](std::string_view name, const GemmMatrix& matrix) {
    signature.tensor(name, matrix.dtype, kBatchedRank, matrix.memory, {0, 1});
  };
  signature.integers({"batches", "inner_batches"});
  add("from", spec.from);
  add("to", spec.to);
  if (spec.scale) add("scale", spec.scale->matrix);
  if (spec.zero) add("zero", spec.zero->matrix);
  return signature;
}

ir::KernelDef build_repack(const Settings& settings, const Target& target) {
  const auto spec = settings.as<RepackSpec>();
  check(spec);
  Builder b(format("gemm_repack_{}_{}", name(spec.from.dtype), name(spec.to.dtype)), &target);
  b.definition().block_size = kThreads;
  const Parameters p = repack_signature(spec).declare(b);
  const TensorView& from = p.tensor("from");
  const TensorView& to = p.tensor("to");

  const Team team(b, kThreads);
  const Layout layout = layout_of(spec.from);
  const Shape shape = layout.shape();
  const Point counts = {ir::ceil_div(to.extents[0], shape[0]),
                        ir::ceil_div(to.extents[1] * spec.to.per_unit(), shape[1])};
  const Value per_matrix = counts[0] * counts[1];
  b.loop(
      b.op(Opcode::BlockIdX), per_matrix * p["batches"], b.op(Opcode::GridDimX), {},
      [&](Value index) {
        const auto located = locate_tile(p, index, per_matrix);
        const Batch& batch = located.first;
        const Point place = divide(located.second, counts[1]);
        const Point at = {place[0] * shape[0], place[1] * shape[1]};
        const auto window = [&](const TensorView& view, const GemmMatrix& matrix) {
          return matrix_at(view, batch)
              .window({at[0], at[1] / matrix.per_unit()}, {shape[0], shape[1] / matrix.per_unit()});
        };
        const auto blocks = [&](const BlockForm& form, std::string_view name) {
          const BlockView view{form, matrix_at(p.tensor(name), batch)};
          return view.values(view.fetch(team, layout, 0, at[0], at[1] + team.origin(layout)[1]))
              .rearranged(layout.collapsed(1), 1);
        };
        if (spec.from.nested != Nested::None)
          return store(team, window(to, spec.to),
                       nested_weights(team, spec, matrix_at(from, batch), at, to.extents[1]));
        Tile x =
            load(team, window(from, spec.from), spec.from.packed ? packed_layout(layout) : layout);
        if (spec.from.dtype != spec.to.dtype) {
          const Tile zeros = spec.zero ? blocks(*spec.zero, "zero") : Tile();
          x = decoded(x, spec.from, layout, DType::F32, spec.zero ? &zeros : nullptr);
          if (spec.scale) {
            const Tile scale = blocks(*spec.scale, "scale");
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
  const auto count = [&](int axis) {
    const auto varies = [&](const std::optional<BlockArgument>& blocks) {
      return blocks && blocks->matrix.strides[axis] != 0;
    };
    const bool gathers = columns && !group_sizes && columns->strides[axis] != 0;
    return from.strides[axis] != 0 || varies(scale) || varies(zero) || gathers ? from.shape[axis]
                                                                               : 1;
  };
  return {count(kOuterBatch), count(kInnerBatch)};
}

TensorArg Repacking::result() const {
  const int64_t units = round_up<int64_t>(k, kMicroBlock) / (packed ? 2 : 1);
  const int64_t pitch = round_up<int64_t>(units, kRowBytes / bytes(dtype));
  const auto [outer, inner] = distinct_batches();
  const int64_t size = TensorArg::dense(dtype, {outer, inner, from.shape[0], pitch}).strides[1];
  return {0,
          dtype,
          {from.shape[0], units, from.shape[kOuterBatch], from.shape[kInnerBatch]},
          {pitch, 1, outer > 1 ? inner * size : 0, inner > 1 ? size : 0}};
}

TensorArg add_repacking(Planner& planner, const Repacking& job) {
  TensorArg to = job.result();
  const auto [outer, inner] = job.distinct_batches();
  to.address = planner.workspace(to.dtype, {outer, inner, to.shape[0], to.strides[0]}).address;
  add_repacking(planner, job, to);
  return to;
}

void add_repacking(Planner& planner, const Repacking& job, const TensorArg& to) {
  if (job.columns || job.interleave[0] > 0) return add_gathering(planner, job, to);
  const auto distinct = [&](int axis) { return to.strides[axis] == 0 ? 1 : to.shape[axis]; };
  const int64_t outer = distinct(kOuterBatch), inner = distinct(kInnerBatch);
  RepackSpec spec{{job.from.dtype, matrix_form(job.from), job.from_packed, job.nested},
                  {to.dtype, matrix_form(to), job.packed}};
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
  NamedArguments arguments = {
      {"batches", outer * inner}, {"inner_batches", inner}, {"from", job.from}, {"to", to}};
  if (job.scale) arguments.set("scale", job.scale->matrix);
  if (job.zero) arguments.set("zero", job.zero->matrix);
  launch.arguments = repack_signature(spec).pack(arguments);
  planner.add({.family = &gemm_repack_family(),
               .spec = Settings::of(spec),
               .launch = std::move(launch),
               .auxiliary = true});
}

}  // namespace rocke
