#include "kernels/attention/backward_sums.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr int kSumsLanes = kSumsPitch / kChunkBytes;
constexpr int kKeyBounds = 3;

// The bits of magnitudes are in their order, and those of a NaN come last.
Value size_bits(Value x) { return bitcast(x, DType::I32) & INT32_MAX; }
Value larger_bits(Value x, Value y) { return max(x, y); }

Value square_root(Value x) { return x.builder->op(Opcode::Sqrt, {x}); }

}  // namespace

MmaLayouts dq_product(const Spec& spec, const Target& target, int columns) {
  return {
      find_atom(target, spec.dtype(), kStatsRows, columns, 16), {kStatsRows, columns}, 128, {1, 1}};
}

Value dq_sums(const Arguments& a, const Spec& spec, Value thread, Value batch, Value tile,
              Value head) {
  const Value wave = thread % kSumsThreads / kSumsLanes;
  return ir::advance(a[Role::DqSums].pointer({batch, head, tile}),
                     wave * (ceil_div(spec.dims[0], 8) * kSumsPitch) +
                         thread % kSumsLanes * (spec.config.ordered ? 8 : kChunkBytes));
}

// No instruction adds two 32-bit integers, so they are one of 64 bits, low + 2^32 high.
void add_to_sums(const Team& group, const Spec& spec, const Arguments& a, const Sequence& sequence,
                 const Passing& at, const Tile& dq, const Tile& factors, Value first, int columns) {
  Builder& b = group.builder();
  const Value tile = stats_tile(a, sequence, at.position);
  const Value to = ir::advance(dq_sums(a, spec, group.thread(), sequence.batch, tile, at.head),
                               first * (kSumsPitch / 8));
  for (int chunk = 0; 8 * chunk < columns; ++chunk) {
    if (!spec.config.ordered)
      b.op(ir::opcode("global_add"), {to, dq.slots(4 * chunk, 4)}, {int64_t{chunk} * kSumsPitch});
    for (int row = 0; spec.config.ordered && row < 2; ++row) {
      const auto units = [&](int i) {
        return convert(dq.slots(4 * chunk + 2 * row + i, 1) * factors.slots(row, 1), DType::I32);
      };
      const Value low = units(0), high = units(1) - (low >> 31);
      b.op(Opcode::AtomicAdd, {ir::advance(to, chunk * kSumsPitch + row * kSumsPitch / 2),
                               bitcast(ir::pack(std::array{low, high}), DType::I64)});
    }
  }
}

Value load_sums(const Spec& spec, Value from, int chunk) {
  Builder& b = *from.builder;
  const int64_t offset = int64_t{chunk} * kSumsPitch;
  if (!spec.config.ordered)
    return b.op(Opcode::Load, {from}, {offset, kChunkBytes}, ir::Type::vector(DType::F32, 4));
  std::vector<Value> four;
  for (const int row : {0, 1}) {
    const Value pair = b.op(Opcode::Load, {from}, {offset + row * kSumsPitch / 2, 8},
                            ir::Type::vector(DType::I32, 2));
    four.insert(four.end(), {slice(pair, 0), slice(pair, 1) + (slice(pair, 0) >> 31)});
  }
  return convert(ir::pack(four), DType::F32);
}

// Eight threads take a row.
ir::KernelDef build_bounds(const Spec& spec, const Target& target) {
  using enum Role;
  check_spec(spec, target, {Q, K, V, Stats, Bounds});
  if (spec.config.tile[0] != kBoundsRows || spec.config.persistent || spec.has(Table) ||
      std::ranges::max(spec.dims) > kMaxBackwardDim)
    fail("this kernel takes tiles of {} keys of no cache, and is not persistent.", kBoundsRows);
  Builder b("attention_bounds", &target);
  b.definition().block_size = kBoundsThreads;
  const Arguments a(b, spec);
  const Team team(b, kBoundsThreads);
  clear_notices(a);
  for_each_job(a, spec.config, Side::Keys, 1, {}, [&](const Job& job) {
    std::array<Tile, 2> both;
    for (const int i : {0, 1}) {
      const Layout layout = by_eights(kBoundsRows, spec.dims.at(i), kBoundsThreads);
      const RowRange rows{i == 0 ? K : V, job.kv_head, job.first_row, job.rows, spec.dims.at(i)};
      both.at(i) = load(team, window_of(a, job.sequence, rows, team, layout), layout);
    }
    for (Tile& each : both) each = convert(each.rearranged(each.layout(), 1), DType::F32);
    const auto whole = [&](const Tile& tile, const Combine& combine) {
      return reduce_team(team, reduce_slots(reduce_slots(tile, 1, combine), 0, combine).slots(0, 1),
                         combine);
    };
    const Tile sizes = map(both[0], ir::magnitude);
    const Value count = max(min(job.rows - job.first_row, kBoundsRows), 1) * spec.dims[0];
    const Value mean = whole(sizes, std::plus()) / convert(count, DType::F32);
    const Tile squares = reduce(team, both[1] * both[1], 1, std::plus());
    // Keys of zeros add zeros, which are exact.
    const std::array<Value, kKeyBounds> bounds = {
        whole(map(sizes, size_bits), larger_bits),
        0 - size_bits(select(equal(mean, 0.0), FLT_MAX, mean)),
        whole(map(squares, size_bits), larger_bits)};
    b.when(equal(team.thread(), 0), [&] {
      for (int i = 0; i < kKeyBounds; ++i)
        a[Bounds].store({job.sequence.batch, job.kv_head, b.integer(i), job.first_tile + job.tile},
                        bitcast(bounds.at(i), DType::F32));
    });
  });
  return std::move(b).finish();
}

KeyBounds::KeyBounds(const Spec& spec, const Arguments& a, const Job& job) : spec_(spec) {
  Builder& b = *a.batch.builder;
  const Sequence& sequence = job.sequence;
  const int lanes = b.target()->wave_size;
  const Value first =
      a[Role::StartsQ] ? sequence.keys.start / kBoundsRows + sequence.index + 1 : b.integer(0);
  const Value tiles = ir::ceil_div(sequence.keys.length, kBoundsRows);
  std::vector<Value> most = {b.integer(0), 0 - size_bits(b.real(FLT_MAX)), b.integer(0)};
  b.loop(b.integer(0), tiles, b.integer(lanes), {&most}, [&](Value from) {
    const Value tile = first + min(from + b.op(Opcode::LaneId), tiles - 1);
    for (int i = 0; i < kKeyBounds; ++i) {
      const Value own = a[Role::Bounds].load({sequence.batch, job.kv_head, b.integer(i), tile});
      most[i] = max(most[i], bitcast(own, DType::I32));
    }
  });
  for (Value& each : most) each = reduce_lanes(each, lanes, larger_bits);
  keys_ = convert(max(sequence.keys.length, 1), DType::F32);
  largest_ = bitcast(most[0], DType::F32);
  typical_ = bitcast(0 - most[1], DType::F32);
  values_ = bitcast(most[2], DType::F32);
}

// Each tile of keys drops less than one unit. All that is to be below the rounding of a dq whose
// size is guessed from those of dout, out and the smallest keys.
Value KeyBounds::factor(const RowSizes& row) const {
  constexpr double kLeastSquare = 0x1p-100;
  const Units units(spec_);
  const Value dout = square_root(row.dout);
  const Value bound = (dout * square_root(values_) + ir::magnitude(row.delta)) * largest_;
  const Value factor = 0x1p30 / (units.weight * units.gap) / bound;
  // Dropout leaves some short rows nothing, and their dq is then zero too.
  const Value out = spec_.dropout ? select(equal(row.out, 0.0), values_, row.out) : row.out;
  const Value guess = (dout * square_root(out * (1.0 / spec_.dims[1])) +
                       ir::magnitude(row.dlse) / square_root(keys_)) *
                      typical_;
  const Value dropped = bound * 0x1p-30 * square_root(keys_ * (1.0 / 3 / kBoundsRows) + 1.0);
  const Value sound = (dropped <= guess * (spec_.dtype() == DType::F16 ? 0x1p-12 : 0x1p-9)) &
                      (row.dout > kLeastSquare) & (values_ > kLeastSquare) & (factor > 0x1p-60) &
                      (factor < 0x1p100);
  return select(row.idle & (bound <= FLT_MAX), 0.0,
                select(sound, factor, factor.builder->real(-1)));
}

}  // namespace rocke::attention
