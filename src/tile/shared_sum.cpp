#include "tile/shared_sum.h"

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace rocke::tile {
namespace {

constexpr int kRun = 4;  // elements, of 4 bytes each
// Its upper half is a NaN that no arithmetic gives. Each counter mixes its own address in.
constexpr int64_t kTag = 0x7FA7'C3D9'B5E1'0000;

}  // namespace

SharedSum::SharedSum(const Team& team, Value lds, Value counter, Value terms)
    : team_(team),
      lds_(lds),
      counter_(counter),
      terms_(terms),
      seen_(team.builder().op(Opcode::AtomicLoad, {counter}, {}, DType::I64)) {}

// One thread fences for the team, whose barriers order the others' accesses with its own.
Value SharedSum::take_ticket() const {
  Builder& b = team_.builder();
  const auto barrier = [&] {
    if (team_.threads() == b.definition().block_size)
      b.op(Opcode::Sync);
    else
      team_.sync();
  };
  const Value leader = equal(team_.thread(), 0);
  const Value address = b.op(Opcode::Address, {counter_}, {}, DType::I64);
  const Value tag = (address & INT32_MAX) << 16 ^ kTag;
  // If the swap fails, another has put the tag there.
  b.when(leader & b.op(Opcode::CmpUle, {convert(terms_, DType::I64), seen_ - tag}),
         [&] { b.op(Opcode::AtomicCas, {counter_, seen_, tag}); });
  if (team_.target().has(Feature::CombinedCounter)) b.op(Opcode::WaitLoads, {}, {0});
  barrier();
  b.when(leader, [&] {
    b.op(Opcode::Fence);
    const Value before = b.op(Opcode::AtomicAdd, {counter_, b.integer(1, DType::I64)});
    const Value ticket = convert(before, DType::I32) & (kMostSharedTerms - 1);
    b.op(Opcode::Store, {lds_, ticket}, {0, 4});
    b.when(equal(ticket, terms_ - 1), [&] { b.op(Opcode::Fence); });
  });
  barrier();
  return ir::uniform(b.op(Opcode::Load, {lds_}, {0, 4}, DType::I32));
}

Value SharedSum::is_last() const {
  Builder& b = team_.builder();
  const Value last = equal(take_ticket(), terms_ - 1);
  b.when(last & equal(team_.thread(), 0),
         [&] { b.op(Opcode::AtomicStore, {counter_, b.integer(0, DType::I64)}); });
  return last;
}

Value SharedSum::add(Value slots, Value own, std::vector<Tile>& tiles, int most_at_once) const {
  Builder& b = team_.builder();
  // A slot is in the order of the registers, so every access is whole lines.
  std::vector<Value> runs;
  for (const Tile& tile : tiles) {
    if (tile.layout().slot_count() % kRun != 0)
      fail("a sum between workgroups needs a multiple of {} elements in each thread.", kRun);
    for (int slot = 0; slot < tile.layout().slot_count(); slot += kRun)
      runs.push_back(tile.slots(slot, kRun));
  }
  const int count = static_cast<int>(runs.size());
  const int pitch = team_.threads() * kRun * 4;
  const auto slot_of = [&](Value term) {
    return advance(advance(slots, convert(term, DType::I64) * (count * pitch)),
                   team_.thread() * (kRun * 4));
  };
  for (int i = 0; i < count; ++i)
    b.op(Opcode::Store, {slot_of(own), runs[i]}, {int64_t{i} * pitch, kRun * 4});

  const Value last = is_last();
  const ir::Type type = runs[0].type();
  // Nothing of the term is kept, which frees its registers for the loads.
  std::ranges::fill(runs, b.zero(type));
  const int at_once = std::clamp(16 / count, 1, most_at_once);
  b.loop(b.integer(0), select(last, terms_, 0), b.integer(at_once), {&runs}, [&](Value first) {
    std::vector<Value> loaded;
    for (int term = 0; term < at_once; ++term)
      for (int i = 0; i < count; ++i)
        loaded.push_back(b.op(Opcode::Load, {slot_of(min(first + term, terms_ - 1))},
                              {int64_t{i} * pitch, kRun * 4}, type));
    for (int i = 0; i < std::ssize(loaded); ++i) {
      const Value term =
          i < count ? loaded[i] : select(first + i / count < terms_, loaded[i], b.zero(type));
      runs[i % count] = runs[i % count] + term;
    }
  });
  auto next = runs.begin();
  for (Tile& tile : tiles) {
    const auto end = next + tile.layout().slot_count() / kRun;
    tile = Tile(tile.layout(), {std::exchange(next, end), end})
               .rearranged(tile.layout(), tile.width());
  }
  return last;
}

}  // namespace rocke::tile
