// The matrix instructions of each target, and which lane holds which element.
#pragma once

#include <string>
#include <vector>

#include "support/dtype.h"
#include "target/target.h"

namespace rocke {

// One digit of a mixed-radix index. Each unit of it moves `step` along `axis` of a tile; with a
// step of zero its values hold copies.
struct Digit {
  int size = 1;
  int axis = 0;
  int step = 0;
  bool operator==(const Digit&) const = default;
};

using Digits = std::vector<Digit>;  // least significant first

// Where one operand's elements are. See tile/layout.h for a worked example.
struct Fragment {
  Digits threads;
  Digits slots;
};

// c[m, n] += a[m, k] b[n, k]. K is axis 1 of both a and b.
struct Atom {
  std::string op;  // in the op table
  Feature feature;
  int m, n, k;
  DType input;
  DType accumulator;
  int threads;
  bool asynchronous;  // reads b from LDS and a from LDS or registers, and finishes later
  Fragment a, b, c;
  bool scaled = false;  // takes any OCP float of up to 8 bits, with a factor for each 32 along k
};

std::vector<const Atom*> atoms_of(const Target& target);

// The atom of 16 rows that multiplies f32 to f32's accuracy. Where the matrix units take no f32 it
// is one that `splits`: its op is that for bf16, which Mma gives three terms of each operand.
const Atom& float32_atom(const Target& target);
inline bool splits(const Atom& atom) {
  return atom.input == DType::F32 && atom.op.ends_with("bf16");
}

// It also finds 4x8x1 for f32, which is one plain multiply-add in each of 32 lanes.
// One that the target lacks is a ValueError that lists those it has.
const Atom& find_atom(const Target& target, DType input, int m, int n, int k);

}  // namespace rocke
