// A program at particular arguments: its kernel, and what a launch must know.
#pragma once

#include "lang/accesses.h"

namespace rocke::lang {

// Of a print's record: its number, the workgroup's three indices, the thread, and the number of
// elements. Each element is then its argument, its index and its 64 bits.
inline constexpr size_t kRecordHeadWords = 6;

struct Built {
  ir::KernelDef kernel;
  Signature signature;
  // The grid as a function of the parameters: the ops that it takes, in order, and its extents.
  std::vector<ir::Op> grid_ops;
  std::vector<ir::ValueId> grid;
  bool persistent = false;
  std::vector<size_t> written;  // by the number of their declaration
  std::vector<std::vector<Printed>> prints;
  // For the author: how each loop with a product was staged, or why it was not.
  std::vector<std::string> remarks;
  std::vector<Rerun> reruns;  // that it took
};

Built build_all(const Program& program, const Target& target, const Arguments& arguments);

// A ValueError at the op's line.
[[noreturn]] void refuse(const ir::KernelDef& kernel, const ir::Op& op, std::string_view why);
// Refuses what only the finished kernel shows.
void check_kernel(Accesses& accesses, const Context& context);
// Refuses work on a tile that would be left part done, since some threads skip it. `live` is the
// kernel without its dead code.
void check_participation(const ir::KernelDef& live, Accesses& accesses, const Context& context);
// Refuses barriers that the waves are sure to reach out of step.
void check_barriers(Accesses& accesses, const Context& context);
// The ops that give these values, which must follow from the parameters alone.
std::vector<ir::Op> ops_for_grid(const ir::KernelDef& kernel, const std::vector<ir::ValueId>& grid);

}  // namespace rocke::lang
