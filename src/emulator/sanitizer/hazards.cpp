// The counts are those of the "manually inserted wait states" and "dependency resolution" tables
// of AMD's CDNA 2, 3 and 4 instruction set guides, as LLVM's hazard recognizer applies them.
#include "emulator/sanitizer/hazards.h"

#include <algorithm>

#include "emulator/finding.h"
#include "emulator/program.h"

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
  const bool cdna4 = arch.family == Family::Cdna4;
  if (shape.unit == Unit::Double) return shape.m == 4 ? 6 : cdna4 ? 19 : 11;
  if (arch.family == Family::Cdna2) return shape.passes + 3;
  if (shape.unit == Unit::Single) return shape.passes + 2;
  return shape.passes + 3 + (cdna4 && shape.passes > 2);
}

// Until it may be overwritten.
int overwrite_latency(const Op& op, const Arch& arch) {
  const int latency = matrix_latency(op, arch);
  return op.matrix.unit == Unit::Double ? std::min(latency, 11) : latency;
}

// Until it may be the accumulator of another. A chain on the very same registers is forwarded.
int accumulator_latency(const Op& first, const Op& second, RegisterRange range, const Arch& arch) {
  const MatrixShape& shape = first.matrix;
  const RegisterRange result = first.writes.front();
  const bool doubles = shape.unit == Unit::Double && second.matrix.unit == Unit::Double;
  if (result.first == range.first && result.count == range.count) {
    if (doubles) return shape.m == 4 && second.matrix.m == 4 ? 4 : 0;
    return shape.passes == 2 && arch.family != Family::Cdna2 ? 2 : 0;
  }
  if (doubles) return shape.m == 4 ? 4 : 9;
  if (shape.unit == Unit::Double || second.matrix.unit == Unit::Double) return 0;
  if (arch.family == Family::Cdna2) return shape.passes;
  if (shape.unit == Unit::Single) return second.matrix.unit == Unit::Single ? shape.passes : 0;
  return shape.passes + 1 + (arch.family == Family::Cdna4 && shape.passes > 2);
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
  if (arch.family == Family::Cdna2 || !is_valu(second)) return 0;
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
  return arch.family == Family::Cdna2 ? 0 : 2;
}

// From a vector instruction that wrote EXEC.
int exec_latency(const Op& second, const Arch& arch) {
  if (second.dpp) return 5;
  if (is_matrix(second) || second.lane_swap) return 4;
  return second.lane_access && arch.family != Family::Cdna2 ? 4 : 0;
}

// Until a register that `first` reads after it has issued may be overwritten.
int late_read_latency(const Op& first, const Arch& arch) {
  const bool cdna2 = arch.family == Family::Cdna2;
  if (first.slow_store) return cdna2 ? 1 : 2;
  const Unit unit = first.matrix.unit;
  return unit == Unit::Narrow || (unit == Unit::Single && cdna2) ? first.matrix.passes - 1 : 0;
}

}  // namespace

void HazardTracker::require(const Event& event, int wait_states, const char* what) const {
  const auto passed = static_cast<int>(clock_ - event.clock);
  if (passed >= wait_states) return;
  throw Finding{FaultKind::Hazard,
                format("{} after {} of the {} wait states that it needs; add s_nop {}", what,
                       passed, wait_states, wait_states - passed - 1),
                -1, event.op};
}

void HazardTracker::check(const Op& op, const Arch& arch) {
  if (arch.cdna()) {
    check_cdna(op, arch);
  } else {
    check_rdna(op);
  }
}

void HazardTracker::check_cdna(const Op& op, const Arch& arch) {
  if (is_valu(op) || is_matrix(op) || is_memory(op)) {
    for (const RegisterRange& range : op.reads) {
      const auto latency = range.vector() ? vector_read_latency : scalar_read_latency;
      const Op* seen = nullptr;
      for (int reg = range.first; reg < range.end(); ++reg) {
        const Event& event = written_[reg];
        if (!recent(event) || event.op == seen) continue;
        seen = event.op;
        require(event, latency(*event.op, op, range, arch), "reads a result");
      }
    }
    if (const Event& event = written_[isa::kExec]; recent(event) && is_valu(*event.op))
      require(event, exec_latency(op, arch), "depends on EXEC");
  }
  if (is_valu(op)) {
    for (const RegisterRange& range : op.writes) {
      for (int reg = range.first; reg < range.end(); ++reg) {
        if (const Event& event = written_[reg]; recent(event) && is_matrix(*event.op))
          require(event, overwrite_latency(*event.op, arch), "overwrites a result");
        if (const Event& event = read_late_[reg]; recent(event))
          require(event, late_read_latency(*event.op, arch), "overwrites an operand");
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

// RDNA interlocks nearly everything, but a WMMA cannot take A or B from the one just before it.
void HazardTracker::check_rdna(const Op& op) {
  if (!is_valu(op) && !is_matrix(op)) return;
  if (is_matrix(op) && recent(last_vector_) && is_matrix(*last_vector_.op)) {
    const RegisterRange result = last_vector_.op->writes.front();
    for (const RegisterRange& range : op.reads) {
      if (range.role != Role::Accumulator && range.first < result.end() &&
          result.first < range.end())
        throw Finding{FaultKind::Hazard, "takes A or B from the WMMA just before it; add v_nop", -1,
                      last_vector_.op};
    }
  }
  last_vector_ = {++clock_, &op};
}

}  // namespace rocke::emu
