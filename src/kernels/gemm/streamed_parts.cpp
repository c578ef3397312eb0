#include "kernels/gemm/streamed_parts.h"

#include <algorithm>

#include "kernels/common/access.h"
#include "support/format.h"

namespace rocke {

using namespace tile;

namespace {

std::array<bool, 2> varying_axes(const TensorArg& matrix) {
  return {matrix.shape[0] > 1, matrix.shape[1] > 1};
}

// `view` becomes `other` where `taken`, with its start moved back by `first` along `axis`.
void take_view(TensorView& view, Value taken, const TensorView& other, int axis, Value first) {
  view.base =
      select(taken, offset_by(other.base, wide(0 - first) * other.strides[axis]), view.base);
  for (int i = 0; i < view.rank(); ++i)
    view.strides[i] = select(taken, other.strides[i], view.strides[i]);
}

}  // namespace

bool streams_parts(const GemmProblem& problem, int64_t columns) {
  if (problem.more.empty()) return true;
  if (problem.gated && problem.c.shape[1] % columns != 0) return false;
  const std::optional<TensorArg> bias = problem.any_bias();
  int64_t first = 0;
  for (const GemmPart& part : problem.parts()) {
    if (first % columns != 0 || matrix_form(part.b) != matrix_form(problem.b)) return false;
    if (bias && part.bias &&
        (part.bias->dtype != bias->dtype || varying_axes(*part.bias) != varying_axes(*bias)))
      return false;
    first += part.b.shape[0];
  }
  return true;
}

GemmForm form_of_parts(const GemmProblem& problem, GemmForm form) {
  if (const std::optional<TensorArg> bias = problem.any_bias(); bias && !problem.more.empty())
    form.inputs[kBias] = {{bias->dtype, kAnyStrides}, varying_axes(*bias)};
  return form;
}

void add_part_parameters(Signature& signature, const GemmForm& form, int parts) {
  const int rank = form.batched ? kBatchedRank : 2;
  const std::optional<GemmInput>& bias = form.inputs[kBias];
  if (bias && parts > 1) signature.integers({"biased_parts"});
  for (int i = 1; i < parts; ++i) {
    signature.integers({format("first{}", i)}).tensor(format("B{}", i), form.b.dtype, rank);
    if (bias) signature.tensor(format("bias{}", i), bias->matrix.dtype, rank);
  }
}

void add_part_arguments(NamedArguments& arguments, const GemmProblem& problem) {
  const std::optional<TensorArg> bias = problem.any_bias();
  int64_t first = 0, biased = 0;
  int index = 0;
  for (const GemmPart& part : problem.parts()) {
    const std::string number = index > 0 ? std::to_string(index) : "";
    arguments.set("first" + number, first).set("B" + number, part.b);
    // A part with no bias is given another's, and reads none of it.
    if (bias) arguments.set("bias" + number, part.bias.value_or(*bias));
    biased |= int64_t{part.bias.has_value()} << index++;
    first += part.b.shape[0];
  }
  arguments.set("biased_parts", biased);
}

GemmParameters part_at(GemmParameters p, const GemmForm& form, int parts, Value column) {
  if (parts == 1) return p;
  const std::optional<GemmInput>& biases = form.inputs[kBias];
  TensorView& bias = p.inputs[kBias];
  const Value zero = column.builder->integer(0);
  Value index = zero;
  for (int i = 1; i < parts; ++i) {
    const Value first = p[format("first{}", i)], taken = column >= first;
    take_view(p.b, taken, p.tensor(format("B{}", i)), 0, first);
    if (biases)
      take_view(bias, taken, p.tensor(format("bias{}", i)), 1, biases->varies[1] ? first : zero);
    index = select(taken, i, index);
  }
  if (biases)
    bias.extents[1] = select(equal(p["biased_parts"] >> index & 1, 1), bias.extents[1], 0);
  if (TensorView given = p.tensor(kGivenNames[1])) {
    given.base = p.b.base;
    given.strides = p.b.strides;
    p.replace(kGivenNames[1], given);
  }
  return p;
}

}  // namespace rocke
