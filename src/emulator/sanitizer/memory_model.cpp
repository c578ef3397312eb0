#include "emulator/sanitizer/memory_model.h"

#include "emulator/program.h"

namespace rocke::emu {
namespace {

Scope marked_scope(const isa::Instruction& instruction, const Arch& arch, bool loads) {
  if (arch.has(Trait::ScopeField)) {
    const isa::Modifier* scope = instruction.find("scope");
    if (!scope || scope->text.ends_with("CU")) return Scope::None;
    return scope->text.ends_with("SE") ? Scope::Workgroup : Scope::Device;
  }
  if (instruction.has("sc1")) return Scope::Device;
  // A scalar store with glc is written through, and a load with it passes the scalar cache by.
  if (instruction.mnemonic.starts_with("s_") && instruction.has("glc")) return Scope::Device;
  if (arch.has(Trait::GlcOutranksSlc) && loads && instruction.has("glc")) return Scope::Device;
  // With nt or slc, the other bits only say how long a cache should keep the data.
  if (instruction.has("nt") || instruction.has("slc")) return Scope::None;
  if (instruction.has("sc0")) return Scope::Workgroup;
  // A volatile access counts as atomic, and on gfx11 such a store has dlc.
  return instruction.has(loads ? "glc" : "dlc") ? Scope::Device : Scope::None;
}

Coherence of_cache_control(const isa::Instruction& instruction, const Arch& arch) {
  const std::string& name = instruction.mnemonic;
  const bool both = name.starts_with("buffer_wbinvl1");
  const bool scoped = name == "buffer_inv" || name == "global_inv" || name == "global_wbinv";
  const Scope scope = scoped ? marked_scope(instruction, arch, true) : Scope::None;
  return {.writes_back = name == "buffer_wbl2" && instruction.has("sc1"),
          .invalidates_nearest = both || name == "buffer_gl0_inv" || scope != Scope::None,
          .invalidates_shared = both || name == "buffer_gl1_inv" || scope == Scope::Device};
}

Coherence coherence_of(const Op& op, const Arch& arch) {
  const bool scalar = op.kind == InstructionClass::ScalarMemory;
  if (!scalar && (op.kind != InstructionClass::VectorMemory || op.mentions("scratch_"))) return {};
  if (op.memory == MemoryEffect::None) return of_cache_control(op.instruction, arch);
  const bool updates = op.memory == MemoryEffect::Atomic, stores = op.memory == MemoryEffect::Store;
  return {.reads = updates ? !op.writes.empty() : !stores,
          .writes = updates || stores,
          .updates = updates,
          // A read-modify-write takes place past the near caches, whatever its bits.
          .scope = updates ? Scope::Device : marked_scope(op.instruction, arch, !stores),
          // LLVM makes an atomic on one or two bytes from these.
          .widened = updates && op.bytes == 4 &&
                     (op.mentions("_cmpswap") || op.mentions("_and") || op.mentions("_or") ||
                      op.mentions("_xor")),
          .stream = scalar && (updates || stores)    ? AccessStream::ScalarWrites
                    : scalar                         ? AccessStream::Scalar
                    : op.queue == Queue::VectorStore ? AccessStream::Stores
                                                     : AccessStream::Loads};
}

}  // namespace

void apply_memory_model(Program& program) {
  const Arch& arch = program.arch;
  MemoryModel& model = program.model;
  model.split_workgroups = program.descriptor.split_workgroups;
  model.needs_write_back = arch.has(Trait::WriteBackL2);
  for (Op& op : program.ops) {
    op.coherence = coherence_of(op, arch);
    op.used_bytes = used_bytes(program, op);
    model.reads_atomically |= op.coherence.reads_atomically();
    model.acquires |= op.coherence.invalidates_shared;
    model.invalidates_scalar_cache |= op.instruction.mnemonic.starts_with("s_dcache_inv");
  }
  for (const uint32_t index : loads_of_guesses(program)) {
    Coherence& load = program.ops[index].coherence;
    load.guess = load.scope == Scope::None;
    load.scope = Scope::Device;
    load.widened = program.ops[index].bytes == 4;
  }
  if (!model.reads_atomically || !arch.has(Trait::PlainAtomicStores)) return;
  for (Op& op : program.ops)
    op.coherence.may_be_atomic =
        op.coherence.stores() && op.coherence.scope == Scope::None && op.bytes <= 8;
}

}  // namespace rocke::emu
