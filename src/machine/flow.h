// Basic blocks and liveness, for code whose loops and conditions have been lowered to branches.
//
// Liveness follows single dwords, called cells, so the parts of a range live and die separately.
// A write ends a cell's life even under a partial EXEC: whatever takes the register in between
// writes only those same lanes.
#pragma once

#include <bit>
#include <set>

#include "machine/kernel.h"

namespace rocke::machine {

struct Block {
  size_t begin = 0, end = 0;
  std::vector<size_t> successors, predecessors;
  int depth = 0;  // of loops
};

std::vector<Block> find_blocks(const Kernel& kernel);

class Bits {
 public:
  explicit Bits(size_t size = 0) : words_((size + 63) / 64) {}
  bool operator[](size_t bit) const { return (words_[bit / 64] >> bit % 64 & 1) != 0; }
  void set(size_t bit) { words_[bit / 64] |= uint64_t{1} << bit % 64; }
  void reset(size_t bit) { words_[bit / 64] &= ~(uint64_t{1} << bit % 64); }
  // Whether that added any.
  bool include(const Bits& other);
  // Over the bits from `begin` up to `end`.
  bool any(size_t begin, size_t end) const;
  void set(size_t begin, size_t end);

  template <class Visit>
  void each(const Visit& visit) const {
    for (size_t word = 0; word < words_.size(); ++word)
      for (uint64_t left = words_[word]; left != 0; left &= left - 1)
        visit(word * 64 + std::countr_zero(left));
  }

 private:
  std::vector<uint64_t> words_;
};

// Numbers the cells: the physical ones, the named ones, then those of virtual registers. A pinned
// register has the cells that it is pinned to.
class Cells {
 public:
  static constexpr size_t kPerFile = 256, kNamed = 3 * kPerFile, kScc = kNamed + 3;
  static constexpr size_t kPhysical = kNamed + 4;

  explicit Cells(const Kernel& kernel);
  size_t size() const { return files_.size(); }
  File file(size_t cell) const { return files_[cell]; }
  size_t first_of(size_t reg) const { return firsts_[reg]; }
  size_t first(const Operand& reg) const {
    return reg.value + (reg.kind == Operand::Kind::Virtual ? firsts_[reg.id] : physical(reg.file));
  }
  static size_t physical(File file) { return static_cast<size_t>(file) * kPerFile; }

  template <class Visit>
  void each_read(const Instruction& instruction, const Visit& visit) const {
    each(instruction, instruction.reads(), instruction.named_reads(), visit);
  }
  template <class Visit>
  void each_written(const Instruction& instruction, const Visit& visit) const {
    each(instruction, instruction.writes(), instruction.named_writes(), visit);
  }
  // From what is live after the instruction to what is live before it.
  void step_back(const Instruction& instruction, Bits& live) const;

 private:
  template <class Visit>
  void each(const Instruction& instruction, unsigned roles, unsigned named,
            const Visit& visit) const {
    instruction.each(roles, [&](const Operand& reg) {
      for (size_t cell = first(reg), end = cell + reg.count; cell < end; ++cell) visit(cell);
    });
    for (; named != 0; named &= named - 1) visit(kNamed + std::countr_zero(named));
  }

  std::vector<size_t> firsts_;
  std::vector<File> files_;
};

struct Liveness {
  // Instructions for which `ignored` holds, given what is live after them, keep nothing alive.
  using Ignore = bool (*)(const Instruction&, const Cells&, const Bits&);
  explicit Liveness(const Kernel& kernel, Ignore ignored = nullptr);

  Cells cells;
  std::vector<Block> blocks;
  std::vector<Bits> in, out;  // by block
};

// Instruction i reads at time 2i and writes at 2i + 1.
struct Segment {
  uint32_t begin, end;
};
using Range = std::vector<Segment>;  // in order

// When each cell is live. An instruction that may write part of its result before it has read its
// sources keeps them live past that write; with `sums_may_tie`, all but the sum of a product.
std::vector<Range> live_ranges(const Kernel& kernel, const Liveness& liveness, bool sums_may_tie);

// A virtual register's first physical one must be `phase` modulo `step`, for the sake of the
// instructions that use ranges of it.
struct Alignment {
  int step = 1, phase = 0;

  // Adds the demand of something that starts `offset` dwords in. False if it cannot also be met.
  bool include(Alignment other, int offset);
};

std::vector<Alignment> alignments(const Kernel& kernel);

// Finds a fixed point forwards. visit(i, state) turns the state before instruction i into the one
// after it; State::include merges another in, and says whether that changed anything.
template <class State, class Visit>
void flow_forward(const Kernel& kernel, const Visit& visit) {
  const std::vector<Block> blocks = find_blocks(kernel);
  std::vector<State> before(blocks.size());
  std::vector<bool> stale(blocks.size(), true);
  for (size_t at = 0; at < blocks.size();) {
    size_t next = at + 1;
    if (stale[at]) {
      stale[at] = false;
      State state = before[at];
      for (size_t i = blocks[at].begin; i < blocks[at].end; ++i) visit(i, state);
      for (const size_t successor : blocks[at].successors) {
        if (!before[successor].include(state)) continue;
        stale[successor] = true;
        next = std::min(next, successor);
      }
    }
    at = next;
  }
}

// Goes back along every path that reaches instruction `end` of a block. visit(i, state) adds
// instruction i to a path, and says whether anything before it can matter.
template <class State, class Visit>
void walk_back(const std::vector<Block>& blocks, size_t block, size_t end, State state,
               const Visit& visit) {
  std::set<std::pair<size_t, State>> seen;
  std::vector<std::pair<size_t, State>> paths;
  while (true) {
    bool open = true;
    while (open && end > blocks[block].begin) open = visit(--end, state);
    for (const size_t before : blocks[block].predecessors)
      if (open && seen.emplace(before, state).second) paths.emplace_back(before, state);
    if (paths.empty()) return;
    std::tie(block, state) = paths.back();
    paths.pop_back();
    end = blocks[block].end;
  }
}

}  // namespace rocke::machine
