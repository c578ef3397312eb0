// The row skeleton's verbs for a workgroup that takes many rows, one piece after another.
#include <algorithm>

#include "kernels/rowwise/rows.h"

namespace rocke {

using namespace tile;

void RowKernel::move_to(Value row) {
  row_ = row;
  live_ = builder().op(Opcode::CmpUlt, {row_, rows_});
  find_rows();
}

void RowKernel::prefetch_row(const Operand& of) const {
  if (of.reach != Reach::Run || spec_.width * bytes(of.dtype) < kChunkBytes) return;
  builder().when(
      live_, [&] { builder().op(Opcode::BulkPrefetch, {of.row.base, length_ * bytes(of.dtype)}); });
}

void RowKernel::in_turns(const std::vector<std::string>& names, const Carried& carried,
                         const std::function<void()>& body) {
  const RowConfig& config = spec_.config;
  Builder& b = builder();
  if (team_.target().has(Feature::Ptx))
    b.definition().min_waves = std::max(config.resident * team_.threads() / 128, 1);
  const auto lasting = held_;
  const Value own = row_, step = b.op(Opcode::GridDimX) * config.rows;
  const Value turns = (rows_ - first_row_ + (step - 1)) / step;
  using Loaded = std::vector<std::vector<Value>>;
  const auto load = [&](Value turn) {
    move_to(own + turn * step);
    Loaded all;
    for (const std::string& name : names) {
      std::vector<Value> runs = read_piece(tensor(name), {}, {}).chunks();
      for (Value& run : runs)
        if (const int size = run.type().bits(); size >= 32)
          run = bitcast(run, ir::Type::vector(DType::I32, size / 32));
      all.push_back(std::move(runs));
    }
    return all;
  };
  const auto take = [&](Value turn, const Loaded& loaded) {
    if (config.ahead == RowAhead::Cache && team_.target().has(Feature::Tma))
      b.when(equal(lane_, 0), [&] {
        move_to(own + (turn + 1) * step);
        for (const std::string& name : names) prefetch_row(tensor(name));
      });
    move_to(own + turn * step);
    held_ = lasting;
    unpack_after(row_);
    for (size_t i = 0; i < names.size(); ++i) {
      std::vector<Value> runs;
      for (const Value words : loaded[i])
        runs.push_back(bitcast(words, ir::Type::vector(dtype(names[i]), spec_.width)));
      held_.emplace(names[i], Tile(layout_, runs));
    }
    body();
  };
  if (config.ahead != RowAhead::Registers) {
    b.loop(b.integer(0), turns, b.integer(1), carried, [&](Value turn) { take(turn, load(turn)); });
  } else {
    // Two sets of registers alternate, since to move a value is to wait for its load.
    std::array slots = {load(b.integer(0)), load(b.integer(1))};
    Carried all = carried;
    for (Loaded& slot : slots)
      for (std::vector<Value>& each : slot) all.emplace_back(&each);
    b.loop(b.integer(0), turns, b.integer(2), all, [&](Value turn) {
      for (int i = 0; i < 2; ++i) {
        b.branch(turn + i < turns, carried, [&] { take(turn + i, slots[i]); });
        std::ranges::copy(load(turn + (i + 2)), slots[i].begin());
      }
    });
  }
  held_ = lasting;
  move_to(own);
}

// ptxas sees through a mere copy, so each word is joined with a zero that it cannot know.
void RowKernel::unpack_after(Value awaited) {
  if (!spec_.config.lean) return;
  const Value zero = bitcast(awaited, DType::I32) & ir::pinned(rows_ >> 31);
  for (auto& [name, tile] : held_)
    tile = map(tile, [&](Value run) {
      const int words = run.type().bits() / 32;
      if (words == 0 || bits(run.type().element) == 32) return run;
      return bitcast(bitcast(run, ir::Type::vector(DType::I32, words)) | splat(zero, words),
                     run.type());
    });
}

void RowKernel::either(const Tile& values, const std::function<Value(Value)>& test,
                       const Carried& carried, const std::function<void()>& rare,
                       const std::function<void()>& usual) {
  const auto held = held_;
  builder().branch(anywhere(live_ & any_slot(values, test)), carried, rare, [&] {
    held_ = held;
    usual();
  });
  held_ = held;
}

void RowKernel::write_column_sums(std::string_view name, const Tile& own) {
  const Tile sums =
      reduce_threads(team_, {layout_.collapsed(0), own.chunks()}, layout_, 0, std::plus());
  redirect(name, builder().op(Opcode::BlockIdX), equal(row_, first_row_));
  write(name, sums);
}

}  // namespace rocke
