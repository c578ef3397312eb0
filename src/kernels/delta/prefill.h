// The gated delta rule over whole sequences, a chunk of tokens at a time. With G the running sum of
// g within a chunk, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before the chunk:
//
//   changes = (I + beta D K K' below the diagonal)^-1 beta (V - exp(G) K S)
//   out     = scale (exp(G) Q S + (D Q K') changes)
//   S       = exp(G[last]) S + K' (D[last] changes)
//
// The family delta_chunks works out what does not depend on S, for all chunks at once. The family
// delta_scan then takes S through the chunks of a sequence.
//
// With a gate for each channel of the keys, G has that axis too. D is then inside the sums of K K'
// and Q K' (see channel_decays.h), and delta_chunks also leaves exp(G) K, exp(G) Q and D[last] K.
//
// The operands of those products have 16 bits. Where they would overflow, flush or cancel, the scan
// takes that chunk a token at a time in f32. delta_chunks asks for this with NaN in kOfKeys, or
// with gates by channel in its first matrix.
#pragma once

#include "kernels/operation.h"
#include "kernels/signature.h"
#include "tile/mma.h"

namespace rocke::delta {

const Family& chunks_family();
const Family& scan_family();

inline constexpr int kChunk = 32;
inline constexpr int kWaveValues = 16;  // the columns of S that one wave keeps
inline constexpr int kMostKeys = 256;

// What a chunk leaves for the scan. Its matrices are the inverse times beta, and then D Q K' times
// scale. Its factors are these rows, with a column for each token.
enum Factor : uint8_t { kOfKeys, kOfQueries, kOfChanges, kOfState, kFactors };
// Its gates are what it takes to go by tokens, in rows of the same shape: what k and q are
// multiplied by, beta, and exp(g).
enum Gate : uint8_t { kKeyScale, kQueryScale, kBeta, kDecay };
// With gates by channel, these take the place of its factors, beside exp(G[last]). They are k and
// q, normalised and decayed since the chunk's start, and k until its end.
enum DecayedTile : uint8_t { kKeysSince, kQueriesSince, kKeysUntil, kDecayedTiles };

struct ChunksSpec {
  DType dtype = DType::BF16, g = DType::F32, beta = DType::F32;
  bool packed = false;  // the sequences are end to end, and `starts` says where
  bool normalize = false;
  int pieces = 0;  // if g has an axis of keys: the pieces of kChunk that hold them
};

// What the dispatcher or the user chooses.
struct Config {
  int waves = 4;  // of the scan
};

struct ScanSpec {
  int waves = 4;
  DType dtype = DType::BF16;
  int keys = 128;  // a multiple of kChunk that holds them
  bool packed = false;
  bool initial = false, final = false;  // whether there is such a state
  bool by_channel = false;
  DType g = DType::F32;  // if so, it is read where the scan goes by tokens
};

inline std::vector<Setting> settings_of(Config& config) { return {{"waves", config.waves}}; }
std::vector<Setting> settings_of(ChunksSpec& spec);
std::vector<Setting> settings_of(ScanSpec& spec);

// The tensors of tokens are [batch, tokens, heads, ...], and packed sequences share batch 0.
Signature signature_of(const ChunksSpec& spec);
Signature signature_of(const ScanSpec& spec);

// The 16-row atom for a type.
const Atom& atom_for(DType dtype, const Target& target);

void check_scan(const ScanSpec& spec);

// What the ops over whole sequences share.
inline bool is_packed(const Call& call) { return call.has("cu_seqlens"); }
int64_t sequence_count(const Call& call);
// Checks the five tensors of tokens, cu_seqlens and initial_state.
void check_sequences(const Call& call);
// `tensor` as a dense one of this type.
TensorArg dense_as(Planner& planner, const TensorArg& tensor, DType dtype, bool saturate = false);
// Whether a tensor of tokens can be read as Sequence::rows does.
bool has_near_rows(const TensorArg& tensor);

// The tokens of one sequence, and the first of the places that its chunks have in the workspace.
struct Sequence {
  ir::Value batch, start, length, first_place;

  ir::Value address(const tile::TensorView& tensor, ir::Value token, ir::Value head) const;
  // [tokens, dim] of one head, whose rows are whole runs of 16 bytes.
  tile::TensorView rows(const tile::TensorView& tensor, ir::Value head, ir::Value dim) const;
};

// The parameters that both kernels start with.
class Sequences {
  const Parameters& p_;
  int chunk_;

 public:
  explicit Sequences(const Parameters& p, int chunk = kChunk) : p_(p), chunk_(chunk) {}

  // Starts are clamped to the tensor, so wrong ones cause no stray access.
  Sequence at(ir::Value index) const;
  // The one that has this place.
  ir::Value index_holding(ir::Value place) const;
  Sequence holding(ir::Value place) const { return at(index_holding(place)); }
  // [chunks * 2 kChunk, kChunk] and [chunks * kFactors, kChunk], from a place of a head of v.
  tile::TensorView matrices(ir::Value head, ir::Value place, ir::Value chunks) const;
  tile::TensorView factors(ir::Value head, ir::Value place, ir::Value chunks) const;
  // Those of one chunk. They follow the factors of all heads.
  tile::TensorView gates(ir::Value head, ir::Value place) const;
  // With gates by channel: [chunks * kDecayedTiles * kChunk, padded keys], and each chunk's decays,
  // which are [chunks * pieces, kChunk] for keys that are padded to so many pieces.
  tile::TensorView decayed(ir::Value head, ir::Value place, ir::Value chunks, int pieces) const;
  tile::TensorView decays(ir::Value head, ir::Value place, ir::Value chunks, int pieces) const;

  ir::Value count = p_["sequences"], tokens = p_["tokens"], places = p_["places"];
  ir::Value heads = p_["heads"], group = p_["group"];  // of v: in all, and for each head of k
  ir::Value keys = p_["keys"];

 private:
  tile::TensorView of_chunks(ir::Value base, int rows, ir::Value head, ir::Value place,
                             ir::Value chunks, int columns = kChunk) const;
};

}  // namespace rocke::delta
