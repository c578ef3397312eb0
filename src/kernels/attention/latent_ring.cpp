#include "kernels/attention/latent_ring.h"

#include <numeric>

#include "tile/copy_engines.h"

namespace rocke::attention {
namespace {

using namespace tile;

Value offset_in_lane(Value offset, Value lane) {
  const Value words = bitcast(offset, ir::Type::vector(DType::I32, 2));
  const auto word = [&](int i) {
    return lane.builder->op(Opcode::Shuffle, {slice(words, i), lane});
  };
  return bitcast(ir::pack(std::array{word(0), word(1)}), DType::I64);
}

}  // namespace

LatentRing::LatentRing(Builder& b, const Spec& spec, const LatentShape& shape, DType weights,
                       int query_tiles, int spare_bytes)
    : b_(b),
      spec_(spec),
      shape_(shape),
      stages_(spec.config.pipeline.stages),
      query_tiles_(query_tiles),
      group_(b, kGroup),
      wave_(b, kLanes),
      key_layout_(spec.config.raw
                      ? SharedLayout::for_tma({shape.keys, shape.width}, 1,
                                              spec.tensors[Role::K].dtype, kStagedColumns)
                      : SharedLayout::for_tma({shape.keys, shape.width}, 1, spec.dtype())),
      weight_layout_(SharedLayout::for_tma({shape.rows, shape.keys}, 1, weights,
                                           std::gcd(2 * shape.keys, 128))),
      keys_(b.allocate_lds(int64_t{stages_} * key_layout_.size_bytes(), 1024)),
      spare_(spare_bytes > 0 ? b.allocate_lds(spare_bytes, 1024) : Value()),
      weights_(b.allocate_lds(int64_t{stages_} * weight_layout_.size_bytes(), 1024)),
      factors_(b.allocate_lds(int64_t{stages_} * Weights::factor_bytes(shape.rows))),
      barriers_(make_barriers()),
      a_(b, spec) {}

Value LatentRing::make_barriers() const {
  const std::array arrivals = {kLanes + 1, kRawScorers, spec_.config.raw ? 1 : 4, 8};  // by event
  const Value all = b_.allocate_lds(int64_t{kBarrierBytes} * stages_);
  b_.when(group_.thread() < stages_, [&] {
    for (int event = 0; event < std::ssize(arrivals); ++event)
      b_.op(Opcode::MbarrierInit, {ir::advance(all, (group_.thread() + event * stages_) * 8)},
            {arrivals.at(event)});
  });
  b_.op(Opcode::Sync);
  return all;
}

Value LatentRing::barrier(Event event, Value position) const {
  return ir::advance(barriers_, (position % stages_ + static_cast<int>(event) * stages_) * 8);
}

// A new barrier counts as past the phase before its first, so all buffers start empty.
void LatentRing::wait(Event event, Value position) const {
  const Value parity = position / stages_ & 1;
  b_.op(Opcode::MbarrierWait,
        {barrier(event, position), event == Event::Empty ? parity ^ 1 : parity});
}

void LatentRing::signal(Event event, Value position, int times) const {
  b_.op(ir::opcode("sync_wave"));
  b_.when(group_.thread() % kLanes < times,
          [&] { b_.op(Opcode::MbarrierArrive, {barrier(event, position)}); });
}

SharedTile LatentRing::keys_at(Value position) const {
  return {ir::advance(keys_, position % stages_ * key_layout_.size_bytes()), 0, key_layout_};
}

Value LatentRing::present_at(Value position) const {
  return b_.op(Opcode::Load, {barrier(Event::Full, position)}, {present_offset(), 8}, DType::I64);
}

Weights LatentRing::weights_at(Value position, Value folds) const {
  const Value stage = position % stages_;
  return {{ir::advance(weights_, stage * weight_layout_.size_bytes()), 0, weight_layout_},
          ir::advance(factors_, stage * Weights::factor_bytes(shape_.rows)),
          folds};
}

// ptxas keeps such a count in a uniform register, and so the products' descriptors too. It would
// not if a job's number of steps were added at once.
void LatentRing::move_on(int tiles) {
  position_ = position_ + tiles;
  position_ = select(position_ < 2 * stages_, position_, position_ - 2 * stages_);
}

void LatentRing::each_job(const std::function<void(const Assignment&)>& role) {
  position_ = b_.integer(0);
  for_each_job(a_, spec_.config, Side::Queries, 1, {&position_},
               [&](const Job& job) { role({spec_, a_, job}); });
}

void LatentRing::run_copiers() {
  // No wave may skip a whole round of the ring; see wait_for_room.
  const int copiers = std::min(stages_, kGroup / kLanes);
  const Value copier = group_.wave() % (kGroup / kLanes);
  each_job([&](const Assignment& work) {
    b_.when(copier < copiers, [&] { copy(work, copier, copiers); });
    position_ = position_ + query_tiles_ + work.steps.count;
  });
  b_.op(Opcode::CopyAsyncCommit);
  b_.op(Opcode::CopyAsyncWait, {}, {0});
}

void LatentRing::copy(const Assignment& work, Value copier, int copiers) const {
  const auto own_tiles = [&](Value start, Value count, const std::function<RowRange(Value)>& at) {
    const Value first = (copier + copiers - start % copiers) % copiers;
    b_.loop(first, count, b_.integer(copiers), {},
            [&](Value tile) { fill(work.job.sequence, at(tile), start + tile); });
  };
  if (query_tiles_ > 0)
    own_tiles(position_, b_.integer(query_tiles_), [&](Value tile) {
      RowRange rows = work.queries;
      rows.end = min(rows.first + shape_.rows, rows.end);
      rows.first = rows.first + tile * shape_.keys;
      return rows;
    });
  own_tiles(position_ + query_tiles_, work.steps.count,
            [&](Value step) { return work.keys(Role::K, step); });
}

// Each lane looks up one row, and tells the lanes that copy it.
void LatentRing::fill(const Sequence& sequence, const RowRange& rows, Value position) const {
  const DType stored = a_[rows.role].dtype();
  const int along = kStagedColumns * bytes(stored) / kChunkBytes;  // lanes that share a row
  const Value lane = group_.thread() % kLanes;
  std::vector<Found> found;
  for (int first = 0; first < shape_.keys; first += kLanes)
    found.push_back(look_up(a_, sequence, rows, rows.first + first + lane));
  const auto each_row = [&](int count, const std::function<void(Value)>& body) {
    b_.loop(b_.integer(0), b_.integer(count), b_.integer(kLanes / along), {},
            [&](Value row) { body(row + lane / along); });
  };

  wait_for_room(position);
  for (int first = 0; first < shape_.keys; first += kLanes) {
    const Found& own = found.at(first / kLanes);
    const Value present = convert(b_.op(Opcode::Ballot, {own.inside}), DType::I32);
    b_.when(equal(lane, 0), [&] {
      b_.op(Opcode::Store, {barrier(Event::Full, position), present},
            {present_offset() + first / 8, 4});
    });
    each_row(std::min(shape_.keys - first, kLanes), [&](Value row) {
      start_row(rows, offset_in_lane(own.offset, row), (present >> row & 1) > 0, position,
                row + first);
    });
  }
  signal(Event::Full, position);
  if (stored == key_layout_.dtype) {
    b_.op(Opcode::CopyAsyncArrive, {barrier(Event::Full, position)});
    return;
  }
  b_.op(Opcode::CopyAsyncCommit);
  b_.op(Opcode::CopyAsyncWait, {}, {0});
  each_row(shape_.keys, [&](Value row) { widen_row(stored, position, row); });
  b_.op(Opcode::MbarrierArrive, {barrier(Event::Full, position)});
}

// A parity tells only one round from the next, and this wave did not fill the round before.
void LatentRing::wait_for_room(Value position) const {
  wait(Event::Full, position + stages_);
  wait(Event::Empty, position);
}

// This lane's piece of every panel. One that is to be widened lands in the first of the two places
// that it will fill.
void LatentRing::start_row(const RowRange& rows, Value offset, Value exists, Value position,
                           Value row) const {
  const TensorView& view = a_[rows.role];
  const int size = bytes(view.dtype()), run = kChunkBytes / size;
  const Value column = group_.thread() % (kStagedColumns / run) * run;
  const Value from = ir::advance(ir::advance(view.base, offset), column * size);
  const Value into = keys_at(position).address({row, column});
  for (int start = 0; start < shape_.width; start += kStagedColumns) {
    const int left = rows.dim - start;
    const Value inside = left >= kStagedColumns ? exists : exists & (column < left);
    b_.op(Opcode::CopyAsync,
          {ir::advance(into, key_layout_.offset({0, start})), ir::advance(from, start * size),
           select(inside, b_.integer(kChunkBytes), 0)},
          {kChunkBytes});
  }
}

// The pieces that this lane copied. Each read starts before the piece before it is widened.
void LatentRing::widen_row(DType stored, Value position, Value row) const {
  const Value column = group_.thread() % (kStagedColumns / kChunkBytes) * kChunkBytes;
  const SharedTile to = keys_at(position);
  const std::array places = {to.address({row, column}),
                             to.address({row, column + kChunkBytes / 2})};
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

}  // namespace rocke::attention
