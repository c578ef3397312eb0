// Follows single workgroups of a launch through a slice of its program, and writes no memory.
//
// Nothing that another workgroup would write is ever seen, so two things stand in for the others.
// A wave that polls memory leaves its loop as if the first look had succeeded. An atomic add gives
// tickets in the order in which workgroups are followed, and a wave that comes back for another
// finds that every other resident one has taken one meanwhile.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "emulator/timing/path.h"
#include "emulator/timing/slice.h"
#include "emulator/trace.h"
#include "emulator/workgroup.h"

namespace rocke::emu {

class DryRun {
 public:
  // `dispatch` has no sanitizer. `slots` workgroups run at once. Zeros in an array that awaits
  // products read as ordinary numbers, since a kernel may take a slow path for tiny ones.
  DryRun(const Dispatch& dispatch, uint64_t slots, const UnwrittenArrays& unwritten);
  ~DryRun();

  struct Paths {
    std::vector<Path> waves;
    bool complete = true;  // false if the effort ran out first
  };
  // The path of each wave. Without `every_wave` only the first and the last, if they can run alone.
  Paths count(uint64_t workgroup, uint64_t effort, bool every_wave);

  struct Step {
    Wave& wave;  // before the op
    const Op& op;
    uint32_t visit;      // how often the wave has been here before
    bool has_addresses;  // Op::locate may be called
  };
  struct Watch {
    uint32_t visits;  // of each wave to each op, at most
    uint64_t effort;
    uint64_t further_effort = 0;  // to go on to the end, with no addresses
    std::function<void(const Step&)> step;
    std::function<void(int wave)> jumped = [](int) {};  // in its last step
  };
  void observe(uint64_t workgroup, const Watch& watch);

  // So far, in units of about one scalar instruction. It stands for time, and repeats exactly.
  uint64_t effort() const { return effort_; }
  // The arrays that a path has depended on, by Dispatch::array_start. Flags and counters that are
  // read atomically are not among them.
  const std::set<uint64_t>& inputs() const { return inputs_; }
  bool reads_unwritten() const { return reads_unwritten_; }
  // Whether either of the two stand-ins above was used.
  bool waited() const { return waited_; }
  bool took_tickets() const { return took_tickets_; }
  // The first instruction met that the emulator cannot run.
  const std::optional<KernelFault>& fault() const { return fault_; }

 private:
  struct Walker;

  void start(uint64_t workgroup, bool every_wave);
  bool run(uint64_t until);
  void take_run(Walker& walker);
  void show(Wave& wave, uint32_t visit);
  void execute(Walker& walker, const Op& op);
  void take_ticket(Walker& walker, const Op& op, uint64_t address);
  void mark_masked(uint32_t first, uint32_t last);
  void leave_if_waiting(Walker& walker, const Op& branch);
  size_t work_after(uint32_t op);
  void skip_if_long(Walker& walker, const Op& branch);
  uint64_t hash_registers(Wave& wave);
  bool refresh_slices();

  const Dispatch& dispatch_;
  const Program& program_;
  const uint64_t slots_;
  const UnwrittenArrays& unwritten_;
  Workgroup group_;  // for its LDS
  std::vector<Walker> walkers_;
  std::vector<uint32_t> run_ends_;  // for each op, the first from there on that ends a run
  std::map<uint32_t, size_t> work_after_;
  std::vector<bool> masked_;
  bool newly_masked_ = false;
  ProgramSlice path_slice_;
  std::optional<ProgramSlice> address_slice_;
  const ProgramSlice* slice_ = nullptr;
  const Watch* watch_ = nullptr;
  uint64_t workgroup_ = 0, effort_ = 0;
  uint64_t turn_end_ = 0;  // the effort up to which each wave may go before the others catch up
  struct Counter {
    std::map<uint64_t, uint64_t> arrivals;  // by workgroup
    std::map<int, uint64_t> takers;         // likewise, by the index of a wave
  };
  std::map<uint64_t, Counter> counters_;  // by address
  bool more_takers_ = false;
  std::set<uint64_t> inputs_;
  bool reads_unwritten_ = false, waited_ = false, took_tickets_ = false;
  std::optional<KernelFault> fault_;
};

}  // namespace rocke::emu
