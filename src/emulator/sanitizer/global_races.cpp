#include "emulator/sanitizer/global_races.h"

#include <bit>
#include <optional>

#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

// How many records of one sort from other workgroups a line keeps, beyond one for each byte.
constexpr int kMostSharers = 16;

uint64_t whole_dwords(uint64_t bytes) {
  return (bytes & bytes >> 1 & bytes >> 2 & bytes >> 3 & 0x1111'1111'1111'1111) * 15;
}

const char* noun_of(const Coherence& access) {
  if (access.updates) return "an atomic update";
  if (access.looks_atomic()) return access.writes ? "an atomic store" : "an atomic load";
  return access.writes ? "a write" : "a read";
}

// One instruction's access to one line.
class LineVisit {
 public:
  LineVisit(const Wave& wave, const HappensBefore& order, GlobalShadow& shadow,
            const GlobalAccess& access, size_t place)
      : wave_(wave),
        program_(wave.group->dispatch.program),
        mine_(wave.op->coherence),
        order_(order),
        shadow_(shadow),
        access_(access),
        place_(place),
        bytes_(access.places()[place].bytes),
        line_(shadow.line(access.places()[place].line)) {}

  void run(uint32_t time) {
    const bool fresh = line_.empty();
    for (const AccessRecord& other : line_)
      if ((other.bytes & bytes_) != 0) compare(other);
    const uint64_t stored = fresh ? 0 : retire();
    record(time, bytes_ & ~stored, false);
    record(time, stored, true);
    if (!fresh) line_.sweep();
    if (through_scalar_cache()) line_.set_scalar_cached();
  }

 private:
  const Coherence& coherence(const AccessRecord& record) const {
    return program_.ops[record.op].coherence;
  }
  bool same_workgroup(const AccessRecord& other) const {
    return other.workgroup == order_.workgroup();
  }
  bool same_wave(const AccessRecord& other) const {
    return same_workgroup(other) && static_cast<int>(other.wave) == wave_.index;
  }
  bool precedes(const AccessRecord& other) const {
    return order_.precedes(wave_, other, coherence(other).stream);
  }
  bool through_scalar_cache() const {
    return mine_.reads && mine_.stream == AccessStream::Scalar && mine_.scope == Scope::None;
  }
  uint64_t changed() {
    if (!changed_) changed_ = mine_.updates ? bytes_ : access_.changed_bytes(place_);
    return *changed_;
  }

  void compare(const AccessRecord& other) {
    const Coherence& theirs = coherence(other);
    if (!mine_.writes && !theirs.writes) return;
    const Scope needed = same_workgroup(other) ? Scope::Workgroup : Scope::Device;
    const auto atomic = [&](const Coherence& one, const Coherence& against) {
      return one.scope >= needed || (one.may_be_atomic && against.reads_atomically());
    };
    if (atomic(mine_, theirs) && atomic(theirs, mine_)) return;
    if (!precedes(other)) {
      if (const uint64_t racing = racing_bytes(other)) report(other, racing, advice(other));
    }
    if (through_scalar_cache()) check_scalar_cache(other);
  }

  // Of the bytes that it shares with an access that nothing orders, those where that matters.
  uint64_t racing_bytes(const AccessRecord& other) {
    const Coherence& theirs = coherence(other);
    uint64_t racing = other.bytes & bytes_;
    if (mine_.widened || theirs.widened) racing = whole_dwords(racing);
    // To store what the launch has stored already changes nothing for anyone.
    if (mine_.stores() && (theirs.stores() || (!theirs.writes && other.after_store)))
      racing &= changed();
    const bool both_may_be_atomic = mine_.writes_atomically() && theirs.writes_atomically() &&
                                    (mine_.may_be_atomic || theirs.may_be_atomic);
    bool later = true;
    for (const AccessRecord& third : line_) {
      if (racing == 0) break;
      later = later && &third != &other;
      if ((third.bytes & racing) == 0) continue;
      const Coherence& its = coherence(third);
      // Stores to what is read atomically are atomic, where their code cannot say.
      const bool polled = both_may_be_atomic && its.reads_atomically();
      // An atomic write comes before any atomic read that saw it, with no fence.
      const bool seen = later && theirs.writes_atomically() && its.reads_atomically();
      // Stores that are not ordered have one value, so a read needs to follow only one.
      const bool one_value = !mine_.writes && theirs.stores() && its.stores();
      if (polled || ((seen || one_value) && precedes(third))) racing &= ~third.bytes;
    }
    return racing;
  }

  // The scalar cache does not see writes, and its misses do not queue behind the wave's stores.
  void check_scalar_cache(const AccessRecord& write) const {
    const Queue queue = *program_.ops[write.op].queue;
    const Coherence& theirs = coherence(write);
    const bool own_cache =
        same_wave(write) && theirs.stream == AccessStream::ScalarWrites && theirs.stores();
    if (write.scalar_cached && !own_cache && !program_.model.invalidates_scalar_cache)
      report(write, write.bytes & bytes_,
             "The scalar cache may still hold what was there before. Use a vector load");
    if (same_wave(write) && write.time > wave_.counters.completed(queue))
      report(write, write.bytes & bytes_,
             "A scalar load may overtake the wave's own write. Use a vector load");
  }

  // Takes from the records what this access makes needless, and what a line has no room for.
  // Returns those of its bytes that hold what an earlier store put there.
  uint64_t retire() {
    // With no acquire in the kernel, a write races with all other workgroups' reads or with none.
    const bool plain_read = !mine_.writes && (mine_.scope == Scope::None || mine_.guess);
    const int room = plain_read && !program_.model.acquires ? 0 : kMostSharers;
    int sharers = 0;
    uint64_t stored = 0, kept = 0, unseen = 0;
    for (AccessRecord& other : line_) {
      const Coherence& theirs = coherence(other);
      const uint64_t shared = other.bytes & bytes_;
      // An atomic write goes with the atomic read that vouched for it.
      uint64_t dropped = theirs.writes_atomically() ? shared & unseen : 0;
      if (theirs == mine_ && !same_workgroup(other)) {
        // A running workgroup may yet read what it stored.
        if (++sharers > room && (shared & kept) != 0 &&
            !(mine_.stores() && shadow_.is_running(other.workgroup))) {
          dropped |= shared & kept;
          if (theirs.reads_atomically() && !theirs.guess) unseen |= dropped;
        }
        kept |= other.bytes;
      }
      if (shared == 0) continue;
      // Others may know only of a wave's first store of a value.
      if (theirs == mine_ && same_wave(other) && (!mine_.stores() || other.after_store))
        dropped = shared;
      const bool replaced = theirs.writes ? !theirs.reads : other.after_store;
      if (mine_.stores() && replaced && (shared & changed()) != 0) {
        dropped = shared;
      } else if (theirs.stores()) {
        stored |= shared;
      }
      other.bytes &= ~dropped;
    }
    return mine_.stores() || plain_read ? stored : 0;
  }

  void record(uint32_t time, uint64_t bytes, bool after_store) {
    if (bytes == 0) return;
    const bool scalar_cached = mine_.writes && line_.scalar_cached();
    // The rounds of a loop share a record, while nothing can tell them apart.
    for (AccessRecord& other : line_) {
      if ((other.bytes & bytes) != 0) break;
      if (other.op != wave_.op->index || !same_wave(other)) continue;
      if (other.bytes == 0 || other.after_store != after_store ||
          other.scalar_cached != scalar_cached || order_.is_published(wave_, other.time))
        break;
      other.bytes |= bytes;
      return;
    }
    line_.add({bytes, order_.workgroup(), time, wave_.op->index, static_cast<uint32_t>(wave_.index),
               after_store, scalar_cached, 0});
  }

  const char* advice(const AccessRecord& other) const {
    const Coherence& theirs = coherence(other);
    const HappensBefore::Order order = order_.order(wave_, other, theirs.stream);
    if (theirs.stream == AccessStream::ScalarWrites && same_workgroup(other))
      return "A scalar write needs a wait, and a store needs glc or s_dcache_wb before that wait. "
             "Another wave then needs a barrier";
    if (order == HappensBefore::Order::Acquired)
      return "This wave's cache may hold the old value: it needs an acquire fence first";
    if (order == HappensBefore::Order::Observed)
      return "That access was released, but no acquire fence follows the atomic that saw its flag";
    if (mine_.looks_atomic() != theirs.looks_atomic()) return "Make both atomic, or order them";
    if (!same_workgroup(other))
      return "Use atomics, or order them with a release fence, an atomic flag and an acquire fence";
    return program_.model.split_workgroups
               ? "They need a barrier between them, before which that wave waits for its access"
               : "They need a barrier between them";
  }

  void report(const AccessRecord& other, uint64_t bytes, const char* remedy) const {
    wave_.group->report(wave_, FaultKind::Race, [&] { return finding(other, bytes, remedy); });
  }

  Finding finding(const AccessRecord& other, uint64_t bytes, const char* remedy) const {
    const uint64_t address =
        access_.places()[place_].line * LineBytes::kSize + std::countr_zero(bytes);
    const char* verb = mine_.updates ? "updates" : mine_.writes ? "writes" : "reads";
    return {
        .kind = FaultKind::Race,
        .what = format("{}{} {}, which races with {} by {}. {}",
                       mine_.looks_atomic() ? "atomically " : "", verb,
                       wave_.group->dispatch.memory.describe(address), noun_of(coherence(other)),
                       same_wave(other)        ? "the same wave"
                       : same_workgroup(other) ? "another wave"
                                               : "another workgroup",
                       remedy),
        .lane = wave_.op->queue == Queue::Scalar ? -1 : access_.lane_at(place_, address),
        .other = &program_.ops[other.op],
        .other_wave = static_cast<int>(other.wave),
        .other_workgroup = same_workgroup(other) ? std::nullopt : std::optional(other.workgroup)};
  }

  const Wave& wave_;
  const Program& program_;
  const Coherence& mine_;
  const HappensBefore& order_;
  GlobalShadow& shadow_;
  const GlobalAccess& access_;
  size_t place_;
  uint64_t bytes_;
  GlobalShadow::Line line_;
  std::optional<uint64_t> changed_;
};

}  // namespace

uint64_t GlobalAccess::changed_bytes(size_t place) const {
  const uint64_t first = places_[place].line * LineBytes::kSize;
  uint64_t changed = 0;
  for (const int lane : EachLane{lanes_[place]}) {
    for (uint32_t i = 0; i < sizes_[lane]; ++i) {
      const uint64_t address = addresses_[lane] + i;
      if (address - first >= LineBytes::kSize) continue;
      const auto byte = static_cast<uint8_t>(data_[i / 4 * kRow + lane] >> (shift_ + i % 4 * 8));
      changed |= uint64_t{byte != *host_pointer(address)} << (address - first);
    }
  }
  return changed;
}

int GlobalAccess::lane_at(size_t place, uint64_t address) const {
  for (const int lane : EachLane{lanes_[place]})
    if (address - addresses_[lane] < sizes_[lane]) return lane;
  return -1;
}

void GlobalRaceDetector::start(uint64_t workgroup, size_t waves) {
  order.reset(static_cast<uint32_t>(workgroup), waves);
  shadow_.set_running(order.workgroup(), true);
}

GlobalShadow::Lock GlobalRaceDetector::check(const Wave& wave, const GlobalAccess& access) {
  const std::span<const LineBytes> places = access.places();
  uint64_t shards = 0;
  for (const LineBytes place : places) shards |= uint64_t{1} << GlobalShadow::shard_of(place.line);
  GlobalShadow::Lock lock(shadow_, shards);
  const Coherence& coherence = wave.op->coherence;
  if (coherence.reads_atomically() || coherence.writes_atomically())
    order.synchronize(wave, places, shadow_);
  const uint32_t time = order.stamp(wave);
  for (size_t place = 0; place < places.size(); ++place)
    LineVisit(wave, order, shadow_, access, place).run(time);
  return lock;
}

}  // namespace rocke::emu
