#pragma once

#include <string_view>

namespace rocke {

std::string_view version();

}  // namespace rocke
