#include "kernels/attention/latent_parts.h"

#include <limits>

#include "kernels/attention/balance.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

}  // namespace

using namespace tile;

void for_each_segment(const Assignment& work, const Carried& carried,
                      const std::function<void(const Segment&)>& body) {
  Builder& b = *work.steps.count.builder;
  const Spec& spec = work.spec;
  const Value zero = b.integer(0), count = work.steps.count;
  if (!spec.invariant || !spec.config.persistent || !spec.has(Role::Parts))
    return body({zero, count, {}});
  const int keys = spec.config.tile[1], steps = kSegment / keys;
  const Value skipped = work.steps.at(zero).first % kSegment / keys;
  b.loop(zero, count + skipped, b.integer(steps), carried, [&](Value start) {
    const Value end = start - skipped + steps;
    body({max(start - skipped, 0), min(end, count), end >= count});
  });
}

Weights::Weights(const SharedTile& tile, Value factors, Value folds)
    : tile(tile),
      corrections{factors, 0, SharedLayout::plain({tile.layout.shape[0], 1}, 0, DType::F32)},
      totals{factors, corrections.layout.size_bytes(), corrections.layout},
      earlier{folds, 0, totals.layout},
      latest{folds, totals.offset, totals.layout},
      beside_sink{folds, 2 * totals.offset, totals.layout} {}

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

// The arithmetic is that of Piece in merge.h.
void Weights::finish(const Team& team, const Assignment& work, const Segment& segment,
                     const Tile& sums, Value column,
                     const std::function<void(const RowRange&, const Tile&)>& write) const {
  Builder& b = team.builder();
  const Arguments& a = work.a;
  const auto factors = [&](const SharedTile& of) {
    return load(team, of, sums.layout().collapsed(1));
  };
  Tile out = normalized(work, factors(totals), sums);
  if (!work.spec.invariant) return write_rows(team, work, out, column, write);

  // The folded sums lie in the order of the registers, four slots of each thread at a time.
  const int height = sums.shape()[0], slots = out.layout().slot_count();
  Value own, has_rows;
  if (segment.last) {
    const auto [place, head] = a.job_heads.divide(b.op(Opcode::BlockIdX));
    const Value row = a[Role::PartLse].extents[2] + place * folding_rows(height, work.spec.dims[1]);
    own = ir::advance(a[Role::Parts].pointer({{}, head, row}),
                      team.thread() % team.threads() * kChunkBytes);
    if (column) own = ir::advance(own, column * (4 * height));
    has_rows = team.origin(out.layout())[0] < work.job.rows - work.job.first_row;
  }
  const auto place_of = [&](int slot) { return int64_t{slot} * 4 * team.threads(); };
  // Only so many loads are under way at once, since few registers are free.
  constexpr int kAtOnce = 32;
  const auto of_slots = [&](const SharedTile& of) {
    return map(out, factors(of), [](Value, Value by) { return by; }).chunks();
  };
  const std::vector<Value> keep = of_slots(earlier), add = of_slots(latest);
  std::vector<Value> folded = out.chunks();
  for (int first = 0; first < slots; first += kAtOnce) {
    const int count = std::min(slots - first, kAtOnce);
    std::vector<Value> some(folded.begin() + first, folded.begin() + first + count);
    const auto fold = [&](bool alone) {
      Value run;
      for (int i = 0; i < count; ++i) {
        if (!alone && i % 4 == 0)
          run = b.op(Opcode::Load, {own}, {place_of(first + i), kChunkBytes},
                     ir::Type::vector(DType::F32, 4));
        some[i] =
            fma(some[i], add[first + i], alone ? b.real(0) : slice(run, i % 4) * keep[first + i]);
      }
    };
    if (segment.last)
      b.branch((segment.first > 0) & has_rows, {&some}, [&] { fold(false); }, [&] { fold(true); });
    else
      fold(true);
    std::ranges::copy(some, folded.begin() + first);
  }
  out = Tile(out.layout(), folded);
  const auto end_job = [&] {
    const auto scale = [&](Value x, Value by) { return fma(x, by, b.real(0)); };
    write_rows(team, work, a[Role::Sinks] ? map(out, factors(beside_sink), scale) : out, column,
               write);
  };
  if (!segment.last) return end_job();
  b.branch(segment.last, {}, end_job, [&] {
    b.when(has_rows, [&] {
      for (int slot = 0; slot < slots; slot += 4)
        b.op(Opcode::Store, {own, out.slots(slot, 4)}, {place_of(slot), kChunkBytes});
    });
  });
}

Weigher::Weigher(const Team& team, const Assignment& work, const Layout& scores, DType weights)
    : team_(team),
      work_(work),
      layout_(scores),
      masking_(team),
      masks_(masking_, work, /*finds_gaps=*/false),
      softmax_(team, scores, masks_.logits().unit(), weights, false, work.spec.invariant) {
  softmax_.start();
  if (work.spec.invariant) folds_.assign(scores.collapsed(1).slot_count(), Fold(team.builder()));
}

Carried Weigher::carried() {
  Carried all = softmax_.carried();
  for (Fold& fold : folds_) all = all + fold.carried();
  return all;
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
  store(team_, to.tile, as_operand(team_, weights, to.tile.layout.dtype, layout_));
}

void Weigher::finish(const Segment& segment, const Weights& to) {
  Builder& b = team_.builder();
  const OnlineSoftmax::Totals totals =
      folds_.empty() ? totals_of(team_, work_, softmax_, layout_) : softmax_.finish(nullptr, true);
  store(team_, to.totals, totals.factor);
  if (folds_.empty()) return write_lse(team_, work_, totals, layout_);

  const Layout rows = layout_.collapsed(1);
  const Tile sinks = work_.a[Role::Sinks] ? sinks_of(team_, work_, layout_) : Tile();
  std::vector<Value> earlier, latest, beside_sink, tops, rests;
  for (size_t i = 0; i < folds_.size(); ++i) {
    const std::vector<Value> both =
        folds_[i].add(std::array{Lse{totals.top.chunks()[i], totals.rest.chunks()[i]}});
    earlier.push_back(both[0]);
    latest.push_back(both[1]);
    Fold all = folds_[i];
    if (work_.a[Role::Sinks])
      beside_sink.push_back(all.add(std::array{Lse{sinks.chunks()[i], b.real(0)}})[0]);
    const Lse lse = all.lse();
    tops.push_back(lse.top);
    rests.push_back(lse.rest);
  }
  store(team_, to.earlier, Tile(rows, earlier));
  store(team_, to.latest, Tile(rows, latest));
  if (work_.a[Role::Sinks]) store(team_, to.beside_sink, Tile(rows, beside_sink));
  const auto end_job = [&] { write_lse(team_, work_, {{}, {rows, tops}, {rows, rests}}, layout_); };
  segment.last ? b.when(segment.last, end_job) : end_job();
  softmax_.restart(b.integer(1, DType::I1));
}

}  // namespace rocke::attention
