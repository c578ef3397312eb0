// The plan of a set of rings, and the schedules in which the team fills them itself.
#include "tile/rings.h"

#include <algorithm>
#include <optional>

#include "support/error.h"
#include "support/numbers.h"
#include "tile/schedules.h"

namespace rocke::tile {
namespace {

void check_options(const Target& target, int threads, const RingOptions& options) {
  const bool specialized = options.schedule == Schedule::Specialized;
  const bool direct = options.engine == CopyEngine::Direct;
  if (specialized && !target.has(Feature::Mbarriers))
    fail("{} has no specialized schedule.", target.name);
  const bool asynchronous =
      options.engine == CopyEngine::Tma || options.engine == CopyEngine::Async;
  if (options.engine != CopyEngine::Registers && !(specialized ? asynchronous : direct))
    fail(
        "any schedule copies by registers, the specialized one also by tma or async, and the "
        "others also by direct.");
  if (direct && !target.has(Feature::DirectToLds))
    fail("{} has no loads into LDS. Copy through registers.", target.name);
  const bool ping_pong = options.schedule == Schedule::PingPong;
  if (ping_pong && (!target.has(Feature::Mfma) || threads % (2 * target.wave_size) != 0))
    fail("ping-pong needs a target with MFMA and an even number of waves.");
  const bool single = options.schedule == Schedule::Single;
  const int fewest = single || specialized ? 1 : ping_pong && direct ? 3 : 2;
  const int most = single ? 1 : 8;
  if (options.stages < fewest || options.stages > most)
    fail("this schedule takes {} to {} stages, not {}.", fewest, most, options.stages);
}

Channel plan_ring(const Target& target, int threads, const RingOptions& options, const Ring& ring) {
  const Stream& stream = ring.stream;
  const bool specialized = options.schedule == Schedule::Specialized;
  if (ring.supply == Supply::OnceInLanes) {
    if (specialized || !stream.reader) fail("the specialized schedule keeps every tile in LDS.");
    return {stream, CopyEngine::Registers, {}, 0, stream.reader.value_or(Layout())};
  }
  if (stream.shape[0] == 1)  // a vector needs no swizzle
    return {stream, specialized ? options.engine : CopyEngine::Registers,
            SharedLayout::plain(stream.shape, 1, stream.dtype), 0,
            Layout::spread(stream.shape, 1, 1, specialized ? kProducerThreads : threads)};
  const bool once = ring.supply == Supply::OnceInLds;
  if (!specialized)
    return plan_channel(target, threads, {.engine = once ? CopyEngine::Registers : options.engine},
                        stream);
  Channel channel = plan_channel(target, threads, {.engine = CopyEngine::Tma}, stream);
  channel.engine =
      once && options.engine == CopyEngine::Registers ? CopyEngine::Async : options.engine;
  const auto [rows, columns] = stream.shape;
  const int width = kChunkBytes / bytes(stream.dtype);
  if (stream.form.inner != 1 || stream.form.width < width || rows % 16 != 0 || rows > 256)
    fail(
        "the specialized schedule copies 16 to 256 rows, 16 at a time, in aligned pieces of {} "
        "elements.",
        width);
  // A thread's pieces are whole periods of the swizzle apart, so they share one address.
  channel.copy = {{{8, 1, width}, {16, 0, 1}},
                  {{width, 1, 1}, {columns / (8 * width), 1, 8 * width}, {rows / 16, 0, 16}}};
  return channel;
}

// After turn t the buffers of t are refilled, and the registers fetch the turn after that.
//
// Under ping-pong half the waves take one more barrier at the start, so on each SIMD one wave has
// its turn while the other does vector work and copies. The early half ends turn t while the late
// half still reads it, and so refills the buffers of t - 1. Loads into LDS need only scalar
// instructions, which are free beside the products, so both halves start those within turn t.
class TeamRings : public Rings {
 public:
  TeamRings(const Team& team, const RingPlan& plan)
      : Rings(team, plan), staged_(plan.rings.size()) {}

  Carried carried() override {
    Carried all;
    if (!turn_) return all;
    for (size_t i = 0; i < staged_.size(); ++i)
      if (!plan_.once(i)) all = all + staged_[i].carried();
    return all + Carried{&turn_};
  }

  void feed(Value, std::vector<Source> sources, const std::function<void()>& consume) override {
    sources_ = std::move(sources);
    turn_ = b_.integer(0);
    fetch(turn_);
    for (size_t i = 0; i < staged_.size(); ++i) {
      if (!plan_.once(i)) continue;
      staged_[i] = load(team_, window(i, turn_), plan_.channels[i].copy);
      if (plan_.rings[i].supply == Supply::OnceInLds) store(team_, buffer(i, turn_), staged_[i]);
    }
    const int stages = plan_.options.stages;
    for (int turn = 0; turn + 1 < stages; ++turn) fill(b_.integer(turn));
    const Value late = ping_pong() ? team_.group(team_.threads() / 2) : Value();
    if (ping_pong()) {
      ahead_ = fills_in_turn() ? b_.integer(stages - 1) : late + (stages - 1);
      wait(0);
      b_.branch(late > 0, carried(), [&] {
        if (!fills_in_turn()) fill(b_.integer(stages - 1));
        team_.sync();
      });
    } else {
      ahead_ = b_.integer(stages);
      fill(b_.integer(stages - 1));
      if (stages > 1) publish(0);
    }
    consume();
    if (ping_pong()) b_.when(equal(late, 0), [&] { team_.sync(); });
    wait(0);
    turn_ = {};
  }

  void begin_turn() override {
    team_.fence_schedule();
    if (plan_.options.stages == 1) publish(0);
    if (!ping_pong()) return;
    team_.sync();
    b_.op(Opcode::SetPriority, {}, {1});
    team_.fence_schedule();
  }

  void end_turn() override {
    if (fills_in_turn()) fill(turn_ + ahead_);
    team_.fence_schedule();
    if (ping_pong()) b_.op(Opcode::SetPriority, {}, {0});
    publish(std::max(0, plan_.options.stages - 2));
    team_.fence_schedule();
    if (!fills_in_turn()) fill(turn_ + ahead_);
    team_.fence_schedule();
    turn_ = turn_ + 1;
  }

  Operand acquire(size_t ring) override {
    if (plan_.rings[ring].supply == Supply::OnceInLanes) return staged_[ring];
    return buffer(ring, turn_);
  }

  void release(size_t) override {}

 private:
  bool ping_pong() const { return plan_.options.schedule == Schedule::PingPong; }
  bool fills_in_turn() const { return ping_pong() && plan_.options.engine == CopyEngine::Direct; }

  // Whether the ring has a tile for the turn that this engine copies.
  bool copies(size_t ring, Value turn, CopyEngine engine) const {
    return !plan_.once(ring) && plan_.channels[ring].engine == engine &&
           b_.constant_of(turn).value_or(1) >= plan_.lag(ring);
  }

  Window window(size_t ring, Value step) const {
    return sources_[ring](step, team_, plan_.channels[ring].copy);
  }

  void fetch(Value turn) {
    // All windows come first, since making one may wait for a load.
    std::vector<std::pair<size_t, Window>> windows;
    for (size_t i = 0; i < staged_.size(); ++i)
      if (copies(i, turn, CopyEngine::Registers))
        windows.emplace_back(i, window(i, turn - plan_.lag(i)));
    for (const auto& [i, from] : windows) staged_[i] = load(team_, from, plan_.channels[i].copy);
  }

  // The stores come first, since LLVM makes a store wait for all loads into LDS.
  void fill(Value turn) {
    const std::vector<Channel>& channels = plan_.channels;
    for (size_t i = 0; i < staged_.size(); ++i)
      if (copies(i, turn, CopyEngine::Registers))
        store(team_, buffer(i, turn), convert(staged_[i], channels[i].stream.dtype));
    for (size_t i = 0; i < staged_.size(); ++i)
      if (copies(i, turn, CopyEngine::Direct))
        copy_direct(team_, wave_, channels[i], window(i, turn - plan_.lag(i)), buffer(i, turn));
    const std::optional<int64_t> known = b_.constant_of(turn);
    fetch(known ? b_.integer(*known + 1) : turn + 1);
  }

  // Waits for the loads into LDS of all but the last `fills`.
  void wait(int fills) const {
    int loads = 0;
    for (const Channel& channel : plan_.channels) loads += direct_loads_of(team_.target(), channel);
    if (loads > 0) b_.op(Opcode::WaitLoads, {}, {std::min(fills * loads, 63)});
  }

  void publish(int fills) const {
    wait(fills);
    team_.sync();
  }

  Value wave_ = team_.wave();
  Value turn_, ahead_;
  std::vector<Source> sources_;
  std::vector<Tile> staged_;  // by ring: the tile on its way through registers
};

}  // namespace

RingPlan::RingPlan(const Target& target, int threads, const RingOptions& options,
                   std::vector<Ring> all)
    : options(options), rings(std::move(all)), block_size(threads) {
  check_options(target, threads, options);
  for (size_t i = 0; i < rings.size(); ++i) {
    channels.push_back(plan_ring(target, threads, options, rings[i]));
    channels[i].offset = lds_bytes;
    lds_bytes = round_up(lds_bytes + stages(i) * stage_bytes(i),
                         options.schedule == Schedule::Specialized ? 1024 : kChunkBytes);
  }
  if (options.schedule != Schedule::Specialized) return;
  barriers = lds_bytes;
  lds_bytes += static_cast<int>(rings.size()) * 2 * options.stages * kMbarrierBytes;
  block_size += kProducerThreads;
}

int RingPlan::stage_bytes(size_t ring) const {
  return rings[ring].supply == Supply::OnceInLanes ? 0 : channels[ring].layout.size_bytes();
}

std::unique_ptr<Rings> Rings::make(const Team& team, const RingPlan& plan) {
  if (plan.options.schedule == Schedule::Specialized) return make_specialized(team, plan);
  return std::make_unique<TeamRings>(team, plan);
}

Rings::Rings(const Team& team, RingPlan plan)
    : team_(team),
      b_(team.builder()),
      plan_(std::move(plan)),
      lds_(b_.allocate_lds(plan_.lds_bytes, 1024)) {}

SharedTile Rings::buffer(size_t ring, Value count) const {
  const Channel& channel = plan_.channels[ring];
  const int stages = plan_.stages(ring);
  if (stages == 1) return {lds_, channel.offset, channel.layout};
  Value offset = count % stages * plan_.stage_bytes(ring);
  // Or LLVM would take the remainder apart, and keep a counter for each address.
  if (!is_power_of_two(stages) && team_.target().has(Feature::Amdgpu)) offset = ir::uniform(offset);
  return {ir::advance(lds_, offset), channel.offset, channel.layout};
}

void Rings::spread_reads(std::initializer_list<Product> products) const {
  constexpr int kMatrixOps = 0x8;
  constexpr int kLdsReads = 0x100;
  constexpr int kRegistersAhead = 24;
  if (!team_.target().has(Feature::Amdgpu)) return;
  const auto slots = [&](size_t ring) {
    return plan_.channels[ring].stream.reader.value_or(Layout()).slot_count();
  };
  // Each product's and each read's place, as the registers read that come before it.
  std::vector<std::pair<int, int>> order;
  int start = 0;
  for (const auto& [mma, b, a] : products) {
    std::vector read = {b};
    if (a && plan_.rings[*a].supply != Supply::OnceInLanes) read.push_back(*a);
    int registers = 0;
    for (const size_t ring : read) registers += slots(ring) * bytes(mma->atom().input) / 4;
    const auto add = [&](int kind, size_t ring, int width, int lead) {
      for (int slot = 0; slot < slots(ring); slot += width)
        order.emplace_back(start + slot * registers / slots(ring) - lead, kind);
    };
    for (const size_t ring : read) {
      const Channel& channel = plan_.channels[ring];
      const SharedAccess access =
          plan_access(team_.target(), channel.stream.reader.value_or(Layout()),
                      channel.layout.inner, channel.stream.dtype, Direction::Load);
      add(kLdsReads, ring, access.width, kRegistersAhead);
    }
    add(kMatrixOps, b, count(mma->atom().b.slots), 0);
    start += registers;
  }
  std::ranges::sort(order);
  for (const auto& [place, kind] : order) b_.op(Opcode::SchedGroupBarrier, {}, {kind, 1, 0});
}

SharedTile transposed(SharedTile tile) {
  std::swap(tile.layout.shape[0], tile.layout.shape[1]);
  tile.layout.inner = 1 - tile.layout.inner;
  return tile;
}

}  // namespace rocke::tile
