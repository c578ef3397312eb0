// The names of the GPUs that rocke knows.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rocke {

std::vector<std::string> known_arches();

// The table's name for any usual spelling, in any case: "gfx942:sramecc+:xnack-" and "MI300X" are
// both "gfx942".
std::optional<std::string> find_arch(std::string_view spelling);

// As find_arch, but an unknown name is a ValueError that lists the known ones.
std::string canonical_arch(std::string_view spelling);

}  // namespace rocke
