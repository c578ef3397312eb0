// The fused pass's share of dq. Two groups of waves each have the ds of 64 keys, and the product
// for dq sums over both, so they meet in LDS. That product comes one step after its ds was stored.
// So neither group waits for the other, and one's vector work can run during the other's products:
//
//   group 0   | s0 dp0 | ds0 | dv0 dk0 | s1 dp1 | ds1 | dq0 dv1 dk1 | s2 dp2 | ds2 | dv2 dk2 |
//   group 1        | s0 dp0 | ds0 | dv0 dk0 | s1 dp1 | ds1 | dv1 dk1 | s2 dp2 | ds2 | dq1 dv2 dk2 |
//
// The groups take blocks of 64 queries in turn, as drawn. Of the widest heads, whose block would
// take too many registers, each takes half of every block's columns.
#pragma once

#include "kernels/attention/backward_sums.h"

namespace rocke::attention {

// The named barriers of the exchange of ds start here.
inline constexpr int kFirstExchangeBarrier = 10;

// The same tile, by an address that seems to change with the step. Or wgmma's descriptors of it
// would each hold two registers through the loop.
tile::SharedTile anew(tile::SharedTile kept, Value step);

// Looks out for what statistics.h calls notices, in f16.
class DsWatch {
 public:
  DsWatch(const Spec& spec, const Arguments& arguments);

  ir::Carried carried() { return bits_ ? ir::Carried{&bits_} : ir::Carried(); }
  void see(const tile::Tile& ds);
  void give_notices(const BackwardJob& work, const tile::Tile& dk) const;

 private:
  const Arguments& a_;
  Value bits_;  // that any pair of ds had set
};

class DqAdder {
 public:
  // A spec that cannot be fused is a ValueError.
  static int lds_bytes(const Spec& spec);
  DqAdder(const tile::Team& team, const Spec& spec, const Arguments& arguments);

  void reset() { count_ = team_.builder().integer(0); }
  // What the loops over jobs and steps must carry.
  ir::Carried carried() { return {&count_}; }
  // Waits for the last step's ds of both groups. It comes once after each hand_over(), before the
  // next.
  void meet() const;
  void hand_over(const tile::Tile& ds) const;
  // Whether this group has a share of the last step's dq. That step was at `at`.
  Value is_due(const BackwardJob& work, const Passing& at) const;
  tile::Tile start(const tile::SharedTile& keys) const;
  // Waits for that product, but not for the `running` that were started after it. Integer sums have
  // the `factors` of that step's queries.
  void add(const BackwardJob& work, const Passing& at, const tile::Tile& dq, int running,
           const std::optional<tile::SharedTile>& factors) const;
  void end_step() { count_ = count_ + 1; }

 private:
  tile::SharedTile buffer(Value count) const;
  Value position(const Passing& at) const;

  const tile::Team& team_;
  const Spec& spec_;
  const Arguments& a_;
  tile::Team group_;
  tile::Mma product_;
  Value lds_;
  Value own_;    // group
  Value count_;  // of this workgroup's steps so far
};

// The kernel of backward_relay.cpp. A spec that it cannot run is a ValueError.
Pass relay_pass(const Spec& spec, const Target& target);
void build_relay(ir::Builder& builder, const Spec& spec);

}  // namespace rocke::attention
