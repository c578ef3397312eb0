// What fixes an attention kernel. All the families of this folder share one spec and one list of
// arguments, and use the parts that they need.
#pragma once

#include "ir/kernel.h"
#include "kernels/common/checks.h"
#include "kernels/common/optional_tensor.h"
#include "tile/pipeline.h"

namespace rocke::attention {

// The axes of each tensor, as the kernels index them.
enum class Role : uint8_t {
  // [batch, head, token, dim]. Ragged sequences share batch 0, and a cache has pages for batches.
  Q,
  K,
  V,
  Out,
  Dout,
  Dq,
  Dk,
  Dv,
  DkParts,  // in f32, with a head for each split of each KV head
  DvParts,
  KCache,
  VCache,
  Lse,     // [batch, head, token, 1]
  Stats,   // [batch, 2 * head + i, pair, token]; see statistics.h
  Bias,    // [sequence, head, query, key]
  Blocks,  // as Bias, by blocks
  Slopes,  // [sequence, head]
  Sinks,   // [head]
  KScale,  // likewise
  VScale,
  StartsQ,  // [sequence + 1]
  StartsK,
  Lengths,  // [sequence]
  Table,    // [sequence, page]
  Lists,    // [batch, head, tile, 1 + steps]: the count of a tile's key tiles, then which they are
  Seen,     // [sequence, KV head, key]: whether the bias leaves any query to see the key
  Parts,    // [slot, head, row, dim]: the output of a job that has only some of the keys
  PartLse,  // likewise, with its lse as two terms: a logit and the rest
  Merges,   // [tile that was split, 4]; see merge.h
  DqSums,   // [batch, head, tile, elements], in the order of the registers that add to it
  Cos,      // [position, pair]
  Sin,
  QScale,       // [batch, head, token, 1]
  KTokenScale,  // [page, head, token]
  VTokenScale,
  PageStarts,  // [sequence + 1]: where its entries start in the table, whose rows are then all one
  Indices,     // [token, n]: the keys that a query sees
  Slots,       // [token]: page * page_size + the row within the page
  KeyRanges,   // [sequence, 2]: its first key, and the one after its last
  Positions,   // [batch, token]: its row of Cos and Sin
  QNorm,       // [1, dim]: the weight of an RMS norm of each head
  KNorm,
  NewK,  // as K, of the queries' tokens, if the decode kernel adds them to the cache
  NewV,
  Dlse,   // as Lse
  Seeds,  // [sequence], of dropout
  Offsets,
  KeyLists,   // as Lists, for tiles of keys
  Bounds,     // [batch, KV head, 3, tile]; see backward_sums.h
  WorkTable,  // a table of i32 in the workspace, which says what each workgroup does
};
inline constexpr size_t kRoles = static_cast<size_t>(Role::WorkTable) + 1;

std::string_view name(Role role);
int rank(Role role);

template <class T>
struct ByRole : std::array<T, kRoles> {
  T& operator[](Role role) { return this->at(static_cast<size_t>(role)); }
  const T& operator[](Role role) const { return this->at(static_cast<size_t>(role)); }
};

using RoleForm = OptionalTensor;

// How the keys of a cache are divided among workgroups; see balance.h.
enum class Balance : uint8_t {
  No,      // the host gives every tile the same number of splits
  Shares,  // each workgroup takes an equal run of the steps of all sequences
  Whole,   // likewise, but no tile's keys are split
  List,    // a small kernel lists the jobs
  Tokens,  // each token has workgroups of its own, and its length says how many of them work
};

// The part of a spec that the dispatcher or the user chooses.
struct Config {
  tile::Shape tile{64, 64};  // the rows that a workgroup keeps, and those that pass by in a step
  int atom = 16;             // the rows of one wave's atom, or 64 for wgmma
  tile::PipelineOptions pipeline;
  int part = 0;         // the most columns of a result that a workgroup computes; 0 for all
  bool in_lds = false;  // whether the rows that it keeps are in LDS and not in registers
  bool persistent = false;
  int band = 8;  // heads whose tiles are taken together
  int min_waves = 0;
  int waves = 0;      // of a workgroup, where the tile leaves that open
  bool pack = false;  // whether the query heads of one KV head share a tile
  int splits = 1;     // of the keys; a run-time argument, so a spec always has 1
  // The forward pass alone takes these.
  Balance balance = Balance::No;
  int few = 0;     // sequences of up to this many queries have a pass of their own
  int slices = 0;  // waves that share the keys of a tile, in the decode kernel or the merge
  bool one_launch = false;  // the last workgroup of the decode kernel to finish a tile merges it
  bool appends = false;     // the decode kernel also does the work of append_kv
  int ahead = 0;            // steps of a wave that it prefetches while the kernel before it runs
  int turns = 0;            // under balance=tokens, the steps of a wave that are worth no split
  bool speculate = false;   // weights come first, and maxima only if those turn out too large
  bool tma_store = false;   // TMA writes the output, while the waves go on to their next job
  bool hold = false;        // the specialized schedule's queries go on from LDS to registers
  bool raw = false;         // 8-bit keys and values reach the registers of the products as they are
  bool latent = false;      // the values are the keys' first columns, and are read once with them
  bool bias_ring = false;   // TMA brings the bias to LDS; see bias_ring.h
  bool fused = false;       // whether the backward pass over keys also sums dq
  // The backward pass alone takes these too.
  bool separate = false;  // dk and dv have workgroups of their own
  bool together = false;  // the passes over keys and queries share a launch
  bool woven = false;     // one wave's vector work is placed between its products
  bool ordered = false;   // the fused pass sums dq in integers, whose order does not matter
};

struct Spec {
  Config config;
  ByRole<RoleForm> tensors{};
  std::array<int, 2> dims{};  // of q and k, and of v
  int pairs = 0;              // of a head's elements, that are rotated
  int passes = 1;             // over heads, whose loads a wave of the append kernel has in flight
  bool softcap = false;
  bool any_scale = false;  // it may be zero or negative
  bool interleaved = false;
  bool by_slot = false;      // the table's entries are slots of the cache, and not pages
  bool invariant = false;    // a row's bits depend on nothing but its query and its keys
  bool redo = false;         // it follows the fused pass, and does nothing unless that was unsound
  bool bias_by_key = false;  // all rows of a tile have the same bias, in a dense batch
  bool dropout = false;

  bool has(Role role) const { return tensors[role].present; }
  // Of 16 bits, or f32: that of the queries, or of the output if they have 8 bits.
  DType dtype() const {
    return tensors[is_fp8(tensors[Role::Q].dtype) ? Role::Out : Role::Q].dtype;
  }
  bool specialized() const { return config.pipeline.schedule == tile::Schedule::Specialized; }
  // Whether a tensor of 8 bits is widened on its way to LDS. Queries of 8 bits never are, and their
  // product with keys of the same type is one of 8 bits.
  bool widens(Role role) const;
  // A head size as tiles hold it.
  int padded(int dim) const;
  // As much of that as a product covers.
  int multiplied(int dim) const;
  // The columns of a result that one workgroup computes, and the workgroups that it takes.
  int part(int dim) const;
  int parts(int dim) const;
  int threads(const Target& target) const;
};

inline constexpr int kMaxDim = 576;
inline constexpr int kMaxBackwardDim = 256;
inline constexpr int kMaxSplits = 256;
inline constexpr int kMaxShares = 4096;

// "attention_bf16_d128_256x64"
std::string kernel_name(std::string_view stem, const Spec& spec);

std::vector<Setting> settings_of(Config& config);
std::vector<Setting> settings_of(Spec& spec);

// Range-checks every field. The tensors of `needed` must be there.
void check_spec(const Spec& spec, const Target& target, std::initializer_list<Role> needed);
void check_lds(int bytes, const Target& target);

// The deepest atom of the config's height that divides a product of `n` columns and depth `k`.
const Atom& atom_for(const Spec& spec, const Target& target, DType type, int n, int k);
// The scores of a tile, and a product that takes such scores as its `a` and has `columns` columns.
tile::MmaLayouts score_product(const Spec& spec, const Target& target, int dim);
tile::MmaLayouts weighted_product(const Spec& spec, const Target& target,
                                  const tile::Layout& scores, int columns);

// A stream of tiles of `shape` from the rows of a tensor.
tile::Stream stream_of(const Spec& spec, Role role, tile::Shape shape,
                       std::optional<tile::Layout> reader, tile::Supply supply);
// The streams of the rows that pass by, of those that a workgroup keeps, and of the `b` of a
// weighted product.
tile::Stream passing_stream(const Spec& spec, Role role, const tile::MmaLayouts& scores, int dim);
tile::Stream kept_stream(const Spec& spec, Role role, const tile::MmaLayouts& scores, int dim);
tile::Stream weighted_stream(const Spec& spec, Role role, const tile::MmaLayouts& product,
                             tile::Supply supply);
// Each stream has a ring of its own, with the same index.
tile::PipelinePlan plan_pipeline(const Spec& spec, const Target& target,
                                 std::vector<tile::Stream> streams);

}  // namespace rocke::attention
