// The matrix instructions: MFMA and sparse MFMA on CDNA, and WMMA on RDNA. An instruction's name
// gives its shape and types, and the GPU gives the lane that holds each element.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

#include "emulator/isa/binder.h"
#include "emulator/isa/matrix_math.h"
#include "emulator/workgroup.h"

namespace rocke::emu {
namespace {

struct Element {
  enum class Kind : uint8_t { F64, F32, Xf32, F16, Bf16, Tiny, Integer };
  Kind kind = Kind::F32;
  unsigned bits = 32;
  FloatFormat format = kF32;
};
using Kind = Element::Kind;

Element tiny(const FloatFormat& format) {
  return {Kind::Tiny, static_cast<unsigned>(format.bits()), format};
}

std::optional<Element> parse_element(std::string_view name, const Arch& arch) {
  if (name == "f64") return Element{Kind::F64, 64};
  if (name == "f32") return Element{Kind::F32, 32};
  if (name == "xf32") return Element{Kind::Xf32, 32};
  if (name == "f16") return Element{Kind::F16, 16, kF16};
  if (name == "bf16") return Element{Kind::Bf16, 16, kBf16};
  if (name == "fp8") return tiny(arch.has(Trait::FnuzFp8) ? kFp8Fnuz : kFp8);
  if (name == "bf8") return tiny(arch.has(Trait::FnuzFp8) ? kBf8Fnuz : kBf8);
  if (name == "i32") return Element{Kind::Integer, 32};
  if (name == "i8" || name == "iu8") return Element{Kind::Integer, 8};
  if (name == "iu4") return Element{Kind::Integer, 4};
  return std::nullopt;
}

// A or B.
struct Factor {
  Element element;
  uint16_t reg = 0;
  int items = 0;                  // in a lane
  std::vector<float> values;      // of each bit pattern, for elements of 8 bits or fewer
  std::array<bool, 2> negated{};  // even and odd items
  std::optional<Source> scale;
  unsigned scale_shift = 0;
  std::vector<uint16_t> place;  // of each k, for the first row or column
  int width = 0;                // rows of A or columns of B
};

// As many as the largest operand has: 32 items in 64 lanes.
template <class T>
using Items = std::array<T, 32 * kRow>;

struct MatrixOperation {
  Factor a, b;
  Element sum;
  Source c;
  uint16_t d = 0;
  int d_items = 0;
  bool packed = false;  // two 16-bit results a register, and not one in the half that `shift` picks
  unsigned shift = 0;
  bool negate_c = false, abs_c = false, saturate = false;
  int b_pattern = 0;  // blgp
  std::vector<MatrixBlock> blocks;
  // A sparse A keeps two of every four k. This register says which, in two bits for each item.
  std::optional<uint16_t> positions;
  unsigned positions_shift = 0;

  void run_narrow(Wave& wave) const;
  template <class T>
  void run_wide(Wave& wave) const;
};

void unpack_small(const Factor& factor, const uint32_t* reg, float* items) {
  const unsigned bits = factor.element.bits;
  const auto mask = static_cast<uint32_t>(low_bits(bits));
  for (unsigned item = 0; item < static_cast<unsigned>(factor.items); ++item) {
    const uint32_t* words = reg + item * bits / 32 * kRow;
    const unsigned shift = item * bits % 32;
    const bool straddles = shift + bits > 32;
    for (int lane = 0; lane < kRow; ++lane) {
      const uint32_t field =
          words[lane] >> shift | (straddles ? words[kRow + lane] << (32 - shift) : 0);
      items[item * kRow + lane] = factor.values[field & mask];
    }
  }
}

void unpack(Wave& wave, const Factor& factor, float* __restrict items) {
  const uint32_t* __restrict reg = wave.v(factor.reg);
  const Kind kind = factor.element.kind;
  if (kind == Kind::F16) {
    for (ptrdiff_t i = 0; i < factor.items / 2; ++i)
      unpack_f16(reg + i * kRow, items + 2 * i * kRow);
  } else if (kind == Kind::Bf16) {
    for (ptrdiff_t i = 0; i < factor.items / 2; ++i) {
      for (int lane = 0; lane < kRow; ++lane) {
        items[2 * i * kRow + lane] = as_float(reg[i * kRow + lane] << 16);
        items[(2 * i + 1) * kRow + lane] = as_float(reg[i * kRow + lane] & 0xffff0000);
      }
    }
  } else if (factor.element.bits == 32) {
    // xf32 keeps ten bits of fraction, and truncates.
    const uint32_t kept = kind == Kind::Xf32 ? 0xffffe000 : ~0U;
    for (int i = 0; i < factor.items * kRow; ++i) items[i] = as_float(reg[i] & kept);
  } else {
    unpack_small(factor, reg, items);
  }
  if (factor.negated[0] || factor.negated[1])
    for (int i = 0; i < factor.items * kRow; ++i)
      items[i] = factor.negated[i / kRow % 2] ? -items[i] : items[i];
}

void unpack(Wave& wave, const Factor& factor, double* items) {
  const uint32_t* reg = wave.v(factor.reg);
  for (int lane = 0; lane < kRow; ++lane) {
    const auto value = std::bit_cast<double>(reg[lane] | uint64_t{reg[kRow + lane]} << 32);
    items[lane] = factor.negated[0] ? -value : value;
  }
}

// blgp replaces B's groups of 16 lanes with others.
void rearrange(float* items, int count, int pattern) {
  static constexpr int kGroups[8][4] = {{0, 1, 2, 3}, {0, 1, 0, 1}, {2, 3, 2, 3}, {1, 2, 3, 0},
                                        {0, 0, 0, 0}, {1, 1, 1, 1}, {2, 2, 2, 2}, {3, 3, 3, 3}};
  for (float* item = items; pattern != 0 && item < items + count * kRow; item += kRow) {
    std::array<float, kRow> old;
    std::copy_n(item, kRow, old.begin());
    for (int lane = 0; lane < kRow; ++lane)
      item[lane] = old[kGroups[pattern][lane / 16] * 16 + lane % 16];
  }
}

// The word of C that holds item `item`, or its low word.
uint32_t c_word(Wave& wave, const Source& c, int index, int lane) {
  return c.kind == Source::Kind::Vector ? wave.v(c.reg + index)[lane]
                                        : static_cast<uint32_t>(c.scalar(wave));
}

void multiply_exactly(const MatrixOperation& op, const MatrixBlock& block, const float* a,
                      const float* b, float* d) {
  const size_t depth = block.a_k.size();
  const size_t group = std::min<size_t>(128 / op.a.element.bits, depth);
  std::array<float, 16> row, column;
  for (size_t i = 0; i < block.a_row.size(); ++i) {
    for (int j = 0; j < block.columns; ++j) {
      float& sum = d[block.d_row[i] + j];
      for (size_t first = 0; first < depth; first += group) {
        for (size_t k = 0; k < group; ++k) {
          row[k] = a[block.a_row[i] + block.a_k[first + k]];
          column[k] = b[block.b_k[first + k] + j];
        }
        sum = exact_dot({row.data(), group}, op.a.element.format, {column.data(), group},
                        op.b.element.format, sum);
      }
    }
  }
}

// Each 32 elements of k have a scale for each row of A and each column of B, held by the lane
// that holds those elements when they have four bits.
void multiply_scaled(Wave& wave, const MatrixOperation& op, const float* a, const float* b,
                     float* d) {
  const auto scale = [&](const Factor& factor, size_t part, size_t i) {
    return decode_scale(factor.scale->at(wave, static_cast<int>(part * factor.width + i)) >>
                        factor.scale_shift);
  };
  const size_t width = op.a.width;
  for (size_t part = 0; part < op.blocks.size(); ++part) {
    const MatrixBlock& block = op.blocks[part];
    Items<float> partial;
    std::fill_n(partial.begin(), op.d_items * kRow, 0);
    multiply_narrow(block, a, b, partial.data());
    std::array<double, 32> b_scales;
    for (size_t j = 0; j < width; ++j) b_scales[j] = scale(op.b, part, j);
    for (size_t i = 0; i < width; ++i) {
      const double a_scale = scale(op.a, part, i);
      for (size_t j = 0, at = block.d_row[i]; j < width; ++j, ++at)
        d[at] = static_cast<float>(d[at] + partial[at] * a_scale * b_scales[j]);
    }
  }
}

void multiply_sparse(Wave& wave, const MatrixOperation& op, const float* a, const float* b,
                     float* d) {
  const MatrixBlock& block = op.blocks.front();
  const uint32_t* positions = wave.v(*op.positions);
  for (size_t i = 0; i < block.a_row.size(); ++i) {
    std::array<float, 32> sums{};
    for (size_t kept = 0; kept < op.a.place.size(); ++kept) {
      const size_t at = block.a_row[i] + op.a.place[kept];
      const size_t k =
          kept / 2 * 4 + (positions[at % kRow] >> op.positions_shift >> at / kRow * 2 & 3);
      for (int j = 0; j < block.columns; ++j) sums[j] += a[at] * b[op.b.place[k] + j];
    }
    for (int j = 0; j < block.columns; ++j) d[block.d_row[i] + j] += sums[j];
  }
}

// Everything whose products are exact in float: 8-bit integers' sums are too.
void MatrixOperation::run_narrow(Wave& wave) const {
  alignas(64) Items<float> a_items, b_items, d_values;
  unpack(wave, a, a_items.data());
  unpack(wave, b, b_items.data());
  rearrange(b_items.data(), b.items, b_pattern);

  const int count = d_items * static_cast<int>(kRow);
  const auto register_of = [&](int i) { return static_cast<int>(i / kRow / (packed ? 2 : 1)); };
  const auto shift_of = [&](int i) {
    return packed ? static_cast<unsigned>(i / kRow % 2 * 16) : shift;
  };
  if (sum.kind == Kind::Integer) {
    std::fill_n(d_values.begin(), count, 0);
  } else if (sum.bits == 16) {
    const bool constant = c.kind != Source::Kind::Vector;
    for (int i = 0; i < count; ++i)
      d_values[i] = decode_float(
          c_word(wave, c, register_of(i), i % kRow) >> (constant ? 0 : shift_of(i)), sum.format);
  } else if (c.kind == Source::Kind::Vector) {
    std::memcpy(d_values.data(), wave.v(c.reg), count * sizeof(float));
  } else {
    std::fill_n(d_values.begin(), count, as_float(c_word(wave, c, 0, 0)));
  }
  for (int i = 0; abs_c && i < count; ++i) d_values[i] = std::fabs(d_values[i]);
  for (int i = 0; negate_c && i < count; ++i) d_values[i] = -d_values[i];

  const bool exact = wave.group->dispatch.options.exact && sum.kind != Kind::Integer;
  if (a.scale) {
    multiply_scaled(wave, *this, a_items.data(), b_items.data(), d_values.data());
  } else if (positions) {
    if (exact) unsupported("the rounding of sparse products is not known. Leave `exact` off");
    multiply_sparse(wave, *this, a_items.data(), b_items.data(), d_values.data());
  } else if (exact) {
    for (const MatrixBlock& block : blocks)
      multiply_exactly(*this, block, a_items.data(), b_items.data(), d_values.data());
  } else {
    for (const MatrixBlock& block : blocks)
      multiply_narrow(block, a_items.data(), b_items.data(), d_values.data());
  }

  uint32_t* result = wave.v(d);
  if (sum.kind == Kind::Integer) {
    Items<uint32_t> totals;
    using Limits = std::numeric_limits<int32_t>;
    for (int i = 0; i < count; ++i) {
      const int64_t total = static_cast<int32_t>(c_word(wave, c, register_of(i), i % kRow)) +
                            static_cast<int64_t>(d_values[i]);
      totals[i] = static_cast<uint32_t>(
          saturate ? std::clamp<int64_t>(total, Limits::min(), Limits::max()) : total);
    }
    std::copy_n(totals.begin(), count, result);
  } else if (sum.bits == 16) {
    for (int i = 0; i < count; ++i) {
      uint32_t& word = result[register_of(i) * kRow + i % kRow];
      word = (word & ~(0xffffU << shift_of(i))) | encode_float(d_values[i], sum.format)
                                                      << shift_of(i);
    }
  } else {
    std::memcpy(result, d_values.data(), count * sizeof(float));
  }
}

// f32 and f64 are a chain of fused multiply-adds.
template <class T>
void MatrixOperation::run_wide(Wave& wave) const {
  constexpr int kWords = sizeof(T) / 4;
  Items<T> a_items, b_items, d_values;
  unpack(wave, a, a_items.data());
  unpack(wave, b, b_items.data());
  if constexpr (kWords == 1) {
    rearrange(b_items.data(), b.items, b_pattern);
    // Of all products, only those of f32 follow MODE, and only in flushing A and B.
    for (int lane = 0; (wave.mode >> 4 & 1) == 0 && lane < kRow; ++lane)
      for (T* item : {&a_items[lane], &b_items[lane]})
        if (std::fpclassify(*item) == FP_SUBNORMAL) *item = std::copysign(T{0}, *item);
  }
  const auto word = [](uint32_t* reg, int i, int w) -> uint32_t& {
    return reg[(i / kRow * kWords + w) * kRow + i % kRow];
  };
  for (int i = 0; i < d_items * kRow; ++i) {
    uint64_t bits = c.kind == Source::Kind::Vector ? 0 : c.scalar(wave);
    for (int w = 0; c.kind == Source::Kind::Vector && w < kWords; ++w)
      bits |= uint64_t{word(wave.v(c.reg), i, w)} << 32 * w;
    std::memcpy(&d_values[i], &bits, sizeof(T));
    if (negate_c) d_values[i] = -d_values[i];
  }
  for (const MatrixBlock& block : blocks) {
    for (size_t i = 0; i < block.a_row.size(); ++i) {
      T* row = &d_values[block.d_row[i]];
      for (size_t k = 0; k < block.a_k.size(); ++k)
        for (int j = 0; j < block.columns; ++j)
          row[j] =
              std::fma(a_items[block.a_row[i] + block.a_k[k]], b_items[block.b_k[k] + j], row[j]);
    }
  }
  for (int i = 0; i < d_items * kRow; ++i) {
    const auto words = std::bit_cast<std::array<uint32_t, kWords>>(d_values[i]);
    for (int w = 0; w < kWords; ++w) word(wave.v(d), i, w) = words[w];
  }
}

uint16_t place(int item, int lane) { return static_cast<uint16_t>(item * kRow + lane); }

// The wave's lanes form groups of `span`. Each takes `run` consecutive k in turn, round and round.
void deal(Factor& factor, int depth, int span, int groups, int run) {
  factor.items = depth / groups;
  for (int k = 0; k < depth; ++k)
    factor.place.push_back(place(k / (run * groups) * run + k % run, k / run % groups * span));
}

MatrixBlock make_block(const MatrixOperation& op, int first_k, int depth, int b_lane) {
  MatrixBlock block{.columns = op.b.width};
  for (int k = first_k; k < first_k + depth; ++k) {
    block.a_k.push_back(op.a.place[k]);
    block.b_k.push_back(op.b.place[k] + b_lane);
  }
  return block;
}

// D is dealt to groups of n lanes in runs of four rows (one for f64), block after block.
void add_mfma_rows(MatrixBlock& block, const MatrixShape& shape, int index, int a_block) {
  const bool f64 = shape.unit == MatrixShape::Unit::Double;
  const int run = f64 ? 1 : 4, lane_groups = 64 / shape.n;
  for (int i = 0; i < shape.m; ++i) {
    const int turn = f64 ? i * shape.blocks + index : (index * shape.m + i) / run;
    block.a_row.push_back(a_block * shape.m + i);
    block.d_row.push_back(place(turn / lane_groups * run + i % run, turn % lane_groups * shape.n));
  }
}

void lay_out_mfma(Binder& b, MatrixOperation& op, bool mixed_formats) {
  const MatrixShape& shape = b.op.matrix;
  const int m = shape.m, n = shape.n, count = shape.blocks;
  const int groups = 64 / (m * count), items = shape.k / groups;
  // A lane's 32 bytes of an 8-bit f8f6f4 operand are two runs of 16.
  for (Factor* factor : {&op.a, &op.b})
    deal(*factor, shape.k, m * count, groups,
         mixed_formats && factor->element.bits == 8 ? 16 : items);

  const bool f64 = op.sum.kind == Kind::F64;
  op.d_items = m * n * count / 64;
  // cbsz makes groups of blocks, which all take A from the one that abid names.
  const bool broadcasts = count > 1 && !f64;
  const int broadcast = broadcasts ? static_cast<int>(low_bits(b.value("cbsz"))) : 0;
  const int from = broadcast != 0 ? static_cast<int>(b.value("abid")) : 0;
  if (broadcast >= count || from > broadcast) unsupported("its cbsz or abid names no block");
  if (!f64 && !mixed_formats &&
      (count > 1 || op.a.element.kind == Kind::F32 || b.arch.has(Trait::OneMatrixUnit)))
    op.b_pattern = static_cast<int>(b.value("blgp") & 7);
  const int parts = op.a.scale ? shape.k / 32 : 1;
  for (int index = 0; index < count; ++index) {
    for (int part = 0; part < parts; ++part) {
      MatrixBlock block = make_block(op, part * shape.k / parts, shape.k / parts, index * n);
      add_mfma_rows(block, shape, index, (index & ~broadcast) + from);
      op.blocks.push_back(std::move(block));
    }
  }
}

// A lane's items of A are consecutive, and B comes in runs of 16 bytes. The register of positions
// holds as many sets as fit, and unless cbsz is given, abid chooses one.
void lay_out_sparse(Binder& b, MatrixOperation& op) {
  const MatrixShape& shape = b.op.matrix;
  const int groups = 64 / shape.m, kept = shape.k / 2;
  deal(op.a, kept, shape.m, groups, kept / groups);
  deal(op.b, shape.k, shape.n, groups, static_cast<int>(128 / op.b.element.bits));
  op.d_items = shape.m * shape.n / 64;
  add_mfma_rows(op.blocks.emplace_back(MatrixBlock{.columns = shape.n}), shape, 0, 0);
  op.positions = b.vector_source(3);
  const int64_t set = b.value("abid");
  op.positions_shift = (b.value("cbsz") & 3) == 0 ? set * 2 * op.a.items % 32 : 0;
}

// Each half of a gfx11 wave holds all of A and B, and computes every other row from its own copy.
// On gfx12 the halves share k out, and each has eight consecutive rows of D.
void lay_out_wmma(Binder& b, MatrixOperation& op) {
  const int depth = b.op.matrix.k;
  const bool repeated = b.arch.has(Trait::WmmaRepeated);
  for (Factor* factor : {&op.a, &op.b})
    deal(*factor, depth, 16, repeated ? 1 : 2, factor->element.bits == 16 ? 4 : depth / 2);
  op.d_items = 8;
  op.packed = op.sum.bits == 16 && !repeated;
  for (int half = 0; half < 2; ++half) {
    MatrixBlock block = make_block(op, 0, depth, repeated ? 16 * half : 0);
    for (int item = 0; item < 8; ++item) {
      block.a_row.push_back(repeated ? 16 * half + 2 * item + half : 8 * half + item);
      block.d_row.push_back(place(item, 16 * half));
    }
    op.blocks.push_back(std::move(block));
  }
}

// Four cycles each. The unit's rate, in multiply-adds a pass, depends on the operands' width.
uint8_t count_passes(const Binder& b, const MatrixOperation& op) {
  const MatrixShape& shape = b.op.matrix;
  const unsigned bits = std::max(op.a.element.bits, op.b.element.bits);
  int rate = 0;
  if (bits == 64) {
    rate = shape.m == 4 || b.arch.has(Trait::HalfRateF64) ? 64 : 128;
  } else if (op.a.element.kind == Kind::F32) {
    rate = 128;
  } else {
    // Every narrow instruction of one shape takes the same time, however deep it is.
    const int depth_free = shape.m * shape.n * shape.blocks / 64;
    if (shape.blocks > 1 || b.arch.has(Trait::OneMatrixUnit))
      return static_cast<uint8_t>(shape.m / 2);
    const bool double_pumped = op.a.items == 32 && bits == 8;
    return static_cast<uint8_t>((depth_free == 4 ? 4 : 8) * (double_pumped ? 2 : 1));
  }
  return static_cast<uint8_t>(shape.m * shape.n * shape.k * shape.blocks / rate);
}

// Reads "f32_16x16x4_4b_f16" or gfx90a's "f32_16x16x4f16". Leaves the types of A and B in `name`.
bool parse_shape(Binder& b, std::string& name, MatrixOperation& op) {
  const size_t split = name.find('_');
  const auto sum = parse_element(name.substr(0, split), b.arch);
  if (!sum || split == std::string::npos) return false;
  op.sum = *sum;
  MatrixShape& shape = b.op.matrix;
  const char *at = name.data() + split, *end = name.data() + name.size();
  for (uint16_t* size : {&shape.m, &shape.n, &shape.k})
    at = std::from_chars(std::min(at + 1, end), end, *size).ptr;
  name.erase(0, at - name.data());
  for (const char* blocks : {"_2b", "_4b", "_16b"}) strip_prefix(name, blocks);
  strip_prefix(name, "_");
  strip_suffix(name, "_1k");
  op.a.width = shape.m;
  op.b.width = shape.n;
  return shape.m == shape.n && shape.m >= 4 && shape.k > 0;
}

bool parse_factors(Binder& b, const std::string& types, MatrixOperation& op) {
  if (types == "f8f6f4") {
    static constexpr std::array kFormats = {kFp8, kBf8, kFp6, kBf6, kFp4};
    const auto a = static_cast<size_t>(b.value("cbsz")),
               other = static_cast<size_t>(b.value("blgp"));
    if (std::max(a, other) >= kFormats.size()) return false;
    op.a.element = tiny(kFormats[a]);
    op.b.element = tiny(kFormats[other]);
  } else {
    const size_t split = types.find('_');
    const auto a = parse_element(types.substr(0, split), b.arch);
    const auto other = parse_element(types.substr(split + 1), b.arch);
    if (!a || !other) return false;
    op.a.element = *a;
    op.b.element = *other;
  }

  // neg_lo makes RDNA's integers signed, and negates its 16-bit floats. CDNA's f64 has `neg`.
  const auto negates = [&](size_t position) {
    return b.value(op.sum.kind == Kind::F64 ? "neg" : "neg_lo", 0, position) != 0;
  };
  for (const size_t position : {0, 1}) {
    Factor& factor = position == 0 ? op.a : op.b;
    const Element& element = factor.element;
    const bool low = element.kind != Kind::Tiny && negates(position);
    const bool integer = element.kind == Kind::Integer;
    if (!integer) factor.negated = {low, element.bits == 16 && b.value("neg_hi", 0, position) != 0};
    for (uint32_t bits = 0; element.bits <= 8 && bits < 1U << element.bits; ++bits) {
      const auto whole =
          static_cast<float>(low || b.arch.has(Trait::Mfma) ? sign_extend(bits, element.bits)
                                                            : static_cast<int>(bits));
      factor.values.push_back(integer ? whole : decode_float(bits, element.format));
    }
  }
  if (op.sum.kind == Kind::Integer) {
    op.saturate = b.has("clamp");
  } else {
    op.negate_c = negates(2);
    op.abs_c = b.value("neg_hi", 0, 2) != 0;
  }
  return true;
}

// op_sel and op_sel_hi choose a byte of each scale's register.
void bind_scales(Binder& b, MatrixOperation& op) {
  b.value("op_sel_hi", 0, 2);  // C has no scale
  for (const size_t position : {0, 1}) {
    Factor& factor = position == 0 ? op.a : op.b;
    if (!b.is_vector(4 + position)) wrong_operands();
    factor.scale = b.source(4 + position);
    factor.scale_shift =
        8 * (b.value("op_sel", 0, position) + 2 * b.value("op_sel_hi", 1, position));
  }
}

void bind_registers(Binder& b, MatrixOperation& op) {
  const int registers = op.d_items * (op.sum.bits == 64 ? 2 : 1) / (op.packed ? 2 : 1);
  op.d = b.vector_result(0, registers);
  const auto words = [](const Factor& f) {
    return static_cast<int>(f.items * f.element.bits + 31) / 32;
  };
  op.a.reg = b.vector_source(1, words(op.a));
  op.b.reg = b.vector_source(2, words(op.b));
  const size_t c = op.positions ? 0 : 3;
  if (b.is_vector(c) && b.operand(c).count < registers) wrong_operands();
  const Kind kind = op.sum.kind;
  const Type type = kind == Kind::F64    ? Type::F64
                    : kind == Kind::F16  ? Type::F16
                    : kind == Kind::Bf16 ? Type::Bf16
                                         : Type::F32;
  op.c = b.source(c, type, Role::Accumulator);
  if (op.sum.bits == 16 && !op.packed) {
    op.shift = b.value("op_sel", 0, 2) ? 16 : 0;
    b.op.merges = true;
  }
}

}  // namespace

bool bind_matrix(Binder& b) {
  std::string name = b.name;
  const bool sparse = strip_prefix(name, "v_smfmac_");
  const bool mfma = sparse || strip_prefix(name, "v_mfma_");
  if (!mfma && !strip_prefix(name, "v_wmma_")) return false;
  if (!mfma && b.wave_size() != 32) unsupported("the emulator has WMMA only in waves of 32");
  const bool scaled = strip_prefix(name, "scale_");
  MatrixOperation op;
  if (!parse_shape(b, name, op) || !parse_factors(b, name, op))
    unsupported("the emulator does not have this instruction");
  if (scaled) bind_scales(b, op);

  MatrixShape& shape = b.op.matrix;
  const Kind kind = op.a.element.kind;
  const int results = b.operand(0).count * 64 / (kind == Kind::F64 ? 2 : 1);
  shape.blocks = static_cast<uint16_t>(mfma ? results / (shape.m * shape.n) : 1);
  if (shape.blocks == 0 || shape.m * shape.blocks > 64) wrong_operands();
  shape.integer = kind == Kind::Integer;
  shape.factor_bits = static_cast<uint8_t>(std::max(op.a.element.bits, op.b.element.bits));
  shape.unit = kind == Kind::F64   ? MatrixShape::Unit::Double
               : kind == Kind::F32 ? MatrixShape::Unit::Single
                                   : MatrixShape::Unit::Narrow;
  if (sparse) {
    lay_out_sparse(b, op);
  } else if (mfma) {
    lay_out_mfma(b, op, name == "f8f6f4");
  } else {
    lay_out_wmma(b, op);
  }
  if (mfma) shape.passes = count_passes(b, op);
  bind_registers(b, op);

  b.op.kind = InstructionClass::Matrix;
  b.op.pure = true;
  b.op.reach = Reach::WholeWave;
  const auto run = kind == Kind::F64   ? &MatrixOperation::run_wide<double>
                   : kind == Kind::F32 ? &MatrixOperation::run_wide<float>
                                       : &MatrixOperation::run_narrow;
  b.op.run = [run, op = std::move(op)](Wave& wave) { (op.*run)(wave); };
  return true;
}

}  // namespace rocke::emu
