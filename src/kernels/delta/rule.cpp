#include "kernels/delta/rule.h"

#include <cfloat>
#include <cmath>

#include "ir/math.h"
#include "kernels/common/checks.h"
#include "support/error.h"
#include "tile/reduce.h"

namespace rocke::delta {

using namespace tile;

std::vector<Port> ports_with(const std::vector<Port>& more) {
  std::vector<Port> ports = {{"q"}, {"k"}, {"v"}, {"g"}, {"beta"}};
  ports.insert(ports.end(), more.begin(), more.end());
  return ports;
}

void check_tokens(const Call& call, const std::vector<std::string_view>& leading) {
  const int rank = static_cast<int>(leading.size()) + 2;
  const std::string axes = format("[{}, heads, dim]", join(leading));
  const TensorArg& q = require_rank(call, "q", rank, axes);
  const TensorArg& v = require_rank(call, "v", rank, axes);
  for (const std::string_view name : {"q", "g", "beta"}) require_float(name, call[name].dtype);
  for (const std::string_view name : {"k", "v"})
    require_type(format("{}, like q,", name), call[name].dtype, {q.dtype});
  require_shape(call, "k", q.shape);
  if (q.size(-1) == 0) fail("the heads of q and k are empty.");
  if (q.size(-2) == 0 || v.size(-2) % q.size(-2) != 0)
    fail("v has {} heads, which must be a multiple of the {} of q and k.", v.size(-2), q.size(-2));
  Extents shape(q.shape.begin(), q.shape.end() - 2);
  shape.push_back(v.size(-2));
  require_shape(call, "beta", shape);
  if (!gates_channels(call)) require_shape(call, "g", shape);
  shape.push_back(q.size(-1));
  if (gates_channels(call)) require_shape(call, "g", shape);
  shape.back() = v.size(-1);
  require_shape(call, "v", shape);
}

Extents state_shape(const Call& call, int64_t count) {
  return {count, call["v"].size(-2), call["k"].size(-1), call["v"].size(-1)};
}

double scale_of(const Call& call) {
  return call.get("scale", 1 / std::sqrt(static_cast<double>(call["k"].size(-1))));
}

double flops_of(const Call& call) {
  return 6 * static_cast<double>(call["v"].elements()) * static_cast<double>(call["k"].size(-1));
}

void add_products(Tile& sums, const Tile& x, const Tile& y) {
  std::vector<Value> each = sums.chunks();
  for (int slot = 0; slot < x.layout().slot_count(); ++slot) {
    Value& sum = each[sums.layout().slot_at({x.layout().at(0, slot)[0], 0})];
    sum = fma(x.slots(slot, 1), y.slots(slot, 1), sum);
  }
  sums = {sums.layout(), std::move(each)};
}

Tile inverse_lengths(const Tile& squares, DType dtype, Value count,
                     const std::function<Tile(Value)>& column) {
  constexpr double kEpsilon = 1e-6;
  constexpr double kShrink = 0x1p-80;
  Tile inverses = map(squares, [](Value x) { return ir::each(Opcode::Rsqrt, x + kEpsilon); });
  if (dtype == DType::F16) return inverses;
  Builder& b = *count.builder;
  b.branch(any_slot(squares, [](Value x) { return x > double{FLT_MAX}; }), inverses.carried(), [&] {
    Tile sums = map(squares, [&](Value x) { return b.zero(x.type()); });
    b.loop(b.integer(0), count, b.integer(1), sums.carried(), [&](Value index) {
      sums = map(sums, column(index),
                 [](Value sum, Value x) { return fma(x * kShrink, x * kShrink, sum); });
    });
    // The inverse is 0 where the first sum overflowed, and the second then stands in.
    inverses = map(inverses, sums, [](Value first, Value sum) {
      return select(equal(first, 0.0), ir::each(Opcode::Rsqrt, sum) * kShrink, first);
    });
  });
  return inverses;
}

}  // namespace rocke::delta
