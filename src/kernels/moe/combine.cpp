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
//   the shared expert's       | t0 | t1 | t2 | ... |  times its weight
//                             ----------------------
//   out[token]                | t0 | t1 | t2 | ... |
//
//   1. It samples the start of each choice's hidden row, for values that float16 may have flushed.
//   2. It saves the row of x, which may be out. It writes the weighted sums, and finds the largest
//   of them.
//   3. If either is suspect, it reads the whole rows of x and of the hidden values to be sure.
//   4. Only then does it compute the token again: hidden values into LDS, then their products.
#include <algorithm>
#include <bit>
#include <numeric>

#include "ir/math.h"
#include "kernels/common/access.h"
#include "kernels/common/checks.h"
#include "kernels/gemm/exact_dot.h"
#include "kernels/gemm/spec.h"
#include "kernels/moe/moves.h"
#include "support/error.h"
#include "support/numbers.h"
#include "tile/activation.h"
#include "tile/reduce.h"

namespace rocke {

using namespace tile;

// The routed experts and the shared one, and the matrices of both.
constexpr int kBranches = 2, kMatrices = 2 * kBranches;

struct CombineSpec {
  int threads = 256;
  int width = 1;         // of a thread's run in a row of x, of the results and of out
  int hidden_width = 1;  // and in a row of hidden values
  DType out_dtype = DType::F16, weight_dtype = DType::F32;
  std::array<bool, kBranches> quantized{};  // so its rows are bfloat16
  std::array<std::optional<GemmMatrix>, kMatrices> matrices, biases, columns;
  std::array<std::optional<BlockForm>, kMatrices> scales, zeros;
  std::optional<GemmMatrix> logits;
  Activation activation = Activation::Silu;
  bool gated = true, interleaved = false;
  GateClamp clamp;

  int branches() const { return matrices[2] ? 2 : 1; }
  DType hidden_dtype(int branch) const { return quantized[branch] ? DType::BF16 : DType::F16; }
  DType results_dtype(int branch) const {
    return quantized[branch] ? DType::BF16 : results_type(out_dtype);
  }
};

// By matrix.
constexpr std::array<std::string_view, kMatrices>
    kMatrixNames = {"w_gate_up", "w_down", "shared_gate_up", "shared_down"},
    kScaleNames = {"scale_gate_up", "scale_down", "shared_scale_gate_up", "shared_scale_down"},
    kZeroNames = {"zero_gate_up", "zero_down", "shared_zero_gate_up", "shared_zero_down"},
    kBiasNames = {"bias_gate_up", "bias_down", "shared_bias_gate_up", "shared_bias_down"},
    kColumnNames = {"columns_gate_up", "columns_down", "shared_columns_gate_up",
                    "shared_columns_down"};
// By branch.
constexpr std::array<std::string_view, kBranches> kInnerNames = {"inner", "shared_inner"},
                                                  kHiddenNames = {"hidden", "shared_hidden"},
                                                  kResultNames = {"results", "shared_results"};

std::vector<Setting> settings_of(CombineSpec& spec) {
  std::vector<Setting> all = {{"threads", spec.threads},
                              {"width", spec.width},
                              {"hidden_width", spec.hidden_width},
                              {"out_dtype", spec.out_dtype},
                              {"weight_dtype", spec.weight_dtype},
                              {"quantized", spec.quantized[0]},
                              {"shared_quantized", spec.quantized[1]},
                              matrix_setting("shared_logits", spec.logits),
                              {"activation", spec.activation},
                              {"gated", spec.gated},
                              {"interleaved", spec.interleaved},
                              clamp_setting(spec.clamp)};
  for (int i = 0; i < kMatrices; ++i)
    all.insert(all.end(), {matrix_setting(kMatrixNames[i], spec.matrices[i]),
                           block_setting(kScaleNames[i], spec.scales[i]),
                           block_setting(kZeroNames[i], spec.zeros[i]),
                           matrix_setting(kBiasNames[i], spec.biases[i]),
                           matrix_setting(kColumnNames[i], spec.columns[i])});
  return all;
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
  signature.integers({"tokens", "k", "columns"})
      .tensor("x", DType::F16, 2)
      .tensor("saved", DType::F16)
      .tensor("rows", DType::I32, 2)
      .tensor("ids", DType::I32, 2)
      .tensor("weights", spec.weight_dtype, 2)
      .tensor("out", spec.out_dtype, 2);
  if (spec.logits) signature.tensor("logits", spec.logits->dtype, 1);
  for (int branch = 0; branch < spec.branches(); ++branch)
    signature.integers({kInnerNames[branch]})
        .tensor(kHiddenNames[branch], spec.hidden_dtype(branch))
        .tensor(kResultNames[branch], spec.results_dtype(branch));
  for (int i = 0; i < kMatrices; ++i) {
    if (const auto& matrix = spec.matrices[i]) signature.tensor(kMatrixNames[i], matrix->dtype, 3);
    if (const auto& scale = spec.scales[i])
      signature.tensor(kScaleNames[i], scale->matrix.dtype, 3);
    if (const auto& zero = spec.zeros[i]) signature.tensor(kZeroNames[i], zero->matrix.dtype, 3);
    if (const auto& bias = spec.biases[i]) signature.tensor(kBiasNames[i], bias->dtype, 2);
    if (const auto& order = spec.columns[i]) signature.tensor(kColumnNames[i], order->dtype, 2);
  }
  return signature;
}

// One term of a token's sum.
struct ChosenExpert {
  int branch;
  Value expert, row, weight;
};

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
  Value inner(int branch) const { return p_[kInnerNames[branch]]; }
  Value weight_of_shared() const {
    return spec_.logits ? shared_weight(p_.tensor("logits").load({token_})) : b_.real(1);
  }
  void each_choice(const Carried& carried,
                   const std::function<void(const ChosenExpert&)>& take) const {
    b_.loop(zero_, k_, b_.integer(1), carried, [&](Value choice) {
      const Value row = uniform(row_of_choice(choice));
      b_.branch(row >= 0, carried,
                [&] { take({0, element_at(place("ids", choice)), row, weight_of(choice)}); });
    });
    if (spec_.branches() > 1) take({1, zero_, token_, weight_of_shared()});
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
    const auto sample = [&](int branch, Value row) {
      const Value start = start_of(p_[kHiddenNames[branch]], row, inner(branch));
      Value largest = zero_;
      for (int i = 0; i < kSample; i += spec_.hidden_width)
        largest =
            with_largest_of(largest, read_if((row >= 0) & (inner(branch) > i),
                                             offset_by(start, b_.integer(i)), spec_.hidden_width));
      faint = faint | convert((row >= 0) & (as_real(largest) < kLeastRowMaximum), DType::I32);
    };
    each_run(k_, 1, {&faint}, [&](Value choice) { sample(0, row_of_choice(choice)); });
    Value total = b_.real(0);
    if (spec_.branches() > 1) {
      sample(1, token_);
      total = weight_of_shared();
    }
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
      const auto result = [&](int branch, Value row) {
        return read_if(row >= 0,
                       offset_by(start_of(p_[kResultNames[branch]], row, columns_), column),
                       spec_.width);
      };
      const Value x = read_if(always_, place("x", column), spec_.width);
      Value sum = b_.zero(ir::Type::vector(DType::F32, spec_.width));
      b_.loop(zero_, k_, b_.integer(kAtOnce), {&sum}, [&](Value first) {
        std::array<Point, kAtOnce> terms;
        for (int i = 0; i < kAtOnce; ++i) {
          const Value choice = min(first + i, k_ - 1);
          const Value row = select(first + i < k_, row_of_choice(choice), -1);
          terms[i] = {result(0, row), select(row >= 0, weight_of(choice), 0.0)};
        }
        for (const auto& [values, weight] : terms)
          sum = fma(convert(values, DType::F32), splat(weight, spec_.width), sum);
      });
      if (spec_.branches() > 1)
        sum = fma(convert(result(1, token_), DType::F32), splat(weight_of_shared(), spec_.width),
                  sum);
      write_if(always_, offset_by(saved_, column), x);
      write_if(always_, place("out", column), convert(sum, spec_.out_dtype));
      largest = with_largest_of(largest, sum);
    });
    return largest;
  }

  // A row of x that is not finite would give the same again, and so would zeros with no bias.
  Value is_worth_repeating(Value bad_sums) const {
    const auto largest_in = [&](Value start, Value length, int width) {
      Value largest = zero_;
      each_run(length, width, {&largest}, [&](Value at) {
        largest = with_largest_of(largest, read_if(always_, offset_by(start, at), width));
      });
      return largest;
    };
    b_.op(Opcode::Sync);  // all threads read what each saved
    const bool biased = spec_.biases != CombineSpec().biases;
    Value worth = b_.zero(DType::I1);
    each_choice({&worth}, [&](const ChosenExpert& own) {
      const Value length = inner(own.branch);
      const auto [of_x, of_hidden] =
          largest_of_all({largest_in(saved_, columns_, spec_.width),
                          largest_in(start_of(p_[kHiddenNames[own.branch]], own.row, length),
                                     length, spec_.hidden_width)});
      const Value faint = (length > 0) & (as_real(of_hidden) < kLeastRowMaximum);
      worth = worth | ((of_x >= (biased ? 0 : 1)) & (of_x < kInfinityBits) & (bad_sums | faint));
    });
    return worth;
  }

  DotOperand weights_of(int matrix, Value expert, Value row) const {
    DotOperand operand = row_of(spec_.matrices[matrix].value_or(GemmMatrix()),
                                p_.tensor(kMatrixNames[matrix]).at(0, expert), row);
    if (const auto& scale = spec_.scales[matrix])
      operand.scale = {*scale, p_.tensor(kScaleNames[matrix]).at(0, expert)};
    if (const auto& zero = spec_.zeros[matrix])
      operand.zero = {*zero, p_.tensor(kZeroNames[matrix]).at(0, expert)};
    return operand;
  }

  Value bias_of(int matrix, Value expert, Value row) const {
    if (!spec_.biases[matrix]) return b_.zero(DType::F64);
    return convert(p_.tensor(kBiasNames[matrix]).load({expert, row}), DType::F64);
  }

  // The element of a product's input that this weight of a row multiplies, or -1.
  Value input_for(int matrix, Value expert, Value index, Value length) const {
    if (!spec_.columns[matrix]) return index;
    const Value named = wide(p_.tensor(kColumnNames[matrix]).load({expert, index}));
    return select((named >= 0) & (named < wide(length)), convert(named, DType::I32), -1);
  }

  // The row of x in the order of the expert's weights. One that is reordered has a place beside it.
  Value input_of(const ChosenExpert& of) const {
    if (!spec_.columns[2 * of.branch]) return saved_;
    const Value row = start_of(saved_, p_["tokens"], columns_);
    each_run(columns_, 1, {}, [&](Value at) {
      const Value from = input_for(2 * of.branch, of.expert, at, columns_);
      write_if(always_, offset_by(row, at), read_if(from >= 0, offset_by(saved_, from)));
    });
    b_.op(Opcode::Sync);
    return row;
  }

  Value hidden_value(const ChosenExpert& of, Value input, Value index) const {
    const DotOperand x = {{DType::F16, {1, spec_.width}}, input, one_};
    const auto product = [&](Value row) {
      const Value sum = exact_dot(x, weights_of(2 * of.branch, of.expert, row), zero_, columns_);
      return convert(sum + bias_of(2 * of.branch, of.expert, row), DType::F32);
    };
    if (!spec_.gated) return activate(spec_.activation, product(index));
    const Value gate = product(spec_.interleaved ? index * 2 : index);
    return activate_gated(spec_.activation, spec_.clamp, gate,
                          product(spec_.interleaved ? index * 2 + 1 : index + inner(of.branch)));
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
      each_choice({}, [&](const ChosenExpert& own) {
        const int matrix = 2 * own.branch + 1;
        const Value length = inner(own.branch);
        const auto add = [&](Value sum, Value term) {
          store(sum, element_at(sum) + convert(term * convert(own.weight, DType::F64), DType::F32));
        };
        if (spec_.biases[matrix])
          each_column(
              [&](Value column, Value sum) { add(sum, bias_of(matrix, own.expert, column)); });
        const Value input = input_of(own);
        b_.loop(zero_, length, b_.integer(threads), {}, [&](Value first) {
          b_.when(first + team_.thread() < length, [&] {
            const Value index = input_for(matrix, own.expert, first + team_.thread(), length);
            store(advance(hidden, team_.thread() * 4),
                  select(index >= 0, hidden_value(own, input, max(index, 0)), 0.0));
          });
          b_.op(Opcode::Sync);
          each_column([&](Value column, Value sum) {
            DotOperand down = weights_of(matrix, own.expert, column);
            down.nested_length = length;
            if (down.matrix.nested == Nested::None)
              down.start =
                  offset_by(down.start, wide(first / down.matrix.per_unit()) * down.stride);
            add(sum,
                exact_dot({{DType::F32}, hidden, one_}, down, first, min(length - first, threads)));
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
  Value k_ = p_["k"], columns_ = p_["columns"];
  Value saved_ = start_of(p_["saved"], token_, columns_);
};

ir::KernelDef build_combine(const Settings& settings, const Target& target) {
  const auto spec = settings.as<CombineSpec>();
  if (!is_power_of_two(spec.threads) || spec.threads < 64 || spec.threads > kMaxBlockSize)
    fail("threads is {}, but must be a power of two from 64 to {}.", spec.threads, kMaxBlockSize);
  for (const int width : {spec.width, spec.hidden_width})
    check_form("a row", {1, width}, DType::F16);
  require_float("the result", spec.out_dtype);
  require_float("topk_weights", spec.weight_dtype);
  if (spec.logits) require_float("shared_logits", spec.logits->dtype);
  for (int i = 0; i < 2 * spec.branches(); ++i) {
    const std::optional<GemmMatrix>& matrix = spec.matrices[i];
    if (!matrix) fail("it needs {}.", kMatrixNames[i]);
    check_dot_operand("the weights", *matrix);
    if (const auto& scale = spec.scales[i]) check_blocks(*scale, kScaleB);
    if (const auto& zero = spec.zeros[i]) check_blocks(*zero, kZeroB);
    if (const auto& bias = spec.biases[i]) require_float("a bias", bias->dtype);
    if (const auto& order = spec.columns[i]) require_index("the columns", order->dtype);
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

void add_combination(Planner& planner, const ExpertLayer& layer, const LayerRows& from) {
  const int64_t tokens = layer.tokens(), columns = layer.hidden();
  CombineSpec spec{.width = std::min(run_width(layer.out, 8), run_width(layer.x, 8)),
                   .hidden_width = 8,
                   .out_dtype = layer.out.dtype,
                   .weight_dtype = layer.weights.dtype,
                   .activation = layer.activation,
                   .gated = layer.gated,
                   .interleaved = layer.interleaved,
                   .clamp = layer.clamp};
  // The order of the sums that are computed again follows from this.
  spec.threads =
      static_cast<int>(std::clamp<uint64_t>(std::bit_ceil<uint64_t>(columns / 8), 64, 512));
  // A valid id is all in its low word.
  TensorArg ids = layer.ids;
  for (int64_t& stride : ids.strides) stride *= bytes(ids.dtype) / 4;
  NamedArguments arguments = {
      {"tokens", tokens},  {"k", layer.k()}, {"columns", columns},       {"x", layer.x},
      {"rows", from.rows}, {"ids", ids},     {"weights", layer.weights}, {"out", layer.out}};
  const auto set = [&](std::string_view name, NamedArguments::Given value) {
    arguments.set(std::string(name), std::move(value));
  };
  if (const auto& logits = layer.shared_logits) {
    spec.logits = {logits->dtype};
    set("logits", *logits);
  }
  for (int branch = 0; branch < (from.shared ? 2 : 1); ++branch) {
    const Experts& experts = branch == 0 ? layer.routed : layer.shared.value();
    const ExpertRows& rows = branch == 0 ? from.routed : from.shared.value();
    spec.quantized[branch] = experts.quantizing.has_value();
    spec.hidden_width = static_cast<int>(std::gcd<int64_t>(experts.inner(), spec.hidden_width));
    set(kInnerNames[branch], experts.inner());
    set(kHiddenNames[branch], rows.hidden);
    set(kResultNames[branch], rows.results);
    for (const int i : {2 * branch, 2 * branch + 1}) {
      const ExpertWeights& weights = experts.products[i % 2];
      const auto blocks = [&](std::string_view name, const ExpertBlocks& own) {
        set(name, own.table);
        return BlockForm{{own.table.dtype}, own.block};
      };
      spec.matrices[i] = for_exact_dot(weights.matrix);
      set(kMatrixNames[i], weights.stored);
      if (weights.scale) spec.scales[i] = blocks(kScaleNames[i], *weights.scale);
      if (weights.zero) spec.zeros[i] = blocks(kZeroNames[i], *weights.zero);
      const auto vector = [&](std::string_view name, const TensorArg& own) {
        set(name, own);
        return GemmMatrix{own.dtype};
      };
      if (weights.bias) spec.biases[i] = vector(kBiasNames[i], *weights.bias);
      if (weights.columns) spec.columns[i] = vector(kColumnNames[i], *weights.columns);
    }
  }
  const int copies = spec.columns[0] || spec.columns[2] ? 2 : 1;
  set("saved", planner.workspace(DType::F16, {copies, tokens, columns}));
  LaunchPlan launch{linear_grid(tokens), {static_cast<uint32_t>(spec.threads)}};
  launch.arguments = combine_signature(spec).pack(arguments);
  planner.add({.family = &moe_combine_family(),
               .spec = Settings::of(spec),
               .launch = std::move(launch),
               .auxiliary = true});
}

}  // namespace rocke
