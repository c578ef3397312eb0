// Where the hardware does not interlock, a later instruction must stand some wait states after an
// earlier one. Every instruction is one wait state, and `s_nop n` is n + 1.
#include <algorithm>
#include <map>

#include "machine/flow.h"
#include "machine/passes.h"
#include "toolchain/wait_states.h"

namespace rocke::machine {
namespace {

// What the rules ask of a form, worked out once.
struct Traits {
  const Form& form;
  bool has(std::string_view text) const { return form.modifiers.find(text) != std::string::npos; }

  bool valu = form.is_valu();
  // A load into LDS takes its address through the vector ALU's forwarding.
  bool forwarded = valu || form.to_lds;
  bool reads_lane = form.is("v_readlane") || form.is("v_readfirstlane");
  bool selects_lane = form.is("v_readlane") || form.is("v_writelane");
  bool dpp = form.spelling.ends_with("_dpp");
  bool permutes = form.is("v_permlane");
  bool dot = form.is("v_dot");
  bool doubles = form.unit == Unit::Matrix && form.mentions("f64");
  bool xdl = form.unit == Unit::Matrix && !doubles && !form.mnemonic.ends_with("_f32");
  // SDWA's dst_sel, the last bit of op_sel and the 8-bit conversions write part of a register.
  // LLVM counts packed arithmetic among them.
  bool writes_part =
      valu && form.unit != Unit::Matrix &&
      ((has("dst_sel:") && !has("dst_sel:DWORD")) || has("byte_sel") || form.is("v_fma_mix") ||
       has("op_sel:") || form.is("v_cvt_scale") || form.is("v_pk_"));
  bool uses_m0_early = form.to_lds || form.is("s_sendmsg") || form.is("s_ttracedata") ||
                       form.mentions("addtid") || has("gds") || form.is("ds_append") ||
                       form.is("ds_consume");
  bool sets_mode = form.is("s_setreg");
  bool uses_mode = sets_mode || form.is("s_getreg");
  bool divides = form.is("v_div_fmas");
  bool fuses_doubles = form.is("v_fma_f64") || form.is("v_fmac_f64");
};

struct Step {
  const Instruction* instruction;
  Traits is;
  uint64_t registers = 0;  // a hash of all that it touches, to dismiss most pairs at once
  int nops = 0;            // put before it

  const Instruction* operator->() const { return instruction; }
  bool reads(const Operand& reg) const { return instruction->touches(instruction->reads(), reg); }
  bool writes(const Operand& reg) const { return instruction->touches(instruction->writes(), reg); }
};

class Rules {
 public:
  explicit Rules(const WaitStates& counts) : counts_(counts) {}

  // The wait states that must lie between `a` and a later `b`.
  int between(const Step& a, const Step& b) const {
    if (a->on(Unit::Matrix))
      return std::max(a.is.doubles && b.is.fuses_doubles ? 2 : 0,
                      (a.registers & b.registers) == 0 ? 0 : after_product(a, b));
    int states = a.is.valu ? after_valu(a, b) : 0;
    const auto need = [&](bool holds, int count) { states = std::max(states, holds ? count : 0); };
    need(a.is.sets_mode && b.is.uses_mode, 2);
    need(a->on(Unit::Scalar) && (a->named_writes() & mc::kM0) != 0 && b.is.uses_m0_early, 1);
    if ((a.registers & b.registers) == 0) return states;
    // A store of more than 64 bits is still reading its data.
    if (a->on(Unit::Memory) && a->form->stores && b.is.valu)
      a->each(a->reads(), [&](const Operand& data) {
        need(data.count > 2 && data.file != File::Sgpr && b.writes(data), counts_.early_access);
      });
    // DPP reads its operands early, whoever wrote them.
    if (b.is.dpp)
      a->each(a->writes(),
              [&](const Operand& reg) { need(reg.file != File::Sgpr && b.reads(reg), 2); });
    return states;
  }

 private:
  int after_valu(const Step& a, const Step& b) const {
    int states = 0;
    const auto need = [&](bool holds, int count) { states = std::max(states, holds ? count : 0); };
    const unsigned named = a->named_writes();
    if ((named & mc::kExec) != 0) {
      need(b.is.dpp || b->on(Unit::Memory), 5);
      need(b.is.reads_lane || b.is.selects_lane || b.is.permutes || b->on(Unit::Matrix), 4);
      need(b.is.valu, 2);
    }
    if ((named & b->named_reads() & ~mc::kExec) != 0) {
      need(b->on(Unit::Memory), 5);
      need(b.is.divides || b.is.selects_lane, 4);
      need(b.is.valu, 2);
    }
    // src_vccz and src_execz are words, and lag further behind.
    if ((named & b->named_reads()) != 0 && b.is.valu)
      for (const Operand& operand : b->operands())
        need(operand.kind == Operand::Kind::Word && to_string(operand).ends_with('z'), 5);
    if ((a.registers & b.registers) == 0) return states;

    a->each(a->writes(), [&](const Operand& reg) {
      const bool read = b.reads(reg);
      if (reg.file == File::Sgpr) {
        need(read && b->on(Unit::Memory), 5);
        need(b.is.selects_lane && overlap(reg, b->slots[2]), 4);
        need(read && b.is.valu, counts_.early_access);
        return;
      }
      need(read && (b->on(Unit::Matrix) || b.is.permutes), 2);
      need(read && b.is.reads_lane, 1);
      need(read && a->on(Unit::Transcendental) && b.is.forwarded && !b->on(Unit::Transcendental),
           1);
      need(a.is.writes_part && b.is.forwarded && (read || b.writes(reg)), 1);
      // Only the same dot product takes the sum of one without delay.
      const bool same = a->form->mnemonic == b->form->mnemonic;
      const bool factor = overlap(reg, b->slots[1]) || overlap(reg, b->slots[2]);
      need(a.is.dot && (same ? factor : read || b.writes(reg)), 3);
    });
    return states;
  }

  int after_product(const Step& a, const Step& b) const {
    const int passes = a->form->passes;
    const bool small = a->form->mentions("4x4");
    const Operand& result = a->slots[0];
    const int written = !a.is.doubles ? counts_.until_written(passes, a.is.xdl)
                        : small       ? 6
                                      : counts_.f64_result;
    if (b->on(Unit::Matrix)) {
      const Operand& sum = (b->reads() & 1) != 0 ? b->slots[0] : b->slots[3];
      bool factor = false;
      b->each(b->reads(), [&](const Operand& reg) {
        factor = factor || (&reg != &sum && overlap(reg, result));
      });
      if (factor) return written;
      if (!overlap(sum, result)) return 0;
      // A sum is forwarded only to the same product. The mixed-format ones differ by their factors.
      if (sum.value == result.value && sum.count == result.count &&
          a->form->mnemonic == b->form->mnemonic && a->slots[1].count == b->slots[1].count &&
          a->slots[2].count == b->slots[2].count)
        return a.is.doubles ? (small ? 4 : 0) : passes == 2 ? 2 : 0;
      if (a.is.doubles) return small ? 4 : counts_.f64_sum;
      return a.is.xdl ? passes + counts_.sum : passes;
    }
    if (b.reads(result))
      return a.is.doubles && !b.is.valu ? std::max(written, small ? 9 : 18) : written;
    if (b.writes(result)) return written;
    return !a.is.doubles && b.writes(a->slots[3]) ? passes - 1 : 0;
  }

  const WaitStates& counts_;
};

class Resolver {
 public:
  explicit Resolver(Kernel& kernel)
      : kernel_(kernel), blocks_(find_blocks(kernel)), code_(std::exchange(kernel.code, {})) {
    if (const auto& counts = kernel.target->isa->wait_states) rules_.emplace(*counts);
    static const Form label;
    std::map<const Form*, Traits> traits;
    steps_.reserve(code_.size());
    for (const Instruction& instruction : code_) {
      const Form* form = instruction.form != nullptr ? instruction.form : &label;
      if (!traits.contains(form)) traits.emplace(form, Traits{*form});
      Step& step = steps_.emplace_back(Step{&instruction, traits.at(form)});
      instruction.each(instruction.reads() | instruction.writes(), [&](const Operand& reg) {
        for (int64_t i = reg.value; i < reg.value + reg.count; ++i)
          step.registers |= uint64_t{1} << (i / 2 + 21 * static_cast<int>(reg.file)) % 64;
      });
    }
  }

  void run() {
    kernel_.code.reserve(code_.size() * 9 / 8);
    for (size_t at = 0; at < blocks_.size(); ++at) {
      for (size_t i = blocks_[at].begin; i < blocks_[at].end; ++i) {
        Step& step = steps_[i];
        if (step->form != nullptr) {
          step.nops = rules_ ? missing(step, at, i) : lacks_valu(step, at, i);
          if (step.nops == 0 && rules_ && breaks_clause(i)) step.nops = 1;
          write_nops(step);
        }
        kernel_.code.push_back(code_[i]);
      }
    }
  }

 private:
  // The wait states that `later` lacks, over all paths that reach instruction `end` of a block.
  int missing(const Step& later, size_t block, size_t end) const {
    int most = 0;
    walk_back(blocks_, block, end, 0, [&](size_t i, int& passed) {
      const Step& step = steps_[i];
      if (step->form == nullptr) return true;
      if (passed < kShortWait || step->on(Unit::Matrix))
        most = std::max(most, rules_->between(step, later) - passed);
      passed += 1 + step.nops;
      if (step->on(Unit::Control) && step->is("s_nop"))
        passed += static_cast<int>(step->slots[0].value & 15);
      return passed < kLongestWait;
    });
    return most;
  }

  // With XNACK, a run of scalar or of vector accesses is replayed whole after a page fault, so
  // none may write what another reads, and a store may not join loads.
  bool breaks_clause(size_t index) const {
    const Step& last = steps_[index];
    if (!last->on(Unit::Memory) && !last->on(Unit::ScalarMemory)) return false;
    bool breaks = false;
    for (size_t i = index; i-- > 0 && index - i <= kLongestWait;) {
      const Step& step = steps_[i];
      if (step->form == nullptr) continue;
      if (!step->on(last->form->unit)) break;
      const auto conflict = [&](const Step& a, const Step& b) {
        a->each(a->writes(), [&](const Operand& reg) { breaks = breaks || b.reads(reg); });
      };
      breaks = breaks || (step->writes() != 0 && last->form->stores);
      conflict(step, last);
      conflict(last, step);
      conflict(step, step);
      conflict(last, last);
      if (step.nops > 0) break;
    }
    return breaks;
  }

  // Even with interlocks, two pairs need a vector instruction between them.
  bool lacks_valu(const Step& later, size_t block, size_t end) const {
    if (!later.is.permutes && !later->on(Unit::Matrix)) return false;
    bool lacks = false;
    walk_back(blocks_, block, end, std::tuple(), [&](size_t i, std::tuple<>) {
      const Step& step = steps_[i];
      if (!step.is.valu) return later.is.permutes || !step->is("v_nop");
      lacks = lacks || (later.is.permutes && (step->named_writes() & mc::kExec) != 0);
      if (later->on(Unit::Matrix) && step->on(Unit::Matrix))
        for (size_t factor = 1; factor < (later->is("v_swmmac") ? 4 : 3); ++factor)
          lacks = lacks || overlap(step->slots[0], later->slots[factor]);
      return false;
    });
    return lacks;
  }

  void write_nops(const Step& step) const {
    for (int left = step.nops; left > 0; left -= 16) {
      // The hardware drops a v_nop too early for it to separate a permute from v_cmpx.
      const Operand source = step->slots[1];
      kernel_.append(step->line, rules_ ? kernel_.make("s_nop", {number(std::min(left, 16) - 1)})
                                 : step.is.permutes ? kernel_.make("v_mov_b32", {source, source})
                                                    : kernel_.make("v_nop"));
    }
  }

  Kernel& kernel_;
  std::optional<Rules> rules_;  // none where the hardware interlocks
  std::vector<Block> blocks_;
  Code code_;  // as it was
  std::vector<Step> steps_;
};

}  // namespace

void resolve_hazards(Kernel& kernel) {
  avoid_errata(kernel);
  Resolver(kernel).run();
  if (kernel.has_erratum("valu-trans-use-hazard")) guard_transcendentals(kernel);
  if (kernel.target->isa->sgpr_read_hazard) guard_scalar_registers(kernel);
}

}  // namespace rocke::machine
