// A kernel in typed SSA form, with structured control flow.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ir/op_table.h"
#include "ir/type.h"
#include "support/lds_array.h"

namespace rocke::ir {

// An index into KernelDef::types.
using ValueId = uint32_t;

struct Op;

// A list of ops. A value is visible after its op, in the same region and those inside it.
// The regions of control flow end with a `yield`.
struct Region {
  std::vector<ValueId> arguments;
  std::vector<Op> ops;
};

// A line of the author's source. Line 0 is nowhere.
struct Location {
  uint32_t file = 0;  // an index into KernelDef::files
  uint32_t line = 0;
};

inline constexpr int kNoArray = -1;

struct Op {
  Opcode code;
  std::vector<ValueId> operands;
  std::vector<int64_t> attributes;
  std::vector<ValueId> results;
  std::vector<Region> regions;
  Location location;
  int array = kNoArray;  // the one of KernelDef::arrays that this access must stay inside
};

inline constexpr int kMaxNesting = 64;
inline constexpr size_t kMaxValues = size_t{1} << 22;
inline constexpr size_t kMaxParameters = 256;
inline constexpr size_t kMaxNameBytes = 1024;

struct KernelDef {
  std::string name;
  std::string arch;      // the one target that it was built for; empty if it is portable
  int block_size = 0;    // the most threads of a workgroup; 0 for the target's limit
  int cluster_size = 1;  // workgroups along x
  int min_waves = 0;     // that must fit on a SIMD, which limits registers; 0 for no demand
  int lds_bytes = 0;
  bool stored = false;  // it was finished earlier, perhaps by a release that checked less
  std::vector<std::string> parameter_names;  // of body.arguments
  std::vector<std::string> files;
  std::vector<LdsArray> arrays;
  std::vector<Type> types;
  Region body;

  ValueId new_value(Type type);
};

// Calls visit(op) on every op of `region`, each before those inside it.
template <class R, class Visit>
void walk(R& region, const Visit& visit) {
  for (auto& op : region.ops) {
    visit(op);
    for (auto& inner : op.regions) walk(inner, visit);
  }
}

// The name of a kernel in a binary. An identifier is kept; any other byte becomes _XX.
std::string symbol_name(std::string_view name);

}  // namespace rocke::ir
