// What a tensor's address and strides let a kernel assume. A negative axis counts from the end, and
// the stride of an axis with one element is never looked at, since frameworks leave anything there.
#pragma once

#include "kernels/call.h"
#include "tile/memory_form.h"

namespace rocke {

// The largest power of two, up to 16, that divides the address of every line along `inner`.
int line_alignment(const TensorArg& tensor, int inner);

// The most elements, up to `most`, that every run along the last axis can be moved in at once.
int run_width(const TensorArg& tensor, int most);

// The strongest form of its matrices whose rows run along `inner` and follow each other along
// `outer`. The form's own inner axis is 0 if `inner` comes first.
tile::MemoryForm form_of(const TensorArg& tensor, int outer, int inner);

// If it has at most one such row, this gives that the pitch which allows the strongest form.
TensorArg with_pitch(TensorArg tensor, int outer, int inner);

// Whether a tensor map can describe it. See MapForm for `broadcasts`.
bool fits_tma(const TensorArg& tensor, int inner, bool broadcasts = false);

}  // namespace rocke
