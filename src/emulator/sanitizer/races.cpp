#include "emulator/sanitizer/races.h"

#include <algorithm>
#include <cstring>

#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

constexpr std::array<Queue, 2> kQueues = {Queue::Lds, Queue::VectorLoad};

}  // namespace

template <class Cell>
unsigned CellMap<Cell>::fit(uint64_t pages, unsigned shift) {
  for (const int page : EachLane{pages}) shift = std::min<unsigned>(shift, shifts_[page]);
  for (const size_t page : EachLane{pages}) {
    if (shifts_[page] == shift) continue;
    const size_t first = page << page_shift_ >> shift, last = (page + 1) << page_shift_ >> shift;
    std::vector<Cell>& plane = planes_[shift];
    plane.resize(std::max(plane.size(), last));
    for (size_t i = first; i < last; ++i) plane[i] = at(static_cast<uint32_t>(i << shift));
    shifts_[page] = static_cast<uint8_t>(shift);
  }
  return shift;
}

void RaceDetector::Clock::join(const Clock& other) {
  for (size_t stream = 0; stream < completed.size(); ++stream) {
    completed[stream] = std::max(completed[stream], other.completed[stream]);
    issued[stream] = std::max(issued[stream], other.issued[stream]);
  }
}

uint64_t RaceDetector::most_bytes(uint32_t lds_bytes, uint32_t waves) {
  // All the planes of a map together have two cells a byte.
  return uint64_t{2} * lds_bytes * (sizeof(Write) + waves * sizeof(Read)) + waves * sizeof(Clock) +
         64 * sizeof(Page);
}

void RaceDetector::reset(uint32_t lds_bytes, size_t waves) {
  page_shift_ = 8;
  while (lds_bytes > 64U << page_shift_) ++page_shift_;
  pages_.assign((lds_bytes + low_bits(page_shift_)) >> page_shift_, {});
  writes_.reset(page_shift_);
  reads_.resize(waves);
  for (auto& map : reads_) map.reset(page_shift_);
  known_.assign(waves, {});
  arriving_ = barrier_ = atomics_ = {};
}

void RaceDetector::arrive(const Wave& wave) {
  for (int queue = 0; queue < 2; ++queue) {
    arriving_.completed[2 * wave.index + queue] = wave.counters.completed(kQueues[queue]);
    arriving_.issued[2 * wave.index + queue] = wave.counters.issued(kQueues[queue]);
  }
}

void RaceDetector::pass_barrier(const Wave& wave) { known_[wave.index].join(barrier_); }

RaceDetector::Extent RaceDetector::extent_of(const LdsAccess& access) const {
  uint32_t bits = access.bytes;
  uint64_t pages = 0;
  for (const int lane : EachLane{access.lanes}) {
    bits |= access.addresses[lane];
    pages |= 1ULL << (access.addresses[lane] >> page_shift_);
  }
  const auto shift = static_cast<unsigned>(std::countr_zero(bits));
  // Only an access that is not aligned to its size can end in another page.
  if (access.bytes != 1U << shift)
    for (const int lane : EachLane{access.lanes})
      pages |= 1ULL << ((access.addresses[lane] + access.bytes - 1) >> page_shift_);
  return {pages, shift};
}

// What comes before an access of `kind` (None for a read). Each of a wave's own streams is in
// order.
RaceDetector::Counts RaceDetector::ordered_before(const Wave& wave, Kind kind) const {
  Counts ordered = known_[wave.index].completed;
  const size_t own = size_t{2} * wave.index;
  ordered[own] = ~0U;
  ordered[own + 1] = kind == Kind::Direct ? ~0U : wave.counters.completed(kQueues[1]);
  return ordered;
}

uint32_t RaceDetector::unordered_waves(uint64_t pages, Counts Page::* latest,
                                       const Counts& ordered) const {
  constexpr size_t kBatch = 8;
  uint32_t waves = 0;
  for (size_t first = 0; first < 2 * known_.size(); first += kBatch) {
    std::array<uint32_t, kBatch> late{};
    for (const int page : EachLane{pages}) {
      const uint32_t* numbers = &(pages_[page].*latest)[first];
      for (size_t i = 0; i < kBatch; ++i) late[i] |= numbers[i] > ordered[first + i];
    }
    for (size_t i = 0; i < kBatch; ++i) waves |= late[i] << (first + i) / 2;
  }
  return waves;
}

void RaceDetector::read(const Wave& wave, const LdsAccess& access) {
  const Extent extent = extent_of(access);
  const Counts ordered = ordered_before(wave, Kind::None);
  if (unordered_waves(extent.pages, &Page::writes, ordered) != 0) {
    for (const int lane : EachLane{access.lanes}) {
      const uint32_t first = access.addresses[lane];
      for (uint32_t at = first; at < first + access.bytes; at = writes_.after(at)) {
        const Write cell = writes_.at(at);
        if (cell.number > ordered[cell.stream] && (cell.writers >> wave.index & 1) == 0)
          report(wave, lane, at, "reads", -1);
      }
    }
  }

  const Read stamp{wave.counters.issued(Queue::Lds), wave.op->index};
  for (const int page : EachLane{extent.pages})
    pages_[page].reads[size_t{2} * wave.index] = stamp.number;
  const unsigned shift = reads_[wave.index].fit(extent.pages, extent.shift);
  Read* cells = reads_[wave.index].cells(shift);
  const uint32_t* addresses = access.addresses;
  for (uint32_t i = 0, count = access.bytes >> shift; i < count; ++i)
    for (const int lane : EachLane{access.lanes}) cells[(addresses[lane] >> shift) + i] = stamp;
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
  const size_t own = size_t{2} * wave.index;
  atomics_.completed[own] = wave.counters.issued(kQueues[0]);
  atomics_.completed[own + 1] = wave.counters.completed(kQueues[1]);
  if (returns) known.join(atomics_);
}

void RaceDetector::update(const Wave& wave, const LdsAccess& access, Kind kind,
                          const uint8_t* data) {
  const Extent extent = extent_of(access);
  const Counts ordered = ordered_before(wave, kind);
  const uint32_t readers = unordered_waves(extent.pages, &Page::reads, ordered);
  const unsigned shift = writes_.fit(extent.pages, extent.shift);
  const bool direct = kind == Kind::Direct;
  const uint32_t number = wave.counters.issued(kQueues[direct]), op = wave.op->index;
  const uint32_t self = kind == Kind::Store ? 1U << wave.index : 0;
  const auto stream = static_cast<uint8_t>(2 * wave.index + direct);
  for (const int page : EachLane{extent.pages}) pages_[page].writes[stream] = number;

  const uint8_t* lds = wave.group->lds.data();
  Write* cells = writes_.cells(shift);
  const uint32_t width = 1U << shift, bytes = access.bytes;
  for (const int lane : EachLane{access.lanes}) {
    const uint32_t first = access.addresses[lane];
    for (uint32_t offset = 0; offset < bytes; offset += width) {
      const uint32_t at = first + offset;
      Write& cell = cells[at >> shift];
      uint32_t agreeing = 0;
      if (cell.number > ordered[cell.stream]) [[unlikely]] {
        const bool harmless =
            kind == Kind::Atomic
                ? cell.kind == Kind::Atomic
                : cell.kind != Kind::Atomic &&
                      std::memcmp(lds + at, data + size_t{16} * lane + offset, width) == 0;
        if (harmless) {
          agreeing = cell.writers;
        } else {
          report(wave, lane, at, "writes", -1);
        }
      }
      if (readers != 0) [[unlikely]]
        check_reads(wave, lane, at, width, readers & ~agreeing);
      cell = {number, op, self | agreeing, stream, static_cast<uint8_t>(lane), kind};
    }
  }
}

void RaceDetector::check_reads(const Wave& wave, int lane, uint32_t first, uint32_t bytes,
                               uint32_t readers) const {
  for (const int reader : EachLane{readers}) {
    const uint32_t completed = known_[wave.index].completed[size_t{2} * reader];
    for (uint32_t at = first; at < first + bytes; at = reads_[reader].after(at))
      if (reads_[reader].at(at).number > completed) report(wave, lane, at, "writes", reader);
  }
}

// The other side is the read by wave `reader`, or the last write if that is negative.
void RaceDetector::report(const Wave& wave, int lane, uint32_t address, const char* verb,
                          int reader) const {
  const Program& program = wave.group->dispatch.program;
  const Write cell = writes_.at(address);
  const bool read = reader >= 0;
  const int other = read ? reader : cell.stream / 2;
  const Read stamp = read ? reads_[reader].at(address) : Read{cell.number, cell.op};
  const bool direct = !read && cell.kind == Kind::Direct;
  const char* noun = read ? "read" : direct ? "direct-to-LDS load" : "write";

  const uint32_t before_barrier = known_[wave.index].issued[2 * other + direct];
  const bool races = other != wave.index && stamp.number > before_barrier;
  const auto cause = [&] {
    if (races) return format("with no barrier since a {} by wave {}", noun, other);
    if (other == wave.index)
      return format(
          "while its own {} is in flight; it needs {} first", noun,
          spell_wait(program.arch, kQueues[1], wave.counters.issued(kQueues[1]) - stamp.number));
    return format("while a {} by wave {} may be in flight; that wave needs {} before the barrier",
                  noun, other,
                  spell_wait(program.arch, kQueues[direct], before_barrier - stamp.number));
  };
  const FaultKind kind = races ? FaultKind::Race : FaultKind::MissingWait;
  wave.group->report(wave, kind, [&] {
    return Finding{.kind = kind,
                   .what = format("{} LDS byte {} {}", verb, address, cause()),
                   .lane = lane,
                   .other = &program.ops[stamp.op],
                   .other_wave = other,
                   .other_lane = read ? -1 : cell.lane};
  });
}

}  // namespace rocke::emu
