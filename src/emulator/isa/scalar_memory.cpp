// Scalar loads, through a pointer or a buffer descriptor.
#include <cstring>

#include "emulator/isa/buffer.h"
#include "emulator/isa/transfer.h"
#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

// Compilers widen an aligned load of one or two bytes to a dword, so the last dword of a range may
// be read whole. They also add dwords that are not `needed`. The bytes past the end are undefined.
void read_dword(Wave& wave, uint64_t address, const DataFormat& format, int reg, bool needed) {
  const AddressSpace& memory = wave.group->dispatch.memory;
  const uint32_t bytes = std::min(format.bytes, 4U);
  uint32_t present = bytes;
  while (present > 0 && !memory.try_find(address, present, false)) --present;
  if (present == 0 && needed) {
    wave.group->report(wave, FaultKind::OutOfBounds,
                       [&] { return memory.explain_miss(address, bytes, false, -1); });
    return;
  }
  uint32_t value = 0;
  std::memcpy(&value, host_pointer(address), present);
  wave.s[reg] = format.is_signed ? sign_extend(value, 8 * bytes) : value;
  wave.undefined[reg] = wave.group->sanitize ? low_bits(8 * bytes) & ~low_bits(8 * present) : 0;
}

// Keep the result until the data has moved.
GlobalShadow::Lock check_scalar_races(Wave& wave, uint64_t address, uint32_t bytes) {
  auto& races = wave.group->global_races;
  if (!races || bytes == 0) return {};
  // Only the first byte of a single dword is sure to be wanted, since it may have been widened.
  if (wave.op->bytes == 4 && wave.op->coherence.scope == Scope::None) bytes = 1;
  const AddressSpace& memory = wave.group->dispatch.memory;
  const auto first = memory.try_find(address, 1, false);
  if (!first || !first->may_change) return {};
  GlobalAccess access;
  access.add(0, address, bytes);
  return races->check(wave, access);
}

}  // namespace

bool bind_scalar_memory(Binder& b) {
  std::string name = b.name;
  const bool buffer = strip_prefix(name, "s_buffer_load_");
  const auto found =
      buffer || strip_prefix(name, "s_load_") ? parse_format(name, b.arch) : std::nullopt;
  if (!found) return false;
  const DataFormat format = *found;
  const uint16_t result = b.scalar_result(0, format.registers());
  const Source base = b.scalar_source(1, Type::B64);
  if (base.count != (buffer ? 4 : 2)) wrong_operands();
  // The third operand is a register, or else the signed immediate.
  const bool immediate = b.operand(2).kind == isa::OperandKind::Integer;
  const Source offset = immediate ? Source{} : b.scalar_source(2);
  const int64_t fixed = immediate ? b.operand(2).integer : b.instruction.value("offset");

  b.op.kind = InstructionClass::ScalarMemory;
  b.op.queue = Queue::Scalar;
  b.op.memory = MemoryEffect::Load;
  b.op.bytes = static_cast<uint8_t>(format.bytes);
  b.op.run = [=](Wave& wave) {
    base.require_defined(wave, 1, "an address");
    offset.require_defined(wave, 1, "an address");
    const uint64_t start = offset.scalar(wave) + fixed;
    const uint32_t element = std::min(format.bytes, 4U);
    uint64_t pointer = base.scalar(wave), limit = ~0ULL;
    if (buffer) {
      const BufferDescriptor descriptor(wave, base.reg, wave.group->dispatch.program.arch);
      pointer = descriptor.base;
      limit = uint64_t{std::max(descriptor.stride, 1U)} * descriptor.records;
    }
    // The hardware ignores the address bits below the element's size.
    const uint64_t address = (pointer + start) & ~uint64_t{element - 1};
    const uint64_t in_range = !buffer         ? format.bytes
                              : start < limit ? (limit - start) / element * element
                                              : 0;
    // A load that is aligned to its size cannot reach another page, so it may be wider than needed.
    const uint32_t used = address % format.bytes == 0 ? wave.op->used_bytes : format.bytes;
    const auto lock = check_scalar_races(wave, address,
                                         static_cast<uint32_t>(std::min<uint64_t>(used, in_range)));
    for (int i = 0; i < format.registers(); ++i) {
      wave.s[result + i] = 0;
      wave.undefined[result + i] = 0;
      if (4ULL * i < in_range)
        read_dword(wave, address + 4ULL * i, format, result + i, 4U * i < used);
    }
    wave.note_load(address);
  };
  return true;
}

}  // namespace rocke::emu
