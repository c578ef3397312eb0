// The ds_ instructions that read and write LDS.
#include <cstring>

#include "emulator/isa/transfer.h"
#include "emulator/sanitizer/undefined.h"

namespace rocke::emu {
namespace {

// A register plus one offset or, for ds_read2 and ds_write2, each of two.
struct LdsAddress {
  uint16_t reg = 0;  // 0 for the addtid forms, which use M0 and the lane's number
  std::array<uint32_t, 2> offsets{};
  int count = 1;

  // All are computed first, because a load may overwrite `reg`.
  void compute(Wave& wave, std::array<Row, 2>& addresses) const {
    require_defined(wave, reg != 0 ? reg : isa::kM0, 1, wave.exec(), kAsAddress);
    for (int i = 0; i < count; ++i) {
      if (reg != 0) std::memcpy(&addresses[i], wave.v(reg), sizeof(Row));
      for (uint32_t lane = 0; reg == 0 && lane < kRow; ++lane)
        addresses[i][lane] = (wave.s[isa::kM0] & 0xffff) + 4 * lane;
      const uint32_t offset = offsets[i];
      for (uint32_t& address : addresses[i]) address += offset;
    }
  }
};

// `stride` is 0 for one address, and otherwise the bytes that each of the two offsets counts.
LdsAddress bind_address(Binder& b, std::optional<size_t> operand, uint32_t stride = 0) {
  const auto offset = [&](const char* name) { return static_cast<uint32_t>(b.value(name)); };
  if (!operand) b.reads(isa::kM0);
  const uint16_t reg = operand ? b.vector_source(*operand) : 0;
  const LdsAddress address =
      stride == 0 ? LdsAddress{reg, {offset("offset")}}
                  : LdsAddress{reg, {offset("offset0") * stride, offset("offset1") * stride}, 2};
  b.op.addresses = static_cast<uint8_t>(address.count);
  b.op.address_reads = static_cast<uint8_t>(b.op.reads.size());
  b.op.locate = [address](Wave& wave, Addresses& addresses) {
    std::array<Row, 2> rows;
    address.compute(wave, rows);
    for (int i = 0; i < address.count; ++i)
      for (const int lane : EachLane{wave.exec()})
        addresses.lds[addresses.lds_count++] = rows[i][lane];
  };
  return address;
}

void bind_read(Binder& b, const DataFormat& format, const LdsAddress& address) {
  const uint16_t result = bind_load_result(b, 0, format, address.count);
  b.op.run = [=](Wave& wave) {
    std::array<Row, 2> addresses;
    address.compute(wave, addresses);
    for (int i = 0; i < address.count; ++i)
      load(wave, read_lds(wave, addresses[i], format.bytes, wave.exec(), i), format,
           result + i * format.registers());
  };
}

void bind_write(Binder& b, const DataFormat& format, const LdsAddress& address) {
  std::array<uint16_t, 2> data{};
  for (int i = 0; i < address.count; ++i) {
    data[i] = b.vector_source((address.reg != 0) + i, format.registers());
    if (format.bytes < 4) b.op.reads.back().halves = format.high ? 2 : 1;
  }
  b.op.run = [=](Wave& wave) {
    std::array<Row, 2> addresses;
    address.compute(wave, addresses);
    for (int i = 0; i < address.count; ++i)
      store_lds(wave, addresses[i], wave.exec(), format, data[i], i);
  };
}

// Each group of 16 lanes reads a matrix with rows of 16 elements, and lane l gets column l.
template <unsigned kBits>
void transpose(uint32_t* reg) {
  std::array<uint64_t, kRow> read;
  for (int lane = 0; lane < kRow; ++lane) read[lane] = reg[lane] | uint64_t{reg[kRow + lane]} << 32;
  constexpr unsigned kElements = 64 / kBits, kLanesPerRow = 16 / kElements;
  for (unsigned lane = 0; lane < kRow; ++lane) {
    const uint64_t* rows = &read[(lane & ~15U) + (lane & 15) / kElements];
    uint64_t column = 0;
#pragma GCC unroll 16
    for (size_t n = 0; n < kElements; ++n)
      column |= (rows[n * kLanesPerRow] >> (lane * kBits % 64) & low_bits(kBits)) << n * kBits;
    reg[lane] = static_cast<uint32_t>(column);
    reg[kRow + lane] = static_cast<uint32_t>(column >> 32);
  }
}

void bind_transposing_read(Binder& b, unsigned bits) {
  constexpr DataFormat kFormat{8};
  b.op.memory = MemoryEffect::Load;
  b.op.bytes = 8;
  const LdsAddress address = bind_address(b, 1);
  bind_read(b, kFormat, address);
  const auto rearrange = bits == 16 ? transpose<16> : bits == 8 ? transpose<8> : transpose<4>;
  b.op.run = [=, result = b.op.writes.front().first, read = b.op.run](Wave& wave) {
    if (wave.exec() != wave.all_lanes) unsupported("a transposing read needs every lane active");
    uint32_t bits = 0;
    for (int lane = 0; lane < kRow; ++lane) bits |= wave.v(address.reg)[lane] + address.offsets[0];
    if (bits % 8 != 0 && wave.undefined[address.reg] == 0)
      unsupported("a transposing read needs addresses that are multiples of 8");
    read(wave);
    rearrange(wave.v(result));
    if ((wave.undefined[result] | wave.undefined[result + 1]) == 0) return;
    rearrange(wave.undefined_bits(result));
    wave.summarize_undefined(result);
    wave.summarize_undefined(result + 1);
  };
}

bool bind_transfer(Binder& b, std::string name, bool reads) {
  const bool by_lane = strip_prefix(name, "_addtid");
  const uint32_t elements = strip_prefix(name, "2st64") || strip_prefix(name, "_2addr_stride64")
                                ? 64
                            : strip_prefix(name, "2") || strip_prefix(name, "_2addr") ? 1
                                                                                      : 0;
  const auto format = strip_prefix(name, "_") ? parse_format(name, b.arch) : std::nullopt;
  if (!format) return false;
  b.op.memory = reads ? MemoryEffect::Load : MemoryEffect::Store;
  b.op.bytes = static_cast<uint8_t>(format->bytes);
  const auto operand = by_lane ? std::nullopt : std::optional<size_t>(reads ? 1 : 0);
  (reads ? bind_read : bind_write)(b, *format, bind_address(b, operand, elements * format->bytes));
  return true;
}

bool bind_atomic(Binder& b, std::string name) {
  const bool returns = replace(name, "_rtn", "");
  auto atomic = parse_atomic(name);
  if (!atomic) return false;
  size_t next = 0;
  if (returns) atomic->result = b.vector_result(next++, atomic->registers());
  const LdsAddress address = bind_address(b, next++);
  atomic->data = b.vector_source(next++, atomic->registers());
  if (atomic->has_second) atomic->second = b.vector_source(next, atomic->registers());
  // CDNA's ds_cmpst has the value to compare with first.
  if (name.starts_with("cmpst_")) std::swap(atomic->data, atomic->second);
  b.op.memory = MemoryEffect::Atomic;
  b.op.bytes = static_cast<uint8_t>(atomic->bytes);
  b.op.run = [=, atomic = *atomic, halves = name == "pk_add_f16"](Wave& wave) {
    if (halves) require_usual_mode(wave, kModeHalfSubnormals);
    std::array<Row, 2> addresses;
    address.compute(wave, addresses);
    atomic.run(wave, update_lds(wave, addresses[0], atomic.bytes, wave.exec(), returns));
  };
  return true;
}

}  // namespace

bool bind_lds(Binder& b) {
  b.op.kind = InstructionClass::Lds;
  b.op.queue = Queue::Lds;
  std::string name = b.name.substr(3);
  for (const unsigned bits : {4, 8, 16}) {
    if (name != format("read_b64_tr_b{}", bits)) continue;
    bind_transposing_read(b, bits);
    return true;
  }
  if (strip_prefix(name, "read") || strip_prefix(name, "load")) return bind_transfer(b, name, true);
  if (!name.starts_with("storexchg") &&
      (strip_prefix(name, "write") || strip_prefix(name, "store")))
    return bind_transfer(b, name, false);
  return bind_atomic(b, name);
}

}  // namespace rocke::emu
