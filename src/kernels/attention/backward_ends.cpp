// The small kernels before and after the backward pass.
//
// attention_stats takes kStatsRows queries of one head, with eight threads on each row:
//
//              dim
//   row 0    | t0 | t1 | .. | t7 | t0 ..        delta  = -sum(out dout)
//   row 1    | t8 | t9 | ..               ->    offset = lift - lse log2(e)
//   ...                                         one flag for the tile: whether any row is coarse
//
// It also clears the fused pass's sums of those queries. A tile with a coarse row then goes through
// its keys, with the atom of the passes, so that its scores are theirs to the last bit.
//
// Under key ranges, further workgroups write the zeros of the padding's dk and dv.
//
// attention_sums scales and rounds the fused pass's sums of dq, which each thread reads in the
// order of that pass's accumulator. Its other workgroups add up the splits of dk and dv in their
// order.
#include <limits>
#include <numbers>

#include "ir/math.h"
#include "kernels/attention/backward_sums.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"
#include "tile/tile_order.h"

namespace rocke::attention {
namespace {

using namespace tile;

// Below this, the roundings of an lse move a weight by less than f16's own does.
constexpr double kCoarseLse = 0x1p11;
constexpr double kNoLse = -std::numeric_limits<double>::infinity();

Tile lse_of(const Team& team, const Arguments& a, const Job& job, const Layout& layout,
            Role role = Role::Lse) {
  return map(indices(team, layout.collapsed(1), 0), [&](Value row) {
    const Value token = job.sequence.queries.start + min(job.first_row + row, job.rows - 1);
    return a[role].load({job.sequence.batch, job.head, token});
  });
}

// Stores one or two statistics from the threads that hold the first column of `layout`.
void put_pair(const Team& team, const Arguments& a, const Job& job, const Layout& layout,
              Statistic first, const std::vector<Tile>& pair) {
  const Point own = team.origin(layout);
  const Layout column = layout.collapsed(1);
  for (int slot = 0; slot < column.slot_count(); ++slot) {
    const Value row = job.first_row + own[0] + column.at(0, slot)[0];
    team.builder().when(equal(own[1], 0) & (row < job.rows), [&] {
      for (int i = 0; i < std::ssize(pair); ++i)
        a[Role::Stats].store(
            place_of(static_cast<Statistic>(static_cast<int>(first) + i), job.sequence.batch,
                     job.head, job.sequence.queries.start + row),
            pair[i].slots(slot, 1));
    });
  }
}

// Such rows are rare, so this takes few registers and little LDS, and fetches nothing ahead.
void find_shifts(const Team& team, const Spec& spec, const Arguments& a, const Job& job) {
  Builder& b = team.builder();
  const int depth = spec.padded(1);
  const Mma product(team, score_product(spec, team.target(), depth));
  const BackwardJob work(team, spec, a, {Side::Queries, {true, false}}, job);
  const Logits logits(spec, a, job);
  std::array<SharedTile, 2> shared;
  for (int side = 0; spec.specialized() && side < 2; ++side) {
    const auto layout = SharedLayout::for_tma({spec.config.tile[side], depth}, 1, spec.dtype());
    shared[side] = {b.allocate_lds(layout.size_bytes(), 1024), 0, layout};
  }
  RowTotals totals(team, product.c(), logits.unit());
  b.loop(b.integer(0), work.steps, b.integer(1), totals.carried(), [&](Value step) {
    const Passing at = work.at(step);
    Tile sums = product.zeros();
    b.loop(b.integer(0), b.integer(spec.dims[0]), b.integer(depth), sums.carried(), [&](Value k) {
      std::array<Operand, 2> operands;
      if (spec.specialized()) team.sync();
      for (const int side : {0, 1}) {
        RowRange rows = side == 0 ? work.kept_rows(0) : work.passing_rows(0, at);
        rows.column = k;
        const Layout layout =
            (side == 0 ? product.a() : product.b())
                .value_or(by_eights(spec.config.tile[side], depth, std::min(team.threads(), 128)));
        const Tile tile = load(team, window_of(a, job.sequence, rows, team, layout), layout);
        if (spec.specialized()) store(team, shared[side], tile);
        operands[side] = spec.specialized() ? Operand(shared[side]) : tile;
      }
      if (spec.specialized()) {
        b.op(Opcode::FenceAsync);
        team.sync();
      }
      sums = product.result(product(operands[0], operands[1], sums));
    });
    const Elements elements = work.elements(product.c(), at);
    totals.add(sums, work.cut(logits.hide_blocks(logits.apply(sums, elements), elements), at));
  });
  const Tile lse = map(lse_of(team, a, job, product.c()), [](Value x) {
    return select((ir::magnitude(x) > kCoarseLse) & (x > kNoLse), x, 0.0);
  });
  const Value sink = a[Role::Sinks] ? a.real(Role::Sinks, {job.head}) : Value();
  const auto [top, rest] = totals.finish(lse, sink, a.scale);
  put_pair(team, a, job, product.c(), Statistic::Top, {top, rest});
}

void find_statistics(const Team& team, const Spec& spec, const Arguments& a, const Job& job) {
  Builder& b = team.builder();
  const Layout layout = by_eights(kStatsRows, std::min(spec.dims[1], 128), team.threads());
  const Tile lse = lse_of(team, a, job, layout);
  const Tile zeros = Tile::filled(lse.layout(), b.real(0), 1);
  const Tile dlse = a[Role::Dlse] ? lse_of(team, a, job, layout, Role::Dlse) : zeros;
  Tile products = zeros, sizes = zeros;
  std::optional<KeyBounds> bounds;
  if (a[Role::Bounds]) bounds.emplace(spec, a, job);
  std::array squares = {zeros, zeros};  // of out and dout
  Carried carried = products.carried() + sizes.carried();
  if (a[Role::Bounds]) carried = carried + squares[0].carried() + squares[1].carried();
  const int columns = layout.shape()[1];
  b.loop(b.integer(0), b.integer(spec.dims[1]), b.integer(columns), carried, [&](Value column) {
    const auto read = [&](Role role) {
      const RowRange rows{role, job.head, job.first_row, job.rows, spec.dims[1], column};
      return load(team, window_of(a, job.sequence, rows, team, layout), layout);
    };
    const std::array both = {read(Role::Out), read(Role::Dout)};
    const Tile dout = convert(both[1], DType::F32);
    products = products + reduce_slots(convert(both[0], DType::F32) * dout, 1, std::plus());
    sizes = sizes + reduce_slots(map(dout, ir::magnitude), 1, std::plus());
    for (int i = 0; a[Role::Bounds] && i < 2; ++i) {
      const Tile wide = convert(both.at(i), DType::F32);
      squares.at(i) = squares.at(i) + reduce_slots(wide * wide, 1, std::plus());
    }
  });
  const Value tile = job.first_tile + job.tile;
  for (int chunk = 0; a[Role::DqSums] && 8 * chunk < spec.dims[0]; ++chunk)
    b.op(Opcode::Store,
         {dq_sums(a, spec, team.thread(), job.sequence.batch, tile, job.head),
          b.zero(ir::Type::vector(DType::F32, 4))},
         {int64_t{chunk} * kSumsPitch, kChunkBytes});

  const auto total = [&](const Tile& x) { return reduce_threads(team, x, layout, 1, std::plus()); };
  const Units units(spec);
  Value coarse = b.integer(0, DType::I1);
  sizes = total(sizes);
  if (a[Role::Dlse]) sizes = sizes + map(dlse, ir::magnitude);
  const Tile offsets = map(lse, sizes, [&](Value x, Value size) {
    // A row of padding has a large lse, but seldom a gradient. It then adds nothing, like a row
    // that saw nothing, and an offset of -inf makes all its weights zero.
    const Value large = ir::magnitude(x) > kCoarseLse;
    const Value hidden = equal(x, kNoLse) | (large & equal(size, 0.0));
    coarse = coarse | (large & (hidden ^ 1));
    return select(hidden, kNoLse, fma(select(large, 0.0, x), -std::numbers::log2e, units.lift));
  });
  Tile deltas = dlse - total(products);
  // The lse of a row that saw nothing is -inf, and what follows from that may have no gradient.
  if (a[Role::Dlse])
    deltas = map(deltas, lse, [](Value x, Value of) { return select(equal(of, kNoLse), 0.0, x); });
  if (spec.dropout) deltas = map(deltas, [&](Value x) { return x / a.keep_scale; });
  put_pair(team, a, job, layout, Statistic::Offset, {offsets, deltas});
  if (bounds) {
    for (Tile& each : squares) each = total(each);
    std::vector<Value> factors;
    for (int slot = 0; slot < lse.layout().slot_count(); ++slot) {
      const auto own = [&](const Tile& column) { return column.slots(slot, 1); };
      factors.push_back(
          bounds->factor({.dout = own(squares[1]),
                          .out = own(squares[0]),
                          .delta = own(deltas),
                          .dlse = own(dlse),
                          .idle = equal(own(offsets), kNoLse) |
                                  (equal(own(sizes), 0.0) & ir::is_finite(own(lse)))}));
    }
    const Tile column(lse.layout(), factors);
    b.when(any_slot(column, [](Value x) { return x < 0.0; }),
           [&] { set_notice(a, Notice::Unsound, true); });
    put_pair(team, a, job, layout, Statistic::Factor, {column});
  }
  const Value any = any_thread(team, coarse);
  b.when(equal(team.thread(), 0), [&] {
    b.op(Opcode::Store, {flag_address(a, job, tile, job.head), convert(any, DType::F32)}, {0, 4});
  });
  b.branch(
      seldom(any), {}, [&] { find_shifts(team, spec, a, job); },
      [&] { put_pair(team, a, job, layout, Statistic::Top, {zeros, zeros}); });
}

void finish_dq(const Team& team, const Spec& spec, const Arguments& a) {
  Builder& b = team.builder();
  const Layout layout = dq_product(spec, team.target(), spec.multiplied(spec.dims[0])).c();
  const RowWriter writer(team, spec);
  const Units units(spec);
  Value scale = a.scale * (1 / (units.weight * units.gap));
  if (spec.dropout) scale = scale * a.keep_scale;
  for_each_job(a, spec.config, Side::Queries, 1, {}, [&](const Job& job) {
    const Value sums =
        dq_sums(a, spec, team.thread(), job.sequence.batch, job.first_tile + job.tile, job.head);
    std::vector<Value> chunks;
    for (int chunk = 0; 4 * chunk < layout.slot_count(); ++chunk)
      chunks.push_back(8 * chunk < spec.dims[0] ? load_sums(spec, sums, chunk)
                                                : b.zero(ir::Type::vector(DType::F32, 4)));
    Tile dq = Tile(layout, std::move(chunks)).rearranged(layout, 1);
    if (spec.config.ordered)
      dq = dq * map(statistic_of_rows(team, a, job, Statistic::Factor, layout),
                    [](Value x) { return select(x > 0.0, 1.0 / x, 0.0); });
    dq = map(dq, [&](Value x) { return x * scale; });
    writer.write(a, job.sequence, {Role::Dq, job.head, job.first_row, job.rows, spec.dims[0]},
                 convert(dq.rearranged(layout, 4), spec.dtype()));
  });
}

// It takes ragged sequences as one, since rows are independent.
void add_parts(const Team& team, const Spec& spec, const Arguments& a, Value index) {
  constexpr int kInFlight = 4;
  Builder& b = team.builder();
  const auto [height, width] = kPartsTile;
  const Layout layout = by_eights(height, width, team.threads());
  const int of_dk = ceil_div(spec.dims[0], width);
  const int pieces = of_dk + ceil_div(spec.dims[1], width);
  const auto [outer, head] = divide(index / pieces, a.kv_heads);
  const auto [batch, tile] = divide(outer, ir::ceil_div(a.length_k, height));
  const Sequence all = dense_sequence(a, batch);
  const Value keys = all.keys.length;
  const auto add = [&](Role from, Role to, int dim, Value piece) {
    const auto window = [&](Role role, Value line, Value end) {
      return window_of(a, all, {role, line, tile * height, end, dim, piece * width}, team, layout);
    };
    Tile sum = Tile::filled(layout, b.real(0), 4);
    const Value count = a.key_parts;
    b.loop(b.integer(0), count, b.integer(kInFlight), sum.carried(), [&](Value first) {
      std::vector<Tile> parts;
      for (int i = 0; i < kInFlight; ++i) {
        const Value end = select(first + i < count, keys, 0);
        parts.push_back(load(team, window(from, head * count + first + i, end), layout));
      }
      for (const Tile& part : parts) sum = sum + part;
    });
    store(team, window(to, head, keys), convert(sum, spec.dtype()));
  };
  const Value piece = index % pieces;
  b.branch(
      piece < of_dk, {}, [&] { add(Role::DkParts, Role::Dk, spec.dims[0], piece); },
      [&] { add(Role::DvParts, Role::Dv, spec.dims[1], piece - of_dk); });
}

// The passes write only the keys within their range.
void zero_padding(const Team& team, const Spec& spec, const Arguments& a, Value index) {
  Builder& b = team.builder();
  const auto [outer, head] = divide(index, a.kv_heads);
  const auto [batch, tile] = divide(outer, ir::ceil_div(a.length_k, kStatsRows));
  Sequence sequence = dense_sequence(a, batch);
  const Span range = std::exchange(sequence.keys, {b.integer(0), a.length_k});
  const Layout layout = by_eights(kStatsRows, 64, team.threads());
  const Tile zeros = Tile::filled(layout, b.zero(spec.dtype()), 8);
  const Value top = tile * kStatsRows, bottom = min(top + kStatsRows, a.length_k);
  b.loop(b.integer(0), b.integer(2), b.integer(1), {}, [&, &head = head](Value after) {
    const Value first = select(after > 0, max(top, range.start + range.length), top);
    const Value end = select(after > 0, bottom, min(bottom, range.start));
    for (const int i : {0, 1})
      b.loop(b.integer(0), select(first < end, spec.dims.at(i), b.integer(0)), b.integer(64), {},
             [&](Value column) {
               const RowRange rows{
                   i == 0 ? Role::Dk : Role::Dv, head, first, end, spec.dims.at(i), column};
               store(team, window_of(a, sequence, rows, team, layout), zeros);
             });
  });
}

void check_dense_tiles(const Config& config) {
  if (config.tile[0] != kStatsRows || config.tile[1] != 32 || config.pack || config.persistent)
    fail("this kernel takes tiles of {}x32 of one head, and is not persistent.", kStatsRows);
}

}  // namespace

ir::KernelDef build_stats(const Spec& spec, const Target& target) {
  using enum Role;
  check_spec(spec, target, {Q, K, Out, Dout, Lse, Stats});
  check_dense_tiles(spec.config);
  if (spec.has(Table) || is_fp8(spec.tensors[K].dtype)) fail("the backward pass takes no cache.");
  Builder b("attention_stats", &target);
  b.definition().block_size = spec.threads(target);
  const Arguments a(b, spec);
  const Team team(b, spec.threads(target));
  if (spec.has(DqSums) && !spec.has(Bounds)) clear_notices(a);
  const auto of_queries = [&] {
    for_each_job(a, spec.config, Side::Queries, 1, {},
                 [&](const Job& job) { find_statistics(team, spec, a, job); });
  };
  if (spec.has(Dk)) {
    check_spec(spec, target, {Dv, KeyRanges});
    const Value index = b.op(Opcode::BlockIdX) - a.tiles * a.heads * a.batch;
    b.branch(index < 0, {}, of_queries, [&] { zero_padding(team, spec, a, index); });
  } else {
    of_queries();
  }
  return std::move(b).finish();
}

ir::KernelDef build_sums(const Spec& spec, const Target& target) {
  using enum Role;
  const bool dq = spec.has(DqSums), parts = !dq || spec.has(DkParts);
  if (dq) check_spec(spec, target, {Q, Dq});
  if (dq && spec.config.ordered) check_spec(spec, target, {Stats});
  if (parts) check_spec(spec, target, {Q, Dk, Dv, DkParts, DvParts});
  check_dense_tiles(spec.config);
  Builder b("attention_sums", &target);
  b.definition().block_size = kSumsThreads;
  const Arguments a(b, spec);
  const Team team(b, kSumsThreads);
  const Value index = b.op(Opcode::BlockIdX);
  const Value of_dq =
      dq ? a.tiles * a.heads * (spec.has(StartsQ) ? b.integer(1) : a.batch) : Value();
  if (dq) b.when(index < of_dq, [&] { finish_dq(team, spec, a); });
  if (parts && dq) b.when(index >= of_dq, [&] { add_parts(team, spec, a, index - of_dq); });
  if (parts && !dq) add_parts(team, spec, a, index);
  return std::move(b).finish();
}

}  // namespace rocke::attention
