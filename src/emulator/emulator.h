// A Device that runs AMD code objects on the CPU, instruction by instruction, and checks them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/device.h"
#include "support/error.h"

namespace rocke {

enum class FaultKind : uint8_t {
  OutOfBounds,
  MissingWait,
  Race,
  Hazard,
  Uninitialized,
  Deadlock,
  Unsupported,
  Assertion,
};

// "out-of-bounds", "missing-wait", ...
std::string_view name(FaultKind kind);
// The kind with this name, or every kind for "all". Any other is a ValueError.
std::set<FaultKind> fault_kinds(std::string_view spelling);

// A kernel did something wrong. Python sees rocke.KernelFault.
class KernelFault : public Error {
 public:
  KernelFault(FaultKind kind, const std::string& message) : Error(message), kind_(kind) {}
  FaultKind kind() const { return kind_; }

 private:
  FaultKind kind_;
};

// A finding that did not stop the launch. Python sees rocke.KernelWarning.
struct KernelWarning {
  FaultKind kind;
  std::string message;  // of its first occurrence
  uint64_t count = 0;   // how often a wave executed an instruction with this finding
};

// Called on the launching thread when a launch that has warnings ends, even by a fault. The launch
// throws what this throws, unless it has a fault to throw.
using WarningCallback = std::function<void(std::span<const KernelWarning>)>;

struct EmulatorProgress {
  std::string_view kernel;
  uint64_t workgroups_done = 0, workgroups = 0;
  uint64_t instructions = 0;  // executed so far, counted once a wave
  double seconds = 0;
  bool finished = false;  // the last report of a launch that has reported before
};

// Called on the launching thread about ten times a second. What it throws ends the launch.
using ProgressCallback = std::function<void(const EmulatorProgress&)>;

struct EmulatorOptions {
  // Checks waits, races, wait states and undefined values. Bounds are always checked.
  bool sanitize = true;
  // Runs waves and workgroups in a random order, which repeats when there is one thread.
  std::optional<uint64_t> seed;
  // Rounds matrix products as gfx942's matrix unit does. Slow.
  bool exact = false;
  // A launch that executes more instructions than this is a `deadlock` fault. 0 is no limit.
  uint64_t max_instructions = 0;
  // 0 is one a core, or one in all when there is a seed.
  int threads = 0;
  // Whether a buffer's bounds check counts the scalar offset. By default it does on CDNA alone.
  std::optional<bool> check_scalar_offset;
  // Whether even the hazards that AMD's own kernels have are faults. By default ROCKE_STRICT says.
  std::optional<bool> strict;
  // Findings of these kinds are warnings, and the launch goes on.
  std::set<FaultKind> warn;
  // Up to kMostComputeUnits. 0 is the count of the GPU's largest product.
  int compute_units = 0;
  ProgressCallback progress;
  // With none here and no default, warnings go to standard error.
  WarningCallback on_warnings;
};

constexpr int kMostComputeUnits = 4096;

// A launch on this device is complete, or has thrown, when it returns.
std::shared_ptr<Device> open_emulator(std::string_view arch, const EmulatorOptions& options = {});

std::vector<std::string> emulated_arches();
// What follows "emu:" in the device's name: the target, or a card with its own count of units.
std::string emulator_name(std::string_view spelling);

// These serve every emulator whose options have no callback. Python handles Ctrl-C through the
// first.
void set_default_progress(void (*callback)(const EmulatorProgress&));
void set_default_warnings(void (*callback)(std::span<const KernelWarning>));

}  // namespace rocke
