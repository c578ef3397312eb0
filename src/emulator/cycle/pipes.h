// The two paths to memory that the waves of a compute unit share. Each is told of an instruction
// when it issues, in order of time, and answers at once with when it will be complete.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <map>

#include "emulator/cycle/constants.h"

namespace rocke::emu {

inline int cycles_for(int bytes, int bytes_a_cycle) {
  return (bytes + bytes_a_cycle - 1) / bytes_a_cycle;
}

// A queue of fixed depth whose entries leave in order.
class Fifo {
 public:
  explicit Fifo(int depth) : leave_(depth, 0) {}
  Cycle has_room_at() const { return leave_.front(); }
  void enter(Cycle leaves) {
    leave_.push_back(std::max(leaves, leave_.back()));
    leave_.pop_front();
  }

 private:
  std::deque<Cycle> leave_;
};

// A resource that is booked ahead, by requests that do not come in order of time.
class Calendar {
 public:
  // Takes the first `cycles` free cycles from `from` on, and returns the end of the last.
  Cycle book(Cycle from, Cycle cycles) {
    auto next = busy_.upper_bound(from);
    if (next != busy_.begin() && std::prev(next)->second >= from) --next;
    const Cycle start = next == busy_.end() ? from : std::min(from, next->first);
    Cycle end = from + cycles;
    // Each booking that it runs into pushes its end back, and merges with it.
    for (; next != busy_.end() && next->first < end; next = busy_.erase(next))
      end += next->second - std::max(next->first, from);
    busy_[start] = end;
    return end;
  }

  void forget_before(Cycle time) {
    while (!busy_.empty() && busy_.begin()->second <= time) busy_.erase(busy_.begin());
  }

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

  explicit LdsPipe(const CycleConstants::Lds& lds)
      : lds_(lds), pairs_{Pair{Fifo(lds.queue)}, Pair{Fifo(lds.queue)}} {}
  Cycle accepts_at(int pair) const { return pairs_[pair].queue.has_room_at(); }

  Timing issue(Cycle now, int pair, const Request& request) {
    Pair& side = pairs_[pair];
    const Cycle addressed =
        std::max(now, side.in_free) + cycles_for(request.address_bytes, lds_.port_bytes);
    side.in_free = addressed + cycles_for(request.bytes_in, lds_.port_bytes);

    // Data streams through the banks as it crosses a port.
    const Cycle start = std::max({addressed, side.in_free - request.bank_cycles, side.served});
    banks_.forget_before(now);
    side.served = banks_.book(start, request.bank_cycles);
    Cycle done = side.served;
    if (request.bytes_out > 0) {
      const Cycle first_out = std::max(side.served - request.bank_cycles, side.out_free);
      done = std::max(done, first_out + cycles_for(request.bytes_out, lds_.port_bytes));
      side.out_free = done;
    }
    side.queue.enter(done);
    return {side.in_free, done + lds_.latency};
  }

  // The data of a direct-to-LDS load arrives: it takes the banks, and neither port.
  void fill(Cycle now, Cycle arrival, int bytes) {
    banks_.forget_before(now);
    if (bytes > 0) banks_.book(arrival, cycles_for(bytes, lds_.write_bytes));
  }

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
  MemoryPipe(const CycleConstants::Memory& memory, int latency)
      : memory_(memory), latency_(latency), queue_(memory.queue) {}
  Cycle accepts_at() const { return queue_.has_room_at(); }

  // Returns when it is complete. `bytes` pass between the cache and L2, in whole lines.
  Cycle issue(Cycle now, int lanes, int bytes_a_lane, int bytes) {
    Cycle start = std::max(now, free_);
    while (!flights_.empty() &&
           (flights_.front().ends <= start || bytes_in_flight_ + bytes > memory_.bytes_in_flight)) {
      start = std::max(start, flights_.front().ends);
      bytes_in_flight_ -= flights_.front().bytes;
      flights_.pop_front();
    }
    // [gluon v8_sliceMN] Eight bytes a lane take as long as sixteen.
    free_ = start + cycles_for(lanes * (bytes_a_lane > 4 ? 16 : 4), memory_.bytes_per_cycle);
    // A scattered access takes whole lines over the link to L2, which is as wide.
    link_free_ = std::max(link_free_, start) + cycles_for(bytes, memory_.bytes_per_cycle);
    queue_.enter(start);
    // Data comes back in order, so a hit waits behind the misses before it.
    const Cycle back = start + (bytes > 0 ? latency_ : memory_.latency);
    flights_.push_back(
        {std::max({back, link_free_, flights_.empty() ? 0 : flights_.back().ends}), bytes});
    bytes_in_flight_ += bytes;
    return flights_.back().ends;
  }

 private:
  struct Flight {
    Cycle ends;
    int bytes;
  };

  CycleConstants::Memory memory_;
  int latency_;
  Fifo queue_;
  std::deque<Flight> flights_;
  int bytes_in_flight_ = 0;
  Cycle free_ = 0, link_free_ = 0;
};

}  // namespace rocke::emu
