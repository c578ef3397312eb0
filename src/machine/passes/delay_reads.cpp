#include <algorithm>

#include "machine/passes.h"
#include "machine/passes/dependences.h"

namespace rocke::machine {
namespace {

bool is_read(const Instruction& instruction) {
  return instruction.on(Unit::Lds) && !instruction.form->stores;
}

// Whether the two must keep their order.
bool holds_back(const Cells& cells, const Instruction& read, const Instruction& later) {
  if (is_boundary(later) || is_synchronization(later) || later.on(Unit::Memory) ||
      (later.on(Unit::Lds) && !is_read(later)) || (later.named_writes() & read.named_reads()) != 0)
    return true;
  bool conflict = false;
  const auto compare = [&](unsigned own, unsigned other) {
    read.each(own, [&](const Operand& a) {
      later.each(other, [&](const Operand& b) {
        const size_t x = cells.first(a), y = cells.first(b);
        conflict = conflict || (x < y + b.count && y < x + a.count);
      });
    });
  };
  compare(read.writes(), later.reads() | later.writes());
  compare(read.reads(), later.writes());
  return conflict;
}

}  // namespace

void delay_reads(Kernel& kernel) {
  const Cells cells(kernel);
  Code& code = kernel.code;
  for (auto read = code.end(); read != code.begin();) {
    if (!is_read(*--read)) continue;
    const auto stop =
        std::find_if(read + 1, read + std::min<ptrdiff_t>(code.end() - read, kReach),
                     [&](const auto& later) { return holds_back(cells, *read, later); });
    std::rotate(read, read + 1, stop);
  }
}

}  // namespace rocke::machine
