// The op pack_weight, which makes once the copies that gemm would make in every call:
//
//   b[..., K, N]           ->  out[..., N, K]          rows padded with zeros to 128 bytes
//   scale_b[..., runs, N]  ->  scale_out[..., runs, N]   likewise
//
// 4-bit elements end up in pairs, and 6-bit floats as e4m3, which holds them exactly.
#include "kernels/common/views.h"
#include "kernels/gemm/repack.h"
#include "support/error.h"

namespace rocke {
namespace {

// The last two axes of `tensor` as a matrix of formats.h, with no batch.
TensorArg last_matrix(const TensorArg& tensor, DType dtype) {
  return {tensor.address,
          dtype,
          {tensor.size(-2), tensor.size(-1), 1, 1},
          {tensor.stride(-2), tensor.stride(-1), 0, 0}};
}

Repacking weight_job(const Call& call) {
  const GemmMatrix format = format_of(call, 1);
  const int64_t k = call["b"].size(-2) * format.per_unit();
  const bool pairs = bits(format.dtype) == 4 && k % 2 == 0;
  const bool widens = is_float(format.dtype) && bits(format.dtype) < 8 && !pairs;
  return {transposed(last_matrix(call["b"], format.dtype)), format.packed, k,
          widens ? DType::FP8E4M3 : format.dtype, pairs};
}

Repacking scale_job(const Call& call) {
  const TensorArg& table = call["scale_b"];
  return {last_matrix(table, table.dtype), false, table.size(-1), table.dtype};
}

void state_output(Call& call, std::string_view port, Extents shape, const Repacking& job,
                  DType dtype) {
  if (std::max(job.k, job.from.shape[0]) > tile::kMaxExtent)
    fail("an axis may have at most {} elements.", tile::kMaxExtent);
  shape.end()[-2] = job.from.shape[0];
  shape.back() = job.result().strides[0];
  call.output(port, dtype, shape);
}

void check_pack(Call& call) {
  for (const std::string_view port : {"b", "scale_b"})
    if (call.has(port) && call[port].rank() < 2)
      fail("{} has shape {}, but needs at least two axes.", port, shape_text(call[port].shape));
  const DType dtype = format_of(call, 1).dtype;
  if (!is_narrow(dtype) && !is_half(dtype) && dtype != DType::F32)
    fail<TypeError>("b holds {}, which gemm does not multiply.", numpy_name(dtype));
  const Repacking job = weight_job(call);
  state_output(call, "out", call["b"].shape, job,
               job.from_packed ? call["b"].dtype
               : job.packed    ? DType::U8
                               : job.dtype);
  if (!call.has("scale_b")) {
    if (call.has("scale_out")) fail("scale_out is the copy of scale_b, and there is none.");
    return;
  }
  check_blocks({{call["scale_b"].dtype}}, kScaleB);
  state_output(call, "scale_out", call["scale_b"].shape, scale_job(call), call["scale_b"].dtype);
}

// A kernel has two batch axes, and any more take a launch for each of their entries.
void add_copies(Planner& planner, Repacking job, TensorArg to, std::span<const JointAxis> axes) {
  for (int64_t i = 0; axes.size() > 2 && i < axes[0].size; ++i) {
    add_copies(planner, job, to, axes.subspan(1));
    job.from.address += axes[0].strides[0] * bytes(job.from.dtype);
    to.address += axes[0].strides[1] * bytes(to.dtype);
  }
  if (axes.size() > 2) return;
  for (size_t i = 0; i < axes.size(); ++i) {
    job.from.shape[kOuterBatch + i] = to.shape[kOuterBatch + i] = axes[i].size;
    job.from.strides[kOuterBatch + i] = axes[i].strides[0];
    to.strides[kOuterBatch + i] = axes[i].strides[1];
  }
  normalize_strides(job.from);
  normalize_strides(to);
  add_repacking(planner, job, to);
}

void plan_pack(const Call& call, const Settings& config, Planner& planner) {
  if (!config.text().empty()) fail("it has nothing to configure. Leave out config=.");
  const auto add = [&](const TensorArg& from, const TensorArg& to, const Repacking& job) {
    std::vector<JointAxis> axes;
    for (int axis = 0; axis < to.rank() - 2; ++axis)
      axes.push_back({to.size(axis), {from.stride(axis), to.stride(axis)}});
    if (to.elements() > 0) add_copies(planner, job, last_matrix(to, job.dtype), folded(axes));
  };
  add(call["b"], call["out"], weight_job(call));
  if (call.has("scale_b")) add(call["scale_b"], call["scale_out"], scale_job(call));
}

}  // namespace

Operation pack_weight_operation() {
  return {.name = "pack_weight",
          .ports = {{"b"},
                    {.name = "scale_b", .optional = true},
                    {"out", Port::Role::Output},
                    {.name = "scale_out", .role = Port::Role::Output, .optional = true}},
          .options = {{"b_format", OptionKind::Type}},
          .check = check_pack,
          .candidates =
              [](const Call& call, const Machine&) {
                return std::vector<Candidate>{{{}, {streaming(2 * call["out"].size_in_bytes())}}};
              },
          .plan = plan_pack,
          .families = {&gemm_repack_family()},
          .samples = {"b=e4m3[4096,1024] scale_b=f32[32,8]"}};
}

}  // namespace rocke
