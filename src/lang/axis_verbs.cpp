#include "lang/verbs.h"

namespace rocke::lang {

Verbs axis_verbs() { return {}; }

}  // namespace rocke::lang
