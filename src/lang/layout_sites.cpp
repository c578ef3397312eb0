#include "lang/layout_sites.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "tile/exchange.h"

namespace rocke::lang {
namespace {

// Weights are in sixteenths of a byte, and a loop is taken to have 16 rounds.
constexpr int64_t kWeightOfByte = 16;
// What the two barriers of a conversion cost, however small the tile.
constexpr int64_t kBytesForBarriers = 4096;
// A larger copy would crowd the loop's own tiles out of a thread's registers.
constexpr int kMostBytesOfEarlyCopy = 256;
constexpr size_t kMostInvariantTiles = 256;

int64_t rounds_at(size_t depth) { return int64_t{1} << 4 * std::min<size_t>(depth, 4); }

int64_t elements_of(const Layout& layout) { return int64_t{layout.shape()[0]} * layout.shape()[1]; }

void add_conversion(Context& context, const TiedLayout& has, const TiedLayout& needs, DType dtype,
                    int64_t weight_of_byte) {
  if (context.inferences.layouts.are_final || has.tie == needs.tie) return;
  const int64_t size = elements_of(has) * bytes(dtype) + kBytesForBarriers;
  context.layout_uses.push_back({has, needs, size * weight_of_byte});
}

void collect_invariants(const std::string& name, const Object& object, int depth, OpenLoop& loop) {
  if (loop.tiles.size() >= kMostInvariantTiles) return;
  if (const auto* block = object.as<Block>(); block && !block->make && !block->running)
    loop.tiles.emplace(name, block->held);
  const auto* tuple = depth < 2 ? object.as<Tuple>() : nullptr;
  for (size_t i = 0; tuple && i < std::min(tuple->items.size(), kMostInvariantTiles); ++i)
    collect_invariants(format("{} {}", name, i), tuple->items[i], depth + 1, loop);
}

struct FoundInvariant {
  size_t depth;  // of the outermost loop that it was there before
  const std::string& name;
  bool transposed;
};

std::optional<FoundInvariant> find_invariant(const Context& context, const Tile& tile) {
  for (size_t depth = 0; depth < context.open_loops.size(); ++depth) {
    for (const auto& [name, held] : context.open_loops[depth].tiles) {
      if (!std::ranges::equal(held.chunks(), tile.chunks(), {}, &Value::id, &Value::id)) continue;
      if (held.layout() == tile.layout()) return FoundInvariant{depth, name, false};
      if (held.layout() == tile.layout().transposed()) return FoundInvariant{depth, name, true};
    }
  }
  return std::nullopt;
}

bool choose_early_copies(Context& context, const std::vector<Layout>& sites) {
  decltype(LayoutChoices::early_copies) chosen;
  for (const InvariantUse& use : context.invariant_uses) {
    const std::optional<Layout> has = resolved(use.has, sites), needs = resolved(use.needs, sites);
    if (!has || !needs || has->threads() == needs->threads() ||
        needs->slot_count() * use.element_bytes > kMostBytesOfEarlyCopy)
      continue;
    std::vector<Layout>& layouts = chosen[use.tile];
    if (std::ranges::count(layouts, needs->threads(), &Layout::threads) == 0)
      layouts.push_back(*needs);
  }
  return std::exchange(context.inferences.layouts.early_copies, chosen) != chosen;
}

bool choose_swizzles(Context& context, const std::vector<Layout>& sites) {
  bool any = false;
  for (const Context::SharedBuffer& buffer : context.buffers) {
    if (!buffer.swizzled || buffer.accesses.empty()) continue;
    tile::SharedLayout plain = buffer.tile.layout;
    plain.flips = {};
    std::vector<tile::SharedAccess> accesses;
    for (const auto& [layout, direction] : buffer.accesses)
      accesses.push_back(plan_access(context.target(), resolved(layout, sites).value_or(layout), 1,
                                     signless(plain.dtype), direction));
    const auto flips = swizzled_for(context.target(), plain, accesses).flips;
    context.inferences.layouts.swizzles[buffer.key] = flips;
    any |= flips != buffer.tile.layout.flips;
  }
  return any;
}

// The team goes on while TMA stores a tile, so it is only for a tensor that nothing else touches.
std::optional<TmaStore> first_tma_store(const Context& context, const std::vector<Layout>& sites) {
  if (!context.inferences.specialized) return std::nullopt;
  for (const Context::AlignedStore& store : context.aligned_stores) {
    const TensorParameter& tensor = context.tensors[store.tensor];
    if (tensor.tile_accesses > 1 || tensor.exposed) continue;
    try {
      const tile::WriterPlan plan(context.target(), tile::StorePath::Tma,
                                  resolved(store.layout, sites).value_or(store.layout), store.dtype,
                                  1, 0);
      if (context.inferences.specialized->lds_bytes + plan.lds_bytes <= context.target().lds_bytes)
        return TmaStore{store.tensor, plan};
    } catch (const ValueError&) {
      continue;
    }
  }
  return std::nullopt;
}

bool choose_tma_store(Context& context, const std::vector<Layout>& sites) {
  const std::optional<TmaStore> chosen = first_tma_store(context, sites);
  const std::optional<TmaStore> before =
      std::exchange(context.inferences.layouts.tma_store, chosen);
  return before && chosen ? before->tensor != chosen->tensor ||
                                !before->fits(chosen->plan.piece, chosen->plan.staging.dtype)
                          : before.has_value() != chosen.has_value();
}

}  // namespace

size_t open_site(Context& context, const Key& key, const Layout& usual) {
  const std::map<Key, Layout>& chosen = context.inferences.layouts.sites;
  const auto found = chosen.find(key);
  const bool fits = found != chosen.end() && found->second.shape() == usual.shape();
  context.sites.push_back({key, fits ? found->second : usual});
  return context.sites.size() - 1;
}

TiedLayout layout_of_site(const Context& context, size_t site) {
  return {context.sites[site].used, {static_cast<int>(site)}};
}

void note_use(Context& context, const Block& block, const TiedLayout& layout) {
  if (context.inferences.layouts.are_final) return;
  const TiedLayout has = layout_of(block);
  const int size = bytes(block.dtype);
  const std::optional<FoundInvariant> found = find_invariant(context, block.held);
  if (!found || layout.slot_count() * size > kMostBytesOfEarlyCopy)
    return note_conversion(context, has, layout, block.dtype);
  Key key = context.open_loops[found->depth].key;
  key.part = found->name;
  context.invariant_uses.push_back({key, found->transposed ? has.transposed() : has,
                                    found->transposed ? layout.transposed() : layout, size});
  // A copy takes registers throughout the loop, so it is still worse than a conversion outside.
  const int64_t more = 4 * std::ssize(context.open_loops);
  add_conversion(context, has, layout, block.dtype,
                 (kWeightOfByte + more) * rounds_at(found->depth));
}

void note_conversion(Context& context, const TiedLayout& has, const TiedLayout& needs,
                     DType dtype) {
  add_conversion(context, has, needs, dtype, kWeightOfByte * rounds_at(context.open_loops.size()));
}

void prefer(Context& context, const LayoutTie& tie, const TiedLayout& layout, double bytes) {
  if (context.inferences.layouts.are_final || !tie.is_free()) return;
  const int64_t weight = elements_of(layout) * kWeightOfByte * rounds_at(context.open_loops.size());
  context.layout_uses.push_back(
      {{layout, tie}, layout, 2 + static_cast<int64_t>(static_cast<double>(weight) * bytes), true});
}

LayoutLoop::LayoutLoop(Context& context) : context_(context) {
  OpenLoop loop{context.next_key("layouts")};
  for (const Frame* frame = context.frame; frame; frame = frame->outer)
    for (const auto& [name, object] : frame->variables) collect_invariants(name, object, 0, loop);
  const auto& chosen = context.inferences.layouts.early_copies;
  Key key = loop.key;
  for (const auto& [name, tile] : loop.tiles) {
    key.part = name;
    const auto found = chosen.find(key);
    if (found == chosen.end()) continue;
    for (const Layout& layout : found->second)
      if (layout.shape() == tile.shape())
        loop.copies.emplace(name, relayout(context.team(), tile, layout));
  }
  context.open_loops.push_back(std::move(loop));
}

bool is_invariant(const Context& context, const Tile& tile) {
  return find_invariant(context, tile).has_value();
}

std::optional<Tile> early_copy(const Context& context, const Tile& tile, const Layout& layout) {
  const std::optional<FoundInvariant> found = find_invariant(context, tile);
  if (!found) return std::nullopt;
  for (const auto& [name, copy] : context.open_loops[found->depth].copies)
    if (const Tile turned = found->transposed ? copy.transposed() : copy;
        name == found->name && turned.layout().threads() == layout.threads())
      return turned;
  return std::nullopt;
}

bool choose_layouts(Context& context) {
  std::vector<Layout> sites;
  for (const Context::Site& site : context.sites) sites.push_back(site.used);
  sites = infer_layouts(std::move(sites), context.layout_uses);
  bool any = context.is_sketch;
  for (size_t i = 0; i < sites.size(); ++i) {
    context.inferences.layouts.sites[context.sites[i].key] = sites[i];
    any |= sites[i] != context.sites[i].used;
  }
  for (size_t i = 0; i < context.tensors.size(); ++i)
    if (context.needs_order(i) || context.writes_by_pointer)
      context.inferences.layouts.changing.insert(i);
  any |= choose_early_copies(context, sites);
  any |= choose_swizzles(context, sites);
  any |= choose_tma_store(context, sites);
  return any;
}

}  // namespace rocke::lang
