// The end of a job of the forward pass: its rows are normalised, and go to the output or, if the
// job had only some of their keys, to its slot of the parts.
#pragma once

#include "kernels/attention/merge.h"
#include "kernels/attention/softmax.h"
#include "kernels/attention/steps.h"

namespace rocke::attention {

// Each row's sink, in the layout of the totals. It is -inf in a part, since the merge adds it.
tile::Tile sinks_of(const tile::Team& team, const Assignment& work, const tile::Layout& scores);
OnlineSoftmax::Totals totals_of(const tile::Team& team, const Assignment& work,
                                const OnlineSoftmax& softmax, const tile::Layout& scores);

// The sums times each row's factor and the scale of the values, in f32.
tile::Tile normalized(const Assignment& work, const tile::Tile& factor, const tile::Tile& sums);

// `write` stores these rows of the output, which it is given in 16 bits. `column` may be left out.
void write_rows(const tile::Team& team, const Assignment& work, const tile::Tile& out, Value column,
                const std::function<void(const RowRange&, const tile::Tile&)>& write);
void write_lse(const tile::Team& team, const Assignment& work, const OnlineSoftmax::Totals& totals,
               const tile::Layout& scores);

// The index in Role::Parts and Role::PartLse of a row of the job's tile.
tile::Index part_index(const Assignment& work, Value row);

// The LDS in which a batch-invariant kernel keeps its folded output, if its registers are too few.
int folded_bytes(const Spec& spec);

// The result of the segments so far, under batch invariance.
class FoldedRows {
 public:
  // With `lds`, of folded_bytes(), the output is there between two segments and not in registers.
  FoldedRows(const tile::Team& team, const tile::Layout& scores, const tile::Layout& output,
             Value lds);

  ir::Carried carried();
  // Without `out`, the part is a logit that has no value.
  void add(const tile::Tile& top, const tile::Tile& rest, const tile::Tile* out);
  // These go around add(). The last needs no put_away().
  void fetch();
  void put_away() const;
  const tile::Tile& output() const { return output_; }
  OnlineSoftmax::Totals totals() const;

 private:
  int offset_of(int slot) const;

  const tile::Team& team_;
  Value lds_;  // this thread's
  tile::Layout rows_;
  std::vector<Fold> folds_;
  tile::Tile output_;
};

}  // namespace rocke::attention
