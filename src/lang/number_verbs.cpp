#include "lang/verbs.h"

namespace rocke::lang {

Verbs number_verbs() { return {}; }

}  // namespace rocke::lang
