#include "tile/pipeline.h"

#include <algorithm>

#include "support/error.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"

namespace rocke::tile {
namespace {

constexpr int kMostStages = 32;  // one wave sets up their barriers
constexpr int kMbarrierBytes = 8;

void check_engine(const Target& target, const PipelineOptions& options) {
  if (options.engine == CopyEngine::Tma && !target.has(Feature::Tma))
    fail("{} has no TMA.", target.name);
  if (options.engine == CopyEngine::Async && !target.has(Feature::Ptx))
    fail("{} has no cp.async. Copy through registers.", target.name);
  if (options.engine == CopyEngine::Direct && !target.has(Feature::DirectToLds))
    fail("{} has no loads into LDS. Copy through registers.", target.name);
  if (options.pad < 0 || options.pad > 256 || options.pad % 8 != 0)
    fail("LDS rows are padded by a multiple of 8 elements up to 256, not {}.", options.pad);
  if (options.pad != 0 && options.engine == CopyEngine::Direct)
    fail("loads into LDS write whole rows side by side, and cannot pad them. Use the swizzle.");
}

void check_schedule(const Target& target, const PipelinePlan& plan) {
  const PipelineOptions& options = plan.options;
  const int threads = plan.consumer.threads;
  if (plan.specialized() && !target.has(Feature::Mbarriers))
    fail("{} has no barriers in LDS, which the specialized schedule needs.", target.name);
  const bool staggers = options.schedule == Schedule::Lockstep && !plan.consumer.spaced &&
                        options.engine == CopyEngine::Direct && options.stages > 2;
  if (options.alternate && (!(plan.specialized() || staggers) || threads % kProducerThreads != 0))
    fail(
        "alternate needs the specialized schedule, and a multiple of 4 waves; or lockstep with "
        "copy=direct and 3 stages or more.");
  if (options.cluster != 1 &&
      (options.cluster != 2 || !plan.specialized() || options.engine != CopyEngine::Tma))
    fail("a cluster has 1 workgroup, or 2 under the specialized schedule with TMA; not {}.",
         options.cluster);
  const bool ping_pong = options.schedule == Schedule::PingPong;
  if (ping_pong && !target.has(Feature::Amdgpu))
    fail(
        "{} has no priorities among waves, which ping-pong needs. Use the specialized schedule "
        "with alternate.",
        target.name);
  if (ping_pong && threads % (2 * target.wave_size) != 0)
    fail("ping-pong needs an even number of waves, not {}.", threads / target.wave_size);
  // One half still reads a turn's buffers when the other needs the next.
  const int fewest = ping_pong && plan.phases == 1 ? 2 : 1;
  if (options.stages < fewest || options.stages > kMostStages)
    fail("this schedule takes {} to {} stages, not {}.", fewest, kMostStages, options.stages);
}

void check_channels(const Target& target, const PipelinePlan& plan) {
  int registers = 0;
  bool common = false;
  for (const Channel& channel : plan.channels) {
    registers += plan.register_sets * channel.copy.slot_count() * bytes(channel.stream.dtype) / 4;
    common |= channel.stream.common;
    if (channel.stream.in_registers &&
        (plan.register_sets < 2 || plan.options.schedule != Schedule::Lockstep))
      fail(
          "an operand goes straight to registers only in lockstep, with copy=registers and 3 "
          "stages or more.");
    if (channel.engine != CopyEngine::Tma || channel.stream.vector) continue;
    if (const int rows = tma_box(channel, plan.options.cluster)[1]; rows > 256 || rows % 8 != 0)
      fail("one TMA copy moves a multiple of 8 rows up to 256, not {}.", rows);
  }
  if (plan.options.cluster > 1 && !common)
    fail("this kernel's workgroups have no tiles in common, so it takes no cluster.");
  if (plan.register_sets > 1 && registers >= target.max_registers)
    fail("{} stages would hold {} registers of each thread; {} has {}. Use fewer stages.",
         plan.options.stages, registers, target.name, target.max_registers);
}

// Places the ring's buffers from `start`, and gives their end.
int lay_out(PipelinePlan& plan, Ring& ring, int start) {
  if (ring.supply == Supply::OnceInRegisters) return start;
  // TMA writes at multiples of 128 bytes, and its swizzle repeats after 1024.
  const bool by_tma = plan.options.engine == CopyEngine::Tma;
  // Short rows take the most reads, so they come first, where an instruction's offset reaches.
  bool words = false;
  int period = 1;  // of the swizzles that the hardware applies to an address
  for (const bool first : {true, false}) {
    for (const size_t stream : ring.streams) {
      Channel& channel = plan.channels[stream];
      if (channel.stream.in_registers || (!by_tma && has_short_rows(channel.stream)) != first)
        continue;
      words |= channel.stream.words;
      if ((by_tma || !channel.stream.reader) && !channel.stream.words && !channel.stream.vector) {
        period = std::max(period, 8 * channel.layout.row_bytes);
        ring.buffer_bytes = round_up(ring.buffer_bytes, 8 * channel.layout.row_bytes);
      }
      channel.offset = start + ring.buffer_bytes;
      ring.buffer_bytes += round_up(channel.layout.size_bytes(), by_tma ? 128 : kChunkBytes);
    }
  }
  ring.buffer_bytes = round_up(ring.buffer_bytes, by_tma && words ? 1024 : period);
  return round_up(start + ring.buffers * ring.buffer_bytes,
                  by_tma || plan.specialized() ? 1024 : kChunkBytes);
}

}  // namespace

PipelinePlan::PipelinePlan(const Target& target, const Consumer& consumer,
                           const PipelineOptions& options, const std::vector<Stream>& streams)
    : consumer(consumer),
      options(options),
      buffers(options.stages),
      block_size(consumer.threads + (specialized() ? kProducerThreads : 0)) {
  for (const Stream& stream : streams) phases = std::max(phases, stream.phase + 1);
  check_engine(target, options);
  check_schedule(target, *this);
  const int copiers = specialized() ? kProducerThreads : consumer.threads;
  for (const Stream& stream : streams) {
    ensure(stream.phase == 0 || (options.schedule == Schedule::PingPong && !consumer.spaced),
           "only tiles that are read ahead into registers outlast their phase");
    ensure(consumer.spaced || (stream.supply == Supply::EachStep && stream.ring == 0),
           "turns that are back to back have one ring");
    rings.resize(std::max(rings.size(), stream.ring + 1));
    Ring& ring = rings[stream.ring];
    ring.streams.push_back(channels.size());
    ring.supply = stream.supply;
    ring.atom_reads |= !stream.reader;
    lag = std::max(lag, ring.lag());
    channels.push_back(plan_channel(target, copiers, options, stream));
  }
  // More buffers would not start a load into registers any sooner. More registers do, if the loop
  // is unrolled so that each load stays in those that it was started in.
  if (consumer.unrolls && !specialized() && options.stages > 2 &&
      std::ranges::count(channels, CopyEngine::Registers, &Channel::engine) ==
          std::ssize(channels)) {
    buffers = 2;
    register_sets = options.stages - 1;
  }
  check_channels(target, *this);

  for (Ring& ring : rings) {
    if (!ring.once()) ring.buffers = buffers;
    if (const int own = channels[ring.streams[0]].stream.buffers; own > 0) {
      ensure(specialized() && rings.size() > 1 && own <= buffers, "a ring has its own barriers");
      ring.buffers = own;
    }
    barriers = lay_out(*this, ring, barriers);
  }
  const int rows = specialized()                       ? 2 * static_cast<int>(rings.size())
                   : options.engine == CopyEngine::Tma ? 1
                                                       : 0;
  lds_bytes = barriers + rows * buffers * kMbarrierBytes;
}

std::unique_ptr<Pipeline> Pipeline::make(const Team& team, const PipelinePlan& plan) {
  return plan.specialized() ? make_specialized(team, plan) : make_cooperative(team, plan);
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

SharedTile Pipeline::buffer(size_t stream, Value index) const {
  const Ring& ring = ring_of(stream);
  Value offset = index * ring.buffer_bytes;
  // Or LLVM would take the remainder apart, and keep a counter for each address.
  if (!is_power_of_two(ring.buffers) && team_.target().has(Feature::Amdgpu))
    offset = ir::uniform(offset);
  return {ring.buffers == 1 ? lds_ : ir::advance(lds_, offset), channel(stream).offset,
          channel(stream).layout};
}

Value Pipeline::barrier(size_t row, Value stage) const {
  return ir::advance(
      lds_, (stage + static_cast<int>(row) * plan_.buffers) * kMbarrierBytes + plan_.barriers);
}

bool Pipeline::has_words(size_t ring) const {
  return std::ranges::any_of(plan_.rings[ring].streams,
                             [&](size_t i) { return channel(i).stream.words; });
}

void Pipeline::expect(Value barrier, const std::vector<size_t>& streams) const {
  int size = 0;
  for (const size_t stream : streams)
    if (channel(stream).engine == CopyEngine::Tma) size += channel(stream).layout.size_bytes();
  b_.op(Opcode::MbarrierExpect, {barrier, b_.integer(size)});
}

void Pipeline::spread_reads(std::initializer_list<Product> products) const {
  constexpr int kMatrixOps = 0x8;
  constexpr int kLdsReads = 0x100;
  constexpr int kRegistersAhead = 24;
  if (!team_.target().has(Feature::Amdgpu)) return;
  const auto slots = [&](size_t stream) {
    return channel(stream).stream.reader.value_or(Layout()).slot_count();
  };
  // Each product's and each read's place, as the registers read that come before it.
  std::vector<std::pair<int, int>> order;
  int start = 0;
  for (const auto& [mma, b, a] : products) {
    std::vector read = {b};
    if (a && ring_of(*a).supply != Supply::OnceInRegisters) read.push_back(*a);
    int registers = 0;
    for (const size_t stream : read) registers += slots(stream) * bytes(mma->atom().input) / 4;
    const auto add = [&](int kind, size_t stream, int width, int lead) {
      for (int slot = 0; slot < slots(stream); slot += width)
        order.emplace_back(start + slot * registers / slots(stream) - lead, kind);
    };
    for (const size_t stream : read) {
      const Channel& each = channel(stream);
      const SharedAccess access =
          plan_access(team_.target(), each.stream.reader.value_or(Layout()), each.layout.inner,
                      each.stream.dtype, Direction::Load);
      add(kLdsReads, stream, access.width, kRegistersAhead);
    }
    add(kMatrixOps, b, count(mma->atom().b.slots), 0);
    start += registers;
  }
  std::ranges::sort(order);
  for (const auto& [place, kind] : order) b_.op(Opcode::SchedGroupBarrier, {}, {kind, 1, 0});
}

}  // namespace rocke::tile
