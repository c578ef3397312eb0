// The op causal_conv1d: its checks, the runs that its tensors allow, and its launch.
#include "kernels/delta/causal_conv.h"

#include <numeric>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::causal {
namespace {

using tile::MemoryForm;

int longest_run(const TensorArg& tensor) { return tile::kChunkBytes / bytes(tensor.dtype); }

MemoryForm along_channels(const TensorArg& tensor, int channels) {
  return {1, run_width(tensor, std::min(channels, longest_run(tensor)))};
}

void check_state(const Call& call) {
  for (const std::string_view name : {"slots", "has_initial_state"}) {
    if (call.has(name) && !call.has("state"))
      fail("{} is about the state, so it needs state=.", name);
    require_shape(call, name, {count_sequences(call)});
  }
  if (!call.has("state")) return;
  const TensorArg& state = require_rank(call, "state", 3, "[sequences or slots, channels, tokens]");
  // A narrower type would make the result depend on where a sequence is cut.
  if (const DType dtype = call["x"].dtype; state.dtype != dtype && state.dtype != DType::F32)
    fail<TypeError>("state holds {}, but must have x's type, {}, or float32.",
                    numpy_name(state.dtype), numpy_name(dtype));
  require_shape(call, "state",
                {call.has("slots") ? state.size(0) : count_sequences(call), call["x"].size(-1),
                 state.size(2)});
  check_range("the number of tokens in the state", state.size(2), call["w"].size(1) - 1,
              kMostHistory);
  if (call.has("slots")) require_index("slots", call["slots"].dtype);
  if (call.has("has_initial_state"))
    require_type("has_initial_state", call["has_initial_state"].dtype,
                 {DType::I1, DType::U8, DType::I32, DType::I64});
}

void check_conv(Call& call) {
  check_conv_inputs(call, call.has("state"));
  check_state(call);
  call.output("out", call["x"].dtype, call["x"].shape);
}

// Whether each channel of x starts at the same place in 16 bytes as that of out, and not all at 0.
bool can_shift(const TensorArg& x, const TensorArg& out) {
  const int run = longest_run(x);
  return runs_along_tokens(x) && runs_along_tokens(out) && line_alignment(x, 1) < 16 &&
         x.address % 16 == out.address % 16 && (x.stride(2) - out.stride(2)) % run == 0 &&
         (x.size(0) == 1 || (x.stride(0) - out.stride(0)) % run == 0);
}

// The spec and the workgroups that a configuration gives a call.
struct ConvLaunch {
  ConvLaunch(const Call& call, const ConvConfig& config) : x(by_tokens(call, "x")) {
    check_conv_config(config);
    if (x.size(2) % config.channels != 0)
      fail("channels={} must divide the {} channels of x.", config.channels, x.size(2));
    const TensorArg out = by_tokens(call, "out");
    spec.config = config;
    spec.taps = static_cast<int>(call["w"].size(1));
    spec.activation = activation_of(call);
    spec.tiles = x.size(1) >= spec.taps || call.has("cu_seqlens");
    spec.x = {true, x.dtype, tile_form(x, config)};
    spec.out = {true, x.dtype, tile_form(out, config)};
    spec.shifted = config.channels == 1 && config.tokens >= longest_run(x) && can_shift(x, out);
    if (spec.shifted) spec.x.memory = spec.out.memory = {0, longest_run(x)};
    for (const auto& [port, tensor] :
         {std::pair("w", &spec.w), {"bias", &spec.bias}, {"state", &spec.state}})
      if (call.has(port))
        *tensor = {true, call[port].dtype, whole_form(by_tokens(call, port), config.channels)};
    for (const auto& [port, tensor] : {std::pair("slots", &spec.slots),
                                       {"cu_seqlens", &spec.cu_seqlens},
                                       {"has_initial_state", &spec.has_initial_state}})
      if (call.has(port)) *tensor = {true, call[port].dtype};
    if (call.has("state")) spec.history = static_cast<int>(call["state"].size(2));

    runs = std::max<int64_t>(x.size(2) / config.channels, 1);
    starts = ceil_div<int64_t>(count_sequences(call) * runs, kConvThreads);
    columns = ceil_div<int64_t>(runs, config.across);
    rows = ceil_div<int64_t>(std::max<int64_t>(x.size(1), 1) + (spec.shifted ? longest_run(x) : 0),
                             int64_t{config.tokens} * (kConvThreads / config.across));
  }

  int64_t workgroups() const { return starts + (spec.tiles ? x.size(0) * rows * columns : 0); }

  TensorArg x;
  ConvSpec spec;
  int64_t runs;           // of a token's channels, each of which a thread takes
  int64_t starts;         // workgroups
  int64_t rows, columns;  // of the workgroups that take the tiles of one of the batch
};

// The tile that suits the way that x and out lie in memory.
ConvConfig usual_config(const Call& call) {
  const TensorArg x = by_tokens(call, "x"), out = by_tokens(call, "out");
  const int down = runs_along_tokens(x) + runs_along_tokens(out);
  const int64_t held = std::max(call["w"].size(1), call.has("state") ? call["state"].size(2) : 0);
  // Runs of 16 bytes take many registers. They pay where a tile turns or has to find its sequences,
  // and in a decode that fills the GPU.
  const bool decodes = x.size(1) < call["w"].size(1);
  const bool widest = down == 1 || call.has("cu_seqlens") || (decodes && x.elements() >= 1 << 18);
  ConvConfig config{8, can_shift(x, out) ? 1 : down == 2 ? 2 : widest ? longest_run(x) : 4};
  while (config.channels > 1 && (x.size(2) % config.channels != 0 || config.channels * held > 32))
    config.channels /= 2;
  config.across = down == 2 ? 1 : down == 1 ? 4 : 32;
  fit_across(config, x);
  return config;
}

std::vector<Candidate> conv_candidates(const Call& call, const Machine&) {
  const ConvConfig usual = usual_config(call);
  const double state =
      call.has("state") ? static_cast<double>(count_sequences(call) * call["state"].size(2)) : 0;
  const double moved =
      2 * (call["x"].size_in_bytes() +
           state * static_cast<double>(call["x"].size(-1)) * bytes(call["x"].dtype));
  std::vector<Candidate> all;
  for (const int channels : {usual.channels, usual.channels / 2})
    for (const int tokens : {usual.tokens, usual.tokens == 16 ? 8 : 16})
      if (channels > 0) {
        const ConvConfig config{tokens, channels, usual.across};
        // The estimate cannot tell them apart, so the usual one stays first.
        all.push_back({Settings::of(config, 3), {streaming(moved)}});
      }
  return all;
}

void plan_conv(const Call& call, const Settings& config, Planner& planner) {
  const ConvLaunch work(call, config.as<ConvConfig>(usual_config(call)));
  if (work.x.elements() == 0) return;
  if (work.starts > INT32_MAX / kConvThreads)
    fail("{} sequences of {} channels are too many. Split the call.", count_sequences(call),
         work.x.size(2));
  NamedArguments arguments;
  arguments.set("batch", work.x.size(0)).set("tokens", work.x.size(1));
  arguments.set("channels", work.x.size(2)).set("sequences", count_sequences(call));
  arguments.set("start_workgroups", work.starts).set("runs", work.runs);
  arguments.set("rows", work.rows).set("columns", work.columns);
  arguments.set("pool", call.has("state") ? call["state"].size(0) : int64_t{0});
  for (const char* port : {"x", "w", "bias", "out", "state"})
    if (call.has(port)) arguments.set(port, by_tokens(call, port));
  for (const char* port : {"slots", "cu_seqlens", "has_initial_state"})
    if (call.has(port)) arguments.set(port, call[port]);
  planner.add({&conv_family(),
               Settings::of(work.spec),
               {.grid = linear_grid(work.workgroups()),
                .block = {kConvThreads},
                .arguments = signature_of(work.spec).pack(arguments)}});
}

}  // namespace

int64_t count_sequences(const Call& call) {
  return call.has("cu_seqlens") ? call["cu_seqlens"].size(0) - 1 : call["x"].size(0);
}

tile::Activation activation_of(const Call& call) {
  return tile::parse_activation(call.get<std::string>("activation", "none"));
}

void check_conv_inputs(const Call& call, bool has_state) {
  if (call.has("cu_seqlens")) {
    require_rank(call, "x", 2, "[tokens, channels], with cu_seqlens");
    require_index("cu_seqlens", require_rank(call, "cu_seqlens", 1, "[sequences + 1]").dtype);
    check_range("the length of cu_seqlens", call["cu_seqlens"].size(0), 1, 1 << 24);
  } else if (call["x"].rank() != 2 || !has_state) {
    require_rank(call, "x", 3, "[batch, seq, channels]");
  }
  const TensorArg& x = call["x"];
  const TensorArg& w = require_rank(call, "w", 2, "[channels, taps]");
  for (const std::string_view name : {"x", "w", "bias"})
    if (call.has(name)) require_float(name, call[name].dtype);
  require_shape(call, "w", {x.size(-1), w.size(1)});
  require_shape(call, "bias", {x.size(-1)});
  check_range("the number of taps", w.size(1), 1, kMostTaps);
  for (const int64_t size : x.shape) check_range("the length of an axis of x", size, 0, 1 << 30);
  activation_of(call);
}

TensorArg by_tokens(const Call& call, std::string_view port) {
  const TensorArg& given = call[port];
  if (port == "bias") return with_axis(with_axis(given, 0), 0);
  if (port == "w") return with_axis(with_axis_last(given, 0), 0);
  if (port == "state") return with_axis_last(given, 1);
  return given.rank() == 3 ? given : with_axis(given, call.has("cu_seqlens") ? 0 : 1);
}

bool runs_along_tokens(const TensorArg& tensor) {
  return tensor.stride(1) == 1 && tensor.size(1) > 1 &&
         (tensor.stride(2) != 1 || tensor.size(2) == 1);
}

MemoryForm tile_form(const TensorArg& tensor, const ConvConfig& config) {
  if (!runs_along_tokens(tensor)) return along_channels(tensor, config.channels);
  return {0, std::clamp(line_alignment(tensor, 1) / bytes(tensor.dtype), 1, config.tokens)};
}

MemoryForm whole_form(const TensorArg& tensor, int channels) {
  if (!runs_along_tokens(tensor)) return along_channels(tensor, channels);
  TensorArg lines = with_axis_last(tensor, 1);
  int64_t own = tensor.size(1);
  if (tensor.stride(2) == own) {
    lines = without_axis(lines, 1);
    lines.shape[1] *= tensor.size(2);
    own *= channels;
  }
  return {0, run_width(lines, static_cast<int>(std::gcd<int64_t>(own, longest_run(tensor))))};
}

void fit_across(ConvConfig& config, const TensorArg& x) {
  while (config.across > 1 && int64_t{config.across} * config.channels >= 2 * x.size(2))
    config.across /= 2;
  while (config.across < kConvThreads &&
         kConvThreads / config.across * config.tokens >= 2 * x.size(1))
    config.across *= 2;
}

}  // namespace rocke::causal

namespace rocke {

Operation causal_conv1d_operation() {
  return {.name = "causal_conv1d",
          .ports = {{"x"},
                    {"w"},
                    {.name = "bias", .optional = true},
                    {"state", Port::Role::Updated, true},
                    {.name = "slots", .optional = true},
                    {.name = "cu_seqlens", .optional = true},
                    {.name = "has_initial_state", .optional = true},
                    {"out", Port::Role::Output}},
          .options = {{"activation", OptionKind::Text}},
          .check = causal::check_conv,
          .candidates = causal::conv_candidates,
          .plan = causal::plan_conv,
          .flops =
              [](const Call& call) {
                return 2 * static_cast<double>(call["x"].elements() * call["w"].size(1));
              },
          .families = {&causal::conv_family()},
          .samples = {"x=bf16[4,4096,8192] w=bf16[8192,4] activation=silu",
                      "x=f16[300,512]/[1,304] w=f32[512,3] bias=f32[512] state=f16[64,512,3] "
                      "slots=i32[5] cu_seqlens=i32[6] has_initial_state=bool[5]"}};
}

}  // namespace rocke
