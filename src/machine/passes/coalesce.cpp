#include <algorithm>

#include "machine/flow.h"
#include "machine/passes.h"

namespace rocke::machine {
namespace {

bool are_live_together(const Range& a, const Range& b) {
  for (auto x = a.begin(), y = b.begin(); x != a.end() && y != b.end();) {
    if (x->begin < y->end && y->begin < x->end) return true;
    x->end <= y->end ? ++x : ++y;
  }
  return false;
}

class Coalescer {
 public:
  explicit Coalescer(Kernel& kernel)
      : kernel_(kernel),
        liveness_(kernel),
        ranges_(live_ranges(kernel, liveness_, true)),
        alignments_(alignments(kernel)),
        homes_(kernel.registers.size()) {}

  void run(bool pairs) {
    // Inner loops choose first, and within them the products. What a loop may skip comes next,
    // and FMAs last, since those spare no copy.
    std::vector<std::pair<int, const Instruction*>> wishes;
    for (const Block& block : liveness_.blocks) {
      const bool skipped = block.begin > 0 && kernel_.code[block.begin - 1].is("s_cbranch_scc0") &&
                           kernel_.code[block.begin].kind != Instruction::Kind::Label;
      for (size_t i = block.begin; i < block.end; ++i) {
        const Instruction& instruction = kernel_.code[i];
        if (pairs && instruction.is("v_fma_f32") && instruction.slots[3].flags == 0 &&
            !instruction.slots[1].is_integer() && !instruction.slots[2].is_integer())
          wishes.emplace_back(1, &instruction);
        if (instruction.on(Unit::Matrix) || instruction.kind == Instruction::Kind::Copy)
          wishes.emplace_back(-3 * block.depth + (instruction.on(Unit::Matrix) ? -1 : skipped),
                              &instruction);
      }
    }
    std::ranges::sort(wishes);
    for (const auto& [rank, wish] : wishes)
      join(resolved(wish->slots[0]), resolved(wish->slots[wish->form ? 3 : 1]));

    for (Instruction& instruction : kernel_.code)
      for (Operand& operand : instruction.operands()) operand = resolved(operand);
    std::erase_if(kernel_.code, [](const Instruction& instruction) {
      return instruction.kind == Instruction::Kind::Copy &&
             instruction.slots[0] == instruction.slots[1];
    });
  }

 private:
  // The register that another has become a part of.
  struct Home {
    int id = -1, offset = 0;
  };

  Operand resolved(Operand operand) const {
    while (operand.kind == Operand::Kind::Virtual && homes_[operand.id].id >= 0) {
      operand.value += homes_[operand.id].offset;
      operand.id = homes_[operand.id].id;
    }
    return operand;
  }

  bool is_free(const Operand& operand) const {
    return operand.kind == Operand::Kind::Virtual && kernel_.registers[operand.id].pin < 0;
  }

  // Makes the shorter register a part of the longer, if it fits inside.
  void join(Operand a, Operand b) {
    if (!is_free(a) || !is_free(b) || a.file != b.file || a.id == b.id || a.count != b.count)
      return;
    const auto rank = [&](const Operand& x) {
      return std::pair(kernel_.registers[x.id].count, -x.id);
    };
    if (rank(a) < rank(b)) std::swap(a, b);
    const int offset = static_cast<int>(a.value - b.value);
    const int count = kernel_.registers[b.id].count;
    if (offset < 0 || offset + count > kernel_.registers[a.id].count) return;
    Range* outer = &ranges_[liveness_.cells.first_of(a.id) + offset];
    const Range* inner = &ranges_[liveness_.cells.first_of(b.id)];
    for (int i = 0; i < count; ++i)
      if (are_live_together(outer[i], inner[i])) return;
    if (!alignments_[a.id].include(alignments_[b.id], offset)) return;
    for (int i = 0; i < count; ++i) {
      merged_.clear();
      std::ranges::merge(outer[i], inner[i], std::back_inserter(merged_), {}, &Segment::begin,
                         &Segment::begin);
      outer[i].clear();
      for (const Segment segment : merged_) {
        if (!outer[i].empty() && outer[i].back().end == segment.begin)
          outer[i].back().end = segment.end;
        else
          outer[i].push_back(segment);
      }
    }
    homes_[b.id] = {a.id, offset};
  }

  Kernel& kernel_;
  Liveness liveness_;
  std::vector<Range> ranges_;
  std::vector<Alignment> alignments_;
  std::vector<Home> homes_;
  Range merged_;
};

// An `else` that held only copies may be empty now.
void drop_empty_jumps(Code& code) {
  size_t kept = 0;
  for (size_t i = 0; i < code.size(); ++i) {
    bool empty = false;
    if (code[i].on(Unit::Branch) && code[i].is("s_branch"))
      for (size_t j = i + 1; j < code.size() && code[j].kind == Instruction::Kind::Label; ++j)
        empty = empty || code[j].slots[0] == code[i].slots[0];
    if (!empty) code[kept++] = code[i];
  }
  code.resize(kept);
}

}  // namespace

void coalesce(Kernel& kernel, bool pairs) {
  Coalescer(kernel).run(pairs);
  drop_empty_jumps(kernel.code);
  kernel.drop_unused_registers();
}

}  // namespace rocke::machine
