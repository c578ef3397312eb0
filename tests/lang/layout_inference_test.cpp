// The pass on graphs that are written by hand.
#include "lang/layout_inference.h"

#include <gtest/gtest.h>

namespace rocke::lang::layout_test {
namespace {

// Different layouts of a 64x64 tile.
Layout with_runs_of(int width) { return Layout::spread({64, 64}, 1, width, 256); }

struct Graph {
  TiedLayout site(const Layout& usual) {
    sites.push_back(usual);
    return {usual, {static_cast<int>(sites.size()) - 1}};
  }
  std::vector<Layout> solved() const { return infer_layouts(sites, uses); }

  std::vector<Layout> sites;
  std::vector<LayoutUse> uses;
};

TEST(LayoutInference, SolvesTheExampleInItsHeader) {
  const Layout wide = with_runs_of(8), a = with_runs_of(4), c = with_runs_of(1);
  Graph graph;
  const TiedLayout x = graph.site(wide), bias = graph.site(Layout::spread({1, 64}, 1, 1, 256));
  const TiedLayout sums = graph.site(wide);
  graph.uses = {{x, a, 8192},
                {sums, c, 16 * 16384},
                {c, sums, 16 * 16384},
                {bias.transposed(), sums.collapsed(1), 256},
                {x, wide, 128, true}};
  EXPECT_EQ(graph.solved(), (std::vector{a, c.collapsed(1).transposed(), c}));
}

TEST(LayoutInference, TheHeavierUseWinsWhicheverComesFirst) {
  for (const int first : {100, 300}) {
    Graph graph;
    const TiedLayout x = graph.site(with_runs_of(8));
    graph.uses = {{x, with_runs_of(1), first}, {x, with_runs_of(2), 200}};
    EXPECT_EQ(graph.solved()[0], with_runs_of(first > 200 ? 1 : 2));
  }
}

TEST(LayoutInference, ALightUseMovesALongChainOfHeavyOnes) {
  Graph graph;
  TiedLayout last = graph.site(with_runs_of(8));
  for (int i = 0; i < 100; ++i) {
    const TiedLayout next = graph.site(with_runs_of(8));
    graph.uses.push_back({last, next, 1000});
    last = next;
  }
  graph.uses.push_back({last, with_runs_of(1), 10});
  EXPECT_EQ(graph.solved(), std::vector(101, with_runs_of(1)));
}

TEST(LayoutInference, BetweenTwoDemandsTheLightestUseIsTheConversion) {
  Graph graph;
  const TiedLayout x = graph.site(with_runs_of(8)), y = graph.site(with_runs_of(8));
  graph.uses = {{with_runs_of(1), x, 900}, {x, y, 100}, {y, with_runs_of(2), 500}};
  EXPECT_EQ(graph.solved(), (std::vector{with_runs_of(1), with_runs_of(2)}));
}

TEST(LayoutInference, APreferenceMovesOnlyItsOwnSite) {
  Graph graph;
  const TiedLayout reader = graph.site(with_runs_of(8)), user = graph.site(with_runs_of(2));
  graph.uses = {{reader, user, 100, true}, {reader, with_runs_of(1), 1000, true}};
  EXPECT_EQ(graph.solved(), (std::vector{with_runs_of(1), with_runs_of(2)}));
}

TEST(LayoutInference, AReductionsResultDoesNotMoveItsSource) {
  Graph graph;
  const TiedLayout x = graph.site(with_runs_of(8));
  graph.uses = {{x.collapsed(1), with_runs_of(1).collapsed(1), 100}};
  EXPECT_EQ(graph.solved()[0], with_runs_of(8));
}

}  // namespace
}  // namespace rocke::lang::layout_test
