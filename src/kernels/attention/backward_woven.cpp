// The backward kernel for MFMA, where the logits are plain scores. The sums and the kept tiles
// seldom leave registers for a second wave on a SIMD, to hide this one's vector work and its waits.
// They are woven between its own products instead. The gradients lag a step behind, so that the
// products of a turn need none of its vector work:
//
//   products    |    s(t)     |    dp(t)    |   dv(t-1)    |   dk(t-1)    |
//   vector      | round t-1   |  p(t)                   | mask |  ds(t)   |
//   LDS reads   q(t)         dout(t)      | dout'(t-1)    q'(t-1)       | q(t+1)
//   LDS writes  | q'(t-1), dout'(t-1)     | q(t+1), dout(t+1)           |
//                                      barrier                       barrier
//
// Each passing tensor is in LDS twice, as the scores and as the gradients read it. One half of a
// turn reads one copy and writes the other, so neither needs a second buffer.
#include <numbers>

#include "ir/math.h"
#include "kernels/attention/backward_tiles.h"
#include "kernels/attention/softmax.h"
#include "support/error.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr Shape kPiece{kWovenRows, 16};  // of an operand: what one round of LDS reads brings
constexpr int kReadsAhead = 3;           // pieces
constexpr int kLdsLatency = 3;           // in products, as is the next
constexpr int kResultLatency = 3;

class WovenKernel {
 public:
  WovenKernel(const Team& team, const Spec& spec, const Arguments& a, const Job& job)
      : b_(team.builder()),
        team_(team),
        spec_(spec),
        sweep_(sweeps_of(spec)[0]),
        keys_(sweep_.side == Side::Keys),
        paired_(!keys_ && spec.config.min_waves > 1),
        reads_ahead_(kReadsAhead - paired_),
        lds_mark_(b_.lds_mark()),
        work_(team, spec, a, sweep_, job),
        tiles_(team, spec, a, sweep_, work_),
        layout_(product(0, false).c()),
        depth_(kPiece[1] / product(0, false).atom().k),
        logits_(spec, a, job),
        exponent_(uniform_here(logits_.unit() * std::numbers::log2e)) {
    for (int i = 0; i < sweep_.score_products(); ++i) {
      const Layout layout = product(i, false).a_in_registers();
      kept_[i] = load(team, window_of(a, job.sequence, work_.kept_rows(i), team, layout), layout);
      if (!keys_) own_stats_[i] = work_.of_rows(static_cast<Statistic>(i), layout_);
    }
    if (spec.dropout) dropout_.emplace(team, a, job.sequence);
    if (spec.dtype() == DType::F16 && sweep_.sums[0]) scales_.emplace(team, layout_);
  }

  void build() {
    Weave first(team_, 0);
    tiles_.refill(first.strand(), 0, 0);
    first.build({});
    coarse_ = work_.has_coarse_row();
    team_.sync();
    for (int i = 0; i < reads_ahead_; ++i) ahead_.push_back(read(units(false).at(i)));
    for (const int i : {0, 1})
      if (sweep_.sums[i]) sums_[i] = Mma(team_, product(i, true)).zeros().chunks();

    turn(b_.integer(0), false);
    Carried carried = tiles_.carried() + Carried{&ahead_};
    for (const int i : {0, 1})
      if (sweep_.sums[i]) carried = carried + Carried{&sums_[i], &weights_[i]};
    if (scales_) carried = carried + scales_->carried();
    b_.loop(b_.integer(1), work_.steps, b_.integer(1), carried,
            [&](Value step) { turn(step, true); });
    turn({}, true);

    team_.sync();
    b_.release_lds(lds_mark_);
    for (const int i : {1, 0}) {
      if (!sweep_.sums[i]) continue;
      const Tile sums(product(i, true).c(), sums_[i]);
      work_.write(RowWriter(team_, Value()), i, scales_ && i == 0 ? scales_->undo(sums) : sums);
    }
  }

 private:
  const MmaLayouts& product(int i, bool gradient) const {
    return (gradient ? tiles_.plan(i).gradient : tiles_.plan(i).scores).value();
  }

  // The products that one piece of b feeds.
  struct Unit {
    bool gradient;
    int index;     // as in Sweep
    int block, k;  // of the result's columns, and of the depth
  };

  // In the order of a turn.
  std::vector<Unit> units(bool gradient) const {
    std::vector<Unit> all;
    for (const int i : {gradient ? 1 : 0, gradient ? 0 : 1}) {
      if (gradient ? !sweep_.sums[i] : i >= sweep_.score_products()) continue;
      const auto [columns, depth] = product(i, gradient).b().value_or(Layout()).shape();
      for (int k = 0; k < depth; k += kPiece[1])
        for (int block = 0; block < columns / kPiece[0]; ++block)
          all.push_back({gradient, i, block, k});
    }
    return all;
  }

  Value read(const Unit& unit) const {
    const Layout piece = product(unit.index, unit.gradient).b().value_or(Layout()).piece(kPiece);
    return load(team_, tiles_.operand(unit.index, unit.gradient), piece,
                {unit.block * kPiece[0], unit.k})
        .slots(0, piece.slot_count());
  }

  // What the tasks of a turn share. Places in it are the gaps of its Weave.
  struct Turn {
    Value step;  // of the scores; left out of the last turn
    std::vector<Unit> units = {};
    int of_scores = 0;            // units
    int middle = 0, end = 0;      // where the gradients start, and their end
    std::array<int, 2> scored{};  // the ends of the score products
    // The second copies are full, the first are free, and the first are full. Unless the gradients
    // are long enough to share the reads of the first copies, the first two are one barrier.
    std::array<int, 3> barriers{};
    std::array<int, 4> offsets{};                  // where each four are read
    std::vector<Value> pieces = {};                // by unit
    std::array<Value, 2> scores = {};              // s and dp
    std::array<std::vector<Value>, 2> stats = {};  // by slot
    std::vector<Value> p = {};
    std::array<std::vector<Value>, 2> last = {};     // the last turn's weights
    std::array<std::vector<Value>, 2> rounded = {};  // and the same in pairs
    Passing at = {};
    KeepMask keep = {};
  };

  // The first turn has no gradients, and the last no scores.
  void turn(Value step, bool gradients) {
    Turn t{.step = step, .last = weights_, .at = tiles_.current()};
    if (step) t.units = units(false);
    t.of_scores = static_cast<int>(t.units.size());
    if (gradients) std::ranges::copy(units(true), std::back_inserter(t.units));
    t.middle = t.of_scores * depth_;
    t.end = static_cast<int>(t.units.size()) * depth_;
    if (step) t.scored = {spec_.padded(spec_.dims[0]) / kPiece[1] * depth_, t.middle};
    const int lead = gradients ? reads_ahead_ * depth_ : 0;
    const int full = std::max(t.middle - lead, 0);
    const bool long_half = step && t.end - t.middle >= 24;
    t.barriers = {full, long_half ? full + (t.end - t.middle) * 9 / 16 : full, t.end - lead};
    const auto before = [&](int barrier) { return std::max(t.barriers[barrier] - kLdsLatency, 0); };

    // A product of 32 cycles holds the vector unit for one slot, or two if it is twice as deep.
    Weave weave(team_, depth_ > 1 ? 7 : 6);
    if (gradients) round_weights(t, weave.strand());
    if (step) read_stats(t, weave.strand());
    Weave::Strand& copies = weave.strand();
    if (gradients) tiles_.write_second(copies, before(0));
    if (step) tiles_.read_first(copies, long_half ? full + 1 : 0, before(1));
    if (step) weigh(t, weave.strand());
    if (step && gradients)
      tiles_.refill(weave.strand(), t.barriers[1] + 1, std::max(before(2), t.barriers[1] + 1));
    read_operands(t, weave, gradients);

    std::vector<std::function<void()>> products;
    for (int n = 0; n < t.end; ++n) products.emplace_back([&, n] { multiply(t, n); });
    weave.build(products);
    if (step) ahead_.assign(t.pieces.end() - reads_ahead_, t.pieces.end());
  }

  void multiply(Turn& t, int n) {
    const auto [gradient, i, block, k] = t.units[n / depth_];
    const Value piece = t.pieces.at(n / depth_);
    const int width = piece.type().count / depth_;
    const int first = (k / kPiece[1] * depth_ + n % depth_) * width;
    const Value a = gradient ? ir::pack(std::span(t.rounded[i]).subspan(first / 2, width / 2))
                             : kept_[i].slots(first, width);
    Value& sum = gradient ? sums_[i][block] : t.scores[i];
    // dp starts from the deltas, unless they are one value that would fill a whole tile.
    if (!sum)
      sum = i == 1 && !paired_ ? ir::pack(t.stats[1])
                               : Mma(team_, product(i, false)).zeros().chunks()[0];
    sum = b_.op(ir::opcode(product(i, gradient).atom().op),
                {slice(piece, n % depth_ * width, width), a, sum});
  }

  // Reads run ahead of their products. Those of a half end early enough to be done at its barrier.
  void read_operands(Turn& t, Weave& weave, bool gradients) {
    Weave::Strand& frees = weave.strand();
    Weave::Strand& reads = weave.strand();
    const int count = static_cast<int>(t.units.size());
    const auto half = [&](int from, int to, int earliest, int latest) {
      for (int i = from; i < to; ++i) {
        const Unit unit = i < count ? t.units[i] : t.units[i - count];
        const int gap =
            std::max(std::min((i - reads_ahead_) * depth_, latest - (to - 1 - i)), earliest);
        const int slots = unit.gradient && depth_ == 1 ? 3 : 2;  // with the wait for an earlier one
        reads.push_back({gap, gap, slots, [&t, this, unit] { t.pieces.push_back(read(unit)); }, 0});
      }
    };
    const auto barrier = [&](Weave::Strand& strand, int i) {
      strand.push_back({t.barriers[i], t.barriers[i], 3, [this] { team_.sync(); }, 0});
    };
    if (t.barriers[1] > t.barriers[0]) barrier(frees, 1);
    if (t.step) t.pieces = ahead_;
    half(static_cast<int>(t.pieces.size()), t.of_scores, 0, t.barriers[0] - kLdsLatency);
    barrier(reads, 0);
    half(t.of_scores, count, t.barriers[0], t.step ? t.barriers[2] - kLdsLatency : t.end);
    if (!t.step) return;
    if (!gradients) tiles_.refill(reads, t.end, t.end);
    barrier(reads, 2);
    half(count, count + reads_ahead_, t.barriers[2], t.end + reads_ahead_);
  }

  // These reads are far apart, or they would fill the queue of the LDS.
  void read_stats(Turn& t, Weave::Strand& strand) {
    const Layout row = layout_.collapsed(0);
    const int last = std::max(t.barriers[1] - kLdsLatency, 0);
    const int apart = std::max(t.scored[0] / 5, 1);
    for (int i = sweep_.score_products() - 1; i >= 0; --i) {
      if (!keys_) t.stats[i].assign(row.slot_count(), own_stats_[i].slots(0, 1));
      for (int run = 0; keys_ && run < 4; ++run) {
        const int gap =
            std::min(i == 1 ? run * apart + 1
                            : t.scored[0] + 1 +
                                  (t.barriers[1] > t.barriers[0] ? 4 + 8 * run : 2 * run * depth_),
                     last);
        if (i == 0) t.offsets[run] = gap;
        strand.push_back({gap, gap, 1, [=, this, &t] {
                            const Value four = tiles_.statistics(i, layout_, row.at(0, 4 * run)[1]);
                            for (int e = 0; e < 4; ++e) t.stats[i].push_back(slice(four, e));
                          }});
      }
    }
  }

  // The last turn's p and ds become the a of this turn's gradients.
  void round_weights(Turn& t, Weave::Strand& strand) {
    const Layout pair({{team_.threads(), 0, 0}}, {{2, 1, 1}});
    if (scales_)
      strand.push_back(
          {0, 0, 0, [this, &t] {
             Tile sums(product(0, true).c(), sums_[0]);
             t.last[0] =
                 scales_->apply({layout_, t.last[0]}, Mma(team_, product(0, true)), sums).chunks();
             sums_[0] = sums.chunks();
           }});
    const bool packs = team_.target().has(Feature::PackedConversions);
    for (const int i : {1, 0})
      for (int slot = 0; sweep_.sums[i] && slot < layout_.slot_count(); slot += 2)
        strand.push_back({0, i == 1 ? t.barriers[0] : t.middle, packs ? 1 : 3, [=, this, &t] {
                            const Tile two(pair, {t.last[i][slot], t.last[i][slot + 1]});
                            t.rounded[i].push_back(
                                here(as_operand(team_, two, spec_.dtype(), pair).slots(0, 2)));
                          }});
  }

  // This turn's p and ds.
  void weigh(Turn& t, Weave::Strand& strand) {
    const int slots = layout_.slot_count();
    const auto add = [&](int after, int issue, int vector, std::function<void()> build) {
      strand.push_back({after + kResultLatency, t.end, issue, std::move(build), vector});
    };
    const auto weight = [this, &t](Value score, int slot) {
      return ir::each(Opcode::Exp2, fma(score, exponent_, t.stats[0][slot]));
    };
    if (dropout_)
      strand.push_back(
          {0, t.end, 60, [this, &t] { t.keep = work_.keep_mask(*dropout_, layout_, t.at); }});
    for (int slot = 0; slot < slots; ++slot)
      add(std::max(t.scored[0], t.offsets[slot / 4]), 2, 5,
          [=, &t] { t.p.push_back(here(weight(slice(t.scores[0], slot), slot))); });
    add(t.scored[0], 7, 7, [=, this, &t] {
      Value cut = work_.is_cut(t.at, coarse_);
      if (t.at.partly_hidden) cut = cut | t.at.partly_hidden;
      b_.branch(seldom(cut), {&t.p}, [&] {
        b_.branch(seldom(coarse_), {&t.p}, [&] {
          const Tile scores = Tile(layout_, {t.scores[0]}).rearranged(layout_, 1);
          const Tile shifted = work_.shifted(scores, work_.at(uniform_here(t.step)));
          for (int slot = 0; slot < slots; ++slot) t.p[slot] = weight(shifted.slots(slot, 1), slot);
        });
        // What is hidden becomes -inf, and no weight is below 0.
        Tile shown = work_.cut({layout_, t.p}, t.at);
        if (t.at.partly_hidden)
          b_.branch(t.at.partly_hidden, shown.carried(), [&] {
            shown = logits_.hide_blocks(shown, work_.elements(layout_, t.at, true));
          });
        t.p = map(shown, [](Value x) { return select(x < 0.0, 0.0, x); }).chunks();
      });
      weights_ = {t.p, t.p};
    });
    for (int slot = 0; dropout_ && slot < slots; ++slot)
      add(t.scored[sweep_.sums[0] ? 1 : 0], 5, 5, [=, this, &t] {
        const Value kept = t.keep.at(slot), p = t.p[slot];
        if (sweep_.sums[1]) weights_[1][slot] = here(select(kept, p, 0.0));
        if (!sweep_.sums[0]) return;
        const Value dp = slice(t.scores[1], slot), delta = t.stats[1][slot];
        weights_[0][slot] = here(p * select(kept, paired_ ? dp + delta : dp, delta));
      });
    for (int slot = 0; !dropout_ && sweep_.sums[0] && slot < slots; ++slot)
      add(t.scored[1], paired_ ? 2 : 1, paired_ ? 2 : 1, [=, this, &t] {
        const Value dp = slice(t.scores[1], slot);
        weights_[0][slot] = here(t.p[slot] * (paired_ ? dp + t.stats[1][slot] : dp));
      });
  }

  Builder& b_;
  const Team& team_;
  const Spec& spec_;
  Sweep sweep_;
  bool keys_;
  bool paired_;  // It saves registers, to share its SIMD with another wave.
  int reads_ahead_;
  int lds_mark_;
  BackwardJob work_;
  PassingTiles tiles_;
  Layout layout_;  // of the scores
  int depth_;      // products of a unit
  Logits logits_;
  std::optional<Dropout> dropout_;
  Value exponent_, coarse_;
  std::array<Tile, 2> kept_;
  std::array<Tile, 2> own_stats_;              // of kept queries
  std::vector<Value> ahead_;                   // the next turn's first pieces
  std::array<std::vector<Value>, 2> weights_;  // ds and p, by slot
  std::array<std::vector<Value>, 2> sums_;     // by block of columns
  std::optional<RowScales> scales_;
};

}  // namespace

void check_woven(const Spec& spec, const Target& target) {
  using enum Role;
  const Config& config = spec.config;
  if (!target.has(Feature::Mfma) || config.atom != kWovenRows ||
      config.tile != Shape{128, kWovenRows} || config.part != 0 || config.in_lds ||
      config.pipeline != PipelineOptions() || spec.padded(spec.dims[0]) < kReadsAhead * kPiece[1])
    fail(
        "woven needs MFMA, tile=128x32, atom=32 and heads wider than 32. It has its own pipeline, "
        "and takes neither part nor in_lds.");
  if (spec.softcap || spec.any_scale || spec.has(Bias) || spec.has(Slopes))
    fail("woven takes no softcap, bias or alibi_slopes, and only a positive scale.");
  const Sweep sweep = sweeps_of(spec)[0];
  check_lds(kWovenStatsBytes + PassingPlan(spec, target, sweep, 0).lds_bytes() +
                PassingPlan(spec, target, sweep, 1).lds_bytes(),
            target);
}

void build_woven(const Arguments& a, const Spec& spec) {
  Builder& b = *a.batch.builder;
  // The vector unit then reads the scores where the products leave them.
  b.definition().min_waves = std::max(spec.config.min_waves, 1);
  const Team team(b, spec.threads(*b.target()));
  for_each_own_job(a, spec, sweeps_of(spec)[0], {},
                   [&](const Job& job) { WovenKernel(team, spec, a, job).build(); });
}

}  // namespace rocke::attention
