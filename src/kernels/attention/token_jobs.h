// balance=tokens suits a small step of decoding, whose time is that of a chain of dependent loads
// and instructions. Each token and KV head has `splits` clusters of workgroups to itself:
//
//   grid   x: KV head, place in the cluster     y: token, tile of its heads     z: cluster
//
// The sequence's length says how many of them work. A short one has one workgroup, which merges
// nothing. A longer one has one cluster, which merges in LDS, and the longest have several. The
// steps of the keys are dealt to all their waves in turn.
//
// With `ahead`, a workgroup guesses while the kernel before it still runs. It takes token t for the
// only query of sequence t, reads that one's length and table as they are, and brings those keys to
// L2. Any values are safe, since all are clamped. After the wait it reads them again, beside its
// first real loads, and starts over if any has changed:
//
//   length, table, prefetch  | wait |  q, k, v, keys, length, table  ->  the same?  ->  attend
#pragma once

#include "kernels/attention/jobs.h"

namespace rocke::attention {

inline constexpr int kMostTokenTiles = 65535;

// The steps that one wave takes.
struct Turns {
  Value first, stride;
  Value appends;  // whether its workgroup is the one of its tile that takes the new keys
};

// How a workgroup stands to the others of its tile.
struct Spread {
  Value counter;          // which of its head's counters of tickets is the tile's
  Value works = {};       // under balance=tokens, as are the next two
  Value in_cluster = {};  // whether its whole cluster does
  Value rank = {};
};

// It has no words if the kernel does not guess.
struct Guess {
  std::vector<Value> words;  // that the job was made from
  std::function<std::vector<Value>()> read_again;
  Value position;  // from Role::Positions, if there is such
  Value unusual;   // the words say that the token is not the only query of its sequence
};

struct TokenJob {
  Job job;
  Turns turns;
  Spread spread;
  Guess guess;
};

// It leaves no line in a cache that an earlier kernel's writes may not reach.
Value read_past_caches(const tile::TensorView& view, const tile::Index& at);

// `prepare` comes first, and touches no global memory.
// With a guess, `work` waits for the earlier kernels itself, and gives whether to start over.
void for_own_token(const Arguments& arguments, const Spec& spec,
                   const std::function<void()>& prepare,
                   const std::function<Value(const TokenJob&)>& work);

// Of the decode kernel.
int decode_lds(const Spec& spec, const Target& target);
// The clusters that would work on a sequence of so many steps, if `splits` allowed.
int64_t most_clusters(const Config& config, int64_t steps);

}  // namespace rocke::attention
