#include "kernels/attention/latent_parts.h"

#include <limits>

#include "tile/arithmetic.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

}  // namespace

using namespace tile;

Weights::Weights(const SharedTile& tile, Value factors)
    : tile(tile),
      corrections{factors, 0, SharedLayout::plain({tile.layout.shape[0], 1}, 0, DType::F32)},
      totals{factors, corrections.layout.size_bytes(), corrections.layout} {}

// The lanes share out the test, since most steps rescale nothing.
void Weights::rescale(const Team& team, Tile& sums) const {
  const Team wave = Team(team.builder(), team.target().wave_size).anew();
  const Tile own =
      load(wave, corrections, Layout::spread(corrections.layout.shape, 0, 2, wave.threads()));
  const Value changed = any_lane(any_slot(own, [](Value by) { return equal(by, 1.0) ^ 1; }));
  team.builder().branch(seldom(changed), sums.carried(), [&] {
    sums = sums * load(team.anew(), corrections, sums.layout().collapsed(1));
  });
}

Tile Weights::normalized(const Team& team, const Assignment& work, const Tile& sums) const {
  return attention::normalized(work, load(team, totals, sums.layout().collapsed(1)), sums);
}

Weigher::Weigher(const Team& team, const Assignment& work, const Layout& scores)
    : team_(team),
      work_(work),
      layout_(scores),
      masking_(team),
      masks_(masking_, work, /*finds_gaps=*/false),
      softmax_(team, scores, masks_.logits().unit(), work.spec.dtype(), false,
               work.spec.invariant) {
  softmax_.start();
}

void Weigher::weigh(const Tile& scores, Value step, Value present, const Weights& to) {
  const auto all = static_cast<int64_t>(~uint64_t{0} >> (64 - scores.shape()[1]));
  const auto hide = [&](const Tile& logits) {
    const Value own = present >> convert(masking_.origin(layout_)[1], DType::I64);
    return each_element(logits, [&](Value x, Coord at) {
      return select(convert(own & int64_t{1} << at[1], DType::I1), x, kMinusInfinity);
    });
  };
  masking_ = team_.anew();
  const Tile logits = masks_.apply(scores, step, {equal(present & all, all) ^ 1, hide});
  Tile correction = Tile::filled(layout_.collapsed(1), team_.builder().real(1), 1);
  const Tile weights = softmax_.add(logits, &correction);
  store(team_, to.corrections, correction);
  store(team_, to.tile, as_operand(team_, weights, work_.spec.dtype(), layout_));
}

void Weigher::finish(const Weights& to) const {
  const OnlineSoftmax::Totals totals = totals_of(team_, work_, softmax_, layout_);
  store(team_, to.totals, totals.factor);
  write_lse(team_, work_, totals, layout_);
}

}  // namespace rocke::attention
