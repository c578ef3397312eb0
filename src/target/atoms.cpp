#include "target/atoms.h"

#include "support/error.h"

namespace rocke {
namespace {

constexpr DType kSum = DType::F32;

// A lane holds one row of a or b, and consecutive k; of c, one column and groups of four rows.
Atom mfma(Feature feature, int side, int k, DType input) {
  const int groups = 64 / side;
  const Fragment operand{{{side, 0, 1}, {groups, 1, k / groups}}, {{k / groups, 1, 1}}};
  Fragment c{{{side, 1, 1}, {groups, 0, 4}}, {{4, 0, 1}}};
  if (side == 32) c.slots.push_back({4, 0, 8});
  const std::string op = format("mfma_f32_{0}x{0}x{1}_{2}", side, k, name(input));
  return {op, feature, side, side, k, input, kSum, 64, false, operand, operand, c};
}

Atom wmma(Feature feature, DType input) {
  const bool repeats = feature == Feature::Rdna3;
  const Fragment operand = repeats ? Fragment{{{16, 0, 1}, {2, 0, 0}}, {{16, 1, 1}}}
                                   : Fragment{{{16, 0, 1}, {2, 1, 4}}, {{4, 1, 1}, {2, 1, 8}}};
  const Fragment c = repeats ? Fragment{{{16, 1, 1}, {2, 0, 1}}, {{8, 0, 2}}}
                             : Fragment{{{16, 1, 1}, {2, 0, 8}}, {{8, 0, 1}}};
  const std::string op = format("wmma_{}_f32_16x16x16_{}", name(feature), name(input));
  return {op, feature, 16, 16, 16, input, kSum, 32, false, operand, operand, c};
}

// NVIDIA's atoms are made of 8x8 matrices, in which four lanes share a row.
Atom mma_sync(DType input) {
  const Digits lanes = {{4, 1, 2}, {8, 0, 1}};
  const Fragment a{lanes, {{2, 1, 1}, {2, 0, 8}, {2, 1, 8}}};
  const Fragment b{lanes, {{2, 1, 1}, {2, 1, 8}}};
  const Fragment c{lanes, {{2, 1, 1}, {2, 0, 8}}};
  const std::string op = format("mma_f32_16x8x16_{}", name(input));
  return {op, Feature::Ptx, 16, 8, 16, input, kSum, 32, false, a, b, c};
}

Atom wgmma(int n, DType input) {
  const Fragment c{{{4, 1, 2}, {8, 0, 1}, {4, 0, 16}}, {{2, 1, 1}, {2, 0, 8}, {n / 8, 1, 8}}};
  const std::string op = format("wgmma_{}", name(input));
  return {op, Feature::Hopper, 64, n, 16, input, kSum, 128, true, {}, {}, c};
}

const std::vector<Atom>& all_atoms() {
  static const std::vector<Atom> table = [] {
    std::vector<Atom> atoms;
    for (const DType input : {DType::F16, DType::BF16}) {
      atoms.push_back(mfma(Feature::Cdna, 16, 16, input));
      atoms.push_back(mfma(Feature::Cdna, 32, 8, input));
      atoms.push_back(mfma(Feature::Cdna4, 16, 32, input));
      atoms.push_back(mfma(Feature::Cdna4, 32, 16, input));
      atoms.push_back(wmma(Feature::Rdna3, input));
      atoms.push_back(wmma(Feature::Rdna4, input));
      atoms.push_back(mma_sync(input));
      for (const int n : {64, 128, 192, 256}) atoms.push_back(wgmma(n, input));
    }
    return atoms;
  }();
  return table;
}

}  // namespace

std::vector<const Atom*> atoms_of(const Target& target) {
  std::vector<const Atom*> atoms;
  for (const Atom& atom : all_atoms())
    if (target.has(atom.feature)) atoms.push_back(&atom);
  return atoms;
}

const Atom& find_atom(const Target& target, DType input, int m, int n, int k) {
  std::vector<std::string> shapes;
  for (const Atom* atom : atoms_of(target)) {
    if (atom->input != input) continue;
    if (atom->m == m && atom->n == n && atom->k == k) return *atom;
    shapes.push_back(format("{}x{}x{}", atom->m, atom->n, atom->k));
  }
  if (shapes.empty()) fail("{} has no matrix atom for {}.", target.name, name(input));
  fail("{} has no {}x{}x{} atom for {}. Use one of {}.", target.name, m, n, k, name(input),
       join(shapes));
}

}  // namespace rocke
