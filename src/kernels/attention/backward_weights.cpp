#include "kernels/attention/backward_weights.h"

#include <numbers>

#include "ir/math.h"
#include "tile/arithmetic.h"

namespace rocke::attention {

using namespace tile;

StepWeights::StepWeights(const Team& team, const Spec& spec, const Arguments& a,
                         const BackwardJob& work, const Layout& scores)
    : team_(team),
      spec_(spec),
      work_(work),
      layout_(scores),
      logits_(spec, a, work.job),
      coarse_(work.has_coarse_row()) {
  if (spec.dropout) dropout_.emplace(team, a, work.job.sequence);
}

Tile StepWeights::preset(const Tile& deltas) const {
  return map(deltas.rearranged(layout_, 1),
             [&](Value x) { return team_.builder().op(Opcode::Opaque, {x}); });
}

void StepWeights::start(const Passing& at) {
  at_ = at;
  if (dropout_) keep_ = work_.keep_mask(*dropout_, layout_, at);
}

void StepWeights::weigh(const Tile& scores, const std::function<Tile()>& offsets,
                        const Tile& bias) {
  Builder& b = team_.builder();
  const Elements elements = work_.elements(layout_, at_);
  Tile logits = logits_.apply(scores, elements, &slopes_, bias);
  if (at_.partly_hidden)
    b.branch(seldom(at_.partly_hidden), logits.carried(),
             [&] { logits = logits_.hide_blocks(logits, work_.elements(layout_, at_, true)); });
  b.branch(seldom(work_.is_cut(at_, coarse_)), logits.carried(), [&] {
    b.branch(seldom(coarse_), logits.carried(), [&] { logits = work_.shifted(logits, at_); });
    logits = work_.cut(logits, at_);
  });
  const Value exponent = logits_.unit() * std::numbers::log2e;
  p_ = map(logits, offsets(), [&](Value x, Value by) {
    return b.op(Opcode::Opaque, {ir::each(Opcode::Exp2, fma(x, exponent, by))});
  });
}

Tile StepWeights::ds(const Tile& dp, const Tile* deltas) const {
  Tile ds = dp.rearranged(layout_, 1);
  if (dropout_) ds = keep_.apply(ds);
  ds = p_ * (deltas ? ds + *deltas : ds);
  if (const double gap = Units(spec_).gap; gap != 1) ds = map(ds, [&](Value x) { return x * gap; });
  return spec_.softcap ? ds * slopes_ : ds;
}

Tile StepWeights::kept() const { return dropout_ ? keep_.apply(p_) : p_; }

}  // namespace rocke::attention
