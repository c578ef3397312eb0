#include "machine/flow.h"

#include <algorithm>

#include "machine/text.h"

namespace rocke::machine {
namespace {

constexpr size_t kMaxLivenessBits = size_t{1} << 30;

// The bits of word `word` that lie in [begin, end).
uint64_t within(size_t word, size_t begin, size_t end) {
  uint64_t mask = ~uint64_t{0};
  if (word == begin / 64) mask <<= begin % 64;
  if (word == (end - 1) / 64) mask &= ~uint64_t{0} >> (63 - (end - 1) % 64);
  return mask;
}

// A scalar load may be replayed after a page fault, so its address must outlive it.
bool writes_early(const Instruction& instruction) {
  return instruction.on(Unit::ScalarMemory) ||
         (instruction.is_valu() && instruction.slots[0].count > 1 &&
          !instruction.slots[0].in(File::Sgpr));
}

}  // namespace

std::vector<Block> find_blocks(const Kernel& kernel) {
  const Code& code = kernel.code;
  std::vector<Block> blocks;
  std::vector<size_t> block_of_label(kernel.labels.size());
  for (size_t i = 0; i < code.size(); ++i) {
    ensure(code[i].kind < Instruction::Kind::For, "control flow has not been lowered");
    const bool label = code[i].kind == Instruction::Kind::Label;
    if (i == 0 || label || code[i - 1].on(Unit::Branch)) blocks.push_back({i});
    blocks.back().end = i + 1;
    if (label) block_of_label[code[i].slots[0].id] = blocks.size() - 1;
  }
  for (size_t at = 0; at < blocks.size(); ++at) {
    const auto link = [&](size_t to) {
      blocks[at].successors.push_back(to);
      blocks[to].predecessors.push_back(at);
      for (size_t inner = to; inner <= at; ++inner) ++blocks[inner].depth;
    };
    const Instruction& last = code[blocks[at].end - 1];
    if (last.is("s_endpgm")) continue;
    if (last.on(Unit::Branch)) link(block_of_label[last.slots[0].id]);
    if (!last.is("s_branch") && at + 1 < blocks.size()) link(at + 1);
  }
  return blocks;
}

bool Bits::include(const Bits& other) {
  uint64_t added = 0;
  for (size_t i = 0; i < words_.size(); ++i) {
    added |= other.words_[i] & ~words_[i];
    words_[i] |= other.words_[i];
  }
  return added != 0;
}

bool Bits::any(size_t begin, size_t end) const {
  for (size_t word = begin / 64; word * 64 < end; ++word)
    if ((words_[word] & within(word, begin, end)) != 0) return true;
  return false;
}

void Bits::set(size_t begin, size_t end) {
  for (size_t word = begin / 64; word * 64 < end; ++word) words_[word] |= within(word, begin, end);
}

Cells::Cells(const Kernel& kernel) {
  for (const File file : {File::Vgpr, File::Agpr, File::Sgpr})
    files_.insert(files_.end(), kPerFile, file);
  files_.resize(kPhysical, File::Sgpr);
  firsts_.reserve(kernel.registers.size());
  for (const Register& reg : kernel.registers) {
    firsts_.push_back(reg.pin >= 0 ? physical(reg.file) + reg.pin : files_.size());
    if (reg.pin < 0) files_.insert(files_.end(), reg.count, reg.file);
  }
}

void Cells::step_back(const Instruction& instruction, Bits& live) const {
  each_written(instruction, [&](size_t cell) { live.reset(cell); });
  each_read(instruction, [&](size_t cell) { live.set(cell); });
}

Liveness::Liveness(const Kernel& kernel, Ignore ignored)
    : cells(kernel), blocks(find_blocks(kernel)) {
  if (blocks.size() * cells.size() > kMaxLivenessBits)
    refuse(0,
           "the kernel has {} blocks and {} dwords of registers; their product may be {}. Roll up "
           "a loop.",
           blocks.size(), cells.size(), kMaxLivenessBits);
  in.assign(blocks.size(), Bits(cells.size()));
  out = in;
  std::vector<bool> stale(blocks.size(), true);
  Bits live;
  for (bool again = true; std::exchange(again, false);) {
    for (size_t at = blocks.size(); at-- > 0;) {
      if (!stale[at]) continue;
      stale[at] = false;
      live = out[at];
      for (size_t i = blocks[at].end; i-- > blocks[at].begin;)
        if (ignored == nullptr || !ignored(kernel.code[i], cells, live))
          cells.step_back(kernel.code[i], live);
      if (!in[at].include(live)) continue;
      for (const size_t before : blocks[at].predecessors) {
        if (!out[before].include(live)) continue;
        stale[before] = true;
        again = again || before >= at;
      }
    }
  }
}

std::vector<Range> live_ranges(const Kernel& kernel, const Liveness& liveness, bool sums_may_tie) {
  const Cells& cells = liveness.cells;
  std::vector<Range> ranges(cells.size());
  std::vector<uint32_t> until(cells.size());  // zero while a cell is dead
  const auto close = [&](size_t cell, uint32_t begin) {
    Range& range = ranges[cell];
    if (!range.empty() && range.back().begin <= until[cell])
      range.back().begin = begin;
    else
      range.push_back({begin, until[cell]});
    until[cell] = 0;
  };
  for (size_t at = liveness.blocks.size(); at-- > 0;) {
    const Block& block = liveness.blocks[at];
    liveness.out[at].each([&](size_t cell) { until[cell] = 2 * block.end; });
    for (auto i = static_cast<uint32_t>(block.end); i-- > block.begin;) {
      const Instruction& instruction = kernel.code[i];
      instruction.each(instruction.writes(), [&](const Operand& reg) {
        for (size_t cell = cells.first(reg), end = cell + reg.count; cell < end; ++cell) {
          until[cell] = std::max(until[cell], 2 * i + 2);
          close(cell, 2 * i + 1);
        }
      });
      const bool early = writes_early(instruction);
      instruction.each(instruction.reads(), [&](const Operand& reg) {
        const bool ties =
            sums_may_tie && instruction.on(Unit::Matrix) && &reg == &instruction.slots[3];
        for (size_t cell = cells.first(reg), end = cell + reg.count; cell < end; ++cell)
          until[cell] = std::max(until[cell], 2 * i + (early && !ties ? 2 : 1));
      });
    }
    liveness.in[at].each([&](size_t cell) {
      if (until[cell] > 2 * block.begin) close(cell, 2 * block.begin);
    });
  }
  for (Range& range : ranges) std::ranges::reverse(range);
  return ranges;
}

bool Alignment::include(Alignment other, int offset) {
  other.phase = (other.phase - offset) & (other.step - 1);
  if (((phase - other.phase) & (std::min(step, other.step) - 1)) != 0) return false;
  if (other.step > step) *this = other;
  return true;
}

std::vector<Alignment> alignments(const Kernel& kernel) {
  std::vector<Alignment> all(kernel.registers.size());
  for (const Instruction& instruction : kernel.code) {
    if (instruction.form == nullptr) continue;
    for (const Operand& reg : instruction.operands()) {
      if (reg.kind != Operand::Kind::Virtual || reg.count == 1) continue;
      const int step = kernel.alignment(reg.file, reg.count);
      if (!all[reg.id].include({step}, static_cast<int>(reg.value)))
        refuse(instruction.line,
               "{} must start at a multiple of {}, which another range of that register rules out. "
               "Copy one of them.",
               print(kernel, reg), step);
    }
  }
  return all;
}

}  // namespace rocke::machine
