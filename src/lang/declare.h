// The parameters of the author's function, as the kernel's and as the objects that it is called
// with.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// What the function sees of a compile-time parameter that has this value.
Object constant_object(const Program& program, const Declared& declared, const Constant& value);
Objects declare(Context& context, const Arguments& arguments);

}  // namespace rocke::lang
