// The operator @. Tiles of three axes are batches of matrices, as in NumPy.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// One product for each plane. A matrix, or a batch of one, goes with every plane of the other side.
Object matrix_product(Context& context, const Object& a, const Object& b);

}  // namespace rocke::lang
