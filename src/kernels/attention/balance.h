// Work on a paged cache is divided by the lengths on the device, which the host never reads.
//
// Shares suit few queries, whose time is that of reading the cache. All tiles' steps lie end to end
// on a line, each tile after a gap that stands for the cost of starting it. The line is cut into
// equal shares, and one workgroup for each KV head takes each. It finds its place by itself:
//
//   tiles    |  0 0 0 0 0 0 0 0 0 0 0 0 0 0  |  1 1  |  2 2 2  |  3 3 3 3 3 3 3 3 3  |
//   shares   |   first    |   second   |    third    |   fourth    |      fifth      |
//
// A tile that lies in several shares is merged afterwards. Only one such can begin in a share, so
// the workspace has two slots for each share, whatever the lengths are. Short tiles are not cut.
//
// A list suits many queries, where workgroups that run together should read the same keys. A small
// kernel lists the tiles, longest first, and splits those that would hold up the rest. Workgroups
// take the jobs in that order: one each, or as many as they come to if they are persistent.
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

// Under batch invariance each run of this many keys, counted from a sequence's first, has a softmax
// of its own. Their results are folded in order, by a workgroup or by the merge.
inline constexpr int kSegment = 1024;

// What a sequence gives a pass to do. The batch ends at the first whose queries run backwards, and
// the tokens from its start on are of no sequence. So no token is in two, whatever the starts are.
struct SequenceWork {
  Sequence sequence;
  Value rows;
  Value tiles;       // none if it is another pass's
  Value first, end;  // of the keys that any of its queries sees
};
// `number` is as for sequence_at, but with `by_lane` each lane may have its own.
SequenceWork work_of_sequence(const Arguments& arguments, const Config& config, Value number,
                              bool by_lane);
// The first lane of the wave in which a condition holds, or else kMaxLength.
Value first_lane(Value condition);

void for_each_share(const Arguments& arguments, const Config& config, int parts,
                    const ir::Carried& carried, const std::function<void(const Job&)>& work);

// The first row of the list holds the number of its entries, and a count of the jobs handed out.
// Each later one is a tile or a part of one, for all heads.
enum ListWord : uint8_t { kListed = 0, kHandedOut = 1 };
enum EntryWord : uint8_t { kNumber, kTile, kFirstKey, kEndKey, kPartRow, kEntryWords = 8 };

// Persistent workgroups ask for their next job when their producers are done with one, and pass its
// number to the other waves through LDS. This comes before the workgroup's first barrier. It is
// empty for other configurations.
Value allocate_mailbox(ir::Builder& builder, const Config& config);
void for_each_listed(const Arguments& arguments, const Config& config, int parts, Value mailbox,
                     const ir::Carried& carried, const std::function<void(const Job&)>& work);

}  // namespace rocke::attention
