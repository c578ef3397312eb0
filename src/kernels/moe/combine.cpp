// The last step of a layer in float16: the weighted sum of each token's experts.
//
// The hidden values, and perhaps the experts' results, were rounded to float16. They may have
// overflowed or flushed where the layer's result does neither. The step looks for the signs of
// that, and computes such a token again from its row of x, with nothing narrower than float32.
//
// A workgroup takes one token, and each of its threads every `threads`-th run of the columns:
//
//   results[rows[token, 0]]   | t0 | t1 | t2 | ... |  times weights[token, 0]
//   results[rows[token, 1]]   | t0 | t1 | t2 | ... |  times weights[token, 1]
//                             ----------------------
//   out[token]                | t0 | t1 | t2 | ... |
//
//   1. It samples the start of each choice's hidden row, for values that float16 may have flushed.
//   2. It writes the weighted sums, and finds the largest of them.
//   3. If either is suspect, it reads the whole rows of x and of the hidden values to be sure.
//   4. Only then does it compute the token again: hidden values into LDS, then their products.
#include <algorithm>
#include <bit>
#include <numeric>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/gemm/exact_dot.h"
#include "kernels/moe/moves.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/activation.h"
#include "tile/reduce.h"

namespace rocke {

using namespace tile;

struct CombineSpec {
  int threads = 256;
  int width = 1;         // of a thread's run in a row of x, of the results and of out
  int hidden_width = 1;  // and in a row of hidden values
  DType out_dtype = DType::F16, weight_dtype = DType::F32;
  std::array<std::optional<GemmMatrix>, 2> matrices;
  std::array<std::optional<BlockForm>, 2> scales;
};

std::vector<Setting> settings_of(CombineSpec& spec) {
  return {{"threads", spec.threads},
          {"width", spec.width},
          {"hidden_width", spec.hidden_width},
          {"out_dtype", spec.out_dtype},
          {"weight_dtype", spec.weight_dtype},
          matrix_setting("w_gate_up", spec.matrices[0]),
          matrix_setting("w_down", spec.matrices[1]),
          block_setting("scale_gate_up", spec.scales[0]),
          block_setting("scale_down", spec.scales[1])};
}

namespace {

// float16's subnormals are rounded by up to 2^-25. That is 2^-13 of this, so a row with so large an
// element loses less to them than to the rounding of that element.
constexpr double kLeastRowMaximum = 0x1p-12;
constexpr int kInfinityBits = 0x7F800000;
// The columns whose sums a thread keeps while it computes a token again.
constexpr int kColumnsEach = 8;

// Magnitudes are kept as their bits, whose order has infinity and then NaN above all numbers.
Value larger_bits(Value a, Value b) { return a.builder->op(Opcode::Umax, {a, b}); }
Value as_real(Value bits) { return bitcast(bits, DType::F32); }

Value with_largest_of(Value bits, Value values) {
  values = magnitude(convert(values, DType::F32));
  for (int i = 0; i < values.type().count; ++i)
    bits = larger_bits(bits, bitcast(slice(values, i), DType::I32));
  return bits;
}

Signature combine_signature(const CombineSpec& spec) {
  Signature signature;
  signature.integers({"tokens", "k", "columns", "inner"})
      .tensor("x", DType::F16)
      .tensor("hidden", DType::F16)
      .tensor("results", results_type(spec.out_dtype))
      .tensor("rows", DType::I32, 2)
      .tensor("ids", DType::I32, 2)
      .tensor("weights", spec.weight_dtype, 2)
      .tensor("out", spec.out_dtype, 2);
  for (const int product : {0, 1}) {
    if (const auto& matrix = spec.matrices[product])
      signature.tensor(kWeightPorts[product], matrix->dtype, 3);
    if (const auto& scale = spec.scales[product])
      signature.tensor(kScalePorts[product], scale->matrix.dtype, 3);
  }
  return signature;
}

class CombineKernel {
 public:
  CombineKernel(Builder& b, const CombineSpec& spec) : b_(b), spec_(spec) {}

  void build() {
    b_.when(token_ < p_["tokens"], [&] {
      const auto [sampled_faint, total_weight] = sample_choices();
      const auto [largest, any_faint] = largest_of_all({write_sums(), sampled_faint});
      Value bad_sums = largest >= kInfinityBits;
      // Under smaller weights, what the results lost is below the last place of out too.
      if (results_type(spec_.out_dtype) == DType::F16)
        bad_sums = bad_sums |
                   ((total_weight > 2.0) & (as_real(largest) < total_weight * kLeastRowMaximum));
      b_.when(bad_sums | (any_faint > 0),
              [&] { b_.when(is_worth_repeating(bad_sums), [&] { compute_again(); }); });
    });
  }

 private:
  // In this token's row of a tensor.
  Value place(std::string_view name, Value column) const {
    return p_.tensor(name).pointer({token_, column});
  }
  Value row_of_choice(Value choice) const { return element_at(place("rows", choice)); }
  Value weight_of(Value choice) const {
    return convert(element_at(place("weights", choice)), DType::F32);
  }
  Value start_of(Value rows, Value row, Value length) const {
    return offset_by(rows, wide(row) * wide(length));
  }
  void each_run(Value length, int width, const Carried& carried,
                const std::function<void(Value)>& take) const {
    b_.loop(team_.thread() * width, length, b_.integer(spec_.threads * width), carried, take);
  }
  void each_choice(const Carried& carried, const std::function<void(Value, Value)>& take) const {
    b_.loop(zero_, k_, b_.integer(1), carried, [&](Value choice) {
      const Value row = uniform(row_of_choice(choice));
      b_.branch(row >= 0, carried, [&] { take(choice, row); });
    });
  }

  Point largest_of_all(const Point& own) const {
    const Tile all =
        reduce(team_, Tile(Layout({{spec_.threads, 1, 1}}, {{2, 0, 1}}), {own[0], own[1]}), 1,
               larger_bits);
    return {uniform(all.slots(0, 1)), uniform(all.slots(1, 1))};
  }

  // Whether a choice of this thread's has only faint values at the start of its hidden row, which
  // spares the others a read of the whole row. And the sum of the weights' magnitudes.
  Point sample_choices() const {
    constexpr int kSample = 16;
    Value faint = zero_;
    each_run(k_, 1, {&faint}, [&](Value choice) {
      const Value row = row_of_choice(choice);
      Value largest = zero_;
      for (int i = 0; i < kSample; i += spec_.hidden_width)
        largest = with_largest_of(
            largest,
            read_if((row >= 0) & (inner_ > i),
                    offset_by(start_of(hidden_, row, inner_), b_.integer(i)), spec_.hidden_width));
      faint = faint | convert((row >= 0) & (as_real(largest) < kLeastRowMaximum), DType::I32);
    });
    Value total = b_.real(0);
    b_.loop(zero_, k_, b_.integer(1), {&total}, [&](Value choice) {
      total = total + select(row_of_choice(choice) >= 0, magnitude(weight_of(choice)), 0.0);
    });
    return {faint, as_real(uniform(bitcast(total, DType::I32)))};
  }

  // Gives the largest of this thread's.
  Value write_sums() const {
    // Their loads are in flight together.
    constexpr int kAtOnce = 2;
    Value largest = zero_;
    each_run(columns_, spec_.width, {&largest}, [&](Value column) {
      Value sum = b_.zero(ir::Type::vector(DType::F32, spec_.width));
      b_.loop(zero_, k_, b_.integer(kAtOnce), {&sum}, [&](Value first) {
        std::array<Point, kAtOnce> terms;
        for (int i = 0; i < kAtOnce; ++i) {
          const Value choice = min(first + i, k_ - 1);
          const Value row = select(first + i < k_, row_of_choice(choice), -1);
          terms[i] = {
              read_if(row >= 0, offset_by(start_of(results_, row, columns_), column), spec_.width),
              select(row >= 0, weight_of(choice), 0.0)};
        }
        for (const auto& [values, weight] : terms)
          sum = fma(convert(values, DType::F32), splat(weight, spec_.width), sum);
      });
      write_if(always_, place("out", column), convert(sum, spec_.out_dtype));
      largest = with_largest_of(largest, sum);
    });
    return largest;
  }

  // A row of x that is all zeros, or is not finite, would give the same again.
  Value is_worth_repeating(Value bad_sums) const {
    const auto largest_in = [&](Value rows, Value row, Value length, int width) {
      Value largest = zero_;
      each_run(length, width, {&largest}, [&](Value at) {
        largest = with_largest_of(
            largest, read_if(always_, offset_by(start_of(rows, row, length), at), width));
      });
      return largest;
    };
    Value worth = b_.zero(DType::I1);
    each_choice({&worth}, [&](Value, Value row) {
      const auto [of_x, of_hidden] =
          largest_of_all({largest_in(x_, row, columns_, spec_.width),
                          largest_in(hidden_, row, inner_, spec_.hidden_width)});
      worth = worth | ((of_x > 0) & (of_x < kInfinityBits) &
                       (bad_sums | (as_real(of_hidden) < kLeastRowMaximum)));
    });
    return worth;
  }

  DotOperand weights_of(int product, Value expert, Value row) const {
    DotOperand operand = row_of(spec_.matrices[product].value_or(GemmMatrix()),
                                p_.tensor(kWeightPorts[product]).at(0, expert), row);
    if (const auto& scale = spec_.scales[product])
      operand.scale = {*scale, p_.tensor(kScalePorts[product]).at(0, expert)};
    return operand;
  }

  Value hidden_value(Value expert, Value row, Value index) const {
    const DotOperand x = {{DType::F16, {1, spec_.width}}, start_of(x_, row, columns_), one_};
    const auto product = [&](Value own) {
      return convert(exact_dot(x, weights_of(0, expert, own), zero_, columns_), DType::F32);
    };
    const Value gate = product(index);
    return activate(Activation::Silu, gate) * product(index + inner_);
  }

  // The threads compute a hidden value each into LDS, and add those values' products to their own
  // columns' sums, which are in LDS too. The columns are those that the thread wrote before.
  void compute_again() const {
    const int threads = spec_.threads;
    const Value hidden = b_.allocate_lds(int64_t{4} * threads, 16, DType::F32);
    const Value sums = b_.allocate_lds(int64_t{4} * threads * kColumnsEach, 16, DType::F32);
    const auto store = [&](Value at, Value x) {
      b_.op(Opcode::Store, {at, x}, {0, bytes(x.type().element)});
    };
    b_.loop(zero_, columns_, b_.integer(threads * kColumnsEach), {}, [&](Value first_column) {
      const auto each_column = [&](const std::function<void(Value column, Value sum)>& take) {
        b_.loop(zero_, b_.integer(kColumnsEach), b_.integer(1), {}, [&](Value slot) {
          const Value own = (slot / spec_.width * threads + team_.thread()) * spec_.width;
          const Value column = first_column + own + slot % spec_.width;
          b_.when(column < columns_,
                  [&] { take(column, advance(sums, (slot * threads + team_.thread()) * 4)); });
        });
      };
      each_column([&](Value, Value sum) { store(sum, b_.real(0)); });
      each_choice({}, [&](Value choice, Value row) {
        const Value expert = element_at(place("ids", choice));
        const Value weight = convert(weight_of(choice), DType::F64);
        b_.loop(zero_, inner_, b_.integer(threads), {}, [&](Value first) {
          const Value index = first + team_.thread();
          b_.when(index < inner_, [&] {
            store(advance(hidden, team_.thread() * 4), hidden_value(expert, row, index));
          });
          team_.sync();
          each_column([&](Value column, Value sum) {
            DotOperand down = weights_of(1, expert, column);
            down.start = offset_by(down.start, wide(first) * down.stride);
            const Value part =
                exact_dot({{DType::F32}, hidden, one_}, down, first, min(inner_ - first, threads));
            store(sum, element_at(sum) + convert(part * weight, DType::F32));
          });
          team_.sync();
        });
      });
      each_column([&](Value column, Value sum) {
        store(place("out", column), convert(element_at(sum), spec_.out_dtype));
      });
    });
  }

  Builder& b_;
  const CombineSpec& spec_;
  Team team_{b_, spec_.threads};
  Value zero_ = b_.integer(0);
  Value one_ = b_.integer(1, DType::I64);
  Value always_ = b_.integer(1, DType::I1);
  Value token_ = linear_workgroup(b_);
  Parameters p_ = combine_signature(spec_).declare(b_);
  Value k_ = p_["k"], columns_ = p_["columns"], inner_ = p_["inner"];
  Value x_ = p_["x"], hidden_ = p_["hidden"], results_ = p_["results"];
};

ir::KernelDef build_combine(const Settings& settings, const Target& target) {
  const auto spec = settings.as<CombineSpec>();
  if (!is_power_of_two(spec.threads) || spec.threads < 64 || spec.threads > kMaxBlockSize)
    fail("threads is {}, but must be a power of two from 64 to {}.", spec.threads, kMaxBlockSize);
  for (const int width : {spec.width, spec.hidden_width})
    check_form("a row", {1, width}, DType::F16);
  require_float("the result", spec.out_dtype);
  require_float("topk_weights", spec.weight_dtype);
  for (const int product : {0, 1}) {
    const std::optional<GemmMatrix>& matrix = spec.matrices[product];
    if (!matrix || matrix->packed) fail("it needs w_gate_up and w_down, and neither packed.");
    check_dot_operand("the weights", *matrix);
    if (const auto& scale = spec.scales[product]) check_blocks(*scale, kScaleB);
  }
  Builder b(format("moe_combine_{}_{}x{}", name(spec.out_dtype), spec.threads, spec.width),
            &target);
  b.definition().block_size = spec.threads;
  // Or ptxas would spend on the slow path the registers that the sums need for more tokens at once.
  if (target.has(Feature::Ptx)) b.definition().min_waves = 8;
  CombineKernel(b, spec).build();
  return std::move(b).finish();
}

}  // namespace

const Family& moe_combine_family() {
  static const Family family{"moe_combine", build_combine};
  return family;
}

void add_combination(Planner& planner, const Call& layer, const TensorArg& rows, const TensorArg& x,
                     const TensorArg& hidden, const TensorArg& results) {
  const TensorArg& out = layer["out"];
  const TensorArg& weights = layer["topk_weights"];
  const int64_t tokens = out.size(0), columns = out.size(1), inner = hidden.size(1);
  CombineSpec spec{.width = run_width(out, 8),
                   .hidden_width = static_cast<int>(std::gcd<int64_t>(inner, 8)),
                   .out_dtype = out.dtype,
                   .weight_dtype = weights.dtype};
  spec.threads = static_cast<int>(
      std::clamp<uint64_t>(std::bit_ceil<uint64_t>(columns / spec.width), 64, 512));
  // A valid id is all in its low word.
  TensorArg ids = layer["topk_ids"];
  for (int64_t& stride : ids.strides) stride *= bytes(ids.dtype) / 4;
  NamedArguments arguments = {
      {"tokens", tokens}, {"k", rows.size(1)},  {"columns", columns}, {"inner", inner},
      {"x", x},           {"hidden", hidden},   {"results", results}, {"rows", rows},
      {"ids", ids},       {"weights", weights}, {"out", out}};
  for (const int product : {0, 1}) {
    const TensorArg& matrix = layer[kWeightPorts[product]];
    spec.matrices[product] = for_exact_dot({matrix.dtype, form_of(matrix, 1, 2)});
    arguments.set(std::string(kWeightPorts[product]), matrix);
    const TensorArg* scales = layer.find(kScalePorts[product]);
    if (!scales) continue;
    const auto block = [&](int axis) {
      return scales->size(axis) == 1 ? 0 : static_cast<int>(block_along(matrix, *scales, axis));
    };
    spec.scales[product] = {{scales->dtype}, {block(1), block(2)}};
    arguments.set(std::string(kScalePorts[product]), *scales);
  }
  LaunchPlan launch{linear_grid(tokens), {static_cast<uint32_t>(spec.threads)}};
  launch.arguments = combine_signature(spec).pack(arguments);
  planner.add({.family = &moe_combine_family(),
               .spec = Settings::of(spec),
               .launch = std::move(launch),
               .auxiliary = true});
}

}  // namespace rocke
