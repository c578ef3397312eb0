// From sums to what a GEMM stores.
#pragma once

#include "kernels/gemm/function.h"
#include "kernels/gemm/parameters.h"
#include "kernels/gemm/rescue.h"

namespace rocke {

// One tile of one matrix of the batch.
struct GemmTile {
  tile::Point origin;  // in c
  Batch batch;
  ir::Value end;    // the first row that is not its matrix's or group's
  ir::Value blank;  // if given: whether it is in no group, and so is zero
  // See sections.h. Each limit that is given is where the tile is cut off.
  std::optional<GemmSection> section;
  tile::Point limits;
  // If given: an input's part in the piece at hand, if it has been fetched. See early_inputs.h.
  std::function<std::optional<tile::Tile>(int index, int half, const tile::Layout&)> fetched;

  tile::TensorView of(const tile::TensorView& matrices) const;
  // Its matrix of an input. `half` tells the bias of a gate from that of its values.
  tile::TensorView input(const GemmParameters& p, int index, int half = 0) const;
};

// `x` in the type of the result. One of 8 bits saturates.
tile::Tile as_result(const tile::Tile& x, DType dtype);

class GemmEpilogue {
 public:
  GemmEpilogue(const tile::Team& team, const GemmForm& form, const GemmParameters& parameters);

  // The first stage: the sums times alpha and the scales. `in_c` is where the result is in c. If
  // the form is gated, the sums are twice as wide as that.
  tile::Tile scaled(const GemmTile& job, const tile::Tile& sums, const tile::Point& in_c) const;
  // Whether that stage branches, and so is better done once than for each piece that is written.
  bool scales_whole_tiles() const;
  // The second, which ends with the activation.
  tile::Tile activated(const GemmTile& job, const tile::Tile& sums, const tile::Point& at) const;
  // The third.
  tile::Tile stored(const GemmTile& job, tile::Tile x, const tile::Point& at) const;
  // For a pass of training, in place of those two. First each half of the scaled sums, with its
  // bias and in c's type. Then, for a piece of those, c and the further results.
  std::vector<tile::Tile> rounded(const GemmTile& job, const tile::Tile& sums,
                                  const tile::Point& at) const;
  std::vector<tile::Tile> trained(const GemmTile& job, const std::vector<tile::Tile>& halves,
                                  const tile::Point& at) const;

  // For a kernel that changes the elements of a before it multiplies them: a rescue does the same.
  std::function<ir::Value(ir::Value row, ir::Value k, ir::Value stored)> change_a;

 private:
  bool is_exact() const { return form_.c.dtype == DType::I32; }
  tile::Point in_product(const tile::Point& at) const;
  tile::Tile fetch(const tile::TensorView& from, std::array<bool, 2> varies, tile::Layout layout,
                   tile::Point at) const;
  std::optional<tile::Tile> input(const GemmTile& job, int index, const tile::Tile& like,
                                  const tile::Point& at, int half = 0) const;
  bool only_scales() const;
  std::vector<Factor> divisors(const GemmTile& job, const tile::Tile& like,
                               const tile::Point& at) const;
  std::vector<Factor> scales(const GemmTile& job, const tile::Tile& sums,
                             const tile::Point& at) const;
  tile::Tile scaled_piece(const tile::Tile& sums, std::vector<Factor> factors) const;
  ir::Value exact_element(const GemmTile& job, ir::Value row, ir::Value column,
                          ir::Value wanted) const;
  tile::Tile rescued(const GemmTile& job, const tile::Tile& x, const tile::Point& at) const;
  tile::Tile linear(const GemmTile& job, tile::Tile sums, const tile::Point& at,
                    int half = 0) const;
  tile::Tile apply(const ElementFunction& function, const GemmTile& job, const tile::Tile& x,
                   const tile::Point& at) const;

  const tile::Team& team_;
  const GemmForm& form_;
  const GemmParameters& p_;
  std::optional<ElementFunction> function_;
};

}  // namespace rocke
