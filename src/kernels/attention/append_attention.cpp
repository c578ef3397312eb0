// The op append_attention: append_kv, and then paged_attention of the q that it gives. It has the
// ports and options of both, and their checks. With the setting `appends` the decode kernel does
// both; see new_tokens.h.
#include <algorithm>

#include "kernels/attention/append.h"
#include "kernels/attention/prepare.h"
#include "support/error.h"

namespace rocke {

Operation append_kv_operation();
Operation paged_attention_operation();

namespace {

template <class Entry>
bool lists_name(const std::vector<Entry>& entries, std::string_view name) {
  return std::ranges::count(entries, name, &Entry::name) > 0;
}

// A call of `op` with those arguments of `whole` that it takes.
Call part_of(const Call& whole, const Operation& op) {
  Call part(op);
  for (size_t i = 0; i < op.ports.size(); ++i)
    part.tensors[i] = whole.tensors[whole.port_index(op.ports[i].name)];
  for (size_t i = 0; i < op.options.size(); ++i)
    part.options[i] = whole.options[whole.option_index(op.options[i].name)];
  return part;
}

// Both are checked. The write's `out` is not yet in the workspace.
struct AppendThenAttend {
  explicit AppendThenAttend(const Call& call)
      : write(part_of(call, operation("append_kv"))),
        read(part_of(call, operation("paged_attention"))) {
    write.tensors[write.port_index("out")].reset();
    if (!call.has("cos") && !call.has("q_norm")) write.tensors[write.port_index("q")].reset();
    check_call(read);
    check_call(write);
    if (call["k"].size(0) != call["q"].size(0))
      fail("q has shape {} and k has shape {}, but their tokens must be the same.",
           shape_text(call["q"].shape), shape_text(call["k"].shape));
  }

  attention::Problem writing() { return attention::read_call(write, attention::Kind::Append); }

  Call write, read;
};

// Those need q as it will be, in kernels of their own.
bool prepares_queries(const Call& call) {
  return call.has("indices") || call.get<bool>("quantize_q") || call["q"].dtype != call["k"].dtype;
}

// For a decode kernel that does both.
attention::Problem fused_problem(AppendThenAttend parts, const Machine& machine) {
  using enum attention::Role;
  attention::Problem p = attention::prepared(parts.read, attention::Kind::Paged, machine);
  const attention::Problem writing = parts.writing();
  p.tensors[NewK] = writing[K];
  p.tensors[NewV] = writing[V];
  for (const attention::Role role : {Cos, Sin, Positions, QNorm, KNorm})
    p.tensors[role] = writing.tensors[role];
  p.positions = writing.positions;
  p.pairs = writing.pairs;
  p.interleaved = writing.interleaved;
  p.norm_eps = writing.norm_eps;
  p.norm_offset = writing.norm_offset;
  return p;
}

void check_appending(Call& call) {
  const AppendThenAttend parts(call);
  for (const char* port : {"out", "lse"})
    if (const TensorArg* result = parts.read.find(port)) call.set(port, *result);
}

std::vector<Candidate> appending_candidates(const Call& call, const Machine& machine) {
  AppendThenAttend parts(call);
  const Work before = attention::append_work(parts.writing(), machine);
  std::vector<Candidate> all;
  // With more tokens, some sequence has several, and each of those would change all their keys.
  if (!prepares_queries(call) && call["q"].elements() > 0 &&
      call["q"].size(0) <= call["seqlens_k"].size(0))
    for (Candidate& each : attention::forward_candidates(fused_problem(parts, machine), machine))
      if (each.config.as<attention::Config>().appends) all.push_back(std::move(each));
  if (parts.write.has("out")) parts.read.set("q", parts.write["out"]);
  for (Candidate& each : parts.read.operation().candidates(parts.read, machine)) {
    each.work.push_back(before);
    all.push_back(std::move(each));
  }
  return all;
}

void plan_appending(const Call& call, const Settings& config, Planner& planner) {
  AppendThenAttend parts(call);
  if (const auto chosen = config.as<attention::Config>(); chosen.appends) {
    if (prepares_queries(call) || writes_nothing(parts.read))
      fail(
          "appends needs a q of k's type with a head or more, and neither indices nor quantize_q.");
    return attention::plan_forward(fused_problem(parts, planner.machine), chosen, planner);
  }
  if (parts.write.has("out")) {
    const TensorArg q = planner.workspace(call["q"].dtype, call["q"].shape);
    parts.write.set("out", q);
    parts.read.set("q", q);
  }
  const size_t first = planner.steps.size();
  attention::add_append(planner, parts.writing());
  if (writes_nothing(parts.read)) return;
  if (planner.steps.size() > first) planner.steps.back().auxiliary = true;
  parts.read.operation().plan(parts.read, config, planner);
}

}  // namespace

Operation append_attention_operation() {
  using enum Port::Role;
  const Operation write = append_kv_operation(), read = paged_attention_operation();
  Operation op{
      .name = "append_attention",
      .ports = {{"q"}, {"k"}, {"v"}},
      .check = check_appending,
      .candidates = appending_candidates,
      .plan = plan_appending,
      .flops = [flops =
                    read.flops](const Call& call) { return flops(AppendThenAttend(call).read); },
      .families = {&attention::append_family()},
      .samples = {
          "q=bf16[2,8,64] k=bf16[2,2,64] v=bf16[2,2,64] k_cache=bf16[64,16,2,64] "
          "v_cache=bf16[64,16,2,64] block_table=i32[2,32] cu_seqlens_q=i32[3] "
          "seqlens_k=i32[2] cos=f32[512,32] sin=f32[512,32] q_norm=bf16[64] k_norm=bf16[64]",
          "q=f16[80,2,32] k=f16[80,1,32] v=f16[80,1,32] k_cache=f16[8,16,1,32] "
          "v_cache=f16[8,16,1,32] block_table=i32[1,8] cu_seqlens_q=i32[2] "
          "seqlens_k=i32[1]"}};
  for (const Operation* part : {&read, &write}) {
    for (const Port& port : part->ports) {
      const auto known = std::ranges::find(op.ports, port.name, &Port::name);
      if (known == op.ports.end())
        op.ports.push_back({port.name, port.role, port.optional});
      else if (port.role == Updated)
        known->role = Updated;
    }
    for (const OptionInfo& option : part->options)
      if (!lists_name(op.options, option.name)) op.options.push_back(option);
  }
  return op;
}

}  // namespace rocke
