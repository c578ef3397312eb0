#include <algorithm>
#include <tuple>

#include "kernels/common/memo.h"
#include "kernels/operation.h"
#include "kernels/signature.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

constexpr int kAlignment = 256;
constexpr int kThreads = 256;
constexpr int kPieceBytes = 16;

int64_t reserved_bytes(const TensorArg& tensor) {
  return round_up<int64_t>(tensor.elements() * bytes(tensor.dtype), kAlignment);
}

Signature zero_signature() {
  return Signature().tensor("start", DType::I8).integers({"bytes"}, DType::I64);
}

bool lists_batch_invariant(const Call& call) {
  return std::ranges::count(call.operation().options, kBatchInvariant.name, &OptionInfo::name) > 0;
}

ir::KernelDef build_zero(const Settings& spec, const Target& target) {
  using namespace ir;
  if (!spec.empty()) fail("the zero kernel has no settings.");
  Builder b("zero", &target);
  b.definition().block_size = kThreads;
  const Parameters p = zero_signature().declare(b);
  const auto wide = [&](Opcode op) { return convert(b.op(op), DType::I64) * kPieceBytes; };
  b.loop(wide(Opcode::BlockIdX) * kThreads + wide(Opcode::ThreadIdX), p["bytes"],
         wide(Opcode::GridDimX) * kThreads, {}, [&](Value at) {
           b.op(Opcode::Store, {advance(p["start"], at), b.zero(Type::vector(DType::I32, 4))},
                {0, kPieceBytes});
         });
  return std::move(b).finish();
}

}  // namespace

const Family& zero_family() {
  static const Family family{"zero", build_zero};
  return family;
}

TensorArg Planner::workspace(DType dtype, Extents shape) {
  TensorArg tensor =
      TensorArg::dense(dtype, std::move(shape), workspace_address_ + workspace_bytes);
  workspace_bytes += reserved_bytes(tensor);
  if (workspace_bytes > uint64_t{1} << 48)
    fail("it would need {} bytes of workspace.", workspace_bytes);
  return tensor;
}

void Planner::zero(const TensorArg& tensor) {
  const int64_t size = reserved_bytes(tensor);
  if (size == 0) return;
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(size, int64_t{kThreads} * kPieceBytes),
                                           int64_t{8} * machine.compute_units);
  const LaunchPlan launch{{static_cast<uint32_t>(blocks)},
                          {kThreads},
                          {},
                          0,
                          zero_signature().pack({{"start", tensor}, {"bytes", size}})};
  add({.family = &zero_family(), .launch = launch, .auxiliary = true});
}

void Planner::plan(const Call& call, const Settings& config) {
  batch_invariant_ = is_batch_invariant(call);
  call.operation().plan(call, config, *this);
}

Call Planner::run(Call call, const Settings& config) {
  if (batch_invariant_) make_batch_invariant(call);
  const Call given = call;
  check_call(call);
  for (size_t i = 0; i < call.tensors.size(); ++i)
    if (std::optional<TensorArg>& made = call.tensors[i]; made && !given.tensors[i])
      made = workspace(made->dtype, made->shape);
  if (writes_nothing(call)) return call;
  call.operation().plan(call, config.empty() ? best_candidate(call, machine).config : config,
                        *this);
  return call;
}

bool is_batch_invariant(const Call& call) {
  return lists_batch_invariant(call) && call.get<bool>(kBatchInvariant.name);
}

void make_batch_invariant(Call& call) {
  if (lists_batch_invariant(call)) call.set_option(kBatchInvariant.name, true);
}

void check_call(Call& call) {
  for (const Port& port : call.operation().ports)
    if (port.role != Port::Role::Output && !port.optional) call[port.name];
  call.operation().check(call);
}

bool writes_nothing(const Call& call) {
  bool any = false;
  for (const Port& port : call.operation().ports) {
    const TensorArg* tensor = call.find(port.name);
    if (!tensor || port.role == Port::Role::Input) continue;
    if (tensor->elements() > 0) return false;
    any = true;
  }
  return any;
}

std::vector<Candidate> ranked_candidates(const Call& call, const Machine& machine) {
  return ranked(call.operation().candidates(call, machine), machine);
}

Candidate best_candidate(const Call& call, const Machine& machine) {
  static Memo<Candidate, std::tuple<std::string, int, double>> best;
  return *best.get({to_string(call), machine.compute_units, machine.memory_rate}, machine.target,
                   [&] { return ranked_candidates(call, machine)[0]; });
}

std::vector<Candidate> ranked(std::vector<Candidate> all, const Machine& machine) {
  for (Candidate& each : all) each.estimate = estimate(each.work, machine);
  std::ranges::stable_sort(all, {}, [](const Candidate& c) {
    return std::tuple(!c.obstacle.empty(), !c.settled, c.estimate.seconds);
  });
  ensure(!all.empty(), "an op has no candidate");
  if (!all[0].obstacle.empty())
    fail("no kernel for {} runs this call: {}.", machine.target.name, all[0].obstacle);
  return all;
}

}  // namespace rocke
