#include "kernels/delta/channel_decays.h"

#include <algorithm>

#include "tile/exchange.h"

namespace rocke::delta {

using namespace tile;

namespace {

// One atom deep, since each channel takes three registers for each token.
MmaLayouts channel_layouts(DType dtype, const Target& target) {
  const Atom& atom = atom_for(dtype, target);
  const int run =
      MmaLayouts(atom, {kChunk, kChunk}, atom.k, {1, 1}).a_in_registers().collapsed(0).slot_count();
  return {atom, {kChunk, kChunk}, atom.k, {1, 1}, target.has(Feature::WmmaRepeated) ? 0 : run};
}

}  // namespace

ChannelDecays::ChannelDecays(const Team& team, DType dtype)
    : team_(team),
      dtype_(dtype),
      mma_(team, channel_layouts(dtype, team.target())),
      own_(mma_.a_in_registers().collapsed(1).slot_count()),
      pairs_(dealt(mma_.c(), true)) {
  const Layout operand = dealt(mma_.a_in_registers(), false);
  Digits channels = operand.collapsed(0).slots();
  std::ranges::sort(channels, {}, &Digit::step);
  Digits threads = operand.threads();
  // Where both halves of a wave hold all of an operand, each works out half of it.
  if (threads.back().step == 0) {
    channels.back().size /= 2;
    threads.back() = {2, 1, channels.back().size};
  }
  rows_ = Layout(threads, channels + Digits{{own_, 0, 1}});
}

// The bits of a token's number turn, so that those which a lane's slots count are the lowest.
Layout ChannelDecays::dealt(const Layout& layout, bool both_axes) const {
  const int lanes = kChunk / own_;
  const auto turned = [&](const Digits& digits) {
    Digits all;
    for (const Digit& digit : digits) {
      if (digit.step == 0 || (digit.axis == 1 && !both_axes)) {
        all.push_back(digit);
        continue;
      }
      for (int step = digit.step; step < digit.step * digit.size; step *= 2)
        all.push_back({2, digit.axis, step < lanes ? step * own_ : step / lanes});
    }
    return all;
  };
  return {turned(layout.threads()), turned(layout.slots())};
}

// Where no instruction rounds to bf16, ties go away from zero, which takes a third of the work.
Tile ChannelDecays::rounded(const Tokens& tokens) const {
  const Tile wide(rows_, tokens);
  if (dtype_ == DType::F16 || team_.target().has(Feature::PackedConversions))
    return convert(wide, dtype_);
  return map(wide.rearranged(rows_, 2), [&](Value pair) {
    const Value bits = bitcast(pair, ir::Type::vector(DType::I32, 2)) + 0x8000;
    const Value halves = bitcast(bits, ir::Type::vector(DType::I16, 4));
    return bitcast(ir::pack(std::array{slice(halves, 1), slice(halves, 3)}),
                   ir::Type::vector(dtype_, 2));
  });
}

void ChannelDecays::add_level(Tile& sums, int level, const Tokens& left,
                              const Tokens& right) const {
  const auto operand = [&](const Tokens& tokens, const Layout& layout) {
    return Tile(layout, relayout(team_, rounded(tokens), dealt(layout, false)).chunks());
  };
  const Tile all =
      mma_(operand(left, mma_.a_in_registers()), operand(right, mma_.b().value_or(Layout())));
  const Point origin = team_.origin(pairs_);
  // Else the masks of all levels would stay in registers.
  const Value blocks = ir::pinned((origin[0] ^ origin[1]) / level);
  std::vector<Value> kept = sums.rearranged(pairs_, 1).chunks();
  for (int slot = 0; slot < pairs_.slot_count(); ++slot) {
    const Coord at = place(pairs_.slots(), slot);
    // The lanes for which the slot is a pair of this level. None differs in the lowest bits.
    const int wanted = (at[0] ^ at[1]) / level ^ 1;
    if (wanted * level % own_ == 0)
      kept[slot] = fma(all.slots(slot, 1),
                       select(equal(blocks, wanted), team_.builder().real(1), 0.0), kept[slot]);
  }
  // Left alone, LLVM would keep the products of all levels until the end.
  sums = map({pairs_, std::move(kept)}, [](Value x) { return ir::pinned(x); });
  team_.fence_schedule();
}

ChannelDecays::Decayed ChannelDecays::add(Tile& sums, const Tile& k, const Tile& q,
                                          const Tile& decays) const {
  const int channels = rows_.slot_count() / own_;
  const auto tokens_of = [&](const Tile& tile) {
    return tile.rearranged(rows_, channels).chunks();
  };
  // At each level: k and q since the start of their block, k until its end, and the decay of that
  // block, which is in the place of a lane's first token of it.
  Tokens since = tokens_of(k), queries = tokens_of(q), until = since, totals = tokens_of(decays);
  for (int i = 0; i < own_; ++i) {
    since[i] = since[i] * totals[i];
    queries[i] = queries[i] * totals[i];
  }
  Tokens left(own_), right(own_);
  for (int level = 1; level < own_; level *= 2) {
    for (int i = 0; i < own_; ++i) {
      const bool odd = (i & level) != 0;
      const Value other = totals[(i ^ level) & -level];
      left[i] = odd ? queries[i] : until[i];
      right[i] = odd ? since[i] : until[i];
      for (Tokens* each : odd ? std::vector{&since, &queries} : std::vector{&until})
        (*each)[i] = (*each)[i] * other;
    }
    add_level(sums, level, left, right);
    for (int i = 0; i < own_; i += 2 * level) totals[i] = totals[i] * totals[i + level];
  }
  // From here on, all of a lane's tokens take the same factors.
  Value total = totals[0], before = splat(team_.builder().real(1), channels), after = before;
  int lane = 1;
  while (rows_.at(lane, 0)[0] != own_) lane *= 2;
  for (int level = own_; level < kChunk; level *= 2, lane *= 2) {
    const Value odd = splat((team_.thread() & lane) > 0, channels), other = exchange(total, lane);
    const Value if_odd = select(odd, before, 0.0), if_even = select(odd, 0.0, after);
    for (int i = 0; i < own_; ++i) {
      const Value even = until[i] * if_even;
      left[i] = fma(queries[i], if_odd, even);
      right[i] = fma(since[i], if_odd, even);
    }
    add_level(sums, level, left, right);
    before = select(odd, before * other, before);
    after = select(odd, after, after * other);
    total = total * other;
  }
  for (int i = 0; i < own_; ++i) {
    since[i] = since[i] * before;
    queries[i] = queries[i] * before;
    until[i] = until[i] * after;
  }
  return {
      {rounded(since), rounded(queries), rounded(until)},
      {Layout(rows_.collapsed(0).threads(), split_digits(rows_.slots(), channels).first), {total}}};
}

}  // namespace rocke::delta
