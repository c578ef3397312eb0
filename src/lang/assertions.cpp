#include "lang/assertions.h"

#include "lang/interpreter.h"
#include "lang/operators.h"
#include "support/error.h"
#include "support/failed_assertion.h"
#include "support/text.h"
#include "tile/reduce.h"

namespace rocke::lang {
namespace {

// Each thread looks at its own elements of a tile.
Value fails_in_this_thread(Context& context, const Object& condition) {
  if (!condition.as<Block>()) return to_condition(context, condition) ^ 1;
  const Object truths = converted(context, condition, DType::I1);
  return any_slot(in_registers(context, *truths.as<Block>()).held, [](Value x) { return x ^ 1; });
}

void report_failed_assertion(ir::Builder& b, const std::string& message) {
  // Nothing is ever written to the array, so it may lie over the others.
  const int mark = b.lds_mark();
  b.release_lds(0);
  const Value array = b.allocate_array(4, DType::I32, message);
  b.release_lds(mark);
  b.op(Opcode::Store, {advance(array, kAddressOfFailedAssertion), b.integer(0)}, {0, 4});
}

}  // namespace

void execute_assert(Context& context, const Node& statement) {
  const Object condition = evaluate(context, statement[0]);
  context.at(statement);
  if (!is_run_time(condition)) {
    if (to_flag(condition, "what is asserted")) return;
    fail("assertion failed: {}", constant_text(evaluate(context, statement[1])).value_or(""));
  }
  const Object message = evaluate(context, statement[1]);
  context.at(statement);
  const std::optional<std::string> text = constant_text(message);
  if (!text) wrong_kind("an assertion's message", "known at compile time", message);
  const Value fails = fails_in_this_thread(context, condition);
  ++context.effects;
  // The emulator runs no other code.
  if (!context.target().has(Feature::Amdgpu) || context.producing) return;
  ir::Builder& b = context.builder;
  b.when(b.op(ir::opcode("seldom"), {fails}),
         [&] { report_failed_assertion(b, '"' + printable(*text) + '"'); });
}

}  // namespace rocke::lang
