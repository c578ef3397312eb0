// What the interpreter records of each loop over a range, and what the survey plans from that.
#pragma once

#include <set>

#include "lang/access.h"
#include "tile/pipeline.h"

namespace rocke::lang {

// A tile's worth of a tensor. If its rows are gathered, the piece's view has only the axis along
// them, and `rows` is a column of i64: where each starts, in bytes, or kNoRow.
struct Source {
  Piece piece;
  Object rows = {};
};
inline constexpr int64_t kNoRow = INT64_MIN;

// A load that every round of a loop makes.
struct LoopLoad {
  Piece piece;  // in a later run only its facts hold, not its values
  bool gathered;
  bool may_stage;
  tile::MemoryForm form;
  std::vector<ir::ValueId> values;  // those of the piece, then those of the rows
  std::vector<ir::Type> types;      // of the former
  std::optional<Tile> result;
};

struct LoopProduct {
  Shape shape;
  int depth;
  DType dtype;
  bool accumulates;
  bool in_every_round = false;
  // It may be one of the loop's loads as it is, or a variable from before the loop.
  struct Operand {
    int load = -1;
    std::string invariant;
    bool k_first = false;  // K is the first axis of that load or variable
  };
  std::array<Operand, 2> operands;
};

// Values that a copy needs for a later round. They are used before the body that computes them is
// built, so they stand in for the load's values from `first` on, until look_ahead.h fills them in.
struct Placeholders {
  std::vector<ir::ValueId> values;
  ir::ValueId round;
  size_t load, first;
};

// How one loop is staged.
struct Staging {
  std::map<size_t, LoopLoad> loads;  // by their order in the body
  tile::PipelineOptions options;
  bool asynchronous = false;  // its atoms read their operands from LDS themselves
  bool accumulates = false;   // nothing in a round needs the result of its last product
  bool chained = false;       // one product's a is computed, as attention's weights are
  size_t products = 0;
  // Of a skewed loop: which of the staged loads its last product reads. See turns.h.
  std::optional<size_t> late;
  // By staged load, if ping-pong gives each product a turn: the first that reads it.
  std::vector<int> phases;
  std::set<size_t> read_both_ways;  // the staged loads that products sum along both axes of
  // Variables that stay in LDS during the loop, with whether K is their first axis.
  std::map<std::string, bool> resident;
};

// The last product of a skewed loop's round, which the next round starts.
struct Deferred {
  std::optional<tile::MmaLayouts> layouts;
  Tile a, sums;
  tile::SharedLayout b;
  std::string variable;        // that gets its result
  std::optional<Tile> result;  // once it has started
};

struct Loop {
  Key key;
  std::string where;
  int depth = 0;           // of its body, in run-time loops and branches
  int lds_before = 0;      // that is taken when it starts
  ir::ValueId anchor = 0;  // the result of an op at the top of its body
  std::map<std::string, Block> invariants;
  std::vector<LoopLoad> loads;
  std::vector<LoopProduct> products;
  bool has_inner_products = false, in_pipeline = false;

  // While it is staged.
  const Staging* staging = nullptr;
  std::map<size_t, Object> tiles;          // this round's, by load
  std::map<size_t, Layout> gathered_rows;  // by load: which thread copies which
  std::map<size_t, Tile> read_ahead;       // by staged load, under ping-pong
  std::map<std::string, tile::SharedTile> resident;
  std::vector<Placeholders> placeholders;
  Deferred deferred;
};

// How much of the kernel's shape the compiler chooses. A run that fails is repeated with less.
enum class Effort : uint8_t {
  AsWritten,
  Lockstep,     // loops are staged, and all waves do the same
  Scheduled,    // with the target's best schedule
  Alternating,  // and groups of waves take turns at the matrix unit, so the loop has no barriers
  Skewed,       // and a round's last product runs during the next round
  Survey,       // the first run, which builds no products and learns what there is
};

}  // namespace rocke::lang
