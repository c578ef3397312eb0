// Matrix products.

#include "lang/operators.h"
#include "lang/verbs.h"
#include "support/error.h"
#include "tile/mma.h"

namespace rocke::lang {
namespace {

using tile::MmaLayouts;
using tile::Schedule;

const Atom& to_atom(const Context& context, const Object& sizes, DType input) {
  const Objects mnk = items_of(sizes);
  if (mnk.size() != 3) fail("an atom is (m, n, k).");
  const auto size = [&](size_t i) { return to_count(mnk[i], "an atom's size", 1, 256); };
  return find_atom(context.target(), input, size(0), size(1), size(2));
}

// The best way to cover a block: the asynchronous atom if it can run, then the deepest of the small
// ones, on the squarest grid of waves. If `by_rows`, waves keep whole rows where they can.
MmaLayouts cover(Context& context, DType input, Shape block, int k, const Object& atom,
                 bool asynchronous, bool by_rows) {
  const int threads = context.team().threads();
  const Shape waves = context.inferences.waves;
  std::optional<MmaLayouts> best;
  std::array<int, 4> best_score{};
  std::string sizes;
  for (const Atom* each :
       atom.is_none() ? atoms_of(context.target()) : std::vector{&to_atom(context, atom, input)}) {
    if (each->input != input || (each->asynchronous && !asynchronous)) continue;
    if (sizes.empty()) sizes = format("{}x{}x{}", each->m, each->n, each->k);
    const int groups = threads % each->threads == 0 ? threads / each->threads : 0;
    for (int rows = 1; rows <= groups; ++rows) {
      const int columns = groups / rows;
      if (groups % rows != 0 || (waves[1] != 0 && columns != waves[1]) ||
          block[0] % (rows * each->m) != 0 || block[1] % (columns * each->n) != 0 ||
          k % each->k != 0 || (each->asynchronous && columns > 1))
        continue;
      const std::array score = {each->asynchronous ? each->n : 0,
                                by_rows ? rows : -(block[0] / rows + block[1] / columns), -each->m,
                                each->k};
      if (best && score <= best_score) continue;
      best.emplace(*each, block, k, Shape{rows, columns});
      best_score = score;
    }
  }
  if (best) return *best;
  if (sizes.empty())
    fail<TypeError>(
        "{} has no matrix instruction for {} here. Convert the operands to f16 or bf16.",
        context.target().name, name(input));
  fail(
      "a {}x{}x{} product does not divide among {} waves and atoms of {} on {}. Use a larger tile, "
      "or other waves().",
      block[0], block[1], k, threads / context.target().wave_size, sizes, context.target().name);
}

// The sums so far, which are left running if they are already where the next product needs them.
Tile sums_in(Context& context, const Object& c, const Layout& layout, DType dtype) {
  if (c.is_none()) return Tile::filled(layout, context.builder.zero(dtype), 1);
  const Block& block = *c.as<Block>();
  ask_for(context, block.sites, layout, LayoutPriority::Fixed);
  return block.running && block.held.layout() == layout
             ? block.held
             : in_layout(context, block, layout, LayoutPriority::Fixed);
}

// Ping-pong takes each step in two phases, one for each half of a's rows.
Block in_phases(Context& context, const Block& a, const Block& b, const Objects& given) {
  Stage* stage = context.stage;
  const Block& window = a.phased >= 0 ? a : b;
  if (a.phased != 0 || b.phased != 1 || a.sites[0].transposed || !stage || stage->products++ > 0 ||
      context.run_time_depth != stage->depth)
    space_turns(context, context.sites[window.sites[0].index].key.node);
  stage->product_line = context.node->line;
  const Shape half = {a.shape[0] / 2, b.shape[0]};
  const tile::Mma mma(context.team(),
                      cover(context, a.dtype, half, a.shape[1], given[3], false, false));
  const bool turned = b.sites[0].transposed;
  const Layout b_layout = mma.b().value_or(Layout());
  const std::array readers = {mma.a_in_registers(), turned ? b_layout.transposed() : b_layout,
                              mma.a_in_registers()};
  bool ready = true;
  for (size_t i = 0; i < readers.size(); ++i) {
    const Context::Site& site = context.sites[stage->sites[i]];
    context.inferences.layouts[site.key] = readers[i];
    ready &= site.used == readers[i];
  }
  if (!ready) throw Restart();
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
    halves.push_back(mma(operands[0], right, sums.slice({phase * half[0], 0}, half)));
    stage->pipeline->end_turn();
  }
  return fixed(joined(halves, whole), 2);
}

Object product(Context& context, const Objects& given) {
  const Block& a = to_block(given[0], "a");
  const Block b = transposed(to_block(given[1], "b"));
  if (a.rank != 2 || b.rank != 2 || a.shape[1] != b.shape[1])
    fail("{} cannot be multiplied by {}: a is [M, K] and b is [K, N].", describe(given[0]),
         describe(given[1]));
  if (a.dtype != b.dtype)
    fail<TypeError>("a holds {} and b holds {}. Convert one with .to().", name(a.dtype),
                    name(b.dtype));
  const Shape shape = {a.shape[0], b.shape[0]};
  const DType sums = is_integer(a.dtype) ? DType::I32 : DType::F32;
  if (!given[2].is_none() &&
      (to_block(given[2], "c").shape != shape || given[2].as<Block>()->dtype != sums))
    fail<TypeError>("c must be a {}x{} tile of {}, but is {}.", shape[0], shape[1], name(sums),
                    describe(given[2]));
  if (context.producing) return withheld(context, shape, 2, sums);
  if (a.phased >= 0 || b.phased >= 0) return in_phases(context, a, b, given);

  const auto read_by_atom = [&](const Block& side) {
    return side.staged && context.stage && context.stage->schedule == Schedule::Specialized &&
           (bits(side.dtype) == 16 || side.staged->layout.inner == 1);
  };
  // What follows the product is then likely to work on its rows.
  const bool by_rows = !a.staged || !b.staged || (context.stage && context.stage->spaced);
  MmaLayouts layouts =
      cover(context, a.dtype, shape, a.shape[1], given[3], read_by_atom(b), by_rows);
  // An earlier product's result is used where it lies.
  if (!a.make && a.priority == LayoutPriority::Fixed &&
      layouts.a_in_registers().threads() != a.held.layout().threads()) {
    const MmaLayouts dealt(layouts.atom(), shape, a.shape[1], layouts.grid(),
                           a.held.layout().run_length(1, 16));
    if (dealt.a_in_registers().threads() == a.held.layout().threads()) layouts = dealt;
  }
  const bool asynchronous = layouts.atom().asynchronous;
  const auto operand = [&](const Block& side, const Layout& layout) -> tile::Operand {
    if (!side.staged || (asynchronous && !read_by_atom(side)))
      return in_layout(context, side, layout, LayoutPriority::Fixed);
    check_not_released(context, side.sites[0].index);
    if (!asynchronous) ask_for(context, side.sites, layout, LayoutPriority::Fixed);
    return *side.staged;
  };
  const tile::Mma mma(context.team(), layouts, to_flag(given[4], "interleave"));
  const tile::Operand left = operand(a, mma.a_in_registers());
  const tile::Operand right = operand(b, mma.b().value_or(Layout()));
  if (mma.c().slot_count() > 512)
    fail("each thread would hold {} sums. Use a smaller tile or more waves.", mma.c().slot_count());
  Block result =
      fixed(given[2].is_none() ? mma(left, right)
                               : mma(left, right, sums_in(context, given[2], mma.c(), sums)),
            2);
  result.running = asynchronous;
  // The instruction reads a's registers until it ends.
  return asynchronous && std::holds_alternative<Tile>(left) ? in_registers(context, result)
                                                            : result;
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
