#include <algorithm>
#include <cmath>

#include "kernels/attention/op.h"
#include "kernels/common/alignment.h"
#include "kernels/common/checks.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

constexpr int64_t kMaxHeads = 1 << 20;

class Reader {
 public:
  Reader(Call& call, Kind kind)
      : call_(call),
        kind_(kind),
        cached_(kind == Kind::Paged || kind == Kind::Append),
        backward_(kind == Kind::Backward || kind == Kind::Terms),
        ragged_(cached_ || call.has("cu_seqlens_q")) {}

  Problem read() {
    kind_ == Kind::Append ? read_append() : read_attention();
    if (std::max(p_.heads, p_.kv_heads) > kMaxHeads)
      fail("there are {} heads; the limit is {}.", std::max(p_.heads, p_.kv_heads), kMaxHeads);
    if (const int64_t most = std::max({p_.length_q, p_.length_k, p_.batch}); most > kMaxLength)
      fail("a batch or a sequence has {} entries; the limit is {}.", most, kMaxLength);
    return p_;
  }

 private:
  // Also of a port that this op lacks.
  const TensorArg* find(Role role) const {
    const bool offered = std::ranges::count(call_.operation().ports, name(role), &Port::name) > 0;
    return offered ? call_.find(name(role)) : nullptr;
  }

  // An axis of one element gets a stride of zero.
  TensorArg& keep(Role role, const TensorArg& tensor) {
    return p_.tensors[role].emplace(stretched(tensor, tensor.shape));
  }

  // The type of the call, of 16 or 32 bits. Without a tensor of it, that of the result may be
  // chosen.
  DType half_type(std::initializer_list<const char*> ports) const {
    for (const char* port : ports) {
      const DType type = call_[port].dtype;
      if (is_fp8(type) && narrow_allowed()) continue;
      if (!is_half(type) && type != DType::F32)
        fail<TypeError>("{} must be float16 or bfloat16, or float32, not {}.{}", port,
                        numpy_name(type),
                        narrow_allowed() ? " It may also be an 8-bit float." : "");
      return type;
    }
    const DType type = result_type(call_, DType::BF16);
    require_type("out", type, {DType::F16, DType::BF16});
    return type;
  }
  bool narrow_allowed() const { return kind_ == Kind::Forward || kind_ == Kind::Paged; }

  // A tensor of rows, under the name of `port`.
  const TensorArg& rows(Role role, std::string_view port, bool cache = false) {
    const int rank = cache || !ragged_ ? 4 : 3;
    const char* axes =
        cache     ? "[pages, page_size, kv_heads, dim]"
        : cached_ ? "[tokens, heads, dim]"
        : ragged_ ? "[tokens, heads, dim], since there is cu_seqlens_q"
                  : "[batch, seq, heads, dim], or [tokens, heads, dim] with cu_seqlens_q and "
                    "cu_seqlens_k";
    const TensorArg& tensor = require_rank(call_, port, rank, axes);
    const bool narrow = narrow_allowed() ? role != Role::Out && dtype_ != DType::F32 : cache;
    if (tensor.dtype != dtype_ && !(narrow && is_fp8(tensor.dtype)))
      fail<TypeError>("{} must be {} like the other inputs{}, not {}.", port, numpy_name(dtype_),
                      narrow ? ", or an 8-bit float" : "", numpy_name(tensor.dtype));
    ports_[role] = port;
    TensorArg& kept = keep(role, by_heads(rank == 3 ? with_axis(tensor, 0) : tensor));
    return kept = with_pitch(kept, 2, 3);
  }

  void output(Role role, std::string_view port, const Extents& shape) {
    call_.output(port, dtype_, shape);
    rows(role, port);
  }

  void require_same(Role one, Role other, std::initializer_list<int> axes,
                    std::string_view what) const {
    for (const int axis : axes)
      if (p_[one].size(axis) != p_[other].size(axis))
        fail("{} has shape {} and {} has shape {}, but their {} must be the same.", ports_[one],
             shape_text(call_[ports_[one]].shape), ports_[other],
             shape_text(call_[ports_[other]].shape), what);
  }

  void read_dims(int most) {
    for (const int i : {0, 1}) {
      const int64_t dim = p_[i == 1 && p_.has(Role::V) ? Role::V : Role::K].size(3);
      check_range(i == 0 ? "the head size" : "the values' head size", dim, 1, most);
      p_.dims.at(i) = static_cast<int>(dim);
    }
    p_.kv_heads = p_[Role::K].size(1);
  }

  const TensorArg& integers(Role role, std::string_view layout) {
    const TensorArg& tensor = call_[name(role)];
    require_index(name(role), tensor.dtype);
    const int64_t extra = role == Role::Lengths || role == Role::Table ? 0 : 1;
    if (role == Role::StartsQ && tensor.rank() == 1)
      p_.batch = std::max<int64_t>(tensor.size(0) - 1, 0);
    if (tensor.rank() != rank(role) || tensor.size(0) != p_.batch + extra)
      fail("{} has shape {}, but must be {}, and cu_seqlens_q says that the batch is {}.",
           name(role), shape_text(tensor.shape), layout, p_.batch);
    return keep(role, tensor);
  }

  void read_pages(Role cache) {
    p_.pages = std::min<int64_t>(p_[cache].size(0), INT32_MAX);
    p_.page_size = p_[cache].size(2);
    check_range("the page size", p_.page_size, 1, kMaxLength);
    if (find(Role::Slots) || find(Role::Indices))
      check_range("the number of slots in the cache", p_.pages * p_.page_size, 0, INT32_MAX);
  }

  // It becomes a table whose rows are all the same. Gives the number of its entries.
  int64_t read_flat_table() {
    integers(Role::PageStarts, "[batch + 1]");
    const TensorArg& table =
        require_rank(call_, "block_table", 1, "flat, since there is kv_indptr");
    require_index("block_table", table.dtype);
    return keep(Role::Table, stretched(table, {p_.batch, table.size(0)})).size(1);
  }

  void read_indices() {
    const TensorArg& indices = require_rank(call_, "indices", 2, "[tokens, n]");
    require_index("indices", indices.dtype);
    if (indices.size(0) != p_.length_q)
      fail("indices has shape {}, but must have a row for each of the {} tokens of q.",
           shape_text(indices.shape), p_.length_q);
    check_range("the number of indices of a token", indices.size(1), 0, kMaxLength);
    if (find(Role::Bias) || find(Role::Slopes))
      fail("indices cannot be combined with bias or alibi_slopes.");
    keep(Role::Indices, indices);
  }

  void read_sequences(Role cache) {
    if (!cached_ && ragged_ != call_.has("cu_seqlens_k"))
      fail("cu_seqlens_q and cu_seqlens_k go together. Give both or neither.");
    if (!ragged_) return;
    integers(Role::StartsQ, "[batch + 1]");
    if (p_.batch == 0 && p_.length_q > 0)
      fail("cu_seqlens_q describes no sequence, but there are {} tokens.", p_.length_q);
    if (!cached_) {
      integers(Role::StartsK, "[batch + 1]");
      return;
    }
    integers(Role::Lengths, "[batch]");
    read_pages(cache);
    const int64_t entries =
        find(Role::PageStarts)
            ? read_flat_table()
            : integers(Role::Table, "[batch, pages of a sequence], or flat with kv_indptr").size(1);
    if (entries == 0 && p_.length_q > 0)
      fail("block_table has no {} at least one entry, which may be -1.",
           p_.has(Role::PageStarts) ? "entries. Give it" : "columns. Give each sequence");
    p_.length_k =
        std::min<int64_t>(std::min<int64_t>(entries, kMaxLength) * p_.page_size, kMaxLength);
  }

  void read_key_ranges() {
    if (ragged_) fail("key_ranges needs a dense batch. cu_seqlens_k already gives each length.");
    require_index("key_ranges", call_["key_ranges"].dtype);
    require_shape(call_, "key_ranges", {p_.batch, 2});
    keep(Role::KeyRanges, call_["key_ranges"]);
  }

  // Stretches an optional tensor to `shape`.
  void broadcast(Role role, const Extents& shape, std::string_view layout) {
    using enum DType;
    const TensorArg* tensor = find(role);
    if (!tensor) return;
    require_type(name(role), tensor->dtype,
                 role == Role::Blocks ? std::vector{I1}
                 : role == Role::Bias ? std::vector{I1, F16, BF16, F32}
                                      : std::vector{F16, BF16, F32});
    require_broadcast(call_, name(role), shape, layout);
    if (const TensorArg whole = stretched(*tensor, shape); whole.elements() > 0) keep(role, whole);
  }

  double finite(std::string_view option, double absent) const {
    const double value = call_.get(option, absent);
    if (!std::isfinite(value)) fail("{} is {}, but must be finite.", option, value);
    return value;
  }

  void read_scales() {
    p_.k_factor = backward_ ? 1 : finite("k_factor", 1);
    p_.v_factor = backward_ ? 1 : finite("v_factor", 1);
    for (const Role role : {Role::KScale, Role::VScale}) {
      if (const TensorArg* given = find(role); cached_ && given && given->rank() == 3)
        fail("{} has shape {}, but must be [kv_heads]. Scales for each token go in {}.", name(role),
             shape_text(given->shape),
             name(role == Role::KScale ? Role::KTokenScale : Role::VTokenScale));
      broadcast(role, {p_.kv_heads}, "[kv_heads]");
    }
  }

  void read_token_scales(Role role, Role cache) {
    if (!find(role)) return;
    if (!is_fp8(p_[cache].dtype))
      fail<TypeError>("{} needs a {} of 8-bit floats, not {}.", name(role), ports_[cache],
                      numpy_name(p_[cache].dtype));
    const Extents shape = {p_[cache].size(0), p_.page_size, p_.kv_heads};
    require_rank(call_, name(role), 3, "[pages, page_size, kv_heads]");
    if (kind_ == Kind::Append) {
      require_type(name(role), find(role)->dtype, {DType::F32});
      require_shape(call_, name(role), shape);
    }
    broadcast(role, shape, "[pages, page_size, kv_heads]");
    if (p_.has(role)) keep(role, permuted(p_[role], {0, 2, 1}));
  }

  void read_query_scales() {
    Extents rows = call_["q"].shape;
    rows.pop_back();
    broadcast(Role::QScale, rows, ragged_ ? "[tokens, heads]" : "[batch, seq, heads]");
    if (p_.has(Role::QScale))
      keep(Role::QScale,
           by_heads(with_axis(ragged_ ? with_axis(p_[Role::QScale], 0) : p_[Role::QScale], -1)));
    p_.scale *= finite("q_factor", 1);
    if (!call_.get<bool>("quantize_q")) return;
    if (is_fp8(p_[Role::Q].dtype) || !is_fp8(p_[Role::K].dtype))
      fail<TypeError>("quantize_q needs a q of 16 bits and a {} of 8, not {} and {}.",
                      ports_[Role::K], numpy_name(p_[Role::Q].dtype),
                      numpy_name(p_[Role::K].dtype));
    if (find(Role::QScale))
      fail("quantize_q finds the scales of q itself, so q_scale cannot be an array.");
  }

  void read_masks() {
    const Extents window = call_.get<Extents>("window", {-1, -1});
    if (window.size() != 2 || window[0] < -1 || window[1] < -1)
      fail("window is {}, but must be (left, right), each a count of keys or -1 for no limit.",
           shape_text(window));
    const auto side = [](int64_t keys) {
      return keys < 0 || keys >= kMaxLength ? kUnlimited : keys;
    };
    p_.left = side(window[0]);
    p_.right = call_.get("causal", kind_ == Kind::Paged) ? 0 : side(window[1]);
    p_.scale = finite("scale", 1 / std::sqrt(p_.dims[0]));
    p_.softcap = finite("softcap", 0);
    if (p_.softcap < 0 || (p_.softcap > 0 && p_.softcap < 1e-20))
      fail("softcap is {}, but must be at least 1e-20, or 0 for none.", p_.softcap);

    p_.bias_rows = p_.length_q;
    p_.bias_columns = p_.length_k;
    if (const TensorArg* bias = find(Role::Bias); bias && ragged_) {
      p_.bias_rows = bias->rank() > 1 ? bias->size(-2) : 1;
      p_.bias_columns = bias->rank() > 0 ? bias->size(-1) : 1;
      if (std::min(p_.bias_rows, p_.bias_columns) == 0 && p_.length_q > 0 && p_.length_k > 0)
        fail("bias has shape {}, but must cover the queries and keys of the longest sequence.",
             shape_text(bias->shape));
    }
    broadcast(Role::Bias, {p_.batch, p_.heads, p_.bias_rows, p_.bias_columns},
              "[batch, heads, queries, keys]");
    for (int64_t* extent : {&p_.bias_rows, &p_.bias_columns})
      *extent = std::min<int64_t>(*extent, kMaxLength);
    broadcast(Role::Slopes, {p_.batch, p_.heads}, "[batch, heads]");
    broadcast(Role::Sinks, {p_.heads}, "[heads]");
    if (!find(Role::Blocks)) return;
    if (ragged_) fail("block_mask needs a dense batch. With cu_seqlens, pass a boolean bias.");
    Extents block = call_.get<Extents>("block_size", {128});
    if (block.size() == 1) block.push_back(block[0]);
    if (block.size() != 2)
      fail("block_size is {}, but must be one number or (queries, keys).", shape_text(block));
    for (const int64_t extent : block) check_range("block_size", extent, 1, kMaxLength);
    p_.block_rows = block[0];
    p_.block_columns = block[1];
    broadcast(
        Role::Blocks,
        {p_.batch, p_.heads, ceil_div(p_.length_q, block[0]), ceil_div(p_.length_k, block[1])},
        "[batch, heads, blocks of queries, blocks of keys]");
  }

  // A number under the name of `option`, or else a tensor.
  int64_t read_counter(const char* option, Role role) {
    const TensorArg* tensor = find(role);
    if (!tensor) return call_.get<int64_t>(option);
    if (call_.has(option)) fail<TypeError>("give {} or {}, not both.", option, name(role));
    require_index(option, tensor->dtype);
    if (tensor->rank() > 1 || (tensor->elements() != 1 && tensor->elements() != p_.batch))
      fail("{} has shape {}, but must have one entry, or one for each of the {} sequences.", option,
           shape_text(tensor->shape), p_.batch);
    if (p_.dropout > 0 && p_.batch > 0) keep(role, stretched(*tensor, {p_.batch}));
    return 0;
  }

  void read_dropout() {
    p_.dropout = call_.get<double>("dropout");
    if (std::isnan(p_.dropout) || p_.dropout < 0 || p_.dropout > 1)
      fail("dropout is {}, but must be from 0 to 1.", p_.dropout);
    p_.seed = read_counter("seed", Role::Seeds);
    p_.offset = read_counter("offset", Role::Offsets);
    if (!backward_) p_.v_factor *= p_.keep_scale();
  }

  void read_attention() {
    using enum Role;
    const char *k = cached_ ? "k_cache" : "k", *v = cached_ ? "v_cache" : "v";
    dtype_ = half_type({"q", k, v});
    if (const DType asked = backward_ ? dtype_ : call_.get("out_dtype", dtype_); asked != dtype_)
      fail<TypeError>("out_dtype must be {} like the inputs, not {}.", numpy_name(dtype_),
                      numpy_name(asked));
    rows(Q, "q");
    rows(K, k, cached_);
    rows(V, v, cached_);
    require_same(K, V, {0, 1, 2}, "axes before the last");
    require_same(Q, K, {3}, "head sizes");
    if (!ragged_) require_same(Q, K, {0}, "batch sizes");
    read_dims(backward_ ? kMaxBackwardDim : kMaxDim);
    if (const auto alias = cached_ ? call_["v_cache"].overlap : std::nullopt)
      p_.shared_kv = call_.operation().ports.at(alias->port).name == "k_cache";
    p_.batch = p_[Q].size(0);
    p_.length_q = p_[Q].size(2);
    p_.length_k = p_[K].size(2);
    p_.heads = p_[Q].size(1);
    if ((p_.heads == 0) != (p_.kv_heads == 0) || p_.heads % std::max<int64_t>(p_.kv_heads, 1) != 0)
      fail("q has {} heads, which is not a multiple of the {} heads of {}.", p_.heads, p_.kv_heads,
           ports_[K]);
    p_.group = std::max<int64_t>(p_.heads / std::max<int64_t>(p_.kv_heads, 1), 1);
    read_sequences(K);
    if (find(Indices)) read_indices();
    if (find(KeyRanges)) read_key_ranges();
    read_masks();
    read_scales();
    read_token_scales(KTokenScale, K);
    read_token_scales(VTokenScale, V);
    if (!backward_) read_query_scales();
    if (!cached_) read_dropout();

    Extents shape = call_["q"].shape;
    shape.back() = p_.dims[1];
    const Extents totals =
        ragged_ ? Extents{p_.heads, p_.length_q} : Extents{p_.batch, p_.heads, p_.length_q};
    if (backward_) rows(Dout, "dout");
    output(Out, "out", shape);
    if (call_.has("lse") || call_.get<bool>("return_lse")) {
      const TensorArg& lse = call_.output("lse", DType::F32, totals);
      keep(Lse, with_axis(ragged_ ? with_axis(lse, 0) : lse, -1));
    }
    if (!backward_) return;
    require_same(Out, Dout, {0, 1, 2, 3}, "shapes");
    if (const TensorArg* dlse = find(Dlse)) {
      require_type("dlse", dlse->dtype, {DType::F32});
      require_shape(call_, "dlse", totals);
      keep(Dlse, with_axis(ragged_ ? with_axis(*dlse, 0) : *dlse, -1));
    }
    if (kind_ == Kind::Terms) return;
    output(Dq, "dq", call_["q"].shape);
    output(Dk, "dk", call_["k"].shape);
    output(Dv, "dv", call_["v"].shape);
  }

  void read_append() {
    using enum Role;
    dtype_ = call_["k"].dtype;
    require_float("k", dtype_);
    rows(K, "k");
    rows(KCache, "k_cache", true);
    require_same(K, KCache, {1, 3}, "heads and head sizes");
    if (call_.has("v") != call_.has("v_cache"))
      fail("v and v_cache go together. Give both or neither.");
    if (call_.has("v")) {
      rows(V, "v");
      rows(VCache, "v_cache", true);
      require_same(K, V, {1, 2}, "tokens and heads");
      require_same(KCache, VCache, {0, 2}, "pages and page sizes");
      require_same(V, VCache, {1, 3}, "heads and head sizes");
    } else if (find(VScale) || find(VTokenScale) || call_.has("v_factor")) {
      fail("there is a scale for the values, but no v.");
    }
    read_dims(kMaxDim);
    p_.length_q = p_[K].size(2);
    find(Slots) ? read_slots() : read_sequences(KCache);
    read_scales();
    read_token_scales(KTokenScale, KCache);
    read_token_scales(VTokenScale, VCache);
    if (static_cast<float>(p_.k_factor) == 0 || static_cast<float>(p_.v_factor) == 0)
      fail("a cache holds its values divided by the scale, so that cannot be 0 in float32.");
    read_rotation();
    read_norms();
    read_new_queries();
  }

  void read_slots() {
    require_index("slots", call_["slots"].dtype);
    require_shape(call_, "slots", {p_.length_q});
    keep(Role::Slots, call_["slots"]);
    read_pages(Role::KCache);
  }

  void read_rotation() {
    using enum Role;
    if (call_.has("cos") != call_.has("sin"))
      fail("cos and sin go together. Give both or neither.");
    if (const TensorArg* cos = find(Cos)) {
      if (cos->rank() != 2 || cos->size(0) < 1 || cos->size(1) < 1 ||
          cos->size(1) > p_.dims[0] / 2 || call_["sin"].shape != cos->shape)
        fail(
            "cos and sin have shapes {} and {}, but must both be [positions, pairs], with 1 to {} "
            "pairs.",
            shape_text(cos->shape), shape_text(call_["sin"].shape), p_.dims[0] / 2);
      for (const Role role : {Cos, Sin}) broadcast(role, cos->shape, "[positions, pairs]");
      p_.positions = std::min<int64_t>(cos->size(0), kMaxLength);
      p_.pairs = cos->size(1);
      p_.interleaved = call_.get<bool>("interleaved");
    }
    if (const TensorArg* positions = find(Positions)) {
      if (!p_.has(Cos)) fail("positions names rows of cos and sin, so it needs them.");
      require_index("positions", positions->dtype);
      require_shape(call_, "positions", {p_.length_q});
      keep(Positions, with_axis(*positions, 0));
    }
  }

  void read_norms() {
    for (const Role role : {Role::QNorm, Role::KNorm})
      if (const TensorArg* weight = find(role)) {
        require_float(name(role), weight->dtype);
        require_shape(call_, name(role), {p_.dims[0]});
        keep(role, with_axis(*weight, 0));
      }
    read_norm_options(call_, p_);
  }

  void read_new_queries() {
    using enum Role;
    if (p_.has(QNorm) && !call_.has("q"))
      fail("q_norm is the weight of a norm of q, so it needs q.");
    if (call_.has("q") ? !p_.has(Cos) && !p_.has(QNorm) : call_.has("out"))
      fail("out is q rotated, so it needs q, cos and sin; or q normalised, which needs q_norm.");
    if (!call_.has("q")) return;
    p_.heads = rows(Q, "q").size(1);
    require_same(Q, K, {2, 3}, "tokens and head sizes");
    output(Out, "out", call_["q"].shape);
  }

  Call& call_;
  Kind kind_;
  bool cached_, backward_, ragged_;
  DType dtype_ = DType::F16;
  ByRole<std::string_view> ports_{};
  Problem p_;
};

}  // namespace

void read_norm_options(const Call& call, Problem& problem) {
  const auto is_weight = [&](const Port& port) {
    return (port.name.ends_with("_norm") || port.name == "norm_weight") && call.has(port.name);
  };
  for (const std::string_view option : {"norm_eps", "norm_offset"})
    if (call.has(option) && std::ranges::none_of(call.operation().ports, is_weight))
      fail("{} is for the norm of each head, but no weight of such a norm is given.", option);
  problem.norm_eps = call.get("norm_eps", 1e-6);
  problem.norm_offset = call.get<double>("norm_offset");
  if (!std::isfinite(problem.norm_eps) || problem.norm_eps < 0)
    fail("norm_eps is {}, but must be finite, and 0 or more.", problem.norm_eps);
  if (!std::isfinite(problem.norm_offset))
    fail("norm_offset is {}, but must be finite.", problem.norm_offset);
}

Problem read_call(Call& call, Kind kind) { return Reader(call, kind).read(); }

}  // namespace rocke::attention
