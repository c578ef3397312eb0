#include "kernels/attention/bias_ring.h"

#include "kernels/attention/dropout.h"
#include "kernels/common/alignment.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/copy.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {

using namespace tile;

bool suits_bias_ring(const Problem& p) {
  return p.has(Role::Bias) && p[Role::Bias].stride(2) != 0 && p[Role::Bias].stride(3) != 0 &&
         !p.has(Role::StartsQ);
}

int bias_ring_bytes(const Spec& spec) {
  const Config& config = spec.config;
  const int size = bytes(storage_type(spec.tensors[Role::Bias].dtype));
  return config.bias_ring ? config.tile[0] * config.tile[1] * size : 0;
}

void align_bias(Problem& p, const Config& config, Planner& planner) {
  if (!config.bias_ring) return;
  if (!suits_bias_ring(p))
    fail("bias_ring needs a bias for each query and key, and a dense batch.");
  TensorArg own = p[Role::Bias];
  if (fits_tma(own, -1, true)) return;
  for (const int axis : {0, 1})
    if (own.stride(axis) == 0) own = narrowed(own, axis, 0, 1);
  Extents padded = own.shape;
  padded[3] = round_up<int64_t>(padded[3], kChunkBytes);
  const TensorArg copy = narrowed(planner.workspace(own.dtype, padded), 3, 0, own.size(3));
  add_copy(planner, own, copy);
  p.tensors[Role::Bias] = stretched(copy, p[Role::Bias].shape);
}

Stream bias_stream(const Spec& spec, const Layout& scores, Side side) {
  if (!spec.has(Role::Bias) || spec.bias_by_key || spec.config.pipeline.engine != CopyEngine::Tma ||
      !spec.specialized())
    fail("bias_ring needs a bias for each query, TMA and the specialized schedule.");
  const Layout reader = side == Side::Queries ? scores : scores.transposed();
  const DType type = storage_type(spec.tensors[Role::Bias].dtype);
  return {.shape = reader.shape(),
          .dtype = type,
          .form = {1, kChunkBytes / bytes(type)},
          .reader = reader,
          .narrow_panels = true};
}

Window BiasTile::window(Value map, Shape shape) const {
  const TensorView& view = a[Role::Bias];
  const auto along = [&](int axis, Value at) {
    return select(equal(view.strides[axis], 0), 0, at);
  };
  const Value column = sequence.keys.uncut(key) & -kDropoutGrain;
  return {view.dtype(), shape, view.form,
          {},           map,   {column, query, along(1, head), along(0, sequence.index)}};
}

// A range of keys may start where TMA cannot. Its lanes then load their own elements after all.
Tile BiasTile::read(const Team& team, const Operand& buffer, const Layout& scores,
                    Side side) const {
  const bool turned = side == Side::Keys;
  const SharedTile& shared = std::get<SharedTile>(buffer);
  Tile bias = load(team, turned ? transposed(shared) : shared, scores);
  if (!sequence.keys.cut_before) return bias;
  const Value column = sequence.keys.uncut(key);
  team.builder().branch(seldom(column % kDropoutGrain > 0), bias.carried(), [&] {
    TensorView matrix = a[Role::Bias].at(0, sequence.index).at(0, head);
    matrix.extents = {a.length_q, a.length_k};
    matrix.strides[1] = team.builder().integer(1, DType::I64);  // as TMA needs
    const Layout layout = turned ? scores.transposed() : scores;
    const Tile own = load(team.anew(), matrix.window({query, column}, layout.shape()), layout);
    bias = (turned ? own.transposed() : own).rearranged(bias.layout(), bias.width());
  });
  return bias;
}

}  // namespace rocke::attention
