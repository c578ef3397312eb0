// Refusals that many ops share. `what` names the user's argument.
#pragma once

#include "kernels/call.h"

namespace rocke {

void require_type(std::string_view what, DType type, const std::vector<DType>& allowed);
// float16, bfloat16 or float32.
void require_float(std::string_view what, DType type);
// int32 or int64.
void require_index(std::string_view what, DType type);

inline bool is_half(DType type) { return type == DType::F16 || type == DType::BF16; }
inline bool is_fp8(DType type) { return type >= DType::FP8E4M3 && type <= DType::BF8E5M2FNUZ; }
inline bool is_quantized(DType type) { return type == DType::I8 || is_fp8(type); }

// `axes` reads like "[tokens, hidden]".
const TensorArg& require_rank(const Call& call, std::string_view what, int rank,
                              std::string_view axes);
// These pass a tensor that is absent.
void require_shape(const Call& call, std::string_view what, const Extents& shape);
void require_broadcast(const Call& call, std::string_view what, const Extents& shape,
                       std::string_view axes = {});
void require_float_broadcast(const Call& call, std::string_view what, const Extents& shape);

// The type that the option out_dtype asks for, else that of the given out, else `usual`.
DType result_type(const Call& call, DType usual);

// A negative axis counts from the end.
int checked_axis(int64_t axis, int rank);

}  // namespace rocke
