// print(), as records that threads append to a log in global memory. The host formats them.
//
// The log is i32. Its first word counts the words asked for; records follow from word 1.
#include "lang/built.h"
#include "lang/element_arithmetic.h"
#include "lang/operators.h"
#include "lang/verbs.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

struct Element {
  int argument;
  Value index;  // in the tile or vector
  Value value;
  DType dtype;
};

// A float as the bits of an f64, and anything else as an i64.
Value as_64_bits(Value value, DType dtype) {
  if (!value.type().is_data()) return value.builder->op(Opcode::Address, {value}, {}, DType::I64);
  return bitcast(convert_from(dtype, value, is_integer(dtype) ? DType::I64 : DType::F64),
                 DType::I64);
}

Printed gather(Context& context, const Object& argument, int position,
               std::vector<Element>& elements) {
  if (const auto text = constant_text(argument)) return {*text};
  ir::Builder& b = context.builder;
  if (const auto* dynamic = argument.as<Dynamic>()) {
    const ir::Type type = dynamic->value.type();
    const DType dtype = type.is_data() ? dtype_of(argument, "it") : DType::I64;
    for (int i = 0; i < type.count; ++i)
      elements.push_back({position, b.integer(i), ir::slice(dynamic->value, i), dtype});
    return {"", std::string(name(dtype)),
            type.count == 1 ? std::vector<int>() : std::vector<int>{type.count}};
  }
  const auto* block = argument.as<Block>();
  if (!block) return {describe(argument)};
  const Tile tile = in_registers(context, *block).held;
  context.transfer(AccessKind::Write, fixed(tile, block->rank));
  const Tile rows = indices(context.team(), tile.layout(), 0);
  const Tile columns = indices(context.team(), tile.layout(), 1);
  for (int slot = 0; slot < tile.layout().slot_count(); ++slot)
    elements.push_back({position, rows.chunks()[slot] * block->shape[1] + columns.chunks()[slot],
                        tile.slots(slot, 1), block->dtype});
  return {"", std::string(name(block->dtype)), lengths_of(*block), true};
}

Object print(Context& context, const Objects& arguments) {
  const Value thread = context.team().thread();
  ++context.effects;
  if (context.producing) return {};
  ir::Builder& b = context.builder;
  std::vector<Element> elements;
  std::vector<Printed> parts;
  for (const Object& argument : arguments)
    parts.push_back(gather(context, argument, static_cast<int>(parts.size()), elements));
  std::vector<Value> words = {b.integer(std::ssize(context.prints)),
                              b.op(Opcode::BlockIdX),
                              b.op(Opcode::BlockIdY),
                              b.op(Opcode::BlockIdZ),
                              thread,
                              b.integer(std::ssize(elements))};
  ensure(words.size() == kRecordHeadWords, "a record's head");
  context.prints.push_back(std::move(parts));
  for (const Element& element : elements) {
    const Value halves =
        bitcast(as_64_bits(element.value, element.dtype), ir::Type::vector(DType::I32, 2));
    words.insert(words.end(), {b.integer(element.argument), element.index, ir::slice(halves, 0),
                               ir::slice(halves, 1)});
  }
  const auto size = static_cast<int>(words.size());
  // The count stops growing once the log is full, so it cannot wrap.
  b.when(context.log_size > 0, [&] {
    b.when(b.op(Opcode::AtomicLoad, {context.log}, {}, DType::I32) < context.log_size, [&] {
      const Value start = b.op(Opcode::AtomicAdd, {context.log, b.integer(size)}) + 1;
      b.when((start > 0) & (start <= context.log_size - size), [&] {
        const Value record = advance(context.log, convert(start, DType::I64) * 4);
        for (int i = 0; i < size; ++i) b.op(Opcode::Store, {record, words[i]}, {int64_t{4} * i, 4});
      });
    });
  });
  return {};
}

}  // namespace

Verbs print_verbs() { return {{"print(*values)", print}}; }

}  // namespace rocke::lang
