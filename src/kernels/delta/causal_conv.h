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

}  // namespace rocke::causal
