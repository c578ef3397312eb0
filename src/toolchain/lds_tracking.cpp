#include "toolchain/lds_tracking.h"

#include <llvm/Analysis/MemoryLocation.h>
#include <llvm/CodeGen/MachineFunction.h>
#include <llvm/CodeGen/TargetInstrInfo.h>
#include <llvm/CodeGen/TargetSubtargetInfo.h>
#include <llvm/IR/Constants.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/Instructions.h>

#include <bit>

#include "support/error.h"
#include "toolchain/lds_map.h"

namespace rocke {
namespace {

constexpr unsigned kLdsSpace = 3;

// The index of each array, by its alias scope.
using ArrayScopes = llvm::DenseMap<const llvm::Metadata*, int>;

class WriteLdsMap {
 public:
  WriteLdsMap(std::vector<LdsArray> arrays, ArrayScopes scopes)
      : map_{std::move(arrays)}, scopes_(std::move(scopes)) {}

  void operator()(llvm::MachineFunction& function) {
    for (const llvm::Instruction& access : llvm::instructions(function.getFunction())) note(access);
    const llvm::TargetInstrInfo& table = *function.getSubtarget().getInstrInfo();
    for (llvm::MachineBasicBlock& block : function)
      for (llvm::MachineInstr& instruction : block.instrs()) {
        const llvm::StringRef name = table.getName(instruction.getOpcode());
        if (!name.starts_with("DS_") && !name.contains("_LDS_")) continue;
        map_.entries.push_back(entry_of(instruction, name));
        unmark(function, instruction);
      }
    llvm::Module& module = *function.getFunction().getParent();
    llvm::LLVMContext& context = module.getContext();
    module.getOrInsertNamedMetadata("llvm.ident")
        ->addOperand(llvm::MDNode::get(context, llvm::MDString::get(context, to_comment(map_))));
  }

 private:
  // What all the IR's reads, or all its writes, through one pointer have in common.
  struct Common {
    int array = -1;
    uint64_t bytes = 0;     // the fewest
    bool odd_size = false;  // one is not a power of two, so LLVM may round it up
  };

  int array_in(const llvm::MDNode* scopes) const {
    if (!scopes) return -1;
    for (const llvm::MDOperand& scope : scopes->operands())
      if (const auto found = scopes_.find(scope.get()); found != scopes_.end())
        return found->second;
    return -1;
  }

  void note(const llvm::Instruction& access) {
    const auto place = llvm::MemoryLocation::getOrNone(&access);
    if (!place) return;
    const uint64_t bytes = place->Size.getValue().getFixedValue();
    const Common own{array_in(place->AATags.NoAlias), bytes, !std::has_single_bit(bytes)};
    const bool writes = !llvm::isa<llvm::LoadInst>(access);
    Common& all = by_pointer_[writes].try_emplace(place->Ptr, own).first->second;
    all = {all.array == own.array ? own.array : -1, std::min(all.bytes, own.bytes),
           all.odd_size || own.odd_size};
  }

  // Atomics and the halves of a split vector lose their marks, but still name the IR's pointer.
  LdsMap::Entry entry_of(const llvm::MachineMemOperand& memory) const {
    const Common common = by_pointer_[memory.isStore()].lookup(memory.getValue());
    const bool as_written = memory.getSize().hasValue() && memory.getOffset() >= 0 &&
                            memory.getOffset() + bytes_of(memory) <= common.bytes;
    int array = array_in(memory.getAAInfo().NoAlias);
    if (array < 0 && as_written) array = common.array;
    const bool may_widen = common.odd_size || !memory.getValue();
    return {array, array, !memory.isStore() && may_widen && !as_written};
  }

  LdsMap::Entry entry_of(const llvm::MachineInstr& instruction, llvm::StringRef name) const {
    llvm::SmallVector<LdsMap::Entry, 2> parts;
    // Two parts are the two addresses of a pair only if each is of one element. Otherwise they come
    // from two branches that end alike.
    bool pair = name.starts_with("DS_READ2") || name.starts_with("DS_WRITE2");
    bool widened = false;
    for (const llvm::MachineMemOperand* memory : instruction.memoperands()) {
      if (memory->getAddrSpace() != kLdsSpace) continue;
      parts.push_back(entry_of(*memory));
      pair = pair && bytes_of(*memory) == (name.contains("_B64") ? 8 : 4);
      widened = widened || parts.back().widened;
    }
    const auto same = [&](const LdsMap::Entry& part) { return part.first == parts[0].first; };
    if (parts.empty() || !(llvm::all_of(parts, same) || (pair && parts.size() == 2)))
      return {.widened = widened};
    return {parts.front().first, parts.back().first, widened};
  }

  // The pass that places waits treats an access with any alias information differently.
  void unmark(llvm::MachineFunction& function, llvm::MachineInstr& instruction) const {
    llvm::SmallVector<llvm::MachineMemOperand*, 2> all(instruction.memoperands());
    for (llvm::MachineMemOperand*& memory : all) {
      llvm::AAMDNodes facts = memory->getAAInfo();
      if (!facts.NoAlias) continue;
      llvm::SmallVector<llvm::Metadata*, 2> kept;
      for (const llvm::MDOperand& scope : facts.NoAlias->operands())
        if (!scopes_.contains(scope.get())) kept.push_back(scope.get());
      facts.NoAlias = kept.empty() ? nullptr : llvm::MDNode::get(facts.NoAlias->getContext(), kept);
      memory = function.getMachineMemOperand(memory, facts);
    }
    instruction.setMemRefs(function, all);
  }

  static uint64_t bytes_of(const llvm::MachineMemOperand& memory) {
    return memory.getSize().hasValue() ? memory.getSize().getValue().getFixedValue() : 0;
  }

  LdsMap map_;
  ArrayScopes scopes_;
  std::array<llvm::DenseMap<const llvm::Value*, Common>, 2> by_pointer_;  // of reads, of writes
};

// From !{!"name", i32 start, i32 bytes}.
LdsArray array_described_by(const llvm::MDNode& node) {
  const auto part = [&](unsigned i) {
    return i < node.getNumOperands() ? node.getOperand(i).get() : nullptr;
  };
  const auto* name = llvm::dyn_cast_or_null<llvm::MDString>(part(0));
  const auto* start = llvm::mdconst::dyn_extract_or_null<llvm::ConstantInt>(part(1));
  const auto* bytes = llvm::mdconst::dyn_extract_or_null<llvm::ConstantInt>(part(2));
  if (!name || !start || !bytes) fail<CompileError>("!rocke.array holds a name and two numbers.");
  return {name->getString().str(), static_cast<uint32_t>(start->getLimitedValue()),
          static_cast<uint32_t>(bytes->getLimitedValue())};
}

}  // namespace

void track_lds_arrays(llvm::Module& module, MachinePasses& passes) {
  llvm::LLVMContext& context = module.getContext();
  const unsigned kind = context.getMDKindID("rocke.array");
  llvm::MDNode* domain = llvm::MDNode::get(context, llvm::MDString::get(context, "rocke.array"));
  std::vector<LdsArray> arrays;
  ArrayScopes scopes;
  llvm::DenseMap<const llvm::MDNode*, llvm::MDNode*> marks;  // by description
  for (llvm::Function& function : module)
    for (llvm::Instruction& access : llvm::instructions(function)) {
      const llvm::MDNode* described = access.getMetadata(kind);
      if (!described || !access.mayReadOrWriteMemory()) continue;
      llvm::MDNode*& mark = marks[described];
      if (!mark) {
        llvm::Metadata* scope = llvm::MDNode::get(
            context, {llvm::MDString::get(context, std::to_string(arrays.size())), domain});
        mark = llvm::MDNode::get(context, scope);
        scopes[scope] = static_cast<int>(arrays.size());
        arrays.push_back(array_described_by(*described));
      }
      constexpr unsigned kNoAlias = llvm::LLVMContext::MD_noalias;
      access.setMetadata(kNoAlias, llvm::MDNode::concatenate(access.getMetadata(kNoAlias), mark));
    }
  // From the pass that places waits on, memory instructions keep their number and order.
  if (!arrays.empty())
    passes.around("SI insert wait instructions", WriteLdsMap(std::move(arrays), std::move(scopes)));
}

}  // namespace rocke
