#include "lang/products.h"

#include <algorithm>

#include "kernels/common/checks.h"
#include "lang/interpreter.h"
#include "lang/tiles.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::lang {
namespace {

// Where the matrix units take no f32, plain multiply-adds do.
std::vector<const Atom*> atoms_for(const Target& target, DType input) {
  std::vector<const Atom*> atoms = atoms_of(target);
  std::erase_if(atoms, [&](const Atom* atom) { return atom->input != input; });
  if (atoms.empty() && input == DType::F32) atoms.push_back(&find_atom(target, input, 4, 8, 1));
  return atoms;
}

}  // namespace

bool can_run_asynchronously(const Target& target, const LoopProduct& product, int waves) {
  // A row of b in LDS has at least 32 bytes, whichever way it is stored.
  return waves % 4 == 0 && product.shape[1] % 16 == 0 &&
         std::ranges::any_of(atoms_for(target, product.dtype), [&](const Atom* atom) {
           return atom->asynchronous && product.shape[0] % atom->m == 0 &&
                  product.depth % atom->k == 0;
         });
}

const Atom& to_atom(const Context& context, const Object& sizes, DType input) {
  const Objects mnk = items_of(sizes);
  if (mnk.size() != 3) fail("an atom is (m, n, k).");
  const auto size = [&](size_t i) { return to_count(mnk[i], "an atom's size", 1, 256); };
  return find_atom(context.target(), input, size(0), size(1), size(2));
}

DType factor_type(const Target& target, DType input) {
  if (!atoms_for(target, input).empty()) return input;
  if (is_fp8(input)) return DType::BF16;
  if (input == DType::TF32) return DType::F32;
  fail<TypeError>("{} has no matrix instruction for {}. Convert the operands to f16, bf16 or f32.",
                  target.name, name(input));
}

std::array<int, 3> whole_atoms(const Context& context, DType input, std::array<int, 3> sizes) {
  std::array least = {INT32_MAX, INT32_MAX, INT32_MAX};
  for (const Atom* atom : atoms_for(context.target(), input))
    least = std::min(least, {atom->m, atom->n, atom->k});
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = round_up(sizes[i], least[i]);
  return sizes;
}

tile::MmaLayouts cover(Context& context, DType input, Shape block, int k, const Object& atom,
                       std::optional<int> asynchronous, Split split, bool large_atoms) {
  const int threads = context.team().threads();
  const Shape waves = context.inferences.waves;
  const std::vector<const Atom*> atoms = atom.is_none()
                                             ? atoms_for(context.target(), input)
                                             : std::vector{&to_atom(context, atom, input)};
  // ptxas needs one instruction's sums, and 32 more, within the registers that a thread starts
  // with.
  const Target& target = context.target();
  const int widest = 2 * (target.registers * target.simds * target.wave_size /
                              context.builder.definition().block_size -
                          32);
  const Atom* best = nullptr;
  Shape best_grid{};
  std::array<int, 5> best_score{};
  for (const Atom* each : atoms) {
    if (k % each->k != 0 ||
        (each->asynchronous && (!asynchronous || each->n % *asynchronous != 0 || each->n > widest)))
      continue;
    const int groups = threads % each->threads == 0 ? threads / each->threads : 0;
    for (int rows = 1; rows <= groups; ++rows) {
      for (int columns = 1; rows * columns <= groups; ++columns) {
        const bool all = rows * columns == groups;
        if (groups % (rows * columns) != 0 || block[0] % (rows * each->m) != 0 ||
            block[1] % (columns * each->n) != 0 ||
            (each->asynchronous && columns > 1 && waves[1] != 0) ||
            (waves[1] != 0 && (columns != waves[1] || !all)))
          continue;
        const int shared = split == Split::Rows      ? rows
                           : split == Split::Columns ? columns
                                                     : -(block[0] / rows + block[1] / columns);
        const std::array score = {each->asynchronous ? 1 : 0, rows * columns,
                                  each->asynchronous ? rows * 512 + each->n : shared,
                                  large_atoms ? each->m : -each->m, each->k};
        if (best && score <= best_score) continue;
        best = each;
        best_grid = {rows, columns};
        best_score = score;
      }
    }
  }
  if (best) return tile::MmaLayouts(*best, block, k, best_grid).with_copies_for(threads);
  fail(
      "a {}x{}x{} product does not divide among {} waves and atoms of {}x{}x{} on {}. Use a larger "
      "tile, or other waves().",
      block[0], block[1], k, threads / context.target().wave_size, atoms[0]->m, atoms[0]->n,
      atoms[0]->k, context.target().name);
}

Block zero_padded(Context& context, const Block& block, Shape shape) {
  if (shape == block.shape) return block;
  const tile::Team& team = context.team();
  ir::Builder& b = context.builder;
  const Tile tile = in_registers(context, block).held;
  const int mark = b.lds_mark();
  const auto layout = tile::SharedLayout::plain(shape, 1, block.dtype);
  const tile::SharedTile buffer{b.allocate_lds(layout.size_bytes()), 0, layout};
  const Layout usual = usual_layout(context, shape, block.dtype);
  store(team, buffer, Tile::filled(usual, b.zero(block.dtype), 1));
  team.sync();
  store(team, buffer, tile);
  team.sync();
  Block padded = at_site(context, usual, 2, LayoutPriority::Any,
                         [&](const Layout& wanted) { return load(team, buffer, wanted); });
  team.sync();
  b.release_lds(mark);
  return padded;
}

}  // namespace rocke::lang
