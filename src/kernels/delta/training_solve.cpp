// What a chunk needs that no state affects: H, P and the factors of training.h. A workgroup takes
// one chunk of one head of k, and then each head of v that goes with it. A wave has 16 rows.
//
// X = (I + L)^-1 is found on the matrix units, for L = beta N, in blocks that double:
//
//   +----+----+                +-------------+----+       With X on the diagonal blocks so far,
//   | X1 |    |                |     X1      |    |       Y = -X L, of which the lower left
//   +----+----+       ->       +-------------+----+       blocks are kept. Then X += Y X.
//   |    | X2 |                | -X2 L21 X1  | X2 |
//   +----+----+                +-------------+----+
//
// Its entries are about 1 at most, so these operands are f16 whatever the inputs are.
//
//   1. K K', Q K' and the lengths of q and k
//   2. for each head: the factors, by the first wave; P; X; and for the backward pass, -H = -N X
#include <algorithm>
#include <numbers>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/delta/rule.h"
#include "kernels/delta/training.h"
#include "support/format.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::delta {
namespace {

using namespace tile;

class SolveKernel {
  // Two to this power is flushed to zero. Differences of sums of less would lose their digits.
  static constexpr double kLeastPower = -130;
  // Of the sum of squares of a row of X, by which it magnifies the square of a rounding error.
  static constexpr double kLargestGrowth = 10;
  // With more of these, N or the state's products with q and k could leave their range.
  static constexpr double kLargestBeta = 16, kLargestSquares = 0x1p24;

  static constexpr int kWaveRows = 16;

 public:
  SolveKernel(Builder& b, const TrainingSpec& spec, const Shaped& shape)
      : b_(b), spec_(spec), o_(b, spec, shape.signature), team_(b, shape.threads) {}

  void build() {
    const Point at = divide(linear_workgroup(b_), o_.key_heads);
    b_.when(at[0] < o_.all.places, [&] {
      o_.go_to(o_.all.index_holding(at[0]), at[1]);
      chunk_ = at[0] - o_.sequence.first_place;
      first_ = chunk_ * size_;
      b_.when(b_.op(Opcode::CmpUlt, {first_, o_.sequence.length}), [&] { solve_group(); });
    });
  }

 private:
  Tile read(const char* name, Value head, Value dim, Value column) const {
    return load(team_, o_.of_tokens(name, head, dim, {first_, column}, runs_.shape()), runs_);
  }

  Tile read_gate(const char* name, Value head) const {
    return map(indices(team_, by_token_, 1),
               [&](Value token) { return o_.gate(name, first_ + token, head); });
  }

  void solve_group() {
    const Value first = o_.key_head * o_.all.group, end = first + o_.all.group;
    Tile g = read_gate("g", first), beta = read_gate("beta", first);
    multiply();
    // Q K' waits in LDS, where each thread has its own runs, so that more workgroups fit.
    const SharedLayout parked = SharedLayout::plain(own_runs_.shape(), 1, DType::F32);
    parked_ = {b_.allocate_lds(parked.size_bytes()), 0, parked};
    store(team_, parked_, Tile(own_runs_, products_[0].chunks()));
    const Value lds = b_.allocate_lds(int64_t{4} * square_.size_bytes(), 1024);
    const SharedLayout two_rows = SharedLayout::plain({2, size_}, 1, DType::F32);
    const SharedTile gates{b_.allocate_lds(two_rows.size_bytes()), 0, two_rows};
    b_.loop(first, end, b_.integer(1), g.carried() + beta.carried(), [&](Value head) {
      b_.when(equal(wave_, 0), [&] { write_factors(head, g, beta, gates); });
      g = read_gate("g", min(head + 1, end - 1));
      beta = read_gate("beta", min(head + 1, end - 1));
      team_.sync();
      solve(head, gates, lds);
      if (spec_.narrow()) measure_head(head);
    });
  }

  void multiply() {
    const int mark = b_.lds_mark(), depth = runs_.shape()[1];
    const SharedLayout layout = given_.shared(runs_.shape(), spec_.dtype);
    const Value lds = b_.allocate_lds(int64_t{2} * layout.size_bytes(), 1024);
    const std::array<SharedTile, 2> shared = {
        {{lds, 0, layout}, {lds, layout.size_bytes(), layout}}};
    const std::array names = {"q", "k"};
    std::array<Tile, 2> squares;
    Carried carried;
    for (const int i : {0, 1}) {
      products_[i] = given_.zeros();
      squares[i] = zeros_in(team_, runs_.collapsed(1));
      carried = carried + products_[i].carried() + squares[i].carried();
    }
    b_.loop(o_.zero, b_.integer(spec_.keys), b_.integer(depth), carried, [&](Value column) {
      std::array<Tile, 2> tiles;
      for (const int i : {0, 1}) tiles[i] = read(names[i], o_.key_head, o_.all.keys, column);
      for (const int i : {0, 1}) store(team_, shared[i], tiles[i]);
      given_.publish();
      for (const int i : {0, 1})
        products_[i] = given_.add(shared[i], shared[1], depth, products_[i]);
      for (const int i : {0, 1})
        add_products(squares[i], widened_to_f32(tiles[i]), widened_to_f32(tiles[i]));
      for (Tile& each : products_) each = given_.result(each);
      team_.sync();
    });
    b_.release_lds(mark);

    const SharedLayout two_rows = SharedLayout::plain({2, size_}, 1, DType::F32);
    const SharedTile inverses{b_.allocate_lds(two_rows.size_bytes()), 0, two_rows};
    for (const int i : {0, 1}) {
      const Tile sums = reduce_threads(team_, squares[i], runs_, 1, std::plus());
      o_.flag_if(any_slot(
          sums, [&](Value x) { return (x <= (spec_.narrow() ? 0x1p60 : kLargestSquares)) ^ 1; }));
      const Tile inverse = map(sums, [&](Value x) {
        return spec_.normalize ? b_.op(Opcode::Rsqrt, {x + 1e-6}) : b_.real(1);
      });
      store(team_, inverses, inverse.transposed(), {i, 0});
      if (!spec_.narrow()) continue;
      measure(i == 0 ? kLongestQuery : kLongestKey,
              map(sums, [&](Value x) { return b_.op(Opcode::Sqrt, {x}); }) * inverse);
      if (spec_.normalize) write_unit(names[i], i == 0 ? "q_unit" : "k_unit", inverse);
    }
    team_.sync();
    const Layout& c = given_.c();
    for (const int i : {0, 1}) {
      inverses_[i] = load(team_, inverses, by_token_, {i, 0});
      const Tile of_rows =
          scaled_by(factors_along(team_, inverses, i, c, 0), i == 0 ? scale_ : Value());
      products_[i] = products_[i] * of_rows * factors_along(team_, inverses, 1, c, 1);
    }
  }

  void write_unit(const char* from, const char* to, const Tile& inverse) const {
    b_.loop(o_.zero, o_.all.keys, b_.integer(runs_.shape()[1]), {}, [&](Value column) {
      const Tile unit = widened_to_f32(read(from, o_.key_head, o_.all.keys, column)) * inverse;
      store(team_, o_.of_tokens(to, o_.key_head, o_.all.keys, {first_, column}, runs_.shape()),
            convert(unit, spec_.dtype));
    });
  }

  static Value largest_of(const Tile& tile) {
    const Tile sizes = map(widened_to_f32(tile), ir::magnitude);
    return reduce_slots(reduce_slots(sizes, 1, maximum), 0, maximum).slots(0, 1);
  }

  void measure(Status word, Value own) const {
    const int lanes = team_.target().wave_size;
    const Value most = reduce_lanes(own, lanes, maximum);
    b_.when(equal(team_.thread() % lanes, 0), [&] { o_.raise(word, bitcast(most, DType::I32)); });
  }
  void measure(Status word, const Tile& tile) const { measure(word, largest_of(tile)); }

  // A state may be far larger than the tokens, which must keep their digits once it has decayed.
  void measure_head(Value head) const {
    for (const bool backward : {false, true}) {
      if (backward && !spec_.backward) continue;
      Value most = b_.real(0);
      b_.loop(o_.zero, o_.values, b_.integer(runs_.shape()[1]), {&most}, [&](Value column) {
        most = max(most, largest_of(read(backward ? "dout" : "v", head, o_.values, column)));
      });
      if (backward) most = most * ir::magnitude(o_.p["scale"]);
      if (const Value state = o_.p[backward ? "dfinal" : "initial"]) {
        measure(backward ? kMostTokenGradient : kMostTokenValue, most);
        const Value size = o_.all.keys * o_.values;
        const Value start =
            offset_by(state, (wide(o_.index) * wide(o_.all.heads) + wide(head)) * wide(size));
        b_.loop(team_.thread(), select(equal(chunk_, 0), size, 0), b_.integer(team_.threads()),
                {&most}, [&](Value at) {
                  most = max(most, ir::magnitude(ir::element_at(offset_by(start, at))) * 0x1p-3);
                });
      }
      measure(backward ? kMostGradient : kMostValue, most);
    }
  }

  void write_factors(Value head, const Tile& g, const Tile& beta, const SharedTile& gates) const {
    const Tile sum = running_sums(team_,
                                  map(g,
                                      [](Value x) {
                                        const Value power = x * std::numbers::log2e;
                                        return select(power < kLeastPower, kLeastPower, power);
                                      }),
                                  false);
    const int each = by_token_.slot_count();
    const Value last = bitcast(sum.slots(each - 1, 1), DType::I32);
    const Value total =
        bitcast(b_.op(Opcode::Shuffle, {last, b_.integer(size_ / each - 1)}), DType::F32);
    store(team_, gates, sum);
    store(team_, gates, beta, {1, 0});
    o_.flag_if(any_slot(beta, [](Value x) { return ir::magnitude(x) > kLargestBeta; }));
    if (spec_.narrow()) measure(kMostBeta, beta);

    std::vector<Value> all(static_cast<size_t>(kChunkRows) * each);
    const auto two_to = [&](Value x) { return b_.op(Opcode::Exp2, {x}); };
    for (int slot = 0; slot < each; ++slot) {
      const Value own = sum.slots(slot, 1), strength = beta.slots(slot, 1);
      const Value of_query = inverses_[0].slots(slot, 1), of_key = inverses_[1].slots(slot, 1);
      const Value nq = spec_.narrow() ? b_.real(1) : of_query * scale_;
      const Value nk = spec_.narrow() ? b_.real(1) : of_key;
      const Value since = two_to(own), until = two_to(total - own) * nk;
      const std::array<Value, kChunkRows> rows = {strength,
                                                  since * nk * -1.0,
                                                  until,
                                                  since * nq,
                                                  strength * until,
                                                  strength * since * nk * -1.0,
                                                  two_to(total),
                                                  own,
                                                  nq,
                                                  strength * nk,
                                                  of_query,
                                                  of_key};
      for (int row = 0; row < kChunkRows; ++row) all[row * each + slot] = rows[row];
    }
    const Layout layout(by_token_.threads(), by_token_.slots() + Digits{{kChunkRows, 0, 1}});
    store(team_, whole("factors", head, layout.shape(), 0, kChunkRows),
          Tile(layout, std::move(all)));
  }

  Window whole(const char* name, Value head, Shape shape, int row, int rows) const {
    return o_.of_chunk(name, head, chunk_, {b_.integer(rows), b_.integer(size_)},
                       {b_.integer(row), o_.zero}, shape);
  }

  // `tile` where a row and a column are in the two halves of one block of 2 `half`, and else zero,
  // or with `ones`, one on the diagonal.
  static Tile across_halves(const Team& team, const Tile& tile, int half, bool ones = false) {
    const Point own = team.origin(tile.layout());
    const Value differ = (own[0] ^ own[1]) / half;
    int slot = 0;
    return map(tile.rearranged(tile.layout(), 1), [&](Value x) {
      const Coord at = tile.layout().at(0, slot++);
      const int same = (at[0] ^ at[1]) / half;
      const Value kept = select(equal(differ, same ^ 1), x, 0.0);
      return ones ? select(equal(differ, same), 1.0, kept) : kept;
    });
  }

  // The first doublings stay within the block that a wave has on the diagonal. It keeps X and X',
  // since a product takes the rows of both operands, and so needs no LDS.
  Tile own_blocks(const Tile& minus_l) const {
    const Team wave = Team(b_, team_.target().wave_size).anew();
    const Product small(wave, DType::F16);
    const Layout& c = small.c();
    const Layout column = minus_l.layout().piece({size_, kWaveRows});
    const Layout stacked(column.threads(), c.slots());
    const auto is_own = [&](int first) { return equal(wave_, first / kWaveRows); };
    Tile own = minus_l.rearranged(stacked, 1);
    for (int first = kWaveRows; first < size_; first += kWaveRows)
      own = map(own, minus_l.rearranged(stacked, 1, {0, first}),
                [&](Value kept, Value x) { return select(is_own(first), x, kept); });
    own = Tile(c, own.chunks());

    const Tile lower_turned =
        small(small.left(across_halves(wave, small.zeros(), 1, true)), small.left(own));
    const Tile right = small.left(lower_turned);
    Tile x = across_halves(wave, own, 1, true),
         x_turned = across_halves(wave, lower_turned, 1, true);
    for (int half = 2; half < kWaveRows; half *= 2) {
      const Tile y = small.left(across_halves(wave, small(small.left(x), right), half));
      const Tile before = small.left(x_turned);
      x = small(y, before, x);
      x_turned = small(before, y, x_turned);
    }

    const Tile halves(stacked, convert(x.rearranged(c, 2), DType::F16).chunks());
    std::vector<Tile> columns;
    for (int first = 0; first < size_; first += kWaveRows)
      columns.push_back(map(halves, [&](Value pair) {
        return bitcast(select(is_own(first), bitcast(pair, DType::I32), 0), pair.type());
      }));
    return joined(columns, {size_, size_});
  }

  void solve(Value head, const SharedTile& gates, Value lds) const {
    const Team team = team_.anew();
    const Layout& c = given_.c();
    const auto buffer = [&](int index, DType dtype = DType::F16) {
      return SharedTile{lds, index * square_.size_bytes(), given_.shared(c.shape(), dtype)};
    };
    const auto write = [&](int index, int row) {
      copy_out(team, buffer(index, spec_.dtype),
               whole("matrices", head, c.shape(), row, 2 * size_));
    };
    const Tile decays = decays_between(team, gates, 0, c);
    store(team, buffer(3, spec_.dtype),
          convert(
              lower_part(team, decays * Tile(c, load(team, parked_, own_runs_).chunks()), o_.zero),
              spec_.dtype));
    const Tile minus_n =
        lower_part(team, scaled_by(decays * products_[1], b_.real(-1)), o_.zero + 1);
    const Tile minus_l = minus_n * factors_along(team, gates, 1, c, 0);
    const Tile left_n = spec_.backward ? settled(halves_.left(minus_n)) : Tile();
    store(team, buffer(2), convert(minus_l, DType::F16));

    Tile x = halves_.left(own_blocks(minus_l));
    int turn = 0;
    for (int half = kWaveRows; half < size_; half *= 2, turn ^= 1) {
      const auto start = [&] { return halves_(x, transposed(buffer(2))); };
      Tile y = half > kWaveRows ? start() : Tile();
      store(team, buffer(turn), x);
      halves_.publish();
      if (half == kWaveRows) y = start();
      y = across_halves(team, halves_.result(y), half);
      x = x + halves_.left(halves_.result(halves_(halves_.left(y), transposed(buffer(turn)))));
    }
    Tile minus_h;
    if (spec_.backward) {
      store(team, buffer(turn), x);
      halves_.publish();
      minus_h = halves_(left_n, transposed(buffer(turn)));
    }
    const Tile inverse = widened_to_f32(x);
    Tile growth = zeros_in(team, x.layout().collapsed(1));
    add_products(growth, inverse, inverse);
    growth = reduce_threads(team, growth, x.layout(), 1, std::plus());
    const int free = spec_.backward ? 2 : turn;
    store(team, buffer(free, spec_.dtype),
          convert(spec_.backward ? halves_.result(minus_h) : inverse, spec_.dtype));
    o_.flag_if(any_slot(growth, [](Value sum) { return (sum <= kLargestGrowth) ^ 1; }));
    team.sync();
    write(free, 0);
    write(3, size_);
  }

  Builder& b_;
  const TrainingSpec& spec_;
  Operands o_;
  Team team_;
  int size_ = spec_.chunk;
  Product given_{team_, spec_.dtype, {size_, size_}, size_};
  Product halves_{team_, DType::F16, {size_, size_}, size_};
  SharedLayout square_ = given_.shared({size_, size_}, spec_.dtype);
  Value wave_ = team_.wave();
  // The fewer lanes share a row, the fewer exchanges its sum takes.
  Layout line_ = Layout::spread({size_, 64}, 1, 8, team_.threads());
  Layout runs_{line_.threads(),
               line_.slots() + Digits{{key_block(spec_, team_.target()) / 64, 1, 64}}};
  Layout by_token_ = wave_of_tokens(team_, size_);
  Value scale_ = spec_.narrow() ? Value() : o_.p["scale"];
  Layout own_runs_{{{team_.threads(), 1, 4}}, {{4, 1, 1}, {given_.c().slot_count() / 4, 0, 1}}};
  SharedTile parked_;
  Value chunk_, first_;
  std::array<Tile, 2> products_, inverses_;  // with k, and of the lengths: for q and for k
};

ir::KernelDef build_solve(const Settings& settings, const Target& target) {
  const TrainingSpec spec = checked_spec(settings, target, true);
  const Shaped shape = solve_shape(spec, target);
  Builder b(format("delta_solve_{}_{}", name(spec.dtype), spec.chunk), &target);
  b.definition().block_size = shape.threads;
  b.definition().min_waves = target.has(Feature::Wgmma) ? 3 : 0;
  SolveKernel(b, spec, shape).build();
  return std::move(b).finish();
}

}  // namespace

Shaped solve_shape(const TrainingSpec& spec, const Target& target) {
  return {training_signature(spec, {"q", "k", "v", "g", "beta", "dout", "matrices", "factors",
                                    "q_unit", "k_unit"}),
          spec.chunk / 16 * target.wave_size};
}

const Family& solve_family() {
  static const Family family{"delta_solve", build_solve};
  return family;
}

}  // namespace rocke::delta
