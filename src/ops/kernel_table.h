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
  // The family outlives the table. If the kernel is new, `scratch` is given its scratch bytes.
  std::shared_ptr<Function> get(const Step& step, std::string_view codegen, Device& device,
                                uint32_t* scratch = nullptr);
  void forget(const Device& device);
  // Drops the kernels that no GPU has loaded, if there are many, and says whether it did. One that
  // a GPU has loaded stays, since a captured graph may launch it.
  bool trim();

 private:
  struct Entry {
    std::mutex making;  // guards the next two, and is held while the kernel compiles and loads
    std::string symbol;
    std::vector<uint8_t> binary;
    // A function keeps its device alive, so the address names one device for as long as it is here.
    std::map<const Device*, std::shared_ptr<Function>> loaded;
    bool for_gpu = false;
  };

  std::mutex mutex_;
  std::map<std::pair<const Family*, std::string>, std::shared_ptr<Entry>> entries_;
};

}  // namespace rocke
