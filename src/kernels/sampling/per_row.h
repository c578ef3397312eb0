// An argument that is one number for all rows, or an array with an entry for each. The number is an
// option and the array a port. Neither's value is part of a kernel, so a new one compiles nothing.
#pragma once

#include "kernels/operation.h"
#include "kernels/signature.h"

namespace rocke {

struct PerRowArgument {
  const char* name;  // of the option, and in messages
  const char* port;
  bool integer = false;
  std::optional<int> usual = {};  // what it is if it is left out; with none, the kernel lacks it
};

// Those of one op, and the form in which a kernel gets each. It is part of a spec.
class PerRowArguments {
 public:
  explicit PerRowArguments(std::span<const PerRowArgument> all)
      : all_(all), forms_(all.size(), "none") {}

  // Adds their options, and their ports before the last, which is the result.
  void describe(Operation& op) const;
  void check(const Call& call, int64_t rows) const;
  // Takes the forms of a checked call's, and adds them to a launch's arguments.
  void take(const Call& call, int64_t rows, NamedArguments& arguments);

  // For a kernel that needs no other.
  PerRowArguments only(std::string_view name) const;

  void add_to(std::vector<Setting>& settings);
  void add_to(Signature& signature) const;
  // A row's entry, as an i64 or an f32. It is empty if the kernel lacks the argument.
  ir::Value read(const Parameters& p, std::string_view name, ir::Value row) const;

 private:
  std::span<const PerRowArgument> all_;
  std::vector<std::string> forms_;  // "none", "number", or the array's type
};

}  // namespace rocke
