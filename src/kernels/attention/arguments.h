// The arguments of an attention kernel, as the host gives them and as the kernel sees them.
#pragma once

#include "kernels/attention/spec.h"
#include "kernels/operation.h"
#include "kernels/signature.h"

namespace rocke::attention {

using ir::Value;

// No sequence is longer, and a window's side of kUnlimited reaches past any. Sums of these fit i32.
inline constexpr int kMaxLength = 1 << 29;
inline constexpr int kUnlimited = 1 << 30;
// So far before the start that it sees nothing. Rows past the end take it.
inline constexpr int kBlindToken = -kUnlimited - kMaxLength;

// The leading bits of dropout's threshold, each of which is an argument; see dropout.h.
inline constexpr int kKeepBits = 8;

// A checked call. Its tensors have the axes of their roles.
struct Problem {
  int64_t batch = 0, heads = 0, kv_heads = 0;
  // Of a dense sequence, of all ragged ones, or that a block table holds.
  int64_t length_q = 0, length_k = 0;
  int64_t left = 0, right = 0;  // the window
  int64_t tiles = 0;            // of a dense sequence, or of all ragged ones
  int64_t splits = 0;
  int64_t fold = 0;  // 2 if a persistent workgroup takes a short tile with each long one, else 1
  // The order of the jobs; see jobs.cpp.
  int64_t band = 0, band_units = 0, last_band = 0, job_heads = 0, unfolded = 0;
  // A balanced pass takes the sequences of more than `least_rows` rows, up to `most_rows`. For the
  // rest, see balance.h.
  int64_t least_rows = 0, most_rows = INT32_MAX;
  int64_t grain = 0, workers = 0;
  int64_t merge_groups = 0, merge_blocks = 0;  // see merge.cpp
  bool invariant = false;
  int64_t pages = 0;
  int64_t bias_rows = 0, bias_columns = 0;
  int64_t positions = 0, pairs = 0;  // of the rotary tables
  int64_t key_parts = 0;             // the splits of dk and dv that are to be added up
  int64_t group = 0, page_size = 0, block_rows = 0, block_columns = 0;
  double norm_eps = 0, norm_offset = 0;
  double scale = 0, softcap = 0, k_factor = 0, v_factor = 0;
  double dropout = 0;
  int64_t seed = 0, offset = 0;  // unless they are tensors
  ByRole<std::optional<TensorArg>> tensors{};
  std::array<int, 2> dims{};
  bool interleaved = false;
  // If the table names single slots, the rows of a page of the cache; page_size is then 1. Else 0.
  int64_t cache_rows = 0;
  bool shared_kv = false;  // the values are the first columns of the keys

  bool has(Role role) const { return tensors[role].has_value(); }
  const TensorArg& operator[](Role role) const { return tensors[role].value(); }
  // What dropout multiplies the weights that it keeps by. It is 1 if it keeps none.
  double keep_scale() const { return dropout < 1 ? 1 / (1 - dropout) : 1; }
  // Of a sequence. The host cannot read ragged lengths, and takes a block table as full.
  double mean_queries() const;
  double mean_keys() const;
  // Tiles of `height` that cover `rows` rows of each dense sequence, or of all ragged ones.
  int64_t tiles_of(int64_t rows, int height) const;
  Spec spec(const Config& config) const;
  // With only these tensors, so that a small kernel is not compiled again for the others' sake.
  Problem only(std::initializer_list<Role> roles) const;
};

// A tensor that TMA reads, and the box of one copy.
struct Mapped {
  Role role;
  std::array<int, 2> box;
};

// Those of the rings, if TMA fills them.
std::vector<Mapped> mapped_tensors(const tile::PipelinePlan& plan, const std::vector<Role>& roles);

// Workgroups go along x. Too many are a ValueError.
LaunchPlan plan_launch(const Problem& problem, const Spec& spec, double workgroups, int block_size,
                       const std::vector<Mapped>& maps = {});

// A Problem inside the kernel. A tensor that the spec lacks is an empty view.
class Arguments {
  Parameters p_;

 public:
  // For `waits`, see Signature::declare.
  Arguments(ir::Builder& builder, const Spec& spec, const std::vector<Mapped>& maps = {},
            bool waits = true);

  const tile::TensorView& operator[](Role role) const { return p_.tensor(name(role)); }
  // The tensor map of a ring. It is empty unless TMA fills them.
  Value map(size_t ring) const;

  // One element: of a boolean tensor as i1; as f32; or an integer brought into [low, high] as i32.
  Value load(Role role, const tile::Index& at) const;
  Value real(Role role, const tile::Index& at) const { return convert(load(role, at), DType::F32); }
  Value clamped(Role role, const tile::Index& at, ir::Term low, ir::Term high) const;

  Value batch = p_["batch"], heads = p_["heads"], kv_heads = p_["kv_heads"];
  Value length_q = p_["length_q"], length_k = p_["length_k"];
  Value left = p_["left"], right = p_["right"];
  Value tiles = p_["tiles"], splits = p_["splits"], fold = p_["fold"], pages = p_["pages"];
  Value unfolded = p_["unfolded"];
  Divisor band = p_.divisor("band"), band_units = p_.divisor("band_units");
  Divisor last_band = p_.divisor("last_band"), job_heads = p_.divisor("job_heads");
  Divisor job_splits = p_.divisor("job_splits");
  Value bias_rows = p_["bias_rows"], bias_columns = p_["bias_columns"];
  Value positions = p_["table_rows"];
  Value norm_eps = p_["norm_eps"], norm_offset = p_["norm_offset"];
  Divisor group = p_.divisor("group"), page_size = p_.divisor("page_size");
  Divisor block_rows = p_.divisor("block_rows"), block_columns = p_.divisor("block_columns");
  Divisor cache_rows = p_.divisor("cache_rows");
  Value entries = p_["entries"];  // of a flat table
  Value least_rows = p_["least_rows"], most_rows = p_["most_rows"], workers = p_["workers"];
  Divisor grain = p_.divisor("grain");
  Divisor merge_groups = p_.divisor("merge_groups"), merge_blocks = p_.divisor("merge_blocks");
  Value key_parts = p_["key_parts"];
  Value scale = p_["scale"], softcap = p_["softcap"];
  Value k_factor = p_["k_factor"], v_factor = p_["v_factor"];
  // Of dropout. Each of keep_bits is 0 or -1.
  Value seed = p_["seed"], offset = p_["offset"], shared_seed = p_["shared_seed"];
  Value keep_scale = p_["keep_scale"], keep_rest = p_["keep_rest"];
  std::array<Value, kKeepBits> keep_bits;
};

// The condition of a branch that most steps of a loop pass by.
inline Value seldom(Value condition) {
  return condition.builder->op(ir::opcode("seldom"), {condition});
}

// Marks a value that is the same in all lanes, so that AMD keeps what follows from it in SGPRs.
inline Value scalarized(Value value) {
  return value.builder->target()->has(Feature::Amdgpu) ? uniform(value) : value;
}

}  // namespace rocke::attention
