#include "emulator/sanitizer/lds_bounds.h"

#include "emulator/workgroup.h"

namespace rocke::emu {

void apply_lds_map(Program& program, LdsMap map) {
  if (map.entries.empty()) return;
  std::vector<Op*> ops;
  for (Op& op : program.ops)
    if (op.instruction.mnemonic.starts_with("ds_") || op.memory == MemoryEffect::LoadToLds)
      ops.push_back(&op);
  if (ops.size() != map.entries.size()) return;
  for (const LdsArray& array : map.arrays)
    if (uint64_t{array.start} + array.bytes > program.descriptor.lds_bytes) return;
  program.lds_arrays = std::move(map.arrays);
  for (size_t i = 0; i < ops.size(); ++i) {
    const auto [first, second, widened] = map.entries[i];
    ops[i]->widened = widened;
    if (first < 0 || second < 0) continue;
    const LdsArray *low = &program.lds_arrays[first], *high = &program.lds_arrays[second];
    // The lower of a pair's two offsets is in the lower array.
    const isa::Instruction& instruction = ops[i]->instruction;
    if ((low->start > high->start) != (instruction.value("offset0") > instruction.value("offset1")))
      std::swap(low, high);
    ops[i]->arrays = {low, high};
  }
}

void require_dynamic_lds(const Wave& wave, const LdsArray* array, uint32_t address, uint32_t bytes,
                         int lane) {
  const Dispatch& dispatch = wave.group->dispatch;
  const uint64_t end = uint64_t{address} + bytes;
  if (end > dispatch.program.descriptor.lds_bytes && end <= dispatch.lds_bytes) return;
  if (!array)
    throw Finding{FaultKind::OutOfBounds,
                  format("accesses {} bytes at LDS address {}, and the workgroup has {} bytes",
                         bytes, address, dispatch.lds_bytes),
                  lane};
  const auto offset = static_cast<int32_t>(address - array->start);
  const std::string named = format("the LDS buffer {}{}({} bytes at address {})", array->name,
                                   array->name.empty() ? "" : " ", array->bytes, array->start);
  throw Finding{FaultKind::OutOfBounds,
                offset == kOffsetOfBadIndex
                    ? format("has an index outside the shape of {}", named)
                    : format("accesses {} bytes at offset {} of {}", bytes, offset, named),
                lane};
}

}  // namespace rocke::emu
