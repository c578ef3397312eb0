// A thread has all taps of eight channels of one filter. They are one stretch of memory, so it
// loads whole runs, turns them in its registers, and stores a run for each tap:
//
//   w      | c0: t0 t1 t2 | c1: t0 t1 t2 | ... | c7: t0 t1 t2 |
//   copy   | t0: c0 ... c7 |  ...  | t1: c0 ... c7 |  ...  | t2: c0 ... c7 |
//
// It takes no LDS, so it can start beside a kernel that has all of that.
#include "kernels/conv/weights.h"

#include "kernels/common/access.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

constexpr int kWeightThreads = 128, kWeightRun = 8, kMostTurnedTaps = 27;

struct WeightsSpec {
  int taps = 1;
};

std::vector<Setting> settings_of(WeightsSpec& spec) { return {{"taps", spec.taps}}; }

Signature weights_signature() {
  return Signature()
      .tensor("w", DType::I16)
      .tensor("copy", DType::I16)
      .integers({"threads"})
      .divisor("runs");
}

ir::KernelDef build_weights(const Settings& settings, const Target& target) {
  const int taps = settings.as<WeightsSpec>().taps;
  check_range("taps", taps, 1, kMostTurnedTaps);
  Builder b("conv_weights", &target);
  b.definition().block_size = kWeightThreads;
  const Parameters p = weights_signature().declare(b);
  const Value thread = linear_workgroup(b) * kWeightThreads + b.op(Opcode::ThreadIdX);
  const Value exists = thread < p["threads"];
  const auto [filter, run] = p.divisor("runs").divide(thread);
  std::vector<Value> loaded;
  for (int i = 0; i < taps; ++i)
    loaded.push_back(
        read_if(exists, offset_by(p["w"], (thread * taps + i) * kWeightRun), kWeightRun));
  for (int tap = 0; tap < taps; ++tap) {
    std::vector<Value> channels;
    for (int at = tap; at < taps * kWeightRun; at += taps)
      channels.push_back(slice(loaded[at / kWeightRun], at % kWeightRun));
    write_if(exists, offset_by(p["copy"], ((filter * taps + tap) * p["runs"] + run) * kWeightRun),
             ir::pack(channels));
  }
  return std::move(b).finish();
}

}  // namespace

const Family& conv_weights_family() {
  static const Family family{"conv_weights", build_weights};
  return family;
}

TensorArg dense_weights(Planner& planner, const TensorArg& w) {
  TensorArg stored = w;
  for (int axis = 3; axis < w.rank(); ++axis) stored = with_axis_last(stored, 2);
  if (w.elements() == 0 || w.elements() > kMaxExtent || bytes(w.dtype) != 2 || is_dense(w) ||
      !is_dense(stored) || w.size(-1) % kWeightRun != 0)
    return densified(planner, w);
  const int64_t taps = w.elements() / (w.size(0) * w.size(1) * w.size(-1));
  if (taps > kMostTurnedTaps) return densified(planner, w);

  TensorArg copy = planner.workspace(w.dtype, w.shape);
  const int64_t threads = w.elements() / taps / kWeightRun;
  LaunchPlan launch{linear_grid(ceil_div<int64_t>(threads, kWeightThreads)), {kWeightThreads}};
  launch.arguments = weights_signature().pack(
      {{"w", w}, {"copy", copy}, {"threads", threads}, {"runs", w.size(-1) / kWeightRun}});
  planner.add({.family = &conv_weights_family(),
               .spec = Settings::of(WeightsSpec{static_cast<int>(taps)}),
               .launch = std::move(launch),
               .auxiliary = true});
  return copy;
}

}  // namespace rocke
