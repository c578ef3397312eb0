#include "kernels/common/elements.h"

#include "ir/arithmetic.h"
#include "ir/narrow.h"

namespace rocke {

using namespace ir;

namespace {

Value is_nan(Value x) { return x.builder->op(Opcode::FcmpNe, {x, x}); }

}  // namespace

Value unpacked(Value x, DType from) {
  if (from == DType::I1) return convert(convert(x, DType::I1), DType::I8);
  if (is_sub_byte(from)) {
    const Value code = convert(x, DType::I32) & ((1 << bits(from)) - 1);
    if (is_float(from)) return decode(code, minifloat(from));
    return is_unsigned(from) ? code : (code ^ 8) - 8;
  }
  if (!is_unsigned(from)) return x;
  return x.builder->op(Opcode::Zext, {x}, {},
                       x.type().with_element(bits(from) < 32 ? DType::I32 : DType::I64));
}

Value larger(Value a, Value b) { return select((a < b) | is_nan(b), b, a); }
Value smaller(Value a, Value b) { return select((b < a) | is_nan(b), b, a); }

}  // namespace rocke
