// What a chunk of the gated delta rule needs that no state affects. One wave takes one chunk of one
// head. The lengths of q and k go into the matrices and factors, so the scan reads both as given.
//
//      keys             tokens                           tokens
//   +--------+        +--------+                       +--------+
//   |   k    |   ->   |  k k'  |  decay, beta, invert  | matrix |  0      Lane t also has token
//   +--------+        +--------+          ->           +--------+         t's gates, lengths
//   |   q    |   ->   |  q k'  |  decay, scale         | matrix |  1      and factors.
//   +--------+        +--------+                       +--------+
//
//   1. the two products, and the sums of squares of q and k, over kChunk keys at a time
//   2. the running sum of g, by shuffles, and from it the factors and gates
//   3. matrix 1, then matrix 0 by forward substitution through LDS, with a column in each lane
//   4. NaN in the first factor, if the scan must take this chunk a token at a time
//
// With gates by channel, the lengths come first. Step 1 then decays the normalised q and k as it
// multiplies them, and leaves them for the scan in place of the factors.
#include <limits>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/delta/channel_decays.h"
#include "kernels/delta/rule.h"
#include "support/format.h"
#include "tile/arithmetic.h"
#include "tile/exchange.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::delta {
namespace {

using namespace tile;

// exp_ftz of this is zero. Differences of sums of anything lower would lose their digits.
constexpr double kLeastGate = -90;
// How much a column of the inverse may magnify the square of a rounding error. It is at most
// 1 + beta / (2 - beta), for one key repeated: 2 for beta = 1, and 20 for beta = 1.9.
constexpr double kMostGrowth = 3;
// The scan multiplies the state by q and k as given, and only then by their inverse lengths.
constexpr double kMostSquares = 0x1p24;

// Whether a chunk's values of x are too large, or all too small, to be factors of f16 operands.
Value leaves_f16_range(Value x) {
  const Value size = ir::magnitude(x);
  return any_lane(size > 0x1p4) | (any_lane(size > 0.0) & (any_lane(size > 0x1p-10) ^ 1));
}

class ChunksKernel {
 public:
  ChunksKernel(Builder& b, const ChunksSpec& spec) : b_(b), spec_(spec) {}

  void build() {
    const Point at = divide(linear_workgroup(b_), sequences_.heads);
    place_ = at[0];
    head_ = at[1];
    b_.when(place_ < sequences_.places, [&] {
      sequence_ = sequences_.holding(place_);
      first_ = (place_ - sequence_.first_place) * kChunk;
      b_.when(b_.op(Opcode::CmpUlt, {first_, sequence_.length}),
              [&] { spec_.pieces > 0 ? chunk_by_channel() : chunk(); });
    });
  }

 private:
  struct Products {
    Tile keys, queries;                // K K' and Q K'
    Value key_squares, query_squares;  // their sums, for this lane's token
  };

  Value read_gate(const TensorView& tensor) const {
    return convert(read_if(first_ + token_ < sequence_.length,
                           sequence_.address(tensor, first_ + token_, head_)),
                   DType::F32);
  }

  Value of_token(Value x, Value token) const {
    return bitcast(b_.op(Opcode::Shuffle, {bitcast(x, DType::I32), token}), DType::F32);
  }

  Value running_sum(Value x) const {
    for (int back = 1; back < kChunk; back *= 2)
      x = x + select(token_ >= back, of_token(x, max(token_ - back, 0)), 0.0);
    return x;
  }

  // A value for each token, repeated over a product's columns (axis 0) or over its rows (axis 1).
  Tile along(int axis, Value x, const Layout& product) const {
    const Tile row(by_token_, {x});
    return relayout(team_, axis == 1 ? row : row.transposed(), product.collapsed(1 - axis));
  }
  Tile along(int axis, Value x) const { return along(axis, x, mma_.c()); }

  // Some channels of the chunk's q, k or g, from `column` on.
  Tile read(const TensorView& tensor, Value head, Value column, const Layout& layout) const {
    const TensorView rows = sequence_.rows(tensor, head, sequences_.keys);
    return load(team_, rows.window({first_, column}, layout.shape()), layout);
  }

  static void add_squares(Tile& sums, const Tile& x) {
    const Tile wide = convert(x, DType::F32);
    add_products(sums, wide, wide);
  }

  // The whole of such a sum, for this lane's token.
  Value by_token(const Tile& parts, const Layout& rows) const {
    const Tile sums = reduce_threads(team_, parts, rows, 1, std::plus());
    return relayout(team_, sums.transposed(), by_token_).slots(0, 1);
  }

  Products products() const {
    const Layout rows = mma_.a_in_registers();
    const Value head = head_ / sequences_.group;
    Products made{mma_.zeros(), mma_.zeros()};
    Tile key_squares = Tile::filled(rows.collapsed(1), b_.real(0), 1);
    Tile query_squares = key_squares;
    const Carried carried = made.keys.carried() + made.queries.carried() + key_squares.carried() +
                            query_squares.carried();
    b_.loop(b_.integer(0), sequences_.keys, b_.integer(kChunk), carried, [&](Value column) {
      const Tile k = read(k_, head, column, rows);
      const Tile q = read(q_, head, column, rows);
      const Tile columns = read(k_, head, column, mma_.b().value_or(Layout()));
      made.keys = mma_(k, columns, made.keys);
      made.queries = mma_(q, columns, made.queries);
      add_squares(key_squares, k);
      add_squares(query_squares, q);
    });
    made.key_squares = by_token(key_squares, rows);
    made.query_squares = by_token(query_squares, rows);
    return made;
  }

  // What this lane's token of q or k is multiplied by.
  Value normalizer(const TensorView& tensor, Value squares) const {
    if (!spec_.normalize) return b_.real(1);
    const auto element = [&](Value key) {
      const Value row = sequence_.address(tensor, first_ + token_, head_ / sequences_.group);
      const Value x = b_.op(Opcode::Load, {offset_by(row, key)}, {0, 2}, spec_.dtype);
      return Tile(by_token_, {convert(x, DType::F32)});
    };
    return inverse_lengths({by_token_, {squares}}, spec_.dtype, sequences_.keys, element)
        .slots(0, 1);
  }

  // To the operands' type. With ties away from zero a bf16 takes two instructions. A NaN may be
  // lost, but only one in beta shows nowhere else, and chunk() looks for that.
  Value rounded(Value x) const {
    if (spec_.dtype == DType::F16) return convert(convert(x, DType::F16), DType::F32);
    return bitcast((bitcast(x, DType::I32) + 0x8000) & -0x10000, DType::F32);
  }

  // (I + lower)^-1 diag(beta) by forward substitution in f32, with a column in each lane. Each
  // entry is rounded before the next is found, so later entries make up for its rounding, as later
  // tokens correct the state. Rounded at the end, the errors of like keys would add up.
  Tile inverse(const Tile& lower, Value beta) const {
    const SharedLayout layout = SharedLayout::plain({kChunk, kChunk}, 1, DType::F32, 4);
    const int mark = b_.lds_mark();
    const SharedTile shared{b_.allocate_lds(layout.size_bytes()), 0, layout};
    store(team_, shared, lower);
    team_.sync();
    std::vector<Value> column;
    for (int i = 0; i < kChunk; ++i) {
      const Tile row =
          load(team_, shared, Layout({{team_.threads(), 0, 0}}, {{i / 4 * 4 + 4, 1, 1}}), {i, 0});
      Value sum = b_.real(0);
      for (int j = 0; j < i; ++j) sum = fma(row.slots(j, 1), column[j], sum);
      const Value entry = select(equal(token_, i), beta, 0.0) - sum;
      column.push_back(rounded(entry));
      // Left alone, the scheduler would hold the whole matrix in registers.
      column.back() = b_.op(Opcode::Opaque, {column.back()});
      team_.fence_schedule();
    }
    team_.sync();
    b_.release_lds(mark);
    return {Layout(by_token_.threads(), {{kChunk, 0, 1}}), std::move(column)};
  }

  void write_matrix(int index, const Tile& matrix) const {
    const Layout runs = Layout::spread(matrix.shape(), 1, 8, team_.threads());
    const Window to = sequences_.matrices(head_, place_, b_.integer(1))
                          .window({b_.integer(index * kChunk), b_.integer(0)}, matrix.shape());
    store(team_, to, relayout(team_, convert(matrix, spec_.dtype), runs));
  }

  // The first rows of a chunk's factors or gates.
  void write_rows(const TensorView& to, std::vector<Value> rows) const {
    const Layout layout(by_token_.threads(), {{static_cast<int>(rows.size()), 0, 1}});
    store(team_, to.window({b_.integer(0), b_.integer(0)}, layout.shape()),
          Tile(layout, std::move(rows)));
  }

  void chunk() const {
    const Value g = read_gate(p_.tensor("g"));
    const Value beta = read_gate(p_.tensor("beta"));
    const Products raw = products();
    const Value of_key = normalizer(k_, raw.key_squares);
    const Value of_query = normalizer(q_, raw.query_squares) * p_["scale"];
    const Value sum = running_sum(select(g < kLeastGate, kLeastGate, g));
    const Value total = of_token(sum, b_.integer(kChunk - 1));
    const TensorView factors = sequences_.factors(head_, place_, b_.integer(1));
    write_rows(factors, {ir::exp_ftz(sum) * of_key, ir::exp_ftz(sum) * of_query,
                         ir::exp_ftz(total - sum) * of_key, ir::exp_ftz(total)});
    write_rows(sequences_.gates(head_, place_), {of_key, of_query, beta, ir::exp(g)});
    Value by_tokens = any_lane((raw.key_squares + raw.query_squares <= kMostSquares) ^ 1);
    if (spec_.dtype == DType::F16)
      for (const Value x : {b_.op(Opcode::Sqrt, {raw.key_squares}) * of_key,
                            b_.op(Opcode::Sqrt, {raw.query_squares}) * of_query, beta})
        by_tokens = by_tokens | leaves_f16_range(x);

    const Tile behind = indices(team_, mma_.c(), 0) - indices(team_, mma_.c(), 1);
    const Tile gaps = along(0, sum).rearranged(mma_.c(), 1) - along(1, sum);
    const Tile decays = map(gaps, ir::exp_ftz) * along(1, of_key);
    const auto decayed = [&](const Tile& product, Value of_row) {
      return decays * product * along(0, of_row);
    };
    write_matrix(1, map(behind, decayed(raw.queries, of_query),
                        [](Value by, Value x) { return select(by >= 0, x, 0.0); }));
    const Tile solved = inverse(decayed(raw.keys, beta * of_key), beta);
    write_matrix(0, solved);

    b_.when(by_tokens | cancels(solved, beta),
            [&] { write_rows(factors, {b_.real(std::numeric_limits<double>::quiet_NaN())}); });
  }

  Value cancels(const Tile& solved, Value beta) const {
    Value squares = b_.real(0);
    for (const Value x : solved.chunks()) squares = fma(x, x, squares);
    return any_lane((squares <= beta * beta * kMostGrowth) ^ 1);
  }

  // The sums of squares of this lane's token of k and q.
  std::array<Value, 2> both_squares() const {
    const Layout half = Layout::spread({kChunk, kChunk}, 1, 8, team_.threads());
    const Layout rows(half.threads(), half.slots() + Digits{{2, 1, kChunk}});
    Tile of_k = Tile::filled(rows.collapsed(1), b_.real(0), 1), of_q = of_k;
    b_.loop(b_.integer(0), sequences_.keys, b_.integer(rows.shape()[1]),
            of_k.carried() + of_q.carried(), [&](Value column) {
              const Tile k = read(k_, head_ / sequences_.group, column, rows);
              const Tile q = read(q_, head_ / sequences_.group, column, rows);
              add_squares(of_k, k);
              add_squares(of_q, q);
            });
    return {by_token(of_k, rows), by_token(of_q, rows)};
  }

  // A window would keep an address in registers for each run. Here all are constant offsets from
  // one.
  void write_decayed(std::span<const Tile> tiles, Value column) const {
    const Layout& layout = tiles[0].layout();
    const Point origin = team_.origin(layout);
    const int pitch = spec_.pieces * kChunk, run = layout.run_length(1, 8),
              size = bytes(spec_.dtype);
    const Value first =
        offset_by(sequences_.decayed(head_, place_, b_.integer(1), spec_.pieces).base,
                  origin[0] * pitch + origin[1] + column);
    for (int i = 0; i < std::ssize(tiles); ++i)
      for (int slot = 0; slot < layout.slot_count(); slot += run) {
        const Coord at = place(layout.slots(), slot);
        const Value words =
            bitcast(tiles[i].slots(slot, run), ir::Type::vector(DType::I32, run / 2));
        b_.op(Opcode::Store, {first, words},
              {int64_t{(i * kChunk + at[0]) * pitch + at[1]} * size, int64_t{run} * size});
      }
  }

  // Q K' up to the diagonal and K K' above it, decayed. It also writes the decayed q and k.
  Tile decay_channels(const ChannelDecays& channels, Value of_key, Value of_query) const {
    const Layout& rows = channels.rows();
    const Value zero = b_.integer(0), one = b_.integer(1);
    const Tile key_factors = along(0, of_key, rows), query_factors = along(0, of_query, rows);
    Tile sums = channels.zeros(), own = Tile::filled(rows.collapsed(1), b_.real(0), 1);
    const auto read_all = [&](Value column) {
      const Value head = head_ / sequences_.group;
      return std::array{read(p_.tensor("g"), head_, column, rows), read(k_, head, column, rows),
                        read(q_, head, column, rows)};
    };
    // Few waves fit on a SIMD, so each loads a step ahead. With AMD's wider atoms that would spill.
    const bool ahead = team_.target().has(Feature::Ptx);
    const int step = rows.shape()[1];
    std::array<Tile, 3> next;
    Carried carried = sums.carried() + own.carried();
    if (ahead) {
      next = read_all(zero);
      for (Tile& each : next) carried = carried + each.carried();
    }
    b_.loop(zero, ir::ceil_div(sequences_.keys, kChunk) * kChunk, b_.integer(step), carried,
            [&](Value column) {
              const auto given =
                  ahead ? std::exchange(next, read_all(column + step)) : read_all(column);
              const Tile g = convert(given[0], DType::F32);
              const Tile k = convert(given[1], DType::F32) * key_factors;
              const Tile q = convert(given[2], DType::F32) * query_factors;
              add_products(own, q, k);
              // Else q and k would stay in registers until this sum is needed.
              own = map(own, [](Value x) { return ir::pinned(x); });
              const auto made = channels.add(sums, k, q, map(g, ir::exp_ftz));
              // So the diagonal has a NaN if any input has.
              const Value poison = reduce_slots(made.total, 1, std::plus()).slots(0, 1);
              own = map(own, [&](Value x) { return fma(poison, 0.0, x); });
              write_decayed(made.tiles, column);
              const TensorView to = sequences_.decays(head_, place_, one, spec_.pieces);
              store(team_, to.window({column / kChunk, column % kChunk}, made.total.shape()),
                    made.total);
            });
    const Tile behind = indices(team_, sums.layout(), 0) - indices(team_, sums.layout(), 1);
    const Tile diagonal = along(0, by_token(own, rows), sums.layout()).rearranged(sums.layout(), 1);
    int slot = 0;
    return map(behind, sums, [&](Value by, Value x) {
      return select(equal(by, 0), diagonal.slots(slot++, 1), x);
    });
  }

  void chunk_by_channel() const {
    const ChannelDecays channels(team_, spec_.dtype);
    const Value beta = read_gate(p_.tensor("beta")), scale = p_["scale"];
    const bool narrow = spec_.dtype == DType::F16;
    const auto squares = spec_.normalize || narrow ? both_squares() : std::array<Value, 2>{};
    const Value of_key = normalizer(k_, squares[0]), of_query = normalizer(q_, squares[1]);
    write_rows(sequences_.gates(head_, place_), {of_key, of_query * scale, beta});
    Value by_tokens = b_.integer(0, DType::I1);
    if (narrow) {
      const Value query = b_.op(Opcode::Sqrt, {squares[1]}) * of_query;
      for (const Value x : {b_.op(Opcode::Sqrt, {squares[0]}) * of_key, query, query * scale, beta})
        by_tokens = by_tokens | leaves_f16_range(x);
    }

    const Tile both = decay_channels(channels, of_key, of_query);
    const Tile behind = indices(team_, both.layout(), 0) - indices(team_, both.layout(), 1);
    write_matrix(
        1, map(behind, both, [&](Value by, Value x) { return select(by >= 0, x * scale, 0.0); }));
    const Tile solved = inverse((both * along(1, beta, both.layout())).transposed(), beta);
    by_tokens = by_tokens | cancels(solved, beta) | any_lane(any_slot(both, ir::is_not_finite));
    write_matrix(0, map(solved, [&](Value x) {
                   return select(by_tokens, std::numeric_limits<double>::quiet_NaN(), x);
                 }));
  }

  Builder& b_;
  const ChunksSpec& spec_;
  Parameters p_ = signature_of(spec_).declare(b_);
  Sequences sequences_{p_};
  TensorView q_ = p_.tensor("q"), k_ = p_.tensor("k");
  Team team_{b_, b_.target()->wave_size};
  Mma mma_{team_,
           {atom_for(spec_.dtype, team_.target()),
            {kChunk, kChunk},
            kChunk,
            {1, 1},
            team_.target().has(Feature::WmmaRepeated) ? 0 : 8}};
  Layout by_token_{{{kChunk, 1, 1}, {team_.threads() / kChunk, 0, 0}}, {}};
  Value token_ = team_.thread() % kChunk;
  Sequence sequence_;
  Value place_, head_, first_;
};

ir::KernelDef build_chunks(const Settings& settings, const Target& target) {
  const auto spec = settings.as<ChunksSpec>();
  atom_for(spec.dtype, target);
  require_float("g", spec.g);
  require_float("beta", spec.beta);
  check_range("pieces", spec.pieces, 0, kMostKeys / kChunk);
  Builder b(format("delta_chunks_{}{}", name(spec.dtype), spec.pieces > 0 ? "_channels" : ""),
            &target);
  b.definition().block_size = target.wave_size;
  // Or LLVM would spread the wave over both register files.
  if (target.has(Feature::Agprs)) b.definition().min_waves = spec.pieces > 0 ? 2 : 4;
  ChunksKernel(b, spec).build();
  return std::move(b).finish();
}

}  // namespace

std::vector<Setting> settings_of(ChunksSpec& spec) {
  return {{"dtype", spec.dtype},         {"g", spec.g},
          {"beta", spec.beta},           {"packed", spec.packed},
          {"normalize", spec.normalize}, {"pieces", spec.pieces}};
}

const Family& chunks_family() {
  static const Family family{"delta_chunks", build_chunks};
  return family;
}

}  // namespace rocke::delta
