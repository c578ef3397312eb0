// Which rows of which sequence a workgroup works on. A sequence is cut here to the part that the
// tensors hold, so nothing that follows can reach outside one. What is cut off still counts towards
// the positions of the rest.
#pragma once

#include "kernels/attention/arguments.h"

namespace rocke::attention {

// A tile of queries, or of keys.
enum class Side : uint8_t { Queries, Keys };

// Rows [start, start + length) of a tensor's axis of tokens.
struct Span {
  Value start, length;
  // The sequence's rows that lie outside the tensor, the block table or the range of keys. Left
  // out where none can.
  Value cut_before = {}, cut_after = {};
  Value backwards = {};  // if the next start is before its own, which leaves it empty

  // A row's number in the whole sequence.
  Value uncut(Value row) const { return cut_before ? row + cut_before : row; }
};

struct Sequence {
  Value index;  // among the sequences
  Value batch;  // along the first axis of q: the same, or 0 if they are ragged
  Span queries, keys;
  Value exists = {};       // false for tokens of no sequence; given only by find_sequence
  Value first_entry = {};  // in a flat block table

  // The token of the other side that the first of `side` is level with. The last two are level.
  Value shift(Side side = Side::Queries) const;
};

// The page that an entry of a sequence's block table names, and whether the cache has it.
struct Page {
  Value index, exists;
};
Page page_at(const Arguments& arguments, const Sequence& sequence, Value entry);
// The same in two halves, so that a loop need not wait for the load.
Value table_entry(const Arguments& arguments, const Sequence& sequence, Value entry);
Page page_named(const Arguments& arguments, Value number);

struct Job {
  Sequence sequence;
  Value head, kv_head;  // `head` is the first, if there are several
  Value tile;           // within the sequence
  Value first_tile;     // the sequence's, among all ragged ones; else 0
  Value first_row;
  Value rows;  // of the sequence: its tokens, times the heads that are packed
  Value split, part;
  Value first_key = {}, end_key = {};  // if the device divided the keys
  // Where its first row goes in Role::Parts, if there is such. With `partial`, it goes there only
  // if that holds, and else to the output.
  Value slot = {}, slot_row = {}, partial = {};
  Value first_slot = {}, slots = {};  // of all the tile's parts, under balance=shares
};

// The ragged sequence with `number` before it. The tokens before the first sequence and after the
// last count as two more. `number` is the same in the whole wave, unless `by_lane`.
Sequence sequence_at(const Arguments& arguments, Value number, bool by_lane = false);

// The ragged sequence that holds `position`, where one that starts at token t, with n before it,
// starts at place(t, n). The other side of the two extra ones is empty. Gives that place too. Whole
// waves must call it.
std::pair<Sequence, Value> find_sequence(const Arguments& arguments, Side side, Value position,
                                         const std::function<Value(Value, Value)>& place);

// The padding is cut off, and so still counts towards positions.
void keep_to_range(const Arguments& arguments, Sequence& sequence);

// Builds `work` for this workgroup's jobs. Each tile has `parts` of them for each split. For
// `mailbox`, and for the configurations that give a workgroup several jobs, see balance.h.
void for_each_job(const Arguments& arguments, const Config& config, Side side, int parts,
                  const ir::Carried& carried, const std::function<void(const Job&)>& work,
                  Value mailbox = {});

// Persistent workgroups that share a compute unit.
inline int resident_workgroups(const Config& config) { return config.min_waves == 4 ? 2 : 1; }

// Sets the problem's tiles and their order to match, and gives the number of workgroups. Told how
// many persistent ones the GPU holds, it evens out their last rounds.
double count_jobs(Problem& problem, const Config& config, Side side, int parts, int resident = 0);

}  // namespace rocke::attention
