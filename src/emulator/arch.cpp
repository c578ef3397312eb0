#include "emulator/arch.h"

#include <array>

#include "support/error.h"
#include "support/text.h"
#include "target/names.h"

namespace rocke::emu {

std::span<const Arch> arches() {
  static constexpr std::array<Arch, 7> kRows = {{
      {"gfx90a", Family::Cdna2, 65536, 110},
      {"gfx942", Family::Cdna3, 65536, 304},
      {"gfx950", Family::Cdna4, 163840, 256},
      {"gfx1100", Family::Rdna3, 65536, 96, true},
      {"gfx1151", Family::Rdna3, 65536, 40},
      {"gfx1200", Family::Rdna4, 65536, 32},
      {"gfx1201", Family::Rdna4, 65536, 64},
  }};
  return kRows;
}

const Arch& find_emulated_arch(std::string_view spelling) {
  const std::string given = normalized(spelling);
  const std::string name = find_arch(spelling).value_or(given.substr(0, given.find(':')));
  for (const Arch& arch : arches())
    if (arch.name == name) return arch;
  fail("the emulator has no GPU {}. It emulates {}.", in_quotes(spelling),
       join(arches(), ", ", [](const Arch& arch) { return std::string(arch.name); }));
}

}  // namespace rocke::emu
