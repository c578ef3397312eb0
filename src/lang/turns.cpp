#include "lang/turns.h"

#include <numeric>

#include "lang/tiles.h"
#include "support/error.h"
#include "tile/exchange.h"
#include "tile/reduce.h"

namespace rocke::lang {
namespace {

// What makes the tile of a product that has yet to start.
struct NotYetMultiplied {
  Tile operator()(const Layout&) const {
    fail("this needs the result of the round's last product, which has not started.");
  }
};

// Computed by here. LLVM would otherwise leave that to the turn that uses it.
Tile computed(const Tile& tile) {
  const int word = std::max(32 / bits(tile.dtype()), 1);
  return map(tile.rearranged(tile.layout(), std::lcm(tile.width(), word)),
             [](Value chunk) { return ir::pinned(chunk); });
}

Block started(const tile::Mma& mma, const tile::Operand& a, const tile::Operand& b,
              const std::optional<Tile>& sums) {
  Block result = fixed(sums ? mma(a, b, *sums) : mma(a, b), 2);
  result.running = mma.atom().asynchronous;
  return result;
}

// The instruction reads a's registers until it ends.
Block with_registers_free(Context& context, const Block& result, const tile::Operand& a) {
  return std::holds_alternative<Tile>(a) ? in_registers(context, result) : result;
}

tile::SharedTile late_tile(const Context& context) {
  const Stage& stage = *context.stage;
  return std::get<tile::SharedTile>(stage.pipeline->acquire(stage.staging->late.value_or(0))[0]);
}

// Starts the product that the round before left, and gives its variable the result.
void start_deferred(Context& context, Loop& loop) {
  Deferred& deferred = loop.deferred;
  tile::SharedTile b = late_tile(context);
  b.layout = deferred.b;
  const tile::Mma mma(context.team(), deferred.layouts.value());
  deferred.result = mma(deferred.a, b, deferred.sums);
}

Block deferred_product(Context& context, const tile::Mma& mma, const tile::Operand& a,
                       const tile::Operand& b, const std::function<std::optional<Tile>()>& sums) {
  Deferred& deferred = context.loop->deferred;
  const auto* shared = std::get_if<tile::SharedTile>(&b);
  if (!mma.atom().asynchronous || !std::holds_alternative<Tile>(a) || !shared)
    fail("this product cannot wait for the next round.");
  if (deferred.result) {
    // ptxas moves a wait for products up past arithmetic, but not past this wait, which is over.
    late_tile(context);
    context.builder.op(Opcode::WgmmaWait, {}, {0});  // the new a takes the old one's registers
  }
  deferred.sums = computed(sums().value_or(mma.zeros()));
  deferred.a = computed(std::get<Tile>(a));
  deferred.b = shared->layout;
  deferred.layouts = mma;
  return {mma.c().shape(), 2, mma.atom().accumulator, {}, NotYetMultiplied()};
}

Block skewed_product(Context& context, const tile::Mma& mma, const tile::Operand& a,
                     const tile::Operand& b, const std::function<std::optional<Tile>()>& sums) {
  Loop& loop = *context.loop;
  if (loop.products.size() == loop.staging->products)
    return deferred_product(context, mma, a, b, sums);
  const std::optional<Tile> before = sums();
  if (loop.products.size() > 1) return with_registers_free(context, started(mma, a, b, before), a);
  const bool follows = loop.deferred.layouts.has_value();
  context.stage->pipeline->begin_turn();
  const Block result = started(mma, a, b, before);
  if (follows) start_deferred(context, loop);
  context.stage->pipeline->end_turn();
  return fixed(mma.result(result.held, follows ? 1 : 0), 2);
}

// What makes the tile of the product that the round before left.
struct DeferredResult {
  Context& context;
  const Deferred& deferred;

  Tile operator()(const Layout& layout) const {
    if (!deferred.result) return NotYetMultiplied()(layout);
    Block block = fixed(deferred.result.value_or(Tile()), 2);
    block.running = true;
    return relayout(context.team(), in_registers(context, block).held, layout);
  }
};

// It is made at its use, as all that is computed from it is, so the wait for it comes late.
Block made_late(const Tile& like, decltype(Block::make) make) {
  return {like.shape(), 2, like.dtype(), {}, std::move(make), -16 * kMostCost};
}

}  // namespace

Block start_product(Context& context, const tile::Mma& mma, tile::Operand a, const tile::Operand& b,
                    const std::function<std::optional<Tile>()>& sums) {
  Stage* stage = context.stage;
  if (!stage || !stage->staging || stage->schedule != tile::Schedule::Specialized)
    return with_registers_free(context, started(mma, a, b, sums()), a);
  const Staging& staging = *stage->staging;
  if (staging.late) return skewed_product(context, mma, a, b, sums);
  const std::vector<LoopProduct>& products = context.loop->products;
  const bool is_first = products.size() == 1, is_last = products.size() == staging.products;
  std::optional<Tile> before = sums();
  if (is_last && staging.options.alternate) {
    if (const auto* held = std::get_if<Tile>(&a)) a = computed(*held);
    if (before && staging.chained && !is_first) before = computed(*before);
    stage->pipeline->begin_turn();
  }
  const Block result = started(mma, a, b, before);
  if (is_first) stage->pipeline->end_turn();
  // Once the first product has ended, so has the round before, and its buffers are free. ptxas
  // would run all products one at a time if that round's were waited for apart.
  if (is_first && !is_last && staging.chained && staging.accumulates &&
      products[0].in_every_round) {
    context.builder.op(Opcode::WgmmaWait, {}, {0});
    stage->pipeline->release(0);
    stage->released_early = true;
  }
  return is_last && stage->released_early ? result : with_registers_free(context, result, a);
}

bool comes_late(const Context& context, const Block& b) {
  const Staging* staging = context.stage ? context.stage->staging : nullptr;
  return staging && staging->late && b.staged &&
         context.loop->products.size() == staging->products &&
         std::cmp_equal(b.tie.site, context.stage->sites[*staging->late]);
}

std::optional<Block> rescaled(Context& context, const Object& a, const Object& b) {
  const Block *sums = a.as<Block>(), *factors = b.as<Block>();
  if (!sums || !factors) return std::nullopt;
  if (factors->make.target<DeferredResult>()) std::swap(sums, factors);
  const auto* result = sums->make.target<DeferredResult>();
  if (!result || sums->dtype != DType::F32 || factors->dtype != DType::F32 || factors->rank != 2 ||
      factors->shape != Shape{sums->shape[0], 1})
    return std::nullopt;
  return made_late(
      result->deferred.sums, [&context, sums = *result, by = *factors](const Layout& layout) {
        const Tile column = in_layout(context, by, layout.collapsed(1));
        const Value needed =
            tile::any_lane(any_slot(column, [](Value x) { return equal(x, 1.0) ^ 1; }));
        Tile tile = sums(layout);
        context.builder.branch(context.builder.op(ir::opcode("seldom"), {needed}), tile.carried(),
                               [&] { tile = map(tile, column, std::multiplies()); });
        return tile;
      });
}

void skewed_round(Context& context, Loop& loop, const std::function<void()>& body) {
  Deferred& deferred = loop.deferred;
  std::map<std::string, Object>& variables = context.frame->variables;
  deferred.result.reset();
  if (deferred.layouts) {
    const auto* carried = variables[deferred.variable].as<Block>();
    if (!carried) fail("the loop does not carry the result of its last product.");
    deferred.sums = in_layout(context, *carried, deferred.layouts->c());
    variables[deferred.variable] = made_late(deferred.sums, DeferredResult{context, deferred});
  }
  if (!body) {
    context.stage->pipeline->begin_turn();
    start_deferred(context, loop);
    context.stage->pipeline->end_turn();
    const Block& result = *variables[deferred.variable].as<Block>();
    variables[deferred.variable] = fixed(result.make(deferred.sums.layout()), 2);
    deferred.a = {};
    return;
  }
  body();
  int holders = 0;
  for (auto& [name, object] : variables) {
    const auto* block = object.as<Block>();
    if (!block || !block->make.target<NotYetMultiplied>()) continue;
    deferred.variable = name;
    object = fixed(deferred.sums, 2);
    ++holders;
  }
  if (holders != 1) fail("the result of the loop's last product must go to one variable.");
}

}  // namespace rocke::lang
