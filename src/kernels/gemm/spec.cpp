#include "kernels/gemm/spec.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;

void check_fields(const GemmSpec& spec) {
  const GemmConfig& config = spec.config;
  const GemmForm& form = spec.form;
  for (const int side : config.tile) check_range("a side of the tile", side, 1, kMaxTileExtent);
  for (const int waves : config.waves) check_range("the number of waves along an axis", waves, 1, 32);
  check_range("band", config.order.band, 1, 64);
  check_range("dies", config.order.dies, 1, 64);
  check_range("chunk", config.order.chunk, 1, 4096);
  check_range("the number of waves on a SIMD", config.min_waves, 0, 8);
  check_range("the name's length", std::ssize(spec.name), 0,
              ir::kMaxNameBytes);
  if (form.a.dtype != form.b.dtype || (form.a.dtype != DType::F16 && form.a.dtype != DType::BF16))
    fail("a and b must be both f16 or both bf16, not {} and {}.", name(form.a.dtype), name(form.b.dtype));
  const auto check_float = [](std::string_view what, DType type) {
    if (type != DType::F16 && type != DType::BF16 && type != DType::F32)
      fail("{} must be f16, bf16 or f32, not {}.", what, name(type));
  };
  check_float("the result", form.c.dtype);
  if (form.bias) check_float("the bias", form.bias->matrix.dtype);
  check_form("a", form.a.memory, form.a.dtype);
  check_form("b", form.b.memory, form.b.dtype);
  check_form("c", form.c.memory, form.c.dtype);
  if (form.bias) check_form("bias", form.bias->matrix.memory, form.bias->matrix.dtype);
  if (form.arguments == GemmArguments::Packed && (form.bias || form.alpha || form.beta))
    fail("rocKE's arguments have no bias, alpha or beta.");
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

std::vector<Setting> settings_of(GemmSpec& spec) {
  GemmForm& form = spec.form;
  // "f32:r4:n" varies along n alone, and "f32:r4:" is one number.
  const auto show_bias = [&form]() -> std::string {
    if (!form.bias) return "none";
    const auto [rows, columns] = form.bias->varies;
    return format("{}:{}:{}{}", name(form.bias->matrix.dtype), Setting("bias", form.bias->matrix.memory).show(),
                  rows ? "m" : "", columns ? "n" : "");
  };
  const auto read_bias = [&form](std::string_view text) {
    form.bias.reset();
    if (text == "none") return;
    const std::vector<std::string_view> parts = split(text, ":");
    if (parts.size() != 3 || std::string_view("mn").find(parts[2]) == std::string_view::npos)
      fail("bias is {}, but must be none, or like f32:r4:n.", in_quotes(text));
    form.bias = {{parse_dtype(parts[0])}, {parts[2].starts_with('m'), parts[2].ends_with('n')}};
    Setting("bias", form.bias->matrix.memory).read(parts[1]);
  };
  std::vector<Setting> settings = {
      {"dtype", [&form] { return std::string(name(form.a.dtype)); },
       [&form](std::string_view text) { form.a.dtype = form.b.dtype = parse_dtype(text); }},
      {"out_dtype", form.c.dtype},
      {"a", form.a.memory},
      {"b", form.b.memory},
      {"c", form.c.memory},
      {"bias", show_bias, read_bias},
      {"alpha", form.alpha},
      {"beta", form.beta},
      {"activation", [&form] { return std::string(name(form.activation)); },
       [&form](std::string_view text) { form.activation = parse_activation(text); }},
      {"batched", form.batched},
      {"arguments", form.arguments, {"strided", "packed"}},
  };
  for (Setting& setting : settings_of(spec.config)) settings.push_back(std::move(setting));
  return settings;
}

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
