#include "lang/verbs.h"

namespace rocke::lang {

Verbs scaled_product_verbs() { return {}; }

}  // namespace rocke::lang
