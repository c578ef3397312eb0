// Refusals that many ops share. `what` names the user's argument.
#pragma once

#include "kernels/call.h"

namespace rocke {

void require_type(std::string_view what, DType type, const std::vector<DType>& allowed);
// float16, bfloat16 or float32.
void require_float(std::string_view what, DType type);
// int32 or int64.
void require_index(std::string_view what, DType type);
// int8 and the 8-bit floats.
bool is_quantized(DType type);

// `axes` reads like "[tokens, hidden]".
const TensorArg& require_rank(const Call& call, std::string_view what, int rank,
                              std::string_view axes);
// These pass a tensor that is absent.
void require_shape(const Call& call, std::string_view what, const Extents& shape);
void require_float_broadcast(const Call& call, std::string_view what, const Extents& shape);

// The type that the option out_dtype asks for, else that of the given out, else `usual`.
DType result_type(const Call& call, DType usual);

// A negative axis counts from the end.
int checked_axis(int64_t axis, int rank);

}  // namespace rocke
