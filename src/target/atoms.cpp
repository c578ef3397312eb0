#include "target/atoms.h"

#include "support/error.h"

namespace rocke {
namespace {

using enum DType;

DType sum_of(DType input) { return input == I8 ? I32 : F32; }

// "f32_16x16x32_fp8". One op takes all the 8-bit floats.
std::string suffix(int m, int n, int k, DType input) {
  return format("{}_{}x{}x{}_{}", name(sum_of(input)), m, n, k,
                is_float(input) && bits(input) == 8 ? "fp8" : name(input));
}

// A lane holds one row of a or b, and consecutive k; of c, one column and groups of four rows.
Atom mfma(Feature feature, int side, int k, DType input) {
  const int groups = 64 / side;
  const Fragment operand{{{side, 0, 1}, {groups, 1, k / groups}}, {{k / groups, 1, 1}}};
  Fragment c{{{side, 1, 1}, {groups, 0, 4}}, {{4, 0, 1}}};
  if (side == 32) c.slots.push_back({4, 0, 8});
  const std::string op = "mfma_" + suffix(side, side, k, input);
  return {op, feature, side, side, k, input, sum_of(input), 64, false, operand, operand, c};
}

// A lane's 32 bytes are two runs of 16.
Atom scaled_mfma(int side, DType input) {
  const int groups = 64 / side;
  Atom atom = mfma(Feature::MfmaScaled, side, 32 * groups, input);
  atom.op = format("mfma_scale_f32_{0}x{0}x{1}", side, atom.k);
  atom.a = atom.b = {{{side, 0, 1}, {groups, 1, 16}}, {{16, 1, 1}, {2, 1, 16 * groups}}};
  atom.scaled = true;
  return atom;
}

// For the targets whose matrix units take no f32.
Atom multiply_add() {
  const Digits one = {{1, 1, 1}};
  const Fragment a{{{8, 0, 0}, {4, 0, 1}}, one};
  const Fragment b{{{8, 0, 1}, {4, 0, 0}}, one};
  const Fragment c{{{8, 1, 1}, {4, 0, 1}}, one};
  return {"fma", Feature::Ptx, 4, 8, 1, F32, F32, 32, false, a, b, c};
}

Atom wmma(Feature feature, DType input) {
  const bool repeats = feature == Feature::WmmaRepeated;
  const int run = 64 / bits(input);
  const Fragment operand =
      repeats ? Fragment{{{16, 0, 1}, {2, 0, 0}}, {{16, 1, 1}}}
              : Fragment{{{16, 0, 1}, {2, 1, run}}, {{run, 1, 1}, {8 / run, 1, 2 * run}}};
  const Fragment c = repeats ? Fragment{{{16, 1, 1}, {2, 0, 1}}, {{8, 0, 2}}}
                             : Fragment{{{16, 1, 1}, {2, 0, 8}}, {{8, 0, 1}}};
  const std::string op =
      format("wmma_{}_{}", repeats ? "rdna3" : "rdna4", suffix(16, 16, 16, input));
  return {op, feature, 16, 16, 16, input, sum_of(input), 32, false, operand, operand, c};
}

// NVIDIA's atoms are made of matrices of 8 rows of 16 bytes, in which four lanes share a row.
Atom mma_sync(DType input) {
  const int run = 32 / bits(input);
  const Digits lanes = {{4, 1, run}, {8, 0, 1}};
  const Fragment a{lanes, {{run, 1, 1}, {2, 0, 8}, {2, 1, 4 * run}}};
  const Fragment b{lanes, {{run, 1, 1}, {2, 1, 4 * run}}};
  const Fragment c{{{4, 1, 2}, {8, 0, 1}}, {{2, 1, 1}, {2, 0, 8}}};
  const std::string op = "mma_" + suffix(16, 8, 8 * run, input);
  return {op, Feature::Ptx, 16, 8, 8 * run, input, sum_of(input), 32, false, a, b, c};
}

// The same instruction with a and b exchanged, so that b is the operand of 16 rows.
Atom turned(Atom atom) {
  std::swap(atom.m, atom.n);
  return atom;
}

// Four waves, one above the other.
Atom wgmma(int n, DType input) {
  Atom atom = mma_sync(input);
  for (Fragment* fragment : {&atom.a, &atom.c}) fragment->threads.push_back({4, 0, 16});
  atom.c.slots.push_back({n / 8, 1, 8});
  const std::string op = format("wgmma_{}", name(input));
  return {op,  Feature::Wgmma, 64,     n,  atom.k, input, atom.accumulator,
          128, true,           atom.a, {}, atom.c};
}

const std::vector<Atom>& all_atoms() {
  static const std::vector<Atom> table = [] {
    using enum Feature;
    std::vector<Atom> atoms;
    // `k` is the depth of the 16x16 atom; that of the 32x32 one is half as much.
    const auto mfmas = [&](Feature feature, int k, std::initializer_list<DType> inputs) {
      for (const DType input : inputs)
        for (const int side : {16, 32}) atoms.push_back(mfma(feature, side, k * 16 / side, input));
    };
    mfmas(Mfma, 16, {F16, BF16});
    mfmas(Mfma, 4, {F32});
    mfmas(MfmaShallowI8, 16, {I8});
    mfmas(MfmaTf32, 8, {TF32});
    mfmas(FnuzFp8, 32, {FP8E4M3FNUZ, BF8E5M2FNUZ});
    mfmas(MfmaDoubleDepth, 32, {F16, BF16});
    mfmas(MfmaOcpFp8, 32, {FP8E4M3, BF8E5M2});
    mfmas(MfmaI8, 32, {I8});
    mfmas(MfmaDoubleDepth, 64, {I8});
    for (const DType input : {FP8E4M3, BF8E5M2})
      for (const int side : {16, 32}) atoms.push_back(scaled_mfma(side, input));
    for (const DType input : {F16, BF16, I8}) atoms.push_back(wmma(WmmaRepeated, input));
    for (const DType input : {F16, BF16, FP8E4M3, BF8E5M2, I8})
      atoms.push_back(wmma(WmmaHalved, input));
    for (const DType input : {F16, BF16, TF32, FP8E4M3, BF8E5M2, I8}) {
      atoms.push_back(mma_sync(input));
      for (int n = 8; n <= 256; n += n < 32 || input != I8 ? 8 : 16)
        atoms.push_back(wgmma(n, input));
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

const Atom& float32_atom(const Target& target) {
  static const std::vector<Atom> table = [] {
    std::vector atoms = {mfma(Feature::Mfma, 16, 4, F32), wmma(Feature::WmmaRepeated, BF16),
                         wmma(Feature::WmmaHalved, BF16), mma_sync(BF16)};
    for (Atom& atom : atoms) atom.input = F32;
    return atoms;
  }();
  for (const Atom& atom : table)
    if (target.has(atom.feature)) return atom;
  fail("{} has no matrix atom for f32.", target.name);
}

const Atom& find_atom(const Target& target, DType input, int m, int n, int k) {
  static const Atom plain = multiply_add();
  static const std::vector<Atom> few_rows = {turned(mma_sync(F16)), turned(mma_sync(BF16))};
  std::vector<const Atom*> atoms = atoms_of(target);
  for (const Atom& atom : few_rows)
    if (target.has(atom.feature)) atoms.push_back(&atom);
  if (target.wave_size == plain.threads) atoms.push_back(&plain);
  std::vector<std::string> shapes;
  for (const Atom* atom : atoms) {
    if (atom->input != input) continue;
    if (atom->m == m && atom->n == n && atom->k == k) return *atom;
    shapes.push_back(format("{}x{}x{}", atom->m, atom->n, atom->k));
  }
  if (shapes.empty()) fail("{} has no matrix atom for {}.", target.name, name(input));
  fail("{} has no {}x{}x{} atom for {}. Use one of {}.", target.name, m, n, k, name(input),
       join(shapes));
}

}  // namespace rocke
