// A user's function of one element of the result, given as a kernel in text form:
//
//   kernel "f" (%0 "result": ptr<f32,global>, %1 "x": f32, %2 "row": i32, %3 "column": i32) {
//     %4 = fmul %1 %1 : f32
//     store %0 %4 [0, 4]
//   }
//
// After `column` comes one f32 for each operand. It only computes, and its last op stores the
// result.
#pragma once

#include "ir/builder.h"

namespace rocke {

class ElementFunction {
 public:
  // Anything else than the above is a ValueError.
  ElementFunction(std::string_view text, int operands);

  // Writes its ops for one element. `arguments` are its parameters from x on.
  ir::Value operator()(std::span<const ir::Value> arguments) const;

 private:
  ir::KernelDef kernel_;
};

}  // namespace rocke
