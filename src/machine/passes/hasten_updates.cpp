#include <algorithm>

#include "machine/passes.h"
#include "machine/passes/dependences.h"

namespace rocke::machine {

void hasten_updates(Kernel& kernel) {
  const Cells cells(kernel);
  // An instruction's place is that of the last one which stays and which it must follow.
  std::vector<size_t> written(cells.size()), read(cells.size());
  std::vector<std::pair<size_t, size_t>> places;
  size_t boundary = 0;
  for (const Instruction& instruction : kernel.code) {
    const size_t index = places.size();
    const bool updates =
        instruction.is("v_fma_f32") && instruction.slots[0] == instruction.slots[3];
    size_t place = updates ? boundary : index;
    cells.each_read(instruction, [&](size_t cell) { place = std::max(place, written[cell]); });
    cells.each_written(instruction, [&](size_t cell) { place = std::max(place, read[cell]); });
    cells.each_read(instruction, [&](size_t cell) { read[cell] = std::max(read[cell], place); });
    cells.each_written(instruction, [&](size_t cell) { written[cell] = place; });
    if (is_boundary(instruction)) boundary = index;
    places.emplace_back(place, index);
  }
  std::ranges::sort(places);
  const Code code = std::exchange(kernel.code, {});
  kernel.code.reserve(code.size());
  for (const auto& [place, index] : places) kernel.code.push_back(code[index]);
}

}  // namespace rocke::machine
