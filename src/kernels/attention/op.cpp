// The ops: attention, paged_attention, attention_backward and append_kv.
#include "kernels/attention/op.h"
#include "kernels/attention/backward.h"
#include "kernels/attention/families.h"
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

struct Kernels {
  Family append = family_of("attention_append", build_append);
};

const Kernels& kernels() {
  static const Kernels all;
  return all;
}

void plan_append(const Problem& problem, Planner& planner) {
  const Spec spec = problem.spec({});
  if (problem.length_q > 0)
    planner.add({&kernels().append, Settings::of(spec),
                 plan_launch(problem, spec, static_cast<double>(problem.length_q), kRowThreads)});
}

std::vector<const Family*> families_of(Kind kind) {
  if (kind == Kind::Append) return {&kernels().append};
  if (kind == Kind::Backward) return backward_families();
  return forward_families();
}

Operation make_operation(std::string name, Kind kind, std::vector<Port> ports,
                         std::initializer_list<const char*> optional,
                         std::vector<OptionInfo> options, std::vector<std::string> samples) {
  using enum OptionKind;
  for (const char* port : optional) ports.push_back({.name = port, .optional = true});
  if (kind != Kind::Append)
    options.insert(options.end(),
                   {{"causal", Flag}, {"window", Integers}, {"scale", Real}, {"softcap", Real}});
  if (kind == Kind::Forward || kind == Kind::Paged) options.push_back(kBatchInvariant);
  const auto problem = [kind](Call call) {
    Problem read = read_call(call, kind);
    read.invariant = is_batch_invariant(call);
    return read;
  };
  return {
      .name = std::move(name),
      .ports = std::move(ports),
      .options = std::move(options),
      .check = [kind](Call& call) { read_call(call, kind); },
      .candidates =
          [=](const Call& call, const Machine& machine) {
            if (kind == Kind::Append) return append_candidates(problem(call));
            return kind == Kind::Backward ? backward_candidates(problem(call), machine,
                                                                call.get<bool>("deterministic"))
                                          : forward_candidates(problem(call), machine);
          },
      .plan =
          [=](const Call& call, const Settings& settings, Planner& planner) {
            if (kind == Kind::Append && !settings.empty())
              fail("it has no configuration to choose.");
            if (kind == Kind::Append) return plan_append(problem(call), planner);
            const auto config = settings.as<Config>();
            if (kind != Kind::Backward) return plan_forward(problem(call), config, planner);
            plan_backward(problem(call), config, call.get<bool>("deterministic"), planner);
          },
      .flops =
          [=](const Call& call) {
            if (kind == Kind::Append) return 0.0;
            const Problem p = problem(call);
            return 2 * visible_pairs(p) *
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
      {"bias", "block_mask", "alibi_slopes", "sinks", "cu_seqlens_q", "cu_seqlens_k"},
      {{"return_lse", OptionKind::Flag}, {"block_size", OptionKind::Integers}},
      {"q=bf16[4,4096,16,128] k=bf16[4,4096,16,128] v=bf16[4,4096,16,128] causal=1",
       "q=f16[1,40,2,32] k=f16[1,300,2,32] v=f16[1,300,2,32] block_mask=i1[1,3] softcap=30"});
}

Operation paged_attention_operation() {
  return make_operation("paged_attention", Kind::Paged,
                        {{"q"},
                         {"k_cache"},
                         {"v_cache"},
                         {"block_table"},
                         {"cu_seqlens_q"},
                         {"seqlens_k"},
                         output("out"),
                         output("lse", true)},
                        {"bias", "alibi_slopes", "sinks", "k_scale", "v_scale"},
                        {{"return_lse", OptionKind::Flag},
                         {"k_factor", OptionKind::Real},
                         {"v_factor", OptionKind::Real}},
                        {"q=bf16[2,8,64] k_cache=bf16[2048,16,2,64] v_cache=bf16[2048,16,2,64] "
                         "block_table=i32[2,1024] cu_seqlens_q=i32[3] seqlens_k=i32[2]",
                         "q=f16[2,2,32] k_cache=f16[4,16,1,32] v_cache=f16[4,16,1,32] "
                         "block_table=i32[2,2] cu_seqlens_q=i32[3] seqlens_k=i32[2] bias=i1[32]",
                         "q=f16[80,2,32] k_cache=f16[8,16,1,32] v_cache=f16[8,16,1,32] "
                         "block_table=i32[1,8] cu_seqlens_q=i32[2] seqlens_k=i32[1]"});
}

Operation attention_backward_operation() {
  return make_operation(
      "attention_backward", Kind::Backward,
      {{"dout"}, {"q"}, {"k"}, {"v"}, {"out"}, {"lse"}, output("dq"), output("dk"), output("dv")},
      {"bias", "block_mask", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "sinks"},
      {{"deterministic", OptionKind::Flag}, {"block_size", OptionKind::Integers}},
      {"dout=f16[4,2048,8,64] q=f16[4,2048,8,64] k=f16[4,2048,8,64] v=f16[4,2048,8,64] "
       "out=f16[4,2048,8,64] lse=f32[4,8,2048]",
       "dout=bf16[1,512,8,64] q=bf16[1,512,8,64] k=bf16[1,64,1,64] v=bf16[1,64,1,64] "
       "out=bf16[1,512,8,64] lse=f32[1,8,512]"});
}

Operation append_kv_operation() {
  return make_operation(
      "append_kv", Kind::Append,
      {{"k"},
       {"v"},
       {"k_cache", Port::Role::Updated},
       {"v_cache", Port::Role::Updated},
       {"block_table"},
       {"cu_seqlens_q"},
       {"seqlens_k"},
       output("out", true)},
      {"q", "cos", "sin", "k_scale", "v_scale"},
      {{"interleaved", OptionKind::Flag},
       {"k_factor", OptionKind::Real},
       {"v_factor", OptionKind::Real}},
      {"k=f16[5,2,64] v=f16[5,2,64] k_cache=f16[8,16,2,64] v_cache=f16[8,16,2,64] "
       "block_table=i32[2,4] cu_seqlens_q=i32[3] seqlens_k=i32[2] "
       "cos=f32[64,32] sin=f32[64,32]"});
}

}  // namespace rocke
