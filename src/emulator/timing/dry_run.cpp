#include "emulator/timing/dry_run.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "emulator/control_flow.h"
#include "emulator/timing/loop_skip.h"

namespace rocke::emu {
namespace {

// What the host spends, against a scalar instruction.
constexpr uint64_t kVectorEffort = 12, kMemoryEffort = 30, kRunEffort = 2, kWaveEffort = 1000;
// A slice that is out of date may never end, so it is looked at this often.
constexpr uint64_t kEffortBetweenLooks = 1 << 18;
constexpr uint64_t kEffortOfTurn = 1 << 19;
constexpr uint64_t kIterationsBeforeSkip = 4, kEffortBeforeSkip = 4000;
constexpr size_t kLongestWait = 256;  // in runs

uint64_t mix(uint64_t hash, const void* data, size_t bytes) {
  return hash * 31 + std::hash<std::string_view>{}({static_cast<const char*>(data), bytes});
}

void replace_zeros(Wave& wave, const Op& load) {
  constexpr uint32_t kOrdinary = 0x3c3c3c3c;  // between 0.01 and 2 in every type of float
  for (const RegisterRange& range : load.writes)
    for (int reg = range.first; reg < range.end(); ++reg)
      for (const int lane : EachLane{wave.exec()})
        if (uint32_t& word = wave.v(reg)[lane]; word == 0)
          word = kOrdinary & static_cast<uint32_t>(low_bits(8 * std::min<int>(load.bytes, 4)));
}

}  // namespace

struct DryRun::Walker {
  enum class State : uint8_t { Absent, Running, Polling, AtBarrier, Ended };
  // What a wave had when it last took a branch backwards.
  struct Lap {
    uint64_t loads = 0, instructions = 0, registers = 0, memory = 0;
    int repeats = 0;
    uint64_t taken = 0, next_skip = kIterationsBeforeSkip, next_effort = kEffortBeforeSkip;
  };

  void count(const Run& run, int64_t times) {
    instructions += times * (run.last - run.first + 1);
    for (const auto& [op, by] : {std::pair(run.first, times), std::pair(run.last + 1, -times)}) {
      if (changes[op] == 0) touched.push_back(op);
      changes[op] += by;
    }
  }

  Path path() {
    std::ranges::sort(touched);
    touched.erase(std::ranges::unique(touched).begin(), touched.end());
    Path result;
    for (const uint32_t op : touched)
      if (changes[op] != 0) result.changes.push_back({op, changes[op]});
    return result;
  }

  void clear() {
    for (const uint32_t op : touched) changes[op] = 0;
    for (const uint32_t op : visited) visits[op] = 0;
    touched.clear();
    visited.clear();
    laps.clear();
    tickets.clear();
    runs = loads = instructions = effort = polled_address = polls = 0;
  }

  const Run& recent(uint64_t back) const { return history[(runs - 1 - back) % history.size()]; }

  Wave wave;
  State state = State::Absent;
  uint64_t first_exec = 0;
  std::vector<int64_t> changes;  // as in Path, for every op
  std::vector<uint32_t> visits;  // of the run that starts at each op
  std::vector<uint32_t> touched, visited;
  std::array<Run, kLongestWait> history{};
  uint64_t runs = 0, loads = 0, instructions = 0, effort = 0;
  uint64_t polled_address = 0, polls = 0;  // of its last atomic reads
  std::map<uint32_t, Lap> laps;            // by branch
  std::map<uint64_t, uint64_t> tickets;    // how many it has taken, by address
};

DryRun::DryRun(const Dispatch& dispatch, uint64_t slots, const UnwrittenArrays& unwritten)
    : dispatch_(dispatch),
      program_(dispatch.program),
      slots_(slots),
      unwritten_(unwritten),
      group_(dispatch, nullptr),
      walkers_(dispatch.waves()),
      run_ends_(program_.ops.size()),
      masked_(program_.ops.size()),
      path_slice_(find_slice(program_, Goal::Path, masked_)) {
  for (auto i = static_cast<uint32_t>(run_ends_.size()); i-- > 0;)
    run_ends_[i] = ends_run(program_.ops[i]) ? i : run_ends_[i + 1];
  group_.lds.reset(dispatch_.lds_bytes, false);
  for (Walker& walker : walkers_) {
    walker.changes.resize(program_.ops.size() + 1);
    walker.visits.resize(program_.ops.size());
  }
}

DryRun::~DryRun() = default;

DryRun::Paths DryRun::count(uint64_t workgroup, uint64_t effort, bool every_wave) {
  watch_ = nullptr;
  slice_ = &path_slice_;
  Paths paths;
  for (bool stale = true; stale;) {
    start(workgroup, every_wave || path_slice_.uses_lds);
    const uint64_t limit = effort_ + effort;
    do {
      paths.complete = run(std::min(limit, effort_ + kEffortBetweenLooks));
      stale = refresh_slices();
      stale = std::exchange(more_takers_, false) || stale;
    } while (!stale && !paths.complete && effort_ < limit);
    if (stale) fault_.reset();
  }
  for (Walker& walker : walkers_)
    if (walker.state != Walker::State::Absent) paths.waves.push_back(walker.path());
  return paths;
}

void DryRun::observe(uint64_t workgroup, const Watch& watch) {
  refresh_slices();
  if (!address_slice_) address_slice_ = find_slice(program_, Goal::PathAndAddresses, masked_);
  watch_ = &watch;
  slice_ = &*address_slice_;
  start(workgroup, true);
  if (run(effort_ + watch.effort)) return;
  slice_ = &path_slice_;
  run(effort_ + watch.further_effort);
}

// Returns whether the slice for paths has changed.
bool DryRun::refresh_slices() {
  if (!std::exchange(newly_masked_, false)) return false;
  address_slice_.reset();
  const ProgramSlice before = std::exchange(path_slice_, find_slice(program_, Goal::Path, masked_));
  return before.next != path_slice_.next;
}

void DryRun::start(uint64_t workgroup, bool every_wave) {
  workgroup_ = workgroup;
  turn_end_ = kEffortOfTurn;
  if (slice_->uses_lds) group_.lds.reset(dispatch_.lds_bytes, false);
  for (size_t i = 0; i < walkers_.size(); ++i) {
    Walker& walker = walkers_[i];
    walker.state = Walker::State::Absent;
    if (!every_wave && i != 0 && i + 1 != walkers_.size()) continue;
    walker.clear();
    walker.state = Walker::State::Running;
    walker.wave.group = &group_;
    walker.wave.index = static_cast<int>(i);
    initialize_wave(walker.wave, dispatch_, dispatch_.workgroup_id(workgroup),
                    slice_->uses_scratch);
    if (slice_->uses_scratch) effort_ += walker.wave.scratch.size() / 32;
    walker.first_exec = walker.wave.exec();
    effort_ += kWaveEffort * program_.descriptor.vgprs / 512 + kWaveEffort / 10;
  }
}

// Returns whether every wave has ended.
bool DryRun::run(uint64_t until) {
  using enum Walker::State;
  const auto change = [&](Walker::State from) {
    bool any = false;
    for (Walker& walker : walkers_) {
      any = any || walker.state == from;
      if (walker.state == from) walker.state = Running;
    }
    return any;
  };
  const auto next_turn = [&] {
    if (!change(Running)) return false;
    turn_end_ += kEffortOfTurn;
    return true;
  };
  do {
    for (Walker& walker : walkers_) {
      try {
        while (walker.state == Running && effort_ < until && walker.effort < turn_end_) {
          const uint64_t before = effort_;
          take_run(walker);
          walker.effort += effort_ - before;
        }
      } catch (const Finding& finding) {
        const Site site{workgroup_, walker.wave.index, walker.wave.op};
        if (!fault_) fault_.emplace(finding.kind, describe(dispatch_, site, finding));
        walker.state = Ended;
      }
      if (walker.state == Running && effort_ >= until) return false;
    }
  } while (next_turn() || change(Polling) || change(AtBarrier));
  return true;
}

void DryRun::take_run(Walker& walker) {
  Wave& wave = walker.wave;
  const uint32_t first = wave.next, last = run_ends_[first], visit = walker.visits[first];
  const bool watched = watch_ && visit < watch_->visits;
  if (watched && walker.visits[first]++ == 0) walker.visited.push_back(first);
  effort_ += kRunEffort;

  uint64_t exec = wave.exec();
  uint32_t same_exec_since = first;
  for (uint32_t i = first;; ++i) {
    if (!watched) i = slice_->next[i];
    wave.op = &program_.ops[i];
    if (watched) show(wave, visit);
    if (i == last) break;
    if (!slice_->needs(i)) continue;
    if (wave.op->relative || wave.op->skippable) wave.op = program_.resolve(*wave.op, wave);
    if (wave.op) execute(walker, *wave.op);
    if (wave.exec() == exec) continue;
    if (exec != walker.first_exec) mark_masked(same_exec_since, i);
    exec = wave.exec();
    same_exec_since = i + 1;
  }
  if (exec != walker.first_exec) mark_masked(same_exec_since, last);

  const Op& op = program_.ops[last];
  wave.next = last + 1;
  walker.count({first, last, 0}, 1);
  if (op.kind == InstructionClass::End) {
    walker.state = Walker::State::Ended;
  } else if (op.kind == InstructionClass::Barrier) {
    walker.state = Walker::State::AtBarrier;
  } else {
    op.run(wave);
  }
  walker.history[walker.runs++ % kLongestWait] = {first, last, wave.next};
  if (wave.next <= last) {
    const bool loaded = std::exchange(walker.laps[last].loads, walker.loads) != walker.loads;
    if (loaded) {
      leave_if_waiting(walker, op);
    } else if (!watched && !slice_->uses_lds) {
      skip_if_long(walker, op);
    }
  }
  if (watched && wave.next != last + 1) watch_->jumped(wave.index);
}

void DryRun::show(Wave& wave, uint32_t visit) {
  const Op& op = *wave.op;
  effort_ += op.locate ? kMemoryEffort : 0;
  // An instruction that s_setvskip turns off is like one with no lanes.
  const uint64_t exec = wave.exec();
  if (op.skippable && (wave.mode & kModeSkip) != 0) wave.set_mask(isa::kExec, 0);
  watch_->step({wave, op, visit, slice_ != &path_slice_});
  wave.set_mask(isa::kExec, exec);
}

void DryRun::mark_masked(uint32_t first, uint32_t last) {
  if (masked_[first] && masked_[last]) return;
  std::fill(masked_.begin() + first, masked_.begin() + last + 1, true);
  newly_masked_ = true;
}

void DryRun::execute(Walker& walker, const Op& op) {
  Wave& wave = walker.wave;
  if (!op.locate) {
    effort_ += op.kind == InstructionClass::Scalar ? 1 : kVectorEffort;
    return run_in_slice(wave, op);
  }

  effort_ += op.kind == InstructionClass::ScalarMemory ? kVectorEffort : kMemoryEffort;
  walker.loads += !op.writes.empty();
  if (op.kind == InstructionClass::Lds) return op.run(wave);
  Addresses addresses;
  op.locate(wave, addresses);
  if (addresses.global_count == 0) return op.run(wave);
  const uint64_t address = addresses.global[0];
  if (op.memory == MemoryEffect::Store) return;
  const bool polls = op.coherence.reads_atomically() && !op.coherence.updates;
  if (polls)
    walker.polls = address == std::exchange(walker.polled_address, address) ? walker.polls + 1 : 0;
  if (op.memory == MemoryEffect::Atomic) return take_ticket(walker, op, address);
  op.run(wave);
  if (dispatch_.is_argument(address) || (watch_ && unwritten_.empty())) return;
  const uint64_t array = dispatch_.array_start(address);
  if (!watch_ && !polls) inputs_.insert(array);
  if (const auto found = unwritten_.find(array); found != unwritten_.end()) {
    reads_unwritten_ = true;
    if (found->second && op.kind == InstructionClass::VectorMemory) replace_zeros(wave, op);
  }
}

void DryRun::take_ticket(Walker& walker, const Op& op, uint64_t address) {
  if (op.writes.empty()) return;
  Wave& wave = walker.wave;
  took_tickets_ = took_tickets_ || !watch_;
  walker.polls = 0;  // it was a first guess for this
  uint64_t value = 0;
  if (dispatch_.memory.try_find(address, op.bytes, false))
    std::memcpy(&value, host_pointer(address), op.bytes);
  const int sign = op.mentions("atomic_sub") || op.mentions("atomic_dec") ? -1 : 1;
  const bool by_data =
      (op.mentions("atomic_add") && !op.mentions("_f")) || op.mentions("atomic_sub");
  if (by_data || op.mentions("atomic_inc") || op.mentions("atomic_dec")) {
    const RegisterRange data = op.reads.back();
    const int64_t step = !by_data ? 1
                         : data.vector()
                             ? int32_t(wave.v(data.first)[std::countr_zero(wave.exec())])
                             : int32_t(wave.s[data.first]);
    auto& [arrivals, takers] = counters_[address];
    const uint64_t rank = arrivals.try_emplace(workgroup_, arrivals.size()).first->second;
    const auto [taker, is_new] = takers.try_emplace(wave.index, takers.size());
    // A wave that has had a second ticket did not reckon with this one.
    const auto came_back = [&](const Walker& other) {
      const auto had = other.tickets.find(address);
      return had != other.tickets.end() && had->second > 1;
    };
    if (is_new && !watch_ && std::ranges::any_of(walkers_, came_back)) more_takers_ = true;
    const uint64_t round = rank + slots_ * walker.tickets[address]++;
    value += sign * step * (round * takers.size() + taker->second);
  }
  set_result(wave, op, value);
}

void DryRun::skip_if_long(Walker& walker, const Op& branch) {
  constexpr int64_t kWorthIt = 32;
  Walker::Lap& lap = walker.laps[branch.index];
  // A try costs some tens of iterations, and far more than those of a few scalar instructions.
  if (++lap.taken < lap.next_skip || walker.effort < lap.next_effort) return;
  const SkippedIterations skipped = skip_iterations(walker.wave, branch, program_, *slice_);
  for (const Run& run : skipped.runs) walker.count(run, skipped.count);
  effort_ += skipped.executed * kVectorEffort;
  lap.next_skip = lap.taken + (skipped.count >= kWorthIt ? kIterationsBeforeSkip : lap.taken);
  lap.next_effort = walker.effort + kEffortBeforeSkip;
}

uint64_t DryRun::hash_registers(Wave& wave) {
  uint64_t hash = mix(0, wave.s.data(), sizeof wave.s);
  for (const uint16_t reg : slice_->written)
    if (reg >= kFirstVector) hash = mix(hash, wave.v(reg), sizeof(Row));
  effort_ += slice_->written.size();
  return hash;
}

// How much of the program a wave may yet reach.
size_t DryRun::work_after(uint32_t op) {
  const auto [found, is_new] = work_after_.try_emplace(op);
  if (is_new)
    found->second =
        std::ranges::count(reachable(program_, {op}, [](const Op&) { return false; }), true);
  return found->second;
}

// A wave waits if it comes round a loop with a load and nothing has changed. One that counts its
// tries shows itself by reading one flag again and again, and doing little else. Of several ways
// out, it takes the one with the most work after it, since another is for giving up.
void DryRun::leave_if_waiting(Walker& walker, const Op& branch) {
  constexpr uint64_t kMostPolls = 16, kLongestPoll = 48;
  Wave& wave = walker.wave;
  Walker::Lap& lap = walker.laps[branch.index];
  const uint64_t length_of_lap =
      walker.instructions - std::exchange(lap.instructions, walker.instructions);
  if (length_of_lap > kLongestPoll) walker.polls = 0;
  const uint64_t registers = hash_registers(wave);
  lap.repeats = std::exchange(lap.registers, registers) == registers ? lap.repeats + 1 : 0;
  if (lap.repeats == 0 && walker.polls < kMostPolls) return;
  if (lap.repeats > 0 && (slice_->uses_lds || slice_->uses_scratch)) {
    uint64_t memory = mix(0, wave.scratch.data(), wave.scratch.size());
    if (slice_->uses_lds) memory = mix(memory, group_.lds.data(), group_.lds.size());
    effort_ += (wave.scratch.size() + group_.lds.size()) / sizeof(Row);
    if (std::exchange(lap.memory, memory) != memory && walker.polls < kMostPolls) {
      walker.state = Walker::State::Polling;  // another wave may be about to write LDS
      return;
    }
  }

  const uint64_t known = std::min<uint64_t>(walker.runs, kLongestWait);
  uint64_t length = 1;
  while (length < known && walker.recent(length).last != branch.index) ++length;
  const auto in_loop = [&](uint32_t op) {
    for (uint64_t i = 0; i < length; ++i)
      if (walker.recent(i).first <= op && op <= walker.recent(i).last) return true;
    return false;
  };
  const int64_t needless = lap.repeats > 0 ? lap.repeats : static_cast<int64_t>(kMostPolls);
  walker.state = Walker::State::Ended;  // unless the loop has a way out
  for (uint64_t i = 0; i < length; ++i) {
    const Run& run = walker.recent(i);
    walker.count(run, -needless);
    const Op& op = program_.ops[run.last];
    if (!op.target || !falls_through(op)) continue;
    const auto other = run.next == run.last + 1 ? program_.index_of(*op.target) : run.last + 1;
    if (!other || in_loop(*other)) continue;
    if (walker.state == Walker::State::Running && work_after(*other) <= work_after(wave.next))
      continue;
    wave.next = *other;
    walker.state = Walker::State::Running;
  }
  waited_ = true;
  lap = {.loads = walker.loads, .instructions = walker.instructions};
  walker.polls = 0;
}

}  // namespace rocke::emu
