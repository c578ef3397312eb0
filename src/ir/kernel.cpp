#include "ir/kernel.h"

#include "support/error.h"
#include "support/text.h"

namespace rocke::ir {

ValueId KernelDef::new_value(Type type) {
  if (types.size() >= kMaxValues)
    fail("kernel {} has more than {} values. Use a loop instead of unrolling.", in_quotes(name),
         kMaxValues);
  types.push_back(type);
  return static_cast<ValueId>(types.size() - 1);
}

std::string symbol_name(std::string_view name) {
  std::string symbol;
  for (const char c : name) {
    if (is_identifier(std::string{'_', c}))
      symbol += c;
    else
      symbol += format("_{:02X}", static_cast<unsigned char>(c));
  }
  const bool reserved = symbol == "_" || symbol == "WARP_SZ";  // by PTX
  return is_identifier(symbol) && !reserved ? symbol : "kernel_" + symbol;
}

}  // namespace rocke::ir
