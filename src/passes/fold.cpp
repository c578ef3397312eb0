#include "passes/fold.h"

#include <algorithm>

#include "support/numbers.h"

namespace rocke {

std::optional<int64_t> fold_integers(ir::Opcode code, int64_t a, int64_t b, int width) {
  using enum ir::Opcode;
  const uint64_t ua = low_bits(a, width);
  const uint64_t ub = low_bits(b, width);
  const bool shift = code == Shl || code == Lshr || code == Ashr;
  if (shift && ub >= static_cast<uint64_t>(width)) return std::nullopt;
  if (ir::info(code).effect == ir::Effect::Partial && (b == 0 || b == -1)) return std::nullopt;
  switch (code) {
    case Add: return ua + ub;
    case Sub: return ua - ub;
    case Mul: return ua * ub;
    case Div: return a / b;
    case Mod: return a % b;
    case Udiv: return ua / ub;
    case Umod: return ua % ub;
    case And: return a & b;
    case Or: return a | b;
    case Xor: return a ^ b;
    case Shl: return ua << ub;
    case Lshr: return ua >> ub;
    case Ashr: return a >> ub;
    case Smin: return std::min(a, b);
    case Smax: return std::max(a, b);
    case Umin: return std::min(ua, ub);
    case Umax: return std::max(ua, ub);
    case CmpEq: return a == b;
    case CmpNe: return a != b;
    case CmpLt: return a < b;
    case CmpLe: return a <= b;
    case CmpGt: return a > b;
    case CmpGe: return a >= b;
    case CmpUlt: return ua < ub;
    case CmpUle: return ua <= ub;
    case Trunc:
    case Sext: return a;
    case Zext: return ua;
    default: return std::nullopt;
  }
}

}  // namespace rocke
