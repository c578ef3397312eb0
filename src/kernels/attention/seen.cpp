// Marks the slots of a cache that some query sees through the band and the bias. The forward kernel
// reads no others, since a weight of zero would not cancel a NaN.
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
  const auto [line, tile] = divide(b.op(Opcode::BlockIdX), ir::ceil_div(a.length_k, kRowThreads));
  const auto [index, head] = divide(line, a.kv_heads);
  const Value kv_head = head;
  const Value key = tile * kRowThreads + b.op(Opcode::ThreadIdX);
  const Sequence sequence = sequence_at(a, index + 1);
  const Band band(a, sequence, Side::Keys);

  // The queries past the bias's last row all share that row.
  const Value first = min(band.first(key), a.bias_rows - 1);
  const Value any = (key < sequence.keys.length) & (band.first(key) < band.end(key));
  const Value end = select(any, min(band.end(key), a.bias_rows), first);
  Value seen = b.integer(0);
  b.loop(first, end, one, {&seen}, [&](Value query) {
    b.loop(b.integer(0), select(seen > 0, 0, a.group.value), one, {&seen}, [&](Value member) {
      const View& bias = a[Role::Bias];
      const Value term = bias.load(
          {sequence.index, query, kv_head * a.group.value + member, min(key, a.bias_columns - 1)});
      const Value hidden =
          bias.boolean ? term ^ 1
                       : equal(convert(term, DType::F32), -std::numeric_limits<double>::infinity());
      seen = select(hidden, seen, 1);
    });
  });
  b.when(key < a.length_k, [&] { a[Role::Seen].store({sequence.index, kv_head, {}, key}, seen); });
  return std::move(b).finish();
}

}  // namespace rocke::attention
