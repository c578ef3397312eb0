#include "kernels/attention/latent.h"

#include <algorithm>

#include "kernels/attention/latent_ring.h"
#include "kernels/common/checks.h"
#include "support/error.h"
#include "support/numbers.h"
#include "support/text.h"

namespace rocke::attention {
namespace {

// Every setting that the latent kernels do not read must be at its default.
void check_latent_config(const Config& config, bool specialized) {
  const tile::PipelineOptions& pipeline = config.pipeline;
  Config read{.tile = config.tile,
              .atom = 16,
              .pipeline = {.stages = pipeline.stages},
              .persistent = config.persistent && config.balance == Balance::List,
              .band = config.band,
              .pack = true,
              .balance = config.balance,
              .latent = true};
  if (specialized) {
    read.raw = config.raw;
    read.atom = read.tile[0] = config.raw ? 16 : 64;
    read.pipeline = {tile::Schedule::Specialized, tile::CopyEngine::Async, pipeline.stages};
  } else {
    read.waves = config.waves;
    read.min_waves = config.min_waves;
  }
  if (const std::string nearest = Settings::of(read, 1).text();
      nearest != Settings::of(config, 1).text())
    fail("the latent kernel lacks some of these settings. The nearest that it has are {}.",
         in_quotes(nearest));
  const auto [rows, keys] = config.tile;
  if (rows < 16 || rows > 128 || !is_power_of_two(rows) || keys < 16 || keys > 64 || keys % 16 != 0)
    fail("a latent tile has 16, 32, 64 or 128 rows and 16, 32, 48 or 64 keys, not {}x{}.", rows,
         keys);
  if (specialized) {
    check_range("stages", pipeline.stages, ceil_div(rows, keys) + 1, 16);
    return;
  }
  check_range("stages", pipeline.stages, 1, 2);
  check_range("min_waves", config.min_waves, 0, 8);
  if (config.waves != 4 && config.waves != 8)
    fail("waves is {}, but must be 4 or 8.", config.waves);
}

LatentShape checked_shape(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Q, Role::K, Role::V, Role::Out});
  if (const std::string why = latent_obstacle(spec); !why.empty())
    fail("the latent kernel cannot run this call: {}.", why);
  check_latent_config(spec.config, spec.specialized());
  if (spec.specialized() && !target.has(Feature::Wgmma))
    fail("{} has no wgmma, which the specialized schedule needs.", target.name);
  if (!spec.specialized() && spec.config.tile[1] > target.wave_size)
    fail("in lockstep a step has at most {} keys on {}.", target.wave_size, target.name);
  if (spec.invariant && spec.config.tile[1] != 32 &&
      (spec.specialized() || spec.config.tile[1] != 16))
    fail("batch invariance needs steps of 32 keys, or of 16 in lockstep.");
  const LatentShape shape(spec, target);
  check_lds(shape.lds_bytes, target);
  return shape;
}

}  // namespace

std::string latent_obstacle(const Spec& spec) {
  if (!spec.has(Role::Table)) return "it reads only paged caches";
  if (spec.dtype() == DType::F32) return "it takes no float32";
  if (spec.dims[1] > std::min(spec.dims[0], kMaxLatentValues))
    return format("its values are at most {} of the keys' columns", kMaxLatentValues);
  for (const Role role : {Role::Bias, Role::Blocks, Role::KTokenScale, Role::VTokenScale})
    if (spec.has(role)) return format("it takes no {}", name(role));
  if (spec.config.raw && !is_fp8(spec.tensors[Role::K].dtype)) return "raw is for an 8-bit cache";
  for (const Role role : {Role::Q, Role::K})
    if (const RoleForm& form = spec.tensors[role];
        spec.specialized() && form.memory.width * bytes(form.dtype) < tile::kChunkBytes)
      return "its specialized schedule needs rows in aligned pieces of 16 bytes";
  return "";
}

LatentShape::LatentShape(const Spec& spec, const Target& target)
    : rows(spec.config.tile[0]), keys(spec.config.tile[1]) {
  const Config& config = spec.config;
  const int stages = config.pipeline.stages;
  const bool specialized = spec.specialized();
  const int weights = 2 * rows * keys + Weights::factor_bytes(rows);
  threads = specialized ? 512 : config.waves * target.wave_size;
  if (config.raw) {
    held = depth = round_up(spec.dims[0], kRawScorers * 64);
    columns = kMaxLatentValues;
    width = std::max(depth, columns);
    lds_bytes =
        stages * (keys * (width + kRawScorers * rows * 4) + weights + LatentRing::kBarrierBytes);
    return;
  }
  const int piece = specialized ? 64 : 32;  // of the queries' columns
  depth = round_up(spec.dims[0], specialized ? 16 : piece);
  columns = round_up(spec.dims[1], specialized ? 128 : config.waves * config.atom);
  width = round_up(std::max(depth, columns + (specialized && spec.invariant ? 1 : 0)), 64);
  // Rows start 16 bytes apart in the banks, or 32 where the lanes that are served together read two
  // pieces of each row.
  pad = specialized ? 0 : target.has(Feature::Mfma) ? 16 : 8;

  // The queries get the registers that all else leaves. A wave of 32 lanes has too few to share.
  int pieces = 0;
  if (specialized) {
    pieces = (120 - keys / 2) / 16;
  } else if (target.has(Feature::Mfma)) {
    const int waves = std::max({config.min_waves, config.waves / target.simds, 2});
    const int staged = keys * width * bytes(spec.dtype()) / 4;
    const int left =
        target.registers / waves - (rows * columns + staged) / threads - 40 - 7 * keys / 8;
    pieces = std::max(left, 0) / std::max(rows / config.waves / 4, 4);
  }
  held = std::min(depth, pieces * piece);

  const int spare = held < depth ? rows * (round_up(depth - held, piece) + pad) : 0;
  lds_bytes = 2 * (stages * keys * (width + pad) + spare) +
              (specialized ? stages * (weights + LatentRing::kBarrierBytes)
                           : weights + (spec.invariant ? Weights::fold_bytes(rows) : 0));
}

Pass latent_pass(const Spec& spec, const Target& target) {
  return {Side::Queries, 1, checked_shape(spec, target).threads, {}};
}

ir::KernelDef build_latent(const Spec& spec, const Target& target) {
  const LatentShape shape = checked_shape(spec, target);
  ir::Builder b(kernel_name("attention_latent", spec), &target);
  b.definition().block_size = shape.threads;
  b.definition().min_waves = spec.config.min_waves;
  (spec.config.raw      ? build_latent_raw
   : spec.specialized() ? build_latent_specialized
                        : build_latent_lockstep)(b, spec, shape);
  return std::move(b).finish();
}

}  // namespace rocke::attention
