// Branches, waits, barriers and the wave's special registers.
#include <algorithm>

#include "emulator/isa/binder.h"
#include "emulator/sanitizer/undefined.h"
#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

using Class = InstructionClass;

uint64_t following(const Binder& b) { return b.instruction.address + b.instruction.size; }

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
  const uint64_t address = following(b) + 4 * int64_t{sign_extend(b.immediate(), 16)};
  const int count = tested == kScc ? 1 : b.mask_registers();
  const Source condition =
      tested ? Source{Source::Kind::Scalar, static_cast<uint8_t>(count), *tested} : Source{};
  if (tested) b.reads(*tested, count);
  b.op.target = address;
  b.op.run = [=, target = b.program.index_of(address)](Wave& wave) {
    const uint64_t value = condition.scalar(wave);
    const uint64_t undefined =
        !tested ? 0 : wave.undefined[*tested] | (count > 1 ? wave.undefined[*tested + 1] << 32 : 0);
    // One bit that is known to be set decides the branch.
    if (undefined != 0 && (value & ~undefined) == 0) report_undefined(wave, -1, "a branch");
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
  b.op.run = [](Wave& wave) { wave.counters.wait(wave.op->wait); };
}

void bind_wait_for_all(Binder& b) {
  bind_wait(b,
            {{Queue::VectorLoad, 0}, {Queue::VectorStore, 0}, {Queue::Lds, 0}, {Queue::Scalar, 0}});
}

void bind_waitcnt(Binder& b) {
  b.ignore_operands();  // expcnt counts nothing that the emulator has
  if (b.arch.has(Trait::SplitCounters)) return bind_wait_for_all(b);
  const int64_t lgkm = b.value("lgkmcnt", kNoWait);
  bind_wait(
      b,
      {{Queue::VectorLoad, b.value("vmcnt", kNoWait)}, {Queue::Lds, lgkm}, {Queue::Scalar, lgkm}});
}

template <Queue... kQueues>
void bind_wait_on(Binder& b) {
  bind_wait(b, {{kQueues, b.immediate()}...});
}

template <Queue kQueue>
void bind_wait_beside_lds(Binder& b) {
  bind_wait(b, {{kQueue, b.immediate() >> 8 & 63}, {Queue::Lds, b.immediate() & 63}});
}

// s_getreg and s_setreg name a register, a first bit and a width in their immediate.
struct HardwareField {
  explicit HardwareField(Binder& b)
      : shift(b.immediate() >> 6 & 31),
        mask(static_cast<uint32_t>(low_bits((b.immediate() >> 11) + 1) << shift)) {
    if (id(b) != kMode) unsupported("of the hardware registers, the emulator has only MODE");
  }
  static uint32_t id(Binder& b) { return b.immediate() & 63; }
  static constexpr uint32_t kMode = 1, kSchedulingMode = 26;
  uint32_t shift, mask;
};

void bind_getreg(Binder& b) {
  b.op.pure = true;
  b.op.run = [field = HardwareField(b), result = b.scalar_result(0)](Wave& wave) {
    wave.s[result] = (wave.mode & field.mask) >> field.shift;
  };
}

// The bits of MODE that the emulator honours, and those that only steer prefetches and counters.
uint32_t writable_mode(const Arch& arch) {
  constexpr uint32_t kScalarPrefetch = 1U << 24, kCdnaNoCounting = 1U << 26,
                     kRdnaNoCounting = 1U << 27;
  return kModeRounding | kModeSubnormals | kModeSaturate |
         (arch.has(Trait::NoIeeeMode) ? kScalarPrefetch : kModeClampNan | kModeIeee) |
         (arch.has(Trait::Wave32) ? kRdnaNoCounting : kCdnaNoCounting);
}

void bind_setreg(Binder& b) {
  if (HardwareField::id(b) == HardwareField::kSchedulingMode && b.arch.has(Trait::SchedulingMode))
    return b.ignore_operands();
  const HardwareField field(b);
  const Source value = b.scalar_source(b.operand_count() - 1);
  const auto updated = [field, writable = writable_mode(b.arch)](uint32_t mode, uint64_t given) {
    const uint32_t bits = static_cast<uint32_t>(given << field.shift) & field.mask;
    if (const uint32_t others = bits & ~mode & ~writable)
      unsupported(format("the emulator does not have bit {} of MODE", std::countr_zero(others)));
    return (mode & ~field.mask) | bits;
  };
  if (value.kind == Source::Kind::Constant) updated(0, value.constant);
  b.op.sets_mode = true;
  b.op.run = [=](Wave& wave) {
    if (value.kind == Source::Kind::Scalar &&
        (wave.undefined[value.reg] << field.shift & field.mask))
      report_undefined(wave, -1, "MODE");
    wave.mode = updated(wave.mode, value.scalar(wave));
  };
}

void bind_mode_bits(Binder& b, unsigned shift) {
  b.op.sets_mode = true;
  b.op.run = [shift, bits = b.immediate() & 15](Wave& wave) {
    wave.mode = (wave.mode & ~(15U << shift)) | bits << shift;
  };
}

void require_workgroup_barrier(Binder& b) {
  const bool waits = b.name == "s_barrier_wait";
  if (waits ? b.immediate() != 0xffff : b.peek(0).constant != 0xffffffff)
    unsupported("the emulator has only the workgroup's barrier, -1");
}

void bind_signal(Binder& b, bool tells_first) {
  require_workgroup_barrier(b);
  if (tells_first) b.writes(kScc);
  b.op.run = [tells_first](Wave& wave) {
    const bool first = wave.group->signal_barrier(wave);
    if (!tells_first) return;
    wave.s[kScc] = first;
    wave.undefined[kScc] = 0;
  };
}

void bind_getpc(Binder& b) {
  b.op.run = [result = b.scalar_result(0, 2), next = following(b)](Wave& wave) {
    link(wave, result, next);
  };
}

void bind_end(Binder& b) {
  b.ignore_operands();
  b.op.run = [](Wave& wave) {
    if (wave.cached_store && wave.group->sanitize)
      wave.group->report(wave, FaultKind::MissingWait, [&] {
        return Finding{FaultKind::MissingWait,
                       "ends while a scalar store may be only in the scalar cache; it needs "
                       "s_dcache_wb first, or glc on the store",
                       -1, wave.cached_store};
      });
    wave.group->end_wave(wave);
  };
}

void bind_barrier(Binder& b, bool signals) {
  if (!signals) require_workgroup_barrier(b);
  b.op.run = [signals](Wave& wave) {
    if (signals) wave.group->signal_barrier(wave);
    wave.group->wait_at_barrier(wave);
  };
}

// s_set_gpr_idx_on and its kin put an index in M0[7:0], and the operands that it moves in
// M0[15:12].
void bind_indexing(Binder& b) {
  const bool on = b.name == "s_set_gpr_idx_on", has_index = b.name != "s_set_gpr_idx_mode";
  const Source index = has_index ? b.scalar_source(0) : Source{};
  const uint32_t operands = (b.immediate() >> (on ? 8 : 0) & 15) << 12;
  const uint32_t index_field = has_index ? 0xff : 0, operand_field = on || !has_index ? 0xf000 : 0;
  b.writes(isa::kM0);
  b.op.sets_mode = on;
  b.op.merges = true;
  b.op.run = [=](Wave& wave) {
    const uint32_t kept = ~(index_field | operand_field);
    const uint64_t undefined = index.kind == Source::Kind::Scalar ? wave.undefined[index.reg] : 0;
    wave.s[isa::kM0] =
        (wave.s[isa::kM0] & kept) | (index.scalar(wave) & index_field) | (operands & operand_field);
    wave.undefined[isa::kM0] = (wave.undefined[isa::kM0] & kept) | (undefined & index_field);
    if (on) wave.mode |= kModeIndexing;
  };
}

void bind_indexing_off(Binder& b) {
  b.op.sets_mode = true;
  b.op.run = [](Wave& wave) { wave.mode &= ~kModeIndexing; };
}

// While the chosen bit is set, vector instructions do nothing, and join no counter.
void bind_skip(Binder& b) {
  b.op.sets_mode = true;
  b.op.run = [bits = b.scalar_source(0), which = b.scalar_source(1)](Wave& wave) {
    which.require_defined(wave, 1, "a branch");
    const uint64_t bit = uint64_t{1} << (which.scalar(wave) & 31);
    if (bits.kind == Source::Kind::Scalar && (wave.undefined[bits.reg] & bit) != 0)
      report_undefined(wave, -1, "a branch");
    wave.mode = (wave.mode & ~kModeSkip) | (bits.scalar(wave) & bit ? kModeSkip : 0);
  };
}

void bind_trap(Binder& b) {
  b.ignore_operands();
  b.op.run = [](Wave&) { unsupported("the kernel trapped, as a failed assertion does"); };
}

void bind_scalar_write_back(Binder& b) {
  b.op.run = [](Wave& wave) { wave.cached_store = nullptr; };
}

void bind_message(Binder& b) {
  b.ignore_operands();
  if (b.instruction.text.find("MSG_DEALLOC_VGPRS") == std::string::npos)
    unsupported("the emulator has no host to send a message to");
}

struct Control {
  Class kind;
  // The instruction does nothing unless this gives it a `run`.
  void (*bind)(Binder&) = [](Binder& b) { b.ignore_operands(); };
};

Table<Control> make_controls() {
  using enum InstructionClass;
  return {
      {"s_branch", {Branch, [](Binder& b) { bind_branch(b, std::nullopt, true); }}},
      {"s_cbranch_scc0", {Branch, [](Binder& b) { bind_branch(b, kScc, true); }}},
      {"s_cbranch_scc1", {Branch, [](Binder& b) { bind_branch(b, kScc, false); }}},
      {"s_cbranch_vccz", {Branch, [](Binder& b) { bind_branch(b, isa::kVcc, true); }}},
      {"s_cbranch_vccnz", {Branch, [](Binder& b) { bind_branch(b, isa::kVcc, false); }}},
      {"s_cbranch_execz", {Branch, [](Binder& b) { bind_branch(b, isa::kExec, true); }}},
      {"s_cbranch_execnz", {Branch, [](Binder& b) { bind_branch(b, isa::kExec, false); }}},
      {"s_call_b64", {Branch, bind_call}},
      {"s_setpc_b64", {Branch, [](Binder& b) { bind_indirect_jump(b, false); }}},
      {"s_swappc_b64", {Branch, [](Binder& b) { bind_indirect_jump(b, true); }}},
      {"s_getpc_b64", {Scalar, bind_getpc}},
      {"s_endpgm", {End, bind_end}},
      {"s_trap s_sethalt s_code_end", {Unsupported, bind_trap}},

      {"s_waitcnt", {Wait, bind_waitcnt}},
      {"s_wait_idle", {Wait, bind_wait_for_all}},
      {"s_wait_loadcnt s_waitcnt_vmcnt", {Wait, bind_wait_on<Queue::VectorLoad>}},
      {"s_wait_storecnt s_waitcnt_vscnt", {Wait, bind_wait_on<Queue::VectorStore>}},
      {"s_wait_dscnt", {Wait, bind_wait_on<Queue::Lds>}},
      {"s_wait_kmcnt", {Wait, bind_wait_on<Queue::Scalar>}},
      {"s_waitcnt_lgkmcnt", {Wait, bind_wait_on<Queue::Lds, Queue::Scalar>}},
      {"s_wait_loadcnt_dscnt", {Wait, bind_wait_beside_lds<Queue::VectorLoad>}},
      {"s_wait_storecnt_dscnt", {Wait, bind_wait_beside_lds<Queue::VectorStore>}},

      {"s_barrier", {Barrier, [](Binder& b) { bind_barrier(b, true); }}},
      {"s_barrier_wait", {Barrier, [](Binder& b) { bind_barrier(b, false); }}},
      {"s_barrier_signal", {BarrierSignal, [](Binder& b) { bind_signal(b, false); }}},
      {"s_barrier_signal_isfirst", {BarrierSignal, [](Binder& b) { bind_signal(b, true); }}},

      {"s_getreg_b32", {Scalar, bind_getreg}},
      {"s_setreg_b32 s_setreg_imm32_b32", {Scalar, bind_setreg}},
      {"s_round_mode", {Scalar, [](Binder& b) { bind_mode_bits(b, 0); }}},
      {"s_denorm_mode", {Scalar, [](Binder& b) { bind_mode_bits(b, 4); }}},
      {"s_set_gpr_idx_on s_set_gpr_idx_idx s_set_gpr_idx_mode", {Scalar, bind_indexing}},
      {"s_set_gpr_idx_off", {Scalar, bind_indexing_off}},
      {"s_setvskip", {Scalar, bind_skip}},
      {"s_dcache_wb s_dcache_wb_vol", {Nop, bind_scalar_write_back}},

      {"s_nop", {Nop, [](Binder& b) { b.op.wait_states = (b.immediate() & 15) + 1; }}},
      {"s_setprio", {Priority, [](Binder& b) { b.op.priority = b.immediate() & 3; }}},
      {"s_sendmsg", {Nop, bind_message}},
      {"s_sleep s_sleep_var s_wakeup s_clause s_delay_alu s_waitcnt_depctr s_wait_alu "
       "s_wait_expcnt s_waitcnt_expcnt s_wait_samplecnt s_wait_bvhcnt s_set_inst_prefetch_distance "
       "s_icache_inv s_dcache_inv s_dcache_inv_vol s_gl1_inv "
       "s_prefetch_inst s_prefetch_inst_pc_rel s_prefetch_data s_prefetch_data_pc_rel "
       "s_buffer_prefetch_data s_incperflevel s_decperflevel s_ttracedata s_ttracedata_imm "
       "s_version",
       {Nop}},
  };
}

}  // namespace

bool bind_control(Binder& b) {
  static const auto kTable = make_controls();
  const Control* control = kTable.find(b.name);
  if (!control) return false;
  b.op.kind = control->kind;
  b.op.run = [](Wave&) {};
  control->bind(b);
  return true;
}

}  // namespace rocke::emu
