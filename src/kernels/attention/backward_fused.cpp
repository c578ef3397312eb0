#include "kernels/attention/backward_fused.h"

#include "support/error.h"
#include "support/numbers.h"

namespace rocke::attention {
namespace {

using namespace tile;

// A group stores step n once the other has stored step n - 1, and so has added the dq of n - 3.
constexpr int kExchangeBuffers = 3;
// Each group has two, since it may hand over again before the other has met the last.
constexpr int kFirstExchangeBarrier = 8;

SharedLayout exchange_layout(const Spec& spec) {
  return SharedLayout::for_tma(spec.config.tile, 1, spec.dtype());
}

bool halves_columns(const Spec& spec) { return spec.dims[0] > 96; }
bool has_two_blocks(const Spec& spec) { return spec.config.tile[1] > kStatsRows; }

}  // namespace

MmaLayouts dq_product(const Spec& spec, const Target& target, int columns) {
  return {
      find_atom(target, spec.dtype(), kStatsRows, columns, 16), {kStatsRows, columns}, 128, {1, 1}};
}

Value dq_sums(const Arguments& a, Value thread, Value batch, Value tile, Value head) {
  return ir::advance(a[Role::DqSums].pointer({batch, head, tile}),
                     thread % kSumsThreads * kChunkBytes);
}

int DqAdder::lds_bytes(const Spec& spec) {
  const auto [keys, queries] = spec.config.tile;
  if (!spec.specialized() || keys != 128 || queries % kStatsRows != 0 ||
      queries * spec.padded(spec.dims[0]) > 64 * 128)
    fail(
        "the fused pass needs the specialized schedule, and tile=128x128 for heads up to 64 or "
        "tile=128x64 for heads up to 128.");
  return kExchangeBuffers * exchange_layout(spec).size_bytes();
}

DqAdder::DqAdder(const Team& team, const Spec& spec, const Arguments& a)
    : team_(team),
      spec_(spec),
      a_(a),
      group_(team.builder(), kSumsThreads),
      product_(group_, dq_product(spec, team.target(),
                                  halves_columns(spec) ? 64 : spec.multiplied(spec.dims[0]))),
      lds_(team.builder().allocate_lds(lds_bytes(spec), 1024)),
      own_(team.group(kSumsThreads)) {}

SharedTile DqAdder::buffer(Value count) const {
  const SharedLayout layout = exchange_layout(spec_);
  return {ir::advance(lds_, count % kExchangeBuffers * layout.size_bytes()), 0, layout};
}

void DqAdder::meet() const {
  const Value barrier = (1 - own_) * 2 + ((count_ - 1) & 1) + kFirstExchangeBarrier;
  team_.builder().op(Opcode::SyncNamed, {barrier}, {team_.threads()});
}

void DqAdder::hand_over(const Tile& ds) const {
  Builder& b = team_.builder();
  store(team_, buffer(count_), ds);
  b.op(Opcode::FenceAsync);
  b.op(Opcode::ArriveNamed, {own_ * 2 + (count_ & 1) + kFirstExchangeBarrier}, {team_.threads()});
}

Value DqAdder::position(const Passing& at) const {
  return has_two_blocks(spec_) ? at.position + own_ * kStatsRows : at.position;
}

Value DqAdder::is_due(const BackwardJob& work, const Passing& at) const {
  const Value inside = position(at) < min(work.end, work.job.sequence.queries.length);
  return has_two_blocks(spec_) || halves_columns(spec_) ? inside : inside & equal(count_ & 1, own_);
}

Tile DqAdder::start(const SharedTile& keys) const {
  const auto own_panel = [&](SharedTile tile, bool halved) {
    if (halved) tile.base = ir::advance(tile.base, own_ * tile.layout.panel_bytes());
    return transposed(tile);
  };
  return product_(own_panel(buffer(count_ - 1), has_two_blocks(spec_)),
                  own_panel(keys, halves_columns(spec_)));
}

// A lane's four elements span eight columns.
void DqAdder::add(const BackwardJob& work, const Passing& at, const Tile& dq, int running) const {
  Builder& b = team_.builder();
  const Sequence& sequence = work.job.sequence;
  const int chunks = ceil_div(spec_.dims[0], 8), own = dq.shape()[1] / 8;
  Value sums =
      dq_sums(a_, team_.thread(), sequence.batch, stats_tile(a_, sequence, position(at)), at.head);
  if (halves_columns(spec_)) sums = ir::advance(sums, own_ * (own * kSumsPitch));
  const Tile result = product_.result(dq, running);
  const auto add_chunks = [&](int first, int end) {
    for (int chunk = first; chunk < end; ++chunk)
      b.op(ir::opcode("global_add"), {sums, result.slots(4 * chunk, 4)},
           {int64_t{chunk} * kSumsPitch});
  };
  const int of_all = halves_columns(spec_) ? chunks - own : chunks;
  add_chunks(0, of_all);
  if (halves_columns(spec_) && of_all < own)
    b.when(equal(own_, 0), [&] { add_chunks(of_all, own); });
}

}  // namespace rocke::attention
