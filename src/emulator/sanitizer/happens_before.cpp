#include "emulator/sanitizer/happens_before.h"

#include <algorithm>

#include "emulator/program.h"
#include "emulator/wave.h"

namespace rocke::emu {
namespace {

constexpr size_t number_of(AccessStream stream) { return static_cast<size_t>(stream); }
constexpr size_t kScalarWrites = number_of(AccessStream::ScalarWrites);

}  // namespace

void HappensBefore::Knowledge::join(const Knowledge& other) {
  join_times(local, other.local);
  observed.join(other.observed);
  acquired.join(other.acquired);
  released.join(other.released);
}

void HappensBefore::reset(uint32_t workgroup, size_t waves) {
  workgroup_ = workgroup;
  waves_.assign(waves, {});
  arriving_ = barrier_ = lds_atomics_ = {};
  flags_.clear();
}

HappensBefore::Order HappensBefore::order(const Wave& wave, const AccessRecord& earlier,
                                          AccessStream stream) const {
  const bool local = earlier.workgroup == workgroup_;
  if (local && static_cast<int>(earlier.wave) == wave.index) {
    // Vector accesses do not queue behind scalar ones.
    const bool overtakes = stream == AccessStream::ScalarWrites &&
                           wave.op->queue != Queue::Scalar &&
                           earlier.time > completed(wave)[kScalarWrites];
    return overtakes ? Order::None : Order::Visible;
  }
  const auto slot = static_cast<uint32_t>(earlier.wave * kStreams + number_of(stream));
  const auto acquired = [&](const Knowledge& knowledge) {
    return (local && slot < knowledge.local.size() && earlier.time <= knowledge.local[slot]) ||
           earlier.time <= knowledge.acquired.at(earlier.workgroup, slot);
  };
  const WaveState& state = waves_[wave.index];
  if (acquired(state.known))
    return !model_.split_workgroups || acquired(state.visible) ? Order::Visible : Order::Acquired;
  return earlier.time <= state.known.observed.at(earlier.workgroup, slot) ? Order::Observed
                                                                          : Order::None;
}

bool HappensBefore::precedes(const Wave& wave, const AccessRecord& earlier,
                             AccessStream stream) const {
  const Coherence& access = wave.op->coherence;
  const bool cached =
      access.reads && access.scope == Scope::None && access.stream != AccessStream::Scalar;
  return order(wave, earlier, stream) >= (access.scope == Scope::Device ? Order::Observed
                                          : cached                      ? Order::Visible
                                                                        : Order::Acquired);
}

uint32_t HappensBefore::stamp(const Wave& wave) {
  const Op& op = *wave.op;
  WaveState& state = waves_[wave.index];
  if (!wave.cached_store) state.before_cached_store = state.latest[kScalarWrites];
  return state.latest[number_of(op.coherence.stream)] = wave.counters.issued(*op.queue);
}

bool HappensBefore::is_published(const Wave& wave, uint32_t time) const {
  return time <= waves_[wave.index].published[number_of(wave.op->coherence.stream)];
}

// Scalar loads count as complete, since not every target's fences wait for them.
HappensBefore::OwnTimes HappensBefore::completed(const Wave& wave) const {
  const WaveState& state = waves_[wave.index];
  const OwnTimes& latest = state.latest;
  const uint32_t written = wave.cached_store ? state.before_cached_store : latest[kScalarWrites];
  return {std::min(latest[0], wave.counters.completed(Queue::VectorLoad)),
          std::min(latest[1], wave.counters.completed(Queue::VectorStore)), latest[2],
          std::min(written, wave.counters.completed(Queue::Scalar))};
}

// `times` with the wave's own replaced.
VectorClock HappensBefore::local_clock(const Wave& wave, Times times, const OwnTimes& own) const {
  times.resize(waves_.size() * kStreams);
  std::ranges::copy(own, &times[size_t{kStreams} * wave.index]);
  return {workgroup_, std::move(times)};
}

// A write-back releases the wave's own earlier accesses once it has waited for them.
void HappensBefore::finish_write_back(const Wave& wave) {
  WaveState& state = waves_[wave.index];
  OwnTimes own = completed(wave);
  for (size_t i = 0; i < kStreams; ++i) own[i] = std::min(own[i], state.written_back[i]);
  if (own == state.released) return;
  state.released = own;
  state.known.released.join(local_clock(wave, {}, own));
}

void HappensBefore::release_to_workgroup(const Wave& wave, Knowledge& to) {
  WaveState& state = waves_[wave.index];
  finish_write_back(wave);
  to.join(state.known);
  if (state.latest == OwnTimes{}) return;
  state.published = state.latest;
  const OwnTimes done = completed(wave);
  OwnTimes own = model_.split_workgroups ? done : state.latest;
  own[kScalarWrites] = done[kScalarWrites];  // they do not pass through the vector cache
  to.local.resize(waves_.size() * kStreams);
  uint32_t* times = &to.local[size_t{kStreams} * wave.index];
  for (size_t i = 0; i < kStreams; ++i) times[i] = std::max(times[i], own[i]);
}

VectorClock HappensBefore::release_to_device(const Wave& wave) {
  WaveState& state = waves_[wave.index];
  if (model_.needs_write_back) {
    finish_write_back(wave);
    return state.known.released;
  }
  state.published = state.latest;
  VectorClock clock = state.known.observed;
  clock.join(local_clock(wave, state.known.local, completed(wave)));
  return clock;
}

void HappensBefore::arrive(const Wave& wave) { release_to_workgroup(wave, arriving_); }

void HappensBefore::pass_barrier(const Wave& wave) { waves_[wave.index].known.join(barrier_); }

void HappensBefore::lds_atomic(const Wave& wave, bool returns) {
  release_to_workgroup(wave, lds_atomics_);
  if (returns) waves_[wave.index].known.join(lds_atomics_);
}

void HappensBefore::control_caches(const Wave& wave) {
  const Coherence& control = wave.op->coherence;
  WaveState& state = waves_[wave.index];
  if (control.writes_back && model_.needs_write_back) {
    state.published = state.written_back = state.latest;
    state.known.released.join(state.known.observed);
    state.known.released.join(local_clock(wave, state.known.local, {}));
  }
  // gfx11 has an instruction for each of these, and LLVM's releases differ in which comes first.
  if (control.invalidates_shared) {
    state.known.acquired = state.known.observed;
    state.visible.acquired = state.visible.observed;
  }
  if (control.invalidates_nearest) state.visible = state.known;
}

void HappensBefore::synchronize(const Wave& wave, std::span<const LineBytes> places,
                                GlobalShadow& shadow) {
  if (!model_.reads_atomically) return;
  const Coherence& access = wave.op->coherence;
  const bool in_workgroup = waves_.size() > 1, in_device = access.scope != Scope::Workgroup;
  Knowledge local;
  VectorClock remote;
  if (access.writes && in_workgroup) release_to_workgroup(wave, local);
  if (access.writes && in_device) remote = release_to_device(wave);
  Knowledge& known = waves_[wave.index].known;
  for (const LineBytes place : places) {
    if (access.reads && in_workgroup) flags_.acquire(place, known);
    if (access.reads && in_device) shadow.flags(place.line).acquire(place, known.observed);
    if (access.writes && in_workgroup) flags_.release(place, local, access.updates);
    if (access.writes && in_device) shadow.flags(place.line).release(place, remote, access.updates);
  }
}

}  // namespace rocke::emu
