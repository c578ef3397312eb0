// Casts and permutations. Both are a copy from one view to another: out = x, in the type of out. It
// is one pass on the row skeleton, or where the two are contiguous along different axes, a
// transpose.
#include "kernels/elementwise/copy.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "ir/narrow.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/elementwise/transpose.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

using namespace tile;

int digits(DType integer) { return bits(integer) - (is_unsigned(integer) ? 0 : 1); }
int64_t largest(DType integer) { return INT64_MAX >> (63 - digits(integer)); }

Value as(Value x, DType element) { return bitcast(x, x.type().with_element(element)); }

// Toward zero. What is out of range becomes the nearest end, and NaN becomes 0.
Value truncated(Value x, DType to) {
  if (x.type().element != DType::F64) x = convert(x, DType::F32);
  const double end = std::ldexp(1.0, digits(to));
  const Value low = select(equal(x, x), max(x, is_unsigned(to) ? 0.0 : -end), 0.0);
  const Value fits = low < end;
  const Value whole = convert(select(fits, low, 0.0), digits(to) > 31 ? DType::I64 : DType::I32);
  return select(fits, whole, largest(to));
}

Value clamped(Value whole, DType to) {
  if (!is_unsigned(to) && bits(to) >= bits(whole.type().element)) return whole;
  whole = max(whole, is_unsigned(to) ? 0 : -largest(to) - 1);
  return digits(to) < digits(whole.type().element) ? min(whole, largest(to)) : whole;
}

// x as an f32 whose last bit is set if any were lost, so that it rounds to a narrower float just as
// x itself would. Rounding to nearest twice could make a tie of what was none.
Value rounded_to_odd(Value x) {
  if (x.type().element == DType::I64) {
    const Value shortened = select(equal(x & 2047, 0), x, (x & -2048) | 2048);
    constexpr int64_t kExact = int64_t{1} << 53;
    x = select((x < kExact) & (x > -kExact), x, shortened);
  }
  x = convert(x, DType::F64);
  const Value nearest = convert(x, DType::F32);
  const Value back = convert(nearest, DType::F64);
  const Value code = as(nearest, DType::I32);
  const Value toward_zero = select(select(x < 0.0, back<x, back> x), code - 1, code);
  return as(select((back < x) | (back > x), toward_zero | 1, code), DType::F32);
}

Value converted(Value x, DType from, DType to, bool saturate) {
  x = unpacked(x, from);
  if (to == DType::I1)
    return convert(convert(from == DType::F64 || is_integer(from) ? x : convert(x, DType::F32), to),
                   DType::I8);
  if (is_integer(to)) {
    const Value whole = is_float(from) ? truncated(x, to) : saturate ? clamped(x, to) : x;
    return convert(is_sub_byte(to) ? whole & 15 : whole, storage_type(to));
  }
  if (to == DType::F64) return convert(is_integer(from) ? x : convert(x, DType::F32), to);
  if (saturate && from == DType::F64 && to == DType::F32)
    x = select(equal(x, x), min(max(x, -double{FLT_MAX}), double{FLT_MAX}), x);
  // Of the narrower floats, only bfloat16 reaches the integers that an f32 cannot hold.
  const bool rounds_twice = from == DType::F64
                                ? to != DType::F32
                                : is_integer(from) && bits(from) > 24 && to == DType::BF16;
  x = rounds_twice ? rounded_to_odd(x) : convert(x, DType::F32);
  // These have no NaN. As in ml_dtypes, it becomes a zero of the other sign.
  if (is_sub_byte(to)) {
    const Value zero = as((as(x, DType::I32) ^ -1) & INT32_MIN, DType::F32);
    return convert(ir::encode(select(equal(x, x), x, zero), ir::minifloat(to)), DType::I8);
  }
  return saturate ? ir::saturate(x, to) : convert(x, to);
}

void check_convertible(DType from, DType to) {
  if (from == to) return;
  for (const DType type : {from, to}) {
    if (type == DType::TF32)
      fail<TypeError>("no array holds tf32. Round float32 with rocke.quantize.to_tf32.");
    if (type == DType::U64 || type == DType::E8M0 || type == DType::FP4E2M1X2)
      fail<TypeError>("{} can be copied, but not converted.", numpy_name(type));
  }
}

void copy(RowKernel& rows) {
  const size_t function = rows.function_among({"copy", "saturate", "clear"});
  const DType to = rows.dtype("out");
  if (function == 2)
    return rows.sweep(
        [&] { rows.write("out", rows.each_row(rows.builder().zero(bits_type(to)))); });
  const DType from = rows.dtype("x");
  check_convertible(from, to);
  rows.sweep([&] {
    rows.write("out", map(rows.read_raw("x"), [&](Value x) {
                 return from == to ? x : converted(x, from, to, function == 1);
               }));
  });
}

const Family& copy_family() {
  static const Family family = row_family("copy", copy);
  return family;
}

RowJob copy_job(TensorArg from, TensorArg to, bool saturate = false) {
  // All types of one size share a kernel.
  if (from.dtype == to.dtype) from.dtype = to.dtype = bits_type(to.dtype);
  RowJob job{&copy_family(), RowJob::Kind::Elements, to.shape, saturate ? "saturate" : "copy"};
  job.add("out", to);
  job.add("x", from);
  return job.flattened();
}

struct CopyConfig {
  std::variant<RowConfig, TransposeConfig> kernel;
};

std::string spec_text(const CopyConfig& config, size_t always) {
  return std::visit([&](auto own) { return rocke::spec_text(own, always); }, config.kernel);
}

CopyConfig parse_spec(std::string_view text, const CopyConfig&) {
  if (normalized(text).find("tile") == std::string::npos)
    return {rocke::parse_spec<RowConfig>(text)};
  return {rocke::parse_spec<TransposeConfig>(text)};
}

std::vector<Candidate> copy_candidates(const RowJob& job, const Machine& machine) {
  std::vector<Candidate> all = transpose_candidates(job);
  for (Candidate& each : all)
    each.config = Settings::of(CopyConfig{each.config.as<TransposeConfig>()}, 1);
  // Where tiles could turn, going along rows uses a small part of each line that it reads.
  const double waste = all.empty() ? 1 : 6;
  for (Candidate& each : row_candidates(job, machine)) {
    each.work[0].bytes *= waste;
    each.work[0].steps *= waste;
    each.config = Settings::of(CopyConfig{each.config.as<RowConfig>()}, 3);
    all.push_back(std::move(each));
  }
  return all;
}

void add_copy_job(Planner& planner, const RowJob& job, const Settings& config) {
  const auto kernel = config.as<CopyConfig>().kernel;
  if (const auto* tiles = std::get_if<TransposeConfig>(&kernel))
    return add_transpose(planner, job, *tiles);
  add_rows(planner, job, std::get<RowConfig>(kernel));
}

Operation copy_operation(Operation op, RowJob (*job)(const Call&)) {
  op.families = {&copy_family(), &transpose_family()};
  op.candidates = [job](const Call& call, const Machine& machine) {
    return copy_candidates(job(call), machine);
  };
  op.plan = [job](const Call& call, const Settings& config, Planner& planner) {
    add_copy_job(planner, job(call), config);
  };
  return op;
}

void check_cast(Call& call) {
  const TensorArg& x = call["x"];
  if (!call.has("out") && !call.has("out_dtype")) fail("it needs a type to convert to, or out=.");
  const DType to = call.output("out", result_type(call, x.dtype), x.shape).dtype;
  check_convertible(x.dtype, to);
}

TensorArg permuted_input(const Call& call) {
  const TensorArg& x = call["x"];
  std::vector<int> order;
  for (const int64_t axis : call.get<Extents>("axes"))
    order.push_back(checked_axis(axis, x.rank()));
  for (int axis = x.rank(); !call.has("axes") && axis-- > 0;) order.push_back(axis);
  std::vector<int> sorted = order;
  std::ranges::sort(sorted);
  if (std::ssize(order) != x.rank() || std::ranges::adjacent_find(sorted) != sorted.end())
    fail("axes is {}, but must name each of x's {} axes once.",
         shape_text(call.get<Extents>("axes")), x.rank());
  return permuted(x, order);
}

}  // namespace

void add_copy(Planner& planner, const TensorArg& from, const TensorArg& to, bool saturate) {
  if (to.elements() == 0) return;
  RowJob job = copy_job(from, to, saturate);
  job.auxiliary = true;
  add_copy_job(planner, job,
               ranked(copy_candidates(job, planner.machine), planner.machine)[0].config);
}

TensorArg densified(Planner& planner, const TensorArg& tensor) {
  if (is_dense(tensor)) return TensorArg::dense(tensor.dtype, tensor.shape, tensor.address);
  TensorArg dense = planner.workspace(tensor.dtype, tensor.shape);
  add_copy(planner, tensor, dense);
  return dense;
}

TensorArg DenseResults::place_of(const TensorArg& result) {
  if (is_dense(result)) return TensorArg::dense(result.dtype, result.shape, result.address);
  copies_.push_back({planner_.workspace(result.dtype, result.shape), result});
  return copies_.back()[0];
}

void DenseResults::deliver() const {
  for (const auto& [from, to] : copies_) add_copy(planner_, from, to);
}

void add_clear(Planner& planner, const TensorArg& to) {
  if (to.elements() == 0) return;
  RowJob job{.family = &copy_family(),
             .kind = RowJob::Kind::Elements,
             .shape = to.shape,
             .function = "clear",
             .auxiliary = true};
  job.add("out", as_bits(to));
  add_rows(planner, job.flattened());
}

Operation cast_operation() {
  return copy_operation(
      {.name = "cast",
       .ports = {{.name = "x", .in_place = true}, {"out", Port::Role::Output}},
       .options = {{"out_dtype", OptionKind::Type}, {"saturate", OptionKind::Flag}},
       .check = check_cast,
       .samples = {"x=bf16[32768,4096] out_dtype=f32"}},
      [](const Call& call) {
        return copy_job(call["x"], call["out"], call.get<bool>("saturate"));
      });
}

Operation permute_operation() {
  return copy_operation(
      {.name = "permute",
       .ports = {{"x"}, {"out", Port::Role::Output}},
       .options = {{"axes", OptionKind::Integers}},
       .check = [](Call& call) { call.output("out", call["x"].dtype, permuted_input(call).shape); },
       .samples = {"x=bf16[8,4096,1024] axes=[0,2,1]"}},
      [](const Call& call) { return copy_job(permuted_input(call), call["out"]); });
}

}  // namespace rocke
