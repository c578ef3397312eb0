// Which layout each site gets.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// The part of `layout` for a tile that is repeated to fill it.
Layout narrowed(Layout layout, Shape shape);

// Opens a site, and gives its index in Context::sites.
size_t open_site(Context& context, const Key& key, const Layout& usual);
void ask_for(Context& context, const std::vector<SiteUse>& sites, const Layout& layout,
             LayoutPriority by);
// Stores what the sites were asked for in the inferences. Whether that is anything new.
bool infer_layouts(Context& context);

}  // namespace rocke::lang
