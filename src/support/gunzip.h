// Reading the tables that cmake/Embed.cmake compresses.
#pragma once

#include <string>
#include <string_view>

namespace rocke {

// Only for rocke's own data: it believes the size that they state.
std::string gunzip(std::string_view compressed);

}  // namespace rocke
