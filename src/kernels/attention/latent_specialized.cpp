// Latent attention on wgmma, for 64 rows. Four groups of four waves hand a ring of buffers round:
//
//   copiers  --full-->  scorers  --weighed-->  two groups of adders  --empty-->  copiers
//
//   scorers     q k0'  softmax 0   q k1'  softmax 1   q k2'  softmax 2
//   adders                                p0 v0              p1 v1       each has half the columns
//
// The scorers keep most of q in registers, which leaves LDS to the keys. A job's queries come
// through the first buffers that it takes.
//
// The scorers hand a step's weights over only once they have started the next step's product. The
// adders' products then fall within the softmax, while the matrix units would be idle.
#include "kernels/attention/latent_ring.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

class LatentSpecialized : LatentRing {
 public:
  LatentSpecialized(Builder& b, const Spec& spec, const LatentShape& shape)
      : LatentRing(b, spec, shape, spec.dtype(), ceil_div(shape.rows, shape.keys),
                   shape.rows * spare_columns(shape) * bytes(spec.dtype())) {
    if (spare_)
      queries_ = {spare_, 0,
                  SharedLayout::for_tma({shape.rows, spare_columns(shape)}, 1, spec.dtype())};
  }

  void build() {
    const RegisterShares shares = register_shares(3 * kGroup, CopyEngine::Async);
    const Value group = group_.group(kGroup);
    b_.branch(
        group < 3, {},
        [&] {
          b_.op(Opcode::RegistersAcquire, {}, {shares.team});
          b_.branch(
              equal(group, 2), {}, [&] { each_job([&](const Assignment& work) { score(work); }); },
              [&] { each_job([&](const Assignment& work) { add(work, group); }); });
        },
        [&] {
          b_.op(Opcode::RegistersRelease, {}, {shares.producer});
          run_copiers();
        });
  }

 private:
  static constexpr int kScorersBarrier = 1, kAddersBarrier = 2;

  static int spare_columns(const LatentShape& shape) {
    return round_up(shape.depth - shape.held, kStagedColumns);
  }

  // The factors of a fold take the place of the keys' last columns, which are no values.
  Weights weights_of(Value position) const {
    return weights_at(position, ir::advance(keys_at(position).base,
                                            key_layout_.size_bytes() - key_layout_.panel_bytes()));
  }

  Mma product(int columns, int atom_columns, int depth) const {
    const Atom& atom = find_atom(*b_.target(), spec_.dtype(), shape_.rows, atom_columns, 16);
    return {group_, {atom, {shape_.rows, columns}, depth, {1, 1}}};
  }

  // Gives the columns that stay in registers, and moves the others to their own LDS.
  Tile take_queries(const Masks& masks) const {
    for (int tile = 0; tile < query_tiles_; ++tile) wait(Event::Full, position_ + tile);
    const Value row = group_.wave() % 4 * 16;
    SharedTile own = keys_at(position_ + row / shape_.keys);
    own.base = ir::advance(own.base, row % shape_.keys * key_layout_.pitch());
    const auto read = [&](int first, int count) {
      const Layout whole = product(shape_.keys, shape_.keys, count).a_in_registers();
      const Layout in_wave(split_digits(whole.threads(), kLanes).first, whole.slots());
      return Tile(whole, load(wave_, own, in_wave, {0, first}).chunks());
    };
    // In LDS, since ptxas can overwrite a product's operand that was made from 16-bit values.
    if (const Value factor = masks.logits().query_factor()) {
      const Layout piece = Layout::spread({16, kStagedColumns}, 1, 8, kLanes);
      const Value panels =
          select(any_lane(equal(factor, 1.0) ^ 1), b_.integer(key_layout_.panels()), 0);
      b_.loop(b_.integer(0), panels, b_.integer(1), {}, [&](Value panel) {
        const SharedTile at{ir::advance(own.base, panel * key_layout_.panel_bytes()), 0,
                            key_layout_};
        Operand queries = load(wave_, at, piece);
        masks.prepare(queries);
        store(wave_, at, std::get<Tile>(queries));
      });
      b_.op(ir::opcode("sync_wave"));
    }
    for (int column = shape_.held; column < shape_.depth; column += kStagedColumns)
      store(group_, queries_, read(column, kStagedColumns), {0, column - shape_.held});
    Tile held = read(0, std::min(shape_.held, shape_.depth));
    b_.op(Opcode::FenceAsync);
    // These buffers go straight back to the copiers, but all barriers must count their round.
    for (int tile = 0; tile < query_tiles_; ++tile) signal(Event::Weighed, position_ + tile);
    b_.op(Opcode::SyncSome, {}, {kScorersBarrier, kGroup});
    for (int tile = 0; tile < query_tiles_; ++tile) signal(Event::Empty, position_ + tile, 2);
    return held;
  }

  void score(const Assignment& work) {
    const Mma scores = product(shape_.keys, shape_.keys, std::min(shape_.held, shape_.depth));
    Weigher weigher(group_, work, scores.c(), spec_.dtype());
    const Tile held = take_queries(weigher.masks());
    move_on(query_tiles_);
    const Carried carried = weigher.carried() + Carried{&position_};
    for_each_segment(work, carried, [&](const Segment& segment) {
      b_.loop(segment.first, segment.end, b_.integer(1), carried, [&](Value step) {
        const Value position = position_;
        SharedTile keys = keys_at(position);
        wait(Event::Full, position);
        b_.op(Opcode::FenceAsync);
        const Value present = present_at(position);
        Tile sums = scores(held, keys);
        if (queries_.base) {
          keys.offset = key_layout_.offset({0, shape_.held});
          sums =
              product(shape_.keys, shape_.keys, shape_.depth - shape_.held)(queries_, keys, sums);
        }
        b_.when(step > segment.first, [&] { signal(Event::Weighed, previous()); });
        weigher.weigh(scores.result(sums), step, present, weights_of(position));
        move_on();
      });
      const Value last = previous();
      if (spec_.invariant) b_.op(Opcode::SyncSome, {}, {kScorersBarrier, kGroup});
      weigher.finish(segment, weights_of(last));
      b_.op(Opcode::FenceAsync);
      signal(Event::Weighed, last);
    });
  }

  void add(const Assignment& work, Value half) {
    const int columns = shape_.columns / 2;
    // An instruction may name only as many registers as all waves had at the launch.
    const Mma output = product(columns, columns > 192 ? columns / 2 : columns, shape_.keys);
    move_on(query_tiles_);
    for_each_segment(work, {&position_}, [&](const Segment& segment) {
      Tile out = output.zeros();
      const Carried carried = out.carried() + Carried{&position_};
      b_.loop(segment.first, segment.end, b_.integer(1), carried, [&](Value step) {
        const Value position = position_;
        wait(Event::Weighed, position);
        const Weights weights = weights_of(position);
        weights.rescale(group_, out);
        SharedTile values = keys_at(position);
        values.base = ir::advance(values.base, half * key_layout_.offset({0, columns}));
        out = output.result(output(weights.tile, transposed(values), out));
        b_.when(step < segment.end - 1, [&] { signal(Event::Empty, position); });
        move_on();
      });
      write(work, segment, out, half, previous());
      signal(Event::Empty, previous());
    });
  }

  // In pieces, since no registers are left for a second copy of all the sums.
  void write(const Assignment& work, const Segment& segment, const Tile& sums, Value half,
             Value last) const {
    const int staging_bytes = shape_.rows * kStagedColumns * bytes(spec_.dtype());
    Value staging;
    // The last buffer's keys are done with once both groups are here.
    if (2 * staging_bytes <= key_layout_.size_bytes()) {
      b_.op(Opcode::SyncSome, {}, {kAddersBarrier, int64_t{2} * kGroup});
      staging = ir::advance(keys_at(last).base, half * staging_bytes);
    }
    const int columns = sums.shape()[1];
    for (int first = 0; first < columns; first += kStagedColumns) {
      const Tile piece = sums.slice({0, first}, {shape_.rows, kStagedColumns});
      weights_of(last).finish(spec_.invariant ? group_.anew() : group_, work, segment, piece,
                              half * columns + first, [&](const RowRange& rows, const Tile& tile) {
                                RowWriter(group_, staging).write(a_, work.job.sequence, rows, tile);
                              });
    }
  }

  SharedTile queries_;
};

}  // namespace

void build_latent_specialized(Builder& builder, const Spec& spec, const LatentShape& shape) {
  LatentSpecialized(builder, spec, shape).build();
}

}  // namespace rocke::attention
