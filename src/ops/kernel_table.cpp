#include "ops/kernel_table.h"

#include "emit/llvm.h"
#include "machine/direct.h"
#include "support/error.h"
#include "support/text.h"
#include "toolchain/compiler.h"

namespace rocke {

std::vector<uint8_t> compile_kernel(ir::KernelDef kernel, const Target& target,
                                    std::string_view codegen) {
  if (codegen == "direct") return machine::compile_direct(std::move(kernel), target);
  if (codegen != "llvm") fail("codegen is {}, but must be llvm or direct.", in_quotes(codegen));
  const Compiler& compiler = choose_compiler("", target);
  const std::string text = lower_to_llvm(std::move(kernel), target, choose_flavor(compiler));
  return compile_cached(text, target, compiler);
}

std::shared_ptr<Function> KernelTable::get(const Step& step, std::string_view codegen,
                                           Device& device) {
  const Target& gpu = target(device.info().arch);
  std::unique_lock table_lock(mutex_);
  Entry& entry = entries_[{step.family, format("{} {} {}", gpu.name, codegen, step.spec)}];
  table_lock.unlock();

  const std::scoped_lock lock(entry.mutex);
  for (const auto& [owner, function] : entry.loaded)
    if (owner == &device) return function;
  if (entry.binary.empty()) {
    ir::KernelDef kernel = step.family->build(step.spec, gpu);
    entry.symbol = ir::symbol_name(kernel.name);
    entry.binary = compile_kernel(std::move(kernel), gpu, codegen);
  }
  // A program may open any number of emulators, each with its own options. Only the last is kept.
  if (device.uses_host_memory())
    std::erase_if(entry.loaded, [](const auto& each) { return each.first->uses_host_memory(); });
  return entry.loaded.emplace_back(&device, device.load(entry.binary)->function(entry.symbol))
      .second;
}

}  // namespace rocke
