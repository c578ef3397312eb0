// A call of fused_moe, checked and in plain terms. For each token:
//
//   out = residual + sum over j of weights[j] routed[ids[j]](x) + sigmoid(shared_logits) shared(x)
//   expert(x) = down(gate(gate rows x + bias, up rows x + bias)) + bias
#pragma once

#include "kernels/gemm/blocks.h"
#include "kernels/operation.h"
#include "tile/activation.h"

namespace rocke {

// Numbers that each hold for a block of an expert's matrix.
struct ExpertBlocks {
  TensorArg table;           // [experts, blocks of rows, blocks along k]
  std::array<int, 2> block;  // its rows and its length along k; 0 is all of them
};

// One of the two matrices of every expert. An element stands for (stored - zero) * scale.
struct ExpertWeights {
  TensorArg stored;   // [experts, rows, k], or the bytes of a packed row
  GemmMatrix matrix;  // the elements' format, and the memory form of one expert's
  std::optional<ExpertBlocks> scale, zero;
  std::optional<TensorArg> bias;  // [experts, rows], of floats
  // [experts, k], int32 or int64: the element of its input that each weight of a row multiplies.
  std::optional<TensorArg> columns;

  int64_t rows() const { return stored.size(1); }
  int64_t k() const { return depth_of(matrix, stored.size(2)); }
};

// How the rows that enter a product are quantised. The last group of a row may be short.
struct RowQuantizing {
  DType dtype;
  bool micro;  // with an E8M0 scale for each 32 elements, and otherwise a float32 for each 128

  int group() const { return micro ? kMicroBlock : 128; }
};

struct Experts {
  // The first has inner() rows, or twice as many if the layer is gated. The second has `hidden`.
  std::array<ExpertWeights, 2> products;
  std::optional<RowQuantizing> quantizing;

  int64_t count() const { return products[1].stored.size(0); }
  int64_t inner() const { return products[1].k(); }
};

struct ExpertLayer {
  TensorArg x;        // [tokens, hidden], float16 or bfloat16. It may be the same view as out.
  TensorArg ids;      // [tokens, k], int32 or int64. One outside [0, count) is skipped.
  TensorArg weights;  // [tokens, k], of floats
  TensorArg out;      // [tokens, hidden], of floats
  Experts routed;
  std::optional<Experts> shared;           // with a count of one
  std::optional<TensorArg> shared_logits;  // [tokens], of floats
  std::optional<TensorArg> residual;       // like out, of floats. It may be the same view.
  // [tokens * k, the first product's rows], in the order of moe_sort. Training keeps it.
  std::optional<TensorArg> preactivation;
  // Hidden value i is tile::activate_gated of the products with rows i and inner + i, or with rows
  // 2i and 2i + 1 if they are interleaved. With no gate it is tile::activate of that with row i.
  tile::Activation activation = tile::Activation::Silu;
  bool gated = true, interleaved = false;
  tile::GateClamp clamp;
  bool batch_invariant = false;

  int64_t tokens() const { return x.size(0); }
  int64_t hidden() const { return x.size(1); }
  int64_t k() const { return ids.size(1); }
};

// The optional ports and the options that these two read.
std::vector<Port> expert_ports();
std::vector<OptionInfo> expert_options();

// Refuses what is wrong, and states the output.
void check_expert_layer(Call& call);
// Of a checked call.
ExpertLayer expert_layer_of(const Call& call);

// The ops of the training passes have these options, and only some of those ports.
std::vector<OptionInfo> expert_training_options();
// Refuses what is wrong, and gives all but `out` and the preactivation.
ExpertLayer trained_layer_of(const Call& call);

}  // namespace rocke
