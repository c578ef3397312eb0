#include "lang/tied_layout.h"

#include <array>

namespace rocke::lang {
namespace {

// A layout that is further than this from its site is taken as it is.
constexpr size_t kMostLayoutRules = 16;

// Each of these exists once, so that ties can be compared.
const std::shared_ptr<const LayoutRule>& transposing_rule() {
  const auto turn = [](const Layout& layout) { return layout.transposed(); };
  static const auto rule = std::make_shared<const LayoutRule>(LayoutRule{turn, turn});
  return rule;
}

const std::shared_ptr<const LayoutRule>& collapsing_rule(int axis) {
  const auto along = [](int each) {
    return std::make_shared<const LayoutRule>(
        LayoutRule{[each](const Layout& layout) { return layout.collapsed(each); }, {}});
  };
  static const std::array rules = {along(0), along(1)};
  return rules.at(axis);
}

}  // namespace

LayoutTie LayoutTie::then(std::shared_ptr<const LayoutRule> rule) const {
  if (!is_free() || rules.size() == kMostLayoutRules) return {};
  LayoutTie longer = *this;
  longer.rules.push_back(std::move(rule));
  return longer;
}

LayoutTie LayoutTie::transposed() const {
  if (!is_transposed()) return then(transposing_rule());
  return {site, {rules.begin(), rules.end() - 1}};
}

bool LayoutTie::is_transposed() const {
  return !rules.empty() && rules.back() == transposing_rule();
}

TiedLayout TiedLayout::collapsed(int axis) const {
  return {Layout::collapsed(axis), shape()[axis] == 1 ? tie : tie.then(collapsing_rule(axis))};
}

std::optional<TiedLayout> TiedLayout::then(LayoutRule rule) const {
  std::optional<Layout> next = rule.forward(*this);
  if (!next) return std::nullopt;
  return TiedLayout(std::move(*next),
                    tie.then(std::make_shared<const LayoutRule>(std::move(rule))));
}

TiedLayout narrowed(TiedLayout layout, tile::Shape shape) {
  for (const int axis : {0, 1})
    if (shape[axis] == 1) layout = layout.collapsed(axis);
  return layout;
}

}  // namespace rocke::lang
