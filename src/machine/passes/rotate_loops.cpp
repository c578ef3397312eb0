// top: early; late; branch top    becomes    early; skip to tail if done
//                                            top: late; early; branch top
//                                            tail: late
//
// Instructions run in the order that they did, but `late` now shares a block with the `early` of
// the next iteration, so the scheduler can weave the two together.
#include <algorithm>
#include <map>

#include "machine/flow.h"
#include "machine/passes.h"
#include "machine/passes/dependences.h"

namespace rocke::machine {
namespace {

using Kind = Instruction::Kind;

// Takes up to half of the products out of `body`: the last ones that can move to its end.
Code take_late(Code& body, const Cells& cells) {
  const auto products =
      std::ranges::count_if(body, [](const auto& i) { return i.on(Unit::Matrix); });
  Bits read(cells.size()), written(cells.size());
  Code early, late;
  for (size_t i = body.size(); i-- > 0;) {
    const Instruction& instruction = body[i];
    bool sinks = instruction.on(Unit::Matrix) && std::ssize(late) < products / 2;
    cells.each_read(instruction, [&](size_t cell) { sinks = sinks && !written[cell]; });
    cells.each_written(instruction,
                       [&](size_t cell) { sinks = sinks && !written[cell] && !read[cell]; });
    (sinks ? late : early).push_back(instruction);
    if (sinks) continue;
    cells.each_read(instruction, [&](size_t cell) { read.set(cell); });
    cells.each_written(instruction, [&](size_t cell) { written.set(cell); });
  }
  body.assign(early.rbegin(), early.rend());
  std::ranges::reverse(late);
  return late;
}

// The reads follow the iteration's LDS writes, so products that end well before those hide nothing.
bool reaches_the_reads(const Kernel& kernel, const Code& early, const Code& late) {
  int products = 0, writes = 0;
  for (const Instruction& product : late) products += timing_of(kernel, product).busy;
  for (const Instruction& instruction : early) {
    if (instruction.on(Unit::Lds) && instruction.form->stores)
      writes += timing_of(kernel, instruction).busy;
    // Then the iteration lasts until that load ends, and they hide behind it.
    if (instruction.form != nullptr && instruction.form->to_lds) return products > 0;
  }
  return 3 * products > 2 * writes;
}

// A copy of `early` with registers of its own for what does not outlive it.
Code first_iteration(Kernel& kernel, Code early, const Cells& cells, const Bits& outliving) {
  std::map<int, int> fresh;
  for (Instruction& instruction : early) {
    for (Operand& operand : instruction.operands()) {
      if (operand.kind != Operand::Kind::Virtual || kernel.registers[operand.id].pin >= 0) continue;
      const size_t first = cells.first_of(operand.id);
      const int count = kernel.registers[operand.id].count;
      if (outliving.any(first, first + count)) continue;
      const auto [entry, added] = fresh.emplace(operand.id, 0);
      if (added) entry->second = kernel.add_register(operand.file, count).id;
      operand.id = entry->second;
    }
  }
  return early;
}

}  // namespace

bool rotate_loops(Kernel& kernel) {
  const Liveness liveness(kernel);
  const Code code = std::exchange(kernel.code, {});
  const auto append = [&](std::span<const Instruction> part) {
    kernel.code.insert(kernel.code.end(), part.begin(), part.end());
  };
  for (size_t at = 0; at < liveness.blocks.size(); ++at) {
    const Block& block = liveness.blocks[at];
    const std::span all = std::span(code).subspan(block.begin, block.end - block.begin);
    const auto has = [&](std::string_view prefix) {
      return std::ranges::any_of(all, [&](const Instruction& i) { return i.is(prefix); });
    };
    // A loop that sets priorities takes turns with another wave, in an order of its own design.
    const bool suits = all.back().is("s_cbranch_scc1") && block.successors[0] == at;
    Code early, late;
    if (suits && has("s_barrier") && !has("s_setprio")) {
      early.assign(all.begin() + 1, all.end() - 1);
      std::erase_if(early, [](const Instruction& i) { return i.kind == Kind::Fence; });
      late = take_late(early, liveness.cells);
    }
    if (!reaches_the_reads(kernel, early, late)) {
      append(all);
      continue;
    }
    Bits outliving = liveness.in[at];
    outliving.include(liveness.out[at]);
    for (const Instruction& product : late)
      liveness.cells.each_read(product, [&](size_t cell) { outliving.set(cell); });
    const Operand top = kernel.add_label(), tail = kernel.add_label();
    append(all.first(1));
    append(first_iteration(kernel, early, liveness.cells, outliving));
    append({{kernel.make("s_cbranch_scc0", {tail}), Instruction::pseudo(Kind::Label, {top})}});
    append(late);
    append(early);
    append({{kernel.make("s_cbranch_scc1", {top}), Instruction::pseudo(Kind::Label, {tail})}});
    append(late);
  }
  return kernel.code.size() != code.size();
}

}  // namespace rocke::machine
