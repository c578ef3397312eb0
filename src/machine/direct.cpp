#include "machine/direct.h"

#include "machine/compile.h"
#include "machine/select/selector.h"
#include "passes/passes.h"
#include "support/text.h"
#include "toolchain/stopwatch.h"

namespace rocke::machine {
namespace {

template <class Work>
auto explained(const std::string& name, const Target& target, const Work& work) {
  try {
    return work();
  } catch (const CompileError& error) {
    fail<CompileError>(
        "the direct code generator cannot compile {} for {}: {} Use codegen=\"llvm\".",
        in_quotes(name), target.name, error.what());
  }
}

}  // namespace

Kernel select_instructions(ir::KernelDef kernel, const Target& target) {
  kernel = ready_to_emit(std::move(kernel), target);
  return explained(kernel.name, target, [&] {
    Builder builder(ir::symbol_name(kernel.name), target);
    Kernel& selected = builder.kernel();
    if (kernel.block_size > 0) selected.block_size = kernel.block_size;
    if (kernel.min_waves > 1) selected.vgpr_budget = selected.registers_for(kernel.min_waves);
    Selector(kernel, builder).run();
    return std::move(selected);
  });
}

Kernel generate(ir::KernelDef kernel, const Target& target, Timings* timings) {
  Stopwatch watch(timings);
  Kernel selected = select_instructions(std::move(kernel), target);
  watch.lap("select");
  const std::vector<std::string> names(Passes::names().begin(), Passes::names().end());
  explained(selected.name, target, [&] { finish(selected, Passes(names)); });
  watch.lap("passes");
  return selected;
}

std::vector<uint8_t> compile_direct(ir::KernelDef kernel, const Target& target, Timings* timings) {
  const Kernel finished = generate(std::move(kernel), target, timings);
  Stopwatch watch(timings);
  std::vector<uint8_t> binary =
      explained(finished.name, target, [&] { return emit_code_object(finished); });
  watch.lap("link");
  return binary;
}

}  // namespace rocke::machine
