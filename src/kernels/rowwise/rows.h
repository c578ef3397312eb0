// The skeleton of every op that works along rows. It owns addresses, tails, loops and the exchange
// between threads, so an op states only its arithmetic:
//
//   const Tile sum = rows.sum([&] { return rows.read("x"); });
//   rows.sweep([&] { rows.write("out", map(rows.read("x"), sum, std::divides())); });
//
// A workgroup holds one piece of the rows at a time. Each thread holds `chunks` runs of it, and a
// run is the `width` elements of one access. With lanes=4 rows=2 chunks=2, the threads are:
//
//             chunk 0         chunk 1                          chunk 0       chunk 1
//   row 0   | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3 |   `width` rows | 0 | 2 | 4 | 6 | 0 | 2 | 4 | 6 |
//   row 1   | 4 | 5 | 6 | 7 | 4 | 5 | 6 | 7 |   `width` rows | 1 | 3 | 5 | 7 | 1 | 3 | 5 | 7 |
//           a cell is `width` columns                        down=yes: a cell is one column
//
// Where a row fits in one piece it is read once. Otherwise each pass is a loop that reads it again:
// the first `kept` pieces from LDS, and the rest from memory, the last pass from the end backwards.
// A reduction combines a thread's own elements, then those of a wave's lanes, then the waves'
// through LDS.
//
// Rows of odd length start anywhere, and there are two ways to move them 16 bytes at a time:
//
//   access=peeled   |e e e| run | run | run | run |e e|    The edges `e` are one more piece, whose
//                         ^ aligned                        runs are single elements.
//
//   access=staged   | row 0 | row 1 | row 2 | row 3 |      A workgroup's rows are one aligned
//   block,
//                   | run | run | run | run | run |        which goes to and from LDS.
//
// With spans=yes a row is cut into spans, each with a workgroup of its own. An op with passes then
// takes a launch for each. Stage n merges the summaries that all spans made of the passes before
// pass n, makes that pass over its own span, and leaves its summary in `partials`.
//
// With resident=n a compute unit has n workgroups, which take the pieces of rows in turns. A thread
// then meets the same columns in every turn, so it can sum down them.
#pragma once

#include <map>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/operation.h"
#include "kernels/rowwise/spec.h"
#include "tile/arithmetic.h"
#include "tile/reduce.h"

namespace rocke {

class RowKernel {
 public:
  using Tile = tile::Tile;
  using Value = ir::Value;
  using Piece = std::function<Tile()>;
  using Summary = std::vector<Tile>;  // a few values for each row

  RowKernel(ir::Builder& builder, const RowSpec& spec);

  ir::Builder& builder() const { return team_.builder(); }
  // The index of the spec's function among `names`.
  size_t function_among(const std::vector<std::string_view>& names) const;
  bool has(std::string_view name) const { return operands_.contains(name); }
  DType dtype(std::string_view name) const { return operand(name).dtype; }
  Value number(std::string_view name) const;
  // The columns of this workgroup's span, which for most ops is the whole row.
  Value length() const { return length_; }
  Value span_start() const { return span_start_; }  // an i64
  // Whether each of a thread's runs goes down rows that all have the same element of this tensor.
  bool repeats(std::string_view name) const {
    return spec_.down && tensor(name).reach == Reach::Same;
  }
  // One value for each row.
  Tile each_row(Value value) const { return Tile::filled(layout_.collapsed(1), value, 1); }
  Tile filled(Value value) const { return Tile::filled(layout_, value, spec_.width); }

  // Tells ptxas that this many waves can share a SIMD, if all tensors are runs of 16-bit elements.
  // Left alone it takes a few registers more than it needs, and a workgroup fewer fits.
  void fit_waves(int waves) const;

  // Whether each pass costs a trip through memory or a launch, so that an op should make few.
  bool streams() const { return spec_.config.loop || spec_.stage > 0; }
  // Whether an earlier launch has made the first pass.
  bool resumes() const { return spec_.stage > 1; }

  // Starts the loads of those of these tensors that the kernel has, as far as they fit in
  // registers, so that no pass waits for one. These are also the tensors that `kept` is about.
  void fetch(std::initializer_list<std::string_view> names);
  // As fetch, under early=yes.
  void fetch_early(std::initializer_list<std::string_view> names);
  // Runs `body` for each piece of the rows. The verbs down to `inside` work on that piece.
  void sweep(const std::function<void()>& body, const ir::Carried& carried = {});
  // As f32. A number stands for a tensor that holds it everywhere.
  Tile read(std::string_view name);
  Tile read_raw(std::string_view name);
  // Row `index` of a table whose rows are the number `name`_pitch apart; zeros if not `valid`.
  Tile look_up(std::string_view name, Value index, Value valid) const;
  // From here on, `name` is row `index` of such a table. If not `valid`, it is also not written.
  void redirect(std::string_view name, Value index, Value valid);
  // Converts to the tensor's type. Types of 8 and 4 bits saturate.
  void write(std::string_view name, const Tile& piece) const;
  // The column of each element, counted from the start of the span.
  Tile columns() const;
  // Whether this thread's run of that chunk is in the rows. One that is not reads as zeros.
  Value inside(int chunk) const;
  // Whether the piece is the edges. In a pass that carries values, all others come in order first.
  bool at_edges() const { return at_edges_; }
  // Combines this thread's own elements of the piece, for each of its rows.
  Tile reduce_piece(Value identity, const tile::Combine& combine, const Tile& piece) const;
  // How many those are, as f32.
  Tile piece_length() const;

  // For a spec with `group`. The piece holds whole groups, and these tiles have a value for each of
  // a thread's runs, which is that of the run's group.
  bool has_groups() const { return spec_.group > 0; }
  Tile reduce_groups(Value identity, const tile::Combine& combine, const Tile& piece) const;
  void write_groups(std::string_view name, const Tile& values) const;
  // Repeats each value over its run.
  Tile over_runs(const Tile& values) const;

  // Passes over the rows, which give one value for each.
  Tile reduce(Value identity, const tile::Combine& combine, const Piece& piece);
  Tile sum(const Piece& piece);
  // Several in one pass and one exchange. If `repeated`, all of a thread's rows are the same.
  std::vector<Tile> sums(const std::vector<Piece>& pieces, bool repeated);
  // NaN wins.
  Tile largest(const Piece& piece);
  // Any such pass. Each thread begins with `start`, and `add` takes a piece into its summary.
  // `merge` makes one of those of a row's threads, which stand for so many `columns`, as f32.
  Summary summarize(const std::vector<Value>& start, const std::function<void(Summary&)>& add,
                    const std::function<Summary(const Summary&, Value columns)>& merge);
  // The exchange that ends a pass. Each thread has a part for each of its rows.
  Tile combine_threads(const Tile& parts, const tile::Combine& combine) const;

  // Ends a kernel with `rare` for the rows whose value passes `test`, and `usual` for the others.
  // Both may make passes. `rare` reads a run at a time, so it takes few registers and little code.
  // A kernel that resumes must not have read what it may overwrite.
  void finish_either(const Tile& values, const std::function<Value(Value)>& test,
                     const std::function<void()>& rare, const std::function<void()>& usual);

  bool takes_turns() const { return spec_.config.resident > 0; }
  // If so, this runs `body` for each piece of rows that falls to this workgroup, with these
  // tensors fetched. What was fetched before must be the same for all rows, and stays.
  void in_turns(const std::vector<std::string>& names, const ir::Carried& carried,
                const std::function<void()>& body);
  // As finish_either, within a turn. `rare` also takes any usual rows that share its exchanges.
  void either(const Tile& values, const std::function<Value(Value)>& test,
              const ir::Carried& carried, const std::function<void()>& rare,
              const std::function<void()>& usual);
  // Under lean=yes, what follows unpacks the fetched tensors anew, and only once `awaited` is
  // known. That takes instructions, and saves the registers of their f32 copies.
  void unpack_after(Value awaited);
  // Sums a piece down its rows, into this workgroup's row of a table.
  void write_column_sums(std::string_view name, const Tile& own);

  // One element of each row, at `column`. If that is not given, each span of a reduction has its
  // own, and the stages of a split op share the first.
  Tile read_one(std::string_view name, Value column = {}) const;
  void write_one(std::string_view name, const Tile& values, Value column = {}) const;

 private:
  struct Operand {
    DType dtype;
    Reach reach;
    tile::TensorView all;  // [the axes that number the rows..., columns]. A number is its base.
    tile::TensorView row;  // this thread's first
    Value valid;           // if it is redirected
    Value staged;          // the block in LDS, once it is there
    Value kept;            // each thread's own runs of the first pieces, in LDS
  };

  void find_rows();
  void move_to(Value row);
  void prefetch_row(const Operand& of) const;
  // Whether it holds for any of the threads that must take a pass together.
  Value anywhere(Value condition) const;
  void peel();
  // Runs `body` with the edges for the piece, if the rows have any.
  void on_edges(const std::function<void()>& body);
  void hold(std::initializer_list<std::string_view> names);
  void in_parts(const std::function<void()>& body);
  const Operand& operand(std::string_view name) const;
  const Operand& tensor(std::string_view name) const;
  int chunk_column(int chunk) const;
  Value within_row(int chunk) const;
  Value column_of(int chunk) const;
  std::vector<Value> reduce_runs(Value identity, const tile::Combine& combine,
                                 const Tile& piece) const;
  void take_in(Tile& total, Value identity, const tile::Combine& combine, const Tile& piece) const;
  Summary add_threads(Summary results, bool repeated) const;

  // These are in accesses.cpp.
  Value address(const Operand& of, Value moved, int chunk) const;
  Tile read_piece(const Operand& from, Value moved, Value wanted) const;
  Value element_of_run(const Operand& of, Value run, int index) const;
  Value read_run(const Operand& from, Value at, Value wanted, int count) const;
  void write_run(const Operand& to, Value at, Value wanted, Value values) const;
  Tile read_column(const Operand& from, Value column, Value wanted) const;
  void write_column(const Operand& to, Value column, Value wanted, const Tile& values) const;
  class Block;
  void stage(std::span<const std::string_view> names);
  Value staged_address(Value buffer, int chunk) const;
  Value kept_address(const Operand& of, int chunk) const;
  void keep_piece() const;
  Tile read_again(const Operand& from) const;
  void write_block(const Operand& to, const Tile& runs) const;

  RowSpec spec_;
  tile::Team team_;
  tile::Layout layout_;
  std::map<std::string, Operand, std::less<>> operands_;
  std::map<std::string, Tile, std::less<>> held_, held_edges_;
  std::vector<Value> sizes_;  // of the axes that number the rows, but for the first
  Value rows_, columns_;      // of the whole call
  Value first_row_;           // this workgroup's
  Value row_;                 // this thread's first
  Value spans_, span_, span_start_;
  Value length_;
  Value head_, body_;  // of a peeled span: the elements before its runs, and those in them
  Value live_;         // whether this thread has a row
  Value written_;      // if given, whether it may write that row
  Value lane_;         // this thread's place among those of its row
  Value column_;       // its first, in the span or else among the edges
  Value end_;          // of the columns that the piece may hold
  Value awaited_;      // a zero that needs the early loads
  Value first_;        // inside a loop, the piece's first column
  bool at_edges_ = false;
  int passes_ = 0, loops_ = 0;  // so far
  bool ended_ = false;          // this stage has made its pass, so all that follows is left out
};

// A family whose kernels are `program` on the skeleton.
Family row_family(const std::string& name, void (*program)(RowKernel&));

// What every softmax starts with: two passes, or one where the rows stream.
struct SoftmaxSums {
  using Exponential = ir::Value (*)(ir::Value);

  // Another `exponential` may give any constant times e to the power.
  SoftmaxSums(RowKernel& rows, const RowKernel::Piece& logits, Exponential exponential = ir::exp);

  // The exponential of each logit less its row's largest.
  tile::Tile powers(const tile::Tile& logits) const;

  Exponential exponential;
  tile::Tile largest;
  tile::Tile sum;  // of the powers
};

// Divides each row, or each group, by a scale that suits the type of `out`, and writes that to
// `scale`. quantize.h has the host's side.
class Quantizer {
 public:
  // Makes a pass over the rows, unless they have groups.
  Quantizer(RowKernel& rows, const RowKernel::Piece& piece);

  tile::Tile operator()(const tile::Tile& piece) const;

 private:
  struct Scaling {
    tile::Tile scale;
    std::vector<tile::Tile> factors;  // of its inverse
  };

  Scaling scaling_for(const tile::Tile& largest) const;

  const RowKernel& rows_;
  Scaling scaling_;  // of whole rows
};

}  // namespace rocke
