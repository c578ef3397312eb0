// The ops that write to a cache: append_kv and write_kv.
#include <cmath>

#include "kernels/attention/families.h"
#include "kernels/attention/prepare.h"
#include "support/error.h"

namespace rocke {
namespace {

attention::Problem writing_of(Call call) {
  return attention::read_call(call, attention::Kind::Append);
}

std::vector<Candidate> writing_candidates(const Call& call, const Machine&) {
  using namespace attention;
  const Problem problem = writing_of(call);
  const double moved = 2 * bytes_of(problem, {Role::Q, Role::K, Role::V});
  const auto tokens = static_cast<double>(std::max<int64_t>(problem.length_q, 1));
  return {{.work = {{.bytes = moved,
                     .workgroups = tokens,
                     .occupancy = 8,
                     .steps = std::ceil(moved / 32 / tokens / kRowThreads),
                     .step = {.operations = (problem.has(Role::Cos) ? 400.0 : 150.0) * kRowThreads},
                     .round_trips = problem.has(Role::Table) ? 3.0 : 1.0}}}};
}

void plan_writing(const Call& call, const Settings& config, Planner& planner) {
  using namespace attention;
  if (!config.empty()) fail("it has no configuration to choose.");
  const Problem problem = writing_of(call);
  const Spec spec = problem.spec({});
  if (problem.length_q > 0)
    planner.add({&append_family(), Settings::of(spec),
                 plan_launch(problem, spec, static_cast<double>(problem.length_q), kRowThreads)});
}

// Adds the scales, which both take.
Operation writing_operation(std::string name, std::vector<Port> ports,
                            std::vector<OptionInfo> options, std::string sample) {
  for (const char* port : {"k_scale", "v_scale"}) ports.push_back({.name = port, .optional = true});
  for (const char* port : {"k_token_scale", "v_token_scale"})
    ports.push_back({port, Port::Role::Updated, true});
  for (const char* option : {"k_factor", "v_factor"}) options.push_back({option, OptionKind::Real});
  return {.name = std::move(name),
          .ports = std::move(ports),
          .options = std::move(options),
          .check = [](Call& call) { attention::read_call(call, attention::Kind::Append); },
          .candidates = writing_candidates,
          .plan = plan_writing,
          .flops = [](const Call&) { return 0.0; },
          .families = {&attention::append_family()},
          .samples = {std::move(sample)}};
}

}  // namespace

Operation append_kv_operation() {
  using enum Port::Role;
  Operation op = writing_operation(
      "append_kv",
      {{"k"},
       {"v"},
       {"k_cache", Updated},
       {"v_cache", Updated},
       {"block_table"},
       {"cu_seqlens_q"},
       {"seqlens_k"},
       {"out", Output, true},
       {"q", Input, true},
       {"cos", Input, true},
       {"sin", Input, true}},
      {{"interleaved", OptionKind::Flag}},
      "k=f16[5,2,64] v=f16[5,2,64] k_cache=f16[8,16,2,64] v_cache=f16[8,16,2,64] "
      "block_table=i32[2,4] cu_seqlens_q=i32[3] seqlens_k=i32[2] cos=f32[64,32] sin=f32[64,32]");
  op.ports.push_back({"kv_indptr", Input, true});
  return op;
}

Operation write_kv_operation() {
  using enum Port::Role;
  return writing_operation(
      "write_kv",
      {{"k"}, {"v", Input, true}, {"k_cache", Updated}, {"v_cache", Updated, true}, {"slots"}}, {},
      "k=bf16[5,2,64] v=bf16[5,2,64] k_cache=fp8e4m3[8,16,2,64] v_cache=fp8e4m3[8,16,2,64] "
      "slots=i64[5] k_token_scale=f32[8,16,2] v_token_scale=f32[8,16,2]");
}

}  // namespace rocke
