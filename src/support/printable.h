// Any bytes, such as a file's name, as one line of valid UTF-8.
#pragma once

#include <string>
#include <string_view>

namespace rocke {

// Control characters, and bytes that are not UTF-8, become \xNN.
std::string printable(std::string_view text);

}  // namespace rocke
