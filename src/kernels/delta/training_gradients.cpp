// The gradients of a chunk, from S, Z, E and W of training.h. A workgroup takes one chunk of one
// head of k and a block of its keys. It goes through the heads of v that share it, in order.
//
//   M1 = D dO (beta E)'                dQ = e dO S' + M1 K
//   M2 = -D beta W (beta E)'           dK = l beta E Z' - e beta W S' + M1' Q + (M2 + M2') K
//   dV = beta W                        dbeta = the sums of the rows of W E
//
// M1 is taken up to the diagonal, and M2 below it. The gradient of g[t] is the sum of all that
// passes token t: from S or an earlier token, to Z or a token from t on. Nothing that stays within
// one token enters it, so it keeps its digits under any decay.
//
//         keys                  tokens
//   +------+------+           +--------+
//   | half | half |           |   M1   |  half 0        Each wave has 16 rows of its half.
//   |  0   |  1   |           +--------+
//   +------+------+           |   M2   |  half 1
//   dQ, dK and their terms    +--------+
//
//   1. for each block of values: the three terms with S and Z, the products for M1 and M2, and dV
//   2. M1 and M2 go to LDS, as do the sums for dg and dbeta
//   3. the products of M1 and M2, and dg
//   4. after the last head, the gradient of normalising
#include <algorithm>
#include <utility>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/delta/rule.h"
#include "kernels/delta/training.h"
#include "support/format.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::delta {
namespace {

using namespace tile;

int gradient_threads(const TrainingSpec& spec, const Target& target) {
  return spec.chunk / 8 * target.wave_size;
}

// TMA moves rows in eights.
int copied_rows(const Target& target) { return target.has(Feature::Tma) ? 16 : kChunkRows; }

// A table in LDS of partial sums for each token.
class TokenSums {
 public:
  static constexpr int kRows = 16;
  struct Rows {
    int first, count;
  };

  TokenSums(const Team& team, const SharedTile& table) : team_(team), table_(table) {}

  // `partial` has what each thread summed of a layout along `axis`. Lanes add theirs up, and each
  // wave that is left gets a row.
  Rows post(Tile partial, const Layout& source, int axis) {
    Digits threads;
    int rows = 1, weight = 1;
    for (const Digit& digit : source.threads()) {
      const bool summed = digit.axis == axis && digit.step > 0;
      for (int unit = 1; unit < digit.size; unit *= 2, weight *= 2) {
        if (!summed) {
          threads.push_back({2, digit.axis, digit.step * unit});
        } else if (weight < team_.target().wave_size) {
          partial = map(partial, [&](Value x) { return x + exchange(x, weight); });
          threads.push_back({2, 0, 0});
        } else {
          threads.push_back({2, axis, std::exchange(rows, 2 * rows)});
        }
      }
    }
    const Tile all(Layout(threads, partial.layout().slots()), partial.chunks());
    store(team_, table_, axis == 0 ? all : all.transposed(), {used_, 0});
    return {std::exchange(used_, used_ + rows), rows};
  }

  // After a barrier. With `shifted`, each token has the sum of the one before it.
  Tile total(Rows rows, const Layout& layout, bool shifted = false) const {
    Tile sum;
    for (int row = rows.first; row < rows.first + rows.count; ++row) {
      const Tile each = map(indices(team_, layout, 1), [&](Value token) {
        const Value at =
            table_.address({team_.builder().integer(row), shifted ? max(token - 1, 0) : token});
        const Value x = team_.builder().op(Opcode::Load, {at}, {0, 4}, DType::F32);
        return shifted ? select(token > 0, x, 0.0) : x;
      });
      sum = row == rows.first ? each : sum + each;
    }
    return sum;
  }

 private:
  const Team& team_;
  SharedTile table_;
  int used_ = 0;
};

class GradientsKernel {
  enum Streams : uint8_t { kDout, kDchanges, kErrors, kStates, kDstates, kFactorTable };

  // What the blocks of values add up to, for one head.
  struct Terms {
    Tile pairs;                 // dO E' or W E'
    Tile from_state, to_state;  // what passes from S to each token, and from it to Z
    Tile dbeta;
    Value through;  // the sum of S Z
  };

 public:
  GradientsKernel(Builder& b, const TrainingSpec& spec, const Shaped& shape)
      : b_(b),
        spec_(spec),
        o_(b, spec, shape.signature),
        team_(b, gradient_threads(spec, *b.target())) {}

  // Where other waves copy, a workgroup takes many jobs, and one's tiles load during the last.
  void build() {
    prepare();
    const Value jobs = o_.all.places * o_.key_heads * (spec_.keys / width_);
    pipe_->run([&] {
      const auto take = [&](Value job) { take_job(job); };
      if (pipe_->plan().specialized())
        return b_.loop(b_.op(Opcode::BlockIdX), jobs, b_.op(Opcode::GridDimX), pipe_->carried(),
                       take);
      const Value job = linear_workgroup(b_);
      b_.when(job < jobs, [&] { take(job); });
    });
  }

 private:
  bool whole() const { return width_ == spec_.keys; }
  int value_blocks() const { return spec_.values / depth_; }

  SharedTile allocate(const SharedLayout& layout, int alignment) const {
    return {b_.allocate_lds(layout.size_bytes(), alignment), 0, layout};
  }

  Window of_keys(const char* name) const {
    return o_.of_tokens(name, o_.key_head, o_.all.keys, {first_, block_ * width_}, {size_, width_});
  }

  Window of_values(const char* name, Value head, Value block) const {
    return o_.of_tokens(name, head, o_.values, {first_, block * depth_}, {size_, depth_});
  }

  void prepare() {
    for (SharedTile& each : matrices_)
      each = allocate(square_.shared({size_, size_}, spec_.dtype), 1024);
    factors_ = allocate(SharedLayout::plain({kChunkRows, size_}, 1, DType::F32), 16);
    table_ = allocate(SharedLayout::plain({TokenSums::kRows, size_}, 1, DType::F32), 16);
    Stream keys{{size_, width_}, spec_.dtype, {1, 8}, square_.a(), Supply::Once};
    const bool by_tma = team_.target().has(Feature::Tma);
    keys.buffers = by_tma ? 2 : 0;
    const Stream factors{
        {copied_rows(team_.target()), size_}, DType::F32, {1, 4}, in_fours_, Supply::EachStep, 1};
    const Stream values{{size_, depth_}, spec_.dtype, {1, 8}, square_.a(), Supply::EachStep, 1};
    const Stream states{{width_, depth_}, spec_.dtype, {0, 8}, wide_.b(), Supply::EachStep, 1};
    pipe_ = Pipeline::make(
        team_, training_pipeline(team_.target(), {team_.threads(), true},
                                 {keys, keys, values, values, values, states, states, factors},
                                 b_.lds_mark() + 1024));
  }

  void take_job(Value job) {
    const int blocks = spec_.keys / width_;
    const Point at = divide(job / blocks, o_.key_heads);
    block_ = job % blocks;
    o_.go_to(o_.all.index_holding(at[0]), at[1]);
    chunk_ = at[0] - o_.sequence.first_place;
    first_ = chunk_ * size_;
    std::vector<Loader> loaders;
    for (const std::string name :
         {"q", "k", "dout", "dchanges", "errors", "states", "dstates", "factors"})
      loaders.emplace_back([this, name](Value step, const Team&, const Layout&) {
        if (name.size() == 1) return of_keys(name.c_str());
        const Value head =
            o_.key_head * o_.all.group + min(step / value_blocks(), o_.all.group - 1);
        if (name == "factors")
          return o_.of_chunk("factors", head, chunk_, {b_.integer(kChunkRows), b_.integer(size_)},
                             {o_.zero, o_.zero}, {copied_rows(team_.target()), size_});
        const Value block = step % value_blocks();
        if (!name.ends_with("states")) return of_values(name.c_str(), head, block);
        return turned(o_.of_chunk(name.c_str(), head, chunk_, {o_.values, o_.all.keys},
                                  {block * depth_, block_ * width_}, {depth_, width_}));
      });
    b_.branch(b_.op(Opcode::CmpUlt, {first_, o_.sequence.length}), pipe_->carried(),
              [&] { pipe_->feed(o_.all.group * value_blocks(), loaders, [&] { take_group(); }); });
  }

  std::vector<SharedTile> acquire(size_t ring) const {
    std::vector<SharedTile> tiles;
    for (const Operand& each : pipe_->acquire(ring)) tiles.push_back(std::get<SharedTile>(each));
    return tiles;
  }

  void take_group() {
    if (spec_.narrow()) {
      const Value gain = o_.gain(kMostGradient);
      dout_gain_ = gain * o_.p["scale"];
      dv_loss_ = b_.real(1) / gain;
      loss_ = dv_loss_ / o_.gain(kMostValue);
    }
    half_ = team_.group(team_.threads() / 2);
    keys_ = acquire(0);
    clear_other_tokens(team_, spec_, o_.sequence.length - first_, keys_);
    dq_ = dk_ = wide_.zeros();
    Value poison = b_.real(0);
    const Value first = o_.key_head * o_.all.group;
    b_.loop(first, first + o_.all.group, b_.integer(1),
            dq_.carried() + dk_.carried() + pipe_->carried() + Carried{&poison},
            [&](Value head) { poison = fma(take_head(head), 0.0, poison); });
    o_.flag_if(ir::is_not_finite(poison));
    write_keys();
    // TMA is to overwrite what these threads wrote.
    if (pipe_->plan().specialized()) b_.op(Opcode::FenceAsync);
    pipe_->release(0);
  }

  // The first half reads `first`, and the second `second`.
  SharedTile by_half(SharedTile first, const SharedTile& second) const {
    first.base = ir::advance(first.base, half_ * (second.offset - first.offset));
    return first;
  }

  Terms take_values(Value head) {
    const int run = std::min(8, size_ * depth_ / team_.threads());
    const Layout rows = Layout::spread({size_, depth_}, 1, run, team_.threads());
    const Layout& c = wide_.c();
    const Tile zeros = zeros_in(team_, c.collapsed(1));
    Terms sums{square_.zeros(), zeros, zeros, zeros_in(team_, rows.collapsed(1)), b_.real(0)};
    const Carried carried = dq_.carried() + dk_.carried() + sums.pairs.carried() +
                            sums.from_state.carried() + sums.to_state.carried() +
                            sums.dbeta.carried() + Carried{&sums.through};
    b_.loop(o_.zero, b_.integer(value_blocks()), b_.integer(1), carried + pipe_->carried(),
            [&](Value block) {
              const Team team = team_.anew();
              pipe_->begin_turn();
              const std::vector<SharedTile> t = acquire(1);
              clear_other_tokens(team, spec_, o_.sequence.length - first_,
                                 {t[kDout], t[kDchanges], t[kErrors]});
              const auto factor = [&](ChunkRow row, const Layout& layout, Value gain = {}) {
                return scaled_by(factors_along(team, t[kFactorTable], row, layout, 0), gain);
              };
              // A term's products with q or k are what passes between its token and a state.
              const auto join = [&](Tile& gradient, Tile& passing, const Tile& term, int given,
                                    const Tile& by) {
                Tile dots = zeros;
                add_products(dots, term, widened_to_f32(load(team, keys_[given], c)));
                gradient = settled(multiply_add(term, by, gradient));
                passing = settled(multiply_add(dots, by, passing));
              };
              const Tile read = wide_.add(t[kDout], t[kStates], depth_);
              const Tile undone = wide_.add(t[kDchanges], t[kStates], depth_);
              sums.pairs =
                  square_.add(by_half(t[kDout], t[kDchanges]), t[kErrors], depth_, sums.pairs);

              const Tile dchanges = widened_to_f32(load(team, t[kDchanges], rows));
              add_products(sums.dbeta, dchanges, widened_to_f32(load(team, t[kErrors], rows)));
              sums.dbeta = settled(sums.dbeta);
              Window dv = of_values("dv", head, block);
              if (!whole()) dv = only_if(dv, equal(block_, 0));
              store(team, dv, convert(dchanges * factor(kRowBeta, rows, dv_loss_), spec_.dtype));

              join(dq_, sums.from_state, wide_.result(read, 2), 0,
                   factor(kRowQuerySince, c, dout_gain_));
              const Tile written = wide_.add(t[kErrors], t[kDstates], depth_);
              join(dk_, sums.from_state, wide_.result(undone, 2), 1, factor(kRowUndone, c));
              const Layout all =
                  Layout::spread({width_, depth_}, t[kStates].layout.inner,
                                 std::min(8, width_ * depth_ / team.threads()), team.threads());
              const Tile s = widened_to_f32(load(team, t[kStates], all));
              const Tile z = widened_to_f32(load(team, t[kDstates], all));
              std::array<Value, 4> chains = {sums.through, b_.real(0), b_.real(0), b_.real(0)};
              for (int slot = 0; slot < all.slot_count(); ++slot)
                chains[slot % 4] = fma(s.slots(slot, 1), z.slots(slot, 1), chains[slot % 4]);
              sums.through = ir::pinned(chains[0] + chains[1] + (chains[2] + chains[3]));

              const Tile of_writes = settled(factor(kRowLasting, c));
              store(team, factors_, load(team, t[kFactorTable], in_fours_));
              const Tile last = wide_.result(written);
              sums.pairs = square_.result(sums.pairs);
              pipe_->end_turn();
              pipe_->release(1);
              join(dk_, sums.to_state, last, 1, of_writes);
            });
    sums.dbeta = reduce_threads(team_, sums.dbeta, rows, 1, std::plus());
    return sums;
  }

  static Window only_if(Window window, Value condition) {
    window.locate = [locate = window.locate, condition](const Point& thread, Coord slot) {
      return only_where(locate(thread, slot), condition);
    };
    return window;
  }

  // Gives a sum of some dg, which anything that overflowed has reached.
  Value take_head(Value head) {
    const Terms terms = take_values(head);
    const Team team = team_.anew();

    team.sync();
    const auto write_gate = [&](const char* name, Value dim, Value column, const Tile& sums,
                                Value where) {
      const Window to = o_.of_tokens(name, head, dim, {first_, column}, {size_, 1});
      store(team, only_if(to, where), convert(scaled_by(sums, loss_), to.dtype));
    };
    write_gate("dbeta", o_.zero + 1, o_.zero, terms.dbeta, equal(block_, 0));

    TokenSums sums(team, table_);
    const auto to_state = sums.post(terms.to_state, wide_.c(), 1);
    const auto entering = sums.post(terms.from_state, wide_.c(), 1);
    const Layout& pairs = square_.c();
    const Layout stacked(
        split_digits(pairs.threads(), team.threads() / 2).first + Digits{{2, 0, size_}},
        pairs.slots());
    const Tile products = square_.add(by_half(keys_[0], keys_[1]), keys_[1], width_);
    SharedTile own_factors = factors_;
    own_factors.base = ir::advance(factors_.base, half_ * factors_.layout.pitch());
    const Value sign = select(equal(half_, 0), dout_gain_ ? dout_gain_ : b_.real(1), -1.0);
    const Tile of_rows = scaled_by(factors_along(team, own_factors, kRowQuery, pairs, 0), sign);
    const Tile matrix = lower_part(team,
                                   decays_between(team, factors_, kRowSum, pairs) * terms.pairs *
                                       of_rows * factors_along(team, factors_, kRowKey, pairs, 1),
                                   half_);
    SharedTile own_matrix = matrices_[0];
    own_matrix.base = select(equal(half_, 0), matrices_[0].base, matrices_[1].base);
    store(team, own_matrix, convert(matrix, spec_.dtype));
    const Tile between = lower_part(team, matrix * square_.result(products), o_.zero + 1);
    const Layout side_by_side(
        split_digits(pairs.threads(), team.threads() / 2).first + Digits{{2, 1, size_}},
        pairs.slots());
    const auto arriving = sums.post(reduce_slots(between, 1, std::plus()), side_by_side, 1);
    const auto leaving = sums.post(reduce_slots(between, 0, std::plus()), stacked, 0);
    const int lanes = team.target().wave_size, waves = team.threads() / lanes;
    const Layout by_wave({{lanes, 0, 0}, {waves, 1, 1}}, {});
    const Value decay = load(team, factors_, by_wave, {kRowDecay, 0}).slots(0, 1);
    store(team, table_, Tile(by_wave, {reduce_lanes(terms.through, lanes, std::plus()) * decay}),
          {TokenSums::kRows - 1, 0});
    square_.publish();

    dq_ = wide_.add(matrices_[0], transposed(keys_[1]), size_, dq_);
    dk_ = wide_.add(transposed(matrices_[0]), transposed(keys_[0]), size_, dk_);
    for (const SharedTile& each : {matrices_[1], transposed(matrices_[1])})
      dk_ = wide_.add(each, transposed(keys_[1]), size_, dk_);

    const Layout tokens = wave_of_tokens(team, size_);
    const Tile net =
        sums.total(arriving, tokens) - sums.total(leaving, tokens) + sums.total(entering, tokens);
    const Layout of_waves({{team.threads(), 0, 0}}, {{waves, 1, 1}});
    const Tile through =
        reduce_slots(load(team, table_, of_waves, {TokenSums::kRows - 1, 0}), 1, std::plus());
    const Tile dg = running_sums(team, net, true) +
                    running_sums(team, sums.total(to_state, tokens, true), false) + through;
    dq_ = wide_.result(dq_);
    dk_ = wide_.result(dk_);
    write_gate(whole() ? "dg" : "dg_parts", b_.integer(spec_.keys / width_), block_,
               dg.transposed(), team.thread() < size_ / tokens.slot_count());
    return reduce_slots(dg, 1, std::plus()).slots(0, 1);
  }

  void write_keys() const {
    const Layout& c = wide_.c();
    const std::array gradients = {dq_, dk_};
    std::array<Tile, 2> given, along;
    TokenSums sums(team_, table_);
    std::array<TokenSums::Rows, 2> posted{};
    team_.sync();
    for (const int i : {0, 1}) {
      given[i] = widened_to_f32(load(team_, keys_[i], c));
      along[i] = zeros_in(team_, c.collapsed(1));
      add_products(along[i], gradients[i], given[i]);
      o_.flag_if(any_slot(along[i], ir::is_not_finite));
      if (whole() && spec_.normalize) posted[i] = sums.post(along[i], c, 1);
    }
    team_.sync();
    for (const int i : {0, 1}) {
      const Tile inverse = factors_along(team_, factors_, kRowQueryInverse + i, c, 0);
      Tile result = gradients[i];
      if (whole() && spec_.normalize) {
        Tile sum = sums.total(posted[i], c.collapsed(1).transposed()).transposed();
        if (!spec_.narrow()) sum = sum * inverse * inverse;
        result = multiply_add(given[i], scaled_by(sum, b_.real(-1)), result);
      }
      if (spec_.narrow()) result = result * scaled_by(inverse, loss_);
      if (whole())
        store(team_, keys_[i], convert(result, spec_.dtype));
      else
        store(team_, of_keys(i == 0 ? "dq_parts" : "dk_parts"), result);
    }
    team_.sync();
    for (int i = 0; whole() && i < 2; ++i) copy_out(team_, keys_[i], of_keys(i == 0 ? "dq" : "dk"));
  }

  Builder& b_;
  const TrainingSpec& spec_;
  Operands o_;
  Team team_;
  int size_ = spec_.chunk, width_ = key_block(spec_, team_.target());
  int depth_ = team_.target().has(Feature::Wgmma) ? 64 : 32;  // of a block of values
  Product wide_{team_, spec_.dtype, {size_, width_}, depth_, 2};
  Product square_{team_, spec_.dtype, {size_, size_}, depth_};
  Layout in_fours_{{{size_, 1, 1}, {4, 0, 1}, {team_.threads() / size_ / 4, 0, 0}},
                   {{kChunkRows / 4, 0, 4}}};
  std::unique_ptr<Pipeline> pipe_;
  std::array<SharedTile, 2> matrices_;
  SharedTile factors_, table_;
  std::vector<SharedTile> keys_;  // q and k
  Value chunk_, first_, block_, half_;
  Value dout_gain_, dv_loss_,
      loss_;  // for f16: what dO, dV and the other gradients are multiplied by
  Tile dq_, dk_;
};

ir::KernelDef build_gradients(const Settings& settings, const Target& target) {
  TrainingSpec spec = checked_spec(settings, target, true);
  spec.backward = true;
  const Shaped shape = gradients_shape(spec, target);
  Builder b(
      format("delta_gradients_{}_{}x{}", name(spec.dtype), spec.chunk, key_block(spec, target)),
      &target);
  b.definition().block_size = shape.threads;
  if (target.has(Feature::RegisterTransfer)) b.definition().min_waves = 3;
  GradientsKernel(b, spec, shape).build();
  return std::move(b).finish();
}

}  // namespace

int key_block(const TrainingSpec& spec, const Target& target) {
  return target.has(Feature::Wgmma) && spec.keys % 128 == 0 ? 128 : 64;
}

Shaped gradients_shape(const TrainingSpec& spec, const Target& target) {
  const std::initializer_list<const char*> maps = {"q",      "k",      "dout",    "dchanges",
                                                   "errors", "states", "dstates", "factors"};
  const bool by_tma = target.has(Feature::Tma);
  return {
      training_signature(spec,
                         {"q", "k", "dout", "dchanges", "errors", "states", "dstates", "factors",
                          "dq", "dk", "dv", "dg", "dbeta", "dq_parts", "dk_parts", "dg_parts"},
                         by_tma ? maps : decltype(maps)(), copied_rows(target)),
      gradient_threads(spec, target) + (by_tma ? 128 : 0)};
}

const Family& gradients_family() {
  static const Family family{"delta_gradients", build_gradients};
  return family;
}

}  // namespace rocke::delta
