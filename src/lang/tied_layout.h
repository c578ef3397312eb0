// A layout, with how it follows from a site: a place where the layout was free to choose.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tile/layout.h"

namespace rocke::lang {

using tile::Layout;

// How one layout follows from another, so that no element changes its thread. Either way may have
// no answer for some layouts, and `backward` may be empty.
struct LayoutRule {
  using Map = std::function<std::optional<Layout>(const Layout&)>;
  Map forward, backward;
};

// The layout of a site, after some rules. With no site, the layout cannot change.
struct LayoutTie {
  int site = -1;
  std::vector<std::shared_ptr<const LayoutRule>> rules;

  bool is_free() const { return site >= 0; }
  LayoutTie then(std::shared_ptr<const LayoutRule> rule) const;
  LayoutTie transposed() const;
  bool is_transposed() const;
  bool operator==(const LayoutTie&) const = default;
};

struct TiedLayout : Layout {
  TiedLayout(Layout layout = {}, LayoutTie from = {})  // NOLINT(google-explicit-constructor)
      : Layout(std::move(layout)), tie(std::move(from)) {}

  TiedLayout transposed() const { return {Layout::transposed(), tie.transposed()}; }
  TiedLayout collapsed(int axis) const;
  std::optional<TiedLayout> then(LayoutRule rule) const;

  LayoutTie tie;
};

// The part of `layout` for a tile that is repeated to fill it.
TiedLayout narrowed(TiedLayout layout, tile::Shape shape);

}  // namespace rocke::lang
