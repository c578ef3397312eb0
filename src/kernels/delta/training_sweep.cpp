// Takes S or Z of training.h through a sequence's chunks. As in scan.cpp, everything is transposed,
// with a row for each value, so that one product's result is the next one's left operand.
//
//                 keys, in pieces            a chunk's tokens
//            +-------+-------+-------+         +-------+
//    wave 0  |       |       |       |         |       |       Each wave has 16 rows.
//            +------ S' or Z' -------+   ->    |E' / W'|
//    wave 1  |       |       |       |         |       |
//            +-------+-------+-------+         +-------+
//
//   1. X, from the state times k
//   2. X less X beta H, which is E or W
//   3. the next state, from that times k
//
// Those three wait for each other. All else is placed where asynchronous products hide it. The
// forward pass writes its output. The backward pass has workgroups for both directions, which write
// the state as each chunk meets it, and E or W.
#include <algorithm>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/delta/training.h"
#include "support/format.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::delta {
namespace {

using namespace tile;

enum class Sweep : uint8_t { Outputs, States, Gradients };
enum SweepStream : uint8_t { kSolved, kFactorRows, kKeyRows, kGiven, kQueryRows, kPairs };

constexpr int kGroupThreads = 128;
constexpr int kFirstGroupBarrier = 4;

Shape sweep_block(const TrainingSpec& spec) { return {spec.waves * kWaveValues, spec.chunk}; }

// Two spare the forward pass a barrier, but with more waves they would cost it a stage.
int token_buffers(const TrainingSpec& spec) { return !spec.backward && spec.waves == 4 ? 2 : 1; }

// TMA moves rows in eights. Elsewhere LDS has no room for one that is not read.
int swept_rows(const Target& target) { return target.has(Feature::Tma) ? kSweepRows : kRowSum; }

// Going backward, the products read H, P and q along their other axis.
PipelinePlan sweep_pipeline(const TrainingSpec& spec, const Target& target, Sweep sweep) {
  const Shape block = sweep_block(spec);
  const MmaLayouts mma = Product::layouts(target, spec.dtype, block, spec.chunk);
  const int inner = sweep == Sweep::Gradients ? 0 : 1;
  const Stream square{{spec.chunk, spec.chunk}, spec.dtype, {inner, 8}, mma.b()};
  std::vector<Stream> streams = {
      square,
      {{swept_rows(target), spec.chunk}, DType::F32, {1, 4}, mma.c().collapsed(0)},
      {{spec.chunk, spec.keys}, spec.dtype, {1, 8}, mma.b()},
      {block, spec.dtype, {0, 8}, mma.c()},
      {on_axis(inner, spec.keys, spec.chunk), spec.dtype, {inner, 8}, mma.b()},
      square};
  if (sweep == Sweep::States) streams.resize(kQueryRows);
  const int staged =
      2 * block[0] * (token_buffers(spec) * spec.chunk + (spec.backward ? spec.keys : 0));
  return training_pipeline(target, {.threads = mma.threads(), .waits_for_products = true}, streams,
                           staged);
}

class SweepKernel {
 public:
  SweepKernel(const Team& team, const Operands& o, Sweep sweep, Value head, Value first_value)
      : b_(team.builder()),
        team_(team),
        o_(o),
        sweep_(sweep),
        head_(head),
        first_value_(first_value) {}

  void build() {
    const Value chunks = ir::ceil_div(o_.sequence.length, size_);
    const auto chunk_at = [&](Value step) {
      return max(reverse() ? chunks - 1 - step : min(step, chunks - 1), 0);
    };
    std::vector<Loader> loaders;
    for (size_t i = 0; i < pipe_->plan().channels.size(); ++i)
      loaders.emplace_back([&, i](Value step, const Team&, const Layout&) {
        return window(static_cast<SweepStream>(i), chunk_at(step));
      });
    pipe_->run([&] {
      pipe_->feed(chunks, loaders, [&] {
        start();
        Carried carried;
        for (Tile& piece : state_) carried = carried + piece.carried();
        pipe_->loop(carried, [&](Value step) {
          pipe_->begin_turn();
          tiles_.clear();
          for (const Operand& each : pipe_->acquire(0))
            tiles_.push_back(std::get<SharedTile>(each));
          chunk_ = ir::uniform(chunk_at(step));
          std::vector tokens = {tiles_[kKeyRows], tiles_[kGiven]};
          if (sweep_ != Sweep::States) tokens.push_back(tiles_[kQueryRows]);
          clear_other_tokens(team_, spec_, o_.sequence.length - chunk_ * size_, tokens);
          sweep_ == Sweep::Outputs ? take_for_outputs() : take_for_gradients();
          for (Tile& piece : state_) piece = mma_.result(piece);
          pipe_->end_turn();
          pipe_->release(0);
        });
        finish();
      });
    });
  }

 private:
  bool reverse() const { return sweep_ == Sweep::Gradients; }
  int pieces() const { return spec_.keys / size_; }

  Window of_values(const char* name, Value chunk) const {
    return turned(o_.of_tokens(name, head_, o_.values, {chunk * size_, first_value_},
                               {size_, mma_.c().shape()[0]}));
  }

  Window window(SweepStream stream, Value chunk) const {
    if (stream == kGiven) return of_values(reverse() ? "dout" : "v", chunk);
    if (stream == kFactorRows)
      return o_.of_chunk("factors", head_, chunk, {b_.integer(kChunkRows), b_.integer(size_)},
                         {o_.zero, o_.zero}, {swept_rows(team_.target()), size_});
    const Window made =
        stream == kSolved || stream == kPairs
            ? o_.of_chunk("matrices", head_, chunk,
                          {b_.integer(int64_t{2} * size_), b_.integer(size_)},
                          {b_.integer(stream == kPairs ? size_ : 0), o_.zero}, {size_, size_})
            : o_.of_tokens(stream == kKeyRows ? "k" : "q", o_.key_head, o_.all.keys,
                           {chunk * size_, o_.zero}, {size_, spec_.keys});
    return reverse() && stream != kKeyRows ? turned(made) : made;
  }

  Window state_window(const char* name, int piece) const {
    return o_.of_state(name, head_, {first_value_, b_.integer(int64_t{piece} * size_)},
                       mma_.c().shape());
  }

  Tile as_sums(const Tile& tile) const {
    return tile.rearranged(mma_.c(), count(mma_.atom().c.slots));
  }

  void start() {
    gain_ = o_.gain(reverse() ? kMostGradient : kMostValue);
    const char* name = reverse() ? "dfinal" : "initial";
    for (int i = 0; i < pieces(); ++i)
      state_.push_back(o_.p[name]
                           ? as_sums(scaled_by(load(team_, state_window(name, i), mma_.c()), gain_))
                           : mma_.zeros());
    if (!gain_) return;
    loss_ = b_.real(1) / gain_;
    const auto is_outside = [&](Status word, double least, double most) {
      const Value size = bitcast(ir::element_at(o_.status(word)), DType::F32);
      return ((size > 0.0) & (size < least)) | (size > most);
    };
    // An empty sequence has measured nothing, and its state is not rounded.
    o_.flag_if(equal(team_.thread(), 0) &
               (is_outside(kMostBeta, 0x1p-8, 16) | is_outside(kLongestKey, 0x1p-4, 32) |
                is_outside(kLongestQuery, 0x1p-4, 64)));
    if (!o_.p[name]) return;
    // Beside a far larger state, the tokens would be subnormal.
    const Value tokens = bitcast(
        ir::element_at(o_.status(reverse() ? kMostTokenGradient : kMostTokenValue)), DType::F32);
    o_.flag_if(equal(team_.thread(), 0) & (tokens > 0.0) & (tokens * gain_ < 0x1p-10));
  }

  // Whatever overflowed on the way has reached the state.
  void finish() const {
    if (staged_) b_.when(leads_, [&] { b_.op(Opcode::TmaStoreWait, {}, {0}); });
    const char* name = reverse() ? "dinitial" : "final";
    for (int i = 0; i < pieces(); ++i) {
      o_.flag_if(any_slot(state_[i], ir::is_not_finite));
      if (o_.p[name]) store(team_, state_window(name, i), scaled_by(state_[i], loss_));
    }
  }

  Tile factors(ChunkRow row) const {
    return factors_along(team_, tiles_[kFactorRows], row, mma_.c(), 1);
  }

  // Asynchronous products hide what is computed before they are waited for.
  Tile ahead(const Tile& tile) const { return staged_ ? settled(tile) : tile; }

  // What the tokens give: v, or the output's gradient.
  Tile given() const {
    const Tile wide = widened_to_f32(load(team_, tiles_[kGiven], mma_.c()));
    return scaled_by(wide, gain_ && reverse() ? gain_ * o_.p["scale"] : gain_);
  }

  void decay() {
    const Layout one({{team_.threads(), 0, 0}}, {});
    const Value factor = load(team_, tiles_[kFactorRows], one, {kRowDecay, 0}).slots(0, 1);
    for (Tile& piece : state_) piece = ahead(scaled_by(piece, factor));
  }

  // Starts the state's products with k, and for the output with q, and then decays the state.
  void start_recall(Tile& with_keys, Tile& with_queries) {
    const int depth = in_turn_ ? size_ : spec_.keys;
    const Product deep(team_, spec_.dtype, mma_.c().shape(), depth);
    for (int key = 0; key < spec_.keys; key += depth) {
      std::vector<Tile> lefts;
      for (int i = key / size_; i < (key + depth) / size_; ++i)
        lefts.push_back(mma_.left(state_[i]));
      const Tile left = joined(lefts, deep.a_in_registers().shape());
      // Later, ptxas would have this wait for the products.
      if (!in_turn_ && sweep_ != Sweep::States) decay();
      const auto multiply = [&](Tile& sums, SweepStream stream) {
        const SharedTile right = part_from(tiles_[stream], {0, key});
        sums = key == 0 ? deep(left, right) : deep(left, right, sums);
      };
      multiply(with_keys, kKeyRows);
      if (sweep_ == Sweep::Outputs)
        multiply(with_queries, kQueryRows);
      else if (staged_)
        store(team_, state_staging_, left, {0, key});
      else
        store(team_, kept_state(key / size_), left);
      if (!in_turn_) continue;
      with_keys = mma_.result(with_keys);
      if (sweep_ == Sweep::Outputs) with_queries = mma_.result(with_queries);
      team_.fence_schedule();
    }
    if (in_turn_ || sweep_ == Sweep::States) decay();
  }

  Window kept_state(int piece) const {
    return o_.of_chunk(reverse() ? "dstates" : "states", head_, chunk_, {o_.values, o_.all.keys},
                       {first_value_, b_.integer(int64_t{piece} * size_)}, mma_.c().shape());
  }

  // Each four waves stage their own rows, so they need not keep step with the others. After this,
  // TMA may read what they have staged, and has done with what they staged before.
  void sync_group() const {
    b_.op(Opcode::FenceAsync);
    b_.when(leads_, [&] { b_.op(Opcode::TmaStoreWait, {}, {0}); });
    b_.op(Opcode::SyncNamed, {group_ + kFirstGroupBarrier}, {kGroupThreads});
  }

  // Sends a group's 64 values of a tile, which are along `axis` of the tensor's map.
  void send(const SharedTile& from, const Window& to, int axis) const {
    std::array<Value, 4> at = to.map_origin;
    at[axis] = at[axis] + group_ * 64;
    const Value start =
        ir::advance(from.start(), group_ * from.layout.offset({spec_.waves > 4 ? 64 : 0, 0}));
    b_.when(leads_, [&] { b_.op(Opcode::TmaStore, {to.map, ir::pack(at), start}); });
  }

  void write_state() const {
    if (!staged_) return;
    sync_group();
    for (int i = 0; i < pieces(); ++i)
      send(part_from(state_staging_, {0, i * size_}), kept_state(i), 1);
  }

  void write_tokens(const char* name, const Tile& sums) const {
    const Tile tile = convert(sums, spec_.dtype);
    const Window to = of_values(name, chunk_);
    if (!staged_) return store(team_, to, tile);
    SharedTile staged = token_staging_;
    if (token_buffers(spec_) > 1)
      staged.base = ir::advance(staged.base, (chunk_ & 1) * staged.layout.size_bytes());
    store(team_, staged, tile);
    sync_group();
    if (!spec_.packed) return send(staged, to, 0);
    // A whole box would reach into the next sequence.
    const Layout own = Layout::spread({64, 64}, 0, 8, kGroupThreads);
    const Layout runs(own.threads() + Digits{{spec_.waves / 4, 0, 64}}, own.slots());
    b_.branch(
        o_.sequence.length - chunk_ * size_ < size_, {},
        [&] { store(team_, to, load(team_.anew(), staged, runs)); }, [&] { send(staged, to, 0); });
  }

  // `rows` is [keys, tokens].
  void start_update(const Tile& left, const SharedTile& rows) {
    for (int i = 0; i < pieces(); ++i) {
      state_[i] = mma_(left, part_from(rows, {i * size_, 0}), state_[i]);
      team_.fence_schedule();
    }
  }

  // The forward pass needs no errors. Its matrix is (I + beta N)^-1, which gives beta E at once.
  void take_for_outputs() {
    Tile x, y;
    start_recall(x, y);
    if (staged_ && token_buffers(spec_) == 1) sync_group();
    const Tile undone = ahead(factors(kRowUndone)), v = ahead(given() * factors(kRowBeta));
    x = mma_(mma_.left(multiply_add(mma_.result(x, 1), undone, v)), tiles_[kSolved]);
    y = ahead(mma_.result(y, 1) * factors(kRowQuerySince));
    const Tile until = ahead(factors(kRowKeyUntil));
    x = mma_.result(x);
    y = mma_(mma_.left(x), tiles_[kPairs], y);
    start_update(mma_.left(x * until), transposed(tiles_[kKeyRows]));
    write_tokens("out", scaled_by(mma_.result(y, pieces()), loss_ ? loss_ * o_.p["scale"] : loss_));
  }

  void take_for_gradients() {
    Tile x, y;
    start_recall(x, y);
    const auto left_given = [&] {
      return gain_ ? mma_.left(given()) : load(team_, tiles_[kGiven], mma_.a_in_registers());
    };
    // Two groups of waves hide each other's waits, and have fewer registers.
    const bool side_by_side = !in_turn_ && spec_.waves == 4;
    if (reverse() && side_by_side) y = mma_(left_given(), tiles_[kPairs]);
    write_state();

    const Tile recalled = ahead(factors(reverse() ? kRowKeyUntil : kRowKeySince));
    if (!reverse()) {
      const Tile v = ahead(given());
      x = multiply_add(mma_.result(x), recalled, v);
    } else if (side_by_side) {
      x = mma_.result(x);
      x = multiply_add(x, recalled, mma_.result(y));
    } else {
      x = ahead(mma_.result(x) * recalled);
      x = mma_.result(mma_(left_given(), tiles_[kPairs], x));
    }
    x = ahead(x);
    x = mma_(mma_.left(x * factors(kRowBeta)), tiles_[kSolved], x);
    if (reverse()) start_update(mma_.left(given() * factors(kRowQuerySince)), tiles_[kQueryRows]);
    const Tile lasting = ahead(factors(reverse() ? kRowUndone : kRowLasting));
    x = mma_.result(x, reverse() ? pieces() : 0);
    start_update(mma_.left(x * lasting), transposed(tiles_[kKeyRows]));
    write_tokens(reverse() ? "dchanges" : "errors", x);
  }

  SharedTile staging(Shape shape, int inner, int buffers) const {
    if (!staged_ || buffers == 0) return {};
    const SharedLayout layout = SharedLayout::for_tma(shape, inner, spec_.dtype);
    return {b_.allocate_lds(int64_t{buffers} * layout.size_bytes(), 1024), 0, layout};
  }

  Builder& b_;
  const Team& team_;
  const Operands& o_;
  Sweep sweep_;
  Value head_, first_value_;
  const TrainingSpec& spec_ = o_.spec;
  int size_ = spec_.chunk;
  Product mma_{team_, spec_.dtype, sweep_block(spec_), size_};
  // A lane has too few neighbouring elements to store them from its registers.
  bool staged_ = mma_.atom().asynchronous;
  // There are no registers for more than one piece of the state as an operand.
  bool in_turn_ = !staged_ || spec_.keys > 128;
  SharedTile token_staging_ = staging(mma_.c().shape(), 0, token_buffers(spec_));
  SharedTile state_staging_ = staging({mma_.c().shape()[0], spec_.keys}, 1, spec_.backward ? 1 : 0);
  std::unique_ptr<Pipeline> pipe_ =
      Pipeline::make(team_, sweep_pipeline(spec_, team_.target(), sweep_));
  Value group_ = team_.group(kGroupThreads), leads_ = equal(team_.thread() % kGroupThreads, 0);
  Value chunk_;
  Value gain_, loss_;  // for f16, a power of two and its inverse
  std::vector<Tile> state_;
  std::vector<SharedTile> tiles_;
};

ir::KernelDef build_sweep(const Settings& settings, const Target& target) {
  const TrainingSpec spec = checked_spec(settings, target, true);
  const Shaped shape = sweep_shape(spec, target);
  const int width = sweep_block(spec)[0];
  Builder b(format("delta_sweep_{}_{}x{}{}", name(spec.dtype), spec.keys, width,
                   spec.backward ? "_both_ways" : ""),
            &target);
  b.definition().block_size = shape.threads;
  if (target.has(Feature::RegisterTransfer))
    b.definition().min_waves = shape.threads / kGroupThreads;
  Operands o(b, spec, shape.signature);
  const Team team(b, spec.waves * target.wave_size);
  const Point job = divide(linear_workgroup(b), ir::ceil_div(o.values, width));
  const int ways = spec.backward ? 2 : 1;
  const Point owner = divide(job[0] / ways, o.all.heads);
  b.when(owner[0] < o.all.count, [&] {
    o.go_to(owner[0], owner[1] / o.all.group);
    const auto sweep = [&](Sweep which) {
      const int mark = b.lds_mark();
      SweepKernel(team, o, which, owner[1], job[1] * width).build();
      b.release_lds(mark);
    };
    if (!spec.backward) return sweep(Sweep::Outputs);
    b.branch(
        equal(job[0] % ways, 0), {}, [&] { sweep(Sweep::Gradients); },
        [&] { sweep(Sweep::States); });
  });
  return std::move(b).finish();
}

}  // namespace

Shaped sweep_shape(const TrainingSpec& spec, const Target& target) {
  const std::initializer_list<const char*> maps = {"q",        "k",       "v",       "dout",
                                                   "matrices", "factors", "out",     "states",
                                                   "dstates",  "errors",  "dchanges"};
  const bool by_tma = target.has(Feature::Tma);
  return {training_signature(spec,
                             {"q", "k", "v", "dout", "matrices", "factors", "out", "states",
                              "dstates", "errors", "dchanges"},
                             by_tma ? maps : decltype(maps)()),
          spec.waves * target.wave_size + (by_tma ? kGroupThreads : 0)};
}

const Family& sweep_family() {
  static const Family family{"delta_sweep", build_sweep};
  return family;
}

}  // namespace rocke::delta
