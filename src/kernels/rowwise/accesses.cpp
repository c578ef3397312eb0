// The loads and stores of the row skeleton.
#include <algorithm>

#include "ir/narrow.h"
#include "kernels/common/checks.h"
#include "kernels/rowwise/rows.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;
using ir::Type;

// The code of a magnitude, before it is rounded, is the least of three lines and 7. Added to 2^23,
// each is rounded to nearest even into the low bits of a float.
Value in_fp4_pairs(Value values) {
  constexpr double kRounder = 0x1p23;
  const int count = values.type().count, in_word = std::min(count, 8);
  const Value size = ir::magnitude(values);
  const Value rounded = min(min(fma(size, 2.0, kRounder), size + (kRounder + 2)),
                            min(fma(size, 0.5, kRounder + 4), kRounder + 7));
  const Type words = values.type().with_element(DType::I32);
  const Value codes = (bitcast(values, words) >> 28 & 8) | bitcast(rounded, words);
  std::vector<Value> parts;
  for (int first = 0; first < count; first += in_word) {
    // Only the first two have the float's exponent left in the word.
    Value word = slice(codes, first + in_word - 1);
    for (int i = in_word - 2; i >= 0; --i) word = word * 16 + slice(codes, first + i);
    word = word - int64_t{0xFB000000};
    parts.push_back(convert(word, in_word == 8   ? DType::I32
                                  : in_word == 4 ? DType::I16
                                                 : DType::I8));
  }
  return bitcast(ir::pack(parts), Type::vector(DType::I8, count / 2));
}

// Words are made of the pairs that the hardware gives, or LLVM would take those apart into bytes.
Value in_fp8_words(Value values, DType dtype) {
  const auto pair = [&](int first) {
    return bitcast(ir::saturate(slice(values, first, 2), dtype), DType::I16);
  };
  std::vector<Value> words;
  for (int first = 0; first < values.type().count; first += 4)
    words.push_back(
        ir::pinned(bitcast(ir::pack(std::array{pair(first), pair(first + 2)}), DType::I32)));
  return bitcast(ir::pack(words), values.type().with_element(dtype));
}

Value stored_as(Value values, DType dtype) {
  if (dtype == DType::FP4E2M1X2) return in_fp4_pairs(values);
  if (values.type().element == storage_type(dtype)) return values;
  if (is_fp8(dtype) && values.type().count % 4 == 0) return in_fp8_words(values, dtype);
  return is_quantized(dtype) ? ir::saturate(values, dtype) : convert(values, storage_type(dtype));
}

// A run that is not aligned, cut from the aligned words around it.
Value read_shifted(Value wanted, Value at, int count) {
  const Type type = Type::vector(at.type().element, count);
  const int size = type.bits() / 8, element = bytes(type.element);
  const int unit = std::min(size, kChunkBytes);
  const Value address = at.builder->op(Opcode::Address, {at}, {}, DType::I64);
  const Value shift = convert(address, DType::I32) & (unit - 1);
  const Value start = advance(at, wide(0 - shift));
  std::vector<Value> words;
  for (int offset = 0; offset <= size; offset += unit) {
    const Value part = bitcast(read_if(wanted, advance(start, offset), unit / element),
                               Type::vector(DType::I32, unit / 4));
    for (int i = 0; i < unit / 4; ++i) words.push_back(slice(part, i));
  }
  for (int step = unit / 8; step > 0; step /= 2) {
    const Value stays = equal(shift & 4 * step, 0);
    for (size_t i = 0; i + step < words.size(); ++i)
      words[i] = select(stays, words[i], words[i + step]);
    words.resize(words.size() - step);
  }
  for (size_t i = 0; element < 4 && i + 1 < words.size(); ++i) {
    const Value both = bitcast(ir::pack(std::span(words).subspan(i, 2)), DType::I64);
    words[i] = convert(both >> wide((shift & 3) * 8), DType::I32);
  }
  words.pop_back();
  return bitcast(ir::pack(words), type);
}

Value read_lds(Value at, int count) {
  const Type type = Type::vector(at.type().element, count);
  return at.builder->op(Opcode::Load, {at}, {0, std::min(type.bits() / 8, kChunkBytes)}, type);
}

void write_lds(Value at, Value values) {
  at.builder->op(Opcode::Store, {at, values}, {0, std::min(values.type().bits() / 8, kChunkBytes)});
}

}  // namespace

// A workgroup's rows of one dense tensor, as the runs of 16 bytes that its threads take in turn.
// Only the last block of a tensor can end with part of a run, whose elements move one by one.
class RowKernel::Block {
 public:
  Block(const RowKernel& rows, const Operand& tensor)
      : thread_(rows.team_.thread()),
        size_(bytes(tensor.dtype)),
        run_(kChunkBytes / size_),
        turn_(rows.team_.threads() * run_),
        turns_(ceil_div(rows.spec_.config.chunks * rows.spec_.width, run_)),
        start_(offset_by(tensor.all.base, wide(rows.first_row_) * rows.columns_)),
        length_(min(max(rows.rows_ - rows.first_row_, 0), rows.spec_.config.rows) * rows.length_),
        ragged_(length_ & -run_),
        buffer(rows.builder().allocate_lds(int64_t{turn_ * turns_ + run_} * size_, kChunkBytes,
                                           start_.type().element)) {}

  std::vector<Value> load() const {
    std::vector<Value> all;
    for (int i = 0; i < turns_; ++i) all.push_back(read_if(place(i) < ragged_, in_memory(i), run_));
    all.push_back(read_if(leftover() < length_, offset_by(start_, leftover())));
    return all;
  }

  // All of the buffer gets a value, since threads past the end of a row read it too.
  void keep(const std::vector<Value>& loaded) const {
    Builder& b = *thread_.builder;
    for (int i = 0; i < turns_; ++i)
      b.when(equal(place(i), ragged_) ^ 1, [&] { write_lds(in_lds(place(i)), loaded[i]); });
    b.when(thread_ < run_, [&] { write_lds(in_lds(leftover()), loaded.back()); });
  }

  void store() const {
    Builder& b = *thread_.builder;
    for (int i = 0; i < turns_; ++i)
      write_if(place(i) < ragged_, in_memory(i), read_lds(in_lds(place(i)), run_));
    b.when(leftover() < length_, [&] {
      b.op(Opcode::Store, {offset_by(start_, leftover()), read_lds(in_lds(leftover()), 1)},
           {0, size_});
    });
  }

 private:
  Value place(int turn) const { return thread_ * run_ + turn * turn_; }
  Value leftover() const { return ragged_ + thread_; }
  Value in_memory(int turn) const {
    return advance(offset_by(start_, place(0)), turn * turn_ * size_);
  }
  Value in_lds(Value element) const { return advance(buffer, element * size_); }

  Value thread_;
  int size_, run_, turn_, turns_;
  Value start_, length_, ragged_;

 public:
  const Value buffer;
};

void RowKernel::stage(std::span<const std::string_view> names) {
  std::vector<std::pair<Block, std::vector<Value>>> blocks;
  for (const std::string_view name : names) {
    if (!has(name) || operand(name).reach != Reach::Block || operand(name).staged) continue;
    const Block block(*this, operand(name));
    operands_.find(name)->second.staged = block.buffer;
    blocks.emplace_back(block, block.load());
  }
  for (const auto& [block, loaded] : blocks) block.keep(loaded);
  if (!blocks.empty()) team_.sync();
}

Value RowKernel::staged_address(Value buffer, int chunk) const {
  const int size = bytes(buffer.type().element);
  const Value first = (row_ - first_row_) * length_ + column_;
  return advance(advance(buffer, first * size), chunk_column(chunk) * size);
}

void RowKernel::write_block(const Operand& to, const Tile& runs) const {
  const Block block(*this, to);
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk) {
    const Value values = stored_as(runs.chunks()[chunk], to.dtype), within = within_row(chunk);
    const auto write = [&] { write_lds(staged_address(block.buffer, chunk), values); };
    within ? builder().when(within, write) : write();
  }
  team_.sync();
  block.store();
}

// No other thread reads these runs, so they need no barrier.
Value RowKernel::kept_address(const Operand& of, int chunk) const {
  const int run = spec_.width * bytes(of.dtype), all = run * team_.threads();
  const Value piece = first_ / spec_.piece_columns() * (all * spec_.config.chunks);
  return advance(advance(of.kept, piece + team_.thread() * run), chunk * all);
}

void RowKernel::keep_piece() const {
  for (const auto& [name, each] : operands_) {
    if (!each.kept) continue;
    const auto found = held_.find(name);
    const Tile piece = found != held_.end() ? found->second : read_piece(each, {}, each.valid);
    const Operand& to = each;
    builder().when(first_ < spec_.config.kept * spec_.piece_columns(), [&] {
      for (int chunk = 0; chunk < spec_.config.chunks; ++chunk)
        write_lds(kept_address(to, chunk), piece.chunks()[chunk]);
    });
  }
}

Tile RowKernel::read_again(const Operand& from) const {
  if (!from.kept || loops_ == 0 || !first_ || at_edges_) return read_piece(from, {}, from.valid);
  Tile piece = Tile::filled(layout_, builder().zero(from.kept.type().element), spec_.width);
  builder().branch(
      first_ < spec_.config.kept * spec_.piece_columns(), piece.carried(),
      [&] {
        int chunk = 0;
        piece =
            map(piece, [&](Value) { return read_lds(kept_address(from, chunk++), spec_.width); });
      },
      [&] { piece = read_piece(from, {}, from.valid); });
  return piece;
}

Value RowKernel::address(const Operand& of, Value moved, int chunk) const {
  const int halvings = of.dtype == DType::FP4E2M1X2 ? 1 : 0;
  const Value column = span_start_ + wide(at_edges_ ? column_of(chunk) : column_);
  const Value first = of.row.at(0, halvings > 0 ? column >> halvings : column).base;
  return offset_by(moved ? offset_by(first, moved) : first,
                   of.row.strides[0] * (at_edges_ ? 0 : chunk_column(chunk) >> halvings));
}

Value RowKernel::element_of_run(const Operand& of, Value run, int index) const {
  return offset_by(run, of.all.strides[spec_.axes - (spec_.down ? 1 : 0)] * index);
}

Value RowKernel::read_run(const Operand& from, Value at, Value wanted, int count) const {
  if (from.reach == Reach::Run) return read_if(wanted, at, count);
  if (from.reach == Reach::Same) return splat(read_if(wanted, at), count);
  if (from.reach == Reach::Shifted && count * bytes(from.dtype) >= 4 && count > 1)
    return read_shifted(wanted, at, count);
  std::vector<Value> elements;
  for (int i = 0; i < count; ++i) elements.push_back(read_if(wanted, element_of_run(from, at, i)));
  return ir::pack(elements);
}

void RowKernel::write_run(const Operand& to, Value at, Value wanted, Value values) const {
  if (written_) wanted = wanted & written_;
  values = stored_as(values, to.dtype);
  if (to.reach == Reach::Run) return write_if(wanted, at, values);
  for (int i = 0; i < values.type().count; ++i)
    write_if(wanted, element_of_run(to, at, i), slice(values, i));
}

Tile RowKernel::read_piece(const Operand& from, Value moved, Value wanted) const {
  std::vector<Value> chunks;
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk) {
    if (from.staged) {
      const Value run = read_lds(staged_address(from.staged, chunk), spec_.width);
      const Value within = within_row(chunk);
      chunks.push_back(within ? select(within, run, builder().zero(run.type())) : run);
    } else {
      chunks.push_back(read_run(from, address(from, moved, chunk),
                                wanted ? wanted & inside(chunk) : inside(chunk), spec_.width));
    }
  }
  return {layout_, std::move(chunks)};
}

void RowKernel::write(std::string_view name, const Tile& piece) const {
  const Operand& to = tensor(name);
  const Tile runs = piece.rearranged(layout_, spec_.width);
  if (to.reach == Reach::Block && spec_.config.access == RowAccess::Staged)
    return write_block(to, runs);
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk)
    write_run(to, address(to, {}, chunk), to.valid ? to.valid & inside(chunk) : inside(chunk),
              runs.chunks()[chunk]);
}

void RowKernel::write_groups(std::string_view name, const Tile& values) const {
  if (ended_) return;
  const Operand& to = tensor(name);
  const Value first = to.row.at(0, (span_start_ + wide(column_)) / spec_.group).base;
  const Value leads = equal(column_ % spec_.group, 0);
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk)
    if (const int column = chunk_column(chunk); column % spec_.group == 0)
      write_run(to, offset_by(first, to.row.strides[0] * (column / spec_.group)),
                leads & inside(chunk), values.chunks()[chunk]);
}

Tile RowKernel::read_column(const Operand& from, Value column, Value wanted) const {
  const Value at = from.row.at(0, column).base;
  return {layout_.collapsed(1), {read_run(from, at, wanted, spec_.down ? spec_.width : 1)}};
}

void RowKernel::write_column(const Operand& to, Value column, Value wanted,
                             const Tile& values) const {
  write_run(to, to.row.at(0, column).base, wanted & equal(lane_, 0),
            values.slots(0, values.layout().slot_count()));
}

Tile RowKernel::read_one(std::string_view name, Value column) const {
  if (!column) column = spec_.stage > 0 ? builder().integer(0) : span_;
  return read_column(tensor(name), column, live_);
}

void RowKernel::write_one(std::string_view name, const Tile& values, Value column) const {
  if (ended_) return;
  write_column(tensor(name), column ? column : span_,
               spec_.stage > 0 ? live_ & equal(span_, 0) : live_, values);
}

}  // namespace rocke
