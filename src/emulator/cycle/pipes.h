// The two paths to memory that the waves of a compute unit share. Each is told of an instruction
// when it issues, in order of time, and answers at once with when it will be complete.
#pragma once

#include <array>
#include <deque>
#include <map>

#include "emulator/cycle/constants.h"

namespace rocke::emu {

// A queue of fixed depth whose entries leave in order.
class Fifo {
 public:
  explicit Fifo(int depth) : leave_(depth, 0) {}
  Cycle has_room_at() const { return leave_.front(); }
  void enter(Cycle leaves);

 private:
  std::deque<Cycle> leave_;
};

// A resource that is booked ahead, by requests that do not come in order of time.
class Calendar {
 public:
  // Takes the first `cycles` free cycles from `from` on, and returns the end of the last.
  Cycle book(Cycle from, Cycle cycles);
  void forget_before(Cycle time);

 private:
  std::map<Cycle, Cycle> busy_;  // start to end
};

// [profiler] Each pair of SIMDs has a queue, a port in for addresses and data, and a port out. The
// pairs share the banks.
class LdsPipe {
 public:
  struct Request {
    int address_bytes, bytes_in, bank_cycles, bytes_out;
  };
  struct Timing {
    Cycle data_sent, complete;
  };

  explicit LdsPipe(const CycleConstants::Lds& lds);
  Cycle accepts_at(int pair) const { return pairs_[pair].queue.has_room_at(); }
  Timing issue(Cycle now, int pair, const Request& request);
  // The data of a direct-to-LDS load arrives: it takes the banks, and neither port.
  void fill(Cycle now, Cycle arrival, int bytes);

 private:
  struct Pair {
    Fifo queue;
    Cycle in_free = 0, served = 0, out_free = 0;
  };

  CycleConstants::Lds lds_;
  std::array<Pair, 2> pairs_;
  Calendar banks_;
};

// [gluon v8_sliceMN] A queue in front of the first cache. An instruction leaves the queue when the
// cache has room for its data, and keeps that room until the data is back.
class MemoryPipe {
 public:
  explicit MemoryPipe(const CycleConstants::Memory& memory)
      : memory_(memory), queue_(memory.queue) {}
  Cycle accepts_at() const { return queue_.has_room_at(); }
  // Returns when it is complete.
  Cycle issue(Cycle now, int lanes, int active_lanes, int bytes_a_lane);

 private:
  struct Flight {
    Cycle ends;
    int bytes;
  };

  CycleConstants::Memory memory_;
  Fifo queue_;
  std::deque<Flight> flights_;
  int bytes_in_flight_ = 0;
  Cycle free_ = 0;
};

}  // namespace rocke::emu
