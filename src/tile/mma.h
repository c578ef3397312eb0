// A team's matrix product, c[m, n] += a[m, k] b[n, k], made of one atom repeated.
#pragma once

#include <optional>
#include <variant>

#include "tile/shared.h"

namespace rocke::tile {

using Operand = std::variant<SharedTile, Tile>;

// How an atom covers a block: the layouts alone, which need no kernel.
class MmaLayouts {
 public:
  // `grid` counts the atom's thread groups (waves, or groups of four for wgmma) along m and n.
  // They interleave, so the block divides into pieces along both axes.
  MmaLayouts(const Atom& atom, Shape block, int k, Shape grid);

  const Atom& atom() const { return *atom_; }
  int threads() const { return c_.thread_count(); }
  // In registers; nothing for an atom that reads LDS itself.
  const std::optional<Layout>& a() const { return operands_[0]; }
  const std::optional<Layout>& b() const { return operands_[1]; }
  const Layout& c() const { return c_; }

 protected:
  const Atom* atom_;
  int k_;
  int k_slice_;  // what one round of LDS reads covers
  Shape grid_;
  Shape repeats_;
  // AMD's atoms give a lane consecutive rows of c. With a and b exchanged they give it consecutive
  // columns, which it can store at once.
  bool exchanged_;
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
  // Waits for the products that were started.
  Tile result(const Tile& c) const;

 private:
  Tile slice(int side, const Operand& operand, int first_k) const;
  Value describe(int side, const SharedTile& tile, Coord origin) const;
  void multiply(const Operand& a, const Operand& b, std::vector<Value>& sums) const;
  void start(const SharedTile& a, const SharedTile& b, std::vector<Value>& sums) const;

  const Team& team_;
  Opcode op_;
  bool interleave_;
  Value group_;
};

}  // namespace rocke::tile
