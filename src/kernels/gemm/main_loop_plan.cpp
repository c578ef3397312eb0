// What the main loop needs of a target, and whether it has it.
#include <algorithm>

#include "kernels/gemm/main_loop.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {

using namespace tile;

namespace {

void check_fields(const GemmConfig& config, const MainLoopForm& form) {
  for (const int side : config.tile) check_range("a side of the tile", side, 1, kMaxTileExtent);
  for (const int waves : config.waves)
    check_range("the number of waves along an axis", waves, 1, 32);
  check_range("band", config.order.band, 1, 64);
  check_range("dies", config.order.dies, 1, 64);
  check_range("chunk", config.order.chunk, 1, 4096);
  check_range("the number of waves on a SIMD", config.min_waves, 0, 8);
  check_form("a", form.a.memory, form.a.dtype);
  check_form("b", form.b.memory, form.b.dtype);
  check_form("c", form.c.memory, form.c.dtype);
  if (config.pipeline.cluster > 1 && config.order.dies > 1) fail("clusters need dies=1.");
}

// LLVM would spill what does not fit, slowly and after a long compile.
void check_threads(const MmaLayouts& mma, int block_size, const Target& target) {
  if (block_size > kMaxBlockSize)
    fail("it has {} threads; a workgroup has at most {}. Use fewer waves.", block_size,
         kMaxBlockSize);
  const int waves = ceil_div(mma.threads(), target.wave_size * target.simds);
  const int registers = std::min(target.max_registers, target.registers / waves);
  if (mma.c().slot_count() >= registers)
    fail("each thread would hold {} sums in {} registers. Use a smaller tile or more waves.",
         mma.c().slot_count(), registers);
}

}  // namespace

MainLoopPlan plan_main_loop(const GemmConfig& config, const MainLoopForm& form,
                            const Target& target) {
  check_fields(config, form);
  const auto [m, n, k] = config.tile;
  const Atom& atom =
      find_atom(target, form.a.dtype, config.atom[0], config.atom[1], config.atom[2]);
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
    fail(
        "a {}x{}x{} tile with {} stage{} needs {} bytes of LDS; {} has {}. Use {}a smaller tile_k.",
        m, n, k, config.pipeline.stages, config.pipeline.stages == 1 ? "" : "s", pipeline.lds_bytes,
        target.name, target.lds_bytes, config.pipeline.stages == 1 ? "" : "fewer stages or ");

  const int taken = pipeline.lends_lds ? 0 : round_up(pipeline.lds_bytes, 1024);
  WriterPlan writer(target, config.store, mma.c(), form.c.dtype, form.c.memory.inner,
                    pipeline.lends_lds ? pipeline.lds_bytes : target.lds_bytes - taken);
  if (config.store == StorePath::Tma && pipeline.lends_lds)
    fail("a store by TMA needs the specialized schedule.");
  if (taken + writer.lds_bytes > target.lds_bytes)
    fail(
        "with the result's {} bytes it needs {} bytes of LDS; {} has {}. Use fewer stages or store "
        "directly.",
        writer.lds_bytes, taken + writer.lds_bytes, target.name, target.lds_bytes);
  return {config, parts, mma, std::move(streams), std::move(pipeline), std::move(writer)};
}

LaunchPlan MainLoopPlan::launch(int64_t workgroups) const {
  if (workgroups > INT32_MAX)
    fail("the result has more than {} tiles of {}x{}. Split the batch.", INT32_MAX, config.tile[0],
         config.tile[1]);
  return {{static_cast<uint32_t>(workgroups)},
          {static_cast<uint32_t>(pipeline.block_size)},
          {static_cast<uint32_t>(config.pipeline.cluster)}};
}

TensorMap MainLoopPlan::tensor_map(int which, const MatrixArgument& matrix,
                                   const std::array<int64_t, 2>& batches) const {
  const std::array<int, 2> box = which == 2
                                     ? std::array{writer.piece[1], writer.piece[0]}
                                     : tma_box(pipeline.channels[which], config.pipeline.cluster);
  const int inner = matrix.form().inner;
  const auto size = static_cast<uint32_t>(bytes(matrix.dtype));
  TensorMap map{matrix.address, size};
  map.shape.push_back(matrix.shape[inner]);
  const auto add_axis = [&](int64_t extent, int64_t stride) {
    map.shape.push_back(stride == 0 ? 1 : extent);
    map.stride_bytes.push_back(stride == 0 ? kChunkBytes : stride * size);
  };
  add_axis(matrix.shape[1 - inner], matrix.strides[1 - inner]);
  for (const int axis : {1, 0}) add_axis(batches[axis], matrix.batch_strides[axis]);
  map.box = {static_cast<uint32_t>(box[0]), static_cast<uint32_t>(box[1]), 1, 1};
  map.swizzle_bytes = map.box[0] * size;
  return map;
}

}  // namespace rocke
