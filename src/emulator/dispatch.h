// One launch: what all its workgroups share, and the threads that run them.
#pragma once

#include <cfenv>
#include <span>
#include <string>
#include <vector>

#include "emulator/address_space.h"
#include "emulator/emulator.h"
#include "emulator/program.h"

namespace rocke::emu {

struct Dispatch {
  const Program& program;
  EmulatorOptions options;
  std::string kernel_name;
  std::span<const uint8_t> file;  // the code object, for source lines
  uint64_t image_address = 0;     // where it is loaded
  Dim3 grid, block;
  uint64_t workgroups = 0;
  uint32_t lds_bytes = 0, scratch_bytes = 0;
  std::span<const uint8_t> arguments;
  uint64_t packet_address = 0;
  AddressSpace memory;

  uint32_t threads() const { return block.x * block.y * block.z; }
  uint32_t waves() const { return (threads() - 1) / program.descriptor.wave_size + 1; }
  bool is_argument(uint64_t address) const {
    return address - reinterpret_cast<uint64_t>(arguments.data()) < arguments.size() ||
           address - packet_address < 64;
  }
  // The arguments as 64-bit words, among which are all its pointers. Their block is aligned.
  std::span<const uint64_t> argument_words() const {
    return {reinterpret_cast<const uint64_t*>(arguments.data()), arguments.size() / 8};
  }
  // The last pointer argument that is at or before `address` in the same range, else the start of
  // that range, or 0 if there is none. It tells apart the arrays that share one workspace.
  uint64_t array_start(uint64_t address) const;
  // Workgroups are numbered with x fastest.
  Dim3 workgroup_id(uint64_t number) const {
    return {static_cast<uint32_t>(number % grid.x), static_cast<uint32_t>(number / grid.x % grid.y),
            static_cast<uint32_t>(number / grid.x / grid.y)};
  }
};

// The host program may have set the CPU to flush subnormals or to round another way.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }
  DefaultFloatEnvironment(const DefaultFloatEnvironment&) = delete;
  DefaultFloatEnvironment& operator=(const DefaultFloatEnvironment&) = delete;

 private:
  std::fenv_t saved_{};
};

// The instructions that the waves of a launch executed.
struct InstructionCounts {
  uint64_t total = 0;
  std::vector<uint64_t> by_workgroup;  // filled if it has a place for each
  bool polled = false;                 // so they depend on the host's threads
  bool cut_short = false;              // a warning ended a workgroup
};

// Runs every workgroup. A finding is a KernelFault, unless the options make it a warning.
void run_dispatch(const Dispatch& dispatch, InstructionCounts& counts);

}  // namespace rocke::emu
