#include "kernels/attention/backward_fused.h"

#include "ir/math.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke::attention {
namespace {

using namespace tile;

// A group stores step n once the other has stored step n - 1, and so has added the dq of n - 3.
constexpr int kExchangeBuffers = 3;

SharedLayout exchange_layout(const Spec& spec) {
  return SharedLayout::for_tma(spec.config.tile, 1, spec.dtype());
}

bool halves_columns(const Spec& spec) { return spec.dims[0] > (spec.config.ordered ? 64 : 96); }
int own_columns(const Spec& spec) {
  return halves_columns(spec) ? 64 : spec.multiplied(spec.dims[0]);
}
bool has_two_blocks(const Spec& spec) { return spec.config.tile[1] > kStatsRows; }

}  // namespace

SharedTile anew(SharedTile kept, Value step) {
  kept.base = ir::advance(kept.base, (step.builder->op(Opcode::Opaque, {step}) >> 31) * 1024);
  return kept;
}

DsWatch::DsWatch(const Spec& spec, const Arguments& a) : a_(a) {
  if (spec.config.fused && spec.dtype() == DType::F16) bits_ = a.batch.builder->integer(0);
}

void DsWatch::see(const Tile& ds) {
  for (int slot = 0; bits_ && slot < ds.layout().slot_count(); slot += 2)
    bits_ = bits_ | bitcast(ds.slots(slot, 2), DType::I32);
}

// A ds that overflowed has reached dk. The bits tell whether any was 2^-11 or more.
void DsWatch::give_notices(const BackwardJob& work, const Tile& dk) const {
  constexpr int kHighExponents = 0x70007000;
  if (!bits_) return;
  Builder& b = *bits_.builder;
  const Value unsound = any_lane(any_slot(dk, ir::is_not_finite) & (work.end > work.first));
  const Value normal = any_lane((bits_ & kHighExponents) > 0);
  b.when(equal(b.op(Opcode::LaneId), 0), [&] {
    b.when(unsound, [&] { set_notice(a_, Notice::Unsound, true); });
    b.when(normal, [&] { set_notice(a_, Notice::Normal, true); });
  });
}

int DqAdder::lds_bytes(const Spec& spec) {
  const auto [keys, queries] = spec.config.tile;
  if (!spec.specialized() || keys != 128 || queries % kStatsRows != 0 ||
      queries * spec.padded(spec.dims[0]) > 64 * 128)
    fail(
        "the fused pass needs the specialized schedule, and tile=128x128 for heads up to 64 or "
        "tile=128x64 for heads up to 128.");
  if (spec.config.ordered && has_two_blocks(spec)) fail("ordered needs tile=128x64.");
  return kExchangeBuffers * exchange_layout(spec).size_bytes();
}

DqAdder::DqAdder(const Team& team, const Spec& spec, const Arguments& a)
    : team_(team),
      spec_(spec),
      a_(a),
      group_(team.builder(), kSumsThreads),
      product_(group_, dq_product(spec, team.target(), own_columns(spec))),
      lds_(team.builder().allocate_lds(
          int64_t{kExchangeBuffers} * exchange_layout(spec).size_bytes(), 1024)),
      own_(team.group(kSumsThreads)) {}

SharedTile DqAdder::buffer(Value count) const {
  const SharedLayout layout = exchange_layout(spec_);
  return {ir::advance(lds_, count % kExchangeBuffers * layout.size_bytes()), 0, layout};
}

// Each group has two barriers, since it may hand over again before the other has met the last.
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
  const Value inside = work.has_queries({position(at)});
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

void DqAdder::add(const BackwardJob& work, const Passing& at, const Tile& dq, int running,
                  const std::optional<SharedTile>& factors) const {
  Builder& b = team_.builder();
  const int dim = spec_.dims[0], own = own_columns(spec_);
  Tile column;
  if (factors) column = load(group_, *factors, dq.layout().collapsed(1).transposed()).transposed();
  const Tile result = product_.result(dq, running);
  const auto add = [&](Value first, int columns) {
    add_to_sums(group_, spec_, a_, work.job.sequence, {position(at), at.head}, result, column,
                first, columns);
  };
  if (!halves_columns(spec_)) return add(b.integer(0), dim);
  if (round_up(dim, 8) == 2 * own) return add(own_ * own, own);
  b.branch(
      equal(own_, 0), {}, [&] { add(b.integer(0), own); }, [&] { add(b.integer(own), dim - own); });
}

}  // namespace rocke::attention
