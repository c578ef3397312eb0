#include "emulator/workgroup.h"

#include <algorithm>

#include "emulator/sanitizer/shipped_hazards.h"
#include "emulator/sanitizer/undefined.h"
#include "support/text.h"

namespace rocke::emu {
namespace {

using State = Wave::State;

}  // namespace

Workgroup::Workgroup(const Dispatch& dispatch, GlobalShadow* shadow, WarningLog* log)
    : dispatch(dispatch), sanitize(dispatch.options.sanitize), waves_(dispatch.waves()), log_(log) {
  for (const FaultKind kind : dispatch.options.warn) warned_ |= bit_of(kind);
  if (shadow) global_races.emplace(dispatch.program, *shadow);
}

uint64_t Workgroup::state_bytes(const Dispatch& dispatch) {
  const Descriptor& descriptor = dispatch.program.descriptor;
  const uint64_t wave = sizeof(Wave) + 2 * sizeof(Row) * descriptor.vgprs +
                        uint64_t{2} * descriptor.wave_size * dispatch.scratch_bytes;
  return sizeof(Workgroup) + wave * dispatch.waves() + uint64_t{2} * dispatch.lds_bytes +
         RaceDetector::most_bytes(dispatch.lds_bytes, dispatch.waves());
}

void Workgroup::start(uint64_t number) {
  number_ = number;
  cut_short_ = false;
  random_ = {dispatch.options.seed.value_or(0) ^ number * 0x2545f4914f6cdd1d};
  current_ = waves_.size() - 1;
  barriers_completed_ = 0;
  lds.reset(dispatch.lds_bytes, sanitize);
  if (sanitize) races.reset(dispatch.lds_bytes, waves_.size());
  if (global_races) global_races->start(number, waves_.size());

  for (size_t i = 0; i < waves_.size(); ++i) {
    Wave& wave = waves_[i];
    wave.group = this;
    wave.index = static_cast<int>(i);
    initialize_wave(wave, dispatch, dispatch.workgroup_id(number));
  }
}

Wave* Workgroup::pick_wave() {
  const size_t first = dispatch.options.seed ? random_.below(waves_.size()) : current_ + 1;
  for (size_t i = 0; i < waves_.size(); ++i) {
    const size_t candidate = (first + i) % waves_.size();
    if (waves_[candidate].state != State::Running) continue;
    current_ = candidate;
    return &waves_[candidate];
  }
  return nullptr;
}

Workgroup::Slice Workgroup::run(uint64_t limit) {
  constexpr uint64_t kLongestRandomTurn = 200, kLongestPostponement = 1'000'000;
  Slice slice;
  while (slice.instructions < limit) {
    Wave* wave = pick_wave();
    if (!wave) break;
    uint64_t turn = limit - slice.instructions;
    if (dispatch.options.seed) {
      turn = std::min(turn, 1 + random_.below(kLongestRandomTurn));
    } else if (warns_of(FaultKind::Race)) {
      // A race that is let past should go as it mostly does on a GPU, whose waves keep in step.
      turn = 1;
    }
    slice.instructions += run_wave(*wave, turn);
  }

  const Wave* waiting = nullptr;
  bool running = false;
  for (Wave& wave : waves_) {
    if (wave.state == State::Yielded) {
      slice.polling = true;
      wave.state = State::Running;
    }
    running = running || wave.state == State::Running;
    if (wave.state == State::AtBarrier && !waiting) waiting = &wave;
  }
  if (postponed_) {
    instructions_postponed_ += slice.instructions;
    if (!running || instructions_postponed_ > kLongestPostponement) throw KernelFault(*postponed_);
  }
  if (!running && waiting) {
    std::vector<int> absent;
    for (const Wave& wave : waves_)
      if (wave.state != State::Ended && wave.barriers_signalled <= barriers_completed_)
        absent.push_back(wave.index);
    cut_short(*waiting,
              {FaultKind::Deadlock,
               format("every wave waits at a barrier that wave {} never signalled", join(absent))});
  }
  slice.ended = !running;
  slice.cut_short = cut_short_;
  if (slice.ended && global_races) global_races->end();
  return slice;
}

void Workgroup::step(Wave& wave) {
  wave.op = &dispatch.program.ops[wave.next++];
  reported_ = excused_ = 0;
  if (wave.op->relative || wave.op->skippable) [[unlikely]] {
    const Op* resolved = dispatch.program.resolve(*wave.op, wave);
    if (!resolved) return;
    wave.op = resolved;
  }
  const Op& op = *wave.op;
  if (!sanitize) return op.run(wave);

  wave.counters.check(wave);
  for (const Hazard& hazard : wave.hazards.check(op, dispatch.program.arch))
    report_hazard(wave, hazard);
  if (op.queue && !op.flat) wave.counters.issue(*op.queue, op, wave.exec());
  if (op.pure) {
    run_tracking_undefined(wave, op);
  } else {
    op.run(wave);
  }
}

uint64_t Workgroup::run_wave(Wave& wave, uint64_t limit) {
  uint64_t executed = 0;
  try {
    for (; executed < limit && wave.state == State::Running; ++executed) step(wave);
  } catch (const Finding& finding) {
    if (finding.kind == FaultKind::Race || finding.kind == FaultKind::MissingWait)
      throw fault(wave, finding);
    if (finding.kind != FaultKind::Uninitialized) {
      cut_short(wave, finding);
      return executed;
    }
    // A value may be undefined only because another wave has yet to write it. The others run on,
    // and if they show that race, it is the cause to report.
    if (!postponed_) postponed_ = fault(wave, finding);
    wave.state = State::Faulted;
  }
  return executed;
}

void Workgroup::report_hazard(const Wave& wave, const Hazard& hazard) {
  const Arch& arch = dispatch.program.arch;
  const auto make = [&] { return Finding{FaultKind::Hazard, explain(hazard), -1, hazard.first}; };
  const bool strict = dispatch.options.strict.value_or(false) && !warns_of(FaultKind::Hazard);
  if (strict || !is_shipped(hazard, *wave.op, arch)) return report(wave, FaultKind::Hazard, make);
  if (!log_ || !is_new(uint64_t{1} << (32 + static_cast<int>(hazard.rule)))) return;
  count(log_->shipped(hazard.rule), wave, [&] {
    Finding finding = make();
    finding.what += format(". AMD's own kernels for {} do the same", arch.name);
    return finding;
  });
}

void Workgroup::cut_short(const Wave& wave, Finding finding, const char* whole) {
  if (postponed_) throw KernelFault(*postponed_);
  if (!warns_of(finding.kind)) throw fault(wave, finding);
  if (log_)
    count(log_->ending_at(finding.kind, wave.op->index), wave, [&] {
      finding.what += format(". The {} ends here, with its work undone", whole);
      return finding;
    });
  for (Wave& each : waves_) each.state = State::Ended;
  cut_short_ = true;
}

void Workgroup::give_up(std::string what, const char* whole) {
  cut_short(waves_[current_], {FaultKind::Deadlock, std::move(what)}, whole);
  if (global_races) global_races->end();
}

bool Workgroup::signal_barrier(Wave& wave) {
  const bool first = std::ranges::none_of(
      waves_, [&](const Wave& other) { return other.barriers_signalled > barriers_completed_; });
  if (wave.barriers_signalled > barriers_completed_)
    throw Finding{FaultKind::Deadlock, "signals a barrier a second time before it has completed"};
  ++wave.barriers_signalled;
  if (sanitize) races.arrive(wave);
  if (global_races) global_races->order.arrive(wave);
  complete_barrier_if_ready();
  return first;
}

void Workgroup::wait_at_barrier(Wave& wave) {
  // A workgroup of one wave has no barrier: both halves do nothing.
  if (waves_.size() == 1) return;
  wave.state = State::AtBarrier;
  if (wave.barriers_passed < barriers_completed_) pass_barrier(wave);
}

void Workgroup::end_wave(Wave& wave) {
  wave.state = State::Ended;
  wave.counters.wait({0, 0, 0, 0});
  if (sanitize) races.arrive(wave);
  if (global_races) global_races->order.arrive(wave);
  complete_barrier_if_ready();
}

// Waves meet by arrival, wherever in the code they are, and an ended wave no longer counts.
void Workgroup::complete_barrier_if_ready() {
  bool any = false;
  for (const Wave& wave : waves_) {
    const bool arrived = wave.barriers_signalled > barriers_completed_;
    if (!arrived && wave.state != State::Ended) return;
    any = any || arrived;
  }
  if (!any) return;
  ++barriers_completed_;
  if (sanitize) races.complete_barrier();
  if (global_races) global_races->order.complete_barrier();
  for (Wave& wave : waves_)
    if (wave.state == State::AtBarrier) pass_barrier(wave);
}

void Workgroup::pass_barrier(Wave& wave) {
  wave.barriers_passed = barriers_completed_;
  wave.state = State::Running;
  if (sanitize) races.pass_barrier(wave);
  if (global_races) global_races->order.pass_barrier(wave);
}

KernelFault Workgroup::fault(const Wave& wave, const Finding& finding) const {
  return {finding.kind, describe(dispatch, site_of(wave), finding)};
}

}  // namespace rocke::emu
