// Joins the results of a row over separate sets of keys. A part is an output that is already
// normalised, and its lse. The merge kernel, the decode kernel and a batch-invariant forward pass
// all join parts with this arithmetic, so they can give the same bits.
#pragma once

#include <span>

#include "kernels/attention/arguments.h"

namespace rocke::attention {

inline constexpr int kMergeThreads = 256;
inline constexpr int kJoinedColumns = 4;  // the columns that one thread joins

// Beside a large logit, the logarithm of a sum would be rounded away. So an lse stays two terms.
struct Lse {
  Value top, rest;
};

// The weights of one row's parts. A part that saw no key changes no bit.
class Fold {
 public:
  explicit Fold(ir::Builder& builder);

  ir::Carried carried() { return {&most_.top, &most_.rest, &total_}; }
  // Gives the factor of the output so far, and then that of each part. They sum to 1.
  std::vector<Value> add(std::span<const Lse> parts);
  Lse lse() const;

 private:
  Lse most_;
  Value total_;  // of the weights, where that of most_ is 1
};

// kJoinedColumns columns of a row, as one thread joins them.
class Piece {
 public:
  explicit Piece(ir::Builder& builder);

  ir::Carried carried();
  void add(std::span<const Lse> lses, std::span<const Value> outputs);
  // Parts first, first + step and so on, of which `at_once` are loaded before any is added.
  struct Stored {
    Value first, end;
    int step, at_once;
    bool one_by_one;
  };
  // `place` gives a part's row in Role::Parts and Role::PartLse.
  void add_stored(const Arguments& arguments, const Stored& stored, Value column,
                  const std::function<tile::Index(Value part)>& place);
  Lse lse() const { return fold_.lse(); }
  Value output() const { return output_; }
  // Adds the head's sink, and writes the result and any lse.
  void write(const Arguments& arguments, int dim, Value batch, Value head, Value token,
             Value column);

 private:
  Fold fold_;
  Value output_;
};

// A row of Role::Merges: a tile whose keys were split, in all heads.
struct MergedTile {
  Value first_row;  // among the rows of all sequences
  Value rows;
  Value first_part;  // its slot; under balance=list its row, and the parts lie end to end
  Value parts;       // 0 if there is no such tile
};
void write_merge(const Arguments& arguments, Value index, const MergedTile& tile);

// If its parts are dealt out `ways` ways, the merge kernel takes a row in runs of columns.
struct MergeShape {
  int threads_of_run;  // in each way
  int runs_of_row, runs_at_once;
};
MergeShape merge_shape(int dim, int ways);

}  // namespace rocke::attention
