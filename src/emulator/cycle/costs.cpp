#include "emulator/cycle/costs.h"

#include <algorithm>

namespace rocke::emu {
namespace {

bool mentions(const InstructionInfo& op, std::string_view part) {
  return op.instruction.mnemonic.find(part) != std::string::npos;
}

Cost matrix_cost(const InstructionInfo& op, const Arch& arch, const CycleConstants::Issue& issue) {
  if (!arch.has(Trait::Mfma)) {
    const int cycles = mentions(op, "iu4")                        ? issue.wmma_4
                       : op.instruction.mnemonic.ends_with("f16") ? issue.wmma_16
                                                                  : issue.wmma_8;
    return {Port::Vector, issue.period, cycles, cycles, cycles + issue.vector_latency - 1};
  }
  // [schedule] Products of f64 run in the vector ALU. [profiler] An MFMA of 8 cycles leaves it 4.
  const int cycles = 4 * op.matrix.passes;
  const bool f64 = op.matrix.unit == MatrixShape::Unit::Double;
  const int vector = f64 ? cycles : std::min(issue.matrix_read, cycles / 2);
  return {Port::Vector, issue.period, vector, cycles, cycles};
}

}  // namespace

Cost cost_of(const InstructionInfo& op, const Arch& arch, int wave_size) {
  const CycleConstants::Issue& issue = arch.cycles->issue;
  const int halves = wave_size / arch.cycles->capacity.lanes;
  const auto vector = [&](int cycles, int latency) {
    return Cost{Port::Vector, issue.period, cycles * halves, 0, latency + cycles * (halves - 1)};
  };
  using Class = InstructionClass;
  switch (op.kind) {
    case Class::Matrix: return matrix_cost(op, arch, issue);
    case Class::Transcendental: return vector(issue.transcendental, issue.transcendental_latency);
    case Class::Vector: {
      if (mentions(op, "_f64")) return vector(issue.f64, issue.f64_latency);
      Cost cost = vector(issue.period, issue.vector_latency);
      cost.avoids_matrix =
          issue.packed_after_matrix >= 0 && mentions(op, "v_pk_") && mentions(op, "_f32");
      return cost;
    }
    case Class::Scalar:
      return {.port = Port::Scalar, .issue = issue.period, .latency = issue.scalar_latency};
    case Class::ScalarMemory: return {Port::Scalar, issue.period};
    case Class::Lds: return {Port::Lds, issue.period};
    case Class::VectorMemory: return {Port::Memory, issue.period};
    case Class::Branch: return {Port::Branch, issue.period};
    default: return {Port::None, issue.period * op.wait_states};
  }
}

}  // namespace rocke::emu
