// Finds LDS accesses that nothing orders, whichever way the waves happened to run.
//
// An access comes before one of another wave if its own wave waited for it and then arrived at a
// barrier that the other wave has since passed. Each wave carries a vector clock of what it knows
// to be complete, and each piece of LDS remembers its last write and the reads since.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "emulator/instruction_info.h"

namespace rocke::emu {

struct Wave;

// One address for each lane in `lanes`, already checked to be in bounds.
struct LdsAccess {
  const uint32_t* addresses;
  uint32_t bytes;
  uint64_t lanes;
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

  // For each wave, how far its LDS instructions [0] and its direct-to-LDS loads [1] had got.
  struct Clock {
    std::array<std::array<uint32_t, 2>, kMaxWaves> completed{}, issued{};
    void join(const Clock& other);
  };
  struct Cell {
    uint32_t number = 0, op = 0;  // of the last write: in its queue, and in the program
    uint32_t writers = 0;         // the waves that stored its present value
    uint32_t readers = 0;         // the waves that have read it since
    uint8_t wave = 0, lane = 0;
    Kind kind = Kind::None;
  };
  struct Read {
    uint32_t number = 0, op = 0;
  };

  void fit_cells(const LdsAccess& access);
  bool write_is_ordered(const Wave& wave, const Cell& cell, Kind kind) const;
  void update(const Wave& wave, const LdsAccess& access, Kind kind, const uint8_t* data);
  [[noreturn]] void report(const Wave& wave, int lane, size_t index, const char* verb,
                           int reader) const;

  // A cell covers 2^shift bytes. Cells start wide and split when a narrower access comes.
  unsigned shift_ = 4;
  size_t waves_ = 0;
  std::vector<Cell> cells_;
  std::vector<Read> reads_;  // wave after wave
  std::vector<Clock> known_;
  Clock arriving_, barrier_, atomics_;
};

}  // namespace rocke::emu
