// The op gated_delta_rule: its checks, its choice of workgroup, and its launches.
#include "kernels/delta/prefill.h"

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/delta/by_tokens.h"
#include "kernels/delta/rule.h"
#include "kernels/delta/training.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace delta {

int64_t sequence_count(const Call& call) {
  return is_packed(call) ? call["cu_seqlens"].size(0) - 1 : call["q"].size(0);
}

void check_sequences(const Call& call) {
  using Axes = std::vector<std::string_view>;
  check_tokens(call, is_packed(call) ? Axes{"tokens"} : Axes{"batch", "sequence"});
  const TensorArg& v = call["v"];
  require_type("q", v.dtype, {DType::F16, DType::BF16, DType::F32});
  const int64_t keys = call["k"].size(-1);
  if (keys % 8 != 0 || v.size(-1) % 8 != 0 || keys > kMostKeys)
    fail(
        "a head of k has {} elements and one of v has {}. Both must be multiples of 8, and the "
        "first at most {}.",
        keys, v.size(-1), kMostKeys);
  check_range("the number of tokens", v.size(-3), 0, 1 << 29);
  check_range("the size of all heads of a token", v.size(-2) * std::max(keys, v.size(-1)), 0,
              1 << 19);
  if (is_packed(call)) {
    require_index("cu_seqlens", require_rank(call, "cu_seqlens", 1, "[sequences + 1]").dtype);
    check_range("the length of cu_seqlens", call["cu_seqlens"].size(0), 1, 1 << 24);
  }
  require_shape(call, "initial_state", state_shape(call, sequence_count(call)));
  if (call.has("initial_state")) require_float("initial_state", call["initial_state"].dtype);
}

TensorArg dense_as(Planner& planner, const TensorArg& tensor, DType dtype, bool saturate) {
  if (tensor.dtype == dtype) return densified(planner, tensor);
  TensorArg copy = planner.workspace(dtype, tensor.shape);
  add_copy(planner, tensor, copy, saturate);
  return copy;
}

bool has_near_rows(const TensorArg& tensor) {
  return form_of(with_pitch(tensor, -3, -1), -3, -1) ==
         tile::MemoryForm{1, tile::kChunkBytes / bytes(tensor.dtype)};
}

}  // namespace delta

namespace {

using namespace delta;

void check_prefill(Call& call) {
  check_sequences(call);
  call.output("out", call["v"].dtype, call["v"].shape);
  if (call.get<bool>("return_state") || call.has("final_state"))
    call.output("final_state", DType::F32, state_shape(call, sequence_count(call)));
}

// Its kernels are quicker than these where products are asynchronous.
bool takes_training_kernels(const Call& call, const Target& target) {
  return call.get<bool>("training") && target.has(Feature::Wgmma) && has_training_chunks(call);
}

ScanSpec scan_spec(const Call& call, const Config& config) {
  const ScanSpec spec{.waves = config.waves,
                      .dtype = call["q"].dtype,
                      .keys = round_up(static_cast<int>(call["k"].size(-1)), kChunk),
                      .packed = is_packed(call),
                      .initial = call.has("initial_state"),
                      .final = call.has("final_state"),
                      .by_channel = gates_channels(call),
                      .g = gates_channels(call) ? call["g"].dtype : DType::F32};
  check_scan(spec);
  return spec;
}

int64_t scan_workgroups(const Call& call, const ScanSpec& spec) {
  return sequence_count(call) * call["v"].size(-2) *
         ceil_div<int64_t>(call["v"].size(-1), int64_t{spec.waves} * kWaveValues);
}

// A chunk of the scan takes a wave's chain of products and its share of the copies, or else the
// time that the unit's LDS needs to feed all of its waves.
std::vector<Candidate> prefill_candidates(const Call& call, const Machine& machine) {
  if (takes_training_kernels(call, machine.target)) return training_candidates(call, machine);
  if (call["q"].dtype == DType::F32)
    return {{Settings(), {streaming(4.0 * call["v"].size_in_bytes())}}};
  const Target& target = machine.target;
  const auto chunks = static_cast<double>(ceil_div<int64_t>(call["q"].size(-3), kChunk));
  const bool by_channel = gates_channels(call);
  const double given_bytes = call["q"].size_in_bytes() + call["k"].size_in_bytes();
  const double keys_bytes =
      by_channel ? 2.0 * int{kDecayedTiles} * static_cast<double>(call["g"].elements())
                 : given_bytes;
  const double all_chunks = static_cast<double>(call["beta"].elements()) / kChunk;
  const Work each_chunk{.bytes = keys_bytes +
                                 (by_channel ? given_bytes + call["g"].size_in_bytes() : 0) +
                                 all_chunks * kChunk * kChunk * 4,
                        .workgroups = all_chunks,
                        .occupancy = 12,
                        .steps = 1,
                        .step = {.operations = by_channel ? 3.5e5 : 1.3e5},
                        .round_trips = 12};
  std::vector<Candidate> all;
  for (const int waves : {2, 4, 8}) {
    if (waves * target.wave_size < 128) continue;
    const Config config{waves};
    const ScanSpec spec = scan_spec(call, config);
    const double size = spec.keys / 128.0;
    const Work scan{.bytes = keys_bytes + 2 * call["v"].size_in_bytes(),
                    .workgroups = static_cast<double>(scan_workgroups(call, spec)),
                    .occupancy = 8,
                    .steps = chunks,
                    .step = {.operations = (waves + 1) * 4.8e4 * size},
                    .stages = 1 / ((1.4 + 1.6 / waves) * size),
                    .round_trips = 4};
    // A thread holds its part of the state, and of the next k and q.
    const int held =
        spec.keys * (kWaveValues + kChunk * (2 + by_channel) / 2 / waves) / target.wave_size;
    all.push_back(
        {Settings::of(config, 1),
         {each_chunk, scan},
         held > 120 && waves < 8 ? "the state and the copies do not fit in registers" : ""});
  }
  return all;
}

void plan_by_tokens(const Call& call, Planner& planner) {
  const TensorArg &k = call["k"], &v = call["v"];
  const TokensSpec spec{ceil_div(static_cast<int>(k.size(-1)), kTokenLanes),
                        call["g"].dtype,
                        call["beta"].dtype,
                        is_packed(call),
                        call.get<bool>("normalize"),
                        gates_channels(call),
                        call.has("initial_state"),
                        call.has("final_state")};
  const int64_t count = sequence_count(call), heads = v.size(-2);
  if (spec.packed) add_clear(planner, call["out"]);
  if (count * heads * v.size(-1) == 0) return;
  DenseResults results(planner);
  NamedArguments arguments{{"sequences", count},     {"tokens", v.size(-3)},
                           {"heads", heads},         {"group", heads / k.size(-2)},
                           {"keys", k.size(-1)},     {"values", v.size(-1)},
                           {"scale", scale_of(call)}};
  for (const char* port : {"q", "k", "v", "g", "beta", "out"})
    arguments.set(port, spec.packed ? with_axis(call[port], 0) : call[port]);
  if (spec.packed) arguments.set("starts", dense_as(planner, call["cu_seqlens"], DType::I32, true));
  if (spec.initial) arguments.set("initial", dense_as(planner, call["initial_state"], DType::F32));
  if (spec.final) arguments.set("final", results.place_of(call["final_state"]));
  planner.add({&tokens_family(),
               Settings::of(spec),
               {.grid = linear_grid(count * heads * ceil_div<int64_t>(v.size(-1), kTokenColumns)),
                .block = {kTokenLanes * kTokenColumns},
                .arguments = signature_of(spec).pack(arguments)}});
  results.deliver();
}

void plan_prefill(const Call& call, const Settings& config, Planner& planner) {
  if (takes_training_kernels(call, planner.machine.target))
    return plan_training(call, config, planner);
  if (call["q"].dtype == DType::F32) {
    if (!config.empty()) fail("float32 has one kernel, with no settings. Leave out config=.");
    return plan_by_tokens(call, planner);
  }
  const ScanSpec scan = scan_spec(call, config.as<Config>());
  const Target& target = planner.machine.target;
  DenseResults results(planner);
  NamedArguments arguments;
  const auto set_tokens = [&](const char* name, const TensorArg& tensor) {
    arguments.set(name, with_pitch(scan.packed ? with_axis(tensor, 0) : tensor, 1, -1));
  };
  for (const char* port : {"q", "k", "v", "g", "beta"}) {
    const bool as_it_is = call[port].rank() < call["v"].rank() || has_near_rows(call[port]);
    set_tokens(port, as_it_is ? call[port] : densified(planner, call[port]));
  }
  const TensorArg out = has_near_rows(call["out"]) ? call["out"] : results.place_of(call["out"]);
  set_tokens("out", out);
  // Tokens of no sequence get zeros.
  if (scan.packed) add_clear(planner, out);

  const TensorArg &k = call["k"], &v = call["v"];
  const int64_t count = sequence_count(call);
  const int64_t tokens = v.size(-3);
  const int64_t heads = v.size(-2);
  const int64_t places =
      scan.packed ? tokens / kChunk + count : count * ceil_div<int64_t>(tokens, kChunk);
  arguments.set("sequences", count).set("tokens", tokens).set("places", places);
  arguments.set("heads", heads).set("group", heads / k.size(-2));
  arguments.set("keys", k.size(-1)).set("values", v.size(-1)).set("scale", scale_of(call));
  arguments.set("matrices",
                planner.workspace(scan.dtype, {heads, places, int64_t{2} * kChunk, kChunk}));
  arguments.set("factors", planner.workspace(DType::F32, {2 * heads, places, kFactors, kChunk}));
  if (scan.by_channel) {
    arguments.set("decayed",
                  planner.workspace(scan.dtype, {heads, places, kDecayedTiles, kChunk, scan.keys}));
    arguments.set("decays", planner.workspace(DType::F32, {heads, places, scan.keys}));
  }
  // A start beyond the range of int32 must stay past the tensors, and not wrap into them.
  if (scan.packed) arguments.set("starts", dense_as(planner, call["cu_seqlens"], DType::I32, true));
  const auto launch_of = [&](const Signature& signature, int64_t workgroups, int waves) {
    return LaunchPlan{.grid = linear_grid(workgroups),
                      .block = {static_cast<uint32_t>(waves * target.wave_size)},
                      .arguments = signature.pack(arguments)};
  };

  if (count > 0 && tokens > 0) {
    const ChunksSpec spec{scan.dtype,
                          call["g"].dtype,
                          call["beta"].dtype,
                          scan.packed,
                          call.get<bool>("normalize"),
                          scan.by_channel ? scan.keys / kChunk : 0};
    planner.add({.family = &chunks_family(),
                 .spec = Settings::of(spec),
                 .launch = launch_of(signature_of(spec), places * heads, 1),
                 .auxiliary = true});
  }
  if (count > 0) {
    if (scan.initial)
      arguments.set("initial", dense_as(planner, call["initial_state"], DType::F32));
    if (scan.final) arguments.set("final", results.place_of(call["final_state"]));
    planner.add({&scan_family(), Settings::of(scan),
                 launch_of(signature_of(scan), scan_workgroups(call, scan), scan.waves)});
  }
  results.deliver();
}

}  // namespace

Operation gated_delta_rule_operation() {
  using enum OptionKind;
  return {
      .name = "gated_delta_rule",
      .ports = ports_with({{.name = "initial_state", .optional = true, .in_place = true},
                           {.name = "cu_seqlens", .optional = true},
                           {"out", Port::Role::Output},
                           {"final_state", Port::Role::Output, true}}),
      .options = {{"scale", Real}, {"normalize", Flag}, {"return_state", Flag}, {"training", Flag}},
      .check = check_prefill,
      .candidates = prefill_candidates,
      .plan = plan_prefill,
      .flops = flops_of,
      .families = {&chunks_family(), &scan_family(), &tokens_family()},
      .samples = {"q=bf16[4,4096,16,128] k=bf16[4,4096,16,128] v=bf16[4,4096,32,128] "
                  "g=f32[4,4096,32] beta=f32[4,4096,32] "
                  "initial_state=f32[4,32,128,128] normalize=yes return_state=yes",
                  "q=bf16[1,4096,32,128] k=bf16[1,4096,32,128] v=bf16[1,4096,32,128] "
                  "g=f32[1,4096,32,128] beta=f32[1,4096,32] normalize=yes",
                  "q=f32[1,512,16,128] k=f32[1,512,16,128] v=f32[1,512,32,128] "
                  "g=f32[1,512,32] beta=f32[1,512,32] normalize=yes return_state=yes"},
  };
}

}  // namespace rocke
