#include <algorithm>
#include <bit>

#include "machine/select/selector.h"
#include "support/numbers.h"
#include "toolchain/decoder.h"

namespace rocke::machine {
namespace {

using enum ir::Opcode;
using Kind = Instruction::Kind;

// The largest offsets that every target's instructions hold.
constexpr int kLdsReach = 65535, kGlobalReach = 4095;

// The most bytes that one access may move, of `left` at an address with this alignment.
int next_size(int left, int alignment) {
  if (left == 12 && alignment >= 16) return 12;
  return std::min({static_cast<int>(std::bit_floor(static_cast<unsigned>(left))), alignment, 16});
}

}  // namespace

Instruction Location::access(const Kernel& kernel, Operand data, int size, int at, bool store,
                             std::string_view caching, bool high) const {
  const char* half = high ? "_d16_hi" : "";
  if (space == ir::Space::Lds) {
    const std::string name = format("ds_{}_{}{}{}", store ? "write" : "read",
                                    size < 4 && !store ? 'u' : 'b', 8 * size, half);
    return kernel.make(name, {store ? lanes : data, store ? data : lanes}, {}, offset + at);
  }
  const std::string unit = size > 4 ? format("dwordx{}", size / 4)
                           : size == 4
                               ? "dword"
                               : std::string(store ? "" : "u") + (size == 2 ? "short" : "byte");
  const std::string name = (store ? "_store_" : "_load_") + unit + half;
  if (space == ir::Space::Global)
    return kernel.make("global" + name, {store ? lanes : data, store ? data : lanes, base}, caching,
                       offset + at);
  const Operand no_offset =
      kernel.rules().null_offset ? Operand::physical(File::Sgpr, isa::kNull) : number(0);
  return kernel.make("buffer" + name, {data, lanes, base, no_offset}, "offen", offset + at);
}

// For accesses of `span` bytes in all.
Location Selector::address_of(ValueId pointer, int64_t offset, int span) {
  const ir::Space space = type_of(pointer).space;
  const auto fits = [&](int64_t first) {
    return first >= 0 && first + span - 1 <= (space == ir::Space::Lds ? kLdsReach : kGlobalReach);
  };
  while (const Op* moved = made_by(pointer, Advance)) {
    const Op* constant = made_by(moved->operands[1], Const);
    if (constant == nullptr || !fits(constant->attributes[0]) ||
        !fits(offset + constant->attributes[0]))
      break;
    offset += constant->attributes[0];
    pointer = moved->operands[0];
  }
  // Neighbours that are out of reach share the part that is added beforehand.
  const int64_t far =
      fits(offset) ? 0 : offset & ~int64_t{space == ir::Space::Lds ? 0x7fff : 0x7ff};
  const auto near = static_cast<int>(offset - far);
  if (space == ir::Space::Lds)
    return {space, e_.in_vgpr(i_.apply(Add, low(pointer), far)), {}, near};
  const Operand both =
      i_.joined(i_.apply(Add, pair(pointer), Pair{number(far), number(far >> 32)}));
  if (is_scalar(both)) return {space, e_.in_vgpr(number(0)), both, near};
  return {space, both, Operand::word("off"), near};
}

Location Selector::buffer_address(ValueId buffer, ValueId offset) {
  int constant = 0;
  if (const Op* sum = made_by(offset, Add)) {
    const Operand right = low(sum->operands[1]);
    if (right.is_integer() && right.value >= 0 && right.value <= kGlobalReach) {
      constant = static_cast<int>(right.value);
      offset = sum->operands[0];
    }
  }
  return {ir::Space::Buffer, e_.in_vgpr(low(offset)), e_.range(words(buffer), File::Sgpr),
          constant};
}

std::string_view Selector::caching_bits(Caching caching, bool store) const {
  if (caching == Caching::Normal) return {};
  const CodeRules& rules = e_.kernel.rules();
  if (caching == Caching::Once) return store ? rules.store_once : rules.load_once;
  return store ? rules.store_coherent : rules.load_coherent;
}

void Selector::load(const Op& op, const Location& address, int alignment, Caching caching) {
  const ir::Type type = type_of(op.results[0]);
  const int total = type.bits() / 8;
  Pieces bytes;
  for (int at = 0; at < total;) {
    const int size = next_size(total - at, alignment);
    const Operand data = e_.fresh(File::Vgpr, ceil_div(size, 4));
    e_.push(address.access(e_.kernel, data, size, at, false, caching_bits(caching, false))).buffer =
        address.space == ir::Space::Lds ? lds_ : Instruction::kAnyBuffer;
    for (int byte = 0; byte < size; ++byte) bytes.push_back({data.part(byte / 4), byte % 4 * 8});
    at += size;
  }
  const int each = piece_bits(type) / 8;
  for (int at = 0; at < total; at += each)
    result(op).push_back(each <= alignment ? bytes[at]
                                           : Piece{pack(std::span(bytes).subspan(at, each), 8)[0]});
  // An index or a length that the whole wave shares goes on in the scalar ALU.
  if (is_uniform(op.results[0]) && type.is_integer() && type.count == 1 && total >= 4)
    for (Piece& piece : result(op)) piece.word = e_.in_sgpr(piece.word);
}

void Selector::store(ValueId value, const Location& address, int alignment, Caching caching) {
  const ir::Type type = type_of(value);
  const Operands all = words(value);
  const int total = type.bits() / 8;
  for (int at = 0; at < total;) {
    const int size = next_size(total - at, alignment);
    const Piece piece =
        type.count == 1 && size == total ? pieces(value)[0] : Piece{all[at / 4], at % 4 * 8};
    const Operand data = size >= 4 ? e_.data(std::span(all).subspan(at / 4, size / 4))
                                   : e_.in_vgpr(i_.apply(Lshr, piece.word, piece.shift % 16));
    e_.push(address.access(e_.kernel, data, size, at, true, caching_bits(caching, true),
                           piece.shift >= 16))
        .buffer = address.space == ir::Space::Lds ? lds_ : Instruction::kAnyBuffer;
    at += size;
  }
}

// An atomic or a fence counts too, since it may let another workgroup's writes be seen.
bool Selector::may_change_memory(const Op& op) const {
  for (const ir::Region& region : op.regions)
    if (std::ranges::any_of(region.ops, [&](const Op& inner) { return may_change_memory(inner); }))
      return true;
  if (op.code == Fence || op.code == BufferStore) return true;
  return ir::info(op.code).effect == ir::Effect::Write && op.regions.empty() && op.code != Yield &&
         !op.operands.empty() && type_of(op.operands[0]).space == ir::Space::Global;
}

// The scalar cache is much the quicker, but does not see the kernel's own writes.
bool Selector::select_scalar_load(const Op& op) {
  if (op.code != Load || memory_changed_ || type_of(op.operands[0]).space != ir::Space::Global)
    return false;
  const ir::Type type = type_of(op.results[0]);
  const int size = type.bits() / 8;
  if (op.attributes[1] < 4 || (size != 4 && size != 8 && size != 16)) return false;
  const Location address = address_of(op.operands[0], op.attributes[0], size);
  if (!address.base.is_register() || address.offset % 4 != 0) return false;
  const Operand data = e_.fresh(File::Sgpr, size / 4);
  e_.op(size == 4 ? "s_load_dword" : format("s_load_dwordx{}", size / 4),
        {data, address.base, number(address.offset)});
  result(op) = unpack(data, type);
  return true;
}

bool Selector::select_memory(const Op& op) {
  if (select_scalar_load(op)) return true;
  const Caching caching = op.code == LoadOnce || op.code == StoreOnce       ? Caching::Once
                          : op.code == AtomicLoad || op.code == AtomicStore ? Caching::Coherent
                                                                            : Caching::Normal;
  // Global memory takes any access that is aligned to a dword.
  const auto access = [&](ValueId value) {
    const int size = type_of(value).bits() / 8;
    const bool plain = caching != Caching::Coherent;
    const Location address = address_of(op.operands[0], plain ? op.attributes[0] : 0, size);
    const int alignment = plain ? static_cast<int>(op.attributes[1]) : size;
    return std::pair(address,
                     address.space == ir::Space::Global && alignment >= 4 ? 16 : alignment);
  };
  switch (op.code) {
    case Load:
    case LoadOnce:
    case AtomicLoad: {
      const auto [address, alignment] = access(op.results[0]);
      load(op, address, alignment, caching);
      break;
    }
    case Store:
    case StoreOnce:
    case AtomicStore: {
      const auto [address, alignment] = access(op.operands[1]);
      store(op.operands[1], address, alignment, caching);
      break;
    }
    case Buffer: {
      const Pair base = pair(op.operands[0]);
      for (const Operand word : {base.low, i_.apply(And, base.high, 0xffff), low(op.operands[1]),
                                 number(e_.kernel.target->buffer_flags)})
        result(op).push_back({word});
      result(op) = unpack(e_.range(words(op.results[0]), File::Sgpr), ir::Type::buffer());
      break;
    }
    case BufferLoad: load(op, buffer_address(op.operands[0], op.operands[1]), 16, caching); break;
    case BufferStore:
      store(op.operands[2], buffer_address(op.operands[0], op.operands[1]), 16, caching);
      break;
    case BufferToLds4:
    case BufferToLds16: {
      // An offset in the instruction would move the address in LDS too.
      const Operand offset = e_.in_vgpr(low(op.operands[1])),
                    descriptor = e_.range(words(op.operands[0]), File::Sgpr);
      const Operand m0 = Operand::physical(File::Sgpr, isa::kM0);
      const Op* moved = made_by(op.operands[2], Advance);
      if (moved != nullptr && low(moved->operands[0]).in(File::Sgpr) &&
          is_scalar(low(moved->operands[1])))
        e_.op("s_add_i32", {m0, low(moved->operands[0]), low(moved->operands[1])});
      else
        e_.copy(m0, {{low(op.operands[2])}});
      e_.op(op.code == BufferToLds4 ? "buffer_load_dword" : "buffer_load_dwordx4",
            {offset, descriptor, number(0)}, "offen lds")
          .buffer = incoming_;
      break;
    }
    case LdsLoadTransposed: {
      const Location address = address_of(op.operands[0], op.attributes[0], 8);
      const Operand data = e_.fresh(File::Vgpr, 2);
      const bool bytes = type_of(op.results[0]).count == 8;
      e_.op(bytes ? "ds_read_b64_tr_b8" : "ds_read_b64_tr_b16", {data, address.lanes}, {},
            address.offset)
          .buffer = lds_;
      result(op) = unpack(data, type_of(op.results[0]));
      break;
    }
    default: return select_atomic(op);
  }
  return true;
}

bool Selector::select_ordering(const Op& op) {
  if (ir::info(op.code).name == "opaque_uniform") {
    result(op) = pieces(op.operands[0]);
    return true;
  }
  switch (op.code) {
    case Sync: e_.build([](Builder& b) { b.barrier(); }); break;
    case SyncLds: e_.build([&](Builder& b) { b.barrier(lds_); }); break;
    case WaitLoads: e_.op("s_waitcnt", {}, format("vmcnt({})", op.attributes[0])); break;
    case WaitLds: e_.op("s_waitcnt", {}, format("lgkmcnt({})", op.attributes[0])); break;
    case Fence:
      // Write this die's cache back, wait, and forget what the nearer caches hold.
      for (const auto& [name, bits] : e_.kernel.rules().write_back) e_.op(name, {}, bits);
      e_.mark(Kind::Drain);
      for (const auto& [name, bits] : e_.kernel.rules().invalidate) e_.op(name, {}, bits);
      break;
    case Sleep: e_.op("s_sleep", {number(1)}); break;
    case SetPriority: e_.op("s_setprio", {number(op.attributes[0])}); break;
    case SchedBarrier: e_.mark(Kind::Fence); break;
    // These steer LLVM's scheduler to what this one does unasked.
    case SchedGroupBarrier:
    case Keep: break;
    case Opaque:
      result(op) = {{e_.fresh(File::Vgpr)}};
      e_.copy(result(op)[0].word, words(op.operands[0]));
      break;
    default:
      if (ir::info(op.code).name != "seldom") return false;
      result(op) = pieces(op.operands[0]);
  }
  return true;
}

}  // namespace rocke::machine
