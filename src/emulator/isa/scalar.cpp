// The scalar ALU's integer instructions. Widths come from the operands, so most rows serve both the
// 32-bit and the 64-bit form.
#include <algorithm>
#include <cstdlib>

#include "emulator/isa/binder.h"

namespace rocke::emu {
namespace {

struct Inputs {
  uint64_t a, b;  // zero-extended
  bool scc;       // a row that sets SCC stores it here
  unsigned bits;  // of `a`

  int64_t signed_a() const { return extend(a); }
  int64_t signed_b() const { return extend(b); }
  int64_t extend(uint64_t value) const {
    return bits == 64 ? static_cast<int64_t>(value) : static_cast<int32_t>(value);
  }
  unsigned shift() const { return b & (bits - 1); }
  uint64_t carry(uint64_t sum) {
    scc = sum >> 32 != 0;
    return sum;
  }
  uint64_t overflow(int64_t exact) {
    scc = exact != static_cast<int32_t>(exact);
    return exact;
  }
  uint64_t choose(bool first) {
    scc = first;
    return first ? a : b;
  }
};

using Function = uint64_t (*)(Inputs&);

enum Flag : uint8_t {
  kReadsScc = 1,
  kSetsScc = 2,      // through Inputs
  kNonzero = 4,      // SCC says whether the result is not zero
  kReadsResult = 8,  // the old result is operand a
};

struct ScalarRow {
  Function function;
  uint8_t flags = 0;
};

uint64_t extract(const Inputs& x, bool is_signed) {
  const auto width = std::min<unsigned>(x.b >> 16 & 0x7f, x.bits);
  if (width == 0) return 0;
  const uint64_t shifted = is_signed ? x.signed_a() >> x.shift() : x.a >> x.shift();
  const uint64_t top = shifted << (64 - width);
  return is_signed ? static_cast<int64_t>(top) >> (64 - width) : top >> (64 - width);
}

uint64_t leading_zeros(uint64_t value, unsigned bits) {
  value &= low_bits(bits);
  return value == 0 ? ~0ULL : std::countl_zero(value) - (64 - bits);
}

uint64_t first_set(uint64_t value) { return value == 0 ? ~0ULL : std::countr_zero(value); }

// Each group of `from` bits gives `to` bits, all set if any of the group is.
uint64_t spread(uint64_t value, unsigned from, unsigned to) {
  uint64_t result = 0;
  for (unsigned i = 0; i * from < 64 && i * to < 64; ++i)
    if (value >> (i * from) & low_bits(from)) result |= low_bits(to) << (i * to);
  return result;
}

void add_arithmetic(Table<ScalarRow>& t) {
  t.insert("add_u32 add_co_u32", {[](Inputs& x) { return x.carry(x.a + x.b); }, kSetsScc});
  t.insert("sub_u32 sub_co_u32", {[](Inputs& x) { return x.carry(x.a - x.b); }, kSetsScc});
  t.insert("addc_u32 add_co_ci_u32",
           {[](Inputs& x) { return x.carry(x.a + x.b + x.scc); }, kSetsScc | kReadsScc});
  t.insert("subb_u32 sub_co_ci_u32",
           {[](Inputs& x) { return x.carry(x.a - x.b - x.scc); }, kSetsScc | kReadsScc});
  const Function add = [](Inputs& x) { return x.overflow(x.signed_a() + x.signed_b()); };
  t.insert("add_i32 add_co_i32", {add, kSetsScc});
  t.insert("addk_i32 addk_co_i32", {add, kSetsScc | kReadsResult});
  t.insert("sub_i32 sub_co_i32",
           {[](Inputs& x) { return x.overflow(x.signed_a() - x.signed_b()); }, kSetsScc});
  t.insert("add_nc_u64", {[](Inputs& x) { return x.a + x.b; }});
  t.insert("sub_nc_u64", {[](Inputs& x) { return x.a - x.b; }});
  t.insert("mul_i32 mul_u64", {[](Inputs& x) { return x.a * x.b; }});
  t.insert("mulk_i32", {[](Inputs& x) { return x.a * x.b; }, kReadsResult});
  t.insert("mul_hi_u32", {[](Inputs& x) { return x.a * x.b >> 32; }});
  t.insert("mul_hi_i32", {[](Inputs& x) -> uint64_t { return x.signed_a() * x.signed_b() >> 32; }});
  t.insert("lshl1_add_u32", {[](Inputs& x) { return x.carry((x.a << 1) + x.b); }, kSetsScc});
  t.insert("lshl2_add_u32", {[](Inputs& x) { return x.carry((x.a << 2) + x.b); }, kSetsScc});
  t.insert("lshl3_add_u32", {[](Inputs& x) { return x.carry((x.a << 3) + x.b); }, kSetsScc});
  t.insert("lshl4_add_u32", {[](Inputs& x) { return x.carry((x.a << 4) + x.b); }, kSetsScc});
  t.insert("min_u32", {[](Inputs& x) { return x.choose(x.a < x.b); }, kSetsScc});
  t.insert("max_u32", {[](Inputs& x) { return x.choose(x.a >= x.b); }, kSetsScc});
  t.insert("min_i32", {[](Inputs& x) { return x.choose(x.signed_a() < x.signed_b()); }, kSetsScc});
  t.insert("max_i32", {[](Inputs& x) { return x.choose(x.signed_a() >= x.signed_b()); }, kSetsScc});
  t.insert("abs_i32", {[](Inputs& x) -> uint64_t { return std::abs(x.signed_a()); }, kNonzero});
  t.insert("absdiff_i32",
           {[](Inputs& x) -> uint64_t { return std::abs(x.extend(x.a - x.b)); }, kNonzero});
  t.insert("sext_i32_i8", {[](Inputs& x) -> uint64_t { return sign_extend(x.a, 8); }});
  t.insert("sext_i32_i16", {[](Inputs& x) -> uint64_t { return sign_extend(x.a, 16); }});
}

// Rows named without a type stand for both _b32 and _b64.
void add_bitwise(Table<ScalarRow>& t) {
  t.insert("mov movk_i32", {[](Inputs& x) { return x.a; }});
  t.insert("cmov cmovk_i32",
           {[](Inputs& x) { return x.scc ? x.b : x.a; }, kReadsScc | kReadsResult});
  t.insert("cselect", {[](Inputs& x) { return x.scc ? x.a : x.b; }, kReadsScc});
  t.insert("not", {[](Inputs& x) { return ~x.a; }, kNonzero});
  t.insert("and", {[](Inputs& x) { return x.a & x.b; }, kNonzero});
  t.insert("or", {[](Inputs& x) { return x.a | x.b; }, kNonzero});
  t.insert("xor", {[](Inputs& x) { return x.a ^ x.b; }, kNonzero});
  t.insert("nand", {[](Inputs& x) { return ~(x.a & x.b); }, kNonzero});
  t.insert("nor", {[](Inputs& x) { return ~(x.a | x.b); }, kNonzero});
  t.insert("xnor", {[](Inputs& x) { return ~(x.a ^ x.b); }, kNonzero});
  t.insert("andn1 and_not0", {[](Inputs& x) { return ~x.a & x.b; }, kNonzero});
  t.insert("andn2 and_not1", {[](Inputs& x) { return x.a & ~x.b; }, kNonzero});
  t.insert("orn1 or_not0", {[](Inputs& x) { return ~x.a | x.b; }, kNonzero});
  t.insert("orn2 or_not1", {[](Inputs& x) { return x.a | ~x.b; }, kNonzero});
  t.insert("lshl", {[](Inputs& x) { return x.a << x.shift(); }, kNonzero});
  t.insert("lshr", {[](Inputs& x) { return x.a >> x.shift(); }, kNonzero});
  t.insert("ashr_i32 ashr_i64",
           {[](Inputs& x) -> uint64_t { return x.signed_a() >> x.shift(); }, kNonzero});
  t.insert("bfm", {[](Inputs& x) { return low_bits(x.a & (x.bits - 1)) << x.shift(); }});
  t.insert("bfe_u32 bfe_u64", {[](Inputs& x) { return extract(x, false); }, kNonzero});
  t.insert("bfe_i32 bfe_i64", {[](Inputs& x) { return extract(x, true); }, kNonzero});
  t.insert("bitset0", {[](Inputs& x) { return x.a & ~(uint64_t{1} << x.shift()); }, kReadsResult});
  t.insert("bitset1", {[](Inputs& x) { return x.a | uint64_t{1} << x.shift(); }, kReadsResult});
  t.insert("brev", {[](Inputs& x) {
             return (uint64_t{reverse_bits(x.a)} << 32 | reverse_bits(x.a >> 32)) >> (64 - x.bits);
           }});
  t.insert("bcnt0_i32",
           {[](Inputs& x) -> uint64_t { return x.bits - std::popcount(x.a); }, kNonzero});
  t.insert("bcnt1_i32", {[](Inputs& x) -> uint64_t { return std::popcount(x.a); }, kNonzero});
  t.insert("ff0_i32", {[](Inputs& x) { return first_set(~x.a & low_bits(x.bits)); }});
  t.insert("ff1_i32 ctz_i32", {[](Inputs& x) { return first_set(x.a); }});
  t.insert("flbit_i32_b32 flbit_i32_b64 clz_i32_u32 clz_i32_u64",
           {[](Inputs& x) { return leading_zeros(x.a, x.bits); }});
  t.insert("flbit_i32 flbit_i32_i64 cls_i32 cls_i32_i64",
           {[](Inputs& x) { return leading_zeros(x.signed_a() < 0 ? ~x.a : x.a, x.bits); }});
  t.insert("wqm", {[](Inputs& x) { return spread(x.a, 4, 4); }, kNonzero});
  t.insert("quadmask", {[](Inputs& x) { return spread(x.a, 4, 1); }, kNonzero});
  t.insert("bitreplicate_b64", {[](Inputs& x) { return spread(x.a, 1, 2); }});
  t.insert("pack_ll_b32_b16", {[](Inputs& x) { return (x.a & 0xffff) | x.b << 16; }});
  t.insert("pack_lh_b32_b16", {[](Inputs& x) { return (x.a & 0xffff) | x.b >> 16 << 16; }});
  t.insert("pack_hl_b32_b16", {[](Inputs& x) { return x.a >> 16 | x.b << 16; }});
  t.insert("pack_hh_b32_b16", {[](Inputs& x) { return x.a >> 16 | x.b >> 16 << 16; }});
}

const ScalarRow* find_row(std::string name) {
  static const auto kTable = [] {
    Table<ScalarRow> table;
    add_arithmetic(table);
    add_bitwise(table);
    return table;
  }();
  if (const ScalarRow* row = kTable.find(name)) return row;
  return strip_suffix(name, "_b32") || strip_suffix(name, "_b64") ? kTable.find(name) : nullptr;
}

Type source_type(std::string_view name) {
  return name.ends_with("i64") ? Type::I64 : name.ends_with("64") ? Type::B64 : Type::B32;
}

void store(Wave& wave, uint16_t reg, uint64_t value, bool wide) {
  wave.s[reg] = static_cast<uint32_t>(value);
  if (wide) wave.s[reg + 1] = static_cast<uint32_t>(value >> 32);
}

// An instruction with "k" in its name has a 16-bit immediate as its last operand.
Source operand_or_immediate(Binder& b, size_t i, Type type, bool is_signed) {
  const std::string_view stem = std::string_view(b.name).substr(0, b.name.find('_', 2));
  if (!stem.ends_with('k') || stem == "s_pack" || stem == "s_quadmask" || i == 0)
    return b.scalar_source(i, type);
  const uint32_t bits = b.immediate();
  return {.constant = is_signed ? static_cast<uint32_t>(sign_extend(bits, 16)) : bits};
}

void bind_row(Binder& b, const ScalarRow& row) {
  const Type type = source_type(b.name);
  const uint16_t result = b.scalar_result(0);
  const bool wide = b.operand(0).count == 2 || (result == kDiscard && bits_of(type) == 64);
  std::array<Source, 2> in;
  const size_t first = row.flags & kReadsResult ? 0 : 1;
  for (size_t i = first; i < std::min(b.operand_count(), first + 2); ++i)
    in[i - first] = operand_or_immediate(b, i, type, true);
  if (row.flags & kReadsScc) b.reads(kScc);
  if (row.flags & (kSetsScc | kNonzero)) b.writes(kScc);
  b.op.run = [=, bits = bits_of(type)](Wave& wave) {
    Inputs x{in[0].scalar(wave), in[1].scalar(wave), wave.s[kScc] != 0, bits};
    const uint64_t value = row.function(x) & low_bits(wide ? 64 : 32);
    store(wave, result, value, wide);
    if (row.flags & kNonzero) wave.s[kScc] = value != 0;
    if (row.flags & kSetsScc) wave.s[kScc] = x.scc;
  };
}

// s_and_saveexec and its kin combine a source with EXEC, and give the old EXEC or the new.
void bind_exec_update(Binder& b, const ScalarRow& row, bool gives_old) {
  const Type type = source_type(b.name);
  const bool wide = type == Type::B64;
  const Source exec{Source::Kind::Scalar, static_cast<uint8_t>(wide ? 2 : 1), isa::kExec};
  b.reads(exec.reg, exec.count);
  b.writes(exec.reg, exec.count);
  b.writes(kScc);
  b.op.run = [=, result = b.scalar_result(0, exec.count),
              in = b.scalar_source(1, type)](Wave& wave) {
    Inputs x{in.scalar(wave), exec.scalar(wave), false, bits_of(type)};
    const uint64_t value = row.function(x) & low_bits(x.bits);
    store(wave, result, gives_old ? x.b : value, wide);
    store(wave, isa::kExec, value, wide);
    wave.s[kScc] = value != 0;
  };
}

// `relation` is "eq_u32", "lt_i32", ...
bool bind_compare(Binder& b, const std::string& relation) {
  // Bit n of a test's place here says whether it holds for less, equal and greater.
  static constexpr std::array<std::string_view, 7> kTests = {"",   "lt", "eq", "le",
                                                             "gt", "lg", "ge"};
  const auto truth = std::ranges::find(kTests, relation.substr(0, 2)) - kTests.begin();
  const bool is_signed = relation.ends_with("_i32");
  if (truth == std::ssize(kTests) || relation.size() != 6 || relation[3] == 'f') return false;
  const Type type = source_type(relation);
  b.writes(kScc);
  const Source left = b.scalar_source(0, type), right = operand_or_immediate(b, 1, type, is_signed);
  b.compares(left, right);
  b.op.run = [=](Wave& wave) {
    const uint64_t bias = is_signed ? 0x80000000 : 0;
    const uint64_t x = left.scalar(wave) ^ bias, y = right.scalar(wave) ^ bias;
    wave.s[kScc] = truth >> ((x >= y) + (x > y)) & 1;
  };
  return true;
}

void bind_bit_test(Binder& b, uint64_t wanted) {
  const Type type = source_type(b.name);
  b.writes(kScc);
  b.op.run = [=, value = b.scalar_source(0, type), bit = b.scalar_source(1)](Wave& wave) {
    wave.s[kScc] = (value.scalar(wave) >> (bit.scalar(wave) & (bits_of(type) - 1)) & 1) == wanted;
  };
}

}  // namespace

bool bind_scalar(Binder& b) {
  std::string name = b.name.substr(2);
  b.op.kind = InstructionClass::Scalar;
  b.op.pure = true;
  if (strip_prefix(name, "cmp_") || strip_prefix(name, "cmpk_")) return bind_compare(b, name);
  if (name.starts_with("bitcmp")) {
    bind_bit_test(b, name.starts_with("bitcmp1"));
    return true;
  }
  const bool saves = replace(name, "_saveexec", ""), writes = replace(name, "_wrexec", "");
  const ScalarRow* row = find_row(name);
  if (!row) return false;
  if (saves || writes) {
    bind_exec_update(b, *row, saves);
  } else {
    bind_row(b, *row);
  }
  return true;
}

}  // namespace rocke::emu
