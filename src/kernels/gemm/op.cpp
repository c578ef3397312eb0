// The ops gemm, for a[..., M, K] and b[..., K, N], and grouped_gemm, for a[M, K] and b[groups, K,
// N]. docs/gemm.md describes their tensors and options.
#include "kernels/gemm/candidates.h"
#include "kernels/gemm/finish.h"
#include "kernels/gemm/request.h"
#include "support/error.h"

namespace rocke {
namespace {

void add_launches(Planner& planner, const GemmChoice& choice, GemmProblem problem,
                  std::span<const JointAxis> axes) {
  if (axes.empty()) return add_gemm_launches(planner, problem.normalized(), choice);
  for (int64_t i = 0; i < axes[0].size; ++i) {
    add_launches(planner, choice, problem, axes.subspan(1));
    size_t index = 0;
    for (TensorArg* each : problem.matrices())
      each->address += axes[0].strides[index++] * bytes(each->dtype);
  }
}

// The caller's split_k, or 0.
int split_of(const Call& call) {
  return call.operation().name == "gemm" ? static_cast<int>(call.get<int64_t>("split_k")) : 0;
}

void plan(const Call& call, const Settings& config, Planner& planner) {
  constexpr int64_t kMostLaunches = 4096;
  const auto [problem, axes] = read_gemm_call(call);
  int64_t launches = 1;
  for (const JointAxis& axis : axes) launches *= axis.size;
  if (launches > kMostLaunches)
    fail(
        "its batch axes are so scattered that it would take {} launches; the limit is {}. Pass "
        "dense copies.",
        launches, kMostLaunches);
  auto choice = config.as<GemmChoice>();
  if (split_of(call) > 0) choice.split_k = split_of(call);
  add_launches(planner, choice, problem, axes);
}

std::vector<Candidate> candidates(const Call& call, const Machine& machine) {
  return gemm_candidates(read_gemm_call(call).problem.normalized(), machine, split_of(call));
}

double flops(const Call& call) {
  const GemmProblem problem = read_gemm_call(call).problem;
  return (problem.gated ? 4.0 : 2.0) * static_cast<double>(call["out"].elements()) *
         static_cast<double>(problem.k);
}

Operation make_operation(bool grouped, std::vector<std::string> samples) {
  using enum OptionKind;
  Operation op{
      .name = grouped ? "grouped_gemm" : "gemm",
      .ports = {{"a"}, {"b"}, {"out", Port::Role::Output}},
      .options = {{"out_dtype", Type},
                  {"alpha", Real},
                  {"beta", Real},
                  {"activation", Text},
                  {"epilogue", Text},
                  {"divisor", Real},
                  {"a_format", Type},
                  {"b_format", Type},
                  {"block_a", Integers},
                  {"block_b", Integers},
                  {"tf32", Flag},
                  {"fast_sums", Flag}},
      .check = check_gemm_call,
      .candidates = candidates,
      .plan = plan,
      .flops = flops,
      .families = {&gemm_family(), &gemm_finish_family(), &gemm_repack_family()},
      .samples = std::move(samples),
  };
  if (grouped)
    op.ports.insert(op.ports.begin() + 2, {"group_sizes"});
  else
    op.options.push_back({"split_k", Integer});
  for (const std::string_view name : kInputNames)
    op.ports.push_back({.name = std::string(name), .optional = true, .in_place = true});
  for (const std::string_view name : kBlockNames)
    op.ports.push_back({.name = std::string(name), .optional = true});
  return op;
}

}  // namespace

const Operation& gemm_operation() {
  static const Operation op = make_operation(
      false, {"a=f16[4096,4096] b=f16[4096,4096]/[1,4096]",
              "a=bf16[3,67,33] b=bf16[3,33,129] bias=f32[129] alpha=2 activation=gelu",
              "a=bf16[16,1024] b=u8[512,256] b_format=u4 scale_b=bf16[8,256] split_k=2"});
  return op;
}

const Operation& grouped_gemm_operation() {
  static const Operation op = make_operation(
      true, {"a=e4m3[96,256] b=e4m3[4,256,256]/[65536,1,256] group_sizes=i32[4] scale_a=f32[96,2] "
             "scale_b=f32[4,2,2] activation=swiglu"});
  return op;
}

}  // namespace rocke
