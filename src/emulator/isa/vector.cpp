// Binds vector ALU instructions, in all their encodings, to rows of the table.
#include <algorithm>

#include "emulator/isa/vector_unit.h"

namespace rocke::emu {
namespace {

using Rest = VectorOutput::Rest;

const VectorTable& table() {
  static const VectorTable kTable = [] {
    VectorTable t;
    add_integer_rows(t);
    add_float_rows(t);
    add_conversion_rows(t);
    return t;
  }();
  return kTable;
}

// A row, and what the instruction's name adds to it.
struct Form {
  const VectorRow* row = nullptr;
  u32 parameter = 0;
  bool reversed = false;  // v_subrev swaps its first two sources
  bool sets_exec = false;
  bool legacy = false;
};

// "lt_f32" is the row "cmp_f32" with the outcomes for which it holds.
std::string comparison(const std::string& test, u32& outcomes) {
  static constexpr std::array<std::string_view, 16> kTests = {
      "f", "lt",  "eq",  "le",  "gt",  "lg",  "ge",  "o",
      "u", "nge", "nlg", "ngt", "nle", "neq", "nlt", "t"};
  const size_t split = std::min(test.find('_'), test.size());
  std::string relation = test.substr(0, split);
  if (relation == "ne") relation = "lg";
  if (relation == "tru") relation = "t";
  outcomes = static_cast<u32>(std::ranges::find(kTests, relation) - kTests.begin());
  return "cmp_" + (outcomes < kTests.size() ? test.substr(split + 1) : test);
}

// `name` has no "v_".
Form find_form(Binder& b, std::string name) {
  Form form;
  replace(name, "_nc_", "_");
  form.reversed = replace(name, "subrev", "sub") || replace(name, "subbrev", "subb");
  form.legacy = name.ends_with("16") && replace(name, "_legacy", "");
  form.sets_exec = strip_prefix(name, "cmpx_");
  if (form.sets_exec || strip_prefix(name, "cmp_")) {
    name = comparison(name, form.parameter);
  } else if (name.find("_iu") != std::string::npos) {
    form.parameter = static_cast<u32>(b.value("neg_lo", 0, 0) | b.value("neg_lo", 0, 1) << 1);
  } else {
    form.parameter = static_cast<u32>(b.value("bitop3"));
  }
  form.row = table().find(name);
  if (!form.row || is_float(form.row->result) || !b.instruction.has("clamp")) return form;
  // On a comparison, clamp only makes it raise exceptions.
  const VectorRow* saturating =
      form.row->result == Type::Bit ? form.row : table().find(name + "+clamp");
  if (saturating && b.has("clamp")) form.row = saturating;
  return form;
}

struct Field {
  u8 shift = 0, bits = 32;
};

Field sdwa_field(const isa::Modifier& select) {
  if (select.text.starts_with("BYTE_")) return {static_cast<u8>(8 * (select.text.back() & 3)), 8};
  if (select.text.starts_with("WORD_")) return {static_cast<u8>(16 * (select.text.back() & 1)), 16};
  return {};
}

// A byte is chosen by byte_sel, or by two bits of op_sel from `position` on.
Field byte_field(Binder& b, size_t position) {
  const i64 byte = b.value("op_sel", 0, position) + 2 * b.value("op_sel", 0, position + 1);
  return {static_cast<u8>(8 * (b.value("byte_sel", byte) & 3)), 8};
}

Field source_field(Binder& b, size_t operand, size_t position, Type type) {
  if (const auto* select = b.find(format("src{}_sel", position))) return sdwa_field(*select);
  if (type == Type::B8) return byte_field(b, 0);
  const bool named = b.is_high(operand);
  const bool selected = (named || bits_of(type) == 16) && b.value("op_sel", 0, position);
  return named || selected ? Field{16, 16} : Field{};
}

void set_field(VectorInput& in, Field field) {
  in.shift = field.shift;
  in.bits = field.bits;
}

u32 sign_bits(Type type) {
  if (type == Type::F16Pair || type == Type::Bf16Pair) return 0x80008000;
  return bits_of(type) == 16 ? 0x8000 : 0x80000000;
}

VectorInput bind_input(Binder& b, size_t operand, Type type, Role role = Role::Plain) {
  VectorInput in{type == Type::Bit ? b.scalar_source(operand, type) : b.source(operand, type, role),
                 type};
  // In v_dot2c, abs stands for another modifier.
  if (type == Type::Bit || b.name.starts_with("v_dot2c_f") || b.name.starts_with("v_dot2acc_"))
    return in;
  // Outside SDWA, this is how the text spells neg on an integer.
  in.sext = !is_float(type) && b.instruction.mnemonic.ends_with("_sdwa") && b.is_extended(operand);
  in.cleared = b.is_absolute(operand) ? sign_bits(type) : 0;
  in.flipped = b.is_negated(operand) ? sign_bits(type) : 0;
  return in;
}

// v_fma_mix reads a source as f16 where op_sel_hi says so, and then op_sel chooses the half.
VectorInput bind_mixed_input(Binder& b, size_t operand, size_t position) {
  VectorInput in = bind_input(b, operand, Type::F32);
  const auto shift = static_cast<u8>(16 * b.value("op_sel", 0, position));
  if (!b.value("op_sel_hi", 0, position)) return in;
  in.constant = b.peek(operand, Type::F16).constant;
  in.widens = true;
  set_field(in, {shift, 16});
  return in;
}

void bind_dot_modifiers(Binder& b, size_t position, VectorInput& in) {
  // The sum has no halves to choose from, and LLVM negates it with both modifiers.
  if (position == 2) b.value("op_sel_hi", 1, position);
  if (in.type == Type::B32) return;
  const bool pair = position < 2, low = b.value("neg_lo", 0, position);
  if (low) in.flipped ^= pair ? 0x8000 : 0x80000000;
  if ((pair || low) && b.value("neg_hi", 0, position) && pair) in.flipped ^= 0x80000000;
}

// The last element of op_sel is the result's.
bool writes_high_half(Binder& b) {
  if (b.name.starts_with("v_fma_mix")) return b.name == "v_fma_mixhi_f16";
  const isa::Modifier* op_sel = b.instruction.find("op_sel");
  const bool selected = op_sel && b.value("op_sel", 0, op_sel->values.size() - 1);
  const bool named = b.is_high(0);
  return b.operand(0).half == isa::RegisterHalf::Whole ? selected : named;
}

void bind_output(Binder& b, const Form& form, VectorOutput& out) {
  const VectorRow& row = *form.row;
  const unsigned bits = bits_of(row.result);
  out.reg = b.vector_result(0, bits == 64 ? 2 : 1);
  Field field;
  if (const auto* select = b.find("dst_sel")) {
    field = sdwa_field(*select);
    const isa::Modifier* unused = b.find("dst_unused");
    const std::string rest = unused ? unused->text : "";
    out.rest = rest == "UNUSED_PRESERVE" ? Rest::Kept
               : rest == "UNUSED_SEXT"   ? Rest::Sign
                                         : Rest::Zero;
    b.op.shifted_result = field.bits < 32;
  } else if (bits == 8) {
    field = byte_field(b, 2);
    out.rest = Rest::Kept;
  } else if (bits == 16) {
    const bool mixed = b.name.starts_with("v_fma_mix");
    const bool high = writes_high_half(b);
    // CDNA's 16-bit instructions of one and two sources clear the register's other half.
    const bool keeps = b.arch.has(Trait::KeepsOtherHalf) || (row.flags & kKeepsOtherHalf) ||
                       b.name == "v_add_i16" || b.name == "v_sub_i16" ||
                       (row.sources[2] != Type::None && !form.legacy);
    if (keeps || high) field = {static_cast<u8>(high ? 16 : 0), 16};
    out.rest = Rest::Kept;
    b.op.shifted_result = high && !mixed;
  }
  out.shift = field.shift;
  out.bits = field.bits;
  if (field.bits < 32 && out.rest == Rest::Kept) b.op.merges = true;
}

void describe(Binder& b, const Form& form, VectorOperation& operation) {
  operation.row = form.row;
  if (is_float(form.row->result)) {
    operation.out.clamp = b.has("clamp");
    // What omod does depends on how MODE flushes the result.
    if ((form.row->flags & kIgnoresMode) == 0)
      operation.out.multiplier =
          static_cast<double>(b.value("mul", 1)) / static_cast<double>(b.value("div", 1));
    operation.out.modeless = b.arch.has(Trait::NoIeeeMode);
  }
  b.op.kind = form.row->flags & kTranscendental ? InstructionClass::Transcendental
                                                : InstructionClass::Vector;
  b.op.pure = true;
  b.op.dot = form.row->flags & kDot;
  b.op.div_fmas = b.name.starts_with("v_div_fmas");
}

VectorInput mode_input(const Binder& b) {
  return {{.constant = b.arch.has(Trait::FnuzFp8) ? kModeFnuz : 0}, Type::Mode};
}

// The row's sources, from operand `next` on.
void bind_inputs(Binder& b, const Form& form, size_t next, VectorOperation& operation) {
  const VectorRow& row = *form.row;
  for (size_t i = 0; i < kMostSources && row.sources[i] != Type::None; ++i) {
    const Type type = row.sources[i];
    VectorInput& in = operation.in[i];
    const Role role = (row.flags & kDot) && i == 2 ? Role::Accumulator : Role::Plain;
    if (type == Type::Parameter) {
      in = {{.constant = form.parameter}, type};
    } else if (type == Type::Mode) {
      in = mode_input(b);
    } else if (type == Type::Bit && next >= b.operand_count()) {
      in = {{Source::Kind::Scalar, static_cast<u8>(b.mask_registers()), isa::kVcc}, type};
      b.reads(in.reg, in.count);
    } else if ((row.flags & kAccumulates) && i == 2) {
      in = bind_input(b, 0, type, role);
      set_field(in, {operation.out.shift, operation.out.bits});
      if (operation.out.shift != 0) b.value("op_sel", 0, i);  // it repeats the result's
    } else if (b.name.starts_with("v_fma_mix")) {
      in = bind_mixed_input(b, next++, i);
    } else {
      in = bind_input(b, next, type, role);
      set_field(in, source_field(b, next++, i, type));
      if (row.flags & kDot) bind_dot_modifiers(b, i, in);
    }
  }
  if (row.result == Type::Bit) b.compares(operation.in[0], operation.in[1]);
}

std::optional<VectorOperation> bind_operation(Binder& b, const std::string& name) {
  const Form form = find_form(b, name);
  if (!form.row) return std::nullopt;
  VectorOperation operation;
  describe(b, form, operation);
  size_t next = 0;
  if (form.row->result != Type::Bit) {
    bind_output(b, form, operation.out);
    ++next;
  }
  if (form.row->carries ||
      (form.row->result == Type::Bit && !(form.sets_exec && b.arch.has(Trait::CmpxWritesNoMask))))
    operation.mask_result = b.scalar_result(next++, b.mask_registers());
  operation.sets_exec = form.sets_exec;
  if (form.sets_exec) b.writes(isa::kExec, b.mask_registers());
  bind_inputs(b, form, next, operation);

  operation.dpp = parse_dpp(b);
  if (operation.dpp) {
    b.op.dpp = b.op.merges = true;
    b.op.reach = Reach::AnyLane;
  }
  if (form.reversed) {
    std::swap(operation.in[0], operation.in[1]);
    operation.shuffled_source = 1;
  }
  return operation;
}

// Half `high` of a packed instruction: op_sel and neg_lo serve the low result, op_sel_hi and neg_hi
// the high.
VectorOperation bind_packed_half(Binder& b, const Form& form, bool high) {
  const VectorRow& row = *form.row;
  const bool words = bits_of(row.result) == 32, moves = b.name == "v_pk_mov_b32";
  VectorOperation operation;
  describe(b, form, operation);
  operation.out.reg = b.vector_result(0, words ? 2 : 1) + (words && high);
  if (!words) {
    operation.out.shift = high ? 16 : 0;
    operation.out.bits = 16;
    operation.out.rest = Rest::Kept;
  }
  for (size_t i = 0; i < kMostSources && row.sources[i] != Type::None; ++i) {
    const bool tied = (row.flags & kAccumulates) && i == 2;
    const size_t position = moves ? high : i;
    VectorInput& in = operation.in[i];
    if (row.sources[i] == Type::Mode) {
      in = mode_input(b);
      continue;
    }
    in = bind_input(b, tied ? 0 : position + 1, row.sources[i]);
    if (moves) b.has("op_sel_hi");  // it has no meaning here, and LLVM copies op_sel to it
    const bool upper =
        high && !moves ? b.value("op_sel_hi", 1, position) : b.value("op_sel", 0, position);
    if (is_float(in.type) && b.value(high ? "neg_hi" : "neg_lo", 0, position))
      in.flipped ^= sign_bits(in.type);
    if (!words) {
      // v_pk_fmac_f16 has no op_sel.
      const bool repeated = (row.flags & kAccumulates) && b.arch.has(Trait::RepeatsConstants) &&
                            in.kind == Source::Kind::Constant && !b.operand(position + 1).literal;
      set_field(in, {static_cast<u8>(upper && !repeated ? 16 : 0), 16});
      continue;
    }
    if (upper && in.kind != Source::Kind::Constant && in.count < 2) wrong_operands();
    // The upper word of a constant is that of its 64-bit integer value.
    const isa::Operand& given = b.operand(position + 1);
    if (upper) in.constant = given.integer < 0 ? ~0U : 0;
    in.reg += upper;
    in.count = 1;
  }
  return operation;
}

// Both halves read before either writes.
void run_both(Op& op, const VectorOperation& first, const VectorOperation& second) {
  op.run = [first, second](Wave& wave) {
    VectorResult one, other;
    first.compute(wave, one);
    second.compute(wave, other);
    first.commit(wave, one);
    second.commit(wave, other);
  };
}

bool bind_packed(Binder& b, const std::string& name) {
  const Form form = find_form(b, name);
  if (!form.row) return false;
  const VectorOperation low = bind_packed_half(b, form, false);
  const size_t reads = b.op.reads.size();
  run_both(b.op, low, bind_packed_half(b, form, true));
  // The second half names the same registers, except in v_pk_mov_b32.
  if (name != "mov_b32") b.op.reads.resize(reads);
  b.op.writes.resize(1);
  return true;
}

bool bind_dual(Binder& b, const std::string& name) {
  if (b.instruction.paired.empty()) return false;
  Binder other(b.program, b.op, b.instruction.paired.front());
  std::string other_name = other.name;
  strip_prefix(other_name, "v_dual_");
  const auto first = bind_operation(b, name), second = bind_operation(other, other_name);
  if (!first || !second) return false;
  other.require_all_taken();
  run_both(b.op, *first, *second);
  return true;
}

// A vector row on scalar operands, with its result in a scalar register or, for a comparison, SCC.
bool bind_uniform(Binder& b, const std::string& name) {
  const Form form = find_form(b, name);
  if (!form.row || bits_of(form.row->result) == 64) return false;
  VectorOperation operation;
  describe(b, form, operation);
  const bool compares = form.row->result == Type::Bit;
  if (compares) b.writes(kScc);
  const u16 result = compares ? kScc : b.scalar_result(0);
  bind_inputs(b, form, compares ? 0 : 1, operation);
  b.op.run = [=](Wave& wave) {
    VectorResult lanes;
    operation.compute(wave, lanes);
    wave.s[result] = lanes.words[compares ? 2 * kRow : 0];
  };
  return true;
}

}  // namespace

bool bind_scalar_float(Binder& b) {
  const bool has_float = b.name.find("_f32") != std::string::npos || b.name.ends_with("_f16");
  if (!has_float || !bind_uniform(b, b.name.substr(2))) return false;
  b.op.kind = InstructionClass::Scalar;
  return true;
}

bool bind_vector(Binder& b) {
  std::string name = b.name.substr(2);
  if (name == "nop") {
    b.ignore_operands();
    b.op.kind = InstructionClass::Vector;
    b.op.run = [](Wave&) {};
    return true;
  }
  if (strip_prefix(name, "dual_")) return bind_dual(b, name);
  if (strip_prefix(name, "pk_")) return bind_packed(b, name);
  if (strip_prefix(name, "s_")) return bind_uniform(b, name);
  const auto operation = bind_operation(b, name);
  if (!operation) return false;
  b.op.run = [operation = *operation](Wave& wave) {
    VectorResult result;
    operation.compute(wave, result);
    operation.commit(wave, result);
  };
  return true;
}

}  // namespace rocke::emu
