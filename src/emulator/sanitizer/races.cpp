#include "emulator/sanitizer/races.h"

#include <algorithm>
#include <cstring>

#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

constexpr std::array<Queue, 2> kQueues = {Queue::Lds, Queue::VectorLoad};

}  // namespace

void RaceDetector::Clock::join(const Clock& other) {
  for (size_t wave = 0; wave < kMaxWaves; ++wave) {
    for (size_t queue = 0; queue < 2; ++queue) {
      completed[wave][queue] = std::max(completed[wave][queue], other.completed[wave][queue]);
      issued[wave][queue] = std::max(issued[wave][queue], other.issued[wave][queue]);
    }
  }
}

uint64_t RaceDetector::most_bytes(uint32_t lds_bytes, uint32_t waves) {
  return uint64_t{lds_bytes} * (sizeof(Cell) + waves * sizeof(Read)) + waves * sizeof(Clock);
}

void RaceDetector::reset(uint32_t lds_bytes, size_t waves) {
  shift_ = 4;
  waves_ = waves;
  cells_.assign((lds_bytes + 15) / 16, {});
  reads_.resize(std::max(reads_.size(), cells_.size() * waves));
  known_.assign(waves, {});
  arriving_ = barrier_ = atomics_ = {};
}

void RaceDetector::arrive(const Wave& wave) {
  for (size_t queue = 0; queue < 2; ++queue) {
    arriving_.completed[wave.index][queue] = wave.counters.completed(kQueues[queue]);
    arriving_.issued[wave.index][queue] = wave.counters.issued(kQueues[queue]);
  }
}

void RaceDetector::pass_barrier(const Wave& wave) { known_[wave.index].join(barrier_); }

void RaceDetector::fit_cells(const LdsAccess& access) {
  uint32_t bits = access.bytes;
  for (const int lane : EachLane{access.lanes}) bits |= access.addresses[lane];
  const auto needed = static_cast<unsigned>(std::countr_zero(bits));
  if (needed >= shift_) return;

  // In place, from the back: no entry moves down.
  const unsigned split = shift_ - needed;
  const size_t count = cells_.size() << split;
  cells_.resize(count);
  reads_.resize(std::max(reads_.size(), count * waves_));
  for (size_t i = count; i-- > 0;) cells_[i] = cells_[i >> split];
  for (size_t i = count * waves_; i-- > 0;) reads_[i] = reads_[i >> split];
  shift_ = needed;
}

// Whether the cell's last write comes before an access of `kind` (None for a read) by `wave`.
inline bool RaceDetector::write_is_ordered(const Wave& wave, const Cell& cell, Kind kind) const {
  const bool direct = cell.kind == Kind::Direct;
  if (cell.number <= known_[wave.index].completed[cell.wave][direct]) return true;
  if (cell.wave != wave.index) return false;
  return !direct || kind == Kind::Direct || cell.number <= wave.counters.completed(kQueues[1]);
}

void RaceDetector::read(const Wave& wave, const LdsAccess& access) {
  fit_cells(access);
  const Read stamp{wave.counters.issued(Queue::Lds), wave.op->index};
  const uint32_t self = 1U << wave.index;
  const size_t count = access.bytes >> shift_;
  Read* reads = &reads_[wave.index * cells_.size()];
  for (const int lane : EachLane{access.lanes}) {
    const size_t first = access.addresses[lane] >> shift_;
    for (size_t index = first; index < first + count; ++index) {
      Cell& cell = cells_[index];
      if (!write_is_ordered(wave, cell, Kind::None) && (cell.writers & self) == 0)
        report(wave, lane, index, "reads", -1);
      cell.readers |= self;
      reads[index] = stamp;
    }
  }
}

void RaceDetector::write(const Wave& wave, const LdsAccess& access, const uint8_t* data) {
  const bool direct = wave.op->memory == MemoryEffect::LoadToLds;
  update(wave, access, direct ? Kind::Direct : Kind::Store, data);
}

// Every atomic releases what its wave has done, and one that returns a value acquires: that is how
// locks and counters in LDS work.
void RaceDetector::atomic(const Wave& wave, const LdsAccess& access, bool returns) {
  update(wave, access, Kind::Atomic, nullptr);
  Clock& known = known_[wave.index];
  atomics_.join(known);
  atomics_.completed[wave.index] = {wave.counters.issued(kQueues[0]),
                                    wave.counters.completed(kQueues[1])};
  if (returns) known.join(atomics_);
}

void RaceDetector::update(const Wave& wave, const LdsAccess& access, Kind kind,
                          const uint8_t* data) {
  fit_cells(access);
  const Clock& known = known_[wave.index];
  const uint8_t* lds = wave.group->lds.data();
  const uint32_t self = 1U << wave.index;
  const size_t count = access.bytes >> shift_;
  Cell stamp{.number = wave.counters.issued(kQueues[kind == Kind::Direct]),
             .op = wave.op->index,
             .writers = kind == Kind::Store ? self : 0,
             .wave = static_cast<uint8_t>(wave.index),
             .kind = kind};

  for (const int lane : EachLane{access.lanes}) {
    stamp.lane = static_cast<uint8_t>(lane);
    const size_t first = access.addresses[lane] >> shift_;
    for (size_t index = first; index < first + count; ++index) {
      Cell& cell = cells_[index];
      uint32_t agreeing = 0;
      if (!write_is_ordered(wave, cell, kind)) {
        const size_t offset = size_t{16} * lane + ((index - first) << shift_);
        const bool harmless =
            kind == Kind::Atomic
                ? cell.kind == Kind::Atomic
                : cell.kind != Kind::Atomic &&
                      std::memcmp(lds + (index << shift_), data + offset, size_t{1} << shift_) == 0;
        if (!harmless) report(wave, lane, index, "writes", -1);
        agreeing = cell.writers;
      }
      for (const int reader : EachLane{cell.readers & ~self & ~agreeing})
        if (reads_[reader * cells_.size() + index].number > known.completed[reader][0])
          report(wave, lane, index, "writes", reader);
      const uint32_t unchecked = cell.readers & agreeing;
      cell = stamp;
      cell.writers |= agreeing;
      cell.readers = unchecked;
    }
  }
}

// The other side is the read by wave `reader`, or the last write if that is negative.
void RaceDetector::report(const Wave& wave, int lane, size_t index, const char* verb,
                          int reader) const {
  const Program& program = wave.group->dispatch.program;
  const Cell& cell = cells_[index];
  const bool read = reader >= 0;
  const int other = read ? reader : cell.wave;
  const Read stamp = read ? reads_[reader * cells_.size() + index] : Read{cell.number, cell.op};
  const bool direct = !read && cell.kind == Kind::Direct;
  const char* noun = read ? "read" : direct ? "direct-to-LDS load" : "write";

  Finding finding{FaultKind::MissingWait,
                  format("{} LDS byte {} ", verb, index << shift_),
                  lane,
                  &program.ops[stamp.op],
                  other,
                  read ? -1 : cell.lane};
  const uint32_t before_barrier = known_[wave.index].issued[other][direct];
  if (other == wave.index) {
    const uint32_t younger = wave.counters.issued(kQueues[1]) - stamp.number;
    finding.what += format("while its own {} is in flight; it needs {} first", noun,
                           spell_wait(program.arch, kQueues[1], younger));
  } else if (stamp.number <= before_barrier) {
    finding.what += format(
        "while a {} by wave {} may be in flight; that wave needs {} before the "
        "barrier",
        noun, other, spell_wait(program.arch, kQueues[direct], before_barrier - stamp.number));
  } else {
    finding.kind = FaultKind::Race;
    finding.what += format("with no barrier since a {} by wave {}", noun, other);
  }
  throw finding;
}

}  // namespace rocke::emu
