#include "support/version.h"

namespace rocke {

std::string_view version() { return ROCKE_VERSION; }

}  // namespace rocke
