#include "kernels/rowwise/quantize.h"

#include <cfloat>
#include <cmath>

#include "ir/narrow.h"
#include "kernels/common/checks.h"
#include "kernels/common/views.h"
#include "kernels/rowwise/rows.h"
#include "support/error.h"
#include "support/numbers.h"

namespace rocke {
namespace {

using namespace tile;

// The groups that gemm takes for granted, of which the last may be short.
constexpr int64_t kMicroGroup = 32, kUsualGroup = 128;

bool is_paired(DType dtype) {
  return dtype == DType::FP4E2M1 || dtype == DType::FP4E2M1X2 || dtype == DType::U8;
}

DType scale_type(const Call& call) {
  if (call.has("scale_dtype")) return call.get<DType>("scale_dtype");
  if (call.has("scale")) return call["scale"].dtype;
  return is_paired(call["out"].dtype) ? DType::E8M0 : DType::F32;
}

double limit_of(DType dtype) {
  if (dtype == DType::I8) return 127;
  return ir::minifloat(dtype == DType::FP4E2M1X2 ? DType::FP4E2M1 : dtype).largest();
}

Value reinterpreted(Value x, DType element) { return bitcast(x, x.type().with_element(element)); }

}  // namespace

bool takes_scales(DType dtype) { return is_quantized(dtype) || is_paired(dtype); }

int64_t group_of(const Call& call) {
  return call.get<int64_t>("group", scale_type(call) == DType::E8M0 ? kMicroGroup : 0);
}

bool is_group_within_rows(int64_t group) {
  return group > 1 && group <= kMostGroup && is_power_of_two(static_cast<int>(group));
}

void check_quantized(Call& call, const Extents& shape, DType usual) {
  const DType dtype = result_type(call, usual);
  if (!takes_scales(dtype) || call.get("out_dtype", usual) == DType::U8)
    fail<TypeError>("the result must be float4_e2m1fn, int8 or an 8-bit float, not {}.",
                    numpy_name(dtype));
  const int64_t columns = shape.back();
  Extents stored = shape;
  if (is_paired(dtype)) {
    if (columns % 2 != 0)
      fail("a row has {} elements, but 4-bit floats go two to a byte.", columns);
    stored.back() /= 2;
    require_type("out, for pairs of 4-bit floats,",
                 call.output("out", DType::U8, stored, false).dtype, {DType::U8, DType::FP4E2M1X2});
  } else {
    call.output("out", dtype, stored);
  }

  const DType of_scales = scale_type(call);
  require_type("the type of the scales", of_scales, {DType::F32, DType::E8M0});
  const int64_t group = group_of(call);
  const int64_t may_be_short = of_scales == DType::E8M0 ? kMicroGroup : kUsualGroup;
  if (call.has("group") && (group < 1 || (columns % group != 0 && group != may_be_short)))
    fail("group is {}, but must divide a row's {} elements, or else be {}.", group, columns,
         may_be_short);
  if (is_paired(dtype) && group % 2 != 0)
    fail("group is {}, but 4-bit floats go two to a byte, so it must be even.", group);
  Extents scales(shape.begin(), shape.end() - 1);
  if (group > 0) scales.push_back(ceil_div(columns, group));
  call.output("scale", of_scales, scales);
}

void add_quantized(RowJob& job, const Call& call, bool by_groups) {
  const int64_t group = group_of(call);
  TensorArg out = call["out"];
  const bool pairs = is_paired(out.dtype);
  if (by_groups) out = split_axis(out, -1, pairs ? group / 2 : group);
  if (pairs) out.dtype = DType::FP4E2M1X2;
  pairs ? job.add_beside("out", out) : job.add("out", out);
  if (group == 0 || by_groups) return job.add_beside("scale", with_axis(call["scale"], -1));
  job.add_beside("scale", call["scale"]);
  if (group >= job.shape.back()) return;
  job.group = static_cast<int>(group);
}

Quantizer::Quantizer(RowKernel& rows, const RowKernel::Piece& piece) : rows_(rows) {
  if (rows.has_groups()) return;
  scaling_ = scaling_for(rows.largest([&] { return map(piece(), ir::magnitude); }));
  rows.write_one("scale", scaling_.scale);
}

Tile Quantizer::operator()(const Tile& piece) const {
  Scaling scaling = scaling_;
  if (rows_.has_groups()) {
    // Magnitudes are in the order of their bits, and there NaN is the largest.
    const Tile sizes = map(piece, [](Value x) { return reinterpreted(x, DType::I32) & INT32_MAX; });
    const Tile largest = rows_.reduce_groups(rows_.builder().integer(0), maximum, sizes);
    scaling = scaling_for(map(largest, [](Value x) { return reinterpreted(x, DType::F32); }));
    rows_.write_groups("scale", scaling.scale);
    for (Tile& factor : scaling.factors) factor = rows_.over_runs(factor);
  }
  Tile scaled = piece;
  for (const Tile& factor : scaling.factors) scaled = scaled * factor;
  return scaled;
}

Quantizer::Scaling Quantizer::scaling_for(const Tile& largest) const {
  const double limit = limit_of(rows_.dtype("out"));
  if (rows_.dtype("scale") == DType::E8M0) {
    // The largest magnitude gets the type's top exponent. The scale 255 is NaN.
    const Tile codes = map(largest, [&](Value x) {
      const Value exponent = reinterpreted(x, DType::I32) >> 23 & 255;
      return select(exponent < 255, max(exponent - std::ilogb(limit), 0), 255);
    });
    return {convert(codes, DType::I8), {map(codes, [](Value code) {
              return reinterpreted(select(code < 255, (254 - code) << 23, 0x7FC00000), DType::F32);
            })}};
  }
  const Tile scale = map(largest, [&](Value x) {
    // Zeros take any scale that can be divided by.
    const Value nearest = select(x <= 0.0, 0x1p-100, x) / limit;
    // Subnormals are coarse, so a scale among them is rounded up.
    return select((nearest < double{FLT_MIN}) & (nearest * limit < x),
                  nearest + double{FLT_TRUE_MIN}, nearest);
  });
  // The inverse of a subnormal scale is beyond f32, so it is two factors.
  const Tile power = map(scale, ir::inverse_power_of_two);
  return {scale, {power, map(scale, power, [](Value x, Value by) { return 1.0 / (x * by); })}};
}

}  // namespace rocke
