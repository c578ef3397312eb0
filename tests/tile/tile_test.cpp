// The laws of layouts at every coordinate of seeded random ones, and the verbs on the emulator.
#include "tile/tile.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>

#include "emit/llvm.h"
#include "emulator/emulator.h"
#include "tile/exchange.h"
#include "tile/reduce.h"
#include "tile/shared_layout.h"
#include "toolchain/compile.h"

namespace rocke::tile::test {
namespace {

using Factors = std::array<std::vector<int>, 2>;
using Places = std::set<Coord>;

// The factors of each axis become digits in a random order. `bits` twos number the threads, one of
// which may make copies.
Layout random_layout(std::mt19937& random, Factors factors, int bits) {
  Digits digits, threads, slots;
  for (const int axis : {0, 1}) {
    std::ranges::shuffle(factors[axis], random);
    int step = 1;
    for (const int size : factors[axis]) {
      digits.push_back({size, axis, step});
      step *= size;
    }
  }
  std::ranges::shuffle(digits, random);
  if (random() % 3 == 0) threads.push_back({2, 0, 0});
  for (const Digit& digit : digits)
    (digit.size == 2 && std::ssize(threads) < bits ? threads : slots).push_back(digit);
  std::ranges::shuffle(threads, random);
  return {threads, slots};
}

void for_random_layouts(const std::function<void(const Layout&)>& check) {
  std::mt19937 random(1);
  for (int i = 0; i < 60; ++i) {
    const Layout layout = random_layout(random, {{{2, 3}, {2, 2, 2, i % 2 == 0 ? 2 : 3}}}, i % 4);
    SCOPED_TRACE(to_string(layout));
    check(layout);
  }
}

Places held_by(const Layout& layout, int thread) {
  Places places;
  for (int slot = 0; slot < layout.slot_count(); ++slot) places.insert(layout.at(thread, slot));
  return places;
}

TEST(LayoutLaws, EveryElementIsHeldAndSlotAtFindsIt) {
  for_random_layouts([](const Layout& layout) {
    Places all;
    for (int t = 0; t < layout.thread_count(); ++t) all.merge(held_by(layout, t));
    const auto [rows, columns] = layout.shape();
    EXPECT_EQ(std::ssize(all), rows * columns);
    const Places first = held_by(layout, 0);
    for (const Coord& at : all) {
      EXPECT_TRUE(at[0] < rows && at[1] < columns);
      const int slot = layout.slot_at(at);
      EXPECT_TRUE(first.contains(at) ? slot >= 0 && layout.at(0, slot) == at : slot == -1);
    }
  });
}

TEST(LayoutLaws, SplitDigitsKeepEveryPlace) {
  for_random_layouts([](const Layout& layout) {
    const Digits& digits = layout.slots();
    int before = 1;
    for (const Digit& digit : digits) {
      const int cut = before * (digit.size % 2 == 0 ? 2 : digit.size);
      const auto [low, high] = split_digits(digits, cut);
      for (int i = 0; i < count(digits); ++i)
        EXPECT_EQ(place(digits, i), place(low, i % cut) + place(high, i / cut));
      before *= digit.size;
    }
  });
}

TEST(LayoutLaws, TransposingExchangesTheAxes) {
  for_random_layouts([](const Layout& layout) {
    const Layout flipped = layout.transposed();
    EXPECT_EQ(flipped.transposed(), layout);
    for (int t = 0; t < layout.thread_count(); ++t)
      for (int s = 0; s < layout.slot_count(); ++s)
        EXPECT_EQ(flipped.at(t, s), (Coord{layout.at(t, s)[1], layout.at(t, s)[0]}));
  });
}

TEST(LayoutLaws, APieceKeepsItsElementsInTheirThreads) {
  int proper = 0;
  for_random_layouts([&](const Layout& layout) {
    for (const int rows : {1, 2, 3, 6}) {
      for (int columns = 1; columns <= layout.shape()[1]; ++columns) {
        if (!layout.divides_into({rows, columns})) continue;
        const Layout piece = layout.piece({rows, columns});
        proper += piece != layout;
        for (int t = 0; t < layout.thread_count(); ++t) {
          Places inside = held_by(layout, t);
          std::erase_if(inside, [&](Coord at) { return at[0] >= rows || at[1] >= columns; });
          EXPECT_EQ(held_by(piece, t), inside);
        }
      }
    }
  });
  EXPECT_GT(proper, 100);
}

TEST(LayoutLaws, CollapsingProjectsWhatAThreadHolds) {
  for_random_layouts([](const Layout& layout) {
    for (const int axis : {0, 1}) {
      for (int t = 0; t < layout.thread_count(); ++t) {
        Places projected;
        for (const Coord& at : held_by(layout, t)) projected.insert(on_axis(axis, 0, at[1 - axis]));
        EXPECT_EQ(held_by(layout.collapsed(axis), t), projected);
      }
    }
  });
}

TEST(LayoutLaws, RunsCanBePutInConsecutiveSlots) {
  for_random_layouts([](const Layout& layout) {
    for (const int axis : {0, 1}) {
      const int run = layout.run_length(axis, 8);
      const Layout ordered = layout.with_runs_first(axis, run);
      for (int t = 0; t < layout.thread_count(); ++t) {
        EXPECT_EQ(held_by(ordered, t), held_by(layout, t));
        for (int s = 0; s < ordered.slot_count(); ++s) {
          EXPECT_EQ(ordered.at(t, s), ordered.at(t, s - s % run) + on_axis(axis, s % run));
          EXPECT_EQ(ordered.at(t, s)[axis] % run, s % run);
        }
      }
    }
  });
}

TEST(LayoutLaws, ASwizzleGivesEachElementAPlaceOfItsOwn) {
  for (const char* arch : {"gfx942", "gfx950", "gfx1201", "sm_90a"}) {
    const Target& gpu = target(arch);
    const Layout rows({{64, 0, 1}}, {{64, 1, 1}});
    const SharedAccess access = plan_access(gpu, rows, 1, DType::F16, Direction::Load);
    const SharedLayout plain = SharedLayout::plain(rows.shape(), 1, DType::F16);
    const SharedLayout swizzled = swizzled_for(gpu, plain, {access});
    EXPECT_GT(bank_conflicts(gpu, plain, access), 4) << arch;
    EXPECT_EQ(bank_conflicts(gpu, swizzled, access), 1) << arch;
    std::vector<int> uses(swizzled.size_bytes() / 2);
    for (int i = 0; i < 64 * 64; ++i) ++uses.at(swizzled.offset({i / 64, i % 64}) / 2);
    EXPECT_EQ(std::ranges::count(uses, 1), 64 * 64) << arch;
  }
}

// Element (i, j) starts as 32 i + j. Each thread stores its slots after `verb`.
void check_verb(const Target& gpu, const Layout& from,
                const std::function<Tile(const Team&, const Tile&)>& verb,
                const std::function<int(Coord)>& wanted) {
  const int threads = from.thread_count();
  Builder b("k", &gpu);
  b.definition().block_size = threads;
  const Value out = b.parameter("out", ir::Type::pointer(DType::I32, ir::Space::Global));
  const Team team(b, threads);
  const Tile result = verb(team, map(indices(team, from, 0), indices(team, from, 1),
                                     [](Value i, Value j) { return i * 32 + j; }));
  const Layout& layout = result.layout();
  const Value own = ir::advance(out, team.thread() * 4);
  for (int s = 0; s < layout.slot_count(); ++s)
    b.op(Opcode::Store, {own, result.slots(s, 1)}, {int64_t{4} * s * threads, 4});

  std::vector<int32_t> got(static_cast<size_t>(layout.slot_count()) * threads, -1), expected;
  for (int s = 0; s < layout.slot_count(); ++s)
    for (int t = 0; t < threads; ++t) expected.push_back(wanted(layout.at(t, s)));
  const auto address = reinterpret_cast<uint64_t>(got.data());
  const auto binary = compile_llvm(lower_to_llvm(std::move(b).finish(), gpu), gpu);
  open_emulator(gpu.name)->load(binary)->function("k")->launch(
      {.plan = {.block = {static_cast<uint32_t>(threads)}, .arguments = {Pointer{address}}},
       .host_memory = {{address, got.size() * sizeof(int32_t)}}});
  EXPECT_EQ(got, expected);
}

TEST(TileVerbs, RelayoutAndReduceKeepTheValuesOfAnyLayout) {
  std::mt19937 random(2);
  const Factors factors = {{{2, 2, 2, 3}, {2, 2, 2, 2, 2}}};
  for (const char* arch : {"gfx942", "gfx950", "gfx1151", "gfx1201"}) {
    for (const int axis : {0, 1}) {
      const Layout from = random_layout(random, factors, 7);
      // Two bits of the lane exchanged, which needs no LDS; or any layout.
      const auto [first, others] = split_digits(from.threads(), 2);
      const auto [second, rest] = split_digits(others, 2);
      const Layout to = axis == 0 ? Layout(second + first + rest, from.slots())
                                  : random_layout(random, factors, 7);
      SCOPED_TRACE(format("{}: {} to {}", arch, to_string(from), to_string(to)));
      const auto move = [&](const Team& team, const Tile& tile) {
        Tile moved = relayout(team, tile, to);
        EXPECT_EQ(moved.layout(), to);
        EXPECT_EQ(team.builder().definition().lds_bytes > 0, axis == 1);
        return moved;
      };
      check_verb(target(arch), from, move, [](Coord at) { return 32 * at[0] + at[1]; });
      const auto add = [&](const Team& team, const Tile& tile) {
        return reduce(team, tile, axis, [](Value x, Value y) { return x + y; });
      };
      check_verb(target(arch), from, add, [&](Coord at) {
        int sum = 0;
        for (; at[axis] < from.shape()[axis]; ++at[axis]) sum += 32 * at[0] + at[1];
        return sum;
      });
    }
  }
}

}  // namespace
}  // namespace rocke::tile::test
