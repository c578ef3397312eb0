// The short causal convolution that comes before a recurrent layer. Each channel has its own taps:
//
//   out[t] = activation(bias + w[0] x[t - taps + 1] + ... + w[taps - 1] x[t])
//
//            state     a sequence's tokens
//          + - - - +-------+---+-------+-------+---+
// channels |       | start |   | tile  | tile  |   |     A thread takes one start or one tile,
//          + - - - +-------+---+-------+-------+---+     of a few channels.
//
// The start is the first taps - 1 tokens, which are all that need the state. Its thread also writes
// the new state, so no thread reads what another writes. Tiles are cut from the tensor wherever the
// sequences begin, and leave the starts out. The first workgroups of the launch take the starts.
//
// Every result is the same chain of fused multiply-adds, so its bits do not depend on the cuts.
#pragma once

#include "kernels/common/optional_tensor.h"
#include "kernels/operation.h"
#include "kernels/signature.h"
#include "tile/activation.h"

namespace rocke::causal {

const Family& conv_family();

inline constexpr int kConvThreads = 128;
inline constexpr int kMostTaps = 32, kMostHistory = 64;

struct ConvConfig {
  int tokens = 8, channels = 8;  // of a thread's tile
  int across = 32;               // threads of a workgroup that are side by side along the channels
};

// A tensor as [batch, tokens or taps, channels], and the runs in which it moves. In w and the
// state, a run along the middle axis may go on into the next channel.
using ConvTensor = OptionalTensor;

struct ConvSpec {
  ConvConfig config;
  int taps = 4;
  int history = 0;  // the tokens that the state holds
  tile::Activation activation = tile::Activation::None;
  bool tiles = true;     // whether a sequence may be longer than its start
  bool shifted = false;  // each channel's tiles are moved back to where its runs are aligned
  ConvTensor x, w, bias, out, state;
  ConvTensor slots, cu_seqlens, has_initial_state;  // these have one axis
};

std::vector<Setting> settings_of(ConvConfig& config);
void check_conv_config(const ConvConfig& config);
std::vector<Setting> settings_of(ConvSpec& spec);
Signature signature_of(ConvSpec spec);

// What the backward pass shares.

// `along_tokens` is the number of elements that a thread's runs along the tokens must divide.
void check_conv_tensor(std::string_view what, const ConvTensor& tensor, int along_tokens,
                       const ConvConfig& config);
// x, w, bias, cu_seqlens and the activation.
void check_conv_inputs(const Call& call, bool has_state);
int64_t count_sequences(const Call& call);
tile::Activation activation_of(const Call& call);
// A port as [batch, tokens or taps, channels].
TensorArg by_tokens(const Call& call, std::string_view port);
bool runs_along_tokens(const TensorArg& tensor);
// Of a tensor with x's shape.
tile::MemoryForm tile_form(const TensorArg& tensor, const ConvConfig& config);
// Of w or the state, of which a thread takes all that its channels have.
tile::MemoryForm whole_form(const TensorArg& tensor, int channels);
// Changes `across` so that threads are left over only if x is small along both axes.
void fit_across(ConvConfig& config, const TensorArg& x);

}  // namespace rocke::causal
