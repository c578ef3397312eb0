#include "kernels/gemm/several.h"

#include <algorithm>
#include <cmath>

#include "kernels/common/views.h"
#include "kernels/gemm/candidates.h"
#include "kernels/gemm/sections.h"
#include "kernels/gemm/streamed.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

// The product with one of the matrices, whose first column is `first`.
GemmProblem single_product(GemmProblem problem, const GemmPart& part, int64_t first) {
  const int64_t columns = part.b.shape[0];
  problem.more.clear();
  problem.b = part.b;
  problem.c = narrowed(problem.c, 1, first, columns);
  problem.inputs[kBias].reset();
  for (std::optional<TensorArg>& input : problem.inputs)
    if (input && input->shape[1] > 1) input = narrowed(*input, 1, first, columns);
  problem.inputs[kBias] = part.bias;
  for (const BlockIndex kind : {kScaleB, kZeroB})
    if (auto& table = problem.blocks[kind]; table && table->block[0] > 0)
      table->matrix = narrowed(table->matrix, 0, first / table->block[0],
                               ceil_div<int64_t>(columns, table->block[0]));
  return problem.normalized();
}

// The problem up to its bias, with `sums` for its result.
GemmProblem sums_only(GemmProblem problem, const TensorArg& sums) {
  problem.c = sums;
  problem.beta = 0;
  problem.divisor = 1;
  problem.activation = tile::Activation::None;
  problem.gated = false;
  problem.function.clear();
  std::fill(problem.inputs.begin() + kResidual, problem.inputs.end(), std::nullopt);
  return problem;
}

// The rest of it.
GemmProblem epilogue_only(GemmProblem problem, const TensorArg& sums) {
  const auto empty = [&](int64_t rows) {
    return TensorArg{
        sums.address, DType::BF16, {rows, 0, sums.shape[2], sums.shape[3]}, {0, 1, 0, 0}};
  };
  GemmProblem rest{empty(problem.m()), empty(problem.n()), problem.c};
  rest.inputs = std::move(problem.inputs);
  rest.inputs[kBias] = sums;
  rest.beta = problem.beta;
  rest.divisor = problem.divisor;
  rest.activation = problem.activation;
  rest.gated = problem.gated;
  rest.function = std::move(problem.function);
  rest.invariant = problem.invariant;
  return rest.normalized();
}

// The products with one b that make up the problem, in their order.
std::vector<GemmProblem> single_products(const GemmProblem& problem, Planner& planner) {
  const auto [outer, inner] = problem.batches();
  std::optional<TensorArg> sums;
  if (problem.gated || !problem.function.empty())
    sums = permuted(planner.workspace(DType::F32, {outer, inner, problem.m(), problem.n()}),
                    {2, 3, 0, 1});
  const GemmProblem whole = sums ? sums_only(problem, *sums) : problem;
  std::vector<GemmProblem> all;
  int64_t first = 0;
  for (const GemmPart& part : problem.parts()) {
    all.push_back(single_product(whole, part, first));
    first += part.b.shape[0];
  }
  if (sums) all.push_back(epilogue_only(problem, *sums));
  return all;
}

// Whether what runs one of them runs the other, and as well.
bool are_twins(const GemmProblem& x, const GemmProblem& y) {
  return x.k == y.k && x.c.shape == y.c.shape && x.b.strides == y.b.strides &&
         x.form(DType::F32) == y.form(DType::F32);
}

Candidate best_for(const GemmProblem& problem, const Machine& machine, int split_k) {
  return ranked(gemm_candidates(problem, machine, problem.k > 0 ? split_k : 0), machine)[0];
}

double least_seconds(const std::vector<Candidate>& candidates, const Machine& machine) {
  double least = HUGE_VAL;
  for (const Candidate& each : candidates)
    if (each.obstacle.empty()) least = std::min(least, estimate(each.work, machine).seconds);
  return least;
}

// Launches of their own are offered only if they promise to be so much quicker.
constexpr double kLeastGainApart = 1.05;

}  // namespace

std::vector<Candidate> several_candidates(const GemmProblem& problem, const Machine& machine,
                                          int split_k) {
  if (problem.more.empty()) return gemm_candidates(problem.normalized(), machine, split_k);
  Planner scratch(machine, 0);
  const std::vector<GemmProblem> products = single_products(problem, scratch);
  std::vector<Candidate> all = gemm_candidates(products[0], machine, split_k);
  double twins = 0;
  std::vector<Work> others;
  for (const GemmProblem& each : products) {
    if (are_twins(each, products[0]))
      ++twins;
    else
      std::ranges::move(best_for(each, machine, split_k).work, std::back_inserter(others));
  }
  for (Candidate& each : all) {
    for (Work& work : each.work) work.launches *= twins;
    each.work.insert(each.work.end(), others.begin(), others.end());
  }
  const GemmProblem whole = problem.normalized();
  if (obstacle_to_joining(whole, machine.target).empty()) {
    std::vector<Candidate> joined = tiled_candidates(whole, machine, split_k);
    // A ranker sees only the longest launch, and would judge it by the whole result's size.
    if (least_seconds(joined, machine) < least_seconds(all, machine) * kLeastGainApart) all.clear();
    std::ranges::move(joined, std::back_inserter(all));
  }
  if (split_k <= 1 && !problem.invariant)
    std::ranges::move(streamed_candidates(whole, machine), std::back_inserter(all));
  return all;
}

void add_several_launches(Planner& planner, const GemmProblem& problem, const GemmChoice& choice,
                          int split_k) {
  if (problem.more.empty() || choice.joined)
    return add_gemm_launches(planner, problem.normalized(), choice);
  const std::vector<GemmProblem> products = single_products(problem, planner);
  for (const GemmProblem& each : products)
    add_gemm_launches(planner, each,
                      are_twins(each, products[0])
                          ? choice
                          : best_for(each, planner.machine, split_k).config.as<GemmChoice>());
}

}  // namespace rocke
