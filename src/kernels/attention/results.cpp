#include "kernels/attention/results.h"

#include <limits>

#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// A wave's folded output lies in runs of this size, the first of which is where RowWriter stages
// its rows.
constexpr int kWaveBytes = 16 * kStagedColumns * 2;

// Builds one of these, or both if only the device knows whether the job has all the keys.
void part_or_whole(const Job& job, const std::function<void()>& part,
                   const std::function<void()>& whole) {
  if (!job.slot) return whole();
  job.partial ? job.slot.builder->branch(job.partial, {}, part, whole) : part();
}

}  // namespace

Tile sinks_of(const Team& team, const Assignment& work, const Layout& scores) {
  constexpr double kNone = -std::numeric_limits<double>::infinity();
  const Job& job = work.job;
  return map(indices(team, scores.collapsed(1), 0), [&](Value row) {
    if (job.slot && !job.partial) return team.builder().real(kNone);
    const Value sink = work.a.real(Role::Sinks, {work.row(row)[1]});
    return job.partial ? select(job.partial, kNone, sink) : sink;
  });
}

OnlineSoftmax::Totals totals_of(const Team& team, const Assignment& work,
                                const OnlineSoftmax& softmax, const Layout& scores) {
  const bool exact = work.spec.has(Role::Parts);
  if (!work.a[Role::Sinks]) return softmax.finish(nullptr, exact);
  const Tile sinks = sinks_of(team, work, scores);
  return softmax.finish(&sinks, exact);
}

Tile normalized(const Assignment& work, const Tile& factor, const Tile& sums) {
  const Arguments& a = work.a;
  Builder& b = *a.batch.builder;
  Value v_scale = a.v_factor;
  if (a[Role::VScale]) v_scale = v_scale * a.real(Role::VScale, {work.job.kv_head});
  Tile out = map(sums.rearranged(sums.layout(), 1), factor, [&](Value x, Value by) {
    // The product of the two factors could underflow. Only a cache has a scale other than 1.
    return a[Role::Table] ? x * by : x * (by * v_scale);
  });
  if (a[Role::Table]) {
    const auto scale = [&] { out = map(out, [&](Value x) { return x * v_scale; }); };
    const auto unless_one = [&] {
      v_scale = b.op(Opcode::Opaque, {v_scale});
      scale();
    };
    is_fp8(work.spec.tensors[Role::V].dtype)
        ? scale()
        : b.branch(seldom(any_lane(equal(v_scale, 1.0) ^ 1)), out.carried(), unless_one);
  }
  // A row that saw nothing is zero, whatever the values hold.
  const auto empty = [](Value by) { return equal(by, 0.0); };
  b.branch(seldom(any_lane(any_slot(factor, empty))), out.carried(), [&] {
    // Opaque keeps these in the branch.
    const Tile kept = map(factor, [&](Value by) { return b.op(Opcode::Opaque, {by}); });
    out = map(out, kept, [&](Value x, Value by) { return select(empty(by), 0.0, x); });
  });
  return out;
}

Index part_index(const Assignment& work, Value row) {
  const Job& job = work.job;
  return {job.slot, work.spec.config.pack ? job.kv_head : job.head, job.slot_row + row};
}

void write_rows(const Team& team, const Assignment& work, const Tile& out, Value column,
                const std::function<void(const RowRange&, const Tile&)>& write) {
  const Job& job = work.job;
  const int dim = work.spec.dims[1];
  const auto part = [&] {
    const Value zero = team.builder().integer(0);
    const Index first = part_index(work, zero);
    const RowRange rows{Role::Parts,
                        first[1],
                        first[2],
                        first[2] + min(job.rows - job.first_row, out.shape()[0]),
                        round_up(dim, kJoinedColumns),
                        column};
    store(team, window_of(work.a, {{}, job.slot, {zero}}, rows, team, out.layout()), out);
  };
  part_or_whole(job, part, [&] {
    RowRange rows = work.queries;
    rows.role = Role::Out;
    rows.dim = dim;
    rows.column = column;
    write(rows, convert(out.rearranged(out.layout(), 2), work.spec.dtype()));
  });
}

void write_lse(const Team& team, const Assignment& work, const OnlineSoftmax::Totals& totals,
               const Layout& scores) {
  const Arguments& a = work.a;
  const Job& job = work.job;
  if (!a[Role::Lse] && !job.slot) return;
  Builder& b = team.builder();
  const Point own = team.origin(scores);
  for (int slot = 0; slot < totals.top.layout().slot_count(); ++slot) {
    const Value row = own[0] + totals.top.layout().at(0, slot)[0];
    const Value top = totals.top.chunks()[slot], rest = totals.rest.chunks()[slot];
    const auto part = [&] {
      b.op(Opcode::Store,
           {a[Role::PartLse].pointer(part_index(work, row)), ir::pack(std::array{top, rest})},
           {0, 8});
    };
    const auto whole = [&] {
      const auto [token, head] = work.row(row);
      if (a[Role::Lse])
        a[Role::Lse].store({job.sequence.batch, head, job.sequence.queries.start + token},
                           top + rest);
    };
    b.when(equal(own[1] | job.part, 0) & (job.first_row + row < job.rows),
           [&] { part_or_whole(job, part, whole); });
  }
}

int folded_bytes(const Spec& spec) {
  const int columns = spec.part(spec.dims[1]);
  const bool crowded = spec.specialized() && spec.config.tile[1] >= 128 && columns > 64;
  return spec.invariant && crowded ? 4 * spec.config.tile[0] * columns : 0;
}

FoldedRows::FoldedRows(const Team& team, const Layout& scores, const Layout& output, Value lds)
    : team_(team),
      rows_(scores.collapsed(1)),
      folds_(rows_.slot_count(), Fold(team.builder())),
      output_(Tile::filled(output, team.builder().real(0), 1)) {
  if (!lds) return;
  const int lanes = team.target().wave_size;
  lds_ = advance(lds, team.thread() / lanes * kWaveBytes + team.thread() % lanes * kChunkBytes);
  team.builder().op(ir::opcode("sync_wave"));
  put_away();
}

int FoldedRows::offset_of(int slot) const {
  const int lanes = team_.target().wave_size;
  const int byte = slot * 4 * lanes;
  return byte / kWaveBytes * (team_.threads() / lanes * kWaveBytes) + byte % kWaveBytes;
}

void FoldedRows::fetch() {
  if (!lds_) return;
  std::vector<Value> runs;
  for (int slot = 0; slot < output_.layout().slot_count(); slot += 4)
    runs.push_back(team_.builder().op(Opcode::Load, {lds_}, {offset_of(slot), kChunkBytes},
                                      ir::Type::vector(DType::F32, 4)));
  output_ = Tile(output_.layout(), runs).rearranged(output_.layout(), 1);
}

void FoldedRows::put_away() const {
  for (int slot = 0; lds_ && slot < output_.layout().slot_count(); slot += 4)
    team_.builder().op(Opcode::Store, {lds_, output_.slots(slot, 4)},
                       {offset_of(slot), kChunkBytes});
}

Carried FoldedRows::carried() {
  Carried all = lds_ ? Carried() : output_.carried();
  for (Fold& fold : folds_) all = all + fold.carried();
  return all;
}

void FoldedRows::add(const Tile& top, const Tile& rest, const Tile* out) {
  std::array<std::vector<Value>, 2> factors;
  for (size_t i = 0; i < folds_.size(); ++i) {
    const std::vector<Value> both =
        folds_[i].add(std::array{Lse{top.chunks()[i], rest.chunks()[i]}});
    for (const int which : {0, 1}) factors.at(which).push_back(both[which]);
  }
  const Tile kept = map(output_, Tile(rows_, factors[0]), std::multiplies());
  const Tile added = out ? *out : Tile::filled(kept.layout(), factors[0][0].builder->real(0), 1);
  auto next = kept.chunks().begin();
  output_ =
      map(added, Tile(rows_, factors[1]), [&](Value x, Value by) { return fma(x, by, *next++); });
}

OnlineSoftmax::Totals FoldedRows::totals() const {
  std::vector<Value> tops, rests;
  for (const Fold& fold : folds_) {
    const Lse lse = fold.lse();
    tops.push_back(lse.top);
    rests.push_back(lse.rest);
  }
  return {{}, {rows_, tops}, {rows_, rests}};
}

}  // namespace rocke::attention
