#include "kernels/attention/head_rows.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <limits>
#include <numeric>

#include "ir/math.h"
#include "ir/narrow.h"
#include "kernels/common/access.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/reduce.h"

namespace rocke::attention {

using namespace tile;

void check_changes(const Spec& spec) {
  const bool rotates = spec.has(Role::Cos);
  if (rotates != spec.has(Role::Sin)) fail("cos goes with sin.");
  check_range("pairs", spec.pairs, rotates, rotates ? spec.dims[0] / 2 : 0);
}

HeadShape::HeadShape(const Spec& spec, const Target& target, int side, int spread)
    : dim(spec.dims.at(side)),
      pairs(side == 0 ? spec.pairs : 0),
      run(std::gcd(std::gcd(dim, pairs), 8)),
      units(ceil_div(dim / run, 2)) {
  for (; dim == 2 * run * units && run > 2 && 2 * units <= spread; run /= 2) units *= 2;
  lanes = std::min(static_cast<int>(std::bit_ceil(static_cast<unsigned>(units))), target.wave_size);
  chunks = ceil_div(units, lanes);
}

HeadRows::HeadRows(const Spec& spec, const Arguments& arguments, int side, const HeadShape& shape)
    : a_(arguments),
      b_(*arguments.batch.builder),
      shape_(shape),
      side_(side),
      neighbours_(spec.interleaved && shape.pairs > 0),
      lane_(b_.op(Opcode::ThreadIdX) % shape.lanes) {}

Value HeadRows::first_pair(int chunk) const { return (lane_ + chunk * shape_.lanes) * shape_.run; }

Value HeadRows::column(int run) const {
  const Value pair = first_pair(run / 2);
  const int second = run % 2, half = shape_.units * shape_.run;
  if (neighbours_) return pair * 2 + second * shape_.run;
  if (shape_.pairs == 0 || shape_.pairs == half) return pair + second * half;
  return select(pair < shape_.pairs, pair + second * shape_.pairs,
                pair + (second ? half : shape_.pairs));
}

Value HeadRows::inside(int run, Value wanted) const {
  if (!wanted) wanted = b_.integer(1, DType::I1);
  if (2 * shape_.run * shape_.lanes * shape_.chunks == shape_.dim) return wanted;
  return wanted & (first_pair(run / 2) < shape_.units * shape_.run) & (column(run) < shape_.dim);
}

Value HeadRows::read_run(const TensorView& view, Index at, Value first, Value wanted) const {
  const int width = std::min(view.form.width, shape_.run);
  std::vector<Value> pieces;
  at.emplace_back();
  for (int i = 0; i < shape_.run; i += width) {
    at.back() = first + i;
    const Value pointer = view.pointer(at);
    if (prefetching_) b_.when(wanted, [&] { b_.op(ir::opcode("prefetch"), {pointer}); });
    pieces.push_back(prefetching_ ? b_.zero(ir::Type::vector(view.dtype(), width))
                                  : read_if(wanted, pointer, width));
  }
  return ir::pack(pieces);
}

HeadRows::Row HeadRows::read(Role role, const Index& at, Value wanted) const {
  Row row;
  for (int run = 0; run < 2 * shape_.chunks; ++run)
    row.push_back(read_run(a_[role], at, column(run), inside(run, wanted)));
  return row;
}

HeadRows::Angles HeadRows::angles(Value position) const {
  if (shape_.pairs == 0) return {};
  Angles all{.listed = b_.op(Opcode::CmpUlt, {position, a_.positions})};
  // Only rotary takes tables of no rows.
  const Value any = a_[Role::Table] ? b_.integer(1, DType::I1) : a_.positions > 0;
  for (int chunk = 0; chunk < shape_.chunks; ++chunk) {
    const Value pair = min(first_pair(chunk), shape_.pairs - shape_.run);
    const Index row = {select(all.listed, position, 0)};
    all.cos.push_back(read_run(a_[Role::Cos], row, pair, any));
    all.sin.push_back(read_run(a_[Role::Sin], row, pair, any));
  }
  return all;
}

HeadRows::Row HeadRows::weights(Role norm) const {
  return side_ == 0 && a_[norm] ? read(norm, {Value()}) : Row();
}

HeadRows::Row HeadRows::converted(const Row& row, DType type) {
  Row result;
  for (const Value run : row) result.push_back(convert(run, type));
  return result;
}

HeadRows::Pairs HeadRows::pairs_of(const Row& row) const {
  Pairs pairs;
  for (size_t first = 0; first < row.size(); first += 2) {
    const auto element = [&](int i) { return slice(row[first + i / shape_.run], i % shape_.run); };
    for (int i = 0; i < shape_.run; ++i)
      pairs.push_back(
          {element(neighbours_ ? 2 * i : i), element(neighbours_ ? 2 * i + 1 : i + shape_.run)});
  }
  return pairs;
}

HeadRows::Row HeadRows::row_of(const Pairs& pairs) const {
  Row row;
  for (int run = 0; run < 2 * shape_.chunks; ++run) {
    std::vector<Value> elements;
    const int first = run / 2 * shape_.run;
    for (int i = 0; i < shape_.run; ++i) {
      const int along = run % 2 * shape_.run + i;
      elements.push_back(neighbours_ ? pairs[first + along / 2].at(along % 2)
                                     : pairs[first + i].at(run % 2));
    }
    row.push_back(ir::pack(elements));
  }
  return row;
}

Value HeadRows::total(std::vector<Value> terms) const {
  for (size_t step = 1; step < terms.size(); step *= 2)
    for (size_t i = 0; i + step < terms.size(); i += 2 * step)
      terms[i] = terms[i] + terms[i + step];
  return reduce_lanes(terms[0], shape_.lanes, std::plus());
}

Value HeadRows::dot(const Row& a, const Row& b) const {
  const Pairs x = pairs_of(a), y = pairs_of(b);
  std::vector<Value> terms;
  for (size_t i = 0; i < x.size(); ++i) terms.push_back(fma(x[i][0], y[i][0], x[i][1] * y[i][1]));
  return total(std::move(terms));
}

Value HeadRows::largest(const Row& row) const {
  Value most = b_.real(0);
  for (const auto& pair : pairs_of(row))
    for (const Value x : pair) most = max(most, ir::magnitude(x));
  return reduce_lanes(most, shape_.lanes, [](Value x, Value y) { return max(x, y); });
}

HeadRows::Row HeadRows::normalized(Row row, const Row& weights) const {
  // Above this, squares that underflowed are lost in the rounding of the rest.
  constexpr double kLeastMean = 0x1p-100;
  const auto all = [&](Value x) { return splat(x, shape_.run); };
  const auto mean_square = [&](Value eps) { return fma(dot(row, row), 1.0 / shape_.dim, eps); };
  Value mean = mean_square(a_.norm_eps);
  // A norm does not change if the row is multiplied by a power of two and eps by its square.
  const Value extreme = (mean < kLeastMean) | ir::is_not_finite(mean);
  b_.branch(seldom(any_lane(extreme)), {&row, &mean}, [&] {
    const Value size = max(largest(row), b_.op(Opcode::Sqrt, {a_.norm_eps}));
    const Value power = select(extreme, ir::inverse_power_of_two(size), 1.0);
    for (Value& run : row) run = run * all(power);
    mean = mean_square(a_.norm_eps * power * power);
  });
  const Value factor = all(b_.op(Opcode::Rsqrt, {mean}));
  for (size_t i = 0; i < row.size(); ++i)
    row[i] = row[i] * factor * (convert(weights[i], DType::F32) + all(a_.norm_offset));
  return row;
}

HeadRows::Row HeadRows::transformed(const Row& given, const Row& weights,
                                    const Angles& angles) const {
  const Row row = weights.empty() ? converted(given) : normalized(converted(given), weights);
  if (angles.cos.empty()) return row;
  const Row cosines = converted(angles.cos), sines = converted(angles.sin);
  const bool all_turn = shape_.pairs == shape_.run * shape_.lanes * shape_.chunks;
  Pairs pairs = pairs_of(row);
  for (int i = 0; i < std::ssize(pairs); ++i) {
    const int chunk = i / shape_.run;
    // A position that the tables lack gives NaN, and not a key that looks right.
    const Value cos = select(angles.listed, slice(cosines[chunk], i % shape_.run),
                             std::numeric_limits<double>::quiet_NaN());
    const Value sin = slice(sines[chunk], i % shape_.run);
    const auto [x, y] = pairs[i];
    pairs[i] = {fma(x, cos, b_.op(Opcode::Fneg, {y * sin})), fma(y, cos, x * sin)};
    if (all_turn) continue;
    const Value turns = first_pair(chunk) < shape_.pairs;
    pairs[i] = {select(turns, pairs[i][0], x), select(turns, pairs[i][1], y)};
  }
  return row_of(pairs);
}

HeadRows::Stored HeadRows::stored(const Row& row, Value head, DType type) const {
  Stored result{row, {}};
  const auto divide_by = [&](Value scale) {
    for (Value& run : result.runs) run = run / splat(scale, shape_.run);
  };
  Value scale = side_ == 0 ? a_.k_factor : a_.v_factor;
  if (const Role role = side_ == 0 ? Role::KScale : Role::VScale; a_[role])
    scale = scale * a_.real(role, {head});
  // Opaque keeps the divisions in the branch.
  b_.branch(seldom(any_lane(equal(scale, 1.0) ^ 1)), {&result.runs},
            [&] { divide_by(b_.op(Opcode::Opaque, {scale})); });
  if (a_[side_ == 0 ? Role::KTokenScale : Role::VTokenScale]) {
    // It takes the row's largest element to the type's. A row of zeros gets a tiny one.
    result.scale = max(largest(result.runs) / ir::minifloat(type).largest(), FLT_MIN);
    divide_by(result.scale);
  }
  for (Value& run : result.runs) run = is_fp8(type) ? ir::saturate(run, type) : convert(run, type);
  return result;
}

void HeadRows::each_run(const Row& row,
                        const std::function<void(Value, Value, Value)>& write_run) const {
  for (int run = 0; run < std::ssize(row); ++run) write_run(row[run], column(run), inside(run, {}));
}

void HeadRows::write(Role role, const Index& at, const Row& row, Value wanted) const {
  const TensorView& view = a_[role];
  const int width = std::min(view.form.width, shape_.run);
  each_run(row, [&](Value run, Value first, Value held) {
    for (int i = 0; i < shape_.run; i += width)
      write_if(wanted & held, view.pointer({at[0], at[1], at[2], first + i}), slice(run, i, width));
  });
}

void HeadRows::write(Role cache, const Slot& slot, Value head, const Stored& row,
                     Value wanted) const {
  const Index at = {slot.page, head, slot.row};
  write(cache, at, row.runs, wanted & slot.exists);
  if (row.scale)
    write_if(wanted & slot.exists & is_first_lane(),
             a_[side_ == 0 ? Role::KTokenScale : Role::VTokenScale].pointer(at), row.scale);
}

}  // namespace rocke::attention
