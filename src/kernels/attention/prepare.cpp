#include "kernels/attention/prepare.h"

#include <algorithm>

#include "kernels/attention/families.h"
#include "kernels/attention/loaders.h"
#include "kernels/attention/masks.h"
#include "kernels/common/alignment.h"
#include "kernels/elementwise/copy.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

constexpr int kSelectThreads = 512;
// The columns of the table that the selection writes, which has a row for each token and one more.
enum : uint8_t { kStartColumn, kLengthColumn, kFirstSlotColumn };

// A workgroup takes one query. Each index that is within its band and in a page of the cache
// becomes that key's slot, and any other -1. The query's length ends with its last slot.
ir::KernelDef build_select(const Spec& spec, const Target& target) {
  constexpr int kAtOnce = 4;  // lookups that a thread has in flight
  check_spec(spec, target, {Role::Table, Role::Indices, Role::WorkTable});
  Builder b("attention_select", &target);
  b.definition().block_size = kSelectThreads;
  const Team team(b, kSelectThreads);
  const Arguments a(b, spec);
  const TensorView& table = a[Role::WorkTable];
  const Value token = b.op(Opcode::BlockIdX), count = a.bias_columns;
  const Sequence sequence =
      find_sequence(a, Side::Queries, token, [](Value start, Value) { return start; }).first;
  const Band band(a, sequence, Side::Queries);
  const Value own = token - sequence.queries.start;

  Value length = b.integer(0);
  b.loop(team.thread(), count, b.integer(int64_t{kAtOnce} * kSelectThreads), {&length},
         [&](Value first) {
           const auto place = [&](int i) { return first + i * kSelectThreads; };
           std::vector<Value> slots;
           for (int i = 0; i < kAtOnce; ++i) {
             const Value key =
                 a.clamped(Role::Indices, {token, min(place(i), count - 1)}, -1, kMaxLength);
             const Value seen = (key >= band.first(own)) & (key < band.end(own));
             const Slot slot = slot_of(a, sequence, select(seen, key, 0));
             slots.push_back(select(seen & slot.exists & (place(i) < count),
                                    slot.page * a.page_size.value + slot.row, -1));
           }
           for (int i = 0; i < kAtOnce; ++i) {
             b.when(place(i) < count,
                    [&] { table.store({token, place(i) + int{kFirstSlotColumn}}, slots[i]); });
             length = select(slots[i] >= 0, place(i) + 1, length);
           }
         });
  const Tile lengths(Layout({{kSelectThreads, 1, 1}}, {}), {length});
  length = reduce(team, lengths, 1, [](Value x, Value y) { return max(x, y); }).slots(0, 1);
  b.when(equal(team.thread(), 0), [&] {
    table.store({token, b.integer(kLengthColumn)}, length);
    table.store({token + 1, b.integer(kStartColumn)}, token + 1);
    b.when(equal(token, 0), [&] { table.store({token, b.integer(kStartColumn)}, token); });
  });
  return std::move(b).finish();
}

void select_keys(Problem& p, Planner& planner) {
  using enum Role;
  const int64_t tokens = p.length_q, count = p[Indices].size(1);
  const TensorArg table =
      planner.workspace(DType::I32, {tokens + 1, kFirstSlotColumn + std::max<int64_t>(count, 1)});
  Problem selection = p.only({StartsQ, Lengths, Table, Indices});
  selection.tensors[WorkTable] = table;
  selection.bias_columns = count;  // the indices take the place of a boolean bias
  add_auxiliary(planner, select_family(), selection, selection.spec({}),
                static_cast<double>(tokens), kSelectThreads);

  const TensorArg rows = narrowed(table, 0, 0, tokens);
  p.tensors[StartsQ] = without_axis(narrowed(table, 1, kStartColumn, 1), 1);
  p.tensors[Lengths] = without_axis(narrowed(rows, 1, kLengthColumn, 1), 1);
  p.length_k = table.size(1) - kFirstSlotColumn;
  p.tensors[Table] = narrowed(rows, 1, kFirstSlotColumn, p.length_k);
  p.tensors[Indices] = p.tensors[PageStarts] = std::nullopt;
  p.batch = tokens;
  p.left = p.right = kUnlimited;
  p.pages *= p.page_size;
  p.cache_rows = std::exchange(p.page_size, 1);
}

// With the shape and the axes of a tensor of rows.
TensorArg rows_like(const TensorArg& rows, DType type, int64_t columns, Planner& planner) {
  return by_heads(planner.workspace(type, {rows.size(0), rows.size(2), rows.size(1), columns}));
}

void quantize_queries(Problem& p, Planner& planner) {
  using enum Role;
  Problem writing = p.only({});
  writing.tensors[K] = p[Q];
  p.tensors[QScale] = rows_like(p[Q], DType::F32, 1, planner);
  p.tensors[Q] = writing.tensors[KCache] = rows_like(p[Q], p[K].dtype, p.dims[0], planner);
  writing.tensors[KTokenScale] = without_axis(p[QScale], 3);
  writing.kv_heads = p.heads;
  writing.k_factor = 1;
  add_auxiliary(planner, append_family(), writing, writing.spec({}),
                static_cast<double>(p[Q].size(0)) * static_cast<double>(p.length_q), kRowThreads);
}

void widen(Problem& p, Role role, Planner& planner) {
  if (!is_fp8(p[role].dtype)) return;
  const TensorArg wide = rows_like(p[role], p[Role::Out].dtype, p[role].size(3), planner);
  if (wide.elements() > 0) add_copy(planner, by_heads(p[role]), by_heads(wide));
  p.tensors[role] = wide;
}

}  // namespace

const Family& append_family() {
  static const Family family = family_of("attention_append", build_append);
  return family;
}

const Family& select_family() {
  static const Family family = family_of("attention_select", build_select);
  return family;
}

Problem prepared(Call call, Kind kind, Planner& planner) {
  using enum Role;
  constexpr int kManyRows = 512;  // of queries, for one head of keys
  Problem p = read_call(call, kind);
  p.invariant = is_batch_invariant(call);
  if (p.has(Indices)) select_keys(p, planner);
  if (call.get<bool>("quantize_q")) quantize_queries(p, planner);
  const bool multiplies =
      std::ranges::count(atoms_of(planner.machine.target), p[K].dtype, &Atom::input) > 0;
  if (!multiplies || p[Q].dtype != p[K].dtype) widen(p, Q, planner);
  if (p.has(Table) || p.mean_queries() * static_cast<double>(p.group) < kManyRows) return p;
  if (!is_fp8(p[Q].dtype)) widen(p, K, planner);
  widen(p, V, planner);
  return p;
}

Problem prepared(const Call& call, Kind kind, const Machine& machine) {
  Planner unused(machine, 0);
  return prepared(call, kind, unused);
}

}  // namespace rocke::attention
