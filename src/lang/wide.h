// Python's numbers have 64 bits. What is made of them and of integers alone, as `i * 0.1` or
// `full(n, 0.1)` is, has the type f32, which suits most kernels. But it remembers how it was made,
// and where it meets an f64 it is made again in f64, with all its digits. So too an int() that
// meets an i64.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

struct Object::Wide {
  std::function<Object()> make;
  int cost = 1;  // of make, in steps
  // It comes of a float parameter, which has its digits only in a kernel that has an f64 for it.
  bool from_parameter = false;
};

// `result`, which work(operands) gave. If no operand has a float type of its own, it remembers
// that.
Object remembering(Context& context, Object result, const Objects& operands,
                   const std::function<Object(const Objects&)>& work);

// Whether it is a Python float, or made as above.
bool is_python_float(const Object& object);

// For a comparison or a rounding, whose answer a lost digit could change: whether it is one such
// number, and is at hand in f64.
bool can_have_all_digits(const Object& object);

}  // namespace rocke::lang
