// The merge kernel joins the parts of the rows whose keys were split, and touches no other.
//
//                 dim, four columns to a thread
//   way 0   | part 0 |  | part 2 |  ...  ->  fold  ->  LDS  ->  fold  ->  out
//   way 1   | part 1 |  | part 3 |  ...  ->  fold  ->  LDS
//
// A row with many parts has them dealt out several ways, so that more loads are in flight. Under
// batch invariance there is one way, which folds one part at a time.
//
// The grid is groups x heads x blocks. A group is a few rows of Role::Merges, which a wave reads at
// once, and the runs of columns of each tile are dealt to the blocks. Without that table every row
// is split, and a group is one sequence.
#include "kernels/attention/merge.h"

#include <bit>
#include <cfloat>
#include <limits>

#include "ir/math.h"
#include "kernels/attention/families.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr double kNoKeys = -std::numeric_limits<double>::infinity();  // as an lse

Value gap_between(const Lse& x, const Lse& y) { return (x.top - y.top) + (x.rest - y.rest); }

ir::Type words(DType type, int count) { return ir::Type::vector(type, count); }

class MergeKernel {
 public:
  MergeKernel(Builder& b, const Spec& spec) : b_(b), spec_(spec), a_(b, spec) {}

  void build() {
    const auto [line, block] = a_.merge_blocks.divide(b_.op(Opcode::BlockIdX));
    const auto [group, head] = a_.job_heads.divide(line);
    block_ = block;
    head_ = head;
    if (a_[Role::Merges]) return merge_group(group);
    const Value rows = spec_.config.pack ? a_.length_q * a_.group.value : a_.length_q;
    merge(group, {b_.integer(0), rows, group * a_.splits, a_.splits});
  }

 private:
  bool listed() const { return spec_.config.balance == Balance::List; }

  // A list has its split tiles first, and shares have them evenly spread.
  void merge_group(Value group) {
    const Value lane = b_.op(Opcode::LaneId), all = a_[Role::Merges].extents[0];
    const Value each = a_.merge_groups.quotient(all + a_.merge_groups.value - 1);
    const Value index = listed() ? group + lane * a_.merge_groups.value : group * each + lane;
    const Value row = b_.op(Opcode::Load, {a_[Role::Merges].pointer({min(index, all - 1)})},
                            {0, 16}, words(DType::I32, 4));
    const Value parts = slice(row, 3);
    const Value split = listed() ? parts > 0 : (parts > 0) & (parts <= a_.splits);
    Value left = b_.op(Opcode::Ballot, {(lane < each) & (index < all) & split});
    const auto merge_next = [&] {
      const Value holder = convert(b_.op(Opcode::TrailingZeros, {left}), DType::I32);
      const auto word = [&](int i) { return b_.op(Opcode::ReadLane, {slice(row, i), holder}); };
      merge(b_.integer(0), {word(0), word(1), word(2), word(3)});
      left = left & (left - 1);
    };
    b_.loop_while({&left}, [&] { return convert(left, DType::I1); }, merge_next);
  }

  void merge(Value batch, const MergedTile& tile) {
    const int runs = shape_.runs_at_once;
    const Value end = tile.rows * shape_.runs_of_row;
    b_.loop(block_ * runs, end, a_.merge_blocks.value * runs, {}, [&](Value first) {
      const Value run = first + thread_ / (across_ * ways_), row = run / shape_.runs_of_row;
      const Value column =
          (run % shape_.runs_of_row * across_ + thread_ % across_) * kJoinedColumns;
      Piece piece = own_parts(tile, min(row, tile.rows - 1),
                              min(column, round_up(dim_, kJoinedColumns) - kJoinedColumns));
      if (ways_ > 1) piece = all_ways(piece);
      b_.when((row < tile.rows) & equal(way_, 0) & (column < dim_), [&] {
        Value token = tile.first_row + row, head = head_;
        if (spec_.config.pack) {
          const auto [whole, member] = a_.group.divide(token);
          token = whole;
          head = head_ * a_.group.value + member;
        }
        piece.write(a_, dim_, batch, head, token, column);
      });
    });
  }

  Piece own_parts(const MergedTile& tile, Value row, Value column) const {
    Piece piece(b_);
    const auto add = [&](int at_once) {
      piece.add_stored(
          a_, {way_, tile.parts, ways_, at_once, spec_.invariant}, column, [&](Value part) {
            return listed() ? Index{{}, head_, tile.first_part + part * tile.rows + row}
                            : Index{tile.first_part + part, head_, row};
          });
    };
    // Many rows of few parts are bound by instructions, which an absent part takes too.
    const auto by_count = [&](int at_once, const std::function<void()>& more) {
      b_.branch(tile.parts <= at_once, piece.carried(), [&] { add(at_once); }, more);
    };
    ways_ > 1 ? add(8) : by_count(2, [&] { by_count(4, [&] { add(8); }); });
    return piece;
  }

  Piece all_ways(const Piece& own) const {
    constexpr int kLses = 16 * kMergeThreads;  // where they start
    const Value at = advance(lds_, thread_ * 16);
    const Lse lse = own.lse();
    b_.op(Opcode::Store, {at, own.output()}, {0, 16});
    b_.op(Opcode::Store, {at, ir::pack(std::array{lse.top, lse.rest})}, {kLses, 8});
    b_.op(Opcode::SyncLds);
    Piece joined(b_);
    b_.branch(equal(way_, 0), joined.carried(), [&] {
      std::vector<Lse> lses;
      std::vector<Value> outputs;
      for (int offset = 0; offset < 16 * across_ * ways_; offset += 16 * across_) {
        const Value terms = b_.op(Opcode::Load, {at}, {kLses + offset, 8}, words(DType::F32, 2));
        lses.push_back({slice(terms, 0), slice(terms, 1)});
        outputs.push_back(
            b_.op(Opcode::Load, {at}, {offset, 16}, words(DType::F32, kJoinedColumns)));
      }
      joined.add(lses, outputs);
    });
    b_.op(Opcode::SyncLds);
    return joined;
  }

  Builder& b_;
  const Spec& spec_;
  Arguments a_;
  int dim_ = spec_.dims[1], ways_ = std::max(spec_.config.slices, 1);
  MergeShape shape_ = merge_shape(dim_, ways_);
  int across_ = shape_.threads_of_run;
  Value thread_ = b_.op(Opcode::ThreadIdX);
  Value way_ = thread_ / across_ % ways_;
  Value lds_ = ways_ > 1 ? b_.allocate_lds(int64_t{32} * kMergeThreads) : Value();
  Value block_, head_;
};

}  // namespace

Fold::Fold(Builder& b) : most_{b.real(-FLT_MAX), b.real(0)}, total_(b.real(0)) {}

// The output is kept normalised, so no number of parts can overflow it.
std::vector<Value> Fold::add(std::span<const Lse> parts) {
  const Lse before = most_;
  std::vector<Lse> rivals = {most_};
  rivals.insert(rivals.end(), parts.begin(), parts.end());
  for (size_t step = 1; step < rivals.size(); step *= 2)
    for (size_t i = 0; i + step < rivals.size(); i += 2 * step) {
      // The first is finite. Of two parts with no keys the gap is NaN, and either will do.
      const Lse &one = rivals[i], &other = rivals[i + step];
      const Value higher = gap_between(other, one) > 0.0;
      rivals[i] = {select(higher, other.top, one.top), select(higher, other.rest, one.rest)};
    }
  most_ = rivals[0];
  const Value old = total_ * ir::exp_ftz(gap_between(before, most_));
  std::vector<Value> factors = {old};
  total_ = old;
  for (const Lse& part : parts)
    total_ = total_ + factors.emplace_back(ir::exp_ftz(gap_between(part, most_)));
  const Value inverse = select(equal(total_, 0.0), 0.0, ir::each(Opcode::Rcp, total_));
  for (Value& factor : factors) factor = factor * inverse;
  factors[0] = select(equal(old, total_), 1.0, factors[0]);
  return factors;
}

Lse Fold::lse() const { return {most_.top, most_.rest + ir::log(total_)}; }

Piece::Piece(Builder& b) : fold_(b), output_(b.zero(words(DType::F32, kJoinedColumns))) {}

Carried Piece::carried() { return fold_.carried() + Carried{&output_}; }

void Piece::add(std::span<const Lse> lses, std::span<const Value> outputs) {
  const std::vector<Value> factors = fold_.add(lses);
  output_ = output_ * splat(factors[0], kJoinedColumns);
  for (size_t i = 0; i < outputs.size(); ++i)
    output_ = fma(outputs[i], splat(factors[i + 1], kJoinedColumns), output_);
}

void Piece::add_stored(const Arguments& a, const Stored& stored, Value column,
                       const std::function<Index(Value)>& place) {
  Builder& b = *column.builder;
  const Value step = b.integer(int64_t{stored.at_once} * stored.step);
  b.loop(b.integer(0), stored.end, step, carried(), [&](Value first) {
    std::vector<Lse> lses;
    std::vector<Value> outputs;
    for (int i = 0; i < stored.at_once; ++i) {
      const Value part = first + stored.first + i * stored.step;
      Index at = place(min(part, stored.end - 1));
      const Value terms =
          b.op(Opcode::Load, {a[Role::PartLse].pointer(at)}, {0, 8}, words(DType::F32, 2));
      lses.push_back({select(part < stored.end, slice(terms, 0), kNoKeys), slice(terms, 1)});
      at.push_back(column);
      outputs.push_back(b.op(Opcode::Load, {a[Role::Parts].pointer(at)}, {0, 16},
                             words(DType::F32, kJoinedColumns)));
    }
    const size_t together = stored.one_by_one ? 1 : lses.size();
    for (size_t i = 0; i < lses.size(); i += together)
      add(std::span(lses).subspan(i, together), std::span(outputs).subspan(i, together));
  });
}

void Piece::write(const Arguments& a, int dim, Value batch, Value head, Value token, Value column) {
  Builder& b = *column.builder;
  if (a[Role::Sinks])
    add(std::array{Lse{a.real(Role::Sinks, {head}), b.real(0)}},
        std::array{b.zero(output_.type())});
  const TensorView& out = a[Role::Out];
  const Value narrow = convert(output_, out.dtype());
  const int width = std::min(out.form.width, kJoinedColumns);
  for (int i = 0; i < kJoinedColumns; i += width) {
    const auto put = [&] {
      b.op(Opcode::Store, {out.pointer({batch, head, token, column + i}), slice(narrow, i, width)},
           {0, int64_t{width} * bytes(out.dtype())});
    };
    dim % kJoinedColumns == 0 ? put() : b.when(column + i < dim, put);
  }
  if (!a[Role::Lse]) return;
  const Lse terms = lse();
  b.when(equal(column, 0),
         [&] { a[Role::Lse].store({batch, head, token}, terms.top + terms.rest); });
}

void write_merge(const Arguments& a, Value index, const MergedTile& tile) {
  index.builder->op(Opcode::Store,
                    {a[Role::Merges].pointer({index}),
                     ir::pack(std::array{tile.first_row, tile.rows, tile.first_part, tile.parts})},
                    {0, 16});
}

MergeShape merge_shape(int dim, int ways) {
  const int pieces = ceil_div(dim, kJoinedColumns);
  const int across = std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(pieces))),
                              kMergeThreads / ways);
  return {across, ceil_div(pieces, across), kMergeThreads / ways / across};
}

ir::KernelDef build_merge(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Out, Role::Parts, Role::PartLse});
  if (spec.has(Role::K) || !is_power_of_two(std::max(spec.config.slices, 1)))
    fail("the merge takes no keys, and its slices are a power of two.");
  Builder b("attention_merge", &target);
  b.definition().block_size = kMergeThreads;
  MergeKernel(b, spec).build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
