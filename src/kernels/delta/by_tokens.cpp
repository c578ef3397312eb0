#include "kernels/delta/by_tokens.h"

#include <cfloat>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "support/error.h"
#include "tile/reduce.h"

namespace rocke::delta {
namespace {

using namespace tile;

Value sum_of_column(Value own) {
  return reduce_lanes(own, kTokenLanes, [](Value x, Value y) { return x + y; });
}

Value column_product(const std::vector<Value>& x, const std::vector<Value>& y) {
  Value sum = x[0] * y[0];
  for (size_t i = 1; i < x.size(); ++i) sum = fma(x[i], y[i], sum);
  return sum_of_column(sum);
}

// As inverse_lengths does, it falls back on smaller numbers where the squares overflow.
void normalize_column(std::vector<Value>& x) {
  constexpr double kShrink = 0x1p-80;
  std::vector<Value> shrunk = x;
  for (Value& each : shrunk) each = each * kShrink;
  const Value squares = column_product(x, x);
  const Value inverse = select(squares > double{FLT_MAX},
                               ir::each(Opcode::Rsqrt, column_product(shrunk, shrunk)) * kShrink,
                               ir::each(Opcode::Rsqrt, squares + 1e-6));
  for (Value& each : x) each = each * inverse;
}

ir::KernelDef build_by_tokens(const Settings& settings, const Target& target) {
  const auto spec = settings.as<TokensSpec>();
  check_range("pieces", spec.pieces, 1, kMostKeys / kTokenLanes);
  require_float("g", spec.g);
  require_float("beta", spec.beta);
  Builder b(format("delta_tokens_f32_{}", spec.pieces * kTokenLanes), &target);
  b.definition().block_size = kTokenLanes * kTokenColumns;
  const Parameters p = signature_of(spec).declare(b);
  const Sequences all(p);
  const Value values = p["values"], blocks = ir::ceil_div(values, kTokenColumns);
  const Value workgroup = linear_workgroup(b), owner = workgroup / blocks;
  const Value index = owner / all.heads, head = owner % all.heads;

  b.when(index < all.count, [&] {
    const Sequence sequence = all.at(index);
    const Value thread = b.op(Opcode::ThreadIdX), lane = thread % kTokenLanes;
    const Value column = workgroup % blocks * kTokenColumns + thread / kTokenLanes;
    const auto key = [&](int piece) { return lane + piece * kTokenLanes; };
    const auto holds = [&](int piece) { return (key(piece) < all.keys) & (column < values); };
    const auto in_state = [&](const char* name, int piece) {
      const Value row = wide(owner) * wide(all.keys) + wide(key(piece));
      return offset_by(p[name], row * wide(values) + wide(column));
    };

    std::vector<Value> state(spec.pieces, b.real(0));
    for (int i = 0; spec.initial && i < spec.pieces; ++i)
      state[i] = read_if(holds(i), in_state("initial", i));
    b.loop(b.integer(0), sequence.length, b.integer(1), {&state}, [&](Value token) {
      const auto at = [&](const char* name, Value its_head, Value element) {
        const TensorView& tensor = p.tensor(name);
        const Value first = sequence.address(tensor, token, its_head);
        return element ? offset_by(first, wide(element) * tensor.strides[3]) : first;
      };
      const auto read = [&](Value inside, Value address) {
        return convert(read_if(inside, address), DType::F32);
      };
      const auto along_keys = [&](const char* name, Value its_head) {
        std::vector<Value> row(spec.pieces);
        for (int i = 0; i < spec.pieces; ++i) row[i] = read(holds(i), at(name, its_head, key(i)));
        return row;
      };
      std::vector<Value> k = along_keys("k", head / all.group);
      std::vector<Value> q = along_keys("q", head / all.group);
      const std::vector<Value> g =
          spec.by_channel ? along_keys("g", head)
                          : std::vector(spec.pieces, read(column < values, at("g", head, {})));
      const Value beta = read(column < values, at("beta", head, {}));
      const Value v = read(column < values, at("v", head, column));
      if (spec.normalize) {
        normalize_column(k);
        normalize_column(q);
      }
      for (int i = 0; i < spec.pieces; ++i) state[i] = state[i] * ir::exp(g[i]);
      const Value change = (v - column_product(state, k)) * beta;
      for (int i = 0; i < spec.pieces; ++i) state[i] = fma(k[i], change, state[i]);
      const Value out = column_product(state, q) * p["scale"];
      write_if((column < values) & equal(lane, 0), at("out", head, column), out);
    });
    for (int i = 0; spec.final && i < spec.pieces; ++i)
      write_if(holds(i), in_state("final", i), state[i]);
  });
  return std::move(b).finish();
}

}  // namespace

std::vector<Setting> settings_of(TokensSpec& spec) {
  return {{"pieces", spec.pieces},       {"g", spec.g},
          {"beta", spec.beta},           {"packed", spec.packed},
          {"normalize", spec.normalize}, {"by_channel", spec.by_channel},
          {"initial", spec.initial},     {"final", spec.final}};
}

Signature signature_of(const TokensSpec& spec) {
  Signature signature;
  signature.integers({"sequences", "tokens", "heads", "group", "keys", "values"}).real("scale");
  for (const char* name : {"q", "k", "v", "out"}) signature.tensor(name, DType::F32, 4);
  signature.tensor("g", spec.g, spec.by_channel ? 4 : 3).tensor("beta", spec.beta, 3);
  if (spec.packed) signature.tensor("starts", DType::I32);
  if (spec.initial) signature.tensor("initial", DType::F32);
  if (spec.final) signature.tensor("final", DType::F32);
  return signature;
}

const Family& tokens_family() {
  static const Family family{"delta_tokens", build_by_tokens};
  return family;
}

}  // namespace rocke::delta
