// Puts each sequence's new keys and values in its last slots of a paged cache. A workgroup takes
// one token, and its threads stride over the elements of all heads:
//
//   k, v [token]  ->  rotate k  ->  / scale  ->  cache[block_table[sequence, position / page_size],
//   q [token]     ->  rotate    ->  out                position % page_size]
//
// It first finds the token's sequence and position, then rotates q if there is one, and then writes
// k and v if the block table names a page for that position.
#include <limits>

#include "ir/narrow.h"
#include "kernels/attention/families.h"
#include "kernels/attention/jobs.h"
#include "support/error.h"

namespace rocke::attention {

using namespace tile;

ir::KernelDef build_append(const Spec& spec, const Target& target) {
  using enum Role;
  check_spec(spec, target, {K, V, KCache, VCache, Table});
  if (spec.has(Cos) != spec.has(Sin) || spec.has(Q) != spec.has(Out))
    fail("cos goes with sin, and q with out.");
  Builder b("attention_append", &target);
  b.definition().block_size = kRowThreads;
  const Arguments a(b, spec);
  const Value token = b.op(Opcode::BlockIdX);
  const Sequence sequence =
      find_sequence(a, Side::Queries, token, [](Value start, Value) { return start; }).first;
  const Value position = sequence.shift() + (token - sequence.queries.start);
  const Value placed = (position >= 0) & (position < sequence.keys.length);

  const auto read = [&](Role role, Value head, Value column) {
    const Value x = a.real(role, {{}, head, token, column});
    if (role == V || !a[Cos]) return x;
    const Value paired = sequence.exists & (column < a.pairs * 2);
    const Value turns = paired & b.op(Opcode::CmpUlt, {position, a.positions});
    const Value second = spec.interleaved ? (column & 1) > 0 : column >= a.pairs;
    const Value pair = spec.interleaved ? column / 2 : select(second, column - a.pairs, column);
    const Value partner = spec.interleaved ? column ^ 1 : select(second, pair, pair + a.pairs);
    // A position that the tables lack gives NaN, and not a key that looks right.
    Value result = select(paired, std::numeric_limits<double>::quiet_NaN(), x);
    b.branch(turns, {&result}, [&] {
      const Value other = a.real(role, {{}, head, token, partner}) * a.real(Sin, {position, pair});
      result =
          fma(x, a.real(Cos, {position, pair}), select(second, other, b.op(Opcode::Fneg, {other})));
    });
    return result;
  };
  const auto for_each_element = [&](Value heads, int dim,
                                    const std::function<void(Value, Value)>& body) {
    b.loop(b.op(Opcode::ThreadIdX), heads * dim, b.integer(kRowThreads), {},
           [&](Value i) { body(i / dim, i % dim); });
  };

  if (a[Q])
    for_each_element(a.heads, spec.dims[0], [&](Value head, Value column) {
      a[Out].store({{}, head, token, column}, read(Q, head, column));
    });
  b.when(placed, [&] {
    const Page page = page_at(a, sequence, a.page_size.quotient(position));
    const auto append = [&](Role from, const TensorView& cache, Role scales, Value factor,
                            int dim) {
      for_each_element(a.kv_heads, dim, [&](Value head, Value column) {
        const Value x =
            read(from, head, column) / (a[scales] ? factor * a.real(scales, {head}) : factor);
        cache.store({page.index, head, a.page_size.divide(position)[1], column},
                    is_fp8(cache.dtype()) ? ir::saturate(x, cache.dtype()) : x);
      });
    };
    b.when(page.exists, [&] {
      append(K, a[KCache], KScale, a.k_factor, spec.dims[0]);
      append(V, a[VCache], VScale, a.v_factor, spec.dims[1]);
    });
  });
  return std::move(b).finish();
}

}  // namespace rocke::attention
