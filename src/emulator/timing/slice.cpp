#include "emulator/timing/slice.h"

#include <algorithm>
#include <bitset>
#include <memory>
#include <span>

#include "emulator/control_flow.h"

namespace rocke::emu {
namespace {

using Registers = std::bitset<kRegisterCount>;

// The registers whose values are still to be used, in the lanes that are active or in any.
struct Live {
  Registers active, any;

  void merge(const Live& other) {
    active |= other.active;
    any |= other.any;
  }
  bool operator==(const Live&) const = default;
};

bool writes_exec(const Op& op) {
  return std::ranges::any_of(op.writes,
                             [](RegisterRange range) { return range.overlaps({isa::kExec, 2}); });
}

// Where a jump or an indexed register leads is known only as it runs.
bool is_opaque(const Op& op) {
  return op.relative || (op.kind == InstructionClass::Branch && !op.target);
}

// Follows uses backwards until nothing changes.
class Slicer {
 public:
  Slicer(const Program& program, Goal goal, const std::vector<bool>& masked)
      : program_(program),
        goal_(goal),
        masked_(masked),
        needed_(program.ops.size()),
        at_target_(program.ops.size()),
        targets_(program.ops.size(), kNone) {
    for (const Op& op : program.ops) {
      opaque_ = opaque_ || is_opaque(op);
      const auto target = op.target ? program.index_of(*op.target) : std::nullopt;
      if (!target) continue;
      targets_[op.index] = *target;
      at_target_[*target] = std::make_unique<Live>();
    }
  }

  ProgramSlice run() {
    do {
      changed_ = false;
      Live live;
      for (size_t i = program_.ops.size(); i-- > 0;) step_back(program_.ops[i], live);
    } while (changed_);

    Registers written;
    slice_.next.resize(needed_.size());
    for (auto i = static_cast<uint32_t>(needed_.size()); i-- > 0;) {
      slice_.next[i] = needed_[i] ? i : slice_.next[i + 1];
      if (needed_[i]) add(written, program_.ops[i].writes);
    }
    for (uint16_t reg = 0; reg < kRegisterCount; ++reg)
      if (written[reg]) slice_.written.push_back(reg);
    return slice_;
  }

 private:
  static constexpr uint32_t kNone = ~0U;

  static void add(Registers& registers, std::span<const RegisterRange> ranges) {
    for (const RegisterRange& range : ranges)
      for (int reg = range.first; reg < range.end(); ++reg) registers[reg] = true;
  }

  void note(bool& fact, bool holds) {
    changed_ = changed_ || (holds && !fact);
    fact = fact || holds;
  }

  bool uses_stack(const Op& op) const {
    return (opaque_ || program_.descriptor.scratch_bytes > 0) && program_.may_use_stack(op);
  }

  bool is_needed(const Op& op, const Live& live) const {
    if (ends_run(op) || op.sets_mode) return true;
    if (op.memory != MemoryEffect::None && op.memory != MemoryEffect::Load) {
      const bool to_lds =
          op.kind == InstructionClass::Lds || op.memory == MemoryEffect::LoadToLds || op.flat;
      if ((to_lds && slice_.uses_lds) || (uses_stack(op) && slice_.uses_scratch)) return true;
    }
    for (const RegisterRange& range : op.writes)
      for (int reg = range.first; reg < range.end(); ++reg)
        if (opaque_ || live.active[reg] || live.any[reg]) return true;
    return false;
  }

  void forget_results(const Op& op, Live& live) const {
    if (op.merges || op.skippable) return;
    for (const RegisterRange& range : op.writes) {
      for (int reg = range.first; range.halves == 3 && reg < range.end(); ++reg) {
        live.active[reg] = false;
        if (!range.vector() || !masked_[op.index]) live.any[reg] = false;
      }
    }
  }

  void step_back(const Op& op, Live& live) {
    if (ends_run(op) && !falls_through(op)) live = {};
    if (targets_[op.index] != kNone) live.merge(*at_target_[targets_[op.index]]);
    const bool sets_exec = writes_exec(op);
    if (sets_exec && !op.mentions("s_and_saveexec") && !op.mentions("v_cmpx"))
      live.any |= live.active;  // more lanes may be active after it than before

    if (sets_exec || is_needed(op, live)) {
      needed_[op.index] = true;
      forget_results(op, live);
      if (op.kind != InstructionClass::Matrix)
        add(op.reach == Reach::OwnLane ? live.active : live.any, op.reads);
      const bool loads = op.memory != MemoryEffect::None && !op.writes.empty();
      note(slice_.uses_lds, loads && (op.kind == InstructionClass::Lds || op.flat));
      note(slice_.uses_scratch, loads && uses_stack(op));
    } else if (goal_ == Goal::PathAndAddresses) {
      add(live.active, std::span(op.reads).first(op.address_reads));
    }

    if (const auto& known = at_target_[op.index]; known && *known != live) {
      *known = live;
      changed_ = true;
    }
  }

  const Program& program_;
  const Goal goal_;
  const std::vector<bool>& masked_;
  std::vector<bool> needed_;
  std::vector<std::unique_ptr<Live>> at_target_;  // of a branch
  std::vector<uint32_t> targets_;
  ProgramSlice slice_;
  bool opaque_ = false, changed_ = false;
};

}  // namespace

bool ends_run(const Op& op) {
  using enum InstructionClass;
  return op.kind == Branch || op.kind == Barrier || op.kind == End || op.kind == Unsupported;
}

void set_result(Wave& wave, const Op& op, uint64_t value) {
  for (const RegisterRange& range : op.writes) {
    for (int i = 0; i < range.count; ++i) {
      const auto word = static_cast<uint32_t>(i < 2 ? value >> 32 * i : 0);
      if (!range.vector()) {
        wave.s[range.first + i] = word;
        continue;
      }
      for (const int lane : EachLane{wave.exec()}) wave.v(range.first + i)[lane] = word;
    }
  }
}

void run_in_slice(Wave& wave, const Op& op) {
  if (op.kind == InstructionClass::Matrix) return set_result(wave, op, 0);
  if (op.kind == InstructionClass::BarrierSignal) return set_result(wave, op, wave.index == 0);
  op.run(wave);
}

ProgramSlice find_slice(const Program& program, Goal goal, const std::vector<bool>& masked) {
  return Slicer(program, goal, masked).run();
}

}  // namespace rocke::emu
