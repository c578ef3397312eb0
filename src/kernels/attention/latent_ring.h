// The ring of buffers in LDS that the specialized latent kernels' waves hand round, and the last
// four waves of the workgroup, which fill it. A buffer holds a step's keys, and then its weights
// too.
//
// Each of those copiers fills a whole buffer by itself. So it looks up its next rows' pages while
// the other three copy.
#pragma once

#include "kernels/attention/latent_parts.h"

namespace rocke::attention {

class LatentRing {
 public:
  static constexpr int kLanes = 32, kGroup = 128;
  static constexpr int kBarrierBytes = 40;  // of a buffer

 protected:
  enum class Event : uint8_t { Full, Scored, Weighed, Empty };

  // `query_tiles` buffers bring a job's queries, before its keys.
  LatentRing(ir::Builder& builder, const Spec& spec, const LatentShape& shape, DType weights,
             int query_tiles, int spare_bytes);

  void each_job(const std::function<void(const Assignment&)>& role);
  void run_copiers();

  // A position counts the tiles that have gone through the ring.
  void wait(Event event, Value position) const;
  // For the whole wave.
  void signal(Event event, Value position, int times = 1) const;
  tile::SharedTile keys_at(Value position) const;
  // An i64 with a bit for each of those keys that was read from the cache.
  Value present_at(Value position) const;
  Weights weights_at(Value position, Value folds) const;
  void move_on(int tiles = 1);
  Value previous() const { return position_ + (2 * stages_ - 1); }

  ir::Builder& b_;
  const Spec& spec_;
  const LatentShape& shape_;
  int stages_, query_tiles_;
  tile::Team group_, wave_;
  tile::SharedLayout key_layout_, weight_layout_;
  Value keys_, spare_, weights_, factors_, barriers_;
  Value position_;
  Arguments a_;  // last, so that the barriers are set up while the kernel before this one runs

 private:
  Value make_barriers() const;
  Value barrier(Event event, Value position) const;
  // From a buffer's first barrier to the bits of the rows that were read.
  int present_offset() const { return 32 * stages_; }

  void copy(const Assignment& work, Value copier, int copiers) const;
  void fill(const Sequence& sequence, const RowRange& rows, Value position) const;
  void wait_for_room(Value position) const;
  void start_row(const RowRange& rows, Value offset, Value exists, Value position, Value row) const;
  void widen_row(DType stored, Value position, Value row) const;
};

}  // namespace rocke::attention
