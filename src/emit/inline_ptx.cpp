// Ops that are spelled as inline PTX. PTX has no vector values, so a vector is passed as a list of
// 32-bit registers in braces, and comes back as a struct of them.
#include "emit/op_writer.h"
#include "emit/spelling.h"
#include "support/text.h"

namespace rocke::emit {

using namespace ir;

namespace {

// A vector as the vector of its registers.
Type in_registers(Type type) {
  return type.count == 1 || type.element == DType::F32 ? type : as_bits(type);
}

char constraint_of(Type type) {
  if (!type.is_data()) return 'l';
  if (type.element == DType::F32) return 'f';
  if (type.element == DType::F64) return 'd';
  switch (bits(type.element)) {
    case 1: return 'b';
    case 16: return 'h';
    case 64: return 'l';
    default: return 'r';
  }
}

// "$3", or "{$3, $4}"
std::string references(size_t first, size_t count, bool braces) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += format("{}${}", i == 0 ? "" : ", ", first + i);
  return braces ? '{' + text + '}' : text;
}

}  // namespace

std::vector<OpWriter::Register> OpWriter::unpack_registers(ValueId value,
                                                           const std::string& prefix) {
  const Type type = kernel_.types[value];
  if (type.space == Space::Lds) {
    line("{} = ptrtoint {} {} to i32", prefix, spell(type), name(value));
    return {{"i32", prefix, 'r'}};
  }
  const Type held = in_registers(type);
  std::string from = name(value);
  if (held != type) {
    line("{} = bitcast {} {} to {}", prefix, spell(type), from, spell(held));
    from = prefix;
  }
  if (held.count == 1) return {{spell(held), from, constraint_of(held)}};
  std::vector<Register> registers;
  for (int i = 0; i < held.count; ++i) {
    registers.push_back({spell(held.element), format("{}.{}", prefix, i), constraint_of(held)});
    line("{} = extractelement {} {}, i32 {}", registers.back().value, spell(held), from, i);
  }
  return registers;
}

void OpWriter::pack_registers(ValueId result, const std::string& from,
                              const std::string& from_type) {
  const Type held = in_registers(kernel_.types[result]);
  std::string so_far = held.count == 1 ? from : "poison";
  for (int i = 0; held.count > 1 && i < held.count; ++i) {
    line("{0}.{1} = extractvalue {2} {0}, {1}", from, i, from_type);
    line("{0}.upto{1} = insertelement {2} {3}, {4} {0}.{1}, i32 {1}", from, i, spell(held), so_far,
         spell(held.element));
    so_far = format("{}.upto{}", from, i);
  }
  line("{} = bitcast {} {} to {}", name(result), spell(held), so_far, type_of(result));
}

void OpWriter::write_ptx(const Op& op, const Lowering& lowering, const Bindings& types) {
  const OpInfo& row = info(op.code);
  std::vector<std::string> constraints;
  std::string result_type = "void";
  std::string result_text;
  if (!op.results.empty()) {
    const Type held = in_registers(kernel_.types[op.results[0]]);
    constraints.assign(held.count, format("={}", constraint_of(held)));
    result_text = references(0, held.count, held.count > 1);
    result_type = spell(held.element);
    if (held.count > 1) result_type = '{' + join(std::vector(held.count, result_type)) + '}';
  }

  std::vector<std::string> arguments;
  std::vector<std::string> operand_texts;
  for (size_t i = 0; i < op.operands.size(); ++i) {
    const std::string& operand = row.operands[i].name;
    const std::vector<Register> registers = unpack_registers(op.operands[i], temporary_ + operand);
    operand_texts.push_back(references(constraints.size(), registers.size(), registers.size() > 1));
    for (size_t r = 0; r < registers.size(); ++r) {
      constraints.push_back(operand == lowering.tied ? std::to_string(r)
                                                     : std::string{registers[r].constraint});
      arguments.push_back(registers[r].type + ' ' + registers[r].value);
    }
  }
  if (row.effect >= Effect::Read) constraints.emplace_back("~{memory}");

  std::string text;
  for (const Piece& piece : lines_of(row, lowering)[0]) {
    if (piece.kind == Piece::Kind::Result)
      text += result_text;
    else if (piece.kind == Piece::Kind::Operand)
      text += operand_texts[piece.index];
    else
      write_piece(text, piece, op, types);
  }
  const bool pinned = row.effect >= Effect::Lanes;
  const std::string returned = temporary_ + "out";
  line("{}call {} asm {}{}, \"{}\"({}){}", op.results.empty() ? "" : returned + " = ", result_type,
       pinned ? "sideeffect " : "", escaped(text), join(constraints, ","), join(arguments),
       pinned ? " convergent" : "");
  if (!op.results.empty()) pack_registers(op.results[0], returned, result_type);
}

}  // namespace rocke::emit
