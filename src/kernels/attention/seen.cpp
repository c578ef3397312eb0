// Marks the slots of a cache that some query sees through the band and the bias. The forward kernel
// reads no others, since a weight of zero would not cancel a NaN. The marks end where the bias
// does.
//
// A thread takes one slot of one KV head. It goes down that column of the bias, over the queries
// whose band holds the slot and the heads of the group, and reads no more once one sees it.
#include <limits>

#include "kernels/attention/families.h"
#include "kernels/attention/masks.h"
#include "tile/tile_order.h"

namespace rocke::attention {

using namespace tile;

ir::KernelDef build_seen(const Spec& spec, const Target& target) {
  check_spec(spec, target, {Role::Table, Role::Bias, Role::Seen});
  Builder b("attention_seen", &target);
  b.definition().block_size = kRowThreads;
  const Arguments a(b, spec);
  const Value one = b.integer(1);
  const Value keys = select(equal(a.bias_columns, 1), a.length_k, min(a.length_k, a.bias_columns));
  const auto [line, tile] = divide(b.op(Opcode::BlockIdX), ir::ceil_div(keys, kRowThreads));
  const auto [index, head] = divide(line, a.kv_heads);
  const Value kv_head = head;
  const Value key = tile * kRowThreads + b.op(Opcode::ThreadIdX);
  const Sequence sequence = sequence_at(a, index + 1);
  const Band band(a, sequence, Side::Keys);

  // A query that the bias does not cover gets NaN whatever it reads, and one row may serve all.
  const BiasIndex column(a, sequence, Side::Keys, key);
  const Value first = band.first(key);
  const Value last =
      select(equal(a.bias_rows, 1), first + 1, a.bias_rows - sequence.queries.cut_before);
  const Value end =
      select((key < sequence.keys.length) & column.covered, min(band.end(key), last), first);
  Value seen = b.integer(0);
  b.loop(first, end, one, {&seen}, [&](Value query) {
    b.loop(b.integer(0), select(seen > 0, 0, a.group.value), one, {&seen}, [&](Value member) {
      const Value row = BiasIndex(a, sequence, Side::Queries, query).index;
      const Value term =
          a.load(Role::Bias, {sequence.index, kv_head * a.group.value + member, row, column.index});
      const Value hidden =
          term.type() == DType::I1
              ? term ^ 1
              : equal(convert(term, DType::F32), -std::numeric_limits<double>::infinity());
      seen = select(hidden, seen, 1);
    });
  });
  b.when(key < keys, [&] { a[Role::Seen].store({sequence.index, kv_head, key}, seen); });
  return std::move(b).finish();
}

}  // namespace rocke::attention
