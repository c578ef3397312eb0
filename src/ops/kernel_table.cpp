#include "ops/kernel_table.h"

#include <algorithm>

#include "emit/llvm.h"
#include "machine/direct.h"
#include "runtime/scratch.h"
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
                                           Device& device, uint32_t* scratch) {
  const Target& gpu = target(device.info().arch);
  std::unique_lock lock(mutex_);
  auto& slot = entries_[{step.family, format("{} {} {}", gpu.name, codegen, step.spec.text())}];
  if (!slot) slot = std::make_shared<Entry>();
  const std::shared_ptr<Entry> entry = slot;
  entry->for_gpu = entry->for_gpu || !device.uses_host_memory();
  lock.unlock();

  const std::scoped_lock making(entry->making);
  lock.lock();
  if (const auto found = entry->loaded.find(&device); found != entry->loaded.end())
    return found->second;
  lock.unlock();
  const bool is_new = entry->binary.empty();
  if (is_new) {
    ir::KernelDef kernel = step.family->build(step.spec, gpu);
    entry->symbol = ir::symbol_name(kernel.name);
    entry->binary = compile_kernel(std::move(kernel), gpu, codegen);
  }
  std::shared_ptr<Function> function = device.load(entry->binary)->function(entry->symbol);
  if (scratch && is_new) *scratch = scratch_bytes(*function, entry->binary);
  lock.lock();
  return entry->loaded[&device] = std::move(function);
}

bool KernelTable::trim() {
  constexpr int kMostEmulated = 256;
  const auto only_emulated = [](const auto& each) { return !each.second->for_gpu; };
  const std::scoped_lock lock(mutex_);
  return std::ssize(entries_) > kMostEmulated &&
         std::ranges::count_if(entries_, only_emulated) > kMostEmulated &&
         std::erase_if(entries_, only_emulated) > 0;
}

void KernelTable::forget(const Device& device) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, entry] : entries_) entry->loaded.erase(&device);
}

}  // namespace rocke
