#include "emulator/sanitizer/shipped_hazards.h"

#include <array>
#include <string_view>

namespace rocke::emu {
namespace {

struct ShippedHazard {
  std::string_view arch;
  Dependence dependence;
  std::string_view first, second;  // mnemonics, with spaces between them
  int wait_states;                 // the fewest that were seen
};

constexpr auto kShippedHazards = std::to_array<ShippedHazard>({
    {"gfx942", Dependence::ScalarResult, "s_add_u32", "buffer_load_dword", 0},
});
static_assert(kShippedHazards.size() <= kMostShippedHazards);

bool lists(std::string_view names, const Op& op) {
  const std::string_view name = base_mnemonic(op);
  for (size_t at = names.find(name); at != names.npos; at = names.find(name, at + 1)) {
    const size_t end = at + name.size();
    if ((at == 0 || names[at - 1] == ' ') && (end == names.size() || names[end] == ' '))
      return true;
  }
  return false;
}

}  // namespace

std::optional<uint32_t> find_shipped(const Hazard& hazard, const Op& second, const Arch& arch) {
  for (uint32_t i = 0; i < kShippedHazards.size(); ++i) {
    const ShippedHazard& row = kShippedHazards[i];
    if (row.dependence == hazard.dependence && hazard.passed >= row.wait_states &&
        row.arch == arch.name && lists(row.first, *hazard.first) && lists(row.second, second))
      return i;
  }
  return std::nullopt;
}

}  // namespace rocke::emu
