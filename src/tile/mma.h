// A team's matrix product, c[m, n] += a[m, k] b[n, k], made of one atom repeated.
#pragma once

#include <optional>
#include <variant>

#include "tile/shared.h"

namespace rocke::tile {

using Operand = std::variant<SharedTile, Tile>;

// Read as `layout` if it is in LDS, and otherwise as it is.
Tile in_registers(const Team& team, const Operand& operand, const Layout& layout);

// An operand of a scaled atom.
struct ScaledOperand {
  Tile bytes;                  // in the layout bytes_of()
  DType format;                // an OCP 8-bit float, or FP4E2M1 for two in a byte
  std::optional<Tile> scales;  // E8M0, in the layout scales_of(); else they are 1
};

// How an atom covers a block: the layouts alone, which need no kernel.
class MmaLayouts {
 public:
  // `grid` counts the atom's thread groups (waves, or groups of four for wgmma) along m and n.
  // They interleave, so the block divides into pieces along both axes.
  // `k_run` is how many consecutive k a lane takes, where the atom leaves a choice; 0 is 16 bytes.
  // With an earlier product's c().run_length(1, 16), that c can be a with no traffic between lanes.
  MmaLayouts(const Atom& atom, Shape block, int k, Shape grid, int k_run = 0);

  // Where a lane gets four neighbouring columns from an atom, this deals the rows of b to pairs of
  // atoms so that it gets eight, which it stores at once. Otherwise it changes nothing.
  MmaLayouts with_paired_columns() const;
  // The row of b that such dealing puts where this one would have been.
  Value paired_row(Value row) const;
  // Deals the rows of a (0) or b (1) to a wave's atoms in turn, so that a lane has neighbouring
  // ones. It can then read them at once from a tile whose k does not run along the rows of LDS.
  MmaLayouts with_neighbouring_rows(int side) const;
  // For a team with more threads than the grid has. The other waves repeat the same work.
  MmaLayouts with_copies_for(int threads) const;

  const Atom& atom() const { return *atom_; }
  Shape grid() const { return grid_; }
  int threads() const { return c_.thread_count(); }
  // How an operand in LDS is read into registers; nothing for an atom that reads LDS itself.
  std::optional<Layout> a() const { return atom_->asynchronous ? std::nullopt : operands_[0]; }
  const std::optional<Layout>& b() const { return operands_[1]; }
  // Every atom can take a from registers.
  Layout a_in_registers() const { return operands_[0].value_or(Layout()); }
  const Layout& c() const { return c_; }
  // For a scaled atom: the bytes of a (0) or b (1), and their scales.
  Layout bytes_of(int side, DType format) const;
  Layout scales_of(int side) const;
  // The same slots, from a table whose rows are already in the order of paired_row.
  Layout dealt_scales_of(int side) const;

 protected:
  Layout in_runs(int side, int run, int length) const;
  Layout paired(const Layout& layout, int axis) const;

  const Atom* atom_;
  int k_;
  int k_slice_;  // what one round of LDS reads covers
  Shape grid_;
  Shape repeats_;
  // AMD's atoms give a lane consecutive rows of c. With a and b exchanged they give it consecutive
  // columns, which it can store at once.
  bool exchanged_;
  bool paired_ = false;
  std::array<std::optional<Layout>, 2> operands_;
  Layout c_;
};

class Mma : public MmaLayouts {
 public:
  // With `interleave`, AMD's scheduler is asked to spread the LDS reads among the products.
  Mma(const Team& team, const MmaLayouts& layouts, bool interleave = false);

  Tile zeros() const;
  // With an asynchronous atom this only starts the product, and the result may go to nothing but
  // another product or `result`.
  Tile operator()(const Operand& a, const Operand& b, const Tile& c) const;
  // The product alone.
  Tile operator()(const Operand& a, const Operand& b) const;
  // The same, in the registers of an earlier result that is done with. Left to itself, ptxas may
  // place an asynchronous atom's two results so that they overlap in part, and spill.
  Tile in_place_of(const Tile& spent, const Operand& a, const Operand& b) const;
  // The product alone, one chunk of c after another, on an atom that is not asynchronous. After
  // each instruction `next` is told the chunk, its sum so far, and how many instructions it still
  // takes.
  using Progress = std::function<void(int chunk, Value sum, int left)>;
  void by_chunks(const Operand& a, const Operand& b, const Progress& next) const;
  Tile scaled(const ScaledOperand& a, const ScaledOperand& b, const Tile& c) const;
  // Waits for all products that were started but the last `running`.
  Tile result(const Tile& c, int running = 0) const;

 private:
  Tile slice(int side, const Operand& operand, int first_k) const;
  Value describe(int side, const SharedTile& tile, Coord origin) const;
  void multiply(const Operand& a, const Operand& b, std::vector<Value>& sums) const;
  void multiply_terms(const Operand& a, const Operand& b, std::vector<Value>& sums) const;
  void start(const Operand& a, const Operand& b, std::vector<Value>& sums, bool keep) const;

  const Team& team_;
  Opcode op_;
  bool interleave_;
  Value group_;
};

}  // namespace rocke::tile
