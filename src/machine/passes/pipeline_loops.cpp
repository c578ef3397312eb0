// Step t of the pipeline runs stage s of iteration t - s, for every s. With S stages:
//
//   if there are fewer than S iterations: the loop as written
//   else: steps 0 to S - 2; then a loop of whole steps, unrolled once for each copy of a register;
//         then, from wherever that loop ended, the steps that finish the last iterations.
#include <algorithm>
#include <map>
#include <set>

#include "machine/flow.h"
#include "machine/passes.h"
#include "machine/text.h"

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;

class Pipeliner {
 public:
  Pipeliner(Kernel& kernel, const Instruction& loop, std::span<const Instruction> body)
      : kernel_(kernel), loop_(loop), body_(body), index_(loop.slots[0]) {
    for (const Instruction& instruction : body) stages_ = std::max(stages_, instruction.stage + 1);
  }

  void run() {
    find_copies();
    const Operand plain = kernel_.add_label(), top = kernel_.add_label(), end = kernel_.add_label();
    const Operand next = kernel_.add_register(File::Sgpr);
    kernel_.append(loop_.line, "s_mov_b32", {next, loop_.slots[1]});
    kernel_.append(loop_.line, "s_cmp_lt_i32", {next, loop_.slots[2]});
    for (int i = 0; i < stages_; ++i) {
      if (i > 0) append_loop_step(kernel_, loop_, next, next);
      kernel_.append(loop_.line, "s_cbranch_scc0", {plain});
    }

    kernel_.append(loop_.line, "s_mov_b32", {next, loop_.slots[1]});
    std::vector<Operand> exits;
    for (int t = 0; t < stages_ - 1 + unroll_; ++t) {
      if (t == stages_ - 1) place(top);
      push(Instruction::pseudo(Kind::Copy, {copy_of(index_, t), next}));
      step(t, 0, std::min(t, stages_ - 1));
      append_loop_step(kernel_, loop_, next, next);
      if (t < stages_ - 1) continue;
      exits.push_back(kernel_.add_label());
      const bool last = std::ssize(exits) == unroll_;
      kernel_.append(loop_.line, last ? "s_cbranch_scc1" : "s_cbranch_scc0",
                     {last ? top : exits.back()});
    }
    for (int exit = unroll_; exit-- > 0;) {
      place(exits[exit]);
      const int last = stages_ - 1 + exit;
      for (int late = 1; late < stages_; ++late) step(last + late, late, stages_ - 1);
      for (const auto& [id, copies] : copies_) {
        const Operand reg = kernel_.whole(id);
        push(Instruction::pseudo(Kind::Copy, {reg, id == index_.id ? next : copy_of(reg, last)}));
      }
      kernel_.append(loop_.line, "s_branch", {end});
    }

    place(plain);
    push(loop_);
    for (const Instruction& instruction : body_) push(instruction);
    push(Instruction::pseudo(Kind::End));
    place(end);
  }

 private:
  struct Use {
    std::set<int> stages;
    int writing_stage = -1;
    bool rewritten = false;  // in a second stage
    bool carried = false;    // read before the iteration has written it
    std::vector<bool> written;
    uint32_t line = 0;
  };

  // VCC, M0, SCC, EXEC and physical registers cannot be copied, so each stays within a stage.
  void check_fixed_registers() const {
    const Cells cells(kernel_);
    std::map<size_t, int> writers;
    // The second round sees what the iteration before left.
    for (int round = 0; round < 2; ++round) {
      for (const Instruction& at : body_) {
        cells.each_read(at, [&](size_t cell) {
          if (cell < Cells::kPhysical && writers.contains(cell) && writers[cell] != at.stage)
            refuse(at.line,
                   "this reads a physical register that stage {} writes. Only virtual registers "
                   "can cross stages.",
                   writers[cell]);
        });
        cells.each_written(at, [&](size_t cell) { writers[cell] = at.stage; });
      }
    }
  }

  void find_copies() {
    if (index_.kind != Operand::Kind::Virtual || kernel_.registers[index_.id].pin >= 0 ||
        kernel_.registers[index_.id].count != 1)
      refuse(loop_.line, "the index of a pipelined loop must be a virtual register of its own.");
    std::map<int, Use> uses;
    uses[index_.id] = {{0}, 0, false, false, {true}};
    for (const Instruction& at : body_) {
      if (at.kind >= Kind::For || at.kind == Kind::Label || at.on(Unit::Branch))
        refuse(at.line, "a loop with stages holds no loops, conditions, labels or branches.");
      for (const bool writing : {false, true}) {
        at.each(writing ? at.writes() : at.reads(), [&](const Operand& reg) {
          if (reg.kind != Operand::Kind::Virtual || kernel_.registers[reg.id].pin >= 0) return;
          Use& use = uses[reg.id];
          if (use.stages.insert(at.stage).second) use.line = at.line;
          use.written.resize(kernel_.registers[reg.id].count);
          for (int i = 0; i < reg.count; ++i) {
            if (writing) use.written[reg.value + i] = true;
            use.carried = use.carried || !use.written[reg.value + i];
          }
          if (!writing) return;
          use.rewritten =
              use.rewritten || (use.writing_stage >= 0 && use.writing_stage != at.stage);
          use.writing_stage = at.stage;
          if (reg.id == index_.id || std::ranges::count(loop_.operands(), reg) > 0)
            refuse(at.line, "a loop with stages may not write its own index, bound or step.");
        });
      }
    }
    check_fixed_registers();
    for (const auto& [id, use] : uses) {
      if (use.writing_stage < 0 || (use.stages.size() == 1 && id != index_.id)) continue;
      if (use.carried || use.rewritten || *use.stages.begin() < use.writing_stage)
        refuse(use.line,
               "{} crosses stages, so each iteration must write it in one stage, before reading it "
               "in that stage or a later one. Copy it to a new register for the later stage.",
               print(kernel_, kernel_.whole(id)));
      copies_[id].resize(*use.stages.rbegin() - use.writing_stage + 1);
      unroll_ = std::max(unroll_, static_cast<int>(copies_[id].size()));
    }
    if (body_.size() * (unroll_ + 1) * stages_ + kernel_.code.size() > kMaxInstructions)
      refuse(loop_.line, "pipelined, this loop would pass the limit of {} instructions.",
             kMaxInstructions);
    for (auto& [id, copies] : copies_) {
      copies.resize(unroll_);
      const Operand reg = kernel_.whole(id);
      for (Operand& copy : copies) copy = kernel_.add_register(reg.file, reg.count);
    }
  }

  Operand copy_of(Operand reg, int iteration) const {
    if (reg.kind == Operand::Kind::Virtual && copies_.contains(reg.id))
      reg.id = copies_.at(reg.id)[iteration % unroll_].id;
    return reg;
  }

  // Whole stages stay together, so that none disturbs another's SCC or M0.
  void step(int t, int first, int last) {
    for (int stage = first; stage <= last; ++stage) {
      for (Instruction instruction : body_) {
        if (instruction.stage != stage) continue;
        for (Operand& operand : instruction.operands()) operand = copy_of(operand, t - stage);
        push(instruction);
      }
    }
  }

  void push(Instruction instruction) {
    instruction.stage = 0;
    if (instruction.line == 0) instruction.line = loop_.line;
    kernel_.code.push_back(instruction);
  }
  void place(Operand label) { push(Instruction::pseudo(Kind::Label, {label})); }

  Kernel& kernel_;
  const Instruction& loop_;
  std::span<const Instruction> body_;
  Operand index_;
  int stages_ = 1, unroll_ = 1;
  std::map<int, std::vector<Operand>> copies_;
};

}  // namespace

void pipeline_loops(Kernel& kernel) {
  const Code code = std::exchange(kernel.code, {});
  std::vector<size_t> open;
  for (size_t i = 0; i < code.size(); ++i) {
    const Kind kind = code[i].kind;
    if (code[i].opens()) open.push_back(i);
    if (kind == Kind::End) open.pop_back();
    if (code[i].stage == 0 || kind >= Kind::For) {
      kernel.code.push_back(code[i]);
      continue;
    }
    if (open.empty() || code[open.back()].kind != Kind::For)
      refuse(code[i].line, "only an instruction directly inside a `for` has a stage.");
    const size_t start = open.back();
    kernel.code.resize(kernel.code.size() - (i - start));
    while (code[i].kind != Kind::End) ++i;
    Pipeliner(kernel, code[start], std::span(code).subspan(start + 1, i - start - 1)).run();
    open.pop_back();
  }
}

}  // namespace rocke::machine
