// What every kernel of a convolution does with its sums. With a value of each term for each filter:
//
//   scale = norm_weight / sqrt(norm_variance + norm_eps)
//   shift = (bias - norm_mean) scale + norm_bias
//   y     = function(activation(sum scale + shift + residual))
//
// So a batch norm in eval mode needs no folded copy of the weights, and no launch of its own.
#pragma once

#include "kernels/gemm/function.h"
#include "kernels/operation.h"
#include "kernels/signature.h"
#include "tile/activation.h"

namespace rocke {

// The tensors that have an element for each filter. Any of them may be absent.
enum ConvTerm : uint8_t { kConvBias, kNormMean, kNormVariance, kNormWeight, kNormBias, kConvTerms };
inline constexpr std::array<std::string_view, kConvTerms> kConvTermNames = {
    "bias", "norm_mean", "norm_variance", "norm_weight", "norm_bias"};

// What a call asks for.
struct ConvFusions {
  std::array<std::optional<TensorArg>, kConvTerms> terms = {};
  double norm_eps = 0;
  std::optional<TensorArg> residual = {};
  tile::Activation activation = tile::Activation::None;
  std::string function = {};  // see ElementFunction

  // Sets the arguments of ConvEpilogue::add_to, but for the result, to dense tensors.
  void pass_to(Planner& planner, NamedArguments& arguments) const;
};

// What a kernel assumes of that.
struct ConvEpilogue {
  DType result_dtype = DType::F16;
  std::array<bool, kConvTerms> terms{};
  std::array<DType, kConvTerms> term_dtypes{DType::F32, DType::F32, DType::F32, DType::F32,
                                            DType::F32};
  bool residual = false;
  DType residual_dtype = DType::F32;
  tile::Activation activation = tile::Activation::None;
  std::string function = {};

  static ConvEpilogue of(const ConvFusions& fusions, const TensorArg& result);
  bool has_terms() const { return terms != decltype(terms){}; }
  // Whether it has a term beside the bias.
  bool has_norm() const { return terms != decltype(terms){terms[kConvBias]}; }
  // Checks the types, and adds the result, the terms and the residual.
  void add_to(Signature& signature) const;
  // A spec's own settings, and then these.
  std::vector<Setting> after(std::vector<Setting> others);
  auto operator<=>(const ConvEpilogue&) const = default;
};

// Of some filters, in f32. Each is empty if no term contributes to it.
struct Affine {
  ir::Value scale, shift;

  ir::Value operator()(ir::Value sums) const;
};

// The terms of `count` neighbouring filters. Making it starts their loads.
class FilterTerms {
 public:
  FilterTerms(const Parameters& p, ir::Value inside, ir::Value first, int count);

  Affine affine() const;

 private:
  std::array<ir::Value, kConvTerms> loaded_;
  ir::Value eps_;
};

// The scales and shifts of a tile's columns, in LDS. One thread works out each pair.
class AffineTable {
 public:
  static int size_bytes(int columns) { return 8 * columns; }

  // Allocates the LDS, for each of the teams that take tiles in turn.
  AffineTable(const tile::Team& team, int columns, int teams = 1);

  // For the filters from `first`, of which those before `end` exist.
  std::vector<FilterTerms> fetch(const Parameters& p, ir::Value first, ir::Value end) const;
  // The team needs a barrier after this.
  void fill(const std::vector<FilterTerms>& terms);
  // Of this thread's team.
  void sync() const;
  // To a piece of the tile, which starts at that column.
  tile::Tile applied(const tile::Tile& sums, int column) const;

 private:
  const tile::Team& team_;
  int columns_, teams_;
  ir::Value lds_;
  std::array<bool, 2> filled_{};
};

// The activation, and then the caller's function, whose row is the pixel and column the filter.
class ConvActivation {
 public:
  explicit ConvActivation(const ConvEpilogue& epilogue);

  // Of one pixel's neighbouring filters, the first of which is `at`.
  ir::Value operator()(ir::Value x, const std::function<tile::Point()>& at) const;
  // `at` is given an element's place in the tile.
  tile::Tile operator()(const tile::Team& team, const tile::Tile& x,
                        const std::function<tile::Point(const tile::Point&)>& at) const;

 private:
  tile::Activation activation_;
  std::optional<ElementFunction> function_;
};

}  // namespace rocke
