// The counts are those of the "manually inserted wait states" and "dependency resolution" tables
// of AMD's CDNA 2, 3 and 4 instruction set guides, as LLVM's hazard recognizer applies them.
#include "emulator/sanitizer/hazards.h"

#include <algorithm>
#include <utility>

#include "emulator/program.h"
#include "support/format.h"
#include "support/text.h"

namespace rocke::emu {
namespace {

using Class = InstructionClass;
using Unit = MatrixShape::Unit;

bool is_valu(const Op& op) { return op.kind == Class::Vector || op.kind == Class::Transcendental; }
bool is_matrix(const Op& op) { return op.kind == Class::Matrix; }
bool is_memory(const Op& op) { return op.kind == Class::VectorMemory || op.kind == Class::Lds; }

// Until a matrix instruction's result may be read.
int matrix_latency(const Op& op, const Arch& arch) {
  const MatrixShape& shape = op.matrix;
  const bool late = arch.has(Trait::LateResults);
  if (shape.unit == Unit::Double) return shape.m == 4 ? 6 : late ? 19 : 11;
  if (arch.has(Trait::OneMatrixUnit)) return shape.passes + 3;
  if (shape.unit == Unit::Single) return shape.passes + 2;
  return shape.passes + 3 + (late && shape.passes > 2);
}

// Until it may be overwritten.
int overwrite_latency(const Op& op, const Arch& arch) {
  const int latency = matrix_latency(op, arch);
  return op.matrix.unit == Unit::Double ? std::min(latency, 11) : latency;
}

// The mixed-format products are one instruction for each pair of widths of A and B.
bool is_same_product(const Op& a, const Op& b) {
  const std::vector<isa::Operand>&x = a.instruction.operands, &y = b.instruction.operands;
  return a.instruction.mnemonic == b.instruction.mnemonic && x[1].count == y[1].count &&
         x[2].count == y[2].count;
}

// Until it may be the accumulator of another. A chain on the very same registers is forwarded, but
// from CDNA 3 on only while it stays on one instruction (llvm/llvm-project#218363).
int accumulator_latency(const Op& first, const Op& second, RegisterRange range, const Arch& arch) {
  const MatrixShape& shape = first.matrix;
  const RegisterRange result = first.writes.front();
  const bool doubles = shape.unit == Unit::Double && second.matrix.unit == Unit::Double;
  if (result.first == range.first && result.count == range.count) {
    if (doubles) return shape.m == 4 && second.matrix.m == 4 ? 4 : 0;
    if (arch.has(Trait::OneMatrixUnit)) return 0;
    if (shape.unit == Unit::Narrow && !is_same_product(first, second)) return shape.passes + 1;
    return shape.passes == 2 ? 2 : 0;
  }
  if (doubles) return shape.m == 4 ? 4 : 9;
  if (shape.unit == Unit::Double || second.matrix.unit == Unit::Double) return 0;
  if (arch.has(Trait::OneMatrixUnit)) return shape.passes;
  if (shape.unit == Unit::Single) return second.matrix.unit == Unit::Single ? shape.passes : 0;
  return shape.passes + 1 + (arch.has(Trait::LateResults) && shape.passes > 2);
}

// From `first`, which wrote a vector register, to `second`, which reads it as part of `range`.
int vector_read_latency(const Op& first, const Op& second, RegisterRange range, const Arch& arch) {
  if (is_matrix(first)) {
    if (first.matrix.unit == Unit::Double && is_memory(second)) return first.matrix.m == 4 ? 9 : 18;
    return is_matrix(second) && range.role == Role::Accumulator
               ? accumulator_latency(first, second, range, arch)
               : matrix_latency(first, arch);
  }
  if (!is_valu(first)) return 0;
  if (first.dot && !is_matrix(second)) {
    const bool chained = second.dot && range.role == Role::Accumulator;
    if (!chained) return 3;
  }
  if (is_matrix(second) || second.dpp || second.lane_swap) return 2;
  if (arch.has(Trait::ValuInterlocks) || !is_valu(second)) return 0;
  const bool from_transcendental =
      first.kind == Class::Transcendental && second.kind != Class::Transcendental;
  return from_transcendental || first.shifted_result || second.lane_access ? 1 : 0;
}

// The same for a scalar register.
int scalar_read_latency(const Op& first, const Op& second, RegisterRange range, const Arch& arch) {
  if (first.kind == Class::Scalar)
    return range.first == isa::kM0 && second.memory == MemoryEffect::LoadToLds ? 1 : 0;
  if (!is_valu(first)) return 0;
  if (second.kind == Class::VectorMemory) return range.role == Role::Implicit ? 0 : 5;
  if (!is_valu(second)) return 0;
  if (range.role == Role::LaneSelect || (second.div_fmas && range.role == Role::Implicit)) return 4;
  return arch.has(Trait::ValuInterlocks) ? 0 : 2;
}

// From a vector instruction that wrote EXEC.
int exec_latency(const Op& second, const Arch& arch) {
  if (second.dpp) return 5;
  if (is_matrix(second) || second.lane_swap) return 4;
  return second.lane_access && !arch.has(Trait::ValuInterlocks) ? 4 : 0;
}

// Until a register that `first` reads after it has issued may be overwritten.
int late_read_latency(const Op& first, const Arch& arch) {
  if (first.slow_store) return arch.has(Trait::ValuInterlocks) ? 1 : 2;
  const Unit unit = first.matrix.unit;
  return unit == Unit::Narrow || (unit == Unit::Single && arch.has(Trait::OneMatrixUnit))
             ? first.matrix.passes - 1
             : 0;
}

// `range` is one of the reads of `second`.
HazardRule rule_of_read(const Op& first, const Op& second, const RegisterRange& range) {
  using enum HazardRule;
  if (first.kind == Class::Scalar) return M0;
  if (range.role == Role::LaneSelect) return LaneSelect;
  if (!range.vector()) return is_memory(second) ? ScalarAddress : ScalarResult;
  if (is_matrix(first))
    return is_matrix(second) && range.role == Role::Accumulator ? Accumulator : MatrixResult;
  if (is_matrix(second)) return MatrixOperand;
  if (second.dpp) return &range == second.reads.data() ? Shuffled : DppOperand;
  return second.lane_swap ? Shuffled : VectorResult;
}

}  // namespace

std::string_view name(HazardRule rule) {
  static constexpr std::array<std::string_view, 16> kNames = {
      "M0",           "ScalarResult",      "ScalarAddress",      "LaneSelect",     "Exec",
      "VectorResult", "Shuffled",          "DppOperand",         "MatrixOperand",  "MatrixResult",
      "Accumulator",  "OverwrittenResult", "OverwrittenOperand", "Transcendental", "WmmaResult",
      "UnfilledSgprs"};
  return kNames[static_cast<size_t>(rule)];
}

std::string explain(const Hazard& hazard) {
  const auto too_soon = [&](const char* what) {
    return format("{} after {} of the {} wait states that it needs; add s_nop {}", what,
                  hazard.passed, hazard.needed, hazard.needed - hazard.passed - 1);
  };
  switch (hazard.rule) {
    case HazardRule::Exec: return too_soon("depends on EXEC");
    case HazardRule::OverwrittenResult: return too_soon("overwrites a result");
    case HazardRule::OverwrittenOperand: return too_soon("overwrites an operand");
    case HazardRule::Transcendental:
      return "reads a transcendental result too soon; add s_waitcnt_depctr 0xfff";
    case HazardRule::WmmaResult: return "takes A or B from the WMMA just before it; add v_nop";
    case HazardRule::UnfilledSgprs:
      return format(
          "starts a wave of 32 with {} user and system SGPRs, but this GPU needs {}; raise "
          ".amdhsa_user_sgpr_count by {}",
          hazard.passed, hazard.needed, hazard.needed - hazard.passed);
    default: return too_soon("reads a result");
  }
}

std::string_view base_mnemonic(const Op& op) {
  std::string_view mnemonic = op.instruction.mnemonic;
  if (mnemonic.ends_with("_e32") || mnemonic.ends_with("_e64")) mnemonic.remove_suffix(4);
  return mnemonic;
}

void HazardTracker::require(const Event& event, int wait_states, HazardRule rule) {
  const auto passed = static_cast<int>(clock_ - event.clock);
  if (passed < wait_states) found_.push_back({rule, event.op, passed, wait_states});
}

void HazardTracker::reset(const Descriptor& descriptor, const Arch& arch) {
  clock_ += kLongestHazard;
  const auto filled = descriptor.user_sgprs + std::ranges::count(descriptor.workgroup_id, true) +
                      (descriptor.workgroup_info ? 1 : 0);
  unfilled_sgprs_ =
      arch.has(Trait::FillsSgprs) && descriptor.wave_size == 32 ? 16 - static_cast<int>(filled) : 0;
}

std::span<const Hazard> HazardTracker::check(const Op& op, const Arch& arch) {
  found_.clear();
  if (arch.has(Trait::WaitStates)) {
    check_wait_states(op, arch);
    return found_;
  }
  if (const int unfilled = std::exchange(unfilled_sgprs_, 0); unfilled > 0)
    found_.push_back({HazardRule::UnfilledSgprs, nullptr, 16 - unfilled, 16});
  if (arch.has(Trait::TranscendentalHazard)) check_transcendentals(op);
  check_wmma(op);
  return found_;
}

// Here the clock counts vector instructions.
void HazardTracker::check_transcendentals(const Op& op) {
  constexpr uint64_t kDistance = 6;
  constexpr uint32_t kPendingResults = 0xf000;
  if (is_memory(op) || (op.kind == Class::Nop && op.instruction.mnemonic == "s_waitcnt_depctr" &&
                        (op.instruction.words[0] & kPendingResults) == 0))
    transcendentals_ = {};
  if (!is_valu(op) && !is_matrix(op)) return;
  for (const Event& event : transcendentals_) {
    if (clock_ - event.clock >= kDistance) continue;
    for (const RegisterRange& range : op.reads)
      if (range.overlaps(event.op->writes.front()))
        found_.push_back({HazardRule::Transcendental, event.op});
  }
  if (op.kind == Class::Transcendental)
    transcendentals_ = {Event{clock_ + 1, &op}, transcendentals_[0]};
}

void HazardTracker::check_wait_states(const Op& op, const Arch& arch) {
  if (is_valu(op) || is_matrix(op) || is_memory(op)) {
    for (const RegisterRange& range : op.reads) {
      const auto latency = range.vector() ? vector_read_latency : scalar_read_latency;
      const Op* seen = nullptr;
      for (int reg = range.first; reg < range.end(); ++reg) {
        const Event& event = written_[reg];
        if (!recent(event) || event.op == seen) continue;
        seen = event.op;
        require(event, latency(*event.op, op, range, arch), rule_of_read(*event.op, op, range));
      }
    }
    if (const Event& event = written_[isa::kExec]; recent(event) && is_valu(*event.op))
      require(event, exec_latency(op, arch), HazardRule::Exec);
  }
  if (is_valu(op)) {
    for (const RegisterRange& range : op.writes) {
      for (int reg = range.first; reg < range.end(); ++reg) {
        if (const Event& event = written_[reg]; recent(event) && is_matrix(*event.op))
          require(event, overwrite_latency(*event.op, arch), HazardRule::OverwrittenResult);
        if (const Event& event = read_late_[reg]; recent(event))
          require(event, late_read_latency(*event.op, arch), HazardRule::OverwrittenOperand);
      }
    }
  }

  clock_ += op.wait_states;
  for (const RegisterRange& range : op.writes)
    std::fill_n(&written_[range.first], range.count, Event{clock_, &op});
  if (!is_matrix(op) && !op.slow_store) return;
  for (const RegisterRange& range : op.reads)
    if (range.role == Role::Accumulator || range.role == Role::StoreData)
      std::fill_n(&read_late_[range.first], range.count, Event{clock_, &op});
}

// Even with interlocks, a WMMA cannot take A or B from the one just before it.
void HazardTracker::check_wmma(const Op& op) {
  if (!is_valu(op) && !is_matrix(op)) return;
  if (is_matrix(op) && recent(last_vector_) && is_matrix(*last_vector_.op)) {
    for (const RegisterRange& range : op.reads) {
      if (range.role != Role::Accumulator && range.overlaps(last_vector_.op->writes.front()))
        found_.push_back({HazardRule::WmmaResult, last_vector_.op});
    }
  }
  last_vector_ = {++clock_, &op};
}

}  // namespace rocke::emu
