#include "lang/tiles.h"

#include <algorithm>
#include <numeric>

#include "lang/formulas.h"
#include "lang/shapes.h"
#include "support/error.h"
#include "tile/exchange.h"
#include "tile/fitted_layout.h"

namespace rocke::lang {
namespace {

// As `prefer` counts. A load gives way to any use, and the load with the longest runs to no other.
constexpr double kCostForRunOfLoad = 1.0 / 256;
// Of the bank conflicts in reading a pipeline's window.
constexpr double kCostOfOtherReader = 1.0 / 64;

const Layout& held_in_registers(const Layout& layout) {
  if (layout.slot_count() > kMostSlots)
    fail(
        "each thread would hold {} elements of a {}x{} tile; the limit is {}. Use a smaller tile, "
        "extents that divide among the threads, or more waves.",
        layout.slot_count(), layout.shape()[0], layout.shape()[1], kMostSlots);
  return layout;
}

Tile finished(Context& context, const Block& block) {
  if (!block.running) return block.held;
  context.builder.op(Opcode::WgmmaWait, {}, {0});
  return map(block.held,
             [&](Value sums) { return context.builder.op(Opcode::WgmmaResult, {sums}); });
}

Tile applied(Context& context, const Objects& operands, const Elementwise& f,
             const TiedLayout& layout, int width) {
  width = std::gcd(width, layout.slot_count());
  std::vector<Tile> tiles;
  for (const Object& operand : operands) {
    const auto* block = operand.as<Block>();
    tiles.push_back(block ? in_layout(context, *block, layout).rearranged(layout, width)
                          : Tile::filled(layout, operand.as<Dynamic>()->value, width));
  }
  std::vector<Value> results;
  std::vector<Value> values(tiles.size());
  for (size_t chunk = 0; chunk < tiles[0].chunks().size(); ++chunk) {
    for (size_t i = 0; i < tiles.size(); ++i) values[i] = tiles[i].chunks()[chunk];
    results.push_back(f(values));
  }
  return {layout, std::move(results)};
}

Dynamic on_values(const Objects& operands, const Elementwise& f) {
  int count = 1;
  for (const Object& operand : operands)
    count = std::max<int>(count, operand.as<Dynamic>()->value.type().count);
  std::vector<Value> values;
  for (const Object& operand : operands) {
    const Value value = operand.as<Dynamic>()->value;
    values.push_back(value.type().count == 1 ? ir::splat(value, count) : value);
  }
  return {f(values)};
}

// The shape and rank that the operands broadcast to, and the cost of making them all.
Block broadcast(const Objects& operands) {
  Block all{{1, 1}, 0};
  const Lengths lengths = broadcast_lengths(operands);
  if (lengths.empty()) return all;
  std::tie(all.shape, all.rank) = as_matrix(lengths);
  for (const Object& operand : operands) {
    const auto* block = operand.as<Block>();
    if (!block) continue;
    all.cost += block->make ? block->cost : kMostCost;
    if (!all.cheapest && block->shape == all.shape) all.cheapest = block->cheapest;
  }
  return all;
}

// Where a tile that could be made in any layout starts.
Block at_first_site(Context& context, const Block& block, DType dtype,
                    const std::function<Tile(const TiedLayout&)>& make) {
  if (block.cheapest)
    return at_site(context, *block.cheapest, block.rank, LayoutPriority::Loaded, make);
  return at_site(context, usual_layout(context, block.shape, dtype), block.rank,
                 LayoutPriority::Any, make);
}

}  // namespace

Layout usual_layout(Context& context, Shape shape, DType dtype, int inner) {
  const int threads = context.team().threads();
  // Narrower runs keep every thread busy on a small tile.
  int width = tile::kChunkBytes / bytes(dtype);
  while (width > 1 && int64_t{shape[0]} * shape[1] < int64_t{threads} * width) width /= 2;
  const Layout even = Layout::spread(shape, inner, width, threads);
  if (even.slot_count() <= 16) return even;
  const Layout fitted = tile::fitted_layout(shape, inner, width, threads);
  return held_in_registers(2 * fitted.slot_count() < even.slot_count() ? fitted : even);
}

TiedLayout first_layout(Context& context, const Block& block) {
  if (!block.make) return layout_of(block);
  if (block.cheapest) return *block.cheapest;
  return usual_layout(context, block.shape, block.dtype);
}

const Layout& to_layout(Context& context, const Object& object, std::optional<Shape> shape) {
  const auto* layout = object.as<Layout>();
  if (!layout) wrong_kind("the layout", "a Layout", object);
  if (shape && layout->shape() != *shape)
    fail("the layout {} does not fit a {}x{} tile.", to_string(*layout), (*shape)[0], (*shape)[1]);
  if (!is_for_threads(*layout, context.team().threads()))
    fail("the layout {} is for {} threads, but the kernel has {}. Set that with waves().",
         to_string(*layout), layout->thread_count(), context.team().threads());
  return held_in_registers(*layout);
}

Block fixed(Tile tile, Rank rank) { return {tile.shape(), rank, tile.dtype(), std::move(tile)}; }

Block following(const TiedLayout& source, Tile tile, Rank rank) {
  Block block = fixed(std::move(tile), rank);
  if (const TiedLayout own = narrowed(source, block.shape);
      own.shape() == block.shape && own.threads() == block.held.layout().threads())
    block.tie = own.tie;
  return block;
}

Block at_site(Context& context, const TiedLayout& usual, Rank rank, LayoutPriority priority,
              const std::function<Tile(const TiedLayout&)>& make) {
  const TiedLayout layout =
      layout_of_site(context, open_site(context, context.next_key("site"), usual));
  if (priority != LayoutPriority::Any)
    prefer(context, layout.tie, usual,
           kCostForRunOfLoad * std::max(usual.run_length(0, 16), usual.run_length(1, 16)));
  Block block = following(layout, make(layout), rank);
  block.priority = priority;
  return block;
}

Block filled(Shape shape, Rank rank, Value value) {
  const auto make = [value](const Layout& layout) { return Tile::filled(layout, value, 1); };
  return {.shape = shape,
          .rank = rank,
          .dtype = value.type().element,
          .make = make,
          .is_formula = true};
}

Block withheld(Context& context, Shape shape, Rank rank, DType dtype) {
  Block block = filled(shape, rank, context.withheld(signless(dtype)));
  block.dtype = dtype;
  return block;
}

Block in_registers(Context& context, const Block& block) {
  if (block.make) {
    Block made = at_first_site(context, block, block.dtype, [&](const TiedLayout& layout) {
      return in_layout(context, block, layout);
    });
    made.dtype = block.dtype;
    return made;
  }
  Block held = block;
  held.held = finished(context, block);
  held.running = false;
  return held;
}

void ask_for(Context& context, const Block& block, const TiedLayout& layout) {
  if (block.make)
    prefer(context, block.tie, narrowed(layout, block.shape), kCostOfOtherReader);
  else
    note_use(context, block, narrowed(layout, block.shape));
}

Tile in_layout(Context& context, const Block& block, const TiedLayout& layout) {
  held_in_registers(layout);
  ++context.collectives;
  if (context.producing) return Tile::filled(layout, context.withheld(signless(block.dtype)), 1);
  if (const int rows = layout.shape()[0]; block.shape[0] != 1 && block.shape[0] != rows)
    return in_layout(context, with_rows(context, block, rows), layout);
  ask_for(context, block, layout);
  if (!block.make) return converted_to(context, block, layout);
  return relayout(context.team(), block.make(narrowed(layout, block.shape)), layout);
}

Tile converted_to(Context& context, const Block& block, const Layout& layout) {
  ++context.collectives;
  const Layout own = narrowed(layout, block.shape);
  std::optional<Tile> copy = early_copy(context, block.held, own);
  if (!copy) copy = by_formula(context, block, own);
  return relayout(context.team(), copy ? *copy : finished(context, block), layout);
}

Block transposed(const Block& block) {
  Block turned = block;
  turned.shape = {block.shape[1], block.shape[0]};
  if (block.make)
    turned.make = [make = block.make](const TiedLayout& layout) {
      return make(layout.transposed()).transposed();
    };
  else
    turned.held = block.held.transposed();
  if (block.cheapest) turned.cheapest = block.cheapest->transposed();
  if (++turned.cost > 16 * kMostCost && block.make)
    fail("a tile is transposed too many times before its first use.");
  turned.formula.reset();
  if (block.formula && block.formula->cost < kMostCost)
    turned.formula = std::make_shared<const Block>(transposed(*block.formula));
  turned.tie = block.tie.transposed();
  if (turned.staged) {
    turned.staged->layout.shape = turned.shape;
    turned.staged->layout.inner ^= 1;
  }
  return turned;
}

Lengths broadcast_lengths(const Objects& operands) {
  Lengths all;
  const Object* first = nullptr;
  for (const Object& operand : operands) {
    const auto* block = operand.as<Block>();
    if (!block) continue;
    first = first ? first : &operand;
    const Lengths own = lengths_of(*block);
    if (own.size() > all.size()) all.insert(all.begin(), own.size() - all.size(), 1);
    for (size_t i = 0; i < own.size(); ++i) {
      int& length = all[all.size() - own.size() + i];
      if (own[i] != 1 && length != 1 && own[i] != length)
        fail("{} and {} do not broadcast. Make a row a column with [:, None].", describe(*first),
             describe(operand));
      length = std::max(length, own[i]);
    }
  }
  for (const Object& operand : operands)
    if (const auto* value = operand.as<Dynamic>(); first && value && value->value.type().count != 1)
      fail<TypeError>("{} cannot be combined with {}.", describe(*first), describe(operand));
  return all;
}

Object pointwise(Context& context, const Objects& operands, const Elementwise& f, bool effects) {
  Block result = broadcast(operands);
  if (result.rank == 0) return on_values(operands, f);
  int least = 1;  // of the width: narrow floats are converted and computed two at a time
  if (!effects || context.producing) {
    // One element, which nothing uses, shows the type and any mistake.
    std::vector<Value> probes;
    for (const Object& operand : operands)
      probes.push_back(operand.as<Block>()
                           ? context.builder.zero(signless(operand.as<Block>()->dtype))
                           : operand.as<Dynamic>()->value);
    result.dtype = f(probes).type().element;
    const auto is_narrow = [](DType dtype) { return is_float(dtype) && bits(dtype) <= 16; };
    if (is_narrow(result.dtype) ||
        std::ranges::any_of(probes, [&](Value x) { return is_narrow(x.type().element); }))
      least = 2;
    if (context.producing) return withheld(context, result.shape, result.rank, result.dtype);
    if (result.cost <= kMostCost) {
      result.make = [&context, operands, f, least](const TiedLayout& layout) {
        return applied(context, operands, f, layout, least);
      };
      result.is_formula = std::ranges::all_of(
          operands, [](const Object& x) { return !x.as<Block>() || x.as<Block>()->is_formula; });
      return result;
    }
  }

  const Block* leader = nullptr;
  for (const Object& operand : operands) {
    const auto* block = operand.as<Block>();
    if (block && !block->make && block->shape == result.shape &&
        (!leader || block->priority > leader->priority))
      leader = block;
  }
  const int width = !leader   ? least
                    : effects ? 1
                              : std::max(std::gcd(leader->held.width(), 8), least);
  const auto make = [&](const TiedLayout& layout) {
    return applied(context, operands, f, layout, width);
  };
  if (!leader) {
    result = at_first_site(context, result, DType::F32, make);
  } else if (!effects && is_invariant(context, leader->held)) {
    // If the result has to be converted, the leader can be instead, and before the loop.
    result = at_site(context, layout_of(*leader), result.rank, leader->priority, make);
  } else {
    result = following(layout_of(*leader), make(layout_of(*leader)), result.rank);
    result.priority = leader->priority;
  }
  if (const auto formulas =
          effects || !is_integer(result.dtype) ? std::nullopt : as_formulas(operands))
    remember_formula(result, broadcast(*formulas).cost,
                     [&context, all = *formulas, f, least](const TiedLayout& layout) {
                       return applied(context, all, f, layout, least);
                     });
  return result;
}

Object pointwise(Context& context, const Objects& operands, Opcode code) {
  return pointwise(context, operands, [code](auto x) { return x[0].builder->op(code, x); });
}

}  // namespace rocke::lang
