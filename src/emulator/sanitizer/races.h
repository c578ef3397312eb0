// Finds LDS accesses that nothing orders, whichever way the waves happened to run.
//
// An access comes before one of another wave if its own wave waited for it and then arrived at a
// barrier that the other wave has since passed. Each wave carries a vector clock of what it knows
// to be complete, and each piece of LDS remembers its last write and each wave's last read.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "emulator/op.h"

namespace rocke::emu {

struct Wave;

// One address for each lane in `lanes`, already checked to be in bounds.
struct LdsAccess {
  const uint32_t* addresses;
  uint32_t bytes;
  uint64_t lanes;
};

// LDS as up to 64 pages of cells. A page's cells start as wide as its first access, up to 16 bytes,
// and split when a narrower one comes, so a lane mostly touches one.
template <class Cell>
class CellMap {
 public:
  void reset(unsigned page_shift) {
    page_shift_ = page_shift;
    shifts_.fill(kUntouched);
  }

  // Gives these pages cells of one size, 2^shift bytes or less, and returns its shift.
  unsigned fit(uint64_t pages, unsigned shift);
  // The cells of 2^shift bytes, by address >> shift.
  Cell* cells(unsigned shift) { return planes_[shift].data(); }

  Cell at(uint32_t address) const {
    const unsigned shift = shifts_[address >> page_shift_];
    return shift == kUntouched ? Cell{} : planes_[shift][address >> shift];
  }
  // The first address of the next cell.
  uint32_t after(uint32_t address) const {
    return (address | ((1U << shifts_[address >> page_shift_]) - 1)) + 1;
  }

 private:
  static constexpr uint8_t kUntouched = 5;
  unsigned page_shift_ = 0;
  std::array<uint8_t, 64> shifts_{};
  std::array<std::vector<Cell>, kUntouched> planes_;
};

class RaceDetector {
 public:
  static constexpr size_t kMaxWaves = 32;
  static uint64_t most_bytes(uint32_t lds_bytes, uint32_t waves);
  void reset(uint32_t lds_bytes, size_t waves);

  void read(const Wave& wave, const LdsAccess& access);
  // Call before LDS changes. Lane l is about to write the bytes at data + 16 * l.
  void write(const Wave& wave, const LdsAccess& access, const uint8_t* data);
  void atomic(const Wave& wave, const LdsAccess& access, bool returns);

  void arrive(const Wave& wave);
  void complete_barrier() { barrier_ = arriving_; }
  void pass_barrier(const Wave& wave);

 private:
  enum class Kind : uint8_t { None, Store, Direct, Atomic };

  // How far each stream has got. Wave w's LDS instructions are stream 2w, and its direct-to-LDS
  // loads are stream 2w + 1.
  using Counts = std::array<uint32_t, 2 * kMaxWaves>;
  struct Clock {
    Counts completed{}, issued{};
    void join(const Clock& other);
  };
  struct Write {
    uint32_t number = 0, op = 0;  // in its stream, and in the program
    uint32_t writers = 0;         // the waves that stored the present value
    uint8_t stream = 0, lane = 0;
    Kind kind = Kind::None;
  };
  struct Read {
    uint32_t number = 0, op = 0;
  };
  // The latest accesses to any part of a page. If they are ordered, its cells need no look.
  struct Page {
    Counts writes{}, reads{};
  };
  struct Extent {
    uint64_t pages = 0;
    unsigned shift = 0;  // of the widest cells that the access covers whole
  };

  Extent extent_of(const LdsAccess& access) const;
  Counts ordered_before(const Wave& wave, Kind kind) const;
  // Bit w is set if wave w has an access in these pages that is not ordered.
  uint32_t unordered_waves(uint64_t pages, Counts Page::* latest, const Counts& ordered) const;
  void update(const Wave& wave, const LdsAccess& access, Kind kind, const uint8_t* data);
  void check_reads(const Wave& wave, int lane, uint32_t first, uint32_t bytes,
                   uint32_t readers) const;
  void report(const Wave& wave, int lane, uint32_t address, const char* verb, int reader) const;

  unsigned page_shift_ = 0;
  std::vector<Page> pages_;
  CellMap<Write> writes_;
  std::vector<CellMap<Read>> reads_;  // of each wave
  std::vector<Clock> known_;
  Clock arriving_, barrier_, atomics_;
};

}  // namespace rocke::emu
