// Numbers that each hold for a block of a or b: scales and zero points.
#pragma once

#include <optional>

#include "kernels/gemm/formats.h"
#include "kernels/settings.h"

namespace rocke {

// Along k a block is a multiple of this.
inline constexpr int kBlockGrain = 16;
// The elements that share a scale in the microscaling formats.
inline constexpr int kMicroBlock = 32;

// In GemmForm::blocks and its kin. The scales of a and b have the index of their side.
enum BlockIndex : uint8_t { kScaleA, kScaleB, kZeroB, kBlockKinds };

struct BlockForm {
  GemmMatrix matrix;
  std::array<int, 2> block{};  // its rows and its length along k; 0 is all of them
  bool uniform = false;        // the rows of a tile are all in one block

  bool varies_along_k() const { return block[1] > 0; }
  bool is_micro() const {
    return matrix.dtype == DType::E8M0 && block == std::array{1, kMicroBlock};
  }
  auto operator<=>(const BlockForm&) const = default;
};

// "f32:r1:128x128:yes", or "none".
Setting block_setting(std::string_view key, std::optional<BlockForm>& form);
// "u4:r16:yes", where the last word says that it is packed; or "none".
Setting matrix_setting(std::string_view key, std::optional<GemmMatrix>& matrix);
// A type or size that a kernel cannot take is an error.
void check_blocks(const BlockForm& form, BlockIndex kind);

// As the host sees them.
struct BlockArgument {
  TensorArg matrix;  // a row for each block of rows
  std::array<int, 2> block{};

  BlockForm form() const { return {{matrix.dtype, matrix_form(matrix)}, block, block[0] == 0}; }
};

struct BlockView {
  BlockForm form;
  tile::TensorView table;

  // In bytes, from the table's start. Past the table's end its last entries repeat.
  ir::Value offset(ir::Value row, ir::Value k) const;
  // Who holds which of them, where `layout` has the rows along `axis`.
  tile::Layout layout_for(const tile::Layout& layout, int axis) const;
  // As stored, so that nothing waits for them yet: those at `k` for the rows from `first_row`,
  // which `layout` holds along `axis`. Past the table's end its last entries repeat.
  tile::Tile fetch(const tile::Team& team, const tile::Layout& layout, int axis,
                   ir::Value first_row, ir::Value k) const;
  // What fetch gave, as f32.
  tile::Tile values(const tile::Tile& fetched) const;
  // The values of a table that does not vary along k. Those past its end are ordinary numbers.
  tile::Tile outer_values(const tile::Team& team, const tile::Layout& layout, int axis,
                          ir::Value first_row) const;
  // The one for an element that exists, as f32. The table's extents are not used.
  ir::Value at(ir::Value row, ir::Value k) const;
};

}  // namespace rocke
