#include "toolchain/machine_passes.h"

#include <llvm/CodeGen/MachineFunctionPass.h>
#include <llvm/CodeGen/MachineInstrBuilder.h>
#include <llvm/CodeGen/MachineRegisterInfo.h>
#include <llvm/CodeGen/TargetInstrInfo.h>
#include <llvm/CodeGen/TargetRegisterInfo.h>
#include <llvm/CodeGen/TargetSubtargetInfo.h>

#include <algorithm>
#include <array>
#include <memory>

#include "support/error.h"

namespace rocke {
namespace {

using llvm::MachineInstr;
using llvm::MachineOperand;
using llvm::Register;

constexpr unsigned kFlatSpace = 0, kPrivateSpace = 5;
// In the names of instructions that tell lanes apart.
constexpr std::array kByLane = {"MBCNT", "LANE", "_dpp",        "DPP",         "PERMUTE", "SWIZZLE",
                                "MFMA",  "WMMA", "READ_B64_TR", "READ_B96_TR", "LOAD_TR"};
constexpr std::array kMaskLogic = {"S_AND", "S_OR",  "S_XOR", "S_XNOR",   "S_NAND",
                                   "S_NOR", "S_NOT", "S_MOV", "S_CSELECT"};

class StepPass : public llvm::MachineFunctionPass {
 public:
  explicit StepPass(MachinePasses::Step step) : MachineFunctionPass(id), step_(std::move(step)) {}

  void getAnalysisUsage(llvm::AnalysisUsage& usage) const override {
    usage.setPreservesAll();
    MachineFunctionPass::getAnalysisUsage(usage);
  }

  bool runOnMachineFunction(llvm::MachineFunction& function) override {
    step_(function);
    return true;
  }

 private:
  static inline char id = 0;
  MachinePasses::Step step_;
};

// LLVM installs no headers of its AMD back end, so opcodes and registers go by their names.
struct Tables {
  explicit Tables(const llvm::MachineFunction& function)
      : instructions(*function.getSubtarget().getInstrInfo()),
        registers(*function.getSubtarget().getRegisterInfo()) {}

  llvm::StringRef name(const MachineInstr& instruction) const {
    return instructions.getName(instruction.getOpcode());
  }

  const llvm::TargetRegisterClass* register_class(llvm::StringRef wanted) const {
    const auto* found = llvm::find_if(registers.regclasses(), [&](const auto* each) {
      return registers.getRegClassName(each) == wanted;
    });
    ensure(found != registers.regclass_end(), "LLVM lacks a register class");
    return *found;
  }

  const llvm::TargetInstrInfo& instructions;
  const llvm::TargetRegisterInfo& registers;
};

// LLVM's pass reads the first lane if the scalar instructions that follow a VGPR outnumber the
// copies of their results back to VGPRs. So each one that follows a divergent value gets such a
// copy, which nothing uses and LLVM later removes. Uniform values are left to LLVM's judgement.
class DivergentChains {
 public:
  explicit DivergentChains(llvm::MachineFunction& function)
      : function_(function), tables_(function), values_(function.getRegInfo()) {}

  void outweigh() {
    for (const llvm::MachineBasicBlock& block : function_)
      for (const MachineInstr& instruction : block)
        if (starts_divergence(instruction)) add_results(instruction, false);
    std::vector<Register> read;
    for (size_t i = 0; i < divergent_.size(); ++i) {
      const auto [value, misplaced] = divergent_[i];
      const bool mask = is_vector(value) ? bits(value) == 1 : !misplaced;
      for (const MachineInstr& user : values_.use_nodbg_instructions(value)) {
        const llvm::StringRef name = tables_.name(user);
        const bool scalar = name.starts_with("S");
        // Logic makes masks of masks. Other scalar instructions take one as a number: a ballot.
        if (is_always_uniform(user) || (mask && name.starts_with("S_") && !is_logic(name)))
          continue;
        add_results(user, !mask && (only_moves(user) || (misplaced && scalar)));
        if (misplaced && scalar) read.push_back(value);
      }
    }
    if (read.empty()) return;
    const llvm::TargetRegisterClass* vgpr = tables_.register_class("VGPR_32");
    for (const Register value : read) copy_back(value, vgpr);
  }

 private:
  static bool is_logic(llvm::StringRef name) {
    return llvm::any_of(kMaskLogic, [&](const char* start) { return name.starts_with(start); });
  }
  bool is_vector(Register value) const {
    return value.isVirtual() && tables_.registers.isDivergentRegClass(values_.getRegClass(value));
  }
  uint64_t bits(Register value) const { return tables_.registers.getRegSizeInBits(value, values_); }
  bool is_always_uniform(const MachineInstr& instruction) const {
    return tables_.instructions.getInstructionUniformity(instruction) ==
           llvm::InstructionUniformity::AlwaysUniform;
  }
  static bool only_moves(const MachineInstr& instruction) {
    return !llvm::isTargetSpecificOpcode(instruction.getOpcode()) && !instruction.isInlineAsm();
  }

  // Whether the result may differ by lane although the operands do not. LLVM's own answer is of no
  // use here, as it is yes for whatever reads a VGPR. A phi is in one only if it is divergent.
  bool starts_divergence(const MachineInstr& instruction) const {
    if (is_always_uniform(instruction)) return false;
    const llvm::StringRef name = tables_.name(instruction);
    if (name.starts_with("S_INVERSE_BALLOT")) return true;
    const auto vector = [&](const MachineOperand& result) { return is_vector(result.getReg()); };
    if (llvm::none_of(instruction.all_defs(), vector)) return false;
    if (instruction.isCopy()) return instruction.getOperand(1).getReg().isPhysical();
    const auto own = [](const llvm::MachineMemOperand* memory) {
      return memory->getAddrSpace() == kFlatSpace || memory->getAddrSpace() == kPrivateSpace;
    };
    return instruction.isPHI() || instruction.isInlineAsm() || instruction.isConvergent() ||
           instruction.mayStore() || llvm::any_of(instruction.memoperands(), own) ||
           llvm::any_of(kByLane, [&](const char* part) { return name.contains(part); });
  }

  void add_results(const MachineInstr& instruction, bool misplaced) {
    for (const MachineOperand& result : instruction.all_defs())
      if (const Register value = result.getReg(); value.isVirtual())
        divergent_.insert({value, misplaced && !is_vector(value)});
  }

  // The second copy keeps LLVM from making the first a scalar one.
  void copy_back(Register value, const llvm::TargetRegisterClass* vgpr) {
    MachineInstr& source = *values_.getVRegDef(value);
    llvm::MachineBasicBlock& block = *source.getParent();
    const auto place = block.SkipPHIsAndLabels(std::next(source.getIterator()));
    for (int i = 0; i < 2; ++i) {
      const Register copy = values_.createVirtualRegister(vgpr);
      llvm::BuildMI(block, place, llvm::DebugLoc(),
                    tables_.instructions.get(llvm::TargetOpcode::COPY), copy)
          .addReg(value);
      value = copy;
    }
  }

  llvm::MachineFunction& function_;
  Tables tables_;
  llvm::MachineRegisterInfo& values_;
  // Each with 1 if it is misplaced: in an SGPR, and no mask of lanes.
  llvm::SetVector<std::pair<Register, unsigned>> divergent_;
};

// LLVM pairs only neighbours, so an empty instruction between two keeps them apart.
class PairSeparator {
 public:
  explicit PairSeparator(const llvm::MachineFunction& function)
      : tables_(function), vgpr_(tables_.register_class("VGPR_32")) {}

  void separate(llvm::MachineBasicBlock& block, std::vector<MachineInstr*>& separators) const {
    const MachineInstr* first = nullptr;
    for (MachineInstr& second : block) {
      if (second.isDebugInstr()) continue;
      if (first && may_pair(*first, second) && clash(*first, second, 1, 2) &&
          !(exchange_helps(*first, second) && tables_.instructions.commuteInstruction(second) &&
            !clash(*first, second, 1, 2)))
        separators.push_back(llvm::BuildMI(block, second, llvm::DebugLoc(),
                                           tables_.instructions.get(llvm::TargetOpcode::KILL)));
      first = &second;
    }
  }

 private:
  // Of an operand that is one VGPR; otherwise -1.
  int parity(const MachineInstr& instruction, unsigned index) const {
    if (index >= instruction.getNumExplicitOperands()) return -1;
    const MachineOperand& operand = instruction.getOperand(index);
    if (!operand.isReg() || !vgpr_->contains(operand.getReg())) return -1;
    return tables_.registers.getEncodingValue(operand.getReg()) & 1;
  }

  bool may_pair(const MachineInstr& a, const MachineInstr& b) const {
    return tables_.name(a).starts_with("V_") && tables_.name(b).starts_with("V_") &&
           parity(a, 0) + parity(b, 0) == 1;
  }

  // Whether the sources of `a` meet their parity in these two operands of `b`.
  bool clash(const MachineInstr& a, const MachineInstr& b, unsigned one, unsigned two) const {
    return (parity(a, 1) >= 0 && parity(a, 1) == parity(b, one)) ||
           (parity(a, 2) >= 0 && parity(a, 2) == parity(b, two));
  }

  bool exchange_helps(const MachineInstr& a, const MachineInstr& b) const {
    return tables_.name(b).ends_with("_e32") && b.isCommutable() && parity(b, 1) >= 0 &&
           parity(b, 2) >= 0 && !clash(a, b, 2, 1);
  }

  Tables tables_;
  const llvm::TargetRegisterClass* vgpr_;
};

}  // namespace

void MachinePasses::around(std::string_view pass, Step before, Step after) {
  waiting_.push_back({pass, std::move(before), std::move(after)});
}

void MachinePasses::add(llvm::Pass* pass) {
  const auto found =
      std::ranges::find(waiting_, std::string_view(pass->getPassName()), &Hook::pass);
  if (found == waiting_.end()) {
    PassManager::add(pass);
    return;
  }
  Hook hook = std::move(*found);
  waiting_.erase(found);
  PassManager::add(new StepPass(std::move(hook.before)));
  PassManager::add(pass);
  if (hook.after) PassManager::add(new StepPass(std::move(hook.after)));
}

void MachinePasses::check_all_placed() const {
  if (!waiting_.empty()) fail<CompileError>("LLVM has no pass \"{}\".", waiting_[0].pass);
}

void keep_divergent_values_in_vgprs(MachinePasses& passes) {
  passes.around("SI Fix SGPR copies",
                [](llvm::MachineFunction& function) { DivergentChains(function).outweigh(); });
}

void pair_only_across_parities(MachinePasses& passes) {
  const auto separators = std::make_shared<std::vector<MachineInstr*>>();
  passes.around(
      "GCN Create VOPD Instructions",
      [=](llvm::MachineFunction& function) {
        const PairSeparator separator(function);
        for (llvm::MachineBasicBlock& block : function) separator.separate(block, *separators);
      },
      [=](llvm::MachineFunction&) {
        for (MachineInstr* each : std::exchange(*separators, {})) each->eraseFromParent();
      });
}

}  // namespace rocke
