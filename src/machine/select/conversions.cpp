#include "machine/select/selector.h"

namespace rocke::machine {
using enum ir::Opcode;

// From f32, or from f64 to f64.
void Selector::round_to_result(const Op& op, const Operands& reals) {
  const DType type = type_of(op.results[0]).element;
  Pieces& out = result(op);
  for (size_t i = 0; i < reals.size(); ++i) {
    const Operand x = reals[i];
    if (bits(type) >= 32) {
      for (int part = 0; part < bits(type) / 32; ++part)
        out.push_back({x.is_register() ? x.part(part) : x});
    } else if (e_.has(Feature::PackedConversions)) {
      const Operand both =
          e_.vector(type == DType::F16 ? "v_cvt_pk_f16_f32" : "v_cvt_pk_bf16_f32",
                    {reals[i & ~size_t{1}], reals[std::min(i | 1, reals.size() - 1)]});
      out.push_back({both, static_cast<int>(i % 2) * 16});
    } else if (type == DType::F16 && i + 1 < reals.size()) {
      // Times one, plus minus zero, rounds the second into the other half of the word.
      const Operand both = e_.fresh(File::Vgpr), second = e_.in_vgpr(reals[++i]);
      e_.together({{e_.legal("v_cvt_f16_f32", {both, x}),
                    e_.kernel.make("v_fma_mixhi_f16", {both, second, e_.in_sgpr(number(kOne)),
                                                       Operand::word("neg(0)")})}});
      out.insert(out.end(), {{both}, {both, 16}});
    } else if (type == DType::F16) {
      out.push_back({e_.vector("v_cvt_f16_f32", {x})});
    } else {
      // Adding just under half a unit, and the last bit that is kept, rounds to nearest even.
      const Operand rounded =
          e_.vector("v_add3_u32", {i_.field(x, 16, 1, false), x, number(0x7fff)});
      const Operand quiet = i_.apply(Or, x, 0x400000);
      out.push_back({i_.select(e_.compare("v_cmp_u_f32", x, x), quiet, rounded), 16});
    }
  }
}

// An f64 as an f32. Rounded to odd, it can be rounded once more without harm.
Operand Selector::narrowed(Operand x, bool to_odd) {
  const Operand nearest = e_.vector("v_cvt_f32_f64", {x});
  if (!to_odd) return nearest;
  Operand back = e_.vector("v_cvt_f64_f32", {nearest}, 2);
  const Operand inexact = e_.compare("v_cmp_lg_f64", back, x);
  back.flags = x.flags = Operand::kAbs;
  const Operand excess = i_.select(e_.compare("v_cmp_gt_f64", back, x), number(1), number(0));
  return i_.select(inexact, i_.apply(Or, i_.apply(Sub, nearest, excess), 1), nearest);
}

Operand Selector::from_integer(const Op& op, size_t element) {
  const ValueId source = op.operands[0];
  const bool is_signed = op.code == Sitofp, to_f64 = type_of(op.results[0]).element == DType::F64;
  const auto convert = [&](Operand word, bool sign) {
    return e_.vector(format("v_cvt_{}_{}32", to_f64 ? "f64" : "f32", sign ? 'i' : 'u'), {word},
                     1 + to_f64);
  };
  if (type_of(source).element != DType::I64)
    return convert(extended(source, element, is_signed), is_signed);
  Pair x = pair(source, element);
  if (to_f64)
    return e_.vector("v_add_f64",
                     {e_.vector("v_ldexp_f64", {convert(x.high, is_signed), number(32)}, 2),
                      convert(x.low, false)},
                     2);
  // The magnitude's top 32 bits, with a last bit that stands for all below them, round as it does.
  const Operand sign = i_.widen(x.high, is_signed).high;
  x = i_.apply(Sub, i_.apply(Xor, x, Pair{sign, sign}), Pair{sign, sign});
  const Operand shift = i_.count_zeros(x.high, true);
  x = i_.apply(Shl, x, Pair{shift, number(0)});
  const Operand top = convert(i_.apply(Or, x.high, i_.apply(Umin, x.low, 1)), false);
  const Operand magnitude = e_.vector("v_ldexp_f32", {top, i_.apply(Sub, number(32), shift)});
  return i_.apply(Or, magnitude, i_.apply(Shl, sign, 31));
}

Pair Selector::to_integer(const Op& op, size_t element) {
  const char sign = op.code == Fptosi ? 'i' : 'u';
  Operand x = real(op.operands[0], element);
  if (type_of(op.results[0]).element != DType::I64)
    return {e_.vector(format("v_cvt_{}32_{}", sign, x.count == 2 ? "f64" : "f32"), {x})};
  if (x.count != 2) x = e_.vector("v_cvt_f64_f32", {x}, 2);
  const Operand whole = e_.vector("v_trunc_f64", {x}, 2);
  const Operand high =
      e_.vector("v_floor_f64", {e_.vector("v_ldexp_f64", {whole, number(-32)}, 2)}, 2);
  Operand taken = e_.vector("v_ldexp_f64", {high, number(32)}, 2);
  taken.flags = Operand::kNeg;
  return {e_.vector("v_cvt_u32_f64", {e_.vector("v_add_f64", {whole, taken}, 2)}),
          e_.vector(format("v_cvt_{}32_f64", sign), {high})};
}

bool Selector::select_conversion(const Op& op) {
  if (op.code == PermuteBytes) {
    const auto& at = op.operands;
    result(op) = {{e_.vector("v_perm_b32", {low(at[1]), low(at[0]), low(at[2])})}};
    return true;
  }
  if (op.code == Fp4ToHalf) {
    const ir::Type to = type_of(op.results[0]);
    const int64_t byte = op.attributes[0];
    result(op) = unpack(e_.vector(format("v_cvt_scalef32_pk_{}_fp4", name(to.element)),
                                  {e_.in_vgpr(low(op.operands[0])), low(op.operands[1])}, 1,
                                  byte ? format("op_sel:[{},{},0]", byte & 1, byte >> 1) : ""),
                        to);
    return true;
  }
  if (op.code == ir::opcode("e4m3_half_to_f32")) {
    const Operand word = e_.in_vgpr(low(op.operands[0]));
    const Operand half = op.attributes[0] ? e_.vector("v_lshrrev_b32", {number(16), word}) : word;
    result(op) = unpack(e_.vector("v_cvt_pk_f32_fp8", {half}, 2), type_of(op.results[0]));
    return true;
  }
  if (op.operands.size() != 1 || op.results.empty()) return false;
  const ValueId source = op.operands[0];
  const ir::Type from = type_of(source), to = type_of(op.results[0]);
  Operands reals;
  switch (op.code) {
    case Fpext:
    case Fptrunc:

      for (size_t i = 0; i < from.count; ++i) {
        const Operand x = real(source, i, false);
        reals.push_back(from.element == DType::F64 ? narrowed(x, to.element != DType::F32)
                        : to.element == DType::F64 ? e_.vector("v_cvt_f64_f32", {x}, 2)
                                                   : x);
      }
      break;
    case Sitofp:
    case Uitofp:
      for (size_t i = 0; i < from.count; ++i) reals.push_back(from_integer(op, i));
      break;
    case Fptosi:
    case Fptoui:
      for (size_t i = 0; i < from.count; ++i) append_integer(op, to_integer(op, i));
      return true;
    case Fp8ToF32:
      result(op) = unpack(e_.vector(format("v_cvt_pk_f32_{}", eight_bit_name(from.element)),
                                    {e_.in_vgpr(words(source)[0])}, 2),
                          to);
      return true;
    case F32ToFp8: {
      // It writes half of its destination.
      const Operand both = e_.fresh(File::Vgpr);
      const Instruction convert = e_.legal(format("v_cvt_pk_{}_f32", eight_bit_name(to.element)),
                                           {both, low(source, 0), low(source, 1)});
      e_.mark(Instruction::Kind::Undefined, {both});
      e_.push(convert);
      result(op) = unpack(both, to);
      return true;
    }
    default: return false;
  }
  round_to_result(op, reals);
  return true;
}

}  // namespace rocke::machine
