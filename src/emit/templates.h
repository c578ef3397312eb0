// The op table's spellings, split once into text and placeholders.
#pragma once

#include <string>
#include <vector>

#include "ir/op_table.h"

namespace rocke::emit {

struct Piece {
  enum class Kind : uint8_t {
    Text,
    Result,
    Temporary,
    Operand,
    Cast,
    Attribute,
    Type,
    Target,
    Flavor
  };
  Kind kind = Kind::Text;
  int index = 0;     // of the operand, attribute or type variable
  std::string text;  // the text, the temporary's name, the property after the dot, or a cast's type
};

using Line = std::vector<Piece>;

// The lines of `lowering`, which is one of `op`'s. Inline PTX is one line.
const std::vector<Line>& lines_of(const ir::OpInfo& op, const ir::Lowering& lowering);

}  // namespace rocke::emit
