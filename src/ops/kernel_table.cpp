#include "ops/kernel_table.h"

#include "emit/llvm.h"
#include "toolchain/compile.h"

namespace rocke {

std::shared_ptr<Function> LazyKernel::on(Device& device) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [owner, function] : loaded_)
    if (owner == &device) return function;
  if (binary_.empty()) {
    ir::KernelDef kernel = build_();
    symbol_ = ir::symbol_name(kernel.name);
    binary_ = compile_llvm(lower_to_llvm(std::move(kernel), target_), target_);
  }
  // A program may open any number of emulators, each with its own options. Only the last is kept.
  if (device.uses_host_memory())
    std::erase_if(loaded_, [](const auto& entry) { return entry.first->uses_host_memory(); });
  return loaded_.emplace_back(&device, device.load(binary_)->function(symbol_)).second;
}

}  // namespace rocke
