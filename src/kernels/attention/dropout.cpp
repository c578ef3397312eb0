#include "kernels/attention/dropout.h"

#include <algorithm>
#include <bit>

#include "tile/exchange.h"
#include "tile/philox.h"

namespace rocke::attention {
namespace {

using namespace tile;

// The bits of a query and of a key that vary within a patch.
constexpr Coord kWithinPatch = {9, 7};

int bit_in_patch(Coord at) { return (at[0] & 1) | (at[0] & 8) >> 2 | (at[1] & 7) << 2; }

// A bit of the lane's index that moves within a patch, and how far that is in the patch's word.
struct LaneBit {
  int lane, distance;
};

std::vector<LaneBit> bits_within_patch(const Layout& layout) {
  std::vector<LaneBit> all;
  for (int lane = 1; lane < layout.thread_count(); lane *= 2)
    if (const int distance = bit_in_patch(layout.at(lane, 0)); distance > 0 && lane < 64)
      all.push_back({lane, distance});
  std::ranges::sort(all, {}, &LaneBit::distance);
  return all;
}

// The entry that these bits of the lane count up to, or the last.
Value by_lane(Value lane, std::span<const LaneBit> bits, std::span<const int> entries) {
  if (std::ranges::count(entries, entries[0]) == std::ssize(entries))
    return lane.builder->integer(entries[0]);
  const size_t half = size_t{1} << (bits.size() - 1);
  const std::span lower = bits.first(bits.size() - 1);
  if (entries.size() <= half) return by_lane(lane, lower, entries);
  return select(equal(lane & bits.back().lane, 0), by_lane(lane, lower, entries.first(half)),
                by_lane(lane, lower, entries.subspan(half)));
}

// Two lanes each keep the half of their word that is their own, and give the other half away. What
// told the lanes' elements apart in a word then tells which lane made them.
Value trade_halves(Value word, Value lane, LaneBit bit) {
  const Value lower = equal(lane & bit.lane, 0);
  const int64_t first_halves = 0xFFFFFFFF / ((int64_t{1} << bit.distance) + 1);
  const Value own = select(lower, lane.builder->integer(first_halves), 0xFFFFFFFF - first_halves);
  const Value turn = select(lower, lane.builder->integer(32 - bit.distance), bit.distance);
  // A shift of two copies is one instruction.
  const Value twice = bitcast(splat(exchange(word, bit.lane), 2), DType::I64);
  const Value turned = convert(twice >> convert(turn & 31, DType::I64), DType::I32);
  return ((word ^ turned) & own) ^ turned;
}

}  // namespace

// NVIDIA moves seven bits to predicates at once. Opaque keeps LLVM from shifting the word instead.
Value KeepMask::at(int slot) const {
  const Value word = words.at(places.at(slot) / 32);
  Builder& b = *word.builder;
  const Value bit = word & int64_t{1} << places[slot] % 32;
  return convert(b.target()->has(Feature::Ptx) ? b.op(Opcode::Opaque, {bit}) : bit, DType::I1);
}

// AMD spreads a bit over a word in one instruction, which Opaque keeps from becoming a comparison.
Tile KeepMask::apply(const Tile& tile) const {
  Builder& b = *words.at(0).builder;
  int slot = 0;
  return map(tile.rearranged(tile.layout(), 1), [&](Value x) {
    if (b.target()->has(Feature::Ptx)) return select(at(slot++), x, 0.0);
    const int place = places.at(slot++);
    const Value ones = b.op(Opcode::Ashr, {words[place / 32] << (31 - place % 32), b.integer(31)});
    return bitcast(bitcast(x, DType::I32) & b.op(Opcode::Opaque, {ones}), DType::F32);
  });
}

// A seed for each sequence makes its mask the same wherever it is in the batch.
Dropout::Dropout(const Team& team, const Arguments& a, const Sequence& sequence)
    : team_(team), a_(a), keys_before_(a[Role::KeyRanges] ? sequence.keys.cut_before : Value()) {
  const auto number = [&](Role role, Value given) {
    return a[role] ? convert(a.load(role, {sequence.index}), DType::I64) : given;
  };
  const Value seed = number(Role::Seeds, a.seed), offset = number(Role::Offsets, a.offset);
  const auto word = [](Value x, int shift) { return scalarized(convert(x >> shift, DType::I32)); };
  const Value zero = team.builder().integer(0);
  const PhiloxBlock block =
      philox({word(offset, 0), word(offset, 32), zero, zero + 1}, {word(seed, 0), word(seed, 32)});
  stream_ = {block[0], block[1] + sequence.index * a.shared_seed};
}

// The stream is in the counter and the key is zero, so the keys of the rounds take no registers.
// The first four bits of the numbers are Philox4x32-10. The next four are its words after 7 rounds,
// which already pass BigCrush, and the last 32 are a word of round 8.
Value Dropout::patch(Value head, Value query, Value eighth_key) const {
  const Value zero = team_.builder().integer(0);
  const std::array<PhiloxBlock, kPhiloxRounds> after =
      philox_rounds({eighth_key, stream_[0] + head, query, stream_[1]}, {zero, zero});
  Value kept = select(team_.builder().op(Opcode::CmpUlt, {after[7][1], a_.keep_rest}), zero - 1, 0);
  for (int i = kKeepBits - 1; i >= 0; --i) {
    // A set bit of the word stands for a clear one of the number.
    const Value random = after[i < 4 ? 9 : 6][i % 4], bit = a_.keep_bits[i];
    kept = (random & bit) | (kept & (random | bit));
  }
  return kept;
}

KeepMask Dropout::mask(const Layout& given, Side side, Value head, Value query, Value key) const {
  Builder& b = team_.builder();
  const Layout layout = side == Side::Queries ? given : given.transposed();
  const std::vector<LaneBit> bits = bits_within_patch(layout);
  const Value lane = team_.thread();
  const Point own = team_.origin(layout);
  if (keys_before_) key = key + keys_before_;

  // The lanes that differ only in `bits` have parts of the same patches.
  std::vector<Coord> patches;
  std::vector<size_t> patch_of_slot;
  for (int slot = 0; slot < layout.slot_count(); ++slot) {
    const Coord at = layout.at(0, slot);
    const Coord corner = {at[0] & ~kWithinPatch[0], at[1] & ~kWithinPatch[1]};
    patch_of_slot.push_back(std::ranges::find(patches, corner) - patches.begin());
    if (patch_of_slot.back() == patches.size()) patches.push_back(corner);
  }

  KeepMask mask;
  const size_t at_once = size_t{1} << bits.size();
  for (size_t first = 0; first < patches.size(); first += at_once) {
    const size_t count = std::min(at_once, patches.size() - first);
    const std::span traded = std::span(bits).first(std::bit_width(count - 1));
    std::array<std::vector<int>, 2> from_first;
    for (size_t i = first; i < first + count; ++i)
      for (const int axis : {0, 1})
        from_first[axis].push_back(patches[i][axis] - patches[first][axis]);
    const auto corner = [&](int axis) {
      return (own[axis] & ~kWithinPatch[axis]) + by_lane(lane, traded, from_first[axis]);
    };
    const Value row = query + corner(0) + patches[first][0];
    const Value eighth = (key >> 3) + (corner(1) >> 3) + patches[first][1] / 8;
    Value word = patch(head, row, eighth);
    if (keys_before_)
      b.branch((key & 7) > 0, {&word}, [&] {
        const Value shift = (key & 7) * 4;
        word = word >> shift | patch(head, row, eighth + 1) << (32 - shift);
      });
    for (const LaneBit bit : traded) word = trade_halves(word, lane, bit);
    // With too few patches to go round, lanes make the same ones.
    Value shift = b.integer(0);
    for (const LaneBit bit : std::span(bits).subspan(traded.size()))
      shift = shift + select(equal(lane & bit.lane, 0), b.integer(0), bit.distance);
    mask.words.push_back(ir::pinned(word >> shift));
  }

  for (int slot = 0; slot < layout.slot_count(); ++slot) {
    const size_t index = patch_of_slot[slot];
    int place = static_cast<int>(index / at_once) * 32 + bit_in_patch(layout.at(0, slot));
    for (size_t i = 0; i < bits.size(); ++i) place += (index >> i & 1) != 0 ? bits[i].distance : 0;
    mask.places.push_back(place);
  }
  return mask;
}

}  // namespace rocke::attention
