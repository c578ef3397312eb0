// Tiles of three axes to and from tensors. Each is moved as the matrix of all its planes' rows.
#pragma once

#include "lang/context.h"

namespace rocke::lang {

// Whether any is a tile of three axes.
bool any_has_planes(const Objects& objects);

// view[indices] and view[indices] = value, where an index has three axes.
Object gather_planes(Context& context, const View& view, const Objects& indices);
void scatter_planes(Context& context, const View& view, const Objects& indices,
                    const Object& value);

// Tensor.load and Tensor.store, with their arguments.
Object load_planes(Context& context, const Objects& a);
Object store_planes(Context& context, const Objects& a);

}  // namespace rocke::lang
