// Integers of under 32 bits are computed in words, and extended only where their top bits matter.
#include <algorithm>
#include <optional>

#include "machine/select/selector.h"

namespace rocke::machine {
namespace {

using enum ir::Opcode;

std::optional<Relation> relation_of(ir::Opcode code) {
  // In the order of Relation.
  constexpr std::array kCodes = {CmpEq, CmpNe, CmpLt, CmpLe, CmpGt, CmpGe, CmpUlt, CmpUle};
  const auto* found = std::ranges::find(kCodes, code);
  if (found == kCodes.end()) return std::nullopt;
  return static_cast<Relation>(found - kCodes.begin());
}

bool is_wide(ir::Type type) { return piece_count(type) > type.count; }

}  // namespace

Operand Selector::extended(ValueId value, size_t element, bool is_signed) {
  const Piece& piece = pieces(value)[element];
  const int bits = piece_bits(type_of(value));
  if (bits == 1) return i_.select(piece.word, number(is_signed ? -1 : 1), number(0));
  return i_.field(piece.word, piece.shift, bits, is_signed);
}

Pair Selector::widened(ValueId value, size_t element, bool is_signed) {
  return is_wide(type_of(value)) ? pair(value, element)
                                 : i_.widen(extended(value, element, is_signed), is_signed);
}

// Adds one element to the op's result, cut to its width.
void Selector::append_integer(const Op& op, Pair value) {
  const ir::Type type = type_of(op.results[0]);
  if (piece_bits(type) == 1)
    value.low = i_.compare(Relation::Ne, i_.apply(And, value.low, 1), number(0));
  result(op).push_back({value.low});
  if (is_wide(type)) result(op).push_back({value.high});
}

void Selector::select_binary(const Op& op, ir::Opcode binary) {
  const ir::Type type = type_of(op.results[0]);
  const ValueId a = op.operands[0], b = op.operands[1];
  const bool bitwise = binary == And || binary == Or || binary == Xor;
  const bool is_signed = binary == Ashr || binary == Smin || binary == Smax;
  if (bitwise && piece_bits(type) > 1) {
    Operands left = words(a);
    const Operands right = words(b);
    for (size_t i = 0; i < left.size(); ++i) left[i] = i_.apply(binary, left[i], right[i]);
    result(op) = unpack(left, type);
    return;
  }
  // A small constant is in the low half of a packed source, so both halves read that.
  if (binary == Ashr && type == ir::Type::vector(DType::I16, 2) && made_by(b, Const) != nullptr) {
    const Operand both = e_.in_vgpr(words(a)[0]), by = number(low(b, 0).value & 15);
    result(op) = unpack(e_.vector("v_pk_ashrrev_i16", {by, both}, 1, "op_sel_hi:[0,1]"), type);
    return;
  }
  for (size_t i = 0; i < type.count; ++i) {
    if (bitwise) {
      result(op).push_back({i_.combine(binary, pieces(a)[i].word, pieces(b)[i].word)});
    } else if (is_wide(type)) {
      const Pair left = pair(a, i);
      append_integer(op, i_.apply(binary, left, widened(b, i, true)));
    } else {
      const bool exact =
          binary == Lshr || binary == Ashr || is_min_or_max(binary) || piece_bits(type) == 1;
      const Operand left = exact ? extended(a, i, is_signed) : low(a, i);
      append_integer(op, {i_.apply(binary, left, exact ? extended(b, i, is_signed) : low(b, i))});
    }
  }
}

// Two vector instructions as one. The inner one is dropped later, as dead code.
bool Selector::select_fused_integer(const Op& op) {
  struct Fusion {
    ir::Opcode outer, inner;
    std::string_view mnemonic;
  };
  static constexpr auto kFusions = std::to_array<Fusion>({{Add, Shl, "v_lshl_add_u32"},
                                                          {Add, Add, "v_add3_u32"},
                                                          {Or, Shl, "v_lshl_or_b32"},
                                                          {Or, And, "v_and_or_b32"},
                                                          {Or, Or, "v_or3_b32"}});
  const ir::Type type = type_of(op.results[0]);
  if (is_wide(type)) return false;
  // A move for a second scalar or a literal would leave no gain.
  const auto on_bus = [](const Operand& x) {
    return x.in(File::Sgpr) + 2 * (x.is_integer() && !is_small_integer(x));
  };
  for (const Fusion& fusion : kFusions) {
    if (fusion.outer != (op.code == Advance ? Add : op.code)) continue;
    for (size_t side = 0; side < 2; ++side) {
      const Op* inner = made_only_for(op, op.operands[side], fusion.inner);
      if (inner == nullptr ||
          type_of(op.operands[side]) != ir::Type::vector(DType::I32, type.count))
        continue;
      std::vector<std::array<Operand, 3>> all;
      for (size_t i = 0; i < type.count && !is_scalar(low(op.operands[side], i)); ++i) {
        const std::array x = {low(inner->operands[0], i), low(inner->operands[1], i),
                              low(op.operands[1 - side], i)};
        if (on_bus(x[0]) + on_bus(x[1]) + on_bus(x[2]) <=
            (e_.kernel.rules().one_scalar_source ? 1 : 3))
          all.push_back(x);
      }
      if (all.size() < type.count) continue;
      for (const auto& [a, b, c] : all)
        result(op).push_back({e_.vector(fusion.mnemonic, {a, b, c})});
      return true;
    }
  }
  return false;
}

bool Selector::select_integer(const Op& op) {
  if (op.operands.empty() || op.results.empty()) return false;
  if (select_fused_integer(op)) return true;
  if (op.code == Advance || is_binary(op.code)) {
    select_binary(op, op.code == Advance ? Add : op.code);
    return true;
  }
  const ValueId a = op.operands[0], b = op.operands.back();
  const bool wide = is_wide(type_of(a));
  const auto relation = relation_of(op.code);
  const bool is_signed = op.code == Div || op.code == Mod || op.code == Sext ||
                         (relation >= Relation::Lt && relation <= Relation::Ge);
  for (size_t i = 0; i < type_of(a).count; ++i) {
    const auto operands = [&] {
      if (wide) return std::array{pair(a, i), pair(b, i)};
      return std::array{Pair{extended(a, i, is_signed)}, Pair{extended(b, i, is_signed)}};
    };
    if (relation) {
      const auto [x, y] = operands();
      result(op).push_back(
          {wide ? i_.compare(*relation, x, y) : i_.compare(*relation, x.low, y.low)});
      continue;
    }
    switch (op.code) {
      case Div:
      case Mod:
      case Udiv:
      case Umod: {
        const auto [x, y] = operands();
        const size_t part = op.code == Mod || op.code == Umod;
        append_integer(op, wide ? i_.divide(x, y, is_signed)[part]
                                : Pair{i_.divide(x.low, y.low, is_signed)[part]});
        break;
      }
      case Trunc: {
        // A field that is shifted down only to be cut out can stay where it is.
        const Op* shift = type_of(a).element == DType::I32 ? made_by(a, Lshr) : nullptr;
        const Operand by = shift != nullptr ? low(shift->operands[1], i) : Operand();
        const int kept = piece_bits(type_of(op.results[0]));
        if (by.is_integer() && kept >= 8 && by.value > 0 && by.value < 32 && by.value % kept == 0)
          result(op).push_back({low(shift->operands[0], i), static_cast<int>(by.value)});
        else
          append_integer(op, wide ? pair(a, i) : Pair{low(a, i)});
        break;
      }
      case Zext:
      case Sext:
      case ir::Opcode::Address: append_integer(op, widened(a, i, is_signed)); break;
      case Popcount: {
        const Pair x = widened(a, i, false);
        const Operand count = i_.popcount(x.low);
        append_integer(op, {wide ? i_.apply(Add, count, i_.popcount(x.high)) : count, number(0)});
        break;
      }
      case LeadingZeros:
      case TrailingZeros: {
        const bool leading = op.code == LeadingZeros;
        append_integer(
            op, {wide ? i_.count_zeros(pair(a, i), leading) : i_.count_zeros(low(a, i), leading),
                 number(0)});
        break;
      }
      default: return false;
    }
  }
  return true;
}

}  // namespace rocke::machine
