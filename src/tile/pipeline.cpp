#include "tile/pipeline.h"

#include <algorithm>
#include <numeric>

#include "support/error.h"
#include "support/numbers.h"
#include "tile/schedules.h"

namespace rocke::tile {
namespace {

void check_options(const Target& target, int threads, const PipelineOptions& options, int phases) {
  const bool specialized = options.schedule == Schedule::Specialized;
  if (specialized != (options.engine == CopyEngine::Tma))
    fail("the specialized schedule and TMA copies work only with each other.");
  if (options.engine == CopyEngine::Async) fail("only rings copy asynchronously. Use TMA.");
  if (specialized && !target.has(Feature::Tma)) fail("{} has no TMA.", target.name);
  if (options.engine == CopyEngine::Direct && !target.has(Feature::DirectToLds))
    fail("{} has no loads into LDS. Copy through registers.", target.name);
  if (options.cluster != 1 && (!specialized || options.cluster != 2))
    fail("a cluster has 1 workgroup, or 2 under the specialized schedule; not {}.",
         options.cluster);
  if (options.pad < 0 || options.pad > 256 || options.pad % 8 != 0)
    fail("LDS rows are padded by a multiple of 8 elements up to 256, not {}.", options.pad);
  if (options.pad != 0 && (specialized || options.engine == CopyEngine::Direct))
    fail("only copies through registers can pad LDS rows. Use the swizzle.");
  if (specialized && (!options.swizzle || phases != 1))
    fail("the specialized schedule always swizzles, and has one phase.");

  const bool ping_pong = options.schedule == Schedule::PingPong;
  if (ping_pong &&
      (!target.has(Feature::Mfma) || threads % (2 * target.wave_size) != 0 || phases != 2))
    fail("ping-pong needs a target with MFMA, an even number of waves and two phases.");
  const int fewest = options.schedule == Schedule::Double || specialized ? 2 : 1;
  const int most = specialized ? 16 : options.schedule == Schedule::Single ? 1 : 2;
  if (options.stages < fewest || options.stages > most)
    fail("this schedule takes {} to {} stages, not {}.", fewest, most, options.stages);
}

// For a copy that transposes in registers: a thread takes runs from several consecutive rows, so
// that it holds runs along the other axis too. Four neighbours still read 64 consecutive bytes.
Layout transposing_copy(Shape shape, int inner, int width, int threads) {
  const int outer = 1 - inner;
  width = std::gcd(width, shape[inner]);
  const int runs = shape[inner] / width;
  const int each = std::max(1, runs * shape[outer] / threads);
  const int rows = std::gcd(std::gcd(each, width), shape[outer]);
  const int near = std::gcd(std::gcd(runs, 4), threads);
  const int across = std::gcd(shape[outer] / rows, threads / near);
  const int along = std::gcd(runs / near, threads / near / across);
  return {{{near, inner, width},
           {across, outer, rows},
           {along, inner, width * near},
           {threads / near / across / along, 0, 0}},
          {{width, inner, 1},
           {rows, outer, 1},
           {runs / near / along, inner, width * near * along},
           {shape[outer] / rows / across, outer, rows * across}}};
}

bool has_short_rows(const Stream& stream) {
  return stream.shape[stream.form.inner] * bytes(stream.dtype) < kChunkBytes;
}

// Loads into LDS write a wave's lanes side by side, so threads must cover whole rows in order.
std::optional<Layout> direct_copy(const Target& target, const Stream& stream, int threads) {
  const int width = direct_bytes(target, stream) / bytes(stream.dtype);
  const int inner = stream.form.inner;
  const int row = stream.shape[inner];
  const int size = stream.shape[0] * stream.shape[1];
  const bool repeats = has_short_rows(stream) && threads * width % size == 0 &&
                       size % (target.wave_size * width) == 0;
  if (stream.form.far || stream.form.width < width || row % width != 0 ||
      threads * width % row != 0 || (size % (threads * width) != 0 && !repeats))
    return std::nullopt;
  return Layout::spread(stream.shape, inner, width, threads);
}

}  // namespace

Channel plan_channel(const Target& target, int threads, const PipelineOptions& options,
                     const Stream& stream) {
  int inner = stream.form.inner;
  if (options.engine == CopyEngine::Tma)
    return {stream, options.engine, SharedLayout::for_tma(stream.shape, inner, stream.dtype)};
  if (!stream.reader) fail("an atom that reads LDS itself needs the specialized schedule.");
  const auto reading = [&](int axis) {
    return plan_access(target, *stream.reader, axis, stream.dtype, Direction::Load);
  };

  Channel channel{stream, options.engine};
  if (channel.engine == CopyEngine::Direct) {
    // A stream that is not aligned for it, or that fits no whole number of loads, takes registers.
    const std::optional<Layout> copy = direct_copy(target, stream, threads);
    channel.engine = copy ? CopyEngine::Direct : CopyEngine::Registers;
    channel.copy = copy.value_or(Layout());
  }
  std::vector<SharedAccess> accesses = {reading(inner)};
  if (channel.engine == CopyEngine::Registers) {
    const int width = kChunkBytes / bytes(stream.dtype);
    if (accesses[0].width == 1 &&
        reading(1 - inner).width > 1) {  // the target has no transposing read
      channel.copy = transposing_copy(stream.shape, inner, width, threads);
      inner = 1 - inner;
      accesses[0] = reading(inner);
    } else {
      channel.copy = Layout::spread(stream.shape, inner, width, threads);
    }
    accesses.push_back(plan_access(target, channel.copy, inner, stream.dtype, Direction::Store));
  }
  channel.layout = SharedLayout::plain(stream.shape, inner, stream.dtype, options.pad);
  if (options.swizzle) channel.layout = swizzled_for(target, channel.layout, accesses);
  return channel;
}

PipelinePlan::PipelinePlan(const Target& target, int threads, const PipelineOptions& options,
                           const std::vector<Stream>& streams)
    : options(options), block_size(threads) {
  for (const Stream& stream : streams) phases = std::max(phases, stream.phase + 1);
  check_options(target, threads, options, phases);
  for (const Stream& stream : streams)
    channels.push_back(plan_channel(target, threads, options, stream));
  // Short rows take the most reads, so they come first, where an instruction's offset reaches.
  for (const bool first : {true, false}) {
    for (Channel& channel : channels) {
      if (has_short_rows(channel.stream) != first) continue;
      channel.offset = stage_bytes;
      stage_bytes += round_up(channel.layout.size_bytes(), kChunkBytes);
    }
  }
  lds_bytes = stage_bytes * options.stages;
  if (options.schedule != Schedule::Specialized) return;
  lds_bytes += 2 * options.stages * kMbarrierBytes;
  block_size += kProducerThreads;
  lends_lds = false;
  for (const Channel& channel : channels)
    if (const int rows = tma_box(channel, options.cluster)[1]; rows > 256 || rows % 8 != 0)
      fail("one TMA copy moves a multiple of 8 rows up to 256, not {}.", rows);
}

std::array<int, 2> tma_box(const Channel& channel, int cluster) {
  return {channel.layout.row_bytes / bytes(channel.layout.dtype),
          channel.layout.rows() / (channel.stream.common ? cluster : 1)};
}

std::unique_ptr<Pipeline> Pipeline::make(const Team& team, const PipelinePlan& plan) {
  return plan.options.schedule == Schedule::Specialized ? make_specialized(team, plan)
                                                        : make_cooperative(team, plan);
}

Pipeline::Pipeline(const Team& team, PipelinePlan plan)
    : team_(team),
      b_(team.builder()),
      plan_(std::move(plan)),
      lds_(b_.allocate_lds(plan_.lds_bytes, 1024)) {}

void Pipeline::run(const std::function<void()>& work, const std::function<void()>& finish) {
  work();
  finish();
}

std::vector<Operand> Pipeline::tiles_of(int phase, Value base) const {
  std::vector<Operand> tiles;
  for (const Channel& channel : plan_.channels)
    if (channel.stream.phase == phase)
      tiles.emplace_back(SharedTile{base, channel.offset, channel.layout});
  return tiles;
}

}  // namespace rocke::tile
