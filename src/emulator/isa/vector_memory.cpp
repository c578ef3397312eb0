// Buffer, global, flat and scratch instructions. Each first finds where its lanes point, then does
// the same load, store or atomic.
#include <algorithm>
#include <atomic>
#include <cstring>

#include "emulator/isa/buffer.h"
#include "emulator/isa/transfer.h"
#include "emulator/sanitizer/undefined.h"
#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

enum class Space : uint8_t { Buffer, Global, Flat, Scratch };

// Where the lanes of one instruction point.
struct Targets {
  Places global, scratch;
  Row lds_addresses{};
  uint64_t lds_lanes = 0;
  // Lanes that reach past a buffer's bound or out of the arrays, and a bit for each of their bytes
  // that is still in range.
  Places clipped;
  std::array<uint16_t, kRow> present;
  bool may_change = false;  // the launch may write some of that global memory

  void clip(int lane, uint64_t address, uint16_t bytes) {
    clipped.add(lane, host_pointer(address));
    present[lane] = bytes;
  }
  // The first `in_range` of a lane's `bytes` are inside its buffer.
  void add(CheckedAccess& check, int lane, uint64_t address, uint32_t in_range, uint32_t bytes) {
    if (in_range > 0 && !check(address, in_range, lane)) [[unlikely]] {
      clip(lane, address, check.bytes_inside(address, in_range));
    } else if (in_range == bytes) {
      global.add(lane, host_pointer(address));
    } else {
      clip(lane, address, static_cast<uint16_t>(low_bits(in_range)));
    }
  }
};

struct Addressing {
  Space space = Space::Global;
  Source vector, scalar;
  Source descriptor;
  int64_t offset = 0;
  bool indexed = false, has_offset = false;  // idxen and offen
  uint32_t bytes = 0;
  bool writes = false;

  void locate(Wave& wave, Targets& targets) const;

 private:
  void locate_in_buffer(Wave& wave, Targets& targets) const;
  void add_scratch(Wave& wave, int lane, uint32_t address, Targets& targets) const;
};

void Addressing::add_scratch(Wave& wave, int lane, uint32_t address, Targets& targets) const {
  const size_t size = wave.group->dispatch.scratch_bytes;
  if (size_t{address} + bytes > size) {
    wave.group->report(wave, FaultKind::OutOfBounds, [&] {
      return Finding{FaultKind::OutOfBounds,
                     format("accesses {} bytes at scratch address {}, and a lane has {} bytes",
                            bytes, address, size),
                     lane};
    });
    return targets.clip(lane, 0, 0);
  }
  targets.scratch.add(lane, wave.scratch.data() + size * lane + address);
  targets.scratch.shadow = wave.scratch.shadow_offset();
}

void Addressing::locate_in_buffer(Wave& wave, Targets& targets) const {
  const Dispatch& dispatch = wave.group->dispatch;
  const BufferDescriptor buffer(wave, descriptor.reg, dispatch.program.arch, indexed);
  if (wave.exec() == 0) return;
  if (const char* missing =
          BufferDescriptor::missing_feature(wave, descriptor.reg, dispatch.program.arch))
    unsupported(missing);
  // The stack's descriptor holds no pointer, but an offset into the launch's scratch.
  const bool scratch = buffer.swizzled && buffer.adds_lane && !indexed && buffer.stride == 0 &&
                       buffer.base <= uint64_t{dispatch.scratch_bytes} * wave.lanes &&
                       dispatch.program.arch.has(Trait::ScratchInBuffer);
  if (buffer.swizzled && !scratch) unsupported("the emulator has no swizzled buffers");
  const uint64_t uniform = scalar.scalar(wave);
  const uint64_t checked_uniform = dispatch.options.check_scalar_offset.value_or(
                                       dispatch.program.arch.has(Trait::ScalarOffsetInBounds))
                                       ? uniform
                                       : 0;
  CheckedAccess check(wave, writes);
  uint64_t lanes = wave.exec();
  if (has_offset && !indexed && !buffer.adds_lane &&
      buffer.check == BufferDescriptor::Check::Bytes && buffer.has_format) {
    // The usual case, a plain range of bytes, for the lanes that are wholly inside it.
    const uint32_t* offsets = wave.v(vector.reg);
    const uint32_t size = bytes, fixed = static_cast<uint32_t>(offset);
    uint64_t inside = 0;
    for (const int lane : EachLane{lanes}) {
      const uint32_t within = fixed + offsets[lane];
      if (within + checked_uniform + size > buffer.records) continue;
      targets.global.at[lane] = check(buffer.base + uniform + within, size, lane);
      inside |= uint64_t{targets.global.at[lane] != nullptr} << lane;
    }
    targets.global.lanes = inside;
    lanes &= ~inside;
  }
  for (const int lane : EachLane{lanes}) {
    const uint32_t index = (indexed ? wave.v(vector.reg)[lane] : 0) + (buffer.adds_lane ? lane : 0);
    // This sum wraps at 32 bits.
    const auto within =
        static_cast<uint32_t>(offset + (has_offset ? wave.v(vector.reg + indexed)[lane] : 0));
    if (scratch) {
      // The scalar parts of a scratch address count the bytes of a whole wave.
      add_scratch(wave, lane, static_cast<uint32_t>((buffer.base + uniform) / wave.lanes) + within,
                  targets);
      continue;
    }
    const uint64_t address = buffer.base + uniform + uint64_t{index} * buffer.lane_stride + within;
    targets.add(check, lane, address, buffer.bytes_in_range(index, within + checked_uniform, bytes),
                bytes);
  }
  targets.may_change = check.may_change();
}

void Addressing::locate(Wave& wave, Targets& targets) const {
  const uint64_t exec = wave.exec();
  for (const Source& part : {vector, scalar, descriptor})
    part.require_defined(wave, exec, kAsAddress);
  if (space == Space::Buffer) return locate_in_buffer(wave, targets);

  const uint64_t uniform = scalar.scalar(wave) + offset;
  CheckedAccess check(wave, writes);
  for (const int lane : EachLane{exec}) {
    const uint64_t high = vector.count > 1 ? wave.v(vector.reg + 1)[lane] : 0;
    const uint64_t address = uniform + (high << 32 | vector.at(wave, lane));
    const uint64_t aperture = space == Space::Flat ? address & ~low_bits(32) : 0;
    if (space == Space::Scratch || aperture == kScratchAperture) {
      add_scratch(wave, lane, static_cast<uint32_t>(address), targets);
    } else if (aperture == kLdsAperture) {
      targets.lds_addresses[lane] = static_cast<uint32_t>(address);
      targets.lds_lanes |= 1ULL << lane;
    } else {
      targets.add(check, lane, address, bytes, bytes);
    }
  }
  targets.may_change = check.may_change();
  if (!wave.op->flat || !wave.group->sanitize) return;
  // A flat instruction counts in both queues, but may leave at once the one it has no use for.
  if (targets.lds_lanes != 0) wave.counters.issue(Queue::Lds, *wave.op, targets.lds_lanes);
  if (exec != targets.lds_lanes || exec == 0)
    wave.counters.issue(*wave.op->queue, *wave.op, exec & ~targets.lds_lanes);
}

// `first` is the address's first operand. A store's data comes between a flat address's two parts.
Addressing bind_access(Binder& b, MemoryEffect effect, uint32_t bytes, Space space, size_t first,
                       size_t scalar) {
  b.op.memory = effect;
  b.op.bytes = static_cast<uint8_t>(bytes);
  const bool writes = is_write(effect);
  Addressing a{.space = space, .offset = b.value("offset"), .bytes = bytes, .writes = writes};
  if (!b.is_off(first)) a.vector = b.source(first);
  if (!b.is_off(first) && a.vector.kind != Source::Kind::Vector) wrong_operands();
  if (space == Space::Buffer) {
    a.indexed = b.has("idxen");
    a.has_offset = b.has("offen");
    a.descriptor = b.scalar_source(first + 1);
    a.scalar = b.scalar_source(first + 2);
    const int given = b.is_off(first) ? 0 : a.vector.count;
    if (a.descriptor.count != 4 || given != a.indexed + a.has_offset) wrong_operands();
  } else if (space != Space::Flat) {
    a.scalar = b.scalar_source(scalar);
  }
  b.op.address_reads = static_cast<uint8_t>(b.op.reads.size());
  b.op.locate = [a](Wave& wave, Addresses& addresses) {
    Targets targets;
    a.locate(wave, targets);
    for (const int lane : EachLane{targets.clipped.lanes})
      if (targets.present[lane] != 0) targets.global.add(lane, targets.clipped.at[lane]);
    for (const int lane : EachLane{targets.global.lanes})
      addresses.global[addresses.global_count++] =
          reinterpret_cast<uint64_t>(targets.global.at[lane]);
    addresses.scratch_count = std::popcount(targets.scratch.lanes);
  };
  return a;
}

// Keep the result until the data has moved. `data` and `shift` are a store's, as in GlobalAccess.
GlobalShadow::Lock check_races(Wave& wave, const Targets& targets, const uint32_t* data = nullptr,
                               unsigned shift = 0) {
  auto& races = wave.group->global_races;
  if (!targets.may_change || !races) return {};
  GlobalAccess access(data, shift);
  const uint32_t bytes = wave.op->bytes;
  for (const int lane : EachLane{targets.global.lanes})
    access.add(lane, reinterpret_cast<uint64_t>(targets.global.at[lane]), bytes);
  for (const int lane : EachLane{targets.clipped.lanes})
    if (const uint32_t leading = std::countr_one(targets.present[lane]))
      access.add(lane, reinterpret_cast<uint64_t>(targets.clipped.at[lane]), leading);
  return races->check(wave, access);
}

void note_load(Wave& wave, const Places& global) {
  if (global.lanes != 0)
    wave.note_load(reinterpret_cast<uint64_t>(global.at[std::countr_zero(global.lanes)]));
}

// What is out of range reads as zero.
void fill_clipped(Targets& targets, LaneBytes& staging) {
  for (const int lane : EachLane{targets.clipped.lanes}) {
    staging[lane] = {};
    for (const int i : EachLane{targets.present[lane]})
      staging[lane][i] = targets.clipped.at[lane][i];
    targets.global.add(lane, staging[lane].data());
  }
}

void bind_load(Binder& b, Space space, const DataFormat& format) {
  const Addressing addressing = bind_access(b, MemoryEffect::Load, format.bytes, space, 1, 2);
  b.op.run = [=, result = bind_load_result(b, 0, format)](Wave& wave) {
    Targets targets;
    LaneBytes staging;
    addressing.locate(wave, targets);
    const auto lock = check_races(wave, targets);
    note_load(wave, targets.global);
    fill_clipped(targets, staging);
    load(wave, targets.global, format, result);
    if (targets.scratch.lanes != 0) load(wave, targets.scratch, format, result);
    if (targets.lds_lanes != 0)
      load(wave, read_lds(wave, targets.lds_addresses, format.bytes, targets.lds_lanes), format,
           result);
  };
}

// The common sizes need no call.
inline void copy_lane(uint8_t* to, const uint8_t* from, uint32_t bytes) {
  if (bytes == 16) {
    std::memcpy(to, from, 16);
  } else if (bytes == 4) {
    std::memcpy(to, from, 4);
  } else {
    std::memcpy(to, from, bytes);
  }
}

// Lane l's data goes to LDS at M0 + the instruction's offset + l * 4, or l * 16 for the wide forms.
void bind_load_to_lds(Binder& b, Space space, const DataFormat& format) {
  const Addressing addressing = bind_access(b, MemoryEffect::LoadToLds, format.bytes, space, 0, 1);
  b.reads(isa::kM0);
  b.op.run = [=](Wave& wave) {
    const uint64_t exec = wave.exec();
    Source{Source::Kind::Scalar, 1, isa::kM0}.require_defined(wave, exec, kAsAddress);
    if (exec != 0 && wave.undefined[isa::kM0] == 0 && wave.s[isa::kM0] % 4 != 0)
      unsupported("a direct-to-LDS load needs a multiple of 4 in M0");
    Targets targets;
    LaneBytes data;
    addressing.locate(wave, targets);
    const auto lock = check_races(wave, targets);
    const auto fetch = [&](const Places& from) {
      for (const int lane : EachLane{from.lanes}) {
        data[lane] = {};
        copy_lane(data[lane].data(), from.at[lane], format.bytes);
        if (format.is_signed && data[lane][format.bytes - 1] >> 7)
          std::fill(&data[lane][format.bytes], &data[lane][4], 0xff);
      }
    };
    fetch(targets.global);
    fetch(targets.scratch);
    fill_clipped(targets, data);

    const uint32_t bytes = std::max(format.bytes, 4U), stride = bytes > 4 ? 16 : 4;
    const auto base = static_cast<uint32_t>((wave.s[isa::kM0] & low_bits(18)) + addressing.offset);
    Row addresses;
    for (uint32_t lane = 0; lane < kRow; ++lane) addresses[lane] = base + lane * stride;
    const Places to = write_lds(wave, addresses, bytes, exec, data);
    for (const int lane : EachLane{to.lanes}) {
      static constexpr std::array<uint8_t, 16> kDefined{};
      copy_lane(to.at[lane], data[lane].data(), bytes);
      if (to.shadow != 0) copy_lane(to.at[lane] + to.shadow, kDefined.data(), bytes);
    }
  };
}

void store_clipped(Wave& wave, const Targets& targets, DataFormat format, uint16_t data) {
  for (const int lane : EachLane{targets.clipped.lanes}) {
    const uint16_t present = targets.present[lane];
    if (present == 0) continue;
    // Undefined bits do not matter in the last dwords, which go nowhere.
    if (format.bytes >= 4) format.bytes = (std::bit_width(present) + 3U) & ~3U;
    std::array<uint8_t, 16> bytes{};
    Places staged;
    staged.add(lane, bytes.data());
    store(wave, staged, format, data);
    for (const int i : EachLane{present}) targets.clipped.at[lane][i] = bytes[i];
  }
}

void bind_store(Binder& b, Space space, const DataFormat& format) {
  const bool buffer = space == Space::Buffer;
  const Addressing addressing =
      bind_access(b, MemoryEffect::Store, format.bytes, space, buffer ? 1 : 0, 2);
  const uint16_t data = b.vector_source(buffer ? 0 : 1, format.registers(), Role::StoreData);
  if (format.bytes < 4) b.op.reads.back().halves = format.high ? 2 : 1;
  b.op.slow_store = format.bytes > 8 && !(buffer && addressing.scalar.kind == Source::Kind::Scalar);
  b.op.run = [=](Wave& wave) {
    Targets targets;
    addressing.locate(wave, targets);
    const auto lock = check_races(wave, targets, wave.v(data), format.high ? 16 : 0);
    store(wave, targets.global, format, data);
    if (targets.scratch.lanes != 0) store(wave, targets.scratch, format, data);
    if (targets.lds_lanes != 0)
      store_lds(wave, targets.lds_addresses, targets.lds_lanes, format, data);
    store_clipped(wave, targets, format, data);
  };
}

void bind_atomic(Binder& b, Space space, Atomic atomic) {
  const isa::Modifier* hint = b.find("th");
  const bool returns = b.has("glc") || b.has("sc0") || (hint && hint->text.ends_with("RETURN"));
  // A buffer atomic returns into its data register; the others name a result first.
  const bool buffer = space == Space::Buffer;
  const size_t first = buffer || returns ? 1 : 0;
  const Addressing addressing =
      bind_access(b, MemoryEffect::Atomic, atomic.bytes, space, first, first + 2);
  atomic.data =
      b.vector_source(buffer ? 0 : first + 1, atomic.registers() * (1 + atomic.has_second));
  atomic.second = atomic.data + atomic.registers();
  if (returns) {
    atomic.result = b.vector_result(0, atomic.registers());
    b.op.writes.back().count = static_cast<uint8_t>(atomic.registers());
  }
  b.op.run = [=](Wave& wave) {
    Targets targets;
    addressing.locate(wave, targets);
    const auto lock = check_races(wave, targets);
    atomic.run(wave, targets.global);
    if (targets.scratch.lanes != 0) atomic.run(wave, targets.scratch);
    if (targets.lds_lanes != 0)
      atomic.run(wave,
                 update_lds(wave, targets.lds_addresses, atomic.bytes, targets.lds_lanes, returns));
    if (!returns) return;
    note_load(wave, targets.global);
    load_zeros(wave, targets.clipped.lanes, {atomic.bytes}, *atomic.result);
  };
}

// The emulator has no caches, but the host's threads need the fence.
bool bind_cache_control(Binder& b) {
  static constexpr std::array<std::string_view, 10> kNames = {
      "buffer_wbl2",    "buffer_inv",     "buffer_invl2", "buffer_wbinvl1", "buffer_wbinvl1_vol",
      "buffer_gl0_inv", "buffer_gl1_inv", "global_inv",   "global_wb",      "global_wbinv"};
  if (std::ranges::find(kNames, b.name) == kNames.end()) return false;
  b.op.queue = b.name.starts_with("global_wb") ? Queue::VectorStore : Queue::VectorLoad;
  b.op.run = [](Wave& wave) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (auto& races = wave.group->global_races) races->order.control_caches(wave);
  };
  return true;
}

}  // namespace

bool bind_vector_memory(Binder& b) {
  b.op.kind = InstructionClass::VectorMemory;
  if (bind_cache_control(b)) return true;
  std::string name = b.name;
  Space space = Space::Global;
  if (strip_prefix(name, "buffer_")) {
    space = Space::Buffer;
  } else if (strip_prefix(name, "flat_")) {
    space = Space::Flat;
  } else if (strip_prefix(name, "scratch_")) {
    space = Space::Scratch;
  } else if (!strip_prefix(name, "global_")) {
    return false;
  }

  if (strip_prefix(name, "atomic_")) {
    const auto atomic = parse_atomic(name);
    if (!atomic) return false;
    bind_atomic(b, space, *atomic);
  } else {
    const bool loads = strip_prefix(name, "load_");
    if (!loads && !strip_prefix(name, "store_")) return false;
    const bool to_lds = strip_prefix(name, "lds_") || b.has("lds");
    const auto format = parse_format(name, b.arch);
    if (!format || (to_lds && !loads)) return false;
    (to_lds ? bind_load_to_lds : loads ? bind_load : bind_store)(b, space, *format);
  }
  b.op.flat = space == Space::Flat;
  const bool gives_nothing = b.op.writes.empty() && b.op.memory != MemoryEffect::LoadToLds;
  b.op.queue =
      gives_nothing && b.arch.has(Trait::StoreCounter) ? Queue::VectorStore : Queue::VectorLoad;
  return true;
}

}  // namespace rocke::emu
