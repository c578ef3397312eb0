// The arguments of an attention kernel, as the host gives them and as the kernel sees them.
#pragma once

#include "kernels/attention/spec.h"
#include "kernels/operation.h"

namespace rocke::attention {

using ir::Value;

// No sequence is longer, and a window's side of kUnlimited reaches past any. Sums of these fit i32.
inline constexpr int kMaxLength = 1 << 29;
inline constexpr int kUnlimited = 1 << 30;

template <class Int, class Real, class Div>
struct Sizes {
  Int batch{}, heads{}, kv_heads{};
  Int length_q{},
      length_k{};       // of a dense sequence, of all ragged ones, or that a block table holds
  Int left{}, right{};  // the window
  Int tiles{};          // of a dense sequence, or of all ragged ones
  Int splits{};
  Int fold{};  // 2 if a persistent workgroup takes a short tile with each long one, else 1
  Int pages{};
  Int bias_rows{}, bias_columns{};
  Int positions{}, pairs{};  // of the rotary tables
  Div group{}, page_size{}, block_rows{}, block_columns{};
  Real scale{}, softcap{}, k_factor{}, v_factor{};

  void visit(const auto& integer, const auto& divisor, const auto& real) {
    integer("batch", batch), integer("heads", heads), integer("kv_heads", kv_heads);
    integer("length_q", length_q), integer("length_k", length_k);
    integer("left", left), integer("right", right);
    integer("tiles", tiles), integer("splits", splits), integer("fold", fold),
        integer("pages", pages);
    integer("bias_rows", bias_rows), integer("bias_columns", bias_columns);
    integer("positions", positions), integer("pairs", pairs);
    divisor("group", group), divisor("page_size", page_size);
    divisor("block_rows", block_rows), divisor("block_columns", block_columns);
    real("scale", scale), real("softcap", softcap), real("k_factor", k_factor),
        real("v_factor", v_factor);
  }
};

// A checked call. Its tensors have the four axes of their roles.
struct Problem : Sizes<int64_t, double, int64_t> {
  ByRole<std::optional<TensorArg>> tensors{};
  std::array<int, 2> dims{};
  bool interleaved = false;

  bool has(Role role) const { return tensors[role].has_value(); }
  const TensorArg& operator[](Role role) const { return tensors[role].value(); }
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
std::vector<Mapped> mapped_tensors(const tile::RingPlan& plan, const std::vector<Role>& roles);

// Workgroups go along x. Too many are a ValueError.
LaunchPlan plan_launch(Problem problem, double workgroups, int block_size,
                       const std::vector<Mapped>& maps = {});

// Divides numbers below 2^31 by a multiplication.
struct Divisor {
  Value value, magic, shift;

  Value quotient(Value n) const;
  Value remainder(Value n) const { return n - quotient(n) * value; }
};

struct View {
  Value base;
  std::array<Value, 4> strides;  // i64, in elements
  tile::MemoryForm form;
  bool boolean = false;  // it holds bytes that are zero or not

  // An index that is left out is zero.
  struct Index {
    Value batch, row, head, column;
  };

  explicit operator bool() const { return static_cast<bool>(base); }
  DType dtype() const { return base.type().element; }
  // The bytes between neighbours along an axis.
  Value step(int axis) const;
  Value offset(const Index& at) const;  // in bytes
  Value pointer(const Index& at) const { return ir::advance(base, offset(at)); }
  Value load(const Index& at) const;
  Value real(const Index& at) const { return convert(load(at), DType::F32); }
  // An integer of either width, brought into [low, high].
  Value clamped(const Index& at, ir::Term low, ir::Term high) const;
  void store(const Index& at, Value value) const;
};

struct Arguments : Sizes<Value, Value, Divisor> {
  Arguments(ir::Builder& builder, const Spec& spec, size_t map_count = 0);

  const View& operator[](Role role) const { return views[role]; }

  ByRole<View> views{};
  std::vector<Value> maps;  // by ring, if TMA fills them
};

// A value that all lanes agree on, so that AMD keeps what follows from it in scalar registers.
Value agreed(Value value);

}  // namespace rocke::attention
