// The ops: attention, paged_attention and attention_backward.
#include "kernels/attention/op.h"
#include "kernels/attention/backward.h"
#include "kernels/attention/families.h"
#include "kernels/attention/prepare.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

Family attention::family_of(std::string name, ir::KernelDef (*build)(const Spec&, const Target&)) {
  return {std::move(name), [build](const Settings& spec, const Target& target) {
            return build(spec.as<Spec>(), target);
          }};
}

void attention::add_auxiliary(Planner& planner, const Family& family, const Problem& problem,
                              const Spec& spec, double workgroups, int threads) {
  if (workgroups == 0) return;
  planner.add({.family = &family,
               .spec = Settings::of(spec),
               .launch = plan_launch(problem, spec, workgroups, threads),
               .auxiliary = true});
}

namespace {

using namespace attention;
using enum Role;

std::vector<const Family*> families_of(Kind kind) {
  if (kind == Kind::Backward) return backward_families();
  std::vector<const Family*> all = forward_families();
  all.insert(all.end(), {&select_family(), &append_family()});
  return all;
}

Operation make_operation(std::string name, Kind kind, std::vector<Port> ports,
                         std::initializer_list<const char*> optional,
                         std::vector<OptionInfo> options, std::vector<std::string> samples) {
  using enum OptionKind;
  for (const char* port : optional) ports.push_back({.name = port, .optional = true});
  options.insert(options.end(),
                 {{"causal", Flag}, {"window", Integers}, {"scale", Real}, {"softcap", Real}});
  if (kind != Kind::Backward)
    options.insert(
        options.end(),
        {kBatchInvariant, {"q_factor", Real}, {"quantize_q", Flag}, {"out_dtype", Type}});
  if (kind != Kind::Paged)
    options.insert(options.end(), {{"dropout", Real}, {"seed", Integer}, {"offset", Integer}});
  const auto problem = [kind](Call call) { return read_call(call, kind); };
  return {
      .name = std::move(name),
      .ports = std::move(ports),
      .options = std::move(options),
      .check = [kind](Call& call) { read_call(call, kind); },
      .candidates =
          [=](const Call& call, const Machine& machine) {
            return kind == Kind::Backward
                       ? backward_candidates(problem(call), machine,
                                             call.get<bool>("deterministic"))
                       : forward_candidates(prepared(call, kind, machine), machine);
          },
      .plan =
          [=](const Call& call, const Settings& settings, Planner& planner) {
            const auto config = settings.as<Config>();
            if (kind != Kind::Backward)
              return plan_forward(prepared(call, kind, planner), config, planner);
            plan_backward(problem(call), config, call.get<bool>("deterministic"), planner);
          },
      .flops =
          [=](const Call& call) {
            const Problem p = problem(call);
            const double named =
                p.has(Indices) ? static_cast<double>(p[Indices].elements() * p.heads) : INFINITY;
            return 2 * std::min(visible_pairs(p), named) *
                   (kind == Kind::Backward ? 3 * p.dims[0] + 2 * p.dims[1] : p.dims[0] + p.dims[1]);
          },
      .families = families_of(kind),
      .samples = std::move(samples),
  };
}

Port output(const char* name, bool optional = false) {
  return {name, Port::Role::Output, optional};
}

}  // namespace

Operation attention_operation() {
  return make_operation(
      "attention", Kind::Forward, {{"q"}, {"k"}, {"v"}, output("out"), output("lse", true)},
      {"bias", "block_mask", "alibi_slopes", "sinks", "cu_seqlens_q", "cu_seqlens_k", "q_scale",
       "k_scale", "v_scale", "key_ranges", "seeds", "offsets"},
      {{"return_lse", OptionKind::Flag},
       {"block_size", OptionKind::Integers},
       {"k_factor", OptionKind::Real},
       {"v_factor", OptionKind::Real}},
      {"q=bf16[4,4096,16,128] k=bf16[4,4096,16,128] v=bf16[4,4096,16,128] causal=1",
       "q=f16[1,40,2,32] k=f16[1,300,2,32] v=f16[1,300,2,32] block_mask=i1[1,3] softcap=30",
       "q=f32[1,40,2,32] k=f32[1,70,2,32] v=f32[1,70,2,32] key_ranges=i32[1,2] bias=f32[70]"});
}

Operation paged_attention_operation() {
  return make_operation("paged_attention", Kind::Paged,
                        {{"q"},
                         {"k_cache"},
                         {.name = "v_cache", .aliases = true},
                         {"block_table"},
                         {"cu_seqlens_q"},
                         {"seqlens_k"},
                         output("out"),
                         output("lse", true)},
                        {"bias", "alibi_slopes", "sinks", "k_scale", "v_scale", "q_scale",
                         "k_token_scale", "v_token_scale", "kv_indptr", "indices"},
                        {{"return_lse", OptionKind::Flag},
                         {"k_factor", OptionKind::Real},
                         {"v_factor", OptionKind::Real}},
                        {"q=bf16[2,8,64] k_cache=bf16[2048,16,2,64] v_cache=bf16[2048,16,2,64] "
                         "block_table=i32[2,1024] cu_seqlens_q=i32[3] seqlens_k=i32[2]",
                         "q=f16[2,2,32] k_cache=f16[4,16,1,32] v_cache=f16[4,16,1,32] "
                         "block_table=i32[2,2] cu_seqlens_q=i32[3] seqlens_k=i32[2] bias=i1[32]",
                         "q=f16[80,2,32] k_cache=f16[8,16,1,32] v_cache=f16[8,16,1,32] "
                         "block_table=i32[1,8] cu_seqlens_q=i32[2] seqlens_k=i32[1]",
                         "q=bf16[2,2,32] k_cache=fp8e4m3[8,16,1,32] v_cache=fp8e4m3[8,16,1,32] "
                         "block_table=i32[8] cu_seqlens_q=i32[2] seqlens_k=i32[1] kv_indptr=i32[2] "
                         "indices=i32[2,64] v_token_scale=f32[8,16,1] quantize_q=1",
                         "q=f16[1,16,288] k_cache=f16[4,16,1,288] "
                         "v_cache=f16[4,16,1,256]/[4608,288,288,1]~k_cache block_table=i32[1,4] "
                         "cu_seqlens_q=i32[2] seqlens_k=i32[1]"});
}

Operation attention_backward_operation() {
  return make_operation(
      "attention_backward", Kind::Backward,
      {{"dout"}, {"q"}, {"k"}, {"v"}, {"out"}, {"lse"}, output("dq"), output("dk"), output("dv")},
      {"bias", "block_mask", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "sinks", "key_ranges",
       "dlse", "seeds", "offsets"},
      {{"deterministic", OptionKind::Flag}, {"block_size", OptionKind::Integers}},
      {"dout=f16[4,2048,8,64] q=f16[4,2048,8,64] k=f16[4,2048,8,64] v=f16[4,2048,8,64] "
       "out=f16[4,2048,8,64] lse=f32[4,8,2048]",
       "dout=bf16[1,512,8,64] q=bf16[1,512,8,64] k=bf16[1,64,1,64] v=bf16[1,64,1,64] "
       "out=bf16[1,512,8,64] lse=f32[1,8,512]",
       "dout=bf16[1,256,2,64] q=bf16[1,256,2,64] k=bf16[1,256,2,64] v=bf16[1,256,2,64] "
       "out=bf16[1,256,2,64] lse=f32[1,2,256] block_mask=bool[1,1,2,2] block_size=[128,128]",
       "dout=bf16[2,4096,8,64] q=bf16[2,4096,8,64] k=bf16[2,4096,8,64] v=bf16[2,4096,8,64] "
       "out=bf16[2,4096,8,64] lse=f32[2,8,4096] deterministic=yes"});
}

}  // namespace rocke
