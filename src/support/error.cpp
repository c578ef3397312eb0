#include "support/error.h"

namespace rocke {

void internal_error(std::string_view what, std::source_location where) {
  std::string_view file = where.file_name();
  file.remove_prefix(file.rfind('/') + 1);
  fail<InternalError>("internal error at {}:{}: {}. This is a bug in rocke; please report it.",
                      file, where.line(), what);
}

}  // namespace rocke
