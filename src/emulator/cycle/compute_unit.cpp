#include "emulator/cycle/compute_unit.h"

#include <algorithm>
#include <array>
#include <limits>

#include "emulator/cycle/pipes.h"
#include "support/error.h"

namespace rocke::emu {
namespace {

using Class = InstructionClass;
constexpr Cycle kNever = std::numeric_limits<Cycle>::max();

Cost matrix_cost(const Op& op, const Arch& arch, const CycleConstants::Issue& issue) {
  if (!arch.has(Trait::Mfma)) {
    const int cycles = op.mentions("iu4")                         ? issue.wmma_4
                       : op.instruction.mnemonic.ends_with("f16") ? issue.wmma_16
                                                                  : issue.wmma_8;
    return {Port::Vector, issue.period, cycles, cycles, cycles + issue.vector_latency - 1};
  }
  // [schedule] Products of f64 run in the vector ALU. [profiler] An MFMA of 8 cycles leaves it 4.
  const int cycles = 4 * op.matrix.passes;
  const bool f64 = op.matrix.unit == MatrixShape::Unit::Double;
  const int vector = f64 ? cycles : std::min(issue.matrix_read, cycles / 2);
  return {Port::Vector, issue.period, vector, cycles, cycles};
}

// The earliest time at which an instruction could issue, and what sets it.
struct Obstacle {
  Cycle until = 0;
  Stall cause = Stall::None;

  void include(Cycle time, Stall why) {
    if (time > until) *this = {time, why};
  }
};

struct Resident {
  const WaveTrace* trace = nullptr;
  WaveSchedule* schedule = nullptr;
  size_t next = 0;
  Cycle awake = 0;  // no use in looking at it before then
  Cycle stalled_since = 0;
  Stall stall = Stall::None;
  std::array<Cycle, kStallCount> stalled{};  // before the next instruction
  int priority = 0;
  uint32_t barriers_signalled = 0;
  bool signalled = false;  // at the s_barrier that it stands before
  std::array<std::vector<Cycle>, kQueueCount> completions;
  std::array<Cycle, kRegisterCount> written{};

  const TraceStep& step() const { return (*trace)[next]; }
  bool ended() const { return next == trace->size(); }
};

struct Simd {
  std::vector<Resident*> waves;  // by priority, then age, as the ISA's S_SETPRIO has it
  Cycle vector_free = 0, matrix_free = 0;
  int index = 0;
};

class ComputeUnit {
 public:
  ComputeUnit(const LaunchTrace& trace, int copies, int latency, UnitSchedule& result)
      : program_(*trace.program),
        constants_(*program_.arch.cycles),
        lanes_(program_.descriptor.wave_size),
        group_size_(trace.waves.size()),
        latency_(latency),
        result_(result),
        waves_(copies * group_size_),
        barriers_completed_(copies),
        lds_(constants_.capacity.compute_units, LdsPipe(constants_.lds)),
        memory_(constants_.capacity.compute_units, MemoryPipe(constants_.memory, latency)) {
    for (const Op& op : program_.ops) result.costs.push_back(cost_of(op, program_));

    // [gluon gfx942 inter_wave] Waves go to the SIMDs in turn, so wave 4 joins wave 0.
    result.waves.resize(waves_.size());
    for (size_t i = 0; i < waves_.size(); ++i) {
      WaveSchedule& schedule = result.waves[i];
      schedule = {static_cast<int>(i / group_size_),
                  static_cast<int>(i % group_size_),
                  static_cast<int>(i % kSimds),
                  {}};
      waves_[i].trace = &trace.waves[schedule.wave];
      waves_[i].schedule = &schedule;
      schedule.slots.reserve(waves_[i].trace->size());
      simds_[schedule.simd].index = schedule.simd;
      simds_[schedule.simd].waves.push_back(&waves_[i]);
    }
  }

  void run() {
    // The SIMD that used a shared queue last comes last, so that none starves.
    std::array<int, kSimds> order = {0, 1, 2, 3};
    const Cycle period = constants_.issue.period;
    while (true) {
      for (const int simd : std::array(order)) {
        if (!issue_on(simds_[simd])) continue;
        const auto place = std::ranges::find(order, simd);
        std::rotate(place, place + 1, order.end());
      }
      Cycle next = kNever;
      for (const Resident& wave : waves_)
        if (!wave.ended()) next = std::min(next, wave.awake);
      if (next == kNever) break;
      now_ = std::max(now_ + period, (next + period - 1) / period * period);
    }
    ensure(std::ranges::all_of(waves_, &Resident::ended), "the cycle model stopped at a barrier");
  }

 private:
  // Returns whether an instruction went to LDS or to memory.
  bool issue_on(Simd& simd) {
    const auto bit = [](Port port) { return 1U << static_cast<int>(port); };
    unsigned taken = 0;
    bool reorder = false;
    for (Resident* wave : simd.waves) {
      if (wave->ended() || wave->awake > now_) continue;
      const uint32_t index = wave->step().op;
      const Op& op = program_.ops[index];
      const Cost& cost = result_.costs[index];
      wave->stalled[static_cast<size_t>(wave->stall)] += now_ - wave->stalled_since;
      wave->stalled_since = now_;

      if (op.kind == Class::Barrier && op.instruction.mnemonic == "s_barrier" && !wave->signalled) {
        wave->signalled = true;
        signal(*wave);
      }
      Obstacle obstacle = find_obstacle(*wave, simd, op, cost);
      if (obstacle.until <= now_ && cost.port != Port::None && (taken & bit(cost.port)) != 0)
        obstacle = {now_ + 1, Stall::OtherWave};
      if (obstacle.until > now_) {
        wave->awake = obstacle.until;
        wave->stall = obstacle.cause;
        continue;
      }
      taken |= bit(cost.port);
      reorder = reorder || op.kind == Class::Priority;
      issue(*wave, simd, op, cost);
    }
    if (reorder)
      std::ranges::sort(simd.waves, {}, [](Resident* w) { return std::pair(-w->priority, w); });
    return (taken & (bit(Port::Lds) | bit(Port::Memory))) != 0;
  }

  Obstacle find_obstacle(const Resident& wave, const Simd& simd, const Op& op, const Cost& cost) {
    Obstacle obstacle;
    if (cost.matrix > 0) obstacle.include(simd.matrix_free, Stall::MatrixUnit);
    if (cost.avoids_matrix && simd.matrix_free > 0)
      obstacle.include(simd.matrix_free + constants_.issue.packed_after_matrix, Stall::MatrixUnit);
    if (cost.vector > 0) obstacle.include(simd.vector_free, Stall::VectorAlu);
    if (cost.port == Port::Lds)
      obstacle.include(lds_of(simd).accepts_at(simd.index / 2), Stall::LdsQueue);
    if (cost.port == Port::Memory)
      obstacle.include(memory_of(simd).accepts_at(), Stall::MemoryQueue);
    for (const RegisterRange& range : op.reads)
      for (int reg = range.first; reg < range.end(); ++reg)
        obstacle.include(wave.written[reg], Stall::Dependency);

    static constexpr std::array<Stall, kQueueCount> kWaits = {Stall::MemoryWait, Stall::MemoryWait,
                                                              Stall::LdsWait, Stall::ScalarWait};
    for (size_t queue = 0; op.kind == Class::Wait && queue < kQueueCount; ++queue) {
      const std::vector<Cycle>& completions = wave.completions[queue];
      if (op.wait[queue] != kNoWait && completions.size() > op.wait[queue])
        obstacle.include(completions[completions.size() - 1 - op.wait[queue]], kWaits[queue]);
    }
    if (op.kind == Class::Barrier &&
        wave.barriers_signalled > barriers_completed_[wave.schedule->workgroup])
      obstacle.include(kNever, Stall::Barrier);
    return obstacle;
  }

  void issue(Resident& wave, Simd& simd, const Op& op, const Cost& cost) {
    const TraceStep& step = wave.step();
    const auto longest = std::ranges::max_element(wave.stalled) - wave.stalled.begin();
    Slot slot{now_, static_cast<uint16_t>(cost.issue), static_cast<Stall>(longest), wave.stall};

    if (cost.vector > 0) simd.vector_free = now_ + cost.vector;
    if (cost.matrix > 0) simd.matrix_free = now_ + cost.matrix;
    for (const RegisterRange& range : op.writes)
      std::fill_n(&wave.written[range.first], range.count, now_ + cost.latency);
    if (op.queue) {
      const Cycle complete =
          cost.port == Port::Lds ? access_lds(wave, simd, op, slot)
          : cost.port == Port::Memory
              ? access_memory(simd, op, step)
              : now_ + (step.l2_bytes > 0 ? latency_ : constants_.memory.scalar_latency);
      std::vector<Cycle>& completions = wave.completions[static_cast<size_t>(*op.queue)];
      completions.push_back(std::max(complete, completions.empty() ? 0 : completions.back()));
      result_.cycles = std::max(result_.cycles, complete);
    }
    if (op.kind == Class::Priority) wave.priority = op.priority;
    if (op.kind == Class::BarrierSignal) signal(wave);

    ++wave.next;
    if (step.jumps) slot.cycles = static_cast<uint16_t>(constants_.issue.taken_branch);
    wave.schedule->slots.push_back(slot);
    wave.awake = wave.stalled_since = slot.end();
    wave.stalled = {};
    wave.stall = Stall::None;
    wave.signalled = false;
    result_.cycles = std::max(result_.cycles, slot.end());
    if (wave.ended()) open_barrier_if_ready(wave.schedule->workgroup);
  }

  Cycle access_lds(const Resident& wave, const Simd& simd, const Op& op, Slot& slot) {
    const int bytes = lanes_ * std::max<int>(op.bytes, 4) * op.addresses;
    const LdsPipe::Request request{.address_bytes = 4 * lanes_,
                                   .bytes_in = op.memory == MemoryEffect::Load ? 0 : bytes,
                                   .bank_cycles = wave.step().banks.cycles,
                                   .bytes_out = op.writes.empty() ? 0 : bytes};
    const LdsPipe::Timing timing = lds_of(simd).issue(now_, simd.index / 2, request);
    // [gluon gfx942 intra_wave] A write holds its wave until its data has left the registers.
    if (request.bytes_in > 0) {
      const Cycle period = constants_.issue.period;
      slot.cycles = static_cast<uint16_t>((timing.data_sent - now_ + period - 1) / period * period);
    }
    return timing.complete;
  }

  Cycle access_memory(const Simd& simd, const Op& op, const TraceStep& step) {
    const int active = step.active_lanes;
    const Cycle complete = memory_of(simd).issue(now_, lanes_, op.bytes, step.l2_bytes);
    if (op.memory == MemoryEffect::LoadToLds) lds_of(simd).fill(now_, complete, active * op.bytes);
    return complete;
  }

  void signal(Resident& wave) {
    ++wave.barriers_signalled;
    open_barrier_if_ready(wave.schedule->workgroup);
  }

  // [gluon gfx942 inter_wave] Eight barriers add 12 cycles to a ping-pong loop of 4096, so a
  // barrier costs no more than its place in the stream: every wave's next instruction issues one
  // period after the last wave arrives.
  void open_barrier_if_ready(int workgroup) {
    uint32_t& completed = barriers_completed_[workgroup];
    const auto group = std::span(waves_).subspan(workgroup * group_size_, group_size_);
    const auto arrived = [&](const Resident& w) { return w.barriers_signalled > completed; };
    const auto absent = [&](const Resident& w) { return !arrived(w) && !w.ended(); };
    if (std::ranges::any_of(group, absent) || std::ranges::none_of(group, arrived)) return;
    ++completed;
    for (Resident& wave : group) {
      if (wave.ended() || wave.awake != kNever) continue;
      wave.stalled[static_cast<size_t>(Stall::Barrier)] += now_ - wave.stalled_since;
      const uint32_t index = wave.step().op;
      issue(wave, simds_[wave.schedule->simd], program_.ops[index], result_.costs[index]);
    }
  }

  // On RDNA each pair of SIMDs is a compute unit, with its own banks and its own cache.
  LdsPipe& lds_of(const Simd& simd) { return lds_[simd.index * lds_.size() / kSimds]; }
  MemoryPipe& memory_of(const Simd& simd) { return memory_[simd.index * memory_.size() / kSimds]; }

  const Program& program_;
  const CycleConstants constants_;
  const int lanes_;
  const size_t group_size_;
  const int latency_;
  UnitSchedule& result_;
  std::vector<Resident> waves_;
  std::array<Simd, kSimds> simds_;
  std::vector<uint32_t> barriers_completed_;  // of each workgroup
  std::vector<LdsPipe> lds_;
  std::vector<MemoryPipe> memory_;
  Cycle now_ = 0;
};

}  // namespace

Cost cost_of(const Op& op, const Program& program) {
  const Arch& arch = program.arch;
  const CycleConstants::Issue& issue = arch.cycles->issue;
  const int halves = program.descriptor.wave_size / arch.cycles->capacity.lanes;
  const auto vector = [&](int cycles, int latency) {
    return Cost{Port::Vector, issue.period, cycles * halves, 0, latency + cycles * (halves - 1)};
  };
  switch (op.kind) {
    case Class::Matrix: return matrix_cost(op, arch, issue);
    case Class::Transcendental: return vector(issue.transcendental, issue.transcendental_latency);
    case Class::Vector: {
      if (op.mentions("_f64")) return vector(issue.f64, issue.f64_latency);
      Cost cost = vector(issue.period, issue.vector_latency);
      cost.avoids_matrix =
          issue.packed_after_matrix >= 0 && op.mentions("v_pk_") && op.mentions("_f32");
      return cost;
    }
    case Class::Scalar:
      return {.port = Port::Scalar, .issue = issue.period, .latency = issue.scalar_latency};
    case Class::ScalarMemory: return {Port::Scalar, issue.period};
    case Class::Lds: return {Port::Lds, issue.period};
    case Class::VectorMemory: return {Port::Memory, issue.period};
    case Class::Branch: return {Port::Branch, issue.period};
    default: return {Port::None, issue.period * op.wait_states};
  }
}

std::string_view name(Stall stall) {
  static constexpr std::array<std::string_view, kStallCount> kNames = {
      "none",      "matrix_unit", "vector_alu",   "dependency",  "other_wave", "lds_wait",
      "lds_queue", "memory_wait", "memory_queue", "scalar_wait", "barrier"};
  return kNames[static_cast<size_t>(stall)];
}

UnitSchedule schedule_workgroups(const LaunchTrace& trace, int copies, int latency) {
  UnitSchedule result;
  if (!trace.waves.empty()) ComputeUnit(trace, copies, latency, result).run();
  return result;
}

}  // namespace rocke::emu
