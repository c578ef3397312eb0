#include "lang/layout_inference.h"

namespace rocke::lang {

Layout narrowed(Layout layout, Shape shape) {
  for (const int axis : {0, 1})
    if (shape[axis] == 1) layout = layout.collapsed(axis);
  return layout;
}

size_t open_site(Context& context, const Key& key, const Layout& usual) {
  const auto inferred = context.inferences.layouts.find(key);
  const bool fits =
      inferred != context.inferences.layouts.end() && inferred->second.shape() == usual.shape();
  context.sites.push_back({key, fits ? inferred->second : usual});
  return context.sites.size() - 1;
}

void ask_for(Context& context, const std::vector<SiteUse>& sites, const Layout& layout,
             LayoutPriority by) {
  for (const SiteUse& use : sites) {
    Context::Site& site = context.sites[use.index];
    if (site.wanted && site.by >= by) continue;
    const Layout wanted =
        narrowed(use.transposed ? layout.transposed() : layout, site.used.shape());
    if (wanted.shape() != site.used.shape()) continue;
    site.wanted = wanted;
    site.by = by;
  }
}

bool infer_layouts(Context& context) {
  bool any = false;
  for (const Context::Site& site : context.sites) {
    if (!site.wanted || *site.wanted == site.used) continue;
    context.inferences.layouts[site.key] = *site.wanted;
    any = true;
  }
  return any;
}

}  // namespace rocke::lang
