#include "kernels/rowwise/rows.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/exchange.h"
#include "tile/tile_order.h"
#include "tile/widen.h"

namespace rocke {
namespace {

using namespace tile;

Layout layout_of(const RowSpec& spec) {
  const RowConfig& config = spec.config;
  if (spec.down)
    return {{{config.rows, 0, spec.width}, {config.lanes, 1, 1}},
            {{spec.width, 0, 1}, {config.chunks, 1, config.lanes}}};
  return {{{config.lanes, 1, spec.width}, {config.rows, 0, 1}},
          {{spec.width, 1, 1}, {config.chunks, 1, config.lanes * spec.width}}};
}

Value as_f32(Value run) {
  const int count = run.type().count;
  if (run.type().element != DType::BF16 || count == 1) return convert(run, DType::F32);
  return floats_in(bitcast(run, ir::Type::vector(DType::I32, count / 2)), DType::BF16);
}

}  // namespace

RowKernel::RowKernel(Builder& b, const RowSpec& spec)
    : spec_(spec), team_(b, spec.config.lanes * spec.config.rows), layout_(layout_of(spec)) {
  const Parameters p = signature_of(spec).declare(b);
  Value group = linear_workgroup(b);
  rows_ = p["rows"];
  columns_ = p["columns"];
  spans_ = p["spans"];
  span_ = b.integer(0);
  span_start_ = b.integer(0, DType::I64);
  length_ = convert(p["columns"], DType::I32);
  if (spec.spans) {
    const auto [quotient, remainder] = divide(group, p["spans"]);
    const Value longest = wide(p["span_length"]);
    group = quotient;
    span_ = remainder;
    span_start_ = wide(span_) * longest;
    length_ = convert(min(max(p["columns"] - span_start_, 0), longest), DType::I32);
  }
  const Point origin = team_.origin(layout_);
  first_row_ = group * spec.piece_rows();
  row_ = first_row_ + origin[0];
  live_ = b.op(Opcode::CmpUlt, {row_, rows_});
  column_ = origin[1];
  lane_ = spec.down ? column_ : column_ / spec.width;
  end_ = length_;

  for (int axis = 0; axis < spec.axes; ++axis) sizes_.push_back(p[format("size{}", axis)]);
  for (const RowOperand& each : spec.operands) {
    Operand& made = operands_[each.name] = {each.dtype, each.reach, p.tensor(each.name)};
    if (!spec.down && each.reach != Reach::Apart && each.reach != Reach::Number)
      made.all.strides.back() = b.integer(each.reach == Reach::Same ? 0 : 1, DType::I64);
  }
  find_rows();
  if (spec.peeled()) peel();
}

// The host knows only the low four bits of a tensor's address, so the others must not count.
void RowKernel::peel() {
  const Operand& anchor = tensor(spec_.anchor().name);
  const auto low_bits = [&](Value pointer) {
    return convert(builder().op(Opcode::Address, {pointer}, {}, DType::I64), DType::I32);
  };
  const Value phase =
      (low_bits(anchor.row.base) - (low_bits(anchor.all.base) & -16)) / bytes(anchor.dtype);
  head_ = min(((0 - phase) & (spec_.width - 1)) + spec_.margin(), length_);
  body_ = max(length_ - head_ - spec_.margin(), 0) & -spec_.width;
  column_ = column_ + head_;
  end_ = head_ + body_;
}

void RowKernel::on_edges(const std::function<void()>& body) {
  if (!spec_.peeled() || at_edges_) return;
  RowSpec spec = spec_;
  spec.config.chunks = spec_.edge_chunks();
  spec.config.loop = false;
  spec.width = 1;
  spec.filled = 0;
  Layout layout = layout_of(spec);
  Value column = lane_, end = length_ - body_;
  const auto turn = [&] {
    std::swap(spec_, spec);
    std::swap(layout_, layout);
    std::swap(column_, column);
    std::swap(end_, end);
    std::swap(held_, held_edges_);
    at_edges_ = !at_edges_;
  };
  turn();
  body();
  turn();
}

void RowKernel::find_rows() {
  std::vector<Value> index(spec_.axes, row_);
  for (int axis = spec_.axes - 1; axis > 0; --axis) {
    const auto [quotient, remainder] = divide(index[axis], sizes_[axis]);
    index[axis - 1] = quotient;
    index[axis] = remainder;
  }
  for (const RowOperand& each : spec_.operands) {
    if (each.reach == Reach::Number) continue;
    Operand& tensor = operands_.at(each.name);
    tensor.row = tensor.all;
    for (const Value along : index) tensor.row = tensor.row.at(0, along);
  }
}

size_t RowKernel::function_among(const std::vector<std::string_view>& names) const {
  size_t index = 0;
  Setting("function", index, names).read(spec_.function);
  return index;
}

const RowKernel::Operand& RowKernel::operand(std::string_view name) const {
  const auto found = operands_.find(name);
  if (found == operands_.end()) fail("this kernel needs an operand named {}.", name);
  return found->second;
}

const RowKernel::Operand& RowKernel::tensor(std::string_view name) const {
  if (operand(name).reach == Reach::Number) fail("{} must be a tensor, not a number.", name);
  return operand(name);
}

void RowKernel::fit_waves(int waves) const {
  const bool narrow = std::ranges::all_of(spec_.operands, [](const RowOperand& each) {
    return each.reach == Reach::Number || (each.reach == Reach::Run && bits(each.dtype) == 16);
  });
  if (narrow && !spec_.down && spec_.config.chunks <= 4 && team_.target().has(Feature::Ptx))
    builder().definition().min_waves = waves;
}

Value RowKernel::number(std::string_view name) const {
  if (operand(name).reach != Reach::Number) fail("{} must be a number, not a tensor.", name);
  return operand(name).all.base;
}

int RowKernel::chunk_column(int chunk) const {
  return place(layout_.slots(), chunk * spec_.width)[1];
}

Value RowKernel::within_row(int chunk) const {
  return chunk < spec_.filled ? Value() : column_ < end_ - chunk_column(chunk);
}

Value RowKernel::inside(int chunk) const {
  const Value within = within_row(chunk);
  return within ? live_ & within : live_;
}

Value RowKernel::column_of(int chunk) const {
  const Value column = column_ + chunk_column(chunk);
  return at_edges_ ? select(column < head_, column, column + body_) : column;
}

Tile RowKernel::read_raw(std::string_view name) {
  if (operand(name).reach == Reach::Number) return Tile::filled(layout_, number(name), spec_.width);
  hold({name});
  if (!held_.contains(name)) held_.emplace(name, read_again(tensor(name)));
  return held_.find(name)->second;
}

void RowKernel::fetch(std::initializer_list<std::string_view> names) {
  const int64_t kept = int64_t{spec_.config.kept} * team_.threads() * layout_.slot_count();
  for (auto& [name, each] : operands_)
    if (kept > 0 && std::ranges::count(names, name) > 0)
      each.kept = builder().allocate_lds(kept * bytes(each.dtype), kChunkBytes,
                                         each.all.base.type().element);
  hold(names);
}

void RowKernel::hold(std::initializer_list<std::string_view> names) {
  stage(names);
  const auto load = [&] {
    for (const std::string_view name : names)
      if (has(name) && operand(name).reach != Reach::Number && !held_.contains(name))
        held_.emplace(name, read_piece(tensor(name), {}, tensor(name).valid));
  };
  if (!spec_.config.loop) load();
  if (!first_) on_edges(load);
}

void RowKernel::fetch_early(std::initializer_list<std::string_view> names) {
  if (!spec_.config.early) return;
  hold(names);
  if (!team_.target().has(Feature::Ptx)) return;
  // ptxas moves a load down past any barrier, so the first exchange is made to depend on them all.
  awaited_ = rows_ >> 31;
  for (const std::string_view name : names)
    for (const auto* held : {&held_, &held_edges_})
      if (const auto found = held->find(name); found != held->end())
        for (const Value run : found->second.chunks())
          awaited_ =
              awaited_ & convert(bitcast(slice(run, 0), bits_type(run.type().element)), DType::I32);
}

Tile RowKernel::read(std::string_view name) { return map(read_raw(name), as_f32); }

Tile RowKernel::look_up(std::string_view name, Value index, Value valid) const {
  if (spec_.down) fail("a kernel that looks rows up cannot have down=yes.");
  return read_piece(tensor(name), wide(index) * number(format("{}_pitch", name)), valid);
}

void RowKernel::redirect(std::string_view name, Value index, Value valid) {
  Operand moved = tensor(name);
  moved.row.base = offset_by(moved.row.base, wide(index) * number(format("{}_pitch", name)));
  moved.valid = valid;
  operands_.find(name)->second = moved;
}

Tile RowKernel::columns() const {
  std::vector<Value> all;
  for (int slot = 0; slot < layout_.slot_count(); ++slot)
    all.push_back(at_edges_ ? column_of(slot) : column_ + place(layout_.slots(), slot)[1]);
  return {layout_, std::move(all)};
}

void RowKernel::sweep(const std::function<void()>& body, const Carried& carried) {
  if (ended_) return;
  if (spec_.config.loop) {
    Builder& b = builder();
    const Value own = column_;
    const int step = spec_.piece_columns();
    // After a pass, the end of a row is what the cache is most likely to hold.
    const Value last = passes_ > 0 && carried.empty() ? (length_ - 1) / step * step : Value();
    b.loop(b.integer(0), length_, b.integer(step), carried, [&](Value first) {
      first_ = last ? last - first : first;
      column_ = own + first_;
      body();
      if (loops_ == 0) keep_piece();
    });
    first_ = {};
    ++loops_;
    column_ = own;
    held_.clear();
  } else if (spec_.config.parts > 1 && passes_ > 0 && carried.empty()) {
    in_parts(body);
  } else {
    body();
  }
  on_edges(body);
}

// What a part loads, such as a norm's weights, then takes registers only while that part lasts.
void RowKernel::in_parts(const std::function<void()>& body) {
  const RowSpec whole = spec_;
  const auto held = held_;
  const Value own = column_;
  const int each = ceil_div(whole.config.chunks, whole.config.parts);
  for (int first = 0; first < whole.config.chunks; first += each) {
    spec_.config.chunks = std::min(each, whole.config.chunks - first);
    spec_.filled = std::max(whole.filled - first, 0);
    layout_ = layout_of(spec_);
    column_ = own + first * (whole.piece_columns() / whole.config.chunks);
    held_.clear();
    for (const auto& [name, tile] : held) {
      const auto start = tile.chunks().begin() + first;
      held_.emplace(name, Tile(layout_, {start, start + spec_.config.chunks}));
    }
    body();
  }
  spec_ = whole;
  layout_ = layout_of(spec_);
  column_ = own;
  held_ = held;
}

std::vector<Value> RowKernel::reduce_runs(Value identity, const Combine& combine,
                                          const Tile& piece) const {
  const Tile runs = piece.rearranged(layout_, spec_.width);
  std::vector<Value> parts;
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk) {
    Value part = runs.chunks()[chunk];
    if (!spec_.down) {
      const Tile run(Layout(layout_.threads(), {{spec_.width, 1, 1}}), {part});
      part = reduce_slots(run, 1, combine).slots(0, 1);
    }
    const Value within = within_row(chunk);
    parts.push_back(within ? select(within, part, splat(identity, part.type().count)) : part);
  }
  return parts;
}

Tile RowKernel::reduce_piece(Value identity, const Combine& combine, const Tile& piece) const {
  std::vector<Value> parts = reduce_runs(identity, combine, piece);
  if (spec_.down) return reduce_slots({layout_, std::move(parts)}, 1, combine);
  const Layout by_chunk(layout_.collapsed(1).threads(), {{spec_.config.chunks, 1, 1}});
  return reduce_slots({by_chunk, std::move(parts)}, 1, combine);
}

// For the exchange each group is a row of its own. It lies in neighbouring lanes, and if those are
// all of them, in neighbouring chunks too.
Tile RowKernel::reduce_groups(Value identity, const Combine& combine, const Tile& piece) const {
  std::vector<Value> parts = reduce_runs(identity, combine, piece);
  const int lanes = std::min(spec_.group / spec_.width, spec_.config.lanes);
  const int chunks = spec_.group / spec_.width / lanes;
  std::vector<Value> own;
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk)
    if (chunk % chunks == 0)
      own.push_back(parts[chunk]);
    else
      own.back() = combine(own.back(), parts[chunk]);
  const int count = static_cast<int>(own.size());
  const Layout groups({{lanes, 1, 1}, {team_.threads() / lanes, 0, count}}, {{count, 0, 1}});
  const Tile all = reduce_threads(team_, {groups.collapsed(1), own}, groups, 1, combine);
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk)
    parts[chunk] = all.slots(chunk / chunks, 1);
  RowSpec by_runs = spec_;
  by_runs.width = 1;
  return {layout_of(by_runs), std::move(parts)};
}

Tile RowKernel::over_runs(const Tile& values) const {
  std::vector<Value> runs;
  for (const Value each : values.chunks()) runs.push_back(splat(each, spec_.width));
  return {layout_, std::move(runs)};
}

Tile RowKernel::piece_length() const {
  Builder& b = builder();
  return reduce_piece(b.real(0), std::plus(), Tile::filled(layout_, b.real(1), spec_.width));
}

// Past a few waves, it is quicker for each lane to take one wave's part than for each to take all.
Tile RowKernel::combine_threads(const Tile& parts, const Combine& combine) const {
  const int lanes = team_.target().wave_size;
  const int waves = spec_.config.lanes / lanes;
  if (spec_.down || waves < 16) return reduce_threads(team_, parts, layout_, 1, combine);
  const Digit rows = {spec_.config.rows, 0, 1};
  const auto along = [&](const Layout& source, const Tile& values) {
    return reduce_threads(team_, {source.collapsed(1), values.chunks()}, source, 1, combine);
  };
  const Tile by_wave = along({{{lanes, 1, 1}, {waves * rows.size, 0, 1}}, {}}, parts);
  const Layout apart({{lanes, 0, 0}, {waves, 1, 1}, rows}, {});
  const Layout by_lane({{waves, 1, 1}, {lanes, 0, 0}, rows}, {});
  return {parts.layout(),
          along(by_lane, relayout(team_, {apart, by_wave.chunks()}, by_lane)).chunks()};
}

RowKernel::Summary RowKernel::summarize(
    const std::vector<Value>& start, const std::function<void(Summary&)>& add,
    const std::function<Summary(const Summary&, Value)>& merge) {
  Summary own;
  for (const Value each : start) own.push_back(each_row(each));
  if (ended_) return own;
  const int first_field = passes_++ * kSummaryFields;
  const auto column = [&](size_t field, Value span) {
    return spans_ * (first_field + static_cast<int>(field)) + span;
  };
  if (passes_ < spec_.stage) {
    const Value exists = lane_ < spans_;
    for (size_t i = 0; i < own.size(); ++i)
      own[i] = map(own[i], read_column(tensor("partials"), column(i, lane_), live_ & exists),
                   [&](Value none, Value read) { return select(exists, read, none); });
    return merge(own, convert(columns_, DType::F32));
  }
  Carried carried;
  for (Tile& each : own) carried = carried + each.carried();
  sweep([&] { add(own); }, carried);
  if (const Value zero = std::exchange(awaited_, {}))
    own[0] = map(own[0], [&](Value x) { return bitcast(bitcast(x, DType::I32) | zero, x.type()); });
  own = merge(own, convert(length_, DType::F32));
  ended_ = spec_.stage > 0;
  for (size_t i = 0; ended_ && i < own.size(); ++i)
    write_column(tensor("partials"), column(i, span_), live_, own[i]);
  return own;
}

Tile RowKernel::reduce(Value identity, const Combine& combine, const Piece& piece) {
  return summarize(
      {identity}, [&](Summary& own) { take_in(own[0], identity, combine, piece()); },
      [&](const Summary& own, Value) { return Summary{combine_threads(own[0], combine)}; })[0];
}

void RowKernel::take_in(Tile& total, Value identity, const Combine& combine,
                        const Tile& piece) const {
  const Tile part = reduce_piece(identity, combine, piece);
  total = spec_.config.loop || at_edges_ ? map(total, part, combine) : part;
}

std::vector<Tile> RowKernel::sums(const std::vector<Piece>& pieces, bool repeated) {
  const Value zero = builder().real(0);
  return summarize(
      std::vector(pieces.size(), zero),
      [&](Summary& own) {
        for (size_t i = 0; i < own.size(); ++i) take_in(own[i], zero, std::plus(), pieces[i]());
      },
      [&](const Summary& own, Value) { return add_threads(own, repeated); });
}

RowKernel::Summary RowKernel::add_threads(Summary results, bool repeated) const {
  const int rows = repeated ? 1 : results[0].layout().slot_count();
  std::vector<Value> all;
  for (const Tile& each : results)
    for (int row = 0; row < rows; ++row) all.push_back(each.slots(row, 1));
  // For the exchange, each of them is a row of its own.
  const int count = static_cast<int>(all.size());
  const Digit along = {spec_.config.lanes, 1, 1};
  const Digit across = {spec_.config.rows, 0, count};
  const Layout stacked(spec_.down ? Digits{across, along} : Digits{along, across}, {{count, 0, 1}});
  const Tile totals = reduce_threads(team_, {stacked.collapsed(1), all}, stacked, 1, std::plus());
  for (int i = 0; i < std::ssize(results); ++i)
    results[i] = rows == 1 ? each_row(totals.slots(i, 1))
                           : Tile(layout_.collapsed(1), {totals.slots(i * rows, rows)})
                                 .rearranged(layout_.collapsed(1), 1);
  return results;
}

Tile RowKernel::sum(const Piece& piece) { return reduce(builder().real(0), std::plus(), piece); }

Tile RowKernel::largest(const Piece& piece) {
  return reduce(builder().real(-HUGE_VAL), larger, piece);
}

// Where a pass has barriers, waves that hold different rows must still go the same way.
Value RowKernel::anywhere(Value condition) const {
  const RowConfig& config = spec_.config;
  const bool barriers = (spec_.down ? team_.threads() : config.lanes) > team_.target().wave_size;
  return barriers && config.rows > 1 ? any_thread(team_, condition) : any_lane(condition);
}

void RowKernel::finish_either(const Tile& values, const std::function<Value(Value)>& test,
                              const std::function<void()>& rare,
                              const std::function<void()>& usual) {
  Value left = live_ & any_slot(values, test);
  written_ = left ^ 1;
  // Another workgroup may be overwriting a rare row, so that is not even read.
  if (resumes()) live_ = live_ & written_;
  usual();
  written_ = {};
  if (ended_) return;
  live_ = left;
  held_.clear();
  RowConfig& config = spec_.config;
  // A block is written whole, so its rare rows are written again, and that must come second.
  if (config.access == RowAccess::Staged) builder().op(Opcode::Sync);
  if (spec_.peeled()) {
    spec_.width = 1;
    column_ = lane_;
  }
  // The first workgroup of a split row takes all of it.
  if (spec_.stage > 0) {
    live_ = left = left & equal(span_, 0);
    length_ = convert(columns_, DType::I32);
  }
  end_ = length_;
  spec_.stage = spec_.filled = 0;
  for (auto& [name, each] : operands_) each.kept = {};
  config.access = RowAccess::Plain;
  config.chunks = std::max(spec_.group / (config.lanes * spec_.width), 1);
  config.loop = true;
  layout_ = layout_of(spec_);
  builder().when(anywhere(left), [&] {
    // Else the addresses of the usual rows would be kept in registers until here.
    for (Value* each : {&row_, &column_}) *each = builder().op(Opcode::Opaque, {*each});
    find_rows();
    rare();
  });
}

Family row_family(const std::string& name, void (*program)(RowKernel&)) {
  return {name, [name, program](const Settings& settings, const Target& target) {
            const auto spec = settings.as<RowSpec>();
            check_row_spec(spec, target);
            const RowConfig& config = spec.config;
            Builder b(format("{}_{}_{}x{}x{}{}", spec.function.empty() ? name : spec.function,
                             rocke::name(spec.operands[0].dtype), config.lanes, config.chunks,
                             spec.width, config.loop ? "_loop" : ""),
                      &target);
            b.definition().block_size = config.lanes * config.rows;
            // Past 128 registers, a unit would hold a single workgroup of 256 threads.
            if (config.kept > 0 && spec.margin() == 0 && target.has(Feature::Ptx))
              b.definition().min_waves = 4;
            RowKernel rows(b, spec);
            program(rows);
            return std::move(b).finish();
          }};
}

// A NaN need not win the maximum, since it reaches the sum.
SoftmaxSums::SoftmaxSums(RowKernel& rows, const RowKernel::Piece& logits, Exponential exponential)
    : exponential(exponential) {
  using Summary = RowKernel::Summary;
  Builder& b = rows.builder();
  if (!rows.streams()) {
    largest = rows.reduce(b.real(-HUGE_VAL), maximum, logits);
    sum = rows.sum([&] { return powers(logits()); });
    return;
  }
  // Each thread sums under its own largest so far. That is never -inf, which would give NaN.
  const Value least = b.real(-FLT_MAX);
  const auto rescaled = [&](const Summary& own) {
    return own[1] * map(own[0] - largest, ir::exp_ftz);
  };
  const Summary all = rows.summarize(
      {least, b.real(0)},
      [&](Summary& own) {
        const Tile x = logits();
        largest = map(own[0], rows.reduce_piece(least, maximum, x), maximum);
        own[1] = rescaled(own) + rows.reduce_piece(b.real(0), std::plus(), powers(x));
        own[0] = largest;
      },
      [&](const Summary& own, Value) {
        largest = rows.combine_threads(own[0], maximum);
        return Summary{largest, rows.combine_threads(rescaled(own), std::plus())};
      });
  largest = all[0];
  sum = all[1];
}

Tile SoftmaxSums::powers(const Tile& logits) const {
  return map(logits, largest, [&](Value x, Value top) { return exponential(x - top); });
}

}  // namespace rocke
