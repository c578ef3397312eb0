// Where the rows of a tile are: strided, packed by heads, or in pages.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

// Rows [first, end) and columns [column, dim) of one head of a sequence, as far as a tile reaches.
// What lies outside is zero and is not written.
struct RowRange {
  Role role;
  Value head;
  Value first, end;
  int dim;
  Value column;         // left out for 0
  bool packed = false;  // row r is token r / group of head `head` + r % group
  Value map;            // if TMA moves them
  Value begin = {};     // of a cache: rows before it are outside too; may be left out
};

// A thread's entries of the block table, read a step early so that no window waits for the table.
// Each window is then the step after the last one's, and a loop around them carries the entries.
struct Lookahead {
  int keys = 0;  // of a step; 0 to read nothing early
  std::vector<Value> entries;
};

// For the threads of `team`, which hold `layout`. A page that the cache lacks reads as zeros, and
// is MissingPages' to hide. Whole waves must call it.
tile::Window window_of(const Arguments& arguments, const Sequence& sequence, const RowRange& rows,
                       const tile::Team& team, const tile::Layout& layout,
                       Lookahead* ahead = nullptr);

std::array<Value, 2> token_and_head(const Arguments& arguments, const RowRange& rows, Value row);

// Where a cache holds a key of a sequence, if it does. The key is one that the table reaches.
struct Slot {
  Value page, row, exists;
};
Slot slot_of(const Arguments& arguments, const Sequence& sequence, Value key);
// The same from its entry in the table, which was read earlier.
Slot slot_of(const Arguments& arguments, const Page& named, Value key);

// Where one lane's row starts, in bytes from its tensor's first, and whether it may be read.
struct Found {
  Value offset, inside;
};
Found look_up(const Arguments& arguments, const Sequence& sequence, const RowRange& rows,
              Value row);

// TMA stops only at the end of a tensor. This zeroes the rows of its tile from `first` on, where
// they may hold anything. Each group of four waves does all that it reads, and must call it whole.
void clear_rows(const tile::Team& team, const tile::SharedTile& tile, Value first);

inline constexpr int kStagedColumns = 64;

// Stores results. wgmma leaves a lane only two neighbours, so there each wave passes its own rows
// through LDS and stores 16 bytes a lane.
class RowWriter {
 public:
  // Allocates the LDS, if the target has that much left.
  RowWriter(const tile::Team& team, const Spec& spec);
  // In LDS that is done with: a kept tile, whose rows each wave has to itself.
  RowWriter(const tile::Team& team, Value lds) : team_(team), lds_(lds) {}

  void write(const Arguments& arguments, const Sequence& sequence, const RowRange& rows,
             const tile::Tile& tile) const;

 private:
  const tile::Team& team_;
  Value lds_;
};

// Stores results by TMA. Each wave puts its 16 rows in LDS, and does not wait for them to leave.
class MappedWriter {
 public:
  static constexpr std::array<int, 2> kBox = {kStagedColumns, 16};

  // Allocates LDS for that many panels of kStagedColumns.
  MappedWriter(const tile::Team& team, const Spec& spec, int panels);

  void write(const Sequence& sequence, const RowRange& rows, const tile::Tile& tile) const;
  // Waits until the LDS has been read.
  void drain() const;

 private:
  const tile::Team& team_;
  int panels_;
  tile::SharedTile staging_;
};

// Stores results in whole lines of the cache, where an atom leaves a lane only a few neighbours.
// It passes them through free LDS, and the whole team must call it.
void write_in_lines(const tile::Team& team, const Arguments& arguments, const Sequence& sequence,
                    const RowRange& rows, const tile::Tile& tile);

}  // namespace rocke::attention
