#include "kernels/gemm/formats.h"

#include <algorithm>
#include <cmath>

#include "ir/narrow.h"
#include "kernels/common/alignment.h"
#include "kernels/common/views.h"
#include "kernels/gemm/nested.h"
#include "kernels/operation.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;
using ir::Type;

int inner_axis(const TensorArg& matrix) {
  const Extents& strides = matrix.strides;
  if (strides[0] == 1 || strides[1] == 1) return strides[1] == 1 ? 1 : 0;
  return std::abs(strides[1]) <= std::abs(strides[0]) ? 1 : 0;
}

Value as(Value value, DType element) { return bitcast(value, value.type().with_element(element)); }

Value widened(Value bytes) {
  return bytes.builder->op(Opcode::Zext, {bytes}, {}, bytes.type().with_element(DType::I32));
}

Value from_codes(Value codes, DType format) {
  if (format == DType::E8M0)
    return as(select(equal(codes, 255), 0x7FC00000, max(codes << 23, 1 << 22)), DType::F32);
  codes = codes & ((1 << bits(format)) - 1);
  if (!is_integer(format)) return ir::decode(codes, ir::minifloat(format));
  return convert(format == DType::I4 ? (codes ^ 8) - 8 : codes, DType::F32);
}

// A 4-bit integer in the low bits of a float whose last place is 1 needs only a subtraction, and
// that works on two at once.
Value pair_pattern(Builder& b, DType format, DType to) {
  const int pattern = (to == DType::F16 ? 0x6400 : 0x4300) | (format == DType::I4 ? 8 : 0);
  const Value both = b.integer(int64_t{pattern} * 0x10001);
  if (!b.target()->has(Feature::Ptx)) return both;
  // ptxas makes one instruction of the mask and the pattern only if it does not know one of them.
  return both | b.op(Opcode::Opaque, {b.op(Opcode::GridDimX)}) >> 31;
}

Value integer_pair(Value byte, Value pattern, DType format, DType to, Value zero) {
  const double offset = (to == DType::F16 ? 1024 : 128) + (format == DType::I4 ? 8 : 0);
  const Value pair = bitcast((byte * 0x1001 & 0x000F000F) ^ pattern, Type::vector(to, 2));
  if (!zero) return pair - offset;
  if (to == DType::F16) return pair - splat(convert(zero + offset, to), 2);
  // bf16 lacks the odd numbers past 256, so those ask for a rescue of the sums.
  return pair - splat(convert(select(zero > 256 - offset, double{NAN}, zero + offset), to), 2);
}

}  // namespace

Value exactly(Value x, DType to) {
  if (to != DType::BF16) return convert(x, to);
  return as(convert(as(x, DType::I32) >> 16, DType::I16), to);
}

std::string_view name(Nested nested) {
  return std::array{"none", "planar_q4_k", "planar_q6_k"}.at(static_cast<size_t>(nested));
}

GemmMatrix format_of(const Call& call, int side) {
  const std::string_view port = side == 0 ? "a" : "b";
  return weight_format(call, port, port);
}

GemmMatrix weight_format(const Call& call, std::string_view port, std::string_view prefix) {
  const DType held = call[port].dtype;
  const std::string option = format("{}_format", prefix), nested = format("{}_nested", prefix);
  if (std::ranges::count(call.operation().options, nested, &OptionInfo::name) && call.has(nested)) {
    GemmMatrix matrix{DType::U4, {}, true};
    for (const Nested each : {Nested::Q4K, Nested::Q6K})
      if (normalized(call.get<std::string>(nested)) == name(each)) matrix.nested = each;
    if (matrix.nested == Nested::None || call.has(option))
      fail("{} is planar_q4_k or planar_q6_k, in place of {}.", nested, option);
    if (held != DType::U8)
      fail<TypeError>("{} must hold uint8 to be {}, not {}.", port, name(matrix.nested),
                      numpy_name(held));
    return matrix;
  }
  const bool pairs = held == DType::FP4E2M1X2;
  if (!call.has(option)) {
    if (held == DType::U8)
      fail<TypeError>("{} holds uint8. If those are pairs of 4-bit elements, give {}.", port,
                      option);
    return {pairs ? DType::FP4E2M1 : held, {}, pairs};
  }
  auto named = call.get<DType>(option);
  if (named == DType::FP4E2M1X2) named = DType::FP4E2M1;  // PyTorch has no other name for it
  if (named == DType::I8 && held == named && port != "a") return {.dtype = held, .rounded = true};
  if (bits(named) != 4 ||
      (pairs ? named != DType::FP4E2M1 : held != DType::U8 && held != DType::I8))
    fail<TypeError>(
        "{3} is int4, uint4 or float4_e2m1fn, and says that {0} holds bytes with two such{4}; "
        "here it is {1}, and {0} holds {2}.",
        port, numpy_name(named), numpy_name(held), option,
        port == "a" ? "" : ", or it is int8 for a weight of int8");
  return {named, {}, true};
}

int64_t depth_of(const GemmMatrix& matrix, int64_t units) {
  if (matrix.nested == Nested::None) return units * matrix.per_unit();
  const int64_t k = units / block_bytes(matrix.nested) * kNestedBlock;
  return nested_row_bytes(matrix.nested, k) == units ? k : -1;
}

Setting packing_setting(std::string_view key, GemmMatrix& matrix) {
  const auto show = [key, &matrix]() -> std::string {
    if (matrix.rounded) return "rounded";
    return matrix.nested == Nested::None ? Setting(key, matrix.packed).show()
                                         : std::string(name(matrix.nested));
  };
  const auto read = [key, &matrix](std::string_view text) {
    int choice = 0;
    Setting(key, choice, {"rounded", "no", "yes", name(Nested::Q4K), name(Nested::Q6K)}).read(text);
    matrix.rounded = choice == 0;
    matrix.packed = choice > 1;
    matrix.nested = static_cast<Nested>(std::max(choice - 2, 0));
  };
  return {key, show, read};
}

TensorArg transposed(const TensorArg& matrix) {
  return permuted(matrix, {1, 0, kOuterBatch, kInnerBatch});
}

void normalize_strides(TensorArg& matrix) {
  const Extents& shape = matrix.shape;
  if (shape[0] > 1 && shape[1] > 1) return;
  // A vector is one row if it is contiguous, and rows of one element if not.
  const int along = shape[0] > 1 ? 0 : 1;
  const int inner = shape[along] <= 1 || matrix.strides[along] == 1 ? along : 1 - along;
  matrix.strides[inner] = 1;
  matrix = with_pitch(std::move(matrix), 1 - inner, inner);
}

tile::MemoryForm matrix_form(const TensorArg& matrix) {
  const int inner = inner_axis(matrix);
  return form_of(matrix, 1 - inner, inner);
}

bool matrix_fits_tma(const TensorArg& matrix) {
  const int inner = inner_axis(matrix);
  // Only the batch axes may broadcast.
  return fits_tma(matrix, inner, true) && matrix.stride(1 - inner) >= matrix.size(inner);
}

tile::TensorView matrix_at(tile::TensorView matrices, const Batch& batch) {
  matrices.map_batch = batch;
  for (int axis = 0; matrices.rank() > 2; ++axis) {
    const ir::Value stride = matrices.strides[2];
    matrices = matrices.at(2, batch[axis]);
    // See MapForm::broadcasts.
    matrices.map_batch[axis] = select(equal(stride, 0), 0, batch[axis]);
  }
  return matrices;
}

void check_matrix(std::string_view what, const GemmMatrix& matrix) {
  check_form(what, matrix.memory, matrix.dtype);
  if (matrix.packed && bits(matrix.dtype) != 4)
    fail("only 4-bit elements are packed, not {}.", name(matrix.dtype));
  if (matrix.rounded && matrix.dtype != DType::I8)
    fail("rounded is for int8, not {}.", name(matrix.dtype));
  if (matrix.nested != Nested::None && matrix.dtype != DType::U4)
    fail("the codes of {} are u4, not {}.", name(matrix.nested), name(matrix.dtype));
}

bool is_narrow(DType type) {
  return is_fp8(type) || type == DType::I8 || bits(type) == 6 || bits(type) == 4;
}

bool are_akin(DType a, DType b) {
  return a == b || (is_fp8(a) && is_fp8(b) && (a < DType::FP8E4M3FNUZ) == (b < DType::FP8E4M3FNUZ));
}

Value value_of(Value stored, DType format) {
  return storage_type(format) == format ? convert(stored, DType::F32)
                                        : from_codes(widened(stored), format);
}

Layout packed_layout(const Layout& elements) {
  const auto halved = [](Digits digits) {
    for (Digit& digit : digits)
      if (digit.axis == 1 && digit.step > 0) (digit.step == 1 ? digit.size : digit.step) /= 2;
    return digits;
  };
  return {halved(elements.threads()), halved(elements.slots())};
}

Tile decoded(const Tile& stored, const GemmMatrix& matrix, const Layout& layout, DType to,
             const Tile* zeros) {
  const Target& target = *stored.chunks()[0].builder->target();
  const bool in_pairs =
      is_int4(matrix.dtype) &&
      (to == DType::F16 || (to == DType::BF16 && target.has(Feature::PackedBf16)));
  const int units = 2 / matrix.per_unit();
  // Bytes are taken out of whole words, since LLVM gives each element of a byte vector a register.
  const bool by_words = stored.width() % 4 == 0;
  const auto byte_at = [&](int slot) {
    if (!by_words) return widened(stored.slots(slot, 1));
    const Value words = bitcast(stored.chunks()[slot / stored.width()],
                                Type::vector(DType::I32, stored.width() / 4));
    return ir::slice(words, slot % stored.width() / 4) >> (slot % 4 * 8) & 0xFF;
  };
  Value pattern;
  if (matrix.packed && in_pairs)
    pattern = pair_pattern(*stored.chunks()[0].builder, matrix.dtype, to);
  std::vector<Value> pairs;
  for (int slot = 0; slot < stored.layout().slot_count(); slot += units) {
    Value zero;
    if (zeros)
      zero = zeros->slots(zeros->layout().slot_at({place(stored.layout().slots(), slot)[0], 0}), 1);
    if (matrix.packed && in_pairs) {
      pairs.push_back(integer_pair(byte_at(slot), pattern, matrix.dtype, to, zero));
      continue;
    }
    const Value pair =
        matrix.packed
            ? from_codes(ir::pack(std::array{byte_at(slot), byte_at(slot) >> 4}), matrix.dtype)
            : value_of(stored.slots(slot, 2), matrix.dtype);
    pairs.push_back(exactly(zero ? pair - splat(zero, 2) : pair, to));
  }
  return {layout, std::move(pairs)};
}

}  // namespace rocke
