// From a machine kernel to an HSACO.
#pragma once

#include <set>

#include "machine/kernel.h"

namespace rocke::machine {

// The passes to run, by name. With none, the instructions come out exactly as they were written.
class Passes {
 public:
  // All but `rotate`, `spill`, `layout` and `pair`, which change more than an author of assembly
  // may expect.
  static Passes usual();
  // In the order in which they run.
  static std::span<const std::string_view> names();

  // An unknown name is a ValueError.
  explicit Passes(std::span<const std::string> chosen = {});
  bool has(std::string_view name) const { return chosen_.contains(name); }

 private:
  std::set<std::string, std::less<>> chosen_;
};

// Runs just these passes, for a look at what they do. Control flow is lowered if one needs that.
void run_passes(Kernel& kernel, const Passes& passes);

// Runs them, and lowers whatever is left that is not a real instruction.
void finish(Kernel& kernel, const Passes& passes);

// A finished kernel, with its descriptor and metadata, as assembly or as an HSACO.
std::string emit_assembly(const Kernel& kernel);
// The same bytes as that assembly gives, without parsing its instructions.
std::vector<uint8_t> emit_code_object(const Kernel& kernel);

std::vector<uint8_t> compile(Kernel kernel, const Passes& passes = Passes::usual());

}  // namespace rocke::machine
