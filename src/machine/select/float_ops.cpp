// f16 and bf16 are computed in f32 and rounded back. For one sum, product, quotient or root that
// is the correctly rounded result, since f32 has over twice their digits.
#include "machine/select/selector.h"

namespace rocke::machine {
namespace {

using enum ir::Opcode;

bool is_maximum(ir::Opcode code) {
  return code == Fmax || ir::info(code).name == "fmax_of_numbers";
}

std::string_view stem_of(ir::Opcode code) {
  if (is_maximum(code)) return "v_max";
  switch (code) {
    case Fadd:
    case Fsub: return "v_add";
    case Fmul: return "v_mul";
    case Fmin: return "v_min";
    case Fma: return "v_fma";
    case Floor: return "v_floor";
    case Ceil: return "v_ceil";
    case Rint: return "v_rndne";
    case Exp2: return "v_exp";
    case Log2: return "v_log";
    case Rcp: return "v_rcp";
    case Rsqrt: return "v_rsq";
    case SinTurns: return "v_sin";
    case CosTurns: return "v_cos";
    case Fdiv: return "v_div";
    case Sqrt: return "v_sqrt";
    case FcmpEq: return "v_cmp_eq";
    case FcmpNe: return "v_cmp_neq";
    case FcmpLt: return "v_cmp_lt";
    case FcmpLe: return "v_cmp_le";
    case FcmpGt: return "v_cmp_gt";
    case FcmpGe: return "v_cmp_ge";
    default: return {};
  }
}

Operand negated(Operand x) {
  if (x.is_integer()) return number(x.value ^ INT32_MIN);
  x.flags ^= Operand::kNeg;
  return x;
}

}  // namespace

Operand Selector::real(ValueId value, size_t element, bool modifiers) {
  if (const Op* negation = made_by(value, Fneg); negation != nullptr && modifiers)
    return negated(
        real(negation->operands[0], element, made_by(negation->operands[0], Fneg) == nullptr));
  if (const Op* magnitude = made_by(value, Fabs); magnitude != nullptr && modifiers) {
    Operand x = real(magnitude->operands[0], element, false);
    if (x.is_integer()) return number(x.value & INT32_MAX);
    x.flags = Operand::kAbs;
    return x;
  }
  const Piece& piece = pieces(value)[element];
  switch (type_of(value).element) {
    case DType::F64: return i_.joined(pair(value, element));
    case DType::F16:
      return e_.vector("v_cvt_f32_f16", {piece.word.is_integer() ? e_.in_sgpr(low(value, element))
                                                                 : low(value, element)});
    case DType::BF16:
      return piece.shift == 16 ? i_.apply(And, piece.word, 0xffff0000)
                               : i_.apply(Shl, low(value, element), 16);
    default: return piece.word;
  }
}

// The hardware's helpers scale both operands into a safe range, and undo that around Newton's
// method.
Operand Selector::quotient(Operand a, Operand b, bool wide) {
  const int count = wide ? 2 : 1;
  const auto named = [&](std::string_view stem) {
    return std::string(stem) + (wide ? "_f64" : "_f32");
  };
  const auto fma = [&](Operand x, Operand y, Operand z) {
    return e_.vector(named("v_fma"), {x, y, z}, count);
  };
  a = e_.in_vgpr(a);
  b = e_.in_vgpr(b);
  const Operand top = e_.fresh(File::Vgpr, count), bottom = e_.fresh(File::Vgpr, count),
                scaled = e_.fresh_mask();
  e_.op(named("v_div_scale"), {bottom, e_.fresh_mask(), b, b, a});
  e_.op(named("v_div_scale"), {top, scaled, a, b, a});
  const Operand one = wide ? Operand::word("1.0") : number(kOne);
  Operand inverse = e_.vector(named("v_rcp"), {bottom}, count);
  for (int round = 0; round < count; ++round)
    inverse = fma(fma(negated(bottom), inverse, one), inverse, inverse);
  Operand estimate = e_.vector(named("v_mul"), {top, inverse}, count);
  if (!wide) estimate = fma(fma(negated(bottom), estimate, top), inverse, estimate);
  const Operand error = fma(negated(bottom), estimate, top), unscaled = e_.fresh(File::Vgpr, count);
  e_.mark(Instruction::Kind::Copy, {e_.kernel.vcc(), scaled});
  e_.op(named("v_div_fmas"), {unscaled, error, inverse, estimate});
  return e_.vector(named("v_div_fixup"), {unscaled, b, a}, count);
}

// The hardware's root is within one unit. The signs of two exact residuals pick among it and its
// neighbours. Zero, infinity and NaN give residuals that pick neither.
Operand Selector::square_root(Operand x) {
  const Operand tiny = e_.compare("v_cmp_lt_f32", x, number(0x0f800000));  // 2^-96
  x = e_.vector("v_ldexp_f32", {x, i_.select(tiny, number(32), number(0))});
  const Operand root = e_.vector("v_sqrt_f32", {x});
  Operand best = root;
  for (const int step : {-1, 1}) {
    const Operand neighbour = i_.apply(Add, root, step);
    const Operand residual = e_.vector("v_fma_f32", {negated(neighbour), root, x});
    best = i_.select(e_.compare(step < 0 ? "v_cmp_le_f32" : "v_cmp_gt_f32", residual, number(0)),
                     neighbour, best);
  }
  return e_.vector("v_ldexp_f32", {best, i_.select(tiny, number(-16), number(0))});
}

// Goldschmidt's iteration refines the root and half its reciprocal together. Two exact residuals
// then settle the last bit.
Operand Selector::wide_square_root(Operand x) {
  const auto fma = [&](Operand a, Operand b, Operand c) {
    return e_.vector("v_fma_f64", {a, b, c}, 2);
  };
  const Operand tiny = i_.compare(Relation::Lt, x.part(1), number(0x10000000));  // 2^-767
  x = e_.vector("v_ldexp_f64", {x, i_.select(tiny, number(256), number(0))}, 2);
  const Operand one_half = Operand::word("0.5"), estimate = e_.vector("v_rsq_f64", {x}, 2);
  Operand root = e_.vector("v_mul_f64", {x, estimate}, 2);
  Operand half = e_.vector("v_mul_f64", {one_half, estimate}, 2);
  const Operand error = fma(negated(half), root, one_half);
  root = fma(root, error, root);
  half = fma(half, error, half);
  for (int round = 0; round < 2; ++round) root = fma(fma(negated(root), root, x), half, root);
  root = e_.vector("v_ldexp_f64", {root, i_.select(tiny, number(-128), number(0))}, 2);
  const Operand is_own_root = e_.compare("v_cmp_class_f64", x, number(0x260));  // zeros, infinity
  return i_.joined(
      i_.select(is_own_root, Pair{x.part(0), x.part(1)}, Pair{root.part(0), root.part(1)}));
}

Operand Selector::compute(const Op& op, size_t element) {
  const bool wide = type_of(op.operands[0]).element == DType::F64;
  const std::string name = std::string(stem_of(op.code)) + (wide ? "_f64" : "_f32");
  if (is_maximum(op.code) || op.code == Fmin) {
    for (size_t side = 0; side < 2 && type_of(op.results[0]).element == DType::F32; ++side) {
      const Op* inner = made_only_for(op, op.operands[side], op.code);
      // An inner one that has absorbed another is kept.
      if (inner == nullptr || !fusable_.contains(inner)) continue;
      return e_.vector(op.code == Fmin ? "v_min3_f32" : "v_max3_f32",
                       {real(inner->operands[0], element), real(inner->operands[1], element),
                        real(op.operands[1 - side], element)});
    }
    fusable_.insert(&op);
  }
  // A mixed FMA widens half of a register as it reads it. It cannot be paired, so a value
  // with other uses is widened once.
  if (const Op* widening = made_only_for(op, op.operands[0], Fpext);
      op.code == Fma && !wide && widening != nullptr &&
      type_of(widening->operands[0]).element == DType::F16) {
    const Piece half = pieces(widening->operands[0])[element];
    const auto in_register = [&](size_t operand) {
      const Operand x = real(op.operands[operand], element);
      return x.is_integer() ? e_.in_sgpr(x) : x;
    };
    if (half.word.in(File::Vgpr) && half.shift % 16 == 0)
      return e_.vector("v_fma_mix_f32", {half.word, in_register(1), in_register(2)}, 1,
                       half.shift == 0 ? "op_sel_hi:[1,0,0]" : "op_sel:[1,0,0] op_sel_hi:[1,0,0]");
  }
  Operands x;
  for (const ValueId operand : op.operands)
    x.push_back(real(operand, element, op.code != Fdiv && op.code != Sqrt));
  if (op.code == Fdiv) return quotient(x[0], x[1], wide);
  if (op.code == Sqrt) return wide ? wide_square_root(x[0]) : square_root(x[0]);
  if (name.starts_with("v_cmp")) return e_.compare(name, x[0], x[1]);
  if (op.code == Fsub && !wide && !x[1].is_integer()) return e_.vector("v_sub_f32", {x[0], x[1]});
  if (op.code == Fsub) x[1] = negated(x[1]);
  const int count = wide ? 2 : 1;
  if (x.size() == 1) return e_.vector(name, {x[0]}, count);
  if (is_scalar(x[1])) std::swap(x[0], x[1]);
  return x.size() == 2 ? e_.vector(name, {x[0], x[1]}, count)
                       : e_.vector(name, {x[0], x[1], x[2]}, count);
}

void Selector::select_sign(const Op& op) {
  const ir::Type type = type_of(op.results[0]);
  const int width = bits(type.element);
  const Op* product = made_only_for(op, op.operands[0], Fmul);
  if (op.code == Fneg && product != nullptr && type == DType::F32) {
    const Operand a = negated(real(product->operands[0], 0));
    result(op) = {{e_.vector("v_mul_f32", {a, real(product->operands[1], 0)})}};
    return;
  }
  Operands all = words(op.operands[0]);
  const Operands donors = words(op.operands.back());
  const int64_t signs = width == 16 ? 0x80008000 : 0x80000000;
  for (size_t i = width / 64; i < all.size(); i += 1 + width / 64) {
    if (op.code == Copysign)
      all[i] = e_.vector("v_bfi_b32", {number(~signs), all[i], donors[i]});
    else if (op.code == Fneg)
      all[i] = i_.apply(Xor, all[i], signs);
    else
      all[i] = i_.apply(And, all[i], ~signs);
  }
  result(op) = unpack(all, type);
}

bool Selector::select_float(const Op& op) {
  if (op.code == Fneg || op.code == Fabs || op.code == Copysign) {
    select_sign(op);
    return true;
  }
  if (stem_of(op.code).empty()) return false;
  const ir::Type type = type_of(op.operands[0]);

  Operands results;
  // Through f32, this would round twice.
  const bool native = op.code == Fma && type.element == DType::F16;
  for (size_t i = 0; i < type.count; ++i) {
    const auto half = [&](size_t operand) { return e_.in_vgpr(low(op.operands[operand], i)); };
    results.push_back(native ? e_.vector("v_fma_f16", {half(0), half(1), half(2)})
                             : compute(op, i));
  }
  if (native || type_of(op.results[0]).element == DType::I1)
    for (const Operand& word : results) result(op).push_back({word});
  else
    round_to_result(op, results);
  return true;
}

}  // namespace rocke::machine
