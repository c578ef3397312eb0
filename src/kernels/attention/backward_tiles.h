// How the woven kernel's passing tiles reach its products:
//
//   memory -> registers -> LDS, as the scores read it -> registers -> LDS, as the gradients do
//
// Each move is a task of one instruction, for a Weave to place.
#pragma once

#include "kernels/attention/backward_job.h"
#include "kernels/attention/weave.h"

namespace rocke::attention {

// The side of the woven kernel's atom, and the rows of a passing tile.
inline constexpr int kWovenRows = 32;

// One passing tensor's copies in LDS.
struct PassingPlan {
  PassingPlan(const Spec& spec, const Target& target, const Sweep& sweep, int index);

  std::optional<tile::MmaLayouts> scores, gradient;  // the products that read it
  tile::Layout fetched;                              // which thread loads what
  tile::Layout turned;                               // and which moves what to the second copy
  tile::SharedLayout first, second;

  int lds_bytes() const { return first.size_bytes() + (gradient ? second.size_bytes() : 0); }
};

// The offsets and the deltas of a step's queries.
inline constexpr int kWovenStatsBytes = 2 * kWovenRows * 4;

class PassingTiles {
 public:
  // Allocates the LDS, and starts to load the first step's tiles.
  PassingTiles(const tile::Team& team, const Spec& spec, const Arguments& arguments,
               const Sweep& sweep, const BackwardJob& work);

  const PassingPlan& plan(int i) const { return tensors_[i].plan; }
  // The b of a score product, or of a gradient's.
  tile::SharedTile operand(int i, bool gradient) const;
  // Four statistics of the queries from `column` past a thread's first in `scores`.
  Value statistics(int i, const tile::Layout& scores, int column) const;
  // Of the step whose first copy is in LDS.
  // It has a head only under dropout or a block mask.
  const Passing& current() const { return current_; }
  ir::Carried carried();

  // Writes the next step's first copies by gap `due`, and then starts to load the step after.
  void refill(Weave::Strand& strand, int ready, int due);
  // Writes the second copies that were read in the last turn, and reads this step's.
  void write_second(Weave::Strand& strand, int due) const;
  void read_first(Weave::Strand& strand, int ready, int due);

 private:
  struct Tensor {
    PassingPlan plan;
    tile::SharedTile first, second;
    Value stride;  // in bytes, from a tile of the last head to the next of the first
    Value offset;  // of the tile that was loaded last
    tile::Tile fetched = {};
    std::vector<Value> turned = {};  // the runs of one read each
  };

  void store(Weave::Strand& strand, int ready, int due, const tile::SharedTile& to,
             const tile::Tile& tile) const;
  Value offset_ahead(int i) const;
  void move_on(Weave::Strand& strand, int due);
  void aim(Weave::Strand& strand, int due);
  void fetch(Weave::Strand& strand, int ready, int due);

  ir::Builder& b_;
  const tile::Team& team_;
  const Spec& spec_;
  const Arguments& a_;
  Sweep sweep_;
  bool keys_;
  const BackwardJob& work_;
  std::vector<Tensor> tensors_;
  Value stats_, fetched_stats_;
  Passing current_;
  Value listed_, entry_, next_entry_;  // under a block mask: the step loaded last, and two entries
  Value ahead_, member_;  // the position and the query head of the tiles that were loaded last
  Value wraps_, rows_, head_stats_;  // between tasks
};

}  // namespace rocke::attention
