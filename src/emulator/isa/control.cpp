// Branches, waits, barriers and the wave's special registers.
#include <algorithm>

#include "emulator/isa/binder.h"
#include "emulator/sanitizer/undefined.h"
#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

using Class = InstructionClass;

uint32_t immediate(const Binder& b) { return b.instruction.words[0] & 0xffff; }
uint64_t following(const Binder& b) { return b.instruction.address + b.instruction.size; }
void do_nothing(Wave&) {}

[[noreturn]] void wild_jump(uint64_t address) {
  throw Finding{FaultKind::OutOfBounds,
                format("jumps to {:#x}, where no instruction of the kernel starts", address)};
}

void link(Wave& wave, uint16_t reg, uint64_t address) {
  wave.set_pair(reg, wave.group->dispatch.image_address + address);
  wave.undefined[reg] = wave.undefined[reg + 1] = 0;
}

// Goes to the instruction's target if `tested` (none: always) is zero, or if it is not.
void bind_branch(Binder& b, std::optional<uint16_t> tested, bool if_zero) {
  const uint64_t address = following(b) + 4 * int64_t{sign_extend(immediate(b), 16)};
  const int count = tested == kScc ? 1 : b.mask_registers();
  const Source condition =
      tested ? Source{Source::Kind::Scalar, static_cast<uint8_t>(count), *tested} : Source{};
  if (tested) b.reads(*tested, count);
  b.op.kind = Class::Branch;
  b.op.target = address;
  b.op.run = [=, target = b.program.index_of(address)](Wave& wave) {
    const uint64_t value = condition.scalar(wave);
    const uint64_t undefined =
        !tested ? 0 : wave.undefined[*tested] | (count > 1 ? wave.undefined[*tested + 1] << 32 : 0);
    // One bit that is known to be set decides the branch.
    if (undefined != 0 && (value & ~undefined) == 0) report_undefined(-1, "a branch");
    if ((value == 0) != if_zero) return;
    if (!target) wild_jump(address);
    wave.next = *target;
  };
}

void bind_call(Binder& b) {
  const uint16_t result = b.scalar_result(0, 2);
  bind_branch(b, std::nullopt, true);
  b.op.run = [result, back = following(b), jump = b.op.run](Wave& wave) {
    link(wave, result, back);
    jump(wave);
  };
}

void bind_indirect_jump(Binder& b, bool links) {
  const uint16_t result = links ? b.scalar_result(0, 2) : kDiscard;
  const Source target = b.scalar_source(links ? 1 : 0, Type::B64);
  b.op.kind = Class::Branch;
  b.op.run = [=, back = following(b)](Wave& wave) {
    target.require_defined(wave, 1, "a branch");
    const Dispatch& dispatch = wave.group->dispatch;
    const uint64_t address = target.scalar(wave);
    const auto index = dispatch.program.index_of(address - dispatch.image_address);
    if (!index) wild_jump(address);
    link(wave, result, back);
    wave.next = *index;
  };
}

void bind_wait(Binder& b, std::initializer_list<std::pair<Queue, int64_t>> counts) {
  for (const auto& [queue, count] : counts)
    b.op.wait[static_cast<size_t>(queue)] = static_cast<uint8_t>(std::min<int64_t>(count, kNoWait));
  b.op.kind = Class::Wait;
  b.op.run = [](Wave& wave) { wave.counters.wait(wave.op->wait); };
}

void bind_waitcnt(Binder& b) {
  if (b.arch.has(Trait::SplitCounters))
    return bind_wait(
        b, {{Queue::VectorLoad, 0}, {Queue::VectorStore, 0}, {Queue::Lds, 0}, {Queue::Scalar, 0}});
  const int64_t lgkm = b.instruction.value("lgkmcnt", kNoWait);
  bind_wait(b, {{Queue::VectorLoad, b.instruction.value("vmcnt", kNoWait)},
                {Queue::Lds, lgkm},
                {Queue::Scalar, lgkm}});
}

// s_getreg and s_setreg name a register, a first bit and a width in their immediate.
struct HardwareField {
  explicit HardwareField(const Binder& b)
      : shift(immediate(b) >> 6 & 31),
        mask(static_cast<uint32_t>(low_bits((immediate(b) >> 11) + 1) << shift)) {}
  static uint32_t id(const Binder& b) { return immediate(b) & 63; }
  static constexpr uint32_t kMode = 1, kSchedulingMode = 26;
  uint32_t shift, mask;
};

void bind_getreg(Binder& b) {
  if (HardwareField::id(b) != HardwareField::kMode)
    unsupported("of the hardware registers, the emulator has only MODE");
  b.op.kind = Class::Scalar;
  b.op.pure = true;
  b.op.run = [field = HardwareField(b), result = b.scalar_result(0)](Wave& wave) {
    wave.s[result] = (wave.mode & field.mask) >> field.shift;
  };
}

void bind_setreg(Binder& b) {
  b.op.kind = Class::Scalar;
  b.op.run = do_nothing;
  if (HardwareField::id(b) == HardwareField::kSchedulingMode && b.arch.has(Trait::SchedulingMode))
    return;
  if (HardwareField::id(b) != HardwareField::kMode)
    unsupported("of the hardware registers, the emulator has only MODE");
  b.op.run = [field = HardwareField(b),
              value = b.scalar_source(b.operand_count() - 1)](Wave& wave) {
    const auto bits = static_cast<uint32_t>(value.scalar(wave) << field.shift);
    wave.mode = (wave.mode & ~field.mask) | (bits & field.mask);
  };
}

void bind_mode_bits(Binder& b, unsigned shift) {
  b.op.kind = Class::Scalar;
  b.op.run = [shift, bits = immediate(b) & 15](Wave& wave) {
    wave.mode = (wave.mode & ~(15U << shift)) | bits << shift;
  };
}

void require_workgroup_barrier(const Binder& b) {
  const bool waits = b.name == "s_barrier_wait";
  if (waits ? immediate(b) != 0xffff : b.peek(0).constant != 0xffffffff)
    unsupported("the emulator has only the workgroup's barrier, -1");
}

void bind_signal(Binder& b, bool tells_first) {
  require_workgroup_barrier(b);
  if (tells_first) b.writes(kScc);
  b.op.kind = Class::BarrierSignal;
  b.op.run = [tells_first](Wave& wave) {
    const bool first = wave.group->signal_barrier(wave);
    if (!tells_first) return;
    wave.s[kScc] = first;
    wave.undefined[kScc] = 0;
  };
}

void bind_simple(Binder& b, Class kind, void (*run)(Wave&)) {
  b.op.kind = kind;
  b.op.run = run;
}

Table<void (*)(Binder&)> make_controls() {
  Table<void (*)(Binder&)> t;
  t.insert("s_branch", [](Binder& b) { bind_branch(b, std::nullopt, true); });
  t.insert("s_cbranch_scc0", [](Binder& b) { bind_branch(b, kScc, true); });
  t.insert("s_cbranch_scc1", [](Binder& b) { bind_branch(b, kScc, false); });
  t.insert("s_cbranch_vccz", [](Binder& b) { bind_branch(b, isa::kVcc, true); });
  t.insert("s_cbranch_vccnz", [](Binder& b) { bind_branch(b, isa::kVcc, false); });
  t.insert("s_cbranch_execz", [](Binder& b) { bind_branch(b, isa::kExec, true); });
  t.insert("s_cbranch_execnz", [](Binder& b) { bind_branch(b, isa::kExec, false); });
  t.insert("s_call_b64", bind_call);
  t.insert("s_setpc_b64", [](Binder& b) { bind_indirect_jump(b, false); });
  t.insert("s_swappc_b64", [](Binder& b) { bind_indirect_jump(b, true); });
  t.insert("s_getpc_b64", [](Binder& b) {
    b.op.kind = Class::Scalar;
    b.op.run = [result = b.scalar_result(0, 2), next = following(b)](Wave& wave) {
      link(wave, result, next);
    };
  });
  t.insert("s_endpgm", [](Binder& b) {
    bind_simple(b, Class::End, [](Wave& wave) { wave.group->end_wave(wave); });
  });
  t.insert("s_trap s_sethalt",
           [](Binder&) { unsupported("the kernel trapped, as a failed assertion does"); });

  t.insert("s_waitcnt s_wait_idle", [](Binder& b) {
    if (b.name == "s_waitcnt") return bind_waitcnt(b);
    bind_wait(
        b, {{Queue::VectorLoad, 0}, {Queue::VectorStore, 0}, {Queue::Lds, 0}, {Queue::Scalar, 0}});
  });
  t.insert("s_wait_loadcnt s_waitcnt_vmcnt",
           [](Binder& b) { bind_wait(b, {{Queue::VectorLoad, immediate(b)}}); });
  t.insert("s_wait_storecnt s_waitcnt_vscnt",
           [](Binder& b) { bind_wait(b, {{Queue::VectorStore, immediate(b)}}); });
  t.insert("s_wait_dscnt", [](Binder& b) { bind_wait(b, {{Queue::Lds, immediate(b)}}); });
  t.insert("s_wait_kmcnt", [](Binder& b) { bind_wait(b, {{Queue::Scalar, immediate(b)}}); });
  t.insert("s_waitcnt_lgkmcnt", [](Binder& b) {
    bind_wait(b, {{Queue::Lds, immediate(b)}, {Queue::Scalar, immediate(b)}});
  });
  t.insert("s_wait_loadcnt_dscnt s_wait_storecnt_dscnt", [](Binder& b) {
    const Queue queue = b.name == "s_wait_loadcnt_dscnt" ? Queue::VectorLoad : Queue::VectorStore;
    bind_wait(b, {{queue, immediate(b) >> 8 & 63}, {Queue::Lds, immediate(b) & 63}});
  });

  t.insert("s_barrier", [](Binder& b) {
    bind_simple(b, Class::Barrier, [](Wave& wave) {
      wave.group->signal_barrier(wave);
      wave.group->wait_at_barrier(wave);
    });
  });
  t.insert("s_barrier_signal", [](Binder& b) { bind_signal(b, false); });
  t.insert("s_barrier_signal_isfirst", [](Binder& b) { bind_signal(b, true); });
  t.insert("s_barrier_wait", [](Binder& b) {
    require_workgroup_barrier(b);
    bind_simple(b, Class::Barrier, [](Wave& wave) { wave.group->wait_at_barrier(wave); });
  });

  t.insert("s_getreg_b32", bind_getreg);
  t.insert("s_setreg_b32 s_setreg_imm32_b32", bind_setreg);
  t.insert("s_round_mode", [](Binder& b) { bind_mode_bits(b, 0); });
  t.insert("s_denorm_mode", [](Binder& b) { bind_mode_bits(b, 4); });
  t.insert("s_set_gpr_idx_on", [](Binder& b) {
    b.indexed_operands = b.instruction.words[0] >> 8 & 15;
    b.writes(isa::kM0);
    b.op.kind = Class::Scalar;
    b.op.pure = true;
    b.op.run = [index = b.scalar_source(0)](Wave& wave) {
      wave.s[isa::kM0] = index.scalar(wave) & 0xff;
    };
  });
  t.insert("s_set_gpr_idx_off", [](Binder& b) {
    b.indexed_operands = 0;
    bind_simple(b, Class::Scalar, do_nothing);
  });

  t.insert("s_nop", [](Binder& b) {
    b.op.wait_states = (immediate(b) & 15) + 1;
    bind_simple(b, Class::Nop, do_nothing);
  });
  t.insert("s_setprio", [](Binder& b) {
    b.op.priority = immediate(b) & 3;
    bind_simple(b, Class::Priority, do_nothing);
  });
  t.insert("s_sendmsg", [](Binder& b) {
    if (b.instruction.text.find("MSG_DEALLOC_VGPRS") == std::string::npos)
      unsupported("the emulator has no host to send a message to");
    bind_simple(b, Class::Nop, do_nothing);
  });
  t.insert(
      "s_sleep s_sleep_var s_wakeup s_clause s_delay_alu s_waitcnt_depctr s_wait_alu s_wait_expcnt "
      "s_waitcnt_expcnt s_wait_samplecnt s_wait_bvhcnt s_set_inst_prefetch_distance s_icache_inv "
      "s_dcache_inv s_dcache_inv_vol s_dcache_wb s_dcache_wb_vol s_gl1_inv s_prefetch_inst "
      "s_prefetch_inst_pc_rel "
      "s_prefetch_data s_prefetch_data_pc_rel s_buffer_prefetch_data s_incperflevel s_decperflevel "
      "s_ttracedata s_ttracedata_imm s_version",
      [](Binder& b) { bind_simple(b, Class::Nop, do_nothing); });
  return t;
}

}  // namespace

bool bind_control(Binder& b) {
  static const auto kTable = make_controls();
  const auto* bind = kTable.find(b.name);
  if (bind) (*bind)(b);
  return bind != nullptr;
}

}  // namespace rocke::emu
