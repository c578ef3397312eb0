// Scalar loads, stores and atomics, through a pointer or a buffer descriptor.
#include <cstring>

#include "emulator/isa/buffer.h"
#include "emulator/isa/transfer.h"
#include "emulator/sanitizer/undefined.h"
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

// Keep the result until the data has moved. `data` is a store's, as in GlobalAccess.
GlobalShadow::Lock check_scalar_races(Wave& wave, uint64_t address, uint32_t bytes,
                                      const uint32_t* data = nullptr) {
  auto& races = wave.group->global_races;
  if (!races || bytes == 0) return {};
  // Only the first byte of a single dword is sure to be wanted, since it may have been widened.
  const Coherence& coherence = wave.op->coherence;
  if (wave.op->bytes == 4 && coherence.scope == Scope::None && !coherence.writes) bytes = 1;
  const AddressSpace& memory = wave.group->dispatch.memory;
  const auto first = memory.try_find(address, 1, false);
  if (!first || !first->may_change) return {};
  GlobalAccess access(data);
  access.add(0, address, bytes);
  return races->check(wave, access);
}

struct ScalarAddress {
  struct Place {
    uint64_t address;
    uint32_t bytes;  // that are in a buffer's range
  };

  ScalarAddress(Binder& b, MemoryEffect effect, uint32_t bytes)
      : base(b.scalar_source(1, Type::B64)), buffer(b.name.starts_with("s_buffer_")), bytes(bytes) {
    if (base.count != (buffer ? 4 : 2)) wrong_operands();
    // The third operand is a register, or else the signed immediate.
    const bool immediate = b.operand(2).kind == isa::OperandKind::Integer;
    if (!immediate) offset = b.scalar_source(2);
    fixed = immediate ? static_cast<int64_t>(b.peek(2, Type::Bit).constant) : b.value("offset");
    b.op.kind = InstructionClass::ScalarMemory;
    b.op.queue = Queue::Scalar;
    b.op.memory = effect;
    b.op.bytes = static_cast<uint8_t>(bytes);
    b.op.address_reads = static_cast<uint8_t>(b.op.reads.size());
    b.op.locate = [at = *this](Wave& wave, Addresses& addresses) {
      if (const Place place = at.locate(wave); place.bytes > 0)
        addresses.global[addresses.global_count++] = place.address;
    };
  }

  Place locate(const Wave& wave) const {
    base.require_defined(wave, 1, kAsAddress);
    offset.require_defined(wave, 1, kAsAddress);
    const uint64_t start = offset.scalar(wave) + fixed;
    // The hardware ignores the address bits below the element's size.
    const uint64_t aligned = ~uint64_t{std::min(bytes, 4U) - 1};
    if (!buffer) return {(base.scalar(wave) + start) & aligned, bytes};
    const BufferDescriptor descriptor(wave, base.reg, wave.group->dispatch.program.arch);
    const uint64_t limit = uint64_t{std::max(descriptor.stride, 1U)} * descriptor.records;
    const uint64_t in_range = start < limit ? (limit - start) & aligned : 0;
    return {(descriptor.base + start) & aligned,
            static_cast<uint32_t>(std::min<uint64_t>(in_range, bytes))};
  }

  Source base, offset;
  int64_t fixed = 0;
  bool buffer;
  uint32_t bytes;
};

void bind_scalar_load(Binder& b, const DataFormat& format) {
  const uint16_t result = b.scalar_result(0, format.registers());
  b.op.run = [=, at = ScalarAddress(b, MemoryEffect::Load, format.bytes)](Wave& wave) {
    const auto [address, in_range] = at.locate(wave);
    // A load that is aligned to its size cannot reach another page, so it may be wider than needed.
    const uint32_t used = address % format.bytes == 0 ? wave.op->used_bytes : format.bytes;
    const auto lock = check_scalar_races(wave, address, std::min(used, in_range));
    for (int i = 0; i < format.registers(); ++i) {
      wave.s[result + i] = 0;
      wave.undefined[result + i] = 0;
      if (4U * i < in_range)
        read_dword(wave, address + 4ULL * i, format, result + i, 4U * i < used);
    }
    wave.note_load(address);
  };
}

uint16_t scalar_data(Binder& b, int count) {
  const Source data = b.scalar_source(0);
  if (data.kind != Source::Kind::Scalar || data.count != count) wrong_operands();
  return data.reg;
}

void bind_scalar_store(Binder& b, const DataFormat& format) {
  const ScalarAddress at(b, MemoryEffect::Store, format.bytes);
  const uint16_t data = scalar_data(b, format.registers());
  b.op.run = [=, written_through = b.has("glc")](Wave& wave) {
    const auto [address, bytes] = at.locate(wave);
    if (bytes == 0 || !CheckedAccess(wave, true)(address, bytes, -1)) return;
    require_defined(wave, data, static_cast<int>(bytes / 4), 1, "memory");
    std::array<Row, 4> words;
    for (uint32_t i = 0; i < bytes / 4; ++i) words[i][0] = wave.s[data + i];
    const auto lock = check_scalar_races(wave, address, bytes, words[0].data());
    std::memcpy(host_pointer(address), &wave.s[data], bytes);
    if (!written_through) wave.cached_store = wave.op;
  };
}

// With glc, it returns what it found in its first data registers.
void bind_scalar_atomic(Binder& b, const Atomic& atomic) {
  const ScalarAddress at(b, MemoryEffect::Atomic, atomic.bytes);
  const int words = atomic.registers(), count = words * (1 + atomic.has_second);
  const uint16_t data = scalar_data(b, count);
  const bool returns = b.has("glc");
  if (returns) b.op.writes.push_back({data, static_cast<uint8_t>(words)});
  b.op.run = [=](Wave& wave) {
    const auto [address, bytes] = at.locate(wave);
    uint64_t old = 0;
    if (bytes == atomic.bytes && CheckedAccess(wave, true)(address, bytes, -1) &&
        atomic.is_aligned(wave, host_pointer(address), -1)) {
      require_defined(wave, data, count, 1, "memory");
      const auto value = [&](int reg) { return words == 2 ? wave.pair(reg) : wave.s[reg]; };
      const auto lock = check_scalar_races(wave, address, bytes);
      old = atomic.apply(host_pointer(address), value(data),
                         atomic.has_second ? value(data + words) : 0);
    }
    if (!returns) return;
    std::memcpy(&wave.s[data], &old, atomic.bytes);
    std::fill_n(&wave.undefined[data], words, 0);
    wave.note_load(address);
  };
}

}  // namespace

bool bind_scalar_memory(Binder& b) {
  std::string name = b.name.substr(2);
  strip_prefix(name, "buffer_");
  if (strip_prefix(name, "atomic_")) {
    const auto atomic = parse_atomic(name);
    if (atomic) bind_scalar_atomic(b, *atomic);
    return atomic.has_value();
  }
  const bool loads = strip_prefix(name, "load_");
  if (!loads && !strip_prefix(name, "store_")) return false;
  const auto format = parse_format(name, b.arch);
  if (format) (loads ? bind_scalar_load : bind_scalar_store)(b, *format);
  return format.has_value();
}

}  // namespace rocke::emu
