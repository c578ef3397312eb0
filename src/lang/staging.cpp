#include "lang/staging.h"

#include <algorithm>
#include <numeric>

#include "lang/feed.h"
#include "lang/tiles.h"
#include "lang/turns.h"
#include "lang/windows.h"
#include "support/error.h"

namespace rocke::lang {
namespace {

// All that says where a piece is.
std::vector<Value*> values_in(Piece& piece) {
  View& view = piece.view;
  std::vector<Value*> values = {&view.memory.base, &piece.origin[0].value, &piece.origin[1].value};
  if (view.exists) values.push_back(&view.exists);
  for (auto* list : {&view.memory.extents, &view.memory.strides})
    for (Value& value : *list) values.push_back(&value);
  for (auto* by_axis : {&view.indices, &view.corner})
    for (auto& [axis, value] : *by_axis) values.push_back(&value);
  return values;
}

// Whether the operand is that tile or its transpose, and then which.
std::optional<bool> transposes(const Block& operand, const Tile& tile) {
  if (operand.make ||
      !std::ranges::equal(operand.held.chunks(), tile.chunks(), {}, &Value::id, &Value::id))
    return std::nullopt;
  if (operand.held.layout() == tile.layout()) return false;
  return operand.held.layout() == tile.layout().transposed() ? std::optional(true) : std::nullopt;
}

std::vector<Value> placeholders(Context& context, Loop& loop, Value round, size_t load,
                                size_t first, const std::vector<ir::Type>& types) {
  ir::Builder& b = context.builder;
  const size_t tensor = loop.staging->loads.at(load).piece.view.tensor;
  const Value any = round < 0;
  Placeholders group{{}, round.id, load, first};
  std::vector<Value> values;
  for (const ir::Type type : types) {
    const Value other = type.is_data() ? b.zero(type) : context.address_of(tensor);
    group.values.push_back(values.emplace_back(select(any, other, other)).id);
  }
  // Where other waves copy, the team only needs to know what kind of piece it is.
  if (context.producing || loop.staging->options.schedule != tile::Schedule::Specialized)
    loop.placeholders.push_back(std::move(group));
  return values;
}

Source source_at(Context& context, Loop& loop, size_t index, Value round) {
  const LoopLoad& planned = loop.staging->loads.at(index);
  Source source{planned.piece};
  const std::vector<Value*> places = values_in(source.piece);
  const std::vector<Value> values = placeholders(context, loop, round, index, 0, planned.types);
  for (size_t i = 0; i < places.size(); ++i) *places[i] = values[i];
  if (!planned.gathered) return source;
  const auto make = [&context, &loop, index, round, first = places.size()](const Layout& layout) {
    loop.gathered_rows[index] = layout;
    return Tile(layout, placeholders(context, loop, round, index, first,
                                     std::vector<ir::Type>(layout.slot_count(), DType::I64)));
  };
  source.rows = Block{{planned.piece.shape[0], 1}, 2, DType::I64, {}, make};
  return source;
}

void store_residents(Context& context, Loop& loop) {
  for (const auto& [name, k_first] : loop.staging->resident) {
    const Tile tile = in_registers(context, loop.invariants.at(name)).held;
    loop.resident[name] = stored_for_atoms(context, tile, k_first ? 0 : 1);
  }
  if (!loop.resident.empty()) context.team().sync();
}

}  // namespace

Loop& open_loop(Context& context) {
  Loop& loop =
      context.loops.emplace_back(Loop{context.next_key("loop"), context.here(),
                                      context.run_time_depth + 1, context.builder.lds_mark()});
  loop.in_pipeline = context.stage != nullptr || context.in_windows;
  for (const Frame* frame = context.frame; frame; frame = frame->outer)
    for (const auto& [name, object] : frame->variables)
      if (const auto* block = object.as<Block>(); block && !block->make && block->rank == 2)
        loop.invariants.emplace(name, *block);
  Key key = loop.key;
  key.producing = false;
  const auto planned = context.inferences.stagings.find(key);
  if (planned != context.inferences.stagings.end() &&
      (!context.producing || planned->second.options.schedule == tile::Schedule::Specialized))
    loop.staging = &planned->second;
  return loop;
}

Iteration staged_rounds(Context& context, Loop& loop, Value rounds,
                        const std::function<Dynamic(Value round)>& item) {
  const auto run = [&context, &loop, rounds, item](const ir::Carried& carried,
                                                   const Iteration::Body& body) {
    ir::Builder& b = context.builder;
    const Staging& staging = *loop.staging;
    const Value last = max(rounds - 1, 0);
    // A round past the last is outside every tensor. It has the last one's coordinates, which are
    // as the program says they are.
    const auto sources = [&](Value round) {
      const bool exact = staging.options.engine == tile::CopyEngine::Tma;
      std::vector<Source> all;
      for (const auto& [index, load] : staging.loads) {
        all.push_back(source_at(context, loop, index, exact ? round : min(round, last)));
        if (!exact) all.back().piece = only_if(all.back().piece, round < rounds);
      }
      return all;
    };
    const int mark = b.lds_mark();
    if (!context.producing) store_residents(context, loop);
    std::vector<tile::Supply> supplies;
    for (size_t i = 0; staging.late && i < staging.loads.size(); ++i)
      supplies.push_back(i == staging.late ? tile::Supply::Late : tile::Supply::EachStep);
    feed(context, {loop.key, rounds, staging.options, supplies, sources, &staging},
         context.producing ? ir::Carried() : tile::operator+(carried, loop.deferred.a.carried()),
         [&](const Object& given) {
           if (given.is_none()) return body({});
           auto next = given.as<Tuple>()->items.begin();
           const Value round = next->as<Dynamic>()->value;
           for (const auto& [index, load] : staging.loads) loop.tiles[index] = *++next;
           body(item(round));
         });
    // The waves that copy have no use for the body, but for the places that it computes.
    if (context.producing) {
      Stage stage{.call = loop.key.node, .depth = loop.depth, .staging = &staging};
      Stage* outer = std::exchange(context.stage, &stage);
      b.loop(b.integer(0), rounds, b.integer(1), carried, [&](Value round) { body(item(round)); });
      context.stage = outer;
    }
    if (!loop.resident.empty()) context.team().sync();
    b.release_lds(mark);
  };
  return {run, true, true};
}

void build_round(Context& context, Loop& loop, const std::function<void()>& body) {
  if (body) {
    loop.anchor = context.builder.integer(0).id;
    loop.loads.clear();
    loop.products.clear();
  }
  if (loop.staging && loop.staging->late && !context.producing)
    skewed_round(context, loop, body);
  else
    body();
}

LoopLoad* note_load(Context& context, const Source& source, bool may_stage) {
  Loop* loop = context.loop;
  if (!loop || loop->depth != context.run_time_depth || context.guard || context.in_windows)
    return nullptr;
  LoopLoad& load = loop->loads.emplace_back(
      LoopLoad{source.piece, !source.rows.is_none(), may_stage, memory_form(context, source)});
  for (const Value* value : values_in(load.piece)) {
    load.values.push_back(value->id);
    load.types.push_back(value->type());
  }
  if (const size_t index = loop->loads.size() - 1;
      loop->staging && loop->staging->loads.contains(index)) {
    const LoopLoad& planned = loop->staging->loads.at(index);
    if (load.piece.view.tensor != planned.piece.view.tensor ||
        load.piece.shape != planned.piece.shape || load.form != planned.form ||
        load.types != planned.types)
      fail("this load is not the one that its loop was planned for.");
  }
  const auto* rows = source.rows.as<Block>();
  if (rows && context.inferences.effort == Effort::Survey)
    for (const Tile held = in_registers(context, *rows).held; const Value chunk : held.chunks())
      load.values.push_back(chunk.id);
  return &load;
}

Object staged_load(Context& context, const Source& source) {
  Loop& loop = *context.loop;
  const size_t index = loop.loads.size() - 1;
  if (!loop.tiles.contains(index)) return {};
  LoopLoad& load = loop.loads.back();
  if (const auto* rows = source.rows.as<Block>()) {
    const Layout& layout = loop.gathered_rows.at(index);
    const Tile starts = in_layout(context, *rows, layout);
    for (int slot = 0; slot < layout.slot_count(); ++slot)
      load.values.push_back(starts.slots(slot, 1).id);
  }
  return loop.tiles[index];
}

void note_product(Context& context, const Block& a, const Block& b, bool accumulates) {
  LoopProduct product{{a.shape[0], b.shape[0]}, a.shape[1], a.dtype, accumulates};
  Loop* loop = context.loop;
  product.in_every_round = loop && loop->depth == context.run_time_depth;
  for (size_t side = 0; loop && side < 2; ++side) {
    const Block& operand = side == 0 ? a : b;
    for (size_t i = 0; i < loop->loads.size(); ++i) {
      const std::optional<Tile>& tile = loop->loads[i].result;
      if (const auto turned = tile ? transposes(operand, *tile) : std::nullopt)
        product.operands[side] = {static_cast<int>(i), "", *turned};
    }
    for (const auto& [name, block] : loop->invariants)
      if (const auto turned = transposes(operand, block.held))
        product.operands[side] = {-1, name, *turned};
  }
  if (loop) loop->products.push_back(product);
  context.products.push_back(product);
}

std::optional<tile::SharedTile> resident_copy(const Context& context, const Block& operand) {
  if (!context.loop) return std::nullopt;
  for (const auto& [name, copy] : context.loop->resident)
    if (const auto turned = transposes(operand, context.loop->invariants.at(name).held))
      return *turned ? tile::transposed(copy) : copy;
  return std::nullopt;
}

tile::SharedTile stored_for_atoms(Context& context, const Tile& tile, int inner) {
  ir::Builder& b = context.builder;
  const auto layout = tile::SharedLayout::for_tma(
      tile.shape(), inner, tile.dtype(), std::gcd(tile.shape()[inner] * bytes(tile.dtype()), 128));
  const tile::SharedTile buffer{b.allocate_lds(layout.size_bytes(), 1024), 0, layout};
  store(context.team(), buffer, tile);
  b.op(Opcode::FenceAsync);
  return buffer;
}

}  // namespace rocke::lang
