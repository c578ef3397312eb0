// What HIP and the CUDA driver have in common: the same calls under two names, and the same ways
// of being absent.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/drivers.h"
#include "support/system.h"

namespace rocke {

// Values that both vendors' headers share.
inline constexpr int kDriverSuccess = 0;
inline constexpr int kCaptureStatusNone = 0;
inline constexpr int kCaptureModeRelaxed = 2;

// Where one vendor's driver is found.
struct Vendor {
  DeviceKind kind;
  std::string_view name;                      // "hip"
  std::string_view title;                     // "HIP"
  std::string_view library;                   // "libamdhip64.so", without a version
  std::vector<std::string> candidates;        // names and paths to try, in order
  const char* override_variable;              // names the one library to use
  std::string_view install_advice;            // for a missing library
  std::string_view oldest;                    // release that rocke can use: "ROCm 6"
  std::string node;                           // the kernel driver's device file
  std::string_view permission_advice;         // for a node that the user may not open
  std::vector<const char*> hiding_variables;  // with which a user hides GPUs
};

// A loaded library. Handles are void*, device addresses uint64_t, and results error codes.
class Driver {
 public:
  // A function of the library, which takes the type of the pointer that it initializes.
  struct Symbol {
    void* address;

    template <class Call>
    operator Call*() const {
      return reinterpret_cast<Call*>(address);
    }
  };

  virtual ~Driver() = default;

  // Throws a DeviceError that says what could not be done: "<subject>: cannot <action>: <error>".
  void check(int result, std::string_view subject, std::string_view action) const;
  virtual std::string error_text(int result) const = 0;
  virtual std::string version() const = 0;

  const Vendor vendor;
  const SharedLibrary library;
  int (*init)(unsigned flags) = either("hipInit", "cuInit");
  int (*version_number)(int* version) = either("hipRuntimeGetVersion", "cuDriverGetVersion");
  int (*device_count)(int* count) = either("hipGetDeviceCount", "cuDeviceGetCount");
  int (*allocate)(uint64_t* address, size_t bytes) = either("hipMalloc", "cuMemAlloc_v2");
  int (*release)(uint64_t address) = either("hipFree", "cuMemFree_v2");
  int (*copy_to_device)(uint64_t to, const void* from, size_t bytes,
                        void* stream) = either("hipMemcpyHtoDAsync", "cuMemcpyHtoDAsync_v2");
  int (*copy_to_host)(void* to, uint64_t from, size_t bytes,
                      void* stream) = either("hipMemcpyDtoHAsync", "cuMemcpyDtoHAsync_v2");
  int (*stream_synchronize)(void* stream) = either("hipStreamSynchronize", "cuStreamSynchronize");
  int (*stream_is_capturing)(void* stream, int* status) = either("hipStreamIsCapturing",
                                                                 "cuStreamIsCapturing");
  int (*exchange_capture_mode)(int* mode) = either("hipThreadExchangeStreamCaptureMode",
                                                   "cuThreadExchangeStreamCaptureMode");
  int (*event_create)(void** event, unsigned flags) = either("hipEventCreateWithFlags",
                                                             "cuEventCreate");
  int (*event_record)(void* event, void* stream) = either("hipEventRecord", "cuEventRecord");
  int (*event_synchronize)(void* event) = either("hipEventSynchronize", "cuEventSynchronize");
  int (*event_elapsed)(float* milliseconds, void* start, void* stop) = either("hipEventElapsedTime",
                                                                              "cuEventElapsedTime");
  int (*event_destroy)(void* event) = either("hipEventDestroy", "cuEventDestroy_v2");
  int (*module_unload)(void* module) = either("hipModuleUnload", "cuModuleUnload");
  int (*module_function)(void** function, void* module,
                         const char* name) = either("hipModuleGetFunction", "cuModuleGetFunction");

 protected:
  // Takes the copy that the process has already mapped, else the override, else a candidate.
  explicit Driver(Vendor vendor);

  Symbol required(const char* name) const;
  Symbol if_present(const char* name) const { return {library.symbol(name)}; }

 private:
  Symbol either(const char* hip_name, const char* cuda_name) const {
    return required(vendor.kind == DeviceKind::Hip ? hip_name : cuda_name);
  }
};

// What the machine shows of a GPU that the driver does not offer.
struct Symptoms {
  bool node_exists = false;
  bool node_accessible = false;
  std::optional<std::string> hidden_by;  // the environment variable
  std::string failure;                   // what loading or starting the driver said
};

// Fills in `problem` and `broken`.
void diagnose(DriverStatus& status, const Vendor& vendor, const Symptoms& symptoms);

// Starts the driver that `load` returns and counts its devices.
DriverStatus probe(const Vendor& vendor, const Driver& (*load)());

// The one Device for this vendor and index, made by `make` on first use.
std::shared_ptr<Device> open_gpu(DeviceKind kind, int index, DriverStatus (*status)(),
                                 std::shared_ptr<Device> (*make)(int index));

}  // namespace rocke
