#include "tile/copy_engines.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

#include "support/error.h"
#include "support/numbers.h"

namespace rocke::tile {
namespace {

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

// Bytes that a lane moves with one load into LDS.
int direct_bytes(const Target& target, const Stream& stream) {
  return target.has(Feature::DirectToLds16) && !has_short_rows(stream) ? 16 : 4;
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

// Over the panels that TMA would write. With 128 threads, the pieces of one are whole periods of
// the swizzle apart, so they share one address.
Layout panel_copy(const SharedLayout& layout, int threads) {
  const int inner = layout.inner;
  const int width = kChunkBytes / bytes(layout.dtype);
  const int along = layout.row_bytes / kChunkBytes;
  const int across = std::gcd(layout.rows(), threads / along);
  return {{{along, inner, width}, {across, 1 - inner, 1}, {threads / along / across, 0, 0}},
          {{width, inner, 1},
           {layout.panels(), inner, along * width},
           {layout.rows() / across, 1 - inner, across}}};
}

CopyEngine engine_for(const Target& target, int threads, const PipelineOptions& options,
                      const Stream& stream) {
  using enum CopyEngine;
  CopyEngine engine = options.engine;
  if (stream.words && engine == Tma) return Async;
  // Producers have no registers to spare for a tile that comes once, and the team has.
  if (stream.supply >= Supply::Once && engine != Tma)
    engine = options.schedule == Schedule::Specialized ? Async : Registers;
  if (engine == Direct && (stream.vector || !direct_copy(target, stream, threads)))
    return Registers;
  const int run = std::gcd(stream.form.width, stream.shape[stream.form.inner]);
  return engine == Async && run * bytes(stream.dtype) < 4 ? Registers : engine;
}

// The hardware writes lanes side by side, so the swizzle goes on the address that each reads.
void copy_direct(const Team& team, Value wave, const Channel& channel, const Window& from,
                 const SharedTile& to) {
  const Target& target = team.target();
  const int inner = channel.layout.inner;
  const int size = bytes(channel.layout.dtype);
  const int lane_bytes = direct_bytes(target, channel.stream);
  const Point own = team.origin(channel.copy);
  // Waves that a small tile has no use for repeat the others' loads, so that all count alike.
  const int waves = channel.layout.size_bytes() / (target.wave_size * lane_bytes);
  if (waves * target.wave_size < team.threads()) wave = wave % waves;
  const Value start = ir::advance(to.base, wave * (target.wave_size * lane_bytes));
  const Value column = own[inner] ^ swizzle(channel.layout, own[1 - inner]) / size;
  for (int slot = 0; slot < channel.copy.slot_count(); slot += lane_bytes / size) {
    const Coord at = place(channel.copy.slots(), slot);
    const int row = at[1 - inner];
    Point thread = own;
    thread[inner] = is_power_of_two(team.threads() * lane_bytes / channel.layout.row_bytes)
                        ? column ^ channel.layout.swizzle(row) / size
                        : own[inner] ^ swizzle(channel.layout, own[1 - inner] + row) / size;
    const Place source = from.locate(thread, at);
    team.builder().op(lane_bytes == 16 ? Opcode::BufferToLds16 : Opcode::BufferToLds4,
                      {source.memory, source.offset,
                       ir::advance(start, to.offset + row * channel.layout.pitch())});
  }
}

// A piece is all inside the matrix or all outside, and then no byte is read and zeros are written.
void copy_async(const Team& team, const Channel& channel, const Window& from,
                const SharedTile& to) {
  Builder& b = team.builder();
  const int size = bytes(from.dtype);
  const int width =
      channel.copy.run_length(to.layout.inner, std::gcd(from.form.width, to.layout.pitch() / size));
  const Point thread = team.origin(channel.copy);
  const std::vector<Value> addresses = run_addresses(team, to, channel.copy, width);
  // Threads that a small tile has no use for repeat the first ones, and must not write.
  const int needed = from.shape[0] * from.shape[1] / channel.copy.slot_count();
  const Value takes_part =
      needed < team.threads() ? team.thread() % team.threads() < needed : b.integer(1, DType::I1);
  b.when(takes_part, [&] {
    for (int run = 0; run < std::ssize(addresses); ++run) {
      const Place piece = from.locate(thread, place(channel.copy.slots(), run * width));
      b.op(Opcode::CopyAsync,
           {addresses[run], ir::advance(piece.memory, piece.offset),
            select(piece.inside, b.integer(int64_t{width} * size), 0)},
           {int64_t{width} * size});
    }
  });
}

// Of a common stream, each workgroup of a cluster copies its share of the rows to all.
void copy_by_tma(const Copiers& by, const Channel& channel, const Window& from,
                 const SharedTile& to) {
  Builder& b = by.team.builder();
  const bool common = channel.stream.common && by.cluster > 1;
  const auto [columns, rows] = tma_box(channel, by.cluster);
  const Value row = common ? b.op(Opcode::BlockIdX) % by.cluster * rows : b.integer(0);
  const Value start = ir::advance(to.base, row * to.layout.pitch());
  for (int panel = 0; panel < to.layout.panels(); ++panel) {
    std::array<Value, 4> at = from.map_origin;
    at[0] = at[0] + panel * columns;
    at[1] = at[1] + row;
    Value tap = from.map_tap;
    if (!from.map_panels.empty()) std::tie(at[0], tap) = std::tuple_cat(from.map_panels.at(panel));
    std::vector<Value> operands = {from.map, ir::pack(at),
                                   ir::advance(start, to.offset + panel * to.layout.panel_bytes()),
                                   by.barrier};
    if (tap) {
      ensure(!common, "the patches of a convolution are not shared by a cluster");
      operands.push_back(convert(slice(tap, 0), DType::I16));
      operands.push_back(convert(slice(tap, 1), DType::I16));
      b.op(ir::opcode("tma_load_patches"), operands);
      continue;
    }
    if (common) operands.push_back(b.integer((1 << by.cluster) - 1, DType::I16));
    b.op(common ? Opcode::TmaMulticast : Opcode::TmaLoad, operands);
  }
}

}  // namespace

Channel plan_channel(const Target& target, int threads, const PipelineOptions& options,
                     const Stream& stream) {
  const CopyEngine engine = engine_for(target, threads, options, stream);
  int inner = stream.form.inner;
  if (stream.supply == Supply::OnceInRegisters) {
    if (engine == CopyEngine::Tma || options.schedule == Schedule::Specialized || !stream.reader)
      fail("TMA and the specialized schedule keep every tile in LDS.");
    return {stream, engine, {}, stream.reader.value_or(Layout())};
  }
  if (stream.in_registers) return {stream, engine, {}, stream.reader.value_or(Layout())};
  if (stream.vector)
    return {stream, engine, SharedLayout::plain(stream.shape, 1, stream.dtype),
            Layout::spread(stream.shape, 1, 1, threads)};
  if (engine == CopyEngine::Tma || !stream.reader) {
    if (!options.swizzle || options.pad != 0)
      fail("TMA, and an atom that reads LDS itself, need swizzle=yes and pad=0.");
    const int row_bytes = std::gcd(stream.shape[inner] * bytes(stream.dtype), 128);
    const bool narrow = stream.narrow_panels && (stream.reader || row_bytes > kChunkBytes);
    const SharedLayout layout =
        SharedLayout::for_tma(stream.shape, inner, stream.dtype, narrow ? row_bytes : 128);
    return {stream, engine, layout, panel_copy(layout, threads)};
  }

  const auto reading = [&](int axis) {
    return plan_access(target, *stream.reader, axis, stream.dtype, Direction::Load);
  };
  const int width = (stream.words ? 4 : kChunkBytes) / bytes(stream.dtype);
  Layout copy = Layout::spread(stream.shape, inner, width, threads);
  if (engine == CopyEngine::Direct) copy = direct_copy(target, stream, threads).value_or(Layout());
  // Where the target has no transposing read, registers can transpose on the way in.
  if (engine == CopyEngine::Registers && !stream.words && reading(inner).width == 1 &&
      reading(1 - inner).width > 1) {
    copy = transposing_copy(stream.shape, inner, width, threads);
    inner = 1 - inner;
  }
  std::vector<SharedAccess> accesses = {reading(inner)};
  if (engine == CopyEngine::Registers || engine == CopyEngine::Async)
    accesses.push_back(plan_access(target, copy, inner, stream.dtype, Direction::Store));
  const SharedLayout plain = SharedLayout::plain(stream.shape, inner, stream.dtype, options.pad);
  const bool swizzles = options.swizzle && !(stream.words && bytes(stream.dtype) == 4);
  return {stream, engine, swizzles ? swizzled_for(target, plain, accesses) : plain, copy};
}

std::optional<Shape> direct_shape(const Target& target, Stream stream, int threads) {
  const int inner = stream.form.inner;
  stream.shape[inner] = static_cast<int>(std::bit_ceil(static_cast<unsigned>(stream.shape[inner])));
  const int rows =
      threads * direct_bytes(target, stream) / (stream.shape[inner] * bytes(stream.dtype));
  stream.shape[1 - inner] = round_up(stream.shape[1 - inner], std::max(rows, 1));
  return direct_copy(target, stream, threads) ? std::optional(stream.shape) : std::nullopt;
}

std::array<int, 2> tma_box(const Channel& channel, int cluster) {
  return {channel.layout.row_bytes / bytes(channel.layout.dtype),
          channel.layout.rows() / (channel.stream.common ? cluster : 1)};
}

void start_copy(const Copiers& by, const Channel& channel, const Window& from,
                const SharedTile& to) {
  switch (channel.engine) {
    case CopyEngine::Direct: return copy_direct(by.team, by.wave, channel, from, to);
    case CopyEngine::Async: return copy_async(by.team, channel, from, to);
    case CopyEngine::Tma: return copy_by_tma(by, channel, from, to);
    default: return copy_elements(by.team, from, to);
  }
}

Tile widened(const Tile& tile, DType to) {
  if (tile.dtype() == to) return tile;
  const Target& target = *tile.chunks()[0].builder->target();
  const auto pair_of = [&](Value two) {
    if (to != DType::BF16 ||
        (target.has(Feature::Amdgpu) && target.has(Feature::PackedConversions)))
      return convert(two, to);
    // Nothing is rounded, so these are the upper halves.
    const Value halves = bitcast(convert(two, DType::F32), ir::Type::vector(DType::I16, 4));
    return bitcast(ir::pack(std::array{slice(halves, 1), slice(halves, 3)}),
                   ir::Type::vector(to, 2));
  };
  return map(tile, [&](Value bytes) {
    if (bytes.type().count % 4 != 0) return convert(bytes, to);
    // Bytes are cut from their words in pairs, or LLVM would take them apart and join them again.
    const Value words = bitcast(bytes, ir::Type::vector(DType::I32, bytes.type().count / 4));
    std::vector<Value> pairs;
    for (int i = 0; i < words.type().count; ++i) {
      const Value word = bytes.builder->op(Opcode::Opaque, {slice(words, i)});
      for (const Value half : {word, word >> 16})
        pairs.push_back(
            pair_of(bitcast(convert(half, DType::I16), ir::Type::vector(tile.dtype(), 2))));
    }
    return ir::pack(pairs);
  });
}

// Loads into LDS end in order. Other loads among them only make this wait for more.
void wait_for_copies(const Team& team, const PipelinePlan& plan, int steps) {
  int loads = 0;
  for (const Channel& channel : plan.channels)
    if (channel.engine == CopyEngine::Direct)
      loads += channel.copy.slot_count() * bytes(channel.stream.dtype) /
               direct_bytes(team.target(), channel.stream);
  if (loads > 0) team.builder().op(Opcode::WaitLoads, {}, {std::min(steps * loads, 63)});
  if (plan.options.engine == CopyEngine::Async)
    team.builder().op(Opcode::CopyAsyncWait, {}, {std::min(steps, 15)});
}

}  // namespace rocke::tile
