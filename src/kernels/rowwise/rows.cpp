#include "kernels/rowwise/rows.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ir/narrow.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "support/error.h"
#include "tile/tile_order.h"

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

Value stored_as(Value values, DType dtype) {
  if (values.type().element == storage_type(dtype)) return values;
  return is_quantized(dtype) ? ir::saturate(values, dtype) : convert(values, storage_type(dtype));
}

}  // namespace

RowKernel::RowKernel(Builder& b, const RowSpec& spec)
    : spec_(spec), team_(b, spec.config.lanes * spec.config.rows), layout_(layout_of(spec)) {
  const Parameters p = signature_of(spec).declare(b);
  Value group = linear_workgroup(b);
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
  row_ = group * spec.piece_rows() + origin[0];
  live_ = b.op(Opcode::CmpUlt, {row_, p["rows"]});
  column_ = origin[1];

  for (int axis = 0; axis < spec.axes; ++axis) sizes_.push_back(p[format("size{}", axis)]);
  for (const RowOperand& each : spec.operands) {
    Operand& made = operands_[each.name] = {each.dtype, each.reach, p.tensor(each.name)};
    if (!spec.down && (each.reach == Reach::Run || each.reach == Reach::Same))
      made.all.strides.back() = b.integer(each.reach == Reach::Run ? 1 : 0, DType::I64);
  }
  find_rows();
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

Value RowKernel::inside(int chunk) const {
  return live_ & (column_ < length_ - chunk_column(chunk));
}

Value RowKernel::address(const Operand& of, Value moved, int chunk) const {
  const Value first = of.row.at(0, span_start_ + wide(column_)).base;
  return offset_by(moved ? offset_by(first, moved) : first,
                   of.row.strides[0] * chunk_column(chunk));
}

Value RowKernel::element_of_run(const Operand& of, Value run, int index) const {
  return offset_by(run, of.all.strides[spec_.axes - (spec_.down ? 1 : 0)] * index);
}

Value RowKernel::read_run(const Operand& from, Value at, Value wanted, int count) const {
  if (from.reach == Reach::Run) return read_if(wanted, at, count);
  if (from.reach == Reach::Same) return splat(read_if(wanted, at), count);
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
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk)
    chunks.push_back(read_run(from, address(from, moved, chunk),
                              wanted ? wanted & inside(chunk) : inside(chunk), spec_.width));
  return {layout_, std::move(chunks)};
}

Tile RowKernel::read_raw(std::string_view name) {
  if (operand(name).reach == Reach::Number) return Tile::filled(layout_, number(name), spec_.width);
  if (!held_.contains(name)) held_.emplace(name, read_piece(tensor(name), {}, tensor(name).valid));
  return held_.find(name)->second;
}

void RowKernel::fetch(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names)
    if (!spec_.config.loop) read_raw(name);
}

Tile RowKernel::read(std::string_view name) { return convert(read_raw(name), DType::F32); }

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

void RowKernel::write(std::string_view name, const Tile& piece) const {
  const Operand& to = tensor(name);
  const Tile runs = piece.rearranged(layout_, spec_.width);
  for (int chunk = 0; chunk < spec_.config.chunks; ++chunk)
    write_run(to, address(to, {}, chunk), to.valid ? to.valid & inside(chunk) : inside(chunk),
              runs.chunks()[chunk]);
}

Tile RowKernel::columns() const {
  std::vector<Value> all;
  for (int slot = 0; slot < layout_.slot_count(); ++slot)
    all.push_back(column_ + place(layout_.slots(), slot)[1]);
  return {layout_, std::move(all)};
}

void RowKernel::sweep(const std::function<void()>& body, const Carried& carried) {
  if (!spec_.config.loop) return body();
  Builder& b = builder();
  const Value own = column_;
  b.loop(b.integer(0), length_, b.integer(spec_.piece_columns()), carried, [&](Value first) {
    column_ = own + first;
    body();
  });
  column_ = own;
  held_.clear();
}

// Of this thread's elements alone.
std::vector<Tile> RowKernel::reduce_own(Value identity, const Combine& combine,
                                        const std::vector<Piece>& pieces) {
  std::vector<Tile> partials(pieces.size(), each_row(identity));
  Carried carried;
  for (Tile& each : partials) carried = carried + each.carried();
  sweep(
      [&] {
        for (size_t i = 0; i < pieces.size(); ++i) {
          int chunk = 0;
          const Tile masked = map(pieces[i]().rearranged(layout_, spec_.width), [&](Value run) {
            return select(inside(chunk++), run, splat(identity, spec_.width));
          });
          const Tile own = reduce_slots(masked, 1, combine);
          partials[i] = spec_.config.loop ? map(partials[i], own, combine) : own;
        }
      },
      carried);
  return partials;
}

Tile RowKernel::reduce(Value identity, const Combine& combine, const Piece& piece) {
  return combine_threads(reduce_own(identity, combine, {piece})[0], combine);
}

std::vector<Tile> RowKernel::sums(const std::vector<Piece>& pieces, bool repeated) {
  std::vector<Tile> results = reduce_own(builder().real(0), std::plus(), pieces);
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

void RowKernel::finish_either(const Tile& values, const std::function<Value(Value)>& test,
                              const std::function<void()>& rare,
                              const std::function<void()>& usual) {
  const Value left = live_ & any_slot(values, test);
  written_ = left ^ 1;
  usual();
  written_ = {};
  live_ = left;
  held_.clear();
  RowConfig& config = spec_.config;
  config.chunks = 1;
  config.loop = true;
  layout_ = layout_of(spec_);
  // Where a pass has barriers, waves that hold different rows must still go the same way.
  const bool barriers = (spec_.down ? team_.threads() : config.lanes) > team_.target().wave_size;
  builder().when(barriers && config.rows > 1 ? any_thread(team_, left) : any_lane(left), [&] {
    // Else the addresses of the usual rows would be kept in registers until here.
    for (Value* each : {&row_, &column_}) *each = builder().op(Opcode::Opaque, {*each});
    find_rows();
    rare();
  });
}

Tile RowKernel::read_one(std::string_view name, Value column) const {
  const Operand& from = tensor(name);
  const Value at = from.row.at(0, column ? column : span_).base;
  return {layout_.collapsed(1), {read_run(from, at, live_, spec_.down ? spec_.width : 1)}};
}

void RowKernel::write_one(std::string_view name, const Tile& values, Value column) const {
  const Operand& to = tensor(name);
  const Value at = to.row.at(0, column ? column : span_).base;
  write_run(to, at, live_ & equal(team_.origin(layout_)[1], 0),
            values.slots(0, values.layout().slot_count()));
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
            RowKernel rows(b, spec);
            program(rows);
            return std::move(b).finish();
          }};
}

// A NaN need not win the maximum, since it reaches the sum.
SoftmaxSums::SoftmaxSums(RowKernel& rows, const RowKernel::Piece& logits, Exponential exponential)
    : exponential(exponential),
      largest(rows.reduce(rows.builder().real(-HUGE_VAL), maximum, logits)),
      sum(rows.sum([&] { return powers(logits()); })) {}

Tile SoftmaxSums::powers(const Tile& logits) const {
  return map(logits, largest, [&](Value x, Value top) { return exponential(x - top); });
}

Quantizer::Quantizer(RowKernel& rows, const RowKernel::Piece& piece) {
  const DType dtype = rows.dtype("out");
  const double limit = dtype == DType::I8 ? 127 : ir::minifloat(dtype).largest();
  const Tile largest = rows.largest([&] { return map(piece(), ir::magnitude); });
  const Tile scale = map(largest, [&](Value x) {
    // A row of zeros takes any scale that can be divided by.
    const Value nearest = select(x <= 0.0, 0x1p-100, x) / limit;
    // Subnormals are coarse, so a scale among them is rounded up.
    return select((nearest < double{FLT_MIN}) & (nearest * limit < x),
                  nearest + double{FLT_TRUE_MIN}, nearest);
  });
  rows.write_one("scale", scale);
  power_of_two_ = map(scale, ir::inverse_power_of_two);
  rest_ = map(scale, power_of_two_, [](Value x, Value by) { return 1.0 / (x * by); });
}

Tile Quantizer::operator()(const Tile& piece) const { return piece * power_of_two_ * rest_; }

}  // namespace rocke
