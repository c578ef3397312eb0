// The matrices that a GEMM reads: their axes, their number formats, and the exact conversion of
// those to the formats that an atom takes.
#pragma once

#include "kernels/common/checks.h"
#include "kernels/settings.h"
#include "kernels/signature.h"
#include "tile/memory_form.h"
#include "tile/tile.h"

namespace rocke {

// Every matrix of a GEMM is a tensor of [rows, columns, outer batch, inner batch]. Two batch axes
// cover most views without a copy, and a kernel for one matrix takes only the first two axes.
inline constexpr int kOuterBatch = 2, kInnerBatch = 3, kBatchedRank = 4;

TensorArg transposed(const TensorArg& matrix);
// The stride of an axis of length 1 means nothing, and frameworks leave anything there. This gives
// such rows and columns the strides that allow the most.
void normalize_strides(TensorArg& matrix);

// These two take the axis whose elements are closest together for the inner one.
tile::MemoryForm matrix_form(const TensorArg& matrix);
bool matrix_fits_tma(const TensorArg& matrix);

// A place along the outer and the inner batch axis.
using Batch = std::array<ir::Value, 2>;

tile::TensorView matrix_at(tile::TensorView matrices, const Batch& batch);

// Weights whose rows hold their own scales. See nested.h.
enum class Nested : uint8_t { None, Q4K, Q6K };

std::string_view name(Nested nested);
// Of 256 weights.
inline int block_bytes(Nested nested) { return nested == Nested::Q4K ? 144 : 210; }

// What a kernel assumes of one matrix.
struct GemmMatrix {
  DType dtype = DType::F16;
  tile::MemoryForm memory;  // of the stored units, which are bytes if it is packed
  bool packed = false;      // two 4-bit neighbours along k share a byte, the first in its low bits
  Nested nested = Nested::None;  // if so, it is packed uint4 too, and its rows go on past those
  bool rounded =
      false;  // int8 that may be rounded to 16 bits with its scale, as 4-bit integers may

  int per_unit() const { return packed ? 2 : 1; }
  // Its rows are near, and in pieces of the widest access.
  bool is_aligned() const {
    return !memory.far && memory.width * bytes(dtype) == tile::kChunkBytes;
  }
  auto operator<=>(const GemmMatrix&) const = default;
};

// Refuses a width or a packing that its type cannot have. `what` names it.
void check_matrix(std::string_view what, const GemmMatrix& matrix);

// The format of a call's a (0) or b (1), with no memory form.
GemmMatrix format_of(const Call& call, int side);
// That of any port, by the options `prefix`_format and, if the op has it, `prefix`_nested.
GemmMatrix weight_format(const Call& call, std::string_view port, std::string_view prefix);
// The elements in a row of so many stored units, or -1 if no row has that many.
int64_t depth_of(const GemmMatrix& matrix, int64_t units);
// Its `packed`, `nested` and `rounded` as one word: "no", "yes", the nested format or "rounded".
Setting packing_setting(std::string_view key, GemmMatrix& matrix);

inline bool is_int4(DType type) { return type == DType::I4 || type == DType::U4; }
// Whether its exponents are float32's, so that a product with it can leave that range.
inline bool has_full_range(DType type) { return type == DType::BF16 || type == DType::F32; }
// int8, and the floats and integers below 16 bits. f16 and bf16 both hold all their values.
bool is_narrow(DType type);
// Whether one atom multiplies the two: they are the same, or 8-bit floats of one family.
bool are_akin(DType a, DType b);

// The numbers that stored elements stand for, as f32.
ir::Value value_of(ir::Value stored, DType format);

// For an f32 that `to` holds. Few targets can round to bf16 in one instruction.
ir::Value exactly(ir::Value x, DType to);

// The layout of the bytes of a tile that is packed along axis 1.
tile::Layout packed_layout(const tile::Layout& elements);

// The stored units of `matrix`, held as `layout` holds its elements, as `to`: f32, f16 or bf16.
// `zeros` are one f32 for each row, and are subtracted.
tile::Tile decoded(const tile::Tile& stored, const GemmMatrix& matrix, const tile::Layout& layout,
                   DType to, const tile::Tile* zeros = nullptr);

}  // namespace rocke
