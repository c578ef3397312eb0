// The ops that write to a cache: append_kv and write_kv.
#include "kernels/attention/append.h"
#include "kernels/attention/prepare.h"
#include "support/error.h"

namespace rocke {
namespace {

attention::Problem writing_of(Call call) {
  return attention::read_call(call, attention::Kind::Append);
}

std::vector<Candidate> writing_candidates(const Call& call, const Machine& machine) {
  return {{.work = {attention::append_work(writing_of(call), machine)}}};
}

void plan_writing(const Call& call, const Settings& config, Planner& planner) {
  if (!config.empty()) fail("it has no configuration to choose.");
  attention::add_append(planner, writing_of(call));
}

// Adds the scales and the norms, which both take. `later` are the ports between those.
Operation writing_operation(std::string name, std::vector<Port> ports,
                            const std::vector<Port>& later, std::string sample) {
  using enum OptionKind;
  for (const char* port : {"k_scale", "v_scale"}) ports.push_back({.name = port, .optional = true});
  for (const char* port : {"k_token_scale", "v_token_scale"})
    ports.push_back({port, Port::Role::Updated, true});
  ports.insert(ports.end(), later.begin(), later.end());
  for (const char* port : {"positions", "q_norm", "k_norm"})
    ports.push_back({.name = port, .optional = true});
  return {.name = std::move(name),
          .ports = std::move(ports),
          .options = {{"interleaved", Flag},
                      {"k_factor", Real},
                      {"v_factor", Real},
                      {"norm_eps", Real},
                      {"norm_offset", Real}},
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
  return writing_operation(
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
      {{"kv_indptr", Input, true}},
      "k=f16[5,2,64] v=f16[5,2,64] k_cache=f16[8,16,2,64] v_cache=f16[8,16,2,64] "
      "block_table=i32[2,4] cu_seqlens_q=i32[3] seqlens_k=i32[2] cos=f32[64,32] sin=f32[64,32]");
}

Operation write_kv_operation() {
  using enum Port::Role;
  return writing_operation(
      "write_kv",
      {{"k"}, {"v", Input, true}, {"k_cache", Updated}, {"v_cache", Updated, true}, {"slots"}},
      {{"out", Output, true}, {"q", Input, true}, {"cos", Input, true}, {"sin", Input, true}},
      "k=bf16[5,2,64] v=bf16[5,2,64] k_cache=fp8e4m3[8,16,2,64] v_cache=fp8e4m3[8,16,2,64] "
      "slots=i64[5] k_token_scale=f32[8,16,2] v_token_scale=f32[8,16,2]");
}

}  // namespace rocke
