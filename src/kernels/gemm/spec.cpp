#include "kernels/gemm/spec.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;

void check_range(std::string_view what, int value, int low, int high) {
  if (value < low || value > high) fail("{} is {}, but must be from {} to {}.", what, value, low, high);
}

void check_fields(const GemmSpec& spec) {
  const GemmConfig& config = spec.config;
  const GemmForm& form = spec.form;
  for (const int side : config.tile) check_range("a side of the tile", side, 1, kMaxTileExtent);
  for (const int waves : config.waves) check_range("the number of waves along an axis", waves, 1, 32);
  check_range("band", config.order.band, 1, 64);
  check_range("dies", config.order.dies, 1, 64);
  check_range("chunk", config.order.chunk, 1, 4096);
  check_range("the number of waves on a SIMD", config.min_waves, 0, 8);
  check_range("the name's length", static_cast<int>(std::min<size_t>(spec.name.size(), INT32_MAX)), 0,
              ir::kMaxNameBytes);
  if (form.a.dtype != form.b.dtype || (form.a.dtype != DType::F16 && form.a.dtype != DType::BF16))
    fail("a and b must be both f16 or both bf16, not {} and {}.", name(form.a.dtype), name(form.b.dtype));
  const auto check_float = [](std::string_view what, DType type) {
    if (type != DType::F16 && type != DType::BF16 && type != DType::F32)
      fail("{} must be f16, bf16 or f32, not {}.", what, name(type));
  };
  check_float("the result", form.c.dtype);
  if (form.bias) check_float("the bias", form.bias->matrix.dtype);
  if (config.pipeline.cluster > 1 && config.order.dies > 1) fail("clusters need dies=1.");
  if (form.arguments == GemmArguments::Packed &&
      (config.pipeline.engine == CopyEngine::Tma || config.store == StorePath::Tma))
    fail("rocKE's arguments have no tensor maps, which TMA needs.");
}

// LLVM would spill what does not fit, slowly and after a long compile.
void check_threads(const MmaLayouts& mma, int block_size, const Target& target) {
  if (block_size > kMaxBlockSize)
    fail("it has {} threads; a workgroup has at most {}. Use fewer waves.", block_size, kMaxBlockSize);
  const int waves = ceil_div(mma.threads(), target.wave_size * target.simds);
  const int registers = std::min(target.max_registers, target.registers / waves);
  if (mma.c().slot_count() >= registers)
    fail("each thread would hold {} sums in {} registers. Use a smaller tile or more waves.",
         mma.c().slot_count(), registers);
}

GemmPlan plan_fields(const GemmSpec& spec, const Target& target) {
  check_fields(spec);
  const GemmConfig& config = spec.config;
  const GemmForm& form = spec.form;
  const auto [m, n, k] = config.tile;
  const Atom& atom = find_atom(target, form.a.dtype, config.atom[0], config.atom[1], config.atom[2]);
  const MmaLayouts whole(atom, {m, n}, k, config.waves);

  const int parts = config.pipeline.schedule == Schedule::PingPong ? 2 : 1;
  if (m % (parts * config.waves[0] * atom.m) != 0)
    fail("ping-pong works on halves of the tile, so its {} rows must be a multiple of {}.", m,
         parts * config.waves[0] * atom.m);
  const MmaLayouts mma(atom, {m / parts, n}, k, config.waves);
  check_threads(whole, mma.threads(), target);
  std::vector<Stream> streams = {{{m / parts, k}, form.a.dtype, form.a.memory, mma.a()},
                                 {{n, k}, form.b.dtype, form.b.memory, mma.b(), 0, true}};
  for (int part = 1; part < parts; ++part)
    streams.push_back({{m / parts, k}, form.a.dtype, form.a.memory, mma.a(), part});
  PipelinePlan pipeline(target, mma.threads(), config.pipeline, streams);
  check_threads(whole, pipeline.block_size, target);
  if (pipeline.lds_bytes > target.lds_bytes)
    fail("a {}x{}x{} tile with {} stage{} needs {} bytes of LDS; {} has {}. Use {}a smaller tile_k.", m,
         n, k, config.pipeline.stages, config.pipeline.stages == 1 ? "" : "s", pipeline.lds_bytes,
         target.name, target.lds_bytes, config.pipeline.stages == 1 ? "" : "fewer stages or ");

  const int taken = pipeline.lends_lds ? 0 : round_up(pipeline.lds_bytes, 1024);
  WriterPlan writer(target, config.store, mma.c(), form.c.dtype, form.c.memory.inner,
                    pipeline.lends_lds ? pipeline.lds_bytes : target.lds_bytes - taken);
  if (config.store == StorePath::Tma && pipeline.lends_lds)
    fail("a store by TMA needs the specialized schedule.");
  if (taken + writer.lds_bytes > target.lds_bytes)
    fail("with the result's {} bytes it needs {} bytes of LDS; {} has {}. Use fewer stages or store "
         "directly.",
         writer.lds_bytes, taken + writer.lds_bytes, target.name, target.lds_bytes);
  return {spec, &target, parts, mma, std::move(streams), std::move(pipeline), std::move(writer)};
}

}  // namespace

std::string kernel_name(const GemmSpec& spec) {
  if (!spec.name.empty()) return ir::symbol_name(spec.name);
  const GemmForm& form = spec.form;
  // As in rocKE's layouts: R for row-major and C for column-major, of a, of b as K x N, and of c.
  return format("gemm_{}_{}_{}{}{}_{}", name(form.a.dtype), name(form.c.dtype),
                "cr"[form.a.memory.inner], "rc"[form.b.memory.inner], "cr"[form.c.memory.inner],
                join(spec.config.tile, "x"));
}

GemmPlan plan_gemm(const GemmSpec& spec, const Target& target) {
  try {
    return plan_fields(spec, target);
  } catch (const ValueError& error) {
    fail("gemm spec {} on {}: {}", in_quotes(spec.name.empty() ? to_string(spec.config) : spec.name),
         target.name, error.what());
  }
}

}  // namespace rocke
