// Latent attention on wgmma, for 64 rows. Four groups of four waves hand a ring of buffers round:
//
//   copiers  --full-->  scorers  --weighed-->  two groups of adders  --empty-->  copiers
//
//   scorers     q k0'  softmax 0   q k1'  softmax 1   q k2'  softmax 2
//   adders                                p0 v0              p1 v1       each has half the columns
//
// The scorers keep most of q in registers, which leaves LDS to the keys: a buffer holds a step's
// keys, and then its weights too. A job's queries come through the first buffers that it takes.
//
// The scorers hand a step's weights over only once they have started the next step's product. The
// adders' products then fall within the softmax, while the matrix units would be idle.
//
// Each wave of the copiers fills a whole buffer by itself. So it looks up its next rows' pages
// while the other three copy.
#include <numeric>

#include "kernels/attention/latent_parts.h"
#include "support/numbers.h"
#include "tile/copy_engines.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

class LatentSpecialized {
 public:
  LatentSpecialized(Builder& b, const Spec& spec, const LatentShape& shape)
      : b_(b),
        spec_(spec),
        shape_(shape),
        stages_(spec.config.pipeline.stages),
        query_tiles_(ceil_div(shape.rows, shape.keys)),
        group_(b, kGroup),
        wave_(b, kLanes),
        key_layout_(SharedLayout::for_tma({shape.keys, shape.width}, 1, spec.dtype())),
        weight_layout_(SharedLayout::for_tma({shape.rows, shape.keys}, 1, spec.dtype(),
                                             std::gcd(2 * shape.keys, 128))),
        keys_(b.allocate_lds(int64_t{stages_} * key_layout_.size_bytes(), 1024)),
        queries_(spare_queries()),
        weights_(b.allocate_lds(int64_t{stages_} * weight_layout_.size_bytes(), 1024)),
        factors_(b.allocate_lds(int64_t{stages_} * Weights::factor_bytes(shape.rows))),
        barriers_(make_barriers()),
        a_(b, spec) {}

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
          // No wave may skip a whole round of the ring; see fill.
          const int copiers = std::min(stages_, kGroup / kLanes);
          const Value copier = group_.wave() % (kGroup / kLanes);
          each_job([&](const Assignment& work) {
            b_.when(copier < copiers, [&] { copy(work, copier, copiers); });
            position_ = position_ + query_tiles_ + work.steps.count;
          });
          b_.op(Opcode::CopyAsyncCommit);
          b_.op(Opcode::CopyAsyncWait, {}, {0});
        });
  }

 private:
  static constexpr int kLanes = 32, kGroup = 128;
  static constexpr int kScorersBarrier = 1, kAddersBarrier = 2;
  enum class Event : uint8_t { Full, Weighed, Empty };

  SharedTile spare_queries() const {
    if (shape_.held >= shape_.depth) return {};
    const SharedLayout layout = SharedLayout::for_tma(
        {shape_.rows, round_up(shape_.depth - shape_.held, kStagedColumns)}, 1, spec_.dtype());
    return {b_.allocate_lds(layout.size_bytes(), 1024), 0, layout};
  }

  Value make_barriers() const {
    constexpr std::array kArrivals = {kLanes + 1, 4, 8};  // by event
    const Value all = b_.allocate_lds(int64_t{32} * stages_);
    b_.when(group_.thread() < stages_, [&] {
      for (int event = 0; event < 3; ++event)
        b_.op(Opcode::MbarrierInit, {ir::advance(all, (group_.thread() + event * stages_) * 8)},
              {kArrivals.at(event)});
    });
    b_.op(Opcode::Sync);
    return all;
  }

  // A position counts the tiles that have gone through the ring.
  Value barrier(Event event, Value position) const {
    return ir::advance(barriers_, (position % stages_ + static_cast<int>(event) * stages_) * 8);
  }
  // From a buffer's first barrier to the bits of the rows that were read.
  int present_offset() const { return 24 * stages_; }
  // A new barrier counts as past the phase before its first, so all buffers start empty.
  void wait(Event event, Value position) const {
    const Value parity = position / stages_ & 1;
    b_.op(Opcode::MbarrierWait,
          {barrier(event, position), event == Event::Empty ? parity ^ 1 : parity});
  }
  void signal(Event event, Value position, int times = 1) const {
    b_.op(ir::opcode("sync_wave"));
    b_.when(group_.thread() % kLanes < times,
            [&] { b_.op(Opcode::MbarrierArrive, {barrier(event, position)}); });
  }
  SharedTile keys_at(Value position) const {
    return {ir::advance(keys_, position % stages_ * key_layout_.size_bytes()), 0, key_layout_};
  }
  Weights weights_at(Value position) const {
    const Value stage = position % stages_;
    return {{ir::advance(weights_, stage * weight_layout_.size_bytes()), 0, weight_layout_},
            ir::advance(factors_, stage * Weights::factor_bytes(shape_.rows))};
  }

  // ptxas keeps such a count in a uniform register, and so the products' descriptors too. It would
  // not if a job's number of steps were added at once.
  void move_on(int tiles = 1) {
    position_ = position_ + tiles;
    position_ = select(position_ < 2 * stages_, position_, position_ - 2 * stages_);
  }
  Value previous() const { return position_ + (2 * stages_ - 1); }

  void each_job(const std::function<void(const Assignment&)>& role) {
    position_ = b_.integer(0);
    for_each_job(a_, spec_.config, Side::Queries, 1, {&position_},
                 [&](const Job& job) { role({spec_, a_, job}); });
  }

  // Each lane looks up one row, and tells the lanes that copy it. A piece of 8-bit floats lands in
  // the first of the two places that it will fill, and the same lane widens it there.
  void fill(const Sequence& sequence, const RowRange& rows, Value position) const {
    const TensorView& view = a_[rows.role];
    const int size = bytes(view.dtype()), run = kChunkBytes / size;
    const int along = kStagedColumns / run;  // lanes that share a row
    const Value lane = group_.thread() % kLanes;
    const Value column = lane % along * run;
    const SharedTile to = keys_at(position);
    std::vector<Found> found;
    for (int first = 0; first < shape_.keys; first += kLanes)
      found.push_back(look_up(a_, sequence, rows, rows.first + first + lane));
    const auto each_row = [&](int first, int end, const std::function<void(Value)>& body) {
      b_.loop(b_.integer(first), b_.integer(end), b_.integer(kLanes / along), {},
              [&](Value row) { body(row + lane / along); });
    };

    // A parity tells only one round from the next, and this wave did not fill the round before.
    wait(Event::Full, position + stages_);
    wait(Event::Empty, position);
    for (int first = 0; first < shape_.keys; first += kLanes) {
      const Found& own = found.at(first / kLanes);
      const Value words = bitcast(own.offset, ir::Type::vector(DType::I32, 2));
      const Value present = convert(b_.op(Opcode::Ballot, {own.inside}), DType::I32);
      b_.when(equal(lane, 0), [&] {
        b_.op(Opcode::Store, {barrier(Event::Full, position), present},
              {present_offset() + first / 8, 4});
      });
      each_row(0, std::min(shape_.keys - first, kLanes), [&](Value row) {
        const auto word = [&](int i) { return b_.op(Opcode::Shuffle, {slice(words, i), row}); };
        const Value offset = bitcast(ir::pack(std::array{word(0), word(1)}), DType::I64);
        const Value from = ir::advance(ir::advance(view.base, offset), column * size);
        const Value into = to.address({row + first, column});
        const Value exists = (present >> row & 1) > 0;
        for (int start = 0; start < shape_.width; start += kStagedColumns) {
          const int left = rows.dim - start;
          const Value inside = left >= kStagedColumns ? exists : exists & (column < left);
          b_.op(Opcode::CopyAsync,
                {ir::advance(into, key_layout_.offset({0, start})), ir::advance(from, start * size),
                 select(inside, b_.integer(kChunkBytes), 0)},
                {kChunkBytes});
        }
      });
    }
    signal(Event::Full, position);
    if (size == 2) {
      b_.op(Opcode::CopyAsyncArrive, {barrier(Event::Full, position)});
      return;
    }
    b_.op(Opcode::CopyAsyncCommit);
    b_.op(Opcode::CopyAsyncWait, {}, {0});
    each_row(0, shape_.keys, [&](Value row) {
      widen({to.address({row, column}), to.address({row, column + run / 2})}, view.dtype());
    });
    b_.op(Opcode::MbarrierArrive, {barrier(Event::Full, position)});
  }

  // At the same two places of every panel. Each read starts before the piece before it is widened.
  void widen(const std::array<Value, 2>& places, DType stored) const {
    const auto read = [&](int panel) {
      const int offset = panel * key_layout_.panel_bytes();
      return Tile(Layout({}, {{kChunkBytes, 1, 1}}),
                  {b_.op(Opcode::Load, {places[0]}, {offset, kChunkBytes},
                         ir::Type::vector(stored, kChunkBytes))});
    };
    Tile next = read(0);
    for (int panel = 0; panel < key_layout_.panels(); ++panel) {
      const Tile piece = next;
      if (panel + 1 < key_layout_.panels()) next = read(panel + 1);
      const Tile wide = widened(piece, spec_.dtype());
      for (const int half : {0, 1})
        b_.op(Opcode::Store, {places.at(half), wide.slots(8 * half, 8)},
              {int64_t{panel} * key_layout_.panel_bytes(), kChunkBytes});
    }
  }

  void copy(const Assignment& work, Value copier, int copiers) const {
    const auto own_tiles = [&](Value start, Value count, const std::function<RowRange(Value)>& at) {
      const Value first = (copier + copiers - start % copiers) % copiers;
      b_.loop(first, count, b_.integer(copiers), {},
              [&](Value tile) { fill(work.job.sequence, at(tile), start + tile); });
    };
    own_tiles(position_, b_.integer(query_tiles_), [&](Value tile) {
      RowRange rows = work.queries;
      rows.end = min(rows.first + shape_.rows, rows.end);
      rows.first = rows.first + tile * shape_.keys;
      return rows;
    });
    own_tiles(position_ + query_tiles_, work.steps.count,
              [&](Value step) { return work.keys(Role::K, step); });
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
    Weigher weigher(group_, work, scores.c());
    const Tile held = take_queries(weigher.masks());
    move_on(query_tiles_);
    const Carried carried = weigher.carried() + Carried{&position_};
    b_.loop(b_.integer(0), work.steps.count, b_.integer(1), carried, [&](Value step) {
      const Value position = position_;
      SharedTile keys = keys_at(position);
      wait(Event::Full, position);
      b_.op(Opcode::FenceAsync);
      const Value present =
          b_.op(Opcode::Load, {barrier(Event::Full, position)}, {present_offset(), 8}, DType::I64);
      Tile sums = scores(held, keys);
      if (queries_.base) {
        keys.offset = key_layout_.offset({0, shape_.held});
        sums = product(shape_.keys, shape_.keys, shape_.depth - shape_.held)(queries_, keys, sums);
      }
      b_.when(step > 0, [&] { signal(Event::Weighed, previous()); });
      weigher.weigh(scores.result(sums), step, present, weights_at(position));
      move_on();
    });
    const Value last = previous();
    weigher.finish(weights_at(last));
    b_.op(Opcode::FenceAsync);
    signal(Event::Weighed, last);
  }

  void add(const Assignment& work, Value half) {
    const int columns = shape_.columns / 2;
    // An instruction may name only as many registers as all waves had at the launch.
    const Mma output = product(columns, columns > 192 ? columns / 2 : columns, shape_.keys);
    move_on(query_tiles_);
    Tile out = output.zeros();
    const Carried carried = out.carried() + Carried{&position_};
    b_.loop(b_.integer(0), work.steps.count, b_.integer(1), carried, [&](Value step) {
      const Value position = position_;
      wait(Event::Weighed, position);
      const Weights weights = weights_at(position);
      weights.rescale(group_, out);
      SharedTile values = keys_at(position);
      values.base = ir::advance(values.base, half * key_layout_.offset({0, columns}));
      out = output.result(output(weights.tile, transposed(values), out));
      b_.when(step < work.steps.count - 1, [&] { signal(Event::Empty, position); });
      move_on();
    });
    write(work, out, half, previous());
    signal(Event::Empty, previous());
  }

  // In pieces, since no registers are left for a second copy of all the sums.
  void write(const Assignment& work, const Tile& sums, Value half, Value last) const {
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
      write_rows(group_, work, weights_at(last).normalized(group_, work, piece),
                 half * columns + first, [&](const RowRange& rows, const Tile& tile) {
                   RowWriter(group_, staging).write(a_, work.job.sequence, rows, tile);
                 });
    }
  }

  Builder& b_;
  const Spec& spec_;
  const LatentShape& shape_;
  int stages_, query_tiles_;
  Team group_, wave_;
  SharedLayout key_layout_, weight_layout_;
  Value keys_;
  SharedTile queries_;
  Value weights_, factors_, barriers_;
  Value position_;
  Arguments a_;  // last, so that the barriers are set up while the kernel before this one runs
};

}  // namespace

void build_latent_specialized(Builder& builder, const Spec& spec, const LatentShape& shape) {
  LatentSpecialized(builder, spec, shape).build();
}

}  // namespace rocke::attention
