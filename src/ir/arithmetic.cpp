#include "ir/arithmetic.h"

#include "ir/narrow.h"
#include "support/error.h"

namespace rocke::ir {
namespace {

Value value_among(const Term& a, const Term& b) {
  const Value value = a.value() ? a.value() : b.value();
  ensure(value.builder != nullptr, "an operator needs a value");
  return value;
}

Value binary(Opcode on_integers, Opcode on_floats, const Term& a, const Term& b) {
  const Value known = value_among(a, b);
  return known.builder->op(known.type().is_float() ? on_floats : on_integers,
                           {a.like(known), b.like(known)});
}

// Most offsets of a tile are zero. Leaving them out keeps the kernel small before any pass runs.
bool is_identity(const Term& term, int64_t identity, const Term& other) {
  return term.integer() == identity && value_among(other, other).type().is_integer();
}

Value binary(Opcode on_integers, Opcode on_floats, const Term& a, const Term& b, int64_t identity) {
  return is_identity(b, identity, a) ? value_among(a, a) : binary(on_integers, on_floats, a, b);
}

}  // namespace

Value Term::value() const {
  if (tag_ == &marks_[0] || tag_ == &marks_[1]) return {};
  return {static_cast<Builder*>(tag_), static_cast<ValueId>(bits_)};
}

std::optional<int64_t> Term::integer() const {
  return tag_ == &marks_[0] ? std::optional(bits_) : std::nullopt;
}

Value Term::like(Value other) const {
  if (tag_ == &marks_[0]) return other.builder->integer(bits_, other.type());
  if (tag_ == &marks_[1]) return other.builder->real(std::bit_cast<double>(bits_), other.type());
  return value();
}

using enum Opcode;

Value operator+(Term a, Term b) { return binary(Add, Fadd, a, b, 0); }
Value operator-(Term a, Term b) { return binary(Sub, Fsub, a, b, 0); }
Value operator*(Term a, Term b) { return binary(Mul, Fmul, a, b, 1); }
Value operator/(Term a, Term b) { return binary(Udiv, Fdiv, a, b, 1); }
Value operator%(Term a, Term b) { return binary(Umod, Umod, a, b); }
Value operator&(Term a, Term b) { return binary(And, And, a, b); }
Value operator|(Term a, Term b) { return binary(Or, Or, a, b, 0); }
Value operator^(Term a, Term b) { return binary(Xor, Xor, a, b, 0); }
Value operator<<(Term a, Term b) { return binary(Shl, Shl, a, b, 0); }
Value operator>>(Term a, Term b) { return binary(Lshr, Lshr, a, b, 0); }
Value operator<(Term a, Term b) { return binary(CmpLt, FcmpLt, a, b); }
Value operator<=(Term a, Term b) { return binary(CmpLe, FcmpLe, a, b); }
Value equal(Term a, Term b) { return binary(CmpEq, FcmpEq, a, b); }
Value min(Term a, Term b) { return binary(Smin, Fmin, a, b); }
Value max(Term a, Term b) { return binary(Smax, Fmax, a, b); }

Value select(Value condition, Term a, Term b) {
  const Value known = value_among(a, b);
  return known.builder->op(Select, {condition, a.like(known), b.like(known)});
}

Value fma(Value a, Term b, Term c) { return a.builder->op(Fma, {a, b.like(a), c.like(a)}); }

Value convert(Value value, DType to) {
  const DType from = value.type().element;
  if (!value.type().is_data())
    fail<TypeError>("{} is not a number, so it cannot be converted.", to_string(value.type()));
  if (from == to) return value;
  if (from > DType::F64) return convert(widen(value), to);
  if (to > DType::F64) return narrow(convert(value, DType::F32), to);
  const auto with = [&](Opcode code) {
    return value.builder->op(code, {value}, {}, value.type().with_element(to));
  };
  if (to == DType::I1) return binary(CmpNe, FcmpNe, value, 0);
  if (from == DType::I1) return with(is_integer(to) ? Zext : Uitofp);
  if (is_integer(from) != is_integer(to)) return with(is_integer(from) ? Sitofp : Fptosi);
  if (is_integer(from)) return with(bits(to) > bits(from) ? Sext : Trunc);
  if (bits(from) == bits(to)) return convert(convert(value, DType::F32), to);
  return with(bits(to) > bits(from) ? Fpext : Fptrunc);
}

Value bitcast(Value value, Type to) {
  return value.type() == to ? value : value.builder->op(Bitcast, {value}, {}, to);
}

Value advance(Value pointer, Term bytes) {
  Builder& b = *pointer.builder;
  if (const std::optional<int64_t> number = bytes.integer())
    return *number == 0 ? pointer : b.op(Advance, {pointer, b.integer(*number)});
  return b.op(Advance, {pointer, bytes.value()});
}

Value element_at(Value pointer) {
  const DType type = pointer.type().element;
  return pointer.builder->op(Opcode::Load, {pointer}, {0, bytes(type)}, type);
}

Value uniform(Value value) { return value.builder->op(Uniform, {value}); }

Value pinned(Value value, Opcode pin) {
  const Value words = bitcast(value, Type::vector(DType::I32, value.type().bits() / 32));
  std::vector<Value> kept;
  for (int i = 0; i < words.type().count; ++i)
    kept.push_back(value.builder->op(pin, {slice(words, i)}));
  return bitcast(pack(kept), value.type());
}

Value slice(Value vector, int first, int count) {
  const Type type = vector.type();
  if (first == 0 && count == type.count) return vector;
  return vector.builder->op(Slice, {vector}, {first}, Type::vector(type.element, count));
}

Value pack(std::span<const Value> parts) {
  ensure(!parts.empty(), "nothing to pack");
  return parts.size() == 1 ? parts[0] : parts[0].builder->op(Pack, parts);
}

Value splat(Value scalar, int count) { return pack(std::vector<Value>(count, scalar)); }

}  // namespace rocke::ir
