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
  Value shift;          // elements added to each row's address; may be left out
  Value map;            // if TMA moves them
};

class Loaders {
 public:
  Loaders(const Arguments& arguments, const Sequence& sequence)
      : a_(arguments), sequence_(sequence) {}

  // For the threads of `team`, which hold `layout`. A page that the cache lacks reads as zeros,
  // and is MissingPages' to hide. Whole waves must call it.
  tile::Window window(const RowRange& rows, const tile::Team& team,
                      const tile::Layout& layout) const;

  // The token and the head of a row.
  std::array<Value, 2> token_and_head(const RowRange& rows, Value row) const;

 private:
  struct Found {
    Value offset;  // of a row, in bytes
    Value inside;
  };

  const Span& span(Role role) const;
  Found look_up(const RowRange& rows, Value row) const;
  // For each of this thread's rows.
  std::vector<Found> look_up_together(const RowRange& rows, const tile::Team& team,
                                      const tile::Layout& layout) const;
  tile::Window gathered(const RowRange& rows, const tile::Team& team,
                        const tile::Layout& layout) const;

  const Arguments& a_;
  const Sequence& sequence_;
};

// Stores results. wgmma leaves a lane only two neighbours, so there each wave passes its own rows
// through LDS and stores 16 bytes a lane.
class RowWriter {
 public:
  // Allocates the LDS, if the target has that much left.
  RowWriter(const tile::Team& team, const Spec& spec);

  void write(const Loaders& loaders, const RowRange& rows, const tile::Tile& tile) const;

 private:
  const tile::Team& team_;
  Value lds_;
};

}  // namespace rocke::attention
