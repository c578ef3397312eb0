// The kernels of few_tokens.h.
#pragma once

#include "kernels/gemm/streamed_loop.h"
#include "kernels/moe/layer.h"

namespace rocke {

// The hidden values that share an entry of `peaks`.
inline constexpr int kPeakColumns = 16;
inline constexpr int kSumThreads = 128;

struct FewTokensSpec {
  enum class Stage : uint8_t {
    Hidden,   // from x to each choice's hidden values
    Results,  // from those to each choice's results
    Sum,      // from those to each token's
    Down,     // the last two at once
  };
  Stage stage = Stage::Hidden;
  StreamedForm weights;
  StreamShape shape;
  int waves_along_k = 1;  // of Down, whose other waves take other choices
  int scans = 1;          // the ids that a lane loads at once
  bool dense_ids = false;
  DType compute = DType::BF16;
  DType from = DType::BF16, to = DType::BF16;  // of the rows that it reads and writes
  int width = 8;                               // the elements of `from` that one access may move
  // These are I1 for a tensor that is not there. With no ids, every token has expert 0.
  DType ids = DType::I1, choice_weights = DType::I1, bias = DType::I1, shared_logits = DType::I1;
  DType residual = DType::I1;
  bool shared = false;  // it adds the shared expert's results
  // The rows are quantised to this type, if it is not I1. Without token_scales they are MX.
  DType quantized = DType::I1;
  tile::Activation activation = tile::Activation::None;
  bool gated = false, interleaved = false;
  tile::GateClamp clamp;

  DType hidden() const { return stage == Stage::Hidden ? to : from; }
  int columns() const { return shape.rows() / (gated ? 2 : 1); }
};

std::vector<Setting> settings_of(FewTokensSpec& spec);
Signature few_tokens_signature(const FewTokensSpec& spec);
// A spec that cannot be built is a ValueError.
StreamPlan checked_few_tokens(const FewTokensSpec& spec, const Target& target);

}  // namespace rocke
