#include <algorithm>
#include <numeric>

#include "machine/passes.h"
#include "support/numbers.h"

namespace rocke::machine {
namespace {

// The instructions from a buffer's first access to its last, and all of any loop that has one.
struct Life {
  size_t begin = SIZE_MAX, end = 0;
};

class Lives {
 public:
  explicit Lives(const Kernel& kernel) : code_(kernel.code), lives_(kernel.buffers.size()) {
    std::vector<size_t> label_at(kernel.labels.size());
    for (size_t i = 0; i < code_.size(); ++i) {
      const Instruction& instruction = code_[i];
      if (instruction.kind == Instruction::Kind::Label) label_at[instruction.slots[0].id] = i;
      if (!instruction.touches_lds() || instruction.form->mentions("permute") ||
          instruction.is("ds_swizzle"))
        continue;
      if (instruction.buffer == Instruction::kAnyBuffer) {
        unknown_ = true;
        continue;
      }
      Life& life = lives_[instruction.buffer];
      life = {std::min(life.begin, i), i + 1};
    }
    for (size_t i = 0; i < code_.size(); ++i)
      if (code_[i].on(Unit::Branch) && code_[i].size == 1)
        jumps_.emplace_back(i, label_at[code_[i].slots[0].id]);
    for (Life& life : lives_)
      for (bool grew = true; std::exchange(grew, false);)
        for (const auto& [from, to] : jumps_)
          if (to <= from && to < life.end && from >= life.begin &&
              (to < life.begin || from >= life.end)) {
            life = {std::min(life.begin, to), std::max(life.end, from + 1)};
            grew = true;
          }
  }

  bool may_share(size_t a, size_t b) const {
    if (unknown_ || lives_[a].end == 0 || lives_[b].end == 0) return false;
    if (lives_[a].begin > lives_[b].begin) std::swap(a, b);
    for (size_t i = lives_[a].end; i + 1 < lives_[b].begin; ++i) {
      const Instruction& drain = code_[i];
      const bool drains = drain.kind == Instruction::Kind::Drain &&
                          (drain.buffer < 0 || static_cast<size_t>(drain.buffer) == a);
      const bool waits = code_[i + 1].is("s_barrier") &&
                         (code_[i + 1].size == 0 || code_[i + 2].is("s_barrier_wait"));
      const auto skips = [&](const auto& jump) { return jump.first < i && jump.second > i; };
      if (drains && waits && std::ranges::none_of(jumps_, skips)) return true;
    }
    return false;
  }

 private:
  const Code& code_;
  std::vector<Life> lives_;
  std::vector<std::pair<size_t, size_t>> jumps_;
  bool unknown_ = false;  // some access names no buffer
};

void choose_addresses(Kernel& kernel, bool share) {
  std::vector<LdsBuffer>& buffers = kernel.buffers;
  if (std::ranges::all_of(buffers, [](const LdsBuffer& buffer) { return buffer.address >= 0; }))
    return;
  const Lives lives(kernel);
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  if (share) std::ranges::stable_sort(order, {}, [&](size_t i) { return -buffers[i].bytes; });
  for (const size_t i : order) {
    LdsBuffer& buffer = buffers[i];
    if (buffer.address >= 0) continue;
    std::vector<std::pair<int, int>> taken;
    for (size_t j = 0; j < buffers.size(); ++j)
      if (buffers[j].address >= 0 && !(share && lives.may_share(i, j)))
        taken.emplace_back(buffers[j].address, buffers[j].address + buffers[j].bytes);
    std::ranges::sort(taken);
    buffer.address = 0;
    for (const auto& [begin, end] : taken)
      if (buffer.address < end && begin < buffer.address + buffer.bytes)
        buffer.address = round_up(end, buffer.alignment);
  }
}

}  // namespace

void place_lds(Kernel& kernel, bool share) {
  choose_addresses(kernel, share);
  if (kernel.lds_bytes() > kernel.target->lds_bytes)
    refuse(0, "the buffers need {} bytes of LDS; {} has {}. They are {}.", kernel.lds_bytes(),
           kernel.target->name, kernel.target->lds_bytes,
           join(kernel.buffers, ", ", [](const LdsBuffer& buffer) {
             return format("@{} ({} bytes at {})", buffer.name, buffer.bytes, buffer.address);
           }));
  for (Instruction& instruction : kernel.code) {
    bool moved = std::exchange(instruction.offset_in_buffer, false);
    if (moved) instruction.offset += kernel.buffers[instruction.buffer].address;
    for (Operand& operand : instruction.operands()) {
      if (operand.kind != Operand::Kind::Buffer) continue;
      operand = Operand::integer(kernel.buffers[operand.id].address + operand.value);
      moved = true;
    }
    if (!moved) continue;
    try {
      instruction.form = kernel
                             .make(instruction.form->name, instruction.operands(),
                                   instruction.form->modifiers, instruction.offset)
                             .form;
    } catch (const CompileError& error) {
      refuse(instruction.line, "with its buffer placed, {}", error.what());
    }
  }
}

}  // namespace rocke::machine
