// The kernels that this process has compiled, so that each spec is compiled and loaded once.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "kernels/operation.h"
#include "runtime/device.h"

namespace rocke {

// The one place where a kernel becomes a binary. `codegen` names the code generator.
std::vector<uint8_t> compile_kernel(ir::KernelDef kernel, const Target& target,
                                    std::string_view codegen);

class KernelTable {
 public:
  // The family outlives the table.
  std::shared_ptr<Function> get(const Step& step, std::string_view codegen, Device& device);

 private:
  struct Entry {
    std::mutex mutex;
    std::string symbol;
    std::vector<uint8_t> binary;
    // A function keeps its device alive, so the address names one device for as long as it is here.
    std::vector<std::pair<const Device*, std::shared_ptr<Function>>> loaded;
  };

  std::mutex mutex_;
  std::map<std::pair<const Family*, std::string>, Entry> entries_;
};

}  // namespace rocke
