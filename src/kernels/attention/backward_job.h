// What the backward kernels share: the steps of a job, its masks, and the way of its results.
#pragma once

#include "kernels/attention/backward.h"
#include "kernels/attention/dropout.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"
#include "kernels/attention/statistics.h"

namespace rocke::attention {

// The tile that passes in a step: its first row, and the head of its queries.
struct Passing {
  Value position, head = {};
  Value partly_hidden = {};  // by a block mask
};

// Of a job's queries, in a column that fits `layout`.
tile::Tile statistic_of_rows(const tile::Team& team, const Arguments& arguments, const Job& job,
                             Statistic statistic, const tile::Layout& layout);

// A tile of one side, and the tiles of the other that it meets. A job on keys takes each of those
// from every query head of its group, and a split of it takes an equal share of these steps.
// Under a block mask, the steps are those of its list.
class BackwardJob {
 public:
  BackwardJob(const tile::Team& team, const Spec& spec, const Arguments& arguments,
              const Sweep& sweep, const Job& job);

  Passing at(Value step) const;
  // The same in two halves, so that a loop need not wait for the load from a list.
  Value entry(Value step) const;
  Passing at_entry(Value entry) const;
  bool lists() const { return spec_.has(Role::Blocks) && spec_.has(sweep_.list()); }
  // Whether the last queries come first. Under a causal mask, jobs that run side by side then read
  // the same ones, and meet in a die's small L2.
  bool descends() const { return keys_ && !lists() && spec_.config.woven; }
  // Of the kept tile, and of one that passes.
  RowRange kept_rows(int i) const;
  RowRange passing_rows(int i, const Passing& at) const;
  // A row with a statistic of the passing queries. `map` is for TMA.
  tile::Window statistics(Statistic statistic, const Passing& at, Value map) const;
  // Whether any passing query is there, which none is in the one step of a job that has no work.
  Value has_queries(const Passing& at) const;
  // Where this workgroup's columns of a result start. Left out for 0.
  Value first_column(int i) const;

  // TMA stops only at a tensor's end. This zeroes what it brought of the padding after a range of
  // keys, in a tile that starts at key `position`. Whole groups of four waves must call it.
  void clear_padding(const tile::SharedTile& tile, Value position) const;

  // Whole waves must ask.
  Value has_coarse_row() const;
  // Of the kept queries, in a column that fits `scores`.
  tile::Tile of_rows(Statistic statistic, const tile::Layout& scores) const {
    return statistic_of_rows(team_, a_, job, statistic, scores);
  }
  // Scores less the Top and the Rest of their queries.
  tile::Tile shifted(tile::Tile scores, const Passing& at) const;

  // Whether the band or a sequence's end hides any score of a step, or `always` holds; and -inf in
  // the places of those scores.
  Value is_cut(const Passing& at, Value always) const;
  tile::Tile cut(const tile::Tile& scores, const Passing& at) const;
  // `rare` is for a branch that most steps skip.
  Elements elements(const tile::Layout& scores, const Passing& at, bool rare = false) const;
  KeepMask keep_mask(const Dropout& dropout, const tile::Layout& scores, const Passing& at) const;

  // Scales a gradient, and stores it or this split's part of it.
  void write(const RowWriter& writer, int i, const tile::Tile& sums) const;

  const Job& job;
  Value first, end;  // of the passing side
  Value steps;       // at least 1

 private:
  Value varying_zero(const Passing& at) const;
  Value listed(Value index) const;
  // Whether splits take steps in turn. They then have few heads each, whose sums of dq stay in L2.
  bool deals_steps() const { return spec_.config.fused; }

  const tile::Team& team_;
  const Spec& spec_;
  const Arguments& a_;
  Sweep sweep_;
  bool keys_;
  Band band_;
  Value last_row_;
  Value start_;       // the position of step 0, unsplit
  Value first_step_;  // of a split
};

// Eight threads on each row, with 16 bytes of a 16-bit type each.
tile::Layout by_eights(int rows, int columns, int threads);

// A sequence of a dense batch, within its range of keys if it has one.
Sequence dense_sequence(const Arguments& arguments, Value batch);
// As for_each_job, without the tiles of keys that are past their range.
void for_each_own_job(const Arguments& arguments, const Spec& spec, const Sweep& sweep,
                      const ir::Carried& carried, const std::function<void(const Job&)>& work);

// For a launch with several sweeps: builds `work` once for each, under a test for whether this
// workgroup's job is of that sweep.
void for_each_sweep(const Arguments& arguments, const Spec& spec,
                    const std::function<void(size_t index, const Job& job)>& work);

// The kernel of backward_woven.cpp. A spec that it cannot run is a ValueError.
void check_woven(const Spec& spec, const Target& target);
void build_woven(const Arguments& arguments, const Spec& spec);

}  // namespace rocke::attention
