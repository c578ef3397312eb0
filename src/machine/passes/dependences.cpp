#include "machine/passes/dependences.h"

#include <algorithm>

namespace rocke::machine {
namespace {

// The dwords that each lane moves.
int data_length(const Instruction& instruction) {
  if (instruction.form->to_lds) return instruction.form->mentions("dwordx") ? 4 : 1;
  int length = 1;
  for (const Operand& operand : instruction.operands())
    if (operand.is_register() && operand.file != File::Sgpr)
      length = std::max<int>(length, operand.count);
  return length;
}

bool may_alias(const Instruction& a, const Instruction& b) {
  return a.buffer < 0 || b.buffer < 0 || a.buffer == b.buffer;
}

// Whether `wait` lasts until `access` has finished.
bool waits_for(const Instruction& wait, const Instruction& access) {
  if (wait.form != nullptr)
    return access.on(Unit::Memory) && wait.form->modifiers.find("vmcnt(0)") != std::string::npos;
  return wait.buffer < 0 || access.on(Unit::Lds) ||
         (access.form->to_lds && may_alias(wait, access));
}

}  // namespace

Unit unit_of(const Instruction& instruction) {
  if (instruction.form != nullptr) return instruction.form->unit;
  if (instruction.kind == Instruction::Kind::Drain) return Unit::Control;
  const bool vector =
      instruction.kind == Instruction::Kind::Copy && !instruction.slots[0].in(File::Sgpr);
  return vector ? Unit::Vector : Unit::Scalar;
}

Timing timing_of(const Kernel& kernel, const Instruction& instruction) {
  if (instruction.kind == Instruction::Kind::Undefined) return {};
  const CodeRules::Latencies& takes = kernel.rules().latencies;
  const int slot = slot_cycles(kernel);
  const int issue =
      slot * (instruction.kind == Instruction::Kind::Copy ? instruction.slots[0].count : 1);
  switch (unit_of(instruction)) {
    case Unit::Scalar: return {issue, 0, 0, issue + takes.scalar};
    case Unit::ScalarMemory: return {slot, 0, 0, 48};
    case Unit::Vector: {
      const bool mask = instruction.slots[0].in(File::Sgpr) || (instruction.writes() & 2) != 0;
      return {issue, 0, issue, issue + takes.vector + (mask ? takes.lane_mask : 0)};
    }
    case Unit::Transcendental: return {slot, 0, 4 * slot, takes.transcendental};
    case Unit::Matrix: {
      if (kernel.target->has(Feature::Mfma))
        return {slot, slot * instruction.form->passes, 8, slot * (instruction.form->passes + 4)};
      const int cycles =
          kernel.target->has(Feature::WmmaRepeated) ? 32 : instruction.slots[1].count * 4;
      return {slot, cycles, cycles, cycles + 4};
    }
    case Unit::Lds: {
      // Each dword of a wave takes the banks one or two cycles, and they serve all the SIMDs.
      const int length = data_length(instruction);
      const int each = takes.lds_word;
      if (!instruction.form->stores)
        return {slot, each * length, 0, takes.lds_load + 2 * each * length};
      return {slot + each * length / 2, takes.lds_store_word * (length + 1), 0, takes.lds_store};
    }
    case Unit::Memory:
      return {slot, (data_length(instruction) > 1 ? 4 : 1) * takes.memory_word, 0, takes.memory};
    default: return {slot};
  }
}

bool is_synchronization(const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::Drain || instruction.is("s_barrier") ||
         (instruction.is("s_wait") && !instruction.form->mentions("alu") &&
          !instruction.form->mentions("depctr"));
}

bool is_boundary(const Instruction& instruction) {
  using Kind = Instruction::Kind;
  return instruction.kind == Kind::Label || instruction.kind == Kind::Fence ||
         instruction.kind == Kind::Interleave || instruction.on(Unit::Branch) ||
         (instruction.on(Unit::Control) && !is_synchronization(instruction));
}

Dependences::Dependences(const Kernel& kernel, std::span<const Instruction> code,
                         const Cells& cells, const Bits& live, std::vector<int>& current) {
  nodes.reserve(code.size());
  std::vector<size_t> touched;
  const auto begin_value = [&](size_t cell, int writer) {
    if (current[cell] < 0) touched.push_back(cell);
    current[cell] = static_cast<int>(values.size());
    values.push_back({cells.file(cell), writer});
  };
  const auto is_counted = [](size_t cell) {
    return cell < Cells::kNamed || cell >= Cells::kPhysical;
  };
  // Most scalar instructions set SCC for nobody. They need only stay clear of those that matter.
  std::vector<bool> scc_matters(code.size());
  bool needed = live[Cells::kScc];
  for (size_t i = code.size(); i-- > 0;) {
    scc_matters[i] = needed;
    needed = (needed && (code[i].named_writes() & mc::kScc) == 0) ||
             (code[i].named_reads() & mc::kScc) != 0;
  }
  std::vector<int> clobbers;
  for (const Instruction& instruction : code) {
    const int index = static_cast<int>(nodes.size());
    Node& node = nodes.emplace_back(Node{unit_of(instruction), timing_of(kernel, instruction)});
    cells.each_read(instruction, [&](size_t cell) {
      if (current[cell] < 0) begin_value(cell, -1);
      Value& value = values[current[cell]];
      if (!value.readers.empty() && value.readers.back() == index) return;
      value.readers.push_back(index);
      if (is_counted(cell)) node.reads.push_back(current[cell]);
      if (value.writer < 0) return;
      const Node& writer = nodes[value.writer];
      int latency = writer.timing.latency;
      // A product takes the sum of the one before it early, and anything else late.
      if (node.unit == Unit::Matrix && kernel.target->has(Feature::Mfma) &&
          writer.unit <= Unit::Matrix)
        latency = writer.unit == Unit::Matrix ? writer.timing.busy : latency + 8;
      if (node.unit == Unit::Memory && writer.unit == Unit::Scalar) latency += slot_cycles(kernel);
      link(value.writer, index, latency);
    });
    cells.each_written(instruction, [&](size_t cell) {
      if (current[cell] >= 0) {
        const Value& old = values[current[cell]];
        for (const int reader : old.readers) link(reader, index, 0);
        if (old.readers.empty()) link(old.writer, index, 0);
      }
      if (cell == Cells::kScc && !scc_matters[index]) return clobbers.push_back(index);
      if (cell == Cells::kScc)
        for (const int clobber : std::exchange(clobbers, {})) link(clobber, index, 0);
      begin_value(cell, index);
      if (is_counted(cell)) node.writes.push_back(current[cell]);
    });
  }
  for (const size_t cell : touched) values[std::exchange(current[cell], -1)].outlives = live[cell];
  order_memory(code);
}

void Dependences::link(int from, int to, int latency) {
  if (from < 0 || from == to) return;
  std::vector<Edge>& edges = nodes[from].successors;
  if (!edges.empty() && edges.back().to == to) {
    edges.back().latency = std::max(edges.back().latency, latency);
    return;
  }
  edges.push_back({to, latency});
  ++nodes[to].predecessors;
}

// Accesses to global memory keep their order, on which counted waits depend.
void Dependences::order_memory(std::span<const Instruction> code) {
  int last_sync = -1, last_global = -1;
  std::vector<int> since_sync, scalar_loads, lds;
  for (int index = 0; index < std::ssize(code); ++index) {
    const Instruction& instruction = code[index];
    if (is_synchronization(instruction)) {
      link(std::exchange(last_sync, index), index, 0);
      for (const int access : since_sync)
        link(access, index,
             waits_for(instruction, code[access]) ? nodes[access].timing.latency : 0);
      // A barrier follows its waits, which need to see the same accesses.
      if (!instruction.is("s_barrier")) continue;
      since_sync.clear();
      lds.clear();
      continue;
    }
    const bool global = instruction.on(Unit::Memory), scalar = instruction.on(Unit::ScalarMemory);
    if (!global && !scalar && !instruction.on(Unit::Lds)) continue;
    link(last_sync, index, 0);
    since_sync.push_back(index);
    const Form& form = *instruction.form;
    if (global) link(std::exchange(last_global, index), index, 0);
    if (scalar) scalar_loads.push_back(index);
    if (global && form.stores && !form.to_lds)
      for (const int load : std::exchange(scalar_loads, {})) link(load, index, 0);
    if (!instruction.touches_lds() && !form.is("flat_")) continue;
    const bool writes = form.stores || form.to_lds;
    for (size_t i = lds.size(); i-- > 0;) {
      const Instruction& before = code[lds[i]];
      const bool wrote = before.form->stores || before.form->to_lds;
      if (!(writes || wrote) || !(form.to_lds || may_alias(before, instruction))) continue;
      link(lds[i], index, before.form->to_lds && !form.to_lds ? nodes[lds[i]].timing.latency : 0);
      // That write already follows all that this could conflict with.
      if (wrote && before.buffer == instruction.buffer && before.form->to_lds == form.to_lds) break;
    }
    lds.push_back(index);
  }
}

void Dependences::measure_heights(bool loads_count) {
  std::array<int, static_cast<size_t>(Unit::Control) + 1> next{};
  for (size_t i = nodes.size(); i-- > 0;) {
    Node& node = nodes[i];
    const bool outlives =
        std::ranges::any_of(node.writes, [&](int v) { return values[v].outlives; });
    const bool counts = node.unit == Unit::Memory ? loads_count : outlives;
    node.height = counts ? node.timing.latency : node.timing.issue;
    for (const Edge& edge : node.successors)
      node.height =
          std::max(node.height, std::max(edge.latency, node.timing.issue) + nodes[edge.to].height);
    if (node.timing.busy == 0) continue;
    int& later = next[static_cast<size_t>(node.unit)];
    later = node.height = std::max(node.height, later + node.timing.busy);
  }
}

}  // namespace rocke::machine
