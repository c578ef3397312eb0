// The GEMM family. With a as M x K and b as N x K, each with its own scales:
//
//   x = activation(alpha a b' + beta c + bias)
//   c = function(x + residual, operands) / scale_out
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/gemm/main_loop.h"
#include "tile/activation.h"

namespace rocke {

// The tensors that are read beside the result, an element at a time.
enum InputIndex : uint8_t {
  kBias,
  kResidual,
  kScaleOut,
  kFirstOperand,
  kInputKinds = kFirstOperand + 4
};
inline constexpr std::array<std::string_view, kInputKinds> kInputNames = {
    "bias", "residual", "scale_out", "operand0", "operand1", "operand2", "operand3"};
inline constexpr std::array<std::string_view, kBlockKinds> kBlockNames = {"scale_a", "scale_b",
                                                                          "zero_b"};
inline constexpr std::array<std::string_view, 2> kFurtherResults = {"result1", "result2"};
inline constexpr std::array<std::string_view, 2> kBelowNames = {"b_below1", "b_below2"};
inline constexpr std::array<std::string_view, 2> kGivenNames = {"given_a", "given_b"};
inline constexpr std::array<std::string_view, kBlockKinds> kGivenBlockNames = {
    "given_scale_a", "given_scale_b", "given_zero_b"};

struct GemmInput {
  GemmMatrix matrix;
  std::array<bool, 2> varies{false, true};  // along m, along n
  auto operator<=>(const GemmInput&) const = default;
};

// The family has two builders.
enum class GemmArguments : uint8_t {
  Strided,      // the library's kernel
  Packed,       // rocKE's: see universal_kernel.cpp
  Preshuffled,  // the same, with B stored tile by tile
};

// The rows of a tile of ragged.h are a multiple of this.
inline constexpr int kRaggedGrain = 16;

// How workgroups share the sums.
enum class GemmWork : uint8_t {
  Tiles,    // each takes whole tiles
  Groups,   // the same, where runs of rows of a each have their own b
  SplitK,   // each takes a slice of k, and leaves partial sums
  StreamK,  // whole tiles while there are enough to go round, then equal slices of the rest
  Finish,   // the family gemm_finish, which adds partial sums in the order of k
};

// What the kernel does for an MLP in training; see activated.cpp. A gate's halves are apart.
enum class GemmPass : uint8_t {
  Inference,
  Forward,   // the further results are the preactivation
  Backward,  // the operands are that; c and the further results are its gradient, then f of it
};

// What a kernel assumes of the problem. Sizes, strides and scalars are run-time arguments. Its
// blocks include those that the epilogue applies. For Finish, `compute` is the partial sums' type.
// If it is gated, x is activation(first half of the columns) times the second half.
struct GemmForm : MainLoopForm {
  std::array<std::optional<GemmInput>, kInputKinds> inputs;
  bool alpha = false;
  bool beta = false;
  bool divisor = false;  // a scale_out that is a plain number
  tile::Activation activation = tile::Activation::None;
  tile::GateClamp clamp;
  std::string function;  // see ElementFunction
  // With these it rescues: an element whose sum is not finite is computed again, in float64, from
  // the operands and the blocks as the caller gave them.
  std::array<std::optional<GemmMatrix>, 2> given;
  std::array<std::optional<BlockForm>, kBlockKinds> given_blocks;
  bool wide_numbers = false;  // alpha, beta and the divisor are f64
  bool batched = false;
  bool invariant = false;  // see `multiplied`
  GemmWork work = GemmWork::Tiles;
  bool finishes = false;  // the last workgroup to leave a partial sum of a tile adds them all
  int slots_at_once = 4;  // that are loaded before any is added, where registers allow
  // For Finish: a thread of the product had eight neighbouring columns, and stored them as two runs
  // 16 apart, so that each of its stores was of whole lines.
  bool paired_slots = false;
  // For Groups; see groups.h. The tiles come from a list, and the rows of a from a table.
  bool listed = false, gathers = false;
  // Several b, or several a if the axis is 0. See sections.h.
  int sections = 1, section_axis = 1;
  int stacked = 1;  // the matrices that b is made of along K
  GemmPass pass = GemmPass::Inference;
  int results = 0;  // beside c, and with its type, shape and form

  int operands() const;
  bool rescues() const { return given[0].has_value(); }
  bool multiplies() const { return work != GemmWork::Finish; }
  bool writes_c() const { return work != GemmWork::SplitK || finishes; }
  bool has_partials() const { return work >= GemmWork::SplitK; }
  // Whether the main loop applies these blocks. If not, the epilogue does.
  bool in_loop(int kind) const {
    return blocks[kind] && (kind == kZeroB || blocks[kind]->varies_along_k());
  }
  // Whether that input may be among inputs_like_c.
  bool is_like_c(int index) const;
  DType sum_type() const;
  MainLoopForm main_loop() const;

  auto operator<=>(const GemmForm&) const = default;
};

// With a target, a spec fully determines its kernel.
struct GemmSpec {
  std::string name;  // empty for one that describes the kernel
  GemmConfig config;
  GemmForm form;
  GemmArguments arguments = GemmArguments::Strided;

  auto operator<=>(const GemmSpec&) const = default;
};

// All but the name, which is not part of the text.
std::vector<Setting> settings_of(GemmSpec& spec);

// "7:1.702:1" is the limit, the slope and the shift.
Setting clamp_setting(tile::GateClamp& clamp);

// Settings ignore case and end at a space, so free text is written as the digits of its bytes.
Setting hex_setting(std::string_view key, std::string& text);

std::string kernel_name(const GemmSpec& spec);

// Refuses an epilogue that cannot be computed, or not exactly where the result is an integer sum.
void check_epilogue(const GemmForm& form);

// A valid spec's layouts and buffers.
struct GemmPlan {
  GemmSpec spec;
  const Target* target;
  MainLoopPlan loop;
};

// The family's one test of validity: a spec that cannot be built is a ValueError that says why.
GemmPlan plan_gemm(const GemmSpec& spec, const Target& target);

}  // namespace rocke
