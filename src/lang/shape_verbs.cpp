#include "lang/verbs.h"

namespace rocke::lang {

Verbs shape_verbs() { return {}; }

}  // namespace rocke::lang
