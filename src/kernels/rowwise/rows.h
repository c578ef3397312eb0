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
// Where a row fits in one piece it is read once. Otherwise each pass is a loop that reads it again.
// A reduction combines a thread's own elements, then those of a wave's lanes, then the waves'
// through LDS. With spans=yes a row is cut into spans, each with a workgroup of its own.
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

  // Tells ptxas that this many waves can share a SIMD, if all tensors are runs of 16-bit elements.
  // Left alone it takes a few registers more than it needs, and a workgroup fewer fits.
  void fit_waves(int waves) const;

  // Starts the loads of these tensors, if a row fits in registers, so that no pass waits for one.
  void fetch(std::initializer_list<std::string_view> names);
  // Runs `body` for each piece of the rows. The verbs down to `inside` work on that piece.
  void sweep(const std::function<void()>& body, const ir::Carried& carried = {});
  // As f32. A number stands for a tensor that holds it everywhere.
  Tile read(std::string_view name);
  Tile read_raw(std::string_view name);
  // Row `index` of a table whose rows are the number `name`_pitch apart; zeros if not `valid`.
  Tile look_up(std::string_view name, Value index, Value valid) const;
  // From here on, `name` is row `index` of such a table. If not `valid`, it is also not written.
  void redirect(std::string_view name, Value index, Value valid);
  // Converts to the tensor's type. 8-bit types saturate.
  void write(std::string_view name, const Tile& piece) const;
  // The column of each element, counted from the start of the span.
  Tile columns() const;
  // Whether this thread's run of that chunk is in the rows. One that is not reads as zeros.
  Value inside(int chunk) const;

  // Passes over the rows, which give one value for each.
  Tile reduce(Value identity, const tile::Combine& combine, const Piece& piece);
  Tile sum(const Piece& piece);
  // Several in one pass and one exchange. If `repeated`, all of a thread's rows are the same.
  std::vector<Tile> sums(const std::vector<Piece>& pieces, bool repeated);
  // NaN wins.
  Tile largest(const Piece& piece);
  // The exchange that ends such a pass, for an op that makes its own. Each thread has a part for
  // each of its rows.
  Tile combine_threads(const Tile& parts, const tile::Combine& combine) const {
    return reduce_threads(team_, parts, layout_, 1, combine);
  }

  // Ends a kernel with `rare` for the rows whose value passes `test`, and `usual` for the others.
  // Both may make passes. `rare` reads a run at a time, so it takes few registers and little code.
  void finish_either(const Tile& values, const std::function<Value(Value)>& test,
                     const std::function<void()>& rare, const std::function<void()>& usual);

  // One element of each row, at `column` or else at the index of this workgroup's span.
  Tile read_one(std::string_view name, Value column = {}) const;
  void write_one(std::string_view name, const Tile& values, Value column = {}) const;

 private:
  struct Operand {
    DType dtype;
    Reach reach;
    tile::TensorView all;  // [the axes that number the rows..., columns]. A number is its base.
    tile::TensorView row;  // this thread's first
    Value valid;           // if it is redirected
  };

  void find_rows();
  const Operand& operand(std::string_view name) const;
  const Operand& tensor(std::string_view name) const;
  int chunk_column(int chunk) const;
  Value address(const Operand& of, Value moved, int chunk) const;
  std::vector<Tile> reduce_own(Value identity, const tile::Combine& combine,
                               const std::vector<Piece>& pieces);
  Tile read_piece(const Operand& from, Value moved, Value wanted) const;
  Value element_of_run(const Operand& of, Value run, int index) const;
  Value read_run(const Operand& from, Value at, Value wanted, int count) const;
  void write_run(const Operand& to, Value at, Value wanted, Value values) const;

  RowSpec spec_;
  tile::Team team_;
  tile::Layout layout_;
  std::map<std::string, Operand, std::less<>> operands_;
  std::map<std::string, Tile, std::less<>> held_;
  std::vector<Value> sizes_;  // of the axes that number the rows, but for the first
  Value row_;                 // this thread's first
  Value span_, span_start_;
  Value length_;
  Value live_;     // whether this thread has a row
  Value written_;  // if given, whether it may write that row
  Value column_;   // this thread's first, in the span
};

// A family whose kernels are `program` on the skeleton.
Family row_family(const std::string& name, void (*program)(RowKernel&));

// The two passes that every softmax starts with.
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

// Takes each row's largest magnitude to the largest of the type of `out`.
class Quantizer {
 public:
  // Makes a pass over the rows, and writes what they are divided by to `scale`.
  Quantizer(RowKernel& rows, const RowKernel::Piece& piece);

  tile::Tile operator()(const tile::Tile& piece) const;

 private:
  // The inverse of a subnormal scale is beyond f32, so it is two factors.
  tile::Tile power_of_two_, rest_;
};

}  // namespace rocke
