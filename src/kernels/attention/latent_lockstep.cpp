// Latent attention on atoms that read registers. All waves copy a step's keys to LDS, through the
// registers in which those waited during the step before.
//
//             q           keys'                        the same tile's first columns
//          +------+     +--------+                   +--------+--------+--------+--------+
//   wave 0 |      |     |        |     weights       |        |        |        |        |
//          +------+ ->  | scores | ->  in LDS   ->   | wave 0 | wave 1 | wave 2 | wave 3 |  out
//   wave 1 |      |     |        |                   |        |        |        |        |
//          +------+     +--------+                   +--------+--------+--------+--------+
//
// Only as many waves score as the rows need. With "|" for a barrier, a step is:
//
//   one buffer     scores, softmax | values | store the next keys, load those after them |
//   two buffers    scores, softmax | store the next keys, load those after them, values |
#include <algorithm>
#include <numeric>

#include "kernels/attention/latent_parts.h"
#include "support/error.h"
#include "tile/copy_engines.h"
#include "tile/interleave.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// An MFMA whose lanes read four neighbouring columns leaves each with 16. This deals those out in
// fours, so that one store of the sums writes 64 consecutive bytes of a row.
struct DealtColumns : MmaLayouts {
  explicit DealtColumns(const MmaLayouts& plain) : MmaLayouts(plain) {
    if (c_.run_length(1, 16) < 16 || atom_->threads != 64) return;
    c_ = interleaved(c_, 1, 4, 16, 64);
    operands_[1] = interleaved(b().value_or(Layout()), 0, 4, 16, 64);
  }
};

// The values' k runs across the rows of LDS. Where no read transposes, a lane takes neighbouring
// columns, which it reads at once.
MmaLayouts value_product(const Spec& spec, const Target& target, const LatentShape& shape) {
  const int depth = std::gcd(shape.keys, target.has(Feature::MfmaDoubleDepth) ? 32 : 16);
  const MmaLayouts plain(atom_for(spec, target, spec.dtype(), spec.config.atom, depth),
                         {spec.config.atom, shape.columns}, depth, {1, spec.config.waves});
  const bool transposes = target.has(Feature::LdsTranspose) || target.has(Feature::LdsMatrices);
  return transposes ? plain : MmaLayouts(DealtColumns(plain.with_neighbouring_rows(1)));
}

// In the widest pieces that give every thread some.
Layout copy_of(Shape shape, DType stored, int threads) {
  Layout copy;
  for (int run = kChunkBytes / bytes(stored); run >= 2; run /= 2) {
    copy = Layout::spread(shape, 1, run, threads);
    if (copy.slot_count() * threads == shape[0] * shape[1]) break;
  }
  return copy;
}

class LatentLockstep {
 public:
  LatentLockstep(Builder& b, const Spec& spec, const LatentShape& shape)
      : b_(b),
        spec_(spec),
        shape_(shape),
        score_waves_(std::min(shape.rows / spec.config.atom, spec.config.waves)),
        team_(b, shape.threads),
        scorers_(b, score_waves_ * b.target()->wave_size),
        scores_(scorers_, {atom_for(spec, *b.target(), spec.dtype(), spec.config.atom, kSlice),
                           spec.config.tile,
                           kSlice,
                           {score_waves_, 1}}),
        output_(team_, value_product(spec, *b.target(), shape)),
        copy_(copy_of({shape.keys, shape.width}, spec.tensors[Role::K].dtype, shape.threads)),
        keys_(padded({shape.keys, shape.width}, spec.config.pipeline.stages)),
        queries_(padded({shape.rows, shape.depth - shape.held}, 1)),
        weights_(swizzled_weights(), b.allocate_lds(Weights::factor_bytes(shape.rows)),
                 spec.invariant ? b.allocate_lds(Weights::fold_bytes(shape.rows)) : Value()),
        a_(b, spec) {}

  void build() {
    for_each_job(a_, spec_.config, Side::Queries, 1, {},
                 [&](const Job& job) { run({spec_, a_, job}); });
  }

 private:
  static constexpr int kSlice = 32;  // of the scores' depth, which one round of LDS reads covers

  // Padding, unlike a swizzle, lets all of a lane's reads share one address.
  SharedTile padded(Shape shape, int buffers) const {
    if (shape[1] == 0) return {};
    const SharedLayout layout = SharedLayout::plain(shape, 1, spec_.dtype(), shape_.pad);
    return {b_.allocate_lds(int64_t{buffers} * layout.size_bytes()), 0, layout};
  }

  SharedTile swizzled_weights() const {
    const Target& target = *b_.target();
    const SharedLayout plain = SharedLayout::plain(spec_.config.tile, 1, spec_.dtype());
    return {b_.allocate_lds(plain.size_bytes()), 0,
            swizzled_for(
                target, plain,
                {plan_access(target, scores_.c(), 1, plain.dtype, Direction::Store),
                 plan_access(target, output_.a_in_registers(), 1, plain.dtype, Direction::Load)})};
  }

  bool two_buffers() const { return spec_.config.pipeline.stages == 2; }

  SharedTile keys_at(Value step) const {
    if (!two_buffers()) return keys_;
    return {ir::advance(keys_.base, (step & 1) * keys_.layout.size_bytes()), 0, keys_.layout};
  }

  void in_scorers(const Carried& carried, const std::function<void()>& work) const {
    if (scorers_.threads() == team_.threads()) return work();
    b_.branch(team_.wave() < score_waves_, carried, work);
  }

  Tile undefined(const Layout& layout, DType dtype, int width) const {
    const Value any = b_.op(Opcode::Undefined, {}, {}, ir::Type::vector(dtype, width));
    return {layout, std::vector(layout.slot_count() / width, any)};
  }

  static Tile present_rows(const Team& team, const Window& window, const Layout& layout) {
    const Layout rows = layout.collapsed(1);
    std::vector<Value> present;
    for (int slot = 0; slot < rows.slot_count(); ++slot)
      present.push_back(window.locate(team.origin(layout), rows.at(0, slot)).inside);
    return {rows, present};
  }

  // The padding of a key's row in LDS says whether the key was read from the cache.
  void mark(const SharedTile& keys, const Tile& present) const {
    const Point own = team_.anew().origin(copy_);
    b_.when(equal(own[1], 0), [&] {
      for (int slot = 0; slot < present.layout().slot_count(); ++slot)
        b_.op(Opcode::Store,
              {mark_of(keys, own[0] + present.layout().at(0, slot)[0]),
               convert(present.slots(slot, 1), DType::I32)},
              {0, 4});
    });
  }
  Value mark_of(const SharedTile& keys, Value row) const {
    return ir::advance(keys.base, row * keys.layout.pitch() + keys.layout.row_bytes);
  }
  Value marked(const SharedTile& keys) const {
    const Value at = mark_of(keys, team_.anew().thread() % b_.target()->wave_size % shape_.keys);
    return b_.op(Opcode::Load, {at}, {0, 4}, DType::I32);
  }

  // Most tiles have all their rows, and then no load needs a test.
  Tile load_rows(const Team& team, const Window& from, const Layout& layout,
                 int first_column = 0) const {
    const Value missing = any_slot(present_rows(team, from, layout), [](Value x) { return x ^ 1; });
    Window whole = from;
    whole.locate = [&](const Point& thread, Coord slot) {
      Place place = from.locate(thread, slot);
      if (first_column + layout.at(team.threads() - 1, 0)[1] + slot[1] < spec_.dims[0])
        place.inside = b_.integer(1, DType::I1);
      return place;
    };
    Tile tile = undefined(layout, from.dtype, layout.run_length(1, from.form.width));
    b_.branch(
        seldom(any_lane(missing)), tile.carried(), [&] { tile = load(team, from, layout); },
        [&] { tile = load(team, whole, layout); });
    return tile;
  }

  // Gives the columns that stay in registers, and puts the others in LDS.
  Tile load_queries(const Assignment& work, const Masks& masks) const {
    const auto read = [&](const Team& team, const Layout& layout, int first) {
      RowRange rows = work.queries;
      if (first > 0) rows.column = b_.integer(first);
      const Window window = window_of(a_, work.job.sequence, rows, team, layout);
      Operand queries = widened(load_rows(team, window, layout, first), spec_.dtype());
      masks.prepare(queries);
      return std::get<Tile>(queries);
    };
    if (queries_.base)
      store(
          team_, queries_,
          read(team_, copy_of(queries_.layout.shape, spec_.tensors[Role::Q].dtype, shape_.threads),
               shape_.held));
    if (shape_.held == 0) return {};
    const Layout slice = scores_.a_in_registers();
    const Layout layout(slice.threads(), slice.slots() + Digits{{shape_.held / kSlice, 1, kSlice}});
    const int width = layout.run_length(1, 8);
    Tile held = undefined(layout, spec_.dtype(), width);
    in_scorers(held.carried(), [&] { held = read(scorers_, layout, 0).rearranged(layout, width); });
    return held;
  }

  // Reads `count` operands from LDS, each `ahead` products before its own. Left alone, AMD's
  // scheduler either waits for each read at once, or starts so many that it spills.
  void read_ahead(int count, int ahead, const std::function<void(int)>& read,
                  const std::function<void(int)>& multiply) const {
    for (int i = -ahead; i < count; ++i) {
      if (i + ahead < count) read(i + ahead);
      team_.fence_schedule();
      if (i >= 0) multiply(i);
      team_.fence_schedule();
    }
  }

  Tile scores_of(const Tile& held, const SharedTile& keys) const {
    const Layout left = scores_.a_in_registers(), right = scores_.b().value_or(Layout());
    std::vector<std::array<Tile, 2>> operands;
    Tile sums = scores_.zeros();
    read_ahead(
        shape_.depth / kSlice, 2,
        [&](int i) {
          const Coord at = {0, i * kSlice};
          operands.push_back({at[1] < shape_.held
                                  ? held.slice(at, left.shape())
                                  : load(scorers_, queries_, left, {0, at[1] - shape_.held}),
                              load(scorers_, keys, right, at)});
        },
        [&](int i) { sums = scores_(operands[i][0], operands[i][1], sums); });
    return sums;
  }

  // An atom's rows at a time.
  Tile with_values(const Tile& out, const SharedTile& keys) const {
    const Layout left = output_.a_in_registers(), right = output_.b().value_or(Layout());
    const int height = left.shape()[0], depth = left.shape()[1];
    std::vector<Tile> sums;
    for (int row = 0; row < shape_.rows; row += height)
      sums.push_back(out.slice({row, 0}, output_.c().shape()));
    for (int key = 0; key < shape_.keys; key += depth) {
      const Tile values = load(team_, transposed(keys), right, {0, key});
      std::vector<Tile> weights;
      read_ahead(
          static_cast<int>(sums.size()), 2,
          [&](int i) { weights.push_back(load(team_, weights_.tile, left, {i * height, key})); },
          [&](int i) { sums[i] = output_(weights[i], values, sums[i]); });
    }
    return joined(sums, out.shape());
  }

  // Or those of a job's start and of its end would stay in registers through its steps.
  void forget_addresses() {
    team_ = team_.anew();
    scorers_ = scorers_.anew();
  }

  void run(const Assignment& work) {
    forget_addresses();
    const auto window = [&](Value step) {
      return window_of(a_, work.job.sequence, work.keys(Role::K, step), team_.anew(), copy_);
    };
    const Window first = window(b_.integer(0)), second = window(b_.integer(1));
    Tile staged = load_rows(team_, first, copy_);
    Tile present = present_rows(team_, first, copy_);
    const auto refill = [&](Value step, const Window& next) {
      mark(keys_at(step), present);
      present = present_rows(team_, next, copy_);
      store(team_, keys_at(step), widened(staged, spec_.dtype()));
      staged = load_rows(team_, next, copy_);
    };
    Weigher weigher(scorers_, work, scores_.c(), spec_.dtype());
    const Tile queries = load_queries(work, weigher.masks());
    refill(b_.integer(0), second);

    const Carried carried = staged.carried() + present.carried() + weigher.carried();
    for_each_segment(work, carried, [&](const Segment& segment) {
      if (segment.last) forget_addresses();
      Tile out = joined(std::vector(shape_.rows / spec_.config.atom, output_.zeros()),
                        {shape_.rows, shape_.columns});
      b_.loop(segment.first, segment.end, b_.integer(1), carried + out.carried(), [&](Value step) {
        const Window next = window(step + 2);
        team_.sync();
        in_scorers(weigher.carried(), [&] {
          const Value marks = marked(keys_at(step));
          const Tile scores = scores_of(queries, keys_at(step));
          weigher.weigh(scores, step, b_.op(Opcode::Ballot, {marks > 0}), weights_);
        });
        team_.sync();
        if (two_buffers()) refill(step + 1, next);
        weights_.rescale(team_, out);
        out = with_values(out, keys_at(step));
        if (two_buffers()) return;
        team_.sync();
        refill(step + 1, next);
      });
      forget_addresses();
      in_scorers(weigher.carried(), [&] { weigher.finish(segment, weights_); });
      team_.sync();
      weights_.finish(team_, work, segment, out, {}, [&](const RowRange& rows, const Tile& tile) {
        store(team_, window_of(a_, work.job.sequence, rows, team_, tile.layout()), tile);
      });
    });
  }

  Builder& b_;
  const Spec& spec_;
  const LatentShape& shape_;
  int score_waves_;
  Team team_, scorers_;
  Mma scores_, output_;
  Layout copy_;
  SharedTile keys_, queries_;
  Weights weights_;
  Arguments a_;
};

}  // namespace

void build_latent_lockstep(Builder& builder, const Spec& spec, const LatentShape& shape) {
  LatentLockstep(builder, spec, shape).build();
}

}  // namespace rocke::attention
