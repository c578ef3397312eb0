// The gated delta rule in float32. The chunked kernels have 16-bit operands, so this one goes
// through a sequence token by token, with the state in registers throughout.
//
//                  keys
//            +-------------+      A workgroup has kTokenColumns of the state's columns, and
//    values  | 16 lanes    |      kTokenLanes lanes share each. For a token they
//            | 16 lanes    |        1. decay the column, and sum column * k: what it predicts of v
//            | ...         |        2. add k * beta * (v - that prediction)
//            +-------------+        3. sum column * q: the result
#pragma once

#include "kernels/delta/prefill.h"

namespace rocke::delta {

inline constexpr int kTokenLanes = 16, kTokenColumns = 8;

struct TokensSpec {
  int pieces = 8;  // the keys that a lane holds
  DType g = DType::F32, beta = DType::F32;
  bool packed = false, normalize = false, by_channel = false;
  bool initial = false, final = false;  // whether there is such a state
};

std::vector<Setting> settings_of(TokensSpec& spec);
Signature signature_of(const TokensSpec& spec);
const Family& tokens_family();

}  // namespace rocke::delta
