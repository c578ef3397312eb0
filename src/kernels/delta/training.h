// The gated delta rule for training: its backward pass, and a forward pass on the same kernels.
//
// Take a chunk, with q and k normalised and q scaled. G is the running sum of g, D[i, j] is
// exp(G[i] - G[j]) for j <= i, and S is the state before the chunk. N is D K K' below the diagonal.
// A token's error E is v less what the state predicts of it, and the state changes by k beta E.
// Z is the gradient of the state after the chunk, and W is that of beta E. One matrix serves both:
//
//   H = N (I + beta N)^-1        P = D Q K'        e = exp(G)        l = D[last]
//
//   forward                                backward
//   X   = V - e K S                        X = P' dO + l K Z
//   E   = X - H beta X                     W = X - H' beta X
//   S   = e[last] S + K' l beta E          Z = e[last] Z + Q' e dO - K' e beta W
//   out = e Q S + P beta E
//
// The forward pass by itself takes beta E as (I + beta N)^-1 beta X.
//
// Neither side needs the other, so the backward pass runs them side by side, and nothing has to be
// kept from the forward pass. Its launches are:
//
//   delta_solve       H, P and the factors, of all chunks at once
//   delta_sweep       S and E from first chunk to last, and Z and W from last to first
//   delta_gradients   all gradients from those, of all chunks at once
//
// These products have operands of 16 bits. Where that does not do, a kernel raises a flag for its
// sequence and head of k. The kernels of training_tokens.cpp follow, and redo what is flagged in
// f32. They alone serve f32 inputs and gates by channel.
#pragma once

#include "kernels/delta/prefill.h"
#include "tile/pipeline.h"

namespace rocke::delta {

const Family& solve_family();
const Family& sweep_family();
const Family& gradients_family();
const Family& columns_family();
const Family& rows_family();
const Family& finish_family();

// For gated_delta_rule_backward, and for gated_delta_rule with `training`.
bool has_training_chunks(const Call& call);
std::vector<Candidate> training_candidates(const Call& call, const Machine& machine);
void plan_training(const Call& call, const Settings& config, Planner& planner);

inline constexpr int kMostTrainedValues = 1024;
inline constexpr int kHeadGrain = 64;  // a spec's head sizes are multiples of it

// All six families take this spec.
struct TrainingSpec {
  DType dtype = DType::BF16, g = DType::F32, beta = DType::F32;
  int keys = 128, values = 128;
  std::array<int, 2> padding{};  // by how many those exceed the heads' sizes
  int chunk = 0;                 // its tokens, or 0 to go a token at a time
  int waves = 4;                 // of the sweep
  bool backward = true;
  bool packed = false, normalize = false, by_channel = false;
  bool initial = false;
  bool final = false;    // the last state is wanted, or going backward, its gradient is given
  bool guarded = false;  // only what is flagged is to be done

  // f16 has too little range for operands as they come. So the solve leaves normalised copies of q
  // and k, and the others multiply what flows each way by a power of two.
  bool narrow() const { return dtype == DType::F16; }
};

std::vector<Setting> settings_of(TrainingSpec& spec);
TrainingSpec checked_spec(const Settings& settings, const Target& target, bool chunked);

// What a kernel's workgroups are like, for its launch.
struct Shaped {
  Signature signature;
  int threads;
};
Shaped solve_shape(const TrainingSpec& spec, const Target& target);
Shaped sweep_shape(const TrainingSpec& spec, const Target& target);
Shaped gradients_shape(const TrainingSpec& spec, const Target& target);
Shaped tokens_shape(const TrainingSpec& spec);

// The sizes, and those of `names` that the spec has. With `maps`, TMA can read them.
Signature training_signature(const TrainingSpec& spec, std::initializer_list<const char*> names,
                             std::initializer_list<const char*> maps = {}, int factor_rows = 8);

// The keys that one workgroup of delta_gradients takes. With more, delta_finish joins the parts.
int key_block(const TrainingSpec& spec, const Target& target);
// The lines of the state that a workgroup takes by tokens, if they are so long.
int token_lines(int length);
inline constexpr int kFinishTokens = 8;  // that a workgroup of delta_finish takes at a time

// The rows of a chunk's factors, which have a column for each token. Since q and k are read as they
// are given, their inverse lengths nq and nk are in here. But for f16, nq includes the scale.
enum ChunkRow : uint8_t {
  kRowBeta,
  kRowKeySince,    // -e nk
  kRowKeyUntil,    // l nk
  kRowQuerySince,  // e nq
  kRowLasting,     // beta l nk
  kRowUndone,      // -beta e nk
  kRowDecay,       // e[last]
  kRowSum,         // G, as a power of two
  kSweepRows,
  kRowQuery = kSweepRows,  // nq
  kRowKey,                 // beta nk
  kRowQueryInverse,        // the inverse lengths of the inputs themselves
  kRowKeyInverse,
  kChunkRows
};

// The words that each sequence has for each head of k. All but the first are for f16: the bits of
// the largest magnitude in an f32.
enum Status : uint8_t {
  kFlagged,
  kMostValue,
  kMostGradient,
  kMostBeta,
  kLongestKey,
  kLongestQuery,
  kMostTokenValue,  // as kMostValue and kMostGradient, without the state that is given
  kMostTokenGradient,
  kStatusWords
};

// The parameters of one of these kernels, as one workgroup sees them.
class Operands {
 public:
  using Value = ir::Value;

  Operands(ir::Builder& b, const TrainingSpec& spec, const Signature& signature);
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;

  // [tokens, dim] of a head, in a tensor of [batch, tokens, heads, dim].
  tile::Window of_tokens(const char* name, Value head, Value dim, const tile::Point& origin,
                         tile::Shape shape) const;
  // A matrix of these extents, in a tensor of [heads, places, rows, columns].
  tile::Window of_chunk(const char* name, Value head, Value chunk, const tile::Point& extents,
                        const tile::Point& origin, tile::Shape shape) const;
  // [values, keys] of a head, in a dense tensor of [sequences, heads, keys, values].
  tile::Window of_state(const char* name, Value head, const tile::Point& origin,
                        tile::Shape shape) const;
  // A token's g or beta as f32, or zero past the sequence's end.
  Value gate(const char* name, Value token, Value head) const;

  Value status(Status word) const;
  // Sets that word to the larger of it and these bits.
  void raise(Status word, Value bits) const;
  void flag_if(Value condition) const;
  // For f16: the power of two for kMostValue or kMostGradient. Otherwise nothing.
  Value gain(Status word) const;

  // Chooses the sequence and the head of k.
  void go_to(Value sequence_index, Value its_key_head);

  const TrainingSpec& spec;
  const Parameters p;
  const Sequences all;
  const Value values, key_heads, zero;
  Sequence sequence;
  Value index, key_head;
};

// A workgroup's product in which each wave has 16 rows, and `across` waves share those.
class Product : public tile::Mma {
 public:
  static tile::MmaLayouts layouts(const Target& target, DType dtype, tile::Shape block, int depth,
                                  int across = 1);
  Product(const tile::Team& team, DType dtype, tile::Shape block, int depth, int across = 1);

  // 16 rows, columns and terms, for a team of one wave.
  Product(const tile::Team& wave, DType dtype);

  // Sums as the left operand of another product.
  tile::Tile left(const tile::Tile& sums) const;
  // Adds the products of `depth` columns of a and b, to zeros if there are no sums.
  tile::Tile add(const tile::SharedTile& a, const tile::SharedTile& b, int depth,
                 std::optional<tile::Tile> sums = {}) const;
  // A layout in LDS that these products can read.
  tile::SharedLayout shared(tile::Shape shape, DType dtype) const;
  // A barrier, after which they can read what the team has stored there.
  void publish() const;

 private:
  const tile::Team& own_team_;
};

// TMA and a wave that only copies where there is TMA, with as many stages as fit beside `reserved`
// bytes. Elsewhere the next tiles wait in registers.
tile::PipelinePlan training_pipeline(const Target& target, const tile::Consumer& consumer,
                                     const std::vector<tile::Stream>& streams, int reserved);
// TMA copies whole boxes, so a packed sequence's last chunk comes with the next one's tokens. This
// puts zeros in their place. `left` counts the sequence's tokens from the chunk's first.
void clear_other_tokens(const tile::Team& team, const TrainingSpec& spec, ir::Value left,
                        const std::vector<tile::SharedTile>& tiles);

tile::Window turned(tile::Window window);
// The part of a tile from `origin` on. Its swizzle must be the same there.
tile::SharedTile part_from(tile::SharedTile tile, tile::Coord origin);
// Copies a tile out of LDS in runs of 16 bytes.
void copy_out(const tile::Team& team, const tile::SharedTile& from, const tile::Window& to);

// The tile itself if there is no factor.
tile::Tile scaled_by(const tile::Tile& tile, ir::Value factor);
// Has it computed by here. LLVM would put that off to its use, past a wait or a product's fence.
tile::Tile settled(const tile::Tile& tile);
tile::Tile zeros_in(const tile::Team& team, const tile::Layout& layout);
tile::Tile widened_to_f32(const tile::Tile& tile);
// Zeros but where an element's row less its column is `least` or more.
tile::Tile lower_part(const tile::Team& team, const tile::Tile& tile, ir::Value least);
// exp(G[row] - G[column]), from a row of G in LDS. Above the diagonal it may be anything.
tile::Tile decays_between(const tile::Team& team, const tile::SharedTile& factors, int row,
                          const tile::Layout& layout);
// A row of factors in LDS, with one for each row (axis 0) or each column (axis 1) of a layout.
tile::Tile factors_along(const tile::Team& team, const tile::SharedTile& factors, int row,
                         const tile::Layout& layout, int axis);
// One row of a chunk's tokens, of which every wave has all.
tile::Layout wave_of_tokens(const tile::Team& team, int chunk);
// The running sums of such a row.
tile::Tile running_sums(const tile::Team& team, const tile::Tile& row, bool reverse);

}  // namespace rocke::delta
