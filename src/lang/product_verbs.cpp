// Matrix products.

#include <numeric>

#include "kernels/common/checks.h"
#include "lang/feed.h"
#include "lang/operators.h"
#include "lang/products.h"
#include "lang/staging.h"
#include "lang/turns.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/folding.h"
#include "tile/mma.h"

namespace rocke::lang {
namespace {

using tile::MmaLayouts;
using tile::Schedule;

// The sums so far, which are left running if they are already where the next product needs them.
Tile sums_in(Context& context, const Object& c, const Layout& layout, DType dtype) {
  if (c.is_none()) return Tile::filled(layout, context.builder.zero(dtype), 1);
  const Block& block = *c.as<Block>();
  if (!block.running || block.held.layout() != layout) return in_layout(context, block, layout);
  ask_for(context, block, layout);
  return block.held;
}

const Staging* staging_of(const Context& context) {
  return context.stage ? context.stage->staging : nullptr;
}

// Asks that the pipeline read one of its streams in this layout, and says whether it does.
bool is_read_as(Context& context, size_t stream, const Layout& layout) {
  const TiedLayout reader = layout_of_site(context, context.stage->sites[stream]);
  prefer(context, reader.tie, layout, 1);
  if (reader == layout) return true;
  if (context.inferences.layouts.are_final)
    fail("this product is not the one that its loop was planned for.");
  context.is_sketch = true;
  return false;
}

// Under ping-pong, a whole product is one of a step's phases.
Block as_phase(Context& context, const Block& a, const Block& b, const Objects& given) {
  Stage& stage = *context.stage;
  const int phase = stage.products++;
  if (a.phased < 0 || b.phased < 0 || phase >= stage.pipeline->plan().phases ||
      context.run_time_depth != stage.depth)
    fail("this product is not one that its loop was planned for.");
  stage.product_line = stage.call->line;
  const tile::Mma mma(context.team(), cover(context, a.dtype, {a.shape[0], b.shape[0]}, a.shape[1],
                                            given[3], {}, Split::Evenly));
  const auto is_ready = [&](const Block& side, const Layout& layout) {
    return is_read_as(context, side.phased,
                      side.tie.is_transposed() ? layout.transposed() : layout);
  };
  const std::array ready = {is_ready(a, mma.a_in_registers()),
                            is_ready(b, mma.b().value_or(Layout()))};
  Tile sums = sums_in(context, given[2], mma.c(), mma.atom().accumulator);
  const Node& node = *context.node;
  context.at(*stage.call);  // check_barriers knows the pipeline's barriers by their one line
  stage.pipeline->begin_turn();
  const std::vector<tile::Operand> operands = stage.pipeline->acquire(0);
  std::map<size_t, Tile>& read = context.loop->read_ahead;
  for (size_t i = 0, taken = 0; i < stage.sites.size(); ++i)
    if (stage.staging->phases[i] == phase) read[i] = std::get<Tile>(operands[taken++]);
  const auto operand = [&](const Block& side) {
    return side.tie.is_transposed() ? read.at(side.phased).transposed() : read.at(side.phased);
  };
  if (ready[0] && ready[1]) sums = mma(operand(a), operand(b), sums);
  stage.pipeline->end_turn();
  context.at(node);
  return fixed(sums, 2);
}

// Ping-pong takes each step in two phases, one for each half of a's rows.
Block in_phases(Context& context, const Block& a, const Block& b, const Objects& given) {
  Stage* stage = context.stage;
  const Block& window = a.phased >= 0 ? a : b;
  if (a.phased != 0 || b.phased != 1 || a.tie.is_transposed() || !stage || stage->products++ > 0 ||
      context.run_time_depth != stage->depth)
    space_turns(context, context.sites[window.tie.site].key.node);
  stage->product_line = context.node->line;
  const Shape half = {a.shape[0] / 2, b.shape[0]};
  const tile::Mma mma(context.team(),
                      cover(context, a.dtype, half, a.shape[1], given[3], {}, Split::Evenly));
  const bool turned = b.tie.is_transposed();
  const Layout b_layout = mma.b().value_or(Layout());
  const std::array readers = {mma.a_in_registers(), turned ? b_layout.transposed() : b_layout,
                              mma.a_in_registers()};
  bool ready = true;
  for (size_t i = 0; i < readers.size(); ++i) ready &= is_read_as(context, i, readers[i]);
  const Shape whole = {a.shape[0], b.shape[0]};
  const Tile sums =
      sums_in(context, given[2], tile::joined({mma.zeros(), mma.zeros()}, whole).layout(),
              mma.atom().accumulator);
  std::vector<Tile> halves;
  Tile right;
  for (const int phase : {0, 1}) {
    stage->pipeline->begin_turn();
    const std::vector<tile::Operand> operands = stage->pipeline->acquire(0);
    if (phase == 0)
      right = turned ? std::get<Tile>(operands[1]).transposed() : std::get<Tile>(operands[1]);
    halves.push_back(ready ? mma(operands[0], right, sums.slice({phase * half[0], 0}, half))
                           : mma.zeros());
    stage->pipeline->end_turn();
  }
  return fixed(joined(halves, whole), 2);
}

// An operand where an atom can read it: in a pipeline's buffer, or in the loop's copy of it.
std::optional<tile::SharedTile> in_place_for_atom(const Context& context, const Block& side) {
  const Stage* stage = context.stage;
  const bool swizzled = stage && (stage->staging ? stage->staging->asynchronous
                                                 : stage->schedule == Schedule::Specialized);
  const auto tile = side.staged && swizzled ? side.staged : resident_copy(context, side);
  // Only 16-bit elements can be transposed on the way.
  if (!tile || (bits(side.dtype) != 16 && tile->layout.inner != 1) ||
      tile->layout.row_bytes <= tile::kChunkBytes)
    return std::nullopt;
  return tile;
}

// Whether the compiler may put an operand in LDS here, which takes barriers.
bool may_use_lds(const Context& context) {
  return context.inferences.effort != Effort::AsWritten &&
         (context.stage ? context.stage->staging != nullptr : !context.names_threads);
}

Split split_for(const Context& context, const Block& a, const Block& b) {
  const Stage* stage = context.stage;
  // Waves that keep whole rows need no others to reduce them, or to multiply them again.
  if (!a.staged || (stage && (stage->spaced || (stage->staging && stage->staging->chained))))
    return Split::Rows;
  // No two waves should compute the same part of b.
  return b.staged ? Split::Evenly : stage && stage->staging ? Split::Columns : Split::Rows;
}

// In a new buffer. `reader` is how lanes read it, if the atom does not.
tile::SharedTile passed_through_lds(Context& context, const Block& side,
                                    const std::optional<Layout>& reader) {
  const Tile tile = in_registers(context, side).held;
  const int inner = tile.layout().run_length(0, 8) > tile.layout().run_length(1, 8) ? 0 : 1;
  if (!reader) return stored_for_atoms(context, tile, bits(side.dtype) == 16 ? inner : 1);
  const auto access = [&](const Layout& layout, tile::Direction direction) {
    return plan_access(context.target(), layout, inner, side.dtype, direction);
  };
  const tile::SharedLayout layout = swizzled_for(
      context.target(), tile::SharedLayout::plain(side.shape, inner, side.dtype),
      {access(tile.layout(), tile::Direction::Store), access(*reader, tile::Direction::Load)});
  const tile::SharedTile buffer{context.builder.allocate_lds(layout.size_bytes()), 0, layout};
  store(context.team(), buffer, tile);
  return buffer;
}

// The stream of the present pipeline that the tile is of.
size_t stream_of(const Context& context, const Block& staged) {
  const std::vector<size_t>& sites = context.stage->sites;
  return std::ranges::find(sites, static_cast<size_t>(staged.tie.site)) - sites.begin();
}

// A copy to LDS transposes a tile for its reader, but cannot for one of two.
bool lies_across_k(const Context& context, const Block& side) {
  const Staging* staging = staging_of(context);
  return staging && side.staged && side.staged->layout.inner == 0 &&
         !context.target().has(Feature::LdsTranspose) &&
         staging->read_both_ways.contains(stream_of(context, side));
}

// Left alone, AMD's scheduler reads each operand just before its product, which then waits. Where
// a round only multiplies and copies through registers, its own order is the better one.
void spread_reads(const Context& context, const MmaLayouts& layouts, const Block& a,
                  const Block& b) {
  const Staging* staging = staging_of(context);
  if (!staging || !b.staged || staging->read_both_ways.contains(stream_of(context, b)) ||
      (!staging->chained && staging->options.engine != tile::CopyEngine::Direct))
    return;
  context.stage->pipeline->spread_reads(
      {{&layouts, stream_of(context, b),
        a.staged ? std::optional(stream_of(context, a)) : std::nullopt}});
}

// `whole` is {m, n, k} in whole atoms. Any extent that is less is a power of two.
Block multiplied(Context& context, const Block& a, const Block& b, std::array<int, 3> whole,
                 const Objects& given) {
  const Shape shape = {a.shape[0], b.shape[0]}, block = {whole[0], whole[1]};
  const int k = whole[2];
  const bool folds = block != shape;
  const std::optional<tile::SharedTile> lying = in_place_for_atom(context, b);
  const bool asynchronous_allowed =
      !folds &&
      (lying || (may_use_lds(context) &&
                 can_run_asynchronously(context.target(), {shape, k, a.dtype},
                                        context.thread_count() / context.target().wave_size)));
  // A b that lies along n is divided only between its panels, of at most 64 columns.
  const int panel = lying && lying->layout.inner == 1 ? 8 : std::gcd(shape[1], 64);
  // Large atoms leave the vector work between two products more turns to issue in.
  const Staging* staging = staging_of(context);
  const bool large_atoms = staging && staging->chained && context.target().has(Feature::Mfma);
  MmaLayouts layouts = cover(context, a.dtype, block, k, given[3],
                             asynchronous_allowed ? std::optional(panel) : std::nullopt,
                             split_for(context, a, b), large_atoms);
  // An earlier product's result is used where it lies.
  if (!a.make && a.priority == LayoutPriority::Fixed &&
      layouts.a_in_registers().threads() != a.held.layout().threads()) {
    const MmaLayouts dealt =
        MmaLayouts(layouts.atom(), block, k, layouts.grid(), a.held.layout().run_length(1, 16))
            .with_copies_for(context.thread_count());
    if (dealt.a_in_registers().threads() == a.held.layout().threads()) layouts = dealt;
  }
  if (!folds && lies_across_k(context, a)) layouts = layouts.with_neighbouring_rows(0);
  if (!folds && lies_across_k(context, b)) layouts = layouts.with_neighbouring_rows(1);
  if (layouts.c().slot_count() > kMostSlots)
    fail("each thread would hold {} sums. Use a smaller tile or more waves.",
         layouts.c().slot_count());
  const bool asynchronous = layouts.atom().asynchronous;
  ir::Builder& builder = context.builder;
  const int mark = builder.lds_mark();
  const auto operand = [&](const Block& side,
                           const std::optional<Layout>& layout) -> tile::Operand {
    if (side.staged && !(&side == &b && comes_late(context, b)))
      check_not_released(context, side.tie.site);
    if (const auto tile = asynchronous ? in_place_for_atom(context, side) : std::nullopt)
      return *tile;
    if (layout && layout->shape() != side.shape)
      return unfolded(in_layout(context, side, folded(*layout, side.shape)), *layout);
    if (side.staged && !asynchronous) {
      // Runs of neighbouring rows have no bank conflicts under the swizzle of the other reader.
      if (!lies_across_k(context, side)) ask_for(context, side, layout.value_or(Layout()));
      return *side.staged;
    }
    // From LDS an operand is read a slice at a time, so it never fills the registers.
    if (layout && (layout->slot_count() * bytes(side.dtype) <= 512 || !may_use_lds(context)))
      return in_layout(context, side, *layout);
    return passed_through_lds(context, side, layout);
  };
  const tile::Mma mma(context.team(), layouts, to_flag(given[4], "interleave"));
  const tile::Operand left = operand(a, mma.a_in_registers());
  const tile::Operand right = operand(b, mma.b());
  const bool in_lds = builder.lds_mark() != mark;
  if (in_lds) context.team().sync();
  // These atoms keep too few bits of a long sum, so each product is added in f32.
  const bool promotes = asynchronous && is_fp8(a.dtype) && !given[2].is_none() &&
                        context.target().has(Feature::ShortFp8Sums) && may_use_lds(context);
  Block result = start_product(context, mma, left, right, [&]() -> std::optional<Tile> {
    if (given[2].is_none() || promotes) return std::nullopt;
    return unfolded(sums_in(context, given[2], folded(mma.c(), shape), mma.atom().accumulator),
                    mma.c());
  });
  if (!folds) spread_reads(context, layouts, a, b);
  if (folds) result = fixed(folded(result.held, shape), 2);
  if (in_lds) {
    result = in_registers(context, result);
    context.team().sync();
  }
  builder.release_lds(mark);
  return promotes ? *binary(context, "+", result, given[2]).as<Block>() : result;
}

Object product(Context& context, const Objects& given) {
  Block a = to_block(given[0], "a"), b = to_block(given[1], "b");
  if (a.rank != 2 || b.rank != 2 || a.shape[1] != b.shape[0])
    fail("{} cannot be multiplied by {}: a is [M, K] and b is [K, N].", describe(given[0]),
         describe(given[1]));
  if (a.dtype != b.dtype)
    fail<TypeError>("a holds {} and b holds {}. Convert one with .to().", name(a.dtype),
                    name(b.dtype));
  const Shape shape = {a.shape[0], b.shape[1]};
  const DType sums = is_integer(a.dtype) ? DType::I32 : DType::F32;
  const Object& c = given[2];
  if (!c.is_none() && (to_block(c, "c").shape != shape || c.as<Block>()->dtype != sums))
    fail<TypeError>("c must be a {}x{} tile of {}, but is {}.", shape[0], shape[1], name(sums),
                    describe(c));
  if (context.producing) return withheld(context, shape, 2, sums);
  const DType factors = given[3].is_none() ? factor_type(context.target(), a.dtype) : a.dtype;
  a = *converted(context, a, factors).as<Block>();
  b = transposed(*converted(context, b, factors).as<Block>());
  note_product(context, a, b, !c.is_none());
  if (context.inferences.effort == Effort::Survey && !context.stage) {
    context.skipped_products = true;
    int& size = context.builder.definition().lds_bytes;
    size = std::max(size, 1);  // which a withheld value is read from
    return in_registers(context, withheld(context, shape, 2, sums));
  }
  if (a.phased >= 0 || b.phased >= 0) {
    const Staging* staging = staging_of(context);
    return (staging && !staging->phases.empty() ? as_phase : in_phases)(context, a, b, given);
  }

  std::array whole = {shape[0], shape[1], a.shape[1]};
  if (given[3].is_none()) whole = whole_atoms(context, factors, whole);
  const auto rows = [&](int side) {
    return is_power_of_two(shape[side]) ? shape[side] : whole[side];
  };
  a = zero_padded(context, a, {rows(0), whole[2]});
  b = zero_padded(context, b, {rows(1), whole[2]});
  if (a.shape[0] == shape[0] && b.shape[0] == shape[1])
    return multiplied(context, a, b, whole, given);
  const Block padded = multiplied(context, a, b, whole, {{}, {}, {}, given[3], given[4]});
  const Object part = tile_item(context, padded, {Slice{0, shape[0]}, Slice{0, shape[1]}});
  return c.is_none() ? part : binary(context, "+", part, c);
}

Object atom_layouts(Context& context, const Objects& a) {
  const Atom& atom = to_atom(context, a[0], to_dtype(a[1], "dtype"));
  if (atom.asynchronous) fail("{} reads b from LDS, so that has no layout.", atom.op);
  return Tuple({Layout(atom.a.threads, atom.a.slots),
                Layout(atom.b.threads, atom.b.slots).transposed(),
                Layout(atom.c.threads, atom.c.slots)});
}

}  // namespace

Verbs product_verbs() {
  return {
      {"mma(a, b, c?, atom?, interleave?)", product},
      {"atom_layouts(atom, dtype)", atom_layouts},
  };
}

}  // namespace rocke::lang
