#include "kernels/gemm/universal.h"

#include <algorithm>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;

std::string one_of(std::string_view field, std::string_view given,
                   const std::vector<std::string_view>& allowed) {
  std::string value = normalized(given);
  if (std::ranges::count(allowed, value) == 0)
    fail("{} is {}, but must be one of {}.", field, in_quotes(given), join(allowed));
  return value;
}

GemmConfig config_of(const UniversalGemm& spec) {
  const std::string pipeline = one_of("pipeline", spec.pipeline, {"mem", "compv3", "compv4"});
  if (spec.dtl_prefetch && !spec.direct_to_lds) fail("dtl_prefetch needs direct_to_lds.");
  GemmConfig config{spec.tile, {spec.warps[0], spec.warps[1]}, spec.warp_tile};
  PipelineOptions& options = config.pipeline;
  options.stages = pipeline == "compv4" || spec.dtl_prefetch ? 2 : 1;
  if (one_of("scheduler", spec.scheduler, {"intrawave", "interwave"}) == "interwave")
    options.schedule = Schedule::PingPong;
  options.engine = spec.direct_to_lds ? CopyEngine::Direct : CopyEngine::Registers;
  options.swizzle = spec.lds_swizzle;
  options.pad = spec.lds_k_pad;
  config.interleave = pipeline == "compv3" && options.schedule != Schedule::PingPong;
  const bool direct = one_of("epilogue", spec.epilogue, {"default", "cshuffle"}) == "default";
  config.store = direct ? StorePath::Direct : StorePath::Shuffle;
  if (spec.chiplet_swizzle)
    config.order = {spec.chiplet_wgm, spec.chiplet_num_xcds, spec.chiplet_chunk_size};
  config.persistent = spec.persistent;
  config.min_waves = spec.waves_per_eu;
  return config;
}

GemmForm form_of(const UniversalGemm& spec) {
  const std::string layout =
      one_of("layout", spec.layout, {"rcr", "rrr", "ccr", "crr", "rcc", "rrc", "ccc", "crc"});
  const auto matrix = [](std::string_view spelling, bool inner) {
    const DType dtype = parse_dtype(spelling);
    return GemmMatrix{dtype, {inner ? 1 : 0, kChunkBytes / bytes(dtype)}};
  };
  GemmForm form{{matrix(spec.dtype_a, layout[0] == 'r'), matrix(spec.dtype_b, layout[1] == 'c'),
                 matrix(spec.dtype_c, layout[2] == 'r')}};
  form.compute = form.a.dtype;
  if (!are_akin(form.a.dtype, form.b.dtype))
    fail("dtype_a and dtype_b are {} and {}, which no atom multiplies.", name(form.a.dtype),
         name(form.b.dtype));
  if (parse_dtype(spec.dtype_acc) != form.sum_type())
    fail("dtype_acc is {}, but sums of {} are {}.", in_quotes(spec.dtype_acc), name(form.compute),
         name(form.sum_type()));
  form.batched = spec.batched;
  if (spec.split_k > 1) {
    form.work = GemmWork::SplitK;
    form.c = {form.sum_type(), {form.c.memory.inner}};
  }
  return form;
}

void check_fields(const UniversalGemm& spec, const Target& target) {
  if (spec.wave_size != target.wave_size)
    fail("wave_size is {}, but {} has waves of {}.", spec.wave_size, target.name, target.wave_size);
  if (spec.warps[2] != 1) fail("warp_k is {}, but only 1 is supported.", spec.warps[2]);
  check_range("split_k", spec.split_k, 1, 65535);
  const double threads = 1.0 * spec.warps[0] * spec.warps[1] * spec.wave_size;
  if (spec.block_size != 0 && spec.block_size != threads)
    fail("block_size is {}, but the waves have {:.0f} threads. Use 0 to derive it.",
         spec.block_size, threads);
}

// The first that goes through registers, if any does.
const Channel* staged_channel(const GemmPlan& plan) {
  for (const Channel& channel : plan.loop.pipeline.channels)
    if (channel.engine != CopyEngine::Direct) return &channel;
  return nullptr;
}

}  // namespace

UniversalGemm as_universal_gemm(const GemmConfig& config, DType dtype, const Target& target) {
  const PipelineOptions& options = config.pipeline;
  const std::string type = dtype == DType::F16 ? "fp16" : std::string(name(dtype));
  UniversalGemm spec{
      .name = "gemm",
      .tile = config.tile,
      .warps = {config.waves[0], config.waves[1], 1},
      .warp_tile = config.atom,
      .pipeline = options.stages == 2 ? "compv4"
                  : config.interleave ? "compv3"
                                      : "mem",
      .scheduler = options.schedule == Schedule::PingPong ? "interwave" : "intrawave",
      .epilogue = config.store == StorePath::Direct ? "default" : "cshuffle",
      .persistent = config.persistent,
      .chiplet_swizzle = config.order != TileOrder(),
      .chiplet_wgm = config.order.band,
      .chiplet_num_xcds = config.order.dies,
      .chiplet_chunk_size = config.order.chunk,
      .waves_per_eu = config.min_waves,
      .direct_to_lds = options.engine == CopyEngine::Direct,
      .lds_k_pad = options.pad,
      .lds_swizzle = options.swizzle,
      .dtype_a = type,
      .dtype_b = type,
      .dtype_c = type,
      .dtype_acc = "fp32",
      .layout = "RCR",
      .wave_size = target.wave_size};
  if (spec.direct_to_lds)
    spec.direct_to_lds = !staged_channel(plan_gemm({"", config_of(spec), form_of(spec)}, target));
  return spec;
}

GemmPlan plan_universal_gemm(const UniversalGemm& spec, const Target& target) {
  GemmSpec ours;
  try {
    check_fields(spec, target);
    ours = {spec.name, config_of(spec), form_of(spec),
            spec.preshuffle_b ? GemmArguments::Preshuffled : GemmArguments::Packed};
  } catch (const ValueError& error) {
    fail("gemm spec {} on {}: {}", in_quotes(spec.name), target.name, error.what());
  }
  GemmPlan plan = plan_gemm(ours, target);
  if (const Channel* channel = staged_channel(plan); channel && spec.direct_to_lds)
    fail(
        "gemm spec {} on {}: direct_to_lds needs each tile to be a whole number of loads by all "
        "{} threads, which {}x{} is not. Use a larger tile or fewer waves.",
        in_quotes(spec.name), target.name, plan.loop.mma.threads(), channel->stream.shape[0],
        channel->stream.shape[1]);
  return plan;
}

}  // namespace rocke
