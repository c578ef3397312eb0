// RDNA issues two simple vector instructions as one, its halves X and Y:
//
//   v_dual_mul_f32 v0, v2, v4 :: v_dual_add_nc_u32 v1, v3, v5
//                  |   |   '-- the second source, a VGPR: the two are in different banks
//                  |   '------ the first source: likewise, where both are VGPRs
//                  '---------- one result is even and the other odd, as are two addends
//
// They share one literal, and read at most two SGPRs and literals in all. Y may overwrite a source
// of X, and otherwise neither touches what the other writes. So a pair does what X and then Y
// would, and the passes see it as those two instructions, with `paired` set in the first.
//
// Three passes work together. The scheduler puts halves side by side and notes which registers must
// differ in parity, the allocator honours that where it costs no occupancy, and pair_instructions
// checks every rule on the physical registers.
#pragma once

#include <optional>

#include "machine/kernel.h"

namespace rocke::machine {

// One way to write an instruction as a half.
struct Half {
  int opcode = 0;
  Operand result, first, second, addend, constant;  // any but the first two may be missing

  bool may_be_x() const;
  Instruction instruction(const Kernel& kernel) const;
};

// There are two where the sources may change places.
struct Halves {
  explicit Halves(const Instruction& instruction);

  explicit operator bool() const { return count > 0; }
  const Half* begin() const { return ways.data(); }
  const Half* end() const { return ways.data() + count; }

  std::array<Half, 2> ways;
  int count = 0;
};

// Whether halves with physical registers obey every rule.
bool may_issue_together(const Kernel& kernel, const Half& x, const Half& y);

// Which virtual registers must start at numbers of the same or of opposite parity.
class Parities {
 public:
  explicit Parities(const Kernel& kernel);

  // Adds what it takes to pair the two in either order, unless that contradicts what is known.
  bool pair(const Halves& a, const Halves& b);
  // Sets each register's `parity_group` and `odd`.
  void store(Kernel& kernel) const;

 private:
  struct Link {
    int to;
    bool odd;
  };

  Link root(Link from) const;
  bool set_apart(const Operand& a, const Operand& b, std::vector<int>& joined);

  const Kernel& kernel_;
  std::vector<Link> links_;  // the first stands for the physical registers
  std::vector<int> sizes_;
};

// A finished pair, as machine code and as the mnemonic of one half in assembly.
void encode_pair(const Kernel& kernel, const Instruction& x, const Instruction& y,
                 std::string& code);
inline std::string dual_mnemonic(const Form& form) { return "v_dual" + form.mnemonic.substr(1); }

}  // namespace rocke::machine
