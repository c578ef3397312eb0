// Writes new keys and values to a paged cache. A workgroup takes one token. Half its waves write k
// and half v, and a few neighbouring lanes hold one head's row, in runs of up to eight elements:
//
//   k, v [token]  ->  rotate k  ->  / scale  ->  / the row's own scale  ->  cache[page, row]
//   q [token]     ->  rotate    ->  out          (largest element / the type's largest)
//
// It first finds the token's slot: from its sequence, position and block table, or from `slots`.
// With neither, each sequence of a dense batch is a page, which is how queries are quantised.
#include <algorithm>
#include <bit>
#include <cfloat>
#include <limits>

#include "ir/math.h"
#include "ir/narrow.h"
#include "kernels/attention/families.h"
#include "kernels/attention/loaders.h"
#include "kernels/common/access.h"
#include "support/error.h"
#include "tile/exchange.h"
#include "tile/tile_order.h"

namespace rocke::attention {
namespace {

using namespace tile;

class AppendKernel {
 public:
  AppendKernel(Builder& b, const Spec& spec) : b_(b), spec_(spec), a_(b, spec) {}

  void build() {
    using enum Role;
    const Slot slot = a_[Table] ? slot_by_table() : given_slot();
    if (a_[Q]) copy({Q, Out, a_.heads, spec_.dims[0]}, {{}, token_, {}}, kRowThreads);
    const int threads = a_[V] ? kRowThreads / 2 : kRowThreads;
    const auto keys = [&] {
      copy({K, KCache, a_.kv_heads, spec_.dims[0], a_.k_factor, KScale, KTokenScale}, slot,
           threads);
    };
    const auto values = [&] {
      copy({V, VCache, a_.kv_heads, spec_.dims[1], a_.v_factor, VScale, VTokenScale}, slot,
           threads);
    };
    b_.when(slot.exists, [&] { a_[V] ? b_.branch(thread_ < threads, {}, keys, values) : keys(); });
  }

 private:
  struct Copy {
    Role from, to;
    Value heads;
    int dim;
    Value factor = {};  // without it, nothing is scaled
    Role head_scales = Role::KScale, token_scales = Role::KTokenScale;
  };

  Slot slot_by_table() {
    const Sequence sequence =
        find_sequence(a_, Side::Queries, token_, [](Value start, Value) { return start; }).first;
    position_ = sequence.shift() + (token_ - sequence.queries.start);
    in_sequence_ = sequence.exists;
    const Value placed = (position_ >= 0) & (position_ < sequence.keys.length);
    Slot slot = slot_of(a_, sequence, select(placed, position_, 0));
    slot.exists = slot.exists & placed;
    return slot;
  }

  Slot given_slot() {
    if (!a_[Role::Slots]) {
      std::tie(batch_, token_) = std::tuple_cat(divide(token_, a_.length_q));
      return {batch_, token_, b_.integer(1, DType::I1)};
    }
    const Value slot = a_.clamped(Role::Slots, {token_}, -1, INT32_MAX);
    const auto [page, row] = a_.page_size.divide(max(slot, 0));
    return {page, row, (slot >= 0) & (page < a_.pages)};
  }

  // No branch, so that the loads of all of a thread's elements wait together.
  Value rotated(Value x, Role role, Value head, Value column) const {
    const Value paired = in_sequence_ & (column < a_.pairs * 2);
    const Value listed = b_.op(Opcode::CmpUlt, {position_, a_.positions});
    column = select(paired, column, 0);
    const Value second = spec_.interleaved ? (column & 1) > 0 : column >= a_.pairs;
    const Value pair = spec_.interleaved ? column / 2 : select(second, column - a_.pairs, column);
    const Value partner = spec_.interleaved ? column ^ 1 : select(second, pair, pair + a_.pairs);
    const Index angle = {select(listed, position_, 0), pair};
    const Value other = a_.real(role, {{}, head, token_, partner}) * a_.real(Role::Sin, angle);
    const Value turned =
        fma(x, a_.real(Role::Cos, angle), select(second, other, b_.op(Opcode::Fneg, {other})));
    // A position that the tables lack gives NaN, and not a key that looks right.
    return select(paired, select(listed, turned, std::numeric_limits<double>::quiet_NaN()), x);
  }

  Value read(const Copy& c, Value head, Value column, int width) const {
    const Value run = convert(read_if(b_.integer(1, DType::I1),
                                      a_[c.from].pointer({batch_, head, token_, column}), width),
                              DType::F32);
    std::vector<Value> elements;
    for (int i = 0; i < width; ++i) {
      const Value x = slice(run, i);
      elements.push_back(a_[Role::Cos] && c.from != Role::V ? rotated(x, c.from, head, column + i)
                                                            : x);
    }
    return ir::pack(elements);
  }

  // That takes the row's largest element to the largest of `type`. A row of zeros gets a tiny one.
  static Value own_scale(const std::vector<Value>& runs, int lanes, DType type) {
    Value largest = runs[0].builder->real(0);
    for (const Value run : runs)
      for (int i = 0; i < run.type().count; ++i)
        largest = max(largest, ir::magnitude(slice(run, i)));
    for (int bit = 1; bit < lanes; bit *= 2) largest = max(largest, exchange(largest, bit));
    return max(largest / ir::minifloat(type).largest(), FLT_MIN);
  }

  // Lanes past the last head or column repeat it, and write nothing.
  void copy(const Copy& c, const Slot& slot, int threads) const {
    const TensorView& to = a_[c.to];
    const int width = std::min({a_[c.from].form.width, to.form.width, c.dim & -c.dim, 8});
    const int lanes =
        std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(c.dim / width))),
                 b_.target()->wave_size);
    const Value own = thread_ % lanes * width;
    b_.loop(b_.integer(0), c.heads, b_.integer(threads / lanes), {}, [&](Value first) {
      const Value wanted = first + thread_ % threads / lanes;
      const Value head = min(wanted, c.heads - 1);
      std::vector<Value> runs;
      for (int column = 0; column < c.dim; column += lanes * width)
        runs.push_back(read(c, head, min(own + column, c.dim - width), width));
      const auto divide_by = [&](Value scale) {
        for (Value& run : runs) run = run / splat(scale, width);
      };
      if (c.factor)
        divide_by(a_[c.head_scales] ? c.factor * a_.real(c.head_scales, {head}) : c.factor);
      if (c.factor && a_[c.token_scales]) {
        const Value scale = own_scale(runs, lanes, to.dtype());
        write_if((wanted < c.heads) & equal(own, 0),
                 a_[c.token_scales].pointer({slot.page, head, slot.row}), scale);
        divide_by(scale);
      }
      for (int i = 0; i < std::ssize(runs); ++i) {
        const Value column = own + i * lanes * width;
        write_if(
            (wanted < c.heads) & (column < c.dim), to.pointer({slot.page, head, slot.row, column}),
            is_fp8(to.dtype()) ? ir::saturate(runs[i], to.dtype()) : convert(runs[i], to.dtype()));
      }
    });
  }

  Builder& b_;
  const Spec& spec_;
  Arguments a_;
  Value thread_ = b_.op(Opcode::ThreadIdX), token_ = b_.op(Opcode::BlockIdX);
  Value batch_, position_, in_sequence_;
};

}  // namespace

ir::KernelDef build_append(const Spec& spec, const Target& target) {
  using enum Role;
  check_spec(spec, target, {K, KCache});
  if (spec.has(Cos) != spec.has(Sin) || spec.has(Q) != spec.has(Out) ||
      spec.has(V) != spec.has(VCache) || (spec.has(Cos) && !spec.has(Table)))
    fail("cos goes with sin and block_table, q with out, and v with v_cache.");
  Builder b("attention_append", &target);
  b.definition().block_size = kRowThreads;
  AppendKernel(b, spec).build();
  return std::move(b).finish();
}

}  // namespace rocke::attention
