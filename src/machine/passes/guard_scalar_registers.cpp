// On gfx12, once the vector ALU has read a pair of SGPRs, a later write to that pair is not
// interlocked with its readers: s_wait_alu must come between.
#include <bitset>

#include "machine/flow.h"
#include "machine/passes.h"

namespace rocke::machine {
namespace {

using Sgprs = std::bitset<128>;
constexpr int kVcc = mc::kNamedSgprs;

// The fields of s_wait_alu, each of which waits when it is zero.
constexpr int kScalarWrites = 0x1, kVectorWritesVcc = 0x2, kVectorWrites = 0xe00;

struct Hazards {
  Sgprs seen;  // by the vector ALU
  Sgprs scalar_written, vector_written;

  bool include(const Hazards& other) {
    const Hazards before = *this;
    seen |= other.seen;
    scalar_written |= other.scalar_written;
    vector_written |= other.vector_written;
    return before != *this;
  }
  bool operator==(const Hazards&) const = default;
};

Sgprs sgprs_of(const Instruction& instruction, unsigned roles, unsigned named) {
  Sgprs all;
  instruction.each(roles, [&](const Operand& reg) {
    for (int i = 0; reg.file == File::Sgpr && i < reg.count; ++i) all.set(reg.value + i);
  });
  return all.set(kVcc, (named & mc::kVcc) != 0);
}

// The fields to wait on before the instruction.
int advance(const Instruction& instruction, Hazards& state) {
  const Form* form = instruction.form;
  if (form == nullptr) return 0;
  const bool vector = form->is_valu();
  if (!vector && form->unit != Unit::Scalar && form->unit != Unit::Branch) return 0;
  const Sgprs read = sgprs_of(instruction, form->reads, form->named_reads);
  int fields = (read & state.scalar_written).any() ? kScalarWrites : 0;
  if (Sgprs late = read & state.vector_written; vector && late.any())
    fields |= (late[kVcc] ? kVectorWritesVcc : 0) | (late.reset(kVcc).any() ? kVectorWrites : 0);
  if ((fields & kScalarWrites) != 0) state.scalar_written.reset();
  if ((fields & kVectorWritesVcc) != 0) state.vector_written.reset(kVcc);
  if ((fields & kVectorWrites) != 0) state.vector_written &= Sgprs().set(kVcc);

  if (vector && read.any()) {
    static const Sgprs even = Sgprs(0x5555555555555555) | Sgprs(0x5555555555555555) << 64;
    const Sgprs pairs = (read | read >> 1) & even;
    state.seen |= pairs | pairs << 1;
  }
  (vector ? state.vector_written : state.scalar_written) |=
      sgprs_of(instruction, form->writes, form->named_writes) & state.seen;
  return fields;
}

}  // namespace

void guard_scalar_registers(Kernel& kernel) {
  std::vector<int> fields(kernel.code.size());
  flow_forward<Hazards>(
      kernel, [&](size_t i, Hazards& state) { fields[i] = advance(kernel.code[i], state); });
  const Code code = std::exchange(kernel.code, {});
  for (size_t i = 0; i < code.size(); ++i) {
    if (fields[i] != 0)
      kernel.code.push_back(kernel.make("s_wait_alu", {Operand::integer(0xffff & ~fields[i])}));
    kernel.code.push_back(code[i]);
  }
}

}  // namespace rocke::machine
