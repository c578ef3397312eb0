#include "support/dtype.h"

#include <algorithm>
#include <array>

#include "support/error.h"
#include "support/text.h"

namespace rocke {
namespace {

struct Row {
  int bits;
  std::array<std::string_view, 4> spellings;  // the IR's, NumPy's, then others
};

// In the order of DType.
constexpr auto kRows = std::to_array<Row>({
    {1, {"i1", "bool"}},
    {8, {"i8", "int8"}},
    {16, {"i16", "int16"}},
    {32, {"i32", "int32"}},
    {64, {"i64", "int64"}},
    {8, {"u8", "uint8"}},
    {16, {"u16", "uint16"}},
    {32, {"u32", "uint32"}},
    {64, {"u64", "uint64"}},
    {16, {"f16", "float16", "fp16", "half"}},
    {16, {"bf16", "bfloat16"}},
    {32, {"f32", "float32", "fp32", "float"}},
    {64, {"f64", "float64", "fp64", "double"}},
    {32, {"tf32", "float32", "xf32", "tfloat32"}},
    {8, {"fp8e4m3", "float8_e4m3fn", "e4m3", "e4m3fn"}},
    {8, {"bf8e5m2", "float8_e5m2", "e5m2", "fp8e5m2"}},
    {8, {"fp8e4m3fnuz", "float8_e4m3fnuz", "e4m3fnuz"}},
    {8, {"bf8e5m2fnuz", "float8_e5m2fnuz", "e5m2fnuz", "fp8e5m2fnuz"}},
    {8, {"e8m0", "float8_e8m0fnu", "e8m0fnu"}},
    {6, {"fp6e2m3", "float6_e2m3fn", "e2m3"}},
    {6, {"fp6e3m2", "float6_e3m2fn", "e3m2"}},
    {4, {"fp4e2m1", "float4_e2m1fn", "e2m1", "fp4"}},
    {8, {"fp4e2m1x2", "float4_e2m1fn_x2"}},
    {4, {"i4", "int4"}},
    {4, {"u4", "uint4"}},
});

const Row& row(DType type) { return kRows.at(static_cast<size_t>(type)); }

}  // namespace

std::string_view name(DType type) { return row(type).spellings[0]; }
std::string_view numpy_name(DType type) { return row(type).spellings[1]; }
int bits(DType type) { return row(type).bits; }

std::optional<DType> find_dtype(std::string_view spelling) {
  const std::string wanted = normalized(spelling);
  if (wanted.empty()) return std::nullopt;
  for (size_t i = 0; i < kRows.size(); ++i)
    if (std::ranges::count(kRows[i].spellings, wanted) > 0) return static_cast<DType>(i);
  return std::nullopt;
}

DType parse_dtype(std::string_view spelling) {
  if (const auto type = find_dtype(spelling)) return *type;
  fail("unknown type {}. The types are {}.", in_quotes(spelling),
       join(kRows, ", ", [](const Row& r) { return r.spellings[0]; }));
}

}  // namespace rocke
