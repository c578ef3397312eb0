// A GEMM on particular matrices, and its launches.
#pragma once

#include <functional>

#include "kernels/gemm/repack.h"
#include "kernels/gemm/spec.h"

namespace rocke {

// One of several b, and the bias of its own columns. See several.h.
struct GemmPart {
  TensorArg b;
  std::optional<TensorArg> bias;
};

// Each row of a becomes (a - mean) / sqrt(variance + eps) * (weight + offset) + bias.
struct GemmNorm {
  bool centred = false;                   // if not, the mean is taken for zero
  std::optional<TensorArg> weight, bias;  // [K]
  double eps = 0, offset = 0;
};

// Its matrices have the axes of formats.h, and all have the same batch.
struct GemmProblem {
  TensorArg a;  // M x K, or M x K / 2 bytes if it is packed
  TensorArg b;  // N x K, likewise
  TensorArg c;  // M x N, or M x N / 2 if it is gated
  int64_t k = 0;
  std::array<bool, 2> packed{};
  std::array<std::optional<BlockArgument>, kBlockKinds> blocks;
  std::array<std::optional<TensorArg>, kInputKinds> inputs;  // M or 1, by N or 1
  std::optional<TensorArg> group_sizes;  // if given, the inner batch is the groups of rows
  double alpha = 1;
  double beta = 0;
  double divisor = 1;
  tile::Activation activation = tile::Activation::None;
  bool gated = false;
  bool interleaved = false;  // see MainLoopForm
  tile::GateClamp clamp;
  // See groups.h. Row i of the product reads row a_rows[i] / a_repeats of a, but its own scales.
  std::optional<TensorArg> tile_list, a_rows;
  int64_t a_repeats = 1;
  bool planar_scales = false;  // see MainLoopForm
  std::string function;
  bool tf32 = false;
  bool fast_sums = false;
  bool invariant = false;           // see invariance.h
  std::array<bool, 2> prepacked{};  // neither that operand nor its scales may be copied
  std::array<bool, 2> rounded{};    // see GemmMatrix
  Nested nested = Nested::None;     // of b, whose rows are then longer than K / 2
  // 1 x K: the column of a that meets each k of b. One that a does not have gives zero.
  std::optional<TensorArg> a_columns;
  // The matrices whose rows follow b's. None is empty, and then neither is b. inputs[kBias] is for
  // b's columns alone, while the other inputs and b's blocks are for those of them all.
  std::vector<GemmPart> more;
  std::optional<GemmNorm> norm;  // only for a choice that normalizes
  int side_of_more = 1;          // 0 once it is swapped: their rows then follow a's
  bool constant_b = false;       // no earlier kernel that may still run writes b or its blocks
  // The matrices whose columns follow b's, so that K is the sum of all their lengths. See
  // stacked.h.
  std::vector<TensorArg> below;
  GemmPass pass = GemmPass::Inference;
  std::vector<TensorArg> results;  // of that pass, beside c. They and c have contiguous rows.

  int64_t m() const { return c.shape[0]; }
  int64_t n() const;  // of all the b together
  // b, and then the rest.
  std::vector<GemmPart> parts() const;
  std::optional<TensorArg> any_bias() const;  // the first that one of those has
  std::array<int64_t, 2> batches() const { return {c.shape[kOuterBatch], c.shape[kInnerBatch]}; }
  const TensorArg& side(int index) const { return index == 0 ? a : b; }
  GemmMatrix format(int index) const;
  // All that there are, b first.
  std::vector<TensorArg*> matrices();

  // The same work in the form that kernels do best: tidy strides, and rows of c contiguous. Sizes
  // past the limits are a ValueError.
  GemmProblem normalized() const;
  // Whether a and b can change places, which gives the transposed result.
  bool is_symmetric() const;
  // The same, for the tiled kernel, which also swaps several b.
  bool can_swap() const;
  GemmProblem swapped() const;
  // What a kernel may assume of it, whatever its tile.
  GemmForm form(DType compute) const;
  // Given that form, whether TMA can write c and nothing beside it. See tile::StorePath::Tma.
  bool c_fits_tma(const GemmForm& form) const;
};

// Of a checked call of gemm or grouped_gemm with at most two batch axes. It is normalized.
GemmProblem gemm_problem_of(const Call& call);

// The option `activation` of a call, and whether it gates.
std::pair<tile::Activation, bool> gemm_activation_of(const Call& call);

// The type that a target multiplies a problem in. Both operands' values are exact in it, but for
// TF32.
DType compute_type(const GemmProblem& problem, const Target& target);
// Whether the atom applies its scales.
bool uses_micro_scales(const GemmProblem& problem, const Target& target);

// What `config=` chooses: the main loop, and the launches around it.
struct GemmChoice {
  GemmConfig loop;
  int split_k = 1;
  bool stream_k = false;
  int split_last = 1;  // as split_k, for only the tiles that do not fill a round of the GPU
  // Operands that are narrower than the atom's, or not aligned, are first copied to the workspace.
  // Those that the loop cannot read always are.
  bool repack = false;
  // Without it the main loop's sums stand, also where a scale took them out of float32's range.
  bool rescue = true;
  // A split sum is added up by the last workgroup to arrive, and not by a second launch.
  bool one_launch = false;
  // It computes the transposed result, so the tile's first axis is along N and its second along M.
  bool swap = false;
  // Tables of scales that vary along both axes are first copied so that a step's are side by side.
  bool repack_scales = false;
  bool ragged = false;      // the kernel of ragged.h runs it
  bool gathers = false;     // the loader reads the rows that GemmProblem::a_rows names
  bool sliced = false;      // the kernel of sliced.h runs it, and has no main loop
  bool streamed = false;    // likewise that of streamed.h
  bool decoding = false;    // or that of decoding.h
  bool joined = false;      // one launch takes several b
  bool normalizes = false;  // the product's own kernel applies the norm
};

std::vector<Setting> settings_of(GemmChoice& choice);

inline constexpr int kMaxSplitK = 1024;

// The rest is for normalized problems.

// How `repack_scales` copies an operand's scales, if it does. It copies their transpose.
std::optional<Repacking> scale_repacking_for(const GemmProblem& problem, int side);
// If it has a_columns, replaces a by what `copy` makes of those.
void gather_columns(GemmProblem& problem, const std::function<TensorArg(const Repacking&)>& copy);
// Does that, and replaces each operand, and then each table of scales, that is copied before the
// main loop by what `copy` makes of it. Returns whether one of them was prepacked.
bool repack_operands(GemmProblem& problem, const GemmChoice& choice, const Target& target,
                     const std::function<TensorArg(const Repacking&)>& copy);

// Whether a sum that the main loop holds can leave float32's range while the result does not.
bool needs_rescue(const GemmProblem& problem, const Target& target);

// The workgroups that would each take one tile. For groups, the most that there can be.
int64_t gemm_workgroups(const GemmProblem& problem, const GemmConfig& config);

// How the steps of the tiles are dealt out. See GemmParameters::slot.
struct WorkSplit {
  GemmWork work = GemmWork::Tiles;
  int64_t tiles = 0, whole = 0, padded = 1, share = 1, runs = 0;

  int slots_at_once() const { return padded > 8 * share ? 16 : padded > 4 * share ? 8 : 4; }
  // Whether a run can end in the tile after that of its start.
  bool crosses() const { return padded % share != 0; }
  int64_t units() const { return whole + runs * (crosses() ? 2 : 1); }
};

WorkSplit split_work(const GemmProblem& problem, const GemmChoice& choice, int compute_units);

const Family& gemm_family();
void add_gemm_launches(Planner& planner, GemmProblem problem, const GemmChoice& choice);

// The last of those launches, for the `tiles` of which the product left partial sums.
const Family& gemm_finish_family();
void add_gemm_finish(Planner& planner, GemmForm form, const GemmConfig& product, int64_t tiles,
                     const NamedArguments& arguments);

}  // namespace rocke
