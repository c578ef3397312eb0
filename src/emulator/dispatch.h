// One launch: what all its workgroups share, and the threads that run them.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "emulator/address_space.h"
#include "emulator/emulator.h"
#include "emulator/program.h"

namespace rocke::emu {

struct LaunchTrace;

struct Dispatch {
  const Program& program;
  const EmulatorOptions& options;
  std::string kernel_name;
  std::span<const uint8_t> file;  // the code object, for source lines
  uint64_t image_address = 0;     // where it is loaded
  Dim3 grid, block;
  uint64_t workgroups = 0;  // to run
  int compute_units = 0;    // of the device
  uint32_t lds_bytes = 0, scratch_bytes = 0;
  std::span<const uint8_t> arguments;
  uint64_t packet_address = 0;
  AddressSpace memory;
  LaunchTrace* trace = nullptr;
  uint32_t max_trace_steps = 0;
  uint64_t first = 0, first_traced = 0;  // workgroups, by number

  uint32_t threads() const { return block.x * block.y * block.z; }
  uint32_t waves() const { return (threads() - 1) / program.descriptor.wave_size + 1; }
  // Workgroups are numbered with x fastest.
  Dim3 workgroup_id(uint64_t number) const {
    return {static_cast<uint32_t>(number % grid.x), static_cast<uint32_t>(number / grid.x % grid.y),
            static_cast<uint32_t>(number / grid.x / grid.y)};
  }
};

// Runs every workgroup. A finding is a KernelFault, unless the options make it a warning.
void run_dispatch(const Dispatch& dispatch, const ProgressCallback& progress,
                  const WarningCallback& on_warnings);

// The workgroup that the cycle model copies, and how many like it would do the launch's work.
struct Representative {
  uint64_t number = 0, copies = 0;
};

// The first, unless a sample shows that the work differs much from one to another; then the
// longest of a larger sample. Changes no memory.
Representative find_representative(const Dispatch& dispatch);

}  // namespace rocke::emu
