// Products of MX formats: small floats with a power of two for each 32 of them along k.
#include "ir/math.h"
#include "kernels/gemm/formats.h"
#include "lang/operators.h"
#include "lang/staging.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "support/text.h"
#include "tile/mma.h"

namespace rocke::lang {
namespace {

constexpr int kElementsPerScale = 32;

// One side of the product, with k along its rows: a as it is, and b transposed.
struct ScaledSide {
  Block elements;
  DType format;
  std::optional<Block> scales;

  bool is_packed() const { return format == DType::FP4E2M1; }
  int rows() const { return elements.shape[0]; }
  int k() const { return elements.shape[1] * (is_packed() ? 2 : 1); }
  bool fits_scaled_atom() const {
    return is_packed() || format == DType::FP8E4M3 || format == DType::BF8E5M2;
  }
};

// A uint8 tensor is loaded as a wider integer, so any integer stands for its low byte.
bool holds_bytes(const Block& block) { return is_integer(block.dtype) && block.dtype != DType::I1; }

DType format_of_side(const Block& block, const Object& given, std::string_view side) {
  if (given.is_none()) {
    if (is_float(block.dtype) && bits(block.dtype) <= 16) return block.dtype;
    fail<TypeError>(
        "{0} holds {1}, but must hold floats of 8 or 16 bits, or bytes whose {0}_format is given.",
        side, name(block.dtype));
  }
  const std::string& text = to_text(given, format("{}_format", side));
  if (text != "e2m1" && text != "e4m3" && text != "e5m2")
    fail("{}_format is e2m1, e4m3 or e5m2, not {}.", side, in_quotes(text));
  const DType named = text == "e2m1"   ? DType::FP4E2M1
                      : text == "e4m3" ? DType::FP8E4M3
                                       : DType::BF8E5M2;
  if (block.dtype != named && !holds_bytes(block))
    fail<TypeError>("{0}_format is {1}, so {0} must hold its bytes, not {2}.", side, text,
                    name(block.dtype));
  return named;
}

ScaledSide to_scaled_side(const Object& elements, const Object& scales, const Object& named,
                          bool is_b) {
  const std::string_view name = is_b ? "b" : "a";
  const auto along_k = [&](const Object& given, std::string_view what) {
    const Block& block = to_block(given, what);
    if (block.rank != 2) wrong_kind(what, "a tile of two axes", given);
    return is_b ? transposed(block) : block;
  };
  const Block block = along_k(elements, name);
  ScaledSide side{block, format_of_side(block, named, name)};
  if (scales.is_none()) return side;
  if (bits(side.format) == 16) fail("{0} holds 16-bit floats, so {0}_scales must be None.", name);
  const Block table = along_k(scales, format("{}_scales", name));
  if (!holds_bytes(table)) wrong_kind(format("{}_scales", name), "a tile of E8M0 bytes", scales);
  if (table.shape[0] != side.rows() || table.shape[1] * kElementsPerScale != side.k())
    fail(
        "{0} has {1} {2} of {3} elements, and takes one scale for each {4}, but {0}_scales is {5}.",
        name, side.rows(), is_b ? "columns" : "rows", side.k(), kElementsPerScale,
        describe(scales));
  side.scales = table;
  return side;
}

Tile as_bytes(const Tile& tile) {
  if (is_integer(tile.dtype())) return convert(tile, DType::I8);
  return map(tile, [](Value x) { return bitcast(x, x.type().with_element(DType::I8)); });
}

// The smaller atom, on the squarest grid of waves.
std::optional<tile::MmaLayouts> scaled_cover(Context& context, Shape block, int k) {
  const int columns_asked = context.inferences.waves[1];
  std::optional<tile::MmaLayouts> best;
  std::array<int, 2> least{};
  for (const Atom* atom : atoms_of(context.target())) {
    if (!atom->scaled || k % atom->k != 0) continue;
    const int waves = context.team().threads() / atom->threads;
    for (int rows = 1; rows <= waves; ++rows) {
      const int columns = waves / rows;
      const std::array cost = {block[0] / rows + block[1] / columns, atom->m};
      if (waves % rows != 0 || (columns_asked != 0 && columns != columns_asked) ||
          block[0] % (rows * atom->m) != 0 || block[1] % (columns * atom->n) != 0 ||
          (best && cost >= least))
        continue;
      best.emplace(*atom, block, k, Shape{rows, columns});
      least = cost;
    }
  }
  return best;
}

Block by_scaled_atom(Context& context, const tile::MmaLayouts& layouts, const ScaledSide& a,
                     const ScaledSide& b, const Object& c) {
  note_product(context, a.elements, b.elements, !c.is_none());
  const tile::Mma mma(context.team(), layouts);
  // The survey has yet to choose the waves.
  if (context.inferences.effort == Effort::Survey && !context.stage) {
    context.skipped_products = true;
    return in_registers(context, filled(mma.c().shape(), 2,
                                        context.builder.op(Opcode::Undefined, {}, {}, DType::F32)));
  }
  if (mma.c().slot_count() > kMostSlots)
    fail("each thread would hold {} sums. Use a smaller tile or more waves.", mma.c().slot_count());
  const auto operand = [&](int index, const ScaledSide& side) {
    const auto bytes_in = [&](const Block& block, const Layout& layout) {
      return as_bytes(in_layout(context, block, layout));
    };
    tile::ScaledOperand made{bytes_in(side.elements, mma.bytes_of(index, side.format)),
                             side.format};
    if (side.scales) made.scales = bytes_in(*side.scales, mma.scales_of(index));
    return made;
  };
  const tile::ScaledOperand left = operand(0, a), right = operand(1, b);
  const Tile sums = c.is_none() ? mma.zeros() : in_layout(context, *c.as<Block>(), mma.c());
  return fixed(mma.scaled(left, right, sums), 2);
}

// The elements times their scales, computed in whichever layout the product wants.
Block decoded_side(Context& context, const ScaledSide& side, DType to) {
  if (bits(side.format) == 16) return side.elements;
  Object scales;
  if (side.scales)
    scales = call(context, attribute(context, *side.scales, "repeat"), {kElementsPerScale, 1});
  const auto make = [&context, side, scales, to](const Layout& wanted) {
    // The two elements of a byte stay in one thread.
    const bool has_pairs = wanted.run_length(1, 2) == 2;
    const Layout layout = has_pairs ? wanted.with_runs_first(1, wanted.run_length(1, 32))
                          : side.is_packed()
                              ? Layout::spread(wanted.shape(), 1, 8, wanted.thread_count())
                              : wanted;
    const Tile stored = as_bytes(
        in_layout(context, side.elements, side.is_packed() ? packed_layout(layout) : layout));
    Tile values =
        side.is_packed()
            ? decoded(stored, {side.format, {}, true}, layout, DType::F32)
            : map(stored, [&](Value x) {
                return convert(bitcast(x, x.type().with_element(side.format)), DType::F32);
              });
    if (side.scales) {
      const Tile codes = in_layout(context, *scales.as<Block>(), layout);
      values = map(values,
                   map(as_bytes(codes.rearranged(layout, 1)),
                       [](Value code) { return value_of(code, DType::E8M0); }),
                   [](Value x, Value factor) { return x * factor; });
    }
    if (to != DType::BF16 || context.target().has(Feature::PackedConversions))
      return convert(values, to);
    // No element has more digits than bf16, so there is nothing to round.
    return map(values, [](Value x) {
      const Value high = bitcast(x, x.type().with_element(DType::I32)) >> 16;
      return bitcast(convert(high, DType::I16), x.type().with_element(DType::BF16));
    });
  };
  return {{side.rows(), side.k()}, 2, to, {}, make, kMostCost};
}

// As bf16 tiles whose sum it is. f16 has too small a range for the other side's scales.
Objects in_bf16(Context& context, const Block& block) {
  if (block.dtype == DType::BF16) return {block};
  const Object rest = pointwise(context, {block}, [](auto x) {
    const Value whole = convert(x[0], DType::F32);
    const Value lost = whole - convert(convert(whole, DType::BF16), DType::F32);
    return convert(select(is_finite(whole), lost, 0.0), DType::BF16);
  });
  return {converted(context, block, DType::BF16), rest};
}

Object scaled_product(Context& context, const Objects& given) {
  const ScaledSide a = to_scaled_side(given[0], given[1], given[5], false);
  const ScaledSide b = to_scaled_side(given[2], given[3], given[6], true);
  if (a.k() != b.k())
    fail("a has {} elements along K and b has {}: a is [M, K] and b is [K, N].", a.k(), b.k());
  if (bits(a.format) == 16 && bits(b.format) == 16 && a.format != b.format)
    fail<TypeError>("a holds {} and b holds {}. Convert one with .to().", name(a.format),
                    name(b.format));
  const Shape shape = {a.rows(), b.rows()};
  Object sums = given[4];
  if (!sums.is_none() &&
      (to_block(sums, "c").shape != shape || sums.as<Block>()->dtype != DType::F32))
    fail<TypeError>("c must be a {}x{} tile of f32, but is {}.", shape[0], shape[1],
                    describe(sums));
  if (a.fits_scaled_atom() && b.fits_scaled_atom() && !context.producing)
    if (const std::optional<tile::MmaLayouts> layouts = scaled_cover(context, shape, a.k()))
      return by_scaled_atom(context, *layouts, a, b, sums);

  const bool in_f16 = !a.scales && !b.scales && (a.format == DType::F16 || b.format == DType::F16);
  const auto parts = [&](const ScaledSide& side) {
    const Block block = decoded_side(context, side, in_f16 ? DType::F16 : DType::BF16);
    return in_f16 ? Objects{block} : in_bf16(context, block);
  };
  const Objects left = parts(a), right = parts(b);
  for (const Object& x : left)
    for (const Object& y : right)
      sums = call(context, builtin("mma"), {x, transposed(*y.as<Block>()), sums});
  return sums;
}

}  // namespace

Verbs scaled_product_verbs() {
  return {{"scaled_mma(a, a_scales, b, b_scales, c?, a_format?, b_format?)", scaled_product}};
}

}  // namespace rocke::lang
