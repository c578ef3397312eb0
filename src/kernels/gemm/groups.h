// How a grouped product finds its rows. A small launch first cuts the groups into tiles and lists
// them, so that a workgroup finds its own with one load, however many groups there are:
//
//   sizes   5 0 9        list   count | rows 0-5 of b[0] | rows 5-13 of b[2] | rows 13-14 of b[2]
//
// The rows of a may also be named by a table, and then the main loop's loader gathers them.
#pragma once

#include "kernels/gemm/problem.h"

namespace rocke {

// A group is cut into as few tiles of up to `most` rows as can be. They are multiples of `grain`
// but for the last, and as equal as that allows.
struct RowCut {
  int most = 0, grain = 0;

  auto operator<=>(const RowCut&) const = default;
};

// How this choice cuts the groups, if it works from a list.
std::optional<RowCut> listed_cut(int64_t groups, const GemmChoice& choice);

// The host does not know the sizes. These are the tiles of `height` rows in an average group, if
// each row fell in one at random.
double expected_tiles(double rows, double groups, double height);

const Family& gemm_tile_list_family();
TensorArg room_for_tile_list(Planner& planner, int64_t rows, int64_t groups, const RowCut& cut);
// One launch makes a list for each of one or two cuts of `rows` rows.
std::vector<TensorArg> add_tile_lists(Planner& planner, const TensorArg& sizes, int64_t rows,
                                      const std::vector<RowCut>& cuts);

// Adds those of a form's parameters that are about groups.
void add_group_parameters(Signature& signature, const GemmForm& form);

// Rows past the last group are one more group.
struct ListedTile {
  ir::Value first, end, group;
};

// These two are for a kernel that makes a list.
void close_tile_list(ir::Value list, ir::Value count);
void list_tile(ir::Value list, ir::Value index, const ListedTile& tile);
ir::Value count_of_listed_tiles(const Parameters& p);
// A word of the list, for dealing its tiles out. A kernel finds it zero, and leaves it so.
ir::Value counter_of_tile_list(const Parameters& p);
ListedTile listed_tile(const Parameters& p, ir::Value index);

// Whether a loader can gather the rows of this matrix.
bool can_gather(const TensorArg& a);
// Whether that of this choice could, were the problem's a such a matrix.
bool loader_gathers(const GemmProblem& problem, const GemmChoice& choice, const Target& target);
// The row of a that a row of the product reads.
ir::Value source_row(const Parameters& p, ir::Value row);
// The rows of `a` for those of the product from `first` up to `end`.
GatheredRows gathered_rows(const Parameters& p, const tile::TensorView& a, ir::Value first,
                           ir::Value end);

}  // namespace rocke
